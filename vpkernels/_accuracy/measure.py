"""How far moments are from a sampled reference, less the reference's own error.

The std error is the root mean square of log(std / reference std). The mean error is that of the
distance between the means, in the reference's stds.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .._moments import Moments, widen

FLOOR = 1e-3  # stds count as at least this share of the reference's root mean square std
_WIDE_ROW = 1024  # values: an image or a text, whose parts have noise of their own
_NEAR = 1.6  # times a number of samples
_VALUES_PER_ROW = 4  # the values of a row share their noise, and count as at most so many


class Halves(NamedTuple):
    """The moments of two independent sets of samples."""

    moments: tuple[Moments, Moments]
    counts: tuple[int, int]


class Agreement(NamedTuple):
    """How far some moments are from the sampled ones."""

    std_error: float
    std_ratio: float  # geometric mean of std / sampled std
    mean_error: float
    equivalent_samples: float  # how many samples have this std error; at most those drawn
    reference_noise: float  # the std error of the sampled reference itself
    margins: tuple[float, float] = (0.0, 0.0)  # the standard errors of the two errors' squares

    def error(self, standard_errors: float = 0.0) -> float:
        """The larger of the two errors, moved by so many standard errors. NaN is infinite."""
        errors = zip((self.std_error, self.mean_error), self.margins, strict=True)
        squares = [error**2 + standard_errors * margin for error, margin in errors]
        return max(*squares, 0.0) ** 0.5 if all(map(math.isfinite, squares)) else math.inf


def variance_floor(reference_var: Tensor) -> Tensor:
    return (FLOOR**2 * reference_var.nanmean()).clamp_min(torch.finfo(reference_var.dtype).tiny)


def log_std_ratio(var: Tensor, reference_var: Tensor, floor: Tensor | None = None) -> Tensor:
    floor = variance_floor(reference_var) if floor is None else floor
    return (torch.maximum(var, floor).log() - torch.maximum(reference_var, floor).log()) / 2


def without_masked(ours: Moments, reference: Moments) -> Moments:
    """`ours`, with the reference's values where a mask of −∞ or −10⁹ has absorbed all noise."""
    resolution = torch.finfo(reference.mean.dtype).eps * widen(reference.mean).abs()
    is_masked = (reference.var == 0) & (ours.var.detach() <= resolution.square())
    mean = torch.where(is_masked & (resolution > 0), reference.mean, ours.mean)
    return Moments(mean, torch.where(is_masked, 0, ours.var))


def pooled(halves: Halves) -> Moments:
    (a, b), (first, second) = halves
    count, gap = first + second, torch.where(a.mean == b.mean, 0, widen(b.mean) - a.mean)
    squares = a.var * (first - 1) + b.var * (second - 1) + gap.square() * (first * second / count)
    return Moments((a.mean + gap * (second / count)).to(a.mean.dtype), squares / (count - 1))


def _by_row(values: Tensor) -> Tensor:
    return values.reshape(len(values) if values.dim() else 1, -1 if values.numel() else 0)


def row_errors(ours: Moments, halves: Halves) -> Tensor:
    """The evidence from one output, as (rows, 6) on the CPU. `agreement` sums up any such rows.

    The columns are a row's number of noisy values, the number of samples, and the means over those
    values of: the log-ratio of stds, its square, the reference's own share of that square, and the
    squared mean error. Two halves of the samples differ by their noise, which gives that share.
    """
    reference, count = pooled(halves), sum(halves.counts)
    ours, floor = without_masked(ours, reference), variance_floor(reference.var)
    is_noisy = ((ours.var != 0) | (reference.var != 0)) & reference.var.isfinite()
    ratio = log_std_ratio(ours.var, reference.var, floor)
    noise = log_std_ratio(halves.moments[0].var, halves.moments[1].var, floor).square() / 4
    # Where every sample happened to be about equal, the sampled std says little about the gap.
    scale = torch.maximum(reference.var, ours.var / 4).clamp_min(floor)
    gap = torch.where(ours.mean == reference.mean, 0, widen(ours.mean) - reference.mean)
    values = _by_row(is_noisy).sum(1)
    columns = [ratio, ratio.square(), noise, gap.square() / scale - 1 / (count - 2)]
    means = [_by_row(torch.where(is_noisy, c, 0)).sum(1) / values.clamp_min(1) for c in columns]
    found = torch.stack([values, torch.full_like(values, count), *means], 1).detach().cpu().double()
    return found[found[:, 0] > 0]


