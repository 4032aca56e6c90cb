"""Whether the kernels on this machine give the reference's values and gradients."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .. import functional as vf
from .._moments import Moments
from .._ops import dispatch
from .cases import forced

ACTIVATIONS = (
    *("relu", "leaky_relu", "relu6", "hardswish", "elu"),
    *("softplus", "gelu", "silu", "sigmoid", "tanh"),
)
# Of an element's size plus a typical one's. Products in bfloat16 or TF32 may move a variance by 1%.
_TOLERANCE = 0.02
_WIDTH = 256

Kernel = Callable[[Moments, Tensor], Moments]
"""Takes an input of (rows, _WIDTH), and a weight of (4 _WIDTH, _WIDTH)."""


def _elementwise(name: str) -> Kernel:
    return lambda x, w: getattr(vf, name)(x)


KERNELS: dict[str, Kernel] = {
    "linear, 1 row": lambda x, w: vf.linear(x[:1], w, w[:, 0], rho=0.1, dropout=0.2),
    "linear, 8 rows": lambda x, w: vf.linear(x[:8], w, rho=0.1, activation="relu"),
    "linear, many rows": lambda x, w: vf.linear(x, w, rho=0.1),
    **{name: _elementwise(name) for name in (*ACTIVATIONS, "softmax", "log_softmax")},
    "layer_norm": lambda x, w: vf.layer_norm(x, (_WIDTH,), w[0], w[1]),
    "max_pool1d": lambda x, w: vf.max_pool1d(x, 3, 2, 1),
    "lstm_cell": lambda x, w: vf.lstm_cell(x, (x, x), w, w, rho=0.1)[0],
    "gru_cell": lambda x, w: vf.gru_cell(x, x, w[_WIDTH:], w[_WIDTH:], rho=0.1),
}


def backends_on(device: str) -> list[str]:
    usable = dispatch.available_backends()
    kind = torch.device(device).type
    return [name for name, home in dispatch.DEVICES.items() if home == kind and name in usable]


def _results(kernel: Kernel, *tensors: Tensor) -> list[Tensor]:
    """The moments without gradients, which may take another route, and then the gradients."""
    with torch.no_grad():
        moments = kernel(Moments(*tensors[:2]), tensors[2])
    leaves = [tensor.clone().requires_grad_() for tensor in tensors]
    with torch.enable_grad():
        out = kernel(Moments(*leaves[:2]), leaves[2])
        loss = out.mean.square().sum() + out.var.sum()
    return [*moments, *torch.autograd.grad(loss, leaves, materialize_grads=True)]


def fault_of(name: str, backend: str, device: str) -> str | None:
    """What is wrong with this kernel of this backend, against the reference in float64."""
    draw: Any = partial(torch.randn, generator=torch.Generator().manual_seed(0), device="cpu")
    tensors = draw(72, _WIDTH), 0.05 + draw(72, _WIDTH).abs(), draw(4 * _WIDTH, _WIDTH) / 16
    expected = forced("reference", _results)(KERNELS[name], *(t.double() for t in tensors))
    found = forced(backend, _results)(KERNELS[name], *(t.to(device) for t in tensors))
    parts = "mean", "variance", *(f"gradient by the {x}" for x in ("mean", "variance", "weight"))
    for part, ours, truth in zip(parts, found, expected, strict=True):
        is_right = (ours.cpu() - truth).abs() <= _TOLERANCE * (truth.abs() + truth.abs().mean())
        if wrong := int((~is_right).sum()):
            return f"{name} on {backend}: {wrong} of {truth.numel()} values of its {part} are wrong"
    return None
