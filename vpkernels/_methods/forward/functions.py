"""Elementwise functions of one uncertain value, such as a hand-written GELU, swish or gate.

Rules take their operands as independent, which `h` and `sigmoid(h)` are not. So each elementwise
result remembers which function of which value it is. Where two functions of one value meet, the
whole function is integrated at once.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..._formulas.activations import poison
from ..._formulas.smooth import integrated
from ..._moments import Moments, widen
from ..._rules import Call, Deferred, NoRule, Role, Uncertain, named

_NODES = {"taylor": 0, "cubature": 2}  # of the quadrature, by `approx`
_EXACT_NODES = 12
_ERF, _POWERS = {*named("erf"), *named("erf_")}, {*named("pow"), *named("pow_"), *named("__pow__")}
_MOST_STEPS = 48  # beyond these it is a recurrence, whose steps would be repeated at every node


class Function(NamedTuple):
    """What an uncertain value is known to be: `of` applied to each element of `root`."""

    root: Uncertain
    of: Callable[[Tensor], Tensor]
    steps: int = 0  # the calls that `of` makes
    is_integrated: bool = False  # rules alone would not give its moments


class _Integral(Deferred):
    """The payload of a function's result. Only the last step of a longer function is ever read."""

    def __init__(self, method: Any, function: Function, like: Tensor) -> None:
        super().__init__(like)
        self.method, self.function = method, function
        self.nodes = _NODES.get(method.context.approx(), _EXACT_NODES)

    def compute(self) -> Uncertain:
        mean, var = self.method.open(self.function.root)
        m, v = integrated(self.function.of, poison(widen(mean), var), var, self.nodes)
        del self.function
        return Uncertain(self.method.close(Moments(m.to(mean.dtype), v)).raw_payload, self.like())


def _function_of(x: Uncertain, method: Any) -> Function:
    if x.is_stale():
        x.payload(method)  # which forgets what it was before the write
    if x.function is None or x.function.steps > _MOST_STEPS:
        x.function = Function(Uncertain(x.raw_payload, x.like), lambda z: z)
    return x.function


def _composed(method: Any, call: Call, operands: list[Uncertain]) -> Function | None:
    """The call's result as a function of one value, or None if it is not known to be one."""
    parts = []
    for x in operands:
        if x.role not in (None, Role.EXPONENTIAL):
            return None
        parts.append(_function_of(x, method))
    root, func = parts[0].root, call.func
    if parts[-1].root is not root or len(parts) > 2:
        return None
    if len(call.args) == 1 and not (call.kwargs or call.writes):  # the usual activation
        inner = parts[0].of
        return Function(root, lambda z: func(inner(z)), parts[0].steps + 1, parts[0].is_integrated)
    # The function holds no operand, so that it keeps no memory but that of its root alive.
    held: list[Any] = []
    for value in (*call.args, *call.kwargs.values()):
        if isinstance(value, Uncertain):
            value = value.function
        elif isinstance(value, Tensor):
            if not _is_constant_for(value, root.like):
                return None
            value = method.open(value) if isinstance(value, nn.Parameter) else value.clone()
        held.append(value)
    count, names, writes = len(call.args), list(call.kwargs), call.writes

    def of(z: Tensor) -> Tensor:
        values = [x.of(z) if isinstance(x, Function) else x for x in held]
        if writes:
            values[0] = values[0].clone()
        return func(*values[:count], **dict(zip(names, values[count:], strict=True)))

    is_join = len(operands) > 1 and operands[0] is not operands[1]
    is_integrated = is_join or any(part.is_integrated for part in parts)
    return Function(root, of, 1 + sum([part.steps for part in parts]), is_integrated)


def _is_constant_for(tensor: Tensor, like: Tensor) -> bool:
    """Whether it is cheap to keep, and leaves the shape and dtype of `like` as they are."""
    if tensor.dim() == 0:
        return like.dim() > 0
    if not isinstance(tensor, nn.Parameter) or tensor.dim() > like.dim():
        return False
    sizes = zip(tensor.shape, like.shape[-tensor.dim() :], strict=True)
    return tensor.dtype == like.dtype and all(own in (1, other) for own, other in sizes)


def elementwise(
    method: Any, call: Call, operands: list[Uncertain], by_rule: Callable[[], Any]
) -> Any:
    """The result of an elementwise call: by its rule where that is right, or else integrated."""
    function = _composed(method, call, operands)
    if function is None:
        return by_rule()
    if not function.is_integrated:
        try:
            result = by_rule()
        except NoRule:
            if not _is_smooth(call):
                raise
        else:
            result.function = function
            return result
    like = torch.empty_like(function.root.like)
    result = method.context.value(_Integral(method, function, like), like)
    result.function = function._replace(is_integrated=True)
    return result


def _is_smooth(call: Call) -> bool:
    """Whether a few points integrate this call, which has no formula: erf, or a whole power."""
    return call.func in _ERF or (call.func in _POWERS and isinstance(call.args[-1], int | float))


def forget_functions(operands: list[Uncertain]) -> None:
    """A value that another kind of op has read seldom meets its root again, so that is let go."""
    for x in operands:
        if x.function is not None and x.function.steps:
            x.function = None
