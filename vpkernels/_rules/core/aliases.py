"""Views and in-place writes, over payloads that never change.

Aliases share a Memory: the values that were written to it, and for each element the position in
them that it now comes from. A write costs what its own size does, and the last one wins.
"""

import bisect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..._compat import base_of, is_alias, is_capturing
from .method import Method
from .value import Uncertain, is_plain

Replay = Callable[[Tensor], Tensor]


def shares_memory(a: Tensor, b: Tensor) -> bool:
    return base_of(a) is base_of(b) if torch.compiler.is_compiling() else is_alias(a, b)


def _frozen(method: Method, value: Any) -> Any:
    """The value as it is now, whatever is written to it later."""
    if is_plain(value):
        return method.move(torch.clone, value)
    return Uncertain(value.payload(method), value.like)


def _gather(positions: Tensor) -> Callable[..., Tensor]:
    def gather(*pieces: Tensor) -> Tensor:
        flat = [piece.reshape(-1) for piece in pieces]
        joined = flat[0] if len(flat) == 1 else torch.cat(flat)
        return joined.index_select(0, positions.reshape(-1)).view(positions.shape)

    return gather


class Memory:
    """What a tensor and its views have in common."""

    def __init__(self, root: Any, like: Tensor) -> None:
        self.like, self.writes = like, 0
        self.pieces, self.starts = [root], [0, like.numel()]
        self.origins: Tensor | None = None  # None: the one piece is the root as it stands

    def _origins(self, method: Method) -> Tensor:
        if self.origins is None:  # with the root's strides, so that its views are views here too
            self.pieces[0] = method.move(lambda root: root.reshape(-1), self.pieces[0])
            positions = torch.arange(self.like.numel(), device=self.like.device)
            self.origins = torch.empty_like(self.like, dtype=torch.int64)
            self.origins.copy_(positions.view(self.like.shape))
        return self.origins

    def _replace(self, root: Any) -> None:
        self.pieces, self.starts, self.origins = [root], [0, self.like.numel()], None

    def write(self, method: Method, piece: Any, replay: Replay | None, index: Any) -> None:
        self.writes += 1
        if replay is None and index is None:
            return self._replace(piece)
        start, origins = self.starts[-1], self._origins(method)
        positions = torch.arange(start, start + piece.numel(), device=origins.device)
        target = origins if replay is None else replay(origins)
        target[... if index is None else index[0]] = positions.view(piece.shape)
        self.pieces.append(piece)
        self.starts.append(start + piece.numel())

    def read(self, method: Method, replay: Replay | None) -> Any:
        if replay is None:
            if self.origins is not None:
                self._replace(method.move(_gather(self.origins.clone()), *self.pieces))
            return self.pieces[0].payload(method)
        positions, first, last = replay(self._origins(method)), 0, len(self.pieces)
        can_look = not (torch.compiler.is_compiling() or is_capturing(positions))
        if last > 1 and positions.numel() and can_look:  # a step of a loop reads few pieces
            first, last = (bisect.bisect(self.starts, int(end)) for end in positions.aminmax())
            first -= 1
        gather = _gather(positions - self.starts[first])
        return method.move(gather, *self.pieces[first:last]).payload(method)


def link(method: Method, view: Uncertain, parent: Uncertain, replay: Replay) -> None:
    """`replay` makes the view from a plain tensor in the parent's place."""
    if parent.memory is None:
        parent.memory = Memory(_frozen(method, parent), parent.like)
    outer = parent.replay
    view.memory, view.seen = parent.memory, parent.memory.writes
    view.replay = replay if outer is None else lambda root: replay(outer(root))


def assign(method: Method, target: Uncertain, value: Any, index: Any = None) -> None:
    """`index` is None, or a tuple that holds the index. Without one, `value` has target's shape."""
    target.function = getattr(value, "function", None) if index is None else None
    value = _frozen(method, value)
    if target.memory is None and index is not None:
        target.memory = Memory(_frozen(method, target), target.like)
    if target.memory is not None:
        target.memory.write(method, value, target.replay, index)
    if index is None:
        target.raw_payload = value.raw_payload
        target.seen = 0 if target.memory is None else target.memory.writes
        if target.memory is None and value.like.stride() == target.like.stride():
            target.like = value.like  # which frees the old one


class Overlay:
    """The plain tensors that stand for uncertain values: Gaussian parameters, and those that one
    was written into. The tensors themselves are left as they are."""

    def __init__(self, is_eager: bool) -> None:
        self.is_eager, self.is_empty = is_eager, True  # a tracer has no storages and no ids
        self.by_storage: dict[Any, Memory] = {}
        self.pairs: list[tuple[Tensor, Uncertain]] = []
        self.by_identity: dict[int, Uncertain] = {}

    def add(self, tensor: Tensor, value: Uncertain) -> Uncertain:
        self.pairs.append((tensor, value))
        self.is_empty = False
        if self.is_eager:
            self.by_identity[id(tensor)] = value
        return value

    def _member(self, method: Method, tensor: Tensor, memory: Memory) -> Uncertain:
        member, root = method.context.value(None, tensor), memory.like
        if tensor.dtype != root.dtype:
            raise method.context.error("reinterprets the bits of an uncertain value")
        geometry = tensor.shape, tensor.stride(), tensor.storage_offset()
        if geometry != (root.shape, root.stride(), 0):
            member.replay = lambda origins: origins.as_strided(*geometry)
        member.memory, member.seen = memory, -1
        return self.add(tensor, member)

    def promote(self, method: Method, tensor: Tensor) -> Uncertain:
        """Before the first uncertain write."""
        if not self.is_eager:
            member = method.context.value(None, tensor)
            member.memory, member.seen = Memory(_frozen(method, tensor), tensor), -1
            return self.add(tensor, member)
        storage = tensor.untyped_storage()
        size = storage.nbytes() // tensor.element_size()
        is_whole = tensor.is_contiguous() and tensor.numel() == size
        root = _frozen(method, tensor if is_whole else tensor.as_strided((size,), (1,), 0))
        memory = Memory(root, root.like)
        self.by_storage[storage] = memory
        return self._member(method, tensor, memory)

    def find(self, method: Method, tensor: Any) -> Any:
        if not is_plain(tensor) or tensor.layout != torch.strided:
            return tensor
        if not self.is_eager:
            return self._find_while_tracing(method, tensor)
        if id(tensor) in self.by_identity:
            return self.by_identity[id(tensor)]
        memory = self.by_storage.get(tensor.untyped_storage())
        return tensor if memory is None else self._member(method, tensor, memory)

    def _find_while_tracing(self, method: Method, tensor: Tensor) -> Any:
        overlaps = False
        for known, value in self.pairs:
            if known is tensor:
                return value
            overlaps = overlaps or shares_memory(known, tensor)
        if overlaps:
            raise method.context.error(
                "uses a tensor after an uncertain value was written in place through another view "
                "of it, which only eager mode follows. Write to the tensor itself, as in "
                "buffer[:, t] = h, or use torch.stack"
            )
        return tensor
