"""A step of an LSTM or GRU, and the LSTM's backward."""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from .affine import rho_of, tile_planes
from .elementwise import block, load
from .moments import SIGMOID, TANH, product, product_backward, pull_back, respond, scaled_sigmoid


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
    out_mean: tensor, out_var: tensor,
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
    out = offset.to(tl.int64) * hidden + at
    tl.store(last_h_mean + at, h, inside)
    tl.store(last_h_var + at, h_variance, inside)
    tl.store(out_mean + out, h, inside)
    tl.store(out_var + out, h_variance, inside)


@triton.jit
def _gate(
    from_x: tensor, from_h: tensor, to_gates: tensor, at: tensor, inside: tensor, plane: tensor,
    rho: tensor, probit_scale: tensor, FUNCTION: constexpr, APPROX: constexpr,
) -> tuple:  # fmt: skip
    """The gate's response. Also stores its joint spread."""
    spread = load(from_x, 2 * plane + at, inside) + load(from_h, 2 * plane + at, inside)
    tl.store(to_gates + 2 * plane + at, spread, inside)
    m = load(from_x, at, inside) + load(from_h, at, inside)
    v = load(from_x, plane + at, inside) + load(from_h, plane + at, inside) + rho * spread * spread
    return respond(m, v, probit_scale, FUNCTION, APPROX)


@triton.jit
def _store_gradients(
    to: tensor, inside: tensor, plane: tensor, gate: tl.tuple, other: tl.tuple, by: tl.tuple
) -> None:
    """Of a gate's input, given those of the gate's product with `other`."""
    by_mean, by_var = pull_back(gate, product_backward(gate, other, by))
    tl.store(to, by_mean, inside)
    tl.store(to + plane, by_var, inside)


@triton.jit(do_not_specialize=["rows", "offset", "total", "hidden"])
def lstm_backward(
    from_x: tensor, from_h: tensor, c_mean: tensor, c_var: tensor,
    grad_out_mean: tensor, grad_out_var: tensor, grad_h_mean: tensor, grad_h_var: tensor,
    grad_c_mean: tensor, grad_c_var: tensor, to_gates: tensor, to_c_mean: tensor, to_c_var: tensor,
    rows: tensor, offset: tensor, total: tensor, hidden: tensor,
    rho: tensor, stored_rho: tensor, probit_scale: tensor, APPROX: constexpr, BLOCK: constexpr,
) -> None:  # fmt: skip
    at, rho = block(tl.program_id(0), BLOCK), rho_of(rho, stored_rho)
    inside, out = at // hidden < rows, offset.to(tl.int64) * hidden + at
    gate, plane = out // hidden * 4 * hidden + at % hidden, total.to(tl.int64) * 4 * hidden
    i = _gate(from_x, from_h, to_gates, gate, inside, plane, rho, probit_scale, SIGMOID, APPROX)
    f = _gate(
        from_x, from_h, to_gates, gate + hidden, inside, plane, rho, probit_scale, SIGMOID, APPROX
    )
    g = _gate(
        from_x, from_h, to_gates, gate + 2 * hidden, inside, plane, rho, probit_scale, TANH, APPROX
    )
    o = _gate(
        from_x,
        from_h,
        to_gates,
        gate + 3 * hidden,
        inside,
        plane,
        rho,
        probit_scale,
        SIGMOID,
        APPROX,
    )
    c = load(c_mean, at, inside), load(c_var, at, inside)
    kept, added = product(f[0], f[1], c[0], c[1]), product(i[0], i[1], g[0], g[1])
    squashed = respond(kept[0] + added[0], kept[1] + added[1], probit_scale, TANH, APPROX)
    by_h = (
        load(grad_out_mean, out, inside) + load(grad_h_mean, at, inside),
        load(grad_out_var, out, inside) + load(grad_h_var, at, inside),
    )
    through_h = pull_back(squashed, product_backward(squashed, o, by_h))
    by_c = through_h[0] + load(grad_c_mean, at, inside), through_h[1] + load(grad_c_var, at, inside)
    _store_gradients(to_gates + gate, inside, plane, i, g, by_c)
    _store_gradients(to_gates + gate + hidden, inside, plane, f, c, by_c)
    _store_gradients(to_gates + gate + 2 * hidden, inside, plane, g, i, by_c)
    _store_gradients(to_gates + gate + 3 * hidden, inside, plane, o, squashed, by_h)
    to_c = product_backward(c, f, by_c)
    tl.store(to_c_mean + at, to_c[0], inside)
    tl.store(to_c_var + at, to_c[1], inside)
