"""Noise that all rows share, whose gradient is therefore taken row by row."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..._moments import widen
from ..._rules import Layer
from ..moments import Payload
from .gradients import SharedUse

Select = Callable[[Tensor], Tensor]


def parameter_use(
    output: Tensor, parameter: Payload, layer: Layer, values: list[Any], position: int
) -> SharedUse:
    """`values` are the layer's input, weight and bias, and `position` is the parameter's there."""
    x, weight, var = values[0], values[1], parameter.source.var

    def gradient(grads: Tensor, select: Select) -> Tensor:
        def apply(value: Tensor) -> Tensor:
            return layer.plain(select(x), *values[1:position], value, *values[position + 1 :])

        return torch.vmap(torch.func.vjp(apply, values[position])[1])(widen(grads))[0]

    is_linear, at_output = layer.op == "matmul", None
    if is_linear and x.dim() == 2:
        at_output = (F.linear(x.square(), var) if position == 1 else var.expand_as(output)).sqrt()
    batch_axes = x.dim() - 1 if is_linear else int(x.dim() == weight.dim())
    return SharedUse(output, parameter, var.sqrt(), gradient, batch_axes, at_output)


def word_use(vectors: Tensor, words: Tensor, p: float) -> SharedUse:
    values, (distinct, types) = vectors.detach(), words.unique(return_inverse=True)
    std = widen(values.new_ones(len(distinct))) * (p / (1 - p)) ** 0.5

    def gradient(grads: Tensor, select: Select) -> Tensor:
        per_token = (widen(grads) * select(values)).sum(-1).reshape(len(grads), -1)
        totals = per_token.new_zeros(len(grads), len(std))
        return totals.index_add(1, select(types).flatten(), per_token)

    return SharedUse(vectors, object(), std, gradient, words.dim(), None)
