"""Ops that only move, copy or overwrite elements: the same op moves the variances."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..._moments import Moments, var_dtype, zero_var
from ..scope import active
from ..structure import map_leaves
from ..value import Uncertain
from .table import NoRule, Rule, named, rule, rules

_SHAPE_ONLY = """
    size dim ndimension numel nelement is_floating_point is_complex is_contiguous element_size
    stride get_device new new_zeros new_ones new_empty new_full new_tensor zeros_like ones_like
    empty_like full_like result_type __len__
"""
_VIEWS = """
    reshape reshape_as flatten ravel unflatten transpose swapaxes swapdims t permute movedim
    moveaxis squeeze unsqueeze expand expand_as broadcast_to narrow select split split_with_sizes
    tensor_split chunk unbind diagonal contiguous __getitem__
"""
_COPIES = """
    repeat tile repeat_interleave flip fliplr flipud roll rot90 gather index_select take
    take_along_dim masked_select tril triu diag_embed pixel_shuffle pixel_unshuffle
    channel_shuffle clone
"""


def _mean_of(value: Any) -> Any:
    return value.mean if isinstance(value, Moments) else value


def _var_of(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [_var_of(item) for item in value]
    if isinstance(value, Moments):
        return value.var
    if isinstance(value, Tensor):
        return zero_var(value)
    return None if value is None else 0.0


def _zipped(mean: Any, var: Any) -> Any:
    if isinstance(mean, Tensor):
        return Moments(mean, var.to(var_dtype(mean.dtype)))
    return tuple(_zipped(m, v) for m, v in zip(mean, var, strict=True))


def _mover(func: Callable[..., Any], operands: dict[int, str]) -> Callable[..., Any]:
    """`operands` gives the position and keyword of each argument whose elements are moved."""

    def move(*args: Any, **kwargs: Any) -> Any:
        plain_args, plain_kwargs = map_leaves(_mean_of, args), map_leaves(_mean_of, kwargs)
        mean = func(*plain_args, **plain_kwargs)
        data = [args[i] if i < len(args) else kwargs.get(name) for i, name in operands.items()]
        if len(data) == 1 and isinstance(data[0], Tensor):  # as in plain.expand_as(uncertain)
            return mean
        var_args = [_var_of(a) if i in operands else plain_args[i] for i, a in enumerate(args)]
        var_kwargs = {
            name: _var_of(value) if name in operands.values() else plain_kwargs[name]
            for name, value in kwargs.items()
        }
        return _zipped(mean, func(*var_args, **var_kwargs))

    return move


def _register(names: str, operands: dict[int, str], is_view: bool = False) -> None:
    for name in names.split():
        for func in named(name):
            rules[func] = Rule(_mover(func, operands), is_view=is_view)
        if hasattr(Tensor, name + "_") and not is_view:
            writer = Rule(_mover(getattr(Tensor, name), operands), in_place=True)
            rules[getattr(Tensor, name + "_")] = writer


for _name in _SHAPE_ONLY.split():
    rules.update({func: Rule(func, shape_only=True) for func in named(_name)})
_register(_VIEWS, {0: "input"}, is_view=True)
_register(_COPIES, {0: "input"})
_register("cat concat concatenate stack hstack vstack dstack column_stack", {0: "tensors"})
_register("masked_fill", {0: "input", 2: "value"})
_register("masked_scatter", {0: "input", 2: "source"})
_register("index_fill", {0: "input", 3: "value"})
_register("index_copy", {0: "input", 3: "source"})
rules[torch.where] = Rule(_mover(torch.where, {1: "input", 2: "other"}))
rules[Tensor.where] = Rule(_mover(Tensor.where, {0: "input", 2: "other"}))
rules[F.pad] = Rule(_mover(F.pad, {0: "input", 3: "value"}))
rules[F.unfold] = Rule(_mover(F.unfold, {0: "input"}))
rules[F.embedding] = Rule(_mover(F.embedding, {1: "weight"}))
rules[Tensor.unfold] = Rule(_mover(Tensor.unfold, {0: "input"}), is_view=True)
rules[Tensor.unflatten] = rules[torch.unflatten]  # torch 2.11 cannot compile the method
rules[Tensor.view_as] = rules[Tensor.reshape_as]
rules[torch._C._nn.pad_sequence] = Rule(
    _mover(torch._C._nn.pad_sequence, {0: "sequences", 2: "padding_value"})
)


@rule(Tensor.view, is_view=True)
def _view(input: Any, *shape: Any, **options: Any) -> Any:
    """Our tensors need not have the strides that torch's would have had."""
    if "dtype" in options or (shape and isinstance(shape[0], torch.dtype)):
        raise NoRule("to reinterpret its bits")
    return rules[Tensor.reshape].function(input, *shape, *options.values())


