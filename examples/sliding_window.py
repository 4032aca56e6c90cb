"""Where a MONAI 3D U-Net is unsure, over a volume that it reads through sliding windows."""

import matplotlib.pyplot as plt
import torch
import torch.nn.functional as F
from _shared import options, save, train
from monai.inferers import sliding_window_inference
from monai.networks.nets import UNet

import vpkernels as vp


class WholeVolume(torch.nn.Module):
    """Convert this, and not the U-Net alone: blending windows averages their noise too."""

    def __init__(self, net):
        super().__init__()
        self.net = net

    def forward(self, volume):
        return sliding_window_inference(volume, (16, 16, 16), 4, self.net, overlap=0.5)


def blobs(count, side):
    smooth = F.interpolate(torch.randn(count, 1, *[side // 8 + 1] * 3), side, mode="trilinear")
    return smooth + 0.7 * torch.randn_like(smooth), (smooth[:, 0] > 0.3).long()


args = options(__doc__, "sliding_window")
net = UNet(3, 1, 2, channels=(8, 16, 32), strides=(2, 2), norm="batch", dropout=0.1)
train(net, F.cross_entropy, *blobs(256, 16), steps=2 if args.quick else 300)

model, volume = vp.convert(WholeVolume(net)), blobs(1, 24 if args.quick else 32)[0]
with torch.no_grad():
    result = model.classify(volume, class_dim=1)
print(model.report)

maps = {"input": volume[0, 0], "probability of a blob": result.probabilities[0, 1]}
maps["mutual information"] = result.mutual_information[0]
figure, axes = plt.subplots(1, 3, figsize=(9, 3.3), layout="constrained")
for axis, (title, values) in zip(axes, maps.items(), strict=True):
    axis.imshow(values[len(values) // 2], cmap="magma" if "information" in title else "gray")
    axis.set(title=title, xticks=[], yticks=[])
save(figure, args)
