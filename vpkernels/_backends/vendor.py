"""The affine map and its gradients on torch's GEMM, which wins where products are compute-bound."""

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .._formulas.affine import dropout_var, std_of, without_autocast
from .._moments import Pair
from .backend import PullBack, Route
from .problems import AffineBackwardProblem, AffineProblem, StagedProblem, products, whole_rho

_DERIVED_ELEMENTS = 1 << 20
_TINY = torch.finfo(torch.float32).tiny


def variance_operand_dtype(dtype: torch.dtype) -> torch.dtype:
    """W² and v leave the range of float16, so their products take bfloat16 operands."""
    return torch.float32 if dtype == torch.float32 else torch.bfloat16


def _product(a: Tensor, b: Tensor, dtype: torch.dtype, out: Tensor | None = None) -> Tensor:
    """In float32, of operands rounded to `dtype`, which keeps half models on the tensor cores."""
    a, b = a.to(dtype), b.to(dtype)
    if dtype == torch.float32 or a.is_cpu:  # torch has mixed products for CUDA only
        return torch.mm(a.float(), b.float(), out=out)
    return torch.mm(a, b, torch.float32) if out is None else torch.mm(a, b, torch.float32, out=out)


def _add_product(total: Tensor, a: Tensor, b: Tensor, dtype: torch.dtype, beta: int = 1) -> Tensor:
    if dtype == torch.float32:
        return total.addmm_(a, b, beta=beta)
    return torch.add(_product(a, b, dtype), total, alpha=beta, out=total)


def affine_between(p: AffineProblem, prologue: Route, epilogue: Route) -> None:
    """One kernel forms [(1 − ρ) v, m² + v, √v] and [W², Σ, |W|], each less the unused parts, and
    another finishes the planes. The first two parts make one product.

    Rounding both |W| and √v could move a std by 0.8%. So a float32 model whose operands are
    bfloat16 gets one more part: what rounding took from √v, against |W| again.
    """
    count = products(p)
    summed = ((count > 1) + (p.weight_var is not None)) * p.inputs
    columns = summed + (count > 2) * (1 + p.bfloat16) * p.inputs
    dtype = torch.bfloat16 if p.bfloat16 else variance_operand_dtype(p.mean.dtype)
    shape = 3, p.rows, p.outputs
    x, w = (p.mean.new_empty((n, columns), dtype=dtype) for n in (p.rows, p.outputs))
    parts = (
        p.mean.new_empty(shape, dtype=torch.float32) if p.planes is None else p.planes.view(shape)
    )
    staged = StagedProblem(p, x, w, columns, parts, 1)
    with without_autocast(p.mean):
        if columns:
            prologue(staged)
        _product(p.mean.view(p.rows, p.inputs), p.weight.T, p.mean.dtype, parts[0])
        if summed:
            _product(x[:, :summed], w[:, :summed].T, dtype, parts[1])
        if count > 2:
            _product(x[:, summed:], w[:, summed:].T, dtype, parts[2])
    epilogue(staged)


def _unrounded_product(x: Tensor, w: Tensor) -> Tensor:
    """x wᵀ of bfloat16 operands, in float32. A CPU's product rounds its result to bfloat16, so a
    second one gives what that rounding took."""
    rounded = x @ w.T
    return torch.addmm(rounded, x, w.T, beta=-1).float().add_(rounded)


def _rounded_variances(
    v: Tensor, s: Tensor | None, w: Tensor, rho: float, out: tuple[Tensor, Tensor | None]
) -> None:
    """(1 − ρ) W² v and |W| s by torch's bfloat16 products. Each rounds at most two operands of a
    variance, or one of a std. The processor flushes subnormals, so each row of v is lifted to 1."""
    scale = v.amax(1, keepdim=True).clamp_min(_TINY).log2().floor().exp2()
    squares = _unrounded_product((v / scale).bfloat16(), w.square().bfloat16())
    torch.mul(squares, scale * (1 - rho), out=out[0])
    if s is not None and out[1] is not None:
        high, absolute = s.bfloat16(), w.abs().bfloat16()
        rest = (s - high).bfloat16() @ absolute.T
        torch.add(_unrounded_product(high, absolute), rest, out=out[1])


