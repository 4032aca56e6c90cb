"""Normalisation by the input's own statistics."""

import math

import torch
from torch import Tensor

from .._moments import Pair, widen
from .affine import checked_variance

Groups = tuple[int, int, int, int, bool]
"""The rows, groups in a row, channels in a group and positions, and whether channels are last."""


def grouped(x: Tensor, groups: Groups) -> Tensor:
    """As (rows, groups, channels, positions)."""
    rows, count, channels, positions, is_channels_last = groups
    if is_channels_last:
        return x.reshape(rows, positions, count, channels).permute(0, 2, 3, 1)
    return x.reshape(rows, count, channels, positions)


def ungrouped(x: Tensor, groups: Groups, like: Tensor) -> Tensor:
    return (x.permute(0, 3, 1, 2) if groups[4] else x).reshape(like.shape)


def norm(
    mean: Tensor,
    var: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    rows: int,
    count: int,
    channels: int,
    positions: int,
    is_channels_last: bool,
    eps: float,
    is_centred: bool,
    is_rough: bool,
) -> Pair:
    """The denominator σ is the expected one, so it includes the input's variance. The variance is
    that of the linearisation (I − 1/n − y yᵀ/n) / σ, where y is the normalised mean.

    The RMS norm is not centred, and so lacks the 1/n. `is_rough` leaves only I / σ.
    """
    groups = rows, count, channels, positions, is_channels_last
    m, v = grouped(widen(mean), groups), grouped(checked_variance(var), groups)
    share = 1 / max(math.prod(m.shape[2:]), 1)

    def average(values: Tensor) -> Tensor:
        return values.mean((2, 3), keepdim=True)

    centred, noise = m - average(m) if is_centred else m, average(v)
    scale = torch.rsqrt(average(centred.square()) + noise * (1 - share if is_centred else 1) + eps)
    y = centred * scale
    if not is_rough:
        change = y * y * (average(y * y * v) - 2 * v)
        if is_centred:
            change = change + (noise - 2 * v + 2 * y * average(y * v))
        v = (v + share * change).clamp_min(0)
    if weight is not None:
        weight = weight.reshape(count, channels, 1)
        y, scale = y * weight, scale * weight
    if bias is not None:
        y = y + bias.reshape(count, channels, 1)
    return ungrouped(y, groups, mean).to(mean.dtype), ungrouped(v * scale.square(), groups, mean)
