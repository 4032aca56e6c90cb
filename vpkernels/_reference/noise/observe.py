"""`observe`: the one way in which the converter finds a model's noise."""

import threading

from torch import nn

from ..._rules import (
    NeedsOption,
    Options,
    Refusal,
    Unsupported,
    describe,
    module_rules,
)
from ...nn._recurrent import adopt
from ..copying.model import ModelCopy, is_scripted
from ..loop import Inputs, Recipe
from ..padding import mask_position
from .plan import Effects, Limits, Plan, Remarks
from .recorded import frozen_parts
from .search import FlagSearch
from .selection import ancestry, chosen_flags, left_out_by_choice, muted_paths
from .trace import Trace, Tracer, Variation

_lock = threading.RLock()  # a trace watches the global generators and adds a global hook
_USE_SAMPLING = 'Use vp.convert(net, method="sampling")'


def observe(net: nn.Module, options: Options, inputs: Inputs) -> Plan:
    """Runs private copies of the model a few times, and returns how to run it with its noise on.

    It raises whatever the model raises in evaluation. It leaves the model, the inputs and every
    generator as they were.
    """
    with _lock:
        return _Observation(net, options, inputs).plan()


def _succeeded(trace: Trace) -> Trace:
    if trace.error is not None:
        raise trace.error
    return trace


