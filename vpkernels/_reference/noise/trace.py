"""One run of a private copy, with a record of what it called, drew and wrote."""

import dataclasses
import threading
import zlib
from collections import Counter
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..._compat import FunctionHook, version_of
from ..._moments import Moments
from ..._rules import Options, Refusal, UnsupportedObject, describe, leaves, logits_in
from ..._seeding import Generators, explicit_generator, is_draw
from ..copying.snapshot import Snapshot
from ..loop import DROPOUT_FUNCTIONS, Inputs, Recipe, Reference, with_dropout
from .channels import ChannelTracker
from .draws import Draw, distribution_of, mean_in_place_of
from .global_generators import GlobalGenerators, HostDraws, seeding_shown
from .probabilities import ProbabilityTracker

_PYTHON_READS = {"bool", "item", "float", "int", "index", "tolist"}


@dataclasses.dataclass
class Trace:
    """What one run did. Modules are named by their paths."""

    recipe: Recipe
    outputs: list[Tensor] = dataclasses.field(default_factory=list)
    error: Exception | None = None
    failed_in: list[str] = dataclasses.field(default_factory=list)  # from the outermost module
    draws: set[Draw] = dataclasses.field(default_factory=set)
    calls: Counter[tuple[str, str]] = dataclasses.field(default_factory=Counter)  # module, name
    changes: Counter[tuple[str, str]] = dataclasses.field(default_factory=Counter)  # of values
    called: set[str] = dataclasses.field(default_factory=set)
    # The modules that read a random number to choose a path, and whether it can choose another.
    choices: dict[str, bool] = dataclasses.field(default_factory=dict)
    unseen: dict[str, str] = dataclasses.field(default_factory=dict)  # noise that no rule gets
    generator_states: dict[int, str] = dataclasses.field(default_factory=dict)  # of their own
    random_functions: set[Any] = dataclasses.field(default_factory=set)
    written: list[Tensor] = dataclasses.field(default_factory=list)
    writes_attributes: bool = False
    changed_arguments: dict[str, bool] = dataclasses.field(default_factory=dict)  # if it grew
    uses_global_generators: bool = False
    gives_probabilities: bool = False
    channel_axes: tuple[int | None, ...] = ()  # of the floating-point outputs
    logits_layout: tuple[int, int | None] = (0, None)

    def has_shapes_of(self, other: "Trace") -> bool:
        shapes = [[(y.shape, y.dtype) for y in trace.outputs] for trace in (self, other)]
        return shapes[0] == shapes[1] and self.error is None and other.error is None

    def has_outputs_of(self, other: "Trace", noisy: "Trace | None" = None) -> bool:
        """`noisy` is given for quiet traces. Their outputs may cancel to nothing but rounding."""
        scales = noisy.outputs if noisy and noisy.has_shapes_of(self) else other.outputs
        triples = zip(self.outputs, other.outputs, scales, strict=True)
        return self.has_shapes_of(other) and all(is_close(*t, noisy is not None) for t in triples)

    def equals(self, other: "Trace") -> bool:
        return self.draws == other.draws and self.has_outputs_of(other)


def is_close(a: Tensor, b: Tensor, scale: Tensor, is_quiet: bool = False) -> bool:
    """Equal up to kernels that sum in another order, and if quiet to x · q / q in every layer."""
    if not (a.is_floating_point() and a.layout == torch.strided):
        return a.layout != torch.strided or is_quiet or torch.equal(a, b)
    eps = max(torch.finfo(a.dtype).eps, 1e-6 if a.is_cpu else 1e-4)
    # Masked logits would drown every other difference.
    a, b, scale = (torch.where(t.abs() < 1e8, t.float(), 0) for t in (a, b, scale))
    tolerance = min(eps * (800 if is_quiet else 8), 0.1)
    return bool((a - b).norm() <= tolerance * torch.maximum(b.norm(), scale.norm()))


def _changes_values(args: tuple, result: Tensor) -> bool:
    """False for a call that returns its operand again, such as `clone` or a product with 1."""
    first = args[0] if args else None
    is_dense = isinstance(first, Tensor) and first.layout == result.layout == torch.strided
    if not is_dense or first is result or first.is_nested or first.device != result.device:  # type: ignore[union-attr]
        return True
    return first.dtype != result.dtype or not torch.equal(first, result)  # type: ignore[union-attr, arg-type]


