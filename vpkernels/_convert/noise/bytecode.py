"""Where a module's code reads its `training` flag, and what each read guards.

Bytecode rather than source, which a REPL does not keep.
"""

from __future__ import annotations

import dis
import functools
import inspect
import re
from collections import Counter
from collections.abc import Iterator
from types import CellType, CodeType, FunctionType
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:  # so that it can be tested on Pythons that have no torch
    from torch import nn

_NOT_ON_THE_PATH = {"__init__", "__setstate__", "__repr__", "extra_repr", "train", "eval"}
_FLAG_ARGUMENTS = {"training", "train", "is_training", "is_train"}


class Read(NamedTuple):
    names: frozenset[str]  # all that the function mentions
    argument_of: str | None  # the function, if its caller handed the flag in
    guard: str | None  # the x of `self.x and self.training`
    branches: tuple[Counter[str], Counter[str]] | None  # only training does, only evaluation does


def cells_of(function: FunctionType) -> list[Any]:
    """What its closure holds, with None for a variable that is not yet assigned."""
    return [
        None if cell == CellType() else cell.cell_contents for cell in function.__closure__ or ()
    ]


def _functions(cls: type) -> list[FunctionType]:
    """The methods written beside the class or reached from them, and the helpers that they call."""
    methods: dict[str, list[FunctionType]] = {}
    for base in cls.__mro__:
        if base.__module__.split(".")[0] not in ("torch", "vpkernels", "builtins"):
            for name, member in vars(base).items():
                function = getattr(member, "fget", None) or getattr(member, "__func__", member)
                if isinstance(function, FunctionType) and name not in _NOT_ON_THE_PATH:
                    overrides = methods.setdefault(name, [])
                    if not overrides or name in overrides[-1].__code__.co_names:  # by super()
                        overrides.append(inspect.unwrap(function))
    own = [f for group in methods.values() for f in group if f.__module__ == cls.__module__]
    pending, found = [*methods.get("forward", []), *own], []
    while pending:
        function = pending.pop()
        if not isinstance(function, FunctionType) or function in found:
            continue
        found.append(function)
        for name in {name for code in _codes(function.__code__) for name in code.co_names}:
            helper = function.__globals__.get(name)
            beside = getattr(helper, "__module__", None) == function.__module__
            pending += [*methods.get(name, []), *([helper] if beside else [])]  # type: ignore[list-item]
        pending += cells_of(function)  # what a decorator wraps
    return found


def names_in(module: nn.Module) -> frozenset[str]:
    """The attributes and globals that its class's code mentions."""
    kind: type = type(module)
    return _names_in_class(kind)


@functools.cache
def _names_in_class(cls: type) -> frozenset[str]:
    return frozenset(
        n for f in _functions(cls) for code in _codes(f.__code__) for n in code.co_names
    )


def _codes(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _codes(constant)


def _reachable(steps: list[dis.Instruction], offset: int) -> set[int]:
    """Forward jumps only: through a loop's back edge each branch would reach the other."""
    reached, targets, running = set(), {offset}, False
    for index, step in enumerate(steps):
        if running or step.offset in targets:
            reached.add(index)
            if step.opcode in dis.hasjrel or step.opcode in dis.hasjabs:
                targets.add(step.argval)
            running = not re.match(
                r"RETURN_|RAISE_|RERAISE|JUMP_(FORWARD|BACKWARD|ABSOLUTE)", step.opname
            )
    return reached


def _actions(steps: list[dis.Instruction], indices: set[int]) -> Counter[str]:
    actions: Counter[str] = Counter()
    for step in (steps[index] for index in indices):
        if step.opname in ("LOAD_ATTR", "LOAD_METHOD", "LOAD_GLOBAL"):
            actions[step.argval] += 1
        elif re.match(
            r"BINARY_|INPLACE_|UNARY_NEG|BUILD_(TUPLE|MAP|CONST)|STORE_SUBSCR", step.opname
        ):
            actions["<index>" if step.opname == "BINARY_SUBSCR" else "<operation>"] += 1
        elif re.match(r"CALL(_FUNCTION|_METHOD|_KW|$)", step.opname):
            actions["<call>"] += 1
        elif step.opname in ("LOAD_CONST", "RETURN_CONST", "LOAD_SMALL_INT") and step.argval == 0:
            actions["<zero>"] += 1
    return actions


def _reads_in(code: CodeType) -> Iterator[Read]:
    everything = list(dis.get_instructions(code))
    padding = ("TO_BOOL", "EXTENDED_ARG", "NOT_TAKEN")
    positions = [i for i, step in enumerate(everything) if step.opname not in padding]
    steps = [everything[i] for i in positions]
    names = frozenset(name for inner in _codes(code) for name in inner.co_names)
    arguments = _FLAG_ARGUMENTS & set(code.co_varnames[: code.co_argcount + code.co_kwonlyargcount])
    aliases = set(arguments)
    for index, step in enumerate(steps[:-1]):
        loaded = step.argval[-1] if isinstance(step.argval, tuple) and step.argval else step.argval
        is_alias = step.opname.startswith("LOAD_FAST") and loaded in aliases
        if not is_alias and (step.opname, step.argval) != ("LOAD_ATTR", "training"):
            continue
        following, branches, guard = steps[index + 1], None, None
        if following.opname.startswith("STORE_FAST"):
            aliases.add(
                following.argval if isinstance(following.argval, str) else following.argval[0]
            )
            continue
        if following.opname.startswith("POP_JUMP"):
            stay = _reachable(everything, everything[positions[index + 1] + 1].offset)
            jump = _reachable(everything, following.argval)
            on, off = (stay, jump) if following.opname.endswith("FALSE") else (jump, stay)
            training, evaluation = _actions(everything, on - off), _actions(everything, off - on)
            branches = training - evaluation, evaluation - training
            before = steps[max(index - 3, 0) : index - 1]
            if (
                len(before) == 2
                and before[0].opname == "LOAD_ATTR"
                and before[1][:2] == following[:2]
            ):
                guard = before[0].argval if following.opname.endswith("FALSE") else None
        yield Read(
            names, code.co_name if is_alias and loaded in arguments else None, guard, branches
        )


def _reads_of(functions: list[FunctionType]) -> list[Read]:
    codes = [code for function in functions for code in _codes(function.__code__)]
    relevant = [
        c for c in codes if "training" in c.co_names or _FLAG_ARGUMENTS & set(c.co_varnames)
    ]
    return [read for code in relevant for read in _reads_in(code)]


@functools.cache
def _reads_of_class(cls: type) -> list[Read]:
    return _reads_of(_functions(cls))


def reads(module: nn.Module) -> list[Read]:
    stored = [getattr(value, "func", value) for value in vars(module).values() if callable(value)]
    own = _reads_of([value for value in stored if isinstance(value, FunctionType)])
    return _reads_of_class(type(module)) + own  # type: ignore[arg-type]
