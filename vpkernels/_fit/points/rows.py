"""Cutting batches into pieces of a few rows, for a model that is shown to treat its rows alone."""

from collections.abc import Callable
from typing import Any

import torch

from ..._moments import Moments, widen
from ..._reference import Inputs, tensors_in
from ..._rules import map_leaves
from ..examples import Example


def _row_count(example: Example) -> int:
    """The size that the first axis of the first input and of every output has, or else 0."""
    tensors = [*tensors_in(example.inputs)[:1], *(y.mean for y in example.sampled)]
    sizes = {len(tensor) if tensor.dim() else 0 for tensor in tensors}
    return sizes.pop() if len(sizes) == 1 and example.part == (0.0, 1.0) else 0


def _piece(example: Example, rows: slice) -> Example:
    count = _row_count(example)

    def cut(x: Any) -> Any:
        if isinstance(x, Moments):
            return x.rearrange(cut)
        return x[rows] if x.dim() and len(x) == count and x.layout == torch.strided else x

    return example._replace(
        inputs=map_leaves(cut, example.inputs), halves=map_leaves(cut, list(example.halves))
    )


def separable_rows(example: Example, plain_outputs: Callable[[Inputs], list[Moments]]) -> int:
    """The batch's number of rows, if its last rows give the same alone. Otherwise 1."""
    count = _row_count(example)
    if count < 4:
        return 1
    rows = slice(count // 2, None)
    try:
        alone = plain_outputs(_piece(example, rows).inputs)
    except torch.OutOfMemoryError:
        raise
    except (RuntimeError, ValueError, LookupError, AssertionError):  # as a graph's edges would
        return 1
    for part, whole in zip(alone, plain_outputs(example.inputs), strict=True):
        expected = widen(whole.mean[rows]).nan_to_num(0, 0, 0)
        found = widen(part.mean).nan_to_num(0, 0, 0)
        if found.shape != expected.shape or (found - expected).norm() > 1e-2 * expected.norm():
            return 1
    return count


def in_pieces(example: Example, pieces: int) -> list[Example]:
    count = _row_count(example)
    if pieces == 1 or count < 2:
        return [example]
    size = -(-count // pieces)
    return [_piece(example, slice(start, start + size)) for start in range(0, count, size)]
