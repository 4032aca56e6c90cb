"""`vp.auto`: the fastest method that is shown to be close enough on this model."""

import dataclasses
import math
import warnings
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import nn

from .._convert.accuracy import Agreement, Sampler, enough_samples
from .._convert.choice import Candidate, Choice
from .._convert.convert import convert
from .._convert.core.errors import NeedsCalibration, Refusal
from .._convert.methods.table import METHODS
from .._convert.model import Converted
from .._convert.spot_check import SpotCheck
from .._convert.storage import OwnState
from .._convert.trials import MOMENTS, Target
from .._moments import Moments
from .._seeding import Generators
from .adapter import ModelAdapter
from .calibrate import MOST_BATCHES, fit_and_store
from .disturb import disturbed
from .examples import Budget, Example, read_examples, sampled, split
from .fit_channels import try_once
from .judge import SURENESS, Judge
from .monte_carlo import ReferenceSampler
from .ranks import alone
from .timing import seconds_of, seconds_once

LEAST_TOLERANCE = 0.005
_CHOSEN_HERE = ("method", "samples", "rho")
_MOST_SAMPLES = 10000
_HOPELESS = 10  # times the best candidate's seconds
_WORTH_A_FIT = 0.85  # a calibration is never faster than none, and times are no finer than this
_NAMES = {"site": "forward, calibrated per site", "channel": "forward, calibrated per channel"}


