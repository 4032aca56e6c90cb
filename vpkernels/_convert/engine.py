"""What a converted model runs on: copies that follow the user's model, and the verdict on them."""

import dataclasses
import threading
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn

from .._accuracy import MOMENTS, CheckedCall, SpotCheck, Target, Verdict
from .._compat import has_values, is_eager
from .._methods import Classification, Estimate, Estimator, classify, estimate
from .._reference import (
    Inputs,
    ModelCopy,
    PlanCache,
    Snapshot,
    all_tensors_in,
    is_scripted,
    muted_paths,
    shapes_of,
    with_own_scripts,
)
from .._rules import Options, Refusal, Request, Wanted
from .choice import Choice
from .compiling import ModelDependencies, give_own_forward
from .storage.records import traits_of
from .storage.rho_table import RhoTable
from .storage.state import OwnState, load_into_hollow_model, loaded_state

_rebuilding = threading.RLock()


class Engine:
    """The working parts of one converted model. Fits and predictors use these, and users do not.

    `module` is that model. It holds the calibration, and shows the present copy as its `net`.
    """

    estimator: Estimator
    check: SpotCheck

    def __init__(self, module: nn.Module, net: nn.Module, state: OwnState) -> None:
        self.module, self.net = module, net
        self._warned: set[str] = set()
        self._build(state.options, None)
        give_own_forward(module, getattr(net, state.options.entry))
        self.adopt(state)

    @property
    def options(self) -> Options:
        """Those that the user gave. The spot check's `running` are those that calls use now."""
        return self.estimator.options

    @property
    def table(self) -> RhoTable:
        return self.module._modules["rho"]  # type: ignore[return-value]

    # What is known about the model

    def report(self) -> Choice | Verdict | None:
        verdict = self.current_check().verdict
        if verdict is not None and verdict.method == "sampling":
            verdict = verdict._replace(why_looped=self.estimator.reason_for_a_loop())
        is_confirmed = self._choice is not None and (verdict is None or verdict.is_close)
        return self._choice if is_confirmed and self._fitted_to == self.fingerprint() else verdict

    def fingerprint(self) -> tuple:
        """Tells the model that was measured from one with other weights or noise rates."""
        net = self.net
        tensors = [t.detach() for t in (*net.parameters(), *net.buffers()) if has_values(t)]
        return traits_of(net), [t.cpu().double().sum().item() for t in tensors]

    def own_state(self) -> OwnState:
        options, report = self.refresh().options, self.report()
        return OwnState(options, self.check, report if isinstance(report, Choice) else None)

    def adopt(self, state: OwnState) -> None:
        """Takes this verdict and report to be those of the present weights and calibration."""
        state.check.watch(self.net, has_changed=False)
        self.check, self._choice, self._revision = state.check, state.choice, self.table.revision
        self._fitted_to = state.choice and self.fingerprint()

    def keep_verdict(self) -> None:
        """Takes the present verdict to be that of the weights and calibration just loaded."""
        self.refresh()
        self.adopt(OwnState(self.options, self.check, self._choice))

    def try_loading(self, state_dict: Mapping[str, Any], strict: bool) -> None:
        """Raises what loading this state would, and changes nothing."""
        loaded_state(state_dict, self.refresh(), self.table)
        load_into_hollow_model(state_dict, self.net, self.table, strict)

    def current_check(self) -> SpotCheck:
        """The spot check, which starts afresh when the calibration has changed."""
        if self._revision != self.table.revision:
            self.adopt(OwnState(self.options, SpotCheck(self.options), None))
        return self.check

    # Other options

    def take(self, state: OwnState) -> None:
        """Takes other options, with what is known about them."""
        self._rebuild(state.options)
        self._warned.clear()
        self.adopt(state)

    def restart(self, options: Options) -> None:
        """Takes other options, and forgets what was found about the old ones."""
        self.take(OwnState(options, SpotCheck(options), None))

    def reseed(self, seed: int | None) -> None:
        """Takes another seed, for which the verdict holds too."""
        self._rebuild(dataclasses.replace(self.options, seed=seed))
        self.check.options = self.options
        self.check.adopt(self.check.verdict)

    # Following the user's model

    def is_outdated(self) -> bool:
        return self._snapshot.differs_beyond_flags()

    def refresh(self) -> Estimator:
        """Follows the user's model, if an attribute, a layer or a hook of it has changed."""
        if self.is_outdated():
            with _rebuilding:
                if self.is_outdated():
                    self._rebuild(self.options)
        return self.estimator

    def _rebuild(self, options: Options) -> None:
        """Makes the copies again. What has been observed is kept if it still holds."""
        has_changed, plans, entry = self.is_outdated(), self.estimator.plans, self.options.entry
        self._build(options, plans if plans.serves(options) and not has_changed else None)
        if options.entry != entry:
            give_own_forward(self.module, getattr(self.net, options.entry))
        if has_changed:
            self.check.watch(self.net, has_changed=True)

    def _build(self, options: Options, plans: PlanCache | None) -> None:
        net = self.net
        with torch.inference_mode(False):
            estimator = Estimator(net, options, plans)
            muted_paths(estimator.copy.modules, options)
            self.plain = ModelCopy(net, options.outputs, entry=options.entry)
        by_scope = [(*s.weight_sites.values(), *s.op_sites.values()) for s in estimator.copy.scopes]
        self.table.fit_to([site for sites in by_scope for site in sites], traits_of(net))
        self.estimator, self.module.net = estimator, estimator.copy.root
        self.dependencies = ModelDependencies(net)
        self._snapshot = Snapshot(net, has_arrays=False)

    # Calls

    def request(self, options: Options | None = None) -> Request:
        """A request with this model's calibration, by default for the running method."""
        table = self.table
        rhos = table.tensors if torch.cuda.is_initialized() else table.numbers
        return Request(options or self.check.running, table.calibration(rhos))

    def run(self, inputs: Inputs, request: Request) -> Estimate:
        """Runs a request as it stands, without a check or a warning."""
        return estimate(self.estimator, inputs, request)

    def moments(self, args: tuple, kwargs: dict[str, Any]) -> Any:
        """The result of an eager call of the converted model."""
        inputs = args, kwargs
        found = self._checked(MOMENTS, inputs, lambda request: self._run_and_warn(inputs, request))
        return found.output

    def covariance(self, inputs: Inputs) -> Any:
        self._spot_check(MOMENTS, inputs)
        request = self.request()._replace(wanted=Wanted(is_covariance=True))
        return self._run_and_warn(inputs, request).output

    def classify(self, inputs: Inputs, class_dim: int | None) -> Classification:
        def call(request: Request) -> Classification:
            return classify(self._run_and_warn, inputs, request, class_dim)

        return self._checked(Target(True, class_dim), inputs, call)

    def plain_output(self, inputs: Inputs) -> Any:
        """The result of an eager call while propagation is switched off."""
        options, plain = self.refresh().options, self.plain
        if any(map(is_scripted, plain.modules.values())):  # the user's own must keep their flags
            plain = ModelCopy(self.net, options.outputs, with_own_scripts, options.entry)
        return plain(*inputs[0], **inputs[1])

    def _run_and_warn(self, inputs: Inputs, request: Request) -> Estimate:
        """Runs a request for the user, who gets each warning once."""
        found = self.run(inputs, request)
        for topic, text in found.warnings(request.options.method).items():
            if topic not in self._warned:
                self._warned.add(topic)
                warnings.warn(text, stacklevel=8)
        return found

    def _checked_call(self, target: Target, inputs: Inputs) -> CheckedCall:
        return CheckedCall(
            repr(tuple(target)),
            inputs,
            lambda options: target.estimate(self.run, inputs, self.request(options)),
            lambda seed: target.doubling_halves(self.estimator, inputs, seed),
        )

    def _spot_check(self, target: Target, inputs: Inputs) -> SpotCheck:
        """Brings the model up to date, and checks this call if that is due and possible."""
        self.refresh()
        check, key = self.current_check(), shapes_of(inputs, target)
        if check.is_due(key) and is_eager():
            tensors = all_tensors_in(inputs)
            if all(map(has_values, tensors)) and not check.is_repeated(key, tensors):
                check.check(self._checked_call(target, inputs), key)
        while check.unsaid:
            warnings.warn(check.unsaid.pop(), stacklevel=7)
        return check

    def _checked(self, target: Target, inputs: Inputs, call: Callable[[Request], Any]) -> Any:
        """The result of `call` by the method that the spot check has decided on."""
        check = self._spot_check(target, inputs)
        options = check.running
        try:
            return call(self.request(options))
        except Refusal as refusal:
            if not (options.falls_back and options.method != "sampling" and is_eager()):
                raise
            check.fall_back(self._checked_call(target, inputs), refusal)
        return call(self.request())
