"""From the means at the end of the moment pass to their variances or covariances."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...._moments import Moments
from ...intercept.structure import map_leaves, moments_in
from ...options import Options
from .covariance import output_covariance
from .gradients import Graph, Noise
from .rows import irregular_like


class Doubt(NamedTuple):
    """A tensor through which no gradient can be trusted."""

    tensor: Tensor
    error: Exception


class Outputs(NamedTuple):
    noises: Sequence[Noise]
    doubts: Sequence[Doubt]
    dtypes: set[torch.dtype]
    options: Options

    def of(self, output: Any, full: bool) -> Any:
        for y in moments_in(output):
            if y.mean.requires_grad:
                self._check(y.mean)
        return map_leaves(lambda y: self._spread(y, full) if isinstance(y, Moments) else y, output)

    def _rows(self, y: Tensor) -> Tensor:
        rows = y.movedim(self.options.batch_dim, 0) if y.dim() > 1 else y.reshape(-1)
        return rows.reshape(len(rows), rows.shape[1:].numel())

    def _check(self, y: Tensor) -> None:
        width, most = self._rows(y).shape[1], self.options.max_outputs
        if width > most:
            raise ValueError(
                f"an output of shape {tuple(y.shape)} has {width} values per row, each costing the "
                f"adjoint method a backward pass, and the limit is {most}. Choose some, as in "
                'vp.convert(net, method="adjoint", outputs=lambda y: y.topk(5)), raise '
                'max_outputs, or use method="sampling" or method="forward"'
            )
        if doubts := [doubt for doubt in self.doubts if doubt.tensor.requires_grad]:
            tensors, options = (
                [d.tensor for d in doubts],
                {"retain_graph": True, "allow_unused": True},
            )
            grads = torch.autograd.grad(y, tensors, irregular_like(y), **options)
            for doubt, grad in zip(doubts, grads, strict=True):
                if grad is not None and grad.any():
                    raise doubt.error

    def _spread(self, y: Moments, full: bool) -> Any:
        graph = Graph(self._rows(y.mean), {y.mean.dtype, *self.dtypes})
        spread, axis = output_covariance(graph, self.noises, full), self.options.batch_dim
        if full:
            return spread
        var = spread.view((y.mean.movedim(axis, 0) if y.mean.dim() > 1 else y.mean).shape)
        return Moments(y.mean.detach(), var.movedim(0, axis) if var.dim() > 1 else var)
