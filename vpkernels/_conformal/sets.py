"""Conformal sets for a classifier: the classes whose tempered probability reaches a threshold."""

from typing import NamedTuple

import torch
from torch import Tensor

from .._moments import widen
from .statistics import Rows, held_out_thresholds, threshold

TEMPERATURES = tuple(2 ** (step / 6) for step in range(-12, 19))


class PredictionSet(NamedTuple):
    """What a conformal predictor returns for class indices, with the classes along `class_dim`."""

    probabilities: Tensor
    members: Tensor  # true for the classes in the set


def tempered_logs(probabilities: Tensor, temperature: Tensor | float, dim: int) -> Tensor:
    return (widen(probabilities).clamp_min(1e-37).log() / temperature).log_softmax(dim)


def prediction_set(probabilities: Tensor, fitted: Tensor, dim: int) -> PredictionSet:
    """`fitted` is the temperature, and the least log-probability of a member."""
    temperature, least = fitted.view(2).unbind()
    logs = tempered_logs(probabilities, temperature, dim)
    return PredictionSet(logs.exp(), logs >= least)


def label_scores(probabilities: Tensor, labels: Tensor) -> Tensor:
    """−log p of each label at each temperature: (values, classes) to (values, temperatures)."""
    logs = [tempered_logs(probabilities, t, 1).gather(1, labels[:, None]) for t in TEMPERATURES]
    return -torch.cat(logs, 1)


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
        self.held_out[~fit] = held_out_thresholds(self.scores, self.rows, coverage)

    def described(self, probabilities: Tensor, labels: Tensor, start: int) -> Tensor:
        """Each value's set size, entropy and error, for the values from number `start` on."""
        logs = tempered_logs(probabilities, self.temperature, 1)
        least = -self.held_out[start : start + len(logs), None].to(logs)
        columns = (logs >= least).sum(1), -(logs.exp() * logs).sum(1), logs.argmax(1) != labels
        return torch.stack([column.to(logs.dtype) for column in columns], 1)
