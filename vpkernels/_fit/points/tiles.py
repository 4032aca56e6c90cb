"""Cutting large images into tiles, so that a fit takes many small steps in place of a few."""

import itertools
from collections.abc import Callable
from typing import Any

import torch

from ..._moments import Moments, widen
from ..._reference import Inputs, tensors_in
from ..._rules import map_leaves
from ..examples import Example

_SIDES = 64, 128  # multiples of any usual network's stride
_LEAST_SHARE = 0.25  # of a tile's values that its border must leave as they were
PlainOutputs = Callable[[Inputs], list[Moments]]


def _tile(
    example: Example, window: tuple, whole: list[Moments], plain_outputs: PlainOutputs
) -> tuple[Example, float]:
    """The tile, in which only the values count that its border leaves alone, and their share."""
    size = whole[0].shape[2:]

    def cut(x: Any) -> Any:
        return x[window] if x.shape[2:] == size else x

    inputs, halves, shares = map_leaves(cut, example.inputs), [], []
    for part, y, own in zip(plain_outputs(inputs), whole, example.halves, strict=True):
        expected = widen(y.mean[window])
        is_off = ~((part.mean - expected).abs() <= 1e-3 * expected.square().mean().sqrt())
        is_off = is_off.any(1, keepdim=True)
        # The measure of error takes no account of a value of −∞ that never moves.
        both = [
            Moments(m[window].masked_fill(is_off, -torch.inf), v[window].masked_fill(is_off, 0))
            for m, v in own.moments
        ]
        halves.append(own._replace(moments=(both[0], both[1])))
        shares.append(1 - float(is_off.float().mean()))
    return example._replace(inputs=inputs, halves=halves), min(shares)


def _tiles(example: Example, side: int, plain_outputs: PlainOutputs) -> list[Example]:
    """None at all, unless the outputs are maps of the input's size, with only local ties."""
    size = tensors_in(example.inputs)[0].shape[2:]
    are_maps = len(size) > 1 and all(y.shape[2:] == size for y in example.sampled)
    if not are_maps or min(size) < 2 * side or example.part != (0.0, 1.0):
        return []
    whole, tiles = plain_outputs(example.inputs), []
    for corner in itertools.product(*[range(0, n - side + 1, side) for n in size]):
        window = (..., *[slice(start, start + side) for start in corner])
        try:
            tile, share = _tile(example, window, whole, plain_outputs)
        except torch.OutOfMemoryError:
            raise
        except (RuntimeError, ValueError, LookupError, AssertionError):  # it takes one size only
            return []
        if share < _LEAST_SHARE:
            return []
        tiles.append(tile)
    return tiles


def in_tiles(examples: list[Example], plain_outputs: PlainOutputs) -> tuple[list[Example], float]:
    """The smallest tiles that the model allows, or else the examples, with the size of one."""
    for side in _SIDES:
        if first := _tiles(examples[0], side, plain_outputs):
            others = [_tiles(e, side, plain_outputs) or [e] for e in examples[1:]]
            return [*first, *itertools.chain(*others)], 1 / len(first)
    return examples, 1.0
