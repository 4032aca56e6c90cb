"""Sums, differences, products and reductions."""

from typing import Any

from ... import functional as vf
from ..._moments import Moments
from ..scope import active
from .moves import converted
from .table import NoRule, rule


def _scaled(x: Any, factor: float) -> Any:
    return x if factor == 1 else x * factor


@rule("add __add__ __radd__")
def _add(input: Any, other: Any, *, alpha: float = 1) -> Moments:
    if input is other:
        return input * (1 + alpha)
    other = _scaled(other, alpha)
    if isinstance(input, Moments) and isinstance(other, Moments):
        return vf.add(input, other, rho=active.run.rho("add"))
    return input + other if isinstance(input, Moments) else other + input


@rule("sub subtract __sub__")
def _sub(input: Any, other: Any, *, alpha: float = 1) -> Moments:
    return _add(input, other, alpha=-alpha)


@rule("rsub __rsub__")
def _rsub(input: Any, other: Any, *, alpha: float = 1) -> Moments:
    return _add(other, input, alpha=-alpha)


@rule("neg negative __neg__")
def _neg(input: Moments) -> Moments:
    return -input


@rule("mul multiply __mul__ __rmul__")
def _mul(input: Any, other: Any) -> Moments:
    if not isinstance(input, Moments):
        return other * input
    return active.run.multiply(input, other)


@rule("div divide true_divide __truediv__")
def _div(input: Any, other: Any, *, rounding_mode: str | None = None) -> Moments:
    if isinstance(other, Moments) or rounding_mode is not None:
        raise NoRule("as the divisor" if rounding_mode is None else "with rounding")
    return input / other


@rule("__rtruediv__")
def _rdiv(input: Any, other: Any) -> Moments:
    return _div(other, input)


@rule("__rpow__")
def _rpow(input: Any, other: Any) -> Moments:
    return _pow(other, input)


@rule("pow __pow__")
def _pow(input: Any, exponent: Any) -> Moments:
    if not isinstance(exponent, int | float) or exponent not in (1, 2):
        raise NoRule("with an exponent other than 1 or 2")
    return input if exponent == 1 else active.run.multiply(input, input)


@rule("square")
def _square(input: Moments) -> Moments:
    return active.run.multiply(input, input)


for _symbol, _function in (("add", _add), ("sub", _sub), ("mul", _mul), ("truediv", _div)):
    rule(f"__i{_symbol}__", in_place=True)(_function)


def _reduction(name: str) -> None:
    ours = getattr(vf, name)

    @rule(name)
    def apply(
        input: Moments,
        dim: Any = None,
        keepdim: bool = False,
        *,
        dtype: Any = None,
        axis: Any = None,
        keepdims: bool = False,
    ) -> Moments:
        input = input if dtype is None else converted(input, input.mean.to(dtype))
        return ours(
            input, dim if axis is None else axis, keepdim or keepdims, rho=active.run.rho(name)
        )


_reduction("sum")
_reduction("mean")
