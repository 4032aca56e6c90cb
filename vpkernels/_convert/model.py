"""The module that `vp.convert` returns."""

import copy
import dataclasses
import warnings
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from .._accuracy import SpotCheck, Target, Verdict
from .._compat import is_exporting, is_in_a_skipped_frame, uncompiled
from .._methods import Classification
from .._reference import Inputs
from .._rules import Options
from ..nn._base import HasRho, Switchable
from . import compiling
from .batches import BatchReader, on_device_of
from .choice import Choice
from .engine import ClassDim, Engine
from .storage import state as storage
from .storage.records import had_outputs
from .storage.rho_table import RhoTable
from .storage.state import OwnState


def _option(name: str) -> property:
    def change(self: "Converted", value: Any) -> None:
        if name == "seed":
            return self.engine.adjust(seed=value)
        changes: dict[str, Any] = {name: value}
        if name == "method":
            changes["falls_back"] = False
        return self.engine.restart(dataclasses.replace(self.engine.options, **changes))

    return property(lambda self: getattr(self.engine.current_check().running, name), change)


def _after_loading(model: "Converted", incompatible_keys: object) -> None:
    """Gives the user's model the tensors that `load_state_dict(assign=True)` gave its copy."""
    engine = model.engine
    for scope in engine.estimator.copy.scopes:
        original = engine.net.get_submodule(scope.path)
        for name, tensor in (*scope.module._parameters.items(), *scope.module._buffers.items()):
            if isinstance(tensor, Tensor) and getattr(original, name, None) is not tensor:
                setattr(original, name, tensor)
    engine.keep_verdict()


