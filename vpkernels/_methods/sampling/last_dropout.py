"""A dropout that only one affine map follows is integrated by formula, and so needs no samples.

Given all the earlier noise, y = W drop(x) + b has the mean W x + b and the variance
p / (1 − p) W² x². The variance of y is the variance of that mean plus the mean of that variance.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch.nn.functional as F
from torch import Tensor

from ..._formulas.affine import without_autocast
from ..._moments import Moments, widen
from ..._rules import Call, Uncertain, is_plain
from .mapping import CONVOLUTIONS


class Dropped(NamedTuple):
    """The origin of a value that a dropout has just made."""

    x: Uncertain
    p: float


class Conditional(NamedTuple):
    """The origin of an affine map of such a value: its moments, given the earlier noise."""

    mean: Uncertain
    var: Uncertain


def conditional_moments(call: Call, origin: Any, run: Callable[[Call], Any]) -> Conditional | None:
    """`origin` is that of the call's first argument. None unless the formula applies."""
    is_affine = (call.func is F.linear or call.func in CONVOLUTIONS) and len(call.args) > 1
    if not (is_affine and isinstance(origin, Dropped)) or "bias" in call.kwargs:
        return None
    _, weight, bias, *rest = (*call.args, None) if len(call.args) == 2 else call.args
    if not is_plain(weight) or isinstance(bias, Uncertain):
        return None
    func, kwargs, odds = call.func, call.kwargs, origin.p / (1 - origin.p)

    def variance(x: Tensor, weight: Tensor) -> Tensor:
        with without_autocast(x):
            var = func(widen(x).square(), widen(weight).square(), None, *rest, **kwargs)
        return var.clamp_min(0) * odds  # a vendor's convolution may round below 0

    mean = run(Call(func, (origin.x, weight, bias, *rest), kwargs))
    return Conditional(mean, run(Call(variance, (origin.x, weight), {})))


def total_moments(of_mean: Any, of_var: Any = None) -> Any:
    """An output's moments, from those of the samples of its `Conditional`, or of its own."""
    return of_mean if of_var is None else Moments(of_mean.mean, of_mean.var + of_var.mean)
