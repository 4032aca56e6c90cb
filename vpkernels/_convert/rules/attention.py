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

    def shared_out(heads: Any) -> Any:
        return (
            heads.repeat_interleave(query.shape[-3] // heads.shape[-3], -3) if enable_gqa else heads
        )

    def attention_weights(query: Tensor, key: Tensor, mask: Tensor | None) -> Tensor:
        scores = query @ shared_out(key).mT * (query.shape[-1] ** -0.5 if scale is None else scale)
        if mask is None:
            return scores.softmax(-1)
        # A query that may attend to nothing gives 0, as in torch.
        blind = (mask == -math.inf).all(-1, keepdim=True)
        return (scores + mask.masked_fill(blind, 0)).softmax(-1).masked_fill(blind, 0)

    # Forward variances say little about the scores, so the weights are linearised at the mean.
    run, inputs = active.run, (query, key, attn_mask)
    if any(isinstance(x, Uncertain) for x in inputs):
        weights = run.without_rule(attention_weights, inputs, {}, "")
    else:
        weights = attention_weights(*inputs).detach()
    return run.traced(lambda: F.dropout(weights, dropout_p) @ shared_out(value))
