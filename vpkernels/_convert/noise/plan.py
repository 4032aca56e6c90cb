"""Which modules' noise is on: the user's choices, and a guess for the rest."""

import fnmatch
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from torch import Tensor, nn

from ..options import Options
from ..rules.table import module_rules
from .bytecode import names_in, reads
from .flags import Flag, flag_for

_STRUCTURAL = ("layerdrop", "layer_drop", "mask_time_prob", "apply_spec_augment")


class Plan(NamedTuple):
    flags: Mapping[str, Flag]
    settled: Collection[str] = ()  # paths whose flag is not ours to change
    muted: Collection[str] = ()  # paths whose own dropout calls are off, whatever their flag
    # The rest is known only from watching the model run.
    left_out: tuple[str, ...] = ()
    fault: Exception | None = None  # why no method but sampling can have all of the noise
    sampled: "Plan | None" = None  # the plan for sampling, where that has more noise
    calls_train: bool = False  # the model's own train() does more than set flags
    needs_loop: bool = False  # some draws are not torch calls
    keeps_state: bool = False
    drawing: Collection[str] = ()  # the paths of the modules that draw
    random_functions: Collection[Any] = ()
    written: Collection[Tensor] = ()  # the user's tensors that a call writes to

    def for_sampling(self) -> "Plan":
        return self.sampled or self


def is_within(path: str, ancestor: str) -> bool:
    return not ancestor or f"{path}.".startswith(f"{ancestor}.")


def has_batch_statistics(module: nn.Module) -> bool:
    name = getattr(module, "original_name", "")  # of a TorchScript module
    return (
        isinstance(module, nn.modules.batchnorm._NormBase)
        or "BatchNorm" in name
        or "InstanceNorm" in name
    )


def is_structural(module: nn.Module) -> bool:
    """Whether its noise changes which layers or inputs there are, for which no rule is wanted."""
    return not names_in(module).isdisjoint(_STRUCTURAL)


def _selected(paths: Collection[str], patterns: Collection[str]) -> set[str]:
    chosen: set[str] = set()
    for pattern in patterns:
        matches = [path for path in paths if fnmatch.fnmatchcase(path, pattern)]
        if not matches:
            examples = ", ".join(map(repr, [path for path in paths if "drop" in path][:3]))
            hint = f"; paths look like {examples}" if examples else ""
            raise ValueError(f"noise has the pattern {pattern!r}, which matches no module{hint}")
        chosen.update(matches)
    return {path for path in paths if not chosen.isdisjoint(ancestry(path))}


def ancestry(path: str) -> list[str]:
    """From the top level down to the path itself."""
    parts = path.split(".") if path else []
    return [".".join(parts[:depth]) for depth in range(len(parts) + 1)]


def _switched_off(
    modules: Mapping[str, nn.Module], guessed: Mapping[str, Flag], chosen: Mapping[str, bool]
) -> set[str]:
    """False is one module's flag. Where that could not be what was meant, it is its subtree's."""
    on = [path for path, flag in chosen.items() if flag]
    trees = [
        path
        for path, flag in chosen.items()
        if not flag
        if (guessed[path] is Flag.OFF and not reads(modules[path]))
        or any(is_within(inner, path) and guessed[inner] is Flag.ON for inner in on)
    ]

    def is_off(path: str) -> bool:
        nearest = [p for p in ancestry(path) if p in trees or p in on][-1:]
        return bool(nearest) and nearest[0] in trees

    needed = {outer for path in on for outer in ancestry(path)}
    return {path for path in modules if is_off(path) and path not in needed}


def guessed_plan(net: nn.Module, in_training: Collection[str], options: Options) -> Plan:
    """`in_training` are the modules that the model's own train() switches on."""
    modules, chosen = dict(net.named_modules()), options.training
    if unknown := [path for path in chosen if path not in modules]:
        raise ValueError(f"training names modules that the model does not have: {unknown}")
    flags = {p: Flag.ON if type(m) in module_rules else flag_for(m) for p, m in modules.items()}
    for path in (p for p, m in modules.items() if flags[p] is not Flag.OFF and is_structural(m)):
        flags[path] = Flag.FORCE_DROPOUT
    off, muted = _switched_off(modules, flags, chosen), set()
    if options.noise is not None:
        selected = _selected(modules, options.noise)
        muted = modules.keys() - selected
        off |= muted - {outer for path in selected for outer in ancestry(path)}
    off |= modules.keys() - set(in_training)
    flags |= dict.fromkeys(off, Flag.OFF) | {
        p: Flag.ON if on else Flag.OFF for p, on in chosen.items()
    }
    settled = {*off, *chosen, *(p for p, module in modules.items() if has_batch_statistics(module))}
    # A flag that is passed on may reach a dropout call in any module below.
    for path in modules:
        is_passed = any(flags.get(outer) is Flag.FORCE_DROPOUT for outer in ancestry(path))
        if is_passed and flags[path] is Flag.OFF and path not in settled:
            flags[path] = Flag.FORCE_DROPOUT
    left_out = [f"{path or 'top level'} (by training=)" for path, on in chosen.items() if not on]
    left_out += (
        [f"all but {', '.join(options.noise)} (by noise=)"] if options.noise is not None else []
    )
    return Plan(flags, settled, muted, tuple(left_out))
