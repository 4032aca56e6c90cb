"""The search behind `vp.auto`: which candidates it tries, in which order, and with what budget."""

import dataclasses
import math
from collections.abc import Callable, Collection
from typing import Any

import torch

from .._accuracy import Agreement, SpotCheck, Target
from .._compat import multiplies_bfloat16
from .._convert import Candidate, Choice, Converted, OwnState, converted
from .._methods import METHODS
from .._rules import NeedsCalibration, Refusal
from .adapter import ModelAdapter
from .calibration import MOST_BATCHES, fit_and_store
from .disturb import disturbed
from .examples import Budget, Example, sampled, split
from .fewest_samples import MOST_SAMPLES, SampleCount, SamplingTrial, least_samples
from .fit_channels import PROMISING, is_short_of_steps
from .free_sites import try_once
from .judge import SURENESS, Judge
from .sampled_reference import ReferenceSampler
from .timing import seconds_of, seconds_once

_HOPELESS = 2  # times the best candidate's seconds
_WORTH_A_FIT = 0.85  # a calibration is never faster than none, and times are no finer than this
_WORTH_A_FORMULA, _MOST_GAIN = 1.3, 4  # in samples saved by integrating the last dropout
_TIMED_SAMPLES, _WANTED_BATCHES = 8, 4
_SHARES = {
    "reference": 0.2,
    "samples to fit to": 0.2,
    "channel": 0.55,
    "site": 0.1,
}  # of the budget
_SITE_PASSES = 500  # what a fit per site takes for each batch
_PER_SITE, _PER_CHANNEL = "forward, calibrated per site", "forward, calibrated per channel"


