"""Very wide outputs, such as a vocabulary's logits, are fitted and judged on some of their columns.

Such columns are pooled in any case, and all of them would take more time than the model does.
"""

import functools

import torch
from torch import Tensor

from .._moments import Moments

_COLUMNS = 4096


@functools.lru_cache(maxsize=8)
def _columns(width: int, device: torch.device) -> Tensor:
    """Random ones, since a stride could keep in step with a pattern of the output."""
    with torch.inference_mode(False):
        order = torch.randperm(width, generator=torch.Generator().manual_seed(0), device="cpu")
        return order[:_COLUMNS].sort().values.to(device)


def _thinned(values: Tensor) -> Tensor:
    if values.dim() < 2 or values.shape[-1] <= 2 * _COLUMNS:
        return values
    return values.index_select(-1, _columns(values.shape[-1], values.device))


def thinned(outputs: list[Moments]) -> list[Moments]:
    return [y.rearrange(_thinned) for y in outputs]
