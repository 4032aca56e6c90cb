"""Mends faults in how Dynamo treats objects that have a `__torch_function__`, as Moments do.

Such an object may be the input of a graph, so no code of ours need run before Dynamo meets it.
Importing Dynamo takes seconds, so the patches wait until something else has done that.
"""

import functools
import importlib.util
import operator
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

import torch.nn.functional as F
from torch import Tensor

_DYNAMO = "torch._dynamo"


def _mend_matmul() -> None:
    """For `value @ tensor` Dynamo swaps the operands and then, lacking this entry, calls the
    unreflected matmul: silently the wrong product if both are square."""
    from torch._dynamo.variables import builtin

    for op in (operator.matmul, operator.imatmul):
        builtin.BUILTIN_TO_TENSOR_RFN_MAP[op] = Tensor.__rmatmul__


def _mend_tuples() -> None:
    """Dynamo finds such objects in `torch.cat([a, b])`, but not in `torch.cat((a, b))`."""
    from torch._dynamo import variables
    from torch._dynamo.variables import torch_function

    flatten = torch_function._flatten_vts

    def also_in_tuples(arguments: Any) -> list:
        found = flatten(arguments)
        items = [x for own in found if isinstance(own, variables.TupleVariable) for x in own.items]
        return found + [x for x in items if isinstance(x, variables.UserDefinedObjectVariable)]

    torch_function._flatten_vts = also_in_tuples  # type: ignore[assignment]


def _mend_activations() -> None:
    """These take such objects in eager mode, but torch does not list them."""
    from torch._dynamo.variables import torch as functions

    listed, unlisted = (
        functions.get_overridable_functions,
        {F.hardswish, F.hardsigmoid, F.sigmoid, F.tanh},
    )
    functions.get_overridable_functions = functools.cache(lambda: listed() | unlisted)


def _mend() -> None:
    _mend_matmul()
    _mend_tuples()
    _mend_activations()


class _AfterImportOfDynamo:
    """A finder of modules that finds Dynamo as usual, and mends it once it has been loaded."""

    is_finding = False

    def find_spec(self, name: str, path: object, target: object = None) -> ModuleSpec | None:
        if name != _DYNAMO or self.is_finding:
            return None
        self.is_finding = True
        try:
            spec: Any = importlib.util.find_spec(name)
        finally:
            self.is_finding = False
        load = spec.loader.exec_module

        def load_and_mend(module: ModuleType) -> None:
            load(module)
            if module.__name__ == _DYNAMO:  # an archive has one loader for all of its modules
                _mend()

        spec.loader.exec_module = load_and_mend
        return spec


def mend_dynamo() -> None:
    """Now if it has been imported, and otherwise when it is."""
    if _DYNAMO in sys.modules:
        _mend()
    else:
        sys.meta_path.insert(0, _AfterImportOfDynamo())
