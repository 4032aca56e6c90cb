"""Uncertainty scores and intervals. Classes are along the last axis; each row gets one score."""

import math
from statistics import NormalDist

import torch
from torch import Tensor

from ._moments import Moments, Pair, widen
from .functional._checks import Value, check_like, non_negative, pair

__all__ = [
    "class_probabilities",
    "gaussian_nll",
    "interval",
    "mean_std",
    "mutual_information",
    "sigmoid_entropy",
    "softmax_entropy",
]

_POINTS = 512


def mean_std(output: Moments) -> Tensor:
    """The std averaged over the outputs."""
    return Moments(*pair(output, "output")).std.mean(-1)


def _probabilities(value: Value) -> Tensor:
    mean = widen(pair(value, "probabilities")[0])
    if ((mean < -1e-4) | (mean > 1 + 1e-4)).any():
        raise ValueError(
            f"probabilities must be in [0, 1], got {mean.min():.3g} to {mean.max():.3g}; "
            "pass logits through vp.functional.softmax or sigmoid first"
        )
    return mean.clamp(0, 1)


def softmax_entropy(probabilities: Value) -> Tensor:
    """The entropy of the mean class probabilities."""
    return torch.special.entr(_probabilities(probabilities)).sum(-1)


def sigmoid_entropy(probabilities: Value) -> Tensor:
    """The binary entropy of each mean probability, averaged over the outputs."""
    p = _probabilities(probabilities)
    return (torch.special.entr(p) + torch.special.entr(1 - p)).mean(-1)


def _normal_points(dimensions: int) -> Tensor:
    with torch.device("cpu"):  # the engine makes its tensors on the default device
        sobol = torch.quasirandom.SobolEngine(min(dimensions, 1024), scramble=True, seed=0)
        half = torch.special.ndtri(sobol.draw(_POINTS // 2).clamp(1e-6, 1 - 1e-6))
        generator = torch.Generator().manual_seed(0)
        extra = torch.randn(len(half), dimensions - half.shape[1], generator=generator)
    half = torch.cat([half, extra], 1)
    return torch.cat([half, -half]) / half.square().mean(0).sqrt()


def _over_logits(logits: Value, covariance: Tensor | None) -> Pair:
    """E[softmax z] and E[entropy of softmax z], over fixed antithetic Sobol points."""
    mean, var = pair(logits, "logits")
    mean, classes = widen(mean), mean.shape[-1]
    if covariance is not None:
        check_like(covariance, "covariance", (*mean.shape, classes), mean, mean.dtype)
        broken = ~covariance.isfinite().all(-1).all(-1)[..., None]
        values, vectors = torch.linalg.eigh(covariance.detach().nan_to_num(0, 0, 0))
        factor = vectors * values.clamp_min(0).sqrt().unsqueeze(-2)
        mean = torch.where(broken, math.nan, mean)
    points = _normal_points(classes).to(mean, non_blocking=True)
    std, entropy = Moments(mean, var).std, mean.new_zeros(mean.shape[:-1])
    probabilities = torch.zeros_like(mean)
    for part in points.split(max(1, (1 << 22) // max(1, mean.numel()))):
        offsets = std.unsqueeze(-2) * part if covariance is None else part @ factor.mT
        drawn = (mean.unsqueeze(-2) + offsets).softmax(-1)
        probabilities = probabilities + drawn.sum(-2)
        entropy = entropy + torch.special.entr(drawn).sum((-2, -1))
    return probabilities / _POINTS, entropy / _POINTS


def class_probabilities(logits: Value, covariance: Tensor | None = None) -> Tensor:
    """The expected softmax of Gaussian logits: independent, or with `model.covariance(x)`."""
    return _over_logits(logits, covariance)[0]


def mutual_information(logits: Value, covariance: Tensor | None = None) -> Tensor:
    """The entropy of the expected softmax less its expected entropy (BALD), in nats."""
    probabilities, expected_entropy = _over_logits(logits, covariance)
    return (torch.special.entr(probabilities).sum(-1) - expected_entropy).clamp_min(0)


def _predictive(output: Value, noise_var: float | Tensor) -> Pair:
    mean, var = pair(output, "output")
    noise = noise_var if isinstance(noise_var, Tensor) else non_negative(noise_var, "noise_var")
    return widen(mean), var + noise


def gaussian_nll(output: Value, target: Tensor, noise_var: float | Tensor = 0.0) -> Tensor:
    """−log N(target; mean, var + noise_var), for each element."""
    mean, var = _predictive(output, noise_var)
    if target.shape != mean.shape:
        raise ValueError(
            f"output has shape {tuple(mean.shape)} but target has {tuple(target.shape)}"
        )
    var = torch.where(var == 0, torch.finfo(var.dtype).tiny, var)
    return ((2 * math.pi * var).log() + (target - mean).square() / var) / 2


def interval(output: Value, coverage: float = 0.95, noise_var: float | Tensor = 0.0) -> Pair:
    """The ends of the central Gaussian interval that holds `coverage` of the probability."""
    if not 0 < coverage < 1:
        raise ValueError(f"coverage must be between 0 and 1, got {coverage}")
    mean, var = _predictive(output, noise_var)
    reach = NormalDist().inv_cdf((1 + coverage) / 2) * var.sqrt()
    return mean - reach, mean + reach
