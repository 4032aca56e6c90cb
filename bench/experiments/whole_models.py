"""Time and peak memory of whole models, in eager mode, as multiples of the plain model's."""

import sys
from functools import partial
from pathlib import Path

import torch
from channels import calibrated
from common import report, seconds, start
from tasks import TASKS, Task, call, task_options

import vpkernels as vp

sys.path.append(str(Path(__file__).parent.parent))
from measure import peak_bytes


def efficientnet(args):
    """Random weights, so for speed only. Its batch norms are settled, or the signal would die."""
    from torchvision.models import efficientnet_b0

    net, x = efficientnet_b0(), torch.randn(8, 3, args.side, args.side)
    for layer in net.modules():
        layer.momentum = 1.0
    net(x)
    return Task(net.eval(), [], x)


WORK = [
    ("EfficientNet-B0", "forward", 8),
    ("U-Net", "forward", 48),
    ("U-Net", "channel", 48),
    ("U-Net", "site", 48),
    ("MLP", "adjoint", 64),
    ("DistilBERT, SST-2", "adjoint", 16),
]


@torch.no_grad()
def main():
    options = task_options(__doc__)
    options.add_argument("--side", type=int, default=224, help="of EfficientNet's images")
    args, rows = start(options), []
    for name, how, batch in WORK:
        if not name.startswith(tuple(args.models or ["MLP" if args.quick else ""])):
            continue
        task = TASKS.get(name, efficientnet)(args)
        task = task if isinstance(task.test, dict) else task._replace(test=task.test[:batch])
        if how in ("site", "channel"):
            method, model = f"per {how}", calibrated(args, name, task, how)[0]
        else:
            method, model = how, vp.convert(task.net, check=False, method=how, **task.options)
        call(model, task.test)
        calls = [partial(call, m, task.test) for m in (task.net, model)]
        with vp.propagate(task.net, False):
            plain, ours = seconds(*calls, laps=9)
            memory = peak_bytes(calls[1]) / peak_bytes(calls[0])
        rows.append([f"{name}, batch {batch}", method, f"{ours / plain:.1f}", f"{memory:.1f}"])
        print(rows[-1], flush=True)
    report(args.out / "whole-models.md", ["model", "method", "time", "memory"], rows)


if __name__ == "__main__":
    main()
