"""Driving the sampling method: in batches where the model allows it, and else by the reference."""

import copy
import dataclasses
import itertools
import operator
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from .._compat import is_eager, leaving_modes_clean
from .._moments import Moments
from .._reference import Inputs, Plan, Recipe, Reference, is_flat, reachable, tensors_in
from .._rules import (
    NeedsOption,
    Observer,
    Request,
    Unsupported,
    UnsupportedObject,
    leaves,
    map_leaves,
    withheld_objects,
)
from .._sample_moments import GroupedMoments
from .._seeding import Generators, next_key, seeded
from .estimator import Estimate, Estimator
from .no_gradients import gradient_sources, without_gradients
from .sampling.tape import Unbatchable
from .sampling.taped import Taped
from .table import method_entry


def is_float_tensor(value: Any) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point()


def estimate(estimator: Estimator, inputs: Inputs, request: Request) -> Estimate:
    """One call, by the method that the request names."""
    if method_entry(request.options.method).is_sampled:
        return sample(estimator, inputs, request)
    return estimator.propagate(inputs, request)


def sample(estimator: Estimator, inputs: Inputs, request: Request) -> Estimate:
    """The sampled moments of the model's output, with gradients where they are recorded."""
    sources = gradient_sources(estimator.copy.attributes.tensors, inputs)
    is_random = method_entry(request.options.method).draws
    if sources and is_random and request.options.seed is None:  # a backward pass draws again
        options = dataclasses.replace(request.options, seed=next_key(None))
        request = request._replace(options=options)

    def by_plan(plan: Plan) -> Estimate:
        return _batched_or_looped(estimator, plan, inputs, request)

    found = leaving_modes_clean(lambda: estimator.planned(inputs, by_plan), lambda: None)
    if found.run is not None and not (is_random and request.wanted.is_covariance):
        return found
    why = found.plan.limits.why_looped or estimator.why_looped
    cause = f"the model is sampled by a loop, since {why}" if why else "they are a covariance"
    reason = f"these sampled moments have no gradients: {cause}"
    return found._replace(output=without_gradients(found.output, sources, reason))


def _batched_or_looped(
    estimator: Estimator, plan: Plan, inputs: Inputs, request: Request
) -> Estimate:
    if plan.limits.state_refusal is not None:
        raise copy.copy(plan.limits.state_refusal)
    if not method_entry(request.options.method).draws:
        return _batched_by_size(estimator, plan, inputs, request)
    why_looped = plan.limits.why_looped or estimator.why_looped
    if why_looped is None:
        try:
            return _batched_by_size(estimator, plan, inputs, request)
        except Unsupported as cause:
            why_looped = str(cause).split(". ")[0]
    if not is_eager():
        raise Unsupported(
            f"this model is sampled by a loop, which only eager mode can run: {why_looped}"
        )
    output = looped(estimator, plan, inputs, request)
    if plan.limits.why_looped is None:
        estimator.why_looped = why_looped
    return Estimate(output, plan, None)


def batched(estimator: Estimator, plan: Plan, inputs: Inputs, request: Request) -> Estimate:
    """One run with all samples or points. It refuses a model that only a loop gets right."""
    try:
        if plan.limits.why_looped is not None:
            raise Unbatchable(plan.limits.why_looped)
        return estimator.run(plan, inputs, request)
    except Unbatchable as cause:
        raise Unsupported(f'{cause}. Only method="sampling" follows that, by a loop') from None


def _batched_by_size(
    estimator: Estimator, plan: Plan, inputs: Inputs, request: Request
) -> Estimate:
    """By the tape, unless that has shown that calls of this size fit in one chunk."""
    if not is_eager():
        return batched(estimator, plan, inputs, request)
    shapes = [tensor.shape for tensor in tensors_in(inputs)]
    ranks, sizes = tuple(map(len, shapes)), (request.options.samples, *itertools.chain(*shapes))
    known = estimator.small_calls.get(ranks)
    is_small = known is not None and all(map(operator.le, sizes, known))
    is_small = is_small and not request.wanted.is_covariance
    try:
        found = batched(estimator, plan, inputs, request._replace(is_small=is_small))
    except torch.OutOfMemoryError:
        if not is_small:
            raise
        found = batched(estimator, plan, inputs, request)  # the tape can halve its chunks
    assert found.run is not None
    method = found.run.method
    if isinstance(method, Taped) and method.would_fit_in_a_stack() and is_flat(inputs):
        estimator.small_calls[ranks] = sizes
    if not method.has_random_integers:
        return found
    plain = _plain_output(estimator, plan, inputs, request)
    return found._replace(output=_with_plain_parts(found.output, plain))


