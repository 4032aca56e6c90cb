"""Which input positions each output of a max pool sees, as a table for the kernel."""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from .._compat import current_stream, is_capturing, is_transformed
from .._ops.dispatch import is_direct

Axis = tuple[int, int, int, int, int, int]
"""Input length, output length, kernel, stride, padding and dilation. Stride 0 is adaptive."""


def per_axis(value: int | Sequence[int | None], dims: int, name: str) -> list:
    values = list(value) if isinstance(value, Sequence) else [value]
    if len(values) not in (1, dims):
        raise ValueError(f"{name} must have 1 or {dims} values, got {value}")
    return values * (dims // len(values))


def sliding_axis(
    length: int, kernel: int, stride: int, padding: int, dilation: int, ceil_mode: bool
) -> Axis:
    span = dilation * (kernel - 1) + 1
    if min(kernel, stride, dilation) < 1 or not 0 <= padding <= span // 2:
        raise ValueError(
            "kernel_size, stride and dilation must be positive and padding at most half the "
            f"kernel, got {kernel}, {stride}, {dilation} and {padding}"
        )
    outputs = (length + 2 * padding - span + (stride - 1 if ceil_mode else 0)) // stride + 1
    if ceil_mode and (outputs - 1) * stride >= length + padding:
        outputs -= 1
    if outputs < 1:
        raise ValueError(f"an input of length {length} is too short for a kernel spanning {span}")
    return length, outputs, kernel, stride, padding, dilation


def adaptive_axis(length: int, outputs: int) -> Axis:
    if outputs < 1:
        raise ValueError(f"output_size must be positive, got {outputs}")
    longest = length // outputs + (2 if length % outputs else 0)
    return length, outputs, longest, 0, 0, 1


def adaptive_bounds(length: int, outputs: int, device: torch.device) -> tuple[Tensor, Tensor]:
    index = torch.arange(outputs, device=device)
    return index * length // outputs, ((index + 1) * length + outputs - 1) // outputs


def _build(axes: tuple[Axis, ...], device: torch.device) -> Tensor:
    table = torch.zeros(1, 1, dtype=torch.int64, device=device)
    for length, outputs, kernel, stride, padding, dilation in axes:
        start, end = adaptive_bounds(length, outputs, device)
        if stride:
            start, end = torch.arange(outputs, device=device) * stride - padding, end * 0 + length
        at = start + dilation * torch.arange(kernel, device=device)[:, None]
        outer, inner = table[:, None, :, None], at[None, :, None, :]
        inside = (outer >= 0) & (inner >= 0) & (inner < end)
        table = torch.where(inside, outer * length + inner, -1).flatten(2).flatten(0, 1)
    return table


@functools.lru_cache(maxsize=32)
def _cached(axes: tuple[Axis, ...], device: torch.device, stream: int) -> Tensor:
    with torch.inference_mode(False):  # a later call may need to save the table for backward
        return _build(axes, device)


def window_table(axes: Sequence[Axis], like: Tensor) -> Tensor:
    """(taps, outputs): positions within one flattened map, −1 for padding."""
    # A captured graph would outlive the cache, and another stream might read a table too early.
    if not is_direct(like.detach()) or is_transformed() or is_capturing(like):
        return _build(tuple(axes), like.device)
    stream = current_stream(like.get_device()) if like.is_cuda else 0
    return _cached(tuple(axes), like.device, stream)
