"""What the two methods that carry a mean and a variance through the model have in common."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .. import functional as vf
from .._formulas.affine import Rho
from .._moments import Moments, widen, zero_var
from .._rules import (
    Context,
    Distribution,
    Method,
    OnMoments,
    Request,
    Source,
    Uncertain,
    is_plain,
    like_of,
    map_leaves,
)
from ..functional._arithmetic import bilinear_moments
from ..functional._checks import pair
from ..functional._moves import mean_of, moved
from ..functional._softmax import softmax_through


class Payload:
    """What an uncertain value holds: its Moments, or a certain tensor with dropout pending."""

    heads: tuple = ()  # the forward method's record of the affine maps that it comes from
    softmax: Any = None  # if it is the result of one, a record of that

    def __init__(self, source: Any, dropout: float = 0.0) -> None:
        """Dropout of `source` stays pending, so that a linear layer can fuse it."""
        self.source, self.dropout = source, dropout

    def like(self) -> Tensor:
        return mean_of(self.source)

    def settled(self) -> Moments:
        if self.dropout:
            self.source, self.dropout = vf.dropout(self.source, self.dropout), 0.0
        return self.source


def on_means(formula: OnMoments, operands: tuple, op: str | None) -> Callable[..., Tensor]:
    """A linear formula as a function of plain tensors, which stand for these operands."""
    are_uncertain = [isinstance(x, Uncertain) for x in operands]

    def step(*means: Any) -> Tensor:
        pairs = zip(means, are_uncertain, strict=True)
        given = [Moments(x, torch.zeros_like(x)) if is_own else x for x, is_own in pairs]
        return formula(*given, **({} if op is None else {"rho": 0.0})).mean

    return step


def noise_moments(source: Source, x: Any) -> Moments:
    """For a draw that is applied to each element by itself."""
    if source.distribution is Distribution.BERNOULLI:
        return Moments(x.clone(), widen(x) * (1 - widen(x)))
    mean, var = pair(x)
    is_factor = source.distribution is Distribution.GAUSSIAN_FACTOR
    noisy = vf.gaussian_dropout if is_factor else vf.gaussian_noise
    return noisy(Moments(mean.clone(), var), source.parameter)


class MomentMethod(Method):
    """The verbs that the forward and adjoint methods share."""

    context: Context

    def __init__(self, request: Request) -> None:
        self.request, self.rhos = request, request.calibration.rhos

    def rho(self, op: str, weight: Any = None) -> Rho:
        return self.rhos[self.context.scope.site(op, like_of(weight))]

    def open(self, x: Any) -> Any:
        if isinstance(x, Uncertain):
            return x.payload(self).settled()
        if self.keeps_graph and isinstance(x, Tensor):
            if x.is_inference():
                return x.clone()  # autograd cannot save the original
            if isinstance(x, torch.nn.Parameter):  # the graph is for a calibration's gradients
                return x.detach()
        return x

    def close(self, y: Any) -> Any:
        return self.context.value(Payload(y), y.mean) if isinstance(y, Moments) else y

    def fresh(self, y: Moments, var: Callable[[], Tensor]) -> Moments:
        """`var`, which y's variance counts already, is independent of everything so far."""
        return y

    def activate(self, formula: Callable[[Moments], Moments], x: Moments) -> Moments:
        return formula(x)

    def gaussian(self, x: Moments, is_parameter: bool) -> Uncertain:
        mean, var = pair(x)
        value = self.close(self.fresh(Moments(self.open(mean), self.open(var)), lambda: var))
        value.like = mean
        return value

    def move(self, move: Callable[..., Any], *operands: Any) -> Any:
        opened = map_leaves(self.open, operands)
        if not any(isinstance(x, Moments) for x in opened) and is_plain(opened[0]):
            opened = (Moments(opened[0], zero_var(opened[0])), *opened[1:])
        return map_leaves(self.close, moved(move, *opened))

    def linear(self, formula: OnMoments, *operands: Any, op: str | None = None) -> Uncertain:
        options = {} if op is None else {"rho": self.rho(op, operands[-1])}
        return self.close(formula(*map_leaves(self.open, operands), **options))

    def linearised(self, formula: OnMoments, axis: int | None, *operands: Any) -> Uncertain:
        return self.close(formula(*map_leaves(self.open, operands)))

    def pointwise(self, formula: OnMoments, x: Uncertain) -> Uncertain:
        approx = self.context.approx()
        return self.close(self.activate(lambda y: formula(y, approx=approx), self.open(x)))

    def product(self, a: Any, b: Any, contraction: Callable[..., Tensor] | None) -> Uncertain:
        weight = a if isinstance(b, Uncertain) else b
        a, b = self.open(a), self.open(b)
        if contraction is None:
            return self.close(self.multiply(a, b) if isinstance(a, Moments) else b * a)
        out = bilinear_moments(contraction, a, b, self.rho("matmul", weight))
        if isinstance(a, Moments) and isinstance(b, Moments):
            out = self.fresh(out, lambda: contraction(a.var, b.var))
        return self.close(out)

    def multiply(self, a: Moments, b: Any) -> Moments:
        if not isinstance(b, Moments):
            return a * b
        return self.fresh(a * b, lambda: (2 if a is b else 1) * a.var * b.var)

    def softmax(self, x: Uncertain, dim: int, log: bool) -> Uncertain:
        return self.close(softmax_through(self.open(x), dim, self.context.approx(), log))

    def custom(self, formula: Callable[..., Any], args: tuple, kwargs: dict[str, Any]) -> Any:
        args, kwargs = map_leaves(self.open, (args, kwargs))
        return map_leaves(self.close, formula(*args, **kwargs))

    def as_moments(self, value: Any) -> Any:
        if isinstance(value, Uncertain):
            return self.open(value)
        is_float = isinstance(value, Tensor) and torch.is_floating_point(value)
        return Moments(value, zero_var(value)) if is_float else value
