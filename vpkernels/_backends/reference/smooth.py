"""Gaussian moments of the activations beyond ReLU and sigmoid: closed forms and quadrature."""

import itertools
import math
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from ..._moments import Pair, root
from .normal import MIXTURE, normal_cdf, normal_pdf

Elementwise = Callable[[Tensor], Tensor]
Nodes = list[tuple[float, float]]

_REACH = 5.5  # standard deviations covered by the split rule


def _pairs(nodes: np.ndarray, weights: np.ndarray) -> Nodes:
    return list(zip(nodes.tolist(), (weights / weights.sum()).tolist(), strict=True))


@torch.compiler.assume_constant_result
def hermite_nodes(order: int) -> Nodes:
    return _pairs(*np.polynomial.hermite_e.hermegauss(order))


_HERMITE = hermite_nodes(6)
_PANEL = _pairs(*np.polynomial.legendre.leggauss(16))
_ANGLES = _pairs(*np.polynomial.legendre.leggauss(3))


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
    """Gauss–Legendre on each side of the points where f bends. Needs v > 0."""
    s, base = v.sqrt(), f(m)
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
    first = first / total
    return base + first, (second / total - first * first).clamp_min(0)


def quadrature(
    f: Elementwise, m: Tensor, v: Tensor, bends: Sequence[float], scale: float | None, gather: bool
) -> Pair:
    """Moments of an f that is nearly linear away from `bends`.

    Six Hermite points are enough where std < `scale`, the width of a smooth bend, or where no kink
    (scale None) is within reach. `gather` runs the costlier rule on the other elements only.
    """
    probed = torch.maximum(v, _least_variance(m))
    mean, var = gauss_hermite(f, m, probed)
    if scale is not None:
        hard = probed >= scale * scale
    else:
        hard = torch.stack([(m - bend).square() < _REACH**2 * probed for bend in bends]).any(0)
    if gather:
        mean[hard], var[hard] = split_legendre(f, m[hard], probed[hard], bends)
    else:
        split = split_legendre(f, m, probed, bends)
        mean, var = torch.where(hard, split[0], mean), torch.where(hard, split[1], var)
    share = v / probed
    return torch.lerp(f(m), mean, share), var * share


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


def silu(m: Tensor, v: Tensor) -> Pair:
    """x σ(x): Gauss–Hermite below s = 1, and from there Stein's lemma on the mixtures for σ and σ².

    It is worked out at −|m|, where nothing cancels against m², since f(x) = x + f(−x).
    """
    is_right = m > 0
    left, rise = torch.where(is_right, -m, m), torch.relu(m)

    def mirrored(x: Tensor) -> Tensor:  # less m, at m − (x − left) where m > 0
        return x * torch.sigmoid(x) - torch.where(is_right, x - near, 0)

    # Differences drown in rounding below this variance; the result there is proportional to it.
    near, probed = left.clamp_min(-60), v.clamp(torch.finfo(m.dtype).eps ** 0.58, 1)
    mean, var = gauss_hermite(mirrored, near, probed)
    share = v.clamp_max(1) / probed
    narrow = torch.lerp(mirrored(near), mean, share), var * share
    mean = slope = second = torch.zeros_like(v)
    for in_mean, in_square, centre, width in MIXTURE:
        k = torch.rsqrt(width + v)
        z = ((left - centre) * k).clamp_min(-13)
        cdf, density = normal_cdf(z) * (z > -12), k * normal_pdf(z) * (z > -12)
        bend = v * (z * k * density)
        mean = mean + in_mean * (left * cdf + v * density)
        slope = slope + in_mean * (cdf + left * density - bend)
        second = second + in_square * (left * (left * cdf + 2 * v * density) + v * (cdf - bend))
    var = (second - mean * mean + torch.where(is_right, v * (1 - 2 * slope), 0)).clamp_min(0)
    return rise + torch.where(v >= 1, mean, narrow[0]), torch.where(v >= 1, var, narrow[1])


def exp(m: Tensor, v: Tensor) -> Pair:
    mean = torch.exp(m + v / 2)
    return mean, torch.exp(2 * (m + v)) * -torch.expm1(-v)


def leaky_relu(
    relu: Callable[[Tensor, Tensor], Pair], m: Tensor, v: Tensor, slope: Tensor | float
) -> Pair:
    """relu(x) − slope · relu(−x). One of the two is always 0, which gives their covariance."""
    (up, up_var), (down, down_var) = relu(m, v), relu(-m, v)
    var = up_var + slope * slope * down_var + 2 * slope * up * down
    return up - slope * down, var.clamp_min(0)


def clamp(
    relu: Callable[[Tensor, Tensor], Pair], m: Tensor, v: Tensor, low: float, high: float
) -> Pair:
    """low + relu(x − low) − relu(x − high), mirrored so that the second term is the small one."""
    width, upper_half = high - low, m > (low + high) / 2
    inside = torch.where(upper_half, high - m, m - low)
    (near, near_var), (far, far_var) = relu(inside, v), relu(inside - width, v)
    mean, var = near - far, near_var - far_var - 2 * far * (far + width - near)
    # Where the std dwarfs the interval those differences lose their digits, and f is nearly a step.
    step = v > 100 * width * width
    scale = torch.rsqrt(torch.where(step, v, 1.0))
    t = (inside - width / 2) * scale
    high_share = normal_cdf(t)
    step_var = width**2 * (high_share * (1 - high_share) - normal_pdf(t) * width * scale / 6)
    mean, var = torch.where(step, width * high_share, mean), torch.where(step, step_var, var)
    return torch.where(upper_half, high - mean, low + mean), var.clamp_min(0)
