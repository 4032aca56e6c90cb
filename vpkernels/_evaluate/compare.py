"""How far a model's propagated moments are from MC dropout."""

import math
import time
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from .._convert.model import convert
from .._convert.structure import leaves, moments_in
from .._moments import Moments, widen
from .._seeding import accelerator_in_use, seeded
from .monte_carlo import (
    RunningMoments,
    Sampler,
    as_call,
    check_samples,
    copied,
    is_float_tensor,
)
from .report import Agreement, Report
from .std_error import log_std_ratio, variance_floor
from .subject import Subject

_WATCHED_ELEMENTS = 4096  # of each module's output
_GOOD = 0.1
_ADJOINT_WIDTH = 32  # the most outputs per row at which the adjoint method is tried

Halves = tuple[RunningMoments, RunningMoments]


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
    a, b = halves
    count, gap = a.count + b.count, torch.where(a.mean == b.mean, 0, b.mean - a.mean)
    squares = a.squares + b.squares + gap.square() * (a.count * b.count / count)
    return Moments(a.mean + gap * (b.count / count), squares / (count - 1))


def _agreement(pairs: list[tuple[Moments, Halves]]) -> Agreement:
    """Two halves of the samples differ by their noise, which is then taken out of the error."""
    ratios, noises, shifts, count = [], [], [], 2
    for ours, halves in pairs:
        reference, count = _pooled(halves), halves[0].count + halves[1].count
        floor = variance_floor(reference.var)
        noisy = (ours.var > 0) | (reference.var != 0)
        gap = torch.where(ours.mean == reference.mean, 0, widen(ours.mean) - reference.mean)
        ratios.append(log_std_ratio(ours.var, reference.var, floor)[noisy])
        noises.append(log_std_ratio(halves[0].moments().var, halves[1].moments().var, floor)[noisy])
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
    options: dict[str, Any] = {}
    if model is not None:
        options = {
            "weight_var": model._weight_var,
            "training": model._training,
            "outputs": model._outputs,
        }
    net = subject.model if model is None else model._plain[0]
    try:
        adjoint = convert(net, method="adjoint", max_outputs=_ADJOINT_WIDTH, **options)
        outputs = moments_in(adjoint._run(*copied(call))[0])
    except (
        ValueError,
        NotImplementedError,
        TypeError,
    ):  # it cannot take this model: no advice to switch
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
    if subject.is_adjoint:
        return "The noise is too large to linearise: use vp.monte_carlo if this error matters."
    steps = [] if any(subject.rhos().values()) else ["run vp.calibrate(model, batches)"]
    if (error := adjoint_error()) < 0.7 * overall.std_error:
        steps.append(f'use vp.convert(net, method="adjoint"), whose std error here is {error:.2f}')
    steps = steps or ["calibrate on inputs like this one, or use vp.monte_carlo"]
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
    drawn: dict[str, Tensor] = {}

    def keep_moments(path: str, output: Any) -> None:
        first = moments_in(output)[:1]
        if path and first and first[0].var.any():
            propagated[path] = first[0].rearrange(_watched)

    def keep_sample(path: str, output: Any) -> None:
        tensors = [leaf for leaf in leaves(output) if is_float_tensor(leaf)]
        if path in propagated and tensors:
            drawn[path] = _watched(tensors[0])

    outputs = moments_in(subject.run(*call, observer=None if subject.is_adjoint else keep_moments))
    if not outputs:
        raise ValueError("the model has no floating-point output")
    at_outputs = [(RunningMoments(), RunningMoments()) for _ in outputs]
    at_modules = {path: (RunningMoments(), RunningMoments()) for path in propagated}
    with seeded(seed):
        sampler = Sampler(subject.model)
        per_sample = _seconds(lambda: sampler.draw(*call))
        sampler.observer = keep_sample
        for index in range(samples):
            tensors = [leaf for leaf in leaves(sampler.draw(*call)) if is_float_tensor(leaf)]
            for halves, tensor in zip(at_outputs, tensors, strict=True):
                halves[index % 2].add(tensor)
            for path, tensor in drawn.items():
                at_modules[path][index % 2].add(tensor)

    pairs = list(zip(outputs, at_outputs, strict=True))
    overall, references = _agreement(pairs), [_pooled(halves) for halves in at_outputs]
    random = any(bool(y.var.any()) for y in (*outputs, *references))
    return Report(
        overall=overall,
        outputs=[_agreement([pair]) for pair in pairs],
        modules={path: _agreement([(propagated[path], at_modules[path])]) for path in drawn},
        sources=subject.sources(*call),
        samples=samples,
        seconds=_seconds(subject.timed_call(*call)),
        seconds_per_sample=per_sample,
        advice=_advice(subject, overall, random, lambda: _adjoint_error(subject, call, at_outputs)),
        stds=tuple(torch.cat([_watched(y.std).cpu() for y in ys]) for ys in (references, outputs)),
    )
