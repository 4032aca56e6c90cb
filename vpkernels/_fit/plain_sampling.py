"""The time of MC dropout on a model, by the fastest plain way that works on it."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._methods import Estimator, is_float_tensor, sample
from .._moments import Moments, widen
from .._reference import Inputs, ModelCopy, tensors_in
from .._rules import Request, leaves, map_leaves, moments_in
from .._seeding import seeded
from .timing import seconds_of

_PROBED_SAMPLES = 8
# From here on a call's overhead is nothing, and more samples take time in proportion.
_LONG_SECONDS = 0.1
# What a model raises for a batch of another size than it expects.
_REJECTIONS = RuntimeError, ValueError, IndexError, AssertionError

Sampler = Callable[[int], Any]
"""From a number of samples to the outputs' moments."""


class Timing(NamedTuple):
    """The time of some samples, and the way in which they were drawn."""

    seconds: float
    way: str


def _moments(draws: Tensor) -> Moments:
    mean = widen(draws).mean(0)
    return Moments(mean, (draws - mean).square().sum(0) / (len(draws) - 1))


def _floats(output: Any) -> list[Tensor]:
    return list(filter(is_float_tensor, leaves(output)))


def _by_hand(estimator: Estimator, inputs: Inputs) -> dict[str, Sampler]:
    """A loop and a repeated batch, for a model whose noise needs only its `training` flags."""
    plan, options = estimator.plans.plan_for(inputs), estimator.options
    flags, forced_dropout = plan.switches
    has_side_effects = (
        plan.effects.written or plan.effects.writes_attributes or plan.effects.changes_arguments
    )
    has_other_noise = forced_dropout or estimator.copy.gaussians or moments_in(inputs)
    if plan.limits.why_looped or has_side_effects or has_other_noise:
        return {}
    net, axis = ModelCopy(estimator.net, options.outputs, entry=options.entry), options.batch_dim
    for path, module in net.modules.items():
        module.training = flags[path]

    def in_a_loop(count: int) -> list[Moments]:
        draws = [_floats(net(*inputs[0], **inputs[1])) for _ in range(count)]
        return [_moments(torch.stack(parts)) for parts in zip(*draws, strict=True)]

    def repeated(count: int) -> list[Moments]:
        def copies(x: Tensor) -> Tensor:
            return x.repeat([count if d == axis % x.dim() else 1 for d in range(x.dim())])

        args, kwargs = map_leaves(lambda x: copies(x) if x.dim() else x, inputs)
        outputs = _floats(net(*args, **kwargs))
        return [_moments(y.unflatten(axis, (count, -1)).movedim(axis, 0)) for y in outputs]

    return {"in a loop": in_a_loop, "as one repeated batch": repeated}


def _has_the_noise(sampler: Sampler, truth: Sequence[Moments]) -> bool:
    """A repeated batch may fail, mix its rows, or give all copies the same masks."""
    try:
        found = sampler(_PROBED_SAMPLES)
    except _REJECTIONS:
        return False
    if [y.shape for y in found] != [y.shape for y in truth]:
        return False
    ours, theirs = (sum(float(y.var.nansum()) for y in outputs) for outputs in (found, truth))
    return theirs / 16 <= ours <= 16 * theirs  # a few samples of one value vary that much


def _seconds(sampler: Sampler, counts: Sequence[int]) -> list[float]:
    """For each count, the least time in which chunks of one size would draw so many."""
    timed: dict[int, float] = {}
    for size in sorted({2, 8, 32, *counts}):
        if size <= max(counts) and max(timed.values(), default=0) < _LONG_SECONDS:
            timed[size] = seconds_of(lambda size=size: sampler(size))  # type: ignore[misc]
    return [min(t * n / size for size, t in timed.items() if size <= n) for n in counts]


@torch.no_grad()
def fastest_sampling(
    estimator: Estimator, inputs: Inputs, truth: Sequence[Moments], counts: Sequence[int]
) -> list[Timing]:
    """For each number of samples from 2 up, the best of our sampler and of code written by hand.

    `estimator` is a sampler of the model, and `truth` its outputs' moments on these inputs.
    """

    def by_our_sampler(count: int) -> Any:
        options = dataclasses.replace(estimator.options, samples=count, seed=None)
        return sample(estimator, inputs, Request(options)).output

    with seeded(0):  # the user's generators are left as they were
        ways = _by_hand(estimator, inputs) if tensors_in(inputs) else {}
        ways = {way: sampler for way, sampler in ways.items() if _has_the_noise(sampler, truth)}
        ways['by method="sampling"'] = by_our_sampler
        times = [[Timing(t, way) for t in _seconds(each, counts)] for way, each in ways.items()]
    return [min(by_way) for by_way in zip(*times, strict=True)]
