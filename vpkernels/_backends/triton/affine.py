"""The affine map: as a GEMV, by tiles, and around the vendor's products.

Tiles are (outputs, rows): W is the A operand of each product, so that W² and |W| go from
registers straight into the tensor cores.
"""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from .elementwise import block, load
from .moments import IDENTITY, dropout_variance, respond

INTERPRETED = constexpr(triton.knobs.runtime.interpret)


@triton.jit
def _rounded_to_bfloat16(x: tensor) -> tensor:
    """As a float32: the interpreter truncates when it narrows, and cannot multiply bfloat16."""
    bits = x.to(tl.float32).to(tl.uint32, bitcast=True)
    return ((bits + 0x8000) >> 16 << 16).to(tl.float32, bitcast=True)


@triton.jit
def dot(a: tensor, b: tensor, total: tensor, DTYPE: constexpr, PRECISION: constexpr) -> tensor:
    if INTERPRETED and tl.bfloat16 == DTYPE:
        a, b = _rounded_to_bfloat16(a), _rounded_to_bfloat16(b)
    else:
        a, b = a.to(DTYPE), b.to(DTYPE)
    return tl.dot(a, b, total, input_precision=PRECISION)


@triton.jit
def rho_of(rho: tensor, stored_rho: tensor) -> tensor:
    if stored_rho is not None:
        rho = tl.load(stored_rho)
    return rho


@triton.jit
def tile_planes(
    mean: tensor,
    var: tensor,
    weight: tensor,
    weight_var: tensor,
    row: tensor,
    row_inside: tensor,
    output: tensor,
    output_inside: tensor,
    inputs: tensor,
    begin: tensor,
    end: tensor,
    rho: tensor,
    dropout: tensor,
    PRODUCTS: constexpr,
    PRECISION: constexpr,
    DEPTH: constexpr,
    BFLOAT16: constexpr,
) -> tuple:
    """The sums over the inputs from `begin` to `end`."""
    dtype: constexpr = weight.dtype.element_ty
    # W² and v leave the range of float16, so their products take bfloat16 operands.
    wide: constexpr = tl.float32 if dtype == tl.float32 else tl.bfloat16
    # Rounding both |W| and √v could move a std by 0.8%, so a float32 model's spread takes TF32.
    narrow: constexpr = tl.bfloat16 if BFLOAT16 else wide
    spread_precision: constexpr = "tf32" if BFLOAT16 else PRECISION
    centre = tl.zeros((output.shape[0], row.shape[0]), tl.float32)
    independent, spread = tl.zeros_like(centre), tl.zeros_like(centre)
    k = tl.arange(0, DEPTH)
    in_w, in_x = output[:, None] * inputs + k[None, :], row[None, :] * inputs + k[:, None]
    for start in range(begin, end, DEPTH):
        w_inside = output_inside[:, None] & (k[None, :] < end - start)
        x_inside = row_inside[None, :] & (k[:, None] < end - start)
        w = tl.load(weight + start + in_w, w_inside, 0.0)
        m = tl.load(mean + start + in_x, x_inside, 0.0)
        centre = dot(w, m, centre, dtype, PRECISION)
        w, m = w.to(tl.float32), m.to(tl.float32)
        v = dropout_variance(m, load(var, start + in_x, x_inside), dropout)
        if PRODUCTS > 1:
            independent = dot(w * w, (1 - rho) * v, independent, narrow, PRECISION)
        if PRODUCTS > 2:
            spread = dot(tl.abs(w), tl.sqrt(v), spread, wide, spread_precision)
        if weight_var is not None:
            noise = tl.load(weight_var + start + in_w, w_inside, 0.0)
            independent = dot(noise, m * m + v, independent, narrow, PRECISION)
    return centre, independent, spread


@triton.jit
def _finish(
    sums: tl.tuple,
    at: tensor,
    inside: tensor,
    output: tensor,
    output_inside: tensor,
    plane: tensor,
    bias: tensor,
    bias_var: tensor,
    planes: tensor,
    out_mean: tensor,
    out_var: tensor,
    rho: tensor,
    probit_scale: tensor,
    FUNCTION: constexpr,
    APPROX: constexpr,
) -> None:
    """Adds the biases, and writes what is wanted."""
    centre = sums[0] + load(bias, output, output_inside)
    independent, spread = sums[1] + load(bias_var, output, output_inside), sums[2]
    if planes is not None:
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


