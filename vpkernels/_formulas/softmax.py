"""Softmax as a sigmoid of each logit's lead over the rest: yᵢ = σ(zᵢ − log Σ_{j≠i} exp zⱼ)."""

import torch
from torch import Tensor

from .._moments import Pair
from .._options import EXACT, SIGMOID, Activation
from .activations import activate, poison
from .curves import softplus

_MASKED = -1e30  # stands in for −∞, which has no differences
_LEAST_SHARE = 1e-30  # gives a certain logit's variance a logarithm


def _logsumexp_of_others(x: Tensor) -> Tensor:
    """Subtracting a term from the total is accurate for all but the largest."""
    is_top = torch.arange(x.shape[-1], device=x.device) == x.argmax(-1, keepdim=True)
    total = x.logsumexp(-1, keepdim=True)
    without_top = torch.where(is_top, 4 * _MASKED, x)
    rest = total + torch.log1p(-(without_top - total).exp().clamp_max(0.5))
    return torch.where(is_top, without_top.logsumexp(-1, keepdim=True), rest)


def leads(m: Tensor, v: Tensor, linearised: bool) -> Pair:
    """The moments of each lead along the last axis, with the rest's sum taken as log-normal."""
    m = (m - m.amax(-1, keepdim=True).detach()).clamp_min(_MASKED)
    log_means = m if linearised else m + v / 2
    log_v = ((v if linearised else -torch.expm1(-v)) + _LEAST_SHARE).log()
    log_vars = 2 * log_means + (log_v if linearised else v + log_v)
    log_total = _logsumexp_of_others(log_means)
    relative = _logsumexp_of_others(log_vars) - 2 * log_total  # log of variance / mean²
    # Among masked logits the sums above are rounding noise; no rest varies more than its terms.
    ceiling = v.amax(-1, keepdim=True)
    if linearised:
        return m - log_total, v + torch.minimum(relative.clamp_max(80).exp(), ceiling)
    rest_var = torch.nn.functional.softplus(relative)
    # Only rounding exceeds the ceiling, so the gradient is that of the formula.
    rest_var = torch.minimum(rest_var, ceiling).detach() + (rest_var - rest_var.detach())
    return m - log_total + rest_var / 2, v + rest_var


def normalise(mean: Tensor, var: Tensor) -> Pair:
    """Make the means sum to 1, and hold each variance to the most that [0, 1] allows."""
    total = mean.sum(-1, keepdim=True)
    mean, var = mean / total, var / (total * total)
    # Near 1 the difference is rounding, but there the variance is small enough already.
    most = mean * (1 - mean).clamp_min(torch.finfo(mean.dtype).eps)
    return mean, torch.minimum(var, most)


def softmax(mean: Tensor, var: Tensor, dim: int, is_log: bool) -> Pair:
    """The softmax or its logarithm, by the exact rules. The mean has the variance's dtype."""
    m, v = leads(poison(mean, var).movedim(dim, -1), var.movedim(dim, -1), linearised=False)
    if is_log:
        m, v = softplus(-m, v)
        return -m.movedim(-1, dim), v.movedim(-1, dim)
    m, v = normalise(*activate(m, v, Activation(SIGMOID, EXACT, 0.0)))
    return m.movedim(-1, dim), v.movedim(-1, dim)
