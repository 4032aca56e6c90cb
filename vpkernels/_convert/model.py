"""The module that `vp.convert` returns."""

import contextlib
import dataclasses
import warnings
import weakref
from collections import OrderedDict
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from .._compat import is_exporting, uncompiled
from ..functional._channels import following
from ..nn._base import HasRho, Switchable
from .choice import Choice, loaded_choice
from .classify import Classification, classify
from .estimator import Estimator
from .intercept.dynamo import prepare_dynamo
from .intercept.scope import describe
from .method import Reading
from .options import Options
from .private_copy import hollow_copy, plain_copy
from .rho_table import RhoTable
from .stored import as_tensor, from_tensor, loaded_options, saved_options, traits_of


def _option(name: str) -> Any:
    def change(self: "Converted", value: Any) -> None:
        self._build(dataclasses.replace(self._estimator.options, **{name: value}))
        self.report = self.report if name == "seed" else None

    return property(lambda self: getattr(self._estimator.options, name), change)


def _after_loading(model: "Converted", incompatible_keys: Any) -> None:
    model._estimator.written_back()
    model._refresh()


_alive: "weakref.WeakSet[Converted]" = weakref.WeakSet()


@torch.compiler.assume_constant_result
def _refresh_before_tracing() -> None:
    """All of them, since a module cannot be an argument here in torch 2.11."""
    for model in list(_alive):
        with contextlib.suppress(ValueError, TypeError):  # its own next call will say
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
        _alive.add(self)
        if _after_loading not in self._load_state_dict_post_hooks.values():
            self.register_load_state_dict_post_hook(_after_loading)

    def _build(self, options: Options, net: nn.Module | None = None) -> None:
        with torch.inference_mode(False):
            estimator = Estimator(self._estimator.net if net is None else net, options)
        self._estimator, self.net = estimator, estimator.copy.root
        by_scope = [(*s.weight_sites.values(), *s.op_sites.values()) for s in estimator.copy.scopes]
        self.rho.fit_to([site for sites in by_scope for site in sites], traits_of(estimator.net))

    def _refresh(self) -> Estimator:
        """Follow the user's model, if an attribute, a layer or a hook of it has changed."""
        if self._estimator.is_outdated():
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

    def _calibration(self) -> tuple[Mapping[str, Any], Mapping[str, Any]]:
        return self.rho.tensors if torch.cuda.is_initialized() else self.rho.numbers, self.rho.terms

    def _estimate(self, args: tuple, kwargs: dict[str, Any], full: bool = False) -> Any:
        estimator, inputs = self._refresh(), (args, kwargs)
        batch_dim = estimator.options.batch_dim
        if estimator.is_sampled:
            output, run = estimator.sample(inputs, None, batch_dim if full else None)
        else:
            reading = Reading(True, batch_dim) if full else None
            output, run = estimator.propagate(inputs, *self._calibration(), reading=reading)
        self._warn_about(estimator, run)
        return output

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        is_compiling = torch.compiler.is_compiling()
        if torch.compiler.is_dynamo_compiling():
            _refresh_before_tracing()
            if not is_exporting():
                self._estimator.depend_on_the_model()
        elif is_compiling and self._estimator.is_outdated():
            raise RuntimeError(
                "the model has changed: call the converted one once before exporting"
            )
        if not self._propagation_on:
            estimator = self._estimator if is_compiling else self._refresh()
            # A copy of TorchScript has its own weights, which would go stale.
            plain = plain_copy(estimator.net) if estimator.has_scripts else estimator.plain
            output, select = plain(*args, **kwargs), estimator.options.outputs
            return output if select is None else select(output)
        if not is_compiling:
            return self._estimate(args, kwargs)
        if self._estimator.options.method != "forward":
            if is_exporting():
                raise RuntimeError(
                    f'the {self.method} method cannot be exported; use method="forward"'
                )
            return uncompiled(Converted._estimate)(self, args, kwargs)
        if torch.compiler.is_dynamo_compiling():
            prepare_dynamo()
        # A compiled model reads ρ as data. An exported one has it fixed, and no product for a 0.
        rhos = self.rho.numbers if is_exporting() else self.rho.tensors
        return self._estimator.propagate((args, kwargs), rhos, self.rho.terms)[0]

    def covariance(self, *args: Any, **kwargs: Any) -> Any:
        """For each output, the (rows, K, K) covariance of each row's K flattened values.

        The forward method gives the last affine map's, and only for outputs of (rows, K).
        """
        return self._estimate(args, kwargs, full=True)

    def classify(self, *args: Any, class_dim: int | None = -1, **kwargs: Any) -> Classification:
        """Probabilities, entropy and mutual information, from one run of a model of logits.

        The other arguments are the model's. It must have one floating-point output, or one named
        `logits`. `class_dim` is their class axis: 1 for images, None for one logit without an axis.
        """
        if torch.compiler.is_compiling():
            return uncompiled(Converted.classify)(self, *args, class_dim=class_dim, **kwargs)
        estimator = self._refresh()
        result, run = classify(estimator, (args, kwargs), self._calibration(), class_dim)
        self._warn_about(estimator, run)
        return result

    def _warn_about(self, estimator: Estimator, run: Any) -> None:
        found = {**estimator.warnings, **(run.warnings if run else {})}
        if run is not None and not (
            run.sources or estimator.gaussians or estimator.plan.random_functions
        ):
            found["certain"] = (
                "nothing in the model is random, so every variance is zero. It needs dropout with "
                "p > 0, a vp.nn noise layer, weight_var or an uncertain input"
            )
        if estimator.options.method == "forward" and "shared" not in self._warned:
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
            Estimator(estimator.net, options)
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
        trial.net, trial.rho = hollow_copy(self._estimator.net), self.rho.blank()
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