def agreement(evidence: Sequence[Tensor]) -> Agreement:
    """Sums up results of `row_errors`."""
    if not any(len(rows) for rows in evidence):
        return Agreement(0.0, 1.0, 0.0, math.inf, 0.0)
    rows = torch.cat(list(evidence))
    weights = rows[:, 0] / rows[:, 0].sum()
    _, count, ratio, total, noise, shift = (weights @ rows).tolist()
    # Noise far beyond a Gaussian's comes from rare events, which both halves may have missed.
    gaussian = 0.5 / (count - 1)
    noise = min(noise, 3 * gaussian)
    std, shift = max(total - noise, 0.0), max(shift, 0.0)
    independent = float(rows[:, 0].clamp_max(_VALUES_PER_ROW).sum())

    def margin(square: float, by_row: Tensor, own: float) -> float:
        between_rows = float(weights.square() @ (by_row - weights @ by_row).square())
        return max(between_rows, (2 * own**2 + 4 * own * square) / independent) ** 0.5

    margins = margin(std, rows[:, 3] - rows[:, 4], gaussian), margin(shift, rows[:, 5], 1 / count)
    # N samples' squared error falls as 1 / (N − 1). Beyond the reference's N we cannot tell.
    worth = count if std <= noise else 1 + noise * (count - 1) / std
    return Agreement(std**0.5, math.exp(min(ratio, 99)), shift**0.5, worth, noise**0.5, margins)


def worst(by_output: Sequence[Sequence[Tensor]], standard_errors: float = 0.0) -> Agreement:
    """The agreement of the output that is furthest off."""
    found = [agreement(evidence) for evidence in by_output] or [agreement([])]
    return max(found, key=lambda each: each.error(standard_errors))


Sampler = Callable[[int], list[Moments]]
"""From a number of samples to each output's moments, by new draws at every call."""


def pair_errors(a: Moments, b: Moments) -> Tensor:
    """The squared std error and mean error between two estimates, as (2, noisy values)."""
    var = (a.var + b.var) / 2
    floor, is_noisy = variance_floor(var), (var > 0) & var.isfinite()
    # For each value that moved in one run only, about two more moved in neither.
    rarity = torch.where(torch.minimum(a.var, b.var) > floor, 1, 3)
    std = rarity * log_std_ratio(a.var, b.var, floor).square()
    mean = (widen(a.mean) - b.mean).square() / var.clamp_min(floor)
    return torch.stack([std[is_noisy], mean[is_noisy]]).cpu()


def _independent_values(var: Tensor) -> int:
    rows, width = _by_row(var).shape
    return rows * min(width, _VALUES_PER_ROW * (4 if width >= _WIDE_ROW else 1))


def own_error(sampler: Sampler, count: int, values: int) -> Agreement:
    """The errors of `count` samples, for the worst output, from how pairs of runs differ.

    It draws pairs until it has seen so many independent `values`.
    """
    squares: list[list[Tensor]] = []
    independent = 0
    for _ in range(16):  # a few values measure an error roughly, so they are drawn again
        pairs = list(zip(sampler(count), sampler(count), strict=True))
        squares = squares or [[] for _ in pairs]
        for found, (a, b) in zip(squares, pairs, strict=True):
            found.append(pair_errors(a, b) / 2)
        sizes = [_independent_values(a.var) for a, _ in pairs]
        if (independent := independent + max(min(sizes, default=0), 1)) >= values:
            break
    means = [torch.cat(found, 1).mean(1).nan_to_num(0).tolist() for found in squares]
    std, mean = map(max, zip([0.0, 0.0], *means, strict=True))
    margins = std * (2 / independent) ** 0.5, mean * (2 / independent) ** 0.5
    return Agreement(std**0.5, 1.0, mean**0.5, count, std**0.5, margins)


def enough_samples(
    sampler: Sampler,
    least: int,
    aim: float,
    may_go_on: Callable[[int], bool],
    sureness: float = 0.0,
    values: int = 32,
) -> tuple[int, Agreement]:
    """The number of samples, from `least` up, whose own error is at most `aim`, and that error.

    Errors fall about as 1 / √samples, so each try tells how many the next needs. It tries a number
    only if `may_go_on` allows it. `sureness` is in standard errors, and `values` is as for
    `own_error`.
    """
    count = least
    while (error := (found := own_error(sampler, count, values)).error(sureness)) > aim:
        more = math.ceil(1.05 * count * min((error / aim) ** 2, 4))
        if not may_go_on(more):
            break
        if more <= _NEAR * count:  # so near that the law holds without another try
            share = count / more
            errors = found.std_error * share**0.5, 1.0, found.mean_error * share**0.5
            margins = found.margins[0] * share, found.margins[1] * share
            return more, Agreement(*errors, more, errors[0], margins)
        count = more
    return count, found