def float32_planes(
    p: AffineProblem, centre: Tensor, independent: Tensor, spread: Tensor | None
) -> Tensor | None:
    """Fill the planes in as few passes as torch allows. Returns the spread, if there is one."""
    m, v = p.mean.view(p.rows, p.inputs), None if p.var is None else p.var.view(p.rows, p.inputs)
    if v is not None and (p.dropout > 0 or p.rho == 0):  # otherwise √v makes the NaN
        v = F.threshold(v, -_TINY, math.nan)
    if p.dropout > 0:
        v = dropout_var(m, v, p.dropout)
    s = None if v is None or p.rho == 0 else std_of(v)
    if s is None and spread is not None:
        spread.zero_()
    elif s is not None and spread is None:
        spread = torch.empty_like(centre)
    # W² and |W| in blocks: fresh pages for all of a large W would cost more than its products.
    step = max(1, _DERIVED_ELEMENTS // max(1, p.inputs))
    derived = None if v is None else p.weight.new_empty((min(step, p.outputs), p.inputs))
    for first in range(0, p.outputs, step):
        block, w = slice(first, first + step), p.weight[first : first + step]
        if p.bias is None:
            torch.mm(m, w.T, out=centre[:, block])
        else:
            torch.addmm(p.bias[block], m, w.T, out=centre[:, block])
        if v is None or derived is None:
            independent[:, block] = 0
            continue
        if p.bfloat16:
            out = independent[:, block], None if spread is None else spread[:, block]
            _rounded_variances(v, s, w, p.rho, out)
            continue
        if s is not None and spread is not None:
            torch.mm(s, torch.abs(w, out=derived[: len(w)]).T, out=spread[:, block])
        square = torch.mul(w, w, out=derived[: len(w)])
        independent[:, block].addmm_(v, square.T, beta=0, alpha=1 - p.rho)
    if p.weight_var is not None:
        independent.addmm_(m.square() if v is None else torch.addcmul(v, m, m), p.weight_var.T)
    if p.bias_var is not None:
        independent += p.bias_var
    return spread


def _in_place(target: Tensor | None, *shape: int) -> Tensor | None:
    return target.view(shape) if target is not None and target.dtype == torch.float32 else None


def _products_backward(p: AffineBackwardProblem, operands: list, by: list) -> list:
    """The gradients of m, v, s and W, from those of W m, W² v and |W| s. Unused ones are None."""
    (m, v, s), (by_centre, by_square, by_abs) = operands, by
    dtype, wide = p.weight.dtype, variance_operand_dtype(p.weight.dtype)
    w = p.weight.to(wide)
    derived = torch.empty_like(w)  # W², |W| and sign(W) in turn: fresh pages are costly
    to_m = to_v = to_s = None
    if p.to_mean is not None:
        to_m = _product(by_centre, p.weight, dtype, _in_place(p.to_mean, *m.shape))
    if p.to_var is not None or (p.to_mean is not None and p.dropout > 0):
        square = torch.mul(p.weight.float(), p.weight, out=derived)
        to_v = _product(by_square, square, wide, _in_place(p.to_var, *m.shape))
    if s is not None:
        torch.abs(w, out=derived)
        to_s = None if to_v is None else _product(by_abs, derived, wide)
    if p.to_weight is None:
        return [to_m, to_v, to_s, None]
    to_w = _in_place(p.to_weight, *w.shape)
    if v is None:
        return [to_m, to_v, to_s, _product(by_centre.T, m, dtype, to_w)]
    to_w = _product(by_square.T, v, wide, to_w)
    if s is None:
        return [to_m, to_v, to_s, _add_product(to_w.mul_(p.weight), by_centre.T, m, dtype, 2)]
    # sign(W) · (2 |W| ∘ by_squareᵀ v + by_absᵀ s)
    _add_product(to_w.mul_(derived), by_abs.T, s, wide, 2).mul_(torch.sign(w, out=derived))
    return [to_m, to_v, to_s, _add_product(to_w, by_centre.T, m, dtype)]


def affine_backward(
    p: AffineBackwardProblem, through: Callable[..., Any] = _products_backward
) -> None:
    rho, count, shape = whole_rho(p.rho, p.stored_rho), products(p), (p.rows, p.inputs)
    wide, m = variance_operand_dtype(p.weight.dtype), p.mean.view(shape)
    by_mean, by_var, spread = (
        t.view(p.rows, p.outputs) for t in (p.grad_mean, p.grad_var, p.spread)
    )
    v = dropout_var(m, None if p.var is None else p.var.view(shape), p.dropout)
    s = v.sqrt() if count > 2 else None
    by = [by_mean, (1 - rho) * by_var, None if s is None else (by_var * spread).mul_(2 * rho)]
    with without_autocast(m):
        to_m, to_v, to_s, to_w = through(p, [m, v if count > 1 else None, s], by)
        if to_v is not None and s is not None:
            to_v.add_(to_s.div_(s).masked_fill_(s == 0, 0), alpha=0.5)
        if p.weight_var is not None and (to_m is not None or to_v is not None):
            to_second = _product(by_var, p.weight_var, wide)
            to_m = None if to_m is None else to_m.addcmul_(to_second, m, value=2)
            to_v = None if to_v is None else to_v.add_(to_second)
        if to_v is not None and p.dropout > 0:
            to_v.div_(1 - p.dropout)
            to_m = None if to_m is None else to_m.addcmul_(to_v, m, value=2 * p.dropout)
        if p.to_weight_var is not None:
            _product(by_var.T, torch.addcmul(v, m, m), wide, p.to_weight_var)
    for target, result in ((p.to_mean, to_m), (p.to_var, to_v), (p.to_weight, to_w)):
        if target is not None and target.data_ptr() != result.data_ptr():
            target.copy_(result.view(target.shape))
    if p.to_bias is not None:
        p.to_bias.copy_(by_mean.sum(0))
    if p.to_bias_var is not None:
        torch.sum(by_var, 0, out=p.to_bias_var)


def pull_back_by_rows(x: Pair, weight: Tensor, rho: float, dropout: float) -> PullBack:
    """Forms W² and |W| once for a sequence, each step of which is then a batched product."""
    w, mean = weight.float(), x[0].float()
    weights = torch.stack([w, w.square() * ((1 - rho) / (1 - dropout))])
    if rho > 0:
        absolute, s = w.abs() * (rho / (1 - dropout)), dropout_var(*x, dropout).sqrt()
        inverse_s = s.reciprocal().masked_fill_(s == 0, 0)

    def pull_back(rows: slice, upstream: Tensor) -> Pair:
        with without_autocast(w):
            to_m, to_v = torch.bmm(upstream[:2], weights).unbind()
            if rho > 0:
                to_v.addcmul_((upstream[1] * upstream[2]) @ absolute, inverse_s[rows])
        if dropout > 0:
            to_m.addcmul_(to_v, mean[rows], value=2 * dropout)
        return to_m, to_v

    return pull_back
