"""`vp.conformal`: running the labelled batches, and fitting each output."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from .._accuracy import MOMENTS, SETTLING_ROWS, Target, View
from .._convert import BatchReader, ClassDim, Converted, bar, on_device_of
from .._ensembles import members_of
from .._fit import Example, alone, read_examples
from .._moments import Moments, widen
from .._reference import real_positions
from ..nn._base import propagate
from .intervals import Residuals, fit_interval
from .outputs import IGNORED_CLASS, TargetKind
from .predictor import Conformal
from .report import ConformalReport, OutputReport
from .sets import SetFit, label_scores
from .statistics import Rows, least_rows
from .targets import aligned, kinds_of, plain_inputs, targets_of


class _Values(NamedTuple):
    """One batch of one output. A regression has one class."""

    ours: Moments  # (values, columns, classes)
    plain: Tensor  # the same
    targets: Tensor  # (values, columns)
    are_given: Tensor  # the same: where a target is neither missing nor padding
    rows: Tensor  # (values,)


def _settle_the_method(model: Converted, examples: list[Example], kinds: list[TargetKind]) -> None:
    """Lets the spot check decide, on what will be used: the class scores, or else the moments."""
    is_classifier = len(kinds) == 1 and kinds[0].is_class and kinds[0].output is None
    target = Target(View.SCORES, kinds[0].class_dim) if is_classifier else MOMENTS
    for example in examples[:SETTLING_ROWS] if model.checks else ():
        model.engine.check_now(target, on_device_of(model, example.inputs))
        verdict = model.engine.check.verdict
        if verdict is None or verdict.rows >= SETTLING_ROWS or verdict.refusal:
            return


def _along_tokens(is_real: Tensor, target: Tensor, separate: list[int]) -> Tensor | bool:
    """The mask, shaped to broadcast against a target that has its positions. Otherwise True."""
    for axis in range(1, target.dim()):
        if axis not in separate and (len(target), target.shape[axis]) == is_real.shape:
            return is_real.view([n if a in (0, axis) else 1 for a, n in enumerate(target.shape)])
    return True


class _Run:
    """Runs the converted and the plain model on the batches, as often as it is iterated."""

    def __init__(self, predictor: Conformal, examples: list[Example], progress: bool) -> None:
        self.model, self.examples, self.progress = predictor.model, examples, progress
        self.kinds, self.engine = predictor.kinds, members_of(self.model)[0].engine

    def __iter__(self) -> Iterator[list[_Values]]:
        shown = bar(self.examples, self.progress, desc="conformal", unit="batch")
        names = targets_of(self.examples[0].target)
        for number, example in enumerate(shown):
            args, kwargs = inputs = on_device_of(self.model, example.inputs)
            ours, (args, kwargs) = self.model(*args, **kwargs), plain_inputs(inputs)
            with propagate(self.model, False):
                plain = self.model(*args, **kwargs)
            position = self.engine.estimator.plans.plan_for(inputs).mask_position
            is_real, targets = real_positions(inputs, position), targets_of(example.target)
            parts = zip(ours, plain, map(targets.get, names), self.kinds, strict=True)
            yield [self._values(number, is_real, *part) for part in parts]

    def _values(
        self,
        number: int,
        is_real: Tensor | None,
        ours: Moments,
        plain: Tensor,
        target: Any,
        kind: TargetKind,
    ) -> _Values:
        target, separate = aligned(target, plain, kind), [axis for axis, _ in kind.separate]
        are_given = target != IGNORED_CLASS if kind.is_class else ~target.isnan()
        if is_real is not None:
            are_given = are_given & _along_tokens(is_real, target, separate)
        axis = self.engine.options.batch_dim % target.dim()
        rows = torch.arange(target.shape[axis], device=target.device) + (number << 32)
        rows = rows.view(-1, *[1] * (target.dim() - 1 - axis)).expand(target.shape)

        def flat(t: Tensor) -> Tensor:
            t, classes = (t, kind.class_axis) if kind.is_class else (t.unsqueeze(-1), -1)
            last = [*separate, classes % t.dim()]
            moved = t.movedim(last, list(range(-len(last), 0)))
            return moved.reshape(-1, kind.columns, moved.shape[-1])

        ours, plain, are_given = ours.rearrange(flat), flat(plain), flat(are_given)[..., 0]
        found = _Values(ours, plain, flat(target)[..., 0], are_given, flat(rows)[:, 0, 0])
        found = _Values(*[part[are_given.any(1)] for part in found])  # type: ignore[arg-type]
        is_finite = found.ours.mean.isfinite().all(2) & found.ours.var.isfinite().all(2)
        if (found.are_given & ~(is_finite & found.targets.isfinite())).any():
            raise ValueError("an output or a target is not finite. Mark a missing target with NaN")
        return found


def _summary(values: _Values, kind: TargetKind) -> list[Tensor]:
    """The little that is kept of a batch: a vocabulary's probabilities would not fit in memory."""
    ours, plain, targets, are_given, rows = values
    if kind.is_class:
        found = [label_scores(p, targets) for p in (ours.mean, plain)]
    else:
        mean, var, plain = (widen(t[..., 0]) for t in (*ours, plain))
        found = [(mean - targets).abs(), var, (plain - targets).abs()]
    return [rows.cpu(), are_given.cpu(), *[t.cpu().double() for t in found]]


