"""Results that have no gradients say so, or the rest of a loss would give one in silence."""

from collections.abc import Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

from .._compat import is_eager
from .._moments import Moments
from .._reference import Inputs
from .._rules import Unsupported, leaves, map_leaves


class _Refusing(torch.autograd.Function):
    """Makes a result depend on `sources`, through a backward pass that raises."""

    @staticmethod
    def forward(ctx: Any, reason: str, result: Tensor, *sources: Tensor) -> Tensor:
        ctx.reason = reason
        return result.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> NoReturn:
        raise Unsupported(ctx.reason)


def gradient_sources(tensors: Sequence[Tensor], inputs: Inputs) -> list[Tensor]:
    """Those of a model's tensors and of its inputs for which a call now records gradients."""
    if not (torch.is_grad_enabled() and is_eager()):
        return []
    given = [t for x in leaves(inputs) for t in (x if isinstance(x, Moments) else [x])]
    return [tensor for tensor in (*tensors, *given) if tensor.requires_grad]


def without_gradients(output: Any, sources: Sequence[Tensor], reason: str) -> Any:
    """The output, whose floating-point tensors raise for this reason in a backward pass."""

    def refusing(y: Tensor | Moments) -> Any:
        if isinstance(y, Moments):
            return y.rearrange(refusing)
        return _Refusing.apply(reason, y, *sources) if y.is_floating_point() else y

    return map_leaves(refusing, output) if sources else output
