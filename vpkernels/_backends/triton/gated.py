"""GELU, SiLU and what serves their kind: the formulas of csrc/gated.h, which explains them."""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from .normal import at_least_zero, capped, choose, normal_tail


@triton.jit
def smoothed_step(z: tensor, k: tensor) -> tuple:
    _, density, mass = normal_tail(tl.abs(z), 1.0)
    d1, zk, kk = k * density, z * k, k * k
    d0 = tl.where(z > 0, 1 - mass, mass)
    return d0, d1, -zk * d1, (zk * zk - kk) * d1, zk * (3 * kk - zk * zk) * d1


@triton.jit
def _gated(left: tensor, v: tensor, g: tl.tuple, p: tl.tuple) -> tuple:
    mean, mean_m = left * g[0] + v * g[1], g[0] + left * g[1] + v * g[2]
    mean_v = g[1] + 0.5 * (left * g[2] + v * g[3])
    second = left * (left * p[0] + 2 * v * p[1]) + v * (p[0] + v * p[2])
    second_m = left * (2 * p[0] + left * p[1] + 2 * v * p[2]) + v * (3 * p[1] + v * p[3])
    second_v = p[0] + left * (2 * p[1] + 0.5 * left * p[2] + v * p[3])
    second_v += v * (2.5 * p[2] + 0.5 * v * p[4])
    var_m, var_v = second_m - 2 * mean * mean_m, second_v - 2 * mean * mean_v
    return mean, second - mean * mean, mean_m, mean_v, var_m, var_v


@triton.jit
def _gated_slope_v(left: tensor, v: tensor, g: tl.tuple) -> tensor:
    return 0.5 * (3 * g[2] + left * g[3] + v * g[4])


@triton.jit
def unmirrored(m: tensor, v: tensor, slope_v: tensor, r: tl.tuple, var: tensor) -> tuple:
    right_var, var_v = at_least_zero(var + v * (1 - 2 * r[2])), 1 + r[5] - 2 * (r[2] + v * slope_v)
    right = (m + r[0], right_var, 1 - r[2], r[3], 4 * (v * r[3]) - r[4], var_v)
    return choose(m > 0, right, (r[0], at_least_zero(var), r[2], r[3], r[4], r[5]))


@triton.jit
def _gate_height(h: tensor, t: tensor) -> tensor:
    return tl.exp(-h * h * (1 + t * t) / ((1 + t) * (1 + t))) / (1 + t * t)


@triton.jit
def gelu(m: tensor, v: tensor) -> tuple:
    v = capped(v, 1e37)
    k, a = tl.rsqrt(1 + v), tl.rsqrt(1 + 2 * v)
    h, end = -capped(tl.abs(m) * k, 12.0), v / (1 + v + 1 / a)
    left, g, inner = h / k, smoothed_step(h, k), smoothed_step(a * h, a)
    outer = _gate_height(h, 0.0694318442 * end) + _gate_height(h, 0.930568156 * end)
    middle = _gate_height(h, 0.330009478 * end) + _gate_height(h, 0.669990522 * end)
    gate_var = end * (0.0553628181 * outer + 0.103792125 * middle)
    i, q, aa, hh, twice, shift = inner[0], inner[1], a * a, h * h, 2 * g[1], v * g[1]
    p = (
        g[0] * g[0] + gate_var,
        twice * i,
        twice * k * (q - h * i),
        twice * k * k * ((hh - 1) * i - (2 + aa) * h * q),
        twice * k * k * k * (h * (3 - hh) * i + q * (hh * (3 + aa * (3 + aa)) - 3 - aa)),
    )
    var = v * p[0] + left * (left * gate_var)
    var += shift * (2 * left * (2 * i - g[0]) + 2 * v * k * (q - h * i) - shift)
    return unmirrored(m, v, _gated_slope_v(left, v, g), _gated(left, v, g, p), var)


