"""The places where the adjoint method's noise enters the graph, and the gradients by them."""

from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..._moments import widen

_BATCHED_ELEMENTS = 1 << 20  # up to here passes are batched; beyond, that only spoils the cache
_FLOAT16_SCALES = (2.0**15, 2.0**10, 2.0**5, 1.0)


class Injection(NamedTuple):
    """Independent noise added to each element of a tensor of the graph."""

    tensor: Tensor
    std: Tensor


class SharedUse(NamedTuple):
    """One use of a noise variable that all rows share, such as a Gaussian weight."""

    tensor: Tensor
    variable: object  # its identity joins the uses
    std: Tensor
    gradient: Callable[[Tensor, Callable[[Tensor], Tensor]], Tensor]
    """From stacked gradients of some slices of `tensor`, and the function that selects them."""
    batch_axes: int  # it can select along these first axes only
    std_at_output: Tensor | None  # the equivalent Injection, if each row uses the variable once


Noise = Injection | SharedUse
Gradients = list[list[Tensor]]  # by cotangent, then by noise


class Graph(NamedTuple):
    """The autograd graph from the noise to one output."""

    y: Tensor  # (rows, outputs)
    dtypes: Collection[torch.dtype]  # of all that lies between the noise and y

    def backward(self, noises: Sequence[Noise], cotangents: Tensor) -> Gradients:
        tensors = [noise.tensor for noise in noises]
        batch = max(1, _BATCHED_ELEMENTS // max(1, sum(t.numel() for t in tensors)))
        found: Gradients = []
        for part in cotangents.split(batch):
            batched = len(part) > 1
            grads = self._scaled(tensors, part if batched else part[0], batched)
            found += [
                [g[k] if batched and g is not None else g for g in grads] for k in range(len(part))
            ]
        return found

    def _scaled(self, tensors: list[Tensor], cotangent: Tensor, batched: bool) -> Sequence:
        def grads(by: Tensor) -> Sequence:
            options = {"retain_graph": True, "allow_unused": True, "is_grads_batched": batched}
            return torch.autograd.grad(self.y, tensors, by.to(self.y.dtype), **options)

        if torch.float16 not in self.dtypes:
            return grads(cotangent)
        for scale in _FLOAT16_SCALES:  # the largest that does not overflow loses least to underflow
            found = [g if g is None else widen(g) / scale for g in grads(cotangent * scale)]
            if all(g is None or g.isfinite().all() for g in found):
                break
        return found
