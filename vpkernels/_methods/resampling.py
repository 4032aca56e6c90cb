"""Gradients of sampled moments. The backward pass draws the same samples again from their seed.

So the forward pass keeps no graph, and the backward pass holds that of one chunk at a time.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from .._compat import is_eager
from .._moments import Moments, widen
from .._rules import leaves, map_leaves


class _Attach(torch.autograd.Function):
    """Makes `results` depend on `sources`, through a function that gives the sources' gradients."""

    @staticmethod
    def forward(
        ctx: Any, pull_back: Callable[..., Sequence], count: int, *tensors: Tensor
    ) -> tuple:
        ctx.pull_back, ctx.results = pull_back, len(tensors) - count
        ctx.save_for_backward(*tensors[:count])  # so that torch objects if one of them changes
        return tuple(result.clone() for result in tensors[count:])

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *grads: Tensor) -> tuple:
        return None, None, *ctx.pull_back(ctx.saved_tensors, grads), *[None] * ctx.results


def gradient_sources(tensors: Sequence[Tensor], inputs: Any) -> list[Tensor]:
    """Those of a model's tensors and of its inputs for which a call now records gradients."""
    if not (torch.is_grad_enabled() and is_eager()):
        return []
    given = [t for x in leaves(inputs) for t in (x if isinstance(x, Moments) else [x])]
    return list({id(t): t for t in (*tensors, *given) if t.requires_grad}.values())


def attached(output: Any, sources: list[Tensor], pull_back: Callable[..., Sequence]) -> Any:
    """The output, with `pull_back` as the backward pass of its floating-point tensors.

    That function takes the sources, and the gradients of each mean and variance in turn.
    """

    def parts(y: Any) -> list[Tensor]:
        return list(y) if isinstance(y, Moments) else [y] * y.is_floating_point()

    results = [tensor for y in leaves(output) for tensor in parts(y)]
    if not results:
        return output
    given = iter(_Attach.apply(pull_back, len(sources), *sources, *results))

    def joined(y: Any) -> Any:
        if isinstance(y, Moments):
            return Moments(next(given), next(given))
        return next(given) if y.is_floating_point() else y

    return map_leaves(joined, output)


def resampled_gradients(
    replay: Callable[[Callable[[range, list[Tensor]], None]], None],
    sources: Sequence[Tensor],
    grads: Sequence[Tensor],
    groups: Sequence[range],
) -> list[Tensor | None]:
    """The sources' gradients, given those of each output's mean and variance in turn.

    `replay` runs the call again, and hands over each chunk of every output's samples. With G groups
    of samples, the mean's derivative by a sample y of a group of n is 1 / (G n). The variance's is
    2 (y − ȳ + (its group's mean − ȳ) / (G − 1)) / (G n).
    """
    group_of = [index for index, group in enumerate(groups) for _ in group]
    means: list[Tensor] = []  # by output: (groups, *shape)
    totals: list[Any] = [None] * len(sources)

    def shares(samples: range, like: Tensor) -> tuple[Tensor, Tensor]:
        """Each sample's group, and one over that group's size."""
        own = group_of[samples.start : samples.stop]
        sizes = like.new_tensor([1 / len(groups[index]) for index in own])
        return torch.tensor(own, device=like.device), sizes.view(-1, *[1] * (like.dim() - 1))

    def add_to_means(samples: range, values: list[Tensor]) -> None:
        if not means:
            means.extend(widen(y).new_zeros(len(groups), *y.shape[1:]) for y in values)
        for total, y in zip(means, map(widen, values), strict=True):
            index, share = shares(samples, y)
            total.index_add_(0, index, y * share)

    def add_gradients(samples: range, values: list[Tensor]) -> None:
        tracked, weights = [], []
        for y, own, by_mean, by_var in zip(values, means, grads[::2], grads[1::2], strict=True):
            (index, share), centre = shares(samples, widen(y)), own.mean(0)
            gap = y.detach() - centre + (own[index] - centre) / (len(groups) - 1)
            weight = (by_mean + 2 * by_var * gap.nan_to_num(0, 0, 0)) * (share / len(groups))
            if y.requires_grad:
                tracked.append(y)
                weights.append(weight.to(y.dtype))
        if tracked:
            found = torch.autograd.grad(
                tracked, sources, weights, retain_graph=True, allow_unused=True
            )
            for at, grad in enumerate(found):
                totals[at] = (
                    grad if totals[at] is None else totals[at] + (0 if grad is None else grad)
                )

    with torch.no_grad():
        replay(add_to_means)
    with torch.enable_grad():
        replay(add_gradients)
    return totals
