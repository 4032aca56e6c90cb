"""`vp.auto`: the fastest method that is shown to be close enough on this model."""

import dataclasses
import math
import time
import warnings
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import nn

from .._convert.choice import Candidate, Choice
from .._convert.convert import convert
from .._convert.copying.model import ModelCopy, with_own_scripts
from .._convert.copying.objects import cloned, deep_copy
from .._convert.core.errors import NeedsCalibration, Refusal
from .._convert.core.structure import map_leaves, moments_in
from .._convert.methods.table import METHODS
from .._convert.model import Converted
from .._moments import Moments
from .._seeding import seeded
from .adapter import ModelAdapter
from .agreement import Halves, agreement, seconds_of, seconds_once
from .calibrate import MOST_BATCHES, fit_and_store
from .examples import Example, bar, read_batches, require_data, sampled, split
from .fit_channels import try_once
from .monte_carlo import ReferenceSampler
from .report import Agreement

_CHOSEN_HERE = ("method", "samples", "rho")
_MOST_SAMPLES = 10000
_HOPELESS = 10  # times the best candidate's seconds
_WORTH_A_FIT = 0.85  # a calibration is never faster than none, and times are no finer than this
_NAMES = {"site": "forward, calibrated per site", "channel": "forward, calibrated per channel"}


