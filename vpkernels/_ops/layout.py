"""Ops take and give contiguous tensors. A channels-last image passes as one with its axes moved."""

import torch
from torch import Tensor

from .._backends.backend import is_channels_last
from .._moments import Pair
from .dispatch import is_left_to_the_compiler


def prefers_channels_last(x: Tensor) -> bool:
    """A compiler keeps images channels-last, whatever strides it shows while it traces."""
    if torch.compiler.is_compiling():
        return x.dim() > 3 and is_left_to_the_compiler()
    return is_channels_last(x)


def channels_last(mean: Tensor, var: Tensor) -> Pair:
    return mean.movedim(1, -1), var.movedim(1, -1)


def channels_first(moments: Pair) -> Pair:
    mean, var = moments[0].movedim(-1, 1), moments[1].movedim(-1, 1)
    # The rest of a trace expects the strides that it was shown.
    return (mean.contiguous(), var.contiguous()) if torch.compiler.is_compiling() else (mean, var)
