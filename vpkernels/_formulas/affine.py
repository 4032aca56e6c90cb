"""Dropout and the ρ-bounded affine map: var = (1 − ρ) W² v + ρ (|W| √v)²."""

import math
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .._compat import is_any_autocast_enabled, is_surely
from .._moments import Pair, root, var_dtype, widen, zero_var
from .._options import Activation
from .activations import activate

_TINY_PRODUCT, _SMALL_PRODUCT = 1 << 17, 1 << 22  # multiplications
_SMALL_WEIGHT = 1 << 15  # elements

Rho = float | Tensor
Contraction = Callable[[Tensor, Tensor, Tensor | None], Tensor]
"""An input, a weight and a bias to an output: F.linear, a convolution, ..."""


class Planes(NamedTuple):
    """The three results of an affine map that add up over the parts of a concatenated input."""

    centre: Tensor  # W m + b
    independent: Tensor  # (1 − ρ) W² v
    spread: Tensor | None  # |W| √v, left out where ρ = 0

    def moments(self, rho: Rho) -> Pair:
        if self.spread is None:
            return self.centre, self.independent
        if isinstance(rho, Tensor):
            return self.centre, self.independent + rho * self.spread.square()
        return self.centre, torch.addcmul(self.independent, self.spread, self.spread, value=rho)


def is_correlated(rho: Rho) -> bool:
    """A tensor is a ρ whose value cannot be read here, or that needs its gradient."""
    return isinstance(rho, Tensor) or rho > 0


def is_autocast(like: Tensor) -> bool:
    return is_any_autocast_enabled() and torch.is_autocast_enabled(like.device.type)


def without_autocast(like: Tensor) -> AbstractContextManager:
    """Variances stay in float32 under autocast."""
    return torch.autocast(like.device.type, enabled=False) if is_autocast(like) else nullcontext()


def std_of(var: Tensor) -> Tensor:
    if var.requires_grad:
        return root(var)
    # MKL's square root takes ten times as long over zeros, of which a ReLU leaves many.
    is_slow = not torch.compiler.is_compiling() and var.is_cpu and var.numel() > 2048
    return var.rsqrt().reciprocal_() if is_slow else var.sqrt()


def checked_variance(var: Tensor) -> Tensor:
    """A negative variance becomes NaN rather than a plausible number."""
    return torch.where(var < 0, math.nan, var)


def dropout_var(mean: Tensor, var: Tensor | None, p: float) -> Tensor:
    """(v + p m²) / (1 − p), for p < 1."""
    if var is not None and p == 0:
        return var
    m = widen(mean)
    if var is None:
        return m.square().mul_(p / (1 - p))
    return torch.addcmul(var, m, m, value=p).div_(1 - p)


def bounded(
    var: Tensor, independent: Tensor, spread: Callable[[Tensor], Tensor], rho: Rho
) -> Tensor:
    """The variance of a map without weights of its own, given W² v and the function s ↦ |W| s."""
    if not is_correlated(rho):
        return independent
    return (1 - rho) * independent + rho * spread(std_of(var)).square()


def contract(
    apply: Contraction,
    mean: Tensor,
    var: Tensor | None,
    weight: Tensor,
    bias: Tensor | None,
    rho: Rho,
    weight_var: Tensor | None = None,
    bias_var: Tensor | None = None,
) -> Planes:
    centre = apply(mean, weight, bias)
    if var is None and weight_var is None:
        if bias_var is None:
            return Planes(centre, zero_var(centre), None)
        var = zero_var(mean)
    independent = spread = None
    with without_autocast(mean):
        if var is not None:
            w = weight.to(var.dtype)
            if is_correlated(rho):
                spread = apply(std_of(var), w.abs(), None)
            scaled = (1 - rho) * var if is_correlated(rho) else var
            independent = apply(scaled, w.square(), bias_var if weight_var is None else None)
        if weight_var is not None:
            second = widen(mean).square()
            noise = apply(second if var is None else second + var, weight_var, bias_var)
            independent = noise if independent is None else independent + noise
    assert independent is not None
    return Planes(centre, independent, spread)


def is_tiny(x: Tensor, weight: Tensor) -> bool:
    """Whether a linear layer is known to take less time than a call of a library's product."""
    return is_surely(x.numel() * weight.shape[0] <= _TINY_PRODUCT)


def is_small(x: Tensor, weight: Tensor) -> bool:
    """Whether squaring the weight is known to take less time than a graph's call of our op."""
    has_few_rows = is_surely(x.numel() * weight.shape[0] <= _SMALL_PRODUCT)
    return is_tiny(x, weight) or (has_few_rows and is_surely(weight.numel() <= _SMALL_WEIGHT))


def small_linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`F.linear`. A tiny one is spelled out for a compiler, which fuses it with its neighbours."""
    is_compiled = torch.compiler.is_compiling() and not torch.onnx.is_in_onnx_export()
    is_wide = x.dtype == weight.dtype == var_dtype(x.dtype) and not is_autocast(x)
    if not (is_compiled and is_wide and is_tiny(x, weight)):
        return F.linear(x, weight, bias)
    out = (x.unsqueeze(-2) * weight).sum(-1)
    return out if bias is None else out + bias


def planes(
    mean: Tensor,
    var: Tensor | None,
    weight: Tensor,
    bias: Tensor | None,
    rho: Rho,
    dropout: float,
    weight_var: Tensor | None = None,
    bias_var: Tensor | None = None,
) -> Planes:
    if var is not None:
        var = checked_variance(var)
    if dropout > 0:
        var = dropout_var(mean, var, dropout)
    return contract(small_linear, mean, var, weight, bias, rho, weight_var, bias_var)


def linear(
    mean: Tensor,
    var: Tensor | None,
    weight: Tensor,
    bias: Tensor | None,
    weight_var: Tensor | None,
    bias_var: Tensor | None,
    rho: Rho,
    dropout: float,
    activation: Activation,
) -> Pair:
    result = planes(mean, var, weight, bias, rho, dropout, weight_var, bias_var)
    return activate(*result.moments(rho), activation)
