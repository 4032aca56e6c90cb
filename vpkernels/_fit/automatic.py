"""`vp.auto`: the fastest method that is shown to be close enough on this model."""

import math
import warnings
from collections.abc import Callable, Collection, Iterable
from typing import Any

import torch
from torch import nn

from .._accuracy import Target
from .._convert import BatchReader, Converted, convert
from .._methods import METHODS, method_entry
from .candidates import Goal
from .examples import read_examples
from .ranks import alone
from .search import Search
from .timing import wall_clock

LEAST_TOLERANCE = 0.005
_CHOSEN_HERE = ("method", "samples", "rho", "bfloat16", "exact_last_dropout")


def auto(
    net: nn.Module | Callable[..., Any],
    batches: Iterable[Any],
    *,
    tolerance: float = 0.1,
    seconds: float = 240.0,
    class_dim: int | None = None,
    methods: Collection[str] = ("forward", "points", "sampling"),
    unpack: Callable[[Any], Any] | None = None,
    max_batches: int | None = 64,
    seed: int | None = None,
    progress: bool = True,
    **options: Any,
) -> Converted:
    """The fastest converted model that is within `tolerance` of MC dropout on held-out rows.

    It tries the forward method, its calibrations and learned sigma points. Sampling, with as many
    samples as it takes, is the last resort. The result's `report` says how each of them did. A
    candidate must be within the tolerance for every output, allowing for how little was measured,
    and within twice the tolerance on disturbed rows. Under torch.distributed each rank chooses
    alone.

    Args:
        net: The trained model, or a method of it such as `net.predict`. It is left as it is.
        batches: As for `calibrate`: unlabelled inputs like those to come, in batches of the size
            to come, since the fastest method depends on it. A fifth is held out, which must give at
            least 8 values of each output.
        tolerance: For the std error, and for the mean's error in stds. 0.1 is about 10%. It must be
            at least 0.005.
        seconds: The time budget. If it is too short to measure anything, a warning at the start
            says what the least budget is.
        class_dim: The class axis, if the model gives logits. Then what `classify` returns is fitted
            and judged, in place of the logits' stds.
        methods: Those that it may choose. The usual three compile, export and have gradients,
            which "adjoint" does not. Without "sampling" it raises if no other is close enough.
        unpack: Maps a batch of any other form to one that `calibrate` takes.
        max_batches: The most that are read; None is all.
        seed: For the search, and for the model if it samples. Timings may still change the choice.
        progress: Whether to show progress bars.
        **options: Those of `convert`, such as `outputs` and `noise`, other than the method's.
    """
    if not LEAST_TOLERANCE <= tolerance < math.inf or not seconds > 0:
        raise ValueError(
            f"tolerance must be finite and at least {LEAST_TOLERANCE}, and seconds positive, got "
            f"{tolerance} and {seconds}"
        )
    if taken := [name for name in _CHOSEN_HERE if name in options]:
        raise TypeError(f"auto chooses {taken[0]} itself; use vp.convert to set it")
    methods = [methods] if isinstance(methods, str) else list(methods)
    if not list(map(method_entry, methods)):
        raise ValueError(f"methods is empty; choose from {list(METHODS)}")
    sampler = convert(net, method="sampling", seed=seed, **options)
    target = Target.fitted_by(class_dim)
    with torch.inference_mode(False), torch.no_grad(), alone():
        examples = read_examples(BatchReader(sampler, unpack), batches, max_batches, progress, seed)
        model = Search(
            sampler, examples, Goal(tolerance, target), seconds, progress, wall_clock
        ).choose(methods)
    report: Any = model.report
    if (error := max(report.chosen.std_error, report.chosen.mean_error)) > tolerance:
        warnings.warn(
            f"{model.samples} samples, the most that were tried, leave an error of {error:.2f}. "
            "Outputs that seldom move, as after a ReLU or a saturated softmax, need very many: "
            "convert the model up to its logits, or allow more seconds or a larger tolerance",
            stacklevel=2,
        )
    return model
