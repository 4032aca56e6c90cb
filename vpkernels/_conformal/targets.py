"""What the labelled batches say of each tensor of targets: its output, its task and its columns."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._convert import ClassDim, Converted, on_device_of
from .._fit import Example
from .._moments import Moments
from .._reference import Inputs, real_positions, tensors_in
from .._rules import leaves, map_leaves
from .outputs import IGNORED_CLASS, TargetKind, matched


def _fields(value: Any) -> dict[Any, Any] | None:
    """The parts of a dict, a named tuple or a dataclass, by their names."""
    if isinstance(value, Mapping):
        return dict(value)
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    names = getattr(value, "_fields", None) if isinstance(value, tuple) else None
    return None if names is None else dict(zip(names, value, strict=True))


def targets_of(target: Any) -> dict[Any, Tensor]:
    """A batch's tensors of targets, by their names or their positions."""
    found = _fields(target)
    if found is None:
        found = dict(enumerate(target if isinstance(target, tuple | list) else [target]))
    if not found or not all(isinstance(value, Tensor) for value in found.values()):
        raise ValueError(
            "conformal needs batches of (input, target), in which the target is a tensor, or a "
            "tuple or dict of tensors. Pass unpack=, a function from a batch to such a pair"
        )
    return found


def plain_inputs(inputs: Inputs) -> Inputs:
    """A copy without variances, for the model without noise."""
    return map_leaves(lambda x: x.mean if isinstance(x, Moments) else x.clone(), inputs)


def _output_names(output: Any, target: Any) -> list[Any]:
    """For each tensor of targets the name of its output, or None if they are matched in order."""
    keys, named = list(targets_of(target)), _fields(output)
    if named is not None and all(isinstance(named.get(key), Tensor) for key in keys):
        return keys
    have_orders = not (isinstance(output, Mapping) or isinstance(target, Mapping))
    if len(keys) == 1 or (have_orders and (named is None or _fields(target) is None)):
        return [None] * len(keys)
    ours = "have no names" if named is None else f"are named {list(named)}"
    theirs = "have no names" if _fields(target) is None else f"are named {keys}"
    raise ValueError(
        f"the model's outputs {ours}, and the targets {theirs}, so they cannot be matched. Pass "
        "unpack=, a function from a batch to (input, targets) with the outputs' names or order"
    )


class _Head(NamedTuple):
    """One output on the first batch, with its targets in all batches."""

    name: str
    output: Tensor
    channels: int | None  # the axis of its last layer's channels
    targets: list[Tensor]

    def values(self) -> Tensor:
        """The different ones among the targets that are given."""
        values = torch.cat([t.detach().cpu().double().unique() for t in self.targets]).unique()
        return values[~values.isnan() & (values != IGNORED_CLASS)]


def _has_classes(head: _Head, task: str | None) -> bool:
    values, first = head.values(), head.targets[0]
    are_indices = bool(((values == values.round()) & (values >= 0)).all())
    are_binary = are_indices and bool((values <= 1).all())
    has_the_outputs_shape = first.shape == head.output.shape
    if not first.is_floating_point():
        if not has_the_outputs_shape or (are_binary and task != "regression"):
            return True
    else:
        could_be_classes = are_binary if has_the_outputs_shape else are_indices
        if not (could_be_classes and (task or bool(values.any()))):
            return False
    if task is None:
        raise ValueError(
            f"the targets of {head.name} are whole numbers, which could be classes or values. Pass "
            'task="classification" or task="regression"'
        )
    return task == "classification"


def _class_axis(head: _Head, given: ClassDim) -> int | None:
    """Counted from the end. None if each value of the output is one logit."""
    shape, labels = head.output.shape, head.targets[0].shape
    if given is None:
        return None
    axis = head.channels if given == "auto" else given - len(shape) * (given >= 0)
    if given != "auto" and not -len(shape) <= axis < 0:  # type: ignore[operator]
        raise ValueError(f"class_dim={given} is no axis of {tuple(shape)} logits")
    if labels == shape and not (axis and shape[axis] == 1):
        if axis and all(bool((t.sum(axis) == 1).all()) for t in head.targets):
            raise ValueError(
                f"the targets of {head.name} are one-hot. Pass class indices, or class_dim=None if "
                "each logit is a task of its own"
            )
        return None
    if not axis and len(shape) == 2:
        return -1
    if not axis:
        raise ValueError(
            f"the last layer does not show which axis of {tuple(shape)} logits holds the classes. "
            "Pass class_dim="
        )
    return axis


