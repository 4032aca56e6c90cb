"""How many samples the sampling method needs for a tolerance, and which short cuts it can take."""

import dataclasses
import math
from typing import Any, NamedTuple

import torch

from .._accuracy import Agreement, Draws, Target, enough_samples, own_error, pair_errors
from .._convert import Converted
from .._moments import Moments
from .._seeding import Generators, next_key
from .examples import Budget, Example
from .judge import SURENESS, Judge
from .wide_outputs import thinned

MOST_SAMPLES = 10000
_TRIAL_SAMPLES, _MARGIN = 16, 1.2


class SampleCount(NamedTuple):
    """A number of samples, and the errors that it leaves."""

    samples: int
    errors: Agreement
    disturbed_error: float

    def with_rounding(self, rounding: float, tolerance: float) -> "SampleCount":
        """With so many more samples that the error of `rounding` fits within the tolerance too."""
        share = 1 - (rounding / tolerance) ** 2

        def total(error: float) -> float:
            return (share * error**2 + rounding**2) ** 0.5

        std, mean = total(self.errors.std_error), total(self.errors.mean_error)
        errors = self.errors._replace(std_error=std, mean_error=mean)
        return SampleCount(math.ceil(self.samples / share), errors, total(self.disturbed_error))


def _joined(parts: tuple[Moments, ...]) -> Moments:
    """Several batches' moments of one output, as rows of equal length."""
    if len({y.shape[1:] for y in parts}) > 1 or not parts[0].shape:
        parts = tuple(y.rearrange(torch.flatten) for y in parts)
    return Moments(torch.cat([y.mean for y in parts]), torch.cat([y.var for y in parts]))


class SamplingTrial:
    """Runs a model of the sampling method on held-out rows, with any number of samples."""

    def __init__(self, model: Converted, target: Target, judge: Judge) -> None:
        self.model, self.target, self.judge = model, target, judge
        self.seeds = None if model.seed is None else Generators(model.seed + 1)

    def _outputs(self, examples: list[Example], **changes: Any) -> list[Moments]:
        options = dataclasses.replace(self.model.engine.options, **changes)
        request, by_example = self.model.engine.request(options), []
        for example in examples:
            outputs = self.target.estimate(self.model.engine.run, example.inputs, request)
            plan = self.model.engine.estimator.plans.plan_for(example.inputs)
            outputs = thinned(self.target.without_padding(plan, example.inputs, outputs))
            by_example.append([example.counted(y) for y in outputs])
        return [_joined(parts) for parts in zip(*by_example, strict=True)]

    def _sampler(self, examples: list[Example]) -> Draws:
        return Draws(
            lambda count: self._outputs(examples, samples=count, seed=next_key(self.seeds)),
            self._axes,
        )

    def _axes(self, outputs: list[Moments]) -> list[int | None]:
        return [halves.axis for halves in self.judge.held[0].halves]

    def last_dropout_gain(self) -> float:
        """How many times fewer samples have the same error, if the last dropout is integrated."""
        key, held = next_key(self.seeds), self.judge.held[:1]

        def sampler(is_exact: bool) -> Draws:
            seeds = Generators(key)  # the same masks with the formula and without it
            options = {"exact_last_dropout": is_exact}
            return Draws(
                lambda count: self._outputs(held, samples=count, seed=seeds.key(), **options),
                self._axes,
            )

        pairs = zip(sampler(False).draw(2), sampler(True).draw(2), strict=True)
        if all(torch.equal(drawn.var, exact.var) for drawn, exact in pairs):
            return 1.0  # the formula applies to no output
        drawn, exact = [own_error(sampler(flag), _TRIAL_SAMPLES, 32) for flag in (False, True)]
        return drawn.error() ** 2 / max(exact.error() ** 2, 1e-12)

    def fewest(
        self, tolerance: float, least: int, budget: Budget, always_allowed: int, is_hurried: bool
    ) -> SampleCount:
        """Sampling is unbiased, so two runs of it show its error, for any number of samples."""

        def may_go_on(count: int) -> bool:
            is_affordable = count <= always_allowed or budget.can_afford(4 * count)
            return count <= MOST_SAMPLES and is_affordable

        sampler = self._sampler(self.judge.held[:2])
        # Fewer values measure the error more roughly, which costs more samples but less time now.
        values = 128 if budget.can_afford(64 * least) else 32
        count, found = enough_samples(
            sampler, least, tolerance, may_go_on, SURENESS, values, is_hurried
        )
        elsewhere = 0.0
        for example in self.judge.disturbed.values():
            # A quarter of the samples would have twice the error, so they tell as much for less.
            sampler = self._sampler([example])
            few, own = enough_samples(
                sampler, max(count // 4, 2), 4 * tolerance, may_go_on, is_hurried=is_hurried
            )
            count = 4 * few if 4 * few > count + 4 and may_go_on(4 * few) else count
            elsewhere = max(elsewhere, own.error() * (few / count) ** 0.5)
        return SampleCount(count, found, elsewhere)

    def rounding_error(self) -> float:
        """How far bfloat16 moves the moments of the same few samples. Disturbed rows count half."""

        def error_on(example: Example) -> float:
            same: Any = {"samples": _TRIAL_SAMPLES, "seed": next_key(self.seeds)}
            both = [self._outputs([example], **same, bfloat16=flag) for flag in (False, True)]
            triples = zip(*both, self._axes(both[0]), strict=True)
            squares = [pair_errors(*each).mean(1) for each in triples]
            is_finite = all(y.var.isfinite().all() for y in both[1])
            return float(torch.cat(squares).nan_to_num(0).max()) ** 0.5 if is_finite else math.inf

        elsewhere = [error_on(example) / 2 for example in self.judge.disturbed.values()]
        return max([error_on(self.judge.held[0]), *elsewhere])


def count_from_the_reference(judge: Judge, tolerance: float) -> SampleCount:
    """A number of samples that needs no more draws, from the error of the judge's own.

    It is more than the fewest, since it takes no credit for stratified masks.
    """
    drawn, noise = judge.samples, 0.0
    for by_batch in zip(*[example.halves for example in judge.held], strict=False):
        squares = torch.cat([pair_errors(a, b, axis)[0] for (a, b), _, axis, _ in by_batch])
        noise = max(noise, float(squares.mean().nan_to_num(0)) / 4)
    per_sample = max(_MARGIN * noise * drawn, 1.0)  # the squared error of a mean is 1 / N
    count = min(max(math.ceil(per_sample / tolerance**2), 2), MOST_SAMPLES)
    std, mean = (noise * drawn / count) ** 0.5, count**-0.5
    return SampleCount(count, Agreement(std, 1.0, mean, count, std), max(std, mean))


def least_samples(tolerance: float) -> int:
    """How many Gaussian samples have a std error of `tolerance`."""
    return min(max(round(0.5 / tolerance**2), 4), MOST_SAMPLES)
