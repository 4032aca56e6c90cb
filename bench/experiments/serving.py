"""A converted model in each runtime, beside the plain model and samples batched by hand."""

import copy
import sys
import tempfile
from functools import partial
from pathlib import Path

import torch
import torch._inductor.config
from channels import calibrated
from common import cached, report, start
from tasks import TASKS, task_options
from torch import nn

import vpkernels as vp
from vpkernels._bench.timing import Race

sys.path.append(str(Path(__file__).parent.parent))


class HandBatched(nn.Module):
    """MC dropout as a user would write it, with the samples as more rows."""

    def __init__(self, net, samples):
        super().__init__()
        self.net, self.samples = copy.deepcopy(net).train(), samples
        for layer in self.net.modules():
            layer.training &= not isinstance(layer, nn.modules.batchnorm._BatchNorm)

    def forward(self, x):
        draws = self.net(x.repeat(self.samples, *[1] * (x.dim() - 1)))
        return torch.var_mean(getattr(draws, "logits", draws).unflatten(0, (self.samples, -1)), 0)


def eager(module, x):
    return partial(module, x)


def compiled(module, x):
    return partial(torch.compile(module, fullgraph=True, dynamic=False), x)


def aot_inductor(module, x):
    with tempfile.TemporaryDirectory() as folder:
        program, path = torch.export.export(vp.as_tuples(module), (x,)), f"{folder}/model.pt2"
        torch._inductor.aoti_compile_and_package(program, package_path=path)
        return partial(torch._inductor.aoti_load_package(path), x)


def onnx_runtime(module, x):
    import onnxruntime

    with tempfile.TemporaryDirectory() as folder:
        torch.onnx.export(module, (x,), Path(folder, "model.onnx"), verbose=False)
        options = onnxruntime.SessionOptions()
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        # Its optimiser would remove the hand-written dropout.
        session = onnxruntime.InferenceSession(
            Path(folder, "model.onnx"), options, disabled_optimizers=["EliminateDropout"]
        )
    return partial(session.run, None, {session.get_inputs()[0].name: x.numpy()})


RUNTIMES = {
    "eager": eager,
    "torch.compile": compiled,
    "AOTInductor": aot_inductor,
    "ONNX Runtime": onnx_runtime,
}
WORK = [  # model, batch, method, and how many of the runtimes
    ("small MLP", 1, "per channel", 4),
    ("small MLP", 1, "30 samples", 4),
    ("small CNN", 200, "forward", 4),
    ("U-Net", 48, "forward", 2),
    ("BERT-base NER", 16, "per channel", 2),
]


def model_and_worth(args, name, task, how, test):
    """The converted model, and how many independent samples have its std error."""
    if how == "30 samples":
        return vp.convert(task.net, method="sampling", check=False, **task.options), 30
    model = vp.convert(task.net, method="forward", check=False, **task.options)
    model = calibrated(args, name, task, "channel")[0] if how == "per channel" else model
    worth = vp.compare(model, test, samples=8 if args.quick else min(task.samples, 400), seed=0)
    return model, max(round(worth.equivalent_samples), 2)


def timed(net, model, worth, x, runtime):
    """The plain model's seconds, and ours and the hand-batched samples' as multiples of them."""
    count = worth if len(x) == 1 else 2
    modules = {"plain": net, "ours": model, "by hand": HandBatched(net, count)}
    race = Race({name: runtime(module, x) for name, module in modules.items()})
    draws = race.calls["by hand"]()[0]
    assert draws.max() > 0, "the runtime has removed the hand-written dropout"
    for _ in range(9):
        race.lap()
    plain, ours, by_hand = race.medians().values()
    return plain, ours / plain, by_hand / plain * worth / count


@torch.no_grad()
def main():
    args, rows = start(task_options(__doc__)), []
    for name, batch, how, runtimes in WORK:
        if not name.startswith(tuple(args.models or ["small MLP" if args.quick else ""])):
            continue
        task = TASKS[name](args)
        task = task._replace(batches=task.batches[:1]) if args.quick else task
        test = task.test["input_ids"] if isinstance(task.test, dict) else task.test
        model, worth = model_and_worth(args, name, task, how, test)
        model(x := test[:batch])
        for where, runtime in list(RUNTIMES.items())[: 1 if args.quick else runtimes]:
            with torch._inductor.config.patch(freezing=True):
                measure = partial(timed, task.net, model, worth, x, runtime)
                plain, *passes = cached(args.out / f"serving-{name}-{how}-{where}.pt", measure)
            times = f"{plain * 1e3:.3g}", f"{passes[0]:.1f}", worth, f"{passes[1]:.1f}"
            rows.append([f"{name}, batch {batch}", how, where, *times])
            print(rows[-1], flush=True)
    header = [
        "model",
        "method",
        "runtime",
        "plain (ms)",
        "ours",
        "samples of equal error",
        "by hand",
    ]
    report(args.out / "serving.md", header, rows)


if __name__ == "__main__":
    main()
