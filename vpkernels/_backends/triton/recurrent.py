"""A step of an LSTM or GRU."""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from .affine import rho_of, tile_planes
from .elementwise import block, load
from .moments import TANH, product, respond, scaled_sigmoid


@triton.jit
def _split_slots(x: tensor) -> tuple:
    """(4 · units, rows) to four tensors of (rows, units)."""
    even, odd = tl.split(tl.reshape(tl.trans(x), (x.shape[1], x.shape[0] // 4, 2, 2)))
    first, third = tl.split(even)
    second, fourth = tl.split(odd)
    return first, second, third, fourth


@triton.jit(do_not_specialize=["rows", "begin", "end", "offset", "old_offset"])
def step(
    h_mean: tensor, h_var: tensor, c_mean: tensor, c_var: tensor,
    weight: tensor, bias: tensor, planes: tensor,
    last_h_mean: tensor, last_h_var: tensor, last_c_mean: tensor, last_c_var: tensor,
    out_mean: tensor, out_var: tensor, out_c_mean: tensor, out_c_var: tensor,
    rows: tensor, begin: tensor, end: tensor, offset: tensor, old_offset: tensor, hidden: tensor,
    rho: tensor, stored_rho: tensor, dropout: tensor, probit_scale: tensor,
    IS_GRU: constexpr, APPROX: constexpr, PRODUCTS: constexpr, PRECISION: constexpr,
    OUTPUTS: constexpr, ROWS: constexpr, DEPTH: constexpr, BFLOAT16: constexpr,
) -> None:  # fmt: skip
    """Sequences `begin` to `end`, of the step at packed row `offset`. Their h is at `old_offset`.

    A unit's four slots are neighbours in a tile: i, f, g, o; or r, z, and n's parts from h and x.
    """
    row_tiles, rho = tl.cdiv(end - begin, ROWS), rho_of(rho, stored_rho)
    row, tile = begin + block(tl.program_id(0) % row_tiles, ROWS), tl.program_id(0) // row_tiles
    slots = block(tile, OUTPUTS)
    slot, gates = slots % 4, (3 if IS_GRU else 4) * hidden
    output = (tl.minimum(slot, 2) if IS_GRU else slot) * hidden + slots // 4
    has_h, has_x = slots < 4 * hidden, slots < 4 * hidden
    if IS_GRU:
        has_h, has_x = has_h & (slot != 3), has_x & (slot != 2)
    m, v, spread = tile_planes(
        h_mean, h_var, weight, None, old_offset + row, row < end, output, has_h,
        hidden, 0, hidden, rho, dropout, PRODUCTS, PRECISION, DEPTH, BFLOAT16,
    )  # fmt: skip
    in_x, plane = (offset + row)[None, :] * gates + output[:, None], rows.to(tl.int64) * gates
    x_inside, slot = has_x[:, None] & (row < end)[None, :], slot[:, None]
    m += load(bias, output, has_h)[:, None] + load(planes, in_x, x_inside)
    spread += load(planes, 2 * plane + in_x, x_inside)
    v += load(planes, plane + in_x, x_inside) + rho * spread * spread
    r = scaled_sigmoid(m, v, tl.where(slot == 2, 2.0, 1.0), probit_scale, APPROX)
    if IS_GRU:
        m, v = tl.where(slot < 2, r[0], m), tl.where(slot < 2, r[1], v)
    else:
        m, v = r[0], r[1]
    means, variances = _split_slots(m), _split_slots(v)

    unit = block(tile, OUTPUTS // 4)[None, :]
    at, inside = row[:, None] * hidden + unit, (row < end)[:, None] & (unit < hidden)
    out = offset.to(tl.int64) * hidden + at
    if IS_GRU:
        recalled = product(means[0], variances[0], means[2], variances[2])
        n = respond(means[3] + recalled[0], variances[3] + recalled[1], probit_scale, TANH, APPROX)
        old, z, z_var = old_offset.to(tl.int64) * hidden + at, means[1], variances[1]
        gap, old_var = load(h_mean, old, inside) - n[0], load(h_var, old, inside)
        h = n[0] + z * gap
        h_variance = (
            (1 - z) * (1 - z) * n[1] + z * z * old_var + z_var * (gap * gap + n[1] + old_var)
        )
    else:
        kept = product(means[1], variances[1], load(c_mean, at, inside), load(c_var, at, inside))
        added = product(means[0], variances[0], means[2], variances[2])
        c, c_variance = kept[0] + added[0], kept[1] + added[1]
        squashed = respond(c, c_variance, probit_scale, TANH, APPROX)
        h, h_variance = product(means[3], variances[3], squashed[0], squashed[1])
        tl.debug_barrier()  # threads may hold copies of one element of c: all read before any write
        tl.store(last_c_mean + at, c, inside)
        tl.store(last_c_var + at, c_variance, inside)
        if out_c_mean is not None:
            tl.store(out_c_mean + out, c, inside)
            tl.store(out_c_var + out, c_variance, inside)
    tl.store(last_h_mean + at, h, inside)
    tl.store(last_h_var + at, h_variance, inside)
    tl.store(out_mean + out, h, inside)
    tl.store(out_var + out, h_variance, inside)
