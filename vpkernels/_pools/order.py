"""Reading a loader so that the scores end in its data set's order, in one process or many."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    SequentialSampler,
    SubsetRandomSampler,
)


class Share(NamedTuple):
    """This process's part of a pool."""

    batches: Iterable[Any]
    is_distributed: bool = False  # then the ranks have consecutive parts, in their order


def _indices(sampler: Any, size: int, drops_last: bool) -> Sequence[int] | None:
    """The rows to score, in order, or None if the loader's own order is known to the user."""
    if isinstance(sampler, DistributedSampler):
        ranks = dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1
        if sampler.num_replicas != ranks:
            raise ValueError(
                f"the DistributedSampler is for {sampler.num_replicas} processes, but "
                f"torch.distributed has {ranks}. Give every process its own part"
            )
        rank = dist.get_rank() if ranks > 1 else 0
        return range(size * rank // ranks, size * (rank + 1) // ranks)
    if type(sampler) is RandomSampler and len(sampler) == size and not sampler.replacement:
        return range(size)
    if type(sampler) is SequentialSampler:
        return range(size) if drops_last else None
    if isinstance(sampler, Sequence | Tensor):
        return None
    subset = ", or a Subset" if isinstance(sampler, SubsetRandomSampler) else ""
    raise ValueError(
        f"the loader's {type(sampler).__name__} gives rows in an order that the scores could not "
        f"be matched with. Use a loader without that sampler{subset}"
    )


def share_of(batches: Iterable[Any]) -> Share:
    """A loader that shuffles, pads or drops rows is replaced by one that reads them in order."""
    if not isinstance(batches, DataLoader) or isinstance(batches.dataset, IterableDataset):
        return Share(batches)
    loader: Any = batches
    batching = loader.batch_sampler
    if batching is not None and type(batching) is not BatchSampler:
        raise ValueError(
            f"the loader's {type(batching).__name__} gives rows in an order that the scores could "
            "not be matched with. Use a loader with batch_size= and no batch_sampler"
        )
    owner = loader if batching is None else batching
    if (indices := _indices(owner.sampler, len(loader.dataset), owner.drop_last)) is None:
        return Share(batches)
    in_order = DataLoader(
        loader.dataset,
        None if batching is None else batching.batch_size,
        sampler=indices,
        num_workers=loader.num_workers,
        collate_fn=loader.collate_fn,
        pin_memory=loader.pin_memory,
        timeout=loader.timeout,
        worker_init_fn=loader.worker_init_fn,
        multiprocessing_context=loader.multiprocessing_context,
        generator=torch.Generator(),  # so that the user's generators stay as they are
    )
    return Share(in_order, isinstance(owner.sampler, DistributedSampler))
