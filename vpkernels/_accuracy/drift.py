"""Telling from two draws at a time whether a model has moved away from its last full check.

Each draw y gives z = (y − our mean) / our std. The averages of z² and of log z² move by about twice
any shift in the log of our stds. They are compared with what they were at the full check, so an
output that is far from Gaussian raises no alarm.
"""

import enum
import math
from typing import NamedTuple

import numpy as np
import torch

from .._moments import Moments, widen

_MOST_SQUARE, _LEAST_SQUARE = 36.0, 0.05  # so that no single value rules an average
_FLOOR = 0.05**2  # of the mean variance, as in the measure of error
_GAUSSIAN = [1.0, -0.78]  # the two averages for a standard normal z
_STD_OF_ONE = np.array([1.0, 0.95])  # those of their terms, over two draws
_VALUES_PER_ROW = 4  # the values of a row share their noise, and count as at most so many
_TOLERATED = 0.3  # a move of this size takes an error of 0.15 to 0.3
_ALARM, _ENOUGH_ROWS, _MOST_ROWS = 3.5, 32, 512

Baseline = list[list[float]]
"""The two averages, for each output."""


class Sign(enum.Enum):
    """What the draws so far suggest."""

    CALM = enum.auto()
    DOUBT = enum.auto()  # the next call should draw too
    ALARM = enum.auto()


class _Terms(NamedTuple):
    """The terms of one output's two averages."""

    by_row: np.ndarray  # (rows, 2)
    width: int  # how many values each row has


def _terms(ours: Moments, drawn: Moments) -> _Terms:
    both = torch.stack([widen(ours.mean), ours.var, widen(drawn.mean), drawn.var]).detach()
    values = both.reshape(4, len(ours.var) if ours.var.dim() else 1, -1).cpu().numpy()
    mean, var, centre, spread = values[:, :, :: max(values.shape[2] // 256, 1)]
    with np.errstate(all="ignore"):
        counts = ((var > 0) | (spread > 0)) & np.isfinite(centre + spread)
        var, spread = np.where(counts, var, 0), np.where(counts, spread, 0)
        scale = var + _FLOOR * (var + spread).mean(0) / 2  # each column has its own floor
        gap, half = centre - mean, np.sqrt(spread / 2)  # the draws are centre ± half
        squares = np.minimum(np.square([gap + half, gap - half]) / scale, _MOST_SQUARE)
        squares = np.where(np.isnan(squares), _MOST_SQUARE, squares)
        terms = np.where(counts, [squares, np.log(squares + _LEAST_SQUARE)], 0).sum((1, 3))
    widths = counts.sum(1)
    return _Terms((terms[:, widths > 0] / (2 * widths[widths > 0])).T, values.shape[2])


class Drift:
    """Pools the draws of several calls until they show that all is well, or that it is not."""

    def __init__(self, baseline: Baseline | None = None) -> None:
        self.baseline = baseline
        self.pool: list[list[_Terms]] = []  # by call, then by output

    def add(self, ours: list[Moments], drawn: list[Moments]) -> None:
        pairs = zip(ours, drawn, strict=False)
        found = [_terms(y, two) for y, two in pairs if y.shape == two.shape and y.var.numel()]
        is_alike = self.pool and len(self.pool[0]) == len(found)
        self.pool = [*self.pool[-_MOST_ROWS:], found] if is_alike else [found]

    def _by_output(self) -> list[_Terms]:
        return [
            _Terms(np.concatenate([own.by_row for own in calls]), calls[-1].width)
            for calls in zip(*self.pool, strict=True)
        ]

    def rest_on_the_pool(self) -> None:
        """Takes the draws so far to be those of a model that is close."""
        pooled = self._by_output()
        self.baseline = [t.by_row.mean(0).tolist() if len(t.by_row) else _GAUSSIAN for t in pooled]
        self.pool = []

    def sign(self) -> Sign:
        """It empties the pool once that has given a clear answer."""
        pooled, lower, upper = self._by_output(), 0.0, 0.0
        has_baseline = self.baseline is not None and len(self.baseline) == len(pooled)
        baseline = self.baseline if has_baseline and self.baseline else [_GAUSSIAN] * len(pooled)
        for (by_row, width), (square, log) in zip(pooled, baseline, strict=True):
            if not len(by_row):
                continue
            now = by_row.mean(0)
            moves = np.abs([np.log(max(now[0], 1e-3) / max(square, 1e-3)), 1.25 * (now[1] - log)])
            own = by_row.std(0) * [1 / max(now[0], 1e-3), 1.25]
            least = _STD_OF_ONE * [1, 1.25] / math.sqrt(min(width, _VALUES_PER_ROW))
            errors = np.maximum(own, least) / math.sqrt(len(by_row))
            lower = max(lower, (moves - _ALARM * errors).max())
            upper = max(upper, (moves - errors / 2).max())
        rows = min((len(terms.by_row) for terms in pooled if len(terms.by_row)), default=_MOST_ROWS)
        if lower > _TOLERATED:
            self.pool = []
            return Sign.ALARM
        if upper > _TOLERATED and rows < _MOST_ROWS:
            return Sign.DOUBT
        if rows >= _ENOUGH_ROWS:
            self.pool = []
        return Sign.CALM
