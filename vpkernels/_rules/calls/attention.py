"""Attention, spelled out in plain ops around its weights."""

import math
from types import FunctionType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..core.method import Method
from ..core.structure import leaves
from ..core.value import Uncertain, is_plain
from .table import rule

# torch's own function, except that it does not hand the whole call to the mode again.
_multi_head_attention = FunctionType(
    F.multi_head_attention_forward.__code__,
    {**vars(F), "has_torch_function": lambda _: False},
    argdefs=F.multi_head_attention_forward.__defaults__,
)
_multi_head_attention.__kwdefaults__ = F.multi_head_attention_forward.__kwdefaults__


def _are_certain(*values: Any) -> bool:
    return not any(isinstance(value, Uncertain) for value in leaves(values))


@rule(F.multi_head_attention_forward, is_source=True, is_exact=True)
def _multi_head(method: Method, *args: Any, **kwargs: Any) -> Any:
    dropout = args[10] if len(args) > 10 else kwargs["dropout_p"]
    training = args[13] if len(args) > 13 else kwargs.get("training", True)
    if not (dropout and training) and _are_certain(args, kwargs):
        return NotImplemented
    return method.attention(lambda _: method.context.traced(_multi_head_attention, *args, **kwargs))


@rule(F.scaled_dot_product_attention, is_source=True, is_exact=True)
def _scaled_dot_product(
    method: Method,
    query: Any,
    key: Any,
    value: Any,
    attn_mask: Any = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    if dropout_p == 0 and _are_certain(query, key, value, attn_mask):
        return NotImplemented
    if is_causal:
        size = query.shape[-2], key.shape[-2]
        attn_mask = torch.ones(size, dtype=torch.bool, device=query.device).tril()
    if is_plain(attn_mask) and attn_mask.dtype == torch.bool:
        attn_mask = torch.where(attn_mask, 0.0, -math.inf).to(query.dtype)
    heads = query.shape[-3] if enable_gqa else 0

    def shared_out(x: Any) -> Any:
        return x.repeat_interleave(heads // x.shape[-3], -3) if enable_gqa else x

    def attention_weights(query: Tensor, key: Tensor, mask: Tensor | None) -> Tensor:
        scores = torch.matmul(query, shared_out(key).mT)  # torch 2.11 cannot compile their @
        scores = scores * (query.shape[-1] ** -0.5 if scale is None else scale)
        if mask is None:
            return scores.softmax(-1)
        if mask.dtype == torch.bool:  # a random one
            mask = torch.where(mask, 0.0, -math.inf).to(query.dtype)
        # A query that may attend to nothing gives 0, as in torch.
        blind = (mask == -math.inf).all(-1, keepdim=True)
        return (scores + mask.masked_fill(blind, 0)).softmax(-1).masked_fill(blind, 0)

    def attend(call: Any) -> Any:
        operands = query, key, attn_mask
        is_certain = _are_certain(operands)
        weights = attention_weights(*operands) if is_certain else call(attention_weights, *operands)
        return method.context.traced(
            lambda: torch.matmul(F.dropout(weights, dropout_p), shared_out(value))
        )

    return method.attention(attend)