def aligned(target: Tensor, output: Tensor, kind: TargetKind) -> Tensor:
    """The target with the output's axes, and for classes as indices along an axis of size 1."""
    shape = list(output.shape)
    if kind.is_class:
        shape[kind.class_axis] = 1
        plain = [size for axis, size in enumerate(shape) if axis != kind.class_axis % len(shape)]
    else:
        plain = shape
    if list(target.shape) not in (shape, plain):
        what = "Class indices" if kind.is_class else "Regression targets"
        raise ValueError(
            f"a target has shape {tuple(target.shape)}. {what} of this output must have shape "
            f"{tuple(plain)}, since nothing is broadcast. Reshape the target, or pass class_dim= "
            "or task="
        )
    target = target.to(output.device).reshape(shape)
    if not kind.is_class:
        return target if target.is_floating_point() else target.to(output.dtype)
    labels = (target.nan_to_num(IGNORED_CLASS) if target.is_floating_point() else target).long()
    classes = output.shape[kind.class_axis]
    if ((labels != IGNORED_CLASS) & ((labels < 0) | (labels >= classes))).any():
        raise ValueError(
            f"a class index is outside 0 to {classes - 1}, and is not {IGNORED_CLASS}, which marks "
            "a target to ignore"
        )
    return labels


def _separate_axes(
    head: _Head, kind: TargetKind, given: ClassDim, sequence: Tensor, batch_dim: int
) -> tuple[tuple[int, int], ...]:
    """All but the rows, the classes, pixels, tokens, and the axes that vary in size.

    `sequence` is the mask of the first batch, or else its first input.
    """
    rank, shapes = head.output.dim(), [list(target.shape) for target in head.targets]
    has_class_axis = kind.is_class and kind.class_dim is not None
    channels = given if isinstance(given, int) and -rank <= given < rank else head.channels or None
    if has_class_axis:
        channels = kind.class_dim
    if has_class_axis and len(shapes[0]) == rank - 1:
        for shape in shapes:
            shape.insert(kind.class_axis % rank, 1)
    if any(len(shape) != rank for shape in shapes) or rank < 2:
        return ()  # a wrong shape is reported with the batch that has it
    own = [] if channels is None else [channels % rank]
    others = [axis for axis in range(rank) if axis not in (batch_dim % rank, *own)]
    are_pixels = len(others) > 1 and (sequence.dim() > 3 or (head.channels or 0) <= -3)
    has_tokens = not sequence.is_floating_point() or (kind.is_class and sequence.dim() > 2)
    lengths = [size for axis, size in enumerate(sequence.shape) if axis != batch_dim]
    steps = [a for a in others if not (are_pixels or (has_tokens and shapes[0][a] in lengths))]
    fixed = [a for a in sorted(own + steps) if len({shape[a] for shape in shapes}) == 1]
    return tuple((a, shapes[0][a]) for a in fixed if shapes[0][a] > 1 and a != batch_dim % rank)


def kinds_of(
    model: Converted, examples: list[Example], class_dim: ClassDim, task: str | None
) -> list[TargetKind]:
    by_batch = [targets_of(example.target) for example in examples]
    if any(batch.keys() != by_batch[0].keys() for batch in by_batch):
        raise ValueError("the batches do not all have the same tensors of targets")
    inputs, options = on_device_of(model, examples[0].inputs), model.engine.options
    plan = model.engine.refresh().plans.plan_for(inputs)
    output, first = model.without_noise(plain_inputs(inputs)), examples[0].target
    floats = [id(y) for y in leaves(output) if y.is_floating_point()]
    channel_axes = dict(zip(floats, plan.channel_axes, strict=False))
    if class_dim == "auto" and options.class_dim is not None:
        class_dim = options.class_dim
    mask = real_positions(inputs, plan.mask_position)
    sequence = next(iter(tensors_in(inputs)), torch.empty(0)) if mask is None else mask
    kinds = [
        TargetKind(key if isinstance(first, Mapping) else None, False, output=name)
        for key, name in zip(by_batch[0], _output_names(output, first), strict=True)
    ]
    for index, (key, y) in enumerate(zip(by_batch[0], matched(output, kinds), strict=True)):
        name = key if isinstance(key, str) else f"output {index}"
        head = _Head(name, y, channel_axes.get(id(y)), [batch[key] for batch in by_batch])
        kind = kinds[index]._replace(is_class=_has_classes(head, task))
        if kind.is_class:
            kind = kind._replace(class_dim=_class_axis(head, class_dim))
        separate = _separate_axes(head, kind, class_dim, sequence, options.batch_dim)
        kinds[index] = kind._replace(columns=math.prod(n for _, n in separate), separate=separate)
    return kinds
