"""The sampler that runs each step on all samples as it is met, in plain ops.

It suits a compiler, an export and `torch.func`, and an eager call whose samples fit in one chunk.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..._formulas.masks import lattice_drops, mixed
from ..._rules import Call, Request, Uncertain
from ..._sample_moments import moments_of
from .base import Sampler, Samples, first_sample
from .tape import Batched

_ARITHMETIC = torch.add, torch.sub, torch.mul, torch.div, torch.pow


class Stacked(Sampler):
    """A value's payload holds the stack of its samples."""

    def __init__(self, request: Request) -> None:
        super().__init__(request)
        self.seed, self.masks = request.options.seed, 0

    def hold(self, tensor: Tensor) -> list[Tensor]:
        return [tensor]

    def step(
        self,
        batched: Batched,
        inputs: Sequence[Samples],
        firsts: Sequence[Tensor] | None = None,
        func: Any = None,
    ) -> list[Samples]:
        stacks = batched(range(self.samples), *[x.held for x in inputs])
        if not self.is_reordered:
            return [Samples(stack, stack[0]) for stack in stacks]
        # The first sample keeps the strides that torch would give, which the stacks have lost.
        firsts = firsts or first_sample(batched, inputs)
        return [Samples(stack, first.detach()) for stack, first in zip(stacks, firsts, strict=True)]

    def stacks(self, values: Sequence[Samples]) -> list[Tensor]:
        return [value.held for value in values]

    def statistics(self, values: Sequence[Samples]) -> list[Any]:
        return [moments_of(value.held, self.group) for value in values]

    def fallback(self, call: Call, reason: str = "") -> Any:
        if call.func in _ARITHMETIC and isinstance(call.args[0], int | float):  # as in 1 - x
            like = call.args[1].like  # ONNX takes no number as the first operand
            number = like.new_full((), call.args[0], dtype=(like * call.args[0]).dtype)
            call = call._replace(args=(number, *call.args[1:]))
        return super().fallback(call, reason)

    def dropped(self, x: Any, p: float) -> Uncertain:
        """A graph gets masks of its own kind, which need no loop over the samples."""
        if self.context.is_eager:
            return super().dropped(x, p)
        self.masks += 1
        key: Any = mixed(mixed((self.seed or 0) % 2**32) ^ self.masks)
        if self.seed is None:
            key = torch.randint(2**31, (), device=x.device)
        drops = lattice_drops(x.numel(), self.samples, self.group, key, p, x.device)

        def masked(samples: range, values: Tensor) -> Tensor:
            is_kept = drops.view(self.samples, *values.shape[1:]).logical_not()
            return values * (is_kept * (1 / (1 - p) if p < 1 else 0.0)).to(values.dtype)

        return self.applied(masked, x)
