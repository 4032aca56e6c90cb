"""How far a model's propagated moments are from MC dropout."""

import collections
import dataclasses
import math
import time
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .._convert.estimator import Estimator
from .._convert.intercept.structure import leaves, moments_in
from .._convert.methods.sampling.loop import is_float_tensor
from .._convert.noise.draws import copied
from .._convert.options import Options, check_samples
from .._moments import Moments, widen
from .._seeding import accelerator_in_use, seeded
from .monte_carlo import Reference, as_call
from .report import Agreement, Report
from .std_error import log_std_ratio, variance_floor
from .subject import Subject

_WATCHED_ELEMENTS = 4096  # of each module's output
_TIMED_SAMPLES = 16
_GOOD = 0.1
_ADJOINT_WIDTH = 32  # the most outputs per row at which the adjoint method is tried


class Halves(NamedTuple):
    """The moments of two independent sets of samples."""

    moments: tuple[Moments, Moments]
    counts: tuple[int, int]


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


def _pooled(halves: Halves) -> Moments:
    (a, b), (first, second) = halves
    count, gap = first + second, torch.where(a.mean == b.mean, 0, widen(b.mean) - a.mean)
    squares = a.var * (first - 1) + b.var * (second - 1) + gap.square() * (first * second / count)
    return Moments(a.mean + gap * (second / count), squares / (count - 1))


def _agreement(pairs: list[tuple[Moments, Halves]]) -> Agreement:
    """Two halves of the samples differ by their noise, which is then taken out of the error."""
    ratios, noises, shifts, count = [], [], [], 2
    for ours, halves in pairs:
        reference, count = _pooled(halves), sum(halves.counts)
        floor = variance_floor(reference.var)
        noisy = (ours.var > 0) | (reference.var != 0)
        gap = torch.where(ours.mean == reference.mean, 0, widen(ours.mean) - reference.mean)
        ratios.append(log_std_ratio(ours.var, reference.var, floor)[noisy])
        noises.append(log_std_ratio(halves.moments[0].var, halves.moments[1].var, floor)[noisy])
        shifts.append((gap.square() / reference.var.clamp_min(floor))[noisy])
    if not sum(len(ratio) for ratio in ratios):
        return Agreement(0.0, 1.0, 0.0, count, 0.0)
    ratio = torch.cat(ratios)
    noise = torch.cat(noises).square().mean().item() / 4
    error = max(ratio.square().mean().item() - noise, 0.0)
    # The squared error of N samples falls as 1 / (N − 1). Beyond the reference's N we cannot tell.
    worth = count if error <= noise else 1 + noise * (count - 1) / error
    shift = max(torch.cat(shifts).mean().item() - 1 / count, 0.0)
    return Agreement(error**0.5, ratio.mean().exp().item(), shift**0.5, worth, noise**0.5)


def _seconds(call: Callable[[], Any]) -> float:
    times = []
    for _ in range(3):
        start = time.perf_counter()
        call()
        if accelerator := accelerator_in_use():
            accelerator.synchronize()
        times.append(time.perf_counter() - start)
    return min(times)


def _adjoint_error(subject: Subject, call: tuple, halves: list[Halves]) -> float:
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
        return math.inf
    return _agreement(list(zip(outputs, halves, strict=True))).std_error


def _advice(
    subject: Subject, overall: Agreement, random: bool, adjoint_error: Callable[[], float]
) -> str:
    if not random:
        return "Nothing in the model is random, so there is no uncertainty to estimate."
    if math.isnan(overall.std_error):
        return "The outputs are not finite: check the input for NaN."
    if overall.std_error <= _GOOD:
        return "The variances match MC dropout closely on this input."
    if subject.method == "sampling":
        return "For closer variances, take more samples."
    if subject.method == "adjoint":
        return 'The noise is too large to linearise: use method="sampling" if this error matters.'
    steps = [] if any(subject.fit().rhos.values()) else ["run vp.calibrate(model, batches)"]
    if (error := adjoint_error()) < 0.7 * overall.std_error:
        steps.append(f'use vp.convert(net, method="adjoint"), whose std error here is {error:.2f}')
    steps = steps or ['calibrate on inputs like this one, or use method="sampling"']
    return f"For closer variances, {', or '.join(steps)}."


@torch.no_grad()
def compare(
    model: nn.Module,
    args: Any,
    kwargs: Mapping[str, Any] | None = None,
    *,
    samples: int = 400,
    seed: int | None = None,
) -> Report:
    """Measure a converted model, or one built from vp.nn layers, against its own MC dropout."""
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
        per_sample = _seconds(lambda: reference.moments(call, timed)) / timed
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
    overall, references = _agreement(pairs), [_pooled(halves) for halves in at_outputs]
    random = any(bool(y.var.any()) for y in (*outputs, *references))
    return Report(
        overall=overall,
        outputs=[_agreement([pair]) for pair in pairs],
        modules={path: _agreement([(propagated[path], h)]) for path, h in at_modules.items()},
        sources=subject.sources(*call),
        left_out=subject.left_out(),
        samples=samples,
        seconds=_seconds(subject.timed_call(*call)),
        seconds_per_sample=per_sample,
        advice=_advice(subject, overall, random, lambda: _adjoint_error(subject, call, at_outputs)),
        stds=tuple(torch.cat([_watched(y.std).cpu() for y in ys]) for ys in (references, outputs)),
    )
