"""Leaky ReLU, the clamps, hardswish, ELU and softplus."""

from torch import Tensor

from .._formulas import curves as reference
from .._moments import Pair
from .._options import Shape
from .dispatch import choose, is_left_to_the_compiler
from .fused import FusedOp
from .layout import channels_first, channels_last, prefers_channels_last

_CURVE = FusedOp(
    "curve",
    "Tensor mean, Tensor var, Tensor? slopes",
    "int shape, float first, float second",
    reference.curve,
)


def curve(
    mean: Tensor, var: Tensor, shape: int, first: float, second: float, slopes: Tensor | None
) -> Pair:
    """`slopes` broadcast against the mean, and vary along their first axis only."""
    is_inlined = shape == Shape.LEAKY_RELU and is_left_to_the_compiler()
    name = "reference" if is_inlined else choose(mean)
    if name == "reference" or not prefers_channels_last(mean):
        return _CURVE(name, mean, var, slopes, shape, first, second)
    slopes = None if slopes is None else slopes.flatten()
    return channels_first(_CURVE(name, *channels_last(mean, var), slopes, shape, first, second))
