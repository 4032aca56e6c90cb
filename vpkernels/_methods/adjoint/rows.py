"""Which row of the output each slice of a noise tensor feeds, if only one.

Two probes tell, and neither has a tolerance that rounding could use up. Scaling a row's cotangent
by a power of two scales the gradients of its own slices exactly, in any dtype and with TF32: that
takes two or three passes, but tests only the usual layouts, and misses a leak below the rounding
error. Zeroing it makes them exactly zero: about log₂(rows) + 2 passes, for any layout and scale.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..._moments import var_dtype, widen
from .gradients import Graph, Injection, Noise

_EXPONENTS = 32  # with the sign, a pass tells 64 rows apart
_VISIBLE_LEAK = 1e-8  # as a share of the smallest variance; none at all shows in exact arithmetic
_HIDDEN_LEAK = 1e-3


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


def _rounding(graph: Graph) -> float:
    eps = max(torch.finfo(dtype).eps for dtype in graph.dtypes if dtype.is_floating_point)
    return eps if graph.y.is_cpu else max(eps, 2**-10)  # cuDNN takes TF32 unless told not to


class Guess(NamedTuple):
    """Layouts found by scaling the rows, with the evidence by which they are accepted."""

    layouts: list[Layout]
    leak: Tensor  # the variance that went to other rows than these
    rounding: float

    def explains(self, variances: Tensor) -> bool:
        least, total = variances.nan_to_num(math.inf).min(), _finite(variances).sum()
        is_exact = self.leak <= _VISIBLE_LEAK * least
        return bool(is_exact & (self.rounding**2 * total <= _HIDDEN_LEAK * least))


def guess_by_scaling(graph: Graph, noises: Sequence[Noise]) -> Guess | None:
    y, rounding = graph.y, _rounding(graph)
    candidates = [list(_usual_layouts(noise.tensor, len(y))) for noise in noises]
    if (
        rounding**2 * y.numel() > _HIDDEN_LEAK
        or torch.float16 in graph.dtypes
        or not all(candidates)
    ):
        return None
    base, places = 2 * _EXPONENTS, [1]
    while places[-1] * base < len(y):
        places.append(places[-1] * base)
    digits = torch.stack(
        [torch.arange(len(y), device=y.device) // place % base for place in places]
    )
    scales = ((1 - digits % 2 * 2) << digits // 2).to(var_dtype(y.dtype)) / 2 ** (_EXPONENTS // 2)
    cotangents = torch.cat([torch.ones_like(scales[:1]), scales])[..., None] * irregular_like(y)
    plain, *scaled = graph.backward(noises, cotangents)

    def leak(i: int, layout: Layout) -> Iterator[Tensor]:
        noise, grad = noises[i], widen(plain[i])
        shape = [-1 if axis == layout.axis else 1 for axis in range(grad.dim())]
        for scale, grads in zip(scales, scaled, strict=True):
            gap = _finite(torch.addcdiv(grad, grads[i], scale[layout.rows].view(shape), value=-1))
            # How a shared variable's gradient follows from this one is not known here.
            yield (
                _finite(gap * noise.std).square().sum()
                if isinstance(noise, Injection)
                else gap.any() * 1e30
            )

    leaks = [torch.stack([sum(leak(i, c)) for c in some]) for i, some in enumerate(candidates)]  # type: ignore[misc]
    best = torch.stack([some.argmin() for some in leaks]).tolist()
    total = torch.stack([some.min() for some in leaks]).sum()
    return Guess([some[k] for some, k in zip(candidates, best, strict=True)], total, rounding)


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
        reached = [_finite(grad) != 0 for grad in grads]
        by_slice = [slices(t, axis).any(1) for t in reached for axis in (*range(t.dim()), None)]
        seen |= torch.cat(by_slice).long() << bit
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
