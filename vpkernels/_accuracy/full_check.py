"""The full check of one call: draws of MC dropout, doubled until the verdict is clear."""

import dataclasses
from collections.abc import Iterator
from typing import Any

from .._moments import Moments
from .._rules import Options
from .._seeding import Generators
from .calls import CheckedCall
from .measure import Agreement, Draws, Evidence, Halves, enough_samples, evidence_from, worst
from .verdict import Verdict

LIMIT = 0.22  # between an error of 0.15, which should pass, and one of 0.3, which must not
_SURELY_CLOSE, _SURELY_FAR, _SURENESS = 0.3 / LIMIT, 0.15 / LIMIT, 2.5
_FIRST_DRAWS, _MOST_DRAWS, _DRAWS_FOR_HEAVY_TAILS = 16, 256, 64
_LEAST_SAMPLES, _MOST_SAMPLES = 30, 2000


def _error(found: Agreement, standard_errors: float = 0.0) -> float:
    """One column fails alone only where it is surely beyond what must not pass."""
    return max(found.error(standard_errors), found.worst_column / _SURELY_CLOSE)


def _is_clear(evidence: list[list[Evidence]], draws: int, limit: float) -> bool:
    found = worst(evidence)
    if _error(found) <= limit:
        return worst(evidence, _SURENESS).error(_SURENESS) <= _SURELY_CLOSE * limit
    # Few draws of a heavy-tailed output overstate a small error, but not a large one.
    least = _SURELY_FAR if draws >= _DRAWS_FOR_HEAVY_TAILS else 2.5
    return _error(found, -_SURENESS) > least * limit


def measured(
    outputs: list[Moments],
    doubling: Iterator[list[Halves]],
    earlier: list[list[Evidence]],
    limit: float,
) -> list[list[Evidence]]:
    """For each output, the `earlier` evidence and that of this call."""
    earlier = earlier if len(earlier) == len(outputs) else [[] for _ in outputs]
    draws = _FIRST_DRAWS
    while True:
        halves = next(doubling)
        if [y.shape for y in outputs] != [half.moments[0].shape for half in halves]:
            raise ValueError("the model's outputs have other shapes in training")
        triples = zip(earlier, outputs, halves, strict=True)
        evidence = [[*old, evidence_from(y, half)] for old, y, half in triples]
        if draws >= _MOST_DRAWS or _is_clear(evidence, draws, limit):
            return evidence
        draws *= 2


def verdict_on(method: str, evidence: list[list[Evidence]], limit: float, rows: int) -> Verdict:
    found = worst(evidence)
    is_close = _error(found) <= limit
    errors = found.std_error, found.mean_error
    column = found.worst_column if found.error() <= limit and not is_close else None
    return Verdict(method, method, *errors, is_close, limit, rows, column_error=column)


def needed_samples(
    call: CheckedCall, options: Options, least: int, aim: float, seed: int
) -> tuple[int, float]:
    """How many samples this call needs for an error of `aim`, and the error that they leave."""
    seeds = Generators(seed)

    def draw(count: int) -> list[Moments]:
        changes: Any = {"method": "sampling", "samples": count, "seed": seeds.key()}
        return call.estimate(dataclasses.replace(options, **changes, bfloat16=False))

    draws, least = Draws(draw, call.column_axes), max(least, _LEAST_SAMPLES)
    count, found = enough_samples(draws, least, aim, lambda more: more <= _MOST_SAMPLES)
    return count, found.error()
