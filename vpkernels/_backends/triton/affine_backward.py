"""Every gradient of the affine map in one launch: first the tiles of x, then those of W."""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from .affine import dot, rho_of
from .elementwise import block, load
from .moments import dropout_variance


@triton.jit
def _by_planes(
    grad_mean: tensor, grad_var: tensor, spread: tensor, at: tensor, inside: tensor, rho: tensor
) -> tuple:
    """The gradients of W m, W² v and |W| s."""
    by_var = load(grad_var, at, inside)
    by_abs = 2 * rho * by_var * load(spread, at, inside)
    return load(grad_mean, at, inside), (1 - rho) * by_var, by_abs


@triton.jit(do_not_specialize=["rows", "x_tiles"])
def affine_backward(
    mean: tensor, var: tensor, weight: tensor, grad_mean: tensor, grad_var: tensor, spread: tensor,
    to_mean: tensor, to_var: tensor, to_weight: tensor, to_bias: tensor,
    rows: tensor, inputs: tensor, outputs: tensor, x_tiles: tensor,
    rho: tensor, stored_rho: tensor, dropout: tensor,
    PRODUCTS: constexpr, PRECISION: constexpr, INPUTS: constexpr, TILE: constexpr,
) -> None:  # fmt: skip
    """A tile is (inputs, rows) or (inputs, outputs), and sums over the remaining axis."""
    dtype: constexpr = weight.dtype.element_ty
    wide: constexpr = tl.float32 if dtype == tl.float32 else tl.bfloat16
    input_tiles, rho = tl.maximum(tl.cdiv(inputs, INPUTS), 1), rho_of(rho, stored_rho)
    k = block(tl.program_id(0) % input_tiles, INPUTS)[:, None]
    tile, step = tl.program_id(0) // input_tiles, tl.arange(0, TILE).to(tl.int64)
    first = tl.zeros((INPUTS, TILE), tl.float32)
    second, third = tl.zeros_like(first), tl.zeros_like(first)
    is_x = tile < x_tiles
    own = block(tl.where(is_x, tile, tile - x_tiles), TILE)[None, :]
    at, inside = own * inputs + k, (own < tl.where(is_x, rows, outputs)) & (k < inputs)
    if is_x:
        for start in range(0, outputs, TILE):
            n = start + step
            w = load(weight, n[None, :] * inputs + k, (n[None, :] < outputs) & (k < inputs))
            in_y = (n[:, None] < outputs) & (own < rows)
            by = _by_planes(grad_mean, grad_var, spread, own * outputs + n[:, None], in_y, rho)
            first = dot(w, by[0], first, dtype, PRECISION)
            if PRODUCTS > 1:
                second = dot(w * w, by[1], second, wide, PRECISION)
            if PRODUCTS > 2:
                third = dot(tl.abs(w), by[2], third, wide, PRECISION)
        m = load(mean, at, inside)
        if PRODUCTS > 2:
            v = dropout_variance(m, load(var, at, inside), dropout)
            second += tl.where(v == 0, 0.0, 0.5 * third / tl.sqrt(v))
        second = second / (1 - dropout)
        if to_mean is not None:
            tl.store(
                to_mean + at, first + tl.where(dropout > 0, 2 * dropout * m * second, 0.0), inside
            )
        if to_var is not None:
            tl.store(to_var + at, second, inside)
    else:
        by_bias = tl.zeros((TILE, TILE), tl.float32)
        for start in range(0, rows, TILE):
            r = start + step
            in_x, x_inside = r[None, :] * inputs + k, (r[None, :] < rows) & (k < inputs)
            m = load(mean, in_x, x_inside)
            v = dropout_variance(m, load(var, in_x, x_inside), dropout)
            in_y = (r[:, None] < rows) & (own < outputs)
            by = _by_planes(grad_mean, grad_var, spread, r[:, None] * outputs + own, in_y, rho)
            by_bias += by[0]
            first = dot(m, by[0], first, dtype, PRECISION)
            if PRODUCTS > 1:
                second = dot(v, by[1], second, wide, PRECISION)
            if PRODUCTS > 2:
                third = dot(tl.sqrt(v), by[2], third, wide, PRECISION)
        if to_weight is not None:
            w = load(weight, at, inside)
            through_abs = tl.where(w > 0, third, tl.where(w < 0, -third, 0.0))
            tl.store(to_weight + at, first + 2 * w * second + through_abs, inside)
        if to_bias is not None:
            is_first = tl.program_id(0) % input_tiles == 0
            tl.store(to_bias + own, tl.sum(by_bias, 0)[None, :], (own < outputs) & is_first)
