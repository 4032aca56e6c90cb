"""Conformal sets for a classifier: the classes whose tempered probability reaches a threshold."""

from typing import NamedTuple

import torch
from torch import Tensor

from .._moments import widen
from .outputs import TargetKind
from .report import Performance
from .statistics import Rows, held_out_thresholds, threshold

TEMPERATURES = tuple(2 ** (step / 6) for step in range(-12, 19))


class PredictionSet(NamedTuple):
    """What a conformal predictor returns for class indices, with the classes along `class_dim`."""

    probabilities: Tensor
    members: Tensor  # true for the classes in the set


def tempered_logs(probabilities: Tensor, temperature: Tensor | float, dim: int) -> Tensor:
    return (widen(probabilities).clamp_min(1e-37).log() / temperature).log_softmax(dim)


def prediction_set(probabilities: Tensor, fitted: Tensor, kind: TargetKind) -> PredictionSet:
    """`fitted` is (2, columns): the temperature, and the least log-probability of a member."""
    temperature, least = kind.along_columns(fitted, probabilities)
    logs = tempered_logs(probabilities, temperature, kind.class_axis)
    return PredictionSet(logs.exp(), logs >= least)


def label_scores(probabilities: Tensor, labels: Tensor) -> Tensor:
    """−log p of each label at each temperature: (*, classes) to (*, temperatures)."""
    index = labels.clamp_min(0).unsqueeze(-1)
    logs = [tempered_logs(probabilities, t, -1).gather(-1, index) for t in TEMPERATURES]
    return -torch.cat(logs, -1)


class SetFit:
    """The temperature and the threshold for one model's probabilities of one output."""

    def __init__(self, scores: Tensor, rows: Rows, coverage: float) -> None:
        """`scores` are the `label_scores` of all values."""
        fit = rows.are_for_fitting
        best = int((rows.weights[fit] @ scores[fit]).argmin())
        self.temperature, self.is_judged = TEMPERATURES[best], ~fit
        self.scores, self.rows = scores[~fit, best], rows.where(~fit)
        self.threshold = threshold(self.scores, self.rows, coverage)
        self.held_out = scores.new_zeros(len(scores))
        self.held_out[~fit] = held_out_thresholds(self.scores, self.rows, [coverage])[0]
        self.described: list[Tensor] = []
        self.count_described = 0

    def describe(self, probabilities: Tensor, labels: Tensor) -> None:
        """Takes note of the set size, the entropy and the error of the next few values."""
        logs, start = tempered_logs(probabilities, self.temperature, 1), self.count_described
        least = -self.held_out[start : start + len(logs), None].to(logs)
        columns = (logs >= least).sum(1), -(logs.exp() * logs).sum(1), logs.argmax(1) != labels
        self.described.append(torch.stack([column.to(logs.dtype) for column in columns], 1).cpu())
        self.count_described += len(logs)

    def performance(self, coverage: float) -> Performance:
        """Once all values have been described."""
        sizes, entropies, errors = torch.cat(self.described)[self.is_judged].T
        return Performance.measured(self.scores, self.rows, coverage, sizes, (entropies, errors))
