"""Random draws that leave the global generators as they are."""

import contextlib
import functools
import random
import threading
import zlib
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from ._compat import arguments_of, is_capturing_on, named_arguments
from ._hashed_draws import hashed_draw

global_lock = threading.RLock()


def accelerator_in_use() -> Any:
    """Its module, such as torch.cuda, unless there is none or it has not been started."""
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    module = None if accelerator is None else torch.get_device_module(accelerator)
    return module if getattr(module, "is_initialized", lambda: True)() else None


def torch_states() -> list[torch.Tensor]:
    module = accelerator_in_use()
    devices = range(module.device_count() if module else 0)
    return [torch.get_rng_state(), *(module.get_rng_state(index) for index in devices)]


def set_torch_states(states: list[torch.Tensor]) -> None:
    torch.set_rng_state(states[0])
    for index, state in enumerate(states[1:]):
        accelerator_in_use().set_rng_state(state, index)


def host_states() -> tuple:
    """The states of Python's generator and of NumPy's."""
    return random.getstate(), np.random.get_state()


def set_host_states(states: tuple) -> None:
    random.setstate(states[0])
    np.random.set_state(states[1])


@contextlib.contextmanager
def seeded(seed: int | None, only_torch: bool = False) -> Iterator[None]:
    """Seeds the global generators for a while, for code that takes no other.

    Another thread that draws meanwhile gets some of those numbers, so this is the last resort.
    """
    if seed is None:
        yield
        return
    with global_lock:
        others = None if only_torch else host_states()
        module, states = accelerator_in_use(), torch_states()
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
                set_host_states(others)
            set_torch_states(states)


def is_draw(op: Any, args: tuple, kwargs: dict[str, Any]) -> bool:
    """Whether one of torch's ops draws. Attention and recurrent kernels do only with dropout."""
    if torch.Tag.nondeterministic_seeded not in getattr(op, "tags", ()):
        return False
    given = named_arguments(op, args, kwargs)
    switches = "dropout_p", "dropout", "train", "training"
    return all(given.get(name) not in (0, False) for name in switches)


def explicit_generator(args: tuple, kwargs: dict[str, Any]) -> tuple[Any, tuple, dict[str, Any]]:
    """The generator that an op was given, if any, and the op's arguments without it."""
    if args and isinstance(args[-1], torch.Generator):
        return args[-1], args[:-1], kwargs
    others = {name: value for name, value in kwargs.items() if name != "generator"}
    return kwargs.get("generator"), args, others


@functools.cache
def _taking_a_generator(op: Any) -> Any:
    """The overload of a random op that takes the same arguments and a generator, or None."""
    packet, wanted = op.overloadpacket, {*arguments_of(op), "generator"}
    overloads = [op, *(getattr(packet, name) for name in packet.overloads())]
    return next((other for other in overloads if arguments_of(other).keys() == wanted), None)


def _canonical(device: torch.device) -> torch.device:
    if device.type == "cpu":
        return torch.device("cpu")
    index = torch.get_device_module(device).current_device() if device.index is None else None
    return device if index is None else torch.device(device.type, index)


class Generators:
    """A private generator for each device, and a way to make torch's ops draw from them."""

    def __init__(self, seed: int) -> None:
        self.seed(seed)

    def seed(self, seed: int) -> None:
        self._seed, self._by_device = seed, dict[torch.device, torch.Generator]()

    def on(self, device: torch.device) -> torch.Generator:
        """One device has one generator however it is named, and no two share a seed."""
        device = _canonical(device)
        if device not in self._by_device:
            offset = 0 if device.type == "cpu" else zlib.crc32(str(device).encode()) << 32
            seed = (self._seed + offset) % 2**64
            self._by_device[device] = torch.Generator(device).manual_seed(seed)
        return self._by_device[device]

    def state(self) -> dict[torch.device, torch.Tensor]:
        return {device: generator.get_state() for device, generator in self._by_device.items()}

    def set_state(self, state: dict[torch.device, torch.Tensor]) -> None:
        self._by_device = {d: torch.Generator(d).set_state(own) for d, own in state.items()}

    def key(self) -> int:
        """A new seed for something else."""
        host = torch.device("cpu")
        return int(torch.randint(2**31, (), generator=self.on(host), device=host))

    def run(self, op: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
        """Runs one of torch's ops. It draws from these in place of a global generator."""
        if not is_draw(op, args, kwargs):
            return op(*args, **kwargs)
        own, bare_args, bare_kwargs = explicit_generator(args, kwargs)
        if own is not None:
            return op(*args, **kwargs)
        if op is torch.ops.aten.native_dropout.default:
            return self._dropout(*args[:2])
        devices = [x.device for x in args if isinstance(x, torch.Tensor)]
        device = torch.device(kwargs.get("device") or next(iter(devices), "cpu"))
        if is_capturing_on(device):  # which forbids making a generator, or seeding one
            return hashed_draw(op, bare_args, bare_kwargs, self.key())
        if (overload := _taking_a_generator(op)) and device.type in ("cpu", "cuda"):
            return overload(*bare_args, **bare_kwargs, generator=self.on(device))
        with seeded(self.key(), only_torch=True):
            return op(*args, **kwargs)

    def _dropout(self, x: torch.Tensor, p: float) -> tuple[torch.Tensor, torch.Tensor]:
        """A GPU's dropout, which takes no generator, spelled out."""
        is_kept = self.run(torch.ops.aten.bernoulli_.float, (torch.empty_like(x), 1 - p), {})
        return x * is_kept * (1 / (1 - p) if p < 1 else 0.0), is_kept.bool()


def next_key(generators: Generators | None) -> int:
    """A new seed from these generators, or else from torch's own."""
    return int(torch.randint(2**31, (), device="cpu")) if generators is None else generators.key()
