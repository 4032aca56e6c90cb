"""Calibration per channel: Adam on every site's terms, stopped by rows that are held out."""

import itertools
import math
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from .._backends.problems import DIRECTIONS
from .._backends.reference.affine import std_of
from .._convert.accuracy import worst
from .._convert.noise.cache import tensors_in
from .._moments import Moments, widen
from ..functional._channels import Step, Terms
from .adapter import Fit, ModelAdapter
from .examples import Budget, Example, bar, evidence_of, losses, mean_loss
from .judge import SURENESS
from .ranks import from_every_rank, summed

_HIDDEN = 32
_LEAST_POSITIONS = 8 * _HIDDEN  # on fewer, a readout would learn the samples' noise
_MOST_CHANNELS = 4096  # a vocabulary gets one gain: few inputs cannot fit a term for each word
_STEPS, _CHECKS, _RATE = 1000, 12, 0.1
_PLATEAU, _SKIP = 0.98, 0.2  # a check that gains less than this skips so much of the schedule
_STEP_PASSES, _LEAST_STEPS = 12, 24  # what a step costs, in plain passes
_FIRST_RHO = 0.02
PROMISING = 1.5  # times the error that is aimed at: from within this, more fitting may get there


def _by_channel(values: Tensor, axis: int) -> Tensor:
    rows = widen(values.detach()).movedim(axis, -1).reshape(-1, values.shape[axis])
    return rows.float().nan_to_num(0, 0, 0)


class _Site:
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


class _Sites(Mapping[str, _Site]):
    """Has whichever site it is asked for."""

    def __init__(self, generator: torch.Generator | None) -> None:
        self.generator = generator
        self.made: dict[str, _Site] = {}

    def __getitem__(self, site: str) -> _Site:
        return self.made.setdefault(site, _Site(self.generator))

    def __iter__(self) -> Iterator[str]:
        return (name for name, site in self.made.items() if site.raw)

    def __len__(self) -> int:
        return max(len(self.made), 1)


def try_once(adapter: ModelAdapter, examples: list[Example], per: str) -> None:
    """So that a model which will be refused is not sampled first."""
    for example in examples[:1]:
        terms = _Sites(torch.Generator()) if per == "channel" else {}
        adapter.outputs(example.inputs, Fit(adapter.fit().rhos, terms))


def _discover(
    adapter: ModelAdapter, examples: list[Example], generator: torch.Generator | None
) -> dict[str, _Site]:
    """The sites on the examples' paths. Those that feed an output directly get a readout."""
    sites, rhos = _Sites(generator), dict.fromkeys(adapter.fit().rhos, 0.0)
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
    merged: dict[str, _Site] = {}
    for found in from_every_rank({name: sites.made[name] for name in sites})[::-1]:
        merged |= found
    return merged


def _affordable_steps(budget: Budget) -> int:
    return min(max(int(budget.passes / _STEP_PASSES), _LEAST_STEPS), _STEPS)


def is_short_of_steps(budget: Budget) -> bool:
    """Whether a larger budget would give a fit more steps."""
    return _affordable_steps(budget) < _STEPS


