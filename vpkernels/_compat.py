"""Every call of torch's private API. test_compat.py pins what each is taken to do."""

import contextlib
import functools
import sys
import traceback
from collections.abc import Callable, Iterator
from types import FunctionType
from typing import Any

import torch
from torch import Tensor
from torch._functorch.pyfunctorch import temporarily_clear_interpreter_stack
from torch._higher_order_ops.scan import scan as torch_scan
from torch._higher_order_ops.scan import scan_op
from torch._ops import OpOverload, OpOverloadPacket
from torch._subclasses.fake_tensor import is_fake
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes, _pop_mode

__all__ = ["OpOverload", "OpOverloadPacket", "pytree"]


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


def autocast_dtypes() -> tuple:
    """For the CPU and for CUDA: autocast's dtype where it is on, and False where it is not."""
    return tuple(
        torch.is_autocast_enabled(d) and torch.get_autocast_dtype(d) for d in ("cpu", "cuda")
    )


def allows_tf32() -> bool:
    """`torch.backends.cuda.matmul.fp32_precision`, in a fifth of the time. That setting follows the
    older switches too, whose own getters raise once it has been set."""
    return torch._C._get_fp32_precision_getter("cuda", "matmul") == "tf32"


def is_capturing(like: Tensor) -> bool:
    """Whether work on this tensor is being recorded in a CUDA graph."""
    return like.is_cuda and is_capturing_on(like.device)


def is_capturing_on(device: torch.device) -> bool:
    is_started = device.type == "cuda" and torch.cuda.is_initialized()
    return is_started and torch.cuda.is_current_stream_capturing()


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


def is_eager() -> bool:
    """Whether tensors are real, and no frame is being compiled or is about to be."""
    return not (
        torch.compiler.is_compiling()
        or is_transformed()
        or torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None
        or is_in_a_skipped_frame()
    )


def is_in_a_skipped_frame() -> bool:
    """Whether Dynamo has left the caller to Python, but compiles what that calls: this too."""
    frames = torch._C._dynamo.eval_frame
    return torch.compiler.is_compiling() or frames.get_eval_frame_callback() is not None


def storageless(cls: type, like: Tensor) -> Tensor:
    """A tensor of a subclass with `__torch_dispatch__`. Asking for its address raises."""
    tensor: Tensor = Tensor._make_wrapper_subclass(
        cls, like.shape, dtype=like.dtype, device=like.device
    )
    torch._C._set_throw_on_mutable_data_ptr(tensor)
    return tensor


def has_storage(tensor: Tensor) -> bool:
    return type(tensor) in (Tensor, torch.nn.Parameter) and torch._C._has_storage(tensor)


def base_of(tensor: Tensor) -> Tensor:
    return tensor if tensor._base is None else tensor._base


def is_alias(a: Tensor, b: Tensor) -> bool:
    """Also in inference mode, which does not record a view's base."""
    return a.layout == b.layout == torch.strided and torch._C._is_alias_of(a, b)  # type: ignore[attr-defined]


def version_of(tensor: Tensor) -> int | None:
    """How often it has been written to, where torch counts."""
    return None if tensor.is_inference() else tensor._version


def versions_of(tensors: list[Tensor]) -> list[int]:
    """The same, quickly, for tensors that were not made in inference mode."""
    return [tensor._version for tensor in tensors]


# What public functions of torch hand to a torch function mode.
PAD_SEQUENCE = torch._C._nn.pad_sequence
PACK_PADDED, PAD_PACKED = torch._pack_padded_sequence, torch._pad_packed_sequence
SPARSE_MM = torch._C._sparse._sparse_mm  # type: ignore[attr-defined]


def is_frozen_script(module: Any) -> bool:
    """Freezing takes the `training` flag out of a TorchScript module."""
    return isinstance(module, torch.jit.ScriptModule) and not module._c.hasattr("training")


def before_compiling(value: Any) -> Any:
    """The module or function that `torch.compile` has wrapped, or else the value itself."""
    if isinstance(value, torch.nn.Module):
        is_wrapper = any(base.__name__ == "OptimizedModule" for base in type(value).__mro__)
        return value._orig_mod if is_wrapper else value
    while type(value) is FunctionType and "_torchdynamo_orig_callable" in vars(value):
        value = vars(value)["_torchdynamo_orig_callable"]
    return value


