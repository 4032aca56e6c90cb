"""What `vp.auto` tried and chose, as numbers, text and a figure. It is saved with the model."""

from typing import Any, NamedTuple


class Candidate(NamedTuple):
    """One way to estimate the moments. The numbers are None if it was not measured."""

    name: str
    verdict: str  # "chosen", "slower", "too far", or why it was refused or skipped
    std_error: float | None = None
    mean_error: float | None = None  # in sampled stds
    equivalent_samples: float | None = None  # how many have this std error
    seconds: float | None = None  # for one held-out batch
    disturbed_error: float | None = None  # the larger error, on the worst kind of disturbed rows


class Choice(NamedTuple):
    """The `report` of a model from `vp.auto`. It prints as a table, and `plot()` draws it.

    Attributes:
        candidates: In the order they were tried. Each has `name`, `verdict`, `std_error`,
            `mean_error`, `equivalent_samples`, `seconds` and `disturbed_error`. The errors are
            those of the worst output.
        tolerance: The limit for the std error and for the mean error.
        samples: How many draws of MC dropout the candidates were compared with.
        plain_seconds: The time of the network's own pass on the batch that was timed.
        notes: Anything that the search had to leave out, such as work for which time ran out.
    """

    candidates: tuple[Candidate, ...]
    tolerance: float
    samples: int
    plain_seconds: float
    notes: tuple[str, ...] = ()

    @property
    def chosen(self) -> Candidate:
        """The candidate that the model is."""
        return next(c for c in self.candidates if c.verdict == "chosen")

    def __repr__(self) -> str:
        width = max(len(candidate.name) for candidate in self.candidates)
        lines = [
            f"Chose {self.chosen.name}, for a tolerance of {self.tolerance:g} on held-out rows "
            f"against {self.samples} samples.",
            f"{'':{width}}  std error  mean error  disturbed  worth  passes",
        ]
        for c in self.candidates:
            numbers = ""
            elsewhere = "" if c.disturbed_error is None else f"{c.disturbed_error:.3f}"
            if c.seconds is not None:
                numbers = (
                    f"{c.std_error:9.3f}  {c.mean_error:10.3f}  {elsewhere:>9}  "
                    f"{c.equivalent_samples:5.0f}  {c.seconds / self.plain_seconds:6.1f}  "
                )
            lines.append(f"{c.name:{width}}  {numbers}{c.verdict.split('. ')[0]}")
        return "\n".join([*lines, *self.notes])

    def plot(self) -> Any:
        """A matplotlib figure of each measured candidate's error against its cost."""
        import matplotlib.pyplot as plt  # an optional dependency: vpkernels[plot]

        figure, axis = plt.subplots(figsize=(6.4, 4.2), layout="constrained")
        for c in self.candidates:
            if c.seconds is not None and c.std_error is not None and c.mean_error is not None:
                place = c.seconds / self.plain_seconds, max(c.std_error, c.mean_error)
                axis.plot(*place, "*" if c is self.chosen else "o", markersize=11, label=c.name)
        axis.axhline(self.tolerance, color="black", linewidth=0.8, label="tolerance")
        axis.set(
            xscale="log", xlabel="time in plain passes", ylabel="std or mean error, the larger"
        )
        axis.set_ylim(bottom=0)
        axis.legend()
        return figure


def loaded_choice(plain: list[Any]) -> Choice:
    return Choice(
        tuple(Candidate(*fields) for fields in plain[0]), *plain[1:4], *map(tuple, plain[4:])
    )
