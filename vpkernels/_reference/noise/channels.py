"""Which axis of a value holds the channels of the layer that made it."""

from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from ..._compat import has_storage, is_alias
from ..._rules import leaves

_SQUEEZED = 0  # in place of an axis: the layer had one channel, which now has no axis
_CHANNELS_LAST = {"linear", "embedding", "layer_norm", "rms_norm", "addmm", "matmul", "bmm"}


def _followed(x: Tensor, axis: int, result: Tensor) -> int | None:
    """Where the channels of x are in the result of a call on it."""
    if axis == _SQUEEZED:
        return axis if result.shape == x.shape else None
    size, axes = x.shape[axis], range(-1, -result.dim() - 1, -1)
    if has_storage(x) and has_storage(result) and is_alias(x, result):
        same = (a for a in axes if (result.shape[a], result.stride(a)) == (size, x.stride(axis)))
        return next(same, _SQUEEZED if size == 1 else None)
    if result.dim() == x.dim():
        return axis if result.shape[axis] > 1 or size == 1 else None
    places = axis, axis + x.dim() - result.dim()  # as far from the end, or from the start
    return next((a for a in places if a in axes[:-1] and result.shape[a] == size), None)


def _is_dense(value: object) -> bool:
    return type(value) is Tensor and value.layout == torch.strided and not value.is_nested


class ChannelTracker:
    """Follows the channels of each layer's result through the calls that keep or move them."""

    def __init__(self) -> None:
        self.axes = WeakTensorKeyDictionary()  # counted from the end

    def call(self, func: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
        """A handler for a `FunctionHook`."""
        result = func(*args, **kwargs)
        self.note(getattr(func, "__name__", ""), args, result)
        return result

    def note(self, name: str, args: tuple, result: Any) -> None:
        if _is_dense(result):
            axis = self._axis_of_result(name, args, result)
            if axis is not None and result.dim() >= -axis:
                self.axes[result] = axis

    def _axis_of_result(self, name: str, args: tuple, result: Tensor) -> int | None:
        if name in _CHANNELS_LAST:
            return -1
        if name.startswith("conv") and len(args) > 1 and isinstance(args[1], Tensor):
            return 1 - args[1].dim()
        if name == "softmax" and result.dim() > 3:  # the weights of attention: its heads
            return -3
        for x in filter(_is_dense, leaves(args)):
            if (axis := self.axes.get(x)) is not None and x.dim() >= -axis:
                return _followed(x, axis, result)
        return None

    def known_axis(self, x: Tensor) -> int | None:
        return self.axes.get(x)

    def axis_of(self, x: Tensor) -> int:
        """A value that no layer has made is taken to be laid out as torch's layers expect."""
        return self.axes.get(x) or (1 - x.dim() if x.dim() > 3 else -1)
