"""How far moments are from a sampled reference, less the reference's own error."""

import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from .._convert.core.structure import leaves
from .._moments import Moments, widen
from .report import Agreement
from .std_error import log_std_ratio, variance_floor, without_masked


class Halves(NamedTuple):
    """The moments of two independent sets of samples."""

    moments: tuple[Moments, Moments]
    counts: tuple[int, int]


def pooled(halves: Halves) -> Moments:
    (a, b), (first, second) = halves
    count, gap = first + second, torch.where(a.mean == b.mean, 0, widen(b.mean) - a.mean)
    squares = a.var * (first - 1) + b.var * (second - 1) + gap.square() * (first * second / count)
    return Moments(a.mean + gap * (second / count), squares / (count - 1))


def agreement(pairs: Sequence[tuple[Moments, Halves]]) -> Agreement:
    """Two halves of the samples differ by their noise, which is then taken out of the error."""
    ratios, noises, shifts, count = [], [], [], 2
    for ours, halves in pairs:
        reference, count = pooled(halves), sum(halves.counts)
        ours, floor = without_masked(ours, reference), variance_floor(reference.var)
        noisy = (ours.var > 0) | (reference.var != 0)
        gap = torch.where(ours.mean == reference.mean, 0, widen(ours.mean) - reference.mean)
        ratios.append(log_std_ratio(ours.var, reference.var, floor)[noisy])
        noises.append(log_std_ratio(halves.moments[0].var, halves.moments[1].var, floor)[noisy])
        shifts.append((gap.square() / reference.var.clamp_min(floor))[noisy])
    if not sum(len(ratio) for ratio in ratios):
        return Agreement(0.0, 1.0, 0.0, count, 0.0)
    ratio = torch.cat(ratios)
    noise = torch.cat(noises).square().mean().item() / 4
    error = max(ratio.square().mean().item() - noise, 0.0)
    # The squared error of N samples falls as 1 / (N − 1). Beyond the reference's N we cannot tell.
    worth = count if error <= noise else 1 + noise * (count - 1) / error
    shift = max(torch.cat(shifts).mean().item() - 1 / count, 0.0)
    return Agreement(error**0.5, ratio.mean().exp().item(), shift**0.5, worth, noise**0.5)


def seconds_once(call: Callable[[], Any]) -> float:
    """The time of one call, until the devices that hold its results have finished."""
    start = time.perf_counter()
    results = [y.mean if isinstance(y, Moments) else y for y in leaves(call())]
    for device in {y.device for y in results if not y.is_cpu}:
        torch.get_device_module(device).synchronize(device)
    return time.perf_counter() - start


def seconds_of(call: Callable[[], Any]) -> float:
    """The best of three calls, of up to 25 if they are quick, or of fewer if they take seconds."""
    times: list[float] = []
    while (len(times) < 3 and sum(times) < 5) or (len(times) < 25 and sum(times) < 0.25):
        times.append(seconds_once(call))
    return min(times)
