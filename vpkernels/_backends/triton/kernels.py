"""The Triton kernels. Grids are flat and offsets 64-bit; an absent tensor is passed as None.

Tiles are (outputs, rows): W is the A operand of each product, so that W² and |W| go from
registers straight into the tensor cores.
"""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from .moments import IDENTITY, TANH, dropout_variance, product, respond, scaled_sigmoid

INTERPRETED = constexpr(triton.knobs.runtime.interpret)


@triton.jit
def _block(index: tensor, SIZE: constexpr) -> tensor:
    return index.to(tl.int64) * SIZE + tl.arange(0, SIZE)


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
    at = _block(tl.program_id(0), BLOCK)
    inside = at < size
    m, v = tl.load(mean + at, inside, 0.0).to(tl.float32), tl.load(var + at, inside, 0.0)
    r = respond(m, v, probit_scale, FUNCTION, APPROX)
    if grad_mean is None:
        m, v = r[0], r[1]
    else:
        by_mean = tl.load(grad_mean + at, inside, 0.0).to(tl.float32)
        by_var = tl.load(grad_var + at, inside, 0.0)
        m, v = by_mean * r[2] + by_var * r[4], by_mean * r[3] + by_var * r[5]
    tl.store(out_mean + at, m, inside)
    tl.store(out_var + at, v, inside)


@triton.jit
def _rounded_to_bfloat16(x: tensor) -> tensor:
    """As a float32: the interpreter truncates when it narrows, and cannot multiply bfloat16."""
    bits = x.to(tl.float32).to(tl.uint32, bitcast=True)
    return ((bits + 0x8000) >> 16 << 16).to(tl.float32, bitcast=True)


@triton.jit
def _dot(a: tensor, b: tensor, total: tensor, DTYPE: constexpr, PRECISION: constexpr) -> tensor:
    if INTERPRETED and tl.bfloat16 == DTYPE:
        a, b = _rounded_to_bfloat16(a), _rounded_to_bfloat16(b)
    else:
        a, b = a.to(DTYPE), b.to(DTYPE)
    return tl.dot(a, b, total, input_precision=PRECISION)


@triton.jit
def _planes(
    mean: tensor,
    var: tensor,
    weight: tensor,
    weight_var: tensor,
    rows: tensor,
    row_inside: tensor,
    outputs: tensor,
    output_inside: tensor,
    inputs: constexpr,
    rho: tensor,
    dropout: tensor,
    PRODUCTS: constexpr,
    PRECISION: constexpr,
    DEPTH: constexpr,
) -> tuple:
    dtype: constexpr = weight.dtype.element_ty
    # W² and v leave the range of float16, so their products take bfloat16 operands.
    wide: constexpr = tl.float32 if dtype == tl.float32 else tl.bfloat16
    centre = tl.zeros((outputs.shape[0], rows.shape[0]), tl.float32)
    independent, spread = tl.zeros_like(centre), tl.zeros_like(centre)
    k = tl.arange(0, DEPTH)
    in_w, in_x = outputs[:, None] * inputs + k[None, :], rows[None, :] * inputs + k[:, None]
    for start in range(0, inputs, DEPTH):
        w_inside = output_inside[:, None] & (k[None, :] < inputs - start)
        x_inside = row_inside[None, :] & (k[:, None] < inputs - start)
        w = tl.load(weight + start + in_w, w_inside, 0.0)
        m = tl.load(mean + start + in_x, x_inside, 0.0)
        centre = _dot(w, m, centre, dtype, PRECISION)
        w, m = w.to(tl.float32), m.to(tl.float32)
        v = tl.zeros_like(m) if var is None else tl.load(var + start + in_x, x_inside, 0.0)
        v = dropout_variance(m, v, dropout)
        if PRODUCTS > 1:
            independent = _dot(w * w, (1 - rho) * v, independent, wide, PRECISION)
        if PRODUCTS > 2:
            spread = _dot(tl.abs(w), tl.sqrt(v), spread, wide, PRECISION)
        if weight_var is not None:
            noise = tl.load(weight_var + start + in_w, w_inside, 0.0)
            independent = _dot(noise, m * m + v, independent, wide, PRECISION)
    return centre, independent, spread


