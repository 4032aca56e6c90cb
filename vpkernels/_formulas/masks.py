"""Dropout masks as a function of a key, an element and a sample, so that chunks need no state.

Samples come in independent groups of `strata`. Within one, an element is dropped p · strata times,
rounded at random, at places that are drawn without replacement.
"""

from typing import Any

import torch
from torch import Tensor

_WORD = 2**32 - 1


def mixed(x: Any) -> Any:
    """A bijective hash of 32 bits, with multipliers from the Hash Function Prospector."""
    x = (x ^ (x >> 16)) * 0x21F0AAAD & _WORD
    x = (x ^ (x >> 15)) * 0x735A2D97 & _WORD
    return x ^ (x >> 15)


def hashed_uniform(size: int, key: int, device: torch.device) -> Tensor:
    """Numbers in [0, 1), in steps of 2⁻²⁴."""
    index = torch.arange(size, device=device)
    bits = mixed(mixed(index & _WORD ^ key) + (index >> 32) + mixed(key) & _WORD)
    return (bits >> 8).float() * 2**-24


def lattice_drops(size: int, samples: int, strata: int, key: Any, p: float, device: Any) -> Tensor:
    """Masks like those of `drops`, without a loop over the samples, for a compiler.

    Sample j of a group drops an element where frac(u + j a / P) < p. P is a prime of at least the
    group's size, and u in [0, 1) and a in 1 … P − 1 are hashes of the group and the element.
    """
    prime = next(number for number in (2, 3, 5, 7, 11, 13, 17) if number >= strata)
    element = mixed(torch.arange(size, device=device) & _WORD ^ key)
    # Masked first: a compiler would fold `arange + key` into an index, which on a GPU is an int32.
    group = mixed((torch.arange(-(-samples // strata), device=device) & _WORD) + key & _WORD)
    bits = mixed(element + group[:, None] & _WORD)[:, None]
    start = (bits >> 12).float() * 2**-20
    step = (((bits & 4095) * (prime - 1) >> 12) + 1).float() / prime
    place = start + step * torch.arange(strata, device=device)[:, None]
    # By way of one axis: to merge only two, torch 2.11 adds a guard that an export refuses.
    return (place - place.floor() < p).flatten().view(len(group) * strata, size)[:samples]


def drops(size: int, samples: range, strata: int, key: int, p: float, device: Any) -> Tensor:
    """(samples, size), true where an element is dropped."""
    index = torch.arange(size, device=device)
    element, found = mixed(index & _WORD ^ key) + (index >> 32), []

    def uniform(counter: int) -> Tensor:
        bits = mixed(element + mixed(key + mixed(counter) & _WORD) & _WORD)
        return (bits >> 8).float() / 2**24

    for sample in range(samples.start - samples.start % strata, samples.stop):
        if sample % strata == 0:
            left = (p * strata + uniform(2 * sample + 1)).floor()
        found.append(uniform(2 * sample) * (strata - sample % strata) < left)
        left = left - found[-1].float()
    return torch.stack(found[-len(samples) :])
