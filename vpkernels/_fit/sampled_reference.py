"""MC dropout: the sampled reference that propagation estimates."""

import collections
import dataclasses
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from .._accuracy import MOMENTS, Halves, Target
from .._convert import Converted, as_call, checked_weight_var
from .._methods import Estimator, looped, sample
from .._moments import Moments, widen
from .._reference import (
    NOTHING_IS_RANDOM,
    Inputs,
    ModelCopy,
    Plan,
    Reference,
    deep_copy,
    module_and_entry,
    with_own_scripts,
)
from .._rules import Options, Request, Wanted, make_options, moments_in
from .._sample_moments import RunningMoments
from .._seeding import Generators
from .timing import nominal_seconds
from .wide_outputs import thinned

_WITNESSES = 12  # samples of the plain loop that the batched ones must agree with


def _estimator_of(model: nn.Module, options: Options | None = None) -> Estimator:
    """A sampler of the model. That of a converted model has its options, and shares its plans."""
    if isinstance(net := module_and_entry(model)[0], Converted):
        own = net.engine.refresh()
        plainly: Any = {"method": "sampling", "bfloat16": False, "exact_last_dropout": False}
        options = dataclasses.replace(own.options, **plainly)
        return Estimator(own.net, options, own.plans)
    return Estimator(net, options or Options(method="sampling"))


class ReferenceSampler:
    """Independent samples of the reference. They are batched once the loop has confirmed that."""

    def __init__(self, model: nn.Module, seed: int | None = None, target: Target = MOMENTS) -> None:
        self.estimator, self.target = _estimator_of(model), target
        # Apart from the seed itself, which the model that is being judged may have too.
        self.seeds = None if seed is None else Generators(seed + 1_000_003)
        self.agrees: bool | None = None

    def _request(self, samples: int, then: Callable[[Any], Any], **fields: Any) -> Request:
        seed = None if self.seeds is None else self.seeds.key()
        changes: Any = {"seed": seed, "exact_last_dropout": fields.get("is_stratified", False)}
        options = dataclasses.replace(self.estimator.options, samples=samples, **changes)
        return Request(options, wanted=Wanted(then), **fields)

    def plain_call(self, inputs: Inputs) -> Callable[[], Any]:
        """One pass of the model in evaluation, as its user would make it."""
        net, plan = self.estimator.net, self.estimator.plans.plan_for(inputs)
        entry = self.estimator.options.entry
        if (
            plan.effects.written
            or plan.effects.changes_arguments
            or plan.effects.draws_in_evaluation
        ):
            guarded = Reference(net, plan.plain, entry=entry)  # slower, but it changes nothing
            return lambda: guarded.without_noise(inputs, Generators(0))
        plain = ModelCopy(net, None, with_own_scripts, entry)
        args, kwargs = deep_copy(inputs, lambda x: x.mean if isinstance(x, Moments) else x)
        return lambda: plain(*args, **kwargs)

    def nominal_seconds(self, inputs: Inputs) -> float:
        call = self.plain_call(inputs)
        with torch.no_grad():
            return nominal_seconds(call)

    def halves(self, inputs: Inputs, samples: int, is_stratified: bool = False) -> list[Halves]:
        """For each output that is judged, the moments of two halves of the samples.

        Stratified ones are the targets of a fit. They also integrate a last dropout by formula.
        """
        then, judged = self.target.sampled(self.estimator.options.batch_dim)
        counts = samples - samples // 2, samples // 2
        both, plan = [], self.estimator.plans.plan_for(inputs)
        for count in counts:
            output = self.moments(inputs, count, None, is_stratified, then)[0]
            # Stratified samples have a mean about as close as that of three times as many.
            half = judged(moments_in(output), count * (3 if is_stratified else 1))
            both.append(thinned(self.target.without_padding(plan, inputs, half)))
        axes = self.target.column_axes(plan, both[0])
        triples = zip(*both, axes, strict=True)
        return [Halves((a, b), counts, axis, is_stratified) for a, b, axis in triples]

    @torch.no_grad()
    def moments(
        self,
        inputs: Inputs,
        samples: int,
        watch: Callable[[str, Any], Any] | None = None,
        is_stratified: bool = False,
        then: Callable[[Any], Any] = lambda output: output,
    ) -> Any:
        """The output's moments, and by module path those of what `watch` makes of its output."""
        estimator, watched = self.estimator, {}
        plan = estimator.plans.plan_for(inputs)

        def observe(path: str, output: Any) -> None:
            if watch is not None and (value := watch(path, output)) is not None:
                watched[path] = value

        if self.agrees is not False and not plan.limits.why_looped:
            fields = {"observer": watch and observe, "is_stratified": is_stratified}
            request = self._request(samples, then=lambda y: (then(y), dict(watched)), **fields)
            output, plan, run = sample(estimator, inputs, request)
            self.agrees = run is not None and (
                self.agrees or self._agrees(output[0], plan, inputs, then)
            )
            if self.agrees:
                return output
        totals: dict[str, RunningMoments] = collections.defaultdict(RunningMoments)

        def add_watched(output: Any) -> Any:
            while watched:
                path, value = watched.popitem()
                totals[path].add(value[None])
            return then(output)

        watched.clear()
        request = self._request(samples, then=add_watched, observer=observe)
        output = looped(estimator, plan, inputs, request)
        return output, {path: t.moments() for path, t in totals.items() if t.count == samples}

    def _agrees(self, output: Any, plan: Plan, inputs: Inputs, then: Callable) -> bool:
        """Whether a few samples of the loop have about the batched mean and variance."""
        batched = moments_in(output)
        witness = moments_in(
            looped(self.estimator, plan, inputs, self._request(_WITNESSES, then=then))
        )
        if [y.shape for y in witness] != [y.shape for y in batched]:
            return False
        expected = spread = gap = 0.0
        for ours, plain in zip(batched, witness, strict=True):
            scale = ours.var + ours.var.nanmean() + torch.finfo(ours.var.dtype).tiny
            parts = ours.var, plain.var, (widen(plain.mean) - ours.mean).square()
            sums = [(part / scale).nansum().item() for part in parts]
            expected, spread, gap = expected + sums[0], spread + sums[1], gap + sums[2]
        return 0.6 * expected <= spread <= 1.7 * expected and gap <= 0.5 * expected


