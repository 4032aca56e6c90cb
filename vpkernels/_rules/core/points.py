"""Sigma points: fixed numbers that stand in for a model's masks. They are a stored format."""

from collections.abc import Callable, Mapping
from typing import NamedTuple, Protocol

from torch import Tensor

from ...functional._channels import Terms
from .structure import map_leaves


class Place(NamedTuple):
    """What N points put in place of one draw. With s for the std of the mask, a value x becomes

    x (1 + s scale) + s |x| offset
    """

    axis: int | None  # of the channels, counted from the end; None: all elements share a number
    scale: Tensor  # (N, channels)
    offset: Tensor | None = None  # the same, for elementwise dropout of values of either sign


class Readout(NamedTuple):
    """How the N points' values y of one output, with K channels, give its moments.

    The mean is Σ weights y, and the spread is Σ var_weights (y − mean)².
    The variance adds a floor, and a share of the average over the channels of spread / units.
    """

    axis: int | None  # as for a place
    var_weights: Tensor  # (N, K), positive
    units: Tensor  # (K,), positive, as are the next two
    share: Tensor
    floor: Tensor
    shift: Tensor  # (K,): added to the mean, in stds
    terms: Terms | None = None  # a last correction, from each position's means and variances


class PointSource(Protocol):
    """What the method of points asks for: fitted points, or a survey of where they are needed."""

    @property
    def weights(self) -> Tensor:
        """(N,), positive and with a sum of 1: what each point counts in a mean."""

    def place(self, key: str, like: Tensor, mask_axis: int | None) -> Place | None:
        """For a draw that is applied to `like`. `mask_axis` is that of a shared mask's channels."""

    def readout(self, index: int, like: Tensor) -> Readout | None:
        """For the floating-point output of this index."""


def _suits(axis: int | None, channels: int, like: Tensor) -> bool:
    return axis is None or (like.dim() >= -axis and like.shape[axis] == channels)


class PointSet(NamedTuple):
    """The points that have been fitted to one model."""

    weights: Tensor
    places: Mapping[str, Place]  # by the module's path, a "#", and the draw's number in that module
    readouts: Mapping[int, Readout]

    def place(self, key: str, like: Tensor, mask_axis: int | None) -> Place | None:
        found = self.places.get(key)
        return found if found and _suits(found.axis, found.scale.shape[1], like) else None

    def readout(self, index: int, like: Tensor) -> Readout | None:
        found = self.readouts.get(index)
        return found if found and _suits(found.axis, found.floor.shape[0], like) else None

    def moved(self, move: Callable[[Tensor], Tensor]) -> "PointSet":
        return map_leaves(move, self)
