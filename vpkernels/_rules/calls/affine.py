"""Linear layers, convolutions, matrix products, pooling and normalisation."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ... import functional as vf
from ..._compat import SPARSE_MM
from ..._moments import Moments
from ...functional._arithmetic import sparse_product
from ...functional._normalization import (
    Grouping,
    channel_grouping,
    layer_grouping,
    rms_norm,
    unit_length,
)
from ...functional._pooling import largest, make_adaptive_max_pool, make_max_pool
from ..core.aliases import shares_memory
from ..core.method import Layer, Method, NoRule
from ..core.value import Role, Uncertain, is_plain
from .activations import require_certain
from .table import named, rule

LINEAR = Layer(lambda *args, **kwargs: vf.linear(*args, **kwargs), F.linear, "matmul")


def _times_matrix(
    x: Any, weight: Tensor, _: None, rho: Any = 0.0, dropout: float = 0.0, **__: None
) -> Moments:
    return vf.matmul(vf.dropout(x, dropout), weight, rho=rho)


TIMES_MATRIX = Layer(_times_matrix, lambda x, weight, _: x @ weight, "matmul", None, True)


@rule(F.linear)
def _linear(method: Method, input: Any, weight: Any, bias: Any = None) -> Uncertain:
    return method.affine(LINEAR, input, weight, bias)


def convolution(name: str, args: tuple, kwargs: dict[str, Any]) -> Layer:
    """`args` and `kwargs` are torch's, after the bias."""
    ours, twin, is_transposed = getattr(vf, name), getattr(F, name), "transpose" in name
    order = "output_padding groups dilation" if is_transposed else "dilation groups"
    return Layer(
        lambda *tensors, **options: ours(*tensors, *args, **kwargs, **options),
        lambda *tensors: twin(*tensors, *args, **kwargs),
        "conv",
        {**dict(zip(("stride", "padding", *order.split()), args, strict=False)), **kwargs},
        is_transposed,
    )


def _convolution(name: str) -> None:
    @rule(getattr(F, name))
    def apply(
        method: Method, input: Any, weight: Any, bias: Any = None, *args: Any, **kwargs: Any
    ) -> Any:
        return method.affine(convolution(name, args, kwargs), input, weight, bias)


@rule("matmul mm bmm mv dot spmm __matmul__", SPARSE_MM, torch.sparse.mm)
def _matmul(method: Method, input: Any, other: Any, reduce: str = "sum") -> Uncertain:
    if reduce != "sum":
        raise NoRule(f"with reduce={reduce!r}")
    if any(is_plain(x) and x.layout != torch.strided for x in (input, other)):
        return method.linear(sparse_product, input, other, op="matmul")
    return _contracted(method, input, other, torch.matmul)


def _contracted(method: Method, a: Any, b: Any, contraction: Callable[..., Tensor]) -> Uncertain:
    """The sum of products of two values, which the formula takes to be independent."""
    if isinstance(a, Uncertain) and isinstance(b, Uncertain) and shares_memory(a.like, b.like):
        is_traced = not method.context.is_eager
        if a is b or not (is_traced or a.like.storage_offset() != b.like.storage_offset()):
            raise method.context.error(
                "multiplies an uncertain value by itself and sums, as in a Gram matrix or in "
                "attention without projections, where one pass would miss the mean. Write "
                '(h * h).sum(...) if that is what it is, or use method="sampling"'
            )
    return method.product(a, b, contraction)


rule("__rmatmul__")(lambda method, input, other: _matmul(method, other, input))


@rule(torch.addmm, Tensor.addmm, torch.baddbmm)
def _add_product(
    method: Method, input: Any, a: Any, b: Any, *, beta: float = 1, alpha: float = 1
) -> Any:
    def spelled_out() -> Any:
        return (a @ b) * alpha + input * beta if beta else (a @ b) * alpha

    return method.context.traced(spelled_out)