def monte_carlo(
    net: nn.Module | Callable[..., Any],
    args: Any,
    kwargs: Mapping[str, Any] | None = None,
    *,
    samples: int = 100,
    seed: int | None = None,
    training: Mapping[str, bool] | None = None,
    weight_var: Mapping[str, Tensor] | Tensor | None = None,
    noise: Sequence[str] | None = None,
) -> Any:
    """The sample mean and variance of `net(*args, **kwargs)`, in the structure of its output.

    A plain loop of independent draws: `vp.convert(net, method="sampling")` is faster. Noise is on
    as in training, all else is as in evaluation, and `net` is left as it is. Outputs that are not
    floating-point are those of the model without noise.

    Args:
        net: Any model, a method of one, or a converted model.
        args: One input, or a tuple of arguments. Moments among them are sampled too.
        kwargs: The keyword arguments.
        samples: How many to draw. Memory does not grow with them.
        seed: Makes the result repeatable, and spares the global generator.
        training, weight_var, noise: As for `convert`.
    """
    (net, entry), inputs = module_and_entry(net), as_call(args, kwargs)
    if isinstance(net, Converted) and (training or weight_var is not None or noise is not None):
        raise ValueError("a converted model has its own training, weight_var and noise")
    variances = checked_weight_var(net, weight_var)
    given = make_options(variances, training, noise, method="sampling", entry=entry)
    estimator = _estimator_of(net, given)
    options = dataclasses.replace(estimator.options, samples=samples, seed=seed)
    plan = estimator.plans.plan_for(inputs)
    if plan.limits.state_refusal is not None:
        raise plan.limits.state_refusal
    for message in plan.remarks.sampling_warnings:
        warnings.warn(message, stacklevel=2)
    output = looped(estimator, plan, inputs, Request(options))
    if not (plan.has_noise or estimator.copy.gaussians or moments_in(inputs)):
        warnings.warn(NOTHING_IS_RANDOM, stacklevel=2)
    return output
