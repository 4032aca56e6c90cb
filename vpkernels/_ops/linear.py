"""Dropout, the ρ-bounded affine map and an activation, as one op."""

from typing import Any

import torch
from torch import Tensor

from .._backends.reference import affine as reference
from .._backends.reference.affine import Rho
from .._moments import Pair, widen
from .._options import CUBATURE, IDENTITY, NO_ACTIVATION, Rule
from .activation import activate, activation_backward
from .autograd import gradients_of, rho_tensor, rho_value
from .dispatch import choose, is_direct, kernels


def linear(
    mean: Tensor,
    var: Tensor | None,
    weight: Tensor,
    bias: Tensor | None,
    weight_var: Tensor | None,
    bias_var: Tensor | None,
    rho: Rho,
    dropout: float,
    rule: Rule,
) -> Pair:
    tensors = mean, var, weight, bias, weight_var, bias_var
    name = choose("linear" if weight_var is None and bias_var is None else "gaussian_linear", mean)
    if name == "reference":
        return reference.linear(*tensors, rho, dropout, rule)
    if rule[1] == CUBATURE:
        pair = linear(*tensors, rho, dropout, NO_ACTIVATION)
        return activate(*pair, rule)
    if isinstance(rho, float) and is_direct(*tensors):
        return kernels(name).linear(*tensors, rho, dropout, rule)
    keep = torch.is_grad_enabled()
    return _forward(*tensors, rho_tensor(rho), dropout, *rule, keep, name)[:2]


def _empty_planes(mean: Tensor, weight: Tensor, keep: bool) -> Tensor:
    shape = (3, *mean.shape[:-1], weight.shape[0]) if keep else (0,)
    return mean.new_empty(shape, dtype=torch.float32)


@torch.library.custom_op("vpkernels::linear", mutates_args=())
def _forward(
    mean: Tensor,
    var: Tensor | None,
    weight: Tensor,
    bias: Tensor | None,
    weight_var: Tensor | None,
    bias_var: Tensor | None,
    rho: Tensor,
    dropout: float,
    function: int,
    approx: int,
    probit_scale: float,
    keep_planes: bool,
    backend: str,
) -> tuple[Tensor, Tensor, Tensor]:
    planes = _empty_planes(mean, weight, keep_planes)
    out = kernels(backend).linear(
        mean,
        var,
        weight,
        bias,
        weight_var,
        bias_var,
        rho_value(rho),
        dropout,
        (function, approx, probit_scale),
        planes if keep_planes else None,
    )
    return *out, planes


