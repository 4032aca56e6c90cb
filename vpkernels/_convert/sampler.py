"""Driving the sampling method: in batches where the model allows it, and else by the reference."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._compat import leaving_modes_clean
from .._moments import Moments
from .._seeding import Generators, seeded
from .copying.objects import reachable
from .core.errors import NeedsOption, UnsupportedObject
from .core.method import Request
from .core.structure import leaves, map_leaves, withheld_objects
from .estimator import Estimate, Estimator
from .methods.sampling.statistics import GroupedMoments
from .noise.plan import Plan
from .reference import Inputs, Recipe, Reference


def is_float_tensor(value: Any) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point()


def sample(estimator: Estimator, inputs: Inputs, request: Request) -> Estimate:
    """The sampled moments of the model's output."""

    def estimate(plan: Plan) -> Estimate:
        failure = None
        if plan.state_refusal or not (plan.needs_loop or estimator.why_looped):
            try:
                return batched(estimator, plan, inputs, request)
            except torch.OutOfMemoryError:
                raise
            except Exception as error:
                if plan.state_refusal:
                    raise
                # If the fault is the model's own, the loop raises it again.
                failure = error.with_traceback(None)
        output = looped(estimator, plan, inputs, request)
        estimator.why_looped = estimator.why_looped or failure
        return Estimate(output, plan, None)

    return leaving_modes_clean(lambda: estimator.planned(inputs, estimate), lambda: None)


def batched(estimator: Estimator, plan: Plan, inputs: Inputs, request: Request) -> Estimate:
    with torch.no_grad():
        found = estimator.run(plan, inputs, request)
    if found.run is None or not found.run.method.has_random_integers:
        return found
    plain = _plain_output(estimator, plan, inputs, request)
    return found._replace(output=_with_plain_parts(found.output, plain))


def looped(estimator: Estimator, plan: Plan, inputs: Inputs, request: Request) -> Any:
    """The moments of independent draws from the reference."""
    reference, options = _reference(estimator, plan.truth), request.options
    reference.observer = request.observer or reference.observer
    seed, batch_dim = options.seed, options.batch_dim if request.is_covariance else None
    generators = None if seed is None or plan.uses_global_generators else Generators(seed)
    totals: list[GroupedMoments] = []
    with seeded(seed if plan.uses_global_generators else None), torch.no_grad():
        for _ in range(options.samples):
            output = _finished(reference.draw(inputs, generators), request.then)
            tensors = list(filter(is_float_tensor, leaves(output)))
            totals = totals or [GroupedMoments(options.samples, 1, batch_dim) for _ in tensors]
            if len(tensors) != len(totals):
                raise NeedsOption("the number of outputs changes between samples; use outputs=")
            for total, tensor in zip(totals, tensors, strict=True):
                total.add(tensor[None])
    results = iter(totals)
    moments = map_leaves(lambda y: next(results).result() if is_float_tensor(y) else y, output)
    if is_float_tensor(output) or request.then is not None:
        return moments
    return _with_plain_parts(moments, _plain_output(estimator, plan, inputs, request))


def _reference(estimator: Estimator, recipe: Recipe) -> Reference:
    options = estimator.options
    return Reference(estimator.net, recipe, options.outputs, options.weight_var)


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
    with seeded(0 if plan.uses_global_generators else None):
        output = _reference(estimator, plan.plain).without_noise(inputs, Generators(0))
    return _finished(output, request.then)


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
