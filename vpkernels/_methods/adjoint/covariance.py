"""Cov(y) = Σ J diag(fresh noise) Jᵀ for each row of y, by one backward pass per output.

One pass serves all rows at once for the noise that rows.py can attribute. Noise that feeds several
rows gets passes of its own for each row.
"""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from ..._moments import var_dtype
from .gradients import Gradients, Graph, Noise, SharedUse
from .rows import Layout, locate_by_zeroing, slices

_HELD_ELEMENTS = 1 << 27  # gradients kept at one time
_MOST_ROW_WORK = 1 << 36  # elements of gradient, over all the passes for single rows
_PASS_OVERHEAD = 1 << 16  # what starting a pass costs, in elements


def _factors(
    noises: Sequence[Noise], layouts: Sequence[Layout], grads: Gradients, count: int
) -> Iterator[tuple[Tensor, Iterator[Tensor]]]:
    """Rows, and for each output a (rows, variables) gradient by noise of unit variance."""
    shared: dict[int, list[int]] = {}
    for i, noise in enumerate(noises):
        if isinstance(noise, SharedUse):
            shared.setdefault(id(noise.variable), []).append(i)
    for i, (noise, (axis, rows)) in enumerate(zip(noises, layouts, strict=True)):
        std = noise.std
        if isinstance(noise, SharedUse):
            once = len(shared[id(noise.variable)]) == 1 and len(rows.unique()) == len(noise.tensor)
            if noise.std_at_output is None or not once or axis not in (0, None):
                continue
            std = noise.std_at_output
            del shared[id(noise.variable)]
        yield rows, (slices(by_noise[i] * std, axis) for by_noise in grads)
    for uses in shared.values():
        fed = [layouts[i].rows for i in uses]
        indices = [r.argsort().split(r.bincount(minlength=count).tolist()) for r in fed]
        for row, owner in enumerate(torch.arange(count, device=fed[0].device).split(1)):
            parts = [
                _row_gradient(noises[i], layouts[i].axis, index[row], [g[i] for g in grads])
                for i, index in zip(uses, indices, strict=True)
                if len(index[row])
            ]
            if parts:
                yield owner, iter((sum(parts) * noises[uses[0]].std).flatten(1).unsqueeze(1))


def _row_gradient(use: Noise, axis: int | None, index: Tensor, grads: list[Tensor]) -> Tensor:
    assert isinstance(use, SharedUse)

    if axis is None:
        return use.gradient(torch.stack(grads), lambda tensor: tensor)
    own = torch.stack([grad.index_select(axis, index) for grad in grads])
    if axis < use.batch_axes:
        return use.gradient(own, lambda tensor: tensor.index_select(axis, index))
    alone = own.new_zeros(len(grads), *grads[0].shape).index_copy(axis + 1, index, own)
    return use.gradient(alone, lambda tensor: tensor)


class _Accumulator:
    """Sums each noise's share of the outputs' covariance, a few backward passes at a time."""

    def __init__(self, graph: Graph, noises: Sequence[Noise], full: bool) -> None:
        self.graph, self.full = graph, full
        count, width = graph.y.shape
        shape = (count, width, width) if full else (count, width)
        self.total = graph.y.new_zeros(shape, dtype=var_dtype(graph.y.dtype))
        held = max(1, _HELD_ELEMENTS // max(1, sum(noise.tensor.numel() for noise in noises)))
        self.blocks = [slice(k, min(k + held, width)) for k in range(0, width, held)]

    def gradients(self, noises: Sequence[Noise], block: slice, rows: Tensor) -> Gradients:
        basis = torch.eye(self.total.shape[1], dtype=rows.dtype, device=rows.device)[block]
        return self.graph.backward(noises, rows[:, None] * basis[:, None, :])

    def add(
        self,
        noises: Sequence[Noise],
        layouts: Sequence[Layout],
        rows: Tensor,
        first: Gradients | None,
    ) -> None:
        """`rows` is 1 for the rows to differentiate. `first` is the first block's gradients."""
        for index, block in enumerate(self.blocks):
            grads = first or self.gradients(noises, block, rows)
            first = None
            if not self.full:
                for owners, factors in _factors(noises, layouts, grads, len(rows)):
                    norms = [torch.linalg.vector_norm(factor, dim=1) for factor in factors]
                    squares = torch.stack(norms, 1).square().to(self.total.dtype)
                    self.total[:, block].index_add_(0, owners, squares)
                continue
            for other in self.blocks[index:]:
                both = grads if other is block else grads + self.gradients(noises, other, rows)
                for owners, factors in _factors(noises, layouts, both, len(rows)):
                    stacked = torch.stack(list(factors), 1).to(self.total.dtype)
                    products = stacked[:, : len(grads)] @ stacked[:, other.start - other.stop :].mT
                    self.total[:, block, other].index_add_(0, owners, products)

    def result(self) -> Tensor:
        return self.total.triu() + self.total.triu(1).mT if self.full else self.total


def _add_row_by_row(sums: _Accumulator, noises: Sequence[Noise], elements: int) -> None:
    count, width = sums.graph.y.shape
    if count > 1 and count * width * (elements + _PASS_OVERHEAD) > _MOST_ROW_WORK:
        raise ValueError(
            f"some noise reaches several of the output's {count} rows, so each row needs {width} "
            "backward passes of its own, which would take too long. If the batch is not the "
            "output's first axis, pass batch_dim to vp.convert; otherwise use a smaller batch, or "
            'method="sampling"'
        )
    index = torch.arange(count, device=sums.total.device)
    for row in index.split(1):
        sums.add(noises, [Layout(None, row)] * len(noises), (index == row).float(), None)


@torch.no_grad()
def output_covariance(graph: Graph, noises: Sequence[Noise], full: bool) -> Tensor:
    """For y of shape (rows, K): each row's variances, or with `full` its (K, K) covariance."""
    y, noises = graph.y, [noise for noise in noises if noise.tensor.numel()]
    sums = _Accumulator(graph, noises, full)
    if not (y.requires_grad and y.numel() and noises):
        return sums.result()
    everyone = y.new_ones(len(y), dtype=torch.float32)
    with torch.autocast(y.device.type, enabled=False):
        first = sums.gradients(noises, sums.blocks[0], everyone)
        used = [i for i, grad in enumerate(first[0]) if grad is not None]
        noises, first = [noises[i] for i in used], [[grads[i] for i in used] for grads in first]
        if len(y) == 1 or not used:
            sums.add(noises, [Layout(None, everyone.long() * 0)] * len(used), everyone, first)
            return sums.result()
        layouts = locate_by_zeroing(graph, noises)
        variables = [id(getattr(noise, "variable", noise)) for noise in noises]
        mixed = {v for v, layout in zip(variables, layouts, strict=True) if layout is None}
        if located := [i for i, variable in enumerate(variables) if variable not in mixed]:
            grads = [[by_noise[i] for i in located] for by_noise in first]
            sums.add([noises[i] for i in located], [layouts[i] for i in located], everyone, grads)  # type: ignore[misc]
        if mixed:
            shared = [noise for noise, v in zip(noises, variables, strict=True) if v in mixed]
            _add_row_by_row(sums, shared, sum(noise.tensor.numel() for noise in noises))
    return sums.result()
