"""Uncertainty scores and intervals. Classes lie along `dim`, and each position gets one score."""

import math
from statistics import NormalDist

import torch
from torch import Tensor

from ._formulas.affine import checked_variance
from ._moments import Moments, Pair, widen
from .functional._checks import Value, check_like, non_negative, pair
from .functional._logits import entropies, gaussian_logits

__all__ = [
    "class_probabilities",
    "gaussian_nll",
    "interval",
    "mean_std",
    "mutual_information",
    "sigmoid_entropy",
    "softmax_entropy",
]


def mean_std(output: Moments, *, dim: int = -1) -> Tensor:
    """The std of `output`, averaged along `dim`."""
    return Moments(*pair(output, "output")).std.mean(dim)


def _probabilities(value: Value) -> Tensor:
    mean = widen(pair(value, "probabilities")[0])
    if ((mean < -1e-4) | (mean > 1 + 1e-4)).any():
        raise ValueError(
            f"probabilities must be in [0, 1], got {mean.min():.3g} to {mean.max():.3g}; "
            "pass logits through vp.functional.softmax or sigmoid first"
        )
    return mean.clamp(0, 1)


def softmax_entropy(probabilities: Value, *, dim: int = -1) -> Tensor:
    """The entropy, in nats, of mean class `probabilities` that sum to 1 along `dim`."""
    p = _probabilities(probabilities)
    if ((p.sum(dim) - 1).abs() > 0.05).any():
        raise ValueError(
            f"probabilities must sum to 1 along axis {dim}; pass dim=, or use sigmoid_entropy"
        )
    return entropies(p, p.new_zeros(()), dim)[0]


def sigmoid_entropy(probabilities: Value, *, dim: int = -1) -> Tensor:
    """The binary entropy of each of the mean `probabilities`, averaged along `dim`."""
    p = _probabilities(probabilities)
    return (torch.special.entr(p) + torch.special.entr(1 - p)).mean(dim)


def _over_logits(logits: Value, covariance: Tensor | None, dim: int) -> Pair:
    x = Moments(*pair(logits, "logits"))
    *positions, classes = x.mean.movedim(dim, -1).shape
    if covariance is not None:
        check_like(covariance, "covariance", (*positions, classes, classes), x.var, x.var.dtype)
        broken = ~covariance.isfinite().all(-1).all(-1)
        x = Moments(torch.where(broken.unsqueeze(dim), math.nan, x.mean), x.var)
    return gaussian_logits(x, dim % x.mean.dim(), covariance).expectations()


def class_probabilities(
    logits: Value, covariance: Tensor | None = None, *, dim: int = -1
) -> Tensor:
    """The expected softmax of Gaussian logits with K classes along `dim`, in their shape.

    `covariance` is (*positions, K, K). Without it the logits are taken as independent, which a
    network's are not: `model.classify` knows how they move together.
    """
    return _over_logits(logits, covariance, dim)[0]


def mutual_information(logits: Value, covariance: Tensor | None = None, *, dim: int = -1) -> Tensor:
    """The entropy of the expected softmax less its expected entropy (BALD), in nats.

    `logits` and `covariance` are as for `class_probabilities`. The result lacks the axis `dim`.
    """
    return entropies(*_over_logits(logits, covariance, dim), dim)[1]


def _predictive(output: Value, noise_var: float | Value) -> Pair:
    mean, var = pair(output, "output")
    if isinstance(noise_var, Moments):  # the law of total variance takes its expectation
        noise_var = noise_var.mean
    if not isinstance(noise_var, Tensor):
        return widen(mean), var + non_negative(noise_var, "noise_var")
    if torch.broadcast_shapes(noise_var.shape, mean.shape) != mean.shape:
        raise ValueError(
            f"output has shape {tuple(mean.shape)} but noise_var has {tuple(noise_var.shape)}"
        )
    return widen(mean), var + checked_variance(noise_var)


def gaussian_nll(output: Value, target: Tensor, noise_var: float | Value = 0.0) -> Tensor:
    """−log N(target; mean, var + noise_var), for each element of `output` and `target`.

    `noise_var` is the observations' variance: a number, a tensor, or a variance head's Moments.
    """
    mean, var = _predictive(output, noise_var)
    if target.shape != mean.shape:
        raise ValueError(
            f"output has shape {tuple(mean.shape)} but target has {tuple(target.shape)}"
        )
    var = torch.where(var == 0, torch.finfo(var.dtype).tiny, var)
    return ((2 * math.pi * var).log() + (target - mean).square() / var) / 2


def interval(output: Value, coverage: float = 0.95, noise_var: float | Value | None = None) -> Pair:
    """The ends of the central Gaussian interval that holds `coverage` of the probability.

    Both have `output`'s shape. `noise_var` is as for `gaussian_nll`, and must be given.
    `vp.conformal` fits it, and gives intervals that are known to cover the targets.
    """
    if noise_var is None:
        raise TypeError(
            "interval needs noise_var, the variance of the targets' own noise, without which it "
            "would miss most targets. vp.conformal fits it. Pass noise_var=0 for an interval of "
            "the model's output alone"
        )
    if not 0 < coverage < 1:
        raise ValueError(f"coverage must be between 0 and 1, got {coverage}")
    mean, var = _predictive(output, noise_var)
    reach = NormalDist().inv_cdf((1 + coverage) / 2) * var.sqrt()
    return mean - reach, mean + reach
