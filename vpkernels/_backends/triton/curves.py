"""The activations of csrc/curves.h, which explains the formulas, and their kernel."""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from ..._options import Shape
from .elementwise import block, load
from .gated import mirrored_hermite, plus, ramp, smoothed_step, unmirrored
from .moments import pull_back, relu_exact
from .normal import at_least_zero, capped, choose, exponential_less_one, mills_ratio, normal_tail

LEAKY_RELU, CLAMP = constexpr(Shape.LEAKY_RELU), constexpr(Shape.CLAMP)
HARDSIGMOID, HARDSWISH = constexpr(Shape.HARDSIGMOID), constexpr(Shape.HARDSWISH)
ELU = constexpr(Shape.ELU)


@triton.jit
def _leaky_relu(m: tensor, v: tensor, slope: tensor) -> tuple:
    """The response, and then the derivatives of the two moments by the slope."""
    s = tl.sqrt(v)
    a, density, mass = normal_tail(tl.abs(m), s)
    excess, own, jump = density - a * mass, tl.where(m > 0, 1.0, slope), 1 - slope
    turn, tail_var = tl.where(m > 0, -jump, jump), mass - excess * (a + excess)
    return (
        own * m + jump * (s * excess),
        v * at_least_zero(own * own + jump * jump * tail_var + 2 * own * turn * mass),
        own + turn * mass,
        0.5 * jump * tl.where(s == 0, 0.0, density / s),
        2 * jump * s * (turn * excess * (1 - mass) + own * density),
        own * own + jump * jump * (mass - excess * density) + own * turn * (2 * mass + a * density),
        tl.where(m > 0, 0.0, m) - s * excess,
        2 * v * (tl.where(m > 0, mass, slope + (jump - slope) * mass) - jump * tail_var),
    )


@triton.jit
def _add_point(sums: tl.tuple, at: tl.tuple, node: constexpr, weight: constexpr) -> tuple:
    low, width, offset, s = at
    y = low + node * width
    z = (y - offset) / s
    term = weight * width / s * tl.exp(-0.5 * z * z - 0.918938533)
    return plus(sums, 1.0, (term, term * y, term * y * y, term * y * y * y, term * y * y * y * y))


@triton.jit
def _clamped(m: tensor, v: tensor, low_knot: tensor, high_knot: tensor) -> tuple:
    """The centre; y's bounds; the densities there; E[yᵏ] between the knots; the masses beyond."""
    s, is_below, is_above = tl.sqrt(v), m <= low_knot, m > high_knot
    centre = tl.where(is_below, low_knot, tl.where(is_above, high_knot, m))
    low, high, offset, width = (
        low_knot - centre,
        high_knot - centre,
        m - centre,
        high_knot - low_knot,
    )
    _, low_density, low_mass = normal_tail(tl.abs(m - low_knot), s)
    _, high_density, high_mass = normal_tail(tl.abs(m - high_knot), s)
    j0 = tl.where(is_above, high_mass - low_mass, 1 - low_mass - high_mass)
    j0, at_low, at_high = (
        tl.where(is_below, low_mass - high_mass, j0),
        s * low_density,
        s * high_density,
    )
    j1 = offset * j0 + (at_low - at_high)
    j2 = offset * j1 + (at_low * low - at_high * high) + v * j0
    j3 = offset * j2 + (at_low * low * low - at_high * high * high) + 2 * (v * j1)
    j4 = offset * j3 + (at_low * low * low * low - at_high * high * high * high) + 3 * (v * j2)
    zero, at = tl.zeros_like(m), (low, width, offset, s)
    sums = _add_point((zero, zero, zero, zero, zero), at, 0.0694318442, 0.173927423)
    sums = _add_point(sums, at, 0.330009478, 0.326072577)
    sums = _add_point(sums, at, 0.669990522, 0.326072577)
    sums = _add_point(sums, at, 0.930568156, 0.173927423)
    is_wide = v > 2 * width * width
    inside = (
        tl.where(is_wide, sums[0], j0),
        tl.where(is_wide, sums[1], j1),
        tl.where(is_wide, sums[2], j2),
        tl.where(is_wide, sums[3], j3),
        tl.where(is_wide, sums[4], j4),
    )
    densities = tl.where(s == 0, 0.0, low_density / s), tl.where(s == 0, 0.0, high_density / s)
    beyond = (
        tl.where(is_below, 1 - low_mass, low_mass),
        tl.where(is_above, 1 - high_mass, high_mass),
    )
    return centre, (low, high), densities, inside, beyond


