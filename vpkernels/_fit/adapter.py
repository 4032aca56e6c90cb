"""One interface to the two kinds of model that propagate: converted, or built from vp.nn."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .._accuracy import MOMENTS, Target
from .._compat import before_compiling
from .._convert import Converted, as_call
from .._methods import is_float_tensor, method_entry
from .._moments import Moments, zero_var
from .._reference import Inputs, ModelCopy, PlanCache, check_modules, cloned, deep_copy
from .._rules import Observer, Options, PointSet, Request, map_leaves, moments_in
from ..nn._base import HasRho, HasTerms, Switchable, propagate
from .wide_outputs import thinned


def _as_moments(output: Any) -> Any:
    return map_leaves(lambda y: Moments(y, zero_var(y)) if is_float_tensor(y) else y, output)


def _is_noisy(layer: nn.Module) -> bool:
    options = ["p", "dropout", "input_dropout", "recurrent_dropout", "alpha", "sigma", "prior_var"]
    return isinstance(layer, Switchable) and any(getattr(layer, name, 0) for name in options)


class Fit(NamedTuple):
    """A calibration, by site."""

    rhos: Mapping[str, Any]
    terms: Mapping[str, Any]
    points: PointSet | None = None


def _hand_out(net: nn.Module, terms: Mapping[str, Any]) -> None:
    for path, layer in net.named_modules():
        if isinstance(layer, HasTerms):
            sites = {result: f"{path}:{result}" for result in ("out", "h")}
            layer.fitted_terms = {
                result: terms[site] for result, site in sites.items() if site in terms
            }


class ModelAdapter:
    """Runs and calibrates a converted model or one of `vp.nn` layers, through one interface.

    Trying another calibration through this never touches the model; `store` does.
    """

    def __init__(self, model: nn.Module, target: Target = MOMENTS) -> None:
        self.target = target
        self.model = model = before_compiling(model)
        if not isinstance(model, nn.Module):
            raise TypeError(f"the model must be a torch.nn.Module, got {type(model).__name__}")
        self.engine = model.engine if isinstance(model, Converted) else None
        if self.engine is not None:
            self.engine.refresh()
        self.layers: dict[str, Any] = {}
        if self.engine is None:
            self.layers = {path: m for path, m in model.named_modules() if isinstance(m, HasRho)}
            if not self.layers and not any(isinstance(m, Switchable) for m in model.modules()):
                raise TypeError(
                    f"{type(model).__name__} has no vp.nn layers; pass vp.convert(net) instead"
                )
            check_modules(model)
            if target.is_classifier:
                raise TypeError("class_dim needs a model that can classify; pass vp.convert(net)")

    @property
    def method(self) -> str:
        """The method that was asked for. Where that is none, it is the forward method."""
        return "forward" if self.engine is None else self.engine.options.method

    def fit(self) -> Fit:
        """The present calibration."""
        if self.engine is not None:
            table = self.engine.table
            return Fit(dict(table.numbers), table.terms, table.points)
        return Fit(
            {path: layer.rho.item() for path, layer in self.layers.items()},
            {
                f"{path}:{result}": terms
                for path, layer in self.model.named_modules()
                if isinstance(layer, HasTerms)
                for result, terms in layer.fitted_terms.items()
            },
        )

    def store(self, fit: Fit, default: float | None = None) -> None:
        """It states every ρ. Sites that `fit` leaves out keep theirs, or get the `default`."""
        if self.engine is not None:
            return self.engine.table.adopt(*fit, default)
        for path, layer in self.layers.items():
            otherwise = layer.rho.item() if default is None else default
            layer.take_fitted_rho(fit.rhos.get(path, otherwise))
        _hand_out(self.model, fit.terms)

    def _request(self, fit: Fit | None, observer: Observer | None = None) -> Request:
        assert self.engine is not None
        rhos, terms, points = fit or self.fit()
        request = self.engine.request(self.engine.options)
        return request._replace(
            calibration=request.calibration._replace(rhos=rhos, terms=terms, points=points),
            observer=observer,
            keeps_graph=torch.is_grad_enabled(),
        )

    def outputs(self, inputs: Inputs, fit: Fit | None = None) -> list[Moments]:
        """The moments that are judged, under this calibration or the present one."""
        if self.engine is None:
            return thinned(moments_in(self.run(*inputs, fit)))
        return thinned(self.target.estimate(self.engine.run, inputs, self._request(fit)))

    def run(
        self,
        args: tuple,
        kwargs: dict[str, Any],
        fit: Fit | None = None,
        observer: Observer | None = None,
    ) -> Any:
        if self.engine is not None:
            return self.engine.run((args, kwargs), self._request(fit, observer)).output
        net, (args, kwargs) = ModelCopy(self.model).root, deep_copy((args, kwargs), cloned)
        propagate(net, True)
        if fit is not None:
            _hand_out(net, fit.terms)
        for path, module in net.named_modules():
            holders: Any = module._parameters, module._buffers
            for held in holders:  # autograd cannot save inference tensors
                held |= {
                    name: t.clone() if t.is_inference() else t.detach()
                    for name, t in held.items()
                    if t is not None
                }
            if fit is not None and path in fit.rhos:
                module.__dict__["rho"] = fit.rhos[path]
            if observer is not None:
                module.register_forward_hook(
                    lambda _, __, output, path=path: observer(path, _as_moments(output))
                )
        return _as_moments(net(*args, **kwargs))

    def timed_call(self, args: tuple, kwargs: dict[str, Any]) -> Callable[[], Any]:
        """The call as a user makes it, without the copying that `run` does."""
        if self.engine is not None and self.target.is_classifier:
            return functools.partial(self.engine.classify, (args, kwargs), self.target.class_dim)
        if self.engine is not None:
            return functools.partial(self.engine.moments, args, kwargs)
        net, (args, kwargs) = ModelCopy(self.model).root, deep_copy((args, kwargs), cloned)
        propagate(net, True)
        return functools.partial(net, *args, **kwargs)

    def sources(self, args: tuple, kwargs: dict[str, Any]) -> list[str]:
        """The noise that a call meets, by module."""
        if self.engine is None:
            return [
                f"{p} ({type(m).__name__})" for p, m in self.model.named_modules() if _is_noisy(m)
            ]
        _, plan, run = self.engine.run((args, kwargs), self.engine.request())
        if run is None or method_entry(self.engine.check.running.method).is_sampled:
            names = [f"{path or 'top level'} (sampled)" for path in plan.remarks.drawing]
        else:
            names = [f"{source.path or 'top level'} ({source.kind})" for source in run.sources]
        gaussians = self.engine.estimator.copy.gaussians
        return [*dict.fromkeys(names), *(f"{name} (Gaussian)" for name in gaussians)]

    def left_out(self, args: tuple, kwargs: dict[str, Any]) -> list[str]:
        """The noise of the model's train() that it does not propagate."""
        if self.engine is not None:
            return list(self.engine.estimator.plans.plan_for((args, kwargs)).remarks.left_out)
        remarks = PlanCache(self.model, Options()).plan_for((args, kwargs)).remarks
        drawing = {path: self.model.get_submodule(path) for path in remarks.drawing}
        return [
            f"{path or 'top level'} (torch's noise in {type(module).__name__})"
            for path, module in drawing.items()
            if not isinstance(module, Switchable)
        ]


def layer_moments(
    model: nn.Module, args: Any, kwargs: Mapping[str, Any] | None = None
) -> dict[str, Any]:
    """Every module's output as Moments, by module path. A module called twice gives its last.

    `model` is of the forward method, and `args` and `kwargs` are as for `compare`.
    """
    adapter, found = ModelAdapter(model), {}
    if adapter.method != "forward":
        raise ValueError(
            f'the {adapter.method} method gives variances at the outputs only; use method="forward"'
        )

    def keep(path: str, output: Any) -> None:
        found[path] = map_leaves(
            lambda y: y.rearrange(Tensor.clone) if isinstance(y, Moments) else y, output
        )

    with torch.no_grad():
        adapter.run(*as_call(args, kwargs), observer=keep)
    return found
