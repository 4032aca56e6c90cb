"""Checking and weighing the candidates of one benchmark."""

import itertools

import torch
from torch.utils._pytree import tree_leaves

SAME_RESULT = ("ours", "eager", "compiled")


def check_equal(calls):
    expected = tree_leaves(calls["ours"]())
    tolerance = 0.05 if expected[0].dtype == torch.bfloat16 else 1e-2  # variances agree within 1%
    for name, call in calls.items():
        if name.startswith(SAME_RESULT):
            for a, b in zip(tree_leaves(call()), expected, strict=True):
                assert b.any() and (a - b).norm() <= tolerance * b.norm(), (
                    f"{name} differs from ours"
                )


def peak_bytes(call):
    """The most memory that torch holds at once for this call, outputs included."""
    if torch.cuda.is_initialized():
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        call()
        return torch.cuda.max_memory_allocated() - before
    with torch.profiler.profile(profile_memory=True) as profile:
        call()
    events = [e for e in profile.profiler.kineto_results.events() if e.name() == "[memory]"]
    changes = [event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())]
    return max(itertools.accumulate(changes), default=0)


def saved_bytes(call):
    """The memory kept for the backward pass."""
    storages = {}

    def note(tensor):
        storage = tensor.untyped_storage()  # which is kept, so that its address is not used again
        storages[storage.data_ptr()] = storage
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        call()
    return sum(storage.nbytes() for storage in storages.values())


def results(race, target):
    light = {name: race.calls[name] for name in ("ours", "eager") if name in race.calls}
    return {
        "target": target,
        "seconds": race.medians(),
        "peak": {name: peak_bytes(call) for name, call in light.items()},
        "saved": {name: saved_bytes(call) for name, call in light.items()},
    }
