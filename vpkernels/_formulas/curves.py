"""Gaussian moments of leaky ReLU, the clamps, hardswish, ELU and softplus.

docs/method.md derives the formulas. Branches are joined by `where`, and each is fed only arguments
at which its gradient is finite.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from .._moments import Pair, root, widen
from .._options import Shape
from . import smooth
from .activations import poison, relu
from .normal import MIXTURE, mills_ratio, normal_cdf, normal_pdf, normal_tail

_LEGENDRE = [(0.5 + 0.5 * node, weight) for node, weight in smooth.legendre_nodes(4)]
_NARROW_DECAY = 0.06  # the std at which the ELU's series and its closed form are equally good
# For each term of MIXTURE, the weights in softplus² of Φ's second integral and of Φ itself.
# From bench/studies/fit_sigmoid_mixture.py.
_SQUARED_SOFTPLUS = (
    (2.0056718e-06, 1.12874638e-07),
    (2.45974726, 1.17204372),
    (-0.335756024, 0.105780627),
    (-1.11795365, 1.06045654),
    (-0.00603958948, 0.00466842973),
)


def _leaky_relu(m: Tensor, v: Tensor, slope: Tensor | float) -> Pair:
    """A line through the mean, plus `jump` times the tail beyond the kink."""
    s, is_right = root(v), (m > 0).to(m.dtype)
    a, mass, excess = normal_tail(m * (2 * is_right - 1), s)
    own, jump = is_right + (1 - is_right) * slope, 1 - slope
    tail_var, cross = mass - excess * (a + excess), 2 * own * (1 - 2 * is_right) * mass
    return own * m + jump * (s * excess), v * (own * own + jump * (jump * tail_var + cross)).relu()


def _clamped(
    m: Tensor, v: Tensor, low_knot: float, high_knot: float, order: int
) -> tuple[Tensor, list[Tensor]]:
    """The clamped mean c, and E[yᵏ] for y = clamp(x) − c and k from 0 to the order."""
    s, width = root(v), high_knot - low_knot
    is_below, is_above = m <= low_knot, m > high_knot
    centre = torch.where(is_below, low_knot, torch.where(is_above, high_knot, m))
    low, high = low_knot - centre, high_knot - centre
    a, low_mass, low_excess = normal_tail(torch.where(is_below, low_knot - m, m - low_knot), s)
    b, high_mass, high_excess = normal_tail(torch.where(is_above, m - high_knot, high_knot - m), s)
    one_side = torch.where(is_below, low_mass - high_mass, high_mass - low_mass)
    inside = [torch.where(is_below | is_above, one_side, 1 - low_mass - high_mass)]
    # Integration by parts gives each power between the knots from the two before it.
    is_wide, offset = v > min(2 * width * width, 3e38), m - centre
    is_used = ~is_wide & (offset.abs() < 13 * s)
    near, narrow_v = torch.where(is_used, offset, 0), torch.where(is_wide, 0, v)
    narrow_s = torch.where(is_wide, 0, s)
    at_low, at_high = (
        narrow_s * (low_excess + a * low_mass),
        narrow_s * (high_excess + b * high_mass),
    )
    for k in range(order):
        inside.append(
            near * inside[k] + (at_low - at_high) + k * (narrow_v * inside[max(k - 1, 0)])
        )
        at_low, at_high = at_low * low, at_high * high
    # That cancels where the std dwarfs the interval. There four Gauss–Legendre points will do.
    wide_s, sums = torch.where(is_wide, s, 1), [torch.zeros_like(m)] * (order + 1)
    for node, weight in _LEGENDRE:
        point = torch.where(is_wide, low + node * min(width, 3e38), 0)
        z = (point - offset).clamp(-13 * wide_s, 13 * wide_s) / wide_s
        term = weight * min(width, 3e38) / wide_s * normal_pdf(z) * (z.abs() < 12)
        for k in range(order + 1):
            sums[k], term = sums[k] + term, term * point
    below = torch.where(is_below, 1 - low_mass, low_mass)
    above, powers = torch.where(is_above, 1 - high_mass, high_mass), []
    for by_points, by_parts in zip(sums, inside, strict=True):
        powers.append(torch.where(is_wide, by_points, by_parts) + below + above)
        below, above = below * low, above * high
    return centre, powers


def _clamp(m: Tensor, v: Tensor, low: float, high: float) -> Pair:
    centre, (_, shift, square) = _clamped(m, v, low, high, 2)
    return (centre + shift).clamp(low, high), (square - shift * shift).clamp_min(0)


def _hardswish(m: Tensor, v: Tensor) -> Pair:
    """c (c + 3) / 6 of the clamped c, which is a parabola d y + y² / 6, plus relu(x − 3)."""
    (centre, y), (ramp, ramp_var) = _clamped(m, v, -3.0, 3.0, 4), relu(m - 3, v)
    d, high = 0.5 + centre / 3, 3 - centre
    shift, square = d * y[1] + y[2] / 6, d * (d * y[2] + y[3] / 3) + y[4] / 36
    covariance = ramp * (high * (d + high / 6) - shift)
    var = square - shift * shift + ramp_var + 2 * covariance
    return centre * (centre + 3) / 6 + shift + ramp, var.clamp_min(0)


def _decay_wide(m: Tensor, v: Tensor) -> Pair:
    """The moments of exp(min(x, 0)) − 1, from those of eᵏˣ on the left half. Needs v > 0."""
    s = v.sqrt()
    z = m.clamp(-1e6 * s - 4 * v.clamp_max(1e37), 13 * s) / s
    density = normal_pdf(z.clamp_min(-13)) * (z.abs() < 12)
    left, right = normal_cdf(-z) * (z < 12), normal_cdf(z) * (z > -12)

    def on_the_left(k: int) -> Tensor:
        b = z + k * s
        near = density * mills_ratio(torch.where(b < 0, -b, b))
        return torch.where(b < 0, (k * (m + k / 2 * v)).clamp_max(0).exp() - near, near)

    first = on_the_left(1)
    return first - left, on_the_left(2) + right * left - first * (first + 2 * right)


def _decay_narrow(m: Tensor, v: Tensor) -> Pair:
    """The same without differences: eˣ − 1 beyond the kink is a series in the tail's moments."""
    s, is_right = root(v), m > 0
    a, mass, g1 = normal_tail(torch.where(is_right, m, -m), s)
    g2 = mass - a * g1
    g3 = 2 * g1 - a * g2
    h, g4 = torch.where(is_right, -s, s), 3 * g2 - a * g3
    tail = h * (g1 + h * (g2 / 2 + h * (g3 / 6 + h * g4 / 24)))
    square = v * (g2 + h * (g3 + h * g4 * (7 / 12)))
    power = torch.where(is_right, 0, m) + v / 2
    # tanh stands in for expm1, which ONNX lacks.
    whole, less_one = power.exp(), torch.tanh(power / 2) * (power.exp() + 1)
    left_var = whole * whole * v * (1 + v / 2) - square + tail * (2 * less_one - tail)
    return (
        torch.where(is_right, tail, less_one - tail),
        torch.where(is_right, square - tail * tail, left_var),
    )


