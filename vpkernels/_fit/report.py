"""What `vp.compare` and `vp.calibrate` return, as numbers, text and a figure."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor

from .._accuracy import LIMIT, Agreement
from .._moments import Moments

_SHOWN_MODULES = 24


def uncertainty_maps(ours: list[Moments], sampled: list[Moments]) -> tuple[Tensor, ...]:
    """The first row's sampled and propagated std, for the first output with two axes in a row.
    An image's channels are averaged, and a volume shows its middle slice."""
    for pair in zip(sampled, ours, strict=True):
        if pair[0].mean.dim() >= 3 and pair[0].mean.numel():
            stds = [y.std[0].detach().float().cpu() for y in pair]
            stds = [std.mean(0) if std.dim() > 2 else std for std in stds]
            return tuple(
                std.reshape(-1, *std.shape[-2:])[std[..., 0, 0].numel() // 2] for std in stds
            )
    return ()


@dataclass(frozen=True, repr=False)
class Report:
    """What `compare` found. It prints as a table, and `plot()` draws it.

    Attributes:
        std_error: The error of all outputs' stds, without that of MC dropout's own samples.
        equivalent_samples: How many samples have that error.
        overall, outputs, modules: Each with `std_error`, `std_ratio`, `mean_error` and
            `equivalent_samples`: of all outputs, of each, and by module path.
        sources, left_out: The noise that was found, and that of `train()` which is not included.
        seconds: The model's time.
        sampling_seconds, sampling_way: The time of as many samples as the model is worth, by the
            fastest way that works on it: a loop, a repeated batch or the sampling method.
        seconds_per_sample: A hundredth of the time of 100 samples, by the fastest way.
        advice: What would bring it closer.
    """

    overall: Agreement
    outputs: list[Agreement]
    modules: dict[str, Agreement]
    sources: list[str]
    left_out: list[str]  # noise of the model's train() that the method does not have
    samples: int
    seconds: float
    seconds_per_sample: float
    sampling_seconds: float
    sampling_way: str
    advice: str
    stds: tuple[Tensor, ...]  # sampled and propagated, for some output elements
    maps: tuple[Tensor, ...] = ()  # the same for one row of a dense output, as pictures

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A report of format 3 has only the time of our own sampler."""
        worth = max(2, min(state["samples"], state["overall"].equivalent_samples))
        own = {"sampling_seconds": worth * state["seconds_per_sample"], "sampling_way": "in all"}
        vars(self).update(own | state)

    @property
    def std_error(self) -> float:
        return self.overall.std_error

    @property
    def equivalent_samples(self) -> float:
        return self.overall.equivalent_samples

    def _shown_modules(self) -> dict[str, Agreement]:
        paths = list(self.modules)
        stride = -(-len(paths) // _SHOWN_MODULES) or 1
        return {path: self.modules[path] for path in paths[::-stride][::-1]}

    def _race(self) -> str:
        ratio = self.sampling_seconds / self.seconds
        winner = "the model" if ratio >= 1 else "sampling"
        return f"At equal error, {winner} is {max(ratio, 1 / ratio):.1f} times as fast."

    def __repr__(self) -> str:
        rows = {**self._shown_modules(), **{f"output {i}": a for i, a in enumerate(self.outputs)}}
        width, worth = max(len(name) for name in rows), self.equivalent_samples
        table = [f"{'':{width}}  std error  std ratio  mean error  worth"] + [
            f"{name:{width}}  {a.std_error:9.3f}  {a.std_ratio:9.2f}  {a.mean_error:10.3f}  "
            f"{a.equivalent_samples:5.0f}"
            for name, a in rows.items()
        ]
        more = f" and {len(self.sources) - 8} more" if len(self.sources) > 8 else ""
        return "\n".join(
            [
                f"Std error {self.std_error:.3f}: worth {'at least ' * (worth >= self.samples)}"
                f"{worth:.0f} samples of MC dropout.",
                f"Measured against {self.samples} samples, whose own error of "
                f"{self.overall.reference_noise:.3f} is taken out.",
                f"Time: {self.seconds * 1e3:.3g} ms. {max(round(worth), 2)} samples take "
                f"{self.sampling_seconds * 1e3:.3g} ms {self.sampling_way}, and 100 take "
                f"{self.seconds_per_sample * 1e5:.3g} ms. {self._race()}",
                f"Noise: {', '.join(self.sources[:8]) or 'none'}{more}.",
                *([f"Left out: {', '.join(self.left_out)}."] if self.left_out else []),
                "",
                *table,
                "",
                self.advice,
            ]
        )

    def plot(self) -> Any:
        """A matplotlib figure: propagated against sampled std, the error along the model, and for
        a dense output its uncertainty map beside the sampled one."""
        import matplotlib.pyplot as plt  # an optional dependency: vpkernels[plot]

        count = 2 if self.maps else 1
        figure, axes = plt.subplots(count, 2, figsize=(10, 4.2 * count), layout="constrained")
        left, right, *below = axes.flat
        titles = f"Std of {self.samples} samples", "Propagated std"
        for axis, std, title in zip(below, self.maps, titles, strict=False):
            image = axis.imshow(std, vmin=0, vmax=float(self.maps[0].max()), aspect="auto")
            axis.set(title=title)
        if below:
            figure.colorbar(image, ax=below)
        left.scatter(*self.stds, s=6, alpha=0.4, linewidths=0)
        left.axline((0, 0), slope=1, color="black", linewidth=0.8)
        left.set(xlabel=f"std of {self.samples} samples", ylabel="propagated std", title="Outputs")
        rows = {**self._shown_modules(), "outputs": self.overall}
        right.barh(list(rows), [agreement.std_error for agreement in rows.values()])
        right.invert_yaxis()
        right.set(xlabel="std error", title="Along the model")
        return figure


class CalibrationReport(NamedTuple):
    """What `calibrate` achieved, on rows that it did not fit to. It prints as sentences.

    Attributes:
        before, after: Each with `std_error`, `mean_error` and `equivalent_samples`, for the worst
            output. `before` is None if the model could not run before it was fitted.
        is_stored: False if the fit was no better, so that the model is as it was.
        notes: Anything that limited the fit, such as time that ran out.
    """

    before: Agreement | None
    after: Agreement
    is_stored: bool
    notes: tuple[str, ...] = ()

    @property
    def equivalent_samples(self) -> float:
        """How many samples of MC dropout have the std error that the model has now."""
        return self.after.equivalent_samples

    def __repr__(self) -> str:
        before = "refused" if self.before is None else f"{self.before.error():.3f}"
        lines = [
            f"Error on held-out rows: {before} before calibration and {self.after.error():.3f} "
            f"after it. The model is now worth {self.equivalent_samples:.0f} samples."
        ]
        if not self.is_stored:
            lines.append("The fit was no better, so the model is as it was.")
        if self.after.error() > LIMIT:
            lines.append("That is far from MC dropout. vp.auto finds a method that is close.")
        return "\n".join([*lines, *self.notes])
