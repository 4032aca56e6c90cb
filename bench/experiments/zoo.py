"""Unedited models: std error before and after calibration, and time in plain forward passes."""

import warnings
from functools import partial

import networks
import numpy as np
import timm
import torch
from common import cached, parser, report, seconds, start
from sklearn.datasets import load_sample_images
from torch import nn
from torchvision import models
from tqdm import tqdm

import vpkernels as vp

SIDE, BATCH = 64, 8


def photographs(count):
    """Random crops of scikit-learn's two sample photographs."""
    images = torch.tensor(np.stack(load_sample_images().images)).permute(0, 3, 1, 2)[..., ::2, ::2]
    corners = torch.randint(images.shape[2] - SIDE, (count, 2))
    crops = [images[i % 2, :, y : y + SIDE, x : x + SIDE] for i, (y, x) in enumerate(corners)]
    return ((torch.stack(crops) / 255 - 0.45) / 0.225,)


def grey_photographs(count):
    return (photographs(count)[0].mean(1, keepdim=True),)


def table_rows(count):
    return torch.randint(10, (count, 3)), torch.randn(count, 6)


MODELS = {
    "AlexNet": (models.alexnet, photographs),
    "VGG-11": (models.vgg11, photographs),
    "SqueezeNet 1.1": (models.squeezenet1_1, photographs),
    "MobileNetV2": (models.mobilenet_v2, photographs),
    "MobileNetV3 small": (models.mobilenet_v3_small, photographs),
    "EfficientNet-B0": (models.efficientnet_b0, photographs),
    "GoogLeNet": (partial(models.googlenet, init_weights=False), photographs),
    "ResNet-18, pretrained": (
        partial(timm.create_model, "resnet18.a1_in1k", pretrained=True, drop_rate=0.2),
        photographs,
    ),
    "U-Net": (networks.UNet, grey_photographs),
    "tabular MLP": (networks.TabularMLP, table_rows),
}


@torch.no_grad()
def settle_batch_norm(net, inputs):
    """With random weights and the initial statistics, a deep network's signal dies out."""
    for layer in net.modules():
        if isinstance(layer, nn.BatchNorm2d):
            layer.momentum = 1.0
    net.train()(*inputs)


def errors(model, calibration, test, samples):
    before = vp.compare(model, test, samples=samples, seed=0).std_error
    vp.calibrate(model, [(calibration, None)], samples=samples // 2, seed=1)
    return (
        before,
        vp.compare(model, test, samples=samples, seed=0).std_error,
        model.rho.state_dict(),
    )


def main():
    args = start(parser(__doc__))
    warnings.filterwarnings("ignore", ".*shares one")
    rows = []
    for name, (make, inputs) in tqdm(list(MODELS.items())[-1 if args.quick else 0 :]):
        torch.manual_seed(args.seed)
        net, calibration, test = make(), inputs(BATCH), inputs(BATCH)
        if "pretrained" not in name:
            settle_batch_norm(net, inputs(32))
        model, calibrated = vp.convert(net.eval()), vp.convert(net)
        compute = partial(errors, calibrated, calibration, test, 8 if args.quick else 100)
        before, after, rhos = cached(args.out / f"zoo-{name}-seed{args.seed}.pt", compute)
        calibrated.rho.load_state_dict(rhos)
        plain, *times = seconds(*[partial(f, *test) for f in (net, model, calibrated)])
        rows.append([name, before, after, *[f"{time / plain:.1f}" for time in times]])
    report(
        args.out / "zoo.md",
        ["model", "std error, ρ = 0", "calibrated", "time, ρ = 0", "calibrated"],
        rows,
    )


if __name__ == "__main__":
    main()
