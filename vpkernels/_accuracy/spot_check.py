"""The spot check, which decides when to compare a model with MC dropout, and acts on the result.

It keeps three rules. A verdict belongs to one computation, known by its values. Evidence expires.
Only evidence counts.
"""

import dataclasses
import itertools
import math
import threading
import zlib
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from .._compat import outside_transforms
from .._methods import method_entry
from .._moments import Moments
from .._reference import Inputs
from .._rules import Options, Refusal
from .calls import CheckedCall, different_rows, identity_of
from .drift import Baseline, Drift, Sign
from .fingerprint import Fingerprint
from .full_check import LIMIT, measured, needed_samples, verdict_on
from .measure import Evidence
from .targets import Target
from .verdict import Verdict

SETTLING_ROWS = 8
_DRAWS_EVERY = 48  # calls; with 16 more while there is doubt, a drift is found within 64
# Full checks of new computations, outside training and in it, and how they are earned back.
_CREDIT, _CALLS_PER_CREDIT = {False: 12.0, True: 4.0}, 8
_AT_REST = {False: 2, True: 64}  # calls of one computation; training may add up that many gradients
_REMEMBERED = 128  # computations
_SAMPLING_ERROR = 0.2
_KEY = 0x5B07  # of the draws: the same program gets the same verdict


@dataclasses.dataclass
class _Record:
    """What is known about one computation on the present weights."""

    drift: Drift
    calls: int = 0
    rows: set[int] = dataclasses.field(default_factory=set)  # hashes of those that were evidence
    evidence: list[list[Evidence]] = dataclasses.field(default_factory=list)  # by output
    is_checked: bool = False  # on rows that were evidence
    sizes: tuple[float, float] = (math.inf, 0.0)  # the least and most values in a row so far


