"""Recurrent steps and layers."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils import rnn

from .._formulas.affine import Rho
from .._formulas.recurrent import Layer, State
from .._moments import Moments, Pair, from_op, var_dtype
from .._ops.recurrent import run_layer
from .._options import GATE_COUNTS, GRU, LSTM, Approx, activation_for
from ._checks import Value, autocast, check_like, checked_rho, fraction, pair, unpack

Weights = tuple[Tensor, Tensor, Tensor | None, Tensor | None, Tensor | None]
"""w_ih, w_hh, b_ih, b_hh and the projection w_hr."""


def _check_weights(cell: int, weights: Sequence[Tensor | None], x: Tensor) -> tuple[int, int]:
    """Returns the widths of c (or of the gates) and of h."""
    w_ih, w_hh, b_ih, b_hh, w_hr = weights
    if not isinstance(w_hh, Tensor) or w_hh.dim() != 2 or 0 in w_hh.shape:
        raise ValueError(f"w_hh must be a non-empty matrix, got {getattr(w_hh, 'shape', w_hh)}")
    width = w_hh.shape[1]
    hidden = width if w_hr is None else w_hh.shape[0] // GATE_COUNTS[cell]
    gates, dtype = GATE_COUNTS[cell] * hidden, x.dtype
    check_like(w_hh, "w_hh", (gates, width), x, dtype)
    check_like(w_ih, "w_ih", None, x, dtype)  # type: ignore[arg-type]
    assert w_ih is not None
    if w_ih.shape != (gates, x.shape[1]):
        raise ValueError(
            f"the input has width {x.shape[1]}, so w_ih must have shape {(gates, x.shape[1])}, "
            f"got {tuple(w_ih.shape)}"
        )
    if b_ih is not None:
        check_like(b_ih, "b_ih", (gates,), x, dtype)
    if b_hh is not None:
        check_like(b_hh, "b_hh", (gates,), x, dtype)
    if w_hr is not None:
        check_like(w_hr, "w_hr", (width, hidden), x, dtype)
    return hidden, width


def _state(value: Value | None, name: str, shape: tuple[int, int], x: Tensor) -> Pair:
    if value is None:
        return x.new_zeros(shape), x.new_zeros(shape, dtype=var_dtype(x.dtype))
    mean, var = pair(value, name)
    if mean.dtype != x.dtype:
        (mean,) = autocast(x, mean)
    check_like(mean, name, shape, x, x.dtype)
    return mean, var


def _check_batch_sizes(batch_sizes: Tensor, batch: int, rows: int) -> None:
    sizes = batch_sizes.tolist()
    ordered = sizes == sorted(sizes, reverse=True) and sizes[:1] == [batch] and sizes[-1] > 0
    if batch_sizes.dtype != torch.int64 or not ordered or sum(sizes) != rows:
        raise ValueError(
            f"batch_sizes must be positive integers that descend from the batch size {batch} and "
            f"sum to the {rows} rows of data, got {sizes}"
        )


def recurrent_layer(
    cell: int,
    x: Value,
    batch: int,
    batch_sizes: Tensor | None,
    h: Value | None,
    c: Value | None,
    weights: Weights,
    *,
    reverse: bool = False,
    rho: Rho = 0.0,
    projection_rho: Rho = 0.0,
    input_dropout: float = 0.0,
    recurrent_dropout: float = 0.0,
    approx: Approx = "exact",
) -> tuple[Moments, Moments, Moments]:
    """Run one direction over `x`, (rows, inputs), step after step. Returns the outputs, h and c."""
    mean, var = unpack(x)
    if mean.dim() != 2:
        raise ValueError(f"input must have shape (rows, inputs), got {tuple(mean.shape)}")
    mean, *cast = autocast(mean, mean, *weights)
    hidden, width = _check_weights(cell, cast, mean)
    if batch_sizes is not None:
        _check_batch_sizes(batch_sizes, batch, mean.shape[0])
    elif batch and (mean.shape[0] % batch or not mean.shape[0]):
        raise ValueError(f"{mean.shape[0]} rows are not one or more steps of batch size {batch}")
    state = State(
        *_state(h, "h", (batch, width), mean),
        *_state(c, "c", (batch, hidden if cell == LSTM else 0), mean),
    )
    on_input = fraction(input_dropout, "input_dropout")
    on_h = fraction(recurrent_dropout, "recurrent_dropout")
    if on_input == 1:  # dropping everything is the same as a zero weight
        cast[0], on_input = cast[0] * 0, 0.0
    if on_h == 1:
        cast[1], on_h = cast[1] * 0, 0.0
    rhos = checked_rho(rho, mean), checked_rho(projection_rho, mean)
    settings = *rhos, cell, reverse, on_input, on_h
    layer = Layer._make((*cast, *settings, *activation_for(None, approx)[1:]))
    out, last = run_layer(layer, mean, var, batch_sizes, state)
    return from_op(out), from_op(last[:2]), from_op(last[2:])


def rearranged(x: Any, move: Callable[[Tensor], Tensor]) -> Any:
    return x.rearrange(move) if isinstance(x, Moments) else move(x)


def cell_step(
    cell: int, x: Value, h: Value | None, c: Value | None, weights: Weights, **options: Any
) -> tuple[Moments, Moments]:
    shape = x.shape if isinstance(x, Tensor) else unpack(x)[0].shape
    if len(shape) == 2:
        return recurrent_layer(cell, x, shape[0], None, h, c, weights, **options)[1:]
    if len(shape) != 1:
        raise ValueError(f"input must have shape (batch, inputs) or (inputs,), got {tuple(shape)}")
    h, c = (None if t is None else rearranged(t, lambda t: t[None]) for t in (h, c))
    h, c = cell_step(cell, rearranged(x, lambda t: t[None]), h, c, weights, **options)
    return h.rearrange(lambda t: t[0]), c.rearrange(lambda t: t[0])


def lstm_state(state: object) -> tuple[Value | None, Value | None]:
    if state is None:
        return None, None
    if not isinstance(state, tuple | list) or len(state) != 2:
        raise TypeError(
            f"an LSTM's state must be a pair (h, c), got {type(state).__name__}; "
            "a Moments is one value, not a pair"
        )
    return state[0], state[1]


def lstm_cell(
    x: Value,
    state: tuple[Value, Value] | None,
    w_ih: Tensor,
    w_hh: Tensor,
    b_ih: Tensor | None = None,
    b_hh: Tensor | None = None,
    *,
    rho: Rho = 0.0,
    input_dropout: float = 0.0,
    recurrent_dropout: float = 0.0,
    approx: Approx = "exact",
) -> tuple[Moments, Moments]:
    """One step, from (h, c) to (h, c): dropout, one affine map over x and h, gates and update."""
    return cell_step(
        LSTM,
        x,
        *lstm_state(state),
        (w_ih, w_hh, b_ih, b_hh, None),
        rho=rho,
        input_dropout=input_dropout,
        recurrent_dropout=recurrent_dropout,
        approx=approx,
    )


def gru_cell(
    x: Value,
    h: Value | None,
    w_ih: Tensor,
    w_hh: Tensor,
    b_ih: Tensor | None = None,
    b_hh: Tensor | None = None,
    *,
    rho: Rho = 0.0,
    input_dropout: float = 0.0,
    recurrent_dropout: float = 0.0,
    approx: Approx = "exact",
) -> Moments:
    """One step of a GRU, with the options of `lstm_cell`."""
    return cell_step(
        GRU,
        x,
        h,
        None,
        (w_ih, w_hh, b_ih, b_hh, None),
        rho=rho,
        input_dropout=input_dropout,
        recurrent_dropout=recurrent_dropout,
        approx=approx,
    )[0]


def pack_padded_sequence(
    x: Value, lengths: Tensor | list[int], batch_first: bool = False, enforce_sorted: bool = True
) -> rnn.PackedSequence:
    """As torch's, with Moments as the data."""
    mean, var = (rnn.pack_padded_sequence(t, lengths, batch_first, enforce_sorted) for t in pair(x))
    return mean._replace(data=Moments(mean.data, var.data))  # type: ignore[arg-type]


def pad_packed_sequence(
    sequence: rnn.PackedSequence,
    batch_first: bool = False,
    padding_value: float = 0.0,
    total_length: int | None = None,
) -> tuple[Moments, Tensor]:
    """As torch's, for a sequence whose data may be Moments. Padding is certain."""
    mean, var = (sequence._replace(data=t) for t in pair(sequence.data))
    padded, lengths = rnn.pad_packed_sequence(mean, batch_first, padding_value, total_length)
    return Moments(padded, rnn.pad_packed_sequence(var, batch_first, 0.0, total_length)[0]), lengths
