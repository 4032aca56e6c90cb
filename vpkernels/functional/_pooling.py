"""Max and average pooling."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .._formulas.activations import poison
from .._formulas.affine import Rho, bounded
from .._formulas.pooling import PADDING, gather_taps, larger
from .._moments import Moments, Pair, from_op, shared, widen
from .._ops.dispatch import choose, is_left_to_the_compiler
from .._ops.layout import channels_first, prefers_channels_last
from .._ops.max_pool import max_pool
from .._options import TAYLOR, Approx, activation_for
from ._affine import Sizes
from ._checks import Value, checked_rho, pair
from ._windows import Axis, adaptive_axis, adaptive_bounds, per_axis, sliding_axis, window_table

Pool = Callable[..., Moments]
Fold = Callable[[Tensor, Tensor, Tensor], Pair]
"""Means and variances as (maps, inputs), and a window table, to (maps, outputs)."""


def _spatial(x: Value, dims: int) -> Sequence[int]:
    shape = pair(x)[0].shape if not isinstance(x, Moments) else x.shape
    if len(shape) not in (dims + 1, dims + 2) or 0 in shape[-dims:]:
        raise ValueError(
            f"pooling over {dims} axes needs an input with {dims + 1} or {dims + 2} axes, none of "
            f"the pooled ones empty, got shape {tuple(shape)}"
        )
    return shape[-dims:]


def _largest_mean(mean: Tensor, var: Tensor, windows: Tensor) -> Pair:
    means, variances = gather_taps(mean, var, windows)
    best, tap = means.max(1, keepdim=True)
    return best.squeeze(1).to(mean.dtype), variances.gather(1, tap).squeeze(1)


def _fold_slices(mean: Tensor, var: Tensor, axes: list[Axis]) -> Moments:
    """In plain torch each tap is a strided slice, which other runtimes gather far faster."""
    pads: list[int] = []
    taps = []
    for length, outputs, kernel, stride, padding, dilation in axes:
        reach = (outputs - 1) * stride + 1
        pads = [padding, max(reach + dilation * (kernel - 1) - length - padding, 0), *pads]
        taps.append([slice(k * dilation, k * dilation + reach, stride) for k in range(kernel)])
    m, v = widen(mean), var
    if any(pads):
        m, v = F.pad(m, pads, value=PADDING), F.pad(v, pads)
    m = poison(m, v)
    indices: Any = [(..., *tap) for tap in itertools.product(*taps)]
    best, *others = [(m[index], v[index]) for index in indices]
    for other in others:
        best = larger(best, other)
    return Moments(best[0].to(mean.dtype), best[1])


def _fold_windows(
    x: Value, axes: list[Axis], return_indices: bool, approx: Approx, fold: Fold | None
) -> Moments:
    if return_indices:
        raise ValueError("return_indices: which element is the largest is itself uncertain")
    mean, var = pair(x)
    is_taylor = activation_for(None, approx).approx == TAYLOR
    is_sliced = all(axis[3] for axis in axes) and math.prod([axis[2] for axis in axes]) <= 27
    is_plain = choose(mean) == "reference" or is_left_to_the_compiler()
    if is_sliced and is_plain and not (fold or is_taylor):
        return _fold_slices(mean, var, axes)
    sizes = [axis[1] for axis in axes]
    is_fused = not (fold or is_taylor or is_plain)
    if is_fused and mean.dim() == len(axes) + 2 and prefers_channels_last(mean):
        maps = [t.movedim(1, -1).flatten(1, -2) for t in (mean, var)]
        m, v = max_pool(maps[0], maps[1], window_table(axes, mean))
        return from_op(channels_first((m.unflatten(1, sizes), v.unflatten(1, sizes))))
    leading = mean.shape[: -len(axes)]
    flat = math.prod(leading), math.prod(mean.shape[-len(axes) :])
    if is_taylor:
        fold = _largest_mean
    m, v = (fold or max_pool)(mean.reshape(flat), var.reshape(flat), window_table(axes, mean))
    shape = *leading, *sizes
    return Moments(m.reshape(shape), v.reshape(shape))


def _marked(result: Moments, are_overlapping: list[bool]) -> Moments:
    """Windows that overlap along any axis share their noise."""
    return shared(result) if any(are_overlapping) else result


def _bins_overlap(lengths: Sequence[int], result: Moments) -> list[bool]:
    """For adaptive pooling. One bin is asked about first, so that a dynamic size stays so."""
    pairs = zip(lengths, result.shape[-len(lengths) :], strict=True)
    return [bins > 1 and length % bins != 0 for length, bins in pairs]


def make_max_pool(dims: int, fold: Fold | None = None) -> Callable[..., Moments]:
    def max_pool(
        x: Value,
        kernel_size: Sizes,
        stride: Sizes | None = None,
        padding: Sizes = 0,
        dilation: Sizes = 1,
        ceil_mode: bool = False,
        return_indices: bool = False,
        *,
        approx: Approx = "exact",
    ) -> Moments:
        """The moments of the larger of two Gaussians, folded over each window."""
        options = zip(
            _spatial(x, dims),
            per_axis(kernel_size, dims, "kernel_size"),
            per_axis(kernel_size if stride in (None, [], ()) else stride, dims, "stride"),
            per_axis(padding, dims, "padding"),
            per_axis(dilation, dims, "dilation"),
            strict=True,
        )
        axes = [sliding_axis(*axis, ceil_mode) for axis in options]
        result = _fold_windows(x, axes, return_indices, approx, fold)
        return _marked(
            result, [step * (taps - 1) >= stride for _, _, taps, stride, _, step in axes]
        )

    return max_pool


def largest(x: Moments, dim: Any, keepdim: bool, fold: Fold | None, approx: Approx) -> Moments:
    """`torch.amax`."""
    axes = [dim] if isinstance(dim, int) else list(dim) or list(range(len(x.shape)))
    last = list(range(-len(axes), 0))
    moved = x.rearrange(lambda t: t.movedim(axes, last).flatten(last[0]))
    rows, shape = (
        moved.rearrange(lambda t: t.reshape(-1, 1, t.shape[-1])),
        x.mean.sum(axes, keepdim).shape,
    )
    pooled = make_max_pool(1, fold)(rows, rows.shape[-1], approx=approx)
    return pooled.rearrange(lambda t: t.reshape(shape))


def make_adaptive_max_pool(dims: int, fold: Fold | None = None) -> Callable[..., Moments]:
    def adaptive_max_pool(
        x: Value, output_size: Sizes, return_indices: bool = False, *, approx: Approx = "exact"
    ) -> Moments:
        """The moments of the larger of two Gaussians, folded over each window."""
        sizes = zip(_spatial(x, dims), per_axis(output_size, dims, "output_size"), strict=True)
        axes = [adaptive_axis(length, length if size is None else size) for length, size in sizes]
        result = _fold_windows(x, axes, return_indices, approx, fold)
        return _marked(result, _bins_overlap(_spatial(x, dims), result))

    return adaptive_max_pool


def _along(values: Tensor, axis: int) -> Tensor:
    return values.reshape([-1] + [1] * (-axis - 1))


def _avg_pool(dims: int, twin: Callable[..., Tensor]) -> Callable[..., Moments]:
    def avg_pool(
        x: Value,
        kernel_size: Sizes,
        stride: Sizes | None = None,
        padding: Sizes = 0,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
        divisor_override: int | None = None,
        *,
        rho: Rho = 0.0,
    ) -> Moments:
        """The ρ-bounded affine map whose weights are 1 / divisor."""
        mean, var = pair(x)
        ones = var.new_ones((1, *_spatial(x, dims)))
        window: list[Any] = [kernel_size, stride or kernel_size, padding, ceil_mode]
        options = [*window, count_include_pad, *([divisor_override] if divisor_override else [])]
        # Within a window all weights are equal: the average of ones over the number of terms.
        weights = twin(ones, *options)
        geometry = zip(
            ones.shape[1:], *[per_axis(v, dims, "size") for v in window[:3]], strict=True
        )
        for axis, (length, kernel, step, pad) in enumerate(geometry, -dims):
            start = torch.arange(weights.shape[axis], device=var.device) * step - pad
            terms = (start + kernel).clamp_max(length) - start.clamp_min(0)
            weights = weights / _along(terms, axis)
        independent = twin(var, *options) * weights
        out_var = bounded(var, independent, lambda s: twin(s, *options), checked_rho(rho, mean))
        sizes = zip(*[per_axis(v, dims, "size") for v in window[:2]], strict=True)
        return _marked(Moments(twin(mean, *options), out_var), [k > step for k, step in sizes])

    return avg_pool


def _adaptive_avg_pool(dims: int, twin: Callable[..., Tensor]) -> Callable[..., Moments]:
    def adaptive_avg_pool(x: Value, output_size: Sizes, *, rho: Rho = 0.0) -> Moments:
        """The ρ-bounded affine map that averages each window."""
        mean, var = pair(x)
        independent = twin(var, output_size)
        for axis, length in enumerate(_spatial(x, dims), -dims):
            start, end = adaptive_bounds(length, independent.shape[axis], var.device)
            independent = independent / _along(end - start, axis)
        out_var = bounded(var, independent, lambda s: twin(s, output_size), checked_rho(rho, mean))
        result = Moments(twin(mean, output_size), out_var)
        return _marked(result, _bins_overlap(_spatial(x, dims), result))

    return adaptive_avg_pool


max_pool1d: Pool = make_max_pool(1)
max_pool2d: Pool = make_max_pool(2)
max_pool3d: Pool = make_max_pool(3)
adaptive_max_pool1d: Pool = make_adaptive_max_pool(1)
adaptive_max_pool2d: Pool = make_adaptive_max_pool(2)
adaptive_max_pool3d: Pool = make_adaptive_max_pool(3)
avg_pool1d: Pool = _avg_pool(1, F.avg_pool1d)
avg_pool2d: Pool = _avg_pool(2, F.avg_pool2d)
avg_pool3d: Pool = _avg_pool(3, F.avg_pool3d)
adaptive_avg_pool1d: Pool = _adaptive_avg_pool(1, F.adaptive_avg_pool1d)
adaptive_avg_pool2d: Pool = _adaptive_avg_pool(2, F.adaptive_avg_pool2d)
adaptive_avg_pool3d: Pool = _adaptive_avg_pool(3, F.adaptive_avg_pool3d)
