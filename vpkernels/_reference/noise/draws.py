"""Telling one random draw from another, and what its mean is."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..loop import DROPOUT_FUNCTIONS

aten = torch.ops.aten
_WITH_DROPOUT = {*DROPOUT_FUNCTIONS, F.scaled_dot_product_attention, F.multi_head_attention_forward}


class Draw(NamedTuple):
    """A call of a random op, as it can be recognised in another run."""

    path: str  # of the module that makes it
    distribution: tuple
    count: int  # type: ignore[assignment]  # how many like it that module has made, with this one
    has_mean: bool  # whether putting its mean in its place takes its noise out


def distribution_of(op: Any, args: tuple) -> tuple:
    """What a draw's distribution depends on, other than the values that it is applied to."""
    numbers = [a for a in args if isinstance(a, float)]
    if op.overloadpacket in (aten.bernoulli, aten.bernoulli_) and not numbers:
        chances = args[op.overloadpacket is aten.bernoulli_ :][:1]
        numbers = [round(c.float().mean().item(), 2) for c in chances if isinstance(c, Tensor)]
    return str(op), *numbers


def mean_in_place_of(op: Any, args: tuple, function: Any) -> Callable[[Any], Any] | None:
    """A function from the op's result to its mean, or None if that would not take the noise out.

    `function` is the torch function within which the op runs.
    """
    if function in _WITH_DROPOUT:  # a quiet run switches those off, so no op of theirs draws
        return lambda result: result
    packet = op.overloadpacket
    if args and isinstance(args[0], Tensor) and not args[0].is_floating_point():
        return None
    if packet in (aten.randn, aten.randn_like):
        return Tensor.zero_
    if packet is aten.normal or (packet is aten.bernoulli and len(args) == 1):
        mean = args[0]
    elif packet in (aten.normal_, aten.bernoulli, aten.bernoulli_):
        mean = args[1] if len(args) > 1 else 0.0 if packet is aten.normal_ else 0.5
    else:
        return None
    return lambda result: result.zero_().add_(mean)
