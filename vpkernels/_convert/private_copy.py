"""Private copies of a module tree: the same tensors, but their own flags, hooks and attributes."""

import copy
import functools
import weakref
from collections import OrderedDict
from types import CellType, FunctionType, MethodType
from typing import Any

import torch
from torch import nn

from .._compat import leaving_modes_clean
from ..nn._base import Switchable
from ..nn._gaussian import GaussianWeights
from .intercept.guard import Guard, holds, shared_state
from .intercept.scope import Scope, describe
from .noise.bytecode import cells_of
from .noise.flags import Flag
from .noise.plan import Plan, guessed_plan, has_batch_statistics
from .noise.watcher import Watcher
from .options import Options

_CONTAINERS = (OrderedDict, dict, set)
_PARALLEL = (nn.DataParallel, nn.parallel.DistributedDataParallel)


def _redirected(value: Any, copies: dict[int, nn.Module]) -> Any:
    """References to the original's modules, as in `self.steps = [self.drop, self.run]`."""
    if type(value) in _CONTAINERS and not value:  # most of a module's attributes
        return type(value)()
    if isinstance(value, nn.Module):
        return copies.get(id(value), value)
    if isinstance(value, torch.Generator):
        return value.clone_state()
    if isinstance(value, MethodType) and id(value.__self__) in copies:
        return MethodType(value.__func__, copies[id(value.__self__)])
    if isinstance(value, functools.partial):
        parts = _redirected([value.func, value.args, value.keywords], copies)
        return functools.partial(parts[0], *parts[1], **parts[2])
    if isinstance(value, FunctionType):  # as in `lambda x: self.drop(x)`
        owners = [
            item.__self__ if isinstance(item, MethodType) else item for item in cells_of(value)
        ]
        if any(id(owner) in copies for owner in owners):
            cells = tuple(
                CellType(_redirected(cell.cell_contents, copies)) if id(owner) in copies else cell
                for cell, owner in zip(value.__closure__ or (), owners, strict=True)
            )
            twin = FunctionType(value.__code__, value.__globals__, None, value.__defaults__, cells)
            twin.__kwdefaults__ = value.__kwdefaults__
            return twin
    if type(value) in (list, tuple, set):
        return type(value)([_redirected(item, copies) for item in value])
    if isinstance(value, dict):
        result = copy.copy(value)
        for key, item in value.items():
            result[key] = _redirected(item, copies)
        return result
    return value


def is_scripted(module: nn.Module) -> bool:
    return isinstance(module, torch.jit.ScriptModule)


def unwrapped(net: nn.Module) -> nn.Module:
    if not isinstance(net, nn.Module):
        raise TypeError(f"the model must be a torch.nn.Module, got {type(net).__name__}")
    return getattr(net, "_orig_mod", net)  # the result of torch.compile


def check_modules(net: nn.Module, is_sampled: bool) -> None:
    for path, module in net.named_modules():
        replaced, reason = module.__dict__.get("forward"), None
        if isinstance(replaced, Scope) or hasattr(type(module), "_is_converted"):
            raise TypeError("the model is, or holds, a converted model; use the original instead")
        if isinstance(module, _PARALLEL):
            reason = f"is a {type(module).__name__}; use its .module"
        elif is_scripted(module):
            advice = 'use the Python model, or method="sampling"'
            reason = None if is_sampled else f"is TorchScript, whose calls cannot be seen; {advice}"
        elif replaced is not None and _redirected(replaced, {id(module): nn.Module()}) is replaced:
            reason = "has had its forward replaced by a wrapper, which would run the original"
        if reason:
            raise TypeError(f"{describe(path, module)} {reason}")


def plain_copy(net: nn.Module, shares_scripts: bool = False) -> nn.Module:
    """The model in evaluation, without propagation. TorchScript is shared, or copied whole."""
    copies: dict[int, nn.Module] = {}
    for module in net.modules():
        if is_scripted(module) and id(module) not in copies:
            twin = module if shares_scripts else copy.deepcopy(module).eval()
            copies |= {id(a): b for a, b in zip(module.modules(), twin.modules(), strict=True)}
    python = [module for module in net.modules() if not is_scripted(module)]
    copies |= {id(module): object.__new__(type(module)) for module in python}
    for module in python:
        state = copies[id(module)].__dict__
        state.update(_redirected(module.__dict__, copies), training=False)
        state.pop("_compiled_call_impl", None)
        if isinstance(module, Switchable):
            state["_propagation_on"] = False
    return copies[id(net)]


