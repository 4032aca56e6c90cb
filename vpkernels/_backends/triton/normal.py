"""The normal distribution's tail, and the selections that keep a NaN."""

import triton
import triton.language as tl
from triton.language import tensor


@triton.jit
def capped(x: tensor, cap: tensor) -> tensor:
    return tl.where(x > cap, cap, x)


@triton.jit
def at_least_zero(x: tensor) -> tensor:
    return tl.where(x < 0, 0.0, x)  # tl.maximum would drop a NaN


@triton.jit
def exponential_less_one(x: tensor) -> tensor:
    """For x below ¼."""
    series = 1 / 6 + x * (1 / 24 + x * (1 / 120 + x * (1 / 720)))
    return tl.where(x > -0.25, x + x * x * (0.5 + x * series), tl.exp(x) - 1)


@triton.jit
def mills_ratio(a: tensor) -> tensor:
    t = 4 / (4 + a)  # from bench/studies/fit_normal_tail.py
    high = -0.0140241495 + t * (0.230815538 + t * (0.0925580864 - 0.069323769 * t))
    return t * (0.249647 + t * (0.255323155 + t * (0.20172369 + t * (0.306594105 + t * high))))


@triton.jit
def normal_tail(distance: tensor, scale: tensor) -> tuple:
    beyond = distance >= 12 * scale
    a = tl.where(beyond, 12.0, distance / scale)
    density = tl.where(beyond, 0.0, tl.exp(-0.5 * a * a - 0.918938533))
    return a, density, density * mills_ratio(a)


@triton.jit
def choose(first: tensor, a: tl.tuple, b: tl.tuple) -> tuple:
    return (
        tl.where(first, a[0], b[0]),
        tl.where(first, a[1], b[1]),
        tl.where(first, a[2], b[2]),
        tl.where(first, a[3], b[3]),
        tl.where(first, a[4], b[4]),
        tl.where(first, a[5], b[5]),
    )
