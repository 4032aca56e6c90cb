"""From the values of an output at each point to its moments. docs/method.md has the formulas."""

import torch
from torch import Tensor

from ..._formulas.affine import std_of
from ..._moments import Moments, widen
from ..._rules import Readout
from ..._sample_moments import RunningMoments, difference
from ...functional._channels import Step


def along(numbers: Tensor, axis: int | None, like: Tensor) -> Tensor:
    """(points, channels), shaped and typed to broadcast against `like`, a stack of points."""
    after = 0 if axis is None else -axis - 1
    shape = (*[1] * (like.dim() - 2 - after), -1, *[1] * after) if like.dim() > 1 else ()
    return numbers.to(like).view(numbers.shape[0], *shape)


def _deviations(stack: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    """The weighted mean, and each point's distance from it. `weights` broadcast."""
    wide = widen(stack)
    gaps = difference(wide, wide[0])  # so that equal points have no spread at all
    shift = (gaps * weights).sum(0)
    return wide[0] + shift, gaps - shift


def own_numbers(numbers: Tensor, axis: int | None, points: range, like: Tensor) -> Tensor:
    """These points' numbers, to broadcast against the stack `like`."""
    return along(numbers[points.start : points.stop], axis, like)


class RunningReadout:
    """The fitted moments of an output, from sums over its points, so that none has to be kept.

    With g for a point's distance from the first, the mean's is m = Σ u g. The spread is then
    Σ w g² − 2 m Σ w g + m² Σ w.
    """

    def __init__(self, weights: Tensor, readout: Readout) -> None:
        self.weights, self.readout, self.count = weights, readout, 0
        self.sums: list[Tensor] = []

    def add(self, stack: Tensor) -> None:
        """The next points."""
        wide, points = widen(stack), range(self.count, self.count + stack.shape[0])
        if not self.count:
            self.first, self.dtype = wide[0], stack.dtype
        gaps = difference(wide, self.first)  # so that equal points have no spread at all
        shift = (gaps * own_numbers(self.weights[:, None], None, points, wide)).sum(0)
        weighted = gaps * own_numbers(self.readout.var_weights, self.readout.axis, points, wide)
        sums = [shift, weighted.sum(0), (weighted * gaps).sum(0)]
        self.sums = [a + b for a, b in zip(self.sums, sums, strict=True)] if self.count else sums
        self.count = points.stop

    def result(self) -> Moments:
        (shift, linear, square), readout = self.sums, self.readout
        total = along(readout.var_weights.sum(0)[None], readout.axis, shift[None])[0]
        spread = (square + shift * (shift * total - 2 * linear)).clamp_min(0)
        mean, var = _corrected(self.first + shift, spread, readout)
        return Moments(mean.to(self.dtype), var)


def _corrected(mean: Tensor, spread: Tensor, readout: Readout) -> Moments:
    axis = readout.axis
    units, share, floor, shift = [
        along(numbers[None], axis, mean[None])[0]
        for numbers in (readout.units, readout.share, readout.floor, readout.shift)
    ]
    if axis is not None:
        floor = floor + share * (spread / units).mean(axis, keepdim=True)
    # A value that no point moves, such as a masked logit, stays certain.
    var = spread + floor * (spread > 0)
    moments = Moments(torch.addcmul(mean, shift, std_of(var)), var)
    return moments if readout.terms is None else readout.terms.applied_to(Step(moments, axis))


def weighted_moments(stack: Tensor, weights: Tensor, batch_dim: int | None) -> Moments | Tensor:
    """The plain weighted moments of a stack of points. Given `batch_dim`, each row's covariance."""
    weights = along(weights[:, None], None, widen(stack))
    mean, deviations = _deviations(stack, weights)
    if batch_dim is None:
        return Moments(mean.to(stack.dtype), (deviations.square() * weights).sum(0))
    return RunningMoments(batch_dim).squares_of(deviations * weights.sqrt())


def with_moments(stack: Tensor, weights: Tensor, moments: Moments) -> Tensor:
    """The points, moved and stretched value by value until they have these weighted moments."""
    weights = along(weights[:, None], None, widen(stack))
    deviations = _deviations(stack, weights)[1]
    own = (deviations.square() * weights).sum(0)
    stretch = std_of(moments.var) * torch.where(own > 0, own, 1).rsqrt()
    return torch.addcmul(widen(moments.mean), deviations, stretch).to(stack.dtype)
