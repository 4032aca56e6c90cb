"""A map of where a segmentation network is unsure: ink against paper, in noisy digits."""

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

batches = images[: 8 if args.quick else 400].split(8)
model = vp.auto(net, batches, tolerance=0.25, seconds=args.seconds)
print(model.report)
with torch.no_grad():
    result = model.classify(images[-5:], class_dim=1)

rows = {
    "input": images[-5:, 0],
    "probability of ink": result.probabilities[:, 1],
    "mutual information": result.mutual_information,
}
figure, grid = plt.subplots(3, 5, figsize=(9, 5.4), layout="constrained")
for axes, (title, maps) in zip(grid, rows.items(), strict=True):
    for axis, values in zip(axes, maps, strict=True):
        axis.imshow(values, cmap="magma" if "information" in title else "gray")
        axis.set(xticks=[], yticks=[])
    axes[0].set_ylabel(title)
save(figure, args)
