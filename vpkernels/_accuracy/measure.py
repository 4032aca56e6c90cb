"""How far moments are from a sampled reference, less the reference's own error.

The std error is the root mean square of log(std / reference std). The mean error is that of the
distance between the means, in the reference's stds. Each column of an output has its own floor for
stds, and is also judged by itself.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .._moments import Moments, widen
from .._sample_moments import difference

_FLOOR = 0.05  # a std counts as at least this share of its column's root mean square std
_LEAST_FLOOR = 1e-3  # for a column that never moves: of its magnitude, or of the others' stds
_MOST_COLUMNS = 100  # more are pooled, as in an embedding or a vocabulary
_WIDE_ROW = 1024  # values: an image or a text, whose parts have noise of their own
_NEAR = 1.6  # times a number of samples
_VALUES_PER_ROW = 4  # the values of a row share their noise, and count as at most so many


class Halves(NamedTuple):
    """The moments of two independent sets of samples."""

    moments: tuple[Moments, Moments]
    counts: tuple[int, int]
    axis: int | None = None  # of the columns, counted from the end; None: they are pooled
    is_stratified: bool = False  # then each mean is closer than that of so many independent samples


class Evidence(NamedTuple):
    """What one batch shows about one output. Both are on the CPU.

    A line has a number of noisy values, the number of samples, and the means over those values of:
    the log-ratio of stds, its square, the reference's own share of that square, and the squared
    mean error.
    """

    rows: Tensor  # a line for each row that has noisy values
    columns: Tensor  # a line for each column, or none if they are pooled


class Agreement(NamedTuple):
    """How far some moments are from the sampled ones."""

    std_error: float
    std_ratio: float  # geometric mean of std / sampled std
    mean_error: float
    equivalent_samples: float  # how many samples have this std error; at most those drawn
    reference_noise: float  # the std error of the sampled reference itself
    margins: tuple[float, float] = (0.0, 0.0)  # the standard errors of the two errors' squares
    worst_column: float = 0.0  # the error that some column surely has

    def error(self, standard_errors: float = 0.0) -> float:
        """The larger of the two errors, moved by so many standard errors. NaN is infinite."""
        errors = zip((self.std_error, self.mean_error), self.margins, strict=True)
        squares = [error**2 + standard_errors * margin for error, margin in errors]
        return max(*squares, 0.0) ** 0.5 if all(map(math.isfinite, squares)) else math.inf


def column_axis(y: Tensor, channels: int | None) -> int | None:
    """The last axis of a (rows, K) output, and otherwise the `channels` of the last layer."""
    axis = -1 if y.dim() == 2 else channels
    return axis if axis and y.dim() > -axis and 1 < y.shape[axis] <= _MOST_COLUMNS else None


def _column_means(values: Tensor, axis: int | None) -> Tensor:
    """Of the finite values, in a shape that broadcasts against them."""
    finite = torch.where(values.isfinite(), values, torch.nan)
    if axis is None or values.dim() <= -axis:
        return finite.nanmean().nan_to_num(0)
    others = [other for other in range(-values.dim(), 0) if other != axis]
    return finite.nanmean(others, keepdim=True).nan_to_num(0)


def variance_floor(reference: Moments, axis: int | None) -> Tensor:
    """The least that a variance counts as, for each column along this axis."""
    typical = _column_means(reference.var, axis)
    magnitude = _column_means(widen(reference.mean).square(), axis)
    at_rest = _LEAST_FLOOR**2 * torch.maximum(magnitude, typical.mean())
    floor = torch.where(typical > 0, _FLOOR**2 * typical, at_rest)
    return floor.clamp_min(torch.finfo(floor.dtype).tiny)


def log_std_ratio(var: Tensor, reference_var: Tensor, floor: Tensor) -> Tensor:
    return (torch.maximum(var, floor).log() - torch.maximum(reference_var, floor).log()) / 2


def without_masked(ours: Moments, reference: Moments) -> Moments:
    """`ours`, with the reference's values where a mask of −∞ or −10⁹ has absorbed all noise."""
    resolution = torch.finfo(reference.mean.dtype).eps * widen(reference.mean).abs()
    is_masked = (reference.var == 0) & (ours.var.detach() <= resolution.square())
    mean = torch.where(is_masked & (resolution > 0), reference.mean, ours.mean)
    return Moments(mean, torch.where(is_masked, 0, ours.var))


def _gap(a: Moments, b: Moments) -> Tensor:
    """Between the means. Equal infinities have none."""
    return difference(widen(a.mean), b.mean)


