"""Batches as users give them."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from torch import Tensor, nn
from tqdm import tqdm

from .._moments import Moments
from .._reference import Inputs
from .._rules import map_leaves


class Batch(NamedTuple):
    """One item of the user's iterable, taken apart."""

    inputs: Inputs
    target: Any  # labels, if it came with any


def bar(items: Iterable[Any] | None, progress: bool, **options: Any) -> Any:
    return tqdm(items, leave=False, disable=not progress, **options)


def _trackable(value: Any) -> Any:
    """A loader may reuse its buffers, and an inference tensor cannot enter a graph."""
    if isinstance(value, Moments):
        return value.rearrange(_trackable)
    return value.detach().clone() if isinstance(value, Tensor) else value


def as_call(args: Any, kwargs: Mapping[str, Any] | None) -> Inputs:
    """Only a plain tuple is several arguments: a PackedSequence or a list is one."""
    return args if type(args) is tuple else (args,), dict(kwargs or {})


def _parsed(item: Any) -> Batch:
    inputs, target = item, None
    if type(item) in (tuple, list):
        if len(item) not in (1, 2):
            raise ValueError(
                f"a batch has {len(item)} parts, but must be an input, an (input, target) pair "
                "or a dict of keyword arguments. Pass unpack=, a function from a batch to those"
            )
        inputs, target = item[0], item[1] if len(item) == 2 else None
    call = ((), dict(inputs)) if isinstance(inputs, Mapping) else as_call(inputs, None)
    return Batch(map_leaves(_trackable, call), target)


def read_batches(
    batches: Iterable[Any],
    unpack: Callable[[Any], Any] | None,
    most: int | None,
    progress: bool,
    doing: str,
) -> Iterator[Batch]:
    if isinstance(batches, Tensor | Mapping | Moments):
        raise TypeError("batches must be an iterable of batches; for a single batch pass [batch]")
    try:
        total: Any = min(len(batches), most or math.inf)  # type: ignore[arg-type]
    except TypeError:
        total = most
    items = bar(itertools.islice(batches, most), progress, total=total, desc=doing, unit="batch")
    return (_parsed(item if unpack is None else unpack(item)) for item in items)


def on_device_of(model: nn.Module, inputs: Inputs) -> Inputs:
    """The inputs on the device of the model's parameters, if those have one."""
    devices = {parameter.device for parameter in model.parameters()}
    if len(devices) != 1:
        return inputs
    (device,) = devices
    return map_leaves(lambda x: x.to(device) if isinstance(x, Tensor) else x, inputs)
