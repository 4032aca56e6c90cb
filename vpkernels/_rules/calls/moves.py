"""Ops that only move, copy or convert elements."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from ..._compat import PACK_PADDED, PAD_PACKED, PAD_SEQUENCE
from ..._moments import cast
from ...functional._moves import CASTS, COPIES, JOINS, SHAPE_ONLY, VIEWS
from ..core.method import Method, NoRule
from ..core.structure import leaves
from ..core.value import Role, Uncertain, like_of
from .masks import chosen, is_boolean, is_mask, refuse_uniform, retyped
from .table import Rule, named, rule, rules

_SHAPED_AS = ("reshape_as", "expand_as")


def _keep_role(result: Any, operands: list[Uncertain], keeps_masks: bool) -> Any:
    roles = [operand.role for operand in operands]
    for part in leaves(result):
        part.role = next((r for r in (Role.WEIGHTS, Role.EXPONENTIAL) if r in roles), None)
        if keeps_masks and is_mask(operands[0]):
            retyped(part, operands[0].like.dtype)
    return result


def mover(func: Callable[..., Any], places: dict[int, str], takes_masks: bool = False) -> Any:
    """`places` gives the position and keyword of each argument whose elements are moved."""

    def apply(method: Method, *args: Any, **kwargs: Any) -> Any:
        keys: list[Any] = [i if i < len(args) else name for i, name in places.items()]
        keys = [key for key in keys if isinstance(key, int) or key in kwargs]
        given: dict[Any, Any] = {**dict(enumerate(args)), **kwargs}
        operands = [given[key] for key in keys]
        uncertain = [x for x in leaves(operands) if isinstance(x, Uncertain)]
        for key, value in given.items():
            if key not in keys and any(isinstance(x, Uncertain) for x in leaves(value)):
                if getattr(func, "__name__", "") not in _SHAPED_AS:
                    raise NoRule("as an index or a condition")
                given[key] = like_of(value)
        for x in uncertain:
            refuse_uniform(method, x)
            if not (x.like.is_floating_point() or (takes_masks and is_mask(x))):
                raise NoRule(f"of dtype {x.like.dtype}")

        def move(*moved: Any) -> Any:
            now = {**given, **dict(zip(keys, moved, strict=True))}
            return func(*[now[i] for i in range(len(args))], **{name: now[name] for name in kwargs})

        if not uncertain:  # as in plain.expand_as(uncertain)
            return move(*operands)
        return _keep_role(method.move(move, *operands), uncertain, takes_masks)

    return apply


def _register(names: str, places: dict[int, str], is_view: bool = False) -> None:
    for name in names.split():
        for func in named(name):
            move = mover(func, places, takes_masks=is_view or name in ("clone", "repeat", "roll"))
            rules[func] = Rule(
                move, is_view=is_view, takes_masks=True, is_elementwise=name == "clone"
            )
        if hasattr(Tensor, name + "_") and not is_view:
            rules[getattr(Tensor, name + "_")] = rules[getattr(Tensor, name)]


for _name in (*SHAPE_ONLY.split(), "__len__"):
    rules.update({func: Rule(func, shape_only=True) for func in named(_name)})
rules[torch.result_type] = Rule(torch.result_type, shape_only=True, takes_masks=True)
_register(VIEWS + " __getitem__", {0: "input"}, is_view=True)
_register(COPIES, {0: "input"})
_register(JOINS, {0: "tensors"})
_register("masked_scatter", {0: "input", 2: "source"})
_register("index_fill", {0: "input", 3: "value"})
rules[F.pad] = Rule(mover(F.pad, {0: "input", 3: "value"}))
rules[F.unfold] = Rule(mover(F.unfold, {0: "input"}))
rules[Tensor.unfold] = Rule(mover(Tensor.unfold, {0: "input"}), is_view=True)
rules[Tensor.unflatten] = rules[torch.unflatten]  # torch 2.11 cannot compile the method
rules[Tensor.view_as] = rules[Tensor.reshape_as]
rules[PAD_SEQUENCE] = Rule(mover(PAD_SEQUENCE, {0: "sequences", 2: "padding_value"}))


@rule(Tensor.view, is_view=True, takes_masks=True)
def _view(method: Method, input: Any, *shape: Any, **options: Any) -> Any:
    """A payload need not have the strides that torch's tensor would have had."""
    if "dtype" in options or (shape and isinstance(shape[0], torch.dtype)):
        raise NoRule("to reinterpret its bits")
    return rules[Tensor.reshape].function(method, input, *shape, *options.values())


@rule(torch.broadcast_tensors, takes_masks=True)
def _broadcast(method: Method, *tensors: Any) -> tuple:
    shape = torch.broadcast_shapes(*[tensor.shape for tensor in tensors])
    return tuple(tensor.expand(shape) for tensor in tensors)


@rule(torch.where, takes_masks=True)
def _where(method: Method, condition: Any, input: Any = None, other: Any = None) -> Uncertain:
    if is_boolean(condition) and other is not None:
        return chosen(method, condition, input, other)
    return mover(torch.where, {1: "input", 2: "other"})(method, condition, input, other)


@rule("masked_fill", takes_masks=True)
def _masked_fill(method: Method, input: Any, mask: Any, value: Any) -> Uncertain:
    if is_boolean(mask):
        return chosen(method, mask, value, input)
    return mover(torch.masked_fill, {0: "input", 2: "value"})(method, input, mask, value)