class SpotCheck:
    """Decides which method a converted model runs, and keeps the evidence for that.

    `options` are those that the user gave, and `running` those that calls use now.
    """

    fingerprint: Fingerprint

    def __init__(self, options: Options, tolerance: float | None = None) -> None:
        """`tolerance` is that of `vp.auto`, if it chose these options."""
        self.options, self.running, self.tolerance = options, options, tolerance
        self.limit = max(LIMIT, 2 * (tolerance or 0))
        self.verdict: Verdict | None = None
        self.unsaid: list[str] = []  # warnings that the model has yet to give
        self.lock = threading.RLock()
        self._records: dict[Hashable, _Record] = {}
        self._stored: dict[str, Baseline | None] = {}  # a loaded state's records, by their text
        self._stored_for: Any = None  # the weights and noise rates that those are for
        self._drifts: dict[Target, Drift] = {}  # for computations that have had no full check
        self._modules: set[str] = set()  # all that have run in a full check
        self._checked_values: np.ndarray | None = None  # of the weights, at the last full check
        self._credit = dict(_CREDIT)
        self._calls_at_rest = _AT_REST[True]  # since the weights last changed
        self._calls_to_draws, self._seeds = _DRAWS_EVERY, itertools.count(_KEY)
        self._loop_has_agreed = False

    # The weights

    def watch(self, net: nn.Module, traits: Mapping[str, Any], has_changed: bool) -> None:
        """Follows this model's tensors. `has_changed`: something else of it has changed."""
        with outside_transforms():  # an export may be the first to find a new calibration
            before, self.fingerprint = getattr(self, "fingerprint", None), Fingerprint(net)
        self._traits = zlib.crc32(repr(sorted(traits.items())).encode())
        now = self.fingerprint
        is_same = before is None or (
            before.dtypes == now.dtypes and before.values.tobytes() == now.values.tobytes()
        )
        if has_changed or not is_same:
            self._records, self._checked_values = {}, None

    def _weights(self) -> list:
        return [self._traits, *self.fingerprint.digest()]

    def _record_of(self, key: Hashable, target: Target) -> _Record:
        if self.fingerprint.has_changed():
            self._records, self._calls_at_rest = {}, 0
        record = self._records.get(key)
        if record is None:
            record = self._records[key] = _Record(self._drifts.setdefault(target, Drift()))
            if len(self._records) > _REMEMBERED:
                del self._records[next(iter(self._records))]
            if self._stored and self._stored_for != self._weights():
                self._stored = {}
            if self._stored and repr(key) in self._stored:
                record.is_checked, record.drift = True, Drift(self._stored[repr(key)])
                record.rows = set(range(SETTLING_ROWS))
        return record

    def rests_on_nothing(self) -> bool:
        """Whether a method that can be far off has passed only on rows that are no evidence."""
        is_empty = self.verdict is not None and self.verdict.is_close and not self.verdict.rows
        return is_empty and not method_entry(self.running.method).draws

    def has_evidence_on(self, target: Target, inputs: Inputs) -> bool:
        with self.lock:
            return self._record_of((target, identity_of(inputs)), target).is_checked

    # When to check

    def after(
        self, call: CheckedCall, ours: Callable[[], list[Moments]], modules: set[str]
    ) -> None:
        """Takes note of a call that has given `ours` and has run these modules."""
        with self.lock:
            record = self._record_of((call.target, identity_of(call.inputs)), call.target)
            record.calls, self._calls_at_rest = record.calls + 1, self._calls_at_rest + 1
            if self._needs_a_full_check(record, modules):
                self._check(call, record, modules)
            elif self._needs_draws(record, call.inputs):
                with torch.no_grad():
                    record.drift.add(ours(), call.two_draws(next(self._seeds)))
                sign = record.drift.sign()
                self._calls_to_draws = 1 if sign is Sign.DOUBT else _DRAWS_EVERY
                if sign is Sign.ALARM:
                    record.evidence, record.rows = [], set()
                    self._check(call, record, modules)

    def _needs_a_full_check(self, record: _Record, modules: set[str]) -> bool:
        """What changes in nearly every call runs out of credit, until it comes to rest."""
        is_training = torch.is_grad_enabled() and self._calls_at_rest < _AT_REST[True]
        if self._modules and not modules <= self._modules:
            return True
        if record.is_checked:
            if not is_training and self._credit != _CREDIT:
                for kind, left in self._credit.items():
                    self._credit[kind] = min(left + 1 / _CALLS_PER_CREDIT, _CREDIT[kind])
            return False
        if self._credit[is_training] >= 1:
            self._credit[is_training] -= 1
            return True
        if self._checked_values is None or self.fingerprint.is_far_from(self._checked_values):
            return True
        is_doubled = record.calls & (record.calls - 1) == 0
        return record.calls >= _AT_REST[is_training] and is_doubled

    def is_due_after_a_step(self, steps: int) -> bool:
        """For a model that is called only as a graph: after 1, 2, 4, … steps, and a far move."""
        with self.lock:
            if self.fingerprint.has_changed():
                self._records = {}
            is_doubled, checked = steps & (steps - 1) == 0, self._checked_values
            return is_doubled or checked is None or self.fingerprint.is_far_from(checked)

    def _needs_draws(self, record: _Record, inputs: Inputs) -> bool:
        """Now and then; also while few rows have been seen, and for rows of a new size."""
        if method_entry(self.running.method).draws:  # samples cannot go stale
            return False
        self._calls_to_draws -= 1
        if not record.is_checked:
            return self._calls_to_draws <= 0
        (least, most), size = record.sizes, self._row_size(inputs)
        if not least / 2 <= size <= 2 * most:
            record.sizes = min(least, size), max(most, size)
            return most > 0 or self._calls_to_draws <= 0
        has_few_rows = len(record.rows) < SETTLING_ROWS and record.calls <= 2 * SETTLING_ROWS
        return self._calls_to_draws <= 0 or has_few_rows

    def _row_size(self, inputs: Inputs) -> float:
        for x in (*inputs[0], *inputs[1].values()):
            if isinstance(x, Tensor | Moments) and len(shape := x.shape) > self.options.batch_dim:
                return shape.numel() / max(shape[self.options.batch_dim], 1)
        return 1.0

    # The full check

    def check_now(self, call: CheckedCall, modules: set[str]) -> None:
        """Runs the full check, and pools its evidence with that of earlier calls."""
        with self.lock:
            key = call.target, identity_of(call.inputs)
            self._check(call, self._record_of(key, call.target), modules)

    @torch.no_grad()
    def _check(self, call: CheckedCall, record: _Record, modules: set[str]) -> None:
        rows = different_rows(call.inputs, self.options.batch_dim)
        if not modules <= self._modules:  # other rows' evidence would hide that on these modules
            record.evidence, record.rows = [], set()
        self._modules |= modules
        self._checked_values, self._calls_to_draws = self.fingerprint.values, _DRAWS_EVERY
        if self.verdict is not None and self.verdict.samples is not None:
            record.is_checked, record.rows = bool(rows), record.rows | rows
            return self._go_over_to_sampling(call, self.verdict)
        seed = next(self._seeds)
        ours = call.estimate(dataclasses.replace(self.options, seed=self.options.seed or 0))
        draws = call.halves(seed, by_the_loop=not self._loop_has_agreed)
        evidence = measured(ours, draws, record.evidence, self.limit)
        has_rows = any(len(by_call[-1].rows) for by_call in evidence)
        is_certain = all(bool((y.var == 0).all()) for y in ours)
        if rows and (has_rows or is_certain):
            record.evidence = [by_call[-SETTLING_ROWS:] for by_call in evidence]
            record.is_checked, record.rows = True, record.rows | rows
            size = self._row_size(call.inputs)
            record.sizes = min(record.sizes[0], size), max(record.sizes[1], size)
        verdict = verdict_on(self.options.method, evidence, self.limit, len(record.rows))
        if verdict.is_close:
            self._loop_has_agreed |= record.is_checked
            if self.verdict is None or record.is_checked or not self.verdict.rows:
                self.adopt(verdict)
        elif self.options.falls_back:
            return self._go_over_to_sampling(call, verdict)
        else:
            if self.verdict is None or self.verdict.is_close:
                self.unsaid.append(f"{verdict} Leave out method= and rho=, or use vp.auto")
            self.adopt(verdict)
        if record.is_checked and not method_entry(self.options.method).draws:
            record.drift = self._drifts[call.target] = self._baseline(call, ours)
        return None

    def _baseline(self, call: CheckedCall, ours: list[Moments]) -> Drift:
        """What two draws at a time show now, from enough of them to be sure."""
        drift, values = Drift(), min([y.var.numel() for y in ours], default=1)
        for _ in range(min(max(512 // max(values, 1), 2), 16)):
            drift.add(ours, call.two_draws(next(self._seeds)))
        drift.rest_on_the_pool()
        return drift

    # Acting on it

    def adopt(self, verdict: Verdict | None) -> None:
        self.verdict, running = verdict, self.options
        if verdict is not None and verdict.samples is not None:
            seed = running.seed or 0  # so that a deterministic program stays so
            running = dataclasses.replace(
                running, method="sampling", samples=verdict.samples, seed=seed, bfloat16=False
            )
        self.running = running

    @torch.no_grad()
    def fall_back(self, call: CheckedCall, refusal: Refusal) -> None:
        """Goes over to sampling, since the method has refused this call."""
        method = self.options.method
        verdict = Verdict(method, method, None, None, False, self.limit, 0, str(refusal))
        with self.lock:
            self._go_over_to_sampling(call, verdict)
            record = self._record_of((call.target, identity_of(call.inputs)), call.target)
            record.is_checked = bool(different_rows(call.inputs, self.options.batch_dim))

    def _go_over_to_sampling(self, call: CheckedCall, verdict: Verdict) -> None:
        """With as many samples as this call needs, and never fewer than before."""
        aim = min(_SAMPLING_ERROR, self.tolerance or _SAMPLING_ERROR)
        least = max(self.running.samples, verdict.samples or 0)
        count, error = needed_samples(call, self.options, least, aim, _KEY)
        if error > self.limit and count != verdict.samples:
            self.unsaid.append(
                f"even {count} samples leave an error of {error:.2f}. Outputs that seldom move, as "
                "after a ReLU or a saturated softmax, need very many: convert the model up to its "
                "logits"
            )
        if count != verdict.samples:
            self.adopt(verdict._replace(method="sampling", samples=count))

    # Storage

    def saved(self) -> dict[str, Any]:
        """The verdict and what it rests on, as plain data. It is part of format 4."""
        with self.lock:
            if self.fingerprint.has_changed():
                self._records = {}
            weights = self._weights()
            checked = dict(self._stored) if self._stored_for == weights else {}
            checked |= {repr(k): r.drift.baseline for k, r in self._records.items() if r.is_checked}
        evidence = {"weights": weights, "checked": checked, "modules": sorted(self._modules)}
        return {"verdict": self.verdict, "tolerance": self.tolerance, **evidence}

    @classmethod
    def loaded(cls, options: Options, saved: dict[str, Any]) -> "SpotCheck":
        """A verdict of format 3 does not say which weights it is for, so it is measured again."""
        check = cls(options, saved["tolerance"])
        check.adopt(saved["verdict"] and Verdict(*saved["verdict"]))
        check.rest_on(saved.get("weights"), saved.get("checked", {}), saved.get("modules", []))
        return check

    def rest_on(self, weights: Any, checked: Mapping[str, Any], modules: Iterable[str]) -> None:
        """Takes stored evidence, which holds while the model has the `weights` that it names."""
        self._stored_for, self._stored, self._modules = weights, dict(checked), set(modules)
        self._calls_to_draws = 1  # the inputs may have drifted since
