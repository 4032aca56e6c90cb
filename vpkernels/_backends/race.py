"""Several backends as one: each kind of problem goes to the fastest route that is right."""

import math
import time
import warnings
from collections.abc import Callable
from typing import NamedTuple

import torch

from .._compat import allows_tf32, is_capturing
from .backend import Backend, Route
from .native import GpuBackend
from .plain import solve_plainly
from .problems import Problem
from .trials import Trial

_LAPS = 5
_LAP_SECONDS = 0.002
_ENOUGH_SECONDS = 0.05
_PLAIN = "plain torch"


def seconds_per_call(route: Route, problem: Problem) -> float:
    """The best of a few laps. Launching counts too, since the user waits for that as well."""

    def lap(calls: int) -> float:
        start = time.perf_counter()
        for _ in range(calls):
            route(problem)
        if problem.like.is_cuda:
            torch.cuda.synchronize(problem.like.device)
        return (time.perf_counter() - start) / calls

    lap(1)  # may compile, and waits for earlier work
    best = lap(1)
    calls = max(1, min(20, int(_LAP_SECONDS / best)))
    return best if best > _ENOUGH_SECONDS else min(lap(calls) for _ in range(_LAPS))


def can_capture(like: torch.Tensor) -> bool:
    return like.is_cuda


class Winner(NamedTuple):
    name: str
    route: Route
    seconds: dict[str, float]  # by candidate; empty where nothing was timed


class RacingBackend(GpuBackend):
    def __init__(
        self,
        members: dict[str, Backend],
        clock: Callable[[Route, Problem], float] = seconds_per_call,
    ) -> None:
        self.members, self.clock = members, clock
        self.choices: dict[tuple, Winner] = {}
        self.failures: dict[tuple, str] = {}  # by candidate, type of problem, device and dtype

    def routes(self, problem: Problem) -> dict[str, Route]:
        named = {
            f"{member} {name}": route
            for member, backend in self.members.items()
            for name, route in backend.routes(problem).items()
        }
        working = {n: r for n, r in named.items() if _scope(n, problem) not in self.failures}
        return working | {_PLAIN: solve_plainly}

    def describe(self, problem: Problem) -> str:
        name, _, seconds = self.choices[_key(problem)]
        ranking = sorted(seconds, key=seconds.__getitem__)
        return ", then ".join(f"{n} ({seconds[n] * 1e6:.0f} µs)" for n in ranking[:3]) or name

    def solve(self, problem: Problem) -> None:
        choice = self.choices.get(key := _key(problem))
        if choice is None:
            if is_capturing(problem.like):  # nothing can be checked now, so nothing unchecked runs
                warnings.warn(
                    f"this CUDA graph records plain torch for a {type(problem).__name__}, which is "
                    "slower. Run the same call once before you capture it",
                    stacklevel=1,
                )
                return solve_plainly(problem)
            choice = self.choices[key] = self._race(problem)
            if can_capture(problem.like) and getattr(problem, "rho", None) == 0:
                # A graph reads ρ from memory and so has a third product, which is another kind.
                stored = problem.like.new_zeros((), dtype=torch.float32)
                captured = problem._replace(rho=1.0, stored_rho=stored)
                if _key(captured) not in self.choices:
                    self.choices[_key(captured)] = self._race(captured)
        try:
            choice.route(problem)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # a variant that the trial did not compile, say
            solve_plainly(problem)  # raises again if the fault is in the arguments
            self._pass_over(choice.name, problem, error)
            del self.choices[key]

    def _race(self, problem: Problem) -> Winner:
        """With deterministic algorithms the first that is right wins, as it will in every run."""
        routes, trial = self.routes(problem), Trial(problem)
        seconds: dict[str, float] = {}
        for name, route in routes.items():
            is_served = min(seconds.values(), default=math.inf) < math.inf
            if name == _PLAIN and is_served and getattr(problem, "bfloat16", False):
                break  # it would change the precision, which must not depend on a timing
            try:
                if name != _PLAIN:
                    trial.check(route)
            except torch.OutOfMemoryError:
                raise
            except Exception as error:
                self._pass_over(name, problem, error)
                continue
            if torch.are_deterministic_algorithms_enabled():
                return Winner(name, route, {})
            try:
                seconds[name] = self.clock(route, problem)
            except torch.OutOfMemoryError:  # its work area does not fit; another's may
                seconds[name] = math.inf
            except Exception as error:
                solve_plainly(problem)
                self._pass_over(name, problem, error)
        name = min(seconds, key=seconds.__getitem__)
        return Winner(name, routes[name], seconds)

    def _pass_over(self, name: str, problem: Problem, error: Exception) -> None:
        lines = str(error).strip().splitlines() or [""]
        reason = f"{type(error).__name__}: {lines[-1]}"
        # One cause, such as a missing compiler, fails many routes.
        is_news = reason not in self.failures.values()
        is_news &= not any(scope[:2] == (name, type(problem)) for scope in self.failures)
        self.failures[_scope(name, problem)] = reason
        if is_news:
            warnings.warn(
                f"vpkernels passes over its route '{name}' for {type(problem).__name__} on "
                f"{problem.like.device} ({reason}). Results are not affected, but speed may be",
                stacklevel=1,
            )


def _key(problem: Problem) -> tuple:
    like, settings = problem.like, (allows_tf32(), torch.are_deterministic_algorithms_enabled())
    return type(problem), like.get_device(), like.dtype, settings, problem.kind()


def _scope(name: str, problem: Problem) -> tuple:
    return name, type(problem), problem.like.device, problem.like.dtype
