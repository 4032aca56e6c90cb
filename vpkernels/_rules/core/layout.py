"""Keeping a convolutional model's moments channels-last, unseen by the model's own code.

On a CPU torch reorders a contiguous tensor before and after every convolution. The moments are
therefore made channels-last once. A value's `like` keeps the strides that torch would have given
it, since they decide which of the model's later calls make views.
"""

from typing import Any

from torch import Tensor

from ..._backends.backend import is_channels_last
from ..._moments import Moments
from .value import Uncertain, is_plain, like_of

_LEAST_ELEMENTS = 1 << 16  # with fewer, keeping track of two layouts costs more than it saves


def channels_last(x: Any) -> Any:
    """The tensor or Moments with axis 1 varying fastest in memory."""
    if isinstance(x, Moments):
        return x.rearrange(channels_last)
    last = x.movedim(1, -1)
    # Flattening mends the stride of a batch of one, by which torch would take it as contiguous.
    return last.contiguous().view(-1).view(last.shape).movedim(-1, 1)


def gains_from_channels_last(x: Tensor, weight: Tensor) -> bool:
    """Whether a convolution saves more on reordering its input than it spends on its weight."""
    is_large = x.numel() >= max(weight.numel(), _LEAST_ELEMENTS)
    return is_large and x.is_cpu and x.dim() == weight.dim() > 3


def with_torchs_strides(result: Tensor, operands: list[Any]) -> Tensor:
    """A `like` for the result. It is contiguous if torch had only contiguous operands."""
    if is_channels_last(result) and all(like_of(x).is_contiguous() for x in operands):
        return result.movedim(1, -1).view(result.shape)  # only its geometry is ever read
    return result


def in_one_layout(parts: Any) -> Any:
    """The parts of a concatenation. torch would make it contiguous if one part were."""
    if not isinstance(parts, list | tuple):
        return parts
    held = [x.held() for x in parts if isinstance(x, Uncertain) and x.like.is_contiguous()]
    if not any(x is not None and is_channels_last(x) for x in held):
        return parts
    return [channels_last(x) if is_plain(x) and x.dim() > 3 else x for x in parts]
