"""Linear layers, convolutions, matrix products, pooling and normalisation."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

from ... import functional as vf
from ..._moments import Moments
from ...functional._arithmetic import bilinear_moments
from ...functional._pooling import make_adaptive_max_pool, make_max_pool
from ..scope import active
from ..value import Uncertain
from .attention import refuse_attention
from .table import NoRule, named, rule


def _rho(op: str, x: Any, weight: Any) -> Any:
    if not isinstance(x, Uncertain):
        return 0.0
    return active.run.rho(op, weight.like if isinstance(weight, Uncertain) else weight)


@rule(F.linear, takes_values=True)
def _linear(input: Any, weight: Any, bias: Any = None) -> Moments:
    run, rho = active.run, _rho("matmul", input, weight)
    if isinstance(input, Uncertain) and input.pending_dropout:
        options = {"rho": rho, "dropout": input.pending_dropout}
        return run.affine(vf.linear, F.linear, input.source, weight, bias, **options)
    return run.affine(vf.linear, F.linear, run.lower(input), weight, bias, rho=rho)


def _convolution(name: str) -> None:
    ours, twin = getattr(vf, name), getattr(F, name)

    @rule(twin, takes_values=True)
    def apply(input: Any, weight: Any, bias: Any = None, *args: Any, **kwargs: Any) -> Moments:
        return active.run.affine(
            lambda *tensors, **options: ours(*tensors, *args, **kwargs, **options),
            lambda *tensors: twin(*tensors, *args, **kwargs),
            active.run.lower(input),
            weight,
            bias,
            rho=_rho("conv", input, weight),
        )


def _product(function: Callable[..., Any], a: Any, b: Any) -> Moments:
    run = active.run
    both = isinstance(a, Moments) and isinstance(b, Moments)
    if both and run.saw_softmax and not run.is_adjoint:
        refuse_attention()
    out = bilinear_moments(function, a, b, run.rho("matmul", a if isinstance(b, Moments) else b))
    if both and run.is_adjoint:
        return run.add_noise(out, function(a.var, b.var))
    return out


@rule("matmul mm bmm mv dot __matmul__")
def _matmul(input: Any, other: Any) -> Moments:
    return _product(torch.matmul, input, other)


@rule("__rmatmul__")
def _rmatmul(input: Any, other: Any) -> Moments:
    return _matmul(other, input)


@rule(torch.addmm, torch.Tensor.addmm, torch.baddbmm, takes_values=True)
def _add_product(input: Any, a: Any, b: Any, *, beta: float = 1, alpha: float = 1) -> Any:
    return active.run.traced(lambda: (a @ b) * alpha + input * beta if beta else (a @ b) * alpha)


@rule(torch.einsum)
def _einsum(equation: Any, *operands: Any) -> Moments:
    operands = tuple(operands[0]) if isinstance(operands[0], list | tuple) else operands
    if not isinstance(equation, str) or len(operands) != 2 or "->" not in equation:
        raise NoRule("with other than two operands and an explicit output")
    terms, kept = equation.replace(" ", "").split("->")
    left, right = terms.split(",")
    if not set(left) ^ set(right) <= set(kept):
        raise NoRule("that sums over an index of one operand alone")
    return _product(lambda a, b: torch.einsum(equation, a, b), *operands)


def _averaging(name: str, site: str) -> None:
    ours = getattr(vf, name)

    @rule(getattr(F, name))
    def apply(input: Moments, *args: Any, **kwargs: Any) -> Moments:
        return ours(input, *args, **kwargs, rho=active.run.rho(site))


def _max_pool(name: str, make: Callable[..., Callable[..., Moments]], dims: int) -> None:
    @rule(*named(name))
    def apply(input: Moments, *args: Any, **kwargs: Any) -> Moments:
        pool = make(dims, active.run.max_pool_fold)
        return pool(input, *args, **kwargs, approx=active.run.approx)


@rule("amax")
def _amax(input: Moments, dim: Any = (), keepdim: bool = False) -> Moments:
    axes = [dim] if isinstance(dim, int) else list(dim) or list(range(len(input.shape)))
    last = list(range(-len(axes), 0))
    moved = input.rearrange(lambda t: t.movedim(axes, last).flatten(last[0]))
    rows = moved.rearrange(lambda t: t.reshape(-1, 1, t.shape[-1]))
    pool = make_max_pool(1, active.run.max_pool_fold)
    shape = input.mean.sum(axes, keepdim).shape
    return pool(rows, rows.shape[-1], approx=active.run.approx).rearrange(
        lambda t: t.reshape(shape)
    )


class _Largest(NamedTuple):
    values: Any
    indices: None  # which element is the largest is itself uncertain


@rule(torch.max, torch.Tensor.max)
def _max(input: Any, dim: Any = None, keepdim: bool = False) -> Any:
    if dim is None:
        return _amax(input)
    if not isinstance(dim, int):
        raise NoRule("and another tensor")
    return _Largest(_amax(input, dim, keepdim), None)


def _normalisation(name: str) -> None:
    ours = getattr(vf, name)

    @rule(getattr(F, name))
    def apply(input: Any, *args: Any, **kwargs: Any) -> Moments:
        if any(isinstance(value, Moments) for value in (*args, *kwargs.values())):
            raise NoRule("as a parameter")
        try:
            return ours(input, *args, **kwargs)
        except ValueError as cause:
            raise active.run.error(f"cannot be converted: {cause}") from None


for _dims in (1, 2, 3):
    _convolution(f"conv{_dims}d")
    _convolution(f"conv_transpose{_dims}d")
    _averaging(f"avg_pool{_dims}d", "avg_pool")
    _averaging(f"adaptive_avg_pool{_dims}d", "avg_pool")
    _max_pool(f"max_pool{_dims}d", make_max_pool, _dims)
    _max_pool(f"adaptive_max_pool{_dims}d", make_adaptive_max_pool, _dims)
_averaging("interpolate", "interpolate")
for _name in ("batch_norm", "layer_norm", "group_norm", "instance_norm"):
    _normalisation(_name)
