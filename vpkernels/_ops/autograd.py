"""What the ops' backward functions share."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from .._backends.reference.affine import Rho


def rho_tensor(rho: Rho) -> Tensor:
    return rho if isinstance(rho, Tensor) else torch.tensor(rho, dtype=torch.float64, device="cpu")


def rho_value(rho: Tensor) -> float:
    """Under torch.compile this is the first place where the value can be checked."""
    value = float(rho)
    if not 0 <= value <= 1:
        raise ValueError(f"rho must be in [0, 1], got {value}")
    return value


def gradients_of(
    function: Callable[..., Sequence[Tensor]],
    inputs: Sequence[Tensor | None],
    needed: Sequence[bool],
    output_grads: Sequence[Tensor],
) -> list[Tensor | None]:
    """Differentiate `function` by running it again. The result can itself be differentiated."""
    wanted = [i for i, x in enumerate(inputs) if x is not None and needed[i]]

    def of_wanted(*values: Tensor) -> tuple[Tensor, ...]:
        replaced = dict(zip(wanted, values, strict=True))
        return tuple(function(*[replaced.get(i, x) for i, x in enumerate(inputs)]))

    pull_back = torch.func.vjp(of_wanted, *[inputs[i] for i in wanted])[1]
    grads = dict(zip(wanted, pull_back(tuple(output_grads)), strict=True))
    return [grads.get(i) for i in range(len(inputs))]
