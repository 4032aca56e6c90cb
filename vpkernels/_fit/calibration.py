"""`vp.calibrate`: to MC dropout without labels, or by the paper's validation likelihood."""

import itertools
import math
import sys
import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn

from .. import functional as vf
from .. import scores
from .._accuracy import Agreement, Target, worst
from .._convert import BatchReader
from .._methods import method_entry
from .._moments import Moments, widen
from .._rules import NeedsCalibration, Refusal, check_samples, moments_in
from ..functional._checks import non_negative
from .adapter import Fit, ModelAdapter
from .examples import (
    Budget,
    Example,
    NotFinite,
    evidence_of,
    read_examples,
    require_noise,
    sampled,
    split,
    split_for_a_fit,
)
from .fit_channels import ChannelFitter
from .fit_sites import fit_sites
from .free_sites import try_once
from .points.fit import PointFitter
from .points.survey import Survey, surveyed
from .ranks import from_every_rank, summed
from .report import CalibrationReport
from .sampled_reference import ReferenceSampler

_CANDIDATES = (0, 1e-5, 5e-5, 1e-4, 5e-4, 1e-3, 5e-3, 0.01, 0.02, *[i / 20 for i in range(1, 21)])
_MOST_CLASSES_INTEGRATED = 32  # the closed-form softmax is cheaper, but biased at large variances
MOST_BATCHES = {"site": 8, "channel": 64}
_POINT_BATCHES = 256
_CLOSE, _FAR = 0.1, 0.3  # errors: one that needs no costlier fit, and one that no layers may keep


class TooFar(Refusal, ValueError):
    """No calibration brings a model of layers close to its MC dropout."""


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
    adapter: ModelAdapter, examples: list[Example], noise_var: float | None
) -> float | None:
    """The likeliest ρ for every site, or None if the present calibration is likelier."""
    present = adapter.fit()
    fits = [Fit(dict.fromkeys(present.rhos, float(rho)), {}) for rho in _CANDIDATES]
    totals = torch.zeros(len(fits) + 1, dtype=torch.float64, device="cpu")
    for example, (index, fit) in itertools.product(examples, enumerate([*fits, present])):
        args, kwargs = example.inputs
        if not (outputs := moments_in(adapter.run(args, kwargs, fit))):
            raise ValueError("the model has no floating-point output")
        totals[index] += _log_likelihood(outputs[0], example.target, noise_var)
    totals = summed(totals).nan_to_num(-math.inf, neginf=-math.inf)  # a large ρ may overflow
    if not totals.max().isfinite():
        raise ValueError("the likelihood is not finite: check the data for NaN, and noise_var")
    best = int(totals.argmax())
    return float(_CANDIDATES[best]) if best < len(fits) else None


def _measured(adapter: ModelAdapter, fit: Fit, held: list[Example]) -> Agreement | None:
    """The worst output on the held-out rows of every rank, or None if the method refuses."""
    try:
        own = evidence_of(lambda inputs: adapter.outputs(inputs, fit), held)
    except NeedsCalibration:
        own = None
    if None in (ranks := from_every_rank(own)):
        return None
    by_output = itertools.zip_longest(*ranks, fillvalue=[])
    return worst([list(itertools.chain(*parts)) for parts in by_output])


class _Fitted(NamedTuple):
    """A new calibration, and how it does on the held-out rows."""

    changes: Fit  # the part that is to be stored
    errors: Agreement | None

    def error(self) -> float:
        return math.inf if self.errors is None else self.errors.error()


def fit_and_store(
    adapter: ModelAdapter,
    examples: list[Example],
    kinds: Sequence[str],
    budget: Budget,
    progress: bool,
    seed: int | None,
) -> CalibrationReport:
    """Fits these kinds of calibration in turn, until one is close, and stores the best."""
    (kept, held), present, fits = split_for_a_fit(examples), adapter.fit(), []
    for per in kinds:
        if per == "site":
            some = kept[: MOST_BATCHES[per]] if kinds[1:] else kept
            fit = fit_sites(adapter, some, budget, progress)
        else:
            fit = ChannelFitter(adapter, kept, held, seed).fit(budget, progress)
        used = {s: rho for s, rho in fit.rhos.items() if per == "site" or rho or present.rhos[s]}
        errors = _measured(adapter, Fit({**present.rhos, **fit.rhos}, fit.terms), held)
        fits.append(_Fitted(Fit(used, fit.terms, present.points), errors))
        if fits[-1].error() <= _CLOSE:
            break
    return _stored_if_better(adapter, min(fits, key=_Fitted.error), held, budget)