@contextlib.contextmanager
def quiet_vmap() -> Iterator[None]:
    """Within it, vmap does not ask the user to report each op over which it has to loop."""
    torch._C._functorch._set_vmap_fallback_warning_enabled(False)  # type: ignore[attr-defined]
    try:
        yield
    finally:
        torch._C._functorch._set_vmap_fallback_warning_enabled(True)  # type: ignore[attr-defined]


def is_the_only_thread() -> bool:
    """Whether no other thread runs Python. `threading` misses those that C code has started."""
    return len(sys._current_frames()) == 1


def has_global_hooks() -> bool:
    return bool(torch.nn.modules.module._has_any_global_hook())


def beneath_mode(mode: Any, function: Callable[..., Any], args: tuple) -> Any:
    """Call with a torch function mode off the stack, if it is on top."""
    depth = 0 if torch.compiler.is_compiling() else torch._C._len_torch_function_stack()
    if depth == 0 or torch._C._get_function_stack_at(depth - 1) is not mode:
        return function(*args)
    torch._C._pop_torch_function_stack()
    try:
        return function(*args)
    finally:
        torch._C._push_on_torch_function_stack(mode)


def leaving_modes_clean(function: Callable[[], Any], leave: Callable[[], None]) -> Any:
    """Call both. KeyboardInterrupt can strike within any `with` or `finally`, so after an exception
    torch's modes are put back from a record, and `leave` is called again."""
    modes = [
        torch._C._get_function_stack_at(i) for i in range(torch._C._len_torch_function_stack())
    ]
    depth, records = torch._C._len_torch_dispatch_stack(), torch.is_grad_enabled()
    try:
        result = function()
        leave()
        return result
    except BaseException as error:
        cause: BaseException | None = error
        while cause is not None and not isinstance(cause, KeyboardInterrupt):
            cause = cause.__context__  # it may have made the `with` blocks around it fail
        if cause is not None:  # a context that was cut short ends when it is freed
            traceback.clear_frames(cause.__traceback__)
        while torch._C._len_torch_function_stack():
            torch._C._pop_torch_function_stack()
        for mode in modes:
            torch._C._push_on_torch_function_stack(mode)
        while torch._C._len_torch_dispatch_stack() > depth:
            _pop_mode()
        torch.set_grad_enabled(records)
        leave()
        if cause is None or cause is error:
            raise
        raise cause from None


Handler = Callable[[Any, tuple, dict[str, Any]], Any]
"""Takes a function or an op with its arguments and keyword arguments, and returns its result."""


class FunctionHook(torch.overrides.TorchFunctionMode):
    """Within it, this thread's calls of torch functions go to the handler."""

    def __init__(self, handler: Handler) -> None:
        super().__init__()
        self.handler = handler

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self.handler(func, args, kwargs or {})


class OpHook(TorchDispatchMode):
    """Within it, every op that this thread runs goes to the handler, also from TorchScript."""

    def __init__(self, handler: Handler) -> None:
        super().__init__()
        self.handler = handler

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self.handler(func, args, kwargs or {})

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # skipping it would import it, which takes seconds


def never_compile(function: Callable[..., Any]) -> None:
    """Neither as a frame of its own, nor any that it calls."""
    frames = torch._dynamo.types
    skip = frames.FrameExecStrategy(frames.FrameAction.SKIP, frames.FrameAction.SKIP)
    torch._C._dynamo.eval_frame.set_code_exec_strategy(function.__code__, skip)


@torch.compiler.assume_constant_result
def is_exporting() -> bool:
    """Traced by torch 2.11, the function itself is always true."""
    return torch.compiler.is_exporting()


def multiplies_bfloat16(device: torch.device) -> bool:
    """Whether torch has real kernels for it there. Its fallback on a CPU is far too slow to try."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    is_built = device.type == "cpu" and torch.backends.mkldnn.is_available()
    return is_built and torch.ops.mkldnn._is_mkldnn_bf16_supported()


def has_amx() -> bool:
    """Whether torch's bfloat16 products run on Intel's matrix tiles."""
    return torch.cpu._is_amx_tile_supported() and multiplies_bfloat16(torch.device("cpu"))


def register_result(kind: type) -> None:
    """Lets an exported program that returns this named tuple be saved."""
    pytree._register_namedtuple(kind, serialized_type_name=f"vpkernels.{kind.__name__}")


def is_surely(condition: Any) -> bool:
    """Whether a condition on sizes holds for every input of the graph. It adds no guard."""
    return torch.fx.experimental.symbolic_shapes.statically_known_true(condition)


def uncompiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """As torch.compiler.disable, but usable while tracing."""
    return torch._dynamo.disable(function)


@functools.cache
def arguments_of(op: Any) -> dict[str, Any]:
    """The names of an op's arguments, with their defaults."""
    return {argument.name: argument.default_value for argument in op._schema.arguments}


