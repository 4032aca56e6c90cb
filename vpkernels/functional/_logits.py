"""Expectations of a softmax over Gaussian logits that move together, by fixed points."""

import functools
import math
from collections.abc import Callable, Iterator
from statistics import NormalDist
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from .._moments import Moments, Pair, root, widen

_ENTROPY_PARTS = 8
MASKED = -1e30  # stands in for −∞, which has no differences


def chunk_elements(like: Tensor) -> int:
    """How many values to work on at once: a CPU wants them in its cache, and a GPU few launches."""
    return 1 << (19 if like.is_cpu else 25)


@functools.lru_cache(maxsize=16)
def _points(count: int, dimensions: int) -> np.ndarray:
    """A Latin hypercube and its mirror image, whitened. Of many shuffles, each axis takes the one
    whose first three powers are least correlated with those of the axes before it."""
    half, generator = count // 2, np.random.default_rng(0)
    edges = [NormalDist().inv_cdf(0.5 + i / count) for i in range(half)]
    density = np.array([*map(NormalDist().pdf, edges), 0.0])
    # Each stratum stands at its own root mean square, so the tails keep their weight.
    tail = np.array([*edges, 0.0]) * density
    sizes = np.sqrt(1 + count * (tail[:-1] - tail[1:]))
    columns: list[np.ndarray] = []
    for _ in range(dimensions):
        tries = 500 if 0 < len(columns) < 32 else 1
        signs = generator.choice([-1, 1], (tries, half))
        found = generator.permuted(np.tile(sizes, (tries, 1)), axis=1) * signs
        if tries > 1:
            old = np.stack(columns, 1)
            odd = [(found**a @ old**b / (a * b)) ** 2 for a, b in ((1, 1), (1, 3), (3, 1))]
            even = ((found**2 - 1) @ (old**2 - 1) / 2) ** 2
            found = found[np.argsort((sum(odd) + even).sum(1))]
        columns.append(found[0])
    points = np.stack(columns, 1)
    if 2 * dimensions <= half:
        values, vectors = np.linalg.eigh(points.T @ points / half)
        points = points @ (vectors / np.sqrt(values)) @ vectors.T
    return np.concatenate([points, -points])


@torch.compiler.assume_constant_result
def _host_points(count: int, dimensions: int) -> Tensor:
    return torch.from_numpy(_points(count, dimensions))


def normal_points(count: int, dimensions: int, like: Tensor) -> Tensor:
    return _host_points(count, int(dimensions)).to(like, non_blocking=True)


def square_root(covariance: Tensor) -> Tensor:
    """From (*, K, K) to (K columns, K, *): Cholesky's factor, for singular matrices too.

    Positions are the inner axis, where LAPACK would take one small matrix at a time.
    """
    rest, columns = covariance.movedim((-2, -1), (0, 1)).contiguous(), []
    rounding = 8 * torch.finfo(rest.dtype).eps * rest.diagonal().movedim(-1, 0)
    for k in range(len(rest)):
        pivot = rest[0, 0]
        is_spent = pivot <= rounding[k]
        column = torch.where(is_spent, 0, rest[0] * torch.where(is_spent, 1, pivot).rsqrt())
        rest = torch.addcmul(rest[1:, 1:], column[1:, None], column[None, 1:], value=-1)
        columns.append(torch.cat([column.new_zeros(k, *column.shape[1:]), column]))
    return torch.stack(columns)


class Logits(NamedTuple):
    """Gaussian logits as fixed draws. Results have the classes along `dim` again."""

    mean: Tensor
    axis: int  # of the classes in `mean`
    dim: int
    points: Tensor
    deviations: Callable[[Tensor], Tensor]  # from some of the points to (points, *mean.shape)

    def _draws(self, centre: Tensor) -> Iterator[Tensor]:
        most = len(self.points)
        if not torch.compiler.is_compiling():
            most = max(1, chunk_elements(centre) // max(1, centre.numel()))
        return (centre + self.deviations(part) for part in self.points.split(most))

    def _centre(self) -> Tensor:
        return (self.mean - self.mean.amax(self.axis, keepdim=True).detach()).clamp_min(MASKED)

    def softmax(self, log: bool) -> Moments:
        squash, centre = torch.log_softmax if log else torch.softmax, self._centre()
        base = squash(centre, self.axis)
        first = second = torch.zeros_like(base)
        for draws in self._draws(centre):
            gaps = squash(draws, self.axis + 1) - base
            first, second = first + gaps.sum(0), second + gaps.square().sum(0)
        first, second = first / len(self.points), second / len(self.points)
        mean = torch.where(self.mean == -math.inf, -math.inf if log else 0.0, base + first)
        result = Moments(mean if log else mean.clamp(0, 1), (second - first * first).clamp_min(0))
        return result.rearrange(lambda t: t.movedim(self.axis, self.dim))

    def expectations(self) -> Pair:
        """Of the softmax, and of its entropy."""
        centre = self._centre()
        total = negentropy = torch.zeros_like(centre)
        for draws in self._draws(centre):
            logs = draws.log_softmax(self.axis + 1)
            probabilities = logs.exp()
            total = total + probabilities.sum(0)
            negentropy = negentropy + (probabilities * logs).sum(0)
        count = len(self.points)
        return (total / count).movedim(self.axis, self.dim), negentropy.sum(self.axis) / -count


def gaussian_logits(x: Moments, dim: int, covariance: Tensor | None = None) -> Logits:
    """Independent, or with a covariance of (*positions, K, K)."""
    mean, classes = widen(x.mean).movedim(dim, 0).contiguous(), x.shape[dim]
    points = normal_points(128 if classes <= 4 else 256, classes, mean)
    if covariance is None:
        std, tail = root(x.var).movedim(dim, 0).contiguous(), [1] * (mean.dim() - 1)
        return Logits(mean, 0, dim, points, lambda part: part.view(*part.shape, *tail) * std)
    columns = square_root(covariance).reshape(classes, -1)
    return Logits(mean, 0, dim, points, lambda part: (part @ columns).view(len(part), *mean.shape))


def with_other_class(x: Moments, dim: int) -> Moments:
    """One logit z is the two classes (0, z)."""
    return x.rearrange(lambda t: torch.cat([torch.zeros_like(t), t], dim))


def entropies(probabilities: Tensor, expected_entropy: Tensor, dim: int) -> Pair:
    """The entropy of the expected softmax, and by how much it exceeds the expected entropy."""
    parts = [probabilities]
    if not torch.compiler.is_compiling() and probabilities.numel() > chunk_elements(probabilities):
        parts = list(probabilities.chunk(_ENTROPY_PARTS, dim))  # a vocabulary is not held twice
    entropy = functools.reduce(torch.add, [torch.special.entr(part).sum(dim) for part in parts])
    entropy = entropy.clamp_max(math.log(max(probabilities.shape[dim], 1)))  # against rounding
    return entropy, (entropy - expected_entropy).clamp_min(0)
