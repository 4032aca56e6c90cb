"""Private copies of a module tree: the same parameters and buffers, their own flags and hooks."""

import copy
import functools
from collections.abc import Mapping
from types import CellType, FunctionType, MethodType
from typing import Any

import torch
from torch import nn

from ..nn._base import Switchable
from ..nn._gaussian import GaussianWeights
from .rules.table import module_rules
from .scope import Scope, describe
from .training_flags import Flag, flag_for

_SHARED = ("_parameters", "_buffers")
_REFUSED = {
    torch.jit.ScriptModule: "is TorchScript, whose calls cannot be seen; use the Python model",
    nn.DataParallel: "is a DataParallel; use its .module",
    nn.parallel.DistributedDataParallel: "is a DistributedDataParallel; use its .module",
}


def _redirected(value: Any, copies: dict[int, nn.Module]) -> Any:
    """References to the original's modules, as in `self.steps = [self.drop, self.run]`."""
    if isinstance(value, nn.Module):
        return copies.get(id(value), value)
    if isinstance(value, MethodType) and id(value.__self__) in copies:
        return MethodType(value.__func__, copies[id(value.__self__)])
    if isinstance(value, functools.partial):
        parts = _redirected([value.func, value.args, value.keywords], copies)
        return functools.partial(parts[0], *parts[1], **parts[2])
    if isinstance(value, FunctionType) and value.__closure__:  # as in `lambda x: self.drop(x)`
        held = [cell.cell_contents for cell in value.__closure__]
        if any(id(item) in copies for item in held):
            cells = tuple(CellType(copies.get(id(item), item)) for item in held)
            twin = FunctionType(value.__code__, value.__globals__, None, value.__defaults__, cells)
            twin.__kwdefaults__ = value.__kwdefaults__
            return twin
    if type(value) in (list, tuple, set):
        return type(value)(_redirected(item, copies) for item in value)
    if isinstance(value, dict):
        result = copy.copy(value)
        result.update({key: _redirected(item, copies) for key, item in value.items()})
        return result
    return value


def shadow(net: nn.Module) -> nn.Module:
    """A copy that is the plain model in evaluation: every flag off, and no propagation."""
    if not isinstance(net, nn.Module):
        raise TypeError(f"the model must be a torch.nn.Module, got {type(net).__name__}")
    net = getattr(net, "_orig_mod", net)  # the result of torch.compile
    copies: dict[int, nn.Module] = {id(m): object.__new__(type(m)) for m in _checked_modules(net)}
    for module in net.modules():
        state = copies[id(module)].__dict__
        for name, value in module.__dict__.items():
            if name != "_compiled_call_impl":
                state[name] = value if name in _SHARED else _redirected(value, copies)
        state["training"] = False
        if isinstance(module, Switchable):
            state["_propagation_on"] = False
    return copies[id(net)]


def _checked_modules(net: nn.Module) -> list[nn.Module]:
    for path, module in net.named_modules():
        reason = next((why for kind, why in _REFUSED.items() if isinstance(module, kind)), None)
        replaced = module.__dict__.get("forward")
        if isinstance(replaced, Scope):
            raise TypeError("the model is, or holds, a converted model; use the original instead")
        if not reason and replaced is not None and not isinstance(replaced, MethodType):
            reason = (
                "has had its forward replaced by a wrapper, which would run the original module"
            )
        if reason:
            raise TypeError(f"{describe(path, module)} {reason}")
    return list(net.modules())


def resolve_flags(net: nn.Module, training: Mapping[str, bool] | None) -> dict[str, Flag]:
    modules, chosen = dict(net.named_modules()), dict(training or {})
    if unknown := [path for path in chosen if path not in modules]:
        raise ValueError(f"training names modules that the model does not have: {unknown}")
    flags = {}
    for path, module in modules.items():
        if path in chosen:
            flags[path] = Flag.ON if chosen[path] else Flag.OFF
        elif type(module) in module_rules:
            flags[path] = Flag.ON
        else:
            flags[path] = flag_for(module)
    if unclear := [path for path, flag in flags.items() if flag is Flag.AMBIGUOUS]:
        raise ValueError(
            f"{describe(unclear[0], modules[unclear[0]])} uses self.training both for noise and "
            "for something else, so neither setting is sure to give the dropout of training on "
            f"the path of evaluation. Say which you want: training={dict.fromkeys(unclear, True)} "
            "runs the training branches, False the evaluation branches"
        )
    # A flag that is passed on may reach a dropout call in any module below.
    for path, module in modules.items():
        if flags[path] is Flag.FORCE_DROPOUT:
            for inner, _ in module.named_modules(prefix=path):
                if flags.get(inner) is Flag.OFF and inner not in chosen:
                    flags[inner] = Flag.FORCE_DROPOUT
    return flags


def noisy_shadow(net: nn.Module, flags: Mapping[str, Flag]) -> nn.Module:
    """A copy whose noise is on, and whose modules report to the run that is calling them."""
    root = shadow(net)
    for path, module in root.named_modules():
        module.training = flags[path] is Flag.ON
        if isinstance(module, GaussianWeights):
            module._weights_are_drawn = True
        module.forward = Scope(module, path, forces_dropout=flags[path] is Flag.FORCE_DROPOUT)
    return root
