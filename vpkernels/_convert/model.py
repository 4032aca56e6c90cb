"""The module that `vp.convert` returns."""

import dataclasses
import warnings
from collections import OrderedDict
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from .._compat import is_exporting, uncompiled
from ..functional._channels import following
from ..nn._base import HasRho, Switchable
from . import tracing
from .choice import Choice, loaded_choice
from .classify import Classification, classify
from .copying.model import ModelCopy, hollow, is_scripted, with_own_scripts
from .copying.objects import cloned, is_flat
from .copying.snapshot import Snapshot
from .core.errors import describe
from .core.method import Request
from .core.options import Options
from .core.structure import map_leaves
from .estimator import Estimate, Estimator
from .methods.table import method_entry
from .noise.selection import muted_paths
from .reference import Inputs
from .rho_table import RhoTable
from .sampler import sample
from .stored import as_tensor, from_tensor, loaded_options, saved_options, traits_of


def _option(name: str) -> Any:
    def change(self: "Converted", value: Any) -> None:
        self._build(dataclasses.replace(self._estimator.options, **{name: value}))
        self.report = self.report if name == "seed" else None

    return property(lambda self: getattr(self._estimator.options, name), change)


def _after_loading(model: "Converted", incompatible_keys: Any) -> None:
    """Gives the user's model the tensors that `load_state_dict(assign=True)` gave its copy."""
    estimator = model._estimator
    for scope in estimator.copy.scopes:
        original = estimator.net.get_submodule(scope.path)
        for name, tensor in (*scope.module._parameters.items(), *scope.module._buffers.items()):
            if isinstance(tensor, Tensor) and getattr(original, name, None) is not tensor:
                setattr(original, name, tensor)
    model._refresh()


