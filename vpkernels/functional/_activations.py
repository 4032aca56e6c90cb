"""Elementwise activations.

`approx` is "exact", "taylor" (linearised at the mean), "cubature" (the points m ± s) or "probit",
which changes sigmoid and tanh only. `inplace` is accepted and ignored: Moments are immutable.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from .._formulas import smooth
from .._formulas.activations import poison, two_point
from .._formulas.normal import normal_cdf, normal_pdf
from .._formulas.smooth import Elementwise
from .._moments import Moments, from_op, var_dtype, widen
from .._ops.activation import activate
from .._ops.curve import curve
from .._options import (
    CUBATURE,
    EXACT,
    GELU,
    SILU,
    TAYLOR,
    Activation,
    Approx,
    Shape,
    activation_for,
)
from ._checks import Value, check_like, pair, widened_pair

_SELU_ALPHA, _SELU_SCALE = 1.6732632423543772, 1.0507009873554805
_SMOOTH_THRESHOLD = 10  # from here on, softplus jumps by less than 5e-5 / β where it turns linear


def relu(x: Value, inplace: bool = False, *, approx: Approx = "exact") -> Moments:
    return from_op(activate(*pair(x), activation_for("relu", approx)))


def sigmoid(x: Value, *, approx: Approx = "exact") -> Moments:
    return from_op(activate(*pair(x), activation_for("sigmoid", approx)))


def tanh(x: Value, *, approx: Approx = "exact") -> Moments:
    return from_op(activate(*pair(x), activation_for("tanh", approx)))


def _is_rough(approx: Approx) -> bool:
    return activation_for(None, approx).approx in (TAYLOR, CUBATURE)


def _roughly(x: Value, approx: Approx, f: Elementwise, slope: Elementwise) -> Moments:
    mean, v = pair(x)
    m = poison(widen(mean), v)
    if approx == "taylor":
        m, v = f(m), torch.where(m.isnan(), m, slope(m).square() * v)
    else:
        m, v = two_point(f, m, v)
    return Moments(m.to(mean.dtype), v)


def _curve(
    x: Value, shape: int, first: float = 0.0, second: float = 0.0, slopes: Tensor | None = None
) -> Moments:
    return from_op(curve(*pair(x), shape, float(first), float(second), slopes))


def _roughly_leaky(x: Value, approx: Approx, slope: Tensor | float) -> Moments:
    return _roughly(
        x,
        approx,
        lambda m: torch.where(m > 0, m, slope * m),
        lambda m: torch.where(m > 0, torch.ones_like(m), slope),
    )


def leaky_relu(
    x: Value, negative_slope: float = 0.01, inplace: bool = False, *, approx: Approx = "exact"
) -> Moments:
    if _is_rough(approx):
        return _roughly_leaky(x, approx, negative_slope)
    return _curve(x, Shape.LEAKY_RELU, negative_slope)


def prelu(x: Value, weight: Tensor, *, approx: Approx = "exact") -> Moments:
    mean, _ = pair(x)
    dims, dtype = mean.dim(), var_dtype(mean.dtype)
    channels = mean.shape[1] if dims > 1 else 1
    if weight.numel() not in (1, channels):
        raise ValueError(
            f"weight has {weight.numel()} slopes but the input has {channels} channels"
        )
    slopes = weight.to(dtype).reshape([-1] + [1] * (dims - 2) if dims > 1 else [])
    check_like(slopes, "weight", None, mean, dtype)
    if _is_rough(approx):
        return _roughly_leaky(x, approx, slopes)
    return _curve(x, Shape.LEAKY_RELU, slopes=slopes)


def hardtanh(
    x: Value,
    min_val: float = -1.0,
    max_val: float = 1.0,
    inplace: bool = False,
    *,
    approx: Approx = "exact",
) -> Moments:
    if not -math.inf < min_val <= max_val < math.inf:
        raise ValueError(f"need finite min_val <= max_val, got {min_val} and {max_val}")
    if not _is_rough(approx):
        return _curve(x, Shape.CLAMP, min_val, max_val)
    return _roughly(
        x,
        approx,
        lambda m: m.clamp(min_val, max_val),
        lambda m: ((m > min_val) & (m < max_val)).to(m.dtype),
    )


def relu6(x: Value, inplace: bool = False, *, approx: Approx = "exact") -> Moments:
    return hardtanh(x, 0.0, 6.0, approx=approx)


def hardsigmoid(x: Value, inplace: bool = False, *, approx: Approx = "exact") -> Moments:
    if _is_rough(approx):
        return _roughly(x, approx, F.hardsigmoid, lambda m: (m.abs() < 3).to(m.dtype) / 6)
    return _curve(x, Shape.HARDSIGMOID)


def hardswish(x: Value, inplace: bool = False, *, approx: Approx = "exact") -> Moments:
    def slope(m: Tensor) -> Tensor:
        return torch.where(m.abs() < 3, m / 3 + 0.5, (m > 0).to(m.dtype))

    if _is_rough(approx):
        return _roughly(x, approx, F.hardswish, slope)
    return _curve(x, Shape.HARDSWISH)


def gelu(x: Value, approximate: str = "none", *, approx: Approx = "exact") -> Moments:
    def f(m: Tensor) -> Tensor:
        return F.gelu(m, approximate=approximate)

    if _is_rough(approx):
        return _roughly(x, approx, f, lambda m: normal_cdf(m) + m * normal_pdf(m))
    m, v = pair(x)
    mean, var = activate(m, v, Activation(GELU, EXACT, 0.0))
    # The tanh form is within 5e-4 of GELU; this keeps it exact for a certain input.
    return Moments(mean if approximate == "none" else mean + (f(m) - F.gelu(m)), var)


def silu(x: Value, inplace: bool = False, *, approx: Approx = "exact") -> Moments:
    def slope(m: Tensor) -> Tensor:
        return torch.sigmoid(m) * (1 + m * torch.sigmoid(-m))

    if _is_rough(approx):
        return _roughly(x, approx, F.silu, slope)
    return from_op(activate(*pair(x), Activation(SILU, EXACT, 0.0)))


def _scaled_elu(x: Value, alpha: float, scale: float, approx: Approx) -> Moments:
    def slope(m: Tensor) -> Tensor:
        return scale * torch.where(m > 0, 1.0, alpha * m.clamp_max(0).exp())

    if _is_rough(approx):
        return _roughly(x, approx, lambda m: scale * F.elu(m, alpha), slope)
    return _curve(x, Shape.ELU, scale * alpha, scale)


def elu(
    x: Value, alpha: float = 1.0, inplace: bool = False, *, approx: Approx = "exact"
) -> Moments:
    return _scaled_elu(x, alpha, 1.0, approx)


def selu(x: Value, inplace: bool = False, *, approx: Approx = "exact") -> Moments:
    return _scaled_elu(x, _SELU_ALPHA, _SELU_SCALE, approx)


def softplus(
    x: Value, beta: float = 1.0, threshold: float = 20.0, *, approx: Approx = "exact"
) -> Moments:
    def f(m: Tensor) -> Tensor:
        return F.softplus(m, beta, threshold)

    if beta == 0:
        raise ValueError("softplus needs a beta other than 0")
    x = from_op(widened_pair(x))
    if _is_rough(approx):
        return _roughly(x, approx, f, lambda m: torch.sigmoid(beta * m))
    if threshold >= _SMOOTH_THRESHOLD:
        return _curve(x, Shape.SOFTPLUS, beta)
    mean, var = pair(x)
    bends = sorted((0.0, threshold / beta))
    m, v = smooth.split_legendre(f, poison(widen(mean), var), var, bends)
    return Moments(m.to(mean.dtype), v)


def exp(x: Value, *, approx: Approx = "exact") -> Moments:
    mean, var = widened_pair(x)
    if _is_rough(approx):
        return _roughly(Moments(mean, var), approx, torch.exp, torch.exp)
    m, v = smooth.exp(poison(widen(mean), var), var)
    return Moments(m.to(mean.dtype), v)


def clamp(x: Moments, low: float | None, high: float | None, approx: Approx) -> Moments:
    if low is not None and high is not None:
        return hardtanh(x, low, high, approx=approx)
    if low is not None:
        return relu(x - low, approx=approx) + low
    if high is None:
        raise ValueError("clamp needs at least one bound")
    return high - relu(high - x, approx=approx)
