"""Normalisation by stored statistics, which is affine, and by the input's own."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .._compat import is_transformed
from .._moments import Moments, widen
from .._ops.dispatch import is_direct
from ._checks import Value, pair


def _per_channel(values: Tensor, dims: int) -> Tensor:
    return values.reshape([-1] + [1] * (dims - 2))


def batch_norm(
    x: Value,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Moments:
    """Batch norm as in evaluation."""
    if training or running_mean is None or running_var is None:
        raise ValueError(
            "batch norm of an uncertain value needs running statistics and evaluation mode: "
            "with batch statistics a row's result would depend on the other rows"
        )
    mean, var = pair(x)
    out = F.batch_norm(mean, running_mean, running_var, weight, bias, False, momentum, eps)
    gain = (1 if weight is None else widen(weight).square()) / (widen(running_var) + eps)
    return Moments(out, var * _per_channel(gain, var.dim()))


class Grouping(NamedTuple):
    """A norm over the last two axes of its input reshaped to `groups`.

    The last axis never mixes channels with positions, so a channels-last input needs no copy.
    """

    groups: tuple[int, ...]
    weight: Tensor | None
    bias: Tensor | None
    eps: float

    def _across(self, averages: Tensor) -> Tensor:
        """Each group's average, from those along the last axis and in their shape."""
        if self.groups[-2] == 1:
            return averages
        return averages.mean(-2, keepdim=True).expand(averages.shape).contiguous()

    def _average(self, values: Tensor) -> Tensor:
        return self._across(values.mean(-1, keepdim=True))

    def standardize(self, x: Value, is_rough: bool = False) -> Moments:
        """The denominator is the expected one, so it includes the input's variance. The variance is
        that of the linearisation (I − 1/n − y yᵀ/n) / σ, where y is the normalised mean.

        `is_rough` leaves I / σ, at a third of the cost, for a calibration's gains to correct.
        """
        (mean, var), n = pair(x), self.groups[-2] * self.groups[-1]
        m, v = widen(mean).reshape(self.groups), var.reshape(self.groups)
        centred, noise = m - self._average(m), self._average(v)
        in_place = is_direct(m, v, self.weight, self.bias) and not is_transformed()
        times, plus = (Tensor.mul_, Tensor.add_) if in_place else (torch.mul, torch.add)
        if in_place and m.is_contiguous():  # in one pass, but without a second derivative at 0
            lengths = torch.linalg.vector_norm(centred, dim=-1, keepdim=True)
            squares = self._across(lengths.square() / self.groups[-1])
        else:
            squares = self._average(centred.square())
        scale = torch.rsqrt(torch.add(squares, noise, alpha=1 - 1 / n) + self.eps)
        y = times(centred, scale)
        if not is_rough:
            weighted = y * v
            first, second = self._average(weighted), self._average(times(weighted, y))
            # (1 − 2/n) v + noise/n + y (2 first + y (second − 2 v)) / n
            from_others = plus(times(plus(v * (-2 / n), second / n), y), first * (2 / n))
            from_others = plus(times(from_others, y), noise / n)
            v = times(plus(from_others, v, alpha=1 - 2 / n).clamp_min(0), scale.square())
        else:
            v = v * scale.square()
        y, v = y.reshape(mean.shape), v.reshape(mean.shape)
        if self.weight is not None:
            y, v = times(y, self.weight), times(v, widen(self.weight).square())
        return Moments((y if self.bias is None else plus(y, self.bias)).to(mean.dtype), v)


def layer_grouping(
    x: Value,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Grouping:
    shape, dims = tuple(x.shape), len(normalized_shape)
    if shape[-dims:] != tuple(normalized_shape):
        raise ValueError(
            f"input has shape {shape} but normalized_shape is {tuple(normalized_shape)}"
        )
    return Grouping((math.prod(shape[:-dims]), 1, math.prod(shape[-dims:])), weight, bias, eps)


def channel_grouping(
    x: Value,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Grouping:
    shape = tuple(x.shape)
    if len(shape) < 2 or shape[1] % num_groups:
        raise ValueError(f"input of shape {shape} cannot be split into {num_groups} channel groups")
    for name, values in (("weight", weight), ("bias", bias)):
        if values is not None and values.shape != (shape[1],):
            raise ValueError(f"input has {shape[1]} channels but {name} has {values.numel()}")
    weight, bias = (None if t is None else _per_channel(t, len(shape)) for t in (weight, bias))
    groups = shape[0], num_groups, shape[1] // num_groups, math.prod(shape[2:])
    return Grouping(groups, weight, bias, eps)


def layer_norm(
    x: Value,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Moments:
    return layer_grouping(x, normalized_shape, weight, bias, eps).standardize(x)


def group_norm(
    x: Value,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Moments:
    return channel_grouping(x, num_groups, weight, bias, eps).standardize(x)


def instance_norm(
    x: Value,
    running_mean: Tensor | None = None,
    running_var: Tensor | None = None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    use_input_stats: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Moments:
    """Running statistics are read, never updated."""
    if use_input_stats:
        return group_norm(x, x.shape[1], weight, bias, eps)
    return batch_norm(x, running_mean, running_var, weight, bias, False, momentum, eps)


def _rescaled(m: Tensor, v: Tensor, dims: list[int], scale: Tensor, count: int) -> Moments:
    """y = scale · m for a scale of 1 / √(Σ x² / count), linearised: (I − y yᵀ / count) · scale."""
    y = m * scale
    share = y.square() / count
    var = v * (1 - 2 * share) + share * (share * v).sum(dims, keepdim=True)
    return Moments(y, var.clamp_min(0) * scale.square())


def rms_norm(
    x: Value,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    eps: float | None = None,
) -> Moments:
    (mean, var), dims = pair(x), list(range(-len(normalized_shape), 0))
    m, eps = widen(mean), torch.finfo(var.dtype).eps if eps is None else eps
    scale = torch.rsqrt((m.square() + var).mean(dims, keepdim=True) + eps)
    y = _rescaled(m, var, dims, scale, math.prod(normalized_shape))
    y = y if weight is None else y * weight
    return Moments(y.mean.to(mean.dtype), y.var)


def unit_length(x: Moments, dim: int, eps: float) -> Moments:
    """`F.normalize`."""
    m = widen(x.mean)
    scale = torch.rsqrt((m.square() + x.var).sum(dim, keepdim=True).clamp_min(eps * eps))
    y = _rescaled(m, x.var, [dim], scale, 1)
    return Moments(y.mean.to(x.mean.dtype), y.var)
