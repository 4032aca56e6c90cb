"""A calibrated model under torch.compile and in ONNX Runtime, beside the eager one."""

import tempfile
import timeit
from pathlib import Path

import matplotlib.pyplot as plt
import onnxruntime
import torch
import torch.nn.functional as F
from _shared import digits, options, save, train
from torch import nn

import vpkernels as vp

args = options(__doc__, "deployment")
images, labels = digits()
net = nn.Sequential(
    *(nn.Flatten(), nn.Linear(64, 128), nn.ReLU(), nn.Dropout(0.3)),
    *(nn.Linear(128, 128), nn.ReLU(), nn.Dropout(0.3), nn.Linear(128, 10)),
)
train(net, F.cross_entropy, images[:1500], labels[:1500], 3 if args.quick else 600)
model, x = vp.convert(net), images[-256:]
vp.calibrate(model, images[:1500].split(100), per="channel", seconds=args.seconds)

compiled = torch.compile(model, fullgraph=True, backend="eager" if args.quick else "inductor")
with tempfile.TemporaryDirectory() as folder:
    path = Path(folder, "model.onnx")
    torch.onnx.export(model, (x,), path, verbose=False)  # its outputs are the mean and the variance
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
feed = {session.get_inputs()[0].name: x.numpy()}

runs = {
    "eager": lambda: model(x).var,
    "torch.compile": lambda: compiled(x).var,
    "ONNX Runtime": lambda: torch.from_numpy(session.run(None, feed)[1]),
}
with torch.no_grad():
    for run in runs.values():
        # Some runtimes multiply variances in bfloat16, so they agree within 1%.
        torch.testing.assert_close(run(), model(x).var, rtol=1e-2, atol=1e-5)
    times = {name: 1e3 * min(timeit.repeat(run, number=1, repeat=20)) for name, run in runs.items()}

figure, axis = plt.subplots(figsize=(6, 2.6), layout="constrained")
axis.barh(list(times), list(times.values()))
axis.set(xlabel=f"ms for the mean and variance of {len(x)} images")
save(figure, args)