class Search:
    """Measures candidates on held-out rows, and keeps the fastest that is within the tolerance."""

    def __init__(
        self,
        sampler: Converted,
        examples: list[Example],
        tolerance: float,
        seconds: float,
        progress: bool,
        target: Target,
    ) -> None:
        self.net, self.options = sampler.engine.net, sampler.engine.options
        self.tolerance, self.target, self.progress = tolerance, target, progress
        self.reference = ReferenceSampler(sampler, self.options.seed, target)
        self.budget = Budget(seconds, self.reference.nominal_seconds(examples[0].inputs))
        self.kept, held = split(examples)
        # With these the reference's own error is about half of the tolerance.
        self.samples = 2 * min(max(round(1 / tolerance**2), 24), MOST_SAMPLES)
        share = self.budget.share(_SHARES["reference"])
        # Rows differ more than samples do, so a small budget goes to more rows first.
        if share.passes < self.samples * min(len(held), _WANTED_BATCHES):
            self.samples = max(self.samples // 2, 48)
        self.judge = Judge(self.reference, held, self.samples, share, progress)
        self.plain_seconds = seconds_of(self.reference.plain_call(held[0].inputs))
        self.tried: dict[str, Candidate] = {}
        self.passed: dict[str, Converted] = {}
        self.notes: list[str] = []
        self.needs_calibration = False
        self.seconds_to_beat = math.inf

    def choose(self, methods: Collection[str]) -> Converted:
        """The fastest candidate of these methods. Its report lists all that were considered."""
        per_sample, sampling_seconds = self.plain_seconds, math.inf
        if "sampling" in methods:  # its exact cost takes long to find, and may not be needed
            few = self._converted(method="sampling", samples=_TIMED_SAMPLES)
            per_sample = seconds_of(self._timed(few)) / _TIMED_SAMPLES
            sampling_seconds = per_sample * least_samples(self.tolerance)
            self.seconds_to_beat = 4 * sampling_seconds  # outputs with heavy tails need that many
        floor = self._try_forward() if "forward" in methods else 2 * self.plain_seconds
        each = METHODS["adjoint"].passes_per_output * min(per_sample, self.plain_seconds)
        adjoint_seconds = floor + self.judge.width * each  # at the least
        adjoint = "adjoint", lambda: self._converted(method="adjoint"), adjoint_seconds
        # With few outputs it is quick to try. With many it would take the time that a fit needs.
        if "adjoint" in methods and adjoint_seconds < sampling_seconds / 2:
            self._consider(*adjoint)
        if "forward" in methods:
            self._try_calibrations(floor / _WORTH_A_FIT)
        if "adjoint" in methods and "adjoint" not in self.tried:
            self._consider(*adjoint)
        # Samples in bfloat16 may take a third of the time.
        if "sampling" in methods and (
            not self.passed or sampling_seconds < 3 * self.seconds_to_beat
        ):
            self._try_sampling()
        elif "sampling" in methods:
            self._skip("sampling", f"it cannot be faster than {self._fastest()}")
        return self._chosen()

    def _converted(self, **changes: Any) -> Converted:
        options = dataclasses.replace(self.options, falls_back=False, check=False, **changes)
        model = converted(self.net, options)
        model.engine.estimator.plans = self.reference.estimator.plans
        return model

    def _timed(self, model: Converted) -> Callable[[], Any]:
        return ModelAdapter(model, self.target).timed_call(*self.judge.held[0].inputs)

    def _fastest(self) -> str:
        return min(self.passed, key=lambda name: self.tried[name].seconds or 0, default="sampling")

    def _skip(self, name: str, reason: str) -> None:
        self.tried[name] = Candidate(name, f"skipped: {reason}")

    def _record(
        self, name: str, verdict: str, found: Agreement, elsewhere: float, seconds: float
    ) -> None:
        errors = found.std_error, found.mean_error, found.equivalent_samples
        self.tried[name] = Candidate(name, verdict, *errors, seconds, elsewhere)

    # One pass

    def _try_forward(self) -> float:
        """Returns its seconds, which no other one-pass candidate can beat."""
        self._measure("forward", lambda: self._converted(method="forward"))
        return self.tried["forward"].seconds or 2 * self.plain_seconds

    def _try_calibrations(self, least_seconds: float) -> None:
        """Per channel comes first: where that is far off, one ρ for each site is too."""
        is_refused = self.tried["forward"].seconds is None
        if is_refused and not self.needs_calibration:
            self._skip(_PER_CHANNEL, "refused like the forward method")
        else:
            self._consider(_PER_CHANNEL, lambda: self._calibrated("channel"), least_seconds)
        per_channel = self.tried[_PER_CHANNEL]
        error = max(per_channel.std_error or 0, per_channel.mean_error or 0)
        if is_refused:
            self._skip(_PER_SITE, "refused like the forward method")
        elif error > 2 * self.tolerance:
            self._skip(_PER_SITE, "even per channel is too far")
        else:
            self._consider(_PER_SITE, lambda: self._calibrated("site"), least_seconds)
        is_near = per_channel.verdict.startswith("too") and error <= PROMISING * self.tolerance
        if is_near and (
            self.budget.notes or is_short_of_steps(self.budget.share(_SHARES["channel"]))
        ):
            self.notes.append(
                "The calibration per channel came close, and was short of time. With more seconds "
                "it would probably pass."
            )

    def _consider(self, name: str, make: Callable[[], Converted], least_seconds: float) -> None:
        if least_seconds >= self.seconds_to_beat:
            self._skip(name, f"it cannot be faster than {self._fastest()}")
        elif self.budget.is_spent():
            self._skip(name, "the time is up")
        else:
            self._measure(name, make)

    def _measure(self, name: str, make: Callable[[], Converted]) -> None:
        try:
            model, limit = make(), 0.2 + _HOPELESS * self.seconds_to_beat
            if (took := seconds_once(self._timed(model))) > limit:
                again = seconds_once(self._timed(model))  # it may only have been compiling kernels
                self.budget.extend(max(took - again, 0.0))
                took = again
            if took > limit:  # it is not worth waiting for the other batches
                return self._skip(name, f"it takes {took / self.plain_seconds:.0f} passes")
            found, elsewhere = self.judge.measure(ModelAdapter(model, self.target).outputs)
            seconds = seconds_of(self._timed(model))
        except Refusal as cause:
            self.needs_calibration |= isinstance(cause, NeedsCalibration)
            self.tried[name] = Candidate(name, f"refused: {cause}")
            return
        self._record(name, self._verdict(found, elsewhere), found, elsewhere, seconds)
        if self.tried[name].verdict == "slower":
            self.passed[name] = model
            self.seconds_to_beat = min(self.seconds_to_beat, seconds)

    def _verdict(self, found: Agreement, elsewhere: float) -> str:
        if not math.isfinite(found.error()):
            return "its moments are not finite"
        if found.error() > self.tolerance:
            return "too far"
        if elsewhere > 2 * self.tolerance:
            return "too far on disturbed rows"
        return "too near the tolerance" if found.error(SURENESS) > self.tolerance else "slower"

    def _calibrated(self, per: str) -> Converted:
        model, budget = self._converted(method="forward"), self.budget.share(_SHARES[per])
        adapter, seed = ModelAdapter(model, self.target), self.options.seed
        try_once(adapter, self.kept, per)
        if not self.kept[0].halves:
            kept, share = self._partly_disturbed(), self.budget.share(_SHARES["samples to fit to"])
            self.kept = sampled(self.reference, kept, None, share, self.progress)
        most = min(max(int(budget.passes / _SITE_PASSES), 1), MOST_BATCHES["site"] // 2)
        examples = self.kept[:most] if per == "site" else self.kept
        with torch.enable_grad():
            fit_and_store(adapter, examples, per, budget, self.progress, seed, self.tolerance)
        return model

    def _partly_disturbed(self) -> list[Example]:
        """Fitting needs no labels, so a disturbed batch is added after every third one."""
        kinds, found = list(self.judge.disturbed), []
        for index, example in enumerate(self.kept):
            found.append(example)
            if kinds and index % 3 == 2:
                inputs = disturbed(example.inputs, index + 1)[kinds[index // 3 % len(kinds)]]
                found.append(example._replace(inputs=inputs))
        return found

    # Sampling

    def _try_sampling(self) -> None:
        """It is the last resort, so it counts as passed even where the samples are too few."""
        trial = SamplingTrial(self._converted(method="sampling"), self.target, self.judge)
        least = least_samples(self.tolerance)
        always_allowed = max(8 * least, 96)
        if (gain := trial.last_dropout_gain()) > _WORTH_A_FORMULA:
            self.options = dataclasses.replace(self.options, exact_last_dropout=True)
            trial.model = self._converted(method="sampling")
            least = max(round(least / min(gain, _MOST_GAIN)), 4)
        found = trial.fewest(self.tolerance, least, self.budget, always_allowed)
        is_last_resort = not self.passed
        if not is_last_resort and found.errors.error() > self.tolerance:
            return self._skip("sampling", f"{found.samples} samples are too few")
        self._add_sampling(found, bfloat16=False)
        if not multiplies_bfloat16(self.judge.held[0].sampled[0].mean.device):
            return None
        if (rounding := trial.rounding_error()) > self.tolerance / 2:
            return self._skip("sampling in bfloat16", f"rounding adds an error of {rounding:.2f}")
        return self._add_sampling(found.with_rounding(rounding, self.tolerance), bfloat16=True)

    def _add_sampling(self, found: SampleCount, bfloat16: bool) -> None:
        model = self._converted(method="sampling", samples=found.samples, bfloat16=bfloat16)
        exactly = " with the last dropout exact" * self.options.exact_last_dropout
        name = f"sampling, {found.samples} samples{exactly}{' in bfloat16' * bfloat16}"
        self._record(name, "slower", *found[1:], seconds_of(self._timed(model)))
        self.passed[name] = model

    def _chosen(self) -> Converted:
        if not self.passed:
            verdicts = "; ".join(f"{c.name}: {c.verdict}" for c in self.tried.values())
            raise ValueError(
                f"no candidate is within the tolerance ({verdicts}). Allow the sampling method, "
                "or a larger tolerance"
            )
        best, has_sampling = self._fastest(), any(n.startswith("sampling") for n in self.tried)
        self.tried[best] = self.tried[best]._replace(verdict="chosen")
        notes = *self.judge.notes, *dict.fromkeys(self.budget.notes), *self.notes
        numbers = self.tolerance, self.samples, self.plain_seconds
        model, report = self.passed[best], Choice(tuple(self.tried.values()), *numbers, notes)
        changes: Any = {"falls_back": has_sampling, "check": self.options.check}
        options = dataclasses.replace(model.engine.options, **changes)
        model.engine.take(OwnState(options, SpotCheck(options, self.tolerance), report))
        return model