def pooled(halves: Halves) -> Moments:
    (a, b), (first, second) = halves.moments, halves.counts
    count, gap = first + second, _gap(b, a)
    mean = (a.mean + gap * (second / count)).to(a.mean.dtype)
    within = a.var * (first - 1) + b.var * (second - 1)
    if halves.is_stratified:  # the gap between such halves would understate the variance
        return Moments(mean, within / (count - 2))
    return Moments(mean, (within + gap.square() * (first * second / count)) / (count - 1))


def _by_row(values: Tensor) -> Tensor:
    return values.reshape(len(values) if values.dim() else 1, -1 if values.numel() else 0)


def evidence_from(ours: Moments, halves: Halves) -> Evidence:
    """Two halves of the samples differ by their noise, which gives the reference's own error."""
    reference, count = pooled(halves), sum(halves.counts)
    ours, floor = without_masked(ours, reference), variance_floor(reference, halves.axis)
    is_noisy = ((ours.var != 0) | (reference.var != 0)) & reference.var.isfinite()
    ratio = log_std_ratio(ours.var, reference.var, floor)
    noise = log_std_ratio(halves.moments[0].var, halves.moments[1].var, floor).square() / 4
    # Where every sample happened to be about equal, the sampled std says little about the gap.
    scale = torch.maximum(reference.var, ours.var / 4).clamp_min(floor)
    own = _gap(*halves.moments).square() / (4 * scale) if halves.is_stratified else 1 / (count - 2)
    errors = [ratio, ratio.square(), noise, _gap(ours, reference).square() / scale - own]
    values = torch.stack([is_noisy.to(ratio.dtype), *[torch.where(is_noisy, e, 0) for e in errors]])

    def lines(along: Tensor) -> Tensor:
        sums = along.reshape(*along.shape[:2], -1).sum(2).detach().cpu().double()
        counts = torch.full_like(sums[0], count)
        return torch.stack([sums[0], counts, *(sums[1:] / sums[0].clamp_min(1))], 1)

    none = torch.zeros(0, 6, dtype=torch.float64, device="cpu")
    if not is_noisy.numel():
        return Evidence(none, none)
    rows = lines(values if is_noisy.dim() else values[:, None])
    has_columns = halves.axis is not None and is_noisy.dim() > -halves.axis
    columns = lines(values.movedim(halves.axis or -1, 1)) if has_columns else none
    return Evidence(rows[rows[:, 0] > 0], columns)


def _worst_column(evidence: Sequence[Evidence]) -> float:
    """The largest error that a column has beyond doubt, allowing for how many there are."""
    if len({each.columns.shape for each in evidence}) > 1 or not len(evidence[0].columns):
        return 0.0
    lines = torch.stack([each.columns for each in evidence])
    values = lines[..., 0].sum(0).clamp_min(1)
    _, count, _, total, noise, shift = ((lines * lines[..., :1]).sum(0) / values[:, None]).T
    rows, count = sum(len(each.rows) for each in evidence), count.clamp_min(4)
    independent = values.clamp_max(_VALUES_PER_ROW * max(rows, 1))
    # Rare events make a column's own noise large, and both halves may have missed some of them.
    noise = torch.maximum(noise, 0.5 / (count - 1))
    sureness, squares = math.sqrt(2 * math.log(len(values))) + 1, []
    for square, own in ((total - 2 * noise, noise), (shift, 1 / count)):
        margin = ((2 * own.square() + 4 * own * square.clamp_min(0)) / independent).sqrt()
        squares.append(square - sureness * margin)
    return float(torch.cat(squares).nan_to_num(0).max().clamp_min(0)) ** 0.5


def agreement(evidence: Sequence[Evidence]) -> Agreement:
    """Sums up the evidence on one output."""
    if not any(len(each.rows) for each in evidence):
        return Agreement(0.0, 1.0, 0.0, math.inf, 0.0)
    rows = torch.cat([each.rows for each in evidence])
    weights = rows[:, 0] / rows[:, 0].sum()
    _, count, ratio, total, noise, shift = (weights @ rows).tolist()
    # Noise far beyond a Gaussian's comes from rare events, which both halves may have missed.
    gaussian = 0.5 / (count - 1)
    noise = min(noise, 3 * gaussian)
    std, shift = max(total - noise, 0.0), max(shift, 0.0)
    per_row = (rows[:, 0] / (4 * _WIDE_ROW)).clamp(_VALUES_PER_ROW, 4 * _VALUES_PER_ROW)
    independent = float(rows[:, 0].minimum(per_row).sum())  # a large image's parts count apart

    def margin(square: float, by_row: Tensor, own: float) -> float:
        between_rows = float(weights.square() @ (by_row - weights @ by_row).square())
        return max(between_rows, (2 * own**2 + 4 * own * square) / independent) ** 0.5

    margins = margin(std, rows[:, 3] - rows[:, 4], gaussian), margin(shift, rows[:, 5], 1 / count)
    # N samples' squared error falls as 1 / (N − 1). Beyond the reference's N we cannot tell.
    worth = count if std <= noise else 1 + noise * (count - 1) / std
    errors = std**0.5, math.exp(min(ratio, 99)), shift**0.5
    return Agreement(*errors, worth, noise**0.5, margins, _worst_column(evidence))


