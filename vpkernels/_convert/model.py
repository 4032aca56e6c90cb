"""The module that `vp.convert` returns."""

import copy
import dataclasses
import threading
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from .._compat import has_values, is_eager, is_exporting, uncompiled
from ..functional._channels import following
from ..nn._base import HasRho, Switchable
from . import storage, tracing
from .choice import Choice
from .classify import Classification, classify
from .copying.model import ModelCopy, is_scripted, with_own_scripts
from .copying.snapshot import Snapshot
from .core.errors import Refusal
from .core.method import Request
from .core.options import Options
from .estimator import Estimate, Estimator
from .methods.table import method_entry
from .noise.cache import all_tensors_in, shapes_of
from .noise.selection import muted_paths
from .reference import Inputs
from .rho_table import RhoTable
from .sampler import sample
from .spot_check import SpotCheck, Trial
from .stored import had_outputs, traits_of
from .trials import MOMENTS, Target
from .verdict import Verdict

_rebuilding = threading.RLock()


def _option(name: str) -> Any:
    def change(self: "Converted", value: Any) -> None:
        named: Any = {"falls_back": False} if name == "method" else {}
        options = dataclasses.replace(self._estimator.options, **{name: value}, **named)
        if name != "seed":
            return self._restart(options)
        self._build(options)
        self._check.options = options
        self._check.adopt(self._check.verdict)

    return property(lambda self: getattr(self._current_check().running, name), change)


def _after_loading(model: "Converted", incompatible_keys: Any) -> None:
    """Gives the user's model the tensors that `load_state_dict(assign=True)` gave its copy."""
    estimator = model._estimator
    for scope in estimator.copy.scopes:
        original = estimator.net.get_submodule(scope.path)
        for name, tensor in (*scope.module._parameters.items(), *scope.module._buffers.items()):
            if isinstance(tensor, Tensor) and getattr(original, name, None) is not tensor:
                setattr(original, name, tensor)
    model._refresh()
    # The loaded verdict is for the loaded weights and calibration.
    model._adopt(storage.OwnState(estimator.options, model._check, model._choice))