class Converted(Switchable):
    """Called like the model, it returns the same, with Moments for each floating-point tensor.

    It ignores `train()` and `eval()`. `.to()` and `load_state_dict` act on the shared parameters.
    `method`, `approx`, `samples` and `seed` can be set.
    """

    _is_converted = True
    _estimator: Estimator
    report: Choice | None = None  # of `vp.auto`, while the model is the one that it chose
    method, approx, samples, seed = map(_option, ("method", "approx", "samples", "seed"))

    def __init__(self, net: nn.Module, rho: float, options: Options) -> None:
        super().__init__()
        self.training = False
        self.net, self.rho = nn.Module(), RhoTable([], rho)
        self._start(net, options)
        for scope in self._estimator.copy.scopes:
            layer = net.get_submodule(scope.path)
            if isinstance(layer, HasRho) and layer.rho.item() != 0:
                for site in scope.weight_sites.values() or scope.op_sites.values():
                    self.rho[site] = layer.rho

    def _start(self, net: nn.Module, options: Options) -> None:
        self._warned: set[str] = set()
        self._build(options, net)
        tracing.register(self)
        if _after_loading not in self._load_state_dict_post_hooks.values():
            self.register_load_state_dict_post_hook(_after_loading)

    def _build(self, options: Options, net: nn.Module | None = None) -> None:
        """Makes the private copies. What has been observed is kept if it still holds."""
        plans = None
        if net is None:
            net, plans = self._estimator.net, self._estimator.plans
            plans = plans if plans.serves(options) and not self._is_outdated() else None
        with torch.inference_mode(False):
            estimator = Estimator(net, options, plans)
            muted_paths(estimator.copy.modules, options)
            self._plain = ModelCopy(net, options.outputs)
        self._estimator, self.net = estimator, estimator.copy.root
        self._snapshot, self._dependencies = (
            Snapshot(net, has_arrays=False),
            tracing.ModelDependencies(net),
        )
        by_scope = [(*s.weight_sites.values(), *s.op_sites.values()) for s in estimator.copy.scopes]
        self.rho.fit_to([site for sites in by_scope for site in sites], traits_of(net))

    def _is_outdated(self) -> bool:
        return self._snapshot.differs_beyond_flags()

    def _refresh(self) -> Estimator:
        """Follows the user's model, if an attribute, a layer or a hook of it has changed."""
        if self._is_outdated():
            self._build(self._estimator.options)
        return self._estimator

    def train(self, mode: bool = True) -> "Converted":
        """Changes nothing: the noise is that of the model's train(), whatever mode it is in."""
        self.training = mode
        return self

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "Converted":
        if recurse:
            self._estimator.net._apply(fn)
            self.rho.terms = following(self.rho.terms, fn)
            self._build(self._estimator.options)
        return self

    def _request(self, **fields: Any) -> Request:
        """The request for a call with this model's options and calibration."""
        rhos: Any = self.rho.tensors if torch.cuda.is_initialized() else self.rho.numbers
        return Request(self._estimator.options, rhos, self.rho.terms, **fields)

    def _run(self, inputs: Inputs, request: Request) -> Estimate:
        estimator = self._estimator
        if method_entry(request.options.method).is_sampled:
            estimate = sample(estimator, inputs, request)
        else:
            estimate = estimator.propagate(inputs, request)
        self._warn_about(estimate, request.options.method)
        return estimate

    def _estimate(self, args: tuple, kwargs: dict[str, Any], is_covariance: bool = False) -> Any:
        self._refresh()
        return self._run((args, kwargs), self._request(is_covariance=is_covariance)).output

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if not self._propagation_on:
            return self._plainly(args, kwargs)
        if not torch.compiler.is_compiling():
            return self._estimate(args, kwargs)
        if method_entry(self._traced_method()).exports:
            return self._traced((args, kwargs))
        if is_exporting():
            raise RuntimeError(f'the {self.method} method cannot be exported; use method="forward"')
        return uncompiled(Converted._estimate)(self, args, kwargs)

    def _plainly(self, args: tuple, kwargs: dict[str, Any]) -> Any:
        if torch.compiler.is_compiling():
            self._traced_method()
            return self._plain(*args, **kwargs)
        estimator = self._refresh()
        if any(map(is_scripted, estimator.copy.modules.values())):  # its weights would go stale
            return ModelCopy(estimator.net, estimator.options.outputs, with_own_scripts)(
                *args, **kwargs
            )
        return self._plain(*args, **kwargs)

    def _traced_method(self) -> str:
        """The method, once the model is known to be up to date for a compiler or an export."""
        if torch.compiler.is_dynamo_compiling():
            tracing.refresh(id(self))
            if not is_exporting():
                self._dependencies.read()
        elif self._is_outdated():
            raise RuntimeError(
                "the model has changed: call the converted one once before exporting"
            )
        return self._estimator.options.method

    def _traced(self, inputs: Inputs) -> Any:
        plan = tracing.plan_for(self, inputs)
        if plan.written or (plan.changes_arguments and not is_flat(inputs)):
            if is_exporting():
                raise RuntimeError(
                    "the model writes to its own tensors or to an object that it is given, which "
                    "only eager mode can undo, so it cannot be exported"
                )
            return uncompiled(Converted._estimate)(self, *inputs)
        if refusal := plan.state_refusal or plan.one_pass_refusal:
            raise RuntimeError(refusal.args[0])
        # A compiled model reads ρ as data. An exported one has it fixed, and no product for a 0.
        rhos: Any = self.rho.numbers if is_exporting() else self.rho.tensors
        request = Request(self._estimator.options, rhos, self.rho.terms)
        inputs = map_leaves(cloned, inputs) if plan.changes_arguments else inputs
        output = self._estimator.run_copy(plan, inputs, request).output
        if plan.writes_attributes:
            self._estimator.copy.set_flags()
        return output

    def covariance(self, *args: Any, **kwargs: Any) -> Any:
        """For each output, the (rows, K, K) covariance of each row's K flattened values.

        The forward method gives the last affine map's, and only for outputs of (rows, K).
        """
        return self._estimate(args, kwargs, is_covariance=True)

    def classify(self, *args: Any, class_dim: int | None = -1, **kwargs: Any) -> Classification:
        """Probabilities, entropy and mutual information, from one run of a model of logits.

        The other arguments are the model's. It must have one floating-point output, or one named
        `logits`. `class_dim` is their class axis: 1 for images, None for one logit without an axis.
        """
        if torch.compiler.is_compiling():
            return uncompiled(Converted.classify)(self, *args, class_dim=class_dim, **kwargs)
        self._refresh()
        return classify(self._run, (args, kwargs), self._request(), class_dim)

    def _warn_about(self, estimate: Estimate, method: str) -> None:
        """Gives each warning once."""
        _, plan, run = estimate
        is_sampled = method_entry(method).is_sampled
        found = {
            text: text
            for text in (plan.sampling_warnings if is_sampled else plan.one_pass_warnings)
        }
        found |= run.warnings if run else {}
        if run and not (run.sources or run.copy.gaussians or plan.random_functions):
            found["certain"] = (
                "nothing in the model is random, so every variance is zero. It needs dropout with "
                "p > 0, a vp.nn noise layer, weight_var or an uncertain input"
            )
        if run and method == "forward" and "shared" not in self._warned:
            shared = next((source for source in run.sources if source.is_shared), None)
            if shared and not (self.rho.default or self.rho.is_fitted or self.report):
                found["shared"] = (
                    f"{describe(shared.path, self.net.get_submodule(shared.path))} shares one "
                    f"{shared.kind} draw among many elements, which ρ = 0 takes as independent, so "
                    "variances can be far too small. Run vp.calibrate, or convert with "
                    'method="adjoint"'
                )
        if self.rho.misfit is not None:
            found["misfit"] = f"the model has changed since it was calibrated: {self.rho.misfit}"
        for topic in found.keys() - self._warned:
            self._warned.add(topic)
            warnings.warn(found[topic], stacklevel=6)

    # Storage

    def __getstate__(self) -> dict[str, Any]:
        state = {**self.__dict__, "_modules": {**self._modules, "net": None}}
        estimator = state.pop("_estimator")
        del state["_plain"], state["_snapshot"], state["_dependencies"], state["forward"]
        fields = {f.name: getattr(estimator.options, f.name) for f in dataclasses.fields(Options)}
        return {**state, "_source": estimator.net, "_options": fields}

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = dict(state)
        if "_plain" in state:  # format 1
            names = (
                "_weight_var",
                "_training",
                "_outputs",
                "_batch_dim",
                "_max_outputs",
                "approx",
                "method",
            )
            state["_options"] = {name.lstrip("_"): state.pop(name) for name in names}
            state["_source"] = state.pop("_plain")[0]
            del state["_flags"], state["_gaussian_parameters"]
        net, options = state.pop("_source"), Options(**state.pop("_options"))
        super().__setstate__(state)
        self._start(net, options)

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        self._refresh()
        return super().state_dict(*args, **kwargs)

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        destination.update(
            {prefix + k: v for k, v in saved_options(self._estimator.options).items()}
        )
        if self.report is not None:
            destination[prefix + "report"] = as_tensor(self.report)

    def _options_in(self, state_dict: Mapping[str, Any], prefix: str) -> tuple[Options, bool]:
        """Raises if any part of the state would be refused, so that none is loaded."""
        estimator = self._refresh()
        saved = {k[len(prefix) :]: v for k, v in state_dict.items() if k.startswith(prefix)}
        try:
            self.rho.check_state(saved, "rho.")
            if "options" not in saved:
                return estimator.options, False
            options, had_outputs = loaded_options(saved, estimator.options, estimator.net)
            muted_paths(Estimator(estimator.net, options).copy.modules, options)
        except (ValueError, TypeError) as cause:
            raise RuntimeError(
                f"cannot load this state, and nothing has changed: {cause}"
            ) from None
        return options, had_outputs

    def load_state_dict(
        self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False
    ) -> Any:
        """As torch's, except that a state that is refused changes nothing."""
        self._options_in(state_dict, "")
        trial = nn.Module()
        trial.net, trial.rho = ModelCopy(self._estimator.net, None, hollow).root, self.rho.blank()
        rest: Any = OrderedDict((k, v) for k, v in state_dict.items() if not _is_option(k))
        rest._metadata = getattr(state_dict, "_metadata", None)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # that copying to a meta tensor does nothing
            trial.load_state_dict(rest, strict)
        return super().load_state_dict(state_dict, strict, assign)

    def _load_from_state_dict(
        self,
        state_dict: Any,
        prefix: str,
        metadata: Any,
        strict: bool,
        missing: list,
        unexpected: list,
        errors: list,
    ) -> None:
        options, had_outputs = self._options_in(state_dict, prefix)
        self._build(options)
        report = state_dict.get(prefix + "report")
        self.report = None if report is None else loaded_choice(from_tensor(report))
        if had_outputs and options.outputs is None:
            warnings.warn(
                "the saved model had an outputs= function, which is not stored: "
                "pass it to vp.convert again",
                stacklevel=1,
            )
        others = {k: v for k, v in state_dict.items() if not _is_option(k[len(prefix) :])}
        super()._load_from_state_dict(others, prefix, metadata, strict, missing, unexpected, errors)


def _is_option(key: str) -> bool:
    return key in ("options", "report") or key.startswith("weight_var.")
