"""Max pooling: Clark's moments of the larger of two Gaussians, folded over each window."""

import torch
import torch.nn.functional as F
from torch import Tensor

from .._moments import Pair, root, widen
from .activations import poison
from .normal import normal_tail

PADDING = -1e38  # finite, so that two padding taps have a difference


def larger(a: Pair, b: Pair) -> Pair:
    """Arranged like the ReLU, so that the variance does not cancel against the squared mean."""
    gap, total = a[0] - b[0], a[1] + b[1]
    if torch.onnx.is_in_onnx_export():  # where `where` is slow, and a tie needs no gradient
        high, apart = torch.maximum(a[0], b[0]), gap.abs()
    else:
        high, apart = torch.where(gap > 0, a[0], b[0]), torch.where(gap > 0, gap, -gap)
    s, first = root(total), (gap > 0).to(total.dtype)
    distance, mass, excess = normal_tail(apart, s)
    blend = a[1] * (first - mass).abs() + b[1] * (1 - first - mass).abs()
    return high + s * excess, (blend - total * excess * (distance + excess)).clamp_min(0)


def gather_taps(mean: Tensor, var: Tensor, windows: Tensor) -> Pair:
    """(maps, inputs, *) to (maps, taps, outputs, *). In `windows`, (taps, outputs), −1 pads."""
    index = torch.where(windows < 0, mean.shape[1], windows).flatten()
    shape = mean.shape[0], *windows.shape, *mean.shape[2:]
    one_more = (0, 0) * (mean.dim() - 2) + (0, 1)
    means, variances = F.pad(widen(mean), one_more, value=PADDING), F.pad(var, one_more)
    return means.index_select(1, index).view(shape), variances.index_select(1, index).view(shape)


def fold_taps(mean: Tensor, var: Tensor) -> Pair:
    best, *taps = zip(poison(mean, var).unbind(1), var.unbind(1), strict=True)
    for tap in taps:
        best = larger(best, tap)
    return best


def max_pool(mean: Tensor, var: Tensor, windows: Tensor) -> Pair:
    m, v = fold_taps(*gather_taps(mean, var, windows))
    return m.to(mean.dtype), v
