"""Random ops as a hash of a key and each element's place, for where no generator can be made."""

import math
from typing import Any

import torch
from torch import Tensor

from ._compat import named_arguments
from ._formulas.masks import hashed_uniform, mixed

aten = torch.ops.aten
_BERNOULLI = aten.bernoulli, aten.bernoulli_
_UNIFORM = aten.rand, aten.rand_like, aten.uniform_
_NORMAL = aten.randn, aten.randn_like, aten.normal_


def hashed_draw(op: Any, args: tuple, kwargs: dict[str, Any], key: int) -> Tensor:
    """The result of one of torch's random ops, which depends on the key alone."""
    packet, given = op.overloadpacket, named_arguments(op, args, kwargs)
    if packet not in (*_BERNOULLI, *_UNIFORM, *_NORMAL):
        raise NotImplementedError(
            f"a CUDA graph cannot capture a seeded {packet.__name__}. Leave out seed=, so that "
            "it draws from torch's generator"
        )
    if packet in (aten.rand, aten.randn):
        out = torch.empty(*args, **kwargs)
    else:
        out = args[0] if packet.__name__.endswith("_") else torch.empty_like(args[0])
        out = out.to(given.get("device") or out.device, given.get("dtype") or out.dtype)
    uniform = hashed_uniform(out.numel(), key, out.device).view(out.shape)
    if packet in _BERNOULLI:
        return out.copy_(uniform < given.get("p", args[0]))
    if packet in _UNIFORM:
        low, high = given.get("from", 0.0), given.get("to", 1.0)
        return out.copy_(low + (high - low) * uniform)
    angle = 2 * math.pi * hashed_uniform(out.numel(), mixed(key), out.device).view(out.shape)
    normal = (-2 * torch.log1p(-uniform)).sqrt() * angle.cos()  # Box and Muller's
    return out.copy_(given.get("mean", 0.0) + given.get("std", 1.0) * normal)
