"""A figure of each method's accuracy against its time, beside the sampling method's curve."""

from functools import partial

import matplotlib.pyplot as plt
import torch
from channels import calibrated
from common import report, save_figure, seconds, start, std_error
from matplotlib.ticker import FormatStrFormatter, LogLocator, NullFormatter
from tasks import chosen, reference, task_options

import vpkernels as vp

COUNTS = [3, 10, 30, 100]


def points_of(args, task):
    model = vp.convert(task.net, method="points", samples=8, check=False)
    options = {"seconds": 0.5, "samples": 4} if args.quick else {"seconds": args.seconds}
    vp.calibrate(model, task.batches, seed=args.seed, **options)
    return model


def measure(args, name, task, axis):
    models = {
        n: vp.convert(task.net, check=False, method="sampling", samples=n, seed=1) for n in COUNTS
    }
    models["forward, ρ = 0"] = vp.convert(task.net, method="forward", check=False)
    models |= {f"per {per}": calibrated(args, name, task, per)[0] for per in ("site", "channel")}
    models["8 points"] = points_of(args, task)
    if name == "MLP":
        models["adjoint"] = vp.convert(task.net, check=False, method="adjoint")
    plain, *times = seconds(*[partial(f, task.test) for f in (task.net, *models.values())], laps=3)
    truth = reference(args, name, task)
    points = {
        method: (time / plain, std_error(model(task.test), truth))
        for (method, model), time in zip(models.items(), times, strict=True)
    }
    axis.loglog(*zip(*map(points.get, COUNTS), strict=True), "o-", color="grey", label="sampling")
    for count in COUNTS:
        axis.annotate(count, points[count], xytext=(5, 4), textcoords="offset points", color="grey")
    for method, marker in zip(list(points)[len(COUNTS) :], "sD*P^", strict=False):
        axis.loglog(*points[method], marker, markersize=9, label=method)
    for scale in (axis.xaxis, axis.yaxis):
        scale.set(major_locator=LogLocator(subs=(1, 2, 5)), minor_formatter=NullFormatter())
        scale.set_major_formatter(FormatStrFormatter("%g"))
    axis.set(title=name, xlabel="time in plain passes", ylabel="std error")
    return [[name, method, error, f"{time:.1f}"] for method, (time, error) in points.items()]


@torch.no_grad()
def main():
    args = start(task_options(__doc__))
    figure, axes = plt.subplots(1, 2, figsize=(10, 4), layout="constrained")
    panels = zip(chosen(args, ["MLP", "U-Net"]), axes, strict=False)
    rows = [row for (name, task), axis in panels for row in measure(args, name, task, axis)]
    axes[0].legend(loc="upper right", fontsize="small")
    save_figure(figure, args.out / "accuracy-time.png")
    report(args.out / "methods.md", ["model", "method or samples", "std error", "passes"], rows)


if __name__ == "__main__":
    main()
