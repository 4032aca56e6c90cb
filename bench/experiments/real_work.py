"""What vp.auto chooses for trained models, how it does on fresh inputs, and what it gains."""

import statistics
import time
import warnings
from functools import partial

import torch
from common import cached, mean_error, report, seconds, start, std_error
from tasks import HARD_TASKS, TASKS, call, chosen, reference, task_options

import vpkernels as vp

MOST_TIMED = 16  # beyond this many samples the time is taken as proportional


def error_of(ours, truth, samples):
    """The worst output's larger error, less what Gaussian samples would leave in the reference."""
    if not isinstance(ours, vp.Moments):
        return max(error_of(*pair, samples) for pair in zip(ours, truth, strict=True))
    std = std_error(ours, truth) ** 2 - 0.5 / samples
    return max(std, mean_error(ours, truth) ** 2 - 1 / samples, 0.0) ** 0.5


def sampler(task, samples):
    options = {"method": "sampling", "check": False, "samples": samples, "seed": 1}
    return vp.convert(task.net, **options, **task.options)


def fewest_samples(args, task, truth):
    """How many full-precision samples meet the tolerance: from the error of 48, as 1 / √samples."""
    count = 4 if args.quick else 48
    error = error_of(call(sampler(task, count), task.test), truth, task.samples)
    return max(round(count * (error / args.tolerance) ** 2), 2)


def measured(args, name, task):
    truth, began = reference(args, name, task), time.perf_counter()
    options = {"seconds": 1 if args.quick else args.seconds, "seed": args.seed, "progress": False}
    model = vp.auto(task.net, task.batches, tolerance=args.tolerance, **options, **task.options)
    took, choice = time.perf_counter() - began, model.report.chosen.name
    print(f"\n{name}, after {took:.0f} s. {model.report}", flush=True)
    error = error_of(call(model, task.test), truth, task.samples)
    if model.method == "sampling" and not choice.startswith("sampling"):
        choice += ", then sampling"  # the spot check has overruled it
    count = fewest_samples(args, task, truth)
    own_count, timed = model.samples, sampler(task, min(count, MOST_TIMED))
    is_plain_sampling = choice.startswith("sampling") and choice.endswith(" samples")
    models = [task.net, timed, *[model] * (not is_plain_sampling)]
    with vp.propagate(task.net, False):
        plain, sampled, *own = seconds(*[partial(call, m, task.test) for m in models], laps=3)
    per_sample = sampled / timed.samples
    ours = own[0] if own else own_count * per_sample
    choice = choice.replace("forward, calibrated ", "")
    return [choice, error, ours / plain, count, count * per_sample / ours, took]


@torch.no_grad()
def main():
    options = task_options(__doc__)
    options.set_defaults(seconds=240)
    options.add_argument("--tolerance", type=float, default=0.1)
    args, found = start(options), {}
    warnings.simplefilter("ignore", UserWarning)
    for name, task in chosen(args, [*TASKS, *HARD_TASKS]):
        path = args.out / f"auto-{name}-{args.tolerance:g}-seed{args.seed}.pt"
        found[name] = cached(path, partial(measured, args, name, task))
    rows = [
        [name, choice, error, f"{passes:.1f}", count, f"{gain:.1f}×", f"{took:.0f}"]
        for name, (choice, error, passes, count, gain, took) in found.items()
    ]
    passes, gain = (statistics.geometric_mean(row[i] for row in found.values()) for i in (2, 4))
    rows.append(["geometric mean", "", "", f"{passes:.1f}", "", f"{gain:.1f}×", ""])
    header = ["model", "choice", "error", "passes", "fewest samples", "speed-up", "search (s)"]
    report(args.out / "real-work.md", header, rows)


if __name__ == "__main__":
    main()
