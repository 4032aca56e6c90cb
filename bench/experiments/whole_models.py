"""Time and peak memory of whole models, as multiples of the plain model's in the same runtime."""

import sys
import tempfile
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


def eager(task, model):
    return [partial(call, m, task.test) for m in (task.net, model)]


def in_onnx_runtime(task, model):
    import onnxruntime

    def session(module):
        with tempfile.TemporaryDirectory() as folder:
            torch.onnx.export(module, (task.test,), Path(folder, "m.onnx"), verbose=False)
            options = onnxruntime.SessionOptions()
            options.add_session_config_entry("session.intra_op.allow_spinning", "0")
            made = onnxruntime.InferenceSession(Path(folder, "m.onnx"), options)
        return partial(made.run, None, {made.get_inputs()[0].name: task.test.numpy()})

    return session(task.net), session(model)


def exported(task, model):
    programs = [torch.export.export(m, (task.test,)).module() for m in (task.net, model)]
    return [partial(program, task.test) for program in programs]


WORK = [
    ("EfficientNet-B0", "forward", 8, eager),
    ("U-Net", "forward", 48, eager),
    ("U-Net", "channel", 48, eager),
    ("U-Net", "site", 48, eager),
    ("MLP", "adjoint", 64, eager),
    ("LSTM, tied masks", "adjoint", 64, eager),
    ("LSTM forecaster", "adjoint", 64, eager),
    ("DistilBERT, SST-2", "adjoint", 16, eager),
    ("small CNN", "forward", 200, in_onnx_runtime),
    ("small CNN", "forward", 200, exported),
]


def compiled_passes(task, model):
    """The same formulas under torch.compile."""
    with vp.backend("reference"):
        plain, ours = eager(task, torch.compile(model, fullgraph=True, dynamic=False))
        ours()
        floor, time = seconds(plain, ours)
    return f"{time / floor:.1f}"


@torch.no_grad()
def main():
    options = task_options(__doc__)
    options.add_argument("--side", type=int, default=224, help="of EfficientNet's images")
    options.add_argument("--compiled", nargs="*", default=["U-Net"], help="also these, compiled")
    args, rows = start(options), []
    for name, how, batch, runtime in WORK:
        if not name.startswith(tuple(args.models or ["MLP" if args.quick else ""])):
            continue
        task = TASKS.get(name, efficientnet)(args)
        task = task if isinstance(task.test, dict) else task._replace(test=task.test[:batch])
        is_fitted = how in ("site", "channel")
        model = (
            calibrated(args, name, task, how)[0]
            if is_fitted
            else vp.convert(task.net, check=False, method=how, **task.options)
        )
        call(model, task.test)
        calls = runtime(task, model)
        with vp.propagate(task.net, False):
            plain, ours = seconds(*calls, laps=9)
            memory = (
                f"{peak_bytes(calls[1]) / peak_bytes(calls[0]):.1f}" if runtime is eager else ""
            )
        is_compiled = name in args.compiled and how == "forward" and runtime is eager
        method = f"per {how}" if is_fitted else how
        where = (
            ""
            if runtime is eager
            else ", " + runtime.__name__.replace("_", " ").replace("onnx r", "ONNX R")
        )
        compiled = compiled_passes(task, model) if is_compiled else ""
        rows.append(
            [f"{name}, batch {batch}", method + where, f"{ours / plain:.1f}", compiled, memory]
        )
        print(rows[-1], flush=True)
    report(args.out / "whole-models.md", ["model", "method", "time", "compiled", "memory"], rows)


if __name__ == "__main__":
    main()
