"""Seeds that leave the caller's random state as it was, on whichever accelerator there is."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch


def accelerator_in_use() -> Any:
    """Its module, such as torch.cuda, unless there is none or it has not been started."""
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    module = None if accelerator is None else torch.get_device_module(accelerator)
    return module if getattr(module, "is_initialized", lambda: True)() else None


@contextlib.contextmanager
def seeded(seed: int | None) -> Iterator[None]:
    if seed is None:
        yield
        return
    module, host_state = accelerator_in_use(), torch.get_rng_state()
    states = [module.get_rng_state(i) for i in range(module.device_count() if module else 0)]
    try:
        torch.default_generator.manual_seed(seed)
        if module is not None:
            getattr(module, "manual_seed_all", module.manual_seed)(seed)
        yield
    finally:
        torch.set_rng_state(host_state)
        for index, state in enumerate(states):
            module.set_rng_state(state, index)
