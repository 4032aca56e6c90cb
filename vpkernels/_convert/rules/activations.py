"""Elementwise nonlinearities and softmax."""

from typing import Any

import torch

from ... import functional as vf
from ... import nn as layers
from ..._moments import Moments
from ...functional._softmax import softmax_through
from ..scope import active
from .moves import converted
from .table import NoRule, rule


def _elementwise(name: str, inplace_at: int = 0, aliases: str = "") -> None:
    ours = getattr(vf, name)

    @rule(f"{name} {aliases}", inplace_at=inplace_at)
    def apply(input: Any, *args: Any, **kwargs: Any) -> Moments:
        if any(isinstance(value, Moments) for value in (*args, *kwargs.values())):
            raise NoRule("as a parameter")
        run = active.run
        return run.activate(lambda x: ours(x, *args, **kwargs, approx=run.approx), input)


for _name in ("relu", "relu6", "silu", "selu", "hardswish", "hardsigmoid"):
    _elementwise(_name, inplace_at=1)
for _name in ("tanh", "prelu", "gelu", "softplus", "exp"):
    _elementwise(_name)
_elementwise("sigmoid", aliases="expit")
_elementwise("leaky_relu", inplace_at=2)
_elementwise("elu", inplace_at=2)
_elementwise("hardtanh", inplace_at=3)


@rule("clamp clip")
def _clamp(input: Any, min: Any = None, max: Any = None) -> Moments:
    if not all(bound is None or isinstance(bound, int | float) for bound in (min, max)):
        raise NoRule("with tensors as bounds")
    approx = active.run.approx

    def clamped(x: Moments) -> Moments:
        if max is None:
            return vf.relu(x - min, approx=approx) + min
        if min is None:
            return max - vf.relu(max - x, approx=approx)
        return vf.hardtanh(x, min, max, approx=approx)

    return active.run.activate(clamped, input)


rule("clamp_min")(lambda input, min: _clamp(input, min))
rule("clamp_max")(lambda input, max: _clamp(input, None, max))


@rule("abs absolute __abs__")
def _abs(input: Moments) -> Moments:
    return active.run.activate(lambda x: vf.leaky_relu(x, -1.0, approx=active.run.approx), input)


@rule(layers.Activation)
def _any_activation(layer: layers.Activation, input: Any) -> Any:
    if not isinstance(input, Moments):
        return layer.f(input)
    return active.run.activate(lambda x: vf.activation(x, layer.f, order=layer.order), input)


def _softmax(name: str, log: bool) -> None:
    def squash(x: Moments, approx: Any) -> Moments:
        return active.run.activate(
            lambda y: (vf.softplus if log else vf.sigmoid)(y, approx=approx), x
        )

    @rule(name)
    def apply(input: Moments, dim: int | None = None, *rest: Any, **options: Any) -> Moments:
        dim = options.get("axis", dim)
        if dim is None:  # torch's own choice
            dim = 0 if len(input.shape) in (0, 1, 3) else 1
        active.run.saw_softmax = True
        out = softmax_through(input, dim, active.run.approx, log, squash)
        for dtype in (*rest, options.get("dtype")):
            if isinstance(dtype, torch.dtype):
                out = converted(out, out.mean.to(dtype))
        return out


_softmax("softmax", log=False)
_softmax("log_softmax", log=True)
