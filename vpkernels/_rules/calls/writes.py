"""Ops that overwrite elements, or reshape a tensor, in place."""

from typing import Any

import torch
from torch import Tensor

from ..core.aliases import link
from ..core.method import Method, NoRule
from ..core.structure import leaves
from ..core.value import Uncertain
from .masks import chosen, is_boolean, refuse_uniform
from .table import rule


@rule(Tensor.__setitem__, is_exact=True, takes_masks=True)
def _set_item(method: Method, target: Any, index: Any, value: Any) -> Any:
    refuse_uniform(method, value)
    if any(isinstance(x, Uncertain) for x in leaves(index)):
        if method.is_exact or not is_boolean(index) or (hasattr(value, "ndim") and value.ndim > 0):
            raise NoRule("as an index")
        mask = index[(..., *[None] * (target.dim() - index.dim()))]
        return chosen(method, mask, value, target)
    if not isinstance(value, Uncertain | Tensor):
        value = torch.as_tensor(value, dtype=target.dtype, device=target.device)
    method.context.write(target, value, (index,))
    return target


@rule(Tensor.copy_, Tensor.fill_, is_exact=True, takes_masks=True)
def _overwrite(method: Method, target: Any, value: Any, non_blocking: bool = False) -> Any:
    return _set_item(method, target, ..., value)


@rule(Tensor.zero_, is_exact=True)
def _zero(method: Method, target: Any) -> Any:
    return _set_item(method, target, ..., 0.0)


def _reshaping(name: str) -> None:
    @rule(getattr(Tensor, name + "_"), is_exact=True)
    def apply(method: Method, input: Uncertain, *args: Any, **kwargs: Any) -> Uncertain:
        def reshaped(tensor: Tensor) -> Tensor:
            return getattr(tensor, name)(*args, **kwargs)

        payload = method.move(reshaped, input).payload(method)
        link(method, input, input, reshaped)
        input.raw_payload, input.like, input.function = payload, reshaped(input.like), None
        return input


for _name in ("squeeze", "unsqueeze", "transpose", "swapaxes", "swapdims", "t"):
    _reshaping(_name)
