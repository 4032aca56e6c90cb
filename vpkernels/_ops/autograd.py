"""What the ops' backward functions share."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor


def gradients_of(
    function: Callable[..., Sequence[Tensor]],
    inputs: Sequence[Tensor | None],
    needed: Sequence[bool],
    output_grads: Sequence[Tensor | None],
) -> list[Tensor | None]:
    """Differentiate `function` by running it again; twice differentiably if gradients are on."""
    again = torch.is_grad_enabled()
    with torch.enable_grad():
        # Fresh nodes, because one input may have been computed from another.
        nodes: list[Any] = [
            x if x is None or not need else x.view_as(x) if again else x.detach().requires_grad_()
            for x, need in zip(inputs, needed, strict=False)
        ]
        wanted = [x for x, need in zip(nodes, needed, strict=False) if need]
        pairs = zip(function(*nodes), output_grads, strict=True)
        live = [(y, grad) for y, grad in pairs if y.requires_grad and grad is not None]
        outputs, grads = zip(*live, strict=True) if live else ((), ())
        found = iter(
            torch.autograd.grad(outputs, wanted, grads, create_graph=again, materialize_grads=True)
            if live
            else map(torch.zeros_like, wanted)
        )
    return [next(found) if need else None for need in needed[: len(inputs)]]
