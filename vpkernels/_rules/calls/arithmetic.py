"""Sums, differences, products, powers and reductions."""

import functools
from typing import Any

import torch
from torch import Tensor

from ... import functional as vf
from ..._compat import is_eager
from ..._moments import Moments
from ...functional._arithmetic import add_scaled, power, summed
from ...functional._checks import autocast_widens
from ..core.method import Method, NoRule
from ..core.value import Role, Uncertain, like_of
from .masks import as_number
from .table import rule

_elementwise = functools.partial(rule, is_elementwise=True)


def _numbers(method: Method, a: Any, b: Any) -> tuple[Any, Any]:
    """A mask in arithmetic takes the other operand's dtype."""
    return as_number(method, a, like_of(b)), as_number(method, b, like_of(a))


@_elementwise("add __add__ __radd__", takes_masks=True)
def _add(method: Method, input: Any, other: Any, *, alpha: float = 1) -> Uncertain:
    a, b = _numbers(method, input, other)
    if isinstance(a, Uncertain) and isinstance(b, Uncertain):
        out = method.linear(lambda a, b, rho: add_scaled(a, b, alpha, rho), a, b, op="add")
    else:
        out = method.linear(lambda a, b: add_scaled(a, b, alpha, 0.0), a, b)
    roles = [x.role for x in (a, b) if isinstance(x, Uncertain)]
    out.role = Role.WEIGHTS if roles == [Role.WEIGHTS] else None
    return out


@_elementwise("sub subtract __sub__", takes_masks=True)
def _sub(method: Method, input: Any, other: Any, *, alpha: float = 1) -> Uncertain:
    return _add(method, input, other, alpha=-alpha)


@_elementwise("rsub __rsub__", takes_masks=True)
def _rsub(method: Method, input: Any, other: Any, *, alpha: float = 1) -> Uncertain:
    return _add(method, other, input, alpha=-alpha)


@_elementwise("neg negative __neg__")
def _neg(method: Method, input: Uncertain) -> Uncertain:
    return method.linear(lambda x: -x, input)


def _scaled_role(*factors: Any) -> Role | None:
    """Attention weights stay that when they are masked, scaled or dropped."""
    roles = [x.role for x in factors if isinstance(x, Uncertain)]
    if len(roles) == 1 or Role.MASK in roles:
        return next((r for r in (Role.WEIGHTS, Role.EXPONENTIAL) if r in roles), None)
    return None


@_elementwise("mul multiply __mul__ __rmul__", takes_masks=True)
def _mul(method: Method, input: Any, other: Any) -> Uncertain:
    a, b = _numbers(method, input, other)
    out = method.product(a, b, None)
    out.role = _scaled_role(a, b)
    return out


@_elementwise("div divide true_divide __truediv__", takes_masks=True)
def _div(method: Method, input: Any, other: Any, *, rounding_mode: str | None = None) -> Uncertain:
    if rounding_mode is not None:
        raise NoRule("with rounding")
    a, b = _numbers(method, input, other)
    if isinstance(b, Uncertain) and getattr(a, "role", None) is Role.EXPONENTIAL:
        # A softmax written out, whose numerator and denominator are anything but independent.
        out = method.attention(lambda call: call(lambda a, b: a * b.reciprocal(), a, b))
        out.role = Role.WEIGHTS
    elif isinstance(b, Uncertain):
        out = method.product(a, _pow(method, b, -1), None)
        out.role = Role.WEIGHTS if getattr(a, "role", None) is Role.WEIGHTS else None
    else:
        out = method.linear(lambda x, divisor: x / divisor, a, b)
        out.role = _scaled_role(a)
    return out


@_elementwise("pow __pow__")
def _pow(method: Method, input: Any, exponent: Any) -> Uncertain:
    if not isinstance(exponent, int | float) or (exponent > 2 and exponent == int(exponent)):
        raise NoRule("with an exponent that is a tensor, or an integer above 2")
    if exponent == 2:
        input = input.float() if autocast_widens(input.like) else input
        return method.product(input, input, None)

    def formula(x: Moments) -> Moments:
        # The power has no variance to speak of where the noise reaches its pole or branch point.
        is_singular = exponent not in (0, 1) and is_eager() and x.mean.is_cpu
        if is_singular and (x.var > x.mean.square()).any():
            method.context.warn(
                "pole",
                f"raises to the power {exponent:g} an uncertain value whose std exceeds its mean, "
                'so the linearised variance is no guide. Use method="sampling"',
            )
        return power(x, exponent)

    return method.linearised(formula, None, input)


def _power(name: str, exponent: float) -> None:
    _elementwise(name)(lambda method, input: _pow(method, input, exponent))


for _name, _exponent in (("square", 2), ("sqrt", 0.5), ("rsqrt", -0.5), ("reciprocal", -1)):
    _power(_name, _exponent)
_elementwise("__rtruediv__ __rdiv__", takes_masks=True)(lambda method, a, b: _div(method, b, a))
_elementwise("__rpow__")(lambda method, a, b: _pow(method, b, a))
for _symbol, _function in (("add", _add), ("sub", _sub), ("mul", _mul), ("truediv", _div)):
    _elementwise(f"__i{_symbol}__", takes_masks=True)(_function)


def _reduction(name: str) -> None:
    ours = getattr(vf, name)

    @rule(name)
    def apply(
        method: Method,
        input: Any,
        dim: Any = None,
        keepdim: bool = False,
        *,
        dtype: Any = None,
        axis: Any = None,
        keepdims: bool = False,
    ) -> Uncertain:
        over = dim if axis is None else axis, keepdim or keepdims
        input = input if dtype is None else input.to(dtype)
        return method.linear(lambda x, rho: ours(x, *over, rho=rho), input, op=name)


_reduction("sum")
_reduction("mean")


@rule("cumsum")
def _cumsum(method: Method, input: Any, dim: int, *, dtype: Any = None) -> Uncertain:
    input = input if dtype is None else input.to(dtype)
    return method.linear(lambda x, rho: summed(lambda t: t.cumsum(dim), [x], rho), input, op="sum")


def _accumulation(name: str) -> None:
    @rule(name)
    def apply(
        method: Method, input: Any, dim: int, index: Tensor, *rest: Any, **options: Any
    ) -> Any:
        source = rest[0] if rest else options.get("src", options.get("source"))
        source = source * options["alpha"] if "alpha" in options else source

        def formula(total: Any, index: Tensor, terms: Any, rho: Any) -> Moments:
            return summed(lambda a, b: getattr(torch, name)(a, dim, index, b), [total, terms], rho)

        return method.linear(formula, input, index, source, op="sum")


_accumulation("scatter_add")
_accumulation("index_add")
