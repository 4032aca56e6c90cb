"""The spot check: a few draws of the reference tell whether an estimate is far off.

It is the one guard against every way of being so: a correlation that one pass misses, a calibration
that has gone stale, an input of another size.
"""

import dataclasses
import itertools
import threading
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._compat import versions_of
from .._moments import Moments
from .._reference import Inputs, all_tensors_in, form_of
from .._rules import Options, Refusal
from .._seeding import Generators
from .measure import Agreement, Halves, enough_samples, row_errors, worst
from .verdict import Verdict

LIMIT = 0.22  # between an error of 0.15, which should pass, and one of 0.3, which must not
_SURELY_CLOSE, _SURELY_FAR, _SURENESS = 0.3 / LIMIT, 0.15 / LIMIT, 2.5
_FIRST_DRAWS, _MOST_DRAWS, _MOST_PROVISIONAL_DRAWS = 16, 256, 64
SETTLING_ROWS = 8
_LEAST_SAMPLES, _MOST_SAMPLES, _SAMPLING_ERROR = 30, 2000, 0.2
_KEY = 0x5B07  # of the reference's draws: the same program gets the same verdict


class CheckedCall(NamedTuple):
    """One call, as the spot check can try it. Every result is a list of outputs."""

    kind: str  # calls of one kind and form are judged together
    inputs: Inputs
    estimate: Callable[[Options], list[Moments]]
    halves: Callable[[int], Iterator[list[Halves]]]  # from a seed: 16 draws, then 32, 64, ...


@dataclasses.dataclass
class _Tally:
    """The evidence on calls of one kind and form, and of about one size."""

    size: float  # of a row of the inputs
    is_settled: bool = False
    rows: set[int] = dataclasses.field(default_factory=set)  # hashes
    evidence: list[list[Tensor]] = dataclasses.field(default_factory=list)  # by output
    failure: Verdict | None = None


def _rows_of(inputs: Inputs, axis: int) -> tuple[set[int], float]:
    """A hash of each different row of the inputs, and the size of a row."""
    tensors = [t.detach() for t in all_tensors_in(inputs) if t.layout == torch.strided]
    batched = [t.movedim(axis, 0) for t in tensors if t.dim() > max(axis, 1) and t.numel()]
    count = len(batched[0]) if batched else 1
    parts = [t for t in batched if len(t) == count] or [t[None] for t in tensors]
    rows = [
        [part[i].cpu().double().numpy().tobytes() for part in parts] for i in range(min(count, 64))
    ]
    return {hash(tuple(row)) for row in rows}, sum(part.numel() for part in parts) / count


def _equal(a: Tensor, b: Tensor) -> bool:
    return a.layout == b.layout == torch.strided and a.device == b.device and torch.equal(a, b)


