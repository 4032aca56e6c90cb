"""Max pooling and its gradients. A program takes a block of all maps' outputs."""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from .elementwise import block, load
from .moments import larger, larger_backward


@triton.jit
def _tap(given: tl.tuple, sizes: tl.tuple, at: tensor, inside: tensor, tap: tensor) -> tuple:
    """What one tap of each output's window holds."""
    table, mean, var = given
    inputs, outputs, channels = sizes
    window = at // channels
    position = tl.load(table + tap * outputs.to(tl.int64) + window % outputs, inside, -1)
    source = (window // outputs * inputs + position) * channels + at % channels
    m, v = load(mean, source, position >= 0), load(var, source, position >= 0)
    return tl.where(position < 0, -1e38, m), tl.where(v < 0, float("nan"), v)


@triton.jit(do_not_specialize=["maps", "inputs", "outputs", "taps"])
def max_pool(
    table: tensor, mean: tensor, var: tensor, out_mean: tensor, out_var: tensor,
    maps: tensor, inputs: tensor, outputs: tensor, channels: tensor, taps: tensor, BLOCK: constexpr,
) -> None:  # fmt: skip
    at, given, sizes = (
        block(tl.program_id(0), BLOCK),
        (table, mean, var),
        (inputs, outputs, channels),
    )
    inside = at // channels // outputs < maps
    best, best_var = _tap(given, sizes, at, inside, 0)
    for tap in range(1, taps):
        m, v = _tap(given, sizes, at, inside, tap)
        best, best_var = larger(best, best_var, m, v)
    tl.store(out_mean + at, best, inside)
    tl.store(out_var + at, best_var, inside)


@triton.jit(do_not_specialize=["maps", "inputs", "outputs", "taps"])
def max_pool_backward(
    table: tensor, mean: tensor, var: tensor, grad_mean: tensor, grad_var: tensor,
    to_mean: tensor, to_var: tensor,
    maps: tensor, inputs: tensor, outputs: tensor, channels: tensor, taps: tensor, BLOCK: constexpr,
) -> None:  # fmt: skip
    """A tap's slot in `to_mean` and `to_var` holds the largest before it, and then its gradient."""
    at, given, sizes = (
        block(tl.program_id(0), BLOCK),
        (table, mean, var),
        (inputs, outputs, channels),
    )
    per_map = outputs.to(tl.int64) * channels
    inside, slot = at // per_map < maps, at // per_map * taps * per_map + at % per_map
    best, best_var = _tap(given, sizes, at, inside, 0)
    for tap in range(1, taps):
        slot += per_map
        tl.store(to_mean + slot, best, inside)
        tl.store(to_var + slot, best_var, inside)
        m, v = _tap(given, sizes, at, inside, tap)
        best, best_var = larger(best, best_var, m, v)
    grad = load(grad_mean, at, inside), load(grad_var, at, inside)
    for done in range(1, taps):
        tl.debug_barrier()  # threads may hold copies of one slot
        before = load(to_mean, slot, inside), load(to_var, slot, inside)
        grad, to_tap = larger_backward(before, _tap(given, sizes, at, inside, taps - done), grad)
        tl.debug_barrier()
        tl.store(to_mean + slot, to_tap[0], inside)
        tl.store(to_var + slot, to_tap[1], inside)
        slot -= per_map
    tl.store(to_mean + slot, grad[0], inside)
    tl.store(to_var + slot, grad[1], inside)
