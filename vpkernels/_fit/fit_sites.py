"""Fitting one ρ for each site to the sampled moments of the outputs."""

import math

import torch
from torch import Tensor

from .._convert import bar
from .adapter import Fit, ModelAdapter
from .examples import Budget, Example, NotFinite, losses
from .ranks import from_every_rank, summed

_STARTS = (1e-5, 1e-4, 1e-3, 1e-2, 0.1, 0.7)
_ITERATIONS = 30


def fit_sites(
    adapter: ModelAdapter, examples: list[Example], budget: Budget, progress: bool
) -> Fit:
    present = adapter.fit().rhos

    def objective(sites: list[str], rhos: Tensor, gradient: bool) -> tuple[float, Tensor]:
        totals = torch.zeros(2 + len(sites), dtype=torch.float64, device="cpu")
        with torch.set_grad_enabled(gradient):
            values = [rho.float().requires_grad_(gradient) for rho in rhos.detach()]  # MPS's widest
            fit = Fit({**present, **dict(zip(sites, values, strict=True))}, {})
            for example in examples:
                errors = losses(adapter.outputs(example.inputs, fit), example)
                totals[:2] += totals.new_tensor([errors.sum().item(), len(errors)])
                if errors.requires_grad and values:
                    grads = torch.autograd.grad(
                        errors.sum(), values, allow_unused=True, materialize_grads=True
                    )
                    totals[2:] += torch.stack(grads)
        totals = summed(totals)
        if not totals.isfinite().all():  # a large ρ compounds over many layers, and can overflow
            return math.inf, torch.ones_like(rhos)
        return float(totals[0] / totals[1].clamp_min(1)), totals[2:]

    ones = torch.ones(len(present), dtype=torch.float64, device="cpu")
    loss, reach = objective(list(present), 1e-6 * ones, True)
    if loss == math.inf:
        raise NotFinite("the model's variances are not finite on these batches")
    sites = [site for site, slope in zip(present, reach, strict=True) if slope != 0]
    if not sites:
        return Fit({}, {})
    ones = ones[: len(sites)]
    tried = [(objective(sites, rho * ones, False)[0], rho * ones) for rho in _STARTS]
    # ρ spans five orders of magnitude, so take steps in its logit whose size ignores the slope's.
    logits = min(tried, key=lambda entry: entry[0])[1].logit()
    optimiser = torch.optim.Rprop([logits], lr=0.5, etas=(0.5, 1.3), step_sizes=(1e-3, 1.5))
    for _ in bar(range(_ITERATIONS), progress, desc="fitting ρ"):
        if any(from_every_rank(budget.is_spent())):
            break
        loss, logits.grad = objective(sites, logits.sigmoid(), True)
        tried.append((loss, logits.sigmoid()))
        optimiser.step()
        logits.clamp_(-16, 10)
        if optimiser.state[logits]["step_size"].max() < 0.02:
            break
    tried.append((objective(sites, 0 * ones, False)[0], 0 * ones))
    best = min(tried, key=lambda entry: entry[0])[1]
    return Fit(dict(zip(sites, best.tolist(), strict=True)), {})
