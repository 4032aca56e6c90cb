"""LSTM, GRU and RNN. They do not subclass torch's, because torch.compile refuses those."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from .. import _options
from .._formulas.affine import Rho
from .._moments import Moments, shared
from .._options import Approx
from ..functional._channels import Step
from ..functional._recurrent import lstm_state, rearranged
from ._cells import RecurrentOptions
from ._stack import (
    Packed,
    Result,
    Stack,
    certain_stack,
    group_weights,
    propagate_stack,
    sample_stack,
)

CELLS = {
    "LSTM": _options.LSTM,
    "GRU": _options.GRU,
    "RNN_TANH": _options.RNN_TANH,
    "RNN_RELU": _options.RNN_RELU,
}
_SETTINGS = """
    mode input_size hidden_size num_layers bias batch_first dropout bidirectional proj_size
    _flat_weights_names
"""


def run_padded(
    run: Callable[[Packed], Result], x: Any, h: Any, c: Any, batch_first: bool
) -> Result:
    """Run on (steps, batch, inputs), or (batch, steps, inputs), through packed rows."""
    if batch_first:
        x = rearranged(x, lambda t: t.transpose(0, 1))
    steps, batch = x.shape[0], x.shape[1]
    if steps == 0:
        raise ValueError("the input has no time steps")
    out, h, c = run(Packed(rearranged(x, lambda t: t.flatten(0, 1)), batch, None, h, c))
    out = rearranged(out, lambda t: t.reshape(steps, batch, t.shape[1]))
    return rearranged(out, lambda t: t.transpose(0, 1)) if batch_first else out, h, c


def _moved(states: tuple[Any, Any], move: Callable[[Tensor], Tensor]) -> list[Any]:
    return [None if state is None else rearranged(state, move) for state in states]


class Recurrent(RecurrentOptions):
    _twin: type[nn.RNNBase]
    mode: str
    input_size: int
    hidden_size: int
    num_layers: int
    bias: bool
    batch_first: bool
    dropout: float
    bidirectional: bool
    proj_size: int
    _flat_weights_names: list[str]
    h_samples: int | None = None

    def __init__(
        self,
        *args: Any,
        rho: Rho | None = None,
        input_dropout: float | None = None,
        recurrent_dropout: float | None = None,
        tied: bool = True,
        h_samples: int | None = None,
        approx: Approx = "exact",
        **kwargs: Any,
    ) -> None:
        super().__init__()
        twin = self._twin(*args, **kwargs)
        for name in _SETTINGS.split():
            setattr(self, name, getattr(twin, name))
        for name, parameter in twin.named_parameters():
            self.register_parameter(name, parameter)
        self._set_options(rho, input_dropout, recurrent_dropout, approx)
        if h_samples is not None and (not isinstance(h_samples, int) or h_samples < 2):
            raise ValueError(f"h_samples must be an integer of at least 2, got {h_samples!r}")
        self.tied, self.h_samples = tied, h_samples
        # Whether Moments come out depends on an option being given, never on its value.
        self._dropout_given = "dropout" in kwargs or len(args) > (6 if self._twin is nn.RNN else 5)

    @property
    def _flat_weights(self) -> list[Tensor]:
        return [getattr(self, name) for name in self._flat_weights_names]

    def flatten_parameters(self) -> None:
        """Lay the weights out as cuDNN wants them for training."""
        nn.RNNBase.flatten_parameters(self)  # type: ignore[arg-type]

    def reset_parameters(self) -> None:
        super().reset_parameters()
        for weight in self._flat_weights:
            nn.init.uniform_(weight, -(self.hidden_size**-0.5), self.hidden_size**-0.5)

    def extra_repr(self) -> str:
        return nn.RNNBase.extra_repr(self)  # type: ignore[arg-type]

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "Recurrent":
        super()._apply(fn, recurse)
        self.flatten_parameters()
        return self

    def as_stack(self, noisy: bool) -> Stack:
        directions = 2 if self.bidirectional else 1
        weights = group_weights(self._flat_weights, self.num_layers * directions, self.bias)
        dropouts = self.dropout, self.input_dropout, self.recurrent_dropout
        between, on_input, on_h = [p if noisy and p else 0.0 for p in dropouts]
        noise = between, on_input, on_h
        return Stack(CELLS[self.mode], weights, directions, *noise, self.tied, self.h_samples)

    def _run(self, x: Packed) -> Result:
        stack = self.as_stack(noisy=self.training or self._propagation_on)
        is_source = self._propagates and (self._has_own_dropout or self._dropout_given)
        is_uncertain = any(isinstance(value, Moments) for value in (x.data, x.h, x.c))
        if is_source or is_uncertain:
            has_masks = stack.input_dropout or stack.recurrent_dropout
            has_noise = has_masks or (stack.dropout and self.num_layers > 1)
            self._admit(feeds_back=bool(is_uncertain or has_noise))
            rho = 0.0 if self._terms else self.rho
            out, h, c = map(shared, propagate_stack(stack, x, lambda _: rho, self.approx))
            return self._corrected(Step(out, -1)), self._corrected(Step(h, -1), "h"), c
        if stack.input_dropout or stack.recurrent_dropout:
            return sample_stack(stack, x)
        return certain_stack(stack, x, self.training)

    def _check_shapes(self, data: Any, batch: tuple[int, ...], h: Any, c: Any) -> None:
        if data.shape[-1] != self.input_size:
            raise ValueError(
                f"input has width {data.shape[-1]} but input_size is {self.input_size}"
            )
        count = self.num_layers * (2 if self.bidirectional else 1)
        for name, state, width in (
            ("h", h, self.proj_size or self.hidden_size),
            ("c", c, self.hidden_size),
        ):
            if state is not None and state.shape != (count, *batch, width):
                raise ValueError(
                    f"{name} must have shape {(count, *batch, width)}, got {tuple(state.shape)}"
                )

    def forward_with(self, run: Callable[[Packed], Result], input: Any, hx: Any = None) -> Any:
        """Take any form of input and state to packed rows for `run`, and its result back."""
        h, c = lstm_state(hx) if self.mode == "LSTM" else (hx, None)
        if isinstance(input, PackedSequence):
            data, batch_sizes, order, inverse = input
            self._check_shapes(data, (int(batch_sizes[0]),), h, c)
            if order is not None:
                h, c = _moved((h, c), lambda t: t.index_select(1, order))
            out, h, c = run(Packed(data, int(batch_sizes[0]), batch_sizes, h, c))
            out = PackedSequence(out, batch_sizes, order, inverse)
            if inverse is not None:
                h, c = _moved((h, c), lambda t: t.index_select(1, inverse))
        elif len(input.shape) == 2:
            self._check_shapes(input, (), h, c)
            h, c = _moved((h, c), lambda t: t[:, None])
            out, h, c = run_padded(run, rearranged(input, lambda t: t[:, None]), h, c, False)
            out, (h, c) = rearranged(out, lambda t: t[:, 0]), _moved((h, c), lambda t: t[:, 0])
        elif len(input.shape) == 3:
            self._check_shapes(input, (input.shape[0 if self.batch_first else 1],), h, c)
            out, h, c = run_padded(run, input, h, c, self.batch_first)
        else:
            raise ValueError(f"input must have 2 or 3 axes, got shape {tuple(input.shape)}")
        return (out, (h, c)) if self.mode == "LSTM" else (out, h)

    def forward(self, input: Any, hx: Any = None) -> Any:
        return self.forward_with(self._run, input, hx)


class LSTM(Recurrent):
    _twin = nn.LSTM


class GRU(Recurrent):
    _twin = nn.GRU


class RNN(Recurrent):
    _twin = nn.RNN


def adopt(layer: Any) -> None:
    """Turn a private copy of a stock torch layer into ours, in place."""
    for ours in (LSTM, GRU, RNN):
        if type(layer) is ours._twin:
            layer.__class__ = ours  # type: ignore[assignment]
            for stale in ("_flat_weights", "_flat_weight_refs"):
                del layer.__dict__[stale]
            layer.__dict__.update(
                input_dropout=None,
                recurrent_dropout=None,
                approx="exact",
                tied=True,
                _dropout_given=False,
            )
