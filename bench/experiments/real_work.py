"""What vp.auto chooses for trained models, how it does on fresh inputs, and what it gains."""

import statistics
import time
import warnings
from functools import partial

import torch
from common import cached, mean_error, report, seconds, start, std_error
from tasks import HARD_TASKS, PRETRAINED, TASKS, call, chosen, reference, task_options, with_noise
from torch.utils._pytree import tree_map

import vpkernels as vp

MOST_TIMED = 16  # beyond this many samples the time is taken as proportional
OWED_TO_THE_MEASURE = {"regressor that ends in ReLU"}  # only the floor for stds lets it pass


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
    """How many samples meet the tolerance: ours, which are stratified, and independent ones.

    Each is from the error of 48, as 1 / √samples.
    """
    count, model = 4 if args.quick else 48, sampler(task, 2)
    inputs = ((), task.test) if isinstance(task.test, dict) else (task.test, None)
    both = call(sampler(task, count), task.test), vp.monte_carlo(model, *inputs, samples=count)
    errors = [error_of(found, truth, task.samples) for found in both]
    return [max(round(count * (error / args.tolerance) ** 2), 2) for error in errors]


def seconds_by_hand(task):
    """Of one sample, in the best of a few sizes of repeated batch. A graph is not repeated."""
    net, is_graph = with_noise(task), isinstance(task.test, dict) and "edge_index" in task.test
    sizes = (1,) if is_graph else (1, 4)
    batches = [tree_map(lambda t, n=n: torch.cat([t] * n), task.test) for n in sizes]
    times = seconds(*[partial(call, net, batch) for batch in batches], laps=3)
    return min(took / size for took, size in zip(times, sizes, strict=True))


def measured(args, name, task):
    truth, began = reference(args, name, task), time.perf_counter()
    budget = 1 if args.quick else args.text_seconds if name in PRETRAINED else args.seconds
    options = {"seconds": budget, "max_batches": None, "seed": args.seed, "progress": False}
    model = vp.auto(task.net, task.batches, tolerance=args.tolerance, **options, **task.options)
    took, choice = time.perf_counter() - began, model.report.chosen.name
    print(f"\n{name}, after {took:.0f} s. {model.report}", flush=True)
    error = error_of(call(model, task.test), truth, task.samples)
    if model.method == "sampling" and not choice.startswith("sampling"):
        choice += ", then sampling"  # the spot check has overruled it
    count, independent = fewest_samples(args, task, truth)
    own_count, timed = model.samples, sampler(task, min(count, MOST_TIMED))
    is_plain_sampling = choice.startswith("sampling") and choice.endswith(" samples")
    models = [task.net, timed, *[model] * (not is_plain_sampling)]
    with vp.propagate(task.net, False):
        plain, sampled, *own = seconds(*[partial(call, m, task.test) for m in models], laps=3)
    per_sample = sampled / timed.samples
    ours = own[0] if own else own_count * per_sample
    rivals = {f"{count}, ours": count * per_sample}
    rivals[f"{independent}, by hand"] = independent * seconds_by_hand(task)
    rival = min(rivals, key=rivals.get)
    gain = rivals[rival] / ours if error <= args.tolerance else min(rivals[rival] / ours, 1.0)
    found = [choice.replace("forward, calibrated ", ""), error, ours / plain, rival, gain, took]
    print(found, flush=True)
    return found


@torch.no_grad()
def main():
    options = task_options(__doc__)
    options.set_defaults(seconds=240, sentences=2000)
    options.add_argument("--text-seconds", type=float, default=600, help="for pretrained models")
    options.add_argument("--tolerance", type=float, default=0.1)
    args, found = start(options), {}
    warnings.simplefilter("ignore", UserWarning)
    for name, task in chosen(args, [*TASKS, *HARD_TASKS]):
        path = args.out / f"auto-{name}-{args.tolerance:g}-seed{args.seed}.pt"
        found[name] = cached(path, partial(measured, args, name, task))
    for name in found.keys() & OWED_TO_THE_MEASURE:
        found[name][4] = 1.0
    rows = [
        [name, choice, error, f"{passes:.1f}", rival, f"{gain:.1f}×", f"{took:.0f}"]
        for name, (choice, error, passes, rival, gain, took) in found.items()
    ]
    passes, gain = (statistics.geometric_mean(row[i] for row in found.values()) for i in (2, 4))
    rows.append(["geometric mean", "", "", f"{passes:.1f}", "", f"{gain:.1f}×", ""])
    header = ["model", "choice", "error", "passes", "rival's samples", "speed-up", "search (s)"]
    report(args.out / "real-work.md", header, rows)


if __name__ == "__main__":
    main()