def worst(by_output: Sequence[Sequence[Evidence]], standard_errors: float = 0.0) -> Agreement:
    """The agreement of the output that is furthest off, with the worst column of any."""
    found = [agreement(evidence) for evidence in by_output] or [agreement([])]
    furthest = max(found, key=lambda each: each.error(standard_errors))
    return furthest._replace(worst_column=max(each.worst_column for each in found))


class Draws(NamedTuple):
    """A way to draw the moments of a model's outputs."""

    draw: Callable[[int], list[Moments]]  # from a number of samples, by new draws at every call
    axes: Callable[[list[Moments]], list[int | None]]  # of those outputs' columns


def pair_errors(a: Moments, b: Moments, axis: int | None) -> Tensor:
    """The squared std error and mean error between two estimates, as (2, noisy values)."""
    var = (a.var + b.var) / 2
    floor, is_noisy = variance_floor(Moments(a.mean, var), axis), (var > 0) & var.isfinite()
    # For each value that moved in one run only, about two more moved in neither.
    rarity = torch.where(torch.minimum(a.var, b.var) > 0, 1, 3)
    std = rarity * log_std_ratio(a.var, b.var, floor).square()
    mean = (widen(a.mean) - b.mean).square() / var.clamp_min(floor)
    return torch.stack([std[is_noisy], mean[is_noisy]]).cpu()


def _independent_values(var: Tensor) -> int:
    rows, width = _by_row(var).shape
    return rows * min(width, _VALUES_PER_ROW * (4 if width >= _WIDE_ROW else 1))


def own_error(sampler: Draws, count: int, values: int) -> Agreement:
    """The errors of `count` samples, for the worst output, from how pairs of runs differ.

    It draws pairs until it has seen so many independent `values`.
    """
    squares: list[list[Tensor]] = []
    independent = 0
    for _ in range(16):  # a few values measure an error roughly, so they are drawn again
        first = sampler.draw(count)
        pairs = list(zip(first, sampler.draw(count), strict=True))
        squares = squares or [[] for _ in pairs]
        for found, (a, b), axis in zip(squares, pairs, sampler.axes(first), strict=True):
            found.append(pair_errors(a, b, axis) / 2)
        sizes = [_independent_values(a.var) for a, _ in pairs]
        if (independent := independent + max(min(sizes, default=0), 1)) >= values:
            break
    means = [torch.cat(found, 1).mean(1).nan_to_num(0).tolist() for found in squares]
    std, mean = map(max, zip([0.0, 0.0], *means, strict=True))
    margins = std * (2 / independent) ** 0.5, mean * (2 / independent) ** 0.5
    return Agreement(std**0.5, 1.0, mean**0.5, count, std**0.5, margins)


def enough_samples(
    sampler: Draws,
    least: int,
    aim: float,
    may_go_on: Callable[[int], bool],
    sureness: float = 0.0,
    values: int = 32,
    is_hurried: bool = False,
) -> tuple[int, Agreement]:
    """The number of samples, from `least` up, whose own error is at most `aim`, and that error.

    Errors fall about as 1 / √samples, so each try tells how many the next needs. It tries a number
    only if `may_go_on` allows it. `sureness` is in standard errors, and `values` is as for
    `own_error`. In a hurry it trusts that law after one try.
    """
    count = least
    while (error := (found := own_error(sampler, count, values)).error(sureness)) > aim:
        more = math.ceil(1.05 * count * min((error / aim) ** 2, 4))
        if not may_go_on(more):
            break
        if is_hurried or more <= _NEAR * count:  # so near that the law holds without another try
            share = count / more
            errors = found.std_error * share**0.5, 1.0, found.mean_error * share**0.5
            margins = found.margins[0] * share, found.margins[1] * share
            return more, Agreement(*errors, more, errors[0], margins)
        count = more
    return count, found
