"""The free parameters of a calibration per channel, and finding the sites that need them."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from .._backends.problems import DIRECTIONS
from .._formulas.affine import std_of
from .._moments import Moments, widen
from .._reference import tensors_in
from ..functional._channels import Step, Terms
from .adapter import Fit, ModelAdapter
from .examples import Example
from .ranks import from_every_rank

_HIDDEN = 32
_LEAST_POSITIONS = 8 * _HIDDEN  # on fewer, a readout would learn the samples' noise
_MOST_CHANNELS = 4096  # a vocabulary gets one gain: few inputs cannot fit a term for each word


def _by_channel(values: Tensor, axis: int) -> Tensor:
    rows = widen(values.detach()).movedim(axis, -1).reshape(-1, values.shape[axis])
    return rows.float().nan_to_num(0, 0, 0)


class FreeSite:
    """A site's free parameters, scaled to its first batch so that a step means the same in each."""

    reads_input = True

    def __init__(self, generator: torch.Generator | None) -> None:
        self.generator = generator
        self.raw: dict[str, Tensor] = {}
        self.scales: dict[str, Tensor] = {}
        self.ends: list[Tensor] = []  # to learn whether an output depends on this site directly

    def applied_to(self, step: Step) -> Moments:
        has_channels = step.axis is not None and step.y.shape[step.axis] <= _MOST_CHANNELS
        if not self.raw:
            with torch.no_grad():
                self._start(step, has_channels)
        if not has_channels:
            return step.y
        self.ends.append(step.y.var.detach().requires_grad_())
        return Moments(step.y.mean.detach(), self.ends[-1])

    def _start(self, step: Step, has_channels: bool) -> None:
        new = step.y.var.float().new_zeros
        self.raw["gain"] = new(step.y.shape[step.axis or -1] if has_channels else ())
        if step.axis is None or not has_channels:
            return
        mean, var = (_by_channel(t, step.axis) for t in step.x or step.y)
        floor = (0.01 * var.mean()).clamp_min(1e-20)
        features = torch.stack([mean, (var + floor).log()])
        spreads = features.var(1, correction=0)
        self.scales = {"floor": floor, "centres": features.mean(1)}
        self.scales["widths"] = (spreads + 0.1 * spreads.mean(1, keepdim=True) + 1e-12).sqrt()
        # Only in images do directions gain enough to pay for their pass over memory.
        if step.x is not None and step.axis < -2 and var.any():
            directions = self._random(DIRECTIONS, var.shape[1]).to(var)
            directions[0] = 1
            size = (std_of(var) @ directions.T).square().mean(0).sqrt().clamp_min(1e-20)
            typical = _by_channel(step.y.var, step.axis).mean(0)
            self.raw |= {"directions": directions / 3, "spread": new(len(typical), DIRECTIONS)}
            self.scales |= {"directions": 3 / size[:, None], "spread": 0.02 * typical[:, None]}

    def _random(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self.generator, device="cpu")

    def add_readout(self) -> None:
        widths, outputs = self.scales["widths"], len(self.raw["gain"])
        # Adam moves all of a unit's weights at once, so those of many inputs must weigh less.
        size = max(widths.numel() ** 0.5 / 6, 1.0)
        first = size * self._random(_HIDDEN, *widths.shape).to(widths)
        self.scales["hidden"] = 1 / (widths * 2 * size * widths.numel() ** 0.5)
        self.raw["hidden"], self.raw["hidden_bias"] = first, widths.new_zeros(_HIDDEN)
        self.raw["to_moments"] = widths.new_zeros(2 * outputs, _HIDDEN)

    def terms(self) -> Terms:
        raw, scales = self.raw, self.scales
        terms = Terms(raw["gain"].exp())
        if "directions" in raw:
            directions, spread = raw["directions"], raw["spread"].exp()
            terms = Terms(terms.gain, directions * scales["directions"], spread * scales["spread"])
        if "hidden" not in raw:
            return terms
        hidden = raw["hidden"] * scales["hidden"]
        bias = raw["hidden_bias"] - (hidden * scales["centres"]).sum((1, 2))
        return terms._replace(
            floor=scales["floor"],
            from_mean=hidden[:, 0].contiguous(),
            from_var=hidden[:, 1].contiguous(),
            hidden_bias=bias,
            to_moments=raw["to_moments"] * (3 / _HIDDEN),
        )


class _EverySite(Mapping[str, FreeSite]):
    """Has whichever site it is asked for."""

    def __init__(self, generator: torch.Generator | None) -> None:
        self.generator = generator
        self.made: dict[str, FreeSite] = {}

    def __getitem__(self, site: str) -> FreeSite:
        return self.made.setdefault(site, FreeSite(self.generator))

    def __iter__(self) -> Iterator[str]:
        return (name for name, site in self.made.items() if site.raw)

    def __len__(self) -> int:
        return max(len(self.made), 1)


def try_once(adapter: ModelAdapter, examples: list[Example], per: str) -> None:
    """Raises if the forward method refuses the model, even with this kind of calibration."""
    for example in examples[:1]:
        terms = _EverySite(torch.Generator()) if per == "channel" else {}
        adapter.outputs(example.inputs, Fit(adapter.fit().rhos, terms))


def discover_sites(
    adapter: ModelAdapter, examples: list[Example], generator: torch.Generator | None
) -> dict[str, FreeSite]:
    """The sites on the examples' paths. Those that feed an output directly get a readout."""
    sites, rhos = _EverySite(generator), dict.fromkeys(adapter.fit().rhos, 0.0)
    # Batches may come in a cycle of lengths, and a length may choose a path.
    by_shape = {tuple(t.shape for t in tensors_in(e.inputs)): e for e in examples}
    spread = examples[:: max(len(examples) // 4, 1)]
    for example in {id(e): e for e in (*spread, *list(by_shape.values())[:8])}.values():
        outputs = adapter.outputs(example.inputs, Fit(rhos, sites))
        total: Any = sum(y.var.sum() for y in outputs if y.var.requires_grad)
        if isinstance(total, Tensor):
            total.backward(inputs=[end for name in sites for end in sites[name].ends] or None)
        for site in (sites[name] for name in sites):
            values = sum(end.numel() for end in site.ends if end.grad is not None) * len(examples)
            if "hidden" not in site.raw and values >= _LEAST_POSITIONS * site.raw["gain"].numel():
                site.add_readout()
            site.ends.clear()
    for name in sites:
        sites[name].generator = None  # which has done its work, and need not travel between ranks
    merged: dict[str, FreeSite] = {}
    for found in from_every_rank({name: sites.made[name] for name in sites})[::-1]:
        merged |= found
    return merged
