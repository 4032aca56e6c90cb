"""Where a segmenter of noisy digits is unsure: the map of 8 sigma points, and of 100 samples."""

import matplotlib.pyplot as plt
import torch
import torch.nn.functional as F
from _shared import digits, options, save, train
from torch import nn

import vpkernels as vp

args = options(__doc__, "segmentation")
clean = F.interpolate(digits()[0], 24, mode="bilinear")
images, masks = clean + 0.3 * torch.randn_like(clean), (clean[:, 0] > 0.4).long()
net = nn.Sequential(
    *(nn.Conv2d(1, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU(), nn.Dropout2d(0.2)),
    *(nn.Conv2d(16, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU(), nn.Conv2d(16, 2, 1)),
)
train(net, F.cross_entropy, images[:1500], masks[:1500], 3 if args.quick else 300)

model = vp.convert(net, method="points", samples=8)
batches = images[: 40 if args.quick else 400].split(8)
vp.calibrate(model, batches, class_dim=1, seconds=args.seconds)
with torch.no_grad():
    result = model.classify(images[-5:])
    sampled = vp.convert(net, method="sampling", samples=100).classify(images[-5:])

rows = {
    "input": images[-5:, 0],
    "probability of ink": result.probabilities[:, 1],
    "BALD, 8 points": result.mutual_information,
    "BALD, 100 samples": sampled.mutual_information,
}
information = {"cmap": "magma", "vmin": 0, "vmax": sampled.mutual_information.max()}
figure, grid = plt.subplots(4, 5, figsize=(9, 7.2), layout="constrained")
for axes, (title, maps) in zip(grid, rows.items(), strict=True):
    for axis, values in zip(axes, maps, strict=True):
        axis.imshow(values, **(information if "BALD" in title else {"cmap": "gray"}))
        axis.set(xticks=[], yticks=[])
    axes[0].set_ylabel(title)
save(figure, args)
