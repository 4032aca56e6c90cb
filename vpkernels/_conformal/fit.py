"""`vp.conformal`: running the labelled batches, and fitting each output."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .._accuracy import MOMENTS, SETTLING_ROWS, Target, View
from .._convert import Converted, bar, on_device_of
from .._fit import Example, alone, read_examples
from .._moments import Moments, widen
from .._rules import map_leaves
from ..nn._base import propagate
from .intervals import Residuals, fit_interval
from .outputs import IGNORED_CLASS, TargetKind, check_shapes, targets_of
from .predictor import Conformal
from .report import ConformalReport, OutputReport, Performance
from .sets import SetFit, label_scores
from .statistics import Rows, least_rows

_MOST_CHANNELS = 16  # a longer last axis of a dense output holds positions, not separate outputs


class _Values(NamedTuple):
    """One batch of one output, as (values, classes or columns) and with each value's row."""

    ours: Moments
    plain: Tensor
    targets: Tensor  # (values, columns), or (values, 1) for classes
    rows: Tensor


def _kinds_of(examples: list[Example], dim: int) -> list[TargetKind]:
    batches = [targets_of(example.target) for example in examples]
    if any(batch.keys() != batches[0].keys() for batch in batches):
        raise ValueError("the batches do not all have the same tensors of targets")
    kinds = []
    for key, first in batches[0].items():
        shapes = [batch[key].shape for batch in batches]
        sizes = {shape[dim] if len(shape) > max(dim, -dim - 1, 1) else 1 for shape in shapes}
        is_separate = len(sizes) == 1 and (first.dim() == 2 or max(sizes) <= _MOST_CHANNELS)
        columns = max(sizes) if is_separate and first.is_floating_point() else 1
        name = key if isinstance(key, str) else None
        kinds.append(TargetKind(name, not first.is_floating_point(), columns))
    return kinds


def _settle_the_method(model: Converted, examples: list[Example], target: Target) -> None:
    """Lets the spot check decide, on what will be used: the class scores, or else the moments."""
    for example in examples[:SETTLING_ROWS] if model.checks else ():
        model.engine.check_now(target, on_device_of(model, example.inputs))
        verdict = model.engine.check.verdict
        if verdict is None or verdict.rows >= SETTLING_ROWS or verdict.refusal:
            return


class _Run:
    """Runs the converted and the plain model on the batches, as often as it is iterated."""

    def __init__(self, predictor: Conformal, examples: list[Example], progress: bool) -> None:
        self.model, self.examples, self.progress = predictor.model, examples, progress
        self.kinds, class_dim = predictor.picker.kinds, predictor.picker.class_dim
        self.dim = -1 if class_dim is None else class_dim

    def __iter__(self) -> Iterator[list[_Values]]:
        shown = bar(self.examples, self.progress, desc="conformal", unit="batch")
        for number, example in enumerate(shown):
            args, kwargs = inputs = on_device_of(self.model, example.inputs)
            ours = self.model(*args, **kwargs)
            args, kwargs = map_leaves(
                lambda x: x.mean if isinstance(x, Moments) else x.clone(), inputs
            )
            with propagate(self.model, False):
                plain = self.model(*args, **kwargs)
            parts = zip(ours, plain, targets_of(example.target).values(), self.kinds, strict=True)
            yield [self._values(number, *part) for part in parts]

    def _values(
        self, number: int, ours: Moments, plain: Tensor, target: Tensor, kind: TargetKind
    ) -> _Values:
        target = target.to(plain.device, None if target.is_floating_point() else torch.int64)
        check_shapes(ours.mean, target, kind, self.dim)
        target = target.unsqueeze(self.dim % plain.dim()) if kind.is_class else target
        axis = self.model.engine.options.batch_dim % target.dim()
        rows = torch.arange(target.shape[axis], device=target.device) + (number << 32)
        rows = rows.view(-1, *[1] * (target.dim() - 1 - axis)).expand(target.shape)

        def flat(t: Tensor) -> Tensor:
            has_axis = kind.is_class or kind.columns > 1
            return t.movedim(self.dim, -1).flatten(0, -2) if has_axis else t.reshape(-1, 1)

        found = _Values(ours.rearrange(flat), flat(plain), flat(target), flat(rows)[:, 0])
        is_counted = found.targets != IGNORED_CLASS if kind.is_class else ~found.targets.isnan()
        kept = is_counted.any(1)
        found = _Values(found.ours[kept], *[t[kept] for t in found[1:]])
        if not all(t.isfinite().all() for t in found.ours) or found.targets.isinf().any():
            raise ValueError("an output or a target is not finite. Mark a missing target with NaN")
        return found


def _summary(values: _Values, kind: TargetKind) -> list[Tensor]:
    """The little that is kept of a batch: a vocabulary's probabilities would not fit in memory."""
    ours, plain, targets, rows = values
    if kind.is_class:
        found = [label_scores(p, targets[:, 0]) for p in (ours.mean, plain)]
    else:
        found = [(widen(ours.mean) - targets).abs(), ours.var, (widen(plain) - targets).abs()]
    return [rows.cpu(), *[t.cpu().double() for t in found]]


