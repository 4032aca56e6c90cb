"""Finding the flags that give the noise of training on the path of evaluation.

The search starts from the model's own train(). If that only adds noise, it is done. Otherwise it
switches off each class of module in turn, and leaves off those whose flag does something else.
"""

import itertools
from collections.abc import Collection

from ..._rules import NeedsOption, Refusal, describe, module_rules
from ..loop import Recipe, has_batch_statistics
from .draws import Draw
from .selection import ancestry, is_noise_layer
from .trace import Trace, Tracer, Variation, is_close

_QUIET = Variation(is_quiet=True)


class FlagSearch:
    """Switches modules off until the run differs from `evaluation` by nothing but noise.

    `current` is the run so far, and the other public attributes say what switching off has cost.
    """

    def __init__(self, tracer: Tracer, evaluation: Trace, training: Trace) -> None:
        self.tracer, self.evaluation, self.current = tracer, evaluation, training
        self.modules = tracer.copy.modules
        self.left_out: dict[str, str] = {}  # by path, the kind of noise that is lost
        self.unchecked: dict[str, Exception] = {}  # the modules that fail in training
        self.for_sampling: list[str] = []  # switched off, though sampling must have them on
        self.choosing: list[str] = []  # those of them that draw a number to choose a path
        self.refusal: Refusal | None = None

    def is_on(self, path: str) -> bool:
        return self.current.recipe.flags.get(path, self.tracer.own_flags[path])

    def _can_be_switched(self, path: str) -> bool:
        module = self.modules[path]
        is_known = is_noise_layer(module) or type(module) in module_rules
        is_free = path not in self.current.recipe.flags and not has_batch_statistics(module)
        return is_free and self.is_on(path) and not is_known

    def _class_of(self, path: str) -> list[str]:
        kind = type(self.modules[path])
        return [p for p, m in self.modules.items() if type(m) is kind and self._can_be_switched(p)]

    def _without(self, paths: Collection[str]) -> Trace:
        """A run with these modules off, but with the dropout that their flag was passed to."""
        calls_train, flags, dropout = self.current.recipe
        flags = {**flags, **dict.fromkeys(paths, False)}
        forced = self.tracer.trace(
            Recipe(calls_train, flags, dict.fromkeys(paths, True) | dict(dropout))
        )
        added = {draw.path for draw in forced.draws - self.current.draws}
        if self.current.error or self.current.choices or added.isdisjoint(paths):
            return forced
        return self.tracer.trace(Recipe(calls_train, flags, dropout))  # it is off in training too

    def agree_when_quiet(self, noisy: Trace, other: Trace) -> bool:
        """Whether the two runs give the same outputs with each draw's mean in its place."""
        first, second = (
            self.tracer.trace(t.recipe, _QUIET) if t.draws else t for t in (noisy, other)
        )
        return first.has_outputs_of(second, noisy)

    def _differing_calls(self) -> set[str]:
        """The modules that make other calls than in evaluation."""
        now, then = self.current.calls, self.evaluation.calls
        return {path for path, _ in (now - then) + (then - now)}

    def is_plainly_noise(self, quiet_evaluation: Trace) -> bool:
        """Whether there is nothing to search for, as with most models."""
        current, drawing = self.current, {draw.path for draw in self.current.draws}
        return (
            current.has_shapes_of(self.evaluation)
            and current.choices.keys() <= self.evaluation.choices.keys()
            and not any(map(self._can_be_switched, self._differing_calls() - drawing))
            and self.tracer.trace(current.recipe, _QUIET).has_outputs_of(quiet_evaluation, current)
        )

    def run(self) -> None:
        while self.current.error is not None:
            self._leave_the_failure()
        differing, coupled = self._differing_calls(), []
        pending: list[list[str]] = []
        for path, module in self.modules.items():
            is_stock = type(module).__module__.startswith("torch.nn.") and path not in differing
            is_stock &= not (module._forward_hooks or module._forward_pre_hooks)
            is_new = path not in itertools.chain(*pending)
            if is_new and not is_stock and self._can_be_switched(path):
                pending.append(self._class_of(path))
        while pending:
            paths = pending.pop(0)
            without = self._without(paths)
            if without.error is not None:  # its caller or callee expects the same flag
                coupled += paths
            elif not self._judge(paths, without):
                pending[:0] = [[path] for path in paths]
        if coupled and (without := self._without(coupled)).error is None:
            self._judge(coupled, without, may_split=False)

    def _leave_the_failure(self) -> None:
        """Switches off the innermost module that fails in training, as a detector does."""
        error, stack = self.current.error, self.current.failed_in
        assert error is not None
        if not (suspects := list(filter(self._can_be_switched, stack))):
            path = stack[-1] if stack else ""
            raise NeedsOption(
                f"{describe(path, self.modules[path])} fails after the model's train(), so its "
                f"noise cannot be found ({type(error).__name__}: {error}). Name the modules that "
                "must stay in evaluation with vp.convert(net, training={path: False})"
            ) from error
        paths = self._class_of(suspects[-1])
        self.unchecked[suspects[-1]] = error
        without = self._without(paths)
        if self.current.draws - without.draws and without.error is None:
            self._refuse(paths)
        self.current = without

    def _judge(self, paths: list[str], without: Trace, may_split: bool = True) -> bool:
        """Leaves the modules on or switches them off. False if they must be judged one by one."""
        current, lost = self.current, self.current.draws - without.draws
        if choices := {p: can for p, can in current.choices.items() if p not in without.choices}:
            lost = {draw for draw in lost if draw.has_mean or draw.path not in choices}
            self.choosing += [path for path, can_skip in choices.items() if can_skip]
            self.for_sampling += paths if any(choices.values()) else []
        elif self._only_adds_noise(paths, without, lost):
            return True
        elif not lost and not current.has_outputs_of(without):
            lost = self._silenced(paths, without)
        if lost and self._is_auxiliary(lost, without):
            self.left_out |= {draw.path: "auxiliary head" for draw in sorted(lost)}
        elif lost and may_split and len(paths) > 1:
            return False
        elif lost:
            self._refuse(paths)
            self.for_sampling += paths
        self.current = without
        return True

    def _only_adds_noise(self, paths: list[str], without: Trace, lost: set[Draw]) -> bool:
        current = self.current
        if not current.has_shapes_of(without):
            return False
        if current.has_outputs_of(without):  # on these inputs the flag decides nothing
            return bool(lost) or current.calls == without.calls
        if self.agree_when_quiet(current, without):
            return True
        if lost:  # the mean moves, or the noise has none; then no step of evaluation may be missing
            return not without.changes - current.calls
        # The flag changes only a number, which may be the rate of a hand-made mask.
        return current.calls == without.calls and any(
            not draw.has_mean for draw in self._hand_made(paths, current)
        )

    def _hand_made(self, paths: list[str], trace: Trace) -> set[Draw]:
        """The draws of these modules and those below them, other than by torch's own layers."""
        return {
            draw
            for draw in trace.draws
            if not type(self.modules[draw.path]).__module__.startswith("torch.nn.")
            if not set(paths).isdisjoint(ancestry(draw.path))
        }

    def _silenced(self, paths: list[str], without: Trace) -> set[Draw]:
        """The modules' draws, if they are still made but no longer reach the output."""
        draws = self._hand_made(paths, without)

        def reach(trace: Trace) -> bool:
            varied = self.tracer.trace(trace.recipe, Variation(reseeded=draws))
            return not varied.has_outputs_of(trace)

        return draws if draws and not reach(without) and reach(self.current) else set()

    def _is_auxiliary(self, lost: set[Draw], without: Trace) -> bool:
        """Whether the draws are in parts that evaluation never runs, and miss its outputs."""
        run = {outer for path in self.evaluation.called for outer in ancestry(path)}
        for draw in lost:
            idle = [self.modules[p] for p in ancestry(draw.path) if p not in run]
            if not any(True for module in idle for _ in module.parameters()):
                return False
        varied = self.tracer.trace(self.current.recipe, Variation(reseeded=lost))
        pairs = zip(self.current.outputs, varied.outputs, strict=False)
        unmoved = [a.shape for a, b in pairs if a.shape == b.shape and is_close(a, b, a)]
        wanted = [y.shape for y in without.outputs]
        return all(unmoved.count(shape) >= wanted.count(shape) for shape in wanted)

    def _refuse(self, paths: list[str]) -> None:
        self.refusal = self.refusal or NeedsOption(
            f"{describe(paths[0], self.modules[paths[0]])} uses self.training both for noise and "
            "for something else, so neither setting gives the noise of training on the path of "
            f"evaluation. Say which you want: training={dict.fromkeys(paths, True)} runs the "
            "training branches, False the evaluation branches"
        )
