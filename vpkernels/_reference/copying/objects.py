"""`copy.deepcopy`, told beforehand which objects to share or replace."""

import collections
import copy
import functools
import gc
import io
import logging
import socket
import threading
from collections.abc import Callable, Iterator, Mapping
from types import CellType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ..._moments import Moments
from ..._rules import UnsupportedObject

CONTAINERS = (dict, list, set, collections.deque)
_ATOMS = {int, float, bool, str, type(None)}
_HOLDERS = (*CONTAINERS, tuple, frozenset, MethodType, functools.partial, CellType)
_NOT_DATA = (type, ModuleType, logging.Logger, torch.jit.ScriptFunction)
_HANDLES = (io.IOBase, socket.socket, threading.Thread, threading.local)
_OPAQUE = (Tensor, Moments, np.ndarray, torch.jit.ScriptModule, *_NOT_DATA, *_HANDLES)
_GENERATORS = (torch.Generator, np.random.Generator, np.random.RandomState)


def _has_parts(value: Any) -> bool:
    kind = type(value)
    is_instance = kind.__dictoffset__ != 0 or hasattr(kind, "__slots__")
    return not issubclass(kind, _OPAQUE) and (is_instance or issubclass(kind, _HOLDERS))


def reachable(root: Any, enters_functions: bool = False) -> Iterator[Any]:
    """Every object that `root` holds through containers and attributes, and `root` itself."""
    seen, pending = set(), [root]
    while pending:
        value = pending.pop()
        if type(value) in _ATOMS or id(value) in seen:
            continue
        seen.add(id(value))
        yield value
        if type(value) is FunctionType:
            captured = value.__closure__, value.__defaults__, value.__kwdefaults__
            pending += captured if enters_functions else ()
        elif _has_parts(value):
            attributes = vars(value) if type(value).__dictoffset__ else None
            pending += attributes, *gc.get_referents(value)


def deep_copy(root: Any, replace: Callable[[Any], Any], known: Mapping[int, Any] = {}) -> Any:
    """A deep copy in which each tensor, array, Moments and TorchScript module is `replace` of it.

    Locks, files and other objects that cannot be looked into are shared. A function whose closure
    or defaults lead back into `root` is made again, to lead into the copy. `known` has the copies
    of objects that were copied before, by id.
    """
    objects, memo = list(reachable(root)), dict(known)
    owned = {id(x) for x in objects if issubclass(type(x), (*CONTAINERS, nn.Module))} | memo.keys()

    def leads_back(value: Any) -> bool:
        return any(id(x) in owned for x in reachable(value, enters_functions=True))

    functions = [x for x in objects if type(x) is FunctionType and leads_back(x)]
    cells: dict[int, tuple] = {}
    for value in {id(x): x for x in (*objects, *reachable(functions, True))}.values():
        kind = type(value)
        if issubclass(kind, Tensor | np.ndarray | Moments | torch.jit.ScriptModule):
            memo[id(value)] = replace(value)
        elif kind is FunctionType and functions and leads_back(value):
            memo[id(value)] = _with_new_cells(value, cells, leads_back)
        elif not (_has_parts(value) or issubclass(kind, _GENERATORS)):
            memo[id(value)] = value
    try:
        result = copy.deepcopy(root, memo)
        for old, new in cells.values():
            new.cell_contents = copy.deepcopy(old.cell_contents, memo)
        for function in (x for x in reachable(functions, True) if type(x) is FunctionType):
            for name in ("__defaults__", "__kwdefaults__"):
                if (twin := memo.get(id(function), function)) is not function:
                    setattr(twin, name, copy.deepcopy(getattr(function, name), memo))
    except (TypeError, RuntimeError, copy.Error) as cause:
        raise UnsupportedObject(
            "the converter works on copies of the model and of its arguments, but copy.deepcopy "
            f"fails on them ({cause}). Keep that object elsewhere, or give it a __deepcopy__"
        ) from cause
    return result


def _with_new_cells(
    function: FunctionType, cells: dict[int, tuple], leads_back: Callable[[Any], bool]
) -> FunctionType:
    """The function with empty cells for those that lead back. `cells` gets each (old, new) pair."""
    closure = tuple(
        cells.setdefault(id(cell), (cell, CellType()))[1] if leads_back(cell) else cell
        for cell in function.__closure__ or ()
    )
    twin = FunctionType(function.__code__, function.__globals__, None, None, closure)
    return functools.update_wrapper(twin, function)  # type: ignore[return-value]


def cloned(value: Any) -> Any:
    """A `replace` for `deep_copy` that shares nothing but parameters."""
    if isinstance(value, Moments):
        return value.rearrange(Tensor.clone)
    if isinstance(value, Tensor):
        return value if isinstance(value, nn.Parameter) else value.clone()
    return copy.deepcopy(value)


def is_flat(inputs: tuple[tuple, dict[str, Any]]) -> bool:
    """Whether these arguments and keyword arguments are only tensors, Moments and constants."""
    values = *inputs[0], *inputs[1].values()
    return all(type(x) in _ATOMS or isinstance(x, Tensor | Moments) for x in values)
