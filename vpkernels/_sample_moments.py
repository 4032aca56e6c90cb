"""Sample moments in constant memory, unbiased also where samples are stratified.

Groups of samples are independent, though the samples within one may not be. So the variance is the
mean spread within a group, divided by its size, plus the unbiased variance of the groups' means.
"""

import torch
from torch import Tensor

from ._moments import Moments, var_dtype, widen, zero_var

_LARGEST_GROUP = 16


@torch.compiler.assume_constant_result
def group_size(samples: int) -> int:
    """Groups count alike, so the last one should be about as large as the others."""
    sizes = range(1, min(_LARGEST_GROUP, (samples + 1) // 2) + 1)
    return max([size for size in sizes if -samples % size <= size // 4])


def difference(a: Tensor, b: Tensor) -> Tensor:
    return torch.where(a == b, 0, a - b)  # a masked −∞ stays so


def _in_groups(gaps: Tensor, size: int) -> list[Tensor]:
    """The whole groups as (groups, size, ...), and then a smaller last one if there is one."""
    count = gaps.shape[0]
    whole = count - count % size
    if whole == count:
        return [gaps.unflatten(0, (count // size, size))]
    last = gaps[None, whole:]
    return [gaps[:whole].unflatten(0, (whole // size, size)), last] if whole else [last]


def moments_of(samples: Tensor, size: int) -> Moments:
    """The moments of samples that are all at hand, and come in independent groups of `size`."""
    wide = widen(samples)
    first, means, within = wide[0], [], []
    for groups in _in_groups(difference(wide, first), size):
        means.append(groups.mean(1))
        within.append((groups - means[-1].unsqueeze(1)).square().mean(1))
    mean, spread = [torch.cat(found) if len(found) > 1 else found[0] for found in (means, within)]
    shift, count = mean.mean(0), mean.shape[0]
    var = torch.add(spread, (mean - shift).square(), alpha=count / (count - 1))
    return Moments((first + shift).to(samples.dtype), var.mean(0))


def group_sums(samples: Tensor, centre: Tensor, size: int) -> Tensor:
    """Over groups of samples, the sums of a group's mean, its square, and the group's spread.

    They are taken about `centre`, which is one sample, so that little cancels.
    """
    # Not `difference`, which would take the gradient from every sample that equals the centre.
    is_masked, parts = (samples == centre) & centre.isinf(), []
    for groups in _in_groups(torch.where(is_masked, 0, widen(samples) - centre), size):
        mean = groups.mean(1)
        spread = (groups - mean.unsqueeze(1)).square().mean(1)
        parts.append(torch.stack([mean.sum(0), mean.square().sum(0), spread.sum(0)]))
    return parts[0] if len(parts) == 1 else parts[0] + parts[1]


def moments_from_sums(sums: Tensor, centre: Tensor, groups: int) -> Moments:
    """The moments of so many groups, from the total of their `group_sums`."""
    shift, square, spread = sums / groups
    between = (square - shift.square()).clamp_min(0) * (groups / (groups - 1))
    return Moments((widen(centre) + shift).to(centre.dtype), spread + between)


def without_spread(y: Tensor, batch_dim: int | None) -> Moments | Tensor:
    """The Moments of a certain output. Given `batch_dim`, each row's covariance."""
    if batch_dim is None:
        return Moments(y, zero_var(y))
    certain = RunningMoments(batch_dim)
    certain.add(y.detach()[None])
    return certain.squares


class RunningMoments:
    """Chan's update. Given `batch_dim`, it keeps each row's covariance in place of variances."""

    mean: Tensor

    def __init__(self, batch_dim: int | None = None) -> None:
        self.count, self.batch_dim = 0, batch_dim

    def squares_of(self, gaps: Tensor) -> Tensor:
        if self.batch_dim is None:
            return gaps[0].square() if len(gaps) == 1 else gaps.square().sum(0)
        axis = self.batch_dim % (gaps.dim() - 1) + 1 if gaps.dim() > 2 else 1
        rows = gaps.movedim(axis, 0) if gaps.dim() > 1 else gaps[None]
        rows = rows.reshape(len(rows), len(gaps), -1)
        return rows.mT @ rows

    def add(self, samples: Tensor) -> None:
        wide, count = widen(samples), len(samples)
        mean = wide[0]
        if self.count and mean.shape != self.mean.shape:
            raise ValueError(
                f"an output's shape changed between samples, from {tuple(self.mean.shape)} "
                f"to {tuple(mean.shape)}"
            )
        if self.count == 0:
            self.dtype, self.mean = samples.dtype, wide[0].clone()
            self.squares = self.squares_of(torch.zeros_like(mean)[None])
        if count > 1:  # about the first, so that equal samples have no spread at all
            gaps = difference(wide, wide[0])
            shift = gaps.mean(0)
            self.squares += self.squares_of(gaps.sub_(shift))
            mean = wide[0] + shift
        step, total = difference(mean, self.mean), self.count + count
        self.squares.add_(self.squares_of(step[None]), alpha=self.count * count / total)
        self.mean.add_(step, alpha=count / total)
        self.count = total

    def moments(self) -> Moments:
        var = self.squares / (self.count - 1)
        return Moments(self.mean.to(self.dtype, copy=True), var.to(var_dtype(self.dtype)))


class GroupedMoments:
    """The moments of `samples` that come in independent groups of `size`."""

    def __init__(self, samples: int, size: int, batch_dim: int | None) -> None:
        self.left, self.size, self.batch_dim = samples, size, batch_dim
        self.group, self.means = RunningMoments(batch_dim), RunningMoments(batch_dim)
        self.within: Tensor | float = 0.0
        self.at_once: Moments | None = None

    def add(self, samples: Tensor) -> None:
        self.dtype, is_first = samples.dtype, not (self.group.count or self.means.count)
        if is_first and samples.shape[0] == self.left and self.batch_dim is None:
            self.at_once = moments_of(samples, self.size)
            return None
        if self.size == 1:
            return self.means.add(samples)
        while len(samples):
            whole = 0 if self.group.count else len(samples) // self.size * self.size
            part = samples[: whole or self.size - self.group.count]
            samples, self.left = samples[len(part) :], self.left - len(part)
            if whole:
                self._add_groups(widen(part).unflatten(0, (-1, self.size)))
                continue
            self.group.add(part)
            if self.group.count == self.size or self.left == 0:
                self.within = self.within + self.group.squares / self.group.count
                self.means.add(self.group.mean[None])
                self.group = RunningMoments(self.batch_dim)

    def _add_groups(self, groups: Tensor) -> None:
        gaps = difference(groups, groups[:, :1])
        shift = gaps.mean(1, keepdim=True)
        self.within = (
            self.within + self.means.squares_of(gaps.sub_(shift).flatten(0, 1)) / self.size
        )
        self.means.add(groups[:, 0] + shift[:, 0])

    def result(self) -> Moments | Tensor:
        if self.at_once is not None:
            return self.at_once
        spread = self.within / self.means.count + self.means.squares / (self.means.count - 1)
        return (
            spread
            if self.batch_dim is not None
            else Moments(self.means.mean.to(self.dtype), spread)
        )
