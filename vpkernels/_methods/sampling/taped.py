"""The sampler whose first sample is the model's own run, while a tape replays the others."""

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from ..._compat import autocast_dtypes, has_storage
from ..._moments import Moments, widen
from ..._rules import Request
from ..._sample_moments import GroupedMoments, group_sums, moments_from_sums
from .base import Sampler, Samples, first_sample
from .tape import Batched, Tape, Unbatchable


def _joined(chunks: Iterable[list[Tensor]]) -> list[Tensor]:
    """For each value, its samples from all chunks."""
    by_value = zip(*chunks, strict=True)
    return [parts[0] if len(parts) == 1 else torch.cat(parts) for parts in by_value]


class Taped(Sampler):
    """A value's payload holds its place on the tape. Memory does not grow with the samples."""

    def __init__(self, request: Request) -> None:
        super().__init__(request)
        self.tape, self.autocast = Tape(), autocast_dtypes()
        self.records = torch.is_grad_enabled()
        self.cells: list[list[Tensor]] = []  # the steps' plain operands
        self.by_storage: dict[int, list[list[Tensor]]] = {}

    def would_fit_in_a_stack(self) -> bool:
        """Whether the stacked sampler would have given the same result, in no more memory."""
        return self.samples <= self.tape.chunk_size() and not self.has_other_draws

    def hold(self, tensor: Tensor) -> list[Tensor]:
        self.cells.append(cell := [tensor])
        if has_storage(tensor):
            self.by_storage.setdefault(tensor.untyped_storage().data_ptr(), []).append(cell)
        return cell

    def before_write(self, tensor: Tensor) -> None:
        if has_storage(tensor):
            for cell in self.by_storage.pop(tensor.untyped_storage().data_ptr(), ()):
                cell[0] = cell[0].clone()

    def step(
        self,
        batched: Batched,
        inputs: Sequence[Samples],
        firsts: Sequence[Tensor] | None = None,
        func: Any = None,
    ) -> list[Samples]:
        if autocast_dtypes() != self.autocast:
            raise Unbatchable("the model switches autocast itself")
        firsts = firsts or first_sample(batched, inputs)
        if self.records:  # the model may have switched gradients off for this step
            firsts = [first.detach() for first in firsts]
            batched = batched if torch.is_grad_enabled() else torch.no_grad()(batched)
        # The model may branch on the shape of what masks and indices select, unseen by any output.
        tensors = *firsts, *[x.first for x in inputs]
        is_selecting = not all(x.is_floating_point() for x in tensors)
        is_selecting |= "unique" in getattr(func, "__name__", "")
        places = self.tape.record(batched, [x.held for x in inputs], tensors, firsts, is_selecting)
        return [Samples(place, first) for place, first in zip(places, firsts, strict=True)]

    def _replayed(self, values: Sequence[Samples]) -> Iterator[list[Tensor]]:
        # One chunk of all samples is quicker than the first sample and a chunk of the others.
        start = int(self.samples > self.tape.chunk_size())
        if start:
            yield [value.first[None] for value in values]
        play = self.tape.player([value.held for value in values])
        yield from self.tape.in_chunks(play, range(start, self.samples))

    def _tracked(self) -> list[Tensor]:
        """The operands that gradients are recorded for."""
        if not (self.records and torch.is_grad_enabled()):
            return []
        return [cell[0] for cell in self.cells if cell[0].requires_grad]

    def _recomputed(self, function: Callable[[range], Any], samples: range) -> Any:
        """The function's result. Its backward pass runs it again, with the same draws."""
        generators = self.generators
        start = None if generators is None else generators.state()

        def again(*operands: Tensor) -> Any:
            if generators is not None and start is not None:
                generators.set_state(start)
            return function(samples)

        # The operands are passed so that torch objects if one of them changes in the meantime.
        return checkpoint(again, *self._tracked(), use_reentrant=False, preserve_rng_state=False)

    def _tracked_stacks(
        self, play: Callable[[range], list[Tensor]], samples: range
    ) -> list[Tensor]:
        """These samples with gradients, for which one chunk's graph is held at a time."""
        chunks = self.tape.in_chunks(functools.partial(self._recomputed, play), samples)
        return _joined(chunks)

    def stacks(self, values: Sequence[Samples]) -> list[Tensor]:
        if self._tracked():
            play = self.tape.player([value.held for value in values])
            return self._tracked_stacks(play, range(self.samples))
        return _joined(self._replayed(values))

    def chunks(self, values: Sequence[Samples]) -> Iterable[list[Tensor]]:
        return [self.stacks(values)] if self._tracked() else self._replayed(values)

    def statistics(self, values: Sequence[Samples]) -> list[Any]:
        if self._tracked() and self.batch_dim is None:
            return self._tracked_moments(values)
        totals = [GroupedMoments(self.samples, self.group, self.batch_dim) for _ in values]
        with torch.no_grad():
            for chunk in self._replayed(values):
                for total, samples in zip(totals, chunk, strict=True):
                    total.add(samples)
        return [total.result() for total in totals]

    def _tracked_moments(self, values: Sequence[Samples]) -> list[Moments]:
        """Whole groups of samples give terms that only add up, so no sample has to be kept."""
        play, size = self.tape.player([value.held for value in values]), self.tape.chunk_size()
        centres, group = [widen(value.first) for value in values], self.group

        def sums_of(samples: range) -> list[Tensor]:
            if len(samples) > size:
                stacks = self._tracked_stacks(play, samples)
            else:
                stacks = _joined(self.tape.in_chunks(play, samples))
            return [group_sums(y, centre, group) for y, centre in zip(stacks, centres, strict=True)]

        block, totals = max(size // group, 1) * group, [0.0] * len(values)
        for start in range(0, self.samples, block):
            sums = self._recomputed(sums_of, range(start, min(start + block, self.samples)))
            totals = [total + own for total, own in zip(totals, sums, strict=True)]
        groups, pairs = -(-self.samples // group), zip(totals, values, strict=True)
        return [moments_from_sums(total, value.first, groups) for total, value in pairs]  # type: ignore[arg-type]
