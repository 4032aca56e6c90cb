"""Cov(y) = Σ J diag(fresh noise) Jᵀ for each row of y, by one backward pass per output.

One pass serves all rows at once if each element of a site feeds one row only, and we know which.
Nothing is assumed about that. An extra pass weights every row differently, so the ratio of its
gradients to unweighted ones names each slice's row, and a mismatch shows that there is none. Noise
that does feed several rows gets passes of its own for each row.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .._moments import var_dtype, widen

_HELD_ELEMENTS = 1 << 27  # gradients kept at one time
_BATCHED_ELEMENTS = 1 << 20  # up to here passes are batched; beyond, that only spoils the cache
_MAX_ROW_PASSES = 8192


class Site(NamedTuple):
    """Independent noise added to each element of a tensor of the graph."""

    tensor: Tensor
    std: Tensor


class SharedUse(NamedTuple):
    """One use of a noise variable that all rows share, such as a Gaussian weight."""

    tensor: Tensor
    variable: object  # its identity joins the uses
    std: Tensor
    gradient: Callable[[Tensor, Callable[[Tensor], Tensor]], Tensor]
    """From stacked gradients of some slices of `tensor`, and the function that selects them."""
    std_at_output: Tensor | None  # the equivalent Site, if each row uses the variable once


class _Layout(NamedTuple):
    axis: int | None  # None: the whole tensor feeds one row
    rows: Tensor  # the row that each slice along the axis feeds


Noise = Site | SharedUse
Gradients = list[list[Tensor]]  # by output, then by site


def _slices(tensor: Tensor, axis: int | None) -> Tensor:
    if axis is None:
        return tensor.reshape(1, -1)
    return tensor.movedim(axis, 0).reshape(tensor.shape[axis], -1)


def _backward(y: Tensor, sites: Sequence[Noise], cotangents: Tensor) -> Gradients:
    tensors = [site.tensor for site in sites]
    batch = max(1, _BATCHED_ELEMENTS // max(1, sum(t.numel() for t in tensors)))
    found: Gradients = []
    for part in cotangents.to(y.dtype).split(batch):
        batched = len(part) > 1
        grads = torch.autograd.grad(
            y,
            tensors,
            part if batched else part[0],
            True,
            allow_unused=True,
            is_grads_batched=batched,
        )
        found += [
            [g[k] if batched and g is not None else g for g in grads] for k in range(len(part))
        ]
    return found


def _locate(plain: Tensor, weighted: Tensor, weights: Tensor) -> _Layout | None:
    count, tolerance = len(weights), max(1e-3, 4 * torch.finfo(plain.dtype).eps)
    # A NaN in one row must not hide the layout of the others.
    plain, weighted = widen(plain), widen(weighted)
    if not torch.linalg.vector_norm(weighted).isfinite():
        plain, weighted = plain.nan_to_num(0, 0, 0), weighted.nan_to_num(0, 0, 0)
    allowed = tolerance * torch.linalg.vector_norm(weighted)

    def candidates() -> Iterator[_Layout]:
        for axis, size in enumerate(plain.shape):
            if size == count:
                yield _Layout(axis, torch.arange(count, device=plain.device))
        if count * torch.finfo(plain.dtype).eps > 1e-2 or tolerance > 1e-3:
            return  # neighbouring weights could not be told apart
        for axis in range(plain.dim()):
            a, b = _slices(plain, axis), _slices(weighted, axis)
            ratio = (a * b).sum(1) / (a * a).sum(1)
            rank = ((ratio.nan_to_num(1, 1, 1) - 1) * count).round().clamp(0, count - 1).long()
            yield _Layout(axis, weights.argsort()[rank])

    for layout in candidates():
        shape = [-1 if axis == layout.axis else 1 for axis in range(plain.dim())]
        mismatch = torch.addcmul(weighted, plain, weights[layout.rows].view(shape), value=-1)
        if torch.linalg.vector_norm(mismatch) <= allowed:
            return layout
    return None


def _factors(
    sites: Sequence[Noise], layouts: Sequence[_Layout], grads: Gradients
) -> Iterator[tuple[Tensor, Iterator[Tensor]]]:
    """Rows, and for each output a (rows, variables) gradient by noise of unit variance."""
    shared: dict[int, list[int]] = {}
    for i, site in enumerate(sites):
        if isinstance(site, SharedUse):
            shared.setdefault(id(site.variable), []).append(i)
    for i, (site, (axis, rows)) in enumerate(zip(sites, layouts, strict=True)):
        std = site.std
        if isinstance(site, SharedUse):
            once = len(shared[id(site.variable)]) == 1 and len(rows.unique()) == len(site.tensor)
            if site.std_at_output is None or not once or axis not in (0, None):
                continue
            std = site.std_at_output
            del shared[id(site.variable)]
        yield rows, (_slices(by_site[i] * std, axis) for by_site in grads)
    for uses in shared.values():
        for row in torch.cat([layouts[i].rows for i in uses]).unique():
            total = sum(
                _row_gradient(sites[i], layouts[i], row, [g[i] for g in grads]) for i in uses
            )
            yield row[None], iter((total * sites[uses[0]].std).flatten(1).unsqueeze(1))


def _row_gradient(use: Noise, layout: _Layout, row: Tensor, grads: list[Tensor]) -> Tensor:
    assert isinstance(use, SharedUse)
    index = (layout.rows == row).nonzero()[:, 0]

    def select(tensor: Tensor) -> Tensor:
        return tensor if layout.axis is None else tensor.index_select(layout.axis, index)

    return use.gradient(torch.stack([select(grad) for grad in grads]), select)


class _Accumulator:
    def __init__(self, y: Tensor, sites: Sequence[Noise], full: bool) -> None:
        self.y, self.full = y, full
        count, width = y.shape
        shape = (count, width, width) if full else (count, width)
        self.total = y.new_zeros(shape, dtype=var_dtype(y.dtype))
        held = max(1, _HELD_ELEMENTS // max(1, sum(site.tensor.numel() for site in sites)))
        self.blocks = [slice(k, min(k + held, width)) for k in range(0, width, held)]

    def gradients(self, sites: Sequence[Noise], block: slice, rows: Tensor) -> Gradients:
        basis = torch.eye(self.y.shape[1], device=self.y.device)[block]
        return _backward(self.y, sites, rows[:, None] * basis[:, None, :])

    def add(
        self,
        sites: Sequence[Noise],
        layouts: Sequence[_Layout],
        rows: Tensor,
        first: Gradients | None,
    ) -> None:
        """`rows` is 1 for the rows to differentiate. `first` is the first block's gradients."""
        for index, block in enumerate(self.blocks):
            grads = first or self.gradients(sites, block, rows)
            first = None
            if not self.full:
                for owners, factors in _factors(sites, layouts, grads):
                    norms = [torch.linalg.vector_norm(factor, dim=1) for factor in factors]
                    self.total[:, block].index_add_(0, owners, torch.stack(norms, 1).square())
                continue
            for other in self.blocks[index:]:
                both = grads if other is block else grads + self.gradients(sites, other, rows)
                for owners, factors in _factors(sites, layouts, both):
                    stacked = torch.stack(list(factors), 1)
                    products = stacked[:, : len(grads)] @ stacked[:, other.start - other.stop :].mT
                    self.total[:, block, other].index_add_(0, owners, products)

    def result(self) -> Tensor:
        return self.total.triu() + self.total.triu(1).mT if self.full else self.total


