"""Stratified against independent masks, on three trained models."""

import sys
from functools import partial
from pathlib import Path

import torch

import vpkernels as vp

sys.path.append(str(Path(__file__).parent.parent / "experiments"))
from common import start, std_error
from tasks import chosen, reference, task_options

REPEATS = 40
args = start(task_options(__doc__))
for title, task in chosen(args, ["MLP", "small CNN", "CNN with Dropout2d"]):
    x, truth = task.test[:64], reference(args, title, task).rearrange(lambda t: t[:64])
    models = {
        "independent": partial(vp.monte_carlo, task.net, samples=10),
        "stratified": vp.convert(task.net, check=False, method="sampling", samples=10),
    }
    for name, model in models.items():
        runs = [model(x) for _ in range(REPEATS)]
        of_mean = (
            torch.stack([(y.mean - truth.mean) / truth.std for y in runs]).square().mean().sqrt()
        )
        of_std = sum(std_error(y, truth) for y in runs) / REPEATS
        print(f"{title:20} {name:12} mean error {of_mean:.3f}, std error {of_std:.3f}")
