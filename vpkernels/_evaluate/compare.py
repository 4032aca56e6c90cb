"""How far a model's propagated moments are from MC dropout."""

import collections
import dataclasses
import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from .._convert.estimator import Estimator
from .._convert.intercept.structure import leaves, moments_in
from .._convert.methods.sampling.loop import is_float_tensor
from .._convert.noise.draws import copied
from .._convert.options import Options, check_samples
from .._moments import Moments
from .._seeding import seeded
from .agreement import Halves, agreement, pooled, seconds_of
from .monte_carlo import Reference, as_call
from .report import Report, uncertainty_maps
from .subject import Subject

_WATCHED_ELEMENTS = 4096  # of each module's output
_TIMED_SAMPLES = 16
_GOOD = 0.1
_ADJOINT_WIDTH = 32  # the most outputs per row at which the adjoint method is tried


def _watched(tensor: Tensor) -> Tensor:
    if tensor.numel() <= _WATCHED_ELEMENTS:
        return tensor.flatten().clone()
    # An irrational stride visits every channel and position about equally.
    stride = int(tensor.numel() * (math.sqrt(5) - 1) / 2)
    while math.gcd(stride, tensor.numel()) > 1:
        stride += 1
    return tensor.take(
        torch.arange(_WATCHED_ELEMENTS, device=tensor.device) * stride % tensor.numel()
    )


def _adjoint_trial(subject: Subject, call: tuple, halves: list[Halves]) -> tuple[float, float]:
    """Its std error and seconds, with the model's own options."""
    model = subject.converted
    net, options = (
        (subject.model, Options())
        if model is None
        else (model._estimator.net, model._estimator.options)
    )
    try:
        adjoint = Estimator(
            net, dataclasses.replace(options, method="adjoint", max_outputs=_ADJOINT_WIDTH)
        )
        outputs = moments_in(adjoint.propagate(copied(call), collections.defaultdict(float))[0])
    except (ValueError, NotImplementedError, TypeError):  # it cannot take this model
        return math.inf, math.inf
    seconds = seconds_of(lambda: adjoint.propagate(copied(call), collections.defaultdict(float)))
    return agreement(list(zip(outputs, halves, strict=True))).std_error, seconds


def _is_finite(values: list[Moments]) -> bool:
    return not any(y.mean.isnan().any() or not y.var.isfinite().all() for y in values)


def _advice(
    subject: Subject,
    call: tuple,
    pairs: list[tuple[Moments, Halves]],
    samples: int,
    seconds_per_sample: float,
) -> str:
    """Only what has been tried here, or follows from the samples' own error."""
    overall, ours, halves = agreement(pairs), [y for y, _ in pairs], [h for _, h in pairs]
    references = [pooled(pair) for pair in halves]
    if not _is_finite(references):
        return "The model's own samples are not finite: check the input and the weights for NaN."
    if not _is_finite(ours):
        return (
            f"The model's samples are finite, but the {subject.method} method's moments are not. "
            f"Use {subject.conversion(method='sampling')}."
        )
    if not any(bool(y.var.any()) for y in (*ours, *references)):
        return "Nothing in the model is random, so there is no uncertainty to estimate."
    if max(overall.std_error, overall.mean_error) <= _GOOD:
        return "The variances match MC dropout closely on this input."
    count = math.ceil(1 + (samples - 1) * (overall.reference_noise / _GOOD) ** 2)
    if subject.converted is not None and subject.method == "sampling":
        count = max(count, math.ceil(subject.converted.samples * (max(overall[:3:2]) / _GOOD) ** 2))
    sampling = subject.conversion(method="sampling", samples=max(count, 2))
    lines = [
        f"A std error of {_GOOD} takes {sampling}: about {count * seconds_per_sample * 1e3:.3g} ms."
    ]
    if subject.method == "forward":
        error, seconds = _adjoint_trial(subject, call, halves)
        if error < 0.7 * overall.std_error:
            adjoint = subject.conversion(method="adjoint")
            lines.append(
                f"{adjoint} has a std error of {error:.2f} here, in {seconds * 1e3:.3g} ms."
            )
        fit = subject.fit()
        if not fit.terms:
            state = "is calibrated per site only" if any(fit.rhos.values()) else "is not calibrated"
            lines.append(
                f'It {state}: vp.calibrate(model, batches, per="channel") is not tried here.'
            )
    return "\n".join(
        [*lines, "vp.auto tries every method, and returns the fastest that is close enough."]
    )


@torch.no_grad()
def compare(
    model: nn.Module,
    args: Any,
    kwargs: Mapping[str, Any] | None = None,
    *,
    samples: int = 400,
    seed: int | None = None,
) -> Report:
    """Measure a converted model, or one built from vp.nn layers, against its own MC dropout.

    Args:
        model: Of any method.
        args: One input, or a tuple of the model's arguments.
        kwargs: Its keyword arguments.
        samples: Of the reference, at least 8.
        seed: Makes the reference repeatable, and spares the global generator.
    """
    check_samples(samples, least=8)
    subject, call = Subject(model), as_call(args, kwargs)
    propagated: dict[str, Moments] = {}

    def keep_moments(path: str, output: Any) -> None:
        first = moments_in(output)[:1]
        if path and first and first[0].var.any():
            propagated[path] = first[0].rearrange(_watched)

    def watch(path: str, output: Any) -> Tensor | None:
        tensors = [leaf for leaf in leaves(output) if is_float_tensor(leaf)]
        return _watched(tensors[0]) if path in propagated and tensors else None

    outputs = moments_in(
        subject.run(*call, observer=keep_moments if subject.method == "forward" else None)
    )
    if not outputs:
        raise ValueError("the model has no floating-point output")
    reference, counts = Reference(subject.model), (samples - samples // 2, samples // 2)
    with seeded(seed):
        (first, first_modules), (second, second_modules) = (
            reference.moments(call, count, watch) for count in counts
        )
        timed = min(samples, _TIMED_SAMPLES)
        per_sample = seconds_of(lambda: reference.moments(call, timed)) / timed
    if [y.shape for y in moments_in(first)] != [y.shape for y in outputs]:
        raise ValueError(
            "the model's outputs have other shapes in training, so they cannot be compared"
        )
    at_outputs = [
        Halves(pair, counts) for pair in zip(moments_in(first), moments_in(second), strict=True)
    ]
    at_modules = {
        p: Halves((y, second_modules[p]), counts)
        for p, y in first_modules.items()
        if p in second_modules
    }
    pairs = list(zip(outputs, at_outputs, strict=True))
    overall, references = agreement(pairs), [pooled(halves) for halves in at_outputs]
    return Report(
        overall=overall,
        outputs=[agreement([pair]) for pair in pairs],
        modules={path: agreement([(propagated[path], h)]) for path, h in at_modules.items()},
        sources=subject.sources(*call),
        left_out=subject.left_out(),
        samples=samples,
        seconds=seconds_of(subject.timed_call(*call)),
        seconds_per_sample=per_sample,
        advice=_advice(subject, call, pairs, samples, per_sample),
        maps=uncertainty_maps(outputs, references),
        stds=tuple(torch.cat([_watched(y.std).cpu() for y in ys]) for ys in (references, outputs)),
    )
