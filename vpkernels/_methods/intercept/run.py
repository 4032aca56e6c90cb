"""One call of a converted model: the torch function mode that sends uncertain values to rules."""

from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ..._compat import beneath_mode, is_eager, leaving_modes_clean
from ..._moments import Moments
from ..._options import Approx
from ..._reference import Inputs, Plan, WriteGuard, reachable
from ..._rules import (
    DERIVED,
    OUT_OF_SIGHT,
    REBIND,
    Call,
    Method,
    NoRule,
    Overlay,
    Refusal,
    Request,
    Role,
    Rule,
    Scope,
    Source,
    Uncertain,
    UncertainTensor,
    Unsupported,
    active,
    assign,
    describe,
    is_plain,
    is_random,
    is_write,
    leaves,
    like_of,
    map_leaves,
    module_rules,
    name_of,
    rule_of,
    shares_memory,
    withheld_objects,
)
from .instrumented import InstrumentedCopy
from .views import linked, unread_views

_DIFFERENTIATING = (torch.autograd.grad, torch.autograd.backward, Tensor.backward)


def _uncertain_in(values: Any, found: list[Uncertain]) -> list[Uncertain]:
    for value in values:
        if isinstance(value, Uncertain):
            found.append(value)
        elif type(value) in (tuple, list):
            _uncertain_in(value, found)
    return found


def _trackable(value: Any) -> Any:
    return value.clone() if is_plain(value) and value.is_inference() else value


def _attribute(value: Uncertain, name: str) -> Any:
    return DERIVED[name](value) if name in DERIVED else getattr(value, name)


def _holds_uncertain(value: Any) -> bool:
    return any(isinstance(part, Uncertain) for part in reachable(value))


