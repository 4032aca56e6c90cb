"""Which modules must count as training for their dropout to act, and for nothing else to change.

Setting every flag changes what models return (auxiliary heads, an evaluation-only softmax), and
setting none misses dropout behind `if self.training`. So each read of `training` in a module's
bytecode is classed by what it guards. This is a guess, for want of an example: check.py tests it.
"""

import enum
import inspect
import re
from types import ModuleType

from torch import nn

from ...nn._base import Switchable
from .bytecode import Read, reads

_NOISE = re.compile(r"drop|stochastic_depth|noise", re.IGNORECASE)
_ATTENTION = re.compile("attention|attn")
_RANDOM = re.compile(r"(bernoulli|rand|randn|normal|uniform)(_|_like)?$")
_TORCH_DROPOUT = re.compile(r"(feature_)?(alpha_)?dropout([123]d|_)?$")
_OTHER_USES = {"batch_norm", "instance_norm", "rrelu"}
_NAMESPACES = {"torch", "nn", "F", "functional", "training"}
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


def _branch_flag(module: nn.Module, read: Read) -> Flag:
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


def _acts_on_a_passed_flag(module: nn.Module) -> bool:
    guards = [read for read in reads(module) if read.argument_of == "forward" and read.branches]
    return any(_branch_flag(module, read) is not Flag.OFF for read in guards)


def flag_for(module: nn.Module) -> Flag:
    wanted = {Flag.ON} if isinstance(module, _STOCK_NOISE) else set()
    only_forced = not wanted  # whether forcing torch's dropout functions finds all of the noise
    passes_flag = False
    for read in reads(module):
        if read.guard is not None and module.__dict__.get(read.guard, True) in (False, None):
            continue
        if read.branches is None and (read.argument_of or "train" in read.names):
            continue  # only passed on, or copied by child.train(self.training)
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
        elif any(
            _acts_on_a_passed_flag(inner) for inner in module.modules() if inner is not module
        ):
            return Flag.AMBIGUOUS
        if not noise or read.names & _OTHER_USES:
            wanted.add(Flag.OFF)
    if wanted == {Flag.ON}:
        return Flag.ON
    if Flag.AMBIGUOUS in wanted or (Flag.ON in wanted and not only_forced):
        return Flag.AMBIGUOUS
    return Flag.FORCE_DROPOUT if passes_flag else Flag.OFF