def _reshaping_in_place(name: str) -> None:
    @rule(getattr(Tensor, name + "_"), takes_values=True)
    def apply(input: Uncertain, *args: Any, **kwargs: Any) -> Uncertain:
        moments = input.moments.rearrange(lambda t: getattr(t, name)(*args, **kwargs))
        input.source, input.view_of = moments, None
        return input


for _name in ("squeeze", "unsqueeze", "transpose", "t"):
    _reshaping_in_place(_name)


@rule("scatter")
def _scatter(input: Any, dim: int, index: Tensor, src: Any = None, **options: Any) -> Moments:
    if options.get("reduce"):
        raise NoRule("with a reduction")
    src = options.get("value", src)
    return _mover(torch.scatter, {0: "input", 3: "src"})(input, dim, index, src)


@rule(torch._pack_padded_sequence)
def _pack(input: Moments, *args: Any) -> tuple[Moments, Tensor]:
    (mean, sizes), (var, _) = (torch._pack_padded_sequence(t, *args) for t in input)
    return Moments(mean, var), sizes


@rule(torch._pad_packed_sequence)
def _unpack(data: Moments, sizes: Tensor, batch_first: bool, fill: float, length: int) -> Any:
    mean, lengths = torch._pad_packed_sequence(data.mean, sizes, batch_first, fill, length)
    var, _ = torch._pad_packed_sequence(data.var, sizes, batch_first, 0.0, length)
    return Moments(mean, var), lengths


@rule(Tensor.__setitem__, takes_values=True, in_place=True)
def _set_item(target: Any, index: Any, value: Any) -> Uncertain:
    run = active.run
    value = run.lower(value)
    if isinstance(target, Uncertain) and target.is_unread and target.view_of is None:
        mean, var = target.source  # so filling a buffer step by step takes linear time
    else:
        old = run.lower(target)
        mean, var = _mean_of(old).clone(), _var_of(old).clone()
    mean[index], var[index] = _mean_of(value), _var_of(value)
    result = Uncertain(Moments(mean, var))
    result.is_unread = True
    return result


@rule(Tensor.copy_, Tensor.fill_, takes_values=True, in_place=True)
def _overwrite(target: Any, value: Any, non_blocking: bool = False) -> Uncertain:
    return _set_item(target, ..., value)


@rule(Tensor.zero_, takes_values=True, in_place=True)
def _zero(target: Any) -> Uncertain:
    return _set_item(target, ..., 0.0)


def converted(x: Moments, mean: Tensor) -> Moments:
    """x, given its mean on another device or in another dtype."""
    if not mean.is_floating_point():
        raise NoRule(f"to make it {mean.dtype}")
    return x if mean is x.mean else Moments(mean, x.var.to(mean.device, var_dtype(mean.dtype)))


def _conversion(func: Callable[..., Any]) -> None:
    @rule(func, takes_values=True)
    def apply(input: Any, *args: Any, **kwargs: Any) -> Any:
        others = [arg.like if isinstance(arg, Uncertain) else arg for arg in args]
        if not isinstance(input, Uncertain):
            return func(input, *others, **kwargs)
        result = func(input.like, *others, **kwargs)
        if not isinstance(result, Tensor) or result is input.like:  # x.type() is a name
            return input if result is input.like else result
        x = active.run.lower(input)
        return converted(x, func(x.mean, *others, **kwargs))


for _name in ["to", "type", "type_as", "float", "double", "half", "bfloat16", "cpu", "cuda"]:
    _conversion(getattr(Tensor, _name))


@rule("detach")
def _detach(input: Moments) -> Moments:
    # The adjoint method follows the noise by the graph of the mean.
    return input if active.run.is_adjoint else input.rearrange(Tensor.detach)