class Search:
    """Keeps the reference and each candidate that it has measured, whatever the tolerance."""

    def __init__(
        self,
        sampler: Converted,
        examples: list[Example],
        tolerance: float,
        seconds: float,
        progress: bool,
    ) -> None:
        self.start, self.seconds, self.progress = time.perf_counter(), seconds, progress
        self.net, self.options = sampler._estimator.net, sampler._estimator.options
        self.kept, held = split(examples)
        self.reference, self.tried = ReferenceSampler(sampler), dict[str, tuple[Candidate, Any]]()
        self.needs_calibration = False
        self.held: list[tuple[Example, list[Halves]]] = []
        # With these the reference's own error is about half of the tolerance.
        self.samples = 2 * min(max(round(1 / tolerance**2), 24), _MOST_SAMPLES)
        for example in bar(held, progress, desc="reference", unit="batch"):
            counts = (self.samples // 2,) * 2
            both = [moments_in(self.reference.moments(example.inputs, n)[0]) for n in counts]
            if not both[0]:
                raise ValueError("the model has no floating-point output")
            if not all(y.var.isfinite().all() for half in both for y in half):
                raise ValueError("the model's own samples are not finite: check it and the batches")
            parts = [tuple(map(example.counted, pair)) for pair in zip(*both, strict=True)]
            self.held.append((example, [Halves(pair, counts) for pair in parts]))
            if self._spent() * (1 + 1 / len(self.held)) > seconds / 4:
                break
        rows = [y.mean.movedim(self.options.batch_dim, 0) for y in both[0] if y.mean.dim() > 1]
        self.width = sum(y.shape[1:].numel() for y in rows)
        means = map_leaves(lambda x: x.mean if isinstance(x, Moments) else x, held[0].inputs)
        plain, (args, kwargs) = (
            ModelCopy(self.net, None, with_own_scripts),
            deep_copy(means, cloned),
        )
        self.plain_seconds = seconds_of(lambda: plain(*args, **kwargs))

    def _spent(self) -> float:
        return time.perf_counter() - self.start

    def _converted(self, **changes: Any) -> Converted:
        return Converted(self.net, 0.0, dataclasses.replace(self.options, **changes))

    def _agreement(self, model: Converted, held: list[tuple[Example, list[Halves]]]) -> Agreement:
        pairs: list[tuple[Moments, Halves]] = []
        for example, halves in held:
            outputs = moments_in(model._estimate(*example.inputs))
            pairs += zip(map(example.counted, outputs), halves, strict=True)
        return agreement(pairs)

    def _measured(self, name: str, model: Converted, found: Agreement) -> Candidate:
        seconds = seconds_of(ModelAdapter(model).timed_call(*self.held[0][0].inputs))
        errors = found.std_error, found.mean_error
        verdict = "too far" if all(map(math.isfinite, errors)) else "its moments are not finite"
        return Candidate(name, verdict, *errors, found.equivalent_samples, seconds)

    def _try(self, name: str, make: Callable[[], Converted], rival_seconds: float) -> None:
        if name in self.tried:
            return
        try:
            model = make()
            began, found = time.perf_counter(), self._agreement(model, self.held[:1])
            took, limit = time.perf_counter() - began, 2 + _HOPELESS * rival_seconds
            if took > limit:  # it may only have been checking the model and compiling kernels
                again = seconds_once(ModelAdapter(model).timed_call(*self.held[0][0].inputs))
                self.start += max(took - again, 0.0)  # warming up is outside the budget
                took = again
            if took > limit:  # it is not worth waiting for the rest
                errors = found.std_error, found.mean_error, found.equivalent_samples
                self.tried[name] = Candidate(name, "too far", *errors, took), model
            else:
                found = self._agreement(model, self.held) if len(self.held) > 1 else found
                self.tried[name] = self._measured(name, model, found), model
        except Refusal as cause:
            self.needs_calibration |= isinstance(cause, NeedsCalibration)
            self.tried[name] = Candidate(name, f"refused: {cause}"), None

    def _scatter(self, count: int, held: list[tuple[Example, list[Halves]]]) -> Agreement:
        """The errors of more samples than the reference has, from two runs of them."""
        model, pairs = self._converted(method="sampling", samples=count, seed=None), []
        for example, _ in held:
            runs = [moments_in(model._estimate(*example.inputs)) for _ in range(2)]
            for a, b in zip(*[map(example.counted, run) for run in runs], strict=True):
                pairs.append((a, Halves((a, b), (count, count))))
        of_both = agreement(pairs)[-1]
        return Agreement(of_both * 2**0.5, 1.0, count**-0.5, count, of_both)

    def _sampling(self, tolerance: float) -> tuple[Candidate, Converted]:
        """Both errors fall about as 1 / √samples, so each try tells how many the next needs."""
        count, held = max(round(0.5 / tolerance**2), 4), self.held[:2]
        # A draw may be lucky: an error from n values is itself off by 1 / √(2n). Allow twice that.
        values = sum(halves.moments[0].var.numel() for _, parts in held for halves in parts)
        aim = tolerance / (1 + math.sqrt(2 / max(values, 1)))
        for attempt in range(6):
            model = self._converted(method="sampling", samples=min(count, _MOST_SAMPLES))
            is_judged = count <= self.samples
            found = (
                self._agreement(model, held) if is_judged else self._scatter(model.samples, held)
            )
            excess = (max(found.std_error, found.mean_error) / aim) ** 2
            has_spare = attempt == 0 and excess < 0.7 and count > 4
            is_late = not is_judged and self._spent() > self.seconds
            if count >= _MOST_SAMPLES or is_late or not (excess > 1 or has_spare):
                break
            count = max(math.ceil(1.1 * count * min(max(excess, 0.25), 4)), 4)
        return self._measured(f"sampling, {model.samples} samples", model, found), model

    def _calibrated(self, per: str) -> Converted:
        model, left = self._converted(method="forward"), self.seconds - self._spent()
        try_once(ModelAdapter(model), self.kept, per)
        if self.kept and not self.kept[0].samples:
            self.kept = sampled(self.reference, self.kept, None, left / 3, self.progress)
        # A fit per site takes 40 passes over its batches, and should leave time for the other.
        left = self.seconds - self._spent()
        cost = 40 * 3 * (self.tried["forward"][0].seconds or 0)
        most = min(max(int(left / 4 / max(cost, 1e-9)), 1), MOST_BATCHES["site"] // 2)
        examples = self.kept[:most] if per == "site" else self.kept
        with torch.enable_grad():
            fit_and_store(ModelAdapter(model), examples, per, max(0.85 * left, 1.0), self.progress)
        return model

    def choose(self, tolerance: float) -> Converted:
        best, model = self._sampling(tolerance)
        sampling, shown = best, []
        per_sample = (best.seconds or 0) / model.samples

        def consider(name: str, make: Callable[[], Converted], least_seconds: float) -> Candidate:
            nonlocal best, model
            if name not in self.tried and least_seconds >= (best.seconds or 0):
                shown.append(Candidate(name, f"skipped: it cannot be faster than {best.name}"))
                return shown[-1]
            if name not in self.tried and self._spent() > self.seconds and name != "forward":
                shown.append(Candidate(name, "skipped: the time is up"))
                return shown[-1]
            self._try(name, make, best.seconds or 0)
            found, made = self.tried[name]
            errors = found.std_error, found.mean_error
            if all(error is not None and error <= tolerance for error in errors):
                found = found._replace(verdict="slower")
                if (found.seconds or 0) < (best.seconds or 0):
                    best, model = found, made
            shown.append(found)
            return found

        forward = consider("forward", lambda: self._converted(method="forward"), 0.0)
        floor = forward.seconds or 2 * self.plain_seconds
        consider(
            "adjoint",
            lambda: self._converted(method="adjoint"),
            floor
            + METHODS["adjoint"].passes_per_output
            * self.width
            * min(per_sample, self.plain_seconds),
        )
        for per, name in _NAMES.items():
            if forward.seconds is None and (per == "site" or not self.needs_calibration):
                shown.append(Candidate(name, "skipped: refused like the forward method"))
            else:
                consider(name, lambda per=per: self._calibrated(per), floor / _WORTH_A_FIT)  # type: ignore[misc]
        candidates = [
            c._replace(verdict="chosen") if c is best else c
            for c in (*shown, sampling if sampling is best else sampling._replace(verdict="slower"))
        ]
        model._warned = set()
        model.report = Choice(tuple(candidates), tolerance, self.samples, self.plain_seconds)
        return model


def auto(
    net: nn.Module,
    batches: Iterable[Any],
    *,
    tolerance: float = 0.1,
    seconds: float = 240.0,
    unpack: Callable[[Any], Any] | None = None,
    max_batches: int | None = 64,
    seed: int | None = None,
    progress: bool = True,
    **options: Any,
) -> Converted:
    """The fastest converted model that is within `tolerance` of MC dropout on held-out rows.

    It tries the forward method, its calibrations and the adjoint method. Sampling, with as many
    samples as it takes, always succeeds. The result's `report` says how each of them did.

    Args:
        net: The trained model, which is left as it is.
        batches: As for `calibrate`: unlabelled inputs like those to come, in batches of the size
            to come, since the fastest method depends on it. A fifth is held out.
        tolerance: For the std error, and for the mean's error in stds. 0.1 is about 10%.
        seconds: The time budget, which the calibrations keep to. The reference for one batch, and
            the check of the sampling method, are finished however long they take.
        unpack: Maps a batch of any other form to one that `calibrate` takes.
        max_batches: The most that are read; None is all.
        seed: For the search, and for the model if it samples. Timings may still change the choice.
        progress: Whether to show progress bars.
        **options: Those of `convert`, such as `outputs` and `noise`, other than the method's.
    """
    if not 0 < tolerance < math.inf or not seconds > 0:
        raise ValueError(f"tolerance and seconds must be positive, got {tolerance} and {seconds}")
    if taken := [name for name in _CHOSEN_HERE if name in options]:
        raise TypeError(f"auto chooses {taken[0]} itself; use vp.convert to set it")
    sampler = convert(net, method="sampling", seed=seed, **options)
    other = None if seed is None else seed + 1_000_003  # or the reference would repeat its draws
    with (
        torch.inference_mode(False),
        torch.no_grad(),
        seeded(other, only_torch=True),
        warnings.catch_warnings(),
    ):
        warnings.simplefilter("ignore", UserWarning)  # the chosen model's come at its next call
        parsed = read_batches(batches, unpack, max_batches, progress, "reading")
        examples = [Example(batch.inputs) for batch in parsed]
        require_data(len(examples))
        model = Search(sampler, examples, tolerance, seconds, progress).choose(tolerance)
    chosen: Any = model.report and model.report.chosen
    if (error := max(chosen.std_error, chosen.mean_error)) > tolerance:
        warnings.warn(
            f"{model.samples} samples, the most that were tried, leave an error of {error:.2f}. "
            "Outputs that seldom move, as after a ReLU or a saturated softmax, need very many: "
            "convert the model up to its logits, or allow more seconds or a larger tolerance",
            stacklevel=2,
        )
    return model
