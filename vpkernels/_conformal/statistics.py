"""The conformal threshold, and the measures of a report. Each value comes with its row's number."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

FOLDS = 5
FIT_SHARE = 4  # one row in this many fits the noise variance or the temperature
LEVELS = (0.5, 0.6, 0.7, 0.8, 0.85, 0.9, 0.95, 0.98)
SHARES_KEPT = tuple(tenths / 10 for tenths in range(1, 11))


def least_rows(coverage: float) -> int:
    """How many rows give a finite threshold, also in each fold of the report."""
    needed = math.ceil(coverage / (1 - coverage) - 1e-9)
    in_folds = max(math.ceil(needed * FOLDS / (FOLDS - 1)), FOLDS)
    return math.ceil(in_folds * FIT_SHARE / (FIT_SHARE - 1))


class Rows(NamedTuple):
    """Which row each value belongs to. The rows are numbered from 0, in a random order."""

    numbers: Tensor
    weights: Tensor  # the values of a row share a weight of 1

    @classmethod
    def of(cls, labels: Tensor, seed: int) -> "Rows":
        """From any labels that tell the rows apart."""
        _, index, counts = labels.unique(return_inverse=True, return_counts=True)
        generator = torch.Generator().manual_seed(seed)
        order = torch.randperm(len(counts), generator=generator, device="cpu")
        return cls(order[index], 1 / counts[index].double())

    @property
    def count(self) -> int:  # type: ignore[override]
        return round(self.weights.sum().item())

    @property
    def are_for_fitting(self) -> Tensor:
        return self.numbers < self.count // FIT_SHARE

    def where(self, mask: Tensor) -> "Rows":
        return Rows(self.numbers[mask], self.weights[mask])

    def mean(self, values: Tensor) -> float:
        return float(self.weights @ values.double() / self.weights.sum())


def _thresholds(ordered: Tensor, weights: Tensor, levels: Sequence[float]) -> Tensor:
    """For scores in ascending order. Those of weight 0 are left out."""
    totals = weights.cumsum(0)
    needed = (totals[-1].round() + 1) * totals.new_tensor(levels) - 1e-6
    return torch.cat([ordered, ordered.new_tensor([math.inf])])[torch.searchsorted(totals, needed)]


def threshold(scores: Tensor, rows: Rows, coverage: float) -> float:
    """The least score up to which n rows hold a weight of (n + 1) · coverage. It may be infinite.

    With one value in each row, that is the ⌈(n + 1) · coverage⌉-th smallest score.
    """
    ordered, order = scores.sort()
    return float(_thresholds(ordered, rows.weights[order], [coverage]))


def held_out_thresholds(scores: Tensor, rows: Rows, levels: Sequence[float]) -> Tensor:
    """(levels, values): for each value, the threshold that the rows of the other folds give."""
    (ordered, order), folds = scores.sort(), rows.numbers % FOLDS
    weights, own = rows.weights[order], folds[order]
    by_fold = [_thresholds(ordered, weights * (own != fold), levels) for fold in range(FOLDS)]
    return torch.stack(by_fold, 1)[:, folds]


def _ranks(values: Tensor) -> Tensor:
    """Equal values share the mean of their ranks."""
    _, index, counts = values.unique(return_inverse=True, return_counts=True)
    return (counts.cumsum(0).double() - counts / 2)[index]


def rank_correlation(a: Tensor, b: Tensor) -> float:
    """Spearman's. It is 0 if either is constant."""
    return float(torch.stack([_ranks(a), _ranks(b)]).corrcoef()[0, 1].nan_to_num(0))


def errors_when_kept(uncertainties: Tensor, errors: Tensor) -> list[float]:
    """The mean error of the most certain values, for each of `SHARES_KEPT`."""
    _, index, counts = uncertainties.unique(return_inverse=True, return_counts=True)
    # Values of equal uncertainty are kept in no particular order, so they share their errors.
    shared = counts.new_zeros(len(counts), dtype=torch.float64).index_add(0, index, errors.double())
    ordered = (shared / counts).repeat_interleave(counts)
    return [float(ordered[: math.ceil(share * len(ordered))].mean()) for share in SHARES_KEPT]
