"""Gaussian moments of GELU, SiLU and exp, and quadrature for any other function."""

import itertools
import math
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from .._moments import Pair, root
from .normal import MIXTURE, normal_cdf, normal_pdf

Elementwise = Callable[[Tensor], Tensor]
Nodes = list[tuple[float, float]]

_REACH = 5.5  # standard deviations covered by the split rule


def _pairs(nodes: np.ndarray, weights: np.ndarray) -> Nodes:
    return list(zip(nodes.tolist(), (weights / weights.sum()).tolist(), strict=True))


@torch.compiler.assume_constant_result
def hermite_nodes(order: int) -> Nodes:
    return _pairs(*np.polynomial.hermite_e.hermegauss(order))


def legendre_nodes(order: int) -> Nodes:
    return _pairs(*np.polynomial.legendre.leggauss(order))


_HERMITE, _PANEL, _ANGLES = hermite_nodes(6), legendre_nodes(16), legendre_nodes(3)


def gauss_hermite(f: Elementwise, m: Tensor, v: Tensor, nodes: Nodes = _HERMITE) -> Pair:
    """Deviations are taken from the most central node, so the variance does not cancel."""
    s = root(v)
    (middle, _), *others = sorted(nodes, key=lambda node: abs(node[0]))
    base = f(m + middle * s)
    first = second = torch.zeros_like(base)
    for z, weight in others:
        deviation = f(torch.add(m, s, alpha=z)) - base
        first = torch.add(first, deviation, alpha=weight)
        second = torch.addcmul(second, deviation, deviation, value=weight)
    return base + first, (second - first * first).clamp_min(0)


def _least_variance(m: Tensor) -> Tensor:
    """Differences of f drown in rounding below this. The result there is proportional to v."""
    return (torch.finfo(m.dtype).eps ** 0.45 * (1 + m.abs().clamp_max(1e15))).square()


def integrated(f: Elementwise, m: Tensor, v: Tensor, nodes: int) -> Pair:
    """Moments of any smooth f by so many Hermite nodes. With none, f is linearised at the mean."""
    probed = torch.maximum(v, _least_variance(m)) if nodes else _least_variance(m)
    mean, var = gauss_hermite(f, m, probed, hermite_nodes(nodes or 2))
    share = v / probed
    return torch.lerp(f(m), mean, share) if nodes else f(m), var * share


def split_legendre(f: Elementwise, m: Tensor, v: Tensor, bends: Sequence[float]) -> Pair:
    """Gauss–Legendre on each side of the points where f bends or jumps, which are sorted."""
    probed = torch.maximum(v, _least_variance(m))
    s, base = probed.sqrt(), f(m)
    reach = torch.full_like(m, _REACH)
    edges = [-reach, *[((bend - m) / s).clamp(-_REACH, _REACH) for bend in bends], reach]
    total = first = second = torch.zeros_like(m)
    for low, high in itertools.pairwise(edges):
        middle, half = (high + low) / 2, (high - low) / 2
        for node, weight in _PANEL:
            z = torch.add(middle, half, alpha=node)
            mass = torch.exp(math.log(weight) - 0.5 * z * z) * half
            deviation = f(torch.addcmul(m, s, z)) - base
            total, first = total + mass, torch.addcmul(first, mass, deviation)
            second = torch.addcmul(second, mass * deviation, deviation)
    first, share = first / total, v / probed
    return base + share * first, share * (second / total - first * first).clamp_min(0)


def gelu(m: Tensor, v: Tensor) -> Pair:
    """x Φ(x), by Stein's lemma.

    Var Φ(x) is a bivariate normal probability, here a three-point integral over an angle.
    """
    k, a = torch.rsqrt(1 + v), torch.rsqrt(1 + 2 * v)
    h = (m * k).clamp(-13, 13)
    cdf, pdf = normal_cdf(h), normal_pdf(h)
    angle, exponent = torch.atan(v * a), -h * h
    gate_var = torch.zeros_like(m)
    for node, weight in _ANGLES:
        height = torch.exp(exponent / (1 + torch.sin(angle * (0.5 + 0.5 * node))))
        gate_var = torch.add(gate_var, height, alpha=weight / (2 * math.pi))
    shift, near, inner = v * k * pdf, h / k, a * h
    inner_cdf = normal_cdf(inner)
    var = (
        v * cdf * cdf
        + (near * near + v) * gate_var * angle
        + 2
        * shift
        * (near * (2 * inner_cdf - cdf) + v * k * (a * normal_pdf(inner) - h * inner_cdf))
        - shift * shift
    )
    return m * cdf + shift, var.clamp_min(0)


def unmirrored(
    f: Elementwise, m: Tensor, v: Tensor, mean: Tensor, second: Tensor, slope: Tensor
) -> Pair:
    """The moments of an f with f(x) = x + f(−x). At −|m| nothing cancels against m².

    From s = 1 on they come from E f, E f² and E f′ at −|m|, and below that from Gauss–Hermite.
    """
    is_right = m > 0
    near = torch.where(is_right, -m, m).clamp_min(-60)

    def mirrored(x: Tensor) -> Tensor:  # less m, at m − (x − near) where m > 0
        return f(x) - torch.where(is_right, x - near, 0)

    # Differences drown in rounding below this variance; the result there is proportional to it.
    probed = v.clamp(torch.finfo(m.dtype).eps ** 0.58, 1)
    narrow_mean, narrow_var = gauss_hermite(mirrored, near, probed)
    share = v.clamp_max(1) / probed
    var = (second - mean * mean + torch.where(is_right, v * (1 - 2 * slope), 0)).clamp_min(0)
    mean = torch.where(v >= 1, mean, torch.lerp(mirrored(near), narrow_mean, share))
    return torch.relu(m) + mean, torch.where(v >= 1, var, narrow_var * share)


def silu(m: Tensor, v: Tensor) -> Pair:
    """x σ(x), by Stein's lemma on the mixtures for σ and σ²."""
    left = torch.where(m > 0, -m, m)
    mean = slope = second = torch.zeros_like(v)
    for in_mean, in_square, centre, width in MIXTURE:
        k = torch.rsqrt(width + v)
        z = ((left - centre) * k).clamp_min(-13)
        cdf, density = normal_cdf(z) * (z > -12), k * normal_pdf(z) * (z > -12)
        bend = v * (z * k * density)
        mean = mean + in_mean * (left * cdf + v * density)
        slope = slope + in_mean * (cdf + left * density - bend)
        second = second + in_square * (left * (left * cdf + 2 * v * density) + v * (cdf - bend))
    return unmirrored(lambda x: x * torch.sigmoid(x), m, v, mean, second, slope)


def exp(m: Tensor, v: Tensor) -> Pair:
    mean = torch.exp(m + v / 2)
    return mean, torch.exp(2 * (m + v)) * -torch.expm1(-v)