@_forward.register_fake
def _(mean: Tensor, var: Tensor | None, weight: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    shape = (*mean.shape[:-1], weight.shape[0])
    planes = _empty_planes(mean, weight, keep=rest[-2])
    return mean.new_empty(shape), planes.new_empty(shape), planes


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    ctx.dropout, ctx.rule, (ctx.has_planes, ctx.backend) = inputs[7], inputs[8:11], inputs[11:]
    ctx.save_for_backward(*inputs[:7], output[2])
    ctx.mark_non_differentiable(output[2])


def _backward(ctx: Any, grad_mean: Tensor, grad_var: Tensor, _: Tensor) -> tuple[Any, ...]:
    *inputs, planes = ctx.saved_tensors
    needed, unused = list(ctx.needs_input_grad[:7]), (None,) * 6
    needed += [False] * (7 - len(needed))
    # The planes are constants to autograd, so a double backward starts again from the inputs.
    if torch.is_grad_enabled() or not ctx.has_planes:
        return *gradients_of(
            lambda *tensors: reference.linear(*tensors, ctx.dropout, ctx.rule),  # type: ignore[call-arg]
            inputs,
            needed,
            (grad_mean, grad_var),
        ), *unused
    if ctx.rule[0] != IDENTITY:
        pre_activation = reference.Planes(*planes).moments(inputs[6])
        grad_mean, grad_var = activation_backward(
            *pre_activation, widen(grad_mean), grad_var, *ctx.rule, ctx.backend
        )
    mean, var, weight, _, weight_var, _, rho = inputs
    grads = iter(
        _affine_backward(
            mean, var, weight, weight_var, rho, planes[2], grad_mean, grad_var, ctx.dropout, needed
        )
    )
    return *[next(grads) if need else None for need in needed], *unused


@torch.library.custom_op("vpkernels::affine_backward", mutates_args=())
def _affine_backward(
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
) -> list[Tensor]:
    """The needed gradients of (mean, var, weight, bias, weight_var, bias_var, ρ).

    They are six matrix products at most, all compute-bound, so they go to the vendor's GEMM.
    """
    rho, rows = float(rho_in), mean.shape[:-1].numel()
    m, w = widen(mean).reshape(rows, weight.shape[1]), widen(weight)
    by_mean, by_var, spread = (
        widen(t).reshape(rows, weight.shape[0]) for t in (grad_mean, grad_var, spread)
    )
    uncertain = var is not None or dropout > 0
    v = reference.dropout_var(m, None if var is None else var.reshape(m.shape), dropout)
    correlated = uncertain and rho > 0
    s = v.sqrt() if correlated or needed[6] else v
    by_spread = by_var * spread if correlated else by_var  # in units of 2ρ
    derived = torch.empty_like(w)  # W², |W| and sign(W) in turn: fresh pages are costly
    grads: list[Any] = [None] * 7
    with reference.without_autocast(mean):
        if needed[0] or needed[1]:
            to_m, to_v = by_mean @ w, None
            if needed[1] or dropout > 0:
                to_v = (by_var @ torch.mul(w, w, out=derived)).mul_(1 - rho)
                if correlated:
                    through_s = by_spread @ torch.abs(w, out=derived)
                    to_v.add_(through_s.div_(s).masked_fill_(s == 0, 0), alpha=rho)
            if weight_var is not None:
                to_second = by_var @ weight_var
                to_m.addcmul_(to_second, m, value=2)
                to_v = to_second if to_v is None else to_v.add_(to_second)
            if to_v is not None and dropout > 0:
                to_m.addcmul_(to_v.div_(1 - dropout), m, value=2 * dropout)
            grads[0], grads[1] = to_m.view(mean.shape).to(mean.dtype), to_v
            if to_v is not None:
                grads[1] = to_v.view(mean.shape)
        if needed[2]:
            if correlated:  # sign(W) · (2 (1 − ρ) |W| ∘ by_varᵀ v + 2ρ by_spreadᵀ s)
                has_absolute = needed[1] or (needed[0] and dropout > 0)
                to_w = (by_var.T @ v).mul_(derived if has_absolute else torch.abs(w, out=derived))
                to_w.addmm_(by_spread.T, s, beta=2 * (1 - rho), alpha=2 * rho)
                to_w.mul_(torch.sign(w, out=derived)).addmm_(by_mean.T, m)
            elif uncertain:
                to_w = (by_var.T @ v).mul_(w).addmm_(by_mean.T, m, beta=2)
            else:
                to_w = by_mean.T @ m
            grads[2] = to_w.to(weight.dtype)
        if needed[3]:
            grads[3] = by_mean.sum(0).to(weight.dtype)
        if needed[4]:
            grads[4] = by_var.T @ torch.addcmul(v, m, m)
        if needed[5]:
            grads[5] = by_var.sum(0)
        if needed[6]:
            gain = (spread if correlated else s @ w.abs().T).square() - v @ w.square().T
            grads[6] = (by_var * gain).sum().to(rho_in)
    return [grad for grad, need in zip(grads, needed, strict=True) if need]


@_affine_backward.register_fake
def _(
    mean: Tensor, var: Any, weight: Tensor, weight_var: Any, rho: Tensor, *rest: Any
) -> list[Tensor]:
    like = [mean, var, weight, weight[:, :1].sum(1), weight_var, widen(weight[:, :1].sum(1)), rho]
    return [t.new_empty(t.shape) for t, need in zip(like, rest[-1], strict=True) if need]


_forward.register_autograd(_backward, setup_context=_save)
