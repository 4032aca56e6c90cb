"""The candidates that `vp.auto` has measured, and the fastest of those that passed."""

import enum
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from .._accuracy import Agreement, Target
from .._convert import Candidate, Converted
from .._rules import Refusal
from .adapter import ModelAdapter
from .examples import Budget, NotFinite, OutOfTime
from .judge import SURENESS, Judge
from .timing import Clock, seconds_once

_HOPELESS = 2  # times the best candidate's seconds
_HEADROOM = 1.04  # for fresh inputs, which are seldom quite like the held-out ones


class Goal(NamedTuple):
    """What is judged, and how close it must be."""

    tolerance: float
    target: Target


class Finding(enum.Enum):
    """What measuring a candidate has shown. The value is its text in the report."""

    PASSED = "slower"  # which it is, unless it is chosen
    NOT_FINITE = "its moments are not finite"
    TOO_FAR = "too far"
    TOO_FAR_ELSEWHERE = "too far on disturbed rows"
    TOO_NEAR = "too near the tolerance"


class Measurement(NamedTuple):
    """A candidate's errors on held-out rows and on disturbed ones, and its time."""

    errors: Agreement
    disturbed_error: float
    seconds: float

    def finding(self, tolerance: float) -> Finding:
        if not math.isfinite(self.errors.error()):
            return Finding.NOT_FINITE
        if self.errors.error() > tolerance or self.errors.worst_column > 2 * tolerance:
            return Finding.TOO_FAR
        if self.disturbed_error > 2 * tolerance:
            return Finding.TOO_FAR_ELSEWHERE
        return Finding.TOO_NEAR if self.least_tolerance() > tolerance else Finding.PASSED

    def lacks_only_evidence(self, tolerance: float) -> bool:
        """Whether it is too near, but would pass if its error were known to be as measured."""
        would_pass = _HEADROOM * self.errors.error(SURENESS / 3) <= tolerance
        return would_pass and self.finding(tolerance) is Finding.TOO_NEAR

    def least_tolerance(self) -> float:
        """The one at which it would pass."""
        others = self.errors.worst_column / 2, self.disturbed_error / 2
        return max(_HEADROOM * self.errors.error(SURENESS), *others)


class Candidates:
    """Measures converted models on the judge's rows, and keeps a line of the report for each."""

    def __init__(self, judge: Judge, goal: Goal, budget: Budget, clock: Clock) -> None:
        self.judge, self.goal, self.budget, self.clock = judge, goal, budget, clock
        self.lines: dict[str, Candidate] = {}
        self.passed: dict[str, Converted] = {}
        self.failures: dict[str, Exception] = {}
        self.seconds_to_beat = math.inf

    def _call_of(self, model: Converted) -> Callable[[], Any]:
        return ModelAdapter(model, self.goal.target).timed_call(*self.judge.held[0].inputs)

    def seconds_of(self, model: Converted) -> float:
        return self.clock(model.engine.options, self._call_of(model))

    def fastest(self) -> str:
        return min(self.passed, key=lambda name: self.lines[name].seconds or 0, default="sampling")

    def skip(self, name: str, reason: str) -> None:
        self.lines[name] = Candidate(name, f"skipped: {reason}")

    def add(self, name: str, model: Converted, found: Measurement, finding: Finding) -> None:
        errors = found.errors.std_error, found.errors.mean_error, found.errors.equivalent_samples
        numbers = *errors, found.seconds, found.disturbed_error
        self.lines[name] = Candidate(name, finding.value, *numbers)
        if finding is Finding.PASSED:
            self.passed[name] = model
            self.seconds_to_beat = min(self.seconds_to_beat, found.seconds)

    def consider(
        self, name: str, make: Callable[[], Converted], least_seconds: float
    ) -> Measurement | None:
        """Measures the candidate, unless it cannot win or there is no time to make it."""
        if least_seconds >= self.seconds_to_beat:
            self.skip(name, f"it cannot be faster than {self.fastest()}")
        elif self.budget.is_spent():
            self.skip(name, "the time is up")
        else:
            return self.measure(name, make)
        return None

    def measure(self, name: str, make: Callable[[], Converted]) -> Measurement | None:
        """A candidate that fails gets a line that says why, and the search goes on."""
        try:
            model = make()
            if (took := self._first_seconds(model)) > 0.2 + _HOPELESS * self.seconds_to_beat:
                self.skip(name, f"it takes {took / self.seconds_to_beat:.0f} times as long")
                return None
            found = self._measurement(model)
        except OutOfTime as cause:
            self.skip(name, str(cause))
            return None
        except (Refusal, NotFinite, torch.OutOfMemoryError) as cause:
            what = "refused" if isinstance(cause, Refusal) else "failed"
            self.lines[name] = Candidate(name, f"{what}: {cause}")
            self.failures[name] = cause.with_traceback(None)
            return None
        self.add(name, model, found, found.finding(self.goal.tolerance))
        return found

    def _measurement(self, model: Converted) -> Measurement:
        """A candidate that would be the fastest so far gets more evidence if it lacks only that."""
        outputs, seconds = ModelAdapter(model, self.goal.target).outputs, self.seconds_of(model)
        while True:
            found = Measurement(*self.judge.measure(outputs), seconds)
            is_fastest = seconds < self.seconds_to_beat
            may_win = is_fastest and found.lacks_only_evidence(self.goal.tolerance)
            if not (may_win and self.judge.double_the_evidence(self.budget)):
                return found

    def _first_seconds(self, model: Converted) -> float:
        """The time of one call. A slow one is made again, since it may have compiled kernels."""
        took = seconds_once(self._call_of(model))
        if took <= 0.2 + _HOPELESS * self.seconds_to_beat:
            return took
        again = seconds_once(self._call_of(model))
        self.budget.extend(max(took - again, 0.0))
        return again
