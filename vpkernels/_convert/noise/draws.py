"""Single draws from a private copy of a model, by plain torch."""

import contextlib
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ..._compat import leaving_modes_clean
from ..._moments import Moments
from ...functional._checks import pair
from ..intercept.guard import Guard
from ..intercept.scope import Scope, active
from ..intercept.structure import map_leaves
from ..method import Observer
from ..options import Options
from ..private_copy import PrivateCopy, Snapshot
from ..rules.noise import DROPOUT_FUNCTIONS
from .parameters import gaussian_parameters, posteriors
from .plan import Plan
from .watcher import Watcher


def drawn(value: Moments) -> Tensor:
    mean, var = pair(value)
    return (mean + var.sqrt() * torch.randn(var.shape, dtype=var.dtype, device=var.device)).to(
        mean.dtype
    )


def copied(value: Any) -> Any:
    """For a model that is called repeatedly and may change its input in place."""
    clones: dict[int, Tensor] = {}
    return map_leaves(
        lambda x: clones.setdefault(id(x), x.clone()) if isinstance(x, Tensor) else x, value
    )


def _replaced(args: tuple, kwargs: dict[str, Any], at: int, name: str, value: Any) -> tuple:
    if len(args) > at:
        return (*args[:at], value, *args[at + 1 :]), kwargs
    return args, {**kwargs, name: value}


def _sampled(value: Any) -> Any:
    if not isinstance(value, Moments):
        return value
    if value.var.any():
        raise TypeError(
            "the model propagates noise through vp.functional, which cannot be sampled; use vp.nn "
            "layers or torch's functions for its noise"
        )
    return value.mean


class Drawer(TorchFunctionMode):
    """It is a mode only where dropout calls must be switched on or off."""

    def __init__(self, net: nn.Module, plan: Plan, options: Options) -> None:
        super().__init__()
        self.copy, self.select = PrivateCopy(net, plan), options.outputs
        self.scope, self.start = self.copy.scope, Snapshot(self.copy.root)
        self.gaussians = gaussian_parameters(self.copy.root, options.weight_var)
        self.is_mode = any(scope.dropout is not None for scope in self.copy.scopes)
        self.guard = Guard(self.copy.state)
        self.watcher = Watcher(self.guard) if plan.written else None
        self.observer: Observer | None = None

    def __torch_function__(
        self, func: Any, types: Any, args: tuple = (), kwargs: Any = None
    ) -> Any:
        return self.call(func, args, kwargs or {})

    def call(self, func: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
        if self.scope.dropout is not None and func in DROPOUT_FUNCTIONS:
            name = "train" if "train" in kwargs else "training"
            args, kwargs = _replaced(args, kwargs, 2, name, self.scope.dropout)
        elif self.scope.dropout is False and func is F.scaled_dot_product_attention:
            args, kwargs = _replaced(args, kwargs, 4, "dropout_p", 0.0)
        elif self.scope.dropout is False and func is F.multi_head_attention_forward:
            args, kwargs = _replaced(args, kwargs, 10, "dropout_p", 0.0)
        return func(*args, **kwargs)

    def call_module(self, scope: Scope, args: tuple, kwargs: dict[str, Any]) -> Any:
        output = scope.run_forward(*args, **kwargs)
        if self.observer is not None:
            self.observer(scope.path, output)
        return output

    def run(
        self, args: tuple, kwargs: dict[str, Any], then: Callable[[Any], Any] | None = None
    ) -> Any:
        outer = active.run

        def call() -> Any:
            active.run = self
            with torch.no_grad():
                with (
                    self.watcher or contextlib.nullcontext(),
                    self if self.is_mode else contextlib.nullcontext(),
                ):
                    output = self.copy.root(*args, **kwargs)
                return self.guard.detached(output if then is None else then(output))

        def leave() -> None:
            active.run = outer
            self.guard.restore()

        return leaving_modes_clean(call, leave)

    @torch.no_grad()
    def draw(self, args: tuple, kwargs: dict[str, Any], starts_afresh: bool = True) -> Any:
        if starts_afresh:
            self.start.restore()
        # By identity: tied weights share a draw, as does an input that is passed twice.
        draws = {id(x.mean): drawn(x) for x in posteriors(self.gaussians).values()}
        for module, name, _ in self.gaussians.values():
            module.__dict__[name] = draws[id(module._parameters[name])]
        args, kwargs = map_leaves(
            lambda x: draws.setdefault(id(x), drawn(x)) if isinstance(x, Moments) else x,
            copied((args, kwargs)),
        )
        return map_leaves(_sampled, self.run(args, kwargs, self.select))