@triton.jit(do_not_specialize=["rows"])
def tiles(
    rows: tensor, inputs: tensor, outputs: tensor, rho: tensor, stored_rho: tensor, dropout: tensor,
    FUNCTION: constexpr, APPROX: constexpr, probit_scale: tensor,
    mean: tensor, var: tensor, weight: tensor, bias: tensor, weight_var: tensor, bias_var: tensor,
    planes: tensor, out_mean: tensor, out_var: tensor, BFLOAT16: constexpr, part_depth: tensor,
    PRODUCTS: constexpr, PRECISION: constexpr,
    OUTPUTS: constexpr, ROWS: constexpr, DEPTH: constexpr,
) -> None:  # fmt: skip
    """Each `part_depth` inputs make a part, and `planes` holds one part after another."""
    row_tiles, output_tiles = tl.cdiv(rows, ROWS), tl.cdiv(outputs, OUTPUTS)
    tile, part = tl.program_id(0) // row_tiles, tl.program_id(0) // row_tiles // output_tiles
    row, output = block(tl.program_id(0) % row_tiles, ROWS), block(tile % output_tiles, OUTPUTS)
    rho, plane = rho_of(rho, stored_rho), rows.to(tl.int64) * outputs
    sums = tile_planes(
        mean, var, weight, weight_var, row, row < rows, output, output < outputs,
        inputs, part * part_depth, tl.minimum(inputs, (part + 1) * part_depth), rho, dropout,
        PRODUCTS, PRECISION, DEPTH, BFLOAT16,
    )  # fmt: skip
    row, output = row[None, :], output[:, None]
    _finish(
        sums, 3 * part * plane + row * outputs + output, (row < rows) & (output < outputs),
        output, output < outputs, plane, bias, bias_var, planes, out_mean, out_var,
        rho, probit_scale, FUNCTION, APPROX,
    )  # fmt: skip