class Run(TorchFunctionMode):
    """One call of the instrumented copy. It is the `Context` of the method that it is given."""

    def __init__(
        self, copy: InstrumentedCopy, plan: Plan, method: Method, request: Request
    ) -> None:
        super().__init__()
        self.copy, self.plan, self.method, self.request = copy, plan, method, request
        self.scope, self.observer, method.context = copy.scope, request.observer, self
        self.is_eager, self.in_rule = is_eager(), False
        self.overlay, self.guard = Overlay(self.is_eager), WriteGuard(())
        self.refusal: Exception | None = None
        self.sources: list[Source] = []
        self.warnings: dict[str, str] = {}
        self.modules: set[str] = set()  # the paths of those that were called
        self.functions: set[tuple[str, Any]] = set()  # that each of them has called

    def execute(self, inputs: Inputs) -> Any:
        """Calls the copy, and returns what the method makes of its output."""
        if torch.compiler.is_compiling():
            return self._execute(inputs)
        outer = active.run
        if self.is_eager:
            self.guard = WriteGuard(self.copy.attributes.tensors, inputs)

        def leave() -> None:
            active.run = outer
            self.guard.restore()

        def execute() -> Any:
            for tensor in self.plan.effects.written:  # also by calls that do not look like writes
                self.guard.before_write(tensor)
            if not self.method.keeps_graph:
                return self._execute(inputs)
            with torch.inference_mode(False), torch.no_grad():
                return self._execute(map_leaves(_trackable, inputs))

        try:
            return leaving_modes_clean(execute, leave)
        except RuntimeError as error:
            if self.refusal is None or self.refusal is error:
                raise
            raise self.refusal from error  # TorchScript drops the message

    def _execute(self, inputs: Inputs) -> Any:
        outer, active.run = active.run, self
        accepted: list[tuple[Moments, Uncertain]] = []

        def accept(value: Any) -> Any:
            if not isinstance(value, Moments):
                return value
            for known, uncertain in accepted:  # one value that is passed twice
                if known is value:
                    return uncertain
            self.note(Source("uncertain input"))
            accepted.append((value, self.as_rule(self.method.gaussian, value, False)))
            return accepted[-1][1]

        try:
            for weight in self.copy.posteriors():
                self.overlay.add(weight.mean, self.as_rule(self.method.gaussian, weight, True))
            args, kwargs = map_leaves(accept, inputs)
            with self:
                output = self.copy(*args, **kwargs)
                if (then := self.request.wanted.then) is not None:
                    output = then(self.settled(output))
            return self.as_rule(self._finish, output)
        finally:
            active.run = outer

    def settled(self, output: Any) -> Any:
        if self.request.calibration.points is None:
            return output
        return self.as_rule(lambda: self.method.settle(map_leaves(self.current, output)))

    def _finish(self, output: Any) -> Any:
        if not (isinstance(output, Uncertain) or torch.compiler.is_dynamo_compiling()):
            output = withheld_objects(output, _holds_uncertain)
        return self.method.finish(self.guard.detached(map_leaves(self._result, output)))

    def _observed(self, value: Any) -> Any:
        value = self.current(value)
        is_number = not isinstance(value, Uncertain) or value.like.is_floating_point()
        if self.method.is_exact or not is_number or getattr(value, "role", None) is Role.UNIFORM:
            return value
        return self.method.finish(value)

    def _result(self, value: Any) -> Any:
        value = self.current(value)
        if getattr(value, "role", None) is Role.INDEX:
            return None
        if isinstance(value, Uncertain):
            self._check_operand(value, None)
            if not (value.like.is_floating_point() or self.method.is_exact):
                raise self.error(f"returns an uncertain value of dtype {value.like.dtype}")
        return value

    # Dispatch

    def __torch_function__(
        self, func: Any, types: Any, args: tuple = (), kwargs: Any = None
    ) -> Any:
        if func is Tensor.unflatten:  # torch 2.11 cannot compile the method
            func = torch.unflatten
        if self.in_rule:
            return func(*args, **(kwargs or {}))
        return self.call(func, args, kwargs or {})

    def current(self, value: Any) -> Any:
        """The uncertain value that a plain tensor stands for, if it does."""
        return value if self.overlay.is_empty else self.overlay.find(self.method, value)

    def call(self, func: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
        """One torch call of the model. torch runs it, unless it has to do with noise."""
        if func is REBIND or func is OUT_OF_SIGHT:
            self._refuse_what_cannot_be_seen(func, args)
        rule = rule_of(func)
        if self.is_eager:
            self.functions.add((self.scope.path, func))
        if not self.overlay.is_empty and not self.in_rule:
            args, kwargs = self.as_rule(map_leaves, self.current, (args, kwargs), records=False)
        operands = _uncertain_in(args, _uncertain_in(kwargs.values(), []))
        if operands and getattr(func, "__name__", "") == "__get__":
            return _attribute(args[0], func.__self__.__name__)
        draws = is_random(func) or (self.is_eager and func in self.plan.effects.random_functions)
        if operands or draws or (rule is not None and rule.is_source):
            call = Call(func, args, kwargs, is_write(func, rule, args, kwargs), draws)
            result = self.as_rule(self._apply, call, rule, operands)
            if result is not NotImplemented:
                return result
        if self.is_eager and (kwargs.get("out") is not None or is_write(func, rule, args, kwargs)):
            self.as_rule(self._before_write, kwargs.get("out", args[:1]), records=False)
        return func(*args, **kwargs)

    def _apply(self, call: Call, rule: Rule | None, operands: list[Uncertain]) -> Any:
        """The call's result by its rule, or else by the method's fallback."""
        self._check_call(call, operands)
        if rule is not None and rule.shape_only:
            others = call.args[1:], tuple(call.kwargs.values())
            if rule.takes_masks or not _uncertain_in(others, []):
                return call.on(like_of)
            rule = None
        if rule is not None and (views := unread_views(self.method, call, rule, operands)):
            return views[0]
        if rule is None or not self.method.takes(rule, operands):
            return self._fallback(call, rule, operands, "")
        try:
            result = self._by_rule(call, rule, operands)
        except NoRule as reason:
            return self._fallback(call, rule, operands, reason.args[0])
        if result is NotImplemented or (call.args and result is call.args[0]):
            return result
        return self._placed(result, call, rule, operands if rule.is_view else [])

    def _by_rule(self, call: Call, rule: Rule, operands: list[Uncertain]) -> Any:
        for value in operands:
            self._check_operand(value, rule)
            if not (value.like.is_floating_point() or rule.takes_masks):
                raise NoRule(f"of dtype {value.like.dtype}")
        result = self.method.apply_rule(rule, call, operands)
        is_new = not (result is NotImplemented or (call.args and result is call.args[0]))
        if self.method.has_own_layout and is_new and not rule.is_view:
            self.method.after_rule(call, result)
        return result

    def _fallback(
        self, call: Call, rule: Rule | None, operands: list[Uncertain], reason: str
    ) -> Any:
        if call.draws and not self.method.is_exact:
            raise self.error(self._no_rule_for_draws(name_of(call.func))) from None
        for value in operands:
            self._check_operand(value, None)
        return self._placed(self.method.fallback(call, reason), call, rule, operands)

    def _placed(self, result: Any, call: Call, rule: Rule | None, parents: list[Uncertain]) -> Any:
        """The result where torch would put it: in the call's target, or as a view of a parent."""
        if call.writes:
            return self.write(call.args[0], result)
        return linked(self.method, call, rule, result, parents) if parents else result

    def _before_write(self, targets: Any) -> None:
        for tensor in filter(is_plain, leaves(targets)):
            self.guard.before_write(tensor)
            self.method.before_write(tensor)

    def call_module(self, scope: Scope, args: tuple, kwargs: dict[str, Any]) -> Any:
        rule = None if self.in_rule else module_rules.get(type(scope.module))
        if self.is_eager:
            self.modules.add(scope.path)
        if rule is not None and (rule.is_exact or not self.method.is_exact):
            args, kwargs = self.as_rule(map_leaves, self.current, (args, kwargs), records=False)
            output = self.as_rule(lambda: rule.function(self.method, scope.module, *args, **kwargs))
            if output is NotImplemented:
                output = scope.run_forward(*args, **kwargs)
        elif scope.is_sequential and self.observer is None and len(args) == 1 and not kwargs:
            output = self.method.sequence(list(scope.module._modules.values()), args[0])
        else:
            output = scope.run_forward(*args, **kwargs)
        if (observer := self.observer) is not None:
            self.as_rule(lambda: observer(scope.path, map_leaves(self._observed, output)))
        return output

    def as_rule(self, function: Callable[..., Any], *args: Any, records: bool = True) -> Any:
        """Torch calls on plain tensors are plain in here, and where possible skip the mode."""
        if self.in_rule:
            return function(*args)
        self.in_rule = True
        try:
            if records and self.method.keeps_graph:
                with torch.inference_mode(False), torch.enable_grad():
                    return beneath_mode(self, function, args)
            return beneath_mode(self, function, args)
        finally:
            self.in_rule = False

    # What cannot be followed

    def _check_operand(self, value: Uncertain, rule: Rule | None) -> None:
        if value.role is Role.INDEX:
            raise self.error(
                "uses the index of the largest of uncertain values, which is itself uncertain. "
                'Use method="sampling"'
            )
        if value.role is Role.UNIFORM and not (rule is not None and rule.takes_masks):
            raise self.error(self._no_rule_for_draws("torch.rand, other than for a mask"))

    def _check_call(self, call: Call, operands: list[Uncertain]) -> None:
        for value in operands:
            if value.maker is not None and value.maker is not self.method:
                raise self.error(
                    "uses an uncertain value kept from an earlier call. Pass state as an argument "
                    "and return the new one, or run the whole sequence in one call"
                )
        if call.func in _DIFFERENTIATING:
            raise self.error(
                "differentiates an uncertain value in its forward, which only sampling follows. "
                'Use method="sampling"'
            )
        if call.kwargs.get("out") is not None:
            raise self.error(f"passes out= to {name_of(call.func)}, which cannot hold a variance")

    def _refuse_what_cannot_be_seen(self, func: Any, args: tuple) -> NoReturn:
        if func is REBIND:
            raise self.error(
                'assigns to .data of an uncertain value. Use copy_, or method="sampling"'
            )
        self.refusal = self.error(
            f"hands an uncertain value to {args[0]} in TorchScript or compiled code, where its "
            'variance cannot follow. Use the Python code, or vp.convert(net, method="sampling")'
        )
        raise self.refusal

    # The Context

    def write(self, target: Any, value: Any, index: Any = None) -> Uncertain:
        fits = index is not None or value.shape == target.shape
        is_mask = target.dtype == torch.bool and value.dtype == torch.bool and index is None
        if not fits or not (target.is_floating_point() or is_mask or self.method.is_exact):
            raise self.error(
                f"writes an uncertain value of shape {tuple(value.shape)} into a "
                f"{target.dtype} tensor of shape {tuple(target.shape)}"
            )
        module, role = self.scope.module, getattr(value, "role", None)
        for state in (*module._buffers.values(), *module._parameters.values()):
            if state is not None and is_plain(state) and shares_memory(state, like_of(target)):
                raise self.error("writes an uncertain value into its own buffer or parameter")
        if value.dtype != target.dtype or value.device != target.device:
            value = value.to(target.device, target.dtype)
        target = self.overlay.promote(self.method, target) if is_plain(target) else target
        assign(self.method, target, value, index)
        if index is None or role is Role.WEIGHTS:
            target.role = role
        return target

    def value(self, payload: Any, like: Tensor) -> Uncertain:
        if not self.is_eager:
            return Uncertain(payload, like)
        value = UncertainTensor(payload, like)
        value.maker = self.method
        return value

    def traced(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        outer, self.in_rule = self.in_rule, False
        try:
            with self:
                return function(*args, **kwargs)
        finally:
            self.in_rule = outer

    def approx(self) -> Approx:
        own = getattr(self.scope.module, "approx", "exact") if self.scope.is_ours else "exact"
        return self.request.options.approx if own == "exact" else own  # type: ignore[return-value]

    def note(self, source: Source) -> None:
        self.sources.append(Source(*source[:-1], self.scope.path))

    def error(self, what: str, kind: type[Refusal] = Unsupported) -> Exception:
        return kind(f"{describe(self.scope.path, self.scope.module)} {what}")

    def warn(self, topic: str, what: str) -> None:
        self.warnings.setdefault(topic, f"{describe(self.scope.path, self.scope.module)} {what}")

    def _no_rule_for_draws(self, name: str) -> str:
        return (
            f'draws random numbers with {name}, for which there is no rule. Use method="sampling" '
            "or a vp.nn noise layer, give the module a rule with vp.register_rule, or leave the "
            f"noise out with vp.convert(net, training={{{self.scope.path!r}: False}})"
        )
