"""Which positions of a call are padding, as its `attention_mask` says."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .loop import Inputs


def mask_position(called: Callable[..., Any]) -> int | None:
    """Where `attention_mask` stands among the positional arguments, if it can."""
    if isinstance(called, torch.ScriptMethod):
        names = [argument.name for argument in called.schema.arguments[1:]]
    else:
        parameters = inspect.signature(called).parameters.values()
        names = [p.name for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD]
    return names.index("attention_mask") if "attention_mask" in names else None


def real_positions(inputs: Inputs, position: int | None) -> Tensor | None:
    """(rows, positions), true for those that count. None if the call has no such mask."""
    args, kwargs = inputs
    mask = args[position] if position is not None and position < len(args) else None
    mask = kwargs.get("attention_mask", mask)
    if any(name.startswith("decoder_") for name in kwargs):  # whose positions the outputs have
        mask = kwargs.get("decoder_attention_mask")
    if not isinstance(mask, Tensor) or mask.dim() != 2:
        return None
    is_added_to_scores = mask.is_floating_point() and not (mask > 0).any()
    return None if is_added_to_scores else mask > 0
