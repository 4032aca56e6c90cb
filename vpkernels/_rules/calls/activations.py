"""Elementwise nonlinearities and softmax."""

from typing import Any

import torch

from ... import functional as vf
from ... import nn as layers
from ..._moments import Moments, var_dtype
from ...functional._activations import clamp
from ...functional._checks import autocast_widens
from ..core.method import Method, NoRule
from ..core.structure import leaves
from ..core.value import Role, Uncertain
from .table import rule


def require_certain(*parameters: Any) -> None:
    if any(isinstance(value, Uncertain) for value in leaves(parameters)):
        raise NoRule("as a parameter")


def _elementwise(name: str, inplace_at: int = 0, aliases: str = "") -> None:
    ours = getattr(vf, name)

    fuses_as = name if name in ("relu", "sigmoid", "tanh") else None

    @rule(f"{name} {aliases}", inplace_at=inplace_at, is_elementwise=True, fuses_as=fuses_as)
    def apply(method: Method, input: Any, *args: Any, **kwargs: Any) -> Uncertain:
        require_certain(args, kwargs)
        out = method.pointwise(lambda x, approx: ours(x, *args, **kwargs, approx=approx), input)
        out.role = Role.EXPONENTIAL if name == "exp" else None
        return out


for _name in ("relu", "relu6", "silu", "selu", "hardswish", "hardsigmoid"):
    _elementwise(_name, inplace_at=1)
for _name in ("tanh", "prelu", "gelu", "softplus", "exp"):
    _elementwise(_name)
_elementwise("sigmoid", aliases="expit")
_elementwise("leaky_relu", inplace_at=2)
_elementwise("elu", inplace_at=2)
_elementwise("hardtanh", inplace_at=3)


@rule("clamp clip", is_elementwise=True)
def _clamp(method: Method, input: Any, min: Any = None, max: Any = None) -> Uncertain:
    if not all(bound is None or isinstance(bound, int | float) for bound in (min, max)):
        raise NoRule("with tensors as bounds")
    return method.pointwise(lambda x, approx: clamp(x, min, max, approx), input)


rule("clamp_min", is_elementwise=True)(lambda method, input, min: _clamp(method, input, min))
rule("clamp_max", is_elementwise=True)(lambda method, input, max: _clamp(method, input, None, max))


@rule("erf", is_elementwise=True)
def _erf(method: Method, input: Uncertain) -> Uncertain:
    raise NoRule("")  # the forward method integrates it, and the adjoint method linearises it


@rule("abs absolute __abs__", is_elementwise=True)
def _abs(method: Method, input: Uncertain) -> Uncertain:
    return method.pointwise(lambda x, approx: vf.leaky_relu(x, -1.0, approx=approx), input)


@rule("glu")
def _glu(method: Method, input: Any, dim: int = -1) -> Uncertain:
    if input.shape[dim] % 2:
        raise ValueError(f"glu needs an even size along axis {dim}, got {tuple(input.shape)}")
    value, gate = input.chunk(2, dim)
    return method.product(value, gate.sigmoid(), None)


@rule(layers.Activation)
def _any_activation(method: Method, layer: layers.Activation, input: Any) -> Any:
    def formula(x: Moments, approx: Any) -> Moments:
        return vf.activation(x, layer.f, order=layer.order)

    return method.pointwise(formula, input) if isinstance(input, Uncertain) else NotImplemented


def _softmax(name: str, log: bool) -> None:
    @rule(name)
    def apply(
        method: Method, input: Any, dim: int | None = None, *rest: Any, **options: Any
    ) -> Any:
        dim = options.get("axis", dim)
        if dim is None:  # torch's own choice
            dim = 0 if len(input.shape) in (0, 1, 3) else 1
        out: Any = method.softmax(input.float() if autocast_widens(input.like) else input, dim, log)
        out.role = None if log else Role.WEIGHTS
        for dtype in (*rest, options.get("dtype")):
            out = out.to(dtype) if isinstance(dtype, torch.dtype) else out
        return out


_softmax("softmax", log=False)
_softmax("log_softmax", log=True)


def class_probabilities(logits: Any, dim: int) -> Any:
    """A softmax that ends a model, and of which only the mean will be read."""
    if isinstance(logits, Uncertain):
        return Uncertain.__torch_function__(class_probabilities, (), (logits, dim))
    return logits.softmax(dim, var_dtype(logits.dtype))


rule(class_probabilities)(lambda method, logits, dim: method.class_probabilities(logits, dim))