def _stored_if_better(
    adapter: ModelAdapter, fitted: _Fitted, held: list[Example], budget: Budget
) -> CalibrationReport:
    """The new calibration replaces the present one only if it is better on held-out rows."""
    before, after = _measured(adapter, adapter.fit(), held), fitted.errors
    if after is None or after.error() == math.inf:
        raise NotFinite("the model's variances are not finite on these batches")
    notes = tuple(dict.fromkeys(budget.notes))
    report = CalibrationReport(before, after, True, notes)
    if before is not None and after.error() > before.error():
        report = CalibrationReport(before, before, False, notes)
    if adapter.engine is None and report.after.error() > _FAR:  # layers have no spot check
        raise TooFar(
            f"even when they are calibrated these layers have an error of "
            f"{report.after.error():.2f}, where {_FAR} is the limit, so the model is as it was. "
            "Use vp.auto(model, batches), which finds a method that is close"
        )
    if report.is_stored or adapter.engine is None:
        adapter.store(fitted.changes if report.is_stored else adapter.fit())
    return report


def _warn_of_other_noise(adapter: ModelAdapter, examples: list[Example]) -> tuple[str, ...]:
    """Returns the warning too, for the report. A converted model gives its own."""
    if adapter.engine is not None or not examples:
        return ()
    if not (left_out := adapter.left_out(*examples[0].inputs)):
        return ()
    note = (
        f"The layers do not propagate the noise of {', '.join(left_out)}. Put the vp.nn twin in "
        "its place, or use vp.convert(model)."
    )
    warnings.warn(note, stacklevel=3)
    return (note,)


def _fit_points(
    adapter: ModelAdapter,
    survey: Survey,
    examples: list[Example],
    budget: Budget,
    progress: bool,
    seed: int | None,
) -> CalibrationReport:
    """The new points replace any present ones only if they are better on held-out rows."""
    assert adapter.engine is not None
    (kept, held), present, points = split(examples), adapter.fit(), None
    if kept:
        fitter = PointFitter(adapter, survey, kept, seed)
        points = fitter.fit(adapter.engine.options.samples, budget, progress)
    fit = present._replace(points=next(filter(None, from_every_rank(points))))
    fitted = _Fitted(fit._replace(rhos={}), _measured(adapter, fit, held))
    return _stored_if_better(adapter, fitted, held, budget)


def _fit_to_labels(
    adapter: ModelAdapter, examples: list[Example], noise_var: float | None, seed: int | None
) -> CalibrationReport:
    rho = _fit_likelihood(adapter, examples, noise_var)
    reference = ReferenceSampler(adapter.model, seed or 0, adapter.target)
    held = [e._replace(halves=reference.halves(e.inputs, 100)) for e in examples[:1]]
    before = _measured(adapter, adapter.fit(), held)
    if rho is not None:
        adapter.store(Fit({}, {}), default=rho)
    elif adapter.engine is None:
        adapter.store(adapter.fit())
    after = _measured(adapter, adapter.fit(), held)
    assert after is not None
    note = "ρ was chosen by the labels' likelihood, and not to bring these errors down."
    return CalibrationReport(before, after, rho is not None, (note,))


