"""Whether the uncertainty helps: conformal prediction beside the same for the plain network."""

from typing import Any, NamedTuple

from torch import Tensor

from .statistics import (
    LEVELS,
    SHARES_KEPT,
    Rows,
    errors_when_kept,
    held_out_thresholds,
    rank_correlation,
)

_SMALLER, _BETTER_RANKED = 0.97, 0.05  # less than these gains count as none
_SHOWN_OUTPUTS = 12


class Performance(NamedTuple):
    """How one predictor does on rows that it was not fitted to."""

    coverage: float
    size: float  # the mean width of an interval, or the mean number of classes in a set
    ranking: float  # the rank correlation of the uncertainty with the error
    coverages: tuple[float, ...]  # at each of `LEVELS`
    errors: tuple[float, ...]  # of the most certain values, at each of `SHARES_KEPT`

    @classmethod
    def measured(
        cls, scores: Tensor, rows: Rows, level: float, sizes: Tensor, ranked: tuple[Tensor, Tensor]
    ) -> "Performance":
        """`ranked` is each value's uncertainty, and its error."""
        are_covered = scores <= held_out_thresholds(scores, rows, (level, *LEVELS))
        coverage, *coverages = map(rows.mean, are_covered)
        curves = tuple(coverages), tuple(errors_when_kept(*ranked))
        return cls(coverage, rows.mean(sizes), rank_correlation(*ranked), *curves)


class OutputReport(NamedTuple):
    """One output's figures, for the converted model and for the plain network."""

    name: str
    is_class: bool
    rows: int  # that the figures were measured on
    ours: Performance
    plain: Performance

    @property
    def helps(self) -> bool:
        """Whether the sets or intervals are smaller, or a classifier's errors better ranked."""
        is_better_ranked = self.ours.ranking > self.plain.ranking + _BETTER_RANKED
        return self.ours.size < _SMALLER * self.plain.size or (self.is_class and is_better_ranked)


class ConformalReport(NamedTuple):
    """The `report` of a conformal predictor. It prints as a table, and `plot()` draws it.

    Attributes:
        coverage: The level that was asked for.
        outputs: For each output or column, `name`, `helps`, and the figures `ours` and `plain`.
            Each of those two has `coverage`, `size` and `ranking`. The plain network has intervals
            of a constant width, or sets from its own softmax.
    """

    coverage: float
    outputs: tuple[OutputReport, ...]

    @property
    def worst(self) -> OutputReport:
        """The output or column whose coverage is the lowest."""
        return min(self.outputs, key=lambda output: output.ours.coverage)

    def __repr__(self) -> str:
        shown = self.outputs[:_SHOWN_OUTPUTS]
        width = max(len(output.name) for output in shown) + len(", plain network")
        lines = [
            f"A coverage of {100 * self.coverage:g}% was asked for. These figures are from "
            f"{min(output.rows for output in self.outputs)} rows, each left out of the fit that "
            "judges it.",
            f"{'':{width}}  coverage  width or set size  ranks the errors",
        ]
        for output in shown:
            names = output.name, f"{output.name}, plain network"
            for name, each in zip(names, (output.ours, output.plain), strict=True):
                numbers = f"{each.coverage:8.1%}  {each.size:17.4g}  {each.ranking:16.2f}"
                lines.append(f"{name:{width}}  {numbers}")
        if more := len(self.outputs) - len(shown):
            lines.append(f"{more} more outputs are in .outputs.")
        if len(self.outputs) > 1:
            lines.append(f"The worst is {self.worst.name}, with {self.worst.ours.coverage:.1%}.")
        return "\n".join([*lines, self._conclusion()])

    def _conclusion(self) -> str:
        helped = sum(output.helps for output in self.outputs)
        if helped == len(self.outputs):
            return "The model's uncertainty helps: it does better than the plain network."
        if helped:
            return (
                f"The model's uncertainty helps for {helped} of {len(self.outputs)} outputs. For "
                "the others the plain network does as well."
            )
        way = "its own softmax" if self.outputs[0].is_class else "intervals of a constant width"
        return f"The plain network does as well with {way}, so the uncertainty adds nothing here."

    def plot(self) -> Any:
        """A matplotlib figure: coverage against the level, and error against the share kept."""
        import matplotlib.pyplot as plt  # an optional dependency: vpkernels[plot]

        figure, (left, right) = plt.subplots(1, 2, figsize=(10, 4.2), layout="constrained")
        for index, output in enumerate(self.outputs[:_SHOWN_OUTPUTS]):
            styles = {output.name: "o-", f"{output.name}, plain network": ":"}
            for (label, style), each in zip(styles.items(), output[3:], strict=True):
                left.plot(LEVELS, each.coverages, style, color=f"C{index}", label=label)
                right.plot(SHARES_KEPT, each.errors, style, color=f"C{index}")
        left.axline((0.5, 0.5), slope=1, color="black", linewidth=0.8)
        left.set(xlabel="level asked for", ylabel="coverage")
        left.legend()
        right.set(xlabel="share kept, the most certain first", ylabel="mean error of those kept")
        return figure


def loaded_report(plain: list[Any]) -> ConformalReport:
    """The report that JSON has made lists of."""

    def performance(fields: list[Any]) -> Performance:
        return Performance._make([*fields[:3], *map(tuple, fields[3:])])

    outputs = [OutputReport._make([*row[:3], *map(performance, row[3:])]) for row in plain[1]]
    return ConformalReport(plain[0], tuple(outputs))
