"""From the values of an output at each point to its moments. docs/method.md has the formulas."""

import torch
from torch import Tensor

from ..._formulas.affine import std_of
from ..._moments import Moments, widen
from ..._rules import Readout
from ...functional._channels import Step
from ..sampling.statistics import RunningMoments, difference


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


def read_out(stack: Tensor, weights: Tensor, readout: Readout) -> Moments:
    """The fitted moments of an output, from its stack of points."""
    axis, wide = readout.axis, widen(stack)
    mean, deviations = _deviations(wide, along(weights[:, None], None, wide))
    spread = (deviations.square() * along(readout.var_weights, axis, wide)).sum(0)
    units, share, floor, shift = [
        along(numbers[None], axis, wide)[0]
        for numbers in (readout.units, readout.share, readout.floor, readout.shift)
    ]
    if axis is not None:
        floor = floor + share * (spread / units).mean(axis, keepdim=True)
    # A value that no point moves, such as a masked logit, stays certain.
    var = spread + floor * (spread > 0)
    moments = Moments(torch.addcmul(mean, shift, std_of(var)), var)
    if readout.terms is not None:
        moments = readout.terms.applied_to(Step(moments, axis))
    return Moments(moments.mean.to(stack.dtype), moments.var)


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
