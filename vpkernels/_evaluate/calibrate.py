"""`vp.calibrate`: to MC dropout without labels, or by the paper's validation likelihood."""

import math
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Literal

import torch
from torch import Tensor, nn

from .. import functional as vf
from .. import scores
from .._convert.core.errors import NeedsCalibration
from .._convert.core.options import check_samples
from .._convert.core.structure import moments_in
from .._moments import Moments, widen
from .._seeding import seeded
from ..functional._checks import non_negative
from .adapter import Fit, ModelAdapter
from .examples import Batch, Example, mean_loss, read_batches, require_data, sampled, split, summed
from .fit_channels import fit_channels, try_once
from .fit_sites import fit_sites
from .monte_carlo import ReferenceSampler

_CANDIDATES = (0, 1e-5, 5e-5, 1e-4, 5e-4, 1e-3, 5e-3, 0.01, 0.02, *[i / 20 for i in range(1, 21)])
_MOST_CLASSES_INTEGRATED = 32  # the closed-form softmax is cheaper, but biased at large variances
MOST_BATCHES = {"site": 8, "channel": 64}


def _log_likelihood(output: Moments, target: Any, noise_var: float | None) -> float:
    if not isinstance(target, Tensor):
        raise ValueError(
            'objective="likelihood" needs batches of (input, target), the target a tensor'
        )
    target = target.to(output.mean.device)
    if target.is_floating_point():
        if noise_var is None:
            raise ValueError("regression targets need noise_var, the variance of the observations")
        if output.shape == (*target.shape, 1):
            target = target.unsqueeze(-1)
        return -scores.gaussian_nll(output, target, noise_var).sum().item()
    if (
        output.shape[:1] + output.shape[2:] != target.shape
        or len(output.shape) < 2
        or output.shape[1] < 2
    ):
        raise ValueError(
            f"an output of shape {tuple(output.shape)} needs two or more classes along axis 1 and "
            f"one class index for each, got a target of shape {tuple(target.shape)}"
        )
    are_probabilities = bool(((output.mean >= 0) & (output.mean <= 1)).all())
    if are_probabilities:
        weights = widen(output.mean)
    elif output.shape[1] <= _MOST_CLASSES_INTEGRATED:
        weights = scores.class_probabilities(output.rearrange(lambda t: t.movedim(1, -1))).movedim(
            -1, 1
        )
    else:
        weights = widen(vf.softmax(output, 1).mean)
    chosen = weights.gather(1, target.long().unsqueeze(1)) / weights.sum(1, keepdim=True)
    return chosen.clamp_min(1e-30).log().sum().item()


@torch.no_grad()
def _fit_likelihood(
    adapter: ModelAdapter, batches: Iterator[Batch], noise_var: float | None
) -> float:
    sites, count = adapter.fit().rhos, 0
    totals = torch.zeros(len(_CANDIDATES), dtype=torch.float64, device="cpu")
    for batch in batches:
        count += 1
        for index, rho in enumerate(_CANDIDATES):
            fit = Fit(dict.fromkeys(sites, float(rho)), {})
            outputs = moments_in(adapter.run(*batch.inputs, fit))
            if not outputs:
                raise ValueError("the model has no floating-point output")
            totals[index] += _log_likelihood(outputs[0], batch.target, noise_var)
    require_data(count)
    totals = summed(totals).nan_to_num(-math.inf, neginf=-math.inf)  # a large ρ may overflow
    if not totals.max().isfinite():
        raise ValueError("the likelihood is not finite: check the data for NaN, and noise_var")
    return float(_CANDIDATES[int(totals.argmax())])