def draws(
    estimator: Estimator,
    plan: Plan,
    inputs: Inputs,
    seed: int | None,
    then: Callable[[Any], Any] | None = None,
    observer: Observer | None = None,
) -> Iterator[Any]:
    """Independent draws from the reference, without end."""
    reference = _reference(estimator, plan.truth)
    reference.observer = observer or reference.observer
    generators = None if seed is None else Generators(seed)
    while True:
        if generators is not None and plan.effects.uses_global_generators:
            with seeded(generators.key()):
                output = reference.draw(inputs)
        else:
            output = reference.draw(inputs, generators)
        yield _finished(output, then)


@torch.no_grad()
def looped(estimator: Estimator, plan: Plan, inputs: Inputs, request: Request) -> Any:
    """The moments of independent draws from the reference."""
    options = request.options
    batch_dim = options.batch_dim if request.wanted.is_covariance else None
    totals: list[GroupedMoments] = []
    every_draw = draws(estimator, plan, inputs, options.seed, request.wanted.then, request.observer)
    for output in itertools.islice(every_draw, options.samples):
        tensors = list(filter(is_float_tensor, leaves(output)))
        totals = totals or [GroupedMoments(options.samples, 1, batch_dim) for _ in tensors]
        if len(tensors) != len(totals):
            raise NeedsOption("the number of outputs changes between samples; use outputs=")
        for total, tensor in zip(totals, tensors, strict=True):
            total.add(tensor[None])
    results = iter(totals)
    moments = map_leaves(lambda y: next(results).result() if is_float_tensor(y) else y, output)
    if is_float_tensor(output) or request.wanted.then is not None:
        return moments
    return _with_plain_parts(moments, _plain_output(estimator, plan, inputs, request))


def _reference(estimator: Estimator, recipe: Recipe) -> Reference:
    options = estimator.options
    return Reference(estimator.net, recipe, options.outputs, options.weight_var, options.entry)


def _finished(output: Any, then: Callable[[Any], Any] | None) -> Any:
    """A draw with tensors only, as the statistics take it."""

    def certain(y: Any) -> Any:
        if isinstance(y, Moments) and y.var.any():
            raise UnsupportedObject(
                "the model propagates noise through vp.functional, which cannot be sampled; use "
                "vp.nn layers or torch's functions for its noise"
            )
        return y.mean if isinstance(y, Moments) else y

    output = map_leaves(certain, output)
    output = output if then is None else then(output)
    return withheld_objects(output, lambda y: any(map(is_float_tensor, reachable(y))))


def _plain_output(estimator: Estimator, plan: Plan, inputs: Inputs, request: Request) -> Any:
    with seeded(0 if plan.effects.uses_global_generators else None):
        output = _reference(estimator, plan.plain).without_noise(inputs, Generators(0))
    return _finished(output, request.wanted.then)


def _with_plain_parts(estimated: Any, plain: Any) -> Any:
    """The plain model's output, with the estimates in place of its floating-point tensors.

    An index or a count has no useful mean, and that of one draw is worse than the plain model's.
    """
    found = [y for y in leaves(estimated) if isinstance(y, Moments) or y.is_floating_point()]
    if len(found) != sum(map(is_float_tensor, leaves(plain))):
        if len(found) == len(leaves(estimated)):
            return estimated
        raise NeedsOption("the model has other outputs without its noise; choose with outputs=")
    parts = iter(found)
    return map_leaves(lambda y: next(parts) if y.is_floating_point() else y, plain)
