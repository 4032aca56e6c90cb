"""An affine map that waits for the next call, so that the two can become one.

A linear layer's kernel also applies an activation, and a convolution's weights take in a batch
norm. If anything else reads the map's result, it is computed as it stands.
"""

from typing import Any

import torch
from torch import Tensor, nn

from ..._formulas.affine import is_autocast
from ..._rules import LINEAR, Call, Deferred, Layer, Uncertain, is_plain
from ...functional._fused_convolution import convolution_axes

_NORM_ARGUMENTS = "input running_mean running_var weight bias training momentum eps"


def _like_the_result(layer: Layer, x: Tensor, weight: Tensor) -> Tensor | None:
    """A tensor with the geometry of the map's result, or None if waiting could gain nothing."""
    if layer is LINEAR:
        return x.new_empty((*x.shape[:-1], weight.shape[0])) if weight.dim() == 2 else None
    if layer.options is None or layer.is_transposed or x.dim() != weight.dim():
        return None
    # With fewer inputs than weights, scaling the weights costs more than it saves.
    if x.numel() < weight.numel() or not (x.is_contiguous() and weight.is_contiguous()):
        return None
    defaults = {"stride": 1, "padding": 0, "dilation": 1}
    axes = convolution_axes(x, weight, [layer.options.get(*item) for item in defaults.items()])
    return axes and x.new_empty((len(x), len(weight), *[axis[1] for axis in axes]))  # type: ignore[return-value]


class DeferredMap(Deferred):
    """The payload of an affine map's result that nothing has read yet."""

    def __init__(
        self, method: Any, like: Tensor, layer: Layer, x: Uncertain, weight: Any, bias: Any
    ) -> None:
        super().__init__(like)
        self.method, self.layer, self.scope = method, layer, method.context.scope
        self.x, self.weight, self.bias = Uncertain(x.payload(method), x.like), weight, bias
        self.rho = method.rho(layer.op, weight)

    def compute(self) -> Uncertain:
        self.scope.unfused.add(id(self.weight))  # so that this map never runs twice again
        result = self.method.mapped(self.layer, self.x, self.weight, self.bias, self.rho)
        del self.x
        return Uncertain(*result)

    def fused_with(self, name: str, call: Call) -> Uncertain | None:
        """The result of the call that follows the map, or None if the two cannot become one."""
        if self.result is not None or not self.has_same_modes():
            return None
        context, options = self.method.context, {}
        parameters: Any = self.weight, self.bias
        if self.layer is LINEAR and name != "batch_norm":
            options = {"activation": name, "approx": context.approx()}
        elif self.layer is not LINEAR and name == "batch_norm":
            parameters = self._scaled_parameters(call)
        else:
            return None
        if parameters is None:
            return None
        return context.value(
            *self.method.mapped(self.layer, self.x, *parameters, self.rho, **options)
        )

    def _scaled_parameters(self, call: Call) -> tuple[Tensor, Tensor] | None:
        """A batch norm scales each output channel, and so do the convolution's weights."""
        given = dict(zip(_NORM_ARGUMENTS.split(), call.args, strict=False)) | call.kwargs
        mean, var, gain, shift = map(given.get, _NORM_ARGUMENTS.split()[1:5])
        if given.get("training") or mean is None or var is None:
            return None
        shape, dtype = self.weight.shape[:1], self.weight.dtype
        tensors = [t for t in (mean, var, gain, shift) if t is not None]
        are_alike = all(is_plain(t) and t.shape == shape and t.dtype == dtype for t in tensors)
        if not are_alike or dtype != torch.float32:
            return None
        scale = torch.rsqrt(var + given.get("eps", 1e-5)) * (1 if gain is None else gain)
        bias = ((0 if self.bias is None else self.bias) - mean) * scale
        weight = self.weight * scale.view(-1, *[1] * (self.weight.dim() - 1))
        return weight, bias if shift is None else bias + shift


def deferred_map(method: Any, layer: Layer, x: Any, weight: Any, bias: Any) -> Uncertain | None:
    """The map's result, not yet computed. None if it should be computed at once."""
    run = method.context
    if not (run.is_eager and isinstance(x, Uncertain)) or id(weight) in run.scope.unfused:
        return None
    # Only parameters that the model never writes to are sure to be the same at the next call.
    are_fixed = type(weight) is nn.Parameter and (bias is None or type(bias) is nn.Parameter)
    if run.plan.effects.written or not are_fixed or is_autocast(x.like):
        return None
    if (like := _like_the_result(layer, x.like, weight)) is None:
        return None
    return run.value(DeferredMap(method, like, layer, x, weight, bias), like)
