"""Two adjustments to torch.compile that running a model under a torch function mode needs."""

import torch

from ..._compat import mend_dynamo_matmul, never_compile
from .run import Run


@torch.compiler.assume_constant_result
def prepare_dynamo() -> None:
    """Runs while tracing, so importing the package does not import Dynamo."""
    mend_dynamo_matmul()
    # After a graph break the mode is entered from eager code. Compiling it as a frame of its own
    # would specialise it on each torch function in turn.
    for entry in (Run.__torch_function__, Run.call):
        never_compile(entry)
