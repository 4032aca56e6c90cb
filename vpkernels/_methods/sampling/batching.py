"""Running one of the model's calls on a stack of samples, as cheaply as that call allows."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..._rules import Call, is_plain
from ..layout import channels_last, gains_from_channels_last
from .tape import Batched

# Given one stacked operand first, these treat the samples as they do any leading axis.
BROADCASTING = {
    *(F.linear, F.layer_norm, F.relu, F.gelu, F.silu),
    *(torch.relu, torch.tanh, torch.sigmoid, Tensor.relu, Tensor.tanh, Tensor.sigmoid),
}
CONVOLUTIONS = {
    *(F.conv1d, F.conv2d, F.conv3d),
    *(F.conv_transpose1d, F.conv_transpose2d, F.conv_transpose3d),
}
# The axes of a batched input. Under vmap, torch would loop over channels-last samples, and warn.
_POOLED_AXES = {F.adaptive_avg_pool2d: 4, F.adaptive_avg_pool3d: 5}


def treats_rows_alone(call: Call, operands: list[Any]) -> bool:
    """Whether the samples may join the batch axis of the call's first operand."""
    if call.func is F.batch_norm:
        return not (call.args[5] if len(call.args) > 5 else call.kwargs.get("training"))
    if call.func in _POOLED_AXES:
        return operands[0].dim() == _POOLED_AXES[call.func]
    is_batched = call.func in CONVOLUTIONS and operands[0].dim() == operands[1].dim()
    return is_batched or call.func is F.group_norm


def mapped(function: Callable[..., list[Tensor]]) -> Batched:
    """Any function, mapped over the samples."""
    is_mappable = True

    def batched(samples: range, *stacked: Tensor) -> Sequence[Tensor]:
        nonlocal is_mappable
        if is_mappable and len(samples) > 1:
            try:
                over = torch.vmap(lambda _, *operands: function(*operands), randomness="different")
                return over(torch.empty(len(samples), device="cpu"), *stacked)
            except torch.OutOfMemoryError:
                raise
            except RuntimeError:  # torch has no batching rule for it
                is_mappable = False
        each = [function(*[x[i] for x in stacked]) for i in range(len(samples))]
        return [
            parts[0][None] if len(parts) == 1 else torch.stack(parts)
            for parts in zip(*each, strict=True)
        ]

    return batched


def folded(function: Callable[..., list[Tensor]], is_reordered: bool) -> Batched:
    """A function that treats rows alone, with the samples as more rows, perhaps channels-last."""

    def batched(samples: range, x: Tensor) -> list[Tensor]:
        rows = channels_last(x.flatten(0, 1)) if is_reordered else x.flatten(0, 1)
        return [y.unflatten(0, x.shape[:2]) for y in function(rows)]

    return batched


def reorders(call: Call, x: Tensor) -> bool:
    """Whether this call is a convolution whose samples are best made channels-last."""
    is_convolution = call.func in CONVOLUTIONS and len(call.args) > 1
    return is_convolution and gains_from_channels_last(x, call.args[1])


def in_torchs_layout(batched: Batched, firsts: Sequence[Tensor]) -> Batched:
    """For a call that may depend on strides: each operand is contiguous if its first sample was."""
    were_contiguous = [first.is_contiguous() for first in firsts]

    def restored(samples: range, *stacked: Tensor) -> Sequence[Tensor]:
        pairs = zip(stacked, were_contiguous, strict=True)
        return batched(
            samples, *[x if not was or x[0].is_contiguous() else x.contiguous() for x, was in pairs]
        )

    return restored


def in_bfloat16(call: Call) -> Call:
    """The same call, but if it is a float32 product with a weight, that runs in bfloat16."""
    func = call.func
    is_product = func is F.linear or func is torch.addmm or func in CONVOLUTIONS
    if not is_product or call.kwargs or call.args[0].dtype != torch.float32:
        return call

    def rounded(value: Any) -> Any:
        return value.bfloat16() if isinstance(value, Tensor) else value

    def product(*args: Any) -> Tensor:
        return func(*map(rounded, args)).float()

    # The weights are rounded here, once for all chunks.
    args = [rounded(value) if is_plain(value) else value for value in call.args]
    return call._replace(func=product, args=tuple(args))
