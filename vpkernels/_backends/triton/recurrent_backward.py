"""The backward pass of one step of any cell: the formulas of csrc/cells.h."""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from ... import _options
from .affine import rho_of
from .elementwise import block, load
from .moments import RELU, SIGMOID, TANH, product, product_backward, pull_back, respond

LSTM, GRU, RNN_TANH = (constexpr(cell) for cell in (_options.LSTM, _options.GRU, _options.RNN_TANH))


@triton.jit
def _gate(from_x: tensor, from_h: tensor, where: tl.tuple, gate: constexpr, rho: tensor) -> tuple:
    """A gate's mean, variance and spread. Either set of planes may be absent."""
    first, hidden, plane, inside = where
    at = first + gate * hidden
    spread = load(from_x, 2 * plane + at, inside) + load(from_h, 2 * plane + at, inside)
    v = load(from_x, plane + at, inside) + load(from_h, plane + at, inside) + rho * spread * spread
    return load(from_x, at, inside) + load(from_h, at, inside), v, spread


@triton.jit
def _store(to: tensor, where: tl.tuple, gate: constexpr, grad: tl.tuple, of: tl.tuple) -> None:
    first, hidden, plane, inside = where
    to += first + gate * hidden
    tl.store(to, grad[0], inside)
    tl.store(to + plane, grad[1], inside)
    tl.store(to + 2 * plane, of[2], inside)


@triton.jit
def _lstm(
    from_x: tensor, from_h: tensor, to_gates: tensor, where: tl.tuple, c: tl.tuple, by_h: tl.tuple,
    by_c: tl.tuple, rho: tensor, scale: tensor, APPROX: constexpr,
) -> tuple:  # fmt: skip
    """Returns the gradients of the old c."""
    x_i, x_f = _gate(from_x, from_h, where, 0, rho), _gate(from_x, from_h, where, 1, rho)
    x_g, x_o = _gate(from_x, from_h, where, 2, rho), _gate(from_x, from_h, where, 3, rho)
    i = respond(x_i[0], x_i[1], scale, SIGMOID, APPROX)
    f = respond(x_f[0], x_f[1], scale, SIGMOID, APPROX)
    g = respond(x_g[0], x_g[1], scale, TANH, APPROX)
    o = respond(x_o[0], x_o[1], scale, SIGMOID, APPROX)
    kept, added = product(f[0], f[1], c[0], c[1]), product(i[0], i[1], g[0], g[1])
    squashed = respond(kept[0] + added[0], kept[1] + added[1], scale, TANH, APPROX)
    through_h = pull_back(squashed, product_backward(squashed, o, by_h))
    by_c = by_c[0] + through_h[0], by_c[1] + through_h[1]
    _store(to_gates, where, 0, pull_back(i, product_backward(i, g, by_c)), x_i)
    _store(to_gates, where, 1, pull_back(f, product_backward(f, c, by_c)), x_f)
    _store(to_gates, where, 2, pull_back(g, product_backward(g, i, by_c)), x_g)
    _store(to_gates, where, 3, pull_back(o, product_backward(o, squashed, by_h)), x_o)
    return product_backward(c, f, by_c)


@triton.jit
def _gru(
    from_x: tensor, from_h: tensor, to_gates: tensor, to_h_gates: tensor, where: tl.tuple,
    h: tl.tuple, by: tl.tuple, rho: tensor, scale: tensor, APPROX: constexpr,
) -> tuple:  # fmt: skip
    """Returns the gradients of the old h, less those through the gates."""
    x_r, x_z = _gate(from_x, from_h, where, 0, rho), _gate(from_x, from_h, where, 1, rho)
    seen, held = _gate(from_x, None, where, 2, rho), _gate(None, from_h, where, 2, rho)
    r = respond(x_r[0], x_r[1], scale, SIGMOID, APPROX)
    z = respond(x_z[0], x_z[1], scale, SIGMOID, APPROX)
    recalled = product(r[0], r[1], held[0], held[1])
    n = respond(seen[0] + recalled[0], seen[1] + recalled[1], scale, TANH, APPROX)
    gap, rest = h[0] - n[0], 1 - z[0]
    by_gap, by_z = 2 * by[1] * z[1] * gap, by[0] * gap + 2 * by[1] * (z[0] * h[1] - rest * n[1])
    to_z = pull_back(z, (by_z, by[1] * (gap * gap + n[1] + h[1])))
    to_n = pull_back(n, (by[0] * rest - by_gap, by[1] * (rest * rest + z[1])))
    to_r = pull_back(r, product_backward(r, held, to_n))
    _store(to_gates, where, 0, to_r, x_r)
    _store(to_gates, where, 1, to_z, x_z)
    _store(to_gates, where, 2, to_n, seen)
    _store(to_h_gates, where, 0, to_r, x_r)
    _store(to_h_gates, where, 1, to_z, x_z)
    _store(to_h_gates, where, 2, product_backward(held, r, to_n), held)
    return by[0] * z[0] + by_gap, by[1] * (z[0] * z[0] + z[1])


@triton.jit(do_not_specialize=["rows", "offset", "total", "hidden", "gates"])
def cell_backward(
    from_x: tensor, from_h: tensor, c_mean: tensor, c_var: tensor,
    grad_out_mean: tensor, grad_out_var: tensor, grad_h_mean: tensor, grad_h_var: tensor,
    grad_c_mean: tensor, grad_c_var: tensor,
    to_gates: tensor, to_h_gates: tensor, to_c_mean: tensor, to_c_var: tensor,
    rows: tensor, offset: tensor, total: tensor, hidden: tensor, gates: tensor,
    rho: tensor, stored_rho: tensor, probit_scale: tensor,
    CELL: constexpr, APPROX: constexpr, BLOCK: constexpr,
) -> None:  # fmt: skip
    at, rho = block(tl.program_id(0), BLOCK), rho_of(rho, stored_rho)
    inside, out = at // hidden < rows, offset.to(tl.int64) * hidden + at
    where = out // hidden * gates + at % hidden, hidden, total.to(tl.int64) * gates, inside
    by_h = (
        load(grad_out_mean, out, inside) + load(grad_h_mean, at, inside),
        load(grad_out_var, out, inside) + load(grad_h_var, at, inside),
    )
    if to_c_mean is not None:
        c = load(c_mean, out, inside), load(c_var, out, inside)
        by_c = load(grad_c_mean, at, inside), load(grad_c_var, at, inside)
        if CELL == LSTM:
            to_c = _lstm(from_x, from_h, to_gates, where, c, by_h, by_c, rho, probit_scale, APPROX)
        else:
            by = by_h[0] + by_c[0], by_h[1] + by_c[1]
            to_c = _gru(
                from_x, from_h, to_gates, to_h_gates, where, c, by, rho, probit_scale, APPROX
            )
        tl.store(to_c_mean + at, to_c[0], inside)
        tl.store(to_c_var + at, to_c[1], inside)
    else:
        x = _gate(from_x, from_h, where, 0, rho)
        r = respond(x[0], x[1], probit_scale, TANH if CELL == RNN_TANH else RELU, APPROX)
        _store(to_gates, where, 0, pull_back(r, by_h), x)
