"""Random draws that leave the global generators as they are."""

import contextlib
import functools
import random
import sys
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import numpy as np
import torch

from ._compat import arguments_of, marked_state

_Result = TypeVar("_Result")
_global_lock = threading.RLock()
_watchers = 0  # how many threads are within `seeding_shown`


def accelerator_in_use() -> Any:
    """Its module, such as torch.cuda, unless there is none or it has not been started."""
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    module = None if accelerator is None else torch.get_device_module(accelerator)
    return module if getattr(module, "is_initialized", lambda: True)() else None


def _torch_states() -> list[torch.Tensor]:
    module = accelerator_in_use()
    devices = range(module.device_count() if module else 0)
    return [torch.get_rng_state(), *(module.get_rng_state(index) for index in devices)]


def _set_torch_states(states: list[torch.Tensor]) -> None:
    torch.set_rng_state(states[0])
    for index, state in enumerate(states[1:]):
        accelerator_in_use().set_rng_state(state, index)


def _host_states() -> tuple:
    """The states of Python's generator and of NumPy's."""
    return random.getstate(), np.random.get_state()


def _set_host_states(states: tuple) -> None:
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
    with _global_lock:
        others = None if only_torch else _host_states()
        module, states = accelerator_in_use(), _torch_states()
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
                _set_host_states(others)
            _set_torch_states(states)


def is_draw(op: Any, args: tuple, kwargs: dict[str, Any]) -> bool:
    """Whether one of torch's ops draws. Attention and recurrent kernels do only with dropout."""
    if torch.Tag.nondeterministic_seeded not in getattr(op, "tags", ()):
        return False
    given = {**arguments_of(op), **dict(zip(arguments_of(op), args, strict=False)), **kwargs}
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


class Generators:
    """A private generator for each device, and a way to make torch's ops draw from them."""

    def __init__(self, seed: int) -> None:
        self.seed(seed)

    def seed(self, seed: int) -> None:
        self._seed, self._by_device = seed, dict[torch.device, torch.Generator]()

    def on(self, device: torch.device) -> torch.Generator:
        if device not in self._by_device:
            self._by_device[device] = torch.Generator(device).manual_seed(self._seed)
        return self._by_device[device]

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
        devices = [x.device for x in args if isinstance(x, torch.Tensor)]
        device = torch.device(kwargs.get("device") or next(iter(devices), "cpu"))
        if (overload := _taking_a_generator(op)) and device.type in ("cpu", "cuda"):
            return overload(*bare_args, **bare_kwargs, generator=self.on(device))
        with seeded(self.key(), only_torch=True):
            return op(*args, **kwargs)


def next_key(generators: Generators | None) -> int:
    """A new seed from these generators, or else from torch's own."""
    return int(torch.randint(2**31, (), device="cpu")) if generators is None else generators.key()


def _just_seeded_state() -> torch.Tensor:
    return torch.Generator().manual_seed(torch.initial_seed()).get_state()


def _replace_torch_state(old: torch.Tensor, new: torch.Tensor) -> None:
    """Gives the CPU generator the new state if it has the old one.

    A draw between the read and the write would be undone. `torch.equal` would let other threads
    run just then, so this compares bytes.
    """
    expected = old.numpy().tobytes()
    current = torch.get_rng_state()
    if current.numpy().tobytes() == expected:
        torch.set_rng_state(new)


@contextlib.contextmanager
def seeding_shown() -> Iterator[None]:
    """Within it, seeding torch's generator always changes that generator's state.

    Otherwise a `forward` that uses the seed which the program has just set would go unseen.
    """
    global _watchers
    with _global_lock:
        _watchers += 1
        state = _just_seeded_state()
        _replace_torch_state(state, marked_state(state))
    try:
        yield
    finally:
        with _global_lock:
            _watchers -= 1
            state = _just_seeded_state()
            if not _watchers:
                _replace_torch_state(marked_state(state), state)


def _comparable_host_states() -> tuple:
    state: Any = np.random.get_state()
    return random.getstate(), state[1].tobytes(), state[2:]


def _moves_host_generators(action: Callable[[], Any]) -> bool:
    before = _comparable_host_states()
    action()
    return _comparable_host_states() != before


class HostDraws:
    """Finds out whether it is a model or another thread that draws from the host generators.

    Those are Python's and NumPy's. They do not say who drew. To take another thread's draw for the
    model's would refuse a good model, and to undo it would give that thread the same number again.
    """

    _REPEATS, _BUSY_PAUSES = 8, 3

    def __init__(self) -> None:
        self.are_the_models = self._is_another_thread_busy = False

    def attributed(self, run: Callable[[], _Result]) -> _Result:
        """The result of a run of the model, in which `are_the_models` was up to date."""
        if self.are_the_models or self._is_another_thread_busy:
            return run()
        start, before = _host_states(), _comparable_host_states()
        result = run()
        if _comparable_host_states() == before:
            return result
        self.are_the_models = len(sys._current_frames()) == 1 or self._come_with(run)
        if not self.are_the_models:
            return result
        _set_host_states(start)
        return run()

    def _come_with(self, run: Callable[[], Any]) -> bool:
        """Whether every run has draws, while few of the longer pauses between runs have any.

        A thread that draws at random times, at any rate, passes less than once in 20,000 tries.
        """
        busy_pauses = 0
        for _ in range(self._REPEATS):
            # A model that seeds them would otherwise leave them just as its last run did.
            random.random()
            np.random.random()
            started = time.perf_counter()
            if not _moves_host_generators(run):
                return False
            pause = functools.partial(time.sleep, 2 * (time.perf_counter() - started))
            busy_pauses += _moves_host_generators(pause)
            if busy_pauses == self._BUSY_PAUSES:
                self._is_another_thread_busy = True
                return False
        return True


class GlobalGenerators:
    """Tells whether a run has seeded torch's generator, or drawn from Python's or NumPy's."""

    def __init__(self, counts_draws: bool) -> None:
        self.counts_draws = counts_draws  # false unless `HostDraws` found them to be the model's
        self.start, self.torch_start = _host_states(), _torch_states()
        self.last, self.torch_last = _comparable_host_states(), self.torch_start[0]
        self.were_used = self.was_seeded = False

    def have_moved(self) -> bool:
        """Since the last time that this was asked."""
        before, self.last = self.last, _comparable_host_states()
        has_drawn = self.counts_draws and before != self.last
        torch_before, self.torch_last = self.torch_last, torch.get_rng_state()
        has_seeded = not torch.equal(torch_before, self.torch_last) and torch.equal(
            self.torch_last, _just_seeded_state()
        )
        self.were_used, self.was_seeded = self.were_used or has_drawn, self.was_seeded or has_seeded
        return has_drawn or has_seeded

    def restore(self) -> None:
        """Undoes what the run has done to them."""
        self.have_moved()
        if self.were_used:
            _set_host_states(self.start)
        if self.was_seeded:
            _set_torch_states(self.torch_start)
        self.last, self.torch_last = _comparable_host_states(), torch.get_rng_state()