class Search:
    """Keeps the reference and each candidate that it has measured, whatever the tolerance."""

    def __init__(
        self,
        sampler: Converted,
        examples: list[Example],
        tolerance: float,
        seconds: float,
        progress: bool,
        target: Target = MOMENTS,
    ) -> None:
        self.net, self.options = sampler._estimator.net, sampler._estimator.options
        self.target, self.progress = target, progress
        self.reference = ReferenceSampler(sampler, self.options.seed, target)
        self.budget = Budget(seconds, self.reference.nominal_seconds(examples[0].inputs))
        self.kept, held = split(examples)
        # With these the reference's own error is about half of the tolerance.
        self.samples = 2 * min(max(round(1 / tolerance**2), 24), _MOST_SAMPLES)
        self.judge = Judge(self.reference, held, self.samples, self.budget.share(1 / 4), progress)
        self.tried: dict[str, tuple[Candidate, Any, float]] = {}  # with the model and its bound
        self.needs_calibration = False
        self.plain_seconds = seconds_of(self.reference.plain_call(held[0].inputs))

    def _converted(self, **changes: Any) -> Converted:
        options = dataclasses.replace(self.options, falls_back=False, check=False, **changes)
        model = Converted(self.net, 0.0, options)
        model._estimator.plans = self.reference.estimator.plans
        return model

    def _timed(self, model: Converted) -> Callable[[], Any]:
        return ModelAdapter(model, self.target).timed_call(*self.judge.held[0].inputs)

    def _try(self, name: str, make: Callable[[], Converted], rival_seconds: float) -> None:
        try:
            model = make()
            adapter, limit = ModelAdapter(model, self.target), 2 + _HOPELESS * rival_seconds
            if (took := seconds_once(self._timed(model))) > limit:
                again = seconds_once(self._timed(model))  # it may only have been compiling kernels
                self.budget.extend(max(took - again, 0.0))
                took = again
            is_hopeless = took > limit  # it is not worth waiting for the other batches
            found, elsewhere = self.judge.measure(adapter.outputs, is_brief=is_hopeless)
            seconds = took if is_hopeless else seconds_of(self._timed(model))
        except Refusal as cause:
            self.needs_calibration |= isinstance(cause, NeedsCalibration)
            self.tried[name] = Candidate(name, f"refused: {cause}"), None, math.inf
            return
        verdict = "too far" if math.isfinite(found.error()) else "its moments are not finite"
        candidate = _candidate(name, verdict, found, elsewhere, seconds)
        self.tried[name] = candidate, model, max(found.error(SURENESS), elsewhere / 2)

    def _sampling(self, tolerance: float) -> tuple[Candidate, Converted]:
        """Sampling is unbiased, so two runs of it show its error, for any number of samples."""
        seeds = None if self.options.seed is None else Generators(self.options.seed + 1)
        model = self._converted(method="sampling")

        def on(examples: list[Example]) -> Sampler:
            def run(count: int) -> list[Moments]:
                seed = None if seeds is None else seeds.key()
                options = dataclasses.replace(model._estimator.options, samples=count, seed=seed)
                request, by_example = model._request(options), []
                for example in examples:
                    outputs = self.target.estimate(model._run, example.inputs, request)
                    by_example.append([example.counted(y) for y in outputs])
                return [_joined(parts) for parts in zip(*by_example, strict=True)]

            return run

        def may_go_on(count: int) -> bool:
            is_affordable = self.budget.can_afford(4 * count)
            return count <= _MOST_SAMPLES and (count <= 2 * self.samples or is_affordable)

        count = min(max(round(0.5 / tolerance**2), 4), _MOST_SAMPLES)
        count, found = enough_samples(
            on(self.judge.held[:2]), count, tolerance, may_go_on, SURENESS
        )
        elsewhere = 0.0
        for example in self.judge.disturbed.values():
            # A quarter of the samples would have twice the error, so they tell as much for less.
            few, own = enough_samples(on([example]), max(count // 4, 2), 4 * tolerance, may_go_on)
            count = 4 * few if 4 * few > count + 4 and may_go_on(4 * few) else count
            elsewhere = max(elsewhere, own.error() * (few / count) ** 0.5)
        model.samples = count
        name, seconds = f"sampling, {count} samples", seconds_of(self._timed(model))
        return _candidate(name, "slower", found, elsewhere, seconds), model

    def _calibrated(self, per: str) -> Converted:
        model, budget = self._converted(method="forward"), self.budget
        adapter = ModelAdapter(model, self.target)
        try_once(adapter, self.kept, per)
        if not self.kept[0].halves:
            kept = self._partly_disturbed(self.kept)
            self.kept = sampled(self.reference, kept, None, budget.share(1 / 6), self.progress)
        # A fit per site takes about 500 passes for each batch, and should leave time for the other.
        most = min(max(int(budget.passes / 8 / 500), 1), MOST_BATCHES["site"] // 2)
        examples = self.kept[:most] if per == "site" else self.kept
        with torch.enable_grad():
            fit_and_store(
                adapter, examples, per, budget.share(0.4), self.progress, self.options.seed
            )
        return model

    def _partly_disturbed(self, examples: list[Example]) -> list[Example]:
        """Fitting needs no labels, so a disturbed batch is added after every third one."""
        kinds, found = list(self.judge.disturbed), []
        for index, example in enumerate(examples):
            found.append(example)
            if kinds and index % 3 == 2:
                inputs = disturbed(example.inputs, index + 1)[kinds[index // 3 % len(kinds)]]
                found.append(example._replace(inputs=inputs))
        return found

    def choose(self, tolerance: float) -> Converted:
        best, model = self._sampling(tolerance)
        sampling, shown = best, []
        per_sample = (best.seconds or 0) / model.samples

        def consider(name: str, make: Callable[[], Converted], least_seconds: float) -> Candidate:
            nonlocal best, model
            if name not in self.tried and least_seconds >= (best.seconds or 0):
                shown.append(Candidate(name, f"skipped: it cannot be faster than {best.name}"))
                return shown[-1]
            if name not in self.tried and self.budget.is_spent() and name != "forward":
                shown.append(Candidate(name, "skipped: the time is up"))
                return shown[-1]
            if name not in self.tried:
                self._try(name, make, best.seconds or 0)
            found, made, bound = self.tried[name]
            if bound <= tolerance:
                found = found._replace(verdict="slower")
                if (found.seconds or 0) < (best.seconds or 0):
                    best, model = found, made
            elif found.seconds is not None and max(found[2:4]) <= tolerance:  # type: ignore[type-var, operator]
                is_elsewhere = (found.disturbed_error or 0) > 2 * tolerance
                verdict = "too far on disturbed rows" if is_elsewhere else "too near the tolerance"
                found = found._replace(verdict=verdict)
            shown.append(found)
            return found

        forward = consider("forward", lambda: self._converted(method="forward"), 0.0)
        floor = forward.seconds or 2 * self.plain_seconds
        per_output = METHODS["adjoint"].passes_per_output * min(per_sample, self.plain_seconds)
        consider(
            "adjoint",
            lambda: self._converted(method="adjoint"),
            floor + self.judge.width * per_output,
        )
        for per, name in _NAMES.items():
            if forward.seconds is None and (per == "site" or not self.needs_calibration):
                shown.append(Candidate(name, "skipped: refused like the forward method"))
            else:
                consider(name, lambda per=per: self._calibrated(per), floor / _WORTH_A_FIT)  # type: ignore[misc]
        candidates = [c._replace(verdict="chosen") if c is best else c for c in (*shown, sampling)]
        notes = *self.judge.notes, *dict.fromkeys(self.budget.notes)
        report = Choice(tuple(candidates), tolerance, self.samples, self.plain_seconds, notes)
        options = dataclasses.replace(
            model._estimator.options, falls_back=True, check=self.options.check
        )
        model._build(options)
        model._adopt(OwnState(options, SpotCheck(options, tolerance), report))
        model._warned = set()
        return model


def _candidate(
    name: str, verdict: str, found: Agreement, elsewhere: float, seconds: float
) -> Candidate:
    errors = found.std_error, found.mean_error, found.equivalent_samples
    return Candidate(name, verdict, *errors, seconds, elsewhere)


def _joined(parts: tuple[Moments, ...]) -> Moments:
    """Several batches' moments of one output, as rows of equal length."""
    if len({y.shape[1:] for y in parts}) > 1 or not parts[0].shape:
        parts = tuple(y.rearrange(torch.flatten) for y in parts)
    return Moments(torch.cat([y.mean for y in parts]), torch.cat([y.var for y in parts]))


def auto(
    net: nn.Module,
    batches: Iterable[Any],
    *,
    tolerance: float = 0.1,
    seconds: float = 240.0,
    class_dim: int | None = None,
    unpack: Callable[[Any], Any] | None = None,
    max_batches: int | None = 64,
    seed: int | None = None,
    progress: bool = True,
    **options: Any,
) -> Converted:
    """The fastest converted model that is within `tolerance` of MC dropout on held-out rows.

    It tries the forward method, its calibrations and the adjoint method. Sampling, with as many
    samples as it takes, is the last resort. The result's `report` says how each of them did. A
    candidate must be within the tolerance for every output, allowing for how little was measured,
    and within twice the tolerance on disturbed rows. Under torch.distributed each rank chooses
    alone.

    Args:
        net: The trained model, which is left as it is.
        batches: As for `calibrate`: unlabelled inputs like those to come, in batches of the size
            to come, since the fastest method depends on it. A fifth is held out, which must give at
            least 8 values of each output.
        tolerance: For the std error, and for the mean's error in stds. 0.1 is about 10%. It must be
            at least 0.005.
        seconds: The time budget, which the calibrations keep to. The reference for one batch, and
            the check of the sampling method, are finished however long they take.
        class_dim: The class axis, if the model gives logits. Then what `classify` returns is fitted
            and judged, in place of the logits' stds.
        unpack: Maps a batch of any other form to one that `calibrate` takes.
        max_batches: The most that are read; None is all.
        seed: For the search, and for the model if it samples. Timings may still change the choice.
        progress: Whether to show progress bars.
        **options: Those of `convert`, such as `outputs` and `noise`, other than the method's.
    """
    if not LEAST_TOLERANCE <= tolerance < math.inf or not seconds > 0:
        raise ValueError(
            f"tolerance must be finite and at least {LEAST_TOLERANCE}, and seconds positive, got "
            f"{tolerance} and {seconds}"
        )
    if taken := [name for name in _CHOSEN_HERE if name in options]:
        raise TypeError(f"auto chooses {taken[0]} itself; use vp.convert to set it")
    sampler = convert(net, method="sampling", seed=seed, **options)
    target = Target(class_dim is not None, class_dim)
    with torch.inference_mode(False), torch.no_grad(), alone():
        examples = read_examples(batches, unpack, max_batches, progress, seed)
        model = Search(sampler, examples, tolerance, seconds, progress, target).choose(tolerance)
    report: Any = model.report
    if (error := max(report.chosen.std_error, report.chosen.mean_error)) > tolerance:
        warnings.warn(
            f"{model.samples} samples, the most that were tried, leave an error of {error:.2f}. "
            "Outputs that seldom move, as after a ReLU or a saturated softmax, need very many: "
            "convert the model up to its logits, or allow more seconds or a larger tolerance",
            stacklevel=2,
        )
    return model
