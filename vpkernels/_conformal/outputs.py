"""How a predictor reads a model's outputs: one tensor for each tensor of targets."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._rules import class_probabilities, leaves, logits_in, settled

IGNORED_CLASS = -100


class TargetKind(NamedTuple):
    """One tensor of targets. It is stored with the predictor, and format 3 has three fields."""

    key: str | None  # its name, if the targets are a dict
    is_class: bool
    columns: int = 1  # how many parts of it are covered each by itself
    output: str | None = None  # the name of its output, if that has one
    class_dim: int | None = -1  # None: each value is one logit
    separate: Any = None  # (axis, size) for each axis that holds those parts, in ascending order

    def migrated(self, class_dim: int | None) -> "TargetKind":
        """Format 3 had one `class_dim` for all kinds, along which a regression's columns lay."""
        if self.separate is not None:
            return self._replace(separate=tuple(map(tuple, self.separate)))
        axis = -1 if class_dim is None else class_dim
        separate = ((axis, self.columns),) if self.columns > 1 else ()
        return self._replace(class_dim=class_dim, separate=separate)

    @property
    def class_axis(self) -> int:
        """That of the probabilities."""
        return -1 if self.class_dim is None else self.class_dim

    def along_columns(self, fitted: Tensor, output: Tensor) -> tuple[Tensor, ...]:
        """The rows of `fitted`, of (numbers, columns), shaped to broadcast against `output`."""
        shape = [1] * output.dim()
        for axis, size in self.separate:
            if not -output.dim() <= axis < output.dim() or output.shape[axis] != size:
                raise ValueError(
                    f"the predictor was fitted to {size} outputs along axis {axis}, but this one "
                    f"has shape {tuple(output.shape)}. Fit it on batches of several sizes, so that "
                    "the axis is pooled"
                )
            shape[axis] = size
        return fitted.view(len(fitted), *shape).unbind()


def matched(output: Any, kinds: list[TargetKind]) -> list[Any]:
    """By name where `vp.conformal` has found names, and otherwise in order."""
    names: list[Any] = [kind.output or kind.key for kind in kinds]
    if isinstance(output, Mapping) and all([name in output for name in names]):  # noqa: C419
        return [output[name] for name in names]
    if kinds[0].output is not None:
        return [getattr(output, name) for name in names]
    floats = [y for y in leaves(output) if y.is_floating_point()]
    found = logits_in(output) if len(kinds) == 1 else floats
    if len(found) != len(kinds):
        raise ValueError(
            f"the model has {len(found)} floating-point outputs, but a batch has {len(kinds)} "
            "tensors of targets. Give one for each output, or choose outputs with "
            "vp.convert(net, outputs=...)"
        )
    return found


def _probabilities(logits: Any, kind: TargetKind) -> Any:
    dim = kind.class_axis
    logits = logits.unsqueeze(-1) if kind.class_dim is None else logits
    if logits.shape[dim] == 1:  # one logit z is the two classes (0, z)
        logits = torch.cat([torch.zeros_like(logits), logits], dim)
    return class_probabilities(logits, dim)


class OutputPicker:
    """A converted model's `outputs` function: probabilities for classes, or else the output."""

    def __init__(self, select: Callable[[Any], Any] | None, kinds: list[TargetKind]) -> None:
        self.select, self.kinds = select, kinds

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.select = state["select"]
        self.kinds = [kind.migrated(state.get("class_dim")) for kind in state["kinds"]]

    def __call__(self, output: Any) -> list[Any]:
        output = settled(output if self.select is None else self.select(output))
        pairs = zip(matched(output, self.kinds), self.kinds, strict=True)
        return [_probabilities(y, kind) if kind.is_class else y for y, kind in pairs]
