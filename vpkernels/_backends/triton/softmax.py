"""The softmax of csrc/groups.h, which explains the formulas. Tiles are (groups, logits).

The sums over all others are a tuple: the largest, the pivot, the rest and the ratio.
"""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from ... import _options
from .curves import softplus
from .elementwise import load
from .gated import ramp
from .moments import pull_back, scaled_sigmoid
from .norm import places, total
from .normal import capped, exponential_less_one

EXACT = constexpr(_options.EXACT)
EPSILON = constexpr(1.1920929e-7)


@triton.jit
def _largest(x: tensor, inside: tensor) -> tensor:
    return tl.max(tl.where(inside, x, -float("inf")), 1)[:, None]


@triton.jit
def _logit(given: tl.tuple, at: tensor, inside: tensor, top: tensor) -> tuple:
    """The mean, the variance, the share, and the logarithms of the exponential's moments."""
    m, v = -capped(top - load(given[0], at, inside), 1e30), load(given[1], at, inside)
    v = tl.where(v < 0, float("nan"), v)
    share = 1e-30 - exponential_less_one(-v)
    return m, v, share, m + 0.5 * v, 2 * (m + 0.5 * v) + (v + tl.log(share))


@triton.jit
def _top_two(so_far: tl.tuple, x: tensor, inside: tensor) -> tuple:
    first = _largest(x, inside)
    is_tied = total((x == first).to(tl.float32), inside) > 1
    second = tl.where(is_tied, first, _largest(x, inside & (x < first)))
    second = tl.maximum(tl.maximum(second, so_far[1]), tl.minimum(first, so_far[0]))
    return tl.maximum(first, so_far[0]), second


@triton.jit
def _term(x: tensor, pivot: tensor) -> tensor:
    return tl.exp(capped(x, pivot) - pivot)


@triton.jit
def _is_apart(x: tensor, others: tl.tuple) -> tensor:
    return (others[0] > others[1]) & (x > 0.5 * (others[0] + others[1]))


@triton.jit
def _without(x: tensor, others: tl.tuple) -> tensor:
    rest = 1 + others[3] * (others[2] - _term(x, others[1]))
    return tl.where(_is_apart(x, others), others[2], rest)


@triton.jit
def _log_without(x: tensor, others: tl.tuple) -> tensor:
    return tl.where(_is_apart(x, others), others[1], others[0]) + tl.log(_without(x, others))


@triton.jit
def _row(
    given: tl.tuple, sizes: tl.tuple, LAST: constexpr, TILE: constexpr, BLOCK: constexpr
) -> tuple:
    """The largest mean and variance, and for each of the two the sums over all others."""
    size, zero = sizes[2] * sizes[3], tl.zeros((TILE, 1), tl.float32)
    lowest = zero - float("inf")
    top, ceiling, means, variances = lowest, lowest, (lowest, lowest), (lowest, lowest)
    for start in range(0, size, BLOCK):
        at, _, inside = places(sizes, start, LAST, TILE, BLOCK)
        top = tl.maximum(top, _largest(load(given[0], at, inside), inside))
        ceiling = tl.maximum(ceiling, _largest(load(given[1], at, inside), inside))
    for start in range(0, size, BLOCK):
        at, _, inside = places(sizes, start, LAST, TILE, BLOCK)
        x = _logit(given, at, inside, top)
        means, variances = _top_two(means, x[3], inside), _top_two(variances, x[4], inside)
    mean_pivot = tl.where(means[0] - means[1] > 1, means[1], means[0])
    var_pivot = tl.where(variances[0] - variances[1] > 1, variances[1], variances[0])
    mean_rest, var_rest = zero - 1, zero - 1
    for start in range(0, size, BLOCK):
        at, _, inside = places(sizes, start, LAST, TILE, BLOCK)
        x = _logit(given, at, inside, top)
        mean_rest += total(_term(x[3], mean_pivot), inside)
        var_rest += total(_term(x[4], var_pivot), inside)
    return (
        top,
        ceiling,
        (means[0], mean_pivot, -capped(-mean_rest, -0.36), tl.exp(mean_pivot - means[0])),
        (variances[0], var_pivot, -capped(-var_rest, -0.36), tl.exp(var_pivot - variances[0])),
    )


@triton.jit
def _lead(x: tl.tuple, row: tl.tuple) -> tuple:
    """Its mean and variance, and the slope of the rest's variance."""
    log_total = _log_without(x[3], row[2])
    spread, slope = ramp(_log_without(x[4], row[3]) - 2 * log_total)
    rest_var = capped(spread, row[1])
    return x[0] - log_total + 0.5 * rest_var, x[1] + rest_var, slope


@triton.jit
def _squashed(lead: tl.tuple, IS_LOG: constexpr) -> tuple:
    if IS_LOG:
        r = softplus(-lead[0], lead[1])
        r = -r[0], r[1], r[2], -r[3], -r[4], r[5]
    else:
        r = scaled_sigmoid(lead[0], lead[1], 1.0, 0.0, EXACT)
    return r


@triton.jit
def _most_variance(mean: tensor) -> tensor:
    return mean * -capped(mean - 1, -EPSILON)


