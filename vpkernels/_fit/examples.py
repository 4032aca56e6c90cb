"""Batches as users give them, their sampled moments, and how far a calibration is from those."""

import copy
import itertools
import math
import random
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from tqdm import tqdm

from .._accuracy import Halves, log_std_ratio, pooled, row_errors, variance_floor, without_masked
from .._moments import Moments, widen
from .._reference import Inputs
from .._rules import map_leaves
from .._seeding import seeded
from .adapter import Fit, ModelAdapter
from .ranks import from_every_rank, summed
from .sampled_reference import ReferenceSampler, as_call

_HELD_SHARE = 5  # one part in this many
_MEAN_WEIGHT = 2
_LEAST_SAMPLES, _ENOUGH_VALUES = 12, 1 << 21  # the latter for one batch, over its samples


class Batch(NamedTuple):
    """One item of the user's iterable, taken apart."""

    inputs: Inputs
    target: Any  # labels, if it came with any


def bar(items: Iterable[Any] | None, progress: bool, **options: Any) -> Any:
    return tqdm(items, leave=False, disable=not progress, **options)


def _trackable(value: Any) -> Any:
    """A loader may reuse its buffers, and an inference tensor cannot enter a graph."""
    if isinstance(value, Moments):
        return value.rearrange(_trackable)
    return value.detach().clone() if isinstance(value, Tensor) else value


def _parsed(item: Any) -> Batch:
    inputs, target = item, None
    if type(item) in (tuple, list):
        if len(item) not in (1, 2):
            raise ValueError(
                f"a batch has {len(item)} parts, but must be an input, an (input, target) pair "
                "or a dict of keyword arguments. Pass unpack=, a function from a batch to those"
            )
        inputs, target = item[0], item[1] if len(item) == 2 else None
    call = ((), dict(inputs)) if isinstance(inputs, Mapping) else as_call(inputs, None)
    return Batch(map_leaves(_trackable, call), target)


def read_batches(
    batches: Iterable[Any],
    unpack: Callable[[Any], Any] | None,
    most: int | None,
    progress: bool,
    doing: str,
) -> Iterator[Batch]:
    if isinstance(batches, Tensor | Mapping | Moments):
        raise TypeError("batches must be an iterable of batches; for a single batch pass [batch]")
    try:
        total: Any = min(len(batches), most or math.inf)  # type: ignore[arg-type]
    except TypeError:
        total = most
    items = bar(itertools.islice(batches, most), progress, total=total, desc=doing, unit="batch")
    return (_parsed(item if unpack is None else unpack(item)) for item in items)


def on_device_of(model: nn.Module, inputs: Inputs) -> Inputs:
    """The inputs on the device of the model's parameters, if those have one."""
    devices = {parameter.device for parameter in model.parameters()}
    if len(devices) != 1:
        return inputs
    (device,) = devices
    return map_leaves(lambda x: x.to(device) if isinstance(x, Tensor) else x, inputs)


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

    def counted(self, y: Moments) -> Moments:
        """The rows that count, or the values that do if the rows are too few to be shared out."""
        if self.part == (0.0, 1.0):
            return y
        y = y if y.shape and y.shape[0] >= _HELD_SHARE else y.rearrange(torch.flatten)
        rows = slice(*(round(y.shape[0] * end) for end in self.part))
        return y.rearrange(lambda t: t[rows])


def read_examples(
    batches: Iterable[Any],
    unpack: Callable[[Any], Any] | None,
    most: int | None,
    progress: bool,
    seed: int | None,
) -> list[Example]:
    """A loader that shuffles draws from the global generator, so the seed is set for it."""
    with seeded(None if isinstance(batches, Sequence) else seed, only_torch=True):
        parsed = list(read_batches(batches, unpack, most, progress, "reading"))
    require_data(len(parsed))
    return [Example(batch.inputs, target=batch.target) for batch in parsed]


class Budget:
    """A time limit. Work is planned by counting `passes`, so that a seed always gives one result.

    The clock can only cut the work short, and `notes` then says so.
    """

    def __init__(self, seconds: float, seconds_per_pass: float) -> None:
        self.passes = seconds / seconds_per_pass
        self.deadline = [time.perf_counter() + seconds]  # shared with its shares, as are the notes
        self.notes: list[str] = []

    def share(self, fraction: float) -> "Budget":
        part = copy.copy(self)
        part.passes *= fraction
        return part

    def extend(self, seconds: float) -> None:
        self.deadline[0] += seconds

    def is_spent(self) -> bool:
        if is_spent := time.perf_counter() > self.deadline[0]:
            self.notes.append("The time ran out, so the result depends on this machine's speed.")
        return is_spent

    def can_afford(self, passes: float) -> bool:
        return passes <= self.passes and not self.is_spent()


def sampled(
    reference: ReferenceSampler,
    examples: list[Example],
    samples: int | None,
    budget: Budget,
    progress: bool,
) -> list[Example]:
    """Without `samples`, the size of the first batch's outputs and the budget decide how many."""
    if samples is None and examples:
        values = sum(
            half.moments[0].var.numel() for half in reference.halves(examples[0].inputs, 4)
        )
        needed = min(max(_ENOUGH_VALUES // max(values, 1), 32), 100)
        samples = max(int(min(needed, budget.passes / len(examples))), _LEAST_SAMPLES)
    return [
        example._replace(
            halves=reference.halves(example.inputs, max(samples or 0, 4), is_stratified=True)
        )
        for example in bar(examples, progress, desc="sampling", unit="batch")
    ]


@torch.no_grad()
def evidence_of(
    outputs: Callable[[Inputs], list[Moments]], examples: Sequence[Example]
) -> list[list[Tensor]]:
    """For each output, the `row_errors` of each example's counted rows."""
    by_example = [
        [
            row_errors(example.counted(y), Halves((example.counted(a), example.counted(b)), counts))
            for y, ((a, b), counts) in zip(outputs(example.inputs), example.halves, strict=True)
        ]
        for example in examples
    ]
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


def _log_std_bias(samples: int) -> float:
    """E[log(sampled std / std)], which is that of a χ² for Gaussian samples."""
    half = torch.tensor((samples - 1) / 2, device="cpu")
    return float(half.digamma() - half.log()) / 2


def losses(outputs: list[Moments], example: Example) -> Tensor:
    """For each output value: log(std / sampled std)² + 2 (the mean's error in stds)²."""
    parts = []
    if not outputs:
        raise ValueError("the model has no floating-point output")
    for ours, halves in zip(outputs, example.halves, strict=True):
        sampled = pooled(halves)
        ours, floor = without_masked(ours, sampled), variance_floor(sampled.var)
        ours, sampled = example.counted(ours), example.counted(sampled)
        is_noisy = sampled.var > floor
        ratio = log_std_ratio(ours.var, sampled.var, floor)
        ratio = ratio + _log_std_bias(sum(halves.counts)) * is_noisy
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
