"""Attention: refused by the forward method, spelled out in plain ops for the adjoint method."""

import math
from types import FunctionType
from typing import Any, NoReturn

import torch
import torch.nn.functional as F
from torch import Tensor

from ..scope import active
from ..structure import leaves
from ..value import Uncertain
from .table import rule

# torch's own function, except that it does not hand the whole call to the mode again.
_multi_head_attention = FunctionType(
    F.multi_head_attention_forward.__code__,
    {**vars(F), "has_torch_function": lambda _: False},
    argdefs=F.multi_head_attention_forward.__defaults__,
)
_multi_head_attention.__kwdefaults__ = F.multi_head_attention_forward.__kwdefaults__


def refuse_attention() -> NoReturn:
    raise active.run.error(
        "applies attention to uncertain values. Forward propagation ignores the correlations that "
        "attention depends on, and its variances would be wrong. "
        'Use vp.convert(net, method="adjoint")'
    )


def _is_plain(dropout: float, arguments: Any) -> bool:
    plain = dropout == 0 and not any(isinstance(v, Uncertain) for v in leaves(arguments))
    if not plain and not active.run.is_adjoint:
        refuse_attention()
    return plain


@rule(F.multi_head_attention_forward, takes_values=True, is_source=True)
def _multi_head(*args: Any, **kwargs: Any) -> Any:
    dropout = args[10] if len(args) > 10 else kwargs["dropout_p"]
    training = args[13] if len(args) > 13 else kwargs.get("training", True)
    if _is_plain(dropout if training else 0, (args, kwargs)):
        return NotImplemented
    return active.run.traced(_multi_head_attention, *args, **kwargs)


@rule(F.scaled_dot_product_attention, takes_values=True, is_source=True)
def _scaled_dot_product(
    query: Any,
    key: Any,
    value: Any,
    attn_mask: Any = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    if _is_plain(dropout_p, (query, key, value, attn_mask)):
        return NotImplemented
    if is_causal:
        size = query.shape[-2], key.shape[-2]
        attn_mask = torch.ones(size, dtype=torch.bool, device=query.device).tril()
    if isinstance(attn_mask, Tensor) and attn_mask.dtype == torch.bool:
        attn_mask = torch.where(attn_mask, 0.0, -math.inf).to(query.dtype)

    def attend(key: Any, value: Any, mask: Any) -> Any:
        if enable_gqa:
            repeats = query.shape[-3] // key.shape[-3]
            key, value = key.repeat_interleave(repeats, -3), value.repeat_interleave(repeats, -3)
        scores = (
            query @ key.transpose(-1, -2) * (query.shape[-1] ** -0.5 if scale is None else scale)
        )
        if mask is None:
            return F.dropout(torch.softmax(scores, -1), dropout_p) @ value
        # A query that may attend to nothing gives 0, as in torch.
        blind = (mask == -math.inf).all(-1, keepdim=True)
        weights = torch.softmax(scores + mask.masked_fill(blind, 0), -1).masked_fill(blind, 0)
        return F.dropout(weights, dropout_p) @ value

    return active.run.traced(attend, key, value, attn_mask)
