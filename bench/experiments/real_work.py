"""What vp.auto chooses for trained models, how it does on fresh inputs, and what it gains."""

import math
import time
import warnings
from functools import partial

import torch
from common import cached, mean_error, report, seconds, start, std_error
from tasks import TASKS, call, chosen, reference, task_options

import vpkernels as vp
from vpkernels._evaluate.auto import Search
from vpkernels._evaluate.examples import read_examples

TOLERANCES = (0.1, 0.25)
MODELS = [name for name in TASKS if name not in ("CNN with Dropout2d", "LSTM, tied masks")]
MOST_TIMED = 32  # beyond this many samples the time is taken as proportional


def search(args, task):
    """As vp.auto, except that both tolerances share the reference and the calibrations."""
    began, budget = time.perf_counter(), 1 if args.quick else args.seconds
    examples = read_examples(task.batches, None, 64, False, args.seed)
    sampler = vp.convert(task.net, check=False, method="sampling", seed=args.seed, **task.options)
    torch.manual_seed(args.seed + 1)
    found, states = Search(sampler, examples, TOLERANCES[0], budget, True), {}
    for tolerance in TOLERANCES:
        state = found.choose(tolerance).state_dict()
        own = {key: value for key, value in state.items() if not key.startswith("net.")}
        states[tolerance] = own, time.perf_counter() - began
    return states


def error_of(ours, truth, samples):
    """The larger of the two errors, less what Gaussian samples would leave in the reference."""
    std = std_error(ours, truth) ** 2 - 0.5 / samples
    return max(std, mean_error(ours, truth) ** 2 - 1 / samples, 0.0) ** 0.5


def sampling_curve(args, task, truth):
    counts = (4, 8) if args.quick else (4, 16, 64)
    samplers = [
        vp.convert(task.net, check=False, method="sampling", samples=n, seed=1, **task.options)
        for n in counts
    ]
    errors = [error_of(call(sampler, task.test), truth, task.samples) for sampler in samplers]
    return list(zip(counts, errors, strict=True))


def samples_for(error, curve):
    """From the nearest measured point, as 1 / √samples. No reference resolves less than 0.03."""
    error = max(error, 0.03)
    count, measured = min(curve, key=lambda point: abs(math.log(max(point[1], 1e-3) / error)))
    return max(round(count * (measured / error) ** 2), 2)


def rows_of(args, name, task):
    truth, stem = reference(args, name, task), f"{name}-seed{args.seed}.pt"
    states = cached(args.out / f"auto-{stem}", partial(search, args, task))
    curve = cached(args.out / f"curve-{stem}", partial(sampling_curve, args, task, truth))
    for tolerance, (state, took) in states.items():
        model = vp.convert(task.net, method="forward", check=False, **task.options)
        model.load_state_dict(state, strict=False)
        print(f"\n{name}, after {took:.0f} s. {model.report}", flush=True)
        if args.search_only:
            continue
        error = error_of(call(model, task.test), truth, task.samples)
        is_sampled = model.method == "sampling"
        count = model.samples if is_sampled else samples_for(error, curve)
        timed = min(count, MOST_TIMED)
        sampler = vp.convert(
            task.net, check=False, method="sampling", samples=timed, **task.options
        )
        calls = [
            partial(call, m, task.test) for m in (task.net, sampler, *[model] * (not is_sampled))
        ]
        with vp.propagate(task.net, False):
            plain, sampled, *own = seconds(*calls, laps=5)
        sampled *= count / timed
        ours = own[0] if own else sampled
        what = model.report.chosen.name.replace("forward, calibrated ", "")
        yield [
            name,
            f"{tolerance:g}",
            what,
            error,
            f"{ours / plain:.1f}",
            count,
            f"{sampled / ours:.1f}×",
        ]


@torch.no_grad()
def main():
    options = task_options(__doc__)
    options.set_defaults(seconds=240)
    options.add_argument("--search-only", action="store_true", help="leave the timings for later")
    args = start(options)
    warnings.simplefilter("ignore", UserWarning)
    rows = [row for name, task in chosen(args, MODELS) for row in rows_of(args, name, task)]
    header = ["model", "tolerance", "choice", "error", "passes", "equal samples", "speed-up"]
    report(args.out / "real-work.md", header, rows)


if __name__ == "__main__":
    main()
