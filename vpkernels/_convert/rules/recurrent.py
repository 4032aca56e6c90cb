"""Recurrent layers and cells."""

from typing import Any

import torch
import torch.nn.functional as F

from ... import nn as layers
from ..._options import GRU, LSTM, RNN_RELU, RNN_TANH
from ...functional._recurrent import cell_step
from ...nn._recurrent import Recurrent, run_padded
from ...nn._stack import (
    TORCH_KERNELS,
    Packed,
    Result,
    Stack,
    certain_stack,
    group_weights,
    plain_update,
    propagate_stack,
    sample_stack,
)
from ..scope import active
from ..structure import map_leaves
from ..value import Uncertain
from .table import rule


def _refuse_uncertain(weights: Any) -> None:
    if any(isinstance(weight, Uncertain) for weight in weights):
        raise active.run.error(
            'has uncertain recurrent weights, for which there is no rule. Use method="adjoint"'
        )


def _run_stack(stack: Stack, x: Packed) -> Result:
    run = active.run
    between = stack.dropout > 0 and len(stack.weights) > stack.directions
    noisy = between or stack.input_dropout > 0 or stack.recurrent_dropout > 0
    weights = [weight for group in stack.weights for weight in group]
    if not noisy and not any(isinstance(v, Uncertain) for v in (x.data, x.h, x.c, *weights)):
        return certain_stack(stack, x, training=False)
    if run.is_adjoint:  # each mask becomes one noise variable, shared by all steps
        return run.traced(sample_stack, stack, x)
    _refuse_uncertain(weights)
    if noisy:
        run.note_source("recurrent dropout")
    x = x._replace(data=run.lower(x.data), h=run.lower(x.h), c=run.lower(x.c))
    result = propagate_stack(stack, x, lambda weight: run.rho("matmul", weight), run.approx)
    return map_leaves(Uncertain, result)


@rule(layers.LSTM, layers.GRU, layers.RNN, takes_values=True)
def _layer(layer: Recurrent, input: Any, hx: Any = None) -> Any:
    stack = layer._stack(noisy=layer.training)
    return layer.forward_with(lambda x: _run_stack(stack, x), input, hx)


def _torch_layer(cell: int) -> None:
    """Reached by subclasses of torch's layers, which cannot be swapped for ours."""

    @rule(TORCH_KERNELS[cell], takes_values=True, is_source=True)
    def apply(input: Any, *args: Any) -> tuple:
        packed = not isinstance(args[2], bool)
        state, flat, has_biases, layer_count, p, training, bidirectional = args[packed:][:7]
        directions = 1 + bidirectional
        weights = group_weights(flat, layer_count * directions, has_biases)
        stack = Stack(cell, weights, directions, p if training else 0.0)
        h, c = state if cell == LSTM else (state, None)
        if packed:
            result = _run_stack(stack, Packed(input, h.shape[1], args[0], h, c))
        else:
            result = run_padded(lambda x: _run_stack(stack, x), input, h, c, args[7])
        return result if cell == LSTM else result[:2]


def _torch_cell(cell: int, func: Any) -> None:
    @rule(func, takes_values=True)
    def apply(input: Any, hx: Any, w_ih: Any, w_hh: Any, b_ih: Any = None, b_hh: Any = None) -> Any:
        run = active.run
        h, c = hx if cell == LSTM else (hx, None)
        if run.is_adjoint:
            h, c = run.traced(
                lambda: plain_update(
                    cell, F.linear(input, w_ih, b_ih), F.linear(h, w_hh, b_hh), h, c
                )
            )
        else:
            _refuse_uncertain((w_ih, w_hh, b_ih, b_hh))
            x, h, c = map_leaves(run.lower, (input, h, c))
            options = {"rho": run.rho("matmul", w_hh), "approx": run.approx}
            h, c = cell_step(cell, x, h, c, (w_ih, w_hh, b_ih, b_hh, None), **options)
        return (h, c) if cell == LSTM else h


for _cell, _func in (
    (LSTM, torch.lstm_cell),
    (GRU, torch.gru_cell),
    (RNN_TANH, torch.rnn_tanh_cell),
    (RNN_RELU, torch.rnn_relu_cell),
):
    _torch_layer(_cell)
    _torch_cell(_cell, _func)
