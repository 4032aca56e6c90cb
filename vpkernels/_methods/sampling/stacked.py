"""The sampling method for a compiler, an export or `torch.func`: all samples at once, in plain ops.

There is no tape. A value's payload is the stack of its samples, and each step runs as it is met.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._backends.reference.masks import lattice_drops, mixed
from ..._moments import Moments, zero_var
from ..._rules import Call, Request, Uncertain, map_leaves
from .last_dropout import total_moments
from .method import Sampling
from .statistics import group_size, moments_of
from .tape import Batched

_ARITHMETIC = torch.add, torch.sub, torch.mul, torch.div, torch.pow


class Samples(NamedTuple):
    """The payload of an uncertain value: all of its samples."""

    values: Tensor
    first: Tensor
    origin: Any = None  # see last_dropout.py

    def like(self) -> Tensor:
        return self.first


class Stacked(Sampling):
    """Sampling whose graph has no loop over the samples, and which autograd can differentiate."""

    def __init__(self, request: Request) -> None:
        self.samples, self.seed = request.options.samples, request.options.seed
        self.group, self.masks = group_size(self.samples), 0
        self.is_rounded, self.is_reordered = request.options.bfloat16, False
        self.integrates = request.options.exact_last_dropout

    def _hold(self, tensor: Tensor) -> list[Tensor]:
        return [tensor]

    def before_write(self, tensor: Tensor) -> None:
        return None

    def _seeded(self, function: Callable[..., Any]) -> Callable[..., Any]:
        return function

    def _slot(self, x: Any) -> Any:
        if isinstance(x, Uncertain):
            return x.payload(self)
        return Samples(x.expand(self.samples, *x.shape), x)

    def _record(
        self,
        batched: Batched,
        inputs: Sequence[Any],
        firsts: Sequence[Tensor],
        func: Any = None,
    ) -> list:
        stacks = batched(range(self.samples), *[stack.values for stack in inputs])
        payloads = [Samples(values, values[0]) for values in stacks]
        return [self.context.value(payload, payload.first) for payload in payloads]

    def fallback(self, call: Call, reason: str = "") -> Any:
        if call.func in _ARITHMETIC and isinstance(call.args[0], int | float):  # as in 1 - x
            like = call.args[1].like  # ONNX takes no number as the first operand
            number = like.new_full((), call.args[0], dtype=(like * call.args[0]).dtype)
            call = call._replace(args=(number, *call.args[1:]))
        return super().fallback(call, reason)

    def _dropped(self, x: Any, p: float) -> Uncertain:
        self.masks += 1
        key: Any = mixed(mixed((self.seed or 0) % 2**32) ^ self.masks)
        if self.seed is None:
            key = torch.randint(2**31, (), device=x.device)
        drops = lattice_drops(x.numel(), self.samples, self.group, key, p, x.device)

        def batched(samples: range, values: Tensor) -> list[Tensor]:
            factors = drops.view(values.shape).logical_not() * (1 / (1 - p) if p < 1 else 0.0)
            return [values * factors.to(values.dtype)]

        return self._record(batched, [self._slot(x)], [])[0]

    def finish(self, output: Any) -> Any:
        def estimate(y: Any) -> Any:
            if not y.is_floating_point():
                if isinstance(y, Uncertain):
                    raise self.context.error(
                        "returns random integers, which only eager mode can replace by the plain "
                        "model's. Leave them out with outputs="
                    )
                return y
            if not isinstance(y, Uncertain):
                return Moments(y, zero_var(y))
            stacks = [part.payload(self).values for part in self._sampled_parts(y)]
            return total_moments(*[moments_of(values, self.group) for values in stacks])

        return map_leaves(estimate, output)
