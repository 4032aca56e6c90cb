"""One interface to the two kinds of model that propagate: converted, or built from vp.nn."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from .._backends.reference.affine import Rho
from .._convert.intercept.structure import map_leaves, moments_in
from .._convert.method import Observer
from .._convert.methods.sampling.loop import is_float_tensor
from .._convert.model import Converted
from .._convert.noise.draws import copied
from .._convert.private_copy import check_modules, plain_copy
from .._moments import Moments, zero_var
from ..nn._base import HasRho, Switchable, propagate
from .monte_carlo import as_call


def _as_moments(output: Any) -> Any:
    return map_leaves(lambda y: Moments(y, zero_var(y)) if is_float_tensor(y) else y, output)


def _is_noisy(layer: nn.Module) -> bool:
    options = ["p", "dropout", "input_dropout", "recurrent_dropout", "alpha", "sigma", "prior_var"]
    return isinstance(layer, Switchable) and any(getattr(layer, name, 0) for name in options)


class Subject:
    """Trying other values of ρ through this never touches the model; `store` does."""

    def __init__(self, model: nn.Module) -> None:
        self.model = model = getattr(model, "_orig_mod", model)
        if not isinstance(model, nn.Module):
            raise TypeError(f"the model must be a torch.nn.Module, got {type(model).__name__}")
        self.converted = model if isinstance(model, Converted) else None
        if self.converted is not None:
            self.converted._refresh()
        self.layers: dict[str, Any] = {}
        if self.converted is None:
            self.layers = {path: m for path, m in model.named_modules() if isinstance(m, HasRho)}
            if not self.layers and not any(isinstance(m, Switchable) for m in model.modules()):
                raise TypeError(
                    f"{type(model).__name__} has no vp.nn layers; pass vp.convert(net) instead"
                )
            check_modules(model, is_sampled=False)

    @property
    def method(self) -> str:
        return "forward" if self.converted is None else self.converted.method

    def rhos(self) -> dict[str, float]:
        if self.converted is not None:
            return dict(self.converted.rho.numbers)
        return {path: layer.rho.item() for path, layer in self.layers.items()}

    def store(self, rhos: Mapping[str, float], everywhere: float | None = None) -> None:
        if self.converted is not None:
            if everywhere is not None:
                self.converted.rho.reset(everywhere)
            for site, rho in rhos.items():
                self.converted.rho[site] = rho
            return
        for path, rho in (
            rhos if everywhere is None else dict.fromkeys(self.layers, everywhere)
        ).items():
            layer = self.layers[path]
            if isinstance(layer.rho, nn.Parameter):
                layer.rho.detach().fill_(rho)
            else:
                layer.rho = rho

    def run(
        self,
        args: tuple,
        kwargs: dict[str, Any],
        rhos: Mapping[str, Rho] | None = None,
        observer: Observer | None = None,
    ) -> Any:
        args, kwargs = copied((args, kwargs))
        if self.converted is not None:
            if self.method == "sampling":
                return self.converted._estimate(args, kwargs)
            rhos = self.converted.rho.numbers if rhos is None else rhos
            options: Any = {"observer": observer, "keeps_graph": torch.is_grad_enabled()}
            return self.converted._estimator.propagate((args, kwargs), rhos, **options)[0]
        net = plain_copy(self.model)
        propagate(net, True)
        for path, module in net.named_modules():
            holders: Any = module._parameters, module._buffers
            for held in holders:  # autograd cannot save inference tensors
                held |= {
                    k: t.clone() for k, t in held.items() if t is not None and t.is_inference()
                }
            if rhos is not None and path in rhos:
                module.__dict__["rho"] = rhos[path]
            if observer is not None:
                module.register_forward_hook(
                    lambda _, __, output, path=path: observer(path, _as_moments(output))
                )
        return _as_moments(net(*args, **kwargs))

    def timed_call(self, args: tuple, kwargs: dict[str, Any]) -> Callable[[], Any]:
        """The call as a user makes it, without the copying that `run` does."""
        if self.converted is not None:
            return functools.partial(self.converted._estimate, *copied((args, kwargs)))
        net = plain_copy(self.model)
        propagate(net, True)
        return functools.partial(net, *copied(args), **copied(kwargs))

    def sources(self, args: tuple, kwargs: dict[str, Any]) -> list[str]:
        """The noise that a call meets, by module."""
        if self.converted is None:
            return [
                f"{p} ({type(m).__name__})" for p, m in self.model.named_modules() if _is_noisy(m)
            ]
        estimator = self.converted._estimator
        if estimator.is_sampled:
            names = [f"{path or 'top level'} (sampled)" for path in estimator.copy.plan.drawing]
        else:
            met = estimator.propagate(copied((args, kwargs)), self.converted.rho.numbers)[1].sources
            names = [
                f"{source.path or 'top level'} ({source.kind})"
                for source in met
                if source.kind != "weight"
            ]
        return [*dict.fromkeys(names), *(f"{name} (Gaussian)" for name in estimator.gaussians)]

    def left_out(self) -> list[str]:
        return [] if self.converted is None else list(self.converted._estimator.copy.plan.left_out)

    def outputs(
        self, args: tuple, kwargs: dict[str, Any], rhos: Mapping[str, Rho]
    ) -> list[Moments]:
        return moments_in(self.run(args, kwargs, rhos))


def layer_moments(
    model: nn.Module, args: Any, kwargs: Mapping[str, Any] | None = None
) -> dict[str, Any]:
    """Every module's output as Moments, by module path. A module called twice gives its last."""
    subject, found = Subject(model), {}
    if subject.method != "forward":
        raise ValueError(
            f'the {subject.method} method gives variances at the outputs only; use method="forward"'
        )

    def keep(path: str, output: Any) -> None:
        found[path] = map_leaves(
            lambda y: y.rearrange(Tensor.clone) if isinstance(y, Moments) else y, output
        )

    with torch.no_grad():
        subject.run(*as_call(args, kwargs), observer=keep)
    return found
