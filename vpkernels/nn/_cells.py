"""Recurrent cells. A cell cannot see the sequence, so in `train()` each call draws new masks."""

from typing import Any

import torch.nn.functional as F
from torch import nn

from .. import functional as vf
from .._formulas.affine import Rho
from .._moments import Moments
from .._options import GRU, Approx, activation_for
from ..functional._channels import Step
from ..functional._checks import Value, fraction
from ..functional._recurrent import lstm_state
from ._base import HasRho, Switchable
from ._noise import sample_dropout
from ._stack import plain_update


class RecurrentOptions(Switchable, HasRho):
    def _set_options(
        self,
        rho: Rho | None,
        input_dropout: float | None,
        recurrent_dropout: float | None,
        approx: Approx,
    ) -> None:
        activation_for(None, approx)
        self._set_rho(rho)
        self.approx = approx
        self.input_dropout, self.recurrent_dropout = (
            None if p is None else fraction(p, name)
            for p, name in (
                (input_dropout, "input_dropout"),
                (recurrent_dropout, "recurrent_dropout"),
            )
        )

    @property
    def _has_own_dropout(self) -> bool:
        return self.input_dropout is not None or self.recurrent_dropout is not None


class _Cell(RecurrentOptions):
    def __init__(
        self,
        *args: Any,
        rho: Rho | None = None,
        input_dropout: float | None = None,
        recurrent_dropout: float | None = None,
        approx: Approx = "exact",
        **kwargs: Any,
    ) -> None:
        super().__init__(*args, **kwargs)
        self._set_options(rho, input_dropout, recurrent_dropout, approx)

    def _on_moments(self: Any, step: Any, x: Value, state: Any, noisy: bool) -> Any:
        self._admit(x, state[0] if isinstance(state, tuple | list) else state)
        return step(
            x,
            state,
            self.weight_ih,
            self.weight_hh,
            self.bias_ih,
            self.bias_hh,
            rho=0.0 if self._terms else self.rho,
            input_dropout=(noisy and self.input_dropout) or 0.0,
            recurrent_dropout=(noisy and self.recurrent_dropout) or 0.0,
            approx=self.approx,
        )


class LSTMCell(_Cell, nn.LSTMCell):
    def forward(self, input: Value, hx: tuple[Value, Value] | None = None) -> Any:
        h, c = lstm_state(hx)
        if self.training:
            input = sample_dropout(input, self.input_dropout, True)
            hx = None if h is None else (sample_dropout(h, self.recurrent_dropout, True), c)  # type: ignore[assignment]
        noisy = self._propagates and self._has_own_dropout
        if noisy or any(isinstance(value, Moments) for value in (input, h, c)):
            h, c = self._on_moments(vf.lstm_cell, input, hx, noisy)
            return self._corrected(Step(h, -1)), c
        return super().forward(input, hx)  # type: ignore[arg-type]


class GRUCell(_Cell, nn.GRUCell):
    def forward(self, input: Value, hx: Value | None = None) -> Any:
        noisy = self._propagates and self._has_own_dropout
        if noisy or isinstance(input, Moments) or isinstance(hx, Moments):
            # Dropout is propagated even in train(): the update also needs h without its mask.
            h = self._on_moments(vf.gru_cell, input, hx, noisy or self.training)
            return self._corrected(Step(h, -1))
        input = sample_dropout(input, self.input_dropout, self.training)
        if hx is None or not (self.training and self.recurrent_dropout):
            return super().forward(input, hx)
        from_x = F.linear(input, self.weight_ih, self.bias_ih)
        from_h = F.linear(F.dropout(hx, self.recurrent_dropout), self.weight_hh, self.bias_hh)
        return plain_update(GRU, from_x, from_h, hx, None)[0]