@triton.jit
def _clamp(m: tensor, v: tensor, low_knot: tensor, high_knot: tensor) -> tuple:
    centre, bounds, densities, inside, beyond = _clamped(m, v, low_knot, high_knot)
    low, high = bounds
    shift = inside[1] + beyond[0] * low + beyond[1] * high
    square = inside[2] + beyond[0] * low * low + beyond[1] * high * high
    return (
        tl.where(centre + shift < low_knot, low_knot, capped(centre + shift, high_knot)),
        at_least_zero(square - shift * shift),
        inside[0],
        0.5 * (densities[0] - densities[1]),
        2 * (inside[1] - shift * inside[0]),
        inside[0] + (low - shift) * densities[0] - (high - shift) * densities[1],
    )


@triton.jit
def _hardswish(m: tensor, v: tensor) -> tuple:
    centre, bounds, densities, y, beyond = _clamped(m, v, -3.0, 3.0)
    r, d = relu_exact(m - 3, v), 0.5 + centre / 3
    bottom, top = bounds[0] * (d + bounds[0] / 6), bounds[1] * (d + bounds[1] / 6)
    shift = d * y[1] + y[2] / 6 + beyond[0] * bottom + beyond[1] * top
    square = d * (d * y[2] + y[3] / 3) + y[4] / 36
    square += beyond[0] * bottom * bottom + beyond[1] * top * top
    slope, tilt = d * y[0] + y[1] / 3, d * (d * y[1] + y[2] / 2) + y[3] / 18
    total, rise = shift + r[0], top - shift
    at_knots = (bottom - total) * densities[0] + (top - total) * densities[1]
    return (
        centre * (centre + 3) / 6 + total,
        at_least_zero(square - shift * shift + r[1] + 2 * (r[0] * rise)),
        slope + r[2],
        y[0] / 6 - 0.25 * (densities[0] + densities[1]),
        2 * (tilt - total * slope + rise * r[2]) + r[4],
        d * (d * y[0] + y[1]) + y[2] / 6 - y[0] * total / 3 + r[2] - 0.5 * at_knots,
    )


@triton.jit
def _left_exponential(k: constexpr, m: tensor, v: tensor, s: tensor, density: tensor) -> tensor:
    b = m / s + k * s
    near = density * mills_ratio(tl.abs(b))
    return tl.where(b < 0, tl.exp(k * (m + 0.5 * k * v)) - near, near)


@triton.jit
def _decay(m: tensor, v: tensor) -> tuple:
    """The mean, the variance and the mean slope of exp(min(x, 0)) − 1."""
    s = tl.sqrt(v)
    a, density, mass = normal_tail(tl.abs(m), s)
    first, second = (
        _left_exponential(1.0, m, v, s, density),
        _left_exponential(2.0, m, v, s, density),
    )
    left, right = tl.where(m > 0, mass, 1 - mass), tl.where(m > 0, 1 - mass, mass)
    h, g1 = tl.where(m > 0, -s, s), density - a * mass
    g2 = mass - a * g1
    g3 = 2 * g1 - a * g2
    g4 = 3 * g2 - a * g3
    t = h * (g1 + h * (0.5 * g2 + h * (g3 / 6 + h * g4 / 24)))
    square = v * (g2 + h * (g3 + h * g4 * (7 / 12)))
    whole, less_one = tl.exp(m + 0.5 * v), exponential_less_one(m + 0.5 * v)
    left_var = whole * whole * v * (1 + 0.5 * v) - square + t * (2 * less_one - t)
    wide_var = second + right * left - first * (first + 2 * right)
    return (
        tl.where(s < 0.06, tl.where(m > 0, t, less_one - t), first - left),
        tl.where(s < 0.06, tl.where(m > 0, square - t * t, left_var), wide_var),
        tl.where(s < 0.06, tl.where(m > 0, mass + t, whole - mass - t), first),
    )


@triton.jit
def _elu(m: tensor, v: tensor, left: tensor, right: tensor) -> tuple:
    mean, var, slope = _decay(m, v)
    r = relu_exact(m, v)
    mean_v, var_m = 0.5 * slope - r[3], 2 * (var + mean * r[2])
    var_v = var_m + slope * (slope + r[2]) + 2 * mean * r[3]
    ll, rr, both = left * left, right * right, 2 * left * right
    return (
        left * mean + right * r[0],
        at_least_zero(ll * var + rr * r[1] - both * (mean * r[0])),
        left * slope + right * r[2],
        left * mean_v + right * r[3],
        ll * var_m + rr * r[4] - both * (slope * r[0] + mean * r[2]),
        ll * var_v + rr * r[5] - both * (mean_v * r[0] + mean * r[3]),
    )