def fit_and_store(
    adapter: ModelAdapter, examples: list[Example], per: str, seconds: float, progress: bool
) -> None:
    """The new calibration replaces the present one only if it is better."""
    if per == "site":
        fit, judges = fit_sites(adapter, examples, progress), examples
    else:
        fit, judges = fit_channels(adapter, examples, seconds, progress), split(examples)[1]
    present = adapter.fit()
    after = mean_loss(adapter, Fit({**present.rhos, **fit.rhos}, fit.terms), judges)
    if after == math.inf:
        raise ValueError("the model's variances are not finite on these batches")
    try:
        before = mean_loss(adapter, present, judges)
    except NeedsCalibration:
        before = math.inf
    if after <= before:
        used = {s: rho for s, rho in fit.rhos.items() if per == "site" or rho or present.rhos[s]}
        adapter.store(Fit(used, fit.terms))


def calibrate(
    model: nn.Module,
    batches: Iterable[Any],
    *,
    per: Literal["site", "channel"] = "site",
    objective: Literal["monte_carlo", "likelihood"] = "monte_carlo",
    unpack: Callable[[Any], Any] | None = None,
    noise_var: float | None = None,
    max_batches: int | Literal["auto"] | None = "auto",
    samples: int | None = None,
    seconds: float = 600.0,
    seed: int | None = None,
    progress: bool = True,
) -> None:
    """Fit a converted model, or one built from vp.nn layers, to its own MC dropout, in place.

    The model changes only at the very end, and only for the better. Under torch.distributed every
    rank must call this, and all get the same result.

    Args:
        model: The result of `convert` with the forward method, or a model of `vp.nn` layers.
        batches: Read once. Each is an input, an (input, target) pair or a dict of keyword
            arguments. Every step of the fit runs one of them with gradients.
        per: "site" fits one ρ for each affine map. "channel" fits gains, coherent directions and a
            readout, which is several times as accurate and takes attention. It wants a few
            hundred rows or more, and holds a fifth of them out to stop on.
        objective: "monte_carlo" needs no labels. "likelihood" picks the one ρ under which the
            targets are most likely: class indices, or regression targets.
        unpack: Maps a batch of any other form to one of those above.
        noise_var: The variance of the observations, for regression targets.
        max_batches: The most that are read: by default 8 per site and 64 per channel. None is all.
        samples: Drawn for each batch: by default 100. Per channel that falls to 32 for
            many outputs, and to as few as 12 to keep within a third of `seconds`.
        seconds: A fit per channel takes fewer steps if it would last longer, sampling included.
        seed: Makes the result repeatable, unless `seconds` binds, and spares the global generator.
        progress: Whether to show progress bars.
    """
    adapter, start = ModelAdapter(model), time.perf_counter()
    if objective not in ("monte_carlo", "likelihood"):
        raise ValueError(f'objective must be "monte_carlo" or "likelihood", got {objective!r}')
    if per not in MOST_BATCHES:
        raise ValueError(f'per must be "site" or "channel", got {per!r}')
    if per == "channel" and objective == "likelihood":
        raise ValueError('objective="likelihood" chooses one ρ, so it cannot be per="channel"')
    if adapter.method != "forward":
        raise ValueError(
            f"the {adapter.method} method keeps correlations itself and needs no calibration"
        )
    if not seconds > 0:
        raise ValueError(f"seconds must be positive, got {seconds!r}")
    samples = 100 if samples is None and per == "site" else samples
    if samples is not None:
        check_samples(samples)
    if noise_var is not None:
        noise_var = non_negative(float(noise_var), "noise_var")
    most = MOST_BATCHES[per] if max_batches == "auto" else max_batches
    with torch.inference_mode(False), torch.enable_grad(), seeded(seed, only_torch=True):
        parsed = read_batches(batches, unpack, most, progress, "calibrating")
        if objective == "likelihood":
            adapter.store(Fit({}, {}), default=_fit_likelihood(adapter, parsed, noise_var))
            return
        examples = [Example(batch.inputs) for batch in parsed]
        require_data(len(examples))
        try_once(adapter, examples, per)
        examples = sampled(
            ReferenceSampler(adapter.model), examples, samples, seconds / 3, progress
        )
        left = max(seconds - (time.perf_counter() - start), seconds / 4)
        fit_and_store(adapter, examples, per, left, progress)
