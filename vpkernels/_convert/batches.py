"""Batches as users give them."""

import inspect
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
    given: Any  # the item itself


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


def _could_take_a_tensor(parameter: inspect.Parameter) -> bool:
    """A flag or a number with a default is no place for a part of a batch."""
    default = parameter.default
    return default is parameter.empty or default is None or isinstance(default, Tensor)


class BatchReader:
    """Takes batches apart by what the model's signature allows, and asks if that leaves doubt."""

    def __init__(
        self, model: nn.Module, unpack: Callable[[Any], Any] | None, needs_targets: bool = False
    ) -> None:
        self.unpack, self.needs_targets = unpack, needs_targets
        given = inspect.signature(model.forward).parameters.values()
        named = [p for p in given if p.kind <= p.POSITIONAL_OR_KEYWORD]
        self.least = sum(p.default is p.empty for p in named)  # of the positional arguments
        self.most: float = len(list(itertools.takewhile(_could_take_a_tensor, named)))
        if self.most == len(named) and any(p.kind is p.VAR_POSITIONAL for p in given):
            self.most = math.inf

    def _inputs_and_target(self, parts: tuple | list) -> tuple[Any, Any]:
        first, count = parts[0], len(parts)
        # A DataLoader turns every tuple into a list, at both levels.
        if type(parts) is list and type(first) is list and 1 < len(first) <= self.most:
            first = tuple(first)
        if count == 1 or (count == 2 and parts[1] is None):
            return first, None
        if count == 2 and (isinstance(first, Mapping) or type(first) is tuple):
            return first, parts[1]
        if count == self.least and not self.needs_targets:
            return tuple(parts), None
        is_last_a_target = self.needs_targets or self.most < count
        if is_last_a_target and max(self.least, 1) == count - 1:
            return tuple(parts[:-1]), parts[-1]
        raise ValueError(
            f"a batch has {count} parts, and the model's arguments do not say which of them are "
            "inputs. Pass unpack=, a function from a batch to a tuple of the inputs and a target: "
            "unpack=lambda b: ((b[0], b[1]), None) for two inputs, or unpack=lambda b: ((b[0],), "
            "b[1]) for an input and its label"
        )

    def parsed(self, given: Any) -> Batch:
        item = given if self.unpack is None else self.unpack(given)
        has_parts = type(item) in (tuple, list) and len(item) > 0
        inputs, target = self._inputs_and_target(item) if has_parts else (item, None)
        call = ((), dict(inputs)) if isinstance(inputs, Mapping) else as_call(inputs, None)
        return Batch(map_leaves(_trackable, call), target, given)

    def read(
        self, batches: Iterable[Any], most: int | None, progress: bool, doing: str
    ) -> Iterator[Batch]:
        if isinstance(batches, Tensor | Mapping | Moments):
            raise TypeError(
                "batches must be an iterable of batches; for a single batch pass [batch]"
            )
        try:
            total: Any = min(len(batches), most or math.inf)  # type: ignore[arg-type]
        except TypeError:
            total = most
        items = itertools.islice(batches, most)
        return map(self.parsed, bar(items, progress, total=total, desc=doing, unit="batch"))


def on_device_of(model: nn.Module, inputs: Inputs) -> Inputs:
    """The inputs on the device of the model's parameters, if those have one."""
    devices = {parameter.device for parameter in model.parameters()}
    if len(devices) != 1:
        return inputs
    (device,) = devices
    return map_leaves(lambda x: x.to(device) if isinstance(x, Tensor) else x, inputs)
