"""The tensor-like value that a user's forward sees in place of an uncertain tensor.

It is not Moments, because user code calls `x.mean(dim)` and unpacks `q, k, v = x`, and not a Tensor
subclass, which torch.compile and torch.export would reject. Its tensors are never written to once
they have been read: an in-place op rebinds the value, and views are kept in step by replaying them.
"""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .. import functional as vf
from .._moments import Moments, widen
from .scope import active

Replay = Callable[[Tensor], Tensor]


def shares_memory(a: Tensor, b: Tensor) -> bool:
    if torch.compiler.is_compiling():
        return (a if a._base is None else a._base) is (b if b._base is None else b._base)
    # Inference mode does not record `_base`.
    return torch._C._is_alias_of(a, b)  # type: ignore[attr-defined]


class View(NamedTuple):
    parent: "Uncertain"
    replay: Replay
    seen: Moments  # the parent's moments when the view was last brought up to date


def _dispatch(func: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
    if active.run is None:
        raise RuntimeError(
            "an uncertain value has outlived the call of the converted model that made it; "
            "return it in a tuple, list, dict or dataclass to get its Moments"
        )
    return active.run.call(func, args, kwargs)


class Uncertain:
    def __init__(self, source: Any, dropout: float = 0.0) -> None:
        """Dropout of `source` stays pending, so that a linear layer can fuse it."""
        self.source, self.pending_dropout = source, dropout
        self.view_of: View | None = None
        self.is_unread = False  # then its tensors may be written to

    @property
    def moments(self) -> Moments:
        if self.view_of is not None:
            parent, replay, seen = self.view_of
            current = parent.moments
            if current is not seen:
                self.source, self.view_of = current.rearrange(replay), View(parent, replay, current)
        if self.pending_dropout:
            self.source, self.pending_dropout = vf.dropout(self.source, self.pending_dropout), 0.0
        self.is_unread = False
        return self.source

    @property
    def like(self) -> Tensor:
        """A tensor with this value's shape, dtype and device."""
        return self.source.mean if isinstance(self.source, Moments) else self.source

    def assign(self, new: "Uncertain") -> None:
        if self.view_of is None:
            self.source, self.pending_dropout = new.source, new.pending_dropout
            self.is_unread = new.is_unread
            return
        parent, replay, _ = self.view_of
        old = parent.moments
        positions = torch.arange(old.mean.numel(), device=old.mean.device).view(old.shape)
        index = (replay(positions).flatten(),)
        mean, var = (
            whole.flatten().index_put(index, part.flatten()).view(old.shape)
            for whole, part in zip(old, new.moments, strict=True)
        )
        parent.assign(Uncertain(Moments(mean, var)))

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        return _dispatch(func, args, kwargs or {})

    def __len__(self) -> int:
        return len(self.like)

    def __iter__(self) -> Iterator[Any]:
        return iter(_dispatch(torch.unbind, (self,), {}))

    def __repr__(self) -> str:
        return f"<uncertain tensor of shape {tuple(self.like.shape)}>"

    __hash__ = object.__hash__


class UncertainParameter(Uncertain):
    """A Gaussian weight or bias. It reads the module anew each time, so it never goes stale."""

    def __init__(self, module: nn.Module, name: str, var: Tensor | None) -> None:
        """Without `var` the module is a Gaussian layer and has the variance itself."""
        self.module, self.name, self.given_var = module, name, var
        self.pending_dropout, self.view_of, self.is_unread = 0.0, None, False

    @property
    def like(self) -> Tensor:
        return self.module._parameters[self.name]  # type: ignore[return-value]

    @property
    def moments(self) -> Moments:
        if self.given_var is None:
            return Moments(self.like, getattr(self.module, self.name + "_var"))
        return Moments(self.like, self.given_var.to(widen(self.like.new_empty(0))))

    def assign(self, new: Uncertain) -> None:
        raise RuntimeError(f"the model writes to its uncertain parameter {self.name!r}")


def _method(func: Any, reflected: bool = False) -> Callable[..., Any]:
    def method(self: Uncertain, *args: Any, **kwargs: Any) -> Any:
        return _dispatch(func, (args[0], self) if reflected else (self, *args), kwargs)

    return method


def _attribute(name: str) -> property:
    return property(lambda self: getattr(self.like, name))


def _install_tensor_interface() -> None:
    special = "getitem setitem bool float int index array eq ne lt le gt ge abs mod floordiv"
    names = [name for name in dir(Tensor) if not name.startswith("_")]
    for name in [*names, *(f"__{name}__" for name in special.split())]:
        if callable(getattr(Tensor, name)):
            setattr(Uncertain, name, _method(getattr(Tensor, name)))
    binary = {
        "add": "add",
        "sub": "sub",
        "mul": "mul",
        "truediv": "div",
        "matmul": "matmul",
        "pow": "pow",
    }
    for symbol, name in binary.items():
        setattr(Uncertain, f"__{symbol}__", _method(getattr(torch, name)))
        setattr(Uncertain, f"__r{symbol}__", _method(getattr(torch, name), reflected=True))
        if name != "matmul":
            setattr(Uncertain, f"__i{symbol}__", _method(getattr(Tensor, name + "_")))
    attributes = (
        "shape dtype device ndim layout requires_grad is_cuda is_cpu is_meta is_nested is_sparse"
    )
    for name in attributes.split():
        setattr(Uncertain, name, _attribute(name))
    extras = {
        "__neg__": _method(torch.neg),
        "T": property(lambda x: x.permute(*reversed(range(x.ndim)))),
        "mT": property(lambda x: x.transpose(-1, -2)),
        "data": property(lambda x: x.detach()),
    }
    for name, member in extras.items():
        setattr(Uncertain, name, member)


_install_tensor_interface()
