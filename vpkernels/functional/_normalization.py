"""Normalisation by stored statistics, which is affine, and by the input's own."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .._moments import Moments, from_op, widen
from .._ops import groups as ops
from ._checks import Value, check_like, pair, widened_pair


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
    """A norm of an input seen as (rows, groups, channels, positions), over the last two axes."""

    sizes: tuple[int, int, int, int]
    weight: Tensor | None
    bias: Tensor | None
    eps: float
    is_centred: bool = True

    def standardize(self, x: Value, is_rough: bool = False) -> Moments:
        """`is_rough` takes the statistics as fixed, for a calibration's gains to correct."""
        mean, var = widened_pair(x)
        weight, bias = (None if t is None else t.to(var.dtype) for t in (self.weight, self.bias))
        for name, values in (("weight", weight), ("bias", bias)):
            if values is not None:
                check_like(values, name, None, mean, var.dtype)
        options = float(self.eps), self.is_centred, is_rough
        return from_op(ops.norm(mean, var, weight, bias, self.sizes, *options))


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
    for name, values in (("weight", weight), ("bias", bias)):
        if values is not None and values.shape != shape[-dims:]:
            raise ValueError(f"{name} must have shape {shape[-dims:]}, got {tuple(values.shape)}")
    return Grouping((math.prod(shape[:-dims]), 1, math.prod(shape[-dims:]), 1), weight, bias, eps)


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
    sizes = shape[0], num_groups, shape[1] // num_groups, math.prod(shape[2:])
    return Grouping(sizes, weight, bias, eps)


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
        y = group_norm(x, x.shape[1], weight, bias, eps)
        return from_op((y.mean.to(x.dtype), y.var))  # no autocast widens this norm
    return batch_norm(x, running_mean, running_var, weight, bias, False, momentum, eps)


def rms_norm(
    x: Value,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    eps: float | None = None,
) -> Moments:
    eps = torch.finfo(pair(x)[1].dtype).eps if eps is None else eps
    grouping = layer_grouping(x, normalized_shape, weight, None, eps)
    return Grouping(*grouping[:4], is_centred=False).standardize(x)


def unit_length(x: Moments, dim: int, eps: float) -> Moments:
    """`F.normalize`, linearised as (I − y yᵀ) / σ, where σ is the expected length and y = m / σ."""
    m = widen(x.mean)
    scale = torch.rsqrt((m.square() + x.var).sum(dim, keepdim=True).clamp_min(eps * eps))
    share = (m * scale).square()
    var = x.var * (1 - 2 * share) + share * (share * x.var).sum(dim, keepdim=True)
    return Moments((m * scale).to(widened_pair(x)[0].dtype), var.clamp_min(0) * scale.square())
