"""Running one of the model's calls on a stack of samples, as cheaply as that call allows."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..._backends.backend import is_channels_last
from ..._compat import quiet_vmap
from ..._rules import Call, Uncertain, channels_last, gains_from_channels_last, is_plain, named
from ...nn._stack import Packed, Stack, certain_stack, sample_stack
from .tape import Batched, Unbatchable

# Given one stacked operand first, these treat the samples as they do any leading axis.
BROADCASTING = {
    *(F.linear, F.layer_norm, F.relu, F.gelu, F.silu),
    *(torch.relu, torch.tanh, torch.sigmoid, Tensor.relu, Tensor.tanh, Tensor.sigmoid),
}
CONVOLUTIONS = {
    *(F.conv1d, F.conv2d, F.conv3d),
    *(F.conv_transpose1d, F.conv_transpose2d, F.conv_transpose3d),
}
# These treat each index of the first axis alone. Under vmap torch would fix an export's dynamic
# sizes, or loop over channels-last samples.
_POOLS = [
    f"{a}{kind}_pool{n}d" for a in ("", "adaptive_") for kind in ("max", "avg") for n in "123"
]
_ROW_WISE = {
    *(function for name in _POOLS for function in named(name)),
    *(F.group_norm, F.instance_norm, F.interpolate),
}
_JOINS = torch.cat, torch.concat


def treats_rows_alone(call: Call, operands: list[Any]) -> bool:
    """Whether the samples may join the batch axis of the call's first operand."""
    if call.func is F.batch_norm:
        return not (call.args[5] if len(call.args) > 5 else call.kwargs.get("training"))
    if call.func is F.pad:
        widths = call.args[1] if len(call.args) > 1 else call.kwargs["pad"]
        return len(widths) < 2 * operands[0].dim()
    is_batched = call.func in CONVOLUTIONS and operands[0].dim() == operands[1].dim()
    return is_batched or call.func in _ROW_WISE


def axis_of_join(call: Call) -> int | None:
    """The axis, counted from the end, if the call concatenates tensors of one rank."""
    if call.func not in _JOINS or not call.args or set(call.kwargs) - {"dim"}:
        return None
    ranks = {part.dim() for part in call.args[0]}
    axis = call.args[1] if len(call.args) > 1 else call.kwargs.get("dim", 0)
    if len(ranks) != 1 or not -(rank := max(ranks)) <= axis < rank:
        return None
    return axis % rank - rank


def joined(axis: int, is_reordered: bool) -> Batched:
    """A concatenation of stacks. Images that are kept channels-last stay so."""

    def batched(samples: range, *parts: Tensor) -> list[Tensor]:
        if is_reordered and parts[0].dim() > 4 and axis == 2 - parts[0].dim():
            return [torch.cat([part.movedim(2, -1) for part in parts], -1).movedim(-1, 2)]
        return [torch.cat(parts, axis)]

    return batched


def mapped(function: Callable[..., list[Tensor]]) -> Batched:
    """Any function, mapped over the samples."""
    is_mappable = True

    def batched(samples: range, *stacked: Tensor) -> Sequence[Tensor]:
        nonlocal is_mappable
        if is_mappable and len(samples) > 1:
            try:
                over = torch.vmap(lambda _, *operands: function(*operands), randomness="different")
                with contextlib.nullcontext() if torch.compiler.is_compiling() else quiet_vmap():
                    return over(torch.empty(len(samples), device="cpu"), *stacked)
            except torch.OutOfMemoryError:
                raise
            except RuntimeError:  # torch has no batching rule for it
                is_mappable = False
        each = [function(*[x[i] for x in stacked]) for i in range(len(samples))]
        if any([y.shape for y in own] != [y.shape for y in each[0]] for own in each[1:]):
            raise Unbatchable("a shape depends on the noise")
        return [
            parts[0][None] if len(parts) == 1 else torch.stack(parts)
            for parts in zip(*each, strict=True)
        ]

    return batched


def folded(function: Callable[..., list[Tensor]], is_reordered: bool) -> Batched:
    """A function that treats rows alone, with the samples as more rows, perhaps channels-last."""

    def batched(samples: range, x: Tensor) -> list[Tensor]:
        rows = x.flatten(0, 1)
        if is_reordered or (not torch.compiler.is_compiling() and is_channels_last(rows)):
            rows = channels_last(rows)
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


def has_one_uncertain_operand(call: Call) -> bool:
    """Whether that is its first argument, and no other tensor is given by keyword."""
    others = [isinstance(x, Uncertain) for x in call.args[1:]]
    by_keyword = [isinstance(x, (Tensor, Uncertain)) for x in call.kwargs.values()]
    is_first = len(call.args) > 0 and isinstance(call.args[0], Uncertain)
    return is_first and not (call.writes or any(others) or any(by_keyword))


def as_more_sequences(stack: Stack, shape: Packed) -> Batched:
    """A recurrent layer for stacks of its input and its states. `shape` has the batch's sizes.

    The samples of a sequence become neighbours in the batch, which keeps it sorted.
    """
    batch, sizes = shape.batch, shape.batch_sizes
    has_masks = stack.input_dropout or stack.recurrent_dropout

    def batched(samples: range, data: Tensor, *state: Tensor) -> list[Tensor]:
        count = len(samples)
        h, c, *_ = *[s.movedim(0, 2).flatten(1, 2) for s in state], None, None
        rows = data.transpose(0, 1).flatten(0, 1)
        wide = Packed(rows, batch * count, None if sizes is None else sizes * count, h, c)
        out, *last = sample_stack(stack, wide) if has_masks else certain_stack(stack, wide, False)
        last = [s.unflatten(1, (batch, count)).movedim(2, 0) for s in last]
        return [out.unflatten(0, (data.shape[1], count)).transpose(0, 1), *last]

    return batched
