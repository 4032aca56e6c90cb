"""From the means at the end of the moment pass to their variances or covariances."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._moments import Moments
from ..._rules import Classified, NeedsOption, Options, Request, map_leaves
from ..._sample_moments import RunningMoments
from ...functional._logits import gaussian_logits
from .covariance import output_covariance
from .gradients import Graph, Noise
from .rows import irregular_like


class UntrustedGradient(NamedTuple):
    """A tensor through which no gradient can be trusted."""

    tensor: Tensor
    error: Exception


class Softmax(NamedTuple):
    """The softmax that a value comes from, so that it can be redone at the end."""

    logits: Moments
    dim: int
    squash: Callable[..., Tensor]
    since: tuple[Callable[[Tensor], Tensor], ...] = ()  # how its result has been moved


class Output(NamedTuple):
    """One of the model's outputs, opened."""

    value: Any
    softmax: Softmax | None


class Outputs(NamedTuple):
    """What the moment pass has recorded, from which each output's spread follows."""

    noises: Sequence[Noise]
    untrusted: Sequence[UntrustedGradient]
    dtypes: set[torch.dtype]
    options: Options

    def of(self, output: Any, opened: Callable[[Any], Output], request: Request) -> Any:
        if request.wanted.class_dim is not None:
            return self._classified(opened(output), request.wanted.class_dim())
        return map_leaves(lambda y: self._result(opened(y), request.wanted.is_covariance), output)

    def _result(self, output: Output, full: bool) -> Any:
        y, softmax = output
        if not isinstance(y, Moments):
            return y
        if softmax is None or not self._is_within_reach(softmax):
            return self._spread(y, full)
        # Over the whole row's Gaussian, since a softmax's values may be moved among positions.
        logits, axis = softmax.logits, self.options.batch_dim
        rows = self._rows(logits.mean.detach())
        flat = gaussian_logits(Moments(rows, rows), 1, self._spread(logits, True))
        draws = (flat.mean + flat.deviations(flat.points)).mT
        draws = draws.reshape(len(draws), *logits.mean.movedim(axis, 0).shape)
        draws = softmax.squash(draws.movedim(1, axis % logits.mean.dim() + 1), softmax.dim + 1)
        for move in softmax.since:
            draws = torch.stack([move(draw) for draw in draws])
        totals = RunningMoments(axis if full else None)
        totals.add(draws)
        spread = totals.squares / len(draws)
        return spread if full else Moments(totals.mean.to(y.mean.dtype), spread)

    def _is_within_reach(self, softmax: Softmax) -> bool:
        mean = softmax.logits.mean
        is_in_row = softmax.dim != self.options.batch_dim % mean.dim()
        return (
            is_in_row
            and 0 < self._rows(mean).shape[1] <= self.options.max_outputs
            and len(mean) > 0
        )

    def _classified(self, output: Output, dim: int) -> Classified:
        y, softmax = output
        # A log-softmax only shifts its logits, so they can stand in for it.
        is_shifted = softmax and softmax[1:] == (dim, torch.log_softmax, ())
        logits = softmax.logits if softmax and is_shifted else y
        axis, whole = self.options.batch_dim % y.mean.dim(), self._spread(logits, True)
        if dim == axis:
            raise ValueError(f"class_dim and batch_dim are both {dim}")
        places = torch.arange(whole.shape[1], device=whole.device)
        places = places.view(y.mean.movedim(axis, 0).shape[1:]).movedim(dim - (dim > axis), -1)
        covariance = whole[:, places[..., None], places[..., None, :]].movedim(
            0, axis - (axis > dim)
        )
        var = covariance.diagonal(dim1=-2, dim2=-1).movedim(-1, dim)
        moments = Moments(logits.mean.detach(), var)
        draws = gaussian_logits(moments, dim, covariance)
        if is_shifted:
            mean, var = draws.softmax(log=True)
            moments = Moments(mean.to(y.mean.dtype), var)
        return Classified(moments, draws, lambda: covariance)

    def _rows(self, y: Tensor) -> Tensor:
        rows = y.movedim(self.options.batch_dim, 0) if y.dim() > 1 else y.reshape(-1)
        return rows.reshape(len(rows), rows.shape[1:].numel())

    def _check(self, y: Tensor) -> None:
        width, most = self._rows(y).shape[1], self.options.max_outputs
        if width > most:
            raise NeedsOption(
                f"an output of shape {tuple(y.shape)} has {width} values per row, each costing the "
                f"adjoint method a backward pass, and the limit is {most}. Choose some, as in "
                'vp.convert(net, method="adjoint", outputs=lambda y: y.topk(5)), raise '
                'max_outputs, or use method="sampling" or method="forward"'
            )
        if doubts := [doubt for doubt in self.untrusted if doubt.tensor.requires_grad]:
            tensors, options = (
                [d.tensor for d in doubts],
                {"retain_graph": True, "allow_unused": True},
            )
            grads = torch.autograd.grad(y, tensors, irregular_like(y), **options)
            for doubt, grad in zip(doubts, grads, strict=True):
                if grad is not None and grad.any():
                    raise doubt.error

    def _spread(self, y: Moments, full: bool) -> Any:
        if y.mean.requires_grad:
            self._check(y.mean)
        graph = Graph(self._rows(y.mean), {y.mean.dtype, *self.dtypes})
        spread, axis = output_covariance(graph, self.noises, full), self.options.batch_dim
        if full:
            return spread
        var = spread.view((y.mean.movedim(axis, 0) if y.mean.dim() > 1 else y.mean).shape)
        return Moments(y.mean.detach(), var.movedim(0, axis) if var.dim() > 1 else var)
