"""The truth: MC dropout as a plain loop over a deep copy of the model.

Everything that measures accuracy answers to this file. Of the converter it imports only the copy,
so that a fault in the converter's rules or methods cannot be in the reference too.
"""

import contextlib
import copy
import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .._compat import (
    FunctionHook,
    Handler,
    OpHook,
    has_storage,
    leaving_modes_clean,
    written_arguments,
)
from .._moments import Moments
from .._seeding import Generators, accelerator_in_use
from ..functional._checks import pair
from .copying.gaussians import gaussian_parameters
from .copying.guard import WriteGuard
from .copying.model import ModelCopy
from .copying.objects import cloned, deep_copy
from .copying.snapshot import Snapshot

Inputs = tuple[tuple, dict[str, Any]]
"""A call's arguments and keyword arguments."""

_DROPOUT_NAMES = "dropout feature_dropout alpha_dropout feature_alpha_dropout"
DROPOUT_FUNCTIONS: set[Callable[..., Tensor]] = {
    *(F.dropout, F.dropout1d, F.dropout2d, F.dropout3d, F.alpha_dropout, F.feature_alpha_dropout),
    *(getattr(torch, name + end) for name in _DROPOUT_NAMES.split() for end in ("", "_")),
}
_RATE_POSITIONS = {F.scaled_dot_product_attention: 4, F.multi_head_attention_forward: 10}
_RECURRENT = torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu


class Recipe(NamedTuple):
    """Which noise is on. Modules are named by their paths."""

    calls_train: bool  # whether to start from the model's own train(), or from evaluation
    flags: Mapping[str, bool]  # the modules whose `training` is then set otherwise
    dropout: Mapping[str, bool]  # those whose calls of dropout functions are forced on or off


def has_batch_statistics(module: nn.Module) -> bool:
    name = getattr(module, "original_name", "")  # of a TorchScript module
    is_named = "BatchNorm" in name or "InstanceNorm" in name
    return is_named or isinstance(module, nn.modules.batchnorm._NormBase)


def drawn(value: Moments) -> Tensor:
    """One draw from independent Gaussians with these moments."""
    mean, var = pair(value)
    noise = torch.randn(var.shape, dtype=var.dtype, device=var.device)
    return (mean + var.sqrt() * noise).to(mean.dtype)


def _mean(value: Moments) -> Tensor:
    return value.mean.detach().clone()


def with_dropout(is_on: bool, func: Any, args: tuple, kwargs: dict[str, Any]) -> Inputs:
    """The arguments of a torch call, changed so that any dropout in it is on or off."""
    value: Any = is_on
    if func in DROPOUT_FUNCTIONS:
        at, name = 2, "train" if "train" in kwargs else "training"
    elif func in _RATE_POSITIONS and not is_on:
        at, name, value = _RATE_POSITIONS[func], "dropout_p", 0.0
    else:
        return args, kwargs
    if len(args) > at:
        return (*args[:at], value, *args[at + 1 :]), kwargs
    return args, {**kwargs, name: value}


def layer_by_layer(kernel: Callable[..., tuple], x: Tensor, *args: Any) -> tuple:
    """One of torch's recurrent kernels, with the dropout between its layers as `F.dropout`.

    cuDNN draws that dropout from a state of its own, which no generator of ours can stand in for.
    """
    is_packed = not isinstance(args[2], bool)
    state, weights, has_biases, layers, p, is_training, *rest = args[is_packed:]
    if not (p and is_training and layers > 1):
        return kernel(x, *args)
    each, directions, last = len(weights) // layers, 1 + rest[0], []
    for layer in range(layers):
        rows = slice(layer * directions, (layer + 1) * directions)
        first = state[rows] if isinstance(state, Tensor) else [part[rows] for part in state]
        options = weights[layer * each : (layer + 1) * each], has_biases, 1, 0.0, True, *rest
        x, *final = kernel(F.dropout(x, p) if layer else x, *args[:is_packed], first, *options)
        last.append(final)
    return x, *[torch.cat(parts) for parts in zip(*last, strict=True)]


