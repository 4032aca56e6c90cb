"""Conformal intervals for a regression: mean ± √(gain · var + noise)."""

from typing import NamedTuple

import torch
from torch import Tensor

from .._moments import Moments, widen
from .outputs import TargetKind
from .report import OutputReport, Performance
from .statistics import Rows, held_out_thresholds, threshold

_MIXTURES = (0.0, 0.1, 0.2, 0.35, 0.5, 0.65, 0.8, 0.9, 0.95, 0.98, 0.995)
_EVIDENCE = 1.5  # in nats: what a varying width must gain, since few rows favour one by chance


class Interval(NamedTuple):
    """What a conformal predictor returns for floating-point targets, in the output's shape."""

    mean: Tensor
    low: Tensor
    high: Tensor


class Residuals(NamedTuple):
    """The values of one output that have a target."""

    errors: Tensor
    var: Tensor
    plain_errors: Tensor


def interval(output: Moments, fitted: Tensor, kind: TargetKind) -> Interval:
    """`fitted` is (3, columns): gain, noise variance, and the squared conformal factor."""
    mean = widen(output.mean)
    gain, noise, factor = kind.along_columns(fitted, mean)
    reach = (torch.addcmul(noise, gain, output.var) * factor).sqrt()
    return Interval(mean, mean - reach, mean + reach)


def _likeliest_variance(errors: Tensor, var: Tensor, rows: Rows) -> tuple[float, float]:
    """The gain and the noise variance under which Gaussian errors are most likely."""
    typical, best = rows.mean(var) or 1.0, (torch.inf, 0.0, 1.0)
    for mixture in _MIXTURES:
        shape = 1 - mixture + mixture * var / typical
        scale = max(rows.mean(errors.square() / shape), 1e-30)
        loss = rows.count * rows.mean((scale * shape).log()) / 2 + _EVIDENCE * (mixture > 0)
        best = min(best, (loss, scale * mixture / typical, scale * (1 - mixture)))
    return best[1:]


def fit_interval(
    name: str, found: Residuals, rows: Rows, coverage: float
) -> tuple[list[float], OutputReport]:
    """One column of `interval`'s `fitted`, and how it does beside a constant width."""
    fit = rows.are_for_fitting
    gain, noise = _likeliest_variance(found.errors[fit], found.var[fit], rows.where(fit))
    (errors, var, plain_errors), rows = [t[~fit] for t in found], rows.where(~fit)

    def performance(errors: Tensor, std: Tensor, uncertainty: Tensor) -> Performance:
        widths = 2 * std * held_out_thresholds(errors / std, rows, [coverage])[0]
        return Performance.measured(errors / std, rows, coverage, widths, (uncertainty, errors))

    std, ones = (gain * var + noise).sqrt(), torch.ones_like(var)
    both = performance(errors, std, var), performance(plain_errors, ones, ones)
    factor = threshold(errors / std, rows, coverage) ** 2
    return [gain, noise, factor], OutputReport(name, False, rows.count, *both)
