"""Recurrent layers and cells."""

from typing import Any

import torch

from ... import nn as layers
from ..._options import GRU, LSTM, RNN_RELU, RNN_TANH
from ...nn._recurrent import Recurrent, run_padded
from ...nn._stack import TORCH_KERNELS, Packed, Result, Stack, certain_stack, group_weights
from ..core.method import Method
from ..core.source import Source
from ..core.value import Uncertain
from .table import rule


def _run_stack(method: Method, stack: Stack, x: Packed) -> Result:
    between = stack.dropout > 0 and len(stack.weights) > stack.directions
    weights = [weight for group in stack.weights for weight in group]
    if between or stack.input_dropout > 0 or stack.recurrent_dropout > 0:
        method.context.note(Source("recurrent dropout"))
    elif not any(isinstance(v, Uncertain) for v in (x.data, x.h, x.c, *weights)):
        return certain_stack(stack, x, training=False)
    return method.recurrent(stack, x)


@rule(layers.LSTM, layers.GRU, layers.RNN, is_exact=True)
def _layer(method: Method, layer: Recurrent, input: Any, hx: Any = None) -> Any:
    stack = layer.as_stack(noisy=layer.training)
    return layer.forward_with(lambda x: _run_stack(method, stack, x), input, hx)


def _torch_layer(cell: int) -> None:
    """Reached by subclasses of torch's layers, which cannot be swapped for ours."""

    @rule(TORCH_KERNELS[cell], is_source=True, is_exact=True)
    def apply(method: Method, input: Any, *args: Any) -> tuple:
        packed = not isinstance(args[2], bool)
        state, flat, has_biases, layer_count, p, training, bidirectional = args[packed:][:7]
        directions = 1 + bidirectional
        weights = group_weights(flat, layer_count * directions, has_biases)
        stack = Stack(cell, weights, directions, p if training else 0.0)
        h, c = state if cell == LSTM else (state, None)
        if packed:
            result = _run_stack(method, stack, Packed(input, h.shape[1], args[0], h, c))
        else:
            result = run_padded(lambda x: _run_stack(method, stack, x), input, h, c, args[7])
        return result if cell == LSTM else result[:2]


def _torch_cell(cell: int, func: Any) -> None:
    @rule(func, is_exact=True)
    def apply(
        method: Method,
        input: Any,
        hx: Any,
        w_ih: Any,
        w_hh: Any,
        b_ih: Any = None,
        b_hh: Any = None,
    ) -> Any:
        h, c = hx if cell == LSTM else (hx, None)
        h, c = method.cell(cell, input, h, c, (w_ih, w_hh, b_ih, b_hh))
        return (h, c) if cell == LSTM else h


for _cell, _func in (
    (LSTM, torch.lstm_cell),
    (GRU, torch.gru_cell),
    (RNN_TANH, torch.rnn_tanh_cell),
    (RNN_RELU, torch.rnn_relu_cell),
):
    _torch_layer(_cell)
    _torch_cell(_cell, _func)