class Variation(NamedTuple):
    """How a run departs from the usual one, in which each draw has a seed of its own."""

    is_quiet: bool = False  # each draw is replaced by its mean, where it has one
    reseeded: Collection[Draw] = ()  # these draws get other seeds
    follows_a_call: bool = False  # the model is not put back after an earlier call
    reuses_arguments: bool = False  # nor are its arguments


class Tracer(Reference):
    """The reference, watched. A draw's seed depends only on its place, so runs are comparable."""

    def __init__(self, net: nn.Module, calls_train: bool, options: Options, inputs: Inputs) -> None:
        recipe = Recipe(calls_train, {}, {})
        super().__init__(net, recipe, options.outputs, options.weight_var, options.entry)
        self.net, self.inputs, self.generators = net, inputs, Generators(0)
        self.means = {weight.posterior().mean for weight in self.gaussians.values()}
        self.function: Any = None  # the torch function that is running
        self.checks_each_module = False  # for a use of the global generators
        self.host_draws = HostDraws()

    @seeding_shown()
    def trace(self, recipe: Recipe, variation: Variation = Variation()) -> Trace:  # noqa: B008
        """A run's record, including an exception of the model's, for the caller to judge."""
        record = self.host_draws.attributed(lambda: self._trace_once(recipe, variation))
        if isinstance(record.error, Refusal | torch.OutOfMemoryError | MemoryError):
            raise record.error
        if record.uses_global_generators and not self.checks_each_module:
            self.checks_each_module = True  # which is slow, but tells where
            return self.trace(recipe, variation)
        return record

    def _trace_once(self, recipe: Recipe, variation: Variation) -> Trace:
        self.follow(recipe)
        self.variation, self.record = variation, Trace(recipe)
        self.globals = GlobalGenerators(counts_draws=self.host_draws.are_the_models)
        self.own_generators: list[tuple[torch.Generator, Tensor]] = []  # with their states
        try:
            with nn.modules.module.register_module_forward_pre_hook(self._refusing_originals()):
                self.run(self._recorded_call, self._run_op)
        except Exception as error:
            self.record.error = error
        finally:
            self.globals.restore()
            for generator, state in reversed(self.own_generators):
                generator.set_state(state)
        return self.record

    def _refusing_originals(self) -> Callable[[nn.Module, Any], None]:
        thread = threading.get_ident()

        def refuse(module: nn.Module, args: Any) -> None:
            if id(module) in self.copy.twins and threading.get_ident() == thread:
                path = next(p for p, m in self.net.named_modules() if m is module)
                raise UnsupportedObject(
                    f"{describe(path, module)} is called through a global variable or a weak "
                    "reference, which a copy of the model cannot follow. Call it through self"
                )

        return refuse

    def _recorded_call(self) -> None:
        args, kwargs = self.arguments(self.inputs)
        if self.variation.follows_a_call or self.variation.reuses_arguments:
            self._watched_call((args, kwargs), salt=1)
            if not self.variation.reuses_arguments:
                args, kwargs = self.arguments(self.inputs)
            self.globals.restore()
        named = {f"argument {i + 1}": x for i, x in enumerate(args)}
        named |= {f"argument {name!r}": x for name, x in kwargs.items()}
        before = {name: _ArgumentState(x) for name, x in named.items()}
        output = self._watched_call((args, kwargs), salt=0)
        record, tensors = self.record, leaves(output)
        record.gives_probabilities = self.probabilities.includes(logits_in(output))
        record.outputs = [
            (y.mean if isinstance(y, Moments) else y).detach().clone() for y in tensors
        ]
        means = [y.mean if isinstance(y, Moments) else y for y in tensors]
        floats = [y for y in means if y.is_floating_point()]
        record.channel_axes = tuple(map(self.channels.known_axis, floats))
        if len(logits := logits_in(output)) == 1 and isinstance(logits[0], Tensor):
            record.logits_layout = logits[0].dim(), self.channels.known_axis(logits[0])
        record.written = [self.originals[saved.tensor] for saved in self.guard.saved]
        record.writes_attributes = not self.start.is_current()
        record.changed_arguments = {n: s.has_grown() for n, s in before.items() if s.has_changed()}

    def _watched_call(self, inputs: Inputs, salt: int) -> Any:
        self.salt, self.counts = salt, Counter[tuple]()
        self.probabilities, self.channels = ProbabilityTracker(), ChannelTracker()
        self.single_draws: dict[str, bool] = {}  # as `Trace.choices`, until they are read
        with FunctionHook(self.call_function):
            output = self.copy(*inputs[0], **inputs[1])
        self._check_global_generators()
        return output

    def _check_global_generators(self) -> None:
        if self.globals.have_moved():
            self.record.uses_global_generators = True
            self.record.unseen[self.callers[-1]] = (
                "draws random numbers with Python's or NumPy's generator, or seeds torch's"
            )
            self._note(("a global generator",), has_mean=False)

    def call_module(
        self, path: str, forward: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Any:
        def watched(*args: Any, **kwargs: Any) -> Any:
            try:
                output = forward(*args, **kwargs)
            except Exception:
                self.record.failed_in = self.record.failed_in or list(self.callers)
                raise
            if self.checks_each_module:
                self._check_global_generators()
            return output

        if self.checks_each_module:
            self._check_global_generators()
        self.record.called.add(path)
        return super().call_module(path, watched, *args, **kwargs)

    def call_function(self, func: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
        path, name = self.callers[-1], getattr(func, "__name__", "").strip("_")
        if name == "set" and isinstance(args[0], Tensor):  # `tensor.data = ...` is no op
            self.guard.before_write(args[0])
        if path in self.single_draws and name in _PYTHON_READS:
            self.record.choices[path] = self.record.choices.get(path) or self.single_draws[path]
        elif path in self.single_draws and name == "lt" and type(args[-1]) in (int, float):
            self.single_draws[path] = args[-1] > 0  # LayerDrop at a rate of 0 never skips
        self.function = func
        try:
            if self.variation.is_quiet:
                args, kwargs = with_dropout(False, func, args, kwargs)
                result = func(*args, **kwargs)
            else:
                result = super().call_function(func, args, kwargs)
        finally:
            self.function = None
        if isinstance(result, Tensor) and func not in DROPOUT_FUNCTIONS:
            self.record.calls[path, name] += 1
            self.record.changes[path, name] += _changes_values(args, result)
        self.probabilities.note(name, args, result)
        self.channels.note(name, args, result)
        return result

    def _note(self, distribution: tuple, has_mean: bool) -> Draw:
        place = self.callers[-1], distribution
        self.counts[place] += 1
        self.record.draws.add(draw := Draw(*place, self.counts[place], has_mean))
        return draw

    def _run_op(self, op: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
        path, record = self.callers[-1], self.record
        if self.function is None and any(isinstance(x, Tensor) and x in self.means for x in args):
            record.unseen[path] = "uses an uncertain parameter in TorchScript"
        if not is_draw(op, args, kwargs):
            return op(*args, **kwargs)
        self._check_global_generators()
        if self.function is None:
            record.unseen[path] = "draws random numbers in TorchScript or compiled code"
        record.random_functions.add(self.function)
        own, args, kwargs = explicit_generator(args, kwargs)
        if own is not None:
            self.own_generators.append((own, own.get_state()))
            state = zlib.crc32(own.get_state().numpy())
            if record.generator_states.get(state) is not None and self.salt == 0:
                record.unseen[path] = "draws from a generator that it seeds in every call"
            record.generator_states[state if self.salt else ~state] = path
            torch.rand((), generator=own, device=own.device)  # as the draw would have moved it
        mean = mean_in_place_of(op, args, self.function)
        draw = self._note(distribution_of(op, args), mean is not None)
        # The seed leaves out the rate, so that a change of rate alone changes few elements.
        seed = path, str(op), draw.count, self.salt + 2 * (draw in self.variation.reseeded)
        self.generators.seed(zlib.crc32(repr(seed).encode()))
        result = self.generators.run(op, args, kwargs)
        if isinstance(result, Tensor) and result.numel() == 1 and mean is None:
            self.single_draws[path] = True
        return mean(result) if mean is not None and self.variation.is_quiet else result


class _ArgumentState:
    """An argument as it was before the call."""

    def __init__(self, value: Any) -> None:
        self.value, self.snapshot = value, Snapshot(value)
        self.versions = [(t, version_of(t)) for t in self.snapshot.tensors]

    def has_changed(self) -> bool:
        is_written = any(version_of(t) != version for t, version in self.versions)
        return is_written or not self.snapshot.is_current()

    def has_grown(self) -> bool:
        """Whether it is a plain container, and the call has added to it or to one within it."""
        pairs = zip(self.snapshot.live, self.snapshot.then, strict=True)
        is_plain = type(self.value).__module__ in ("builtins", "collections")
        return is_plain and any(len(now) > len(then) for now, then in pairs)
