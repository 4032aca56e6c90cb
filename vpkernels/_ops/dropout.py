"""Sampled dropout. It has no gradient and is not compiled, so it needs no custom op."""

from torch import Tensor

from .._backends.plain import PlainBackend
from .dispatch import choose, is_direct, load


def sampled_dropout(x: Tensor, samples: range, strata: int, key: int, p: float) -> Tensor:
    """(samples, *shape), from an `x` whose first axis is 1 or the samples."""
    if p == 1:
        return x.expand(len(samples), *x.shape[1:]) * 0
    name = choose(x) if is_direct(x) else "reference"
    return (PlainBackend() if name == "reference" else load(name)).dropout(
        x, samples, strata, key, p
    )
