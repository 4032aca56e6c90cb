"""Undoing a private copy's in-place writes to the tensors that it shares with the user."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._compat import has_storage
from ..._rules import is_plain, leaves, map_leaves


class SavedTensor(NamedTuple):
    """A shared tensor as it was before a write."""

    tensor: Tensor
    data: Tensor  # its memory, which `tensor.data = ...` would replace
    values: Tensor


class WriteGuard:
    """Saves a shared tensor just before the first write to it, and puts it back after the call.

    The shared tensors are `tensors`, and those within `inputs`.
    """

    def __init__(self, tensors: Sequence[Tensor], inputs: Any = ()) -> None:
        self.tensors, self.inputs = tensors, inputs
        self.by_storage: dict[int, list[Tensor]] | None = None  # made at the first write
        self.saved: list[SavedTensor] = []

    def before_write(self, tensor: Tensor) -> None:
        if not has_storage(tensor) or not tensor.numel():
            return
        if self.by_storage is None:
            self.by_storage = {}
            for shared in filter(has_storage, [*self.tensors, *leaves(self.inputs)]):
                self.by_storage.setdefault(shared.untyped_storage().data_ptr(), []).append(shared)
        for shared in self.by_storage.pop(tensor.untyped_storage().data_ptr(), ()):
            self.saved.append(SavedTensor(shared, shared.data, shared.detach().clone()))

    def detached(self, output: Any) -> Any:
        """The output with its own memory, so that `restore` cannot change it."""
        return (
            map_leaves(lambda y: y.clone() if is_plain(y) else y, output) if self.saved else output
        )

    def restore(self) -> None:
        for tensor, data, values in reversed(self.saved):
            with torch.inference_mode(data.is_inference()):
                tensor.data = data.copy_(values)
        self.by_storage, self.saved = None, []
