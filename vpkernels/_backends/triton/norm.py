"""The norms of csrc/groups.h, which explains the formulas. Tiles are (groups, values)."""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from .elementwise import block, load
from .normal import at_least_zero


@triton.jit
def places(
    sizes: tl.tuple, first: tensor, LAST: constexpr, TILE: constexpr, BLOCK: constexpr
) -> tuple:
    """Where this program's groups have their values from `first` on, their channels, and a mask."""
    rows, groups, channels, positions = sizes
    number, value = block(tl.program_id(0), TILE)[:, None], first + tl.arange(0, BLOCK)[None, :]
    if LAST:
        channel = number % groups * channels + value % channels
        at = (number // groups * positions + value // channels) * groups * channels + channel
    else:
        channel = number % groups * channels + value // positions
        at = number * channels * positions + value
    return at, channel, (number // groups < rows) & (value < channels * positions)


@triton.jit
def total(x: tensor, inside: tensor) -> tensor:
    return tl.sum(tl.where(inside, x, 0.0), 1)[:, None]


@triton.jit
def _statistics(
    mean: tensor, var: tensor, sizes: tl.tuple, eps: tensor, centring: tensor,
    LAST: constexpr, TILE: constexpr, BLOCK: constexpr,
) -> tuple:  # fmt: skip
    """The centre, the noise, the scale, and the averages of y v and y² v."""
    size, zero = sizes[2] * sizes[3], tl.zeros((TILE, 1), tl.float32)
    centre, noise, square, first, second = zero, zero, zero, zero, zero
    for start in range(0, size, BLOCK):
        at, _, inside = places(sizes, start, LAST, TILE, BLOCK)
        v = load(var, at, inside)
        centre += total(load(mean, at, inside), inside)
        noise += total(tl.where(v < 0, float("nan"), v), inside)
    centre, noise = centring * centre / size, noise / size
    for start in range(0, size, BLOCK):
        at, _, inside = places(sizes, start, LAST, TILE, BLOCK)
        c, v = load(mean, at, inside) - centre, load(var, at, inside)
        square += total(c * c, inside)
        first += total(c * v, inside)
        second += total(c * v * c, inside)
    scale = tl.rsqrt(square / size + (1 - centring / size) * noise + eps)
    return centre, noise, scale, scale * first / size, scale * scale * second / size


@triton.jit
def _element(
    given: tl.tuple, weight: tensor, where: tl.tuple, statistics: tl.tuple, kc: tensor, ks: tensor
) -> tuple:
    """y, v, the weight and the variance of the linearisation."""
    at, channel, inside = where
    centre, noise, scale, first, second = statistics
    y, v = (load(given[0], at, inside) - centre) * scale, load(given[1], at, inside)
    w = tl.zeros_like(y) + 1 if weight is None else load(weight, channel, inside)
    return y, v, w, v + kc * (noise - 2 * v + 2 * y * first) + ks * y * y * (second - 2 * v)


@triton.jit
def _upstream(
    element: tl.tuple, grad: tl.tuple, statistics: tl.tuple, kc: tensor, ks: tensor
) -> tuple:
    """The gradients by the linearisation's variance and by y."""
    y, v, w, _ = element
    h = w * statistics[2] * w * statistics[2] * grad[1]
    return h, w * grad[0] + 2 * h * (kc * statistics[3] + ks * y * (statistics[4] - 2 * v))


@triton.jit(do_not_specialize=["rows"])
def norm(
    mean: tensor, var: tensor, weight: tensor, bias: tensor, grad_mean: tensor, grad_var: tensor,
    out_mean: tensor, out_var: tensor, to_weight: tensor,
    rows: tensor, groups: tensor, channels: tensor, positions: tensor,
    eps: tensor, centring: tensor, ks: tensor, LAST: constexpr, TILE: constexpr, BLOCK: constexpr,
) -> None:  # fmt: skip
    """`centring` is 1 or 0. `ks` is 1 / n, or 0 for a rough variance."""
    sizes, size, kc = (rows, groups, channels, positions), channels * positions, centring * ks
    s = _statistics(mean, var, sizes, eps, centring, LAST, TILE, BLOCK)
    if grad_mean is None:
        for start in range(0, size, BLOCK):
            at, channel, inside = places(sizes, start, LAST, TILE, BLOCK)
            y, _, w, q = _element((mean, var), weight, (at, channel, inside), s, kc, ks)
            tl.store(out_mean + at, w * y + load(bias, channel + 0 * at, inside), inside)
            tl.store(out_var + at, w * s[2] * w * s[2] * at_least_zero(q), inside)
    else:
        zero = tl.zeros((TILE, 1), tl.float32)
        by_noise, by_first, by_second, by_centre, by_log_scale = zero, zero, zero, zero, zero
        for start in range(0, size, BLOCK):
            at, channel, inside = places(sizes, start, LAST, TILE, BLOCK)
            e = _element((mean, var), weight, (at, channel, inside), s, kc, ks)
            grad = load(grad_mean, at, inside), load(grad_var, at, inside)
            h, by_y = _upstream(e, grad, s, kc, ks)
            by_noise += kc * total(h, inside) / size
            by_first += 2 * kc * total(h * e[0], inside) / size
            by_second += ks * total(h * e[0] * e[0], inside) / size
            by_centre += total(by_y, inside) / size
            by_log_scale += total(2 * h * e[3] + by_y * e[0], inside) / size
        by_centre = centring * (by_centre + by_first * s[1] + 2 * by_second * s[3])
        by_log_scale += by_first * s[3] + 2 * by_second * s[4]
        to_every_var = by_noise - 0.5 * (1 - centring / size) * s[2] * s[2] * by_log_scale
        for start in range(0, size, BLOCK):
            at, channel, inside = places(sizes, start, LAST, TILE, BLOCK)
            y, v, w, q = _element((mean, var), weight, (at, channel, inside), s, kc, ks)
            grad = load(grad_mean, at, inside), load(grad_var, at, inside)
            h, by_y = _upstream((y, v, w, q), grad, s, kc, ks)
            by_y += v * (by_first + 2 * by_second * y)
            tl.store(out_mean + at, s[2] * (by_y - by_centre - by_log_scale * y), inside)
            own = h * (1 - 2 * (kc + ks * y * y)) + y * (by_first + by_second * y)
            tl.store(out_var + at, own + to_every_var, inside)
            if to_weight is not None:
                tl.store(to_weight + at, grad[0] * y + 2 * w * s[2] * s[2] * q * grad[1], inside)