class Converted(Switchable):
    """Called like the model, it returns the same, with Moments for each floating-point tensor.

    `method` is the method that runs, and `report` says why. `method`, `approx`, `samples` and
    `seed` can be set. It ignores `train()` and `eval()`. `.to()` and `load_state_dict` act on the
    shared parameters.
    """

    _is_converted = True
    engine: Engine  # for this package's own use
    method, approx, samples, seed = map(_option, ("method", "approx", "samples", "seed"))

    def __init__(self, net: nn.Module, table: RhoTable, state: OwnState) -> None:
        super().__init__()
        self.training = False
        self.net, self.rho = nn.Module(), table
        self._start(net, state)

    def _start(self, net: nn.Module, state: OwnState) -> None:
        self.engine = compiling.engines[id(self)] = Engine(self, net, state)
        if _after_loading not in self._load_state_dict_post_hooks.values():
            self.register_load_state_dict_post_hook(_after_loading)

    @property
    def report(self) -> Choice | Verdict | None:
        """What `vp.auto` found, while that holds. Otherwise the spot check's verdict, or None."""
        return self.engine.report()

    @property
    def config(self) -> Any:
        """That of a Hugging Face model."""
        return self.engine.net.config

    @property
    def device(self) -> torch.device:
        """That of the model's first parameter."""
        return next(self.engine.net.parameters(), torch.empty(0)).device

    @property
    def checks(self) -> bool:
        """Whether calls run the spot check. Setting it to False keeps the present verdict."""
        return self.engine.options.check

    @checks.setter
    def checks(self, is_on: bool) -> None:
        self.engine.adjust(check=bool(is_on))

    def check(
        self,
        batches: Iterable[Any],
        *,
        class_dim: int | None = None,
        unpack: Callable[[Any], Any] | None = None,
        max_batches: int | None = 8,
    ) -> Choice | Verdict | None:
        """Runs the full spot check now, so that no later call has to, and returns `report`.

        Args:
            batches: Inputs like those to come, in the forms that `vp.calibrate` takes.
            class_dim: The class axis, to check what `classify` returns in place of the moments.
            unpack: Maps a batch of any other form to one of those.
            max_batches: The most that are read. None is all.
        """
        has_evidence = False
        for batch in BatchReader(self, unpack).read(batches, max_batches, False, ""):
            inputs = on_device_of(self, batch.inputs)
            target = Target.fitted_by(self.engine.class_axis(inputs, class_dim))
            self.engine.check_now(target, inputs)
            has_evidence |= self.engine.check.has_evidence_on(target, inputs)
        if not has_evidence:
            raise ValueError("the batches are empty, or their rows are all alike or not finite")
        return self.report

    def train(self, mode: bool = True) -> "Converted":
        """Changes nothing: the noise is that of the model's train(), whatever mode it is in."""
        self.training = mode
        return self

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "Converted":
        if recurse:
            state = self.engine.own_state()
            self.engine.net._apply(fn)
            self.rho.follow(fn)
            self.engine.take(state)
        return self

    # Calls

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        engine, inputs = self.engine, (args, kwargs)
        if not self._propagation_on:
            return self.without_noise(inputs)
        if not torch.compiler.is_compiling():
            if is_in_a_skipped_frame():  # as after a refusal while tracing: the checks must run
                return uncompiled(Engine.moments)(engine, args, kwargs)
            return engine.moments(*inputs)
        if (why_not := compiling.prepare(engine, id(self), inputs)) is None:
            return compiling.traced_call(engine, id(self), inputs)
        if is_exporting():
            raise RuntimeError(why_not)
        return uncompiled(Engine.moments)(engine, args, kwargs)

    def without_noise(self, inputs: Inputs) -> Any:
        """What the model returns in evaluation. It is for this package's own use."""
        if not torch.compiler.is_compiling():
            return self.engine.plain_output(inputs)
        compiling.follow_the_model(self.engine, id(self))
        return self.engine.plain(*inputs[0], **inputs[1])

    def covariance(self, *args: Any, **kwargs: Any) -> Any:
        """For each output, the (rows, K, K) covariance of each row's K flattened values.

        The forward method gives the last affine map's, and only for outputs of (rows, K).
        """
        return self.engine.covariance((args, kwargs))

    def classify(self, *args: Any, class_dim: ClassDim = "auto", **kwargs: Any) -> Classification:
        """Probabilities, entropy and mutual information, from one run of a model of logits.

        The other arguments are the model's. It must have one floating-point output, or one named
        `logits`. `class_dim` is their class axis: 1 for images, None for one logit without an axis.
        By default it is the one that the model was fitted with, or else its last layer's channels.
        """
        if torch.compiler.is_compiling():
            return uncompiled(Engine.classify)(self.engine, (args, kwargs), class_dim)
        return self.engine.classify((args, kwargs), class_dim)

    # Storage

    def __getstate__(self) -> dict[str, Any]:
        options, check, choice = self.engine.own_state()
        state = {k: value for k, value in vars(self).items() if k not in ("engine", "forward")}
        state["_modules"] = {**self._modules, "net": None}
        stored = {"_options": dict(vars(options)), "_verdict": check.saved(), "report": choice}
        return {**state, "_source": self.engine.net, **stored}

    def __setstate__(self, state: dict[str, Any]) -> None:
        net, own = storage.unpickled(state := dict(state))
        super().__setstate__(state)
        self._start(net, own)

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        self.engine.refresh()
        return super().state_dict(*args, **kwargs)

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        own = self.engine.own_state().saved()
        destination.update({prefix + key: value for key, value in own.items()})

    def load_state_dict(
        self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False
    ) -> Any:
        """As torch's, except that a state that is refused changes nothing."""
        self.engine.try_loading(state_dict, strict)
        return super().load_state_dict(state_dict, strict, assign)

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *arguments: Any) -> None:
        saved = {k[len(prefix) :]: v for k, v in state_dict.items() if k.startswith(prefix)}
        state = storage.loaded_state(saved, self.engine.refresh(), self.rho)
        self.engine.take(state)
        if had_outputs(saved) and state.options.outputs is None:
            warnings.warn(
                "the saved model had an outputs= function, which is not stored: "
                "pass it to vp.convert again",
                stacklevel=1,
            )
        others = {prefix + key: value for key, value in saved.items() if not storage.is_own(key)}
        super()._load_from_state_dict(others, prefix, *arguments)


def converted(net: nn.Module, options: Options, rho: float = 0.0) -> Converted:
    """A converted model that nothing is known about yet. `vp.nn` layers keep their own ρ."""
    model = Converted(net, RhoTable([], rho), OwnState(options, SpotCheck(options), None))
    for scope in model.engine.estimator.copy.scopes:
        layer = net.get_submodule(scope.path)
        if isinstance(layer, HasRho) and layer.rho.item() != 0:
            for site in scope.weight_sites.values() or scope.op_sites.values():
                model.rho[site] = layer.rho
    return model


def twin_of(model: Converted) -> Converted:
    """Another converted model of the same network, with this one's calibration and verdict."""
    options, check, _ = model.engine.own_state()
    state = OwnState(options, SpotCheck.loaded(options, check.saved()), None)
    return Converted(model.engine.net, copy.deepcopy(model.rho), state)
