"""Scoring many inputs, batch by batch."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from .._convert import Converted, on_device_of, read_batches
from .._methods import Classification

_NAMED = ("mutual_information", "entropy")


@torch.no_grad()
def score_pool(
    model: nn.Module,
    batches: Iterable[Any],
    score: str | Callable[[Classification], Tensor] = "mutual_information",
    *,
    class_dim: int | None = -1,
    unpack: Callable[[Any], Any] | None = None,
    progress: bool = True,
) -> Tensor:
    """One score for each row of a pool, in its order, on the CPU. Nothing else is kept.

    Args:
        model: A converted classifier. Batches are moved to its device.
        batches: A DataLoader, or any iterable of the forms that `calibrate` takes.
        score: "mutual_information" or "entropy", averaged over a row's pixels or tokens, padding
            included. Or a function from the result of `model.classify` to a tensor of (rows, ...).
        class_dim: As for `model.classify`.
        unpack: Maps a batch of any other form to one that `calibrate` takes.
        progress: Whether to show a progress bar.
    """
    converted = getattr(model, "_orig_mod", model)
    if not isinstance(converted, Converted):
        raise TypeError(f"score_pool takes the result of vp.convert, got {type(model).__name__}")
    if not callable(score) and score not in _NAMED:
        raise ValueError(f"score must be a function or one of {list(_NAMED)}, got {score!r}")
    while (found := _scores(converted, batches, score, class_dim, unpack, progress)) is None:
        if isinstance(batches, Iterator):
            raise RuntimeError(
                "some rows of the pool have sent the model over to sampling, and the batches "
                "cannot be read again. Call score_pool again, so that one method scores all rows"
            )
    return torch.cat(found) if found else torch.empty(0, device="cpu")


def _scores(
    converted: Converted,
    batches: Iterable[Any],
    score: str | Callable[[Classification], Tensor],
    class_dim: int | None,
    unpack: Callable[[Any], Any] | None,
    progress: bool,
) -> list[Tensor] | None:
    """Each batch's scores, or None if the spot check has changed the method on the way."""
    found: list[Tensor] = []
    for batch in read_batches(batches, unpack, None, progress, "scoring"):
        (args, kwargs), method = on_device_of(converted, batch.inputs), converted.method
        result = converted.classify(*args, class_dim=class_dim, **kwargs)
        if found and converted.method != method:
            return None
        if callable(score):
            found.append(score(result).to("cpu", copy=True))  # a view would keep its whole base
            continue
        values = getattr(result, score)
        rows = values.movedim(converted.engine.options.batch_dim, 0) if values.dim() > 1 else values
        found.append((rows.flatten(1).mean(1) if rows.dim() > 1 else rows.reshape(-1)).cpu())
    return found
