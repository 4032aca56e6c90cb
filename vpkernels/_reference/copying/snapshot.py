"""Noticing and undoing changes to an object's attributes and containers."""

import copy
from typing import Any

import numpy as np
from torch import Tensor, nn

from .objects import CONTAINERS, reachable


class Snapshot:
    """The present contents of every container that `root` holds, attributes included.

    Tensors count by identity, so that a comparison is one quick call. So do NumPy's arrays, unless
    `has_arrays` is set.
    """

    def __init__(self, root: Any, has_arrays: bool = True) -> None:
        objects = list(reachable(root))
        modules = [vars(x) for x in objects if issubclass(type(x), nn.Module)]
        # Most of a module's containers are for hooks that no forward pass calls.
        skipped = {id(state) for state in modules} | {
            id(value)
            for state in modules
            for name, value in state.items()
            if name.startswith("_") and "hooks" in name and "_forward" not in name
        }
        others = [x for x in objects if issubclass(type(x), CONTAINERS) and id(x) not in skipped]
        self.live: list[Any] = [*modules, *others]
        self.tensors = [x for x in objects if issubclass(type(x), Tensor)]
        self.arrays = [x for x in objects if has_arrays and type(x) is np.ndarray]
        self.module_count = len(modules)
        self.retake()

    def retake(self) -> None:
        self.then = [dict(x) if isinstance(x, dict) else copy.copy(x) for x in self.live]
        # `==` would take another tensor of one element for the same, if it had the same value.
        self.scalars = [
            (live, key, value)
            for live in self.live
            if isinstance(live, dict | list)
            for key, value in (live.items() if isinstance(live, dict) else enumerate(live))
            if issubclass(type(value), Tensor) and not nn.parameter.is_lazy(value)
            if value.numel() == 1 and value.is_floating_point()
        ]
        self.contents = [array.copy() for array in self.arrays]

    def _changed_arrays(self) -> list[tuple[np.ndarray, np.ndarray]]:
        pairs = zip(self.arrays, self.contents, strict=True)
        return [(live, then) for live, then in pairs if live.tobytes() != then.tobytes()]

    def is_current(self) -> bool:
        try:
            if self.scalars and any(live[key] is not value for live, key, value in self.scalars):
                return False
            return self.live == self.then and not (self.arrays and self._changed_arrays())
        except (RuntimeError, ValueError, TypeError, LookupError):  # as from == of two tensors
            return False

    def differs_beyond_flags(self) -> bool:
        """Whether anything has changed other than the modules' `training`."""
        if self.is_current():
            return False
        for live, then in zip(self.live[: self.module_count], self.then, strict=False):
            if "training" in then:
                then["training"] = live["training"]
        return not self.is_current()

    def restore(self) -> None:
        for array, contents in self._changed_arrays():
            array[...] = contents
        for live, then in zip(self.live, self.then, strict=True):
            if isinstance(live, dict):  # never empty meanwhile, since it may be an object's state
                for key in live.keys() - then.keys():
                    del live[key]
                for key, value in then.items():
                    live[key] = value
            else:
                live.clear()
                live.update(then) if isinstance(live, set) else live.extend(then)
