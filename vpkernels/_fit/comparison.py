"""How far a model's propagated moments are from MC dropout."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from .._accuracy import MOMENTS, Agreement, Halves, agreement, evidence_from, pooled
from .._convert import as_call
from .._methods import is_float_tensor
from .._moments import Moments
from .._rules import check_samples, leaves, moments_in
from .adapter import ModelAdapter
from .plain_sampling import fastest_sampling
from .report import Report, uncertainty_maps
from .sampled_reference import ReferenceSampler
from .timing import seconds_of

_WATCHED_ELEMENTS = 4096  # of each module's output
_GOOD = 0.1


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


def _agreement(pairs: list[tuple[Moments, Halves]]) -> Agreement:
    found = agreement([evidence_from(*pair) for pair in pairs])
    return found._replace(equivalent_samples=min(found.equivalent_samples, sum(pairs[0][1].counts)))


def _is_finite(values: list[Moments]) -> bool:
    return not any(y.mean.isnan().any() or not y.var.isfinite().all() for y in values)


def _advice(method: str, pairs: list[tuple[Moments, Halves]]) -> str:
    overall, ours, references = (
        _agreement(pairs),
        [y for y, _ in pairs],
        [pooled(h) for _, h in pairs],
    )
    if not _is_finite(references):
        return "The model's own samples are not finite: check the input and the weights for NaN."
    if not _is_finite(ours):
        return (
            f"The model's samples are finite, but the {method} method's moments are not. "
            'Use method="sampling".'
        )
    if not any(bool(y.var.any()) for y in (*ours, *references)):
        return "Nothing in the model is random, so there is no uncertainty to estimate."
    if max(overall.std_error, overall.mean_error) <= _GOOD:
        return "The variances match MC dropout closely on this input."
    return (
        "vp.auto(net, batches) tries vp.calibrate, the adjoint method and sampling, and returns "
        "the fastest that is close enough."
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
        model: A converted model of any method, or a model of `vp.nn` layers.
        args: One input, or a tuple of the model's arguments.
        kwargs: Its keyword arguments.
        samples: How many draws of MC dropout to compare with. It must be at least 8.
        seed: Makes the reference repeatable, and spares the global generator.
    """
    check_samples(samples, least=8)
    adapter, call = ModelAdapter(model), as_call(args, kwargs)
    propagated: dict[str, Moments] = {}

    def keep_moments(path: str, output: Any) -> None:
        first = moments_in(output)[:1]
        if path and first and first[0].var.any():
            propagated[path] = first[0].rearrange(_watched)

    def watch(path: str, output: Any) -> Tensor | None:
        tensors = [leaf for leaf in leaves(output) if is_float_tensor(leaf)]
        return _watched(tensors[0]) if path in propagated and tensors else None

    method = "forward"
    if adapter.engine is not None:  # the spot check has its say, and this measures what then runs
        ours = adapter.timed_call(*call)()
        method = adapter.engine.check.running.method
    if method == "forward":
        ours = adapter.run(*call, observer=keep_moments)
    outputs = moments_in(ours)
    if not outputs:
        raise ValueError("the model has no floating-point output")
    reference, counts = (
        ReferenceSampler(adapter.model, seed),
        (samples - samples // 2, samples // 2),
    )
    (first, first_modules), (second, second_modules) = (
        reference.moments(call, count, watch) for count in counts
    )
    if [y.shape for y in moments_in(first)] != [y.shape for y in outputs]:
        raise ValueError(
            "the model's outputs have other shapes in training, so they cannot be compared"
        )
    plan = reference.estimator.plans.plan_for(call)
    both = [MOMENTS.without_padding(plan, call, moments_in(half)) for half in (first, second)]
    triples = zip(*both, MOMENTS.column_axes(plan, outputs), strict=True)
    at_outputs = [Halves((a, b), counts, axis) for a, b, axis in triples]
    at_modules = {
        p: Halves((y, second_modules[p]), counts)
        for p, y in first_modules.items()
        if p in second_modules
    }
    pairs = list(zip(outputs, at_outputs, strict=True))
    overall, references = _agreement(pairs), [pooled(halves) for halves in at_outputs]
    worth = round(overall.equivalent_samples) if overall.equivalent_samples > 2 else 2  # or NaN
    equal, hundred = fastest_sampling(reference.estimator, call, references, (worth, 100))
    return Report(
        overall=overall,
        outputs=[_agreement([pair]) for pair in pairs],
        modules={path: _agreement([(propagated[path], h)]) for path, h in at_modules.items()},
        sources=adapter.sources(*call),
        left_out=adapter.left_out(*call),
        samples=samples,
        seconds=seconds_of(adapter.timed_call(*call)),
        seconds_per_sample=hundred.seconds / 100,
        sampling_seconds=equal.seconds,
        sampling_way=equal.way,
        advice=_advice(method, pairs),
        maps=uncertainty_maps(outputs, references),
        stds=tuple(torch.cat([_watched(y.std).cpu() for y in ys]) for ys in (references, outputs)),
    )
