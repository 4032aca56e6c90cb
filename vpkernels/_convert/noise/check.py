"""Checks the guess of what is random against the truth: a private copy after its own train().

If the two give the same outputs from the same draws, the guess is right. Otherwise each class of
module is switched on in turn, and stays on if that adds noise and changes nothing else.
"""

import threading
from collections.abc import Iterable
from typing import Any

from torch import nn

from ..intercept.scope import describe
from ..options import Options
from ..private_copy import is_scripted
from ..rules.table import module_rules
from .flags import Flag
from .plan import Plan, ancestry, is_structural
from .trace import Trace

lock = threading.RLock()  # traces seed the global generators


def _with(plan: Plan, paths: Iterable[str], flag: Flag) -> Plan:
    return plan._replace(flags={**plan.flags, **dict.fromkeys(paths, flag)})


class _Check:
    def __init__(self, net: nn.Module, options: Options, inputs: Any, guess: Plan) -> None:
        self.net, self.options, self.inputs, self.guess = net, options, inputs, guess
        self.modules = dict(net.named_modules())
        self.evaluation = self.trace(_with(guess, guess.flags, Flag.OFF))
        self.left_out: list[str] = []
        self.for_sampling: list[str] = []  # switched on for that method alone
        self.faults: list[Exception] = []
        self.has_own_generator = False

    def trace(self, plan: Plan, is_quiet: bool = False) -> Trace:
        return Trace(self.net, plan, self.options, is_quiet).on(self.inputs)

    def is_auxiliary(self, path: str) -> bool:
        """Whether it belongs to a part with parameters that evaluation never runs."""
        idle = [
            p for p in ancestry(path) if not any(p in ancestry(c) for c in self.evaluation.called)
        ]
        return any(
            next(self.modules[p].parameters(), None) is not None for p in idle if p in self.modules
        )

    def is_structural(self, path: str) -> bool:
        return is_structural(self.modules[path])

    def new_draws(self, trace: Trace, base: Trace) -> list[tuple[str, tuple]]:
        new = list(trace.draws - base.draws)
        self.left_out += [f"{p} (auxiliary head)" for p, _ in new if self.is_auxiliary(p)]
        return [key for key in new if not self.is_auxiliary(key[0])]

    def is_erratic(self, trace: Trace) -> bool:
        """Whether a generator that we cannot see changes the outputs."""
        return not trace.failed and not self.trace(trace.copy.plan).has_outputs_of(trace)

    def agree_when_quiet(self, *traces: Trace) -> bool:
        first, second = (self.trace(trace.copy.plan, is_quiet=True) for trace in traces)
        return first.has_outputs_of(second, noisy=traces[0])

    def fault(self, path: str, what: str, error: type[Exception] = NotImplementedError) -> None:
        self.faults.append(error(f"{describe(path, self.modules[path])} {what}"))

    def repaired(self, plan: Plan, base: Trace) -> tuple[Plan, Trace]:
        by_class: dict[type, list[str]] = {}
        for path, module in self.modules.items():
            is_stock = type(module).__module__.startswith("torch.nn.") and not is_scripted(module)
            is_stock &= not (
                module._forward_hooks or module._forward_pre_hooks or "forward" in vars(module)
            )
            if plan.flags[path] is not Flag.ON and path not in plan.settled and not is_stock:
                by_class.setdefault(type(module), []).append(path)
        harmless: set[str] = set()  # on their own; but they may guard a call of a noisy child
        for paths in by_class.values():
            guards = harmless & {outer for path in paths for outer in ancestry(path)}
            candidate = _with(plan, [*paths, *guards], Flag.ON)
            trace = self.trace(candidate)
            if trace.equals(base):
                harmless.update(paths)
            elif (better := self._adopted(candidate, trace, base, paths)) is not None:
                plan, base = better.copy.plan, better
        return plan, base

    def _adopted(
        self, candidate: Plan, trace: Trace, base: Trace, paths: list[str]
    ) -> Trace | None:
        new, plan = self.new_draws(trace, base), base.copy.plan
        is_loud = any(key in trace.loud for key in new)
        if self.has_own_generator and not trace.has_outputs_of(base):
            is_loud |= self.is_erratic(trace)
        structural = self.is_structural(paths[0]) and is_loud
        if (
            not structural
            and trace.has_shapes_of(base)
            and (is_loud or self.agree_when_quiet(trace, base))
        ):
            return trace
        if not new:
            return None
        forced = self.trace(_with(plan, paths, Flag.FORCE_DROPOUT))
        missed = [key for key in new if key in trace.draws - forced.draws]
        if structural and any(getattr(self.modules[path], "layerdrop", 1) for path in paths):
            self.left_out += [f"{p or 'top level'} (LayerDrop or input masking)" for p in paths]
            self.for_sampling += paths
        if any(not (structural and key in trace.loud) for key in missed):
            self.for_sampling += paths
            self.fault(paths[0], unclear(paths), ValueError)
            return None
        return None if forced.failed else forced

    def run(self) -> Plan:
        unsure = [path for path, flag in self.guess.flags.items() if flag is Flag.AMBIGUOUS]
        plan = _with(self.guess, unsure, Flag.OFF)
        free = [path for path in plan.flags if path not in plan.settled]
        training = _with(plan, free, Flag.ON)._replace(calls_train=True)
        truth, ours, is_complete = self.trace(training), self.trace(plan), True
        if not truth.equals(ours):
            self.has_own_generator = self.is_erratic(truth)
            plan, ours = self.repaired(plan, ours)
            is_complete = bool(self.for_sampling) or self._is_complete(truth, ours)
        self._check_unseen(ours)
        plan = self._seen(plan, ours)._replace(
            left_out=(*plan.left_out, *dict.fromkeys(self.left_out))
        )
        sampled = None
        if self.for_sampling or not is_complete:
            wider = _with(plan, self.for_sampling, Flag.ON) if is_complete else training
            sampled = self._seen(wider, self.trace(wider))._replace(left_out=self.guess.left_out)
        self.ours = ours
        return plan._replace(fault=next(iter(self.faults), None), sampled=sampled)

    def _is_complete(self, truth: Trace, ours: Trace) -> bool:
        missed = [p for p, _ in self.new_draws(truth, ours) if not self.is_structural(p)]
        if not missed and truth.has_shapes_of(ours) and truth.draws == ours.draws:
            is_unexplained = not (truth.loud or self.has_own_generator or truth.equals(ours))
            missed = [""] if is_unexplained and self.agree_when_quiet(truth, ours) else []
        if missed:
            self.fault(
                missed[0],
                "has noise after the model's train() that no flag switches on by itself. "
                'Use vp.convert(net, method="sampling")',
            )
        return not missed

    def _check_unseen(self, ours: Trace) -> None:
        unseen = dict(ours.unseen)
        if self.has_own_generator and self.is_erratic(ours):
            unseen.setdefault("", "draws random numbers with a generator that is not torch's")
        for path, what in unseen.items():
            has_rule = any(type(self.modules.get(p)) in module_rules for p in ancestry(path))
            is_idle = self.is_structural(path) and self.guess.flags[path] is not Flag.ON
            if not (has_rule or is_idle or self.options.training.get(path) is False):
                self.fault(
                    path,
                    f"{what}, where it cannot be propagated. Use vp.convert(net, "
                    'method="sampling"), or give the module a rule with vp.register_rule',
                )
        for path, _ in ours.draws:
            if path in self.guess.muted:
                raise ValueError(
                    f"{describe(path, self.modules[path])} is not among those that noise= names, "
                    "but its noise cannot be switched off. Add it, or pass "
                    f"training={{{path!r}: False}}"
                )

    def _seen(self, plan: Plan, trace: Trace) -> Plan:
        needs_loop = bool(trace.unseen) or self.has_own_generator or plan.calls_train
        needs_loop |= any(map(is_scripted, self.modules.values()))
        plan = plan._replace(drawing=[path for path, _ in trace.draws])
        return plan._replace(
            needs_loop=needs_loop, random_functions=trace.functions, written=trace.written
        )

    def keeps_state(self) -> bool:
        """Whether a second call of the same copy gives other outputs."""
        if not self.evaluation.written and self.evaluation.start.is_current():
            return False
        once, twice = (self.trace(self.evaluation.copy.plan, True) for _ in range(2))
        return not twice.on(self.inputs).has_outputs_of(once)

    def departure(self) -> str | None:
        """A warning if, with the noise off, the output is not evaluation's."""
        is_alpha = any("alpha" in getattr(f, "__name__", "") for f in self.ours.functions)
        if (
            self.ours.loud
            or self.ours.failed
            or self.has_own_generator
            or is_alpha
            or self.options.training
        ):
            return None
        quiet = self.trace(self.ours.copy.plan, True)
        if self.evaluation.draws or quiet.has_outputs_of(self.evaluation, noisy=self.ours):
            return None
        return (
            "with its noise off, the converted model does not give net.eval()'s output: some "
            "module's training branch does more than add noise of mean zero. Choose each module's "
            "branch with vp.convert(net, training=...)"
        )


def unclear(paths: list[str]) -> str:
    return (
        "uses self.training both for noise and for something else, so neither setting gives the "
        "noise of training on the path of evaluation. Say which you want: "
        f"training={dict.fromkeys(paths, True)} runs the training branches, False the evaluation "
        "branches"
    )


def checked_plan(
    net: nn.Module, options: Options, inputs: Any, guess: Plan
) -> tuple[Plan, str | None] | None:
    """The plan, and a warning if there is one. None if the model fails on these inputs."""
    with lock:
        check = _Check(net, options, inputs, guess)
        if check.evaluation.failed:
            return None
        plan = check.run()
        if options.method == "sampling":
            keeps_state = not check.has_own_generator and check.keeps_state()
            sampled = plan.for_sampling()._replace(keeps_state=keeps_state)
            plan = plan._replace(sampled=sampled)
        return plan, check.departure()
