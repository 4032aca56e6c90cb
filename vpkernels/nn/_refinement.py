"""The paper's refinement for an h that is far from certain: draw it, and propagate each draw."""

from typing import Any

import torch
from torch import Tensor

from .._moments import Moments, widen
from ..functional._checks import Value
from ..functional._recurrent import Weights, rearranged, recurrent_layer


def _combined(y: Moments, draws: int) -> Moments:
    """Var[y] = E[Var[y | h]] + Var[E[y | h]]. The paper prints the first term only."""
    mean, var = y.rearrange(lambda t: t.unflatten(0, (draws, -1)))
    wide = widen(mean)
    centre = wide.mean(0)
    return Moments(
        centre.to(mean.dtype), var.mean(0) + (wide - centre).square().sum(0) / (draws - 1)
    )


def refined_layer(
    draws: int,
    cell: int,
    x: Value,
    batch: int,
    batch_sizes: Tensor | None,
    h: Any,
    c: Any,
    weights: Weights,
    *,
    reverse: bool,
    **options: Any,
) -> tuple[Moments, Moments, Moments]:
    """As `recurrent_layer`."""
    if x.shape[0] == 0:
        return recurrent_layer(cell, x, batch, batch_sizes, h, c, weights, **options)
    sizes = [batch] * (x.shape[0] // batch) if batch_sizes is None else batch_sizes.tolist()
    steps = [(sum(sizes[:i]), size) for i, size in enumerate(sizes)]
    like = x.mean if isinstance(x, Moments) else x
    h = like.new_zeros(batch, weights[1].shape[1]) if h is None else h
    outputs = []

    def repeated(value: Any, rows: slice) -> Any:
        return None if value is None else rearranged(value, lambda t: t[rows].repeat(draws, 1))

    def updated(old: Any, new: Moments) -> Moments:
        """Sequences that have ended, or not begun, keep their state."""
        if len(new.mean) == batch:
            return new
        old = new.mean.new_zeros(batch, new.shape[1]) if old is None else old
        parts = zip(new, old if isinstance(old, Moments) else (old, 0 * old), strict=True)
        return Moments(*[torch.cat([a, b[len(a) :].to(a)]) for a, b in parts])

    for start, size in steps[::-1] if reverse else steps:
        drawn = repeated(h, slice(size))
        if isinstance(drawn, Moments):
            drawn = (drawn.mean + drawn.std * torch.randn_like(drawn.var)).to(drawn.mean.dtype)
        inputs = repeated(x, slice(start, start + size)), draws * size, None, drawn
        _, new_h, new_c = recurrent_layer(
            cell, *inputs, repeated(c, slice(size)), weights, **options
        )
        outputs.append(_combined(new_h, draws))
        h, c = updated(h, outputs[-1]), updated(c, _combined(new_c, draws))
    means, variances = zip(*(outputs[::-1] if reverse else outputs), strict=True)
    return Moments(torch.cat(means), torch.cat(variances)), h, c
