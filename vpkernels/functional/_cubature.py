"""Moments of functions that the user supplies, from a few deterministic points."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._formulas.activations import poison
from .._formulas.smooth import gauss_hermite, hermite_nodes
from .._moments import Moments, Pair, widen
from ._checks import Value, check_like, pair, unpack


def checked_order(order: int) -> int:
    if not isinstance(order, int) or not 2 <= order <= 100:
        raise ValueError(f"order must be an integer from 2 to 100, got {order!r}")
    return order


def activation(x: Value, f: Callable[[Tensor], Tensor], *, order: int = 2) -> Moments:
    """Any elementwise `f`, by Gauss–Hermite quadrature. Order 2 is cubature: the points m ± s."""
    mean, var = pair(x)

    def widened(points: Tensor) -> Tensor:
        values = f(points.to(mean.dtype))  # f may have parameters of the model's dtype
        if values.shape != points.shape:
            raise ValueError(
                f"f must be elementwise, but maps shape {tuple(points.shape)} "
                f"to {tuple(values.shape)}"
            )
        return widen(values)

    nodes = hermite_nodes(checked_order(order))
    m, v = gauss_hermite(widened, poison(widen(mean), var), var, nodes)
    return Moments(m.to(mean.dtype), v)


class _SymmetricRoot(torch.autograd.Function):
    """Cholesky fails on a singular matrix, and eigh's gradient on a repeated eigenvalue."""

    @staticmethod
    def forward(ctx: Any, matrix: Tensor) -> Tensor:
        broken = ~matrix.isfinite().all(-1, keepdim=True).all(-2, keepdim=True)
        values, vectors = torch.linalg.eigh(torch.where(broken, 0, (matrix + matrix.mT) / 2))
        noise = values.abs().amax(-1, keepdim=True) * torch.finfo(matrix.dtype).eps
        rounded_below_zero = (values < 0) & (values >= -4 * matrix.shape[-1] * noise)
        roots = torch.where(rounded_below_zero, 0, values).sqrt()  # NaN if indefinite
        ctx.save_for_backward(roots, vectors)
        return torch.where(broken, math.nan, vectors * roots.unsqueeze(-2) @ vectors.mT)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        roots, vectors = ctx.saved_tensors
        sums = roots.unsqueeze(-1) + roots.unsqueeze(-2)
        rotated = vectors.mT @ ((grad + grad.mT) / 2) @ vectors
        return vectors @ torch.where(sums == 0, 0, rotated / sums) @ vectors.mT


def cubature(f: Callable[[Tensor], Tensor], mean: Tensor, covariance: Tensor) -> Pair:
    """The mean (*, K) and covariance (*, K, K) of f(x), given those of x, (*, D) and (*, D, D).

    Uses the 2D points mean ± √D · (columns of the covariance's symmetric root), so the mean is
    exact for polynomials up to degree three. `f` maps (..., D) to (..., K) and is called once.
    A singular covariance is fine; one with a negative eigenvalue gives NaN.
    """
    unpack(mean, "mean")
    check_like(covariance, "covariance", None, mean, mean.dtype)
    if mean.dim() == 0 or covariance.shape[-2:] != (mean.shape[-1],) * 2:
        raise ValueError(
            f"mean has shape {tuple(mean.shape)} but covariance has {tuple(covariance.shape)}; "
            "they must be (*, D) and (*, D, D)"
        )
    offsets = math.sqrt(mean.shape[-1]) * _SymmetricRoot.apply(widen(covariance))
    points = (mean.unsqueeze(-2) + torch.cat([offsets, -offsets], -2)).to(mean.dtype)
    values = f(points.movedim(-2, 0))  # points first, so that f can broadcast over the batch
    if values.shape[:-1] != points.movedim(-2, 0).shape[:-1]:
        raise ValueError(
            f"f must map (..., D) to (..., K), but maps {tuple(points.movedim(-2, 0).shape)} "
            f"to {tuple(values.shape)}"
        )
    deviations = (widen(values) - widen(values).mean(0)).movedim(0, -2)
    return values.mean(0), deviations.mT @ deviations / len(values)
