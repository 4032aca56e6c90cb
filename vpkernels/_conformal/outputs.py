"""Matching a model's outputs with their targets, as values by row and by separate output."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._rules import class_probabilities, leaves, logits_in, settled

IGNORED_CLASS = -100


class TargetKind(NamedTuple):
    """One tensor of targets. It is stored with the predictor."""

    key: str | None  # its name, if the targets are a dict
    is_class: bool
    columns: int = 1  # of a regression: how many separate outputs lie along the class axis


class OutputPicker:
    """The converted model's `outputs` function: one tensor for each tensor of targets.

    For class indices that is the probabilities, and otherwise the model's own output.
    """

    def __init__(
        self, select: Callable[[Any], Any] | None, kinds: list[TargetKind], class_dim: int | None
    ) -> None:
        self.select, self.kinds, self.class_dim = select, kinds, class_dim

    def __call__(self, output: Any) -> list[Any]:
        output = settled(output if self.select is None else self.select(output))
        pairs = zip(self._matched(output), self.kinds, strict=True)
        return [self._probabilities(y) if kind.is_class else y for y, kind in pairs]

    def _matched(self, output: Any) -> list[Any]:
        keys = [kind.key for kind in self.kinds]
        if isinstance(output, Mapping) and all([key in output for key in keys]):  # noqa: C419
            return [output[key] for key in keys]
        floats = [y for y in leaves(output) if y.is_floating_point()]
        found = logits_in(output) if len(keys) == 1 else floats
        if len(found) != len(keys):
            raise ValueError(
                f"the model has {len(found)} floating-point outputs, but a batch has {len(keys)} "
                "tensors of targets. Give one for each output, or choose outputs with "
                "vp.convert(net, outputs=...)"
            )
        return found

    def _probabilities(self, logits: Any) -> Any:
        dim = -1 if self.class_dim is None else self.class_dim
        logits = logits.unsqueeze(-1) if self.class_dim is None else logits
        if not -logits.dim() <= dim < logits.dim() or logits.dim() < 2:
            raise ValueError(
                f"logits of shape {tuple(logits.shape)} need a row axis and class_dim={dim}. "
                "Pass class_dim=None if each is a row's single logit"
            )
        if logits.shape[dim] == 1:  # one logit z is the two classes (0, z)
            logits = torch.cat([torch.zeros_like(logits), logits], dim)
        return class_probabilities(logits, dim)


def targets_of(target: Any) -> dict[Any, Tensor]:
    """A batch's tensors of targets, by their names or their positions."""
    if isinstance(target, Mapping | tuple | list):
        found = dict(target) if isinstance(target, Mapping) else dict(enumerate(target))
    else:
        found = {0: target}
    if not found or not all(isinstance(value, Tensor) for value in found.values()):
        raise ValueError(
            "conformal needs batches of (input, target), in which the target is a tensor, or a "
            "tuple or dict of tensors. Pass unpack=, a function from a batch to such a pair"
        )
    return found


def check_shapes(output: Tensor, target: Tensor, kind: TargetKind, dim: int) -> None:
    """Raises unless there is exactly one target for each value, or for each set of classes."""
    shape = output.select(dim, 0).shape if kind.is_class else output.shape
    if target.shape != shape:
        what = "Class indices" if kind.is_class else "Regression targets"
        other = (
            "floating-point targets for a regression" if kind.is_class else "integers for classes"
        )
        raise ValueError(
            f"an output has shape {tuple(output.shape)}, and its target {tuple(target.shape)}. "
            f"{what} must have shape {tuple(shape)}, since nothing is broadcast. Reshape the "
            f"target, check class_dim, or pass {other}"
        )
    if kind.is_class == target.is_floating_point():
        raise ValueError("the targets are class indices in one batch, and numbers in another")
    is_counted = target != IGNORED_CLASS
    if kind.is_class and (is_counted & ((target < 0) | (target >= output.shape[dim]))).any():
        raise ValueError(
            f"a class index is outside 0 to {output.shape[dim] - 1}, and is not {IGNORED_CLASS}, "
            "which marks a target to ignore"
        )
