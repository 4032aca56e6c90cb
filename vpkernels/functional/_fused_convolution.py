"""A convolution by the CPU's affine kernel, for the shapes where that beats torch's."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from .._backends.backend import is_channels_last
from .._backends.native import CpuBackend
from .._formulas.affine import Rho
from .._moments import Moments
from .._ops.dispatch import choose, is_direct, load
from ._windows import Axis, per_axis, window_table

_BFLOAT16_OUTPUTS = 128  # with fewer, gathering the windows costs more than bfloat16 saves


def convolution_axes(mean: Tensor, weight: Tensor, sizes: Sequence) -> list[Axis] | None:
    """The geometry along each axis, or None for arguments that are left to torch to judge.

    `sizes` are torch's stride, padding and dilation.
    """
    if isinstance(sizes[1], str):
        return None
    dims, axes = weight.dim() - 2, []
    each = [per_axis(size, dims, "stride, padding and dilation") for size in sizes]
    for length, kernel, stride, padding, dilation in zip(
        mean.shape[2:], weight.shape[2:], *each, strict=True
    ):
        room = length + 2 * padding - dilation * (kernel - 1)
        if min(length, kernel, stride, dilation, room) < 1 or padding < 0:
            return None
        axes.append((length, (room - 1) // stride + 1, kernel, stride, padding, dilation))
    return axes


def fused_convolution(
    mean: Tensor, var: Tensor, weight: Tensor, bias: Tensor | None, options: tuple, rho: Rho
) -> Moments | None:
    """The moments of a channels-last input, or None where torch's convolutions are faster.

    `options` are torch's stride, padding, dilation and groups.
    """
    if not (isinstance(rho, float) and is_direct(mean, var, weight, bias)):
        return None
    if mean.dtype != torch.float32 or mean.dim() != weight.dim() or choose(mean) != "cpu":
        return None
    backend, outputs = load("cpu"), len(weight)
    if not (isinstance(backend, CpuBackend) and is_channels_last(mean)):
        return None
    if options[3] != 1 or weight.shape[1] != mean.shape[1]:  # groups
        return None
    if (axes := convolution_axes(mean, weight, options[:3])) is None:
        return None
    shape = len(mean), *[axis[1] for axis in axes]
    rows, inputs = math.prod(shape), weight.shape[1:].numel()
    # torch would spend a call of few rows on forming and reordering W² and |W|.
    is_few = rows <= 2 * outputs
    is_rounded = outputs >= _BFLOAT16_OUTPUTS and backend.panels_take_bfloat16(rows, inputs, mean)
    if not ((is_few or is_rounded) and backend.suits_our_products(rows * inputs * outputs)):
        return None
    x = mean.movedim(1, -1).flatten(1, -2), var.movedim(1, -1).flatten(1, -2)
    matrix = weight.movedim(1, -1).flatten(1)
    out = backend.convolve(x, window_table(axes, mean), matrix, bias, rho)
    return Moments(*out).rearrange(lambda t: t.view(*shape, outputs).movedim(-1, 1))
