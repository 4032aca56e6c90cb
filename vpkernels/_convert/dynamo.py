"""Two adjustments to torch.compile that running a model under a torch function mode needs."""

import operator

import torch
from torch import Tensor

from .run import Run


@torch.compiler.assume_constant_result
def prepare_dynamo() -> None:
    """Runs while tracing, so importing the package does not import Dynamo."""
    from torch._dynamo.variables import builtin

    # For `value @ tensor` Dynamo swaps the operands and then, lacking this entry, calls the
    # unreflected matmul: silently the wrong product if both are square.
    builtin.populate_builtin_to_tensor_fn_map()
    for op in (operator.matmul, operator.imatmul):
        builtin.BUILTIN_TO_TENSOR_RFN_MAP[op] = Tensor.__rmatmul__
    # After a graph break the mode is entered from eager code. Compiling it as a frame of its own
    # would specialise it on each torch function in turn.
    frames = torch._dynamo.types
    skip = frames.FrameExecStrategy(frames.FrameAction.SKIP, frames.FrameAction.SKIP)
    for entry in (Run.__torch_function__, Run.call):
        torch._C._dynamo.eval_frame.set_code_exec_strategy(entry.__code__, skip)