@triton.jit
def ramp(x: tensor) -> tuple:
    """log(1 + eˣ) and its slope."""
    e = tl.exp(-tl.abs(x))
    z = e / (2 + e)
    series = 0.6666641 + z * z * (0.40021808 + z * z * (0.27997856 + 0.28029332 * z * z))
    return at_least_zero(x) + z * (2 + z * z * series), tl.where(x > 0, 1.0, e) / (1 + e)


@triton.jit
def _swish(x: tensor) -> tuple:
    g = 1 / (1 + tl.exp(-x))
    return x * g, g * (1 + x * (1 - g))


@triton.jit
def _add_node(sums: tl.tuple, at: tl.tuple, z: constexpr, weight: constexpr, f: constexpr) -> tuple:
    left, s, base, is_right = at
    value, slope = f(left + z * s)
    gap, f_x = value - base - z * s * is_right, slope - is_right
    return (
        sums[0] + weight * gap,
        sums[1] + weight * gap * gap,
        sums[2] + weight * f_x,
        sums[3] + weight * z * f_x,
        sums[4] + weight * gap * f_x,
        sums[5] + weight * z * gap * f_x,
    )


@triton.jit
def mirrored_hermite(m: tensor, v: tensor, f: constexpr) -> tuple:
    """`f` gives a value and a slope."""
    left, probed, zero = -capped(tl.abs(m), 60.0), tl.where(v < 1e-4, 1e-4, v), tl.zeros_like(m)
    s, base, is_right = tl.sqrt(probed), f(left)[0], tl.where(m > 0, 1.0, 0.0)
    r, at = (zero, zero, zero, zero, zero, zero), (left, s, base, is_right)
    for side in tl.static_range(-1, 2, 2):
        r = _add_node(r, at, side * 0.616706590, 0.40882847, f)
        r = _add_node(r, at, side * 1.88917588, 0.088615746, f)
        r = _add_node(r, at, side * 3.32425743, 0.0025557844, f)
    share, sign = v / probed, 1 - 2 * is_right
    mean, var = at_least_zero(m) + base + share * r[0], share * at_least_zero(r[1] - r[0] * r[0])
    var_m, var_v = 2 * sign * share * (r[4] - r[0] * r[2]), (r[5] - r[0] * r[3]) / s
    return mean, var, sign * r[2], 0.5 * r[3] / s, var_m, var_v


@triton.jit
def plus(a: tl.tuple, w: constexpr, b: tl.tuple) -> tuple:
    return a[0] + w * b[0], a[1] + w * b[1], a[2] + w * b[2], a[3] + w * b[3], a[4] + w * b[4]


@triton.jit
def _add_term(
    g: tl.tuple, p: tl.tuple, m: tensor, v: tensor, first: constexpr, second: constexpr
) -> tuple:
    k = tl.rsqrt(v)
    step = smoothed_step(-capped(-m * k, 12.0), k)
    return plus(g, first, step), plus(p, second, step)


@triton.jit
def silu(m: tensor, v: tensor) -> tuple:
    v, left, zero = capped(v, 1e37), -capped(tl.abs(m), 4e19), tl.zeros_like(m)
    g = (zero, zero, zero, zero, zero)
    g, p = _add_term(g, g, left, v + 9.30133965, 0.0825784331, 1.17569203e-05)
    g, p = _add_term(g, p, left - 0.562985451, v + 1.18132545, 0.26998083, 0.500206607)
    g, p = _add_term(g, p, left + 0.562985451, v + 1.18132545, 0.26998083, 2.53446974e-07)
    g, p = _add_term(g, p, left - 1.39280861, v + 2.59808934, 0.188729954, 0.497604905)
    g, p = _add_term(g, p, left + 1.39280861, v + 2.59808934, 0.188729954, 0.00217647708)
    r = _gated(left, v, g, p)
    wide = unmirrored(m, v, _gated_slope_v(left, v, g), r, r[1])
    return choose(v >= 1, wide, mirrored_hermite(m, capped(v, 1.0), _swish))
