"""Calls that only move or copy elements. The variance moves as the mean does."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from .._moments import Moments, var_dtype, zero_var

SHAPE_ONLY = """
    size dim ndimension numel nelement is_floating_point is_complex is_contiguous element_size
    stride get_device new new_zeros new_ones new_empty new_full zeros_like ones_like empty_like
    full_like is_inference is_pinned is_conj is_neg is_signed storage_offset
"""
VIEWS = """
    reshape reshape_as flatten ravel unflatten transpose swapaxes swapdims t permute movedim
    moveaxis squeeze unsqueeze expand expand_as broadcast_to narrow select split split_with_sizes
    tensor_split hsplit vsplit chunk unbind diagonal contiguous
"""
COPIES = """
    repeat tile repeat_interleave flip fliplr flipud roll rot90 gather index_select take
    take_along_dim masked_select tril triu diag_embed pixel_shuffle pixel_unshuffle
    channel_shuffle clone
"""
JOINS = "cat concat concatenate stack hstack vstack dstack column_stack"
CASTS = "to type type_as float double half bfloat16 cpu cuda"


def mean_of(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [mean_of(item) for item in value]
    return value.mean if isinstance(value, Moments) else value


def _var_of(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [_var_of(item) for item in value]
    if isinstance(value, Moments):
        return value.var
    return zero_var(value) if isinstance(value, Tensor) else None if value is None else 0.0


def _zipped(mean: Any, var: Any) -> Any:
    if isinstance(mean, Tensor):
        return Moments(mean, var.to(mean.device, var_dtype(mean.dtype)))
    return tuple(_zipped(m, v) for m, v in zip(mean, var, strict=True))


def moved(move: Callable[..., Any], *operands: Any) -> Any:
    """Moments, or a tuple of them. An operand is Moments, a certain value, or a list of those."""
    return _zipped(move(*mean_of(operands)), move(*_var_of(operands)))