def _rows(labels: Tensor, name: str, coverage: float, seed: int) -> Rows:
    rows = Rows.of(labels, seed)
    if rows.count < least_rows(coverage):
        raise ValueError(
            f"too few rows: {name} has targets in {rows.count}, and a coverage of {coverage:g} "
            f"needs at least {least_rows(coverage)}. Pass more batches, or ask for less coverage"
        )
    return rows


def _fit_columns(
    name: str, summary: list[Tensor], coverage: float, seed: int
) -> tuple[Tensor, list[OutputReport]]:
    labels, *matrices = summary
    fits = []
    for column, found in enumerate(zip(*[matrix.T for matrix in matrices], strict=True)):
        own, kept = f"{name}[{column}]" if matrices[0].shape[1] > 1 else name, ~found[0].isnan()
        rows = _rows(labels[kept], own, coverage, seed)
        fits.append(fit_interval(own, Residuals(*[t[kept] for t in found]), rows, coverage))
    return torch.tensor([fit for fit, _ in fits], device="cpu").T, [report for _, report in fits]


def _judge_sets(run: _Run, fits: dict[int, list[SetFit]], coverage: float) -> dict[int, list]:
    """Each classifier's two performances. Set sizes need the thresholds, and so a second run."""
    described: dict[SetFit, list[Tensor]] = {fit: [] for both in fits.values() for fit in both}
    for batch in run if fits else ():
        for index, both in fits.items():
            values = batch[index]
            for fit, probabilities in zip(both, (values.ours.mean, values.plain), strict=True):
                start = sum(map(len, described[fit]))
                described[fit].append(
                    fit.described(probabilities, values.targets[:, 0], start).cpu()
                )

    def performance(fit: SetFit) -> Performance:
        sizes, entropies, errors = torch.cat(described[fit])[fit.is_judged].T
        return Performance.measured(fit.scores, fit.rows, coverage, sizes, (entropies, errors))

    return {index: [performance(fit) for fit in both] for index, both in fits.items()}


def _fit(run: _Run, coverage: float, seed: int) -> tuple[list[Tensor], ConformalReport]:
    by_batch = [list(map(_summary, batch, run.kinds)) for batch in run]
    names = [kind.key or f"output {index}" for index, kind in enumerate(run.kinds)]
    fitted, reports, set_fits = [], {}, {}
    for index, (name, kind) in enumerate(zip(names, run.kinds, strict=True)):
        summary = [torch.cat(parts) for parts in zip(*[b[index] for b in by_batch], strict=True)]
        if kind.is_class:
            rows = _rows(summary[0], name, coverage, seed)
            ours, _ = set_fits[index] = [SetFit(scores, rows, coverage) for scores in summary[1:]]
            fitted.append(torch.tensor([[ours.temperature], [-ours.threshold]], device="cpu"))
        else:
            columns, reports[index] = _fit_columns(name, summary, coverage, seed)
            fitted.append(columns.contiguous())
    for index, both in _judge_sets(run, set_fits, coverage).items():
        reports[index] = [OutputReport(names[index], True, set_fits[index][0].rows.count, *both)]
    outputs = tuple(report for index in sorted(reports) for report in reports[index])
    return fitted, ConformalReport(coverage, outputs)


def conformal(
    model: nn.Module,
    batches: Iterable[Any],
    *,
    coverage: float = 0.9,
    class_dim: int | None = -1,
    unpack: Callable[[Any], Any] | None = None,
    max_batches: int | None = None,
    seed: int = 0,
    progress: bool = True,
) -> Conformal:
    """A predictor whose intervals or sets of classes hold the targets as often as `coverage` says.

    For floating-point targets its result has `mean`, `low` and `high`. For class indices it has
    `probabilities` and `members`. Several tensors of targets give a tuple or a dict of results.

    The guarantee holds on average, for new rows that are drawn as the batches' rows were. Where a
    row has many pixels or tokens, it is about the share of a row's targets that are covered.

    Args:
        model: The result of `convert` or `auto`, which is left as it is.
        batches: Pairs of (input, target) that the network was not trained on. A target has the
            output's shape, without the class axis for classes. Targets of −100 or NaN are ignored.
        coverage: The share of targets to cover.
        class_dim: The class axis of the logits, or None for one logit without an axis. In a
            regression, the values along this axis are separate outputs, each covered by itself.
        unpack: Maps a batch of any other form to such a pair.
        max_batches: The most that are read. None is all.
        seed: It fixes the random split of the rows.
        progress: Whether to show progress bars.
    """
    if not 0 < coverage < 1:
        raise ValueError(f"coverage must be between 0 and 1, such as 0.9, got {coverage!r}")
    with torch.inference_mode(False), torch.no_grad(), alone():
        predictor = Conformal(model)
        examples = read_examples(batches, unpack, max_batches, progress, seed)
        kinds = _kinds_of(examples, -1 if class_dim is None else class_dim)
        is_classifier = len(kinds) == 1 and kinds[0].is_class and kinds[0].key is None
        target = Target(View.SCORES, class_dim) if is_classifier else MOMENTS
        _settle_the_method(predictor.model, examples, target)
        predictor.freeze(kinds, class_dim)
        predictor.store(*_fit(_Run(predictor, examples, progress), coverage, seed))
    return predictor
