"""The backward pass of an LSTM layer: five launches for one step, and four for each further one."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._moments import widen
from .._options import IDENTITY
from .backend import Backend, dense, empty_moments
from .problems import LstmBackwardProblem, split_rho
from .reference.recurrent import Layer, State


def _states_before(
    backend: Backend, layer: Layer, from_x: Tensor, steps: list[slice], state: State
) -> list[State]:
    """The state that each step starts from: the forward pass did not keep them."""
    states = []
    for rows in steps:
        count = rows.stop - rows.start
        if len(steps) > 1:
            state = state._replace(c_mean=widen(state.c_mean))
        states.append(state.first_rows(count))
        if rows is not steps[-1]:
            out = empty_moments(state.h_mean, count, state.h_mean.shape[1])
            state = backend.steps(layer, from_x[:, rows].contiguous(), [count], state, out)
    return states


def lstm_backward(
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
    order = -1 if layer.reverse else 1
    steps = [slice(*pair) for pair in itertools.pairwise(bounds)][::order]
    from_x = backend.planes(*x, layer.w_ih, layer.b_ih, rho, layer.input_dropout)
    before = _states_before(backend, layer, from_x, steps, state)
    h: Any = state[:2]
    if len(steps) > 1:
        h = [torch.cat([old[i] for old in before[::order]]) for i in (0, 1)]
    from_h = backend.planes(h[0], h[1], layer.w_hh, layer.b_hh, rho, layer.recurrent_dropout)
    to_gates, by_out = torch.empty_like(from_x), [dense(grad) for grad in grads[:2]]

    def through_h(h: Any, rows: slice, to_h: Sequence[bool], to_weights: Sequence[bool]) -> list:
        wanted = *to_h, *to_weights, False, False
        if not any(wanted):
            return [None] * 4
        inputs, upstream = (h[0], h[1], layer.w_hh, None), to_gates[:, rows].unbind()
        return backend.affine_backward(inputs, upstream, rho, layer.recurrent_dropout, wanted)[:4]

    carried: Any = [dense(grad) for grad in grads[2:]]
    if sizes[-1] < sizes[0]:  # rows that a step leaves out keep their gradient
        carried = [
            torch.zeros_like(t) if g is None else g for t, g in zip(state, carried, strict=True)
        ]
    to_w_hh = needed[7], needed[9]
    for rows, old in zip(steps[::-1], before[::-1], strict=True):
        count, hidden = old.c_mean.shape
        is_whole = count == sizes[0]
        to_c = torch.empty_like(old.c_mean), torch.empty_like(old.c_var)
        extent = count, rows.start, bounds[-1], hidden, 4 * hidden
        inputs = *split_rho(rho), layer.activation(IDENTITY), from_x, from_h, *old[2:]
        by_state = carried if is_whole else [grad[:count] for grad in carried]
        fields = *extent, *inputs, *by_out, *by_state, to_gates, *to_c
        backend.solve(LstmBackwardProblem._make(fields))
        if len(steps) == 1:
            *to_h, to_weight, to_bias = through_h(old, rows, needed[2:4], to_w_hh)
        else:
            to_h = through_h(old, rows, (True, True), (False, False))[:2]
        new = State._make((*to_h, *to_c))
        carried = new if is_whole else State(*carried).with_first_rows(new)
    if len(steps) > 1:
        to_weight, to_bias = through_h(h, slice(None), (False, False), to_w_hh)[2:]
    to_x: list[Tensor | None] = [None] * 4
    if any(wanted := (*needed[:2], needed[6], needed[8], False, False)):
        of_x = *x, layer.w_ih, None
        to_x = backend.affine_backward(of_x, to_gates.unbind(), rho, layer.input_dropout, wanted)
    to_state = [
        g.to(t.dtype) if need else None
        for g, t, need in zip(carried, state, needed[2:6], strict=True)
    ]
    return [*to_x[:2], *to_state, to_x[2], to_weight, to_x[3], to_bias]