@triton.jit(do_not_specialize=["row_count"])
def affine(
    mean: tensor,
    var: tensor,
    weight: tensor,
    bias: tensor,
    weight_var: tensor,
    bias_var: tensor,
    planes: tensor,
    out_mean: tensor,
    out_var: tensor,
    row_count: tensor,
    inputs: constexpr,
    output_count: tensor,
    rho: tensor,
    dropout: tensor,
    probit_scale: tensor,
    FUNCTION: constexpr,
    APPROX: constexpr,
    PRODUCTS: constexpr,
    PRECISION: constexpr,
    OUTPUTS: constexpr,
    ROWS: constexpr,
    DEPTH: constexpr,
) -> None:
    row_tiles = tl.cdiv(row_count, ROWS)
    rows = _block(tl.program_id(0) % row_tiles, ROWS)
    outputs = _block(tl.program_id(0) // row_tiles, OUTPUTS)
    row_inside, output_inside = rows < row_count, outputs < output_count
    centre, independent, spread = _planes(
        mean, var, weight, weight_var, rows, row_inside, outputs, output_inside,
        inputs, rho, dropout, PRODUCTS, PRECISION, DEPTH,
    )  # fmt: skip
    if bias is not None:
        centre += tl.load(bias + outputs, output_inside, 0.0).to(tl.float32)[:, None]
    if bias_var is not None:
        independent += tl.load(bias_var + outputs, output_inside, 0.0)[:, None]
    at = rows[None, :] * output_count + outputs[:, None]
    inside = output_inside[:, None] & row_inside[None, :]
    if planes is not None:
        plane = row_count.to(tl.int64) * output_count
        tl.store(planes + at, centre, inside)
        tl.store(planes + plane + at, independent, inside)
        tl.store(planes + 2 * plane + at, spread, inside)
    if out_mean is not None:
        m, v = centre, independent + rho * spread * spread
        if FUNCTION != IDENTITY:
            r = respond(m, v, probit_scale, FUNCTION, APPROX)
            m, v = r[0], r[1]
        tl.store(out_mean + at, m, inside)
        tl.store(out_var + at, v, inside)


@triton.jit
def _split_gates(x: tensor) -> tuple:
    """(4 · units, rows) to the gates i, f, g, o, each (rows, units)."""
    even, odd = tl.split(tl.reshape(tl.trans(x), (x.shape[1], x.shape[0] // 4, 2, 2)))
    i, g = tl.split(even)
    f, o = tl.split(odd)
    return i, f, g, o


@triton.jit(do_not_specialize=["row_count", "plane"])
def lstm_step(
    old_mean: tensor,
    old_var: tensor,
    weight: tensor,
    bias: tensor,
    from_x: tensor,
    h_mean: tensor,
    h_var: tensor,
    c_mean: tensor,
    c_var: tensor,
    out_mean: tensor,
    out_var: tensor,
    row_count: tensor,
    plane: tensor,
    hidden: constexpr,
    rho: tensor,
    dropout: tensor,
    probit_scale: tensor,
    APPROX: constexpr,
    PRODUCTS: constexpr,
    PRECISION: constexpr,
    OUTPUTS: constexpr,
    ROWS: constexpr,
    DEPTH: constexpr,
) -> None:
    row_tiles = tl.cdiv(row_count, ROWS)
    rows, tile = _block(tl.program_id(0) % row_tiles, ROWS), tl.program_id(0) // row_tiles
    slots = _block(tile, OUTPUTS)  # a unit's four gates are neighbours in the tile
    outputs = slots % 4 * hidden + slots // 4
    row_inside, output_inside = rows < row_count, slots < 4 * hidden
    m, v, spread = _planes(
        old_mean, old_var, weight, None, rows, row_inside, outputs, output_inside,
        hidden, rho, dropout, PRODUCTS, PRECISION, DEPTH,
    )  # fmt: skip
    if bias is not None:
        m += tl.load(bias + outputs, output_inside, 0.0).to(tl.float32)[:, None]
    from_x += rows[None, :] * 4 * hidden + outputs[:, None]
    gate_inside = output_inside[:, None] & row_inside[None, :]
    m += tl.load(from_x, gate_inside, 0.0)
    spread += tl.load(from_x + plane + plane, gate_inside, 0.0)
    v += tl.load(from_x + plane, gate_inside, 0.0) + rho * spread * spread
    gates = scaled_sigmoid(m, v, tl.where(slots % 4 == 2, 2.0, 1.0)[:, None], probit_scale, APPROX)
    i, f, g, o = _split_gates(gates[0])
    i_var, f_var, g_var, o_var = _split_gates(gates[1])

    units = _block(tile, OUTPUTS // 4)
    at = rows[:, None] * hidden + units[None, :]
    inside = row_inside[:, None] & (units < hidden)[None, :]
    kept = product(f, f_var, tl.load(c_mean + at, inside, 0.0), tl.load(c_var + at, inside, 0.0))
    added = product(i, i_var, g, g_var)
    c, c_variance = kept[0] + added[0], kept[1] + added[1]
    squashed = respond(c, c_variance, probit_scale, TANH, APPROX)
    h, h_variance = product(o, o_var, squashed[0], squashed[1])
    tl.debug_barrier()  # threads may hold copies of one element of c: all read before any writes
    tl.store(c_mean + at, c, inside)
    tl.store(c_var + at, c_variance, inside)
    tl.store(h_mean + at, h, inside)
    tl.store(h_var + at, h_variance, inside)
    tl.store(out_mean + at, h, inside)
    tl.store(out_var + at, h_variance, inside)
