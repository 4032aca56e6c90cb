"""`vpkernels bench`: checks the kernels, and times them beside torch and MC dropout."""

import dataclasses
import functools
import json
import math
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from tqdm import tqdm

from .._accuracy import Halves, agreement, evidence_from
from .._survey import describe_machine
from . import cases, checks
from .cases import Work
from .timing import Call, median_seconds, settle_the_allocator

_MOST_SAMPLES = 100  # an exact layer is worth any number
_REFERENCE_SAMPLES = 200  # in each of two halves
_LEGEND = f"""\
The last three columns are times over that of torch's own layer, which gives no variance.
"Plain torch" is our formulas without the kernels. "MC dropout" takes the samples that have our
error, batched by hand. That error is measured against {2 * _REFERENCE_SAMPLES} samples.
A "+" marks where more samples would be needed than were timed.
The MLP is trained; the layers have random weights."""


@dataclasses.dataclass
class Row:
    """One line of the table."""

    work: str
    error: float  # the larger of the std error and the mean error
    samples: int  # that have this error, up to _MOST_SAMPLES
    seconds: dict[str, float]

    def __str__(self) -> str:
        twin, *others = self.seconds.values()
        samples = f"{self.samples}{'+' if self.samples == _MOST_SAMPLES else ''}"
        ratios = "".join(f"{seconds / twin:13.1f}" for seconds in others)
        return f"{self.work:30}{self.error:6.3f}{samples:>9}{twin * 1e3:12.3g}{ratios}"


def _works(device: str, is_quick: bool) -> dict[str, Callable[[], Work]]:
    width, size, units = (256, 2**12, 32) if is_quick else (1024, 2**18, 128)
    batches = (1, 32) if is_quick else (1, 16, 256)
    net = functools.cache(partial(cases.trained_regressor, device, 30 if is_quick else 300))
    works: dict[str, Callable[[], Work]] = {}
    for rows in batches:
        works[f"linear, {rows} × {width} × {width}"] = partial(
            cases.linear, rows, width, 0.0, device
        )
    for name in checks.ACTIVATIONS[:: 3 if is_quick else 1]:
        works[f"{name}, {size:,} values"] = partial(cases.activation, name, size, device)
    works[f"LSTM 2 × {units}, 32 steps of 16"] = partial(
        cases.lstm, 32, 16, units, device, dropout=0.2
    )

    def mlp(rows: int) -> Work:
        return cases.model(net(), torch.randn(rows, 64, device=device))

    return works | {f"MLP, batch {rows}": partial(mlp, rows) for rows in batches}


def _measured(name: str, work: Work, laps: int) -> Row:
    halves = work.sampled(_REFERENCE_SAMPLES), work.sampled(_REFERENCE_SAMPLES)
    found = agreement([evidence_from(work.ours(), Halves(halves, (_REFERENCE_SAMPLES,) * 2))])
    # N samples have a mean error of 1 / √N. They must be no worse than we are on both counts.
    for_the_mean = 1 / max(found.mean_error**2, 1 / _MOST_SAMPLES)
    samples = min(max(math.ceil(min(found.equivalent_samples, for_the_mean)), 2), _MOST_SAMPLES)
    calls: dict[str, Call] = {
        "torch": work.twin,
        "ours": work.ours,
        "plain torch": work.formulas,
        "MC dropout": partial(work.sampled, samples),
    }
    return Row(name, found.error(), samples, median_seconds(calls, laps))


def _faults(device: str) -> list[str]:
    jobs = [(name, backend) for backend in checks.backends_on(device) for name in checks.KERNELS]
    shown = tqdm(jobs, "checking", leave=False)
    found = [checks.fault_of(name, backend, device) for name, backend in shown]
    faults = [fault for fault in found if fault is not None]
    if jobs:
        print(f"{len(jobs) - len(faults)} of {len(jobs)} kernels agree with the reference.")
    else:
        print(f"There are no kernels for {device}, so the reference is timed.")
    return faults


@torch.no_grad()
def run_bench(device: str, is_quick: bool, json_file: Path | None) -> list[str]:
    """Prints the table, and returns what is wrong with the kernels. Wrong ones are not timed."""
    torch.manual_seed(0)
    settle_the_allocator()
    machine = describe_machine(torch.device(device))
    print(*[f"{name}: {value}" for name, value in machine.items()], sep="\n")
    faults, rows = _faults(device), []
    if not faults:
        works = tqdm(_works(device, is_quick).items(), "timing", leave=False)
        rows = [_measured(name, build(), 1 if is_quick else 5) for name, build in works]
        columns = "".join(f"{name:>13}" for name in list(rows[0].seconds)[1:])
        print(f"\n{'':30}{'error':>6}{'samples':>9}{'torch (ms)':>12}{columns}", *rows, sep="\n")
        print(f"\n{_LEGEND}")
    if json_file is not None:
        record = {"machine": machine, "faults": faults, "rows": list(map(dataclasses.asdict, rows))}
        json_file.write_text(json.dumps(record, indent=1, ensure_ascii=False), "utf-8")
    return faults
