"""One call of a converted model: find its plan, make its method, and run the copy."""

import copy
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import nn

from .._compat import is_eager
from .._reference import (
    NOTHING_IS_RANDOM,
    Inputs,
    Plan,
    PlanCache,
    check_modules,
    check_recorded_parts,
    cloned,
    deep_copy,
    form_of,
    is_flat,
    is_scripted,
)
from .._rules import (
    NeedsOption,
    Options,
    Refusal,
    Request,
    UnsupportedObject,
    describe,
    map_leaves,
)
from .intercept.instrumented import InstrumentedCopy
from .intercept.run import Run
from .no_gradients import gradient_sources, without_gradients
from .table import method_entry

_WITH_WEIGHT_RULE = (nn.Linear, nn.modules.conv._ConvNd)


class Estimate(NamedTuple):
    """A call's result, and how it came about."""

    output: Any
    plan: Plan
    run: Run | None  # None if the samples were drawn by a loop

    def warnings(self, method: str, has_other_noise: bool) -> dict[str, str]:
        """What the user should be told about a call by this method, by topic.

        `has_other_noise`: the weights or the inputs are uncertain.
        """
        remarks, run = self.plan.remarks, self.run
        is_sampled = method_entry(method).is_sampled
        texts = remarks.sampling_warnings if is_sampled else remarks.one_pass_warnings
        found = {text: text for text in texts}
        if not (self.plan.has_noise or has_other_noise or (run and run.sources)):
            found["certain"] = NOTHING_IS_RANDOM
        return found | (run.warnings if run else {})


def _one_pass_refusal(net: nn.Module, options: Options) -> Refusal | None:
    """Why only sampling can take this model, as far as that shows before any call."""
    for path, module in net.named_modules():
        if is_scripted(module):
            return UnsupportedObject(
                f"{describe(path, module)} is TorchScript, whose calls cannot be seen; use the "
                'Python model, or method="sampling"'
            )
    for name in options.weight_var:
        path, _, attribute = name.rpartition(".")
        owner = net.get_submodule(path)
        if not isinstance(owner, _WITH_WEIGHT_RULE) or attribute not in ("weight", "bias"):
            return NeedsOption(
                f"weight_var names {name!r}, a parameter of {describe(path, owner)}; only weights "
                'and biases of linear layers and convolutions have a rule. Use method="sampling"'
            )
    return None


class Estimator:
    """Runs calls on an instrumented copy of one state of the user's model."""

    def __init__(self, net: nn.Module, options: Options, plans: PlanCache | None = None) -> None:
        check_modules(net)
        check_recorded_parts(net, options)
        self.net, self.options = net, options
        self.refusal = _one_pass_refusal(net, options)
        if not (method_entry(options.method).is_sampled or options.falls_back) and self.refusal:
            raise self.refusal
        self.copy = InstrumentedCopy(net, options)
        self.plans = PlanCache(net, options) if plans is None else plans
        self.why_looped: str | None = None  # once sampling has failed to batch the model
        # For the inputs' ranks, the largest sizes and number of samples known to fit in one chunk.
        self.small_calls: dict[tuple[int, ...], tuple[int, ...]] = {}

    def reason_for_a_loop(self) -> str | None:
        """Why the samples of some call so far could not be batched."""
        reasons = [plan.limits.why_looped for plan in self.plans.by_form.values()]
        return next(filter(None, [self.why_looped, *reasons]), None)

    def planned(self, inputs: Inputs, estimate: Callable[[Plan], Estimate]) -> Estimate:
        """Calls `estimate` with the inputs' plan, and again if their path needs another."""
        plan = self.plans.plan_for(inputs, form := form_of(inputs))
        found = estimate(plan)
        if found.run is not None and found.run.is_eager:
            needed = self.plans.plan_for_path(
                inputs, form, found.run.modules | found.run.functions, plan
            )
            if needed is not plan:
                return found._replace(plan=needed) if plan.serves_as(needed) else estimate(needed)
        return found

    def propagate(self, inputs: Inputs, request: Request) -> Estimate:
        """The moments by the method of the request, in one run of the copy."""
        found = self.planned(inputs, lambda plan: self.run(plan, inputs, request))
        method = request.options.method
        if method_entry(method).exports:
            return found

        reason = (
            f"the {method} method has no gradients. Use the forward method or sampling, or call "
            "the model under torch.no_grad()"
        )
        sources = gradient_sources(self.copy.attributes.tensors, inputs)
        return found._replace(output=without_gradients(found.output, sources, reason))

    def run(self, plan: Plan, inputs: Inputs, request: Request) -> Estimate:
        is_sampled = method_entry(request.options.method).is_sampled
        one_pass_refusal = None if is_sampled else self.refusal or plan.limits.one_pass_refusal
        if refusal := plan.limits.state_refusal or one_pass_refusal:
            raise copy.copy(refusal)
        if (plan.effects.changes_arguments or not is_flat(inputs)) and is_eager():
            replace = cloned if plan.effects.changes_arguments else lambda value: value
            inputs = deep_copy(inputs, replace, self.copy.twins)
        elif plan.effects.changes_arguments:
            inputs = map_leaves(cloned, inputs)
        return self.copy.called(plan, lambda: self.run_copy(plan, inputs, request))

    def run_copy(self, plan: Plan, inputs: Inputs, request: Request) -> Estimate:
        run = Run(self.copy, plan, method_entry(request.options.method).make(request), request)
        return Estimate(run.execute(inputs), plan, run)