def _probe(y: Tensor, sites: Sequence[Noise], first: Gradients) -> list[_Layout | None]:
    count, width = y.shape
    generator = torch.Generator().manual_seed(0)
    weights = (1 + torch.randperm(count, generator=generator) / count).to(
        y.device, var_dtype(y.dtype)
    )
    mix = 1 + torch.rand(width, generator=generator)
    mix = (mix / mix[0] * (-1) ** torch.arange(width)).to(y.device)
    if len(first) < width or width > 3:
        plain, weighted = _backward(
            y, sites, torch.stack([weights * 0 + 1, weights])[..., None] * mix
        )
        return [_locate(*pair, weights) for pair in zip(plain, weighted, strict=True)]
    # With so few outputs, mixing their gradients is cheaper than another pass.
    layouts = []
    for i, weighted_grad in enumerate(_backward(y, sites, (weights[:, None] * mix)[None])[0]):
        mixed = first[0][i]
        for k in range(1, width):
            mixed = torch.add(mixed, first[k][i], alpha=float(mix[k]))
        layouts.append(_locate(mixed, weighted_grad, weights))
    return layouts


def output_covariance(y: Tensor, sites: Sequence[Noise], full: bool) -> Tensor:
    """For y of shape (rows, K): each row's variances, or with `full` its (K, K) covariance."""
    sites = [site for site in sites if site.tensor.numel()]
    sums, (count, width) = _Accumulator(y, sites, full), y.shape
    if not (y.requires_grad and y.numel() and sites):
        return sums.result()
    everyone = torch.ones(count, device=y.device)
    with torch.no_grad(), torch.autocast(y.device.type, enabled=False):
        first = sums.gradients(sites, sums.blocks[0], everyone)
        used = [i for i, grad in enumerate(first[0]) if grad is not None]
        if not used:
            return sums.result()
        sites, first = [sites[i] for i in used], [[grads[i] for i in used] for grads in first]
        whole = [
            _Layout(None, torch.tensor([row], device=y.device))
            for row in range(min(count, _MAX_ROW_PASSES))
        ]
        layouts = [whole[0]] * len(sites) if count == 1 else _probe(y, sites, first)
        variables = [getattr(site, "variable", site) for site in sites]
        mixed = {id(v) for v, layout in zip(variables, layouts, strict=True) if layout is None}
        if mixed and count * width > _MAX_ROW_PASSES:
            raise ValueError(
                f"some noise reaches several of the output's {count} rows, so each row needs "
                f"{width} backward passes of its own, more than {_MAX_ROW_PASSES} in all. If the "
                "batch is not the output's first axis, pass batch_dim to vp.convert; otherwise use "
                "a smaller batch"
            )
        located = [i for i, variable in enumerate(variables) if id(variable) not in mixed]
        if located:
            grads = [[by_site[i] for i in located] for by_site in first]
            sums.add([sites[i] for i in located], [layouts[i] for i in located], everyone, grads)  # type: ignore[misc]
        shared = [site for site, v in zip(sites, variables, strict=True) if id(v) in mixed]
        for layout in whole if shared else []:
            only = torch.zeros_like(everyone).index_fill_(0, layout.rows, 1)
            sums.add(shared, [layout] * len(shared), only, None)
    return sums.result()
