"""How ρ reaches a kernel: as a number where it can be read, else from device memory.

A CUDA graph freezes numbers. So a host tensor that holds a ρ has a copy on each GPU where it has
been used, which graphs read, and which follows an assignment to the layer or table that owns it.
"""

import weakref

import torch
from torch import Tensor

from .._compat import is_capturing
from .._formulas.affine import Rho


class _Copy:
    def __init__(self, value: float, like: Tensor) -> None:
        with torch.inference_mode(False):
            self.tensor = like.new_full((), value, dtype=torch.float32)
        self.value, self.device = value, like.get_device()

    def update(self, value: float) -> None:
        if value != self.value:
            self.tensor.fill_(value)
            self.value = value


_copies: dict[int, list[_Copy]] = {}  # by the host tensor's id


def _copies_of(host: Tensor) -> list[_Copy]:
    if id(host) not in _copies:
        weakref.finalize(host, _copies.pop, id(host), None)
    return _copies.setdefault(id(host), [])


def for_graphs(host: Tensor, value: float, like: Tensor) -> Rho:
    """The value of a host tensor; during capture, its copy on the GPU that `like` is on."""
    copies, device = _copies_of(host), like.get_device()
    here = [copy for copy in copies if copy.device == device]
    if is_capturing(like):
        if not here or here[0].value != value:
            raise RuntimeError("run the model once with this rho before capturing a CUDA graph")
        return here[0].tensor
    if not here:
        copies.append(_Copy(value, like))
    for copy in copies:
        copy.update(value)
    return value


def hand_over(old: Tensor | None, new: Tensor) -> Tensor:
    """`new` takes the place of `old`, in captured graphs too."""
    if id(old) in _copies and new.is_cpu:
        moved = _copies.pop(id(old))
        for copy in moved:
            copy.update(new.item())
        _copies_of(new).extend(moved)
    return new


def rho_tensor(rho: Rho) -> Tensor:
    return (
        rho if isinstance(rho, Tensor) else torch.full((), rho, dtype=torch.float64, device="cpu")
    )


def kernel_rho(rho: Tensor, like: Tensor) -> Rho:
    """Under torch.compile this is the first place where a value on the host can be checked."""
    if like.is_cuda and rho.device == like.device:
        return rho.detach().float()
    value = float(rho.detach())
    if not 0 <= value <= 1:
        raise ValueError(f"rho must be in [0, 1], got {value}")
    return value
