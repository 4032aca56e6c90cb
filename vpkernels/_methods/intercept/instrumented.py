"""The lasting copy of a model, whose modules report to the run that calls them."""

import threading
from collections.abc import Callable
from typing import Any

from torch import nn

from ..._moments import Moments
from ..._reference import ModelCopy, Plan, Snapshot, gaussian_parameters, is_scripted
from ..._rules import Options, Scope
from ...nn._recurrent import adopt


class InstrumentedCopy(ModelCopy):
    """A copy that shares the model's tensors, and whose noise follows a plan."""

    plan: Plan

    def __init__(self, net: nn.Module, options: Options) -> None:
        super().__init__(net, options.outputs, entry=options.entry)
        self.gaussians = gaussian_parameters(self.modules, options.weight_var)
        self.attributes = Snapshot(self.root)
        self.scopes: list[Scope] = []
        for path, module in self.modules.items():
            if not is_scripted(module):
                module.forward = scope = Scope(module, path)
                self.scopes.append(scope)
        self.scope = Scope(nn.Module(), "") if is_scripted(self.root) else self.scopes[0]
        self.states = [vars(scope.module) for scope in self.scopes]
        self.flags: list[bool] = []
        self.has_switched, self.lock = False, threading.RLock()

    def follow(self, plan: Plan) -> None:
        """Sets the flags. It also puts back those that someone has set through `modules()`."""
        if not self.flags or plan is not self.plan:
            self.has_switched |= bool(self.flags) and plan.switches != self.plan.switches
            self.plan, (flags, dropout) = plan, plan.switches
            self.flags = [flags[scope.path] for scope in self.scopes]
            for scope in self.scopes:
                scope.dropout = dropout.get(scope.path)
                if plan.takes_our_recurrent_layers:
                    adopt(scope.module)
        if [state["training"] for state in self.states] != self.flags:
            self.set_flags()

    def set_flags(self) -> None:
        for scope, flag in zip(self.scopes, self.flags, strict=True):
            scope.module.training = flag

    def called(self, plan: Plan, call: Callable[[], Any]) -> Any:
        """The result of `call` under this plan. What it writes to attributes is then undone."""
        is_same = not self.flags or plan is self.plan or plan.switches == self.plan.switches
        if is_same and not (
            self.has_switched or plan.effects.writes_attributes or plan.effects.written
        ):
            self.follow(plan)
            return call()
        with self.lock:  # other threads must not see this call's flags or writes
            self.follow(plan)
            self.attributes.retake()
            try:
                return call()
            finally:
                self.attributes.restore()

    def posteriors(self) -> list[Moments]:
        """Those of the uncertain weights that are not muted. A tied weight is there once."""
        found: list[Moments] = []
        for parameter in self.gaussians.values():
            posterior = parameter.posterior()
            is_muted = self.plan.propagated.dropout.get(parameter.path) is False
            if not (is_muted or any(known.mean is posterior.mean for known in found)):
                found.append(posterior)
        return found
