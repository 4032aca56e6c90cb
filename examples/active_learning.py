"""Active learning: label the digits of a pool that the model's samples disagree on most."""

import matplotlib.pyplot as plt
import torch
import torch.nn.functional as F
from _shared import digits, options, save, train
from torch import nn
from torch.utils.data import DataLoader

import vpkernels as vp

args = options(__doc__, "active_learning")
images, labels = digits()
pool = DataLoader(images[:1300], batch_size=256)
figure, axis = plt.subplots(figsize=(6, 4), layout="constrained")

for strategy in ("mutual information", "random"):
    labelled, curve = torch.arange(20), {}
    for _ in range(2 if args.quick else 12):
        net = nn.Sequential(
            nn.Flatten(), nn.Linear(64, 128), nn.ReLU(), nn.Dropout(), nn.Linear(128, 10)
        )
        train(net, F.cross_entropy, images[labelled], labels[labelled], 3 if args.quick else 400)
        curve[len(labelled)] = (net(images[1300:]).argmax(1) == labels[1300:]).float().mean()
        # One dropout before the last layer: one pass is exact, and needs no calibration.
        scores = vp.score_pool(vp.convert(net), pool, progress=False)
        scores = torch.rand_like(scores) if strategy == "random" else scores
        labelled = torch.cat([labelled, scores.index_fill(0, labelled, -1).topk(10).indices])
    axis.plot(list(curve), list(curve.values()), "o-", label=strategy)

axis.set(xlabel="labelled images", ylabel="test accuracy")
axis.legend()
save(figure, args)
