"""What the spot check has found. It is saved with the model."""

from typing import NamedTuple


class Verdict(NamedTuple):
    """The `report` of a converted model: which method runs, and why. It prints as sentences.

    Attributes:
        method: The method that runs.
        checked: The method that was compared with MC dropout.
        std_error, mean_error: Of `checked`, for its worst output. None if it refused the model.
        is_close: Whether both errors are within the limit.
        limit: The largest error that passes.
        rows: How many different rows the errors were measured on. Rows that are all alike, or
            not finite, count as none.
        refusal: Why `checked` refused the model, if it did.
        samples: How many the sampling method takes, where it runs in place of `checked`.
        why_looped: Why the samples are drawn by a slow loop, if they are.
        column_error: That of one column of an output, where only that is too far off.
    """

    method: str
    checked: str
    std_error: float | None
    mean_error: float | None
    is_close: bool
    limit: float
    rows: int
    refusal: str | None = None
    samples: int | None = None
    why_looped: str | None = None
    column_error: float | None = None

    def __repr__(self) -> str:
        if self.refusal is not None:
            finding = f"The {self.checked} method refuses this model: {self.refusal}."
        else:
            finding = (
                f"The {self.checked} method is {'close to' if self.is_close else 'far from'} MC "
                f"dropout. On {self.rows} different row{'s' * (self.rows != 1)} its std error is "
                f"{self.std_error:.2f} and its mean error {self.mean_error:.2f}, where "
                f"{self.limit:.2f} is the limit."
            )
        sentences = [finding]
        if self.column_error is not None:
            sentences.append(f"But one column has an error of at least {self.column_error:.2f}.")
        if self.samples is not None:
            sentences.append(
                f"So the model takes {self.samples} samples. vp.auto may find a faster way."
            )
        if self.why_looped is not None:
            sentences.append(f"A loop draws the samples one by one, since {self.why_looped}.")
        return " ".join(sentences)
