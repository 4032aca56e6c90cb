"""MC dropout: the sampled reference that propagation estimates."""

import contextlib
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from .._convert.model import Converted
from .._convert.parameters import checked_weight_var, uncertain_parameters
from .._convert.rules.noise import DROPOUT_FUNCTIONS
from .._convert.run import Observer
from .._convert.scope import Scope, active
from .._convert.shadow import noisy_shadow, resolve_flags, shadow
from .._convert.structure import leaves, map_leaves
from .._moments import Moments, var_dtype, widen
from .._seeding import seeded
from ..functional._checks import pair


def as_call(args: Any, kwargs: Mapping[str, Any] | None) -> tuple[tuple, dict[str, Any]]:
    """Only a plain tuple is several arguments: a PackedSequence or a list is one."""
    return args if type(args) is tuple else (args,), dict(kwargs or {})


def copied(value: Any) -> Any:
    """For a model that is called repeatedly and may change its input in place."""
    return map_leaves(lambda x: x.clone() if isinstance(x, Tensor) else x, value)


def _drawn(value: Moments) -> Tensor:
    mean, var = pair(value)
    return (mean + var.sqrt() * torch.randn_like(var)).to(mean.dtype)


class Sampler(TorchFunctionMode):
    """Draws outputs from a private copy of a model. It is a mode only to force dropout calls on."""

    def __init__(
        self,
        model: nn.Module,
        training: Mapping[str, bool] | None = None,
        weight_var: Mapping[str, Tensor] | None = None,
    ) -> None:
        super().__init__()
        self.select = None
        if isinstance(model, Converted):
            if training or weight_var:
                raise ValueError("a converted model has its own training and weight_var")
            plain, flags, variances = model._plain[0], model._flags, model._weight_var
            self.select = model._outputs
        else:
            plain = shadow(model)
            flags, variances = resolve_flags(plain, training), checked_weight_var(plain, weight_var)
        self.net = noisy_shadow(plain, flags)
        self.parameters = list(uncertain_parameters(self.net, variances).values())
        self.scope: Any = self.net.forward
        self.forces_dropout = any(m.forward.forces_dropout for m in self.net.modules())  # type: ignore[attr-defined]
        self.observer: Observer | None = None

    def __torch_function__(
        self, func: Any, types: Any, args: tuple = (), kwargs: Any = None
    ) -> Any:
        kwargs = dict(kwargs or {})
        if self.scope.forces_dropout and func in DROPOUT_FUNCTIONS:
            if len(args) > 2:
                args = (*args[:2], True, *args[3:])
            else:
                kwargs["train" if "train" in kwargs else "training"] = True
        return func(*args, **kwargs)

    def call_module(self, scope: Scope, args: tuple, kwargs: dict[str, Any]) -> Any:
        output = scope.run_forward(*args, **kwargs)
        if self.observer is not None:
            self.observer(scope.path, output)
        return output

    @torch.no_grad()
    def draw(self, args: tuple, kwargs: dict[str, Any]) -> Any:
        draws: dict[int, Tensor] = {}  # by identity: tied weights share a draw, as do equal inputs
        for parameter in self.parameters:
            if id(parameter.like) not in draws:
                draws[id(parameter.like)] = _drawn(parameter.moments)
            parameter.module.__dict__[parameter.name] = draws[id(parameter.like)]
        args, kwargs = map_leaves(
            lambda x: draws.setdefault(id(x), _drawn(x)) if isinstance(x, Moments) else x,
            copied((args, kwargs)),
        )
        outer, active.run = active.run, self
        try:
            with self if self.forces_dropout else contextlib.nullcontext():
                output = self.net(*args, **kwargs)
        finally:
            active.run = outer
        return map_leaves(_sampled, output if self.select is None else self.select(output))


def _sampled(value: Any) -> Any:
    if not isinstance(value, Moments):
        return value
    if value.var.any():
        raise TypeError(
            "the model propagates noise through vp.functional, which cannot be sampled; use vp.nn "
            "layers or torch's functions for its noise"
        )
    return value.mean


class RunningMoments:
    """Welford's update, in memory that does not grow with the number of samples."""

    def __init__(self) -> None:
        self.count = 0

    def add(self, sample: Tensor) -> None:
        if self.count == 0:
            self.dtype, self.mean = sample.dtype, widen(sample).clone()
            self.squares = torch.zeros_like(self.mean)
        elif sample.shape != self.mean.shape:
            raise ValueError(
                f"an output's shape changed between samples, from {tuple(self.mean.shape)} "
                f"to {tuple(sample.shape)}"
            )
        self.count += 1
        step = torch.where(sample == self.mean, 0, sample - self.mean)  # a masked −∞ stays so
        self.mean.add_(step, alpha=1 / self.count)
        self.squares.addcmul_(step, step, value=1 - 1 / self.count)

    def moments(self) -> Moments:
        var = self.squares / (self.count - 1)
        return Moments(self.mean.to(self.dtype), var.to(var_dtype(self.dtype)))


def is_float_tensor(value: Any) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point()


def check_samples(samples: int, least: int = 2) -> None:
    if not isinstance(samples, int) or samples < least:
        raise ValueError(f"samples must be an integer of at least {least}, got {samples!r}")


def sample_moments(sampler: Sampler, args: tuple, kwargs: dict[str, Any], samples: int) -> Any:
    running: list[RunningMoments] = []
    for _ in range(samples):
        output = sampler.draw(args, kwargs)
        tensors = [leaf for leaf in leaves(output) if is_float_tensor(leaf)]
        running = running or [RunningMoments() for _ in tensors]
        for total, tensor in zip(running, tensors, strict=True):
            total.add(tensor)
    totals = iter(running)
    return map_leaves(lambda y: next(totals).moments() if is_float_tensor(y) else y, output)


def monte_carlo(
    net: nn.Module,
    args: Any,
    kwargs: Mapping[str, Any] | None = None,
    *,
    samples: int = 100,
    seed: int | None = None,
    training: Mapping[str, bool] | None = None,
    weight_var: Mapping[str, Tensor] | None = None,
) -> Any:
    """The sample mean and variance of `net(*args, **kwargs)`, in the structure of its output.

    Noise is on as in training, all else is as in evaluation, and `net` is left as it is. `args` is
    one input or a tuple; Moments among them are sampled too. `net` may be a converted model.
    Outputs that are not floating-point are those of the last sample.
    """
    check_samples(samples)
    with seeded(seed):
        return sample_moments(Sampler(net, training, weight_var), *as_call(args, kwargs), samples)
