"""Linear layers and convolutions."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from .. import functional as vf
from .._formulas.affine import Rho
from .._moments import Moments
from .._options import Approx, activation_for
from ..functional._affine import keeps_positions
from ..functional._channels import Step
from ..functional._checks import Value, fraction, pair
from ..functional._recurrent import rearranged
from ._base import HasRho, Switchable
from ._noise import sample_dropout

_PLAIN_ACTIVATIONS = {"relu": torch.relu, "sigmoid": torch.sigmoid, "tanh": torch.tanh}


class Linear(Switchable, HasRho, nn.Linear):
    """`dropout`, the affine map and `activation` ("relu", "sigmoid" or "tanh") as one kernel."""

    def __init__(
        self,
        *args: Any,
        rho: Rho | None = None,
        dropout: float | None = None,
        activation: str | None = None,
        approx: Approx = "exact",
        **kwargs: Any,
    ) -> None:
        super().__init__(*args, **kwargs)
        activation_for(activation, approx)
        self._set_rho(rho)
        self.dropout = None if dropout is None else fraction(dropout, "dropout")
        self.activation, self.approx = activation, approx

    def _weight_noise(self) -> dict[str, Any]:
        return {}

    def forward(self, input: Value) -> Any:
        dropout, noise = self.dropout if self._propagates else None, self._weight_noise()
        x = sample_dropout(input, self.dropout, self.training)
        if dropout is None and not noise and not isinstance(x, Moments):
            out = F.linear(x, self.weight, self.bias)
            return out if self.activation is None else _PLAIN_ACTIVATIONS[self.activation](out)
        self._admit(x)
        if self._terms:
            x = vf.dropout(x, dropout or 0.0)
            y = self._corrected(Step(vf.linear(x, self.weight, self.bias, **noise), -1, x))
            return getattr(vf, self.activation)(y, approx=self.approx) if self.activation else y
        return vf.linear(
            x,
            self.weight,
            self.bias,
            rho=self.rho,
            dropout=dropout or 0.0,
            activation=self.activation,
            approx=self.approx,
            **noise,
        )

    def extra_repr(self) -> str:
        options = {"dropout": self.dropout, "activation": self.activation}
        shown = [f"{name}={value!r}" for name, value in options.items() if value is not None]
        return ", ".join([super().extra_repr(), *shown])


class WithRho(HasRho):
    """Adds the keyword `rho` to the constructor of a torch layer."""

    def __init__(self, *args: Any, rho: Rho | None = None, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._set_rho(rho)


class _Convolution(WithRho):
    def _convolve(self: Any, name: str, x: Value, options: dict[str, Any], **noise: Any) -> Moments:
        self._admit(x)
        name, rho = f"{name}{len(self.kernel_size)}d", 0.0 if self._terms else self.rho
        options |= {"stride": self.stride, "dilation": self.dilation, "groups": self.groups}
        y = getattr(vf, name)(x, self.weight, self.bias, rho=rho, **options, **noise)
        if not self._terms:
            return y
        given = Moments(*pair(x)) if keeps_positions(self.kernel_size, options) else None
        return self._corrected(Step(y, -1 - len(self.kernel_size), given))


class _Conv(_Convolution):
    def _weight_noise(self) -> dict[str, Any]:
        return {}

    def forward(self: Any, input: Value) -> Any:
        noise, padding = self._weight_noise(), self.padding
        if not noise and not isinstance(input, Moments):
            return self._conv_forward(input, self.weight, self.bias)
        if self.padding_mode != "zeros":
            pads, padding = self._reversed_padding_repeated_twice, 0
            input = rearranged(input, lambda t: F.pad(t, pads, self.padding_mode))
        return self._convolve("conv", input, {"padding": padding}, **noise)


class _ConvTranspose(_Convolution):
    def forward(self: Any, input: Value, output_size: list[int] | None = None) -> Any:
        if not isinstance(input, Moments):
            return super().forward(input, output_size)
        dims = len(self.kernel_size)
        extra = self._output_padding(
            input.mean,
            output_size,
            self.stride,
            self.padding,
            self.kernel_size,
            dims,
            self.dilation,
        )
        options = {"padding": self.padding, "output_padding": extra}
        return self._convolve("conv_transpose", input, options)


class Conv1d(_Conv, nn.Conv1d):
    pass


class Conv2d(_Conv, nn.Conv2d):
    pass


class Conv3d(_Conv, nn.Conv3d):
    pass


class ConvTranspose1d(_ConvTranspose, nn.ConvTranspose1d):
    pass


class ConvTranspose2d(_ConvTranspose, nn.ConvTranspose2d):
    pass


class ConvTranspose3d(_ConvTranspose, nn.ConvTranspose3d):
    pass
