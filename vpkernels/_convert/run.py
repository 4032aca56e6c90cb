"""One call of a converted model: the torch function mode that sends uncertain values to rules.

The methods under "noise and nonlinearity" are the only places where a rule adds variance that is
not a linear image of its input's. The adjoint method overrides just those.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from .._backends.reference.affine import Rho
from .._moments import Moments, zero_var
from .._options import Approx
from ..functional._checks import pair
from .fusion import run_sequential
from .rules.table import NoRule, Rule, is_random, module_rules, name_of, rule_of
from .scope import Scope, active, describe
from .structure import map_leaves
from .value import Uncertain, View, shares_memory

Observer = Callable[[str, Any], None]


def _holds_uncertain(values: Any) -> bool:
    for value in values:
        if isinstance(value, Uncertain):
            return True
        if type(value) in (tuple, list) and _holds_uncertain(value):
            return True
    return False


def lift(value: Any) -> Any:
    return Uncertain(value) if isinstance(value, Moments) else value


class Run(TorchFunctionMode):
    is_adjoint = False
    max_pool_fold: Any = None  # in place of the kernel

    def __init__(
        self, root: Scope, rhos: Mapping[str, Rho], approx: Approx, observer: Observer | None
    ) -> None:
        super().__init__()
        self.scope, self.rhos, self.default_approx, self.observer = root, rhos, approx, observer
        self.in_rule = False
        self.written: list[tuple[Tensor, Uncertain]] = []  # plain tensors made uncertain in place
        self.sources: list[
            tuple[str, str, bool]
        ] = []  # module path, kind, whether masks are shared
        self.saw_softmax = False

    def execute(self, function: Callable[..., Any], args: tuple, kwargs: dict[str, Any]) -> Any:
        outer, active.run = active.run, self
        try:
            args = map_leaves(self.accept_input, args)
            kwargs = map_leaves(self.accept_input, kwargs) if kwargs else kwargs
            with self:
                output = function(*args, **kwargs)
            return self.finish(output)
        finally:
            active.run = outer

    def accept_input(self, value: Any) -> Any:
        if not isinstance(value, Moments):
            return value
        self.note_source("uncertain input")
        mean, var = pair(value)
        return Uncertain(self.add_noise(Moments(mean, var), var))

    def as_moments(self, value: Any) -> Any:
        value = self.lower(self._current(value))
        if isinstance(value, Tensor) and value.is_floating_point():
            return Moments(value, zero_var(value))
        return value

    def finish(self, output: Any) -> Any:
        return map_leaves(self.as_moments, output)

    # Dispatch

    def __torch_function__(
        self, func: Any, types: Any, args: tuple = (), kwargs: Any = None
    ) -> Any:
        if self.in_rule:
            return func(*args, **(kwargs or {}))
        return self.call(func, args, kwargs or {})

    def call(self, func: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
        rule = rule_of(func)
        if (
            self.written
            and not (rule is not None and rule.shape_only)
            and not _reads_metadata(func)
        ):
            args, kwargs = self._guarded(map_leaves, self._current, (args, kwargs))
        if _holds_uncertain(args) or (kwargs and _holds_uncertain(kwargs.values())):
            return self._guarded(self._apply, func, rule, args, kwargs)
        if rule is not None and rule.is_source:
            result = self._guarded(self._apply, func, rule, args, kwargs)
            if result is not NotImplemented:
                return result
        elif is_random(func):
            raise self.error(self._no_rule_for_randomness(func))
        return func(*args, **kwargs)

    def call_module(self, scope: Scope, args: tuple, kwargs: dict[str, Any]) -> Any:
        rule = None if self.in_rule else module_rules.get(type(scope.module))
        if (
            rule is None
            and scope.is_sequential
            and self._may_fuse()
            and len(args) == 1
            and not kwargs
        ):
            output = run_sequential(self, scope.module, args[0])
        elif rule is None:
            output = scope.run_forward(*args, **kwargs)
        else:
            args, kwargs = self._guarded(map_leaves, self._current, (args, kwargs))
            output = self._guarded(self._evaluate, rule, (scope.module, *args), kwargs)
        if (observer := self.observer) is not None:
            self._guarded(lambda: observer(scope.path, map_leaves(self.as_moments, output)))
        return output

    def _may_fuse(self) -> bool:
        return self.observer is None and not self.is_adjoint and not self.in_rule

    def _guarded(self, function: Callable[..., Any], *args: Any) -> Any:
        """Torch calls made by a rule are plain ones, and where possible skip the mode."""
        outer, self.in_rule = self.in_rule, True
        depth = 0 if torch.compiler.is_compiling() else torch._C._len_torch_function_stack()
        on_top = depth > 0 and torch._C._get_function_stack_at(depth - 1) is self
        if on_top:
            torch._C._pop_torch_function_stack()
        try:
            return function(*args)
        finally:
            self.in_rule = outer
            if on_top:
                torch._C._push_on_torch_function_stack(self)

    def traced(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """From inside a rule, run torch code on uncertain values as if the model had."""
        outer, self.in_rule = self.in_rule, False
        try:
            with self:
                return function(*args, **kwargs)
        finally:
            self.in_rule = outer

    def _evaluate(self, rule: Rule, args: tuple, kwargs: dict[str, Any]) -> Any:
        if rule.shape_only or not rule.takes_values:
            change = _shape_of if rule.shape_only else self.lower
            args, kwargs = map_leaves(change, args), map_leaves(change, kwargs)
        result = rule.function(*args, **kwargs)
        return result if rule.shape_only else map_leaves(lift, result)

    def lower(self, value: Any) -> Any:
        return value.moments if isinstance(value, Uncertain) else value

    def _apply(self, func: Any, rule: Rule | None, args: tuple, kwargs: dict[str, Any]) -> Any:
        if kwargs.get("out") is not None:
            raise self.error(f"passes out= to {name_of(func)}, which cannot hold a variance")
        if rule is None:
            if is_random(func):
                raise self.error(self._no_rule_for_randomness(func))
            return self.without_rule(func, args, kwargs, "")
        try:
            result = self._evaluate(rule, args, kwargs)
        except NoRule as unsupported:
            return self.without_rule(func, args, kwargs, f" {unsupported}")
        if rule.shape_only or result is NotImplemented or result is args[0]:
            return result
        at = rule.inplace_at
        if rule.in_place or kwargs.get("inplace") or (0 < at < len(args) and args[at]):
            return self.write(args[0], result)
        if rule.is_view and isinstance(args[0], Uncertain):
            return self._linked(result, args[0], lambda t: rule.function(t, *args[1:], **kwargs))
        return result

    def _linked(self, result: Any, parent: Uncertain, replay: Callable[[Tensor], Any]) -> Any:
        if isinstance(result, tuple):
            return tuple(
                self._linked(part, parent, lambda t, i=i: replay(t)[i])  # type: ignore[misc]
                for i, part in enumerate(result)
            )
        if result.like is parent.like:
            return parent
        if shares_memory(result.like, parent.like):
            result.view_of = View(parent, replay, parent.moments)
        return result

    def write(self, target: Any, result: Any) -> Any:
        result = result if isinstance(result, Uncertain) else Uncertain(self.as_moments(result))
        if result.shape != target.shape or not target.is_floating_point():
            raise self.error(
                f"writes an uncertain value of shape {tuple(result.shape)} into a "
                f"{target.dtype} tensor of shape {tuple(target.shape)}"
            )
        if result.dtype != target.dtype:
            result = result.to(target.dtype)
        if isinstance(target, Uncertain):
            target.assign(result)
            return target
        module = self.scope.module
        for state in (*module._buffers.values(), *module._parameters.values()):
            if state is not None and shares_memory(state, target):
                raise self.error("writes an uncertain value into its own buffer or parameter")
        self.written.append((target, result))
        return result

    def _current(self, value: Any) -> Any:
        """The uncertain value that has been written into a plain tensor, if one has."""
        if not isinstance(value, Tensor):
            return value
        overlaps = False
        for tensor, uncertain in self.written:
            if tensor is value:
                return uncertain
            overlaps = overlaps or shares_memory(tensor, value)
        if overlaps:
            raise self.error(
                "uses a tensor after an uncertain value was written in place through another view "
                "of it. Write to the tensor itself, as in buffer[:, t] = h, or use torch.stack"
            )
        return value

    # What rules ask of the run

    def error(self, what: str) -> Exception:
        return NotImplementedError(f"{describe(self.scope.path, self.scope.module)} {what}")

    def _no_rule_for_randomness(self, func: Any) -> str:
        return (
            f"draws random numbers with {name_of(func)}, for which there is no rule. Use a vp.nn "
            "noise layer, give the module a rule with vp.register_rule, or leave the noise out "
            f"with vp.convert(net, training={{{self.scope.path!r}: False}})"
        )

    def without_rule(self, func: Any, args: tuple, kwargs: dict[str, Any], detail: str) -> Any:
        raise self.error(
            f"calls {name_of(func)} on an uncertain value{detail}, for which there is no rule. "
            'Add one with vp.register_rule, or use vp.convert(net, method="adjoint"), which '
            "linearises it"
        )

    @property
    def approx(self) -> Approx:
        own = getattr(self.scope.module, "approx", "exact") if self.scope.is_ours else "exact"
        return self.default_approx if own == "exact" else own  # type: ignore[return-value]

    def rho(self, op: str, weight: Any = None) -> Rho:
        for name, site in self.scope.weight_sites.items():
            if self.scope.module._parameters.get(name) is weight:
                return self.rhos[site]
        return self.rhos[self.scope.op_sites[op]]

    def note_source(self, kind: str, shared: bool = False) -> None:
        self.sources.append((self.scope.path, kind, shared))

    # Noise and nonlinearity

    def add_noise(self, x: Moments, fresh_var: Tensor) -> Moments:
        """`fresh_var`, already counted in x.var, is independent of everything so far."""
        return x

    def dropout(self, x: Any, p: float, mask_shape: Sequence[int] | None) -> Uncertain:
        # The model may later change a plain input in place; torch's dropout would have copied it.
        source = x.moments if isinstance(x, Uncertain) else x.clone()
        return Uncertain(source, p)

    def word_dropout(self, vectors: Tensor, words: Tensor, p: float) -> Any:
        return Uncertain(vectors, p)

    def multiply(self, a: Moments, b: Any) -> Moments:
        return a * b

    def activate(self, rule: Callable[[Moments], Moments], x: Moments) -> Moments:
        return rule(x)

    def affine(
        self,
        function: Callable[..., Moments],
        twin: Any,
        x: Any,
        weight: Any,
        bias: Any,
        **options: Any,
    ) -> Moments:
        """`function` and its plain `twin` take (x, weight, bias)."""
        (weight, weight_var), (bias, bias_var) = [
            w.moments if isinstance(w, Uncertain) else (w, None) for w in (weight, bias)
        ]
        return function(x, weight, bias, weight_var=weight_var, bias_var=bias_var, **options)

    def moments_of_user_rule(self, function: Callable[..., Any], args: tuple, kwargs: Any) -> Any:
        if self.scope.module is args[0]:
            self.note_source("registered rule")
        return function(*args, **kwargs)


def _shape_of(value: Any) -> Any:
    return value.like if isinstance(value, Uncertain) else value


def _reads_metadata(func: Any) -> bool:
    if getattr(func, "__name__", "") != "__get__":
        return False
    return getattr(func.__self__, "__name__", "") not in ("T", "mT", "H", "mH", "data", "real")