@triton.jit
def _add_term(
    sums: tl.tuple, m: tensor, v: tensor, of_mean: constexpr, of_parabola: constexpr,
    of_step: constexpr,
) -> tuple:  # fmt: skip
    """Sums of the mean and its three slopes by m, and of E[f²] and its slopes by m and v."""
    k = tl.rsqrt(v)
    z, std = -capped(-m * k, 12.0), v * k
    step = smoothed_step(z, k)
    line = std * (z * step[0] + std * step[1])
    return (
        sums[0] + of_mean * line,
        sums[1] + of_mean * step[0],
        sums[2] + of_mean * step[1],
        sums[3] + of_mean * step[2],
        sums[4] + of_parabola * std * (z * line + std * step[0]) + of_step * step[0],
        sums[5] + 2 * of_parabola * line + of_step * step[1],
        sums[6] + of_parabola * step[0] + 0.5 * of_step * step[2],
    )


@triton.jit
def softplus(m: tensor, v: tensor) -> tuple:
    v, left, zero = capped(v, 1e36), -capped(tl.abs(m), 4e19), tl.zeros_like(m)
    t = (zero, zero, zero, zero, zero, zero, zero)
    t = _add_term(t, left, v + 9.30133965, 0.0825784331, 2.0056718e-06, 1.12874638e-07)
    t = _add_term(t, left - 0.562985451, v + 1.18132545, 0.26998083, 2.45974726, 1.17204372)
    t = _add_term(t, left + 0.562985451, v + 1.18132545, 0.26998083, -0.335756024, 0.105780627)
    t = _add_term(t, left - 1.39280861, v + 2.59808934, 0.188729954, -1.11795365, 1.06045654)
    t = _add_term(t, left + 1.39280861, v + 2.59808934, 0.188729954, -0.00603958948, 0.00466842973)
    r = (t[0], t[4] - t[0] * t[0], t[1], 0.5 * t[2], t[5] - 2 * t[0] * t[1], t[6] - t[0] * t[2])
    is_far, e1, e2 = left + 2.5 * v < -5, tl.exp(left + 0.5 * v), tl.exp(2 * (left + v))
    var = at_least_zero(e2 - e1 * e1)
    r = choose(is_far, (e1, var, e1, 0.5 * e1, 2 * var, e2 + var), r)
    wide = unmirrored(m, v, 0.5 * tl.where(is_far, e1, t[3]), r, r[1])
    return choose(v >= 1, wide, mirrored_hermite(m, capped(v, 1.0), ramp))


@triton.jit(do_not_specialize=["channels", "positions"])
def curve(
    mean: tensor, var: tensor, slopes: tensor, grad_mean: tensor, grad_var: tensor,
    out_mean: tensor, out_var: tensor, to_slopes: tensor,
    size: tensor, channels: tensor, positions: tensor, first: tensor, second: tensor,
    SHAPE: constexpr, BLOCK: constexpr,
) -> None:  # fmt: skip
    at = block(tl.program_id(0), BLOCK)
    inside = at < size
    v = load(var, at, inside)
    m = tl.where(v >= 0, load(mean, at, inside), float("nan"))
    if SHAPE == LEAKY_RELU:
        if slopes is None:
            r = _leaky_relu(m, v, first + tl.zeros_like(m))
        else:
            r = _leaky_relu(m, v, load(slopes, at // positions % channels, inside))
    elif SHAPE == CLAMP:
        r = _clamp(m, v, first, second)
    elif SHAPE == HARDSIGMOID:
        r = _clamp(m + 3, v, 0.0, 6.0)
        r = r[0] / 6, r[1] / 36, r[2] / 6, r[3] / 6, r[4] / 36, r[5] / 36
    elif SHAPE == HARDSWISH:
        r = _hardswish(m, v)
    elif SHAPE == ELU:
        r = _elu(m, v, first, second)
    else:
        r = softplus(first * m, first * first * v)
        r = r[0] / first, r[1] / (first * first), r[2], first * r[3], r[4] / first, r[5]
    if grad_mean is None:
        m, v = r[0], r[1]
    else:
        grad = load(grad_mean, at, inside), load(grad_var, at, inside)
        m, v = pull_back(r, grad)
        if to_slopes is not None:
            tl.store(to_slopes + at, grad[0] * r[6] + grad[1] * r[7], inside)
    tl.store(out_mean + at, m, inside)
    tl.store(out_var + at, v, inside)
