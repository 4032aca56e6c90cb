"""Interpolation, an affine map whose weights torch does not expose."""

import math
from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from .._formulas.affine import Rho, bounded
from .._moments import Moments
from . import _pooling
from ._checks import Value, checked_rho, pair
from ._windows import per_axis

_AREA = _pooling.adaptive_avg_pool1d, _pooling.adaptive_avg_pool2d, _pooling.adaptive_avg_pool3d


def interpolate(
    x: Value,
    size: int | Sequence[int] | None = None,
    scale_factor: float | Sequence[float] | None = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
    *,
    rho: Rho = 0.0,
) -> Moments:
    """Arguments as in torch. Later sums ignore the correlation of outputs sharing an input."""
    mean, var = pair(x)
    options = mode, align_corners, recompute_scale_factor, antialias
    out, dims, rho = (
        F.interpolate(mean, size, scale_factor, *options),
        mean.dim() - 2,
        checked_rho(rho, mean),
    )
    if mode.startswith("nearest"):
        return Moments(out, F.interpolate(var, size, scale_factor, *options))
    if mode == "area":
        return _AREA[dims - 1](x, out.shape[2:], rho=rho)

    def along(axis: int, values: Tensor) -> Tensor:
        if scale_factor is None:
            target = list(values.shape[2:])
            target[axis] = out.shape[2 + axis]
            return F.interpolate(values, target, None, *options)
        factors = [1.0] * dims
        factors[axis] = float(per_axis(scale_factor, dims, "scale_factor")[axis])  # type: ignore[arg-type]
        return F.interpolate(values, None, factors, *options)

    def reweighted(values: Tensor, factor: Callable[[Tensor], Tensor]) -> Tensor:
        """Interpolate with each weight w replaced by factor(w) · w.

        An output reads at most `period` neighbours, so it sees one tooth of a comb of that period,
        and interpolating the comb itself gives the tooth's weight.
        """
        for axis in range(dims):
            length, period = values.shape[2 + axis], 4 if mode == "bicubic" else 2
            if antialias:
                period = math.ceil(period * max(1.0, length / out.shape[2 + axis])) + 2
            phase = torch.arange(length, device=values.device) % period
            phase = phase.reshape([1, 1] + [-1 if d == axis else 1 for d in range(dims)])
            teeth = [(phase == tooth).to(values.dtype) for tooth in range(period)]
            shape = 1, 1, *values.shape[2:]
            parts = [along(axis, values * t) * factor(along(axis, t.expand(shape))) for t in teeth]
            values = sum(parts[1:], parts[0])
        return values

    independent = reweighted(var, lambda w: w)
    return Moments(out, bounded(var, independent, lambda s: reweighted(s, torch.sign), rho))
