"""ReLU, sigmoid, tanh, GELU and SiLU."""

from typing import Any

import torch
from torch import Tensor

from .._formulas import activations as reference
from .._moments import Pair
from .._options import CUBATURE, IDENTITY, RELU, Activation
from .autograd import gradients_of
from .dispatch import choose, is_direct, is_left_to_the_compiler, load
from .layout import channels_first, channels_last, prefers_channels_last


def activate(mean: Tensor, var: Tensor, activation: Activation) -> Pair:
    if activation.function == IDENTITY:
        return mean, var
    name = "reference" if activation.approx == CUBATURE else choose(mean)
    if name == "reference" or (activation.function == RELU and is_left_to_the_compiler()):
        return reference.activate(mean, var, activation)
    if is_direct(mean, var):
        return load(name).activate(mean, var, activation)
    if prefers_channels_last(mean):
        return channels_first(activation_op(*channels_last(mean, var), *activation, name))
    return activation_op(mean, var, *activation, name)


@torch.library.custom_op("vpkernels::activation", mutates_args=())
def activation_op(
    mean: Tensor, var: Tensor, function: int, approx: int, probit_scale: float, backend: str
) -> tuple[Tensor, Tensor]:
    return load(backend).activate(
        mean.contiguous(), var, Activation(function, approx, probit_scale)
    )


@torch.library.custom_op("vpkernels::activation_backward", mutates_args=())
def activation_backward(
    mean: Tensor,
    var: Tensor,
    grad_mean: Tensor,
    grad_var: Tensor,
    function: int,
    approx: int,
    probit_scale: float,
    backend: str,
) -> tuple[Tensor, Tensor]:
    activation = Activation(function, approx, probit_scale)
    return load(backend).activate(mean.contiguous(), var, activation, grad_mean, grad_var)


def _same_shapes(mean: Tensor, var: Tensor, *_: Any) -> Pair:
    return mean.new_empty(mean.shape), var.new_empty(var.shape)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Pair) -> None:
    ctx.save_for_backward(*inputs[:2])
    ctx.options = inputs[2:]


def _backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
    unused = (None,) * len(ctx.options)
    if torch.is_grad_enabled():  # a double backward follows
        return *gradients_of(
            lambda mean, var: reference.activate(mean, var, Activation(*ctx.options[:3])),
            ctx.saved_tensors,
            ctx.needs_input_grad,
            grads,
        ), *unused
    return *activation_backward(*ctx.saved_tensors, *grads, *ctx.options), *unused


activation_op.register_fake(_same_shapes)
activation_backward.register_fake(_same_shapes)
activation_op.register_autograd(_backward, setup_context=_save)
