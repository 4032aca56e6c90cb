"""A draw of noise, as rules describe it to a method."""

import enum
from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor


class Distribution(enum.Enum):
    """What a draw does to the value that it is applied to."""

    DROPOUT = enum.auto()  # the value times Bernoulli(1 − p) / (1 − p)
    GAUSSIAN_FACTOR = enum.auto()  # the value times N(1, α)
    GAUSSIAN_TERM = enum.auto()  # the value plus N(0, σ²)
    BERNOULLI = enum.auto()  # 1 with the probability that the value gives, else 0


class Source(NamedTuple):
    """One place where noise enters."""

    kind: str  # as reports name it
    distribution: Distribution | None = None  # None: it only has to be listed
    parameter: float = 0.0  # p, α or σ
    mask_shape: Sequence[int] | None = None  # broadcast over the value; None: a draw per element
    words: Tensor | None = None  # vectors of the same word share a draw
    path: str = ""  # of the module, which the run fills in
