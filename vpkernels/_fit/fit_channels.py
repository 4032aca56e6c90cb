"""Calibration per channel: Adam on every site's terms, stopped by rows that are held out."""

import itertools
import math
from typing import Any

import torch

from .._accuracy import worst
from .._convert import bar
from .adapter import Fit, ModelAdapter
from .examples import Budget, Example, evidence_of, losses, mean_loss
from .free_sites import discover_sites
from .judge import SURENESS
from .ranks import from_every_rank, summed

_STEPS, _CHECKS, _RATE = 1000, 12, 0.1
_PLATEAU, _SKIP = 0.98, 0.2  # a check that gains less than this skips so much of the schedule
_STEP_PASSES, _LEAST_STEPS = 12, 24  # what a step costs, in plain passes
LEAST_CALLS = 2 * _LEAST_STEPS  # what the shortest fit takes, in calls of the calibrated model
_FIRST_RHO = 0.02
_GOING_ON = 0.6  # of the rate, for a second schedule
_TRIAL_SHARE, _HOPELESS = 8, 2.0  # one in so many steps shows an error of so many times the aim
_HOPELESS_AT_ONCE = 3.0  # the same after the fewest steps


def _affordable_steps(budget: Budget) -> int:
    return min(max(int(budget.passes / _STEP_PASSES), _LEAST_STEPS), _STEPS)


def is_short_of_steps(budget: Budget) -> bool:
    """Whether a larger budget would give a fit more steps."""
    return _affordable_steps(budget) < _STEPS


class ChannelFitter:
    """The free parameters of a calibration per channel, and the best that they have been."""

    def __init__(
        self, adapter: ModelAdapter, kept: list[Example], held: list[Example], seed: int | None
    ) -> None:
        generator = None if seed is None else torch.Generator().manual_seed(seed)
        self.adapter, self.held = adapter, held
        self.sites, self.rho_sites = (
            discover_sites(adapter, kept, generator),
            list(adapter.fit().rhos),
        )
        self.logits = torch.full(
            (len(self.rho_sites),), math.log(_FIRST_RHO), dtype=torch.float32, device="cpu"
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
        self.has_run = False

    def _fit(self) -> Fit:
        rhos: dict[str, Any] = {
            site: self.logits[i].sigmoid() if self.has_rho is None or self.has_rho[i] else 0.0
            for i, site in enumerate(self.rho_sites)
        }
        return Fit(rhos, {name: site.terms() for name, site in self.sites.items()})

    def _step(self, rate: float) -> None:
        self.optimiser.zero_grad()
        if (example := next(self.examples, None)) is not None:  # a rank may have none
            loss = losses(self.adapter.outputs(example.inputs, self._fit()), example)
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
    def _fixed_fit(self) -> Fit:
        rhos, terms, _ = self._fit()
        return Fit({site: float(rho) for site, rho in rhos.items()}, terms)

    def _has_gained(self) -> bool:
        """Keeps the present fit if it is the best on the held-out rows."""
        now = self._fixed_fit()
        loss, least = mean_loss(self.adapter, now, self.held), self.least_loss
        if loss <= least:
            self.best, self.least_loss = now, loss
        return loss <= _PLATEAU * least

    def _run(self, steps: int, rate: float, budget: Budget, progress: bool) -> None:
        """One schedule: the rate rises for ten steps, and falls to 0 over the second half.

        If the time runs short it falls sooner, since a fit that stops at full rate is much worse.
        """
        done, skipped, checks, time_left, left = 0.0, 0.0, 0, budget.countdown(), 1.0
        most_checks = min(_CHECKS, max(steps // (2 * len(self.held) + 1), 2))  # each costs passes
        most_checks = min(from_every_rank(most_checks))
        with bar(None, progress, total=100, desc="fitting per channel", unit="%") as shown:
            for step in range(steps):
                self._step(rate * min((step + 1) / 10, left, 2 * (1 - done)))
                left = min(from_every_rank(time_left()))
                done = 1.0 if left <= 0 else (step + 1) / steps + skipped
                shown.update(min(int(100 * done), 100) - shown.n)
                if done * most_checks >= checks + 1 or done >= 1:
                    skip = _SKIP * (not self._has_gained() and done < 0.5)
                    skipped, checks = skipped + skip, int((done + skip) * most_checks)
                if done >= 1:
                    break

    def _error(self) -> float:
        """The best fit's error on the held-out rows, as `vp.auto` would judge it."""
        evidence = evidence_of(lambda inputs: self.adapter.outputs(inputs, self.best), self.held)
        return worst(evidence, SURENESS).error(SURENESS)

    def fit(self, budget: Budget, progress: bool, aim: float | None = None) -> Fit:
        """The best calibration on the held-out rows, of those met on the way.

        Given an `aim`, a short schedule first tells whether that error is hopeless. A second call
        goes on from the first.
        """
        steps = min(from_every_rank(_affordable_steps(budget)))
        if aim is not None and steps > _LEAST_STEPS and not self.has_run:
            trial = max(steps // _TRIAL_SHARE, _LEAST_STEPS)
            self._run(trial, _RATE, budget, progress)
            if self._error() > (_HOPELESS if trial > _LEAST_STEPS else _HOPELESS_AT_ONCE) * aim:
                return self.best
        self._run(steps, _GOING_ON * _RATE if self.has_run else _RATE, budget, progress)
        self.has_run = True
        return self.best
