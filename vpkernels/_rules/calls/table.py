"""The table from torch functions and module classes to their rules."""

import operator
import re
from collections.abc import Callable
from types import FunctionType
from typing import Any, NamedTuple, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..._compat import OpOverload, OpOverloadPacket
from ..core.method import Method
from ..core.source import Source

Function = TypeVar("Function", bound=Callable[..., Any])


class Rule(NamedTuple):
    """`function` takes the method, and then the call's arguments."""

    function: Callable[..., Any]
    is_source: bool = False  # it sees plain inputs too, and may answer NotImplemented
    is_exact: bool = False  # it holds for each draw, and not only for the moments
    shape_only: bool = False  # there is no rule: the call gets a plain tensor of the same shape
    is_view: bool = False  # torch's result may alias an operand
    plain: Callable[..., Any] | None = None  # makes that view from a tensor of any dtype
    takes_masks: bool = False  # it knows what to do with values that are not floating-point
    draws_mask: bool = False  # it is a step of drawing a mask by hand
    is_elementwise: bool = False  # each element of the result comes from those in its place
    fuses_as: str | None = None  # its name, if an affine map before it can take it in
    inplace_at: int = 0  # the position of an `inplace` argument


_SPACES = torch, Tensor, F, torch.special, operator  # strict export passes on `operator`'s

rules: dict[Any, Rule] = {}
module_rules: dict[type, Rule] = {}
_python_methods: dict[str, Rule] = {}
user_targets: list[str] = []  # the names of what register_rule has been called for


def named(name: str) -> list[Any]:
    """The function under each of its spellings."""
    found = [getattr(space, name, None) for space in _SPACES]
    return [f for f in found if callable(f) and not isinstance(f, type)]


def rule_of(func: Any) -> Rule | None:
    if torch.compiler.is_compiling() and getattr(func, "__name__", "") in _python_methods:
        return _python_methods[func.__name__]
    return rules.get(func)


def index_python_methods() -> None:
    """torch.compile does not recognise as keys the methods that Tensor defines in Python."""
    for func, entry in rules.items():
        name = getattr(func, "__name__", "")
        if isinstance(func, FunctionType) and getattr(Tensor, name, None) is func:
            _python_methods[name] = entry


def rule(*targets: Any, **traits: Any) -> Callable[[Function], Function]:
    """Register for functions, module classes, or names in all spellings, in-place too."""

    def register(function: Function) -> Function:
        for target in targets:
            if isinstance(target, type):
                module_rules[target] = Rule(function, **traits)
            elif not isinstance(target, str):
                rules[target] = Rule(function, **traits)
            else:
                for name in target.split():
                    rules.update(dict.fromkeys(named(name), Rule(function, **traits)))
                    if not traits.get("is_view") and not traits.get("shape_only"):
                        rules.update(dict.fromkeys(named(name + "_"), Rule(function, **traits)))
        return function

    return register


def register_rule(target: Any, function: Callable[..., Any] | None = None) -> Any:
    """Teach `vp.convert` a `target`: a torch function or a module class. Also a decorator.

    `function` takes the arguments of the call, with Moments for the uncertain ones, and returns
    Moments. A module's rule takes the module first, and is called even when every input is
    certain, so it can be a source of noise.
    """
    if function is None:
        return lambda function: register_rule(target, function)

    user_targets.append(getattr(target, "__name__", "").lower().strip("_"))

    def through_method(method: Method, *args: Any, **kwargs: Any) -> Any:
        scope = method.context.scope
        if args and args[0] is scope.module:
            if scope.dropout is False:  # its noise was left out
                return NotImplemented
            method.context.note(Source("registered rule"))
        return method.custom(function, args, kwargs)

    if isinstance(target, type) and issubclass(target, nn.Module):
        module_rules[target] = Rule(through_method, is_source=True)
        return function
    target = getattr(target, "_opoverload", target)  # what torch.library.custom_op returns
    spellings = named(getattr(target, "__name__", ""))
    if not (
        isinstance(target, OpOverload | OpOverloadPacket)
        or spellings
        or torch.overrides.resolve_name(target)
    ):
        raise TypeError(
            f"register_rule takes a torch function or a module class, got {target!r}; a Python "
            "function is seen only through the torch calls that it makes"
        )
    name = target.__name__
    entry = Rule(through_method, is_source=is_random(target))
    # torch.f and Tensor.f take the same arguments; F.f may not.
    twins = [getattr(torch, name, None), getattr(Tensor, name, None)]
    rules.update({twin: entry for twin in (twins if target in twins else [target]) if twin})
    return function


_OPERATORS = "setitem set iadd isub imul itruediv ipow ifloordiv imod iand ior ixor idiv"
_WRITERS = {f"__{name}__" for name in _OPERATORS.split()}
_WRITERS |= {
    n for space in (torch, Tensor, F, nn.init) for n in dir(space) if re.match(r".*[^_]_$", n)
}
_WRITERS -= {"requires_grad_", "share_memory_", "detach_"}


def is_write(func: Any, rule: Rule | None, args: tuple, kwargs: dict[str, Any]) -> bool:
    """Whether the call changes its first argument in place."""
    whole, at = (
        func.overloadpacket if isinstance(func, OpOverload) else func,
        rule.inplace_at if rule else 0,
    )
    if getattr(whole, "__name__", "") in _WRITERS:
        return True
    return bool(kwargs.get("inplace") or (0 < at < len(args) and args[at]))


def name_of(func: Any) -> str:
    full_name = None if torch.compiler.is_compiling() else torch.overrides.resolve_name(func)
    return full_name or getattr(func, "__name__", repr(func))


_RANDOM_NAMES = """
    rand rand_like randn randn_like randint randint_like randperm bernoulli multinomial normal
    poisson binomial normal_ uniform_ random_ exponential_ geometric_ cauchy_ log_normal_
    gumbel_softmax _standard_gamma _sample_dirichlet native_dropout _fused_dropout
    fractional_max_pool2d fractional_max_pool3d fractional_max_pool2d_with_indices
    fractional_max_pool3d_with_indices
"""
_RANDOM = {function for name in _RANDOM_NAMES.split() for function in named(name)}
_RANDOM |= {nn.init.normal_, nn.init.uniform_, nn.init.kaiming_uniform_}


def is_random(func: Any) -> bool:
    if isinstance(func, OpOverloadPacket):
        return not torch.compiler.is_compiling() and is_random(getattr(func, func.overloads()[0]))
    if isinstance(func, OpOverload):
        return torch.Tag.nondeterministic_seeded in func.tags
    return func in _RANDOM
