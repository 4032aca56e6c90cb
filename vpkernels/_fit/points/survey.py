"""Finding the places at which a model draws, and the axis that holds the channels at each."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..._compat import FunctionHook
from ..._methods import Estimator, batched
from ..._moments import Moments
from ..._reference import ChannelTracker, Inputs, tensors_in
from ..._rules import Calibration, Place, Readout, Request, moments_in
from ..adapter import ModelAdapter
from ..examples import Example

_MOST_CHANNELS = 4096  # of an output: few inputs cannot fit a weight for each word of a vocabulary
_MOST_BATCHES = 8


class Channels(NamedTuple):
    """The axis along which a place or an output has numbers of its own, and its size."""

    axis: int | None = None
    size: int = 1


def _channels(like: Tensor, axis: int | None, known: Channels | None) -> Channels:
    """An axis holds channels only if it is not the first, and has had one size in every call."""
    if axis is None or like.dim() <= -axis or like.shape[axis] == 1:
        return Channels()
    found = Channels(axis, like.shape[axis])
    return found if known in (None, found) else Channels()


class Survey:
    """Stands in for points that are all 0, and notes what it is asked for."""

    def __init__(self) -> None:
        self.weights = torch.full((2,), 0.5, device="cpu")
        self.places: dict[str, Channels] = {}
        self.signed: set[str] = set()  # the places where elementwise dropout met a negative value
        self.outputs: dict[int, Channels] = {}
        self.tracker = ChannelTracker()
        self.device = torch.device("cpu")

    def place(self, key: str, like: Tensor, mask_axis: int | None) -> Place:
        axis = self.tracker.axis_of(like) if mask_axis is None else mask_axis
        self.places[key], self.device = _channels(like, axis, self.places.get(key)), like.device
        if mask_axis is None and bool((like < 0).any()):
            self.signed.add(key)
        return Place(None, torch.zeros(2, 1, device=like.device))

    def readout(self, index: int, like: Tensor) -> Readout:
        found = _channels(like, self.tracker.axis_of(like), self.outputs.get(index))
        self.outputs[index] = found if found.size <= _MOST_CHANNELS else Channels()
        ones = torch.ones(2, 1, device=like.device)
        return Readout(None, ones, ones[0], ones[0], ones[0], 0 * ones[0])

    @torch.no_grad()
    def watch(self, estimator: Estimator, inputs: Inputs) -> list[Moments]:
        """Runs one call, and returns its outputs without noise."""
        options = dataclasses.replace(estimator.options, method="points", samples=2)
        plan = estimator.plans.plan_for(inputs)
        with FunctionHook(self.tracker.call):
            found = batched(estimator, plan, inputs, Request(options, Calibration(points=self)))
        return moments_in(found.output)


def surveyed(adapter: ModelAdapter, examples: Sequence[Example]) -> Survey:
    """From a few of the batches, among them those of other shapes. It raises any refusal."""
    assert adapter.engine is not None
    survey, estimator = Survey(), adapter.engine.estimator
    by_shape = {tuple(t.shape for t in tensors_in(e.inputs)): e for e in examples}
    spread = examples[:: max(len(examples) // 3, 1)]
    for example in {id(e): e for e in (*spread, *list(by_shape.values())[:_MOST_BATCHES])}.values():
        survey.watch(estimator, example.inputs)
    return survey
