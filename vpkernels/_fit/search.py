"""The search behind `vp.auto`: which candidates it tries, in which order, and with what budget."""

import dataclasses
import functools
import math
import warnings
from collections.abc import Collection
from typing import Any

import torch

from .._accuracy import SpotCheck, worst
from .._compat import multiplies_bfloat16
from .._convert import Choice, Converted, OwnState, converted
from .._methods import METHODS
from .._rules import NeedsCalibration
from .adapter import ModelAdapter
from .calibration import MOST_BATCHES, fit_and_store
from .candidates import Candidates, Finding, Goal, Measurement
from .disturb import disturbed
from .examples import Budget, Example, evidence_of, sampled, split, split_for_a_fit
from .fewest_samples import (
    MOST_SAMPLES,
    SampleCount,
    SamplingTrial,
    count_from_the_reference,
    least_samples,
)
from .fit_channels import LEAST_CALLS, ChannelFitter, is_short_of_steps
from .free_sites import try_once
from .judge import Judge
from .points.fit import PointFitter
from .points.rounds import FIRST_POINTS, ROUNDS, next_count
from .points.survey import surveyed
from .sampled_reference import ReferenceSampler
from .timing import Clock, seconds_once

_WORTH_A_FIT = 0.85  # a calibration is never faster than none, and times are no finer than this
_WORTH_A_FORMULA, _MOST_GAIN = 1.3, 4  # in samples saved by integrating the last dropout
_TIMED_SAMPLES, _WANTED_BATCHES, _LEAST_REFERENCE = 8, 4, 48
# Of the budget. They add up to more than 1, since few models get far with every fit.
_SHARES = {
    "reference": 0.15,
    "samples to fit to": 0.2,
    "channel": 0.5,
    "channel again": 0.75,
    "site": 0.1,
}
_OVERFITTED = 1.25  # held-out rows' error over that of the rows that were fitted to
_PROMISING = 1.5  # times the tolerance: from within this, more fitting may get there
_WITHIN_REACH = 1.25  # the same, for as much fitting as the rest of the budget allows
_SITE_PASSES = 500  # what a fit per site takes for each batch
_LEAST_PASSES = 300  # what the least reference and one candidate take, with their overheads
_TRIAL_RUNS = 7  # of the sampling method, for one try at finding its number of samples
_PER_SITE, _PER_CHANNEL = "forward, calibrated per site", "forward, calibrated per channel"


