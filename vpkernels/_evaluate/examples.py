"""Batches as users give them, their sampled moments, and how far a calibration is from those."""

import itertools
import math
import random
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from tqdm import tqdm

from .._convert.core.structure import map_leaves, moments_in
from .._convert.reference import Inputs
from .._moments import Moments, widen
from .adapter import Fit, ModelAdapter
from .monte_carlo import ReferenceSampler, as_call
from .std_error import log_std_ratio, variance_floor, without_masked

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


def from_every_rank(value: Any) -> list[Any]:
    if not (dist.is_available() and dist.is_initialized()):
        return [value]
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def summed(values: Tensor) -> Tensor:
    """Over the ranks, on the host."""
    return torch.stack(from_every_rank(values.detach().cpu())).sum(0)


def require_data(count: int) -> None:
    if sum(from_every_rank(count)) == 0:
        raise ValueError("batches is empty")


class Example(NamedTuple):
    """A batch's inputs, with the sampled moments of its outputs once they have been drawn."""

    inputs: Inputs
    sampled: Sequence[Moments] = ()
    samples: int = 0
    part: tuple[float, float] = (0.0, 1.0)  # the share of each output's first axis that counts

    def counted(self, y: Moments) -> Moments:
        size = y.mean.numel()
        return y.rearrange(lambda t: t.flatten()[slice(*(round(size * end) for end in self.part))])


def sampled(
    reference: ReferenceSampler,
    examples: list[Example],
    samples: int | None,
    seconds: float,
    progress: bool,
) -> list[Example]:
    """Without `samples`, the first batch shows how many are needed, and affordable."""
    done, count = [], samples or _LEAST_SAMPLES
    if samples is None and examples:
        reference.moments(examples[0].inputs, count, is_stratified=True)  # which checks the model
        start = time.perf_counter()
        outputs = moments_in(reference.moments(examples[0].inputs, count, is_stratified=True)[0])
        affordable = count * seconds / (len(examples) * (time.perf_counter() - start))
        needed = min(max(_ENOUGH_VALUES // max(sum(y.var.numel() for y in outputs), 1), 32), 100)
        count = max(int(min(needed, affordable)), _LEAST_SAMPLES)
    for example in bar(examples, progress, desc="sampling", unit="batch"):
        outputs = moments_in(reference.moments(example.inputs, count, is_stratified=True)[0])
        done.append(example._replace(sampled=outputs, samples=count))
    return done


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


def losses(adapter: ModelAdapter, fit: Fit, example: Example) -> Tensor:
    """For each output value: log(std / sampled std)² + 2 (the mean's error in stds)²."""
    parts, outputs = [], moments_in(adapter.run(*example.inputs, fit))
    if not outputs:
        raise ValueError("the model has no floating-point output")
    for ours, sampled in zip(outputs, example.sampled, strict=True):
        ours, floor = without_masked(ours, sampled), variance_floor(sampled.var)
        ours, sampled = example.counted(ours), example.counted(sampled)
        is_noisy = sampled.var > floor
        ratio = log_std_ratio(ours.var, sampled.var, floor)
        ratio = ratio + _log_std_bias(example.samples) * is_noisy
        gap = torch.where(is_noisy, widen(ours.mean) - sampled.mean, 0)
        # Where every sample happened to be about equal, the std says little about the gap.
        scale = torch.maximum(sampled.var, ours.var.detach() / 4).clamp_min(floor)
        parts.append(ratio.square() + _MEAN_WEIGHT * gap.square() / scale)
    return torch.cat(parts)


@torch.no_grad()
def mean_loss(adapter: ModelAdapter, fit: Fit, examples: list[Example]) -> float:
    """Over all ranks. Infinite if it is not finite."""
    totals = torch.zeros(2, dtype=torch.float64, device="cpu")
    for example in examples:
        found = losses(adapter, fit, example)
        totals += totals.new_tensor([found.sum().item(), len(found)])
    total, count = summed(totals).tolist()
    return total / max(count, 1) if math.isfinite(total) else math.inf
