"""Inputs unlike the user's, made from them. Uncertainty is wanted most where a fit is worst."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._moments import Moments
from .._reference import Inputs, tensors_in
from .._rules import map_leaves

Disturbance = Callable[[Tensor, torch.Generator], Tensor]


def _noise(x: Tensor, generator: torch.Generator) -> Tensor:
    noise = torch.randn(x.shape, generator=generator, device="cpu").to(x)
    return x.mean() + x.std(correction=0) * noise


def _shuffled(x: Tensor, generator: torch.Generator) -> Tensor:
    order = torch.randperm(x.numel(), generator=generator, device="cpu").to(x.device)
    return x.flatten()[order].view(x.shape)


def _swapped(x: Tensor, generator: torch.Generator) -> Tensor:
    """Each position's tokens go to other rows."""
    order = torch.rand(x.shape, generator=generator, device="cpu").argsort(0).to(x.device)
    return x.gather(0, order)


_OF_NUMBERS: dict[str, Disturbance] = {
    "scaled by 3": lambda x, generator: 3 * x,
    "replaced by noise": _noise,
    "shuffled": _shuffled,
}


def disturbed(inputs: Inputs, seed: int) -> dict[str, Inputs]:
    """The inputs after each disturbance that suits them, by its name.

    Integers are disturbed only where there is nothing else, since they may be a graph's edges.
    """
    has_numbers = any(tensor.is_floating_point() for tensor in tensors_in(inputs))
    kinds = _OF_NUMBERS if has_numbers else {"with tokens swapped between rows": _swapped}

    def changed(x: Any, disturb: Disturbance) -> Any:
        if isinstance(x, Moments):
            return Moments(changed(x.mean, disturb), x.var)
        is_suited = x.is_floating_point() if has_numbers else x.dim() > 1
        # The same seed for each tensor keeps a mask with its tokens.
        generator = torch.Generator().manual_seed(seed)
        return disturb(x, generator) if is_suited and x.layout == torch.strided else x

    return {name: map_leaves(lambda x: changed(x, how), inputs) for name, how in kinds.items()}  # noqa: B023
