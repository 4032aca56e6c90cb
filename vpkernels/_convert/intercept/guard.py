"""Keeps a private copy's in-place writes from the tensors that it shares with the user's model."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from ..._compat import has_storage
from .structure import map_leaves
from .value import is_plain

Place = tuple[Any, Any]
"""A dict or list of a private module, and a key in it."""


def _places(holder: Any) -> Iterator[Place]:
    for key, value in holder.items() if isinstance(holder, dict) else enumerate(holder):
        if is_plain(value) and has_storage(value):
            yield holder, key
        elif isinstance(value, dict | list) and value:
            yield from _places(value)


def holds(holder: Any, key: Any, tensor: Tensor) -> bool:
    return (
        key in (holder if isinstance(holder, dict) else range(len(holder)))
        and holder[key] is tensor
    )


def shared_state(root: nn.Module) -> list[tuple[Place, Tensor]]:
    """The tensors of a fresh private copy, all of which are the user's."""
    places = [place for module in root.modules() for place in _places(module.__dict__)]
    return [((holder, key), holder[key]) for holder, key in places]


class Guard:
    def __init__(self, state: list[tuple[Place, Tensor]]) -> None:
        self.state = state
        self.by_storage: dict[int, list[tuple[Place, Tensor]]] | None = None  # at the first write
        self.saved: list[tuple[Place, Tensor, Tensor, Tensor]] = []

    def before_write(self, tensor: Tensor) -> None:
        if not has_storage(tensor) or not tensor.numel():
            return
        if self.by_storage is None:
            self.by_storage = {}
            for entry in self.state:
                self.by_storage.setdefault(entry[1].untyped_storage().data_ptr(), []).append(entry)
        for place, owned in self.by_storage.pop(tensor.untyped_storage().data_ptr(), ()):
            self.saved.append((place, owned, owned.data, owned.detach().clone()))

    def detached(self, output: Any) -> Any:
        """`restore` must not change an output that is such a tensor."""
        return (
            map_leaves(lambda y: y.clone() if is_plain(y) else y, output) if self.saved else output
        )

    def restore(self, keeps_parameters: bool = False) -> None:
        """The copy keeps what it wrote, except to parameters: the user may go on training those."""
        private: dict[int, Tensor] = {}
        for (holder, key), owned, _, _ in self.saved:
            is_parameter = isinstance(owned, nn.Parameter)
            if holds(holder, key, owned) and (keeps_parameters or not is_parameter):
                with torch.inference_mode(False):
                    kept = owned.detach().clone()
                    kept = nn.Parameter(kept, False) if is_parameter else kept
                holder[key] = private.setdefault(id(owned), kept)
        for _, owned, data, values in reversed(self.saved):
            with torch.inference_mode(data.is_inference()):
                owned.data = data.copy_(values)
        self.by_storage, self.saved = None, []
