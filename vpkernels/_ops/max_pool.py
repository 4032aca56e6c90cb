"""Max pooling over a table of windows."""

from torch import Tensor

from .._formulas import pooling as reference
from .._moments import Pair
from .dispatch import choose
from .fused import FusedOp


def _pooled_shape(mean: Tensor, var: Tensor, windows: Tensor, backend: str) -> tuple[int, ...]:
    return mean.shape[0], windows.shape[1], *mean.shape[2:]


_MAX_POOL = FusedOp(
    "max_pool", "Tensor mean, Tensor var, Tensor windows", "", reference.max_pool, _pooled_shape
)


def max_pool(mean: Tensor, var: Tensor, windows: Tensor) -> Pair:
    """Pools axis 1 of (maps, inputs) or (maps, inputs, channels). `windows` is (taps, outputs)."""
    return _MAX_POOL(choose(mean), mean, var, windows)
