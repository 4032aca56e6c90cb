"""Gaussian moments of ReLU, sigmoid and tanh. docs/method.md derives the formulas.

Branches are joined by `where`, and each is fed only arguments at which its gradient is finite.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from .._moments import Pair, root, widen
from .._options import (
    CUBATURE,
    GELU,
    IDENTITY,
    PROBIT,
    RELU,
    SIGMOID,
    SILU,
    TANH,
    TAYLOR,
    Activation,
)
from . import smooth
from .normal import MIXTURE, normal_cdf, normal_tail

_LARGEST = 1e37  # tanh doubles its argument, which may overflow
# Six-point Gauss–Hermite, as (node², weight) for each pair of nodes.
_HERMITE = (
    (0.3803270183793, 0.4088284695560),
    (3.5689854970442, 0.0886157460419),
    (11.0506874845765, 0.0025557844021),
)


def relu(m: Tensor, v: Tensor) -> Pair:
    # Not `where`, which would take half of the time in ONNX Runtime.
    s, positive = root(v), (m > 0).to(m.dtype)
    a, mass, excess = normal_tail(m * (2 * positive - 1), s)
    active = (positive - mass).abs()
    return torch.relu(m) + s * excess, v * (active - excess * (a + excess)).clamp_min(0)


def _sigmoid_slope(x: Tensor) -> Tensor:
    small = torch.sigmoid(torch.where(x > 0, -x, x))
    return small * (1 - small)


def _sigmoid_narrow(m: Tensor, v: Tensor) -> Pair:
    value, w = torch.sigmoid(m), _sigmoid_slope(m)
    first = second = torch.zeros_like(v)
    for squared_node, weight in _HERMITE:
        u = squared_node * v
        y = torch.zeros_like(u)  # 2 (cosh √u − 1)
        for order in range(16, 0, -2):
            y = (y + 2 / math.factorial(order)) * u
        n = y / (1 + w * y)
        first, second = first + weight * n, second + weight * n * n
    b = 1 - 2 * value
    return value + w * b * first, w * w * (2 * first + b * b * (second - first * first))


def _sigmoid_wide(m: Tensor, v: Tensor) -> Pair:
    left = torch.where(m > 0, -m, m)
    mean = second = torch.zeros_like(v)
    for in_mean, in_square, centre, width in MIXTURE:
        cdf = normal_cdf((left - centre) * torch.rsqrt(width + v))
        mean, second = mean + in_mean * cdf, second + in_square * cdf
    far = left + 2.5 * v < -5  # there σ(x) ≈ eˣ
    mean = torch.where(far, (left + v / 2).clamp_max(0).exp(), mean)
    second = torch.where(far, (2 * (left + v)).clamp_max(0).exp(), second)
    return torch.where(m > 0, 1 - mean, mean), (second - mean * mean).clamp_min(0)


def _sigmoid(m: Tensor, v: Tensor, approx: int, probit_scale: float) -> Pair:
    m, v = m.clamp(-_LARGEST, _LARGEST), v.clamp_max(_LARGEST)
    if approx == TAYLOR:
        return torch.sigmoid(m), _sigmoid_slope(m).square() * v
    if approx == PROBIT:
        k = torch.rsqrt(1 + probit_scale * v)
        return torch.sigmoid(k * m), _sigmoid_slope(k * m) * (probit_scale * v * k * k / (1 + k))
    is_wide = v >= 1
    narrow, wide = _sigmoid_narrow(m, torch.where(is_wide, 1.0, v)), _sigmoid_wide(m, v)
    return torch.where(is_wide, wide[0], narrow[0]), torch.where(is_wide, wide[1], narrow[1])


def two_point(f: Callable[[Tensor], Tensor], m: Tensor, v: Tensor) -> Pair:
    """Cubature in one dimension: the points m ± s with weights ½."""
    s = root(v)
    high, low = f(m + s), f(m - s)
    return (high + low) / 2, ((high - low) / 2).square()


def poison(m: Tensor, v: Tensor) -> Tensor:
    """The mean, made NaN where the variance is negative, so that no plausible number results."""
    if torch.onnx.is_in_onnx_export():
        return m + v.clamp_max(0).sqrt()
    return torch.where(v >= 0, m, math.nan)


def activate(mean: Tensor, var: Tensor, activation: Activation) -> Pair:
    function, approx, probit_scale = activation
    if function == IDENTITY:
        return mean, var
    m = poison(widen(mean), var)
    if approx == CUBATURE:
        m, v = two_point(
            {RELU: torch.relu, SIGMOID: torch.sigmoid, TANH: torch.tanh}[function], m, var
        )
    elif function == RELU and approx == TAYLOR:
        m, v = torch.relu(m), var * torch.where(m > 0, 1.0, torch.relu(m))
    elif function == RELU:
        m, v = relu(m, var)
    elif function == TANH:
        m, v = _sigmoid(2 * m, 4 * var, approx, probit_scale)
        m, v = 2 * m - 1, 4 * v
    elif function == SIGMOID:
        m, v = _sigmoid(m, var, approx, probit_scale)
    elif function in (GELU, SILU):
        # Their formulas overflow long after both have become the ReLU.
        is_huge, gated = (
            (var > 1e14) | (m.abs() > 1e9),
            smooth.gelu if function == GELU else smooth.silu,
        )
        near = gated(torch.where(is_huge, 0.0, m), torch.where(is_huge, 1.0, var))
        m, v = (torch.where(is_huge, a, b) for a, b in zip(relu(m, var), near, strict=True))
    else:
        raise ValueError(f"there is no activation number {function}")
    return m.to(mean.dtype), v