@triton.jit
def _by_normalised(grad: tl.tuple, mean: tensor, var: tensor) -> tuple:
    is_held = _most_variance(mean) < var
    most_m = tl.where(1 - mean < EPSILON, EPSILON, 1 - 2 * mean)
    return tl.where(is_held, grad[0] + most_m * grad[1], grad[0]), tl.where(is_held, 0.0, grad[1])


@triton.jit
def _by_logarithms(lead: tl.tuple, by_lead: tl.tuple) -> tuple:
    by_log_var = (0.5 * by_lead[0] + by_lead[1]) * lead[2]
    return -by_lead[0] - 2 * by_log_var, by_log_var


@triton.jit
def _add_shares(sums: tl.tuple, x: tensor, grad: tensor, others: tl.tuple, inside: tensor) -> tuple:
    share, is_apart = grad / _without(x, others), _is_apart(x, others)
    return sums[0] + total(share, inside & ~is_apart), sums[1] + total(share, inside & is_apart)


@triton.jit
def _pulled_back(x: tensor, grad: tensor, others: tl.tuple, sums: tl.tuple) -> tensor:
    rest = _term(x, others[1]) * (others[3] * (sums[0] - grad / _without(x, others)) + sums[1])
    return tl.where(_is_apart(x, others), sums[0], rest)


@triton.jit(do_not_specialize=["rows"])
def softmax(
    mean: tensor, var: tensor, grad_mean: tensor, grad_var: tensor,
    out_mean: tensor, out_var: tensor,
    rows: tensor, groups: tensor, channels: tensor, positions: tensor,
    IS_LOG: constexpr, LAST: constexpr, TILE: constexpr, BLOCK: constexpr,
) -> None:  # fmt: skip
    """The outputs are also the work area. Threads may hold copies of one value, so barriers part
    each pass that writes them from the reads before it and after it."""
    sizes, size, given = (rows, groups, channels, positions), channels * positions, (mean, var)
    row, zero = _row(given, sizes, LAST, TILE, BLOCK), tl.zeros((TILE, 1), tl.float32)
    k, by_log_total = zero + 1, zero
    if grad_mean is None or not IS_LOG:
        mass = zero
        for start in range(0, size, BLOCK):
            at, _, inside = places(sizes, start, LAST, TILE, BLOCK)
            r = _squashed(_lead(_logit(given, at, inside, row[0]), row), IS_LOG)
            tl.store(out_mean + at, r[0], inside)
            tl.store(out_var + at, r[1], inside)
            mass += total(r[0], inside)
        tl.debug_barrier()
        k = 1 / mass
    if not IS_LOG:
        for start in range(0, size, BLOCK):
            at, _, inside = places(sizes, start, LAST, TILE, BLOCK)
            m, v = capped(k * load(out_mean, at, inside), 1.0), k * k * load(out_var, at, inside)
            tl.debug_barrier()
            if grad_mean is None:
                tl.store(out_mean + at, m, inside)
                tl.store(out_var + at, capped(v, _most_variance(m)), inside)
            else:
                grad = _by_normalised(
                    (load(grad_mean, at, inside), load(grad_var, at, inside)), m, v
                )
                by_log_total += total(grad[0] * m + 2 * grad[1] * v, inside)
    if grad_mean is not None:
        of_means, of_vars = (zero, zero), (zero, zero)
        for start in range(0, size, BLOCK):
            at, _, inside = places(sizes, start, LAST, TILE, BLOCK)
            x = _logit(given, at, inside, row[0])
            lead = _lead(x, row)
            r, grad = (
                _squashed(lead, IS_LOG),
                (load(grad_mean, at, inside), load(grad_var, at, inside)),
            )
            if not IS_LOG:
                grad = _by_normalised(grad, k * r[0], k * k * r[1])
            by_lead = pull_back(r, (k * (grad[0] - by_log_total), k * k * grad[1]))
            tl.store(out_mean + at, by_lead[0], inside)
            tl.store(out_var + at, by_lead[1], inside)
            by_logs = _by_logarithms(lead, by_lead)
            of_means = _add_shares(of_means, x[3], by_logs[0], row[2], inside)
            of_vars = _add_shares(of_vars, x[4], by_logs[1], row[3], inside)
        tl.debug_barrier()
        for start in range(0, size, BLOCK):
            at, _, inside = places(sizes, start, LAST, TILE, BLOCK)
            x = _logit(given, at, inside, row[0])
            by_lead = load(out_mean, at, inside), load(out_var, at, inside)
            tl.debug_barrier()
            by_logs = _by_logarithms(_lead(x, row), by_lead)
            by_log_mean = _pulled_back(x[3], by_logs[0], row[2], of_means)
            by_log_var = _pulled_back(x[4], by_logs[1], row[3], of_vars)
            tl.store(out_mean + at, by_lead[0] + by_log_mean + 2 * by_log_var, inside)
            tl.store(
                out_var + at, by_lead[1] + 0.5 * by_log_mean + by_log_var * (1 + 1 / x[2]), inside
            )
