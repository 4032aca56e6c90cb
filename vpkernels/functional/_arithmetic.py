"""Sums, matrix products and flattening. Elementwise products are `Moments.__mul__`."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._formulas.affine import (
    Rho,
    bounded,
    contract,
    is_correlated,
    std_of,
    without_autocast,
)
from .._moments import Moments, widen
from ._checks import Value, checked_rho, pair, unpack

Dims = int | tuple[int, ...] | list[int] | None


def add(a: Value, b: Value, *, rho: Rho = 0.0) -> Moments:
    """The variance is vₐ + v_b + 2ρ sₐ s_b, so here ρ is the correlation of the two."""
    rho = checked_rho(rho, unpack(b if isinstance(b, Moments) else a)[0])
    if not isinstance(a, Moments) or not isinstance(b, Moments):
        return b + a if isinstance(b, Moments) else Moments(*pair(a)) + b
    total = a + b
    if a is b or not is_correlated(rho):
        return total
    stds = std_of(widen(a.var)), std_of(widen(b.var))
    if isinstance(rho, Tensor):
        return Moments(total.mean, total.var + 2 * rho * stds[0] * stds[1])
    return Moments(total.mean, torch.addcmul(total.var, *stds, value=2 * rho))


def add_scaled(a: Any, b: Any, alpha: float, rho: Rho) -> Moments:
    """a + alpha · b, either of which may be certain."""
    if a is b:
        return a * (1 + alpha)
    if not isinstance(b, Moments):  # negating would wrap an unsigned tensor around
        return a + b if alpha == 1 else a - b if alpha == -1 else a + b * float(alpha)
    b = b if alpha == 1 else b * alpha
    return add(a, b, rho=rho) if isinstance(a, Moments) else b + a


def power(x: Moments, exponent: float) -> Moments:
    """Linearised at the mean, since a Gaussian's root or reciprocal has no moments."""
    slope = exponent * widen(x.mean) ** (exponent - 1) if exponent else 0 * x.var
    return Moments(x.mean**exponent, torch.where(x.var == 0, 0, slope).square() * x.var)


def summed(total: Callable[..., Tensor], terms: list[Value], rho: Rho) -> Moments:
    """Each element of `total`'s result is a plain sum of distinct elements of its operands."""
    means, variances = zip(*map(pair, terms), strict=True)
    var, rho = total(*variances), checked_rho(rho, means[0])
    if is_correlated(rho):
        var = (1 - rho) * var + rho * total(*map(std_of, variances)).square()
    return Moments(total(*means), var)


def sparse_product(a: Any, b: Any, rho: Rho) -> Moments:
    """The matrix product of Moments and a sparse matrix, in either order."""
    is_left = isinstance(b, Moments)
    x, matrix = (b, a) if is_left else (a, b)
    matrix = matrix.detach().to_sparse_coo().coalesce()
    indices, values = matrix.indices(), matrix.values()

    def product(values: Tensor, dense: Tensor) -> Tensor:
        # As a sum over the entries, whose backward can be batched.
        axis, (own, inner) = 0 if is_left else -1, indices if is_left else indices.flip(0)
        terms = dense.index_select(axis, inner).movedim(axis, -1) * values
        totals = terms.new_zeros(*terms.shape[:-1], matrix.shape[0 if is_left else 1])
        return totals.index_add(-1, own, terms).movedim(-1, axis)

    if (
        matrix.dim() != 2
        or x.mean.dim() > 2
        or x.shape[0 if is_left else -1] != matrix.shape[int(is_left)]
    ):
        raise ValueError(f"cannot multiply shapes {tuple(a.shape)} and {tuple(b.shape)}")
    wide, rho = widen(values), checked_rho(rho, x.mean)
    var = bounded(x.var, product(wide.square(), x.var), lambda s: product(wide.abs(), s), rho)
    return Moments(product(values, x.mean), var)


def sum(x: Value, dim: Dims = None, keepdim: bool = False, *, rho: Rho = 0.0) -> Moments:
    m, v = pair(x)
    var = bounded(v, v.sum(dim, keepdim), lambda s: s.sum(dim, keepdim), checked_rho(rho, m))
    return Moments(m.sum(dim, keepdim), var)


def mean(x: Value, dim: Dims = None, keepdim: bool = False, *, rho: Rho = 0.0) -> Moments:
    m, v = pair(x)
    average = v.mean(dim, keepdim)
    count = v.numel() // max(average.numel(), 1)
    var = bounded(v, average / count, lambda s: s.mean(dim, keepdim), checked_rho(rho, m))
    return Moments(m.mean(dim, keepdim), var)


def bilinear_moments(
    product: Callable[[Tensor, Tensor], Tensor], a: Value, b: Value, rho: Rho
) -> Moments:
    """`product` sums terms aᵢ bⱼ in which no element of an operand occurs twice."""
    (a_mean, a_var), (b_mean, b_var) = unpack(a, "a"), unpack(b, "b")
    rho = checked_rho(rho, a_mean)
    if a_var is None and b_var is not None:
        return bilinear_moments(lambda left, right: product(right, left), b, a, rho)
    if a_var is not None and b_var is not None and not is_correlated(rho):
        with without_autocast(a_var):  # vₐ (m_b² + v_b) + mₐ² v_b, in two products
            a_wide, b_wide = widen(a_mean), widen(b_mean)
            var = product(a_var, torch.addcmul(b_var, b_wide, b_wide))
            var = var + product(a_wide.square(), b_var)
        return Moments(product(a_mean, b_mean), var)
    out, var = contract(lambda x, w, _: product(x, w), a_mean, a_var, b_mean, None, rho).moments(
        rho
    )
    if a_var is not None and b_var is not None:
        with without_autocast(a_var):
            first_order = bounded(
                b_var,
                product(widen(a_mean).square(), b_var),
                lambda s: product(widen(a_mean).abs(), s),
                rho,
            )
            var = var + first_order + product(a_var, b_var)
    return Moments(out, var)


def matmul(a: Value, b: Value, *, rho: Rho = 0.0) -> Moments:
    """The matrix product of independent operands, either or both of them uncertain."""
    return bilinear_moments(torch.matmul, a, b, rho)


def flatten(x: Value, start_dim: int = 0, end_dim: int = -1) -> Moments:
    return Moments(*pair(x)).rearrange(lambda t: t.flatten(start_dim, end_dim))
