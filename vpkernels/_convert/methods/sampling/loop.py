"""One sample at a time: for the reference, and for models that cannot be batched."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from ...intercept.structure import leaves, map_leaves
from .statistics import GroupedMoments


def is_float_tensor(value: Any) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point()


def looped(draw: Callable[[int], Any], samples: int, batch_dim: int | None = None) -> Any:
    """Outputs that are not floating-point are those of the last sample."""
    totals: list[GroupedMoments] = []
    for index in range(samples):
        output = draw(index)
        tensors = list(filter(is_float_tensor, leaves(output)))
        totals = totals or [GroupedMoments(samples, 1, batch_dim) for _ in tensors]
        for total, tensor in zip(totals, tensors, strict=True):
            total.add(tensor[None])
    results = iter(totals)
    return map_leaves(lambda y: next(results).result() if is_float_tensor(y) else y, output)
