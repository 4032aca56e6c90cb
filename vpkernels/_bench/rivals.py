"""What a user would write without this library."""

import copy
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .._moments import Moments, Pair

CPU_BATCH_ELEMENTS, GPU_BATCH_ELEMENTS = 1 << 21, 1 << 28  # the former suits a CPU's cache


def affine(
    mean: Tensor,
    var: Tensor,
    weight: Tensor,
    rho: float,
    squared: Tensor | None = None,
    absolute: Tensor | None = None,
) -> Pair:
    """The formula in plain torch, with W² and |W| formed now or given."""
    out_var = F.linear(var, weight.square() if squared is None else squared)
    if rho:
        spread = F.linear(var.sqrt(), weight.abs() if absolute is None else absolute)
        out_var = torch.lerp(out_var, spread.square(), rho)
    return F.linear(mean, weight), out_var


def moments_of(draws: Tensor) -> Moments:
    """In two passes, which on a CPU take a fraction of the time of `torch.var_mean`."""
    mean = draws.mean(0)
    return Moments(mean, (draws - mean).square_().sum(0) / (len(draws) - 1))


def noisy_copy(net: nn.Module) -> nn.Module:
    net = copy.deepcopy(net).train()
    for layer in net.modules():
        if isinstance(layer, nn.modules.batchnorm._BatchNorm):
            layer.eval()
    return net


def in_batches(draw: Callable[[Tensor], Tensor], x: Tensor, samples: int) -> Moments:
    """The moments of `draw`, which gets many copies of x along a new first axis."""
    most = CPU_BATCH_ELEMENTS if x.is_cpu else GPU_BATCH_ELEMENTS
    size = max(1, most // x.numel())
    counts = [min(size, samples - first) for first in range(0, samples, size)]
    draws = [draw(x.expand(count, *x.shape)) for count in counts]
    return moments_of(draws[0] if len(draws) == 1 else torch.cat(draws))


def mc_done_well(net: nn.Module) -> Callable[[Tensor, int], Moments]:
    """MC dropout of an input, by so many samples.

    All before the first dropout runs once, and the rest on batches of samples.
    """
    certain: nn.Module = nn.Identity()
    noisy = noisy_copy(net)
    if isinstance(net, nn.Sequential) and isinstance(noisy, nn.Sequential):
        first = [isinstance(layer, nn.Dropout | nn.Dropout2d) for layer in net].index(True)
        certain, noisy = net[:first], noisy[first:]

    def draw(copies: Tensor) -> Tensor:
        return noisy(copies.flatten(0, 1)).unflatten(0, copies.shape[:2])

    return lambda x, samples: in_batches(draw, certain(x), samples)
