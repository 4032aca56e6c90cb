"""Timing the candidates of one benchmark side by side."""

import statistics
import time
from collections.abc import Callable, Mapping

import torch

Call = Callable[[], object]
_BURST_SECONDS, _MOST_REPEATS = 0.02, 200


def settle_the_allocator() -> None:
    """Frees one large block, after which glibc keeps smaller ones, as it does in any long program.

    Until then it may hand each result's pages back and fault them in again. That takes up to 40
    times as long as a cheap layer, and strikes one candidate or another by chance.
    """
    torch.empty(31 << 20, dtype=torch.uint8, device="cpu")


def seconds(call: Call, repeats: int = 1) -> float:
    """The mean time of so many calls, until the accelerator has finished them."""
    start = time.perf_counter()
    for _ in range(repeats):
        call()
    if torch.accelerator.is_available():
        torch.accelerator.synchronize()
    return (time.perf_counter() - start) / repeats


class Race:
    """Candidates take turns, so a change in the machine's speed hits them all alike.

    Those that take more than a second are timed once, and the others in bursts.
    """

    def __init__(
        self, calls: Mapping[str, Call], clock: Callable[[Call, int], float] = seconds
    ) -> None:
        self.calls, self.clock = calls, clock
        for call in calls.values():
            clock(call, 1)  # a first call may compile
        warm = {name: clock(call, 1) for name, call in calls.items()}
        self.times = {name: [t] if t > 1 else [] for name, t in warm.items()}
        self.repeats = {
            name: max(1, min(_MOST_REPEATS, int(_BURST_SECONDS / t)))
            for name, t in warm.items()
            if t <= 1
        }

    def lap(self) -> None:
        for name, repeats in self.repeats.items():
            if repeats > 1:
                self.clock(self.calls[name], 1)  # its data is back in the cache
            self.times[name].append(self.clock(self.calls[name], repeats))

    def medians(self) -> dict[str, float]:
        return {name: statistics.median(times) for name, times in self.times.items()}


def median_seconds(calls: Mapping[str, Call], laps: int) -> dict[str, float]:
    race = Race(calls)
    for _ in range(laps):
        race.lap()
    return race.medians()
