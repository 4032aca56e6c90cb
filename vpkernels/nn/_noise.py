"""Noise layers: they sample in `train()` and return Moments in `eval()`."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .. import functional as vf
from .._moments import Moments, shared
from ..functional._checks import Value, fraction, non_negative
from ..functional._noise import SELU_FLOOR, alpha_dropout_gain
from ._base import Switchable


def sample_on(x: Value, draw: Callable[[Tensor], Tensor]) -> Any:
    """One draw of noise that multiplies. Moments keep their variance, scaled by the draw."""
    return x * draw(torch.ones_like(x.mean)) if isinstance(x, Moments) else draw(x)


def sample_dropout(x: Value, p: float | None, training: bool) -> Any:
    return sample_on(x, lambda t: F.dropout(t, p)) if training and p else x


class _Dropout(Switchable):
    p: float

    def forward(self, input: Value) -> Any:
        if self._propagates:
            result = vf.dropout(input, self.p)
            return result if isinstance(self, nn.Dropout) else shared(result)  # by a whole channel
        return sample_on(input, super().forward)


class Dropout(_Dropout, nn.Dropout):
    pass


class Dropout1d(_Dropout, nn.Dropout1d):
    pass


class Dropout2d(_Dropout, nn.Dropout2d):
    pass


class Dropout3d(_Dropout, nn.Dropout3d):
    pass


class AlphaDropout(Switchable, nn.AlphaDropout):
    def forward(self, input: Value) -> Any:
        if self._propagates:
            return vf.alpha_dropout(input, self.p)
        if not isinstance(input, Moments):
            return super().forward(input)
        if not self.training or self.p == 0:
            return input
        kept = sample_dropout(input - SELU_FLOOR, self.p, True)
        return (kept + SELU_FLOOR) * alpha_dropout_gain(self.p)


class GaussianDropout(Switchable):
    """Multiplies by N(1, alpha)."""

    def __init__(self, alpha: float) -> None:
        super().__init__()
        self.alpha = non_negative(alpha, "alpha")

    def forward(self, input: Value) -> Any:
        if self._propagates:
            return vf.gaussian_dropout(input, self.alpha)
        if not self.training:
            return input
        return sample_on(input, lambda t: t * (1 + self.alpha**0.5 * torch.randn_like(t)))

    def extra_repr(self) -> str:
        return f"alpha={self.alpha}"


class GaussianNoise(Switchable):
    """Adds N(0, sigma²)."""

    def __init__(self, sigma: float) -> None:
        super().__init__()
        self.sigma = non_negative(sigma, "sigma")

    def forward(self, input: Value) -> Any:
        if self._propagates:
            return vf.gaussian_noise(input, self.sigma)
        if not self.training:
            return input
        like = input.mean if isinstance(input, Moments) else input
        return input + self.sigma * torch.randn_like(like)

    def extra_repr(self) -> str:
        return f"sigma={self.sigma}"


class Embedding(Switchable, nn.Embedding):
    """With `dropout`, each word type is dropped as a whole, wherever it occurs in the call."""

    def __init__(self, *args: Any, dropout: float | None = None, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.dropout = None if dropout is None else fraction(dropout, "dropout")

    def forward(self, input: Tensor) -> Any:
        vectors = super().forward(input)
        if self.dropout is not None and self._propagates:
            return shared(vf.dropout(vectors, self.dropout))
        if self.dropout and self.training:
            return vectors * F.embedding(
                input, F.dropout(torch.ones_like(self.weight[:, :1]), self.dropout)
            )
        return vectors
