"""The measure of accuracy: the root mean square of log(std / reference std)."""

import torch
from torch import Tensor

from .._moments import Moments, widen

FLOOR = 1e-3  # ε, as a share of the reference's root mean square std


def variance_floor(reference_var: Tensor) -> Tensor:
    return (FLOOR**2 * reference_var.nanmean()).clamp_min(torch.finfo(reference_var.dtype).tiny)


def log_std_ratio(var: Tensor, reference_var: Tensor, floor: Tensor | None = None) -> Tensor:
    floor = variance_floor(reference_var) if floor is None else floor
    return (torch.maximum(var, floor).log() - torch.maximum(reference_var, floor).log()) / 2


def without_masked(ours: Moments, reference: Moments) -> Moments:
    """`ours`, with the reference's values where a mask of −∞ or −10⁹ has absorbed all noise."""
    resolution = torch.finfo(reference.mean.dtype).eps * widen(reference.mean).abs()
    is_masked = (reference.var == 0) & (ours.var.detach() <= resolution.square())
    mean = torch.where(is_masked & (resolution > 0), reference.mean, ours.mean)
    return Moments(mean, torch.where(is_masked, 0, ours.var))
