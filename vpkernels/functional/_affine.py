"""Linear layers and convolutions."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .._compat import is_transformed
from .._formulas.affine import Rho, contract, is_autocast
from .._moments import Moments, from_op, shared, var_dtype, widen
from .._ops import linear as ops
from .._ops.dispatch import is_direct
from .._options import Approx, activation_for
from ._checks import Value, autocast, check_like, checked_rho, fraction, unpack
from ._fused_convolution import fused_convolution
from ._windows import per_axis

Sizes = int | Sequence[int]


def _parameter_var(
    var: Tensor | None, name: str, shape: tuple[int, ...], x: Tensor
) -> Tensor | None:
    if var is None:
        return None
    if isinstance(var, Tensor):
        var = widen(var)
    check_like(var, name, shape, x, var_dtype(x.dtype))
    return var


def linear(
    x: Value,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    rho: Rho = 0.0,
    dropout: float = 0.0,
    activation: str | None = None,
    approx: Approx = "exact",
    weight_var: Tensor | None = None,
    bias_var: Tensor | None = None,
) -> Moments:
    """Dropout, the affine map and "relu", "sigmoid" or "tanh", in one kernel.

    `x` is (*, inputs) and `weight` (outputs, inputs). The variance before the activation is
    (1 − ρ) W² v + ρ (|W| √v)², plus that of Gaussian weights given `weight_var` or `bias_var`.
    """
    mean, var = unpack(x)
    if is_autocast(mean):
        mean, weight, bias = autocast(mean, mean, weight, bias)
    dtype = mean.dtype
    check_like(weight, "weight", None, mean, dtype)
    shape = weight.shape
    if len(shape) != 2:
        raise ValueError(f"weight must have shape (outputs, inputs), got {tuple(shape)}")
    if mean.ndim == 0 or mean.size(-1) != shape[1]:
        raise ValueError(
            f"input has shape {tuple(mean.shape)} but weight, of shape {tuple(shape)}, "
            f"takes width {shape[1]}"
        )
    if bias is not None:
        check_like(bias, "bias", (shape[0],), mean, dtype)
    if weight_var is not None or bias_var is not None:
        weight_var = _parameter_var(weight_var, "weight_var", shape, mean)
        bias_var = _parameter_var(bias_var, "bias_var", (shape[0],), mean)
    dropout = fraction(dropout, "dropout")
    if dropout == 1:
        mean, var, dropout = mean * 0, None if var is None else var * 0, 0.0
    options = checked_rho(rho, mean), dropout, activation_for(activation, approx)
    result = from_op(ops.linear(mean, var, weight, bias, weight_var, bias_var, *options))
    return shared(result) if var is not None or dropout else result


def keeps_positions(kernel: Sequence[int], options: Mapping[str, Any]) -> bool:
    """Whether a convolution with these of torch's options centres each output on an input."""
    stride, dilation = options.get("stride", 1), options.get("dilation", 1)
    padding = options.get("padding", 0)
    if padding == "same":
        return True
    sizes = [
        per_axis(0 if v == "valid" else v, len(kernel), "") for v in (stride, padding, dilation)
    ]
    is_centred = [
        s == 1 and 2 * p == d * (k - 1) for k, s, p, d in zip(kernel, *sizes, strict=True)
    ]
    return all(is_centred) and not any(per_axis(options.get("output_padding", 0), len(kernel), ""))


def _convolve(
    convolution: Callable[..., Tensor],
    x: Value,
    weight: Tensor,
    bias: Tensor | None,
    options: tuple,
    rho: Rho,
    weight_var: Tensor | None,
    bias_var: Tensor | None,
) -> Moments:
    mean, var = unpack(x)
    mean, weight, bias = autocast(mean, mean, weight, bias)
    check_like(weight, "weight", None, mean, mean.dtype)
    weight_var = _parameter_var(weight_var, "weight_var", weight.shape, mean)
    if bias_var is not None:
        bias_var = _parameter_var(
            bias_var, "bias_var", (bias_var if bias is None else bias).shape, mean
        )
    rho = checked_rho(rho, mean)
    is_transposed = len(options) == 5
    if var is not None and weight_var is None and bias_var is None and not is_transposed:
        if bias is not None:
            check_like(bias, "bias", tuple(weight.shape[:1]), mean, mean.dtype)
        if (fused := fused_convolution(mean, var, weight, bias, options, rho)) is not None:
            return shared(fused)

    def apply(values: Tensor, kernel: Tensor, offset: Tensor | None) -> Tensor:
        return convolution(values, kernel, offset, *options)

    out, out_var = contract(apply, mean, var, weight, bias, rho, weight_var, bias_var).moments(rho)
    result = Moments(out, _not_below_zero(out_var, var))
    return result if var is None and weight_var is None and bias_var is None else shared(result)


def _not_below_zero(out_var: Tensor, var: Tensor | None) -> Tensor:
    """Undoes the rounding by which Winograd and FFT convolutions leave a variance below zero.

    A negative variance in the input must not hide behind that, so it makes the result NaN.
    """
    in_place = is_direct(out_var) and not is_transformed()
    if in_place and out_var.is_cpu and (out_var.numel() == 0 or out_var.amin().item() >= 0):
        return out_var
    floor = out_var.new_zeros(())
    if var is not None and var.numel() > 0:
        floor = floor.masked_fill(var.detach().amin(list(range(var.dim()))) < 0, torch.nan)
    return out_var.clamp_min_(floor) if in_place else out_var.clamp_min(floor)


def _convolution(twin: Callable[..., Tensor]) -> Callable[..., Moments]:
    def convolution(
        x: Value,
        weight: Tensor,
        bias: Tensor | None = None,
        stride: Sizes = 1,
        padding: Sizes | str = 0,
        dilation: Sizes = 1,
        groups: int = 1,
        *,
        rho: Rho = 0.0,
        weight_var: Tensor | None = None,
        bias_var: Tensor | None = None,
    ) -> Moments:
        """The ρ-bounded affine map as a convolution, with the arguments of torch's."""
        options = stride, padding, dilation, groups
        return _convolve(twin, x, weight, bias, options, rho, weight_var, bias_var)

    return convolution


def _transposed(twin: Callable[..., Tensor]) -> Callable[..., Moments]:
    def transposed_convolution(
        x: Value,
        weight: Tensor,
        bias: Tensor | None = None,
        stride: Sizes = 1,
        padding: Sizes = 0,
        output_padding: Sizes = 0,
        groups: int = 1,
        dilation: Sizes = 1,
        *,
        rho: Rho = 0.0,
        weight_var: Tensor | None = None,
        bias_var: Tensor | None = None,
    ) -> Moments:
        """The ρ-bounded affine map as a transposed convolution, with the arguments of torch's."""
        options = stride, padding, output_padding, groups, dilation
        return _convolve(twin, x, weight, bias, options, rho, weight_var, bias_var)

    return transposed_convolution


conv1d, conv2d, conv3d = _convolution(F.conv1d), _convolution(F.conv2d), _convolution(F.conv3d)
conv_transpose1d = _transposed(F.conv_transpose1d)
conv_transpose2d = _transposed(F.conv_transpose2d)
conv_transpose3d = _transposed(F.conv_transpose3d)