def hollow_copy(net: nn.Module) -> nn.Module:
    """A copy that a state dict can be tried on."""
    root = plain_copy(net)
    for module in root.modules():
        holders: Any = () if is_scripted(module) else (module._parameters, module._buffers)
        for held in holders:
            for name, tensor in held.items():
                if nn.parameter.is_lazy(tensor):
                    held[name] = copy.deepcopy(tensor)
                elif tensor is not None:
                    hollow = torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
                    held[name] = (
                        nn.Parameter(hollow, False) if held is module._parameters else hollow
                    )
    return root


def train_privately(root: nn.Module) -> None:
    """An overridden train() may freeze parameters, or merge weights in place."""
    if all(type(module).train is nn.Module.train for module in root.modules()):
        root.train()
        return
    aliases = {
        id(p): nn.Parameter(p.detach(), p.requires_grad)
        for p in root.parameters()
        if type(p) is nn.Parameter
    }
    for module in root.modules():
        for name, parameter in () if is_scripted(module) else list(module._parameters.items()):
            module._parameters[name] = aliases.get(id(parameter), parameter)
    guard = Guard(shared_state(root))

    def train() -> None:
        with Watcher(guard):
            root.train()

    leaving_modes_clean(train, lambda: guard.restore(keeps_parameters=True))


def first_plan(net: nn.Module, options: Options) -> Plan:
    trained = plain_copy(net)
    train_privately(trained)
    return guessed_plan(net, {p for p, m in trained.named_modules() if m.training}, options)


class PrivateCopy:
    """A copy whose noise follows a plan, and whose modules report to the run that calls them."""

    def __init__(self, net: nn.Module, plan: Plan, is_lasting: bool = False) -> None:
        self.root, self.is_lasting = plain_copy(net, shares_scripts=is_lasting), is_lasting
        if plan.calls_train:
            train_privately(self.root)
        self.scopes: list[Scope] = []
        for path, module in self.root.named_modules():
            if isinstance(module, GaussianWeights):
                module._weights_are_drawn = True
            if not is_scripted(module):
                module.forward = scope = Scope(module, path, None)
                self.scopes.append(scope)
        self.scope = Scope(nn.Module(), "", None) if is_scripted(self.root) else self.scopes[0]
        self.state = shared_state(self.root)
        self.follow(plan)
        self.kept: weakref.WeakKeyDictionary = weakref.WeakKeyDictionary()  # see Overlay

    def follow(self, plan: Plan) -> None:
        self.plan, guard = plan, Guard(self.state)
        for tensor in plan.written if self.is_lasting else ():  # it gets its own, to keep state in
            guard.before_write(tensor)
        guard.restore()
        self.state = [(place, t) for place, t in self.state if holds(*place, t)]
        for path, module in self.root.named_modules():
            is_on = plan.flags.get(path) is Flag.ON
            if is_on and has_batch_statistics(module) and not is_scripted(module):
                module._buffers.update(
                    {k: b if b is None else b.clone() for k, b in module._buffers.items()}
                )
            if not (is_scripted(module) and self.is_lasting):
                module.training = is_on
        for scope in self.scopes:
            is_forced = plan.flags[scope.path] is Flag.FORCE_DROPOUT
            scope.training = scope.module.training
            scope.dropout = False if scope.path in plan.muted else True if is_forced else None


class Snapshot:
    """The attributes of a tree's modules. Comparing them is one call, by identity first."""

    def __init__(self, root: nn.Module) -> None:
        self.live: list[Any] = [m.__dict__ for m in root.modules() if not is_scripted(m)]
        self.module_count = len(self.live)
        for state in self.live[: self.module_count]:
            self.live += [
                value
                for name, value in state.items()
                if isinstance(value, dict | list)
                and (value or "hooks" not in name or "_forward" in name)
            ]
            self.live += [vars(state["config"])] if hasattr(state.get("config"), "__dict__") else []
        self.then = [copy.copy(holder) for holder in self.live]

    def is_current(self) -> bool:
        try:
            return self.live == self.then
        except (RuntimeError, ValueError, TypeError):  # two arrays that are not the same one
            return False

    def differs_beyond_flags(self) -> bool:
        if self.is_current():
            return False
        for live, then in zip(self.live[: self.module_count], self.then, strict=False):
            then["training"] = live["training"]
        return not self.is_current()

    def restore(self) -> None:
        for live, then in zip(self.live, self.then, strict=True) if not self.is_current() else ():
            if isinstance(live, list):
                live[:] = then
            else:
                for key in live.keys() - then.keys():
                    del live[key]
                live.update(then)
