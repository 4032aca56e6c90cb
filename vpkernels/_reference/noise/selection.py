"""The user's choice of noise: the options `noise` and `training`."""

import fnmatch
from collections.abc import Callable, Collection, Mapping

from torch import nn

from ..._rules import Options
from ...nn._base import Switchable

_NOISE_LAYERS = (nn.modules.dropout._DropoutNd, nn.RNNBase, nn.MultiheadAttention, Switchable)


def is_noise_layer(module: nn.Module) -> bool:
    """Whether it is one of torch's or our own layers whose flag does nothing but switch noise."""
    is_own_class = type(module).__module__.startswith(("torch.", "vpkernels."))
    return is_own_class and isinstance(module, _NOISE_LAYERS)


def ancestry(path: str) -> list[str]:
    """The paths from the top level down to this one."""
    parts = path.split(".") if path else []
    return [".".join(parts[:depth]) for depth in range(len(parts) + 1)]


def muted_paths(paths: Collection[str], options: Options) -> set[str]:
    """The modules whose own noise `noise=` leaves out. Also checks the paths in both options."""
    if unknown := [path for path in options.training if path not in paths]:
        raise ValueError(f"training names modules that the model does not have: {unknown}")
    if options.noise is None:
        return set()
    chosen: set[str] = set()
    for pattern in options.noise:
        matches = [path for path in paths if fnmatch.fnmatchcase(path, pattern)]
        if not matches:
            examples = ", ".join(map(repr, list(paths)[-3:]))
            raise ValueError(
                f"noise has the pattern {pattern!r}, which matches no module; paths look like "
                f"{examples}"
            )
        chosen.update(matches)
    return {path for path in paths if chosen.isdisjoint(ancestry(path))}


def chosen_flags(
    modules: Mapping[str, nn.Module], options: Options, has_effect: Callable[[str], bool]
) -> dict[str, bool]:
    """The flags that the two options fix. `has_effect` tells whether a module's flag does anything.

    `training={path: False}` is one module's flag. Where that cannot be what was meant, since the
    flag does nothing or a noise layer below it is named as True, it is its whole subtree's.
    """
    muted, chosen = muted_paths(modules, options), options.training
    guards = {outer for path in modules.keys() - muted for outer in ancestry(path)}
    on = [path for path, flag in chosen.items() if flag]
    needed = {outer for path in on for outer in ancestry(path)}
    trees = [
        path
        for path, flag in chosen.items()
        if not flag and any(True for _ in modules[path].children())
        if any(path in ancestry(p) and is_noise_layer(modules[p]) for p in on)
        or not has_effect(path)
    ]

    def is_in_a_tree(path: str) -> bool:
        nearest = [p for p in ancestry(path) if p in trees or p in on][-1:]
        return bool(nearest) and nearest[0] in trees and path not in needed

    return dict.fromkeys([*(muted - guards), *filter(is_in_a_tree, modules)], False) | dict(chosen)


def left_out_by_choice(options: Options) -> list[str]:
    off = [path for path, flag in options.training.items() if not flag]
    listed = [f"{path or 'top level'} (by training=)" for path in off]
    if options.noise is not None:
        listed.append(f"all but {', '.join(options.noise)} (by noise=)")
    return listed