def _rows(labels: Tensor, name: str, coverage: float, seed: int) -> Rows:
    rows = Rows.of(labels, seed)
    if rows.count < least_rows(coverage):
        raise ValueError(
            f"too few rows: {name} has targets in {rows.count}, and a coverage of {coverage:g} "
            f"needs at least {least_rows(coverage)}. Pass more batches, or ask for less coverage"
        )
    return rows


def _columns(
    name: str, kind: TargetKind, summary: list[Tensor], coverage: float, seed: int
) -> Iterator[tuple[str, Rows, list[Tensor]]]:
    """Each column's name and rows, and the summary of its values that have a target."""
    labels, *by_column = summary[0], *[t.transpose(0, 1).contiguous() for t in summary[1:]]
    places = np.ndindex(*[size for _, size in kind.separate])
    for place, (are_given, *found) in zip(places, zip(*by_column, strict=True), strict=True):
        own = f"{name}{list(place)}" if place else name
        yield own, _rows(labels[are_given], own, coverage, seed), [t[are_given] for t in found]


class _SetColumn(NamedTuple):
    """One column of a classifier's output."""

    name: str
    fits: list[SetFit]  # to our probabilities, and to the plain network's


def _judge_sets(
    run: _Run, columns: dict[int, list[_SetColumn]], coverage: float
) -> dict[int, list[OutputReport]]:
    """Set sizes need the thresholds, and so a second run."""
    for batch in run if columns else ():
        for index, own in columns.items():
            ours, plain, targets, are_given, _ = batch[index]
            for place, column in enumerate(own):
                given = are_given[:, place]
                for fit, probabilities in zip(column.fits, (ours.mean, plain), strict=True):
                    fit.describe(probabilities[given, place], targets[given, place])

    def report(column: _SetColumn) -> OutputReport:
        both = [fit.performance(coverage) for fit in column.fits]
        return OutputReport(column.name, True, column.fits[0].rows.count, *both)

    return {index: list(map(report, own)) for index, own in columns.items()}


def _fit(run: _Run, coverage: float, seed: int) -> tuple[list[Tensor], ConformalReport]:
    by_batch = [list(map(_summary, batch, run.kinds)) for batch in run]
    fitted, reports, set_columns = [], {}, {}
    for index, kind in enumerate(run.kinds):
        summary = [torch.cat(parts) for parts in zip(*[b[index] for b in by_batch], strict=True)]
        name = kind.key or kind.output or f"output {index}"
        columns = _columns(name, kind, summary, coverage, seed)
        if kind.is_class:
            own = set_columns[index] = [
                _SetColumn(name, [SetFit(scores, rows, coverage) for scores in both])
                for name, rows, both in columns
            ]
            numbers = [[column.fits[0].temperature, -column.fits[0].threshold] for column in own]
        else:
            fits = [
                fit_interval(n, Residuals(*found), rows, coverage) for n, rows, found in columns
            ]
            numbers, reports[index] = [fit for fit, _ in fits], [report for _, report in fits]
        fitted.append(torch.tensor(numbers, device="cpu").T.contiguous())
    reports |= _judge_sets(run, set_columns, coverage)
    outputs = tuple(report for index in sorted(reports) for report in reports[index])
    return fitted, ConformalReport(coverage, outputs)


def conformal(
    model: nn.Module,
    batches: Iterable[Any],
    *,
    coverage: float = 0.9,
    task: Literal["regression", "classification"] | None = None,
    class_dim: ClassDim = "auto",
    unpack: Callable[[Any], Any] | None = None,
    max_batches: int | None = None,
    seed: int = 0,
    progress: bool = True,
) -> Conformal:
    """A predictor whose intervals or sets of classes hold the targets as often as `coverage` says.

    For a regression its result has `mean`, `low` and `high`. For classes it has
    `probabilities` and `members`. Several tensors of targets give a tuple or a dict of results.

    The guarantee holds on average, for new rows that are drawn as the batches' rows were. It holds
    for each column, task and step by itself. For pixels, tokens and axes that vary in size, it is
    about the share of a row's targets that are covered.

    Args:
        model: Converted, compiled, of `vp.nn` layers, or an ensemble. It is left as it is.
        batches: Pairs of (input, target) that the network was not trained on. A target has the
            output's shape, without the class axis for classes. Targets of −100 or NaN are ignored,
            and so is the padding of an `attention_mask`. Names are matched with the outputs' names.
        coverage: The share of targets to cover.
        task: "regression" or "classification", for targets that could be either, such as 0.0 and
            1.0. Without it they raise an error.
        class_dim: The class axis of the logits, or None if each value is one logit. By default it
            is found as `classify` finds it. In a regression it marks an axis that is not pooled.
        unpack: Maps a batch of any other form to such a pair.
        max_batches: The most that are read. None is all.
        seed: It fixes the random split of the rows.
        progress: Whether to show progress bars.
    """
    if not 0 < coverage < 1:
        raise ValueError(f"coverage must be between 0 and 1, such as 0.9, got {coverage!r}")
    if task not in (None, "regression", "classification"):
        raise ValueError(f'task must be "regression" or "classification", got {task!r}')
    with torch.inference_mode(False), torch.no_grad(), alone():
        predictor = Conformal(model)
        reader, members = BatchReader(predictor, unpack, True), members_of(predictor.model)
        examples = read_examples(reader, batches, max_batches, progress, seed)
        kinds = kinds_of(members[0], examples, class_dim, task)
        for member in members:
            _settle_the_method(member, examples, kinds)
        predictor.freeze(kinds)
        predictor.store(*_fit(_Run(predictor, examples, progress), coverage, seed))
    return predictor
