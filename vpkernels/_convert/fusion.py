"""Dropout, Linear and an activation in a row of an nn.Sequential, as one kernel call.

Anywhere else only the dropout is fused, since other code may yet read the linear layer's output.
"""

from typing import Any

from torch import nn

from .. import functional as vf
from .rules.table import user_targets
from .value import Uncertain

_ACTIVATIONS = {nn.ReLU: "relu", nn.Sigmoid: "sigmoid", nn.Tanh: "tanh"}
_FUSED_NAMES = ("dropout", "linear", "relu", "sigmoid", "tanh")


def _is_skippable(module: nn.Module) -> bool:
    """Whether nobody would notice that the module itself is not called."""
    return not (module._forward_hooks or module._forward_pre_hooks or module.forward.replaced)  # type: ignore[attr-defined]


def _linear(run: Any, layer: Any, x: Any, dropout: float, activation: str | None) -> Uncertain:
    x = run._current(x)
    if isinstance(x, Uncertain):
        pending = x.pending_dropout
        x, dropout = x.source if pending else x.moments, dropout + pending - dropout * pending
    rho = run.rhos[layer.forward.weight_sites["weight"]]
    options = {
        "rho": rho,
        "dropout": dropout,
        "activation": activation,
        "approx": run.default_approx,
    }
    return Uncertain(run.affine(vf.linear, None, x, layer.weight, layer.bias, **options))


def run_sequential(run: Any, sequential: nn.Module, x: Any) -> Any:
    layers: list[Any] = list(sequential._modules.values())
    customised = any(name in _FUSED_NAMES for name in user_targets)
    allowed = not customised and not nn.modules.module._has_any_global_hook()
    kinds: list[Any] = [
        type(layer) if allowed and _is_skippable(layer) else None for layer in layers
    ]
    kinds += [None, None]
    index = 0
    while index < len(layers):
        layer = layers[index]
        drops = kinds[index] is nn.Dropout and layer.forward.training and not layer.inplace
        at, dropout = (index + 1, layer.p) if drops else (index, 0.0)
        is_linear = kinds[at] is nn.Linear and "weight" in layers[at]._parameters
        if is_linear and (dropout or isinstance(x, Uncertain)):
            if dropout:
                run.sources.append((layer.forward.path, "dropout", False))
            activation = _ACTIVATIONS.get(kinds[at + 1])
            x = run._guarded(_linear, run, layers[at], x, dropout, activation)
            index = at + 1 + (activation is not None)
        else:
            x, index = layer(x), index + 1
    return x
