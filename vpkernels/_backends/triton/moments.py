"""The formulas of csrc/moments.h in Triton, without libdevice, which the interpreter lacks.

A response is (mean, var, ∂mean/∂m, ∂mean/∂v, ∂var/∂m, ∂var/∂v); unused parts are optimised away.
"""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from ... import _options
from .gated import gelu, silu
from .normal import at_least_zero, choose, normal_tail

IDENTITY, RELU = constexpr(_options.IDENTITY), constexpr(_options.RELU)
SIGMOID, TANH = constexpr(_options.SIGMOID), constexpr(_options.TANH)
GELU, SILU = constexpr(_options.GELU), constexpr(_options.SILU)
PROBIT, TAYLOR = constexpr(_options.PROBIT), constexpr(_options.TAYLOR)


@triton.jit
def dropout_variance(m: tensor, v: tensor, p: tensor) -> tensor:
    return (tl.where(v < 0, float("nan"), v) + p * m * m) / (1 - p)


@triton.jit
def product(a: tensor, a_var: tensor, b: tensor, b_var: tensor) -> tuple:
    return a * b, a_var * (b_var + b * b) + b_var * a * a


@triton.jit
def product_backward(a: tl.tuple, b: tl.tuple, grad: tl.tuple) -> tuple:
    """The gradients by a's moments, given those by a b's."""
    return grad[0] * b[0] + 2 * grad[1] * b[1] * a[0], grad[1] * (b[1] + b[0] * b[0])


@triton.jit
def pull_back(r: tl.tuple, grad: tl.tuple) -> tuple:
    """The gradients by a response's input, given those by its moments."""
    return grad[0] * r[2] + grad[1] * r[4], grad[0] * r[3] + grad[1] * r[5]


@triton.jit
def relu_exact(m: tensor, v: tensor) -> tuple:
    s = tl.sqrt(v)
    a, density, mass = normal_tail(tl.abs(m), s)
    excess = density - a * mass
    active, inactive = tl.where(m > 0, 1 - mass, mass), tl.where(m > 0, mass, 1 - mass)
    mean = at_least_zero(m) + s * excess
    var = v * at_least_zero(active - excess * (a + excess))
    at_kink = tl.where(s == 0, 0.0, density / s)
    return mean, var, active, 0.5 * at_kink, 2 * (mean * inactive), active - mean * at_kink


@triton.jit
def larger(a: tensor, a_var: tensor, b: tensor, b_var: tensor) -> tuple:
    total, first = a_var + b_var, a > b
    s = tl.sqrt(total)
    distance, density, mass = normal_tail(tl.abs(a - b), s)
    excess = density - distance * mass
    blend = tl.where(first, a_var, b_var) * (1 - mass) + tl.where(first, b_var, a_var) * mass
    var = at_least_zero(blend - total * excess * (distance + excess))
    return tl.where(first, a, b) + s * excess, var


@triton.jit
def larger_backward(a: tl.tuple, b: tl.tuple, grad: tl.tuple) -> tuple:
    """The gradients by a's moments and by b's, given those by the larger one's."""
    s, first = tl.sqrt(a[1] + b[1]), a[0] > b[0]
    distance, density, mass = normal_tail(tl.abs(a[0] - b[0]), s)
    excess, inverse = density - distance * mass, tl.where(s == 0, 0.0, 1 / s)
    share = tl.where(first, a[1], b[1]) * inverse * inverse  # the leader's
    var_m = tl.where(first, 2.0, -2.0) * s * (share * density - excess * (1 - mass))  # by a's mean
    either = 0.5 * grad[0] * density * inverse - grad[1] * density * (distance * share + excess)
    a_wins, b_wins = tl.where(first, 1 - mass, mass), tl.where(first, mass, 1 - mass)
    return (
        (grad[0] * a_wins + grad[1] * var_m, either + grad[1] * a_wins),
        (grad[0] * b_wins - grad[1] * var_m, either + grad[1] * b_wins),
    )


@triton.jit
def _relu_taylor(m: tensor, v: tensor) -> tuple:
    slope = tl.where(m > 0, 1.0, at_least_zero(m))
    return at_least_zero(m), slope * v, slope, tl.zeros_like(m), tl.zeros_like(m), slope


@triton.jit
def _logistic(x: tensor) -> tuple:
    """σ, w = σ′ and b = 1 − 2σ."""
    e = tl.exp(-tl.abs(x))
    large = 1 / (1 + e)
    value = tl.where(x > 0, large, e * large)
    return value, e * large * large, 1 - 2 * value


@triton.jit
def _sigmoid_taylor(m: tensor, v: tensor) -> tuple:
    value, w, b = _logistic(m)
    return value, w * w * v, w, tl.zeros_like(m), 2 * w * w * b * v, w * w


@triton.jit
def _sigmoid_probit(m: tensor, v: tensor, c: tensor) -> tuple:
    k = tl.rsqrt(1 + c * v)
    k_v, share = -0.5 * c * k * k * k, c * v * k * k / (1 + k)
    value, w, b = _logistic(k * m)
    mean_m, mean_v = w * k, w * m * k_v
    return value, w * share, mean_m, mean_v, b * mean_m * share, b * mean_v * share - w * k_v


@triton.jit
def _hermite_pair(v: tensor, w: tensor, squared_node: constexpr) -> tuple:
    """n = y / (1 + w y) and ∂n/∂v, where y = 2 (cosh(node · s) − 1)."""
    u = squared_node * v
    y, y_u = tl.zeros_like(u) + 1, tl.zeros_like(u) + 1
    for j in tl.static_range(8, 1, -1):
        y = 1 + y * u * (1 / (2 * j * (2 * j - 1)))
        y_u = 1 + y_u * u * (1 / ((2 * j - 2) * (2 * j - 1)))
    damping = 1 / (1 + w * y * u)
    return y * u * damping, squared_node * y_u * damping * damping


