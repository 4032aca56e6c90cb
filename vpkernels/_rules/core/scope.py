"""How a module tells the run in progress on this thread that it is the one being called."""

import threading
from types import MethodType
from typing import Any, Protocol

from torch import nn

OPS = ("add", "sum", "mean", "avg_pool", "interpolate", "matmul", "conv")
"""The affine ops that have a ρ without a weight of the module's own. Part of the stored format."""


class RunInProgress(Protocol):
    """What modules and uncertain values need of the run in progress."""

    scope: "Scope"

    def call_module(self, scope: "Scope", args: tuple, kwargs: dict[str, Any]) -> Any: ...

    def call(self, func: Any, args: tuple, kwargs: dict[str, Any]) -> Any: ...

    def settled(self, output: Any) -> Any: ...


class _Active(threading.local):
    """Each thread's run in progress."""

    def __init__(self) -> None:
        self.run: RunInProgress | None = None


active = _Active()


def settled(output: Any) -> Any:
    """The model's own output, for an `outputs` function of ours that goes on from there."""
    return output if active.run is None else active.run.settled(output)


class Scope:
    """Stands in for a private module's `forward`, at a tenth of the cost of a pair of hooks."""

    def __init__(self, module: nn.Module, path: str) -> None:
        self.module, self.path = module, path
        self.dropout: bool | None = None  # overrides the flag in its calls of dropout functions
        self.unfused: set[int] = set()  # the ids of the weights whose maps gain nothing by waiting
        self.is_ours = any(
            base.__module__.startswith("vpkernels.") for base in type(module).__mro__
        )
        replaced: Any = module.__dict__.get("forward")
        kind = type(module)
        self.is_sequential = replaced is None and all(
            getattr(kind, name, None) is getattr(nn.Sequential, name)
            for name in ("forward", "__iter__")
        )
        self.is_bound = isinstance(replaced, MethodType) and replaced.__self__ is module
        self.replaced = replaced.__func__ if self.is_bound else replaced
        self.op_sites = {op: f"{path}:{op}" for op in OPS}
        self.weight_sites = {
            name: f"{path}.{name}" if path else name
            for name, parameter in module._parameters.items()
            if parameter is not None and parameter.dim() > 1
            if not name.startswith("weight_ih") and name != "weight_log_var"  # joined with another
        }

    def weight_site(self, weight: Any) -> str | None:
        for name, site in self.weight_sites.items():
            if self.module._parameters.get(name) is weight:
                return site
        return None

    def site(self, op: str, weight: Any = None) -> str:
        return self.weight_site(weight) or self.op_sites[op]

    def is_on(self, training: bool) -> bool:
        return training if self.dropout is None else self.dropout

    def run_forward(self, *args: Any, **kwargs: Any) -> Any:
        if self.replaced is not None and not self.is_bound:
            return self.replaced(*args, **kwargs)
        return (self.replaced or type(self.module).forward)(self.module, *args, **kwargs)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        run = active.run
        if run is None:
            raise RuntimeError("call the converted model itself, not one of its submodules")
        outer, run.scope = run.scope, self
        try:
            return run.call_module(self, args, kwargs)
        finally:
            run.scope = outer
