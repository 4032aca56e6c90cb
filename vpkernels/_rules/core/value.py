"""The tensor-like value that a user's forward sees in place of an uncertain tensor.

It is not Moments, because user code calls `x.mean(dim)` and unpacks `q, k, v = x`. In eager mode it
is a Tensor without storage, since libraries branch on `isinstance`; torch.compile and torch.export
would reject that, and get the bare class. A payload is never written to: aliases.py rebinds it.
"""

import enum
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from ..._compat import storageless
from ..._formulas.affine import is_autocast, without_autocast
from .scope import active


class Role(enum.Enum):
    """What a value is known to be, where that changes what may be done with it."""

    EXPONENTIAL = enum.auto()
    WEIGHTS = enum.auto()  # the result of a softmax
    MASK = enum.auto()  # 0 or 1
    UNIFORM = enum.auto()  # it has no payload, and may only be compared with a threshold
    INDEX = enum.auto()  # of the largest of uncertain values: it has no payload, and no use


OUTLIVED = (
    "an uncertain value has outlived the call of the converted model that made it; "
    "return it in a tuple, list, dict or dataclass to get its Moments"
)


def _dispatch(func: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
    if active.run is None:
        raise RuntimeError(OUTLIVED)
    return active.run.call(func, args, kwargs)


class Deferred:
    """A payload that is computed when it is first read, in the modes in which it was made."""

    def __init__(self, like: Tensor) -> None:
        self._like, self.records = like, torch.is_grad_enabled()
        self.result: Uncertain | None = None

    def like(self) -> Tensor:
        return self._like

    def compute(self) -> "Uncertain":
        raise NotImplementedError

    def has_same_modes(self) -> bool:
        return torch.is_grad_enabled() == self.records and not is_autocast(self._like)

    def computed(self) -> "Uncertain":
        if self.result is None and self.has_same_modes():
            self.result = self.compute()
        elif self.result is None:
            with torch.set_grad_enabled(self.records), without_autocast(self._like):
                self.result = self.compute()
        return self.result


class Uncertain:
    """A tensor that depends on noise. Only the method of the run can open its payload."""

    maker: Any = None  # that method
    function: Any = None  # what it is of another value, as the forward method records it
    requires_grad, grad, grad_fn, _base = False, None, None, None

    def __init__(self, payload: Any, like: Tensor) -> None:
        """`like` has the shape, dtype, device and strides of the tensor that this stands for."""
        self.raw_payload, self.like = payload, like  # which may be stale, or not yet computed
        self.role: Role | None = None
        self.memory: Any = None  # shared with its aliases, once it has any
        self.replay: Callable[[Tensor], Tensor] | None = None  # from the memory's root to this view
        self.seen = 0  # the memory's count of writes when the payload was read

    def is_stale(self) -> bool:
        return self.memory is not None and self.memory.writes != self.seen

    def held(self) -> Tensor | None:
        """The payload's tensor: an op that makes a view of this value makes a view of that."""
        return None if self.raw_payload is None or self.is_stale() else self.raw_payload.like()

    def payload(self, method: Any) -> Any:
        if self.is_stale():
            self.raw_payload, self.seen = self.memory.read(method, self.replay), self.memory.writes
            self.role, self.function = None if self.role is Role.MASK else self.role, None
        if isinstance(self.raw_payload, Deferred):
            result = self.raw_payload.computed()
            self.raw_payload, self.like = result.raw_payload, result.like
        return self.raw_payload

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        return _dispatch(func, args, kwargs or {})

    def __len__(self) -> int:
        return len(self.like)

    def __iter__(self) -> Iterator[Any]:
        return iter(_dispatch(torch.unbind, (self,), {}))

    def __repr__(self) -> str:
        return f"<uncertain tensor of shape {tuple(self.like.shape)}>"

    def __format__(self, specification: str) -> str:
        return repr(self)

    def __deepcopy__(self, memo: dict) -> Any:
        return _dispatch(torch.clone, (self,), {})

    __hash__ = object.__hash__


def REBIND(value: Any, other: Any) -> None:
    """Stands for `value.data = other`."""


def OUT_OF_SIGHT(op: Any) -> None:
    """Stands for an op that was reached from TorchScript or compiled code."""


_SAME_VALUE = (torch.ops.aten.alias.default, torch.ops.aten.detach.default)


class UncertainTensor(Uncertain, Tensor):  # type: ignore[misc]
    """The same for eager mode, where it passes `isinstance(value, torch.Tensor)`."""

    @staticmethod
    def __new__(cls: Any, payload: Any, like: Tensor) -> Any:
        self: Any = storageless(cls, like)
        Uncertain.__init__(self, payload, like)
        return self

    def __init__(self, *arguments: Any) -> None:
        """`torch.Tensor(value)` calls this again, on a view that is complete."""

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        # An autograd.Function that returns its input takes a view of it, below every Python hook.
        is_whole = func is torch.ops.aten.view.default and tuple(args[1]) == args[0].like.shape
        if is_whole or func in _SAME_VALUE:
            return _dispatch(Tensor.view_as, (args[0], args[0].like), {})
        return _dispatch(OUT_OF_SIGHT, (func,), {})


def is_plain(value: Any) -> bool:
    return isinstance(value, Tensor) and not isinstance(value, Uncertain)


def like_of(value: Any) -> Any:
    return value.like if isinstance(value, Uncertain) else value


def _method(func: Any, reflected: bool = False) -> Callable[..., Any]:
    def method(self: Uncertain, *args: Any, **kwargs: Any) -> Any:
        return _dispatch(func, (args[0], self) if reflected else (self, *args), kwargs)

    return method


def _attribute(name: str) -> property:
    return property(lambda self: getattr(self.like, name))


DERIVED = {
    "T": lambda x: x.permute(*reversed(range(x.ndim))),
    "mT": lambda x: x.transpose(-1, -2),
    "H": lambda x: x.T.conj(),
    "mH": lambda x: x.mT.conj(),
    "data": lambda x: x.detach(),
    "real": lambda x: _dispatch(torch.real, (x,), {}),
    "imag": lambda x: _dispatch(torch.imag, (x,), {}),
}
"""The attributes that are tensors."""


def _install_tensor_interface() -> None:
    special = "getitem setitem bool float int index array eq ne lt le gt ge abs mod floordiv invert"
    for name in [*(n for n in dir(Tensor) if n[0] != "_"), *(f"__{n}__" for n in special.split())]:
        if callable(getattr(Tensor, name)):
            setattr(Uncertain, name, _method(getattr(Tensor, name)))
        elif name in DERIVED:
            setattr(Uncertain, name, property(DERIVED[name], _method(REBIND)))
        elif not hasattr(Uncertain, name):
            setattr(Uncertain, name, _attribute(name))
    for symbol in ("add", "sub", "mul", "truediv", "matmul", "pow"):
        name = symbol.removeprefix("true")
        setattr(Uncertain, f"__{symbol}__", _method(getattr(torch, name)))
        setattr(Uncertain, f"__r{symbol}__", _method(getattr(torch, name), reflected=True))
        if name != "matmul":
            setattr(Uncertain, f"__i{symbol}__", _method(getattr(Tensor, name + "_")))
    setattr(Uncertain, "__neg__", _method(torch.neg))  # noqa: B010


_install_tensor_interface()
