"""What a converted model runs on: copies that follow the user's model, and the verdict on them."""

import dataclasses
import threading
import warnings
from collections.abc import Callable, Mapping
from typing import Any, Literal, TypeVar

import torch
from torch import Tensor, nn

from .._accuracy import MOMENTS, SpotCheck, Target, Verdict, View
from .._compat import has_values, is_eager
from .._methods import Classification, Estimate, Estimator, RunRequest, classify, estimate
from .._moments import Moments
from .._reference import (
    Inputs,
    ModelCopy,
    PlanCache,
    Snapshot,
    all_tensors_in,
    cloned,
    deep_copy,
    is_scripted,
    muted_paths,
    with_own_scripts,
)
from .._rules import Options, Refusal, Request, Wanted, moments_in
from .checked_call import CallToCheck
from .choice import Choice
from .compiling import ModelDependencies, give_own_forward
from .storage.records import traits_of
from .storage.rho_table import RhoTable
from .storage.state import OwnState, load_into_hollow_model, loaded_state

_rebuilding = threading.RLock()
_Result = TypeVar("_Result")
ClassDim = int | Literal["auto"] | None
"""The class axis. None is one logit without an axis, and "auto" leaves it to the model."""


class Engine:
    """The working parts of one converted model. Fits and predictors use these, and users do not.

    `module` is that model. It holds the calibration, and shows the present copy as its `net`.
    """

    estimator: Estimator
    check: SpotCheck
    has_been_trained = False  # by an optimiser, since it was first compiled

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
        return self._choice if is_confirmed and self._fitted_to == self.weight_sums() else verdict

    def weight_sums(self) -> tuple:
        """Tells the model that was measured from one with other weights or noise rates."""
        net = self.net
        tensors = [t.detach() for t in (*net.parameters(), *net.buffers()) if has_values(t)]
        return traits_of(net), [t.cpu().double().sum().item() for t in tensors]

    def own_state(self) -> OwnState:
        options, report = self.refresh().options, self.report()
        return OwnState(options, self.check, report if isinstance(report, Choice) else None)

    def adopt(self, state: OwnState) -> None:
        """Takes this verdict and report to be those of the present weights and calibration."""
        state.check.watch(self.net, self.table.traits, has_changed=False)
        self.check, self._choice, self._revision = state.check, state.choice, self.table.revision
        self._fitted_to = state.choice and self.weight_sums()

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

    def adjust(self, **changes: Any) -> None:
        """Takes other values of options that leave the verdict true, such as the seed."""
        self._rebuild(dataclasses.replace(self.options, **changes))
        self.current_check().options = self.options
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
            self.check.watch(self.net, self.table.traits, has_changed=True)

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
        call = CallToCheck(self, MOMENTS, inputs)
        return self._checked(call, lambda run, request: run(inputs, request).output, moments_in)

    def covariance(self, inputs: Inputs) -> Any:
        def compute(run: RunRequest, request: Request) -> Any:
            return run(inputs, request._replace(wanted=Wanted(is_covariance=True))).output

        call = CallToCheck(self, Target(View.COVARIANCE), inputs)
        return self._checked(call, compute, lambda _: call.estimate(self.check.running))

    def class_axis(self, inputs: Inputs, given: ClassDim) -> int | None:
        """The one given, else the one that it was fitted with, else its last layer's channels."""
        rank, channels = self.refresh().plans.plan_for(inputs).logits_layout
        axis = self.options.class_dim if given == "auto" else given
        if given == "auto" and axis is None:
            is_plain = rank < 2 or (rank == 2 and channels is None)
            if not (axis := -1 if is_plain else channels):
                raise ValueError(
                    f"the logits have {rank} axes, and the last layer does not show which holds "
                    "the classes. Pass class_dim=, or class_dim=None if each value is one logit"
                )
        if axis is not None and not isinstance(axis, int):
            raise TypeError(f'class_dim must be an integer, None or "auto", got {axis!r}')
        # One name for each axis, so that a verdict on it is found again.
        return axis + rank if axis is not None and rank > 1 and -rank <= axis < 0 else axis

    def classify(self, inputs: Inputs, given: ClassDim) -> Classification:
        class_dim = self.class_axis(inputs, given)
        inputs = deep_copy(inputs, cloned)  # for what is computed or checked only when it is read
        scores, logits = (Target(view, class_dim) for view in (View.SCORES, View.LOGITS))

        def compute(run: RunRequest, request: Request) -> Classification:
            return classify(run, inputs, request, class_dim)

        def with_checked_logits() -> Classification | None:
            if self._may_check(inputs) and self.check.running is options:
                self.check.after(CallToCheck(self, logits, inputs), lambda: [judged], set())
                self._say_what_was_found()
            if self.check.running is options:
                return None
            with torch.set_grad_enabled(judged.mean.requires_grad):
                return compute(self._run_and_warn, self.request())

        result = self._checked(CallToCheck(self, scores, inputs), compute, scores.of_classification)
        options, judged = self.check.running, result.judged_logits
        result.with_checked_logits = with_checked_logits
        return result

    def check_now(self, target: Target, inputs: Inputs) -> None:
        """Runs the full check on one call, whether or not the model checks itself."""
        self.refresh()
        check, call = self.current_check(), CallToCheck(self, target, inputs)
        with torch.no_grad():
            self._following_refusals(call, lambda: check.check_now(call, self._modules_of(inputs)))
        self._say_what_was_found()

    def _modules_of(self, inputs: Inputs) -> set[str]:
        run = self._run_and_warn(inputs, self.request()).run
        return set() if run is None else run.modules

    def plain_output(self, inputs: Inputs) -> Any:
        """The result of an eager call while propagation is switched off."""
        options, plain = self.refresh().options, self.plain
        if any(map(is_scripted, plain.modules.values())):  # the user's own must keep their flags
            plain = ModelCopy(self.net, options.outputs, with_own_scripts, options.entry)
        return plain(*inputs[0], **inputs[1])

    def _run_and_warn(self, inputs: Inputs, request: Request) -> Estimate:
        """Runs a request for the user, who gets each warning once."""
        found = self.run(inputs, request)
        has_other_noise = bool(
            self.estimator.copy.gaussians or (not found.run and moments_in(inputs))
        )
        has_other_noise |= self.options.noise == ()  # the user wants none, as in an ensemble
        for topic, text in found.warnings(request.options.method, has_other_noise).items():
            if topic not in self._warned:
                self._warned.add(topic)
                warnings.warn(text, stacklevel=8)
        return found

    def _may_check(self, inputs: Inputs) -> bool:
        if not (self.check.options.check and is_eager()):
            return False
        tensors = [x for x in (*inputs[0], *inputs[1].values()) if type(x) is Tensor]
        is_on_host = tensors and all(tensor.is_cpu for tensor in tensors)  # which is quick to see
        return bool(is_on_host) or all(map(has_values, all_tensors_in(inputs)))

    def _say_what_was_found(self) -> None:
        while self.check.unsaid:
            warnings.warn(self.check.unsaid.pop(), stacklevel=7)

    def _following_refusals(self, call: CallToCheck, action: Callable[[], _Result]) -> _Result:
        """Runs `action`. If the method refuses and the model may, it does so again by sampling."""
        options = self.check.running
        try:
            return action()
        except Refusal as refusal:
            if not (options.falls_back and options.method != "sampling" and is_eager()):
                raise
            self.check.fall_back(call, refusal)
        return action()

    def _checked(
        self,
        call: CallToCheck,
        compute: Callable[[RunRequest, Request], _Result],
        judged: Callable[[_Result], list[Moments]],
    ) -> _Result:
        """The result of `compute`, by a method that the spot check finds close enough."""
        self.refresh()
        check, modules = self.current_check(), set[str]()

        def run(inputs: Inputs, request: Request) -> Estimate:
            found = self._run_and_warn(inputs, request)
            if found.run is not None:
                modules.update(found.run.modules)
            return found

        def action() -> _Result:
            options = check.running
            result = compute(run, self.request(options))
            if self._may_check(call.inputs):
                check.after(call, lambda: judged(result), modules)
            return result if check.running is options else compute(run, self.request())

        result = self._following_refusals(call, action)
        self._say_what_was_found()
        return result