class _Fitter:
    """The free parameters of a calibration per channel, and the best that they have been."""

    def __init__(
        self, adapter: ModelAdapter, kept: list[Example], held: list[Example], seed: int | None
    ) -> None:
        generator = None if seed is None else torch.Generator().manual_seed(seed)
        self.adapter, self.held = adapter, held
        self.sites, self.rho_sites = _discover(adapter, kept, generator), list(adapter.fit().rhos)
        self.logits = torch.full(
            (len(self.rho_sites),), math.log(_FIRST_RHO), dtype=torch.float64, device="cpu"
        )
        free = [raw for site in self.sites.values() for raw in site.raw.values()]
        self.parameters = [tensor.requires_grad_() for tensor in (*free, self.logits)]
        self.has_rho: list[bool] | None = None
        self.optimiser = torch.optim.Adam(
            self.parameters, _RATE, betas=(0.9, 0.98), eps=1e-12, foreach=True
        )
        order = torch.randperm(len(kept), generator=generator, device="cpu").tolist()
        self.examples = itertools.cycle([kept[index] for index in order])
        self.best, self.least_loss = Fit({}, {}), math.inf

    def _fit(self) -> Fit:
        rhos: dict[str, Any] = {
            site: self.logits[i].sigmoid() if self.has_rho is None or self.has_rho[i] else 0.0
            for i, site in enumerate(self.rho_sites)
        }
        return Fit(rhos, {name: site.terms() for name, site in self.sites.items()})

    def _step(self, rate: float) -> None:
        self.optimiser.zero_grad()
        if (example := next(self.examples, None)) is not None:  # a rank may have none
            loss = losses(self.adapter, self._fit(), example)
            if loss.requires_grad:
                loss.mean().backward(inputs=self.parameters)
        grads = [torch.zeros_like(p) if p.grad is None else p.grad for p in self.parameters]
        if len(from_every_rank(None)) > 1:
            grads = [summed(grad).to(grad) for grad in grads]
        for parameter, grad in zip(self.parameters, grads, strict=True):
            parameter.grad = grad.nan_to_num_(0, 0, 0)
        if self.has_rho is None:  # most sites are on no path, and any ρ but 0 would cost a product
            self.has_rho = (grads[-1] != 0).tolist()
        self.optimiser.param_groups[0]["lr"] = rate
        torch.nn.utils.clip_grad_norm_(self.parameters, 1.0)
        self.optimiser.step()

    @torch.no_grad()
    def _has_gained(self) -> bool:
        """Keeps the present fit if it is the best on the held-out rows."""
        rhos, terms = self._fit()
        now = Fit({site: float(rho) for site, rho in rhos.items()}, terms)
        loss, least = mean_loss(self.adapter, now, self.held), self.least_loss
        if loss <= least:
            self.best, self.least_loss = now, loss
        return loss <= _PLATEAU * least

    def run(self, steps: int, rate: float, budget: Budget, progress: bool) -> None:
        """One schedule: the rate rises for ten steps, and falls to 0 over the second half."""
        done, skipped, checks = 0.0, 0.0, 0
        most_checks = min(_CHECKS, max(steps // (2 * len(self.held) + 1), 2))  # each costs passes
        most_checks = min(from_every_rank(most_checks))
        with bar(None, progress, total=100, desc="fitting per channel", unit="%") as shown:
            for step in range(steps):
                self._step(rate * min((step + 1) / 10, 1.0, 2 * (1 - done)))
                is_late = any(from_every_rank(budget.is_spent()))
                done = 1.0 if is_late else (step + 1) / steps + skipped
                shown.update(min(int(100 * done), 100) - shown.n)
                if done * most_checks >= checks + 1 or done >= 1:
                    skip = _SKIP * (not self._has_gained() and done < 0.5)
                    skipped, checks = skipped + skip, int((done + skip) * most_checks)
                if done >= 1:
                    break

    def error(self) -> float:
        """The best fit's error on the held-out rows, as `vp.auto` would judge it."""
        evidence = evidence_of(lambda inputs: self.adapter.outputs(inputs, self.best), self.held)
        return worst(evidence, SURENESS).error(SURENESS)


def fit_channels(
    adapter: ModelAdapter,
    kept: list[Example],
    held: list[Example],
    budget: Budget,
    progress: bool,
    seed: int | None,
    aim: float | None = None,
) -> Fit:
    """The best calibration on the held-out rows, of those met on the way.

    While its error is near `aim` and falling toward it, the schedule runs again at a lower rate.
    """
    fitter = _Fitter(adapter, kept, held, seed)
    steps, before = min(from_every_rank(_affordable_steps(budget))), math.inf
    for rate in (_RATE, _RATE / 2, _RATE / 4):
        fitter.run(steps, rate, budget, progress)
        if aim is None or not fitter.best.rhos or budget.is_spent():
            break
        if not aim < (error := fitter.error()) <= min(PROMISING * aim, _PLATEAU * before):
            break
        before = error
    return fitter.best
