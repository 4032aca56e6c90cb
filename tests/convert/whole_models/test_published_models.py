"""Models as their authors wrote them. Nothing is downloaded."""

import pytest
import timm
import torch
from experiments import networks
from sklearn.datasets import load_digits
from torch import nn
from torchvision import models
from truth import convert, mc_dropout, std_error

import vpkernels as vp

MODELS = {
    "alexnet": lambda: models.alexnet(num_classes=10),
    "vgg11": lambda: models.vgg11(num_classes=10),
    "squeezenet": lambda: models.squeezenet1_1(num_classes=10),
    "mobilenet_v2": lambda: models.mobilenet_v2(num_classes=10),
    "mobilenet_v3": lambda: models.mobilenet_v3_small(num_classes=10),
    "efficientnet": lambda: models.efficientnet_b0(num_classes=10),
    "googlenet": lambda: models.googlenet(num_classes=10, aux_logits=True, init_weights=False),
    "timm resnet": lambda: timm.create_model(
        "resnet18.a1_in1k", drop_rate=0.2, drop_path_rate=0.1, num_classes=10
    ),
    "unet": networks.UNet,
    "tabular": networks.TabularMLP,
}
# Noise layers on the path of evaluation, counted from each model's definition.
SOURCES = {"alexnet": 2, "vgg11": 2, "efficientnet": 10, "timm resnet": 8, "unet": 2, "tabular": 4}


def inputs(name):
    if name == "tabular":
        return torch.randint(10, (16, 3)), torch.randn(16, 6)
    return (torch.randn(2, 1, 8, 8) if name == "unet" else torch.randn(2, 3, 64, 64),)


@pytest.mark.parametrize("name", MODELS)
@torch.no_grad()
@pytest.mark.filterwarnings("ignore:.*auxiliary head")
def test_every_source_is_found_and_the_path_is_that_of_evaluation(name):
    net, args = MODELS[name](), inputs(name)
    for layer in net.modules():
        if isinstance(layer, nn.BatchNorm2d):
            layer.momentum = 1.0
    net(*args)  # settles the batch-norm statistics; the model stays in train()
    linearised, exact = convert(net, approx="taylor"), convert(net)
    out, _, run = exact.engine.run((args, {}), exact.engine.request())
    assert len(run.sources) == SOURCES.get(name, 1)
    assert out.mean.isfinite().all() and out.var.isfinite().all() and out.var.any()
    if name != "tabular":  # layer norm's denominator includes the variance
        torch.testing.assert_close(linearised(*args).mean, net.eval()(*args), rtol=1e-3, atol=1e-3)


def test_calibration_mends_a_trained_cnn_with_channel_dropout():
    images, labels = (torch.tensor(part) for part in load_digits(return_X_y=True))
    net, images = networks.channel_dropout_cnn(), images.float().view(-1, 1, 8, 8) / 16
    optimiser = torch.optim.Adam(net.parameters(), 5e-3)
    for rows in torch.randint(1500, (150, 32)):
        optimiser.zero_grad()
        nn.functional.cross_entropy(net(images[rows]), labels[rows]).backward()
        optimiser.step()
    model, x = convert(net.eval()), images[-16:]
    reference = mc_dropout(net, x, samples=1000)
    assert std_error(model(x), reference) > 0.4  # four pixels share each mask: up to ½ log 4
    vp.calibrate(model, [images[:128]], progress=False)
    assert std_error(model(x), reference) < 0.2
