"""What the spot check knows of a call: which computation it is, and whether it is evidence."""

import enum
from collections.abc import Hashable, Iterator, Mapping
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from .._compat import autocast_dtypes, is_any_autocast_enabled
from .._moments import Moments
from .._reference import Inputs, all_tensors_in
from .._rules import Options
from .measure import Halves
from .targets import Target

_HASHED_ROWS = 64
_CONSTANTS = {bool, int, float, str, type(None)}


def _identity_of(value: Any) -> Hashable:
    if type(value) is Tensor and (rank := value.dim()):  # the usual case, which must be quick
        return False, rank, value.dtype
    if isinstance(value, Tensor | Moments):
        mean = value.mean if isinstance(value, Moments) else value
        is_number = mean.dim() == 0 and mean.is_cpu and not mean.requires_grad
        return mean.item() if is_number else (type(value) is Moments, mean.dim(), mean.dtype)
    if type(value) in _CONSTANTS:
        return value
    if isinstance(value, Mapping):
        return tuple((name, _identity_of(item)) for name, item in value.items())
    if isinstance(value, list | tuple):
        return tuple(map(_identity_of, value))
    return value if isinstance(value, enum.Enum) else type(value).__name__


def identity_of(inputs: Inputs) -> Hashable:
    """What chooses the computation, besides the weights: numbers, flags, ranks and precisions."""
    args, kwargs = inputs
    casts = autocast_dtypes() if is_any_autocast_enabled() else None
    return casts, *map(_identity_of, args), *[(k, _identity_of(v)) for k, v in kwargs.items()]


def different_rows(inputs: Inputs, axis: int) -> set[int]:
    """A hash of each different row of the inputs. Rows that are all alike count as none."""
    tensors = [t.detach() for t in all_tensors_in(inputs) if t.layout == torch.strided]
    batched = [t.movedim(axis, 0) for t in tensors if t.dim() > max(axis, 1) and t.numel()]
    count = len(batched[0]) if batched else 1
    parts = [t for t in batched if len(t) == count] or [t[None] for t in tensors]
    arrays = [part[:_HASHED_ROWS].cpu().double().numpy() for part in parts]
    rows = {hash(tuple(a[i].tobytes() for a in arrays)) for i in range(min(count, _HASHED_ROWS))}
    is_filled = any(a.size > 1 for a in arrays) and all(len(np.unique(a)) <= 1 for a in arrays)
    return set() if is_filled or len(rows) == 1 < count else rows


class CheckedCall(Protocol):
    """One call of a converted model, as the spot check can try it. Results are lists of outputs."""

    inputs: Inputs
    target: Target

    def estimate(self, options: Options) -> list[Moments]:
        """Runs it again, with these options."""

    def halves(self, seed: int, by_the_loop: bool) -> Iterator[list[Halves]]:
        """Of 16 draws of MC dropout, then 32, 64 and so on."""

    def two_draws(self, seed: int) -> list[Moments]: ...

    def column_axes(self, outputs: list[Moments]) -> list[int | None]: ...
