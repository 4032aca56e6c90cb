"""Finding and replacing values inside arguments and outputs."""

import copy
import dataclasses
from collections.abc import Callable
from typing import Any

from torch import Tensor

from ..._compat import pytree
from ..._moments import Moments
from .value import Uncertain

_ATOMS = (int, float, bool, str, slice, type(None), type(...))


def map_leaves(change: Callable[[Any], Any], value: Any) -> Any:
    """Apply `change` inside any container or dataclass. A Moments is one leaf."""
    kind = type(value)
    if kind is tuple or kind is list:
        return kind([map_leaves(change, item) for item in value])
    if kind is dict:
        return {key: map_leaves(change, item) for key, item in value.items()}
    if kind in _ATOMS:
        return value
    if isinstance(value, (Tensor, Moments, Uncertain)):
        return change(value)
    if not pytree.tree_is_leaf(value):
        return pytree.tree_map(
            lambda item: map_leaves(change, item), value, is_leaf=lambda item: item is not value
        )
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        result = copy.copy(value)
        for field in dataclasses.fields(value):
            object.__setattr__(result, field.name, map_leaves(change, getattr(value, field.name)))
        return result
    return value


def leaves(value: Any) -> list[Any]:
    found: list[Any] = []

    def note(leaf: Any) -> Any:
        found.append(leaf)
        return leaf

    map_leaves(note, value)
    return found


def moments_in(value: Any) -> list[Moments]:
    return [leaf for leaf in leaves(value) if isinstance(leaf, Moments)]