class SpotCheck:
    """Decides which method a converted model runs, and keeps the evidence for that.

    `options` are those that the user gave, and `running` those that calls use now.
    """

    def __init__(self, options: Options, tolerance: float | None = None) -> None:
        """`tolerance` is that of `vp.auto`, if it chose these options."""
        self.options, self.running, self.tolerance = options, options, tolerance
        self.limit = max(LIMIT, 2 * (tolerance or 0))
        self.verdict: Verdict | None = None
        self.unsaid: list[str] = []  # warnings that the model has yet to give
        self.tallies: dict[str, list[_Tally]] = {}  # by kind and form
        self.settled: set[tuple] = set()  # the kinds and shapes of calls that need no check
        self.latest: tuple = ()  # the key and the tensors of the last call that settled nothing
        self.lock = threading.RLock()
        self.weights: list[Tensor] = []
        self.versions: list[int] = []
        self.changes, self.is_stale = 0, False

    def watch(self, net: torch.nn.Module, has_changed: bool) -> None:
        """Takes note of the model's tensors. If it `has_changed`, the next call will find so."""
        self.weights = [t for t in (*net.parameters(), *net.buffers()) if not t.is_inference()]
        self.versions = [-1] if has_changed else versions_of(self.weights)

    def _follow_weights(self) -> None:
        """While the weights keep changing, it forgets the evidence after 1, 2, 4, ... changes.

        It also does so at the first call that finds them at rest.
        """
        versions = versions_of(self.weights)
        is_at_rest = versions == self.versions
        self.versions, self.changes = versions, 0 if is_at_rest else self.changes + 1
        self.is_stale |= not is_at_rest
        if self.is_stale and self.changes & (self.changes - 1) == 0:
            self.tallies, self.settled, self.latest, self.is_stale = {}, set(), (), False

    def is_due(self, key: tuple) -> bool:
        """Whether `check` may have anything to do for a call with this kind and these shapes."""
        return self.options.check and not (self.is_at_rest() and key in self.settled)

    def is_at_rest(self) -> bool:
        return not self.changes and versions_of(self.weights) == self.versions

    def is_repeated(self, key: tuple, tensors: list[Tensor]) -> bool:
        """Whether the call is the last one again, as in a warm-up, and so can add no evidence."""
        latest = self.latest
        return latest[:1] == (key,) and self.is_at_rest() and all(map(_equal, latest[1], tensors))

    def has_seen(self, kind: str, form: tuple) -> bool:
        return not self.options.check or repr((kind, form)) in self.tallies

    @torch.no_grad()
    def check(self, call: CheckedCall, key: tuple) -> None:
        """Adds this call to the evidence, unless that is complete, and updates `running`."""
        with self.lock:
            self._follow_weights()
            rows, size = _rows_of(call.inputs, self.options.batch_dim)
            tallies = self.tallies.setdefault(repr((call.kind, form_of(call.inputs))), [])
            tally = next((t for t in tallies if t.size / 2 <= size <= 2 * t.size), _Tally(size))
            if not (tally.is_settled or rows <= tally.rows):
                self._judge(call, tally, rows)
                tallies += [tally] * (not any(tally is known for known in tallies))
            if tally.is_settled:
                self.settled.add(key)
            else:
                self.latest = key, [tensor.clone() for tensor in all_tensors_in(call.inputs)]

    def _failures(self, settled_only: bool = False) -> list[Verdict]:
        tallies = itertools.chain(*self.tallies.values())
        return [t.failure for t in tallies if t.failure and (t.is_settled or not settled_only)]

    def _judge(self, call: CheckedCall, tally: _Tally, rows: set[int]) -> None:
        is_settled = len(tally.rows | rows) >= SETTLING_ROWS
        if self.options.falls_back and (earlier := self._failures(settled_only=True)):
            verdict, is_settled = earlier[0], True
        else:
            try:
                verdict = self._measured(call, tally, rows, is_settled)
            except Refusal as refusal:
                if not self.options.falls_back:
                    raise
                verdict, is_settled = self._refused(refusal), True
        if not verdict.is_close and self.options.falls_back:
            verdict = self._with_sampling(call, verdict)
        elif not verdict.is_close and not (tally.failure or self._failures()):
            self.unsaid.append(f"{verdict} Leave out method= and rho=, or use vp.auto")
        tally.rows |= rows
        tally.is_settled, tally.failure = is_settled, None if verdict.is_close else verdict
        self.adopt(
            max([verdict, *self._failures()], key=lambda v: (not v.is_close, v.samples or 0))
        )

    def adopt(self, verdict: Verdict | None) -> None:
        self.verdict, running = verdict, self.options
        if verdict is not None and verdict.samples is not None:
            seed = running.seed or 0  # so that a deterministic program stays so
            running = dataclasses.replace(
                running, method="sampling", samples=verdict.samples, seed=seed, bfloat16=False
            )
        self.running = running

    def _measured(
        self, call: CheckedCall, tally: _Tally, rows: set[int], is_settled: bool
    ) -> Verdict:
        """Doubles the draws while the verdict is in doubt."""
        seed = _KEY + len(tally.rows)
        seeded = dataclasses.replace(self.options, seed=self.options.seed or 0)
        outputs, draws = call.estimate(seeded), _FIRST_DRAWS
        earlier = tally.evidence if len(tally.evidence) == len(outputs) else [[] for _ in outputs]
        most = _MOST_DRAWS if is_settled else _MOST_PROVISIONAL_DRAWS
        for halves in call.halves(seed):
            if [y.shape for y in outputs] != [half.moments[0].shape for half in halves]:
                raise ValueError("the model's outputs have other shapes in training")
            # A batch of equal rows, such as a warm-up on zeros, weighs as one row.
            kept = slice(None if len(rows) >= SETTLING_ROWS else 8 * len(rows))
            found = [row_errors(y, half)[kept] for y, half in zip(outputs, halves, strict=True)]
            evidence = [[*old, new] for old, new in zip(earlier, found, strict=True)]
            if draws >= most or self._is_clear(evidence, draws):
                break
            draws *= 2
        tally.evidence, errors, method = evidence, worst(evidence), self.options.method
        numbers = errors.std_error, errors.mean_error, errors.error() <= self.limit, self.limit
        return Verdict(method, method, *numbers, len(tally.rows | rows))

    def _is_clear(self, evidence: list[list[Tensor]], draws: int) -> bool:
        found: Agreement = worst(evidence)
        if found.error() <= self.limit:
            return worst(evidence, _SURENESS).error(_SURENESS) <= _SURELY_CLOSE * self.limit
        # Few draws of a heavy-tailed output overstate a small error, but not a large one.
        least = _SURELY_FAR if draws >= _MOST_PROVISIONAL_DRAWS else 2.5
        return found.error(-_SURENESS) > least * self.limit

    def _refused(self, refusal: Refusal) -> Verdict:
        method = self.options.method
        return Verdict(method, method, None, None, False, self.limit, 0, str(refusal))

    @torch.no_grad()
    def fall_back(self, call: CheckedCall, refusal: Refusal) -> None:
        """Goes over to sampling, since the method has refused a call that was not checked."""
        with self.lock:
            verdict = self._with_sampling(call, self._refused(refusal))
            self.tallies.setdefault("refused", []).append(_Tally(0, True, failure=verdict))
            self.adopt(verdict)

    def _with_sampling(self, call: CheckedCall, verdict: Verdict) -> Verdict:
        """The verdict, with as many samples as this call needs."""
        seeds, aim = Generators(_KEY), min(_SAMPLING_ERROR, self.tolerance or _SAMPLING_ERROR)

        def sampler(count: int) -> list[Moments]:
            changes: Any = {"method": "sampling", "samples": count, "seed": seeds.key()}
            return call.estimate(dataclasses.replace(self.options, **changes, bfloat16=False))

        least = max(_LEAST_SAMPLES, self.options.samples, verdict.samples or 0)
        count, found = enough_samples(sampler, least, aim, lambda more: more <= _MOST_SAMPLES)
        if found.error() > self.limit:
            self.unsaid.append(
                f"even {count} samples leave an error of {found.error():.2f}. Outputs that seldom "
                "move, as after a ReLU or a saturated softmax, need very many: convert the model "
                "up to its logits"
            )
        return verdict._replace(method="sampling", samples=count)

    def saved(self) -> dict[str, Any]:
        """The verdict and what it rests on, as plain data. It is part of format 3."""
        is_current = versions_of(self.weights) == self.versions and not self.is_stale
        settled = {
            form: [[t.size, t.failure] for t in tallies if t.is_settled]
            for form, tallies in self.tallies.items()
        }
        return {
            "verdict": self.verdict,
            "tolerance": self.tolerance,
            "settled": settled if is_current else {},
        }

    @classmethod
    def loaded(cls, options: Options, saved: dict[str, Any]) -> "SpotCheck":
        check = cls(options, saved["tolerance"])
        for form, tallies in saved["settled"].items():
            for size, failure in tallies:
                tally = _Tally(size, True, failure=failure and Verdict(*failure))
                check.tallies.setdefault(form, []).append(tally)
        check.adopt(saved["verdict"] and Verdict(*saved["verdict"]))
        return check
