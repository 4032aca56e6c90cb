"""The steps after the first noise, recorded on one sample and replayed on chunks of the others."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

_CHUNK_BYTES = {"cpu": 1 << 23}  # of the largest step: beyond this the caches are lost
_ACCELERATOR_CHUNK_BYTES = 1 << 29
_MOST_SAMPLES = 256

Batched = Callable[..., Sequence[Tensor]]
"""From a range of samples and stacked operands to stacked results."""


class Unbatchable(Exception):
    """The model does something that only a loop over samples gets right."""


class Slot(NamedTuple):
    """The payload of an uncertain value: its place on the tape."""

    index: int  # type: ignore[assignment]
    first: Tensor  # its value in the first sample
    origin: Any = None  # see last_dropout.py

    def like(self) -> Tensor:
        return self.first


class _Step(NamedTuple):
    """One recorded call, between slots."""

    batched: Batched
    inputs: list[int]
    outputs: list[int]
    shapes: list[torch.Size]
    is_kept: bool  # it is replayed even if it leads nowhere, to check its shapes


class Tape:
    """The steps of one call that depend on noise."""

    def __init__(self) -> None:
        self.steps: list[_Step] = []
        self.slots = self.largest_bytes = 0
        self.device = "cpu"

    def record(
        self,
        batched: Batched,
        inputs: Sequence[Slot],
        firsts: Sequence[Tensor],
        is_kept: bool = False,
    ) -> list[Slot]:
        outputs = [Slot(self.slots + i, first) for i, first in enumerate(firsts)]
        indices = [slot.index for slot in inputs], [slot.index for slot in outputs]
        self.steps.append(_Step(batched, *indices, [first.shape for first in firsts], is_kept))
        self.slots += len(outputs)
        size = sum(slot.first.numel() * slot.first.element_size() for slot in (*inputs, *outputs))
        if size > self.largest_bytes:
            self.largest_bytes, self.device = size, firsts[0].device.type
        return outputs

    def replay(self, wanted: list[Slot], samples: int) -> Iterator[tuple[range, list[Tensor]]]:
        """The wanted slots for every sample, in even chunks that fit the memory."""
        play = self._player([slot.index for slot in wanted])
        budget = _CHUNK_BYTES.get(self.device, _ACCELERATOR_CHUNK_BYTES)
        most = min(max(1, budget // max(1, self.largest_bytes)), _MOST_SAMPLES)
        start = int(
            samples > most
        )  # one chunk of all samples is quicker than the first and a chunk
        if start:
            yield range(1), [slot.first[None] for slot in wanted]
        while start < samples:
            chunks_left = -(-(samples - start) // most)
            count = (samples - start) // chunks_left
            try:
                values = play(range(start, start + count))
            except torch.OutOfMemoryError:
                if count == 1:
                    raise
                most = count // 2
                continue
            yield range(start, start + count), values
            del values
            start += count

    def _player(self, wanted: list[int]) -> Callable[[range], list[Tensor]]:
        """It skips the steps that lead nowhere, and frees each value after its last use."""
        needed, plan = set(wanted), []
        for step in reversed(self.steps):
            if step.is_kept or needed.intersection(step.outputs):
                plan.append((step, {*step.inputs, *step.outputs} - needed))
                needed.update(step.inputs)

        def play(samples: range) -> list[Tensor]:
            values: dict[int, Tensor] = {}
            for step, dead in reversed(plan):
                results = step.batched(samples, *[values[i] for i in step.inputs])
                if [result.shape[1:] for result in results] != step.shapes:
                    raise Unbatchable("a shape depends on the noise")
                values.update(zip(step.outputs, results, strict=True))
                del results
                for index in dead:
                    del values[index]
            return [values[index] for index in wanted]

        return play
