"""Which modules must count as training for their dropout to act, and for nothing else to change.

Setting every flag changes what models return (auxiliary heads, an evaluation-only softmax), and
setting none misses dropout behind `if self.training`. So each read of `training` in a module's
bytecode is classed by what it guards. Bytecode rather than source, which a REPL does not keep.
"""

import dis
import enum
import functools
import inspect
import re
from collections import Counter
from collections.abc import Iterator
from types import CodeType, FunctionType, ModuleType
from typing import NamedTuple

from torch import nn

from ..nn._base import Switchable

_NOISE = re.compile(r"drop|stochastic_depth|noise", re.IGNORECASE)
_ATTENTION = re.compile("attention|attn")
_RANDOM = re.compile(r"(bernoulli|rand|randn|normal|uniform)(_|_like)?$")
_TORCH_DROPOUT = re.compile(r"(feature_)?(alpha_)?dropout([123]d|_)?$")
_OTHER_USES = {"batch_norm", "instance_norm", "rrelu"}
_NAMESPACES = {"torch", "nn", "F", "functional", "training"}
_NOT_ON_THE_PATH = {"__init__", "__setstate__", "__repr__", "extra_repr", "train", "eval"}
_DROPOUTS = (nn.modules.dropout._DropoutNd,)
# Stock modules whose flag does nothing but switch noise on, or a fast path without it off.
_STOCK_NOISE = (
    *_DROPOUTS,
    nn.RNNBase,
    nn.MultiheadAttention,
    nn.TransformerEncoderLayer,
    nn.TransformerEncoder,
    Switchable,
)


class Flag(enum.Enum):
    OFF = enum.auto()
    ON = enum.auto()
    FORCE_DROPOUT = enum.auto()  # off, but its calls of torch's dropout functions act all the same
    AMBIGUOUS = enum.auto()


class _Read(NamedTuple):
    names: frozenset[str]  # all that the function mentions
    guard: str | None  # the x of `self.x and self.training`
    branches: tuple[Counter[str], Counter[str]] | None  # only training does, only evaluation does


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
        for cell in inspect.getclosurevars(function).nonlocals.values():  # what a decorator wraps
            pending.append(cell)
    return found


def mentions(cls: type, names: set[str]) -> bool:
    return any(names & set(code.co_names) for f in _functions(cls) for code in _codes(f.__code__))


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


def _reads_in(code: CodeType) -> Iterator[_Read]:
    everything = list(dis.get_instructions(code))
    padding = ("TO_BOOL", "EXTENDED_ARG", "NOT_TAKEN")
    positions = [i for i, step in enumerate(everything) if step.opname not in padding]
    steps = [everything[i] for i in positions]
    names, aliases = frozenset(name for inner in _codes(code) for name in inner.co_names), set()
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
        yield _Read(names, guard, branches)


@functools.cache
def _reads(cls: type) -> list[_Read]:
    codes = [code for function in _functions(cls) for code in _codes(function.__code__)]
    return [read for code in codes if "training" in code.co_names for read in _reads_in(code)]


def _is_noise_layer(value: object) -> bool:
    if not isinstance(value, nn.Module) or any(True for _ in value.parameters()):
        return False
    leaves = [leaf for leaf in value.modules() if not any(True for _ in leaf.children())]
    return any(flag_for(leaf) is Flag.ON for leaf in leaves) and all(
        isinstance(leaf, nn.Identity) or flag_for(leaf) is Flag.ON for leaf in leaves
    )


def _names_noise(module: nn.Module, name: str) -> bool:
    value = getattr(module, name, None) if name in module._modules else None
    if value is not None:
        return _is_noise_layer(value) or (
            isinstance(value, nn.Identity) and bool(_NOISE.search(name))
        )
    return bool(_NOISE.search(name) or _RANDOM.match(name))


def _is_inert(module: nn.Module, action: str) -> bool:
    """A namespace or a stored number, as opposed to something that is called or computed."""
    stored = inspect.getattr_static(module, action, None)
    return (
        action in _NAMESPACES or action == "<zero>" or isinstance(stored, int | float | ModuleType)
    )


def _branch_flag(module: nn.Module, read: _Read) -> Flag:
    assert read.branches is not None
    training, evaluation = read.branches
    noise = {name for name in training if _names_noise(module, name)}
    changes_evaluation = not all(_is_inert(module, action) for action in evaluation)
    others = {a for a in training if a not in noise and not _is_inert(module, a)}
    if not noise:
        mentions = any(_names_noise(module, name) or _ATTENTION.search(name) for name in read.names)
        if (
            mentions
            and "<call>" not in others
            and not changes_evaluation
            and "<zero>" in evaluation
        ):
            return Flag.ON  # p = self.p if self.training else 0
        owns_noise = any(_is_noise_layer(child) for child in module.children())
        if not (owns_noise and others == {"<call>"}):  # a dropout held in a local variable
            return Flag.OFF
    if any(_RANDOM.match(name) for name in noise):  # hand-made noise is all arithmetic
        others = {action for action in others if action in module._modules}
    plain_noise = others <= {"<call>", "<index>", "p"} and not changes_evaluation
    return Flag.ON if plain_noise else Flag.AMBIGUOUS


def flag_for(module: nn.Module) -> Flag:
    wanted = {Flag.ON} if isinstance(module, _STOCK_NOISE) else set()
    only_forced = not wanted  # whether forcing torch's dropout functions finds all of the noise
    passes_flag = False
    for read in _reads(type(module)):  # type: ignore[arg-type]
        if read.guard is not None and module.__dict__.get(read.guard, True) in (False, None):
            continue
        if read.branches is not None:
            flag = _branch_flag(module, read)
            wanted.add(flag)
            only_forced &= flag is Flag.OFF
            continue
        passes_flag = True
        noise = [n for n in read.names if _names_noise(module, n) and not _is_inert(module, n)]
        noise = [
            name for name in noise if name not in module._modules or _TORCH_DROPOUT.match(name)
        ]
        if noise:
            wanted.add(Flag.ON)
            only_forced &= all(_TORCH_DROPOUT.match(name) for name in noise)
        if not noise or read.names & _OTHER_USES:
            wanted.add(Flag.OFF)
    if wanted == {Flag.ON}:
        return Flag.ON
    if Flag.AMBIGUOUS in wanted or (Flag.ON in wanted and not only_forced):
        return Flag.AMBIGUOUS
    return Flag.FORCE_DROPOUT if passes_flag else Flag.OFF