def _elu(m: Tensor, v: Tensor, left: float, right: float) -> Pair:
    """left · (exp(min(x, 0)) − 1) + right · relu(x). One of the two is always 0."""
    is_narrow, (ramp, ramp_var) = v < _NARROW_DECAY**2, relu(m, v)
    narrow = _decay_narrow(m, torch.where(is_narrow, v, 0))
    wide = _decay_wide(m, torch.where(is_narrow, 1, v))
    decay, decay_var = (torch.where(is_narrow, a, b) for a, b in zip(narrow, wide, strict=True))
    var = left * left * decay_var + right * right * ramp_var - 2 * left * right * (decay * ramp)
    return left * decay + right * ramp, var.clamp_min(0)


def softplus(m: Tensor, v: Tensor) -> Pair:
    """Gauss–Hermite below s = 1. From there on the sigmoid's mixture of Φ, integrated."""
    v, is_right = v.clamp_max(1e36), m > 0
    left = torch.where(is_right, -m, m).clamp_min(-4e19)
    mean = slope = second = torch.zeros_like(v)
    for (in_mean, _, centre, width), weights in zip(MIXTURE, _SQUARED_SOFTPLUS, strict=True):
        std = (width + v).sqrt()
        z = ((left - centre) / std).clamp_min(-13)
        _, step, excess = normal_tail(torch.where(z > 0, z, -z), torch.ones_like(z))
        step, line = torch.where(z > 0, 1 - step, step), torch.where(z > 0, z + excess, excess)
        mean, slope = mean + in_mean * std * line, slope + in_mean * step
        second = second + weights[0] * (width + v) * (z * line + step) + weights[1] * step
    is_far = left + 2.5 * v < -5  # there softplus(x) ≈ eˣ
    log_normal = (left + v / 2).clamp_max(0).exp()
    mean, slope = torch.where(is_far, log_normal, mean), torch.where(is_far, log_normal, slope)
    second = torch.where(is_far, (2 * (left + v)).clamp_max(0).exp(), second)
    return smooth.unmirrored(F.softplus, m, v, mean, second, slope)


def curve(
    mean: Tensor, var: Tensor, slopes: Tensor | None, shape: int, first: float, second: float
) -> Pair:
    """`first` and `second` are the parameters of csrc/problems.h. `slopes` stand for the first."""
    m = poison(widen(mean), var)
    if shape == Shape.LEAKY_RELU:
        m, v = _leaky_relu(m, var, first if slopes is None else slopes)
    elif shape == Shape.CLAMP:
        m, v = _clamp(m, var, first, second)
    elif shape == Shape.HARDSIGMOID:
        m, v = _clamp(m + 3, var, 0.0, 6.0)
        m, v = m / 6, v / 36
    elif shape == Shape.HARDSWISH:
        m, v = _hardswish(m, var)
    elif shape == Shape.ELU:
        m, v = _elu(m, var, first, second)
    else:
        m, v = softplus(first * m, first * first * var)
        m, v = m / first, v / (first * first)
    return m.to(mean.dtype), v
