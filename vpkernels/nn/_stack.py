"""A stack of recurrent layers over packed rows, run in one of three ways: by propagating moments,
by sampling masks that last a whole sequence, or by torch's own kernel."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .._compat import is_exporting
from .._formulas.affine import Rho
from .._moments import Moments
from .._options import GATE_COUNTS, GRU, LSTM, RNN_RELU, RNN_TANH, Approx
from ..functional._recurrent import Weights, rearranged, recurrent_layer
from ._refinement import refined_layer

TORCH_KERNELS = {
    LSTM: torch.lstm,
    GRU: torch.gru,
    RNN_TANH: torch.rnn_tanh,
    RNN_RELU: torch.rnn_relu,
}


class Stack(NamedTuple):
    cell: int
    weights: list[Weights]  # by layer, then by direction
    directions: int
    dropout: float  # between layers, with a fresh mask at every step
    input_dropout: float = 0.0
    recurrent_dropout: float = 0.0
    tied: bool = True
    h_samples: int | None = None  # propagate each step from this many draws of h


class Packed(NamedTuple):
    data: Any  # (rows, inputs), step after step
    batch: int
    batch_sizes: Tensor | None  # None: every step has `batch` rows
    h: Any  # (layers · directions, batch, width), or None for zeros
    c: Any


Result = tuple[Any, Any, Any]
"""The last layer's outputs as packed rows, and the final h and c."""


def group_weights(flat: list[Tensor], count: int, has_biases: bool) -> list[Weights]:
    """From torch's flat list to (w_ih, w_hh, b_ih, b_hh, w_hr) for each layer and direction."""
    size = len(flat) // count
    groups: list[Any] = [list(flat[i * size : (i + 1) * size]) for i in range(count)]
    if not has_biases:
        groups = [[*group[:2], None, None, *group[2:]] for group in groups]
    return [(*group, None)[:5] for group in groups]  # type: ignore[misc]


def _layer_of(state: Any, index: int) -> Any:
    return rearranged(state, lambda t: t[index])


def _joined(parts: list[Moments], join: Callable[[list[Tensor]], Tensor]) -> Moments:
    return Moments(join([part.mean for part in parts]), join([part.var for part in parts]))


def propagate_stack(
    stack: Stack, x: Packed, rho_of: Callable[[Tensor], Rho], approx: Approx
) -> Result:
    data, last_h, last_c = x.data, [], []
    for first in range(0, len(stack.weights), stack.directions):
        # Two dropouts in a row have the moments of one that keeps the product of their shares.
        between = stack.dropout if first else 0.0
        dropout = between + stack.input_dropout - between * stack.input_dropout
        outputs = []
        for index in range(first, first + stack.directions):
            weights = stack.weights[index]
            h, c = [None if s is None else _layer_of(s, index) for s in (x.h, x.c)]
            run = partial(refined_layer, stack.h_samples) if stack.h_samples else recurrent_layer
            out, h, c = run(
                stack.cell,
                data,
                x.batch,
                x.batch_sizes,
                h,
                c,
                weights,
                reverse=index > first,
                rho=rho_of(weights[1]),
                projection_rho=0.0 if weights[4] is None else rho_of(weights[4]),
                input_dropout=min(dropout, 1.0),
                recurrent_dropout=stack.recurrent_dropout,
                approx=approx,
            )
            outputs.append(out)
            last_h.append(h)
            last_c.append(c)
        data = outputs[0] if len(outputs) == 1 else _joined(outputs, lambda ts: torch.cat(ts, 1))
    return data, _joined(last_h, torch.stack), _joined(last_c, torch.stack)


def plain_update(cell: int, from_x: Tensor, from_h: Tensor, h: Any, c: Any) -> tuple[Tensor, Any]:
    if cell == LSTM:
        i, f, g, o = (from_x + from_h).chunk(4, -1)
        c = torch.sigmoid(f) * c + torch.sigmoid(i) * torch.tanh(g)
        return torch.sigmoid(o) * torch.tanh(c), c
    if cell == GRU:
        (x_r, x_z, x_n), (h_r, h_z, h_n) = from_x.chunk(3, -1), from_h.chunk(3, -1)
        z = torch.sigmoid(x_z + h_z)
        return (1 - z) * torch.tanh(x_n + torch.sigmoid(x_r + h_r) * h_n) + z * h, c
    return (torch.tanh if cell == RNN_TANH else torch.relu)(from_x + from_h), c


