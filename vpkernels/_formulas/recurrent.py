"""One recurrent layer in one direction, over packed rows.

The loop takes its affine map and activation as arguments, so a backend without a fused step for
some cell runs this loop on its own two kernels.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._compat import Stepped, Tensors, scan
from .._moments import Pair, product, widen
from .._options import GRU, LSTM, RELU, RNN_TANH, SIGMOID, TANH, Activation
from .activations import activate
from .affine import Planes, Rho, planes

_CHUNK_ELEMENTS = 1 << 21  # per plane: bounds the work area however long the sequence is


class Layer(NamedTuple):
    w_ih: Tensor
    w_hh: Tensor
    b_ih: Tensor | None
    b_hh: Tensor | None
    w_hr: Tensor | None
    rho: Rho
    projection_rho: Rho
    cell: int
    reverse: bool
    input_dropout: float
    recurrent_dropout: float
    approx: int
    probit_scale: float

    def activation(self, function: int) -> Activation:
        return Activation(function, self.approx, self.probit_scale)


class State(NamedTuple):
    """Cells other than the LSTM carry a c of width 0."""

    h_mean: Tensor
    h_var: Tensor
    c_mean: Tensor
    c_var: Tensor

    def first_rows(self, count: int) -> "State":
        """Packed sequences are sorted, so those that a step advances come first."""
        return self if count == self.h_mean.shape[0] else State(*(t[:count] for t in self))

    def with_first_rows(self, new: "State") -> "State":
        count = new.h_mean.shape[0]
        if count == self.h_mean.shape[0]:
            return new
        return State(*(torch.cat([a, b[count:]]) for a, b in zip(new, self, strict=True)))


Activate = Callable[[Tensor, Tensor, Activation], Pair]


def chunks(batch_sizes: list[int], layer: Layer) -> list[tuple[slice, list[int]]]:
    """Runs of steps whose input products are computed at once: their rows and batch sizes."""
    if len(batch_sizes) == 1:
        return [(slice(None), batch_sizes)]
    gates, inputs = layer.w_ih.shape
    # On the CPU a small layer's planes should stay in cache, and rows beyond this gain it nothing.
    rows = min(_CHUNK_ELEMENTS // gates, max(4 * inputs, 256) if layer.w_ih.is_cpu else 1 << 31)
    length = max(1, rows // max(1, batch_sizes[0]))
    runs, row = [], 0
    for first in range(0, len(batch_sizes), length):
        sizes = batch_sizes[first : first + length]
        runs.append((slice(row, row + sum(sizes)), sizes))
        row += sum(sizes)
    return runs[::-1] if layer.reverse else runs


def _split(whole: Planes, sizes: int | list[int], dim: int) -> list[Planes]:
    centres, independents = whole.centre.split(sizes, dim), whole.independent.split(sizes, dim)
    spreads = [None] * len(centres) if whole.spread is None else whole.spread.split(sizes, dim)
    return [Planes(*part) for part in zip(centres, independents, spreads, strict=True)]


def _joint(x: Planes, h: Planes, rho: Rho) -> Pair:
    spread = h.spread if x.spread is None or h.spread is None else x.spread + h.spread
    return Planes(widen(x.centre) + h.centre, x.independent + h.independent, spread).moments(rho)


def lstm_update(gates: Pair, c: Pair, like: Activation, act: Activate) -> State:
    sigmoid, tanh = Activation(SIGMOID, *like[1:]), Activation(TANH, *like[1:])
    if torch.compiler.is_compiling():
        i, f, g, o = _gates_at_once(gates, sigmoid, act)
    else:
        parts = zip(gates[0].chunk(4, 1), gates[1].chunk(4, 1), strict=True)
        functions = sigmoid, sigmoid, tanh, sigmoid
        i, f, g, o = [act(*x, function) for x, function in zip(parts, functions, strict=True)]
    kept, added = product(f, c), product(i, g)
    c = kept[0] + added[0], kept[1] + added[1]
    return State(*product(o, act(*c, tanh)), *c)


def _gates_at_once(gates: Pair, sigmoid: Activation, act: Activate) -> list[Pair]:
    """By tanh x = 2 σ(2x) − 1, so that a graph holds the sigmoid's long formula only once."""
    mean, var = gates
    width = mean.shape[1] // 4
    factor = 1 + (torch.arange(4 * width, device=mean.device) // width == 2).to(var.dtype)
    mean, var = act(mean * factor, var * factor.square(), sigmoid)
    mean, var = mean * factor - (factor - 1), var * factor.square()
    return list(zip(mean.chunk(4, 1), var.chunk(4, 1), strict=True))


def gru_update(gates: Sequence[Pair], h: Pair, like: Activation, act: Activate) -> Pair:
    """`gates` are the pre-activations of r and z, and the parts of n's from x and from h."""
    sigmoid, tanh = Activation(SIGMOID, *like[1:]), Activation(TANH, *like[1:])
    recalled, (z, z_var) = product(act(*gates[0], sigmoid), gates[3]), act(*gates[1], sigmoid)
    n, n_var = act(gates[2][0] + recalled[0], gates[2][1] + recalled[1], tanh)
    # h′ = n + z (h − n), in which n and z each appear twice and are the same value.
    gap = h[0] - n
    return n + z * gap, (1 - z) ** 2 * n_var + z * z * h[1] + z_var * (gap * gap + n_var + h[1])


def _step(layer: Layer, from_x: Planes, from_h: Planes, state: State, act: Activate) -> State:
    tanh, rho = layer.activation(TANH), layer.rho
    if layer.cell == LSTM:
        return lstm_update(_joint(from_x, from_h, rho), (state.c_mean, state.c_var), tanh, act)
    if layer.cell == GRU:
        x, h = _split(from_x, state.h_mean.shape[1], 1), _split(from_h, state.h_mean.shape[1], 1)
        joint = _joint(x[0], h[0], rho), _joint(x[1], h[1], rho)
        new = gru_update((*joint, x[2].moments(rho), h[2].moments(rho)), state[:2], tanh, act)
        return State(*new, state.c_mean, state.c_var)
    activation = tanh if layer.cell == RNN_TANH else layer.activation(RELU)
    return State(*act(*_joint(from_x, from_h, rho), activation), state.c_mean, state.c_var)


def _advanced(
    layer: Layer, from_x: Planes, old: State, affine: Callable[..., Planes], act: Activate
) -> State:
    """The state after one step."""
    dtype = old.h_mean.dtype
    from_h = affine(*old[:2], layer.w_hh, layer.b_hh, layer.rho, layer.recurrent_dropout)
    new = _step(layer, from_x, from_h, old, act)
    h = new.h_mean.to(dtype), new.h_var
    if layer.w_hr is not None:
        rho = layer.projection_rho
        h = affine(*h, layer.w_hr, None, rho, 0.0).moments(rho)
    return State(h[0].to(dtype), h[1], new.c_mean, new.c_var)


def run_steps(
    layer: Layer,
    from_x: Planes,
    sizes: list[int],
    state: State,
    affine: Callable[..., Planes] = planes,
    act: Activate = activate,
    kept: int = 2,
) -> tuple[Any, State]:
    """The steps whose input planes are given. The state has a row for every sequence.

    Returns the first `kept` fields of the state after each step, and the last state.
    """
    outputs, steps = [], _split(from_x, sizes, 0)
    for part in steps[::-1] if layer.reverse else steps:
        new = _advanced(layer, part, state.first_rows(part.centre.shape[0]), affine, act)
        outputs.append(new[:kept])
        state = state.with_first_rows(new)
    fields = zip(*(outputs[::-1] if layer.reverse else outputs), strict=True)
    return tuple(torch.cat(field) for field in fields), state


def run_layer(
    layer: Layer,
    mean: Tensor,
    var: Tensor | None,
    batch_sizes: list[int],
    state: State,
    act: Activate = activate,
) -> tuple[Pair, State]:
    state, outputs = state._replace(c_mean=widen(state.c_mean)), []
    for rows, sizes in chunks(batch_sizes, layer):
        x = mean[rows], None if var is None else var[rows]
        from_x = planes(*x, layer.w_ih, layer.b_ih, layer.rho, layer.input_dropout)
        out, state = run_steps(layer, from_x, sizes, state, planes, act)
        outputs.append(out)
    if len(outputs) > 1:
        means, variances = zip(*(outputs[::-1] if layer.reverse else outputs), strict=True)
        out = torch.cat(means), torch.cat(variances)
    return out, state._replace(c_mean=state.c_mean.to(mean.dtype))


def _detached(value: Any) -> Any:
    return value.detach() if isinstance(value, Tensor) else value


def scan_layer(layer: Layer, mean: Tensor, var: Tensor | None, state: State) -> tuple[Pair, State]:
    """`run_layer` for full steps, as one loop in a graph. Unrolled, it would take minutes."""
    batch, dtype = state.h_mean.shape[0], mean.dtype
    # torch cannot export the loop's backward pass. This 0, whose gradient is NaN, makes that show.
    tracked = [t for t in (mean, var, *layer[:5], *state) if t is not None and t.requires_grad]
    poison = sum([(0 * t.flatten()[:1].sum()).sqrt() for t in tracked if torch.is_grad_enabled()])
    mean, var, state = mean.detach(), _detached(var), State(*map(_detached, state))
    layer = Layer._make([_detached(field) for field in layer])
    from_x = planes(mean, var, layer.w_ih, layer.b_ih, layer.rho, layer.input_dropout)
    by_step = [t.unflatten(0, (-1, batch)) for t in from_x if t is not None]
    by_step = [t.flip(0) if layer.reverse else t for t in by_step]
    # A loop in ONNX cannot carry a c without elements.
    carried = state._replace(c_mean=widen(state.c_mean))[: 4 if layer.cell == LSTM else 2]
    names = [name for name in Layer._fields if isinstance(getattr(layer, name), Tensor)]

    def step(old: Tensors, own: Tensors, weights: Tensors) -> Stepped:
        inner = layer._replace(**dict(zip(names, weights, strict=True)))  # type: ignore[arg-type]
        now = State._make([*old, old[0][:, :0], old[1][:, :0]][:4])
        new = _advanced(inner, Planes._make([*own, None][:3]), now, planes, activate)
        # As one tensor: AOTInductor writes invalid C++ if it can reuse a loop's output in place.
        return list(new[: len(old)]), torch.stack([widen(new.h_mean), new.h_var])

    weights = [getattr(layer, name) for name in names]
    last, out = scan(step, [t.clone() for t in carried], by_step, weights)
    h_mean, h_var, c_mean, c_var = [t + poison for t in (*last, *state[len(last) :])]
    out = out.flip(0) if layer.reverse else out
    means, variances = [t.flatten(0, 1) + poison for t in out.unbind(1)]
    return (means.to(dtype), variances), State(h_mean, h_var, c_mean.to(dtype), c_var)
