"""The free parameters behind a set of sigma points, scaled so that one learning rate suits all."""

import torch
from torch import Tensor

from ..._moments import Moments
from ..._rules import Place, PointSet, Readout
from ...functional._channels import Step
from ..free_sites import FreeSite
from .survey import Channels, Survey

# All points move the mean together, so the part that they share takes smaller steps.
_SHARED_PART = 0.3
_FIRST_SHARE, _FIRST_FLOOR = 0.05, 0.01  # of a channel's typical variance
_SHIFT_SCALE = 0.3
_MOST_CORRECTED_CHANNELS = 64


def _centred(raw: Tensor) -> Tensor:
    return raw - (1 - _SHARED_PART) * raw.mean(0)


class _FreeReadout:
    """The parameters of one output's readout."""

    def __init__(self, channels: Channels, count: int, device: torch.device) -> None:
        self.axis, self.units = channels.axis, torch.ones(channels.size, device=device)
        shapes = {"var": (count, channels.size), "gain": ()}
        shapes |= dict.fromkeys(("share", "floor", "shift"), (channels.size,))
        self.raw = {name: torch.zeros(shape, device=device) for name, shape in shapes.items()}
        self.correction: FreeSite | None = None
        self.has_units = False

    def take_units(self, y: Moments, generator: torch.Generator | None) -> None:
        """Scales the floor, the share and the correction to these moments of the output."""
        var = y.var.float().nan_to_num(0, 0, 0)
        rows = (
            var.reshape(-1, 1) if self.axis is None else var.movedim(self.axis, -1).flatten(0, -2)
        )
        self.units, self.has_units = (rows.mean(0) + 1e-3 * rows.mean()).clamp_min(1e-30), True
        if self.axis is not None and len(self.units) <= _MOST_CORRECTED_CHANNELS:
            self.correction = FreeSite(generator)
            self.correction.applied_to(Step(y, self.axis))
            self.correction.add_readout()

    def parameters(self) -> list[Tensor]:
        return [*self.raw.values(), *(self.correction.raw.values() if self.correction else ())]

    def fitted(self, weights: Tensor) -> Readout:
        raw, units = self.raw, self.units if self.has_units else 1e-30 * self.units
        return Readout(
            self.axis,
            weights[:, None] * (raw["var"] + raw["gain"]).exp(),
            self.units,
            _FIRST_SHARE * units * raw["share"].exp(),
            _FIRST_FLOOR * units * raw["floor"].exp(),
            _SHIFT_SCALE * raw["shift"],
            None if self.correction is None else self.correction.terms(),
        )


class FreePoints:
    """What a fit changes. `fitted` gives the points that it stands for, with gradients."""

    def __init__(
        self, survey: Survey, count: int, size: float, generator: torch.Generator | None
    ) -> None:
        """The points start as Gaussian noise of this `size`, centred over the points."""
        self.survey, self.count, self.size, self.generator = survey, count, size, generator
        self.logits = torch.zeros(count, device=survey.device)
        self.places = {
            key: [self._noise(count, channels.size) for _ in range(1 + (key in survey.signed))]
            for key, channels in survey.places.items()
        }
        self.readouts = {
            index: _FreeReadout(channels, count, survey.device)
            for index, channels in survey.outputs.items()
        }

    def _noise(self, count: int, channels: int) -> Tensor:
        noise = torch.randn(count, channels, generator=self.generator, device="cpu")
        return self.size * (noise - noise.mean(0)).to(self.survey.device)

    @torch.no_grad()
    def start_from(self, other: "FreePoints") -> None:
        """Takes over as many of another fit's points as there is room for, the weightiest first."""
        kept = other.logits.argsort(descending=True)[: self.count]
        for key, own in self.places.items():
            for mine, theirs in zip(own, other.places[key], strict=True):
                mine += theirs.mean(0)
                mine[: len(kept)] = theirs[kept]

    def parameters(self) -> list[Tensor]:
        of_places = [tensor for raw in self.places.values() for tensor in raw]
        of_readouts = [tensor for own in self.readouts.values() for tensor in own.parameters()]
        return [self.logits, *of_places, *of_readouts]

    def fitted(self) -> PointSet:
        weights = self.logits.softmax(0)
        places = {
            key: Place(self.survey.places[key].axis, *map(_centred, raw))
            for key, raw in self.places.items()
        }
        return PointSet(weights, places, {i: r.fitted(weights) for i, r in self.readouts.items()})
