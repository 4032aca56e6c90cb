"""Scoring many inputs, batch by batch."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from .._convert import Batch, BatchReader, ClassDim, Converted, on_device_of
from .._ensembles import Ensemble, members_of, with_moments
from .._fit import from_every_rank
from .._methods import Classification
from .._reference import real_positions
from .order import share_of

_NAMED = ("mutual_information", "entropy")
Score = str | Callable[[Classification], Tensor]


def _filler(scores: Tensor) -> float:
    """What stands at a position that does not count."""
    if scores.is_floating_point():
        return torch.nan
    return -100 if scores.dtype.is_signed else 0


def _joined(parts: list[Tensor]) -> Tensor:
    """The batches' scores as one tensor, in which shorter rows are filled up."""
    if not parts:
        return torch.empty(0, device="cpu")
    if len({part.dim() for part in parts}) > 1 or not parts[0].dim():
        raise ValueError("score must return a tensor of (rows, ...), with the same number of axes")
    sizes = [max(own) for own in zip(*[part.shape[1:] for part in parts], strict=True)]
    whole, start = parts[0].new_full((sum(map(len, parts)), *sizes), _filler(parts[0])), 0
    for part in parts:
        whole[(slice(start, start + len(part)), *map(slice, part.shape[1:]))] = part
        start += len(part)
    return whole


class _Scorer:
    """Scores the batches of one pool, by one method."""

    def __init__(
        self,
        model: Converted | Ensemble,
        score: Score,
        class_dim: ClassDim,
        mask: Callable[[Any], Tensor | None] | None,
    ) -> None:
        self.model, self.score, self.class_dim, self.mask = model, score, class_dim, mask
        self.members = members_of(model)

    def _real_positions(self, batch: Batch, inputs: Any, entropy: Tensor) -> Tensor | None:
        if entropy.dim() < 2:  # a row has one score, whatever its padding
            return None
        if self.mask is None:
            plan = self.members[0].engine.estimator.plans.plan_for(inputs)
            is_real = real_positions(inputs, plan.mask_position)
        else:
            is_real = self.mask(batch.given)
        if is_real is not None and is_real.shape != entropy.shape:
            raise ValueError(
                f"the mask has shape {tuple(is_real.shape)}, but the positions to score have "
                f"{tuple(entropy.shape)}. Pass mask=, a function from a batch to those that count, "
                "or to None for all"
            )
        return None if is_real is None else is_real.to(entropy.device, torch.bool)

    def _of_batch(self, batch: Batch) -> Tensor:
        args, kwargs = inputs = on_device_of(self.model, batch.inputs)
        result = self.model.classify(*args, class_dim=self.class_dim, **kwargs)
        is_real = self._real_positions(batch, inputs, result.entropy)
        values = self.score(result) if callable(self.score) else getattr(result, self.score)
        if is_real is not None and values.shape[: is_real.dim()] == is_real.shape:
            is_real = is_real.view(*is_real.shape, *[1] * (values.dim() - is_real.dim()))
            values = values.masked_fill(~is_real, _filler(values) if callable(self.score) else 0)
        if callable(self.score):
            return values.to("cpu", copy=True)  # a view would keep its whole base
        if values.dim() < 2:
            return values.reshape(-1).cpu()
        axis = self.members[0].engine.options.batch_dim
        counts = torch.ones_like(values) if is_real is None else is_real
        total, count = (t.movedim(axis, 0).flatten(1).sum(1) for t in (values, counts))
        return (total / count.clamp_min(1)).cpu()

    def of_pool(self, batches: Iterator[Batch]) -> list[Tensor] | None:
        """Each batch's scores, or None if the spot check has changed a method on the way."""
        found: list[Tensor] = []
        for batch in batches:
            methods = [member.method for member in self.members]
            found.append(self._of_batch(batch))
            if len(found) > 1 and methods != [member.method for member in self.members]:
                return None
        return found


@torch.no_grad()
def score_pool(
    model: nn.Module,
    batches: Iterable[Any],
    score: Score = "mutual_information",
    *,
    class_dim: ClassDim = "auto",
    mask: Callable[[Any], Tensor | None] | None = None,
    unpack: Callable[[Any], Any] | None = None,
    progress: bool = True,
) -> Tensor:
    """One score for each row of a pool, in its data set's order, on the CPU. Nothing else is kept.

    With a `DistributedSampler` every rank must call it. Each scores its own part, and all get the
    scores of the whole pool.

    Args:
        model: A classifier: converted, compiled, of `vp.nn` layers, or an ensemble. Batches are
            moved to its device.
        batches: A DataLoader, which may shuffle, or any iterable of the forms that `calibrate`
            takes.
        score: "mutual_information" or "entropy", averaged over a row's pixels or tokens. Or a
            function from the result of `model.classify` to a tensor of (rows, ...). If that has a
            value for each position, padding and the ends of shorter rows get NaN, or −100.
        class_dim: As for `model.classify`.
        mask: A function from a batch to the positions that count. By default it is the batch's
            `attention_mask`, if it has one.
        unpack: Maps a batch of any other form to one that `calibrate` takes.
        progress: Whether to show a progress bar.
    """
    if not callable(score) and score not in _NAMED:
        raise ValueError(f"score must be a function or one of {list(_NAMED)}, got {score!r}")
    scorer, share = _Scorer(with_moments(model), score, class_dim, mask), share_of(batches)
    reader = BatchReader(scorer.model, unpack)
    while (found := scorer.of_pool(reader.read(share.batches, None, progress, "scoring"))) is None:
        if isinstance(batches, Iterator):
            raise RuntimeError(
                "some rows of the pool have sent the model over to sampling, and the batches "
                "cannot be read again. Call score_pool again, so that one method scores all rows"
            )
    if not share.is_distributed:
        return _joined(found)
    return _joined([part for part in from_every_rank(_joined(found)) if len(part)])
