"""The backward pass of a recurrent layer: a kernel for each step's cell, and products around it.

The forward pass keeps nothing, so the steps first run again, to give the state before each.
"""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._formulas.recurrent import Layer, State
from .._moments import widen
from .._options import GRU, IDENTITY, LSTM
from .backend import Backend, dense, empty_moments
from .problems import CellBackwardProblem, split_rho


def _shifted_by_one_step(first: Tensor, after: Tensor, sizes: list[int], reverse: bool) -> Tensor:
    """The packed rows before each step, from those after it and the first state."""
    if sizes[-1] == sizes[0]:
        batch = sizes[0]
        return torch.cat([after[batch:], first] if reverse else [first, after[:-batch]])
    steps = after.split(sizes)
    previous = [*steps[1:], after[:0]] if reverse else [after[:0], *steps[:-1]]
    parts = []
    for rows, size in zip(previous, sizes, strict=True):  # a sequence may start at any step
        parts += [rows[:size], first[len(rows) : size]]
    return torch.cat(parts)


def _states_before(
    backend: Backend, layer: Layer, from_x: Tensor, sizes: list[int], state: State
) -> list[Tensor]:
    """The moments of h before each step as packed rows, and then those of what the cell keeps."""
    before = list(state[: 4 if layer.cell == LSTM else 2])
    if len(sizes) > 1:
        state = state._replace(c_mean=widen(state.c_mean))
        first, shape = state[: len(before)], (from_x.shape[1], state.h_mean.shape[1])
        after = [t for like in first[::2] for t in empty_moments(like, *shape)]
        backend.steps(layer, from_x, sizes, state, after)
        pairs = zip(first, after, strict=True)
        before = [_shifted_by_one_step(*pair, sizes, layer.reverse) for pair in pairs]
    return before if layer.cell == LSTM else before * 2


def recurrent_backward(
    backend: Backend,
    layer: Layer,
    x: tuple[Tensor, Tensor | None],
    sizes: list[int],
    state: State,
    grads: Sequence[Tensor | None],
    needed: Sequence[bool],
) -> list[Tensor | None]:
    """The needed gradients of x's two tensors, the state's four, w_ih, w_hh, b_ih and b_hh.

    `grads` are those of the output's two tensors and the last state's four; None is zero.
    """
    state, rho = State(*(t.contiguous() for t in state)), layer.rho
    bounds = list(itertools.accumulate(sizes, initial=0))
    steps = [slice(*pair) for pair in itertools.pairwise(bounds)]
    from_x = backend.planes(*x, layer.w_ih, layer.b_ih, rho, layer.input_dropout)
    h_mean, h_var, *c = _states_before(backend, layer, from_x, sizes, state)
    from_h = backend.planes(h_mean, h_var, layer.w_hh, layer.b_hh, rho, layer.recurrent_dropout)
    to_gates, by_out = torch.empty_like(from_x), [dense(grad) for grad in grads[:2]]
    to_h_gates = torch.empty_like(from_x) if layer.cell == GRU else to_gates

    def through_whole_h(to_h: Sequence[bool]) -> list:
        if not any(wanted := (*to_h, needed[7], needed[9], False, False)):
            return [None] * 4
        inputs, upstream = (h_mean, h_var, layer.w_hh, None), to_h_gates.unbind()
        return backend.affine_backward(inputs, upstream, rho, layer.recurrent_dropout, wanted)[:4]

    if len(steps) > 1:
        through_h = backend.pull_back_by_rows(
            (h_mean, h_var), layer.w_hh, rho, layer.recurrent_dropout
        )
    # The gradients by h through the gates, and then by what the cell keeps.
    by_c = grads[4:] if layer.cell == LSTM else (None, None)
    carried: Any = [dense(grad) for grad in (*grads[2:4], *by_c)]
    if sizes[-1] < sizes[0]:  # rows that a step leaves out keep their gradient
        likes = zip((*state[:2], *state[:2]), carried, strict=True)
        carried = [torch.zeros_like(like) if grad is None else grad for like, grad in likes]
    gates, hidden = layer.w_hh.shape
    inputs = *split_rho(rho), layer.activation(IDENTITY), from_x, from_h, *c, *by_out
    targets = to_gates, to_h_gates if layer.cell == GRU else None
    for rows in steps if layer.reverse else steps[::-1]:
        count = rows.stop - rows.start
        by_state = carried if count == sizes[0] else [grad[:count] for grad in carried]
        to_c: Any = empty_moments(c[0], count, hidden) if layer.cell in (LSTM, GRU) else (None,) * 2
        extent = layer.cell, count, rows.start, bounds[-1], hidden, gates
        backend.solve(CellBackwardProblem._make((*extent, *inputs, *by_state, *targets, *to_c)))
        if len(steps) == 1:
            *to_h, to_weight, to_bias = through_whole_h(needed[2:4])
        else:
            to_h = list(through_h(rows, to_h_gates[:, rows]))
        new = [*to_h, *to_c]
        if sizes[-1] < sizes[0]:
            pairs = zip(new, carried, strict=True)
            new = [old if grad is None else torch.cat([grad, old[count:]]) for grad, old in pairs]
        carried = new
    if len(steps) > 1:
        to_weight, to_bias = through_whole_h((False, False))[2:]
    to_x: list[Tensor | None] = [None] * 4
    if any(wanted := (*needed[:2], needed[6], needed[8], False, False)):
        of_x = *x, layer.w_ih, None
        to_x = backend.affine_backward(of_x, to_gates.unbind(), rho, layer.input_dropout, wanted)
    if layer.cell == GRU:  # what it keeps is h itself
        carried[:2] = [carried[i] + carried[i + 2] if needed[2 + i] else None for i in (0, 1)]
    if layer.cell != LSTM:
        carried[2:] = torch.empty_like(state.c_mean), torch.empty_like(state.c_var)  # of width 0
    to_state = [  # those of a sequence may share their memory
        g.to(t.dtype, copy=len(steps) > 1) if need else None
        for g, t, need in zip(carried, state, needed[2:6], strict=True)
    ]
    return [*to_x[:2], *to_state, to_x[2], to_weight, to_x[3], to_bias]
