"""Every use of torch's private API. tests/test_compat.py pins what each is taken to do."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor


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


def has_dispatch_mode() -> bool:
    return torch._C._len_torch_dispatch_stack() > 0


def is_any_autocast_enabled() -> bool:
    return torch._C._is_any_autocast_enabled()


def is_capturing(like: Tensor) -> bool:
    """Whether work on this tensor is being recorded in a CUDA graph."""
    return like.is_cuda and torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def current_stream(device: int) -> int:
    """The raw handle: making a torch.cuda.Stream costs a fifth of a small call."""
    return torch._C._cuda_getCurrentRawStream(device)


@contextlib.contextmanager
def autograd_inside_op() -> Iterator[None]:
    """The dispatcher runs a custom op's body with autograd's keys excluded; let them back in."""
    keys, guard = torch._C.DispatchKey, torch._C._SetExcludeDispatchKeyGuard
    with (
        torch.inference_mode(False),
        guard(keys.AutogradFunctionality, False),
        guard(keys.ADInplaceOrView, False),
        torch.enable_grad(),
        torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda saved: saved),
    ):
        yield


def checkpoint_frame() -> Any:
    """The innermost non-reentrant checkpoint in progress, whose `recompute_fn` runs it again."""
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(True)
    for cell in getattr(hooks and hooks[0], "__closure__", None) or ():
        if hasattr(cell.cell_contents, "recompute_fn"):
            return cell.cell_contents
    return None