@triton.jit(do_not_specialize=["rows", "outputs"])
def gemv(
    rows: tensor, inputs: tensor, outputs: tensor, rho: tensor, stored_rho: tensor, dropout: tensor,
    FUNCTION: constexpr, APPROX: constexpr, probit_scale: tensor,
    mean: tensor, var: tensor, weight: tensor, bias: tensor, weight_var: tensor, bias_var: tensor,
    planes: tensor, out_mean: tensor, out_var: tensor, BFLOAT16: constexpr, part_depth: tensor,
    PRODUCTS: constexpr, PRECISION: constexpr,
    OUTPUTS: constexpr, ROWS: constexpr, DEPTH: constexpr,
) -> None:  # fmt: skip
    """Without the tensor cores, whose 16 rows would be mostly padding. Axes: rows, outputs, k."""
    row_tiles, rho = tl.cdiv(rows, ROWS), rho_of(rho, stored_rho)
    row = block(tl.program_id(0) % row_tiles, ROWS)[:, None]
    output = block(tl.program_id(0) // row_tiles, OUTPUTS)[None, :]
    centre = tl.zeros((ROWS, OUTPUTS, DEPTH), tl.float32)
    independent, spread = tl.zeros_like(centre), tl.zeros_like(centre)
    for start in range(0, inputs, DEPTH):
        k = start + tl.arange(0, DEPTH)[None, None, :]
        in_w, w_inside = (
            output[:, :, None] * inputs + k,
            (output < outputs)[:, :, None] & (k < inputs),
        )
        in_x, x_inside = row[:, :, None] * inputs + k, (row < rows)[:, :, None] & (k < inputs)
        w, m = load(weight, in_w, w_inside), load(mean, in_x, x_inside)
        v = dropout_variance(m, load(var, in_x, x_inside), dropout)
        centre += w * m
        if PRODUCTS > 1:
            independent += w * w * ((1 - rho) * v)
        if PRODUCTS > 2:
            spread += tl.abs(w) * tl.sqrt(v)
        if weight_var is not None:
            independent += load(weight_var, in_w, w_inside) * (m * m + v)
    _finish(
        (tl.sum(centre, 2), tl.sum(independent, 2), tl.sum(spread, 2)),
        row * outputs + output, (row < rows) & (output < outputs), output, output < outputs,
        rows.to(tl.int64) * outputs, bias, bias_var, planes, out_mean, out_var,
        rho, probit_scale, FUNCTION, APPROX,
    )  # fmt: skip


@triton.jit
def _append(
    to: tensor,
    inside: tensor,
    inputs: tensor,
    values: tl.tuple,
    NOISY: constexpr,
    PRODUCTS: constexpr,
    BFLOAT16: constexpr,
) -> None:
    for i in tl.static_range(4 if BFLOAT16 else 3):
        if (i == 0 and PRODUCTS > 1) or ((i == 1 and NOISY) or (i >= 2 and PRODUCTS > 2)):
            x = values[i]
            if INTERPRETED and to.dtype.element_ty == tl.bfloat16:
                x = _rounded_to_bfloat16(x)
            tl.store(to, x, inside)
            to += inputs


@triton.jit(do_not_specialize=["rows"])
def operands(
    mean: tensor, var: tensor, weight: tensor, weight_var: tensor,
    x_operands: tensor, w_operands: tensor, rows: tensor, inputs: tensor, columns: tensor,
    rho: tensor, stored_rho: tensor, dropout: tensor, PRODUCTS: constexpr, BLOCK: constexpr,
    BFLOAT16: constexpr,
) -> None:  # fmt: skip
    """The rows of x, then those of W."""
    blocks = tl.cdiv(inputs, BLOCK)
    row, k = (tl.program_id(0) // blocks).to(tl.int64), block(tl.program_id(0) % blocks, BLOCK)
    inside = k < inputs
    if row < rows:
        m = load(mean, row * inputs + k, inside)
        v = dropout_variance(m, load(var, row * inputs + k, inside), dropout)
        s = tl.sqrt(v)
        rounded = _rounded_to_bfloat16(s) if BFLOAT16 else s
        remainder = tl.where(s < float("inf"), s - rounded, 0.0)
        of_x = (1 - rho_of(rho, stored_rho)) * v, m * m + v, tl.where(s == s, rounded, s), remainder
        to = x_operands + row * columns + k
        _append(to, inside, inputs, of_x, weight_var is not None, PRODUCTS, BFLOAT16)
    else:
        output = row - rows
        w = load(weight, output * inputs + k, inside)
        of_w = w * w, load(weight_var, output * inputs + k, inside), tl.abs(w), tl.abs(w)
        to = w_operands + output * columns + k
        _append(to, inside, inputs, of_w, weight_var is not None, PRODUCTS, BFLOAT16)


@triton.jit(do_not_specialize=["rows", "part_count"])
def finish(
    parts: tensor, bias: tensor, bias_var: tensor, planes: tensor,
    out_mean: tensor, out_var: tensor, rows: tensor, outputs: tensor, part_count: tensor,
    rho: tensor, stored_rho: tensor, probit_scale: tensor,
    FUNCTION: constexpr, APPROX: constexpr, PLANES: constexpr, BLOCK: constexpr,
) -> None:  # fmt: skip
    """Sums the parts in order, so that split-K is deterministic. Only `PLANES` of each are read."""
    at, plane = block(tl.program_id(0), BLOCK), rows.to(tl.int64) * outputs
    inside = at < plane
    centre = tl.zeros((BLOCK,), tl.float32)
    independent, spread = tl.zeros_like(centre), tl.zeros_like(centre)
    for _ in range(part_count):
        centre += load(parts, at, inside)
        if PLANES > 1:
            independent += load(parts, plane + at, inside)
        if PLANES > 2:
            spread += load(parts, 2 * plane + at, inside)
        parts += 3 * plane
    tl.debug_barrier()  # `planes` may be `parts`, and threads may hold copies of one element
    _finish(
        (centre, independent, spread), at, inside, at % outputs, inside, plane, bias, bias_var,
        planes, out_mean, out_var, rho_of(rho, stored_rho), probit_scale, FUNCTION, APPROX,
    )  # fmt: skip