class Converted(Switchable):
    """Called like the model, it returns the same, with Moments for each floating-point tensor.

    `method` is the method that runs, and `report` says why. `method`, `approx`, `samples` and
    `seed` can be set. It ignores `train()` and `eval()`. `.to()` and `load_state_dict` act on the
    shared parameters.
    """

    _is_converted = True
    _estimator: Estimator
    _check: SpotCheck
    method, approx, samples, seed = map(_option, ("method", "approx", "samples", "seed"))

    def __init__(self, net: nn.Module, rho: float, options: Options) -> None:
        super().__init__()
        self.training = False
        self.net, self.rho = nn.Module(), RhoTable([], rho)
        self._start(net, storage.OwnState(options, SpotCheck(options), None))
        for scope in self._estimator.copy.scopes:
            layer = net.get_submodule(scope.path)
            if isinstance(layer, HasRho) and layer.rho.item() != 0:
                for site in scope.weight_sites.values() or scope.op_sites.values():
                    self.rho[site] = layer.rho

    @property
    def report(self) -> Choice | Verdict | None:
        """What `vp.auto` found, while that holds. Otherwise the spot check's verdict, or None."""
        verdict = self._current_check().verdict
        is_confirmed = self._choice is not None and (verdict is None or verdict.is_close)
        return self._choice if is_confirmed and self._fitted_to == self._fingerprint() else verdict

    def _fingerprint(self) -> tuple:
        """Tells the model that `vp.auto` measured from one with other weights or noise rates."""
        net = self._estimator.net
        tensors = [t.detach() for t in (*net.parameters(), *net.buffers()) if has_values(t)]
        return traits_of(net), [t.cpu().double().sum().item() for t in tensors]

    # Following the user's model

    def _start(self, net: nn.Module, state: storage.OwnState) -> None:
        self._warned: set[str] = set()
        self._build(state.options, net)
        self._adopt(state)
        tracing.models[id(self)] = self
        if _after_loading not in self._load_state_dict_post_hooks.values():
            self.register_load_state_dict_post_hook(_after_loading)

    def _restart(self, options: Options) -> None:
        """Takes other options, and forgets what was found about the old ones."""
        self._build(options)
        self._adopt(storage.OwnState(options, SpotCheck(options), None))

    def _twin(self) -> "Converted":
        """Another converted model of the same network, with this calibration and verdict."""
        options, check, _ = self._own_state()
        twin = Converted(self._estimator.net, 0.0, options)
        twin.rho = copy.deepcopy(self.rho)
        twin._adopt(storage.OwnState(options, SpotCheck.loaded(options, check.saved()), None))
        return twin

    def _adopt(self, state: storage.OwnState) -> None:
        """Takes this verdict and report to be those of the present weights and calibration."""
        state.check.watch(self._estimator.net, has_changed=False)
        self._check, self._choice, self._revision = state.check, state.choice, self.rho.revision
        self._fitted_to = state.choice and self._fingerprint()

    def _current_check(self) -> SpotCheck:
        """The spot check, which starts afresh when the calibration has changed."""
        if self._revision != self._modules["rho"].revision:  # type: ignore[union-attr]
            options = self._estimator.options
            self._adopt(storage.OwnState(options, SpotCheck(options), None))
        return self._check

    def _build(self, options: Options, net: nn.Module | None = None) -> None:
        """Makes the private copies. What has been observed is kept if it still holds."""
        plans, has_changed = None, net is None and self._is_outdated()
        is_new_entry = net is not None or options.entry != self._estimator.options.entry
        if net is None:
            net, plans = self._estimator.net, self._estimator.plans
            plans = plans if plans.serves(options) and not has_changed else None
        with torch.inference_mode(False):
            estimator = Estimator(net, options, plans)
            muted_paths(estimator.copy.modules, options)
            self._plain = ModelCopy(net, options.outputs, entry=options.entry)
        by_scope = [(*s.weight_sites.values(), *s.op_sites.values()) for s in estimator.copy.scopes]
        self.rho.fit_to([site for sites in by_scope for site in sites], traits_of(net))
        self._estimator, self.net = estimator, estimator.copy.root
        if is_new_entry:
            tracing.give_own_forward(self, getattr(net, options.entry))
        self._dependencies = tracing.ModelDependencies(net)
        if has_changed:
            self._check.watch(net, has_changed=True)
        self._snapshot = Snapshot(net, has_arrays=False)

    def _is_outdated(self) -> bool:
        return self._snapshot.differs_beyond_flags()

    def _refresh(self) -> Estimator:
        """Follows the user's model, if an attribute, a layer or a hook of it has changed."""
        if self._is_outdated():
            with _rebuilding:
                if self._is_outdated():
                    self._build(self._estimator.options)
        return self._estimator

    def train(self, mode: bool = True) -> "Converted":
        """Changes nothing: the noise is that of the model's train(), whatever mode it is in."""
        self.training = mode
        return self

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "Converted":
        if recurse:
            state = self._own_state()
            self._estimator.net._apply(fn)
            self.rho.terms = following(self.rho.terms, fn)
            self._build(state.options)
            self._adopt(state)
        return self

    # Calls

    def _request(self, options: Options | None = None, **fields: Any) -> Request:
        """A request with this model's calibration, by default for the running method."""
        table: Any = self._modules["rho"]
        rhos = table.tensors if torch.cuda.is_initialized() else table.numbers
        fields["joins_functions"] = table.joins_functions
        return Request(options or self._check.running, rhos, table.terms, **fields)

    def _run(self, inputs: Inputs, request: Request) -> Estimate:
        if method_entry(request.options.method).is_sampled:
            return sample(self._estimator, inputs, request)
        return self._estimator.propagate(inputs, request)

    def _run_and_warn(self, inputs: Inputs, request: Request) -> Estimate:
        """Runs a request for the user, who gets each warning once."""
        _, plan, run = estimate = self._run(inputs, request)
        is_sampled = method_entry(request.options.method).is_sampled
        found = {
            text: text for text in (plan.one_pass_warnings, plan.sampling_warnings)[is_sampled]
        }
        found |= run.warnings if run else {}
        if run and not (run.sources or run.copy.gaussians or plan.random_functions):
            found["certain"] = (
                "nothing in the model is random, so every variance is zero. It needs dropout with "
                "p > 0, a vp.nn noise layer, weight_var or an uncertain input"
            )
        for topic in found.keys() - self._warned:
            self._warned.add(topic)
            warnings.warn(found[topic], stacklevel=8)
        return estimate

    def _trial(self, target: Target, inputs: Inputs) -> Trial:
        return Trial(
            repr(tuple(target)),
            inputs,
            lambda options: target.estimate(self._run, inputs, self._request(options)),
            lambda seed: target.doubling_halves(self._estimator, inputs, seed),
        )

    def _spot_check(self, target: Target, inputs: Inputs) -> SpotCheck:
        """Brings the model up to date, and checks this call if that is due and possible."""
        self._refresh()
        check, key = self._current_check(), shapes_of(inputs, target)
        if check.is_due(key) and is_eager():
            tensors = all_tensors_in(inputs)
            if all(map(has_values, tensors)) and not check.is_repeated(key, tensors):
                check.check(self._trial(target, inputs), key)
        while check.unsaid:
            warnings.warn(check.unsaid.pop(), stacklevel=7)
        return check

    def _checked(self, target: Target, inputs: Inputs, call: Callable[[Request], Any]) -> Any:
        """The result of `call` by the method that the spot check has decided on."""
        check = self._spot_check(target, inputs)
        options = check.running
        try:
            return call(self._request(options))
        except Refusal as refusal:
            if not (options.falls_back and options.method != "sampling" and is_eager()):
                raise
            check.fall_back(self._trial(target, inputs), refusal)
        return call(self._request())

    def _estimate(self, args: tuple, kwargs: dict[str, Any]) -> Any:
        inputs = args, kwargs
        found = self._checked(MOMENTS, inputs, lambda request: self._run_and_warn(inputs, request))
        return found.output

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if not self._propagation_on:
            return self._plainly(args, kwargs)
        if not torch.compiler.is_compiling():
            return self._estimate(args, kwargs)
        if (why_not := tracing.prepare(self, (args, kwargs))) is None:
            return tracing.traced_call(self, (args, kwargs))
        if is_exporting():
            raise RuntimeError(why_not)
        return uncompiled(Converted._estimate)(self, args, kwargs)

    def _plainly(self, args: tuple, kwargs: dict[str, Any]) -> Any:
        if torch.compiler.is_compiling():
            tracing.follow_the_model(self)
            return self._plain(*args, **kwargs)
        estimator, plain = self._refresh(), self._plain
        if any(map(is_scripted, plain.modules.values())):  # the user's own must keep their flags
            options = estimator.options
            plain = ModelCopy(estimator.net, options.outputs, with_own_scripts, options.entry)
        return plain(*args, **kwargs)

    def covariance(self, *args: Any, **kwargs: Any) -> Any:
        """For each output, the (rows, K, K) covariance of each row's K flattened values.

        The forward method gives the last affine map's, and only for outputs of (rows, K).
        """
        self._spot_check(MOMENTS, (args, kwargs))
        return self._run_and_warn((args, kwargs), self._request(is_covariance=True)).output

    def classify(self, *args: Any, class_dim: int | None = -1, **kwargs: Any) -> Classification:
        """Probabilities, entropy and mutual information, from one run of a model of logits.

        The other arguments are the model's. It must have one floating-point output, or one named
        `logits`. `class_dim` is their class axis: 1 for images, None for one logit without an axis.
        """
        if torch.compiler.is_compiling():
            return uncompiled(Converted.classify)(self, *args, class_dim=class_dim, **kwargs)

        def call(request: Request) -> Classification:
            return classify(self._run_and_warn, (args, kwargs), request, class_dim)

        return self._checked(Target(True, class_dim), (args, kwargs), call)

    # Storage

    def _own_state(self) -> storage.OwnState:
        options, report = self._refresh().options, self.report
        return storage.OwnState(
            options, self._check, report if isinstance(report, Choice) else None
        )

    def __getstate__(self) -> dict[str, Any]:
        options, check, choice = self._own_state()
        made_again = "_estimator _plain _snapshot _dependencies _check _choice _fitted_to forward"
        state = {
            name: value for name, value in vars(self).items() if name not in made_again.split()
        }
        state["_modules"] = {**self._modules, "net": None}
        stored = {"_options": dict(vars(options)), "_verdict": check.saved(), "report": choice}
        return {**state, "_source": self._estimator.net, **stored}

    def __setstate__(self, state: dict[str, Any]) -> None:
        net, own = storage.unpickled(state := dict(state))
        super().__setstate__(state)
        self._start(net, own)

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        self._refresh()
        return super().state_dict(*args, **kwargs)

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        destination.update(
            {prefix + key: value for key, value in self._own_state().saved().items()}
        )

    def load_state_dict(
        self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False
    ) -> Any:
        """As torch's, except that a state that is refused changes nothing."""
        self._try_loading(state_dict, strict)
        return super().load_state_dict(state_dict, strict, assign)

    def _try_loading(self, state_dict: Mapping[str, Any], strict: bool) -> None:
        storage.loaded_state(state_dict, self._refresh(), self.rho)
        storage.try_loading(state_dict, self._estimator.net, self.rho, strict)

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *arguments: Any) -> None:
        saved = {k[len(prefix) :]: v for k, v in state_dict.items() if k.startswith(prefix)}
        state = storage.loaded_state(saved, self._refresh(), self.rho)
        self._build(state.options)
        self._adopt(state)
        if had_outputs(saved) and state.options.outputs is None:
            warnings.warn(
                "the saved model had an outputs= function, which is not stored: "
                "pass it to vp.convert again",
                stacklevel=1,
            )
        others = {prefix + key: value for key, value in saved.items() if not storage.is_own(key)}
        super()._load_from_state_dict(others, prefix, *arguments)
