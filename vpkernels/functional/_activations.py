"""Elementwise activations.

`approx` is "exact", "taylor" (linearised at the mean), "cubature" (the points m ± s) or "probit",
which changes sigmoid and tanh only. `inplace` is accepted and ignored: Moments are immutable.
"""

import math
from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from .._backends.reference import smooth
from .._backends.reference.activations import poison, two_point
from .._backends.reference.normal import normal_cdf, normal_pdf
from .._backends.reference.smooth import Elementwise
from .._compat import is_transformed
from .._moments import Moments, Pair, from_op, widen
from .._ops.activation import activate
from .._ops.dispatch import is_direct
from .._options import CUBATURE, EXACT, GELU, RELU, SILU, TAYLOR, Activation, Approx, activation_for
from ._checks import Value, pair

_Exact = Callable[[Tensor, Tensor], Pair]


def relu(x: Value, inplace: bool = False, *, approx: Approx = "exact") -> Moments:
    return from_op(activate(*pair(x), activation_for("relu", approx)))


def sigmoid(x: Value, *, approx: Approx = "exact") -> Moments:
    return from_op(activate(*pair(x), activation_for("sigmoid", approx)))


def tanh(x: Value, *, approx: Approx = "exact") -> Moments:
    return from_op(activate(*pair(x), activation_for("tanh", approx)))


def _relu(m: Tensor, v: Tensor) -> Pair:
    return activate(m, v, Activation(RELU, EXACT, 0.0))


def _roughly(x: Value, approx: Approx, f: Elementwise, slope: Elementwise) -> Moments:
    mean, v = pair(x)
    m = poison(widen(mean), v)
    if approx == "taylor":
        m, v = f(m), torch.where(m.isnan(), m, slope(m).square() * v)
    else:
        m, v = two_point(f, m, v)
    return Moments(m.to(mean.dtype), v)


def _apply(x: Value, approx: Approx, f: Elementwise, slope: Elementwise, exact: _Exact) -> Moments:
    if activation_for(None, approx).approx in (TAYLOR, CUBATURE):
        return _roughly(x, approx, f, slope)
    mean, v = pair(x)
    m, v = exact(poison(widen(mean), v), v)
    return Moments(m.to(mean.dtype), v)


def _quadrature(f: Elementwise, bends: Sequence[float], scale: float | None) -> _Exact:
    def exact(m: Tensor, v: Tensor) -> Pair:
        # Picking out elements gives data-dependent shapes, and on a GPU a synchronisation.
        gather = m.is_cpu and not is_transformed() and is_direct(m.detach())
        return smooth.quadrature(f, m, v, bends, scale, gather)

    return exact


def _leaky(x: Value, negative_slope: Tensor | float, approx: Approx) -> Moments:
    return _apply(
        x,
        approx,
        lambda m: torch.where(m > 0, m, negative_slope * m),
        lambda m: torch.where(m > 0, torch.ones_like(m), negative_slope),
        lambda m, v: smooth.leaky_relu(_relu, m, v, negative_slope),
    )


def leaky_relu(
    x: Value, negative_slope: float = 0.01, inplace: bool = False, *, approx: Approx = "exact"
) -> Moments:
    return _leaky(x, negative_slope, approx)


def prelu(x: Value, weight: Tensor, *, approx: Approx = "exact") -> Moments:
    dims = len(x.shape)
    channels = x.shape[1] if dims > 1 else 1
    if weight.numel() not in (1, channels):
        raise ValueError(
            f"weight has {weight.numel()} slopes but the input has {channels} channels"
        )
    return _leaky(x, widen(weight).reshape([-1] + [1] * (dims - 2) if dims > 1 else []), approx)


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
    return _apply(
        x,
        approx,
        lambda m: m.clamp(min_val, max_val),
        lambda m: ((m > min_val) & (m < max_val)).to(m.dtype),
        lambda m, v: smooth.clamp(_relu, m, v, min_val, max_val),
    )


def relu6(x: Value, inplace: bool = False, *, approx: Approx = "exact") -> Moments:
    return hardtanh(x, 0.0, 6.0, approx=approx)


def hardsigmoid(x: Value, inplace: bool = False, *, approx: Approx = "exact") -> Moments:
    return hardtanh(Moments(*pair(x)) * (1 / 6) + 0.5, 0.0, 1.0, approx=approx)


def hardswish(x: Value, inplace: bool = False, *, approx: Approx = "exact") -> Moments:
    def slope(m: Tensor) -> Tensor:
        return torch.where(m.abs() < 3, m / 3 + 0.5, (m > 0).to(m.dtype))

    return _apply(x, approx, F.hardswish, slope, _quadrature(F.hardswish, (-3.0, 3.0), None))


def gelu(x: Value, approximate: str = "none", *, approx: Approx = "exact") -> Moments:
    def f(m: Tensor) -> Tensor:
        return F.gelu(m, approximate=approximate)

    if activation_for(None, approx).approx in (TAYLOR, CUBATURE):
        return _roughly(x, approx, f, lambda m: normal_cdf(m) + m * normal_pdf(m))
    m, v = pair(x)
    mean, var = activate(m, v, Activation(GELU, EXACT, 0.0))
    # The tanh form is within 5e-4 of GELU; this keeps it exact for a certain input.
    return Moments(mean if approximate == "none" else mean + (f(m) - F.gelu(m)), var)


def silu(x: Value, inplace: bool = False, *, approx: Approx = "exact") -> Moments:
    def slope(m: Tensor) -> Tensor:
        return torch.sigmoid(m) * (1 + m * torch.sigmoid(-m))

    if activation_for(None, approx).approx in (TAYLOR, CUBATURE):
        return _roughly(x, approx, F.silu, slope)
    return from_op(activate(*pair(x), Activation(SILU, EXACT, 0.0)))


def elu(
    x: Value, alpha: float = 1.0, inplace: bool = False, *, approx: Approx = "exact"
) -> Moments:
    def f(m: Tensor) -> Tensor:
        return F.elu(m, alpha)

    def slope(m: Tensor) -> Tensor:
        return torch.where(m > 0, 1.0, alpha * m.clamp_max(0).exp())

    return _apply(x, approx, f, slope, _quadrature(f, (0.0,), None))


def selu(x: Value, inplace: bool = False, *, approx: Approx = "exact") -> Moments:
    return elu(x, 1.6732632423543772, approx=approx) * 1.0507009873554805


def softplus(
    x: Value, beta: float = 1.0, threshold: float = 20.0, *, approx: Approx = "exact"
) -> Moments:
    def f(m: Tensor) -> Tensor:
        return F.softplus(m, beta, threshold)

    exact = _quadrature(f, (0.0,), 1 / abs(beta))
    return _apply(x, approx, f, lambda m: torch.sigmoid(beta * m), exact)


def exp(x: Value, *, approx: Approx = "exact") -> Moments:
    return _apply(x, approx, torch.exp, torch.exp, smooth.exp)


def clamp(x: Moments, low: float | None, high: float | None, approx: Approx) -> Moments:
    if low is not None and high is not None:
        return hardtanh(x, low, high, approx=approx)
    if low is not None:
        return relu(x - low, approx=approx) + low
    if high is None:
        raise ValueError("clamp needs at least one bound")
    return high - relu(high - x, approx=approx)
