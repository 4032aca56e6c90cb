"""Dropout masks as a function of a key, an element and a sample, so that chunks need no state.

Samples come in independent groups of `strata`. Within one, an element is dropped p · strata times,
rounded at random, at places that are drawn without replacement.
"""

from typing import Any

import torch
from torch import Tensor

_WORD = 2**32 - 1


def _mixed(x: Any) -> Any:
    """A bijective hash of 32 bits, with multipliers from the Hash Function Prospector."""
    x = (x ^ (x >> 16)) * 0x21F0AAAD & _WORD
    x = (x ^ (x >> 15)) * 0x735A2D97 & _WORD
    return x ^ (x >> 15)


def drops(size: int, samples: range, strata: int, key: int, p: float, device: Any) -> Tensor:
    """(samples, size), true where an element is dropped."""
    index = torch.arange(size, device=device)
    element, found = _mixed(index & _WORD ^ key) + (index >> 32), []

    def uniform(counter: int) -> Tensor:
        bits = _mixed(element + _mixed(key + _mixed(counter) & _WORD) & _WORD)
        return (bits >> 8).float() / 2**24

    for sample in range(samples.start - samples.start % strata, samples.stop):
        if sample % strata == 0:
            left = (p * strata + uniform(2 * sample + 1)).floor()
        found.append(uniform(2 * sample) * (strata - sample % strata) < left)
        left = left - found[-1].float()
    return torch.stack(found[-len(samples) :])
