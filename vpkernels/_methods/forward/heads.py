"""How logits move together: W diag(v) Wᵀ of the affine map that made them, at their own stds.

A value remembers that map through a few linear steps. Nothing is computed until it is asked for.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ... import functional as vf
from ..._formulas.affine import without_autocast
from ..._moments import Moments, root, widen
from ..._rules import Layer
from ...functional._logits import Logits, gaussian_logits, normal_points, square_root
from ...functional._wide_logits import WideLogits

_MOST_HEADS, _MOST_STEPS = 2, 8  # beyond these it is a residual stream, and no classifier's end
_MOST_CLASSES = 32  # with more, no K × K matrix is formed unless it is asked for
_WIDE_POINTS = 128


class Head(NamedTuple):
    """An affine map that a value comes from, and the linear steps since."""

    layer: Layer
    x: Any  # the map's input, before `dropout`
    dropout: float
    weight: Tensor
    var: Tensor  # of the map's output
    since: tuple[Callable[[Tensor], Tensor], ...] = ()  # the linear steps, on a deviation

    @property
    def axis(self) -> int:
        return self.var.dim() + 1 - self.weight.dim()

    def carried(self, deviation: Tensor) -> Tensor:
        for step in self.since:
            deviation = step(deviation)
        return deviation

    def has_classes_along(self, dim: int) -> Tensor | bool:
        """Whether the values along `dim` all come from one position of the map."""
        if not self.since:
            return dim == self.axis
        places = self.var.select(self.axis, 0).unsqueeze(self.axis)
        order = torch.arange(places.numel(), device=places.device).view(places.shape)
        found = self.carried((2 + order.to(self.var.dtype).sin()).expand(self.var.shape))
        # Each class may have a scale of its own, and some may be masked.
        found = found / self.carried(torch.ones_like(self.var))
        return ~((found - found.nanmean(dim, keepdim=True)).abs() > 0.02).any()

    def covariance(self, dim: int) -> Tensor:
        v, w = vf.dropout(self.x, self.dropout).var, self.weight.to(self.var.dtype)
        classes = self.var.shape[self.axis]
        rows = w.transpose(0, 1) if self.layer.is_transposed else w
        if w.dim() == 2 and classes > _MOST_CLASSES:
            own = (rows * v[..., None, :]) @ rows.T
        else:
            pairs = (rows[:, None] * rows).flatten(0, 1)
            own = self.layer.plain(
                v, pairs.transpose(0, 1) if self.layer.is_transposed else pairs, None
            )
            own = own.movedim(self.axis, -1).unflatten(-1, (classes, classes))
        if not self.since:
            return own
        own = _rescaled(own, self.var.movedim(self.axis, -1))
        columns = [self.carried(column.movedim(0, self.axis)) for column in square_root(own)]
        factor = torch.stack([column.movedim(dim, -1) for column in columns], -1)
        return factor @ factor.mT

    def deviations(self) -> Callable[[Tensor], Tensor]:
        """From points with a coordinate for each channel of the input, and each pixel of it."""
        x, w = vf.dropout(self.x, self.dropout), self.weight
        unscaled = self.layer.on_moments(x, w, None).var
        std, scale = x.std, root(self.var / torch.where(unscaled == 0, 1, unscaled))
        shape, w = std.shape[self.axis :], widen(w)

        def of(points: Tensor) -> Tensor:
            noise = [std * point.view(shape) for point in points]
            with without_autocast(std):
                return torch.stack(
                    [self.carried(self.layer.plain(n, w, None) * scale) for n in noise]
                )

        return of


def _rescaled(covariance: Tensor, var: Tensor) -> Tensor:
    """The same correlations, with these variances."""
    own = covariance.diagonal(dim1=-2, dim2=-1)
    scale = torch.where(own > 0, root(var) * torch.where(own > 0, own, 1).rsqrt(), 0)
    unexplained = torch.diag_embed(torch.where(own > 0, 0, var))
    return covariance * scale[..., None] * scale[..., None, :] + unexplained


def after(heads: Sequence[Sequence[Head]], steps: Sequence[Any]) -> tuple[Head, ...]:
    """Of the sum of `steps`, each applied to a value with the corresponding heads."""
    found = [
        h._replace(since=(*h.since, s)) for own, s in zip(heads, steps, strict=True) for h in own
    ]
    is_near = len(found) <= _MOST_HEADS and all(len(h.since) <= _MOST_STEPS for h in found)
    return tuple(found) if is_near and all(heads) else ()


def explain(heads: Sequence[Head], x: Moments, dim: int) -> bool:
    """Whether the shapes allow that x's classes are the heads' channels."""
    return len(heads) > 0 and all(
        x.shape[dim] == head.var.shape[head.axis] and (len(head.since) > 0 or dim == head.axis)
        for head in heads
    )


def alignment(heads: Sequence[Head], dim: int, like: Tensor) -> Tensor:
    """A tensor, so that a compiled graph need not branch on it."""
    aligned = like.new_ones((), dtype=torch.bool)
    for head in heads:
        aligned = aligned & head.has_classes_along(dim)
    return aligned


def covariance_of(heads: Sequence[Head], x: Moments, dim: int) -> Tensor:
    """(*positions, K, K)"""
    var = x.var.movedim(dim, -1)
    if not explain(heads, x, dim):
        return torch.diag_embed(var)
    with without_autocast(var):
        total: Any = sum(head.covariance(dim) for head in heads)
        return _rescaled(total * alignment(heads, dim, var), var)


def classified(heads: Sequence[Head], x: Moments, dim: int) -> Logits | WideLogits:
    """The logits in the form that gives their class probabilities most cheaply."""
    head = heads[0] if len(heads) == 1 and explain(heads, x, dim) else None
    if head is None or head.since or head.weight.dim() != 2 or x.shape[dim] <= _MOST_CLASSES:
        return logits_of(heads, x, dim)
    weight = head.weight.T if head.layer.is_transposed else head.weight
    return WideLogits(x.mean, x.var, weight, vf.dropout(head.x, head.dropout).var)


def logits_of(heads: Sequence[Head], x: Moments, dim: int) -> Logits:
    if not explain(heads, x, dim):
        return gaussian_logits(x, dim)
    if x.shape[dim] <= _MOST_CLASSES:
        return gaussian_logits(x, dim, covariance_of(heads, x, dim))
    sizes = [head.x.shape[head.axis :].numel() for head in heads]
    makers, aligned = [head.deviations() for head in heads], alignment(heads, dim, x.var)
    may_stray = any(head.since for head in heads)
    points = normal_points(_WIDE_POINTS, sum(sizes) + may_stray * x.shape[dim], x.var)
    shape = [-1 if axis == dim else 1 for axis in range(x.mean.dim())]

    def deviations(part: Tensor) -> Tensor:
        *own, spare = part.split([*sizes, part.shape[1] - sum(sizes)], 1)
        total: Any = sum(make(coordinates) for make, coordinates in zip(makers, own, strict=True))
        if not may_stray:
            return total
        return torch.where(aligned, total, x.std * spare.reshape(len(part), *shape))

    return Logits(widen(x.mean), dim, dim, points, deviations)
