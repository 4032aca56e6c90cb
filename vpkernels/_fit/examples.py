"""Batches with their sampled moments, and how far a calibration is from those."""

import copy
import itertools
import math
import random
import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._accuracy import (
    Evidence,
    Halves,
    evidence_from,
    log_std_ratio,
    pooled,
    variance_floor,
    without_masked,
)
from .._convert import BatchReader, bar
from .._moments import Moments, widen
from .._reference import NOTHING_IS_RANDOM, Inputs
from .._seeding import seeded
from .adapter import Fit, ModelAdapter
from .ranks import from_every_rank, summed
from .sampled_reference import ReferenceSampler

_LEAST_BATCHES = 10
_HELD_SHARE = 5  # one part in this many
_MEAN_WEIGHT = 2
_OUT_OF_TIME = "The time ran out, so the result depends on this machine's speed."
_LEAST_SAMPLES, _ENOUGH_VALUES = 12, 1 << 21  # the latter for one batch, over its samples


class NotFinite(ValueError):
    """A method's variances have overflowed, or are NaN, so there is nothing to fit."""


class OutOfTime(Exception):
    """Some work would end too long after the deadline, so it is not begun."""


def require_data(count: int) -> None:
    if sum(from_every_rank(count)) == 0:
        raise ValueError("batches is empty")


class Example(NamedTuple):
    """A batch's inputs, with the sampled moments of its outputs once they have been drawn."""

    inputs: Inputs
    halves: Sequence[Halves] = ()
    part: tuple[float, float] = (0.0, 1.0)  # the share of each output's first axis that counts
    target: Any = None  # its labels, if it came with any

    @property
    def sampled(self) -> list[Moments]:
        return [pooled(halves) for halves in self.halves]

    def counted_halves(self) -> list[Halves]:
        return [own._replace(moments=tuple(map(self.counted, own.moments))) for own in self.halves]  # type: ignore[arg-type]

    def counted(self, y: Moments) -> Moments:
        """The rows that count, or the values that do if the rows are too few to be shared out."""
        if self.part == (0.0, 1.0):
            return y
        y = y if y.shape and y.shape[0] >= _HELD_SHARE else y.rearrange(torch.flatten)
        rows = slice(*(round(y.shape[0] * end) for end in self.part))
        return y.rearrange(lambda t: t[rows])


def require_noise(examples: Sequence[Example]) -> None:
    """Raises if the outputs were the same in every sample."""
    outputs = [y for example in examples for y in example.sampled]
    if not any(from_every_rank(bool(outputs))):
        raise ValueError("the model has no floating-point output")
    if not any(from_every_rank(any(bool(y.var.any()) for y in outputs))):
        raise ValueError(NOTHING_IS_RANDOM)


def read_examples(
    reader: BatchReader,
    batches: Iterable[Any],
    most: int | None,
    progress: bool,
    seed: int | None,
) -> list[Example]:
    """A loader that shuffles draws from the global generator, so the seed is set for it."""
    with seeded(None if isinstance(batches, Sequence) else seed, only_torch=True):
        parsed = list(reader.read(batches, most, progress, "reading"))
    require_data(len(parsed))
    return [Example(batch.inputs, target=batch.target) for batch in parsed]


class Budget:
    """A time limit. Work is planned by counting `passes`, so that a seed always gives one result.

    The clock can only cut the work short, and `notes` then says so.
    """

    def __init__(self, seconds: float, seconds_per_pass: float) -> None:
        self.passes = seconds / seconds_per_pass
        self.deadline = [time.perf_counter() + seconds]  # shared with its shares, as are the notes
        self.grace = max(seconds / 5, 2.0)  # by which the last step of a search may overrun
        self.notes: list[str] = []

    def share(self, fraction: float) -> "Budget":
        part = copy.copy(self)
        part.passes *= fraction
        return part

    def extend(self, seconds: float) -> None:
        self.deadline[0] += seconds

    def seconds_left(self) -> float:
        return self.deadline[0] - time.perf_counter()

    def has_time_for(self, seconds: float) -> bool:
        if not (has_time := seconds <= self.seconds_left()):
            self.notes.append(_OUT_OF_TIME)
        return has_time

    def require_time_for(self, seconds: float, work: str) -> None:
        if not self.has_time_for(seconds - self.grace):
            raise OutOfTime(f"{work} takes about {seconds:.0f} seconds")

    def is_spent(self) -> bool:
        return not self.has_time_for(0.0)

    def countdown(self) -> Callable[[], float]:
        """A function that gives 1 until a quarter of the time that is left now remains.

        Then it falls to 0 at the deadline, so that a fit can lower its rate before it must stop.
        """
        last_part = max(self.seconds_left(), 1e-9) / 4

        def left() -> float:
            share = self.seconds_left() / last_part
            if share < 1:
                self.notes.append(_OUT_OF_TIME)
            return min(share, 1.0)

        return left

    def can_afford(self, passes: float) -> bool:
        return passes <= self.passes and not self.is_spent()


