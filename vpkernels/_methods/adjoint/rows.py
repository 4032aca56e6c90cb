"""Which row of the output each slice of a noise tensor feeds, if only one.

Zeroing a row's cotangent makes the gradients of its own slices exactly zero, in any dtype and with
TF32. So about log₂(rows) + 2 backward passes tell, and need no tolerance.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .gradients import Graph, Noise


class Layout(NamedTuple):
    """Which row of the output each part of a noise tensor reaches."""

    axis: int | None  # None: the whole tensor feeds one row
    rows: Tensor  # the row that each slice along the axis feeds


def slices(tensor: Tensor, axis: int | None) -> Tensor:
    if axis is None:
        return tensor.reshape(1, -1)
    return tensor.movedim(axis, 0).reshape(tensor.shape[axis], -1)


def _usual_layouts(tensor: Tensor, count: int) -> Iterator[Layout]:
    """An axis that is the batch, or the batch flattened with another axis."""
    for axis, size in enumerate(tensor.shape):
        if size % count == 0:
            index = torch.arange(size, device=tensor.device)
            yield Layout(axis, index % count)
            if size > count:
                yield Layout(axis, index // (size // count))


def irregular_like(y: Tensor) -> Tensor:
    """Of size 1/2 to 1, and irregular, so that no two rows or columns cancel."""
    generator = torch.Generator().manual_seed(0)
    draws = torch.rand(y.shape, generator=generator, dtype=torch.float32, device="cpu") - 0.5
    return (draws + draws.sign() / 2).to(y.device, non_blocking=True).to(y.dtype)


def _finite(grad: Tensor) -> Tensor:
    """A NaN in one row must not hide the layout of the others."""
    return grad.nan_to_num(0, 0, 0)


def locate_by_zeroing(graph: Graph, noises: Sequence[Noise]) -> list[Layout | None]:
    """Each row is on in its own half of the passes. No such half holds another, so the passes in
    which a slice has a gradient name its row, or show that there are several."""
    y, count = graph.y, len(graph.y)
    passes = next(n for n in itertools.count(2) if math.comb(n, n // 2) >= count)
    halves = itertools.islice(itertools.combinations(range(passes), passes // 2), count)
    codes = torch.tensor(sorted(sum(1 << bit for bit in half) for half in halves), device="cpu")
    on_device, cotangent = codes.to(y.device, non_blocking=True), irregular_like(y)
    sizes = [size for noise in noises for size in (*noise.tensor.shape, 1)]
    seen = on_device.new_zeros(sum(sizes))
    for bit in range(passes):
        (grads,) = graph.backward(noises, (cotangent * (on_device[:, None] >> bit & 1))[None])
        # On a CPU the largest of floats is about twice as fast as `any` of their comparisons.
        moved = [_finite(grad).abs() for grad in grads]
        by_slice = [slices(t, axis).amax(1) for t in moved for axis in (*range(t.dim()), None)]
        seen |= (torch.cat(by_slice) != 0).long() << bit
    by_axis = iter(seen.cpu().split(sizes))

    def locate(tensor: Tensor) -> Layout | None:
        found = {axis: next(by_axis) for axis in (*range(tensor.dim()), None)}
        usual = _usual_layouts(torch.empty((), device="cpu").expand(tensor.shape), count)
        decoded = (
            Layout(a, torch.searchsorted(codes, c).clamp_max(count - 1)) for a, c in found.items()
        )
        for axis, rows in itertools.chain(usual, decoded):
            if not (found[axis] & ~codes[rows]).any():
                return Layout(axis, rows.to(y.device, non_blocking=True))
        return None

    return [locate(noise.tensor) for noise in noises]