rule(Tensor.where, takes_masks=True)(
    lambda method, input, condition, other: _where(method, condition, input, other)
)


@rule(F.embedding)
def _embedding(method: Method, input: Any, weight: Any, *args: Any, **options: Any) -> Uncertain:
    """Without the options that only change the gradient, which would not be the Jacobian."""
    if (args[1] if len(args) > 1 else options.get("max_norm")) is not None:
        raise method.context.error('renormalises an uncertain table. Use method="sampling"')
    return mover(F.embedding, {1: "weight"})(method, input, weight)


def _overwritten(method: Method, write: Callable[..., Tensor], input: Any, source: Any) -> Any:
    """By positions: where two elements go to one place, torch's gradient counts both."""

    def move(whole: Tensor, part: Any) -> Tensor:
        part = part if isinstance(part, Tensor) else whole.new_full((), part)
        positions = torch.arange(whole.numel() + part.numel(), device=whole.device)
        own, given = positions.split([whole.numel(), part.numel()])
        origins = write(own.view(whole.shape), given.view(part.shape))
        return torch.cat([whole.flatten(), part.flatten()])[origins]

    return method.move(move, input, source)


@rule("scatter")
def _scatter(
    method: Method, input: Any, dim: int, index: Any, src: Any = None, **options: Any
) -> Any:
    if options.get("reduce"):
        raise NoRule("with a reduction")

    def write(whole: Tensor, part: Tensor) -> Tensor:
        return whole.scatter(dim, index, part if part.dim() else part.expand(index.shape))

    return _overwritten(method, write, input, options.get("value", src))


@rule("index_copy")
def _index_copy(method: Method, input: Any, dim: int, index: Tensor, source: Any) -> Uncertain:
    return _overwritten(method, lambda a, b: a.index_copy(dim, index, b), input, source)


@rule("index_put")
def _index_put(
    method: Method, input: Any, indices: Any, values: Any, accumulate: bool = False
) -> Any:
    if accumulate or any(isinstance(index, Uncertain) for index in indices):
        raise NoRule("that accumulates, or has a random index")
    return _overwritten(method, lambda a, b: a.index_put(indices, b), input, values)


@rule(PACK_PADDED, is_exact=True)
def _pack(method: Method, input: Any, *args: Any) -> tuple[Uncertain, Tensor]:
    sizes = PACK_PADDED(input.like, *args)[1]
    return method.move(lambda t: PACK_PADDED(t, *args)[0], input), sizes


@rule(PAD_PACKED, is_exact=True)
def _unpack(
    method: Method, data: Any, sizes: Tensor, batch_first: bool, fill: float, length: int
) -> Any:
    def padded(data: Tensor, fill: float) -> tuple[Tensor, Tensor]:
        return PAD_PACKED(data, sizes, batch_first, fill, length)

    return method.move(lambda *a: padded(*a)[0], data, fill), padded(data.like, fill)[1]


def _conversion(func: Callable[..., Any]) -> None:
    @rule(func, takes_masks=True)
    def apply(method: Method, input: Any, *args: Any, **kwargs: Any) -> Any:
        like = func(like_of(input), *map(like_of, args), **kwargs)
        if not isinstance(input, Uncertain) or not isinstance(like, Tensor):  # x.type() is a name
            return like
        if like is input.like:
            return input
        if input.role is Role.UNIFORM and like.is_floating_point():
            moved = method.context.value(input.payload(method), like)
            moved.role = Role.UNIFORM
            return moved
        refuse_uniform(method, input)
        to_mask = like.dtype == torch.bool and is_mask(input)
        if not (to_mask or like.is_floating_point()) or input.like.is_complex():
            raise NoRule(f"to make it {like.dtype}")
        dtype = torch.float32 if to_mask else like.dtype
        out = method.linear(lambda x: cast(x, x.mean.to(like.device, dtype)), input)
        out.like = like.detach()
        out.role = input.role if input.role is not Role.MASK or is_mask(input) else None
        return out


for _name in (*CASTS.split(), "bool"):
    _conversion(getattr(Tensor, _name))


@rule(Tensor.new_tensor)
def _new_tensor(method: Method, input: Any, data: Any, **options: Any) -> Any:
    if not isinstance(data, Uncertain):
        if any(isinstance(x, Uncertain) for x in leaves(data)):
            raise NoRule("in a list")
        return input.like.new_tensor(data, **options)
    device, dtype = options.get("device") or input.device, options.get("dtype") or input.dtype
    return data.detach().clone().to(device, dtype)  # type: ignore[attr-defined]


@rule("detach", is_view=True, takes_masks=True, plain=lambda t: t[...])
def _detach(method: Method, input: Any) -> Uncertain:
    refuse_uniform(method, input)
    if method.keeps_graph:  # it follows the noise by the graph of the mean
        out = method.context.value(input.payload(method), input.like[...])
    else:
        out = method.move(Tensor.detach, input)
    out.role = input.role
    return out


@rule(Tensor.requires_grad_, Tensor.retain_grad, is_exact=True, takes_masks=True)
def _unchanged(method: Method, input: Any, *args: Any, **kwargs: Any) -> Any:
    return input


@rule(Tensor.register_hook)
def _no_hook(method: Method, input: Any, hook: Any) -> RemovableHandle:
    """It is there to train the model, and would bend the gradients that carry the noise."""
    return input.like.new_empty(0).requires_grad_().register_hook(hook)
