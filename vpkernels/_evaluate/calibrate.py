"""Fitting ρ: to MC dropout without labels, or by the paper's validation likelihood."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, Literal, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from tqdm import tqdm

from .. import functional as vf
from .. import scores
from .._convert.intercept.structure import map_leaves, moments_in
from .._convert.options import check_samples
from .._moments import Moments, widen
from .._seeding import seeded
from ..functional._checks import non_negative
from .monte_carlo import Reference, as_call
from .std_error import log_std_ratio
from .subject import Subject

_STARTS = (1e-5, 1e-4, 1e-3, 1e-2, 0.1, 0.7)
_CANDIDATES = (0, 1e-5, 5e-5, 1e-4, 5e-4, 1e-3, 5e-3, 0.01, 0.02, *[i / 20 for i in range(1, 21)])
_ITERATIONS = 30
_MOST_CLASSES_INTEGRATED = 32  # the closed-form softmax is cheaper, but biased at large variances


class _Batch(NamedTuple):
    args: tuple
    kwargs: dict[str, Any]
    target: Any  # labels, or the sampled variances of the outputs


def _parsed(item: Any) -> _Batch:
    inputs, target = item, None
    if type(item) in (tuple, list):
        if len(item) not in (1, 2):
            raise ValueError(
                f"a batch has {len(item)} parts, but must be an input, an (input, target) pair "
                "or a dict of keyword arguments. Pass unpack=, a function from a batch to those"
            )
        inputs, target = item[0], item[1] if len(item) == 2 else None
    if isinstance(inputs, Mapping):
        return _Batch((), dict(inputs), target)
    return _Batch(*as_call(inputs, None), target)


def _from_every_rank(value: Any) -> list[Any]:
    if not (dist.is_available() and dist.is_initialized()):
        return [value]
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def _summed(values: Tensor) -> Tensor:
    return torch.stack(_from_every_rank(values.detach().cpu())).sum(0)


def _require_data(count: int) -> None:
    if sum(_from_every_rank(count)) == 0:
        raise ValueError("batches is empty")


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
def _fit_likelihood(subject: Subject, batches: Iterator[_Batch], noise_var: float | None) -> float:
    sites, totals, count = (
        subject.rhos(),
        torch.zeros(len(_CANDIDATES), dtype=torch.float64, device="cpu"),
        0,
    )
    for batch in batches:
        count += 1
        for index, rho in enumerate(_CANDIDATES):
            outputs = subject.outputs(batch.args, batch.kwargs, dict.fromkeys(sites, float(rho)))
            if not outputs:
                raise ValueError("the model has no floating-point output")
            totals[index] += _log_likelihood(outputs[0], batch.target, noise_var)
    _require_data(count)
    totals = _summed(totals).nan_to_num(-math.inf, neginf=-math.inf)  # a large ρ may overflow
    if not totals.max().isfinite():
        raise ValueError("the likelihood is not finite: check the data for NaN, and noise_var")
    return float(_CANDIDATES[int(totals.argmax())])


class _StdObjective:
    """The mean squared log ratio of propagated to sampled std, over all outputs and ranks."""

    def __init__(self, subject: Subject, batches: list[_Batch]) -> None:
        self.subject, self.batches, self.current = subject, batches, subject.rhos()

    def _errors(self, rhos: Mapping[str, Any]) -> Iterator[Tensor]:
        for batch in self.batches:
            outputs = self.subject.outputs(batch.args, batch.kwargs, {**self.current, **rhos})
            ratios = [
                log_std_ratio(y.var, var) for y, var in zip(outputs, batch.target, strict=True)
            ]
            yield torch.cat([ratio.flatten() for ratio in ratios]).square()

    def __call__(self, sites: list[str], rhos: Tensor, gradient: bool) -> tuple[float, Tensor]:
        totals, rhos = torch.zeros(2 + len(sites), dtype=torch.float64, device="cpu"), rhos.detach()
        with torch.set_grad_enabled(gradient):
            values = [rho.clone().requires_grad_(gradient) for rho in rhos]
            for errors in self._errors(dict(zip(sites, values, strict=True))):
                totals[:2] += totals.new_tensor([errors.sum().item(), len(errors)])
                if errors.requires_grad and values:
                    grads = torch.autograd.grad(
                        errors.sum(), values, allow_unused=True, materialize_grads=True
                    )
                    totals[2:] += torch.stack(grads)
        totals = _summed(totals)
        if not totals.isfinite().all():  # a large ρ compounds over many layers, and can overflow
            return math.inf, torch.ones_like(rhos)
        return float(totals[0] / totals[1].clamp_min(1)), totals[2:]


def _fit_monte_carlo(
    subject: Subject, batches: list[_Batch], progress: Callable[..., Any]
) -> dict[str, float]:
    objective = _StdObjective(subject, batches)
    every_site = list(objective.current)
    loss, reach = objective(
        every_site, torch.full((len(every_site),), 1e-6, dtype=torch.float64, device="cpu"), True
    )
    if loss == math.inf:
        raise ValueError("the model's variances are not finite on these batches")
    sites = [site for site, slope in zip(every_site, reach, strict=True) if slope != 0]
    if not sites:
        return {}
    ones = torch.ones(len(sites), dtype=torch.float64, device="cpu")
    tried = [(objective(sites, rho * ones, False)[0], rho * ones) for rho in _STARTS]
    # ρ spans five orders of magnitude, so take steps in its logit whose size ignores the slope's.
    logits = min(tried, key=lambda entry: entry[0])[1].logit()
    optimiser = torch.optim.Rprop([logits], lr=0.5, etas=(0.5, 1.3), step_sizes=(1e-3, 1.5))
    for _ in progress(range(_ITERATIONS), desc="fitting ρ"):
        loss, logits.grad = objective(sites, logits.sigmoid(), True)
        tried.append((loss, logits.sigmoid()))
        optimiser.step()
        logits.clamp_(-16, 10)
        if optimiser.state[logits]["step_size"].max() < 0.02:
            break
    before = torch.tensor(
        [objective.current[site] for site in sites], dtype=torch.float64, device="cpu"
    )
    tried += [(objective(sites, rhos, False)[0], rhos) for rhos in (before, 0 * ones)]
    return dict(zip(sites, min(tried, key=lambda entry: entry[0])[1].tolist(), strict=True))


def calibrate(
    model: nn.Module,
    batches: Iterable[Any],
    *,
    objective: Literal["monte_carlo", "likelihood"] = "monte_carlo",
    unpack: Callable[[Any], Any] | None = None,
    noise_var: float | None = None,
    max_batches: int | None = 8,
    samples: int = 100,
    seed: int | None = None,
    progress: bool = True,
) -> None:
    """Fit the ρ of a converted model, or of one built from vp.nn layers, in place.

    "monte_carlo" fits one ρ per site so that the outputs' std matches that of `samples` draws, and
    needs no labels. "likelihood" picks the one ρ under which the targets are most likely: class
    indices, or regression targets with observation variance `noise_var`.

    Each batch is an input, an (input, target) pair or a dict of keyword arguments; `unpack` maps
    any other form to one of these. At most `max_batches` are read, once. The model changes only at
    the very end. Under torch.distributed every rank must call this, and all get the same ρ.
    """
    subject = Subject(model)
    if objective not in ("monte_carlo", "likelihood"):
        raise ValueError(f'objective must be "monte_carlo" or "likelihood", got {objective!r}')
    if subject.method != "forward":
        raise ValueError(
            f"the {subject.method} method keeps correlations itself and needs no calibration"
        )
    if isinstance(batches, Tensor | Mapping | Moments):
        raise TypeError("batches must be an iterable of batches; for a single batch pass [batch]")
    check_samples(samples)
    if noise_var is not None:
        noise_var = non_negative(float(noise_var), "noise_var")

    def bar(items: Iterable[Any], **options: Any) -> Any:
        return tqdm(items, leave=False, disable=not progress, **options)

    def trackable(value: Any) -> Any:  # batches made under inference_mode cannot enter a graph
        return value.detach().clone() if isinstance(value, Tensor) else value

    total = (
        min(len(batches), max_batches or math.inf)
        if isinstance(batches, list | tuple)
        else max_batches
    )
    with torch.inference_mode(False), seeded(seed):
        items = bar(
            itertools.islice(batches, max_batches), total=total, desc="calibrating", unit="batch"
        )
        parsed = (_parsed(item if unpack is None else unpack(item)) for item in items)
        if objective == "likelihood":
            subject.store({}, everywhere=_fit_likelihood(subject, parsed, noise_var))
            return
        reference, held = Reference(subject.model), []
        for batch in parsed:
            args, kwargs = map_leaves(trackable, batch[:2])
            sampled = moments_in(reference.moments((args, kwargs), samples)[0])
            held.append(_Batch(args, kwargs, [y.var for y in sampled]))
        _require_data(len(held))
        subject.store(_fit_monte_carlo(subject, held, bar))
