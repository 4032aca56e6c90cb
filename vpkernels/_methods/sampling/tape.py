"""The steps after the first noise, recorded on one sample and replayed on chunks of the others."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

_CHUNK_BYTES = {"cpu": 1 << 23}  # of the largest step: beyond this the caches are lost
_ACCELERATOR_CHUNK_BYTES = 1 << 29
_MOST_SAMPLES = 256

Batched = Callable[..., Sequence[Tensor]]
"""From a range of samples and stacked operands to stacked results."""


class Unbatchable(Exception):
    """The model does something that only a loop over samples gets right."""


class _Step(NamedTuple):
    """One recorded call, between places on the tape."""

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
        inputs: list[int],
        tensors: Sequence[Tensor],
        firsts: Sequence[Tensor],
        is_kept: bool,
    ) -> list[int]:
        """The places of a step's results, which are `firsts` in the first sample.

        `tensors` are all that the step holds at once for that sample.
        """
        outputs = list(range(self.slots, self.slots + len(firsts)))
        self.steps.append(_Step(batched, inputs, outputs, [y.shape for y in firsts], is_kept))
        self.slots += len(outputs)
        if (size := sum(t.numel() * t.element_size() for t in tensors)) > self.largest_bytes:
            self.largest_bytes, self.device = size, firsts[0].device.type
        return outputs

    def chunk_size(self) -> int:
        """How many samples fit in the memory for one chunk."""
        budget = _CHUNK_BYTES.get(self.device, _ACCELERATOR_CHUNK_BYTES)
        return min(max(1, budget // max(1, self.largest_bytes)), _MOST_SAMPLES)

    def in_chunks(
        self, play: Callable[[range], list[Tensor]], samples: range
    ) -> Iterator[list[Tensor]]:
        """The results of `play` for even chunks of the samples, halved if memory runs out."""
        most = self.chunk_size()
        while samples:
            chunks_left = -(-len(samples) // most)
            count = len(samples) // chunks_left
            try:
                values = play(samples[:count])
            except torch.OutOfMemoryError:
                if count == 1:
                    raise
                most = count // 2
                continue
            yield values
            del values
            samples = samples[count:]

    def player(self, wanted: list[int]) -> Callable[[range], list[Tensor]]:
        """The function from some samples to their values in the wanted places.

        It skips the steps that lead nowhere, and frees each value after its last use.
        """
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
