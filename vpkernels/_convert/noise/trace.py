"""One seeded run of a private copy, with a record of all that was drawn."""

import copy
import random
import warnings
from collections import Counter
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ..._moments import Moments
from ..._seeding import seeded
from ..intercept.scope import Scope
from ..intercept.structure import leaves, map_leaves
from ..options import Options
from .draws import Drawer, copied
from .plan import Plan
from .watcher import Watcher

OUTSIDE_TORCH = ("Python's or NumPy's generator",)


def _python_state() -> tuple:
    state: Any = np.random.get_state()
    return random.getstate(), state[1].tobytes(), state[2:]


def _example(inputs: Any) -> tuple[tuple, dict[str, Any]]:
    """Inputs that a run may change, as it does a cache of keys and values."""
    args, kwargs = copied(map_leaves(lambda x: x.mean if isinstance(x, Moments) else x, inputs))

    def private(value: Any) -> Any:
        is_data = not leaves(value) and hasattr(value, "__dict__") and not callable(value)
        return copy.deepcopy(value) if is_data else value

    return tuple(map(private, args)), {name: private(value) for name, value in kwargs.items()}


class Trace(Drawer):
    def __init__(
        self, net: nn.Module, plan: Plan, options: Options, is_quiet: bool = False
    ) -> None:
        """A quiet run has each draw's mean in its place, where that is possible."""
        super().__init__(net, plan, options)
        self.is_mode, self.function = True, None
        self.posteriors = [module._parameters[name] for module, name, _ in self.gaussians.values()]
        self.watcher = Watcher(self.guard, self._note, is_quiet, self._check_operands)
        self.draws: Counter[tuple[str, tuple]] = Counter()  # by path and description
        self.loud: set[tuple[str, tuple]] = set()  # those that cannot be made quiet
        self.unseen: dict[str, str] = {}  # by path: noise that no torch function mode sees
        self.functions: set[Any] = set()
        self.called: set[str] = set()
        self.written: list[Tensor] = []
        self.outputs: list[Tensor] = []
        self.failed, self.python, self.callers = False, _python_state(), [""]

    def _note(self, description: tuple, can_be_quiet: bool) -> None:
        key = self.scope.path, description
        self.draws[key] += 1
        self.loud |= set() if can_be_quiet else {key}
        if description is OUTSIDE_TORCH or self.function is None:
            where = (
                OUTSIDE_TORCH[0] if description is OUTSIDE_TORCH else "TorchScript or compiled code"
            )
            self.unseen[self.scope.path] = f"draws random numbers in {where}"
        else:
            self.functions.add(self.function)

    def _check_operands(self, args: tuple) -> None:
        if self.function is None and any(x is mean for mean in self.posteriors for x in args):
            self.unseen[self.scope.path] = "uses an uncertain parameter in TorchScript"

    def _check_python(self, path: str) -> None:
        before, self.python = self.python, _python_state()
        if before != self.python:
            inner, self.scope = (
                self.scope,
                next(s for s in (self.scope, *self.copy.scopes) if s.path == path),
            )
            self._note(OUTSIDE_TORCH, False)
            self.scope = inner

    def call(self, func: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
        self.function = func
        try:
            return super().call(func, args, kwargs)
        finally:
            self.function = None

    def call_module(self, scope: Scope, args: tuple, kwargs: dict[str, Any]) -> Any:
        self._check_python(self.callers[-1])
        self.called.add(scope.path)
        self.callers.append(scope.path)
        output = super().call_module(scope, args, kwargs)
        self._check_python(self.callers.pop())
        return output

    def _keep(self, output: Any) -> None:
        self.written += [tensor for _, tensor, _, _ in self.guard.saved]
        self.outputs = [(y.mean if isinstance(y, Moments) else y).clone() for y in leaves(output)]

    def on(self, inputs: Any) -> "Trace":
        """Every generator is left as it was, so that two traces draw the same."""
        states = random.getstate(), np.random.get_state()
        try:
            with seeded(0), torch.no_grad(), warnings.catch_warnings():
                warnings.simplefilter("ignore")
                self.run(*_example(inputs), self._keep)
                self._check_python("")
        except Exception:  # as when a detector in training asks for targets
            self.failed = True
        finally:
            if any(description is OUTSIDE_TORCH for _, description in self.draws) or self.failed:
                random.setstate(states[0])
                np.random.set_state(states[1])
        return self

    def has_shapes_of(self, other: "Trace") -> bool:
        shapes = [[(y.shape, y.dtype) for y in trace.outputs] for trace in (self, other)]
        return shapes[0] == shapes[1] and not (self.failed or other.failed)

    def has_outputs_of(self, other: "Trace", noisy: "Trace | None" = None) -> bool:
        """`noisy` is given for quiet traces. Their outputs may cancel to nothing but rounding."""
        scales = noisy.outputs if noisy and noisy.has_shapes_of(self) else other.outputs
        triples = zip(self.outputs, other.outputs, scales, strict=True)
        return self.has_shapes_of(other) and all(_is_close(*t, noisy is not None) for t in triples)

    def equals(self, other: "Trace") -> bool:
        return self.draws == other.draws and self.has_outputs_of(other)


def _is_close(a: Tensor, b: Tensor, scale: Tensor, is_quiet: bool) -> bool:
    """Up to kernels that sum in another order, and if quiet to x · q / q in every layer."""
    if not (a.is_floating_point() and a.layout == torch.strided):
        return a.layout != torch.strided or is_quiet or torch.equal(a, b)
    eps = max(torch.finfo(a.dtype).eps, 1e-6 if a.is_cpu else 1e-4)
    a, b, scale = (t.float().nan_to_num(0, 0, 0) for t in (a, b, scale))
    tolerance = min(eps * (800 if is_quiet else 8), 0.1)
    return bool((a - b).norm() <= tolerance * torch.maximum(b.norm(), scale.norm()))