class Reference:
    """Draws a model's output, each time from the user's model and arguments as they are.

    `select` and `weight_var` are `convert`'s `outputs` and `weight_var`, and `entry` names the
    method to call. If `observer` is set, it gets each module's path and output.
    """

    def __init__(
        self,
        net: nn.Module,
        recipe: Recipe,
        select: Callable[[Any], Any] | None = None,
        weight_var: Mapping[str, Tensor] = {},
        entry: str = "forward",
    ) -> None:
        self.originals: dict[Tensor, Tensor] = {}  # by the tensor that shares its memory here
        with torch.inference_mode(False):
            self.copy = ModelCopy(net, select, self._alias, entry)
            self.guard = WriteGuard(list(self.originals))
            if recipe.calls_train:
                self._train()
        self.own_flags = {path: module.training for path, module in self.copy.modules.items()}
        self.gaussians = gaussian_parameters(self.copy.modules, weight_var)
        self.memories = {alias: alias.data for alias in self.originals if has_storage(alias)}
        self.start = Snapshot(self.copy.root)
        self.callers, self.observer = [""], lambda path, output: None
        for path, module in self.copy.modules.items():
            if not isinstance(module, torch.jit.ScriptModule):
                reporting = functools.partial(self.call_module, path, module.forward)
                module.forward = functools.update_wrapper(reporting, module.forward)
        self.follow(recipe)

    def _alias(self, value: Any) -> Any:
        """Shares a tensor's memory but not its identity, which the model may rebind or freeze."""
        if not isinstance(value, Tensor) or nn.parameter.is_lazy(value):
            return copy.deepcopy(value)
        data = value.detach().clone() if value.is_inference() else value.data
        alias = nn.Parameter(data, False) if isinstance(value, nn.Parameter) else data
        vars(alias).update({**vars(value), **vars(alias)})
        self.originals[alias] = value
        return alias

    def _train(self) -> None:
        """Calls the model's own train(). What that writes, as when it unmerges LoRA, stays here."""
        try:
            with OpHook(self._guarded):
                self.copy.root.train()
            written = {alias: alias.detach().clone() for alias, *_ in self.guard.saved}
        finally:
            self.guard.restore()
        for alias, values in written.items():
            alias.data = values
        for module in filter(has_batch_statistics, self.copy.modules.values()):
            module.training = False

    def follow(self, recipe: Recipe) -> None:
        self.recipe = recipe
        for path, module in self.copy.modules.items():
            module.training = recipe.flags.get(path, self.own_flags[path])
        self.start.retake()

    def call_module(
        self, path: str, forward: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Any:
        self.callers.append(path)
        try:
            output = forward(*args, **kwargs)
        finally:
            self.callers.pop()
        self.observer(path, output)
        return output

    def call_function(self, func: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
        if (is_on := self.recipe.dropout.get(self.callers[-1])) is not None:
            args, kwargs = with_dropout(is_on, func, args, kwargs)
        if func in _RECURRENT and not args[0].is_cpu:
            return layer_by_layer(func, *args, **kwargs)
        return func(*args, **kwargs)

    def _guarded(self, op: Any, args: tuple, kwargs: dict[str, Any], run: Any = None) -> Any:
        for tensor in written_arguments(op, args, kwargs):
            self.guard.before_write(tensor)
        return op(*args, **kwargs) if run is None else run(op, args, kwargs)

    def arguments(
        self, inputs: Inputs, from_moments: Callable[[Moments], Tensor] = _mean
    ) -> Inputs:
        """A deep copy of the inputs, with a tensor for each Moments."""

        def replace(value: Any) -> Any:
            if isinstance(value, Moments):
                return from_moments(value)
            if isinstance(value, Tensor):
                return value.detach().clone().requires_grad_(value.requires_grad)
            return cloned(value)

        return deep_copy(inputs, replace, self.copy.twins)

    def call_model(self, inputs: Inputs) -> Any:
        is_watched = self.recipe.dropout or accelerator_in_use() is not None
        with FunctionHook(self.call_function) if is_watched else contextlib.nullcontext():
            return self.copy(*inputs[0], **inputs[1])

    def run(self, call: Callable[[], Any], run_op: Handler | None = None) -> Any:
        """Runs `call`, which uses the copy, and then undoes all that it did to the copy.

        `run_op`, if it is given, runs each of torch's ops.
        """

        def guarded() -> Any:
            with torch.inference_mode(False):
                with OpHook(functools.partial(self._guarded, run=run_op)):
                    output = call()
                return self.guard.detached(output)

        def undo() -> None:
            self.guard.restore()
            for alias, memory in self.memories.items():
                alias.data = memory
            if not self.start.is_current():
                self.start.restore()

        return leaving_modes_clean(guarded, undo)

    def draw(self, inputs: Inputs, generators: Generators | None = None) -> Any:
        """One sample of the output. Without `generators`, its noise comes from torch's own."""

        def call() -> Any:
            draws: dict[Tensor, Tensor] = {}  # by the mean, since tied weights share a draw
            for weight in self.gaussians.values():
                if self.recipe.dropout.get(weight.path) is not False:
                    posterior = weight.posterior()
                    value = draws.setdefault(posterior.mean, drawn(posterior))
                    vars(weight.module)[weight.attribute] = value
            return self.call_model(self.arguments(inputs, drawn))

        return self.run(call, None if generators is None else generators.run)

    def without_noise(self, inputs: Inputs, generators: Generators) -> Any:
        """The output for the means of the inputs and of the weights."""
        return self.run(lambda: self.call_model(self.arguments(inputs)), generators.run)
