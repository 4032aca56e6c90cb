"""Which backend serves which op, device and dtype."""

import contextlib
import functools
import importlib.util
import os
import threading
import warnings
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._backends import native
from .._backends.kernels import Kernels


class Support(NamedTuple):
    device: str
    ops: tuple[str, ...]
    automatic: bool  # chosen without being asked for


_INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
_FUSED_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
_PLAIN_TENSORS = (Tensor, torch.nn.Parameter)
_CORE = ("activation", "linear", "recurrent")
SUPPORT = {
    "cpu": Support("cpu", (*_CORE, "gaussian_linear", "max_pool"), True),
    "triton": Support(
        "cpu" if _INTERPRETED else "cuda", (*_CORE, "gaussian_linear"), not _INTERPRETED
    ),
    # Becomes automatic only at sizes where it has been measured to beat Triton on a GPU.
    "cuda": Support("cuda", _CORE, False),
}
# Ops that are plain torch, without complaint, on a forced backend that has no kernel for them.
_OPTIONAL_OPS = ("max_pool",)


class _Choice(threading.local):
    def __init__(self) -> None:
        self.forced: str | None = None


_choice = _Choice()


@functools.cache
def why_missing(name: str) -> str | None:
    if name == "reference":
        return None
    if name == "triton":
        if importlib.util.find_spec("triton") is None:
            return "Triton is not installed"
    elif native.extension is None:
        return f"the C++ extension is not built ({native.import_error})"
    elif name == "cuda" and native.extension.cuda is None:
        return "the extension was built without nvcc"
    if SUPPORT[name].device == "cuda":
        if not torch.cuda.is_available() or torch.version.cuda is None:
            return "torch sees no NVIDIA GPU"
        if torch.cuda.get_device_capability() < (8, 0):
            return "the GPU is older than compute capability 8.0"
    return None


def available_backends() -> list[str]:
    """The backends that can run here. `vpkernels info` says why any other cannot."""
    return [name for name in ("reference", *SUPPORT) if why_missing(name) is None]


@contextlib.contextmanager
def backend(name: str) -> Iterator[None]:
    """Force "reference", "cpu", "triton" or "cuda" for the calls that this thread makes."""
    if name != "reference" and name not in SUPPORT:
        raise ValueError(f"backend must be one of {['reference', *SUPPORT]}, got {name!r}")
    if reason := _why_missing_traced(name):
        raise RuntimeError(f"the {name} backend is not available: {reason}")
    previous, _choice.forced = _choice.forced, name
    try:
        yield
    finally:
        _choice.forced = previous


@torch.compiler.assume_constant_result
def _why_missing_traced(name: str) -> str | None:
    return why_missing(name)


@functools.cache
def _automatic(device: str) -> str:
    for name, support in SUPPORT.items():
        if support.automatic and support.device == device:
            reason = why_missing(name)
            if reason is None:
                return name
            warnings.warn(f"vpkernels runs on its slower reference: {reason}", stacklevel=1)
    return "reference"


@torch.compiler.assume_constant_result
def automatic(device: str) -> str:
    return _automatic(device)


def is_transformed() -> bool:
    """Whether something is recording or transforming torch calls in a way no kernel supports."""
    return (
        torch._C._are_functorch_transforms_active()
        or torch.autograd.forward_ad._current_level >= 0
        or (
            torch.onnx.is_in_onnx_export()
            if torch.compiler.is_compiling()
            else torch._C._is_tracing()
        )
    )


def choose(op: str, like: Tensor) -> str:
    forced = _choice.forced
    device = "cpu" if like.is_cpu else like.device.type
    if forced is None:
        name = automatic(device)
        if name == "reference" or like.dtype not in _FUSED_DTYPES or is_transformed():
            return "reference"
        return name if op in SUPPORT[name].ops else "reference"
    if forced == "reference" or (op in _OPTIONAL_OPS and op not in SUPPORT[forced].ops):
        return "reference"
    if op not in SUPPORT[forced].ops:
        raise RuntimeError(f"the {forced} backend has no {op} kernel")
    if device != SUPPORT[forced].device:
        raise RuntimeError(
            f"the {forced} backend takes tensors on {SUPPORT[forced].device}, got {like.device}"
        )
    if like.dtype not in _FUSED_DTYPES:
        raise RuntimeError(f"the {forced} backend has no kernels for {like.dtype}")
    if is_transformed():
        raise RuntimeError(
            f"the {forced} backend cannot run under torch.func, tracing or ONNX export"
        )
    return forced


def _load(name: str) -> Kernels:
    if name == "triton":
        from .._backends.triton.launch import TritonKernels

        return TritonKernels()
    if name == "cuda":
        return native.CudaKernels(native.extension.cuda)
    return native.CpuKernels(native.extension.instruction_sets[instruction_set()])


loaded: dict[str, Kernels] = {}


def kernels(name: str) -> Kernels:
    if name not in loaded:
        if reason := why_missing(name):  # an exported program names the backend it was made for
            raise RuntimeError(f"the {name} backend is not available: {reason}")
        loaded[name] = _load(name)
    return loaded[name]


def instruction_set() -> str:
    """The widest SIMD build that this processor runs."""
    return str(list(native.extension.instruction_sets)[-1])


def is_direct(*values: Any) -> bool:
    """Whether a kernel may be called without the dispatcher, which costs more than a small op."""
    if torch.compiler.is_compiling() or torch._C._len_torch_dispatch_stack():
        return False
    recording = torch.is_grad_enabled()
    for value in values:
        if type(value) in _PLAIN_TENSORS:
            if (recording and value.requires_grad) or value.is_neg():
                return False
        elif value is not None and type(value) is not float:
            return False
    return True