class Search:
    """Tries candidates in the order of their cost, and keeps the fastest that is close enough."""

    def __init__(
        self,
        sampler: Converted,
        examples: list[Example],
        goal: Goal,
        seconds: float,
        progress: bool,
        clock: Clock,
    ) -> None:
        self.net, self.options = sampler.engine.net, sampler.engine.options
        (self.tolerance, self.target), self.progress = goal, progress
        self.reference = ReferenceSampler(sampler, self.options.seed, self.target)
        self.budget = Budget(seconds, self.reference.nominal_seconds(examples[0].inputs))
        self.kept, held = split(examples)
        self.plain_seconds = clock(None, plain := self.reference.plain_call(held[0].inputs))
        if (least := _LEAST_PASSES * seconds_once(plain)) > max(seconds, 1):
            warnings.warn(
                f"the budget of {seconds:g} seconds is too short: on this model and these batches "
                f"vp.auto needs at least {least:.0f}. It goes on, and takes about that long",
                stacklevel=3,
            )
        # With these the reference's own error is about half of the tolerance.
        samples = 2 * min(max(round(1 / self.tolerance**2), 24), MOST_SAMPLES)
        share = self.budget.share(_SHARES["reference"])
        # Rows differ more than samples do, so a small budget goes to more rows first.
        for _ in range(2):
            if share.passes < samples * min(len(held), _WANTED_BATCHES):
                samples = max(samples // 2, _LEAST_REFERENCE)
        self.judge = Judge(self.reference, held, samples, share, progress)
        self.candidates = Candidates(self.judge, goal, self.budget, clock)
        self.notes: list[str] = []

    def choose(self, methods: Collection[str]) -> Converted:
        """The fastest candidate of these methods. Its report lists all that were considered."""
        candidates, per_sample, sampling_seconds = self.candidates, self.plain_seconds, math.inf
        if "sampling" in methods:  # its exact cost takes long to find, and may not be needed
            per_sample = self._seconds_of_samples(_TIMED_SAMPLES) / _TIMED_SAMPLES
            sampling_seconds = per_sample * least_samples(self.tolerance)
            candidates.seconds_to_beat = 4 * sampling_seconds  # heavy tails need that many
        reserve = self._reserve_for(sampling_seconds) if "sampling" in methods else 0.0
        self.budget.extend(-reserve)
        floor = self._try_forward() if "forward" in methods else 2 * self.plain_seconds
        each = METHODS["adjoint"].passes_per_output * min(per_sample, self.plain_seconds)
        adjoint_seconds = floor + self.judge.width * each  # at the least
        adjoint = "adjoint", lambda: self._converted(method="adjoint"), adjoint_seconds
        # With few outputs it is quick to try. With many it would take the time that a fit needs.
        if "adjoint" in methods and adjoint_seconds < sampling_seconds / 2:
            candidates.consider(*adjoint)
        if "forward" in methods:
            self._try_calibrations(floor / _WORTH_A_FIT)
        if "points" in methods:
            self._try_points()
        if "adjoint" in methods and "adjoint" not in candidates.lines:
            candidates.consider(*adjoint)
        self.budget.extend(reserve)
        # Samples in bfloat16 may take a third of the time.
        may_win = not candidates.passed or sampling_seconds < 3 * candidates.seconds_to_beat
        if "sampling" in methods and may_win:
            self._try_sampling(per_sample)
        elif "sampling" in methods:
            candidates.skip("sampling", f"it cannot be faster than {candidates.fastest()}")
        return self._chosen()

    def _reserve_for(self, sampling_seconds: float) -> float:
        """The time that the fits must leave for the last resort. They use half of the grace."""
        needed = _TRIAL_RUNS * sampling_seconds - self.budget.grace / 2
        return max(min(needed, self.budget.seconds_left() / 3), 0.0)

    def _converted(self, **changes: Any) -> Converted:
        options = dataclasses.replace(self.options, falls_back=False, check=False, **changes)
        model = converted(self.net, options)
        model.engine.estimator.plans = self.reference.estimator.plans
        return model

    def _seconds_of_samples(self, count: int, **changes: Any) -> float:
        model = self._converted(method="sampling", samples=count, **changes)
        return self.candidates.seconds_of(model)

    def _examples_to_fit(self) -> list[Example]:
        """Fitting needs no labels, so a disturbed batch is added after every third one."""
        if self.kept[0].halves:
            return self.kept
        kinds, found = list(self.judge.disturbed), []
        for index, example in enumerate(self.kept):
            found.append(example)
            if kinds and index % 3 == 2:
                inputs = disturbed(example.inputs, index + 1)[kinds[index // 3 % len(kinds)]]
                found.append(example._replace(inputs=inputs))
        share = self.budget.share(_SHARES["samples to fit to"])
        self.kept = sampled(self.reference, found, None, share, self.progress)
        return self.kept

    # One pass

    def _try_forward(self) -> float:
        """Returns its seconds, which no other one-pass candidate can beat."""
        found = self.candidates.measure("forward", lambda: self._converted(method="forward"))
        return 2 * self.plain_seconds if found is None else found.seconds

    def _try_calibrations(self, least_seconds: float) -> None:
        """Per channel comes first: where that is far off, one ρ for each site is too."""
        candidates, found = self.candidates, None
        refusal = candidates.failures.get("forward")
        if refusal is None or isinstance(refusal, NeedsCalibration):
            found = self._try_per_channel(least_seconds)
        else:
            candidates.skip(_PER_CHANNEL, "refused like the forward method")
        error = 0.0 if found is None else found.errors.error()
        if refusal is not None:
            candidates.skip(_PER_SITE, "refused like the forward method")
        elif error > 1.5 * self.tolerance:
            candidates.skip(_PER_SITE, "even per channel is too far")
        else:
            candidates.consider(_PER_SITE, self._per_site, least_seconds)
        has_failed = found is not None and _PER_CHANNEL not in candidates.passed
        was_short = self.budget.notes or is_short_of_steps(self.budget.share(_SHARES["channel"]))
        if has_failed and was_short and error <= _PROMISING * self.tolerance:
            self.notes.append(
                "The calibration per channel came close, and was short of time. With more seconds "
                "it would probably pass."
            )

    def _try_per_channel(self, least_seconds: float) -> Measurement | None:
        """A close fit that was short of steps gets more, since nothing later would be as fast."""

        def consider(share: float) -> Measurement | None:
            make = functools.partial(self._per_channel, share)
            return self.candidates.consider(_PER_CHANNEL, make, least_seconds)

        found = consider(_SHARES["channel"])
        if found is None or _PER_CHANNEL in self.candidates.passed or self.budget.is_spent():
            return found
        is_close = found.least_tolerance() <= _WITHIN_REACH * self.tolerance
        if is_close and is_short_of_steps(self.budget.share(_SHARES["channel"])):
            return consider(_SHARES["channel again"])
        return found

    @functools.cached_property
    def _channel_fitter(self) -> ChannelFitter:
        adapter = ModelAdapter(self._converted(method="forward"), self.target)
        call = functools.partial(try_once, adapter, self.kept, "channel")
        call()  # which may compile kernels
        shortest = LEAST_CALLS * seconds_once(call), "its shortest fit"
        self.budget.require_time_for(*shortest)
        examples = self._examples_to_fit()
        self.budget.require_time_for(*shortest)
        return ChannelFitter(adapter, *split_for_a_fit(examples), self.options.seed)

    @torch.enable_grad()
    def _per_channel(self, share: float) -> Converted:
        fit = self._channel_fitter.fit(self.budget.share(share), self.progress, self.tolerance)
        model = self._converted(method="forward")
        model.rho.adopt({site: rho for site, rho in fit.rhos.items() if rho}, fit.terms, None)
        return model

    def _per_site(self) -> Converted:
        model, budget = self._converted(method="forward"), self.budget.share(_SHARES["site"])
        adapter = ModelAdapter(model, self.target)
        try_once(adapter, self.kept, "site")
        most = min(max(int(budget.passes / _SITE_PASSES), 1), MOST_BATCHES["site"] // 2)
        examples = self._examples_to_fit()[:most]
        with torch.enable_grad():
            fit_and_store(adapter, examples, ["site"], budget, self.progress, self.options.seed)
        return model

    # Sigma points

    @functools.cached_property
    def _point_fitter(self) -> PointFitter:
        adapter = ModelAdapter(self._converted(method="points"), self.target)
        survey = surveyed(adapter, self.kept)
        return PointFitter(adapter, survey, self._examples_to_fit(), self.options.seed)

    def _with_points(self, count: int, share: float, length: float) -> Converted:
        points = self._point_fitter.fit(count, self.budget.share(share), self.progress, length)
        model = self._converted(method="points", samples=count)
        model.rho.adopt({}, {}, points)
        return model

    def _try_points(self) -> None:
        """Each round starts from the last one's points, with as many as its error calls for."""
        candidates, last, tried = self.candidates, None, set[int]()
        count = FIRST_POINTS // 2 if candidates.passed else FIRST_POINTS  # then only few could win
        for share, length in ROUNDS:
            name = f"points, {count} of them"
            make = functools.partial(self._with_points, count, share, length)
            least = self._seconds_of_samples(count) / _WORTH_A_FIT if candidates.passed else 0.0
            if name in candidates.passed or not (found := candidates.consider(name, make, least)):
                break
            may_go_on = self._point_fitter.was_short_of_steps and count not in tried
            tried.add(count)
            last, excess = found, found.least_tolerance() / self.tolerance
            if not (count := next_count(count, excess, length < 1, may_go_on)):
                break
        if last is not None:
            self._advise_on_points(last)

    def _advise_on_points(self, last: Measurement) -> None:
        fitter = self._point_fitter
        if last.least_tolerance() > 2 * self.tolerance or fitter.latest is None:
            return
        if fitter.was_short_of_steps or self.budget.notes:
            self.notes.append("The fit of points was short of time. More seconds would pay.")
        outputs = functools.partial(fitter.outputs, fitter.latest.fitted(), target=self.target)
        own = worst(evidence_of(outputs, fitter.examples[:_WANTED_BATCHES]))
        if last.errors.error() > _OVERFITTED * own.error():
            self.notes.append(
                "The points do better on the rows that they saw. More rows would pay."
            )

    # Sampling

    def _try_sampling(self, per_sample: float) -> None:
        """It is the last resort, so it counts as passed even where the samples are too few."""
        least, candidates = least_samples(self.tolerance), self.candidates
        seconds = max(self.budget.seconds_left(), 0) + self.budget.grace
        if (tries := seconds / (_TRIAL_RUNS * least * per_sample)) < 1:
            if candidates.passed:
                return candidates.skip("sampling", "the time is up")
            self.notes.append("There was no time to find the fewest samples that would do.")
            found = count_from_the_reference(self.judge, self.tolerance)
            return self._add_sampling(found, bfloat16=False)
        trial = SamplingTrial(self._converted(method="sampling"), self.target, self.judge)
        always_allowed = max(8 * least, 96)
        if (gain := trial.last_dropout_gain()) > _WORTH_A_FORMULA:
            self.options = dataclasses.replace(self.options, exact_last_dropout=True)
            trial.model = self._converted(method="sampling")
            least = max(round(least / min(gain, _MOST_GAIN)), 4)
        found = trial.fewest(self.tolerance, least, self.budget, always_allowed, tries < 2)
        if candidates.passed and found.errors.error() > self.tolerance:
            return candidates.skip("sampling", f"{found.samples} samples are too few")
        self._add_sampling(found, bfloat16=False)
        if not multiplies_bfloat16(self.judge.held[0].sampled[0].mean.device):
            return None
        if (rounding := trial.rounding_error()) > self.tolerance / 2:
            reason = f"rounding adds an error of {rounding:.2f}"
            return candidates.skip("sampling in bfloat16", reason)
        return self._add_sampling(found.with_rounding(rounding, self.tolerance), bfloat16=True)

    def _add_sampling(self, found: SampleCount, bfloat16: bool) -> None:
        name = f"sampling, {found.samples} samples"
        if self.options.exact_last_dropout:
            name += " with the last dropout exact"
        if bfloat16:
            name += " in bfloat16"
        is_long = found.samples * self.plain_seconds > 1  # then time is in proportion to samples
        timed = min(found.samples, _TIMED_SAMPLES) if is_long else found.samples
        seconds = self._seconds_of_samples(timed, bfloat16=bfloat16) * found.samples / timed
        model = self._converted(method="sampling", samples=found.samples, bfloat16=bfloat16)
        measured = Measurement(found.errors, found.disturbed_error, seconds)
        self.candidates.add(name, model, measured, Finding.PASSED)

    def _chosen(self) -> Converted:
        lines = self.candidates.lines
        if not self.candidates.passed:
            verdicts = "; ".join(f"{line.name}: {line.verdict}" for line in lines.values())
            raise ValueError(
                f"no candidate is within the tolerance ({verdicts}). Allow the sampling method, "
                "or a larger tolerance"
            )
        best = self.candidates.fastest()
        lines[best] = lines[best]._replace(verdict="chosen")
        notes = *self.judge.notes, *dict.fromkeys(self.budget.notes), *self.notes
        numbers = self.tolerance, self.judge.samples, self.plain_seconds
        model, report = self.candidates.passed[best], Choice(tuple(lines.values()), *numbers, notes)
        may_sample = any(name.startswith("sampling") for name in lines)
        changes: Any = {"falls_back": may_sample, "check": self.options.check}
        changes["class_dim"] = self.target.class_dim
        options = dataclasses.replace(model.engine.options, **changes)
        model.engine.take(OwnState(options, SpotCheck(options, self.tolerance), report))
        return model