def sampled(
    reference: ReferenceSampler,
    examples: list[Example],
    samples: int | None,
    budget: Budget,
    progress: bool,
) -> list[Example]:
    """Without `samples`, the size of the first batch's outputs and the budget decide how many.

    Then the batches for which the budget has not even the fewest samples are left out, and so are
    those that would leave a fit less than a quarter of the time.
    """
    is_planned, time_left = samples is None, budget.countdown()
    if is_planned and examples:
        examples = examples[: max(int(budget.passes / _LEAST_SAMPLES), _LEAST_BATCHES)]
        values = sum(
            half.moments[0].var.numel() for half in reference.halves(examples[0].inputs, 4)
        )
        needed = min(max(_ENOUGH_VALUES // max(values, 1), 32), 100)
        samples = max(int(min(needed, budget.passes / len(examples))), _LEAST_SAMPLES)
    found: list[Example] = []
    for example in bar(examples, progress, desc="sampling", unit="batch"):
        if is_planned and len(found) >= _HELD_SHARE and time_left() < 1:
            break
        halves = reference.halves(example.inputs, max(samples or 0, 4), is_stratified=True)
        found.append(example._replace(halves=halves))
    return found


@torch.no_grad()
def evidence_of(
    outputs: Callable[[Inputs], list[Moments]], examples: Sequence[Example]
) -> list[list[Evidence]]:
    """For each output, the evidence from each example's counted rows."""
    by_example = []
    for example in examples:
        pairs = zip(outputs(example.inputs), example.counted_halves(), strict=True)
        by_example.append([evidence_from(example.counted(y), halves) for y, halves in pairs])
    by_output = itertools.zip_longest(*by_example)
    return [[rows for rows in output if rows is not None] for output in by_output]


def split(examples: list[Example]) -> tuple[list[Example], list[Example]]:
    """Those to fit to, and those held out. Few batches give their outputs' last rows, since an
    input need not be divisible: a graph, say."""
    if len(examples) >= _HELD_SHARE:
        # Not every fifth: batches may come in a cycle, of lengths or classes.
        draw, groups = random.Random(0).randrange, range(len(examples) // _HELD_SHARE)
        held = [group * _HELD_SHARE + draw(_HELD_SHARE) for group in groups]
        return [e for i, e in enumerate(examples) if i not in held], [examples[i] for i in held]
    cuts = [(e, e.part[1] - (e.part[1] - e.part[0]) / _HELD_SHARE) for e in examples]
    return (
        [e._replace(part=(e.part[0], cut)) for e, cut in cuts],
        [e._replace(part=(cut, e.part[1])) for e, cut in cuts],
    )


def split_for_a_fit(examples: list[Example]) -> tuple[list[Example], list[Example]]:
    """As `split`, for examples that have their samples. A single value cannot be shared out."""
    kept, held = split(examples)
    has_values = any(e.counted(y).var.numel() for e in held for y in e.sampled)
    return (kept, held) if any(from_every_rank(has_values)) else (examples, examples)


def _log_std_bias(halves: Halves, is_noisy: Tensor) -> Tensor:
    """E[log(sampled std / std)] of stratified halves. For Gaussian samples it is that of a χ².

    It is in proportion to the noise of the log-std, so it is less where the halves differ less.
    """
    whole = torch.tensor(sum(halves.counts) / 2 - 1, device="cpu")  # half the degrees of freedom
    gaussian_bias = float(whole.digamma() - whole.log()) / 2
    gaussian_noise = float((whole / 2).polygamma(1)) / 2
    first, second = (y.var for y in halves.moments)
    squares = log_std_ratio(first, second, 1e-6 * (first + second)).square()
    noise = torch.where(is_noisy, squares, 0).sum() / is_noisy.sum().clamp_min(1)
    return gaussian_bias * (noise / gaussian_noise).clamp_max(1)


def losses(outputs: list[Moments], example: Example) -> Tensor:
    """For each output value: log(std / sampled std)² + 2 (the mean's error in stds)²."""
    parts = []
    if not outputs:
        raise ValueError("the model has no floating-point output")
    for ours, halves in zip(outputs, example.counted_halves(), strict=True):
        sampled = pooled(halves)
        ours = without_masked(example.counted(ours), sampled)
        floor = variance_floor(sampled, halves.axis)
        is_noisy = sampled.var > floor
        ratio = log_std_ratio(ours.var, sampled.var, floor)
        ratio = ratio + _log_std_bias(halves, is_noisy) * is_noisy
        gap = torch.where(is_noisy, widen(ours.mean) - sampled.mean, 0)
        # Where every sample happened to be about equal, the std says little about the gap.
        scale = torch.maximum(sampled.var, ours.var.detach() / 4).clamp_min(floor)
        parts.append((ratio.square() + _MEAN_WEIGHT * gap.square() / scale).flatten())
    # Each output must be close, so one of few values weighs as much as one of many.
    size = sum(map(len, parts)) / len(parts)
    return torch.cat([part * (size / max(len(part), 1)) for part in parts])


@torch.no_grad()
def mean_loss(adapter: ModelAdapter, fit: Fit, examples: list[Example]) -> float:
    """Over all ranks. Infinite if it is not finite."""
    totals = torch.zeros(2, dtype=torch.float64, device="cpu")
    for example in examples:
        found = losses(adapter.outputs(example.inputs, fit), example)
        totals += totals.new_tensor([found.sum().item(), len(found)])
    total, count = summed(totals).tolist()
    return total / max(count, 1) if math.isfinite(total) else math.inf
