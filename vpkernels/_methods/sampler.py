"""Driving the sampling method: in batches where the model allows it, and else by the reference."""

import contextlib
import copy
import dataclasses
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from .._compat import is_eager, leaving_modes_clean, version_of
from .._moments import Moments
from .._reference import Inputs, Plan, Recipe, Reference, deep_copy, reachable, tensors_in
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
from .._seeding import Generators, next_key, seeded
from .estimator import Estimate, Estimator
from .resampling import attached, gradient_sources, resampled_gradients
from .sampling.statistics import GroupedMoments, group_size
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
    if sources and request.options.seed is None:
        request = request._replace(
            options=dataclasses.replace(request.options, seed=next_key(None))
        )

    def by_plan(plan: Plan) -> Estimate:
        return _batched_or_looped(estimator, plan, inputs, request)

    found = leaving_modes_clean(lambda: estimator.planned(inputs, by_plan), lambda: None)
    if not sources:
        return found
    pull_back = _pull_back(estimator, found, inputs, request, sources)
    return found._replace(output=attached(found.output, sources, pull_back))


def _batched_or_looped(
    estimator: Estimator, plan: Plan, inputs: Inputs, request: Request
) -> Estimate:
    if plan.limits.state_refusal is not None:
        raise copy.copy(plan.limits.state_refusal)
    failure = None
    if not (plan.limits.why_looped or estimator.why_looped):
        try:
            return _batched(estimator, plan, inputs, request)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # if the fault is the model's own, the loop raises it again
            failure = error.with_traceback(None)
    if not is_eager():
        raise Unsupported(
            "this model is sampled by a loop, which only eager mode can run"
        ) from failure
    output = looped(estimator, plan, inputs, request)
    estimator.why_looped = estimator.why_looped or failure
    return Estimate(output, plan, None)


def _batched(estimator: Estimator, plan: Plan, inputs: Inputs, request: Request) -> Estimate:
    with torch.set_grad_enabled(torch.is_grad_enabled() and not is_eager()):
        found = estimator.run(plan, inputs, request)
    if found.run is None or not found.run.method.has_random_integers:
        return found
    plain = _plain_output(estimator, plan, inputs, request)
    return found._replace(output=_with_plain_parts(found.output, plain))


def _pull_back(
    estimator: Estimator, found: Estimate, inputs: Inputs, request: Request, sources: list[Tensor]
) -> Callable[..., Sequence]:
    """The backward pass of a sampled call. It holds neither the run nor any sample."""
    plan, has_gradients = found.plan, found.run is not None and not request.wanted.is_covariance
    samples, size = request.options.samples, group_size(request.options.samples)
    groups = [range(start, min(start + size, samples)) for start in range(0, samples, size)]
    casts = [
        (kind, torch.get_autocast_dtype(kind))
        for kind in ("cpu", "cuda")
        if torch.is_autocast_enabled(kind)
    ]
    given = tensors_in(inputs)
    versions = list(map(version_of, given))

    def pull_back(saved: Sequence[Tensor], grads: Sequence[Tensor]) -> Sequence:
        if not has_gradients:
            raise Unsupported(
                "these sampled moments have no gradients: they are a covariance, or the model is "
                "sampled by a loop, since it branches on a random value or holds TorchScript"
            )
        if versions != list(map(version_of, given)):
            raise RuntimeError(
                "an input was changed in place between the call and its backward pass"
            )
        own = {id(t) for t in estimator.copy.attributes.tensors}
        fresh = {id(t): t if id(t) in own else t.detach().requires_grad_() for t in sources}

        def tracked(x: Any) -> Any:
            return x.rearrange(tracked) if isinstance(x, Moments) else fresh.get(id(x), x)

        def replay(take: Callable[[range, list[Tensor]], None]) -> None:
            with contextlib.ExitStack() as modes:
                for kind, dtype in casts:
                    modes.enter_context(torch.autocast(kind, dtype))
                estimator.run(plan, deep_copy(inputs, tracked), request._replace(on_samples=take))

        if request.options.exact_last_dropout:  # the mean of a second part adds to each variance
            pairs = zip(grads[::2], grads[1::2], strict=True)
            grads = [g for mean, var in pairs for g in (mean, var, var, torch.zeros_like(var))]
        return resampled_gradients(replay, list(fresh.values()), grads, groups)

    return pull_back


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
