"""Which backend serves which device and dtype."""

import contextlib
import functools
import importlib.util
import os
import threading
import warnings
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from .._backends import native
from .._backends.backend import Backend
from .._backends.problems import ActivationProblem
from .._backends.processor import this_processor
from .._backends.race import RacingBackend
from .._backends.trials import Trial
from .._compat import checkpoint_frame, has_dispatch_mode, is_exporting, is_transformed
from .._options import EXACT, RELU, Activation

_INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
_FUSED_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
_PLAIN_TENSORS = (Tensor, torch.nn.Parameter)
DEVICES = {"cpu": "cpu", "triton": "cpu" if _INTERPRETED else "cuda", "cuda": "cuda"}
"""Where each backend's tensors are."""
RACE = "race"
"""The default on a GPU: that device's backends together. Each backend's `routes` go by size."""


class _Choice(threading.local):
    def __init__(self) -> None:
        self.forced: str | None = None
        self.frame: Any = None  # the checkpoint within which it was forced


_choice = _Choice()


@functools.cache
def why_missing(name: str) -> str | None:
    if name == "reference":
        return None
    if name == "triton":
        if importlib.util.find_spec("triton") is None:
            return "Triton is not installed"
    elif name != RACE and native.extension is None:
        return f"the C++ extension is not built ({native.import_error})"
    elif name == "cuda" and native.extension.cuda is None:
        return "the extension was built without nvcc"
    needs_gpu = name == RACE or DEVICES[name] == "cuda"
    if needs_gpu and (not torch.cuda.is_available() or torch.version.cuda is None):
        return "torch sees no NVIDIA GPU"
    return None


@functools.cache
def _why_broken(name: str, device: torch.device) -> str | None:
    try:
        x = torch.empty(64, dtype=torch.float32, device=device)
        problem = ActivationProblem(64, Activation(RELU, EXACT, 0.0), x, x, None, None, x, x)
        Trial(problem).check(load(name).solve)
    except Exception as error:
        return f"its self-check fails on {device} ({type(error).__name__}: {str(error).strip()})"
    return None


def why_unusable(name: str) -> str | None:
    """Also tries a kernel: the GPU or its driver may be too old, or Triton lack a compiler."""
    if (reason := why_missing(name)) or DEVICES.get(name) != "cuda":
        return reason
    return _why_broken(name, torch.device("cuda", torch.cuda.current_device()))


def available_backends() -> list[str]:
    """The backends that can run here. `vpkernels info` says why any other cannot."""
    return [name for name in ("reference", *DEVICES) if why_unusable(name) is None]


@contextlib.contextmanager
def backend(name: str) -> Iterator[None]:
    """Force the backend `name` on this thread's calls: "reference", "cpu", "triton" or "cuda"."""
    if name != "reference" and name not in DEVICES:
        raise ValueError(f"backend must be one of {['reference', *DEVICES]}, got {name!r}")
    if reason := _why_missing_traced(name):
        raise RuntimeError(f"the {name} backend is not available: {reason}")
    previous = _choice.forced, _choice.frame
    try:
        _choice.forced = name
        if not torch.compiler.is_compiling():
            _choice.frame = checkpoint_frame()
        yield
    finally:
        _choice.forced, _choice.frame = previous


def _keep_for_recomputation(name: str) -> None:
    """A checkpoint runs again during backward: on another thread, or after the choice has ended."""
    frame = checkpoint_frame()
    if frame is not None and frame is not _choice.frame and not hasattr(frame, "vpkernels_backend"):
        frame.vpkernels_backend = name
        frame.recompute_fn = backend(name)(frame.recompute_fn)


@torch.compiler.assume_constant_result
def _why_missing_traced(name: str) -> str | None:
    return why_missing(name)


@functools.cache
def _automatic(device: str) -> str:
    candidates = [name for name in DEVICES if DEVICES[name] == device]
    if any(why_missing(name) is None for name in candidates[: 1 if device == "cpu" else None]):
        return "cpu" if device == "cpu" else RACE
    if candidates:
        reason = why_missing(candidates[0])
        warnings.warn(f"vpkernels runs on its slower reference: {reason}", stacklevel=1)
    return "reference"


@torch.compiler.assume_constant_result
def automatic(device: str) -> str:
    return _automatic(device)


def choose(like: Tensor) -> str:
    forced = _choice.forced
    device = "cpu" if like.is_cpu else "cuda" if like.is_cuda else like.device.type
    if forced is None:
        name = automatic(device)
        is_exported = torch.compiler.is_compiling() and is_exporting()  # so it holds no op of ours
        is_plain = like.dtype not in _FUSED_DTYPES or is_transformed() or is_exported
        return "reference" if is_plain else name
    if not torch.compiler.is_compiling():
        _keep_for_recomputation(forced)
    if forced == "reference":
        return forced
    if device != DEVICES[forced]:
        raise RuntimeError(
            f"the {forced} backend takes tensors on {DEVICES[forced]}, got {like.device}"
        )
    if like.dtype not in _FUSED_DTYPES:
        raise RuntimeError(f"the {forced} backend has no kernels for {like.dtype}")
    if is_transformed():
        raise RuntimeError(
            f"the {forced} backend cannot run under torch.func, tracing or ONNX export"
        )
    return forced


def is_left_to_the_compiler() -> bool:
    """Whether plain formulas may stand in for an op, for a compiler to fuse and lay out."""
    return torch.compiler.is_compiling() and _choice.forced is None


def _make(name: str) -> Backend:
    if name == RACE:
        members = [n for n in DEVICES if DEVICES[n] == "cuda" and why_missing(n) is None]
        return RacingBackend({member: load(member) for member in members})
    if name == "triton":
        from .._backends.triton.launch import TritonBackend

        return TritonBackend()
    if name == "cuda":
        return native.CudaBackend(native.extension.cuda)
    kernels = native.extension.instruction_sets[instruction_set()]
    return native.CpuBackend(kernels, this_processor(native.extension))


loaded: dict[str, Backend] = {}


def load(name: str) -> Backend:
    if name not in loaded:
        if reason := why_missing(name):  # an exported program names the backend it was made for
            raise RuntimeError(f"the {name} backend is not available: {reason}")
        loaded[name] = _make(name)
    return loaded[name]


def instruction_set() -> str:
    """The widest SIMD build that this processor runs."""
    return str(list(native.extension.instruction_sets)[-1])


def records_gradients(*values: Any) -> bool:
    """Whether a backward pass can follow a call on these values."""
    tensors = [value for value in values if isinstance(value, Tensor)]
    return torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)


def is_direct(*values: Any) -> bool:
    """Whether a kernel may be called without the dispatcher, which costs more than a small op."""
    if torch.compiler.is_compiling() or has_dispatch_mode():
        return False
    recording = torch.is_grad_enabled()
    for value in values:
        if type(value) in _PLAIN_TENSORS:
            if (recording and value.requires_grad) or value.is_neg():
                return False
        elif value is not None and type(value) is not float:
            return False
    return True
