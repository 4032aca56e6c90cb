"""Trained models of vp.nn layers: their error after one calibration, and their compiled time."""

import copy

import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import nn

import vpkernels as vp
from vpkernels._bench.timing import Race


class ResidualMLP(nn.Module):
    def __init__(self, width=128):
        super().__init__()
        self.first, self.head = nn.Linear(64, width), vp.nn.Linear(2 * width, 10)
        self.blocks = nn.ModuleList(
            nn.Sequential(
                vp.nn.LayerNorm(width),
                vp.nn.Linear(width, width, dropout=0.1, activation="relu"),
                vp.nn.Linear(width, width, dropout=0.1),
            )
            for _ in range(2)
        )

    def forward(self, images):
        h = first = F.relu(self.first(images.flatten(1)))
        for block in self.blocks:
            h = h + block(h)
        return self.head(torch.cat((h, first), 1))


def convolution(inputs, outputs, size=3, **options):
    layer = vp.nn.Conv2d(inputs, outputs, size, padding=size // 2, bias=False, **options)
    return layer, vp.nn.BatchNorm2d(outputs)


class Pooled(nn.Module):
    """A stem, residual blocks, global pooling and a linear layer."""

    def __init__(self, width, blocks):
        super().__init__()
        self.stem, self.blocks = nn.Sequential(*convolution(1, width)), nn.ModuleList(blocks)
        self.pool, self.head = vp.nn.AdaptiveAvgPool2d(1), vp.nn.Linear(width, 10)

    def forward(self, images):
        h = self.stem(images).relu()
        for block in self.blocks:
            h = F.relu(h + block(h))
        return self.head(torch.flatten(self.pool(h), 1))


def resnet(width=32):
    def block():
        first = *convolution(width, width), nn.ReLU(inplace=True), vp.nn.Dropout2d(0.1)
        return nn.Sequential(*first, *convolution(width, width))

    return Pooled(width, [block(), block()])


def mobilenet(width=24):
    wide = 4 * width
    expand = vp.nn.Dropout(0.1), *convolution(width, wide, 1), nn.ReLU6()
    spatial = *convolution(wide, wide, groups=wide), nn.Hardswish()
    return Pooled(width, [nn.Sequential(*expand, *spatial, *convolution(wide, width, 1))])


class Forecaster(nn.Module):
    def __init__(self, width=32):
        super().__init__()
        self.lstm = vp.nn.LSTM(1, width, 2, batch_first=True, dropout=0.2, recurrent_dropout=0.1)
        self.head = vp.nn.Linear(width, 4, dropout=0.1)

    def forward(self, series):
        return self.head(self.lstm(series.unsqueeze(-1))[0][:, -1])


def digits():
    data, order = load_digits(), torch.randperm(1797)
    images = torch.tensor(data.images).float()[order, None] / 16
    return images, torch.tensor(data.target)[order], F.cross_entropy


def waves():
    sizes, phases = torch.rand(2, 1797, 1)
    series = (0.5 + sizes) * torch.sin(torch.arange(20) / 2 + 7 * phases)
    series = series + 0.1 * torch.randn_like(series)
    return series[:, :16], series[:, 16:], F.mse_loss


STACKS = {
    "residual MLP": (ResidualMLP, digits),
    "ResNet": (resnet, digits),
    "MobileNet block": (mobilenet, digits),
    "LSTM forecaster": (Forecaster, waves),
}


def trained(name, steps=300, **sizes):
    """The model in eval(), batches to calibrate on, and 64 other rows."""
    make, data = STACKS[name]
    net, (inputs, targets, loss) = make(**sizes), data()
    optimiser = torch.optim.Adam(net.parameters(), 5e-3)
    for rows in torch.randint(1600, (steps, 32)):
        optimiser.zero_grad()
        loss(net(inputs[rows]), targets[rows]).backward()
        optimiser.step()
    return net.eval(), inputs[:640].split(32), inputs[-64:]


def main():
    print("| model | error at ρ = 0 | calibration | its error | compiled, over its compiled twin |")
    print("| --- | --- | --- | --- | --- |")
    for name in STACKS:
        torch.manual_seed(0)
        net, batches, x = trained(name)
        before = vp.compare(net, x, seed=0).overall.error()
        vp.calibrate(net, batches, seed=0, progress=False)
        kind = "per channel" if any("channels." in k for k in net.state_dict()) else "per site"
        error, twin = vp.compare(net, x, seed=0).overall.error(), copy.deepcopy(net)
        vp.propagate(twin, False)
        torch.compiler.reset()
        with torch.no_grad():
            both = {"ours": net, "twin": twin}
            compiled = {key: torch.compile(model, fullgraph=True) for key, model in both.items()}
            race = Race({key: lambda m=m, x=x: m(x) for key, m in compiled.items()})
            for _ in range(15):
                race.lap()
        seconds = race.medians()
        ratio = seconds["ours"] / seconds["twin"]
        print(f"| {name} | {before:.2f} | {kind} | {error:.2f} | {ratio:.1f} |", flush=True)


if __name__ == "__main__":
    main()