def _masked_linear(x: Tensor, masks: list[Tensor], weight: Tensor, bias: Tensor | None) -> Tensor:
    """No mask, one for all gates, or one for each."""
    if len(masks) <= 1:
        return F.linear(x * masks[0] if masks else x, weight, bias)
    parts = zip(masks, weight.chunk(len(masks)), strict=True)
    out = torch.cat([F.linear(x * mask, part) for mask, part in parts], -1)
    return out if bias is None else out + bias


def _sample_layer(stack: Stack, index: int, data: Tensor, x: Packed, sizes: list[int]) -> Result:
    w_ih, w_hh, b_ih, b_hh, w_hr = stack.weights[index]
    gates = GATE_COUNTS[stack.cell]

    def draw(weight: Tensor, p: float) -> list[Tensor]:
        ones = weight.new_ones(x.batch, weight.shape[1])
        return [F.dropout(ones, p) for _ in range(0 if p == 0 else 1 if stack.tied else gates)]

    sequence_of_row = torch.cat([torch.arange(size, device="cpu") for size in sizes])
    sequence_of_row = sequence_of_row.to(w_ih.device, non_blocking=True)
    x_masks = [mask[sequence_of_row] for mask in draw(w_ih, stack.input_dropout)]
    h_masks = draw(w_hh, stack.recurrent_dropout)
    steps = list(_masked_linear(data, x_masks, w_ih, b_ih).split(sizes))
    h = w_hh.new_zeros(x.batch, w_hh.shape[1]) if x.h is None else x.h[index]
    c = w_hh.new_zeros(x.batch, w_hh.shape[0] // gates) if x.c is None else x.c[index]
    order, outputs = -1 if index % stack.directions else 1, []
    for from_x in steps[::order]:
        active = from_x.shape[0]
        old_h, old_c, *masks = [t if active == x.batch else t[:active] for t in (h, c, *h_masks)]
        from_h = _masked_linear(old_h, masks, w_hh, b_hh)
        new_h, new_c = plain_update(stack.cell, from_x, from_h, old_h, old_c)
        outputs.append(new_h if w_hr is None else F.linear(new_h, w_hr))
        if active == x.batch:
            h, c = outputs[-1], new_c
        else:
            h, c = torch.cat([outputs[-1], h[active:]]), torch.cat([new_c, c[active:]])
    return torch.cat(outputs[::order]), h, c


def sample_stack(stack: Stack, x: Packed) -> Result:
    """Only plain torch calls, so that the adjoint method can run it on uncertain values too."""
    if x.batch_sizes is None:
        sizes = [x.batch] * (x.data.shape[0] // x.batch if x.batch else 1)
    else:
        sizes = x.batch_sizes.tolist()
    data, results = x.data, []
    for first in range(0, len(stack.weights), stack.directions):
        data = F.dropout(data, stack.dropout) if first and stack.dropout else data
        layer = [_sample_layer(stack, first + i, data, x, sizes) for i in range(stack.directions)]
        data = torch.cat([out for out, _, _ in layer], 1)
        results += layer
    return data, torch.stack([h for _, h, _ in results]), torch.stack([c for _, _, c in results])


def certain_stack(stack: Stack, x: Packed, training: bool) -> Result:
    """Plain tensors in and out, with at most torch's own dropout between layers."""
    if torch.compiler.is_compiling() and not (is_exporting() or (training and stack.dropout)):
        out, h, c = propagate_stack(stack._replace(dropout=0.0), x, lambda _: 0.0, "taylor")
        return out.mean, h.mean, c.mean  # torch's kernel would be unrolled
    _, w_hh, b_ih, _, _ = stack.weights[0]
    count, hidden = len(stack.weights), w_hh.shape[0] // GATE_COUNTS[stack.cell]
    state = x.data.new_zeros(count, x.batch, w_hh.shape[1]) if x.h is None else x.h
    if stack.cell == LSTM:
        state = state, x.data.new_zeros(count, x.batch, hidden) if x.c is None else x.c
    flat = [weight for group in stack.weights for weight in group if weight is not None]
    layers = count // stack.directions
    # cuDNN keeps what backward needs only when training, which without dropout changes nothing.
    dropout, keeps = stack.dropout if training else 0.0, training or torch.is_grad_enabled()
    options = flat, b_ih is not None, layers, dropout, keeps, stack.directions == 2
    kernel: Any = TORCH_KERNELS[stack.cell]
    if x.batch_sizes is not None:
        out, *last = kernel(x.data, x.batch_sizes, state, *options)
    else:
        steps = x.data.shape[0] // x.batch if x.batch else 1
        out, *last = kernel(x.data.unflatten(0, (steps, x.batch)), state, *options, False)
        out = out.flatten(0, 1)
        last = [s.flatten(0, -3) for s in last]  # an export in torch 2.11 gives them one more axis
    return out, last[0], last[-1]
