"""The fit of sigma points: Adam on a few rows at a time, judged on rows that are held out."""

import dataclasses
import functools
import math
from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from ..._accuracy import MOMENTS, Target, variance_floor, without_masked
from ..._convert import bar
from ..._methods import Estimate
from ..._moments import Moments, widen
from ..._reference import Inputs
from ..._rules import Calibration, PointSet, Request
from ..adapter import ModelAdapter
from ..examples import Budget, Example
from ..wide_outputs import thinned
from .free import FreePoints
from .rows import in_pieces, separable_rows
from .survey import Survey
from .tiles import in_tiles

_MOST_STEPS, _LEAST_STEPS = 1200, 24
_STEP_PASSES = 2.5  # what a step costs for each point, in plain passes
_WARM_UP, _CLIPPED_NORM = 0.1, 0.3
_FASTEST_RATE, _SLOWEST_RATE, _FEW_CHANNELS = 0.05, 0.02, 1000
_GOING_ON = 0.6  # of the rate, for more steps on the same points
_FIRST_SIZE = 6  # of the points' numbers, in steps
_STEEPEST_LOG = 1.5  # beyond this log-ratio of variances the loss goes on as a straight line


def _loss(outputs: list[Moments], example: Example) -> Tensor:
    """About the squared std error plus the squared mean error, averaged over the outputs.

    With d = log(sampled variance / ours), (eᵈ − d − 1) / 2 is least where ours is the true
    variance, however few the samples are.
    """
    parts = []
    for ours, truth, halves in zip(outputs, example.sampled, example.halves, strict=True):
        ours, floor = without_masked(ours, truth), variance_floor(truth, halves.axis)
        gap = torch.where(truth.var > 0, widen(ours.mean) - truth.mean, 0)
        var, true_var = ours.var + floor, truth.var + floor
        ratio = true_var.log() - var.log()
        bounded = ratio.clamp_max(_STEEPEST_LOG)
        of_std = (bounded.exp() * (1 + ratio - bounded) - ratio - 1) / 2
        gap = gap * ((true_var + var.detach()) / 2).rsqrt()
        of_mean = 2 * F.huber_loss(gap, torch.zeros_like(gap), reduction="none")
        counted = example.counted(Moments(of_mean, of_std))
        parts.append((counted.mean + counted.var).sum() / max(counted.var.numel(), 1))
    return torch.stack(parts).mean()


class PointFitter:
    """Fits sets of points to one model and one set of batches, which have their sampled moments."""

    def __init__(
        self, adapter: ModelAdapter, survey: Survey, examples: list[Example], seed: int | None
    ) -> None:
        assert adapter.engine is not None
        self.estimator, self.target = adapter.engine.estimator, adapter.target
        plain_outputs = functools.partial(Survey().watch, self.estimator)
        self.survey, (self.examples, self.size) = survey, in_tiles(examples, plain_outputs)
        self.generator = None if seed is None else torch.Generator().manual_seed(seed)
        self.rows = separable_rows(self.examples[0], plain_outputs)
        # Each channel adds its own jitter to the outputs, so a wide model takes smaller steps.
        channels = max(sum(own.size for own in survey.places.values()), _FEW_CHANNELS)
        self.rate = max(_FASTEST_RATE * (_FEW_CHANNELS / channels) ** 0.25, _SLOWEST_RATE)
        self.latest: FreePoints | None = None
        self.was_short_of_steps = False

    def outputs(self, points: PointSet, inputs: Inputs, target: Target) -> list[Moments]:
        """All points run at once, as autograd needs."""
        estimator, count = self.estimator, len(points.weights)
        options = dataclasses.replace(estimator.options, method="points", samples=count)
        request = Request(options, Calibration(points=points))

        def run(inputs: Inputs, request: Request) -> Estimate:
            request = request._replace(is_small=True, keeps_graph=torch.is_grad_enabled())
            return estimator.run(estimator.plans.plan_for(inputs), inputs, request)

        return thinned(target.estimate(run, inputs, request))

    def _plan(self, count: int, budget: Budget, most_steps: int) -> tuple[int, list[Example]]:
        """The number of steps, and what they run on. A small budget goes to steps of fewer rows."""
        whole_steps = budget.passes / (_STEP_PASSES * count * self.size)
        pieces = max(min(math.ceil(most_steps / whole_steps), self.rows // 2), 1)
        steps = min(max(int(whole_steps * pieces), _LEAST_STEPS), most_steps)
        self.was_short_of_steps = steps < most_steps
        examples = [piece for example in self.examples for piece in in_pieces(example, pieces)]
        return steps, examples

    @torch.no_grad()
    def _started(self, count: int, example: Example) -> FreePoints:
        """New points, whose variances have about the right size on this batch."""
        free = FreePoints(self.survey, count, _FIRST_SIZE * self.rate, self.generator)
        if self.latest is not None:
            free.start_from(self.latest)
        for readout in free.readouts.values():
            readout.raw["gain"] -= 2 * math.log(free.size)
        judged = zip(
            self.outputs(free.fitted(), example.inputs, self.target), example.sampled, strict=True
        )
        ratios = [
            (truth.var.nansum() / y.var.nansum()).log().nan_to_num(0, 0, 0) for y, truth in judged
        ]
        for index, readout in free.readouts.items():
            readout.raw["gain"] += ratios[0 if self.target.is_classifier else index]
        outputs = self.outputs(free.fitted(), example.inputs, MOMENTS)
        for index, readout in free.readouts.items():
            readout.take_units(outputs[index], self.generator)
        return free

    def _shuffled(self, examples: list[Example]) -> Iterator[Example]:
        while True:
            order = torch.randperm(len(examples), generator=self.generator, device="cpu")
            yield from (examples[index] for index in order.tolist())

    def fit(self, count: int, budget: Budget, progress: bool, length: float = 1.0) -> PointSet:
        """One cycle of the learning rate, with at most this share of the usual steps.

        It starts from the last fit's points, if there was one.
        """
        steps, examples = self._plan(count, budget, math.ceil(length * _MOST_STEPS))
        if self.latest is not None and self.latest.count == count:
            free, rate = self.latest, _GOING_ON * self.rate
        else:
            free, rate = self._started(count, examples[0]), self.rate
        self.latest = free
        parameters = [tensor.requires_grad_() for tensor in free.parameters()]
        optimiser = torch.optim.Adam(parameters, betas=(0.9, 0.98), eps=1e-12, foreach=True)
        batches, time_left = self._shuffled(examples), budget.countdown()
        for step in bar(range(steps), progress, desc=f"fitting {count} points", unit="step"):
            if (left := time_left()) <= 0:
                break
            done, example = step / steps, next(batches)
            cycle = min((step + 1) / (_WARM_UP * steps), (1 - done) / (1 - _WARM_UP), left)
            optimiser.param_groups[0]["lr"] = rate * cycle
            optimiser.zero_grad()
            with torch.enable_grad():
                loss = _loss(self.outputs(free.fitted(), example.inputs, self.target), example)
                loss.backward(inputs=parameters)
            for parameter in parameters:
                if parameter.grad is not None:
                    parameter.grad.nan_to_num_(0, 0, 0)
            torch.nn.utils.clip_grad_norm_(parameters, _CLIPPED_NORM)
            optimiser.step()
        with torch.no_grad():
            return free.fitted().moved(Tensor.detach)
