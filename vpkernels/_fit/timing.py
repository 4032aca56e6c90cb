"""How long a call takes: by the clock, and by a count of its work, which load does not change."""

import time
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils.flop_counter import flop_registry

from .._compat import OpHook, pytree
from .._moments import Moments
from .._rules import Options, leaves

# Seconds for an op, a written element and a floating-point operation: on two cores, and on a GPU.
_NOMINAL_CPU, _NOMINAL_GPU = (8e-6, 6e-10, 1e-11), (1e-5, 1e-11, 1e-13)


def seconds_once(call: Callable[[], Any]) -> float:
    """The time of one call, until the devices that hold its results have finished."""
    start = time.perf_counter()
    results = [y.mean if isinstance(y, Moments) else y for y in leaves(call())]
    for device in {y.device for y in results if not y.is_cpu}:
        torch.get_device_module(device).synchronize(device)
    return time.perf_counter() - start


def seconds_of(call: Callable[[], Any]) -> float:
    """The best of three calls, of up to 25 if they are quick, or of fewer if they take seconds."""
    times: list[float] = []
    while (len(times) < 3 and sum(times) < 2) or (len(times) < 25 and sum(times) < 0.25):
        times.append(seconds_once(call))
    return min(times)


def nominal_seconds(call: Callable[[], Any]) -> float:
    """What the call would take on a modest machine. Budgets are planned by this figure."""
    total = 1e-4

    def count(op: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
        nonlocal total
        result = op(*args, **kwargs)
        tensors = [t for t in pytree.tree_leaves(result) if isinstance(t, Tensor)]
        if tensors and not getattr(op, "is_view", False):
            per_op, per_element, per_flop = _NOMINAL_CPU if tensors[0].is_cpu else _NOMINAL_GPU
            formula = flop_registry.get(getattr(op, "overloadpacket", None))
            flops = formula(*args, **kwargs, out_val=result) if formula else 0
            total += per_op + per_element * tensors[0].numel() + per_flop * flops
        return result

    with OpHook(count):
        call()
    return total


Clock = Callable[[Options | None, Callable[[], Any]], float]
"""From a converted model's options, or None for the plain model, and a call of it, to seconds."""


def wall_clock(options: Options | None, call: Callable[[], Any]) -> float:
    return seconds_of(call)
