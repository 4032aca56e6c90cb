"""One call of a converted model, with the draws of MC dropout that it is compared with."""

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

from .._accuracy import Halves, Target, pooled
from .._methods import looped, sample
from .._moments import Moments
from .._reference import Inputs
from .._rules import Options, Request, Wanted, moments_in
from .._seeding import Generators

if TYPE_CHECKING:
    from .engine import Engine

_FIRST_HALF = 8  # draws


class CallToCheck:
    """It is the spot check's `CheckedCall`."""

    def __init__(self, engine: "Engine", target: Target, inputs: Inputs) -> None:
        self.engine, self.target, self.inputs = engine, target, inputs

    def estimate(self, options: Options) -> list[Moments]:
        request = self.engine.request(options)
        return self._counted(self.target.estimate(self.engine.run, self.inputs, request))

    def _counted(self, outputs: list[Moments]) -> list[Moments]:
        plan = self.engine.estimator.plans.plan_for(self.inputs)
        return self.target.without_padding(plan, self.inputs, outputs)

    def column_axes(self, outputs: list[Moments]) -> list[int | None]:
        return self.target.column_axes(self.engine.estimator.plans.plan_for(self.inputs), outputs)

    def _drawn(self, count: int, seed: int, then: Callable, by_the_loop: bool) -> list[Moments]:
        """The moments of `then` over independent samples."""
        estimator, own = self.engine.estimator, self.engine.options
        options = Options("sampling", samples=count, seed=seed, batch_dim=own.batch_dim)
        request = Request(options, wanted=Wanted(then), is_stratified=False)
        if by_the_loop:
            plan = estimator.plans.plan_for(self.inputs)
            return moments_in(looped(estimator, plan, self.inputs, request))
        return moments_in(sample(estimator, self.inputs, request).output)

    def two_draws(self, seed: int) -> list[Moments]:
        then, judged = self.target.sampled(self.engine.options.batch_dim)
        return self._counted(judged(self._drawn(2, seed, then, by_the_loop=False), 2))

    def halves(self, seed: int, by_the_loop: bool) -> Iterator[list[Halves]]:
        """All draws so far become one half, and as many new ones the other."""
        (then, judged), seeds = self.target.sampled(self.engine.options.batch_dim), Generators(seed)
        first = self._drawn(count := _FIRST_HALF, seeds.key(), then, by_the_loop)
        while True:
            second = self._drawn(count, seeds.key(), then, by_the_loop)
            both = [self._counted(judged(half, count)) for half in (first, second)]
            triples = zip(*both, self.column_axes(both[0]), strict=True)
            yield [Halves((a, b), (count, count), axis) for a, b, axis in triples]
            pairs = zip(first, second, strict=True)
            first, count = [pooled(Halves(pair, (count, count))) for pair in pairs], 2 * count
