"""Masks that a model draws by hand. A boolean one stands for the moments of its zeros and ones."""

import math
from typing import Any

import torch
from torch import Tensor

from ..._moments import cast
from ..core.method import Method, NoRule
from ..core.source import Distribution, Source
from ..core.value import Role, Uncertain, is_plain, like_of
from .table import rule

_BERNOULLI = Source("bernoulli mask", Distribution.BERNOULLI)


def is_mask(value: Any) -> bool:
    return isinstance(value, Uncertain) and value.role is Role.MASK and not value.is_stale()


def is_boolean(value: Any) -> bool:
    return isinstance(value, Uncertain) and value.like.dtype == torch.bool


def retyped(mask: Uncertain, dtype: torch.dtype) -> Uncertain:
    """A new value that is 0 or 1, as a mask of this dtype."""
    if dtype == torch.bool:
        mask.like = mask.like.bool()
    mask.role = Role.MASK
    return mask


def refuse_uniform(method: Method, value: Any) -> None:
    if isinstance(value, Uncertain) and value.role is Role.UNIFORM:
        raise method.context.error(
            "draws random numbers with torch.rand, other than for one comparison with a threshold, "
            'for which there is no rule. Use method="sampling", or vp.register_rule'
        )


def as_number(method: Method, value: Any, other: Any) -> Any:
    refuse_uniform(method, value)
    if not isinstance(value, Uncertain) or value.like.is_floating_point():
        return value
    if not is_boolean(value) or (isinstance(other, Tensor) and other.dtype == torch.bool):
        raise NoRule(f"of dtype {value.like.dtype}")
    is_float = isinstance(other, Tensor) and other.is_floating_point()
    dtype = other.dtype if is_float else torch.get_default_dtype()
    return retyped(method.linear(lambda x: cast(x, x.mean.to(dtype)), value), dtype)


def _drawn(method: Method, chance: Any, like: Tensor) -> Uncertain:
    if isinstance(chance, Uncertain) or not (like.is_floating_point() or like.dtype == torch.bool):
        raise NoRule("")
    dtype = like.dtype if like.is_floating_point() else torch.float32
    chances = (torch.zeros_like(like, dtype=dtype) + chance).to(dtype)
    method.context.note(_BERNOULLI)
    return retyped(method.noise(_BERNOULLI, chances), like.dtype)


@rule(Tensor.bernoulli_, is_source=True, draws_mask=True, takes_masks=True)
def _fill(method: Method, input: Any, p: Any = 0.5, generator: Any = None) -> Uncertain:
    """How torchvision and timm draw the masks of stochastic depth and locked dropout."""
    return _drawn(method, p, like_of(input))


@rule(torch.bernoulli, Tensor.bernoulli, is_source=True, draws_mask=True)
def _bernoulli(method: Method, input: Any, p: Any = None, generator: Any = None) -> Uncertain:
    return _drawn(method, input if p is None else p, like_of(input))


class _Uniform:
    """The payload of a uniform draw, which no method ever opens."""

    def __init__(self, like: Tensor) -> None:
        self.like, self.is_compared = lambda: like, False


def _uniform(method: Method, like: Tensor) -> Uncertain:
    value = method.context.value(_Uniform(like), like)
    value.role = Role.UNIFORM
    return value


@rule(torch.rand, is_source=True, draws_mask=True)
def _rand(method: Method, *size: Any, generator: Any = None, **options: Any) -> Uncertain:
    return _uniform(method, torch.empty(*size, **options))


@rule(torch.rand_like, is_source=True, draws_mask=True, takes_masks=True)
def _rand_like(method: Method, input: Any, generator: Any = None, **options: Any) -> Uncertain:
    return _uniform(method, torch.empty_like(like_of(input), **options))


def _comparison(names: str, is_below: bool) -> None:
    @rule(names, takes_masks=True)
    def apply(method: Method, input: Any, other: Any) -> Uncertain:
        is_first = getattr(input, "role", None) is Role.UNIFORM
        uniform, threshold = (input, other) if is_first else (other, input)
        if getattr(uniform, "role", None) is not Role.UNIFORM or isinstance(threshold, Uncertain):
            raise NoRule("")
        draw = uniform.payload(method)
        chance = (torch.zeros_like(uniform.like) + threshold).clamp(0, 1)
        if draw.is_compared or chance.shape != uniform.shape:
            refuse_uniform(method, uniform)
        draw.is_compared = True
        chance = chance if is_below == is_first else 1 - chance
        return _drawn(method, chance, torch.empty_like(chance, dtype=torch.bool))


_comparison("lt le less less_equal __lt__ __le__", is_below=True)
_comparison("gt ge greater greater_equal __gt__ __ge__", is_below=False)


@rule("logical_not __invert__", takes_masks=True)
def _not(method: Method, input: Any) -> Uncertain:
    if not is_mask(input):
        raise NoRule("")
    return retyped(method.linear(lambda x: 1 - x, input), torch.bool)


@rule("eq __eq__", takes_masks=True)
def _equals(method: Method, input: Any, other: Any) -> Uncertain:
    if not (is_mask(input) and isinstance(other, int | float) and other in (0, 1)):
        raise NoRule("")
    return _not(method, _not(method, input) if other else input)


def chosen(method: Method, mask: Any, a: Any, b: Any) -> Uncertain:
    """`torch.where` by a random mask, with the uncertain side used once."""
    if isinstance(b, Uncertain):
        mask, a, b = _not(method, mask), b, a
    is_finite = is_plain(b) or (not isinstance(b, Uncertain) and math.isfinite(b))
    if not (is_boolean(mask) and is_finite) or (isinstance(a, float) and not math.isfinite(a)):
        raise NoRule("to choose between two uncertain values, or an infinite one")
    return (a - b) * mask + b
