"""How often plain vp.convert and vp.auto break their promises, on fresh inputs.

The judge is a loop written here. Each model is trained once. Each seed has other test rows, other
draws and another order of the batches.
"""

import random
import warnings
from functools import partial

import torch
from common import cached, report, start, variance_floor
from tasks import HARD_TASKS, TASKS, call, task_options, with_noise
from torch.utils._pytree import tree_leaves, tree_map

import vpkernels as vp

LARGE = (
    "U-Net, 256 × 256",
    "SegResNet",
    "MiniLM embedding",
    "DistilBERT, SST-2",
    "BERT-base NER",
    "distilgpt2",
)
TOLERANCE = 0.1


def sampled_halves(task, batch, samples):
    """For each output, the mean and variance of two halves of a plain loop."""
    net = with_noise(task)
    select = task.options.get("outputs", lambda output: output)
    draws = [tree_leaves(select(call(net, batch))) for _ in range(samples)]
    return [
        [torch.var_mean(half, 0)[::-1] for half in torch.stack(output).chunk(2)]
        for output in zip(*draws, strict=True)
    ]


def error_of(output, truth, samples):
    """The larger of the two errors of the worst output, less the judge's own."""
    parts, errors = tree_leaves(output), []
    for mean, var, ((a, u), (b, v)) in zip(parts[::2], parts[1::2], truth, strict=True):
        true = (u + v) / 2
        floor = variance_floor(true)
        ours, whole, first, second = (t.clamp_min(floor).log() / 2 for t in (var, true, u, v))
        std = (ours - whole).square().mean() - (first - second).square().mean() / 4
        gap = ((mean - (a + b) / 2).square() / true.clamp_min(floor)).mean() - 1 / samples
        errors += [std.item(), gap.item()]
    return max(*errors, 0.0) ** 0.5


def some_rows(batch, seed, count):
    """A graph cannot be cut, so it stays whole."""
    if batch is None or (isinstance(batch, dict) and "edge_index" in batch):
        return batch
    rows = len(tree_leaves(batch)[0])
    chosen = torch.randperm(rows, generator=torch.Generator().manual_seed(seed))[:count]
    return tree_map(lambda t: t[chosen], batch)


def unfamiliar(task, test, seed, count):
    """Inputs scaled by 3, noise, and another data set. A text can only have its tokens mixed."""

    def numbers(change):
        return tree_map(lambda t: change(t) if t.is_floating_point() else t, test)

    if not any(t.is_floating_point() for t in tree_leaves(test)):
        ids = test["input_ids"]
        return [{**test, "input_ids": ids.gather(0, torch.rand(ids.shape).argsort(0))}]
    batches = [
        numbers(lambda t: 3 * t),
        numbers(lambda t: t.mean() + t.std() * torch.randn_like(t)),
    ]
    return batches + [some_rows(task.unfamiliar, seed, count)] * (task.unfamiliar is not None)


def measured(args, task, seed):
    torch.manual_seed(seed)
    is_costly = task.samples < 1000
    count, samples = 16 if is_costly else 48, 8 if args.quick else 300 if is_costly else 600
    test, batches = some_rows(task.test, seed, count), list(task.batches)
    random.Random(seed).shuffle(batches)
    truth = sampled_halves(task, test, samples)
    default = vp.convert(task.net, **task.options)
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        found = {"default": error_of(call(default, test), truth, samples), "method": default.method}
    found["told"] = any("leave an error" in str(warning.message) for warning in said)
    try:
        forward = vp.convert(task.net, method="forward", check=False, **task.options)
        found["forward"] = error_of(call(forward, test), truth, samples)
    except vp.Refusal:
        found["forward"] = float("inf")
    options = {"seconds": 1 if args.quick else args.seconds, "seed": seed, "progress": False}
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        model = vp.auto(task.net, batches, tolerance=TOLERANCE, **options, **task.options)
    found |= {"choice": model.report.chosen.name}
    found |= {"warned": any("leave an error" in str(warning.message) for warning in said)}
    found["auto"] = error_of(call(model, test), truth, samples)
    found["elsewhere"] = max(
        error_of(call(model, batch), sampled_halves(task, batch, samples // 2), samples // 2)
        for batch in unfamiliar(task, test, seed, count)
    )
    return found


def share(runs, is_broken):
    return f"{sum(map(is_broken, runs))} of {len(runs)}"


@torch.no_grad()
def main():
    options = task_options(__doc__)
    options.add_argument("--seeds", type=int, default=3)
    options.set_defaults(seconds=240)
    args, rows, runs = start(options), [], []
    every = {name: make for name, make in (TASKS | HARD_TASKS).items() if name not in LARGE}
    for name in args.models or (["MLP"] if args.quick else every):
        task = (TASKS | HARD_TASKS)[name](args)
        task = task._replace(batches=task.batches[:1]) if args.quick else task
        own = [
            cached(args.out / f"promises-{name}-{seed}.pt", partial(measured, args, task, seed))
            for seed in range(1 if args.quick else args.seeds)
        ]
        runs += own
        worst = [max(run[key] for run in own) for key in ("default", "auto", "elsewhere")]
        names = [
            "; ".join(sorted({run[key].split(", ")[-1] for run in own}))
            for key in ("method", "choice")
        ]
        rows.append([name, names[0], worst[0], names[1], *worst[1:]])
        print(name, own, flush=True)
    header = ["model", "default", "its error", "auto", "its error", "on unfamiliar inputs"]
    report(args.out / "promises-by-model.md", header, rows)
    close = [run for run in runs if run["forward"] <= 0.15]
    promises = [
        ["plain `vp.convert` is within 0.3", share(runs, lambda r: r["default"] > 0.3)],
        ["or it warns that it is not", share(runs, lambda r: r["default"] > 0.3 and not r["told"])],
        ["it is within 0.45", share(runs, lambda r: r["default"] > 0.45)],
        [
            "it keeps a forward method that is within 0.15",
            share(close, lambda r: r["method"] != "forward"),
        ],
        [
            "`auto` is within 1.2 times its tolerance",
            share(runs, lambda r: r["auto"] > 1.2 * TOLERANCE),
        ],
        [
            "or it warns that it is not",
            share(runs, lambda r: r["auto"] > 1.2 * TOLERANCE and not r["warned"]),
        ],
        [
            "it is within 2.4 times on unfamiliar inputs",
            share(runs, lambda r: r["elsewhere"] > 2.4 * TOLERANCE),
        ],
    ]
    report(args.out / "promises.md", ["promise", "broken"], promises)


if __name__ == "__main__":
    main()
