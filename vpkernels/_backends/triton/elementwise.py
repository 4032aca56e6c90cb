"""Activations, a calibration's terms and dropout. In every kernel the grid is flat,
offsets are 64-bit, arguments are named as the problem's fields, and an absent tensor is None."""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from .moments import pull_back, respond


@triton.jit
def block(index: tensor, SIZE: constexpr) -> tensor:
    return index.to(tl.int64) * SIZE + tl.arange(0, SIZE)


@triton.jit
def load(array: tensor, at: tensor, inside: tensor) -> tensor:
    """As float32. What is outside, or absent, is zero."""
    if array is None:
        values = tl.zeros(at.shape, tl.float32)
    else:
        values = tl.load(array + at, inside, 0.0).to(tl.float32)
    return values


@triton.jit
def activation(
    mean: tensor,
    var: tensor,
    grad_mean: tensor,
    grad_var: tensor,
    out_mean: tensor,
    out_var: tensor,
    size: tensor,
    probit_scale: tensor,
    FUNCTION: constexpr,
    APPROX: constexpr,
    BLOCK: constexpr,
) -> None:
    at = block(tl.program_id(0), BLOCK)
    inside = at < size
    r = respond(load(mean, at, inside), load(var, at, inside), probit_scale, FUNCTION, APPROX)
    if grad_mean is None:
        m, v = r[0], r[1]
    else:
        m, v = pull_back(r, (load(grad_mean, at, inside), load(grad_var, at, inside)))
    tl.store(out_mean + at, m, inside)
    tl.store(out_var + at, v, inside)


@triton.jit(do_not_specialize=["rows", "inputs", "outputs"])
def channels(
    in_var: tensor, var: tensor, gain: tensor, directions: tensor, spread: tensor, out_var: tensor,
    rows: tensor, inputs: tensor, outputs: tensor, positions: tensor,
    DIRECTIONS: constexpr, BLOCK: constexpr, DEPTH: constexpr,
) -> None:  # fmt: skip
    """Tiles are (places, channels, directions)."""
    at = block(tl.program_id(0), BLOCK)[:, None]
    row, position, each = at // positions, at % positions, tl.arange(0, DIRECTIONS)[None, :]
    sums = tl.zeros((BLOCK, DIRECTIONS), tl.float32)
    for first in range(0, inputs, DEPTH):
        k = first + tl.arange(0, DEPTH)
        inside = (row < rows) & (k[None, :] < inputs)
        s = tl.sqrt(load(in_var, (row * inputs + k[None, :]) * positions + position, inside))
        weights = load(directions, each * inputs + k[:, None], k[:, None] < inputs)
        sums += tl.sum(s[:, :, None] * weights[None, :, :], 1)
    for first in range(0, outputs, DEPTH):
        k = first + tl.arange(0, DEPTH)
        inside = (row < rows) & (k[None, :] < outputs)
        where = (row * outputs + k[None, :]) * positions + position
        weights = load(spread, k[:, None] * DIRECTIONS + each, k[:, None] < outputs)
        coherent = tl.sum((sums * sums)[:, None, :] * weights[None, :, :], 2)
        own = load(gain, k, k < outputs)[None, :] * load(var, where, inside)
        tl.store(out_var + where, own + coherent, inside)


@triton.jit
def _mixed(x: tensor) -> tensor:
    x = (x ^ (x >> 16)) * 0x21F0AAAD
    x = (x ^ (x >> 15)) * 0x735A2D97
    return x ^ (x >> 15)


@triton.jit
def _uniform(element: tensor, key: tensor, counter: tensor) -> tensor:
    bits = _mixed(element + _mixed(key + _mixed(counter.to(tl.uint32))))
    return (bits >> 8).to(tl.float32) * (1 / 16777216)


@triton.jit(do_not_specialize=["sources", "samples", "first", "strata", "key"])
def dropout(
    x: tensor, out: tensor, size: tensor, sources: tensor, samples: tensor, first: tensor,
    strata: tensor, key: tensor, share: tensor, scale: tensor, BLOCK: constexpr,
) -> None:  # fmt: skip
    """As in _formulas/masks.py."""
    at, key = block(tl.program_id(0), BLOCK), key.to(tl.uint32)
    element, left = (
        _mixed(at.to(tl.uint32) ^ key) + (at >> 32).to(tl.uint32),
        tl.zeros_like(at).to(tl.float32),
    )
    sample = first - first % strata
    while sample < first + samples:
        if sample % strata == 0:
            left = tl.floor(share + _uniform(element, key, 2 * sample + 1))
        is_dropped = _uniform(element, key, 2 * sample) * (strata - sample % strata) < left
        left -= is_dropped.to(tl.float32)
        if sample >= first:
            row = (sample - first).to(tl.int64)
            value = load(x, row % sources * size + at, at < size)
            tl.store(out + row * size + at, value * tl.where(is_dropped, 0.0, scale), at < size)
        sample += 1
