"""A private copy of a model, and the models of which none can be made."""

import copy
import inspect
from collections.abc import Callable
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, nn

from ..._compat import before_compiling
from ..._rules import Scope, UnsupportedObject, describe
from ...nn._base import HasRho, propagate
from .objects import deep_copy

_WRAPPERS = ("DataParallel", "DistributedDataParallel", "FullyShardedDataParallel", "FSDPModule")


def is_scripted(module: nn.Module) -> bool:
    return isinstance(module, torch.jit.ScriptModule)


def module_and_entry(net: Any) -> tuple[nn.Module, str]:
    """The user's module, without `torch.compile`'s wrapper, and the name of its method to call."""
    if isinstance(net, nn.Module):
        return before_compiling(net), "forward"
    module = getattr(net, "__self__", None)
    if isinstance(module, nn.Module):
        if net in (module.__call__, module.forward):
            return module_and_entry(module)
        for name in dir(type(module)):  # a decorator may have given it another __name__
            if inspect.getattr_static(module, name, None) is getattr(net, "__func__", net):
                return module, name
    raise TypeError(
        "the model must be a torch.nn.Module, or a method of one such as net.predict, got "
        f"{type(net).__name__}"
    )


def check_modules(net: nn.Module) -> None:
    """Refuses a model that is converted already, is lazy, or is spread over several devices."""
    for path, module in net.named_modules():
        if isinstance(vars(module).get("forward"), Scope) or hasattr(module, "_is_converted"):
            raise TypeError("the model is, or holds, a converted model; use the original instead")
        if any(map(nn.parameter.is_lazy, (*module.parameters(False), *module.buffers(False)))):
            raise UnsupportedObject(
                f"{describe(path, module)} is lazy, and has not run yet. Call the model once "
                "before you convert it, and remove any lazy module that it never calls"
            )
        if any(base.__name__ in _WRAPPERS for base in type(module).__mro__):
            raise UnsupportedObject(
                f"{describe(path, module)} is replicated or sharded. Convert the model before "
                "wrapping or sharding it, or use its .module"
            )


class _Uncompiled(nn.Module):
    """What the wrapper of `torch.compile` becomes in a copy, whose calls must be seen."""

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self._modules["_orig_mod"](*args, **kwargs)  # type: ignore[misc]

    def __getattr__(self, name: str) -> Any:
        inner = vars(self).get("_modules", {}).get("_orig_mod")
        return inner if name == "_orig_mod" else getattr(inner, name)


def _unwrap_in_place(twin: nn.Module) -> None:
    if (inner := before_compiling(twin)) is not twin:
        object.__setattr__(twin, "__class__", _Uncompiled)
        vars(twin).clear()
        nn.Module.__init__(twin)
        twin._modules["_orig_mod"] = inner


class ModelCopy:
    """A deep copy of a model in evaluation mode, in which `vp.nn` layers behave as torch's do.

    `root` is the copy, and `select` the user's `outputs` function, whose closure follows it.
    `replace` says what stands for each tensor, as for `deep_copy`. By default they are shared.
    `entry` names the method that a call goes to.
    """

    def __init__(
        self,
        net: nn.Module,
        select: Callable[[Any], Any] | None = None,
        replace: Callable[[Any], Any] = lambda value: value,
        entry: str = "forward",
    ) -> None:
        self.entry = entry
        self.root, self.select = deep_copy((net, select), replace)
        self.modules: dict[str, nn.Module] = dict(self.root.named_modules())
        self.twins: dict[int, nn.Module] = {}  # by the original's id
        for path, original in net.named_modules():
            twin = self.twins[id(original)] = self.modules[path]
            if twin is original and is_scripted(original):
                continue
            forward = vars(original).get("forward")
            if not is_scripted(original) and (
                twin is original or (forward is not None and vars(twin)["forward"] is forward)
            ):
                raise UnsupportedObject(
                    f"{describe(path, original)} has a __deepcopy__ or a replaced forward by which "
                    "its copy would run the original. Convert the model without that"
                )
            _unwrap_in_place(twin)
            twin.training = False
            if isinstance(twin, HasRho):
                twin.allow_shared_noise()
        propagate(self.root, False)
        self._unwrap_compiled_functions(net, replace)

    def _unwrap_compiled_functions(self, net: nn.Module, replace: Callable[[Any], Any]) -> None:
        for module in net.modules():
            attributes = vars(self.twins[id(module)])
            for name, value in vars(module).items():
                plain = before_compiling(value) if type(value) is FunctionType else value
                if plain is not value and name in attributes:
                    attributes[name] = deep_copy(plain, replace, self.twins)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        called = self.root if self.entry == "forward" else getattr(self.root, self.entry)
        output = called(*args, **kwargs)
        return output if self.select is None else self.select(output)


def with_own_scripts(value: Any) -> Any:
    """A `replace` that shares tensors. TorchScript cannot share them, so it is copied whole."""
    return copy.deepcopy(value) if is_scripted(value) else value


def hollow(value: Any) -> Any:
    """A `replace` that gives a model on which a state dict can be tried without harm."""
    if not isinstance(value, Tensor) or nn.parameter.is_lazy(value):
        return copy.deepcopy(value)
    empty = torch.empty(value.shape, dtype=value.dtype, device="meta")
    return nn.Parameter(empty, False) if isinstance(value, nn.Parameter) else empty
