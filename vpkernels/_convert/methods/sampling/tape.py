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


class KeptValue(NotImplementedError):
    """A value from an earlier call, whose samples are gone."""


class Slot(NamedTuple):
    index: int  # type: ignore[assignment]
    first: Tensor  # its value in the first sample
    tape: object

    def like(self) -> Tensor:
        return self.first


class _Step(NamedTuple):
    batched: Batched
    inputs: list[int]
    outputs: list[int]
    shapes: list[torch.Size]


class Tape:
    def __init__(self) -> None:
        self.steps: list[_Step] = []
        self.token = object()
        self.slots = self.largest_bytes = 0

    def record(
        self, batched: Batched, inputs: Sequence[Slot], firsts: Sequence[Tensor]
    ) -> list[Slot]:
        outputs = [Slot(self.slots + i, first, self.token) for i, first in enumerate(firsts)]
        indices = [slot.index for slot in inputs], [slot.index for slot in outputs]
        self.steps.append(_Step(batched, *indices, [first.shape for first in firsts]))
        self.slots += len(outputs)
        size = sum(slot.first.numel() * slot.first.element_size() for slot in (*inputs, *outputs))
        self.largest_bytes = max(self.largest_bytes, size)
        return outputs

    def chunks(self, samples: int, device: torch.device) -> Iterator[range]:
        """All but the first sample, in even chunks."""
        budget = _CHUNK_BYTES.get(device.type, _ACCELERATOR_CHUNK_BYTES)
        most, rest = (
            min(max(1, budget // max(1, self.largest_bytes)), _MOST_SAMPLES),
            range(1, samples),
        )
        count = -(-len(rest) // most)
        return (rest[len(rest) * i // count : len(rest) * (i + 1) // count] for i in range(count))

    def player(self, wanted: list[int]) -> Callable[[range], list[Tensor]]:
        """It skips the steps that lead nowhere, and frees each value after its last use."""
        needed, plan = set(wanted), []
        for step in reversed(self.steps):
            if needed.intersection(step.outputs):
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
