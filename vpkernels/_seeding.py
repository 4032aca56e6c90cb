"""Seeds that leave the caller's random state as it was, on whichever accelerator there is."""

import contextlib
import random
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch


def accelerator_in_use() -> Any:
    """Its module, such as torch.cuda, unless there is none or it has not been started."""
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    module = None if accelerator is None else torch.get_device_module(accelerator)
    return module if getattr(module, "is_initialized", lambda: True)() else None


def generator_states() -> list[torch.Tensor]:
    module = accelerator_in_use()
    devices = range(module.device_count() if module else 0)
    return [torch.get_rng_state(), *(module.get_rng_state(index) for index in devices)]


def set_generator_states(states: list[torch.Tensor]) -> None:
    torch.set_rng_state(states[0])
    for index, state in enumerate(states[1:]):
        accelerator_in_use().set_rng_state(state, index)


@contextlib.contextmanager
def seeded(seed: int | None, is_global: bool = False) -> Iterator[None]:
    """`is_global` includes Python's and NumPy's generators."""
    if seed is None:
        yield
        return
    others = (random.getstate(), np.random.get_state()) if is_global else None
    module, states = accelerator_in_use(), generator_states()
    try:
        torch.default_generator.manual_seed(seed)
        if module is not None:
            getattr(module, "manual_seed_all", module.manual_seed)(seed)
        if others:
            random.seed(seed)
            np.random.seed(seed % 2**32)
        yield
    finally:
        if others:
            random.setstate(others[0])
            np.random.set_state(others[1])
        set_generator_states(states)
