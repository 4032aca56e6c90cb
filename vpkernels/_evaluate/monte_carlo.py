"""MC dropout: the sampled reference that propagation estimates."""

import collections
import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from .._convert.estimator import Estimator
from .._convert.intercept.structure import moments_in
from .._convert.methods.sampling.loop import looped
from .._convert.methods.sampling.method import Sampling
from .._convert.methods.sampling.statistics import RunningMoments
from .._convert.model import Converted
from .._convert.noise.draws import Drawer
from .._convert.noise.parameters import checked_weight_var
from .._convert.options import check_samples, make_options
from .._convert.private_copy import unwrapped
from .._moments import widen
from .._seeding import seeded

_WITNESSES = 12  # samples of the plain loop that the batched ones must agree with

Inputs = tuple[tuple, dict[str, Any]]


def as_call(args: Any, kwargs: Mapping[str, Any] | None) -> Inputs:
    """Only a plain tuple is several arguments: a PackedSequence or a list is one."""
    return args if type(args) is tuple else (args,), dict(kwargs or {})


class Reference:
    """Independent samples of the noise that the model's own train() gives."""

    def __init__(
        self,
        model: nn.Module,
        training: Mapping[str, bool] | None = None,
        weight_var: Mapping[str, Tensor] | None = None,
        noise: Sequence[str] | None = None,
    ) -> None:
        net = unwrapped(model)
        if isinstance(net, Converted):
            if training or weight_var or noise is not None:
                raise ValueError("a converted model has its own training, weight_var and noise")
            options = net._estimator.options
            net = net._estimator.net
        else:
            options = make_options(checked_weight_var(net, weight_var), training, noise)
        self.estimator = Estimator(net, dataclasses.replace(options, method="sampling"))
        self.agrees: bool | None = None

    def drawer(self, inputs: Inputs) -> Drawer:
        estimator = self.estimator
        estimator.checked(inputs, lambda: (None, None))
        return Drawer(estimator.net, estimator.copy.plan, estimator.options)

    def moments(
        self,
        inputs: Inputs,
        samples: int,
        watch: Callable[[str, Any], Any] | None = None,
        is_stratified: bool = False,
    ) -> Any:
        """The output's moments, and by module path those of what `watch` makes of its output."""
        drawer, watched = self.drawer(inputs), {}

        def observe(path: str, output: Any) -> None:
            if watch is not None and (value := watch(path, output)) is not None:
                watched[path] = value

        if self.agrees is not False:
            method, observer = Sampling(samples, None, is_stratified), watch and observe
            found = self.estimator.batched(inputs, method, observer, lambda y: (y, watched))
            self.agrees = bool(found) and (self.agrees or _agrees(found[0][0], drawer, inputs))  # type: ignore[index]
            if found and self.agrees:
                return found[0]
        totals: dict[str, RunningMoments] = collections.defaultdict(RunningMoments)

        def draw(_: int) -> Any:
            watched.clear()
            output = drawer.draw(*inputs)
            for path, value in watched.items():
                totals[path].add(value[None])
            return output

        drawer.observer = observe
        output = looped(draw, samples)
        return output, {path: t.moments() for path, t in totals.items() if t.count == samples}


def _agrees(output: Any, drawer: Drawer, inputs: Inputs) -> bool:
    """Whether a few samples of the loop have about the batched mean and variance."""
    batched, witness = (
        moments_in(output),
        moments_in(looped(lambda _: drawer.draw(*inputs), _WITNESSES)),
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
    net: nn.Module,
    args: Any,
    kwargs: Mapping[str, Any] | None = None,
    *,
    samples: int = 100,
    seed: int | None = None,
    training: Mapping[str, bool] | None = None,
    weight_var: Mapping[str, Tensor] | None = None,
    noise: Sequence[str] | None = None,
) -> Any:
    """The sample mean and variance of `net(*args, **kwargs)`, in the structure of its output.

    A plain loop of independent draws: `vp.convert(net, method="sampling")` is faster. Noise is on
    as in training, all else is as in evaluation, and `net` is left as it is. Outputs that are not
    floating-point are those of the last sample.

    Args:
        net: Any model, or a converted one.
        args: One input, or a tuple of arguments. Moments among them are sampled too.
        kwargs: The keyword arguments.
        samples: How many to draw. Memory does not grow with them.
        seed: Makes the result repeatable, and spares the global generator.
        training, weight_var, noise: As for `convert`.
    """
    check_samples(samples)
    inputs = as_call(args, kwargs)
    drawer = Reference(net, training, weight_var, noise).drawer(inputs)
    with seeded(seed, is_global=drawer.copy.plan.needs_loop):
        return looped(lambda _: drawer.draw(*inputs), samples)