@rule(torch.einsum)
def _einsum(method: Method, equation: Any, *operands: Any) -> Uncertain:
    operands = tuple(operands[0]) if isinstance(operands[0], list | tuple) else operands
    if not isinstance(equation, str) or len(operands) != 2 or "->" not in equation:
        raise NoRule("with other than two operands and an explicit output")
    terms, kept = equation.replace(" ", "").split("->")
    left, right = terms.split(",")
    if not set(left) ^ set(right) <= set(kept):
        raise NoRule("that sums over an index of one operand alone")
    a, b = operands
    if a is b and left == right and "." not in left and len(set(left)) == len(left):  # squares
        summed = [axis for axis, index in enumerate(left) if index not in kept]
        order = [index for index in left if index in kept]
        squares = (a * a).sum(summed) if summed else a * a
        return squares.permute([order.index(index) for index in kept])
    return _contracted(method, a, b, lambda a, b: torch.einsum(equation, a, b))


def _averaging(name: str, op: str) -> None:
    ours = getattr(vf, name)

    @rule(getattr(F, name))
    def apply(method: Method, input: Any, *args: Any, **kwargs: Any) -> Uncertain:
        return method.linear(lambda x, rho: ours(x, *args, **kwargs, rho=rho), input, op=op)


def _max_pool(name: str, make: Callable[..., Callable[..., Moments]], dims: int) -> None:
    @rule(*named(name))
    def apply(method: Method, input: Any, *args: Any, **kwargs: Any) -> Uncertain:
        def pool(x: Moments, fold: Any, approx: Any) -> Moments:
            return make(dims, fold)(x, *args, **kwargs, approx=approx)

        return method.maximum(pool, input)


@rule("amax")
def _amax(method: Method, input: Any, dim: Any = (), keepdim: bool = False) -> Uncertain:
    return method.maximum(lambda x, fold, approx: largest(x, dim, keepdim, fold, approx), input)


class _Largest(NamedTuple):
    """The result of `max` over an axis."""

    values: Any
    indices: Any


@rule(torch.max, Tensor.max)
def _max(method: Method, input: Any, dim: Any = None, keepdim: bool = False) -> Any:
    if dim is None:
        return _amax(method, input)
    if not isinstance(dim, int):
        raise NoRule("and another tensor")
    values = _amax(method, input, dim, keepdim)
    indices = method.context.value(None, torch.empty_like(values.like, dtype=torch.int64))
    indices.role = Role.INDEX
    return _Largest(values, indices)


def _normalisation(
    ours: Callable[..., Any], axis: int | None, *targets: Any, **traits: Any
) -> None:
    """`ours` gives Moments or a Grouping. `axis` is that of the channels; None if it is linear."""

    @rule(*targets, **traits)
    def apply(method: Method, input: Any, *args: Any, **kwargs: Any) -> Uncertain:
        def formula(x: Moments, args: tuple, kwargs: Any, is_rough: bool = False) -> Moments:
            y = ours(x, *args, **kwargs)
            return y.standardize(x, is_rough) if isinstance(y, Grouping) else y

        require_certain(args, kwargs)
        try:
            if axis is None:
                return method.linear(formula, input, args, kwargs)
            from_end = axis if axis < 0 else axis - len(input.shape)
            return method.linearised(formula, from_end, input, args, kwargs)
        except ValueError as cause:
            raise method.context.error(f"cannot be converted: {cause}") from cause


@rule(F.normalize)
def _normalize(
    method: Method, input: Any, p: float = 2.0, dim: int = 1, eps: float = 1e-12, out: None = None
) -> Uncertain:
    if p != 2 or not isinstance(dim, int):
        raise NoRule("with a norm other than the Euclidean one along one axis")
    return method.linearised(lambda x: unit_length(x, dim, eps), None, input)


for _dims in (1, 2, 3):
    _convolution(f"conv{_dims}d")
    _convolution(f"conv_transpose{_dims}d")
    _averaging(f"avg_pool{_dims}d", "avg_pool")
    _averaging(f"adaptive_avg_pool{_dims}d", "avg_pool")
    _max_pool(f"max_pool{_dims}d", make_max_pool, _dims)
    _max_pool(f"adaptive_max_pool{_dims}d", make_adaptive_max_pool, _dims)
_averaging("interpolate", "interpolate")
_normalisation(vf.batch_norm, None, F.batch_norm, fuses_as="batch_norm")
_normalisation(vf.instance_norm, 1, F.instance_norm)
_normalisation(channel_grouping, 1, F.group_norm)
_normalisation(layer_grouping, -1, F.layer_norm)
_normalisation(rms_norm, -1, F.rms_norm, torch.rms_norm)
