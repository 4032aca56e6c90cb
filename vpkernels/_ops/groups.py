"""The norms and softmax, which each work on groups of values."""

from torch import Tensor

from .._formulas import norm as reference_norm
from .._formulas import softmax as reference_softmax
from .._moments import Pair, widen
from .dispatch import choose, is_left_to_the_compiler
from .fused import FusedOp
from .layout import channels_first, channels_last, prefers_channels_last

_NORM = FusedOp(
    "norm",
    "Tensor mean, Tensor var, Tensor? weight, Tensor? bias",
    "SymInt rows, SymInt count, SymInt channels, SymInt positions, bool is_channels_last, "
    "float eps, bool is_centred, bool is_rough",
    reference_norm.norm,
)
_SOFTMAX = FusedOp(
    "softmax", "Tensor mean, Tensor var", "int dim, bool is_log", reference_softmax.softmax
)


def norm(
    mean: Tensor,
    var: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    sizes: tuple[int, int, int, int],
    eps: float,
    is_centred: bool,
    is_rough: bool,
) -> Pair:
    """`sizes` are the rows, the groups in a row, the channels in a group and the positions."""
    name = "reference" if is_left_to_the_compiler() else choose(mean)
    options = eps, is_centred, is_rough
    if name != "reference" and sizes[3] != 1 and prefers_channels_last(mean):
        moved = channels_last(mean, var)
        return channels_first(_NORM(name, *moved, weight, bias, *sizes, True, *options))
    return _NORM(name, mean, var, weight, bias, *sizes, False, *options)


def softmax(mean: Tensor, var: Tensor, dim: int, is_log: bool) -> Pair:
    """Along an axis of at least two logits."""
    name, m, dim = choose(mean), widen(mean), dim % mean.dim()
    if name != "reference" and dim == 1 and prefers_channels_last(m):
        m, v = channels_first(_SOFTMAX(name, *channels_last(m, var), mean.dim() - 1, is_log))
    else:
        m, v = _SOFTMAX(name, m, var, dim, is_log)
    return m.to(mean.dtype), v