@triton.jit
def _hermite_sum(inner: tensor, middle: tensor, outer: tensor) -> tensor:
    return 0.40882847 * inner + 0.088615746 * middle + 0.0025557844 * outer


@triton.jit
def _sigmoid_narrow(m: tensor, v: tensor) -> tuple:
    value, w, b = _logistic(m)
    p, p_v = _hermite_pair(v, w, 0.380327018)
    q, q_v = _hermite_pair(v, w, 3.5689855)
    r, r_v = _hermite_pair(v, w, 11.0506875)
    n1, n2 = _hermite_sum(p, q, r), _hermite_sum(p * p, q * q, r * r)
    n3 = _hermite_sum(p * p * p, q * q * q, r * r * r)
    t0, t1 = _hermite_sum(p_v, q_v, r_v), _hermite_sum(p * p_v, q * q_v, r * r_v)
    scatter = n2 - n1 * n1
    scaled_var = 2 * n1 + b * b * scatter
    return (
        value + w * b * n1,
        w * w * scaled_var,
        w * (1 + (b * b - 2 * w) * n1 - w * b * b * n2),
        w * b * t0,
        2 * w * w * b * (scaled_var - w * (n2 + 2 * scatter + b * b * (n3 - n1 * n2))),
        2 * w * w * (t0 + b * b * (t1 - n1 * t0)),
    )


@triton.jit
def _add_term(
    sums: tl.tuple, m: tensor, v: tensor, first: constexpr, second: constexpr, width: constexpr
) -> tuple:
    k = tl.rsqrt(width + v)
    _, density, mass = normal_tail(tl.abs(m * k), 1.0)
    cdf, cdf_m = tl.where(m > 0, 1 - mass, mass), density * k
    cdf_v = -0.5 * cdf_m * m * k * k
    return (
        sums[0] + first * cdf,
        sums[1] + second * cdf,
        sums[2] + first * cdf_m,
        sums[3] + first * cdf_v,
        sums[4] + second * cdf_m,
        sums[5] + second * cdf_v,
    )


@triton.jit
def _sigmoid_exact(m: tensor, v: tensor) -> tuple:
    left, zero = -tl.abs(m), tl.zeros_like(m)
    # The mean and E[σ²] with their slopes, by the mixture of bench/studies/fit_sigmoid_mixture.py.
    r = (zero, zero, zero, zero, zero, zero)
    r = _add_term(r, left, v, 0.0825784331, 1.17569203e-05, 9.30133965)
    r = _add_term(r, left - 0.562985451, v, 0.26998083, 0.500206607, 1.18132545)
    r = _add_term(r, left + 0.562985451, v, 0.26998083, 2.53446974e-07, 1.18132545)
    r = _add_term(r, left - 1.39280861, v, 0.188729954, 0.497604905, 2.59808934)
    r = _add_term(r, left + 1.39280861, v, 0.188729954, 0.00217647708, 2.59808934)
    e1, e2 = tl.exp(left + 0.5 * v), tl.exp(2 * (left + v))
    r = choose(left + 2.5 * v < -5, (e1, e2, e1, 0.5 * e1, 2 * e2, 2 * e2), r)
    sign = tl.where(m > 0, -1.0, 1.0)
    wide = (
        tl.where(m > 0, 1 - r[0], r[0]),
        at_least_zero(r[1] - r[0] * r[0]),
        r[2],
        sign * r[3],
        sign * (r[4] - 2 * r[0] * r[2]),
        r[5] - 2 * r[0] * r[3],
    )
    return choose(v >= 1, wide, _sigmoid_narrow(m, v))


@triton.jit
def scaled_sigmoid(m: tensor, v: tensor, k: tensor, c: tensor, APPROX: constexpr) -> tuple:
    """The response of k σ(k x) + 1 − k: the sigmoid for k = 1 and tanh for k = 2."""
    m = tl.where(m > 1e37, 1e37, tl.where(m < -1e37, -1e37, m))  # room to scale them
    v = tl.where(v > 1e37, 1e37, v)
    m, kk = k * tl.where(v >= 0, m, float("nan")), k * k
    if APPROX == TAYLOR:
        r = _sigmoid_taylor(m, kk * v)
    elif APPROX == PROBIT:
        r = _sigmoid_probit(m, kk * v, c)
    else:
        r = _sigmoid_exact(m, kk * v)
    return k * r[0] + (1 - k), kk * r[1], kk * r[2], kk * k * r[3], kk * k * r[4], kk * kk * r[5]


@triton.jit
def respond(m: tensor, v: tensor, c: tensor, FUNCTION: constexpr, APPROX: constexpr) -> tuple:
    tl.static_assert(RELU <= FUNCTION and FUNCTION <= SILU, "there is no such activation")
    if FUNCTION == SIGMOID:
        r = scaled_sigmoid(m, v, 1.0, c, APPROX)
    elif FUNCTION == TANH:
        r = scaled_sigmoid(m, v, 2.0, c, APPROX)
    elif FUNCTION == GELU:
        r = gelu(tl.where(v >= 0, m, float("nan")), v)
    elif FUNCTION == SILU:
        r = silu(tl.where(v >= 0, m, float("nan")), v)
    elif APPROX == TAYLOR:
        r = _relu_taylor(tl.where(v >= 0, m, float("nan")), v)
    else:
        r = relu_exact(m, v)
    return r
