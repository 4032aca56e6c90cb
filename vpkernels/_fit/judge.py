"""Held-out rows with their sampled moments, against which `vp.auto` measures its candidates."""

import time
from collections.abc import Callable, Sequence

import torch

from .._accuracy import Agreement, Halves, pooled, worst
from .._convert import bar
from .._moments import Moments
from .._reference import Inputs
from .disturb import disturbed
from .examples import Budget, Example, evidence_of, require_noise
from .sampled_reference import ReferenceSampler

LEAST_VALUES = 8  # of each output, among the held-out rows
SURENESS = 1.5  # an error counts as so many standard errors larger than it was measured to be
_MOST_DOUBLINGS = 2


def _is_finite(example: Example) -> bool:
    return all(y.var.isfinite().all() for half in example.halves for y in half.moments)


class Judge:
    """The reference on as many held-out batches as the budget allows, and on disturbed ones."""

    def __init__(
        self,
        reference: ReferenceSampler,
        held: Sequence[Example],
        samples: int,
        budget: Budget,
        progress: bool,
    ) -> None:
        self.reference, self.samples, self.progress = reference, samples, progress
        self.held: list[Example] = []
        began = time.perf_counter()
        for example in bar(held, progress, desc="reference", unit="batch"):
            is_enough = self.held and min(self._values()) >= LEAST_VALUES
            if is_enough and (samples * (len(self.held) + 1) > budget.passes or budget.is_spent()):
                break
            self._add(example)
        self._spare, self._seconds = held[len(self.held) :], time.perf_counter() - began
        self._doublings = 0
        require_noise(self.held)
        if min(self._values()) < LEAST_VALUES:
            raise ValueError(
                "too few rows: a fifth of them is held out, which gives "
                f"{min(self._values())} values of an output, and at least {LEAST_VALUES} are "
                "needed. Pass more batches; a few hundred rows measure an error well"
            )
        axis = reference.estimator.options.batch_dim
        rows = [y.mean.movedim(axis, 0) for y in self.held[0].sampled if y.mean.dim() > 1]
        self.width = sum(y.shape[1:].numel() for y in rows)  # the values in a row of the outputs
        self.disturbed: dict[str, Example] = {}
        self.notes: list[str] = []
        for name, inputs in disturbed(self.held[0].inputs, 0).items():
            self._add_disturbed(name, inputs, max(samples // 4, 32))

    def _values(self) -> list[int]:
        counts = [
            [example.counted(y).var.numel() for y in example.sampled] for example in self.held
        ]
        return [sum(by_batch) for by_batch in zip(*counts, strict=False)]

    def _add(self, example: Example) -> None:
        example = example._replace(halves=self.reference.halves(example.inputs, self.samples))
        if not example.halves:
            raise ValueError("the model has no floating-point output")
        if not _is_finite(example):
            raise ValueError("the model's own samples are not finite: check it and the batches")
        self.held.append(example)

    def _with_twice_the_samples(self, example: Example) -> Example:
        """All samples so far become one half, and as many new ones the other."""
        more = self.reference.halves(example.inputs, self.samples)
        pairs, counts = zip(example.halves, more, strict=True), (self.samples, self.samples)
        halves = [Halves((pooled(old), pooled(new)), counts, old.axis) for old, new in pairs]
        return example._replace(halves=halves)

    def double_the_evidence(self, budget: Budget) -> bool:
        """By more rows while there are some, and then by more samples. Returns whether it did."""
        needed, count = self._seconds - budget.grace, len(self.held)
        if self._doublings == _MOST_DOUBLINGS or not budget.has_time_for(needed):
            return False
        self._doublings += 1
        self._seconds *= 2
        if 2 * len(self._spare) >= count:
            added, self._spare = self._spare[:count], self._spare[count:]
            for example in bar(added, self.progress, desc="more reference", unit="batch"):
                self._add(example)
        else:
            held = bar(self.held, self.progress, desc="more reference", unit="batch")
            self.held = [self._with_twice_the_samples(example) for example in held]
            self.samples *= 2
        return True

    def _add_disturbed(self, name: str, inputs: Inputs, samples: int) -> None:
        """A model that cannot take this disturbance is spared it, and the report says so."""
        try:
            example = Example(inputs, self.reference.halves(inputs, samples))
            reason = None if _is_finite(example) else "its outputs are not finite"
        except torch.OutOfMemoryError:
            raise
        except (RuntimeError, ValueError, LookupError, AssertionError) as error:
            reason = f"{type(error).__name__}: {error}"
        if reason is None:
            self.disturbed[name] = example
        else:
            self.notes.append(f"The model was not tried on inputs {name} ({reason}).")

    def measure(self, outputs: Callable[[Inputs], list[Moments]]) -> tuple[Agreement, float]:
        """A candidate's worst output on held-out rows, and its worst error on disturbed ones."""
        found = worst(evidence_of(outputs, self.held), SURENESS)
        errors = [worst(evidence_of(outputs, [each])).error() for each in self.disturbed.values()]
        return found, max(errors, default=0.0)