def named_arguments(op: Any, args: tuple, kwargs: dict[str, Any]) -> dict[str, Any]:
    """Every argument of a call of an op, by its name."""
    return {**arguments_of(op), **dict(zip(arguments_of(op), args, strict=False)), **kwargs}


def has_values(tensor: Tensor) -> bool:
    """Whether a model could be run on it now, for real."""
    is_traced = torch._C._is_tracing() or is_capturing(tensor) or is_fake(tensor)
    return not (tensor.is_meta or is_traced)


@contextlib.contextmanager
def outside_transforms() -> Iterator[None]:
    """Within it, no `torch.func` transform and no dispatch mode sees what is run."""
    with temporarily_clear_interpreter_stack(), _disable_current_modes():
        yield


@contextlib.contextmanager
def as_eager() -> Iterator[None]:
    """For real work in a function that Dynamo runs while it traces, where it claims to compile."""
    before, torch.compiler._is_compiling_flag = torch.compiler._is_compiling_flag, False
    try:
        yield
    finally:
        torch.compiler._is_compiling_flag = before


def unwrapped_value(tensor: Tensor) -> Tensor:
    """The tensor beneath those of `torch.func`. Of a mapped tensor it is the first slice."""
    functorch = torch._C._functorch
    if not functorch.is_functorch_wrapped_tensor(tensor):
        return tensor
    axis, inner = functorch.maybe_get_bdim(tensor), functorch.get_unwrapped(tensor)
    inner = unwrapped_value(inner)
    return inner.select(axis, 0) if functorch.is_batchedtensor(tensor) else inner


def written_arguments(op: Any, args: tuple, kwargs: dict[str, Any]) -> list[Any]:
    """What an op of the dispatcher changes in place. Batch norm's schema does not admit to it."""
    schema = getattr(op, "_schema", None)
    if schema is None or not (schema.is_mutable or "batch_norm" in schema.name):
        return []
    given = {**dict(zip([a.name for a in schema.arguments], args, strict=False)), **kwargs}
    names = [a.name for a in schema.arguments if a.alias_info is not None and a.alias_info.is_write]
    names += ["running_mean", "running_var"] if given.get("training") else []
    return [t for t in pytree.tree_leaves([given.get(name) for name in names]) if t is not None]


Tensors = list[Tensor]
Stepped = tuple[Tensors, Tensor]  # a name, since Dynamo cannot evaluate this in an annotation


def scan(
    step: Callable[[Tensors, Tensors, Tensors], Stepped],
    carried: Tensors,
    by_step: Tensors,
    fixed: Tensors,
) -> Stepped:
    """A loop that is one node of an exported graph. Returns the last state and the steps' outputs.

    `step` takes the state, its own slice of each of `by_step`, and `fixed`. It may use no other
    tensor. It returns the new state and one output.
    """
    if torch.compiler.is_dynamo_compiling():
        return torch_scan(lambda state, own: step(state, own, fixed), carried, by_step)
    # Without Dynamo torch's `scan` leaves out the dynamic sizes, which AOTInductor must be given.
    sizes = [size for size in carried[0].shape if isinstance(size, torch.SymInt)]

    def flat_step(*operands: Tensor) -> Tensors:
        given = iter(operands)
        state, own, same = [[next(given) for _ in group] for group in (carried, by_step, fixed)]
        state, output = step(state, own, same)
        return [*state, output]

    *last, outputs = scan_op(flat_step, carried, by_step, (*fixed, *sizes))
    return last, outputs


def marked_state(just_seeded: Tensor) -> Tensor:
    """A state of the CPU generator that gives the same numbers, but which no seed leads to.

    The third word is the place in the current block of numbers. After seeding there is no block
    yet, and the first draw overwrites that word.
    """
    state = just_seeded.clone()
    state.view(torch.int64)[2] = 1
    return state
