"""Max pooling over a table of windows. Only the forward pass has a kernel."""

from typing import Any

import torch
from torch import Tensor

from .._backends.reference import pooling as reference
from .._moments import Pair
from .autograd import gradients_of
from .dispatch import choose, is_direct, load


def max_pool(mean: Tensor, var: Tensor, windows: Tensor) -> Pair:
    """(maps, inputs) to (maps, outputs), by `windows` of shape (taps, outputs)."""
    name = choose(mean)
    if name == "reference":
        return reference.max_pool(mean, var, windows)
    if is_direct(mean, var):
        return load(name).max_pool(mean, var, windows)
    return _forward(mean, var, windows, name)


@torch.library.custom_op("vpkernels::max_pool", mutates_args=())
def _forward(mean: Tensor, var: Tensor, windows: Tensor, backend: str) -> tuple[Tensor, Tensor]:
    return load(backend).max_pool(mean, var, windows)


@_forward.register_fake
def _(mean: Tensor, var: Tensor, windows: Tensor, backend: str) -> Pair:
    shape = mean.shape[0], windows.shape[1]
    return mean.new_empty(shape), var.new_empty(shape)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Pair) -> None:
    ctx.save_for_backward(*inputs[:3])


def _backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
    return *gradients_of(reference.max_pool, ctx.saved_tensors, ctx.needs_input_grad, grads), None


_forward.register_autograd(_backward, setup_context=_save)
