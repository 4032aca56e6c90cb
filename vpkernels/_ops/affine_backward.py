"""The backward pass of dropout and the ρ-bounded affine map."""

from typing import Any

import torch
from torch import Tensor

from .._formulas import affine as reference
from .._moments import widen
from .dispatch import load
from .rho import kernel_rho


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
    rho, grads = kernel_rho(rho_in, mean), []
    if any(needed[:6]):
        inputs, upstream = (mean, var, weight, weight_var), (grad_mean, grad_var, spread)
        found = load(backend).affine_backward(inputs, upstream, rho, dropout, needed[:6])
        grads = [grad for grad in found if grad is not None]
    if needed[6]:
        v, w = reference.dropout_var(mean, var, dropout), widen(weight)
        with reference.without_autocast(mean):
            spread = spread if reference.is_correlated(rho) else v.sqrt() @ w.abs().T
            grads.append((grad_var * (spread.square() - v @ w.square().T)).sum().to(rho_in))
    return grads


@affine_backward.register_fake
def _(
    mean: Tensor, var: Any, weight: Tensor, weight_var: Any, rho: Tensor, *rest: Any
) -> list[Tensor]:
    like = [mean, var, weight, weight[:, :1].sum(1), weight_var, widen(weight[:, :1].sum(1)), rho]
    return [t.new_empty(t.shape) for t, need in zip(like, rest[-2], strict=True) if need]
