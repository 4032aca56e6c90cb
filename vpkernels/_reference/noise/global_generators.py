"""Seeing what a run of a model does to the global generators, and undoing it."""

import contextlib
import functools
import random
import time
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import numpy as np
import torch

from ..._compat import is_the_only_thread, marked_state
from ..._seeding import global_lock, host_states, set_host_states, set_torch_states, torch_states

_Result = TypeVar("_Result")
_watchers = 0  # how many threads are within `seeding_shown`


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
    with global_lock:
        _watchers += 1
        state = _just_seeded_state()
        _replace_torch_state(state, marked_state(state))
    try:
        yield
    finally:
        with global_lock:
            _watchers -= 1
            if not _watchers:
                state = _just_seeded_state()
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

    The host generators are Python's and NumPy's. They do not say who drew. If another thread's draw
    were taken for the model's, a good model would be refused. Undoing that draw would also give the
    thread the same number again.
    """

    _REPEATS, _BUSY_PAUSES = 8, 3

    def __init__(self) -> None:
        self.are_the_models = self._is_another_thread_busy = False

    def attributed(self, run: Callable[[], _Result]) -> _Result:
        """Runs the model and returns the result.

        If the draws prove to be the model's, it undoes them and runs the model again. That run
        finds `are_the_models` set.
        """
        if self.are_the_models or self._is_another_thread_busy:
            return run()
        start, before = host_states(), _comparable_host_states()
        result = run()
        if _comparable_host_states() == before:
            return result
        self.are_the_models = is_the_only_thread() or self._come_with(run)
        if not self.are_the_models:
            return result
        set_host_states(start)
        return run()

    def _come_with(self, run: Callable[[], Any]) -> bool:
        """Whether every run has draws, while few of the longer pauses between runs have any.

        Suppose that runs take equal time, and that a thread draws at random times. By calculation,
        that thread then passes for the model less than once in 20,000 tries, at any rate of draws.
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
        self.start, self.torch_start = host_states(), torch_states()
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
            set_host_states(self.start)
        if self.was_seeded:
            set_torch_states(self.torch_start)
        self.last, self.torch_last = _comparable_host_states(), torch.get_rng_state()