def calibrate(
    model: nn.Module,
    batches: Iterable[Any],
    *,
    per: Literal["site", "channel"] | None = None,
    objective: Literal["monte_carlo", "likelihood"] = "monte_carlo",
    class_dim: int | None = None,
    unpack: Callable[[Any], Any] | None = None,
    noise_var: float | None = None,
    max_batches: int | Literal["auto"] | None = "auto",
    samples: int | None = None,
    seconds: float = 600.0,
    seed: int | None = None,
    progress: bool = True,
) -> CalibrationReport:
    """Fit a converted model, or one built from vp.nn layers, to its own MC dropout, in place.

    It returns a report of the error on held-out rows, before and after. The model changes only at
    the very end, and only for the better. Under torch.distributed every rank must call this, and
    all get the same result. For layers it states every ρ, and it raises `vp.Refusal` if their error
    is still beyond 0.3.

    Args:
        model: The result of `convert` with the forward method or with `method="points"`, or a
            model of `vp.nn` layers. For points it fits those, and `per` is not used.
        batches: Read once. Each is an input, a dict of keyword arguments, or a tuple of inputs that
            a target may follow. If the model could take that target too, `unpack` must say which
            it is. Every step of the fit runs one of them with gradients.
        per: "site" fits one ρ for each affine map. "channel" fits gains, coherent directions and a
            readout, which is several times as accurate and takes attention. It wants a few
            hundred rows or more, and holds a fifth of them out to stop on. By default a converted
            model is fitted per site. So are layers, and then per channel unless that is within 0.1.
        objective: "monte_carlo" needs no labels. "likelihood" picks the one ρ under which the
            targets are most likely: class indices, or regression targets.
        class_dim: The class axis, if the model gives logits. Then what `classify` returns is
            fitted and judged, in place of the logits' stds, and `classify` remembers the axis.
        unpack: Maps a batch of any other form to one of those above.
        noise_var: The variance of the observations, for regression targets.
        max_batches: The most that are read: by default 8 per site, 64 per channel and 256 for
            points. None is all.
        samples: Drawn for each batch: by default 100. Per channel and for points that falls to 32
            for many outputs, and to as few as 12 to keep within a quarter of `seconds`.
        seconds: A fit per channel or of points plans its steps for this time on a modest machine,
            sampling included. If the time runs out, any fit to samples stops early and warns.
        seed: Makes the result repeatable, unless it warns, and spares the global generator.
        progress: Whether to show progress bars and the report.
    """
    target = Target.fitted_by(class_dim)
    adapter = ModelAdapter(model, target)
    if objective not in ("monte_carlo", "likelihood"):
        raise ValueError(f'objective must be "monte_carlo" or "likelihood", got {objective!r}')
    if per is not None and per not in MOST_BATCHES:
        raise ValueError(f'per must be "site" or "channel", got {per!r}')
    if per == "channel" and objective == "likelihood":
        raise ValueError('objective="likelihood" chooses one ρ, so it cannot be per="channel"')
    has_points = adapter.method == "points"
    if has_points and objective == "likelihood":
        raise ValueError('objective="likelihood" chooses one ρ, so it cannot fit sigma points')
    if not method_entry(adapter.method).can_be_calibrated:
        raise ValueError(
            f"the {adapter.method} method keeps correlations itself and needs no calibration"
        )
    if not seconds > 0:
        raise ValueError(f"seconds must be positive, got {seconds!r}")
    kinds = [per or "site"]
    if per is None and adapter.engine is None and objective == "monte_carlo":
        kinds.append("channel")
    samples = 100 if samples is None and kinds == ["site"] and not has_points else samples
    if samples is not None:
        check_samples(samples)
    if noise_var is not None:
        noise_var = non_negative(float(noise_var), "noise_var")
    usual = _POINT_BATCHES if has_points else MOST_BATCHES[kinds[-1]]
    most = usual if max_batches == "auto" else max_batches
    with torch.inference_mode(False), torch.enable_grad():
        reader = BatchReader(adapter.model, unpack, needs_targets=objective == "likelihood")
        examples = read_examples(reader, batches, most, progress, seed)
        notes = _warn_of_other_noise(adapter, examples)
        if objective == "likelihood":
            report = _fit_to_labels(adapter, examples, noise_var, seed)
        else:
            # So that a model which will be refused is not sampled first.
            survey = surveyed(adapter, examples) if has_points else None
            if survey is None:
                try_once(adapter, examples, kinds[-1])
            reference = ReferenceSampler(adapter.model, seed, target)
            each = reference.nominal_seconds(examples[0].inputs) if examples else 1e-4
            budget = Budget(seconds, each)
            examples = sampled(reference, examples, samples, budget.share(1 / 4), progress)
            require_noise(examples)
            if survey is None:
                report = fit_and_store(adapter, examples, kinds, budget.share(0.6), progress, seed)
            else:
                report = _fit_points(adapter, survey, examples, budget.share(0.75), progress, seed)
            if budget.notes:
                warnings.warn(f"calibrate was cut short. {budget.notes[0]}", stacklevel=2)
    if adapter.engine is not None and class_dim is not None:
        adapter.engine.adjust(class_dim=class_dim)
    report = report._replace(notes=report.notes + notes)
    if progress:
        print(report, file=sys.stderr)
    return report
