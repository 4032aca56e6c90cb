"""Finding and replacing values inside arguments and outputs."""

import copy
import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.distributions import Distribution

from ..._compat import pytree
from ..._moments import Moments
from .errors import UnsupportedObject
from .value import Uncertain

_ATOMS = (int, float, bool, str, slice, type(None), type(...), torch.dtype, torch.device)


def map_leaves(
    change: Callable[[Any], Any], value: Any, other: Callable[[Any], Any] | None = None
) -> Any:
    """Applies `change` to the tensors inside any container or dataclass. A Moments is one leaf.

    `other`, if it is given, is applied to the leaves that are not tensors.
    """
    kind = type(value)
    if kind is tuple or kind is list:
        return kind([map_leaves(change, item, other) for item in value])
    if kind is dict:
        return {key: map_leaves(change, item, other) for key, item in value.items()}
    if kind in _ATOMS:
        return value if other is None else other(value)
    if isinstance(value, (Tensor, Moments, Uncertain)):
        return change(value)
    if not pytree.tree_is_leaf(value):
        return pytree.tree_map(
            lambda item: map_leaves(change, item, other), value, is_leaf=lambda x: x is not value
        )
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        result = copy.copy(value)
        for field in dataclasses.fields(value):
            part = map_leaves(change, getattr(value, field.name), other)
            object.__setattr__(result, field.name, part)
        return result
    return value if other is None else other(value)


def leaves(value: Any) -> list[Any]:
    found: list[Any] = []

    def note(leaf: Any) -> Any:
        found.append(leaf)
        return leaf

    map_leaves(note, value)
    return found


def moments_in(value: Any) -> list[Moments]:
    return [leaf for leaf in leaves(value) if isinstance(leaf, Moments)]


def logits_in(output: Any) -> list[Any]:
    """The floating-point tensors of a classifier's output, or of its part named `logits`."""
    named = output.get("logits") if isinstance(output, Mapping) else getattr(output, "logits", None)
    found = leaves(output if named is None else named)
    return [y for y in found if isinstance(y, Moments) or y.is_floating_point()]


def _cannot_hold_moments(value: object) -> str:
    return (
        f"the model returns a {type(value).__name__} that holds random values but cannot hold "
        "their moments. Choose tensors from it with vp.convert(net, outputs=...)"
    )


class Withheld:
    """Stands in an output for an object that cannot hold moments, such as a cache of keys."""

    def __init__(self, value: object) -> None:
        self._message = _cannot_hold_moments(value)

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(name) if name.startswith("_") else UnsupportedObject(self._message)


def withheld_objects(output: Any, is_random: Callable[[Any], bool]) -> Any:
    """The output without the objects in it that hold random values.

    Beside tensors such an object may never be read, so it refuses only when it is used.
    """

    def checked(value: Any) -> Any:
        if type(value) in _ATOMS or not is_random(value):
            return value
        if isinstance(value, Distribution) or not leaves(output):
            raise UnsupportedObject(_cannot_hold_moments(value))
        return Withheld(value)

    return map_leaves(lambda y: y, output, checked)
