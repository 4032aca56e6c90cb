"""Linear layers and convolutions."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from .. import functional as vf
from .._backends.reference.affine import Rho
from .._moments import Moments
from .._options import Approx, activation_for
from ..functional._checks import Value, fraction
from ..functional._recurrent import rearranged
from ._base import HasRho, Switchable
from ._noise import sample_dropout

_PLAIN_ACTIVATIONS = {"relu": torch.relu, "sigmoid": torch.sigmoid, "tanh": torch.tanh}


class Linear(Switchable, HasRho, nn.Linear):
    """`dropout`, the affine map and `activation` ("relu", "sigmoid" or "tanh") as one kernel."""

    def __init__(
        self,
        *args: Any,
        rho: Rho = 0.0,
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

    def __init__(self, *args: Any, rho: Rho = 0.0, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._set_rho(rho)


class _Conv(WithRho):
    def _weight_noise(self) -> dict[str, Any]:
        return {}

    def forward(self: Any, input: Value) -> Any:
        noise, padding = self._weight_noise(), self.padding
        if not noise and not isinstance(input, Moments):
            return self._conv_forward(input, self.weight, self.bias)
        if self.padding_mode != "zeros":
            pads, padding = self._reversed_padding_repeated_twice, 0
            input = rearranged(input, lambda t: F.pad(t, pads, self.padding_mode))
        convolution = (vf.conv1d, vf.conv2d, vf.conv3d)[len(self.kernel_size) - 1]
        options = self.stride, padding, self.dilation, self.groups
        return convolution(input, self.weight, self.bias, *options, rho=self.rho, **noise)


class _ConvTranspose(WithRho):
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
        convolution = (vf.conv_transpose1d, vf.conv_transpose2d, vf.conv_transpose3d)[dims - 1]
        options = self.stride, self.padding, extra, self.groups, self.dilation
        return convolution(input, self.weight, self.bias, *options, rho=self.rho)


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
