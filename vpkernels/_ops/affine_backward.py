"""The backward pass of dropout and the ρ-bounded affine map."""

from typing import Any, cast

import torch
from torch import Tensor

from .._backends.native import CpuKernels
from .._backends.reference import affine as reference
from .._moments import widen
from .dispatch import kernels

_FUSED_ROWS = 4  # up to here passes over W cost more than the arithmetic


def _vendor_products(
    w: Tensor, operands: list[Any], by: list[Any], to_mean: bool, to_var: bool, to_weight: bool
) -> list[Any]:
    """The gradients of m, v, s and W, from those of W m, W² v and |W| s. Unused ones are None."""
    (m, v, s), (by_centre, by_square, by_abs) = operands, by
    derived = torch.empty_like(w)  # W², |W| and sign(W) in turn: fresh pages are costly
    grads: list[Any] = [by_centre @ w if to_mean else None, None, None, None]
    if to_var:
        grads[1] = by_square @ torch.mul(w, w, out=derived)
    if s is not None:
        torch.abs(w, out=derived)
        grads[2] = by_abs @ derived if to_var else None
    if to_weight and s is not None:  # sign(W) · (2 |W| ∘ by_squareᵀ v + by_absᵀ s)
        signless = (by_square.T @ v).mul_(derived).addmm_(by_abs.T, s, beta=2)
        grads[3] = signless.mul_(torch.sign(w, out=derived)).addmm_(by_centre.T, m)
    elif to_weight and v is not None:
        grads[3] = (by_square.T @ v).mul_(w).addmm_(by_centre.T, m, beta=2)
    elif to_weight:
        grads[3] = by_centre.T @ m
    return grads


@torch.library.custom_op("vpkernels::affine_backward", mutates_args=())
def affine_backward(
    mean: Tensor,
    var: Tensor | None,
    weight: Tensor,
    weight_var: Tensor | None,
    rho_in: Tensor,
    spread: Tensor,
    grad_mean: Tensor,
    grad_var: Tensor,
    dropout: float,
    needed: list[bool],
    backend: str,
) -> list[Tensor]:
    """The needed gradients of (mean, var, weight, bias, weight_var, bias_var, ρ)."""
    rho, rows, (outputs, inputs) = float(rho_in), mean.shape[:-1].numel(), weight.shape
    m, w = widen(mean).reshape(rows, inputs), widen(weight)
    by_mean, by_var, spread = (
        widen(t).reshape(rows, outputs) for t in (grad_mean, grad_var, spread)
    )
    v = reference.dropout_var(m, None if var is None else var.reshape(m.shape), dropout)
    uncertain = var is not None or dropout > 0
    s = v.sqrt() if uncertain and rho > 0 else None
    by = [by_mean, (1 - rho) * by_var, None if s is None else (by_var * spread).mul_(2 * rho)]
    through_var = needed[1] or (needed[0] and dropout > 0)
    grads: list[Any] = [None] * 7
    with reference.without_autocast(mean):
        if backend == "cpu" and 0 < rows <= _FUSED_ROWS and s is not None and needed[2]:
            stacked = torch.stack([m, v, s]), torch.stack(cast(list[Tensor], by))
            to_operands, to_w = cast(CpuKernels, kernels(backend)).affine_backward(w, *stacked)
            to_m, to_v, to_s = (t.clone() for t in to_operands)
        else:
            operands = [m, v if uncertain else None, s]
            to_m, to_v, to_s, to_w = _vendor_products(
                w, operands, by, needed[0], through_var, needed[2]
            )
        if through_var and s is not None:
            to_v.add_(to_s.div_(s).masked_fill_(s == 0, 0), alpha=0.5)
        to_second = by_var @ weight_var if weight_var is not None and any(needed[:2]) else None
        if through_var:
            (to_v if to_second is None else to_v.add_(to_second)).div_(1 - dropout)
            grads[1] = to_v.view(mean.shape)
        if needed[0]:
            if to_second is not None:
                to_m.addcmul_(to_second, m, value=2)
            if dropout > 0:
                to_m.addcmul_(to_v, m, value=2 * dropout)
            grads[0] = to_m.view(mean.shape).to(mean.dtype)
        if needed[2]:
            grads[2] = to_w.to(weight.dtype)
        if needed[3]:
            grads[3] = by_mean.sum(0).to(weight.dtype)
        if needed[4]:
            grads[4] = by_var.T @ torch.addcmul(v, m, m)
        if needed[5]:
            grads[5] = by_var.sum(0)
        if needed[6]:
            gain = (v.sqrt() @ w.abs().T if s is None else spread).square() - v @ w.square().T
            grads[6] = (by_var * gain).sum().to(rho_in)
    return [grad for grad, need in zip(grads, needed, strict=True) if need]


@affine_backward.register_fake
def _(
    mean: Tensor, var: Any, weight: Tensor, weight_var: Any, rho: Tensor, *rest: Any
) -> list[Tensor]:
    like = [mean, var, weight, weight[:, :1].sum(1), weight_var, widen(weight[:, :1].sum(1)), rho]
    return [t.new_empty(t.shape) for t, need in zip(like, rest[-2], strict=True) if need]
