"""Layers without noise of their own: torch's for a tensor, a function on moments for Moments."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from .. import functional as vf
from .._moments import Moments
from .._options import Approx, activation_for
from ..functional._channels import Step
from ..functional._checks import Value
from ..functional._cubature import checked_order
from ._affine import WithRho
from ._base import HasTerms

_STATISTICS = "running_mean running_var weight bias"
_MAX_WINDOW = "kernel_size stride padding dilation ceil_mode return_indices"
_AVG_WINDOW = "kernel_size stride padding ceil_mode count_include_pad"


class _Twin(nn.Module):
    """Declared with the function to call and the attributes that are its further arguments."""

    _call: tuple[Callable[..., Moments], list[str]]

    def __init_subclass__(cls, function: Any = None, arguments: str = "", **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if function is not None:
            cls._call = function, arguments.split()

    def _options(self) -> dict[str, Any]:
        return {}

    def forward(self, input: Value) -> Any:
        if not isinstance(input, Moments):
            return super().forward(input)
        function, names = self._call
        return function(input, *[getattr(self, name) for name in names], **self._options())


class _Approximated(_Twin):
    def __init__(self, *args: Any, approx: Approx = "exact", **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        activation_for(None, approx)
        self.approx = approx

    def _options(self) -> dict[str, Any]:
        return {"approx": self.approx}


class _Averaging(WithRho, _Twin):
    def _options(self) -> dict[str, Any]:
        return {"rho": self.rho}

    def forward(self, input: Value) -> Any:
        self._admit(input)
        y = super().forward(input)
        return self._corrected(Step(y)) if isinstance(y, Moments) else y


class _Norm(HasTerms, _Twin):
    def forward(self, input: Value) -> Any:
        y = super().forward(input)
        axis = -1 if isinstance(self, nn.LayerNorm | nn.RMSNorm) else 1 - len(y.shape)
        return self._corrected(Step(y, axis)) if isinstance(y, Moments) else y


class _Softmax(_Approximated):
    def _options(self: Any) -> dict[str, Any]:
        if self.dim is None:
            raise ValueError(f"{type(self).__name__} of Moments needs an explicit dim")
        return {"approx": self.approx, "dim": self.dim}


class _BatchNorm(_Twin, function=vf.batch_norm, arguments=_STATISTICS + " training momentum eps"):
    pass


class _InstanceNorm(_Twin):
    def forward(self: Any, input: Value) -> Any:
        if not isinstance(input, Moments):
            return super().forward(input)
        self._check_input_dim(input.mean)
        if input.mean.dim() == self._get_no_batch_dim():
            return self.forward(input.rearrange(lambda t: t[None])).rearrange(lambda t: t[0])
        if self.training and self.track_running_stats:
            raise ValueError("instance norm cannot update its running statistics from Moments")
        statistics = self.running_mean, self.running_var, self.weight, self.bias
        return vf.instance_norm(input, *statistics, not self.track_running_stats, eps=self.eps)


class Activation(nn.Module):
    """Any elementwise callable, by Gauss–Hermite quadrature. Order 2 is cubature: m ± s."""

    def __init__(self, f: Callable[[Tensor], Tensor], *, order: int = 2) -> None:
        super().__init__()
        self.f, self.order = f, checked_order(order)

    def forward(self, input: Value) -> Any:
        if isinstance(input, Moments):
            return vf.activation(input, self.f, order=self.order)
        return self.f(input)


class ReLU(_Approximated, nn.ReLU, function=vf.relu):
    pass


class Sigmoid(_Approximated, nn.Sigmoid, function=vf.sigmoid):
    pass


class Tanh(_Approximated, nn.Tanh, function=vf.tanh):
    pass


class LeakyReLU(_Approximated, nn.LeakyReLU, function=vf.leaky_relu, arguments="negative_slope"):
    pass


class PReLU(_Approximated, nn.PReLU, function=vf.prelu, arguments="weight"):
    pass


class ReLU6(_Approximated, nn.ReLU6, function=vf.relu6):
    pass


class Hardtanh(_Approximated, nn.Hardtanh, function=vf.hardtanh, arguments="min_val max_val"):
    pass


class GELU(_Approximated, nn.GELU, function=vf.gelu, arguments="approximate"):
    pass


class SiLU(_Approximated, nn.SiLU, function=vf.silu):
    pass


class ELU(_Approximated, nn.ELU, function=vf.elu, arguments="alpha"):
    pass


class SELU(_Approximated, nn.SELU, function=vf.selu):
    pass


class Softplus(_Approximated, nn.Softplus, function=vf.softplus, arguments="beta threshold"):
    pass


class Hardswish(_Approximated, nn.Hardswish, function=vf.hardswish):
    pass


class Hardsigmoid(_Approximated, nn.Hardsigmoid, function=vf.hardsigmoid):
    pass


class Softmax(_Softmax, nn.Softmax, function=vf.softmax):
    pass


class LogSoftmax(_Softmax, nn.LogSoftmax, function=vf.log_softmax):
    pass


class MaxPool1d(_Approximated, nn.MaxPool1d, function=vf.max_pool1d, arguments=_MAX_WINDOW):
    pass


class MaxPool2d(_Approximated, nn.MaxPool2d, function=vf.max_pool2d, arguments=_MAX_WINDOW):
    pass


class MaxPool3d(_Approximated, nn.MaxPool3d, function=vf.max_pool3d, arguments=_MAX_WINDOW):
    pass


class AdaptiveMaxPool1d(
    _Approximated,
    nn.AdaptiveMaxPool1d,
    function=vf.adaptive_max_pool1d,
    arguments="output_size return_indices",
):
    pass


class AdaptiveMaxPool2d(
    _Approximated,
    nn.AdaptiveMaxPool2d,
    function=vf.adaptive_max_pool2d,
    arguments="output_size return_indices",
):
    pass


class AdaptiveMaxPool3d(
    _Approximated,
    nn.AdaptiveMaxPool3d,
    function=vf.adaptive_max_pool3d,
    arguments="output_size return_indices",
):
    pass


class AvgPool1d(_Averaging, nn.AvgPool1d, function=vf.avg_pool1d, arguments=_AVG_WINDOW):
    pass


class AvgPool2d(
    _Averaging, nn.AvgPool2d, function=vf.avg_pool2d, arguments=_AVG_WINDOW + " divisor_override"
):
    pass


class AvgPool3d(
    _Averaging, nn.AvgPool3d, function=vf.avg_pool3d, arguments=_AVG_WINDOW + " divisor_override"
):
    pass


class AdaptiveAvgPool1d(
    _Averaging, nn.AdaptiveAvgPool1d, function=vf.adaptive_avg_pool1d, arguments="output_size"
):
    pass


class AdaptiveAvgPool2d(
    _Averaging, nn.AdaptiveAvgPool2d, function=vf.adaptive_avg_pool2d, arguments="output_size"
):
    pass


class AdaptiveAvgPool3d(
    _Averaging, nn.AdaptiveAvgPool3d, function=vf.adaptive_avg_pool3d, arguments="output_size"
):
    pass


class Upsample(
    _Averaging,
    nn.Upsample,
    function=vf.interpolate,
    arguments="size scale_factor mode align_corners recompute_scale_factor",
):
    pass


class BatchNorm1d(_BatchNorm, nn.BatchNorm1d):
    pass


class BatchNorm2d(_BatchNorm, nn.BatchNorm2d):
    pass


class BatchNorm3d(_BatchNorm, nn.BatchNorm3d):
    pass


class InstanceNorm1d(_InstanceNorm, nn.InstanceNorm1d):
    pass


class InstanceNorm2d(_InstanceNorm, nn.InstanceNorm2d):
    pass


class InstanceNorm3d(_InstanceNorm, nn.InstanceNorm3d):
    pass


class LayerNorm(
    _Norm, nn.LayerNorm, function=vf.layer_norm, arguments="normalized_shape weight bias eps"
):
    pass


class RMSNorm(_Norm, nn.RMSNorm, function=vf.rms_norm, arguments="normalized_shape weight eps"):
    pass


class GroupNorm(
    _Norm, nn.GroupNorm, function=vf.group_norm, arguments="num_groups weight bias eps"
):
    pass


class Flatten(_Twin, nn.Flatten, function=vf.flatten, arguments="start_dim end_dim"):
    pass
