"""Checking a compiled model after an optimiser's step, since its own calls take no draws."""

import dataclasses
import functools
import weakref
from typing import TYPE_CHECKING

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from .._accuracy import MOMENTS
from .._compat import is_eager
from .._reference import Inputs, cloned, deep_copy

if TYPE_CHECKING:
    from .engine import Engine


@dataclasses.dataclass
class _Watched:
    """The inputs that a model was last traced on, and the steps that it has had since."""

    example: Inputs | None = None
    steps: int = 0


_compiled: "weakref.WeakKeyDictionary[Engine, _Watched]" = weakref.WeakKeyDictionary()


def watch_training(engine: "Engine", example: Inputs | None = None) -> None:
    """From now on, steps that move this model's weights lead to checks on these inputs.

    If a check changes the method, the graph's guards see that, and it is traced again.
    """
    _register_hook()
    watched = _compiled.setdefault(engine, _Watched())
    if example is not None:
        watched.example, watched.steps = deep_copy(example, cloned), 0


@functools.cache
def _register_hook() -> None:
    register_optimizer_step_post_hook(_after_a_step)


def _after_a_step(optimiser: torch.optim.Optimizer, args: object, kwargs: object) -> None:
    if not is_eager() or not _compiled:
        return
    stepped = {id(tensor) for group in optimiser.param_groups for tensor in group["params"]}
    for engine, watched in list(_compiled.items()):
        if stepped.isdisjoint(map(id, engine.check.fingerprint.tensors)):
            continue
        watched.steps, engine.has_been_trained = watched.steps + 1, True
        if watched.example is None or not engine.options.check:
            continue
        if engine.current_check().is_due_after_a_step(watched.steps):
            engine.check_now(MOMENTS, watched.example)
