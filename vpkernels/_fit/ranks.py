"""Combining results over the processes of torch.distributed."""

import contextlib
import contextvars
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

_is_alone = contextvars.ContextVar("is_alone", default=False)


@contextlib.contextmanager
def alone() -> Iterator[None]:
    """Within it no collective runs, so each rank may do different work without a hang."""
    token = _is_alone.set(True)
    try:
        yield
    finally:
        _is_alone.reset(token)


def from_every_rank(value: Any) -> list[Any]:
    if _is_alone.get() or not (dist.is_available() and dist.is_initialized()):
        return [value]
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def summed(values: Tensor) -> Tensor:
    """Over the ranks, on the host."""
    return torch.stack(from_every_rank(values.detach().cpu())).sum(0)
