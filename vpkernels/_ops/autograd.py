"""What the ops' backward functions share."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from .._backends.reference.affine import Rho


def rho_tensor(rho: Rho) -> Tensor:
    return (
        rho if isinstance(rho, Tensor) else torch.full((), rho, dtype=torch.float64, device="cpu")
    )


def rho_value(rho: Tensor) -> float:
    """Under torch.compile this is the first place where the value can be checked."""
    value = float(rho)
    if not 0 <= value <= 1:
        raise ValueError(f"rho must be in [0, 1], got {value}")
    return value


@contextlib.contextmanager
def autograd_inside_op() -> Iterator[None]:
    """The dispatcher runs a custom op's body with autograd's keys excluded; let them back in."""
    keys, guard = torch._C.DispatchKey, torch._C._SetExcludeDispatchKeyGuard
    with guard(keys.AutogradFunctionality, False), guard(keys.ADInplaceOrView, False):
        yield


def gradients_of(
    function: Callable[..., Sequence[Tensor]],
    inputs: Sequence[Tensor | None],
    needed: Sequence[bool],
    output_grads: Sequence[Tensor],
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
        outputs, grads = zip(*[(y, grad) for y, grad in pairs if y.requires_grad], strict=True)
        found = iter(
            torch.autograd.grad(outputs, wanted, grads, create_graph=again, materialize_grads=True)
        )
    return [next(found) if need else None for need in needed[: len(inputs)]]
