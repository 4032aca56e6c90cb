"""Dropout, Linear and an activation in a row of an nn.Sequential, as one kernel call.

Anywhere else only the dropout is fused, since other code may yet read the linear layer's output.
"""

from collections.abc import Sequence
from typing import Any

from torch import nn

from ...._compat import has_global_hooks
from ...intercept.value import Uncertain
from ...noise.source import Source
from ...rules.affine import LINEAR
from ...rules.table import user_targets

_ACTIVATIONS = {nn.ReLU: "relu", nn.Sigmoid: "sigmoid", nn.Tanh: "tanh"}
_FUSED_NAMES = ("dropout", "linear", "relu", "sigmoid", "tanh")


def _is_skippable(module: nn.Module) -> bool:
    """Whether nobody would notice that the module itself is not called."""
    return not (module._forward_hooks or module._forward_pre_hooks or module.forward.replaced)  # type: ignore[attr-defined]


def _linear(method: Any, layer: Any, x: Any, dropout: float, activation: str | None) -> Uncertain:
    run = method.context
    operands = [run.current(value) for value in (x, layer.weight, layer.bias)]
    rho = method.rhos[layer.forward.weight_sites["weight"]]
    options = {"rho": rho, "dropout": dropout, "activation": activation, "approx": run.approx()}
    return method.mapped(LINEAR, *operands, **options)


def run_sequence(method: Any, layers: Sequence[Any], x: Any) -> Any:
    run = method.context
    customised = any(name in _FUSED_NAMES for name in user_targets)
    allowed = not (customised or run.in_rule or has_global_hooks())
    kinds: list[Any] = [
        type(layer) if allowed and _is_skippable(layer) else None for layer in layers
    ]
    kinds += [None, None]
    index = 0
    while index < len(layers):
        layer = layers[index]
        drops = kinds[index] is nn.Dropout and not layer.inplace
        drops = drops and layer.forward.is_on(layer.forward.training)
        at, dropout = (index + 1, layer.p) if drops else (index, 0.0)
        is_linear = kinds[at] is nn.Linear and "weight" in layers[at]._parameters
        if is_linear and (dropout or isinstance(x, Uncertain)) and getattr(x, "role", None) is None:
            if dropout:
                run.sources.append(Source("dropout", path=layer.forward.path))
            activation = _ACTIVATIONS.get(kinds[at + 1])
            x = run.as_rule(_linear, method, layers[at], x, dropout, activation)
            index = at + 1 + (activation is not None)
        else:
            x, index = layer(x), index + 1
    return x