class _Observation:
    """The runs of one call of `observe`, and the findings that they add up to."""

    def __init__(self, net: nn.Module, options: Options, inputs: Inputs) -> None:
        self.options, self.modules = options, dict(net.named_modules())
        self.trained = Tracer(net, True, options, inputs)
        # Unless a train() is overridden, it only sets flags, and so one copy serves for all runs.
        only_sets_flags = all(type(m).train is nn.Module.train for m in self.modules.values())
        self.untrained = self.trained if only_sets_flags else Tracer(net, False, options, inputs)
        self.muted = dict.fromkeys(muted_paths(self.modules, options), False)
        self.chosen = chosen_flags(self.modules, options, self._has_effect)
        off = dict.fromkeys(self.modules, False) | self.chosen
        self.evaluation = _succeeded(self.untrained.trace(Recipe(False, off, self.muted)))
        self.refusals: list[Refusal] = []
        self.warnings: list[str] = []
        self.sampling_warnings: list[str] = []
        for warning in frozen_parts(net, options):
            self._warn_all(warning)

    def _name(self, path: str) -> str:
        return describe(path, self.modules[path])

    def _has_effect(self, path: str) -> bool:
        on, off = (self.trained.trace(Recipe(True, {path: flag}, {})) for flag in (True, False))
        return not on.equals(off)

    def plan(self) -> Plan:
        training = self.trained.trace(Recipe(True, self.chosen, self.muted))
        again = training.error is None and self.trained.trace(training.recipe)
        is_repeatable = not again or again.equals(training)
        search = FlagSearch(self.trained, self.evaluation, training)
        quiet_evaluation = self._quiet(self.evaluation)
        if not is_repeatable:
            self._note_unknown_generator()
        elif not search.is_plainly_noise(quiet_evaluation):
            search.run()
            self._check_departure(search.current, quiet_evaluation)
        if not search.current.has_shapes_of(self.evaluation):
            raise NeedsOption(
                "the model's outputs have other shapes after its train(), and no class of modules "
                "explains that. Name the modules that must stay in evaluation with "
                "vp.convert(net, training={path: False})"
            )
        flags = {path: search.is_on(path) for path in self.modules}
        propagated = Recipe(False, flags, search.current.recipe.dropout)
        found = search.current
        if self.untrained is not self.trained and is_repeatable:
            found = _succeeded(self.untrained.trace(propagated))
        truth = self._truth(search, found)
        self._check_unseen(found)
        left_out = self._report(search)
        state_refusal = self._state_refusal(found) if is_repeatable else None
        is_shared = truth == search.current.recipe and not self.refusals
        why_looped = self._why_looped(found, has_the_noise=is_shared or truth == propagated)
        return Plan(
            truth=truth,
            propagated=propagated,
            plain=Recipe(False, self.evaluation.recipe.flags, dict.fromkeys(self.modules, False)),
            limits=Limits(state_refusal, next(iter(self.refusals), None), why_looped),
            remarks=Remarks(
                left_out=(*left_out_by_choice(self.options), *left_out),
                one_pass_warnings=tuple(self.warnings),
                sampling_warnings=tuple(self.sampling_warnings),
                drawing=sorted({draw.path for draw in search.current.draws}),
                chooses_at_random=bool(search.choosing),
            ),
            effects=Effects(
                random_functions=found.random_functions - {None},
                draws_in_evaluation=bool(self.evaluation.draws),
                uses_global_generators=training.uses_global_generators
                or found.uses_global_generators,
                written=found.written,
                writes_attributes=found.writes_attributes,
                changes_arguments=bool(found.changed_arguments),
            ),
            gives_probabilities=self.evaluation.gives_probabilities,
            channel_axes=self.evaluation.channel_axes,
            logits_layout=self.evaluation.logits_layout,
            mask_position=mask_position(getattr(self.modules[""], self.options.entry)),
            takes_our_recurrent_layers=self._takes_our_recurrent_layers(),
            has_every_flag=search.current.recipe.flags == self.chosen,
        )

    def _why_looped(self, found: Trace, has_the_noise: bool) -> str | None:
        """Why samples cannot be batched. `has_the_noise`: flags alone switch all of it on."""
        for path, module in self.modules.items():
            if is_scripted(module):
                return f"{self._name(path)} is TorchScript"
        for path, what in found.unseen.items():
            return f"{self._name(path)} {what}"
        for path in found.generator_states.values():
            return f"{self._name(path)} draws from a generator of its own"
        return None if has_the_noise else "some of its noise is on only after its own train()"

    def _quiet(self, trace: Trace) -> Trace:
        tracer = self.trained if trace.recipe.calls_train else self.untrained
        return tracer.trace(trace.recipe, Variation(is_quiet=True)) if trace.draws else trace

    def _warn_all(self, message: str) -> None:
        self.warnings.append(message)
        self.sampling_warnings.append(message)

    def _note_unknown_generator(self) -> None:
        what = f"{self._name('')} gives other outputs for the same draws of torch"
        self.refusals.append(
            Unsupported(f"{what}, so it has noise that cannot be propagated. {_USE_SAMPLING}")
        )
        self.sampling_warnings.append(
            f"{what}. That is sampled as noise from a generator of its own. If the cause is state "
            "in a global variable or a closure, the moments are wrong: pass it as an argument"
        )

    def _check_departure(self, trace: Trace, quiet_evaluation: Trace) -> None:
        has_means = all(draw.has_mean for draw in trace.draws)
        if has_means and not self._quiet(trace).has_outputs_of(quiet_evaluation, trace):
            self._warn_all(
                "with its noise off, the converted model does not give net.eval()'s output: some "
                "module's training branch does more than add noise of mean zero. Choose each "
                "module's branch with vp.convert(net, training=...)"
            )

    def _truth(self, search: FlagSearch, by_flags: Trace) -> Recipe:
        """The model's own train(), less the modules that change its path without adding noise."""
        trained = search.current
        if not by_flags.equals(trained):
            quiet = self._quiet(by_flags).has_outputs_of(self._quiet(trained), trained)
            if by_flags.draws == trained.draws and not quiet:  # train() changes more than noise
                return by_flags.recipe
            self.refusals.append(
                Unsupported(
                    f"{self._name('')} has noise after its train() that no flag switches on by "
                    f"itself. {_USE_SAMPLING}"
                )
            )
        # Where training fails, as a detector's does, a random choice of path is augmentation.
        back_on = [] if search.unchecked and not search.refusal else search.for_sampling
        flags, dropout = (
            {p: v for p, v in held.items() if p not in back_on} for held in trained.recipe[1:]
        )
        return Recipe(True, flags, dropout | self.muted)

    def _check_unseen(self, trace: Trace) -> None:
        unseen = dict(trace.unseen)
        if trace.generator_states:
            unseen |= self.untrained.trace(trace.recipe, Variation(follows_a_call=True)).unseen
        for path, what in unseen.items():
            has_rule = any(type(self.modules[p]) in module_rules for p in ancestry(path))
            if not (has_rule or self.options.training.get(path) is False):
                self.refusals.append(
                    Unsupported(
                        f"{self._name(path)} {what}, where that cannot be propagated. "
                        f"{_USE_SAMPLING}, give the module a rule with vp.register_rule, or leave "
                        f"the noise out with training={{{path!r}: False}}"
                    )
                )
        for draw in trace.draws:
            if draw.path in self.muted:
                raise NeedsOption(
                    f"{self._name(draw.path)} is not among those that noise= names, but its noise "
                    f"cannot be switched off. Add it, or pass training={{{draw.path!r}: False}}"
                )

    def _report(self, search: FlagSearch) -> list[str]:
        """Turns what the search has cost into warnings and refusals, and lists what is left out."""
        if search.refusal is not None:
            self.refusals.insert(0, search.refusal)
            self.sampling_warnings.append(f"{search.refusal}. Sampling takes the training branches")
        kinds = search.left_out | dict.fromkeys(search.unchecked, "fails in training")
        for path, kind in kinds.items():
            error = search.unchecked.get(path)
            cause = f"{type(error).__name__}: {error}" if error else kind
            self._warn_all(
                f"{self._name(path)} stays in evaluation ({cause}), so noise that it has only in "
                f"training is left out. Pass training={{{path!r}: False}} to confirm that"
            )
        for path in search.choosing:
            what = f"{self._name(path)} chooses its path at random in training, as LayerDrop does"
            advice = f"Pass training={{{path!r}: False}} to leave it out on purpose"
            left_out = f"{what}. That noise is left out. {advice}"
            self.warnings.append(left_out)
            included = f"{what}. Sampling includes that noise. {advice}"
            self.sampling_warnings.append(left_out if search.unchecked else included)
        kinds |= dict.fromkeys(search.choosing, "LayerDrop or input masking")
        return [f"{path or 'top level'} ({kind})" for path, kind in kinds.items()]

    def _state_refusal(self, trace: Trace) -> Refusal | None:
        """Refuses a model whose next call would read what this one wrote."""

        def reads_it(variation: Variation) -> bool:
            return not self.untrained.trace(trace.recipe, variation).has_outputs_of(trace)

        if (trace.written or trace.writes_attributes) and reads_it(Variation(follows_a_call=True)):
            return Unsupported(
                f"{self._name('')} keeps state: a call reads what an earlier call wrote to the "
                "model. A converted model leaves your model as it is. Pass the state as an "
                "argument and return the new one, or run the whole sequence in one call"
            )
        grown = [name for name, has_grown in trace.changed_arguments.items() if has_grown]
        if grown and reads_it(Variation(reuses_arguments=True)):
            return Unsupported(
                f"{self._name('')} adds to its {grown[0]}, which its next call would read. A "
                "converted model leaves its arguments as they are. Return the new state, or run "
                "the whole sequence in one call"
            )
        return None

    def _takes_our_recurrent_layers(self) -> bool:
        """Whether it runs the same with our recurrent layers for torch's, which cannot compile."""
        if not any(isinstance(module, nn.RNNBase) for module in self.modules.values()):
            return False
        copy = ModelCopy(self.trained.net)
        for module in copy.modules.values():
            adopt(module)
        tracer = Tracer(copy.root, False, self.options, self.trained.inputs)
        return tracer.trace(self.evaluation.recipe).has_outputs_of(self.evaluation)
