"""A short cut through an nn.Sequential: its dense layers go to the kernel without being called.

Each Dropout, Linear and activation becomes one call, and nothing is intercepted on the way. At
batch 1 that halves the time of an MLP.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from ..._compat import has_global_hooks
from ..._rules import LINEAR, Source, Uncertain, user_targets
from ..moments import Payload

_ACTIVATIONS = {nn.ReLU: "relu", nn.Sigmoid: "sigmoid", nn.Tanh: "tanh"}
_CERTAIN = {nn.Flatten, nn.Linear, *_ACTIVATIONS}
_FUSED_NAMES = ("dropout", "linear", "relu", "sigmoid", "tanh", "flatten")
_Dense = tuple[Any, float, str | None, int]  # a Linear, its dropout and activation, the next index


def _is_skippable(module: nn.Module) -> bool:
    """Whether nobody would notice that the module itself is not called."""
    return not (module._forward_hooks or module._forward_pre_hooks or module.forward.replaced)  # type: ignore[attr-defined]


def _is_stock(layer: nn.Module) -> bool:
    """Whether it has plain parameters and writes nothing, so that there is nothing to watch."""
    for parameter in layer._parameters.values():
        if parameter is not None and type(parameter) is not nn.Parameter:
            return False
    return not (vars(layer).get("inplace") or "weight" in vars(layer) or "bias" in vars(layer))


def _before_noise(layers: Sequence[Any], kinds: Sequence[Any], x: Any) -> tuple[Any, int]:
    index = 0
    while kinds[index] in _CERTAIN and _is_stock(layers[index]):
        x, index = kinds[index].forward(layers[index], x), index + 1
    return x, index


def _dense_at(layers: Sequence[Any], kinds: Sequence[Any], index: int) -> _Dense | None:
    dropout = 0.0
    if kinds[index] is nn.Dropout:
        layer = layers[index]
        if not layer.inplace and layer.forward.is_on(layer.training):
            index, dropout = index + 1, layer.p
    if kinds[index] is not nn.Linear or "weight" not in layers[index]._parameters:
        return None
    activation = _ACTIVATIONS.get(kinds[index + 1])
    return layers[index], dropout, activation, index + 1 + (activation is not None)


def _dense_chain(
    method: Any, layers: Sequence[Any], kinds: Sequence[Any], index: int, step: Any, x: Any
) -> tuple[Uncertain, int]:
    """Only the last result becomes an uncertain value, since no other code sees the rest."""
    run = method.context
    x, approx = run.current(x), run.approx()
    payload = x.payload(method) if isinstance(x, Uncertain) else Payload(x)
    while step is not None:
        layer, dropout, activation, end = step
        if dropout:
            run.sources.append(Source("dropout", path=layers[index].forward.path))
        weight, bias = run.current(layer._parameters["weight"]), run.current(layer.bias)
        rho = method.rhos[layer.forward.weight_sites["weight"]]
        options = {"rho": rho, "dropout": dropout, "activation": activation, "approx": approx}
        payload = method.mapped_payload(LINEAR, payload, weight, bias, options)
        index, step = end, _dense_at(layers, kinds, end)
    return run.value(payload, payload.source.mean), index


def run_sequence(method: Any, layers: Sequence[Any], x: Any) -> Any:
    run = method.context
    customised = any(name.startswith(_FUSED_NAMES) for name in user_targets)
    allowed = not (customised or run.in_rule or has_global_hooks())
    kinds: list[Any] = [
        type(layer) if allowed and _is_skippable(layer) else None for layer in layers
    ]
    kinds += [None, None]
    index = 0
    if type(x) is torch.Tensor and run.is_eager and run.overlay.is_empty:
        x, index = run.as_rule(_before_noise, layers, kinds, x, records=False)
    while index < len(layers):
        layer, step = layers[index], _dense_at(layers, kinds, index)
        if step and (step[1] or isinstance(x, Uncertain)) and getattr(x, "role", None) is None:
            x, index = run.as_rule(_dense_chain, method, layers, kinds, index, step, x)
        else:
            x, index = layer(x), index + 1
    return x
