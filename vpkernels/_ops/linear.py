"""Dropout, the ρ-bounded affine map and an activation, as one op."""

from typing import Any

import torch
from torch import Tensor

from .._formulas import affine as reference
from .._formulas.affine import Rho
from .._moments import Pair, widen
from .._options import CUBATURE, IDENTITY, NO_ACTIVATION, Activation
from .activation import activate, activation_backward
from .affine_backward import affine_backward
from .autograd import gradients_of
from .dispatch import choose, is_direct, is_left_to_the_compiler, load, records_gradients
from .rho import kernel_rho, rho_tensor


def linear(
    mean: Tensor,
    var: Tensor | None,
    weight: Tensor,
    bias: Tensor | None,
    weight_var: Tensor | None,
    bias_var: Tensor | None,
    rho: Rho,
    dropout: float,
    activation: Activation,
) -> Pair:
    tensors = mean, var, weight, bias, weight_var, bias_var
    name = choose(mean)
    if name == "reference":
        return reference.linear(*tensors, rho, dropout, activation)
    if is_left_to_the_compiler() and reference.is_small(mean, weight):
        return activate(*reference.linear(*tensors, rho, dropout, NO_ACTIVATION), activation)
    if activation.approx == CUBATURE:
        pair = linear(*tensors, rho, dropout, NO_ACTIVATION)
        return activate(*pair, activation)
    if isinstance(rho, float) and is_direct(*tensors):
        return load(name).linear(*tensors, rho, dropout, activation)
    keep = records_gradients(*tensors, rho)
    return _forward(*tensors, rho_tensor(rho), dropout, *activation, keep, name)[:2]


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
    out = load(backend).linear(
        mean,
        var,
        weight,
        bias,
        weight_var,
        bias_var,
        kernel_rho(rho, mean),
        dropout,
        Activation(function, approx, probit_scale),
        planes if keep_planes else None,
    )
    return *out, planes


@_forward.register_fake
def _(mean: Tensor, var: Tensor | None, weight: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    shape = (*mean.shape[:-1], weight.shape[0])
    planes = _empty_planes(mean, weight, keep=rest[-2])
    return mean.new_empty(shape), planes.new_empty(shape), planes


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    ctx.dropout, ctx.activation = inputs[7], Activation(*inputs[8:11])
    ctx.has_planes, ctx.backend = inputs[11:]
    ctx.save_for_backward(*inputs[:7], output[2])
    ctx.mark_non_differentiable(output[2])


def _backward(ctx: Any, grad_mean: Tensor, grad_var: Tensor, _: Tensor) -> tuple[Any, ...]:
    *inputs, planes = ctx.saved_tensors
    needed, unused = list(ctx.needs_input_grad[:7]), (None,) * 6
    needed += [False] * (7 - len(needed))
    # The planes are constants to autograd, so a double backward starts again from the inputs.
    if torch.is_grad_enabled() or not ctx.has_planes:
        return *gradients_of(
            lambda *tensors: reference.linear(*tensors, ctx.dropout, ctx.activation),  # type: ignore[call-arg]
            inputs,
            needed,
            (grad_mean, grad_var),
        ), *unused
    if ctx.activation.function != IDENTITY:
        pre_activation = reference.Planes(*planes).moments(inputs[6])
        grad_mean, grad_var = activation_backward(
            *pre_activation, widen(grad_mean), grad_var, *ctx.activation, ctx.backend
        )
    mean, var, weight, _, weight_var, _, rho = inputs
    upstream = planes[2], grad_mean, grad_var
    settings = ctx.dropout, needed, ctx.backend
    grads = iter(affine_backward(mean, var, weight, weight_var, rho, *upstream, *settings))
    return *[next(grads) if need else None for need in needed], *unused


_forward.register_autograd(_backward, setup_context=_save)
