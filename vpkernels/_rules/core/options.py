"""The arguments of `vp.convert`, other than ρ."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from ..._options import Approx, activation_for

MOST_SAMPLES = 1_000_000


def check_samples(samples: int, least: int = 2) -> None:
    if not isinstance(samples, int) or not least <= samples <= MOST_SAMPLES:
        raise ValueError(
            f"samples must be an integer of at least {least} and at most {MOST_SAMPLES:,}, "
            f"got {samples!r}"
        )


@dataclass(frozen=True)
class Options:
    """The arguments of `vp.convert`, which describes them. They are a stored format."""

    method: str = "forward"
    approx: Approx = "exact"
    weight_var: Mapping[str, Tensor] = field(default_factory=dict)
    training: Mapping[str, bool] = field(default_factory=dict)
    noise: tuple[str, ...] | None = None
    outputs: Callable[[Any], Any] | None = None
    batch_dim: int = 0
    max_outputs: int = 256
    samples: int = 30
    seed: int | None = None
    bfloat16: bool = False
    exact_last_dropout: bool = False
    entry: str = "forward"  # the name of the model's method that is called
    check: bool = True
    falls_back: bool = False  # on sampling, since the user has named no method
    class_dim: int | None = None  # that `calibrate` or `auto` was given, if any

    def __post_init__(self) -> None:
        activation_for(None, self.approx)
        check_samples(self.samples)
        if self.seed is not None and not isinstance(self.seed, int):
            raise TypeError(f"seed must be an integer or None, got {self.seed!r}")


def make_options(
    weight_var: Mapping[str, Tensor],
    training: Mapping[str, bool] | None,
    noise: Sequence[str] | None,
    **others: Any,
) -> Options:
    patterns = None if noise is None else (noise,) if isinstance(noise, str) else tuple(noise)
    if not all(isinstance(pattern, str) for pattern in patterns or ()):
        raise TypeError(f"noise must be glob patterns of module paths, got {noise!r}")
    flags = {path: bool(flag) for path, flag in (training or {}).items()}
    return Options(weight_var=weight_var, training=flags, noise=patterns, **others)
