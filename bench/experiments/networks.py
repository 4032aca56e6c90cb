"""The networks that the experiments, benchmarks and tests use."""

import torch
from torch import nn

import vpkernels as vp


def deep_mlp():
    """784-256-256-256-10."""
    hidden = [(nn.Linear(width, 256), nn.ReLU(), nn.Dropout(0.3)) for width in (784, 256, 256)]
    return nn.Sequential(nn.Flatten(), *sum(hidden, ()), nn.Linear(256, 10))


def paper_cnn():
    return nn.Sequential(
        *(nn.Conv2d(1, 32, 3), nn.ReLU(), nn.Conv2d(32, 64, 3), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Dropout(0.25), nn.Flatten(), nn.Linear(9216, 128), nn.ReLU()),
        *(nn.Dropout(0.5), nn.Linear(128, 10)),
    )


def small_cnn():
    """Two convolutions and two dense layers, with dropout after every block."""
    return nn.Sequential(
        *(nn.Conv2d(1, 16, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2), nn.Dropout(0.25)),
        *(nn.Conv2d(16, 32, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2), nn.Dropout(0.25)),
        *(nn.Flatten(), nn.Linear(1568, 128), nn.ReLU(), nn.Dropout(0.5), nn.Linear(128, 10)),
    )


def channel_dropout_cnn():
    return nn.Sequential(
        *(nn.Conv2d(1, 32, 3, 2, 1), nn.BatchNorm2d(32), nn.ReLU(), nn.Dropout2d(0.1)),
        *(nn.Conv2d(32, 64, 3, 2, 1), nn.BatchNorm2d(64), nn.ReLU(), nn.Dropout2d(0.2)),
        *(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, 10)),
    )


class RowLSTM(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = vp.nn.LSTM(28, 64, batch_first=True, input_dropout=0.2, recurrent_dropout=0.2)
        self.head = nn.Linear(64, 10)

    def forward(self, images):
        return self.head(self.lstm(images[:, 0])[0][:, -1])


class RowTransformer(nn.Module):
    """Reads an image as a sequence of pairs of rows, sequence first."""

    def __init__(self):
        super().__init__()
        self.embed, self.position = nn.Linear(56, 64), nn.Parameter(0.1 * torch.randn(14, 1, 64))
        layer = nn.TransformerEncoderLayer(64, 4, 128, dropout=0.1)
        self.encoder = nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)
        self.head = nn.Linear(64, 10)

    def forward(self, images):
        tokens = self.embed(images.reshape(-1, 14, 56).transpose(0, 1)) + self.position
        return self.head(self.encoder(tokens).mean(0))


class UNet(nn.Module):
    """Batch norm throughout, and channel dropout in the deep blocks only."""

    def __init__(self, width=16, classes=4):
        super().__init__()
        self.down = nn.ModuleList([self.block(1, width), self.block(width, 2 * width, 0.2)])
        self.bottom = self.block(2 * width, 4 * width, 0.2)
        self.grow = nn.ModuleList(nn.ConvTranspose2d(2 * w, w, 2, 2) for w in (2 * width, width))
        self.up = nn.ModuleList([self.block(4 * width, 2 * width), self.block(2 * width, width)])
        self.head = nn.Conv2d(width, classes, 1)

    @staticmethod
    def block(inputs, outputs, p=0.0):
        layers = [
            (nn.Conv2d(width, outputs, 3, padding=1), nn.BatchNorm2d(outputs), nn.ReLU(True))
            for width in (inputs, outputs)
        ]
        return nn.Sequential(*sum(layers, ()), *[nn.Dropout2d(p)] * (p > 0))

    def forward(self, x):
        fine = self.down[0](x)
        coarse = self.down[1](nn.functional.max_pool2d(fine, 2))
        x = self.bottom(nn.functional.max_pool2d(coarse, 2))
        for grow, up, skip in zip(self.grow, self.up, (coarse, fine), strict=True):
            x = up(torch.cat([grow(x), skip], 1))
        return self.head(x)


def segresnet():
    from monai.networks.nets import SegResNet

    blocks = {"blocks_down": (1, 2, 2), "blocks_up": (1, 1)}
    return SegResNet(2, 16, in_channels=1, out_channels=4, dropout_prob=0.2, **blocks)


class TCN(nn.Module):
    """Causal residual blocks (Bai et al. 2018), from (batch, steps) to the next 24 steps."""

    def __init__(self, width=32):
        super().__init__()
        self.embed, self.head = nn.Conv1d(1, width, 1), nn.Linear(width, 24)
        self.blocks = nn.ModuleList(
            nn.Sequential(*self.layer(width, dilation), *self.layer(width, dilation))
            for dilation in (1, 2, 4, 8)
        )

    @staticmethod
    def layer(width, dilation):
        convolution = nn.Conv1d(width, width, 3, dilation=dilation)
        return nn.ConstantPad1d((2 * dilation, 0), 0.0), convolution, nn.ReLU(), nn.Dropout(0.1)

    def forward(self, series):
        x = self.embed(series[:, None])
        for block in self.blocks:
            x = torch.relu(x + block(x))
        return self.head(x[..., -1])


class LSTMForecaster(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(1, 64, 2, batch_first=True, dropout=0.2)
        self.head = nn.Sequential(nn.Dropout(0.2), nn.Linear(64, 24))

    def forward(self, series):
        return self.head(self.lstm(series[..., None])[0][:, -1])


def gcn():
    from torch_geometric.nn import GCN

    return GCN(196, 64, 3, 10, dropout=0.5)


def small_vit():
    from timm.models import VisionTransformer

    sizes = {"embed_dim": 64, "depth": 4, "num_heads": 4, "mlp_ratio": 2}
    return VisionTransformer(28, 7, 1, 10, drop_path_rate=0.2, **sizes)


class TabularMLP(nn.Module):
    def __init__(self, width=64):
        super().__init__()
        self.embeddings = nn.ModuleList([nn.Embedding(10, 4) for _ in range(3)])
        self.first = nn.Sequential(nn.Dropout(0.1), nn.Linear(12 + 6, width))
        self.blocks = nn.ModuleList(
            nn.Sequential(
                *(nn.LayerNorm(width), nn.Linear(width, 2 * width), nn.GELU()),
                *(nn.Dropout(0.2), nn.Linear(2 * width, width)),
            )
            for _ in range(3)
        )
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 2))

    def forward(self, categories, numbers):
        vectors = [table(categories[:, i]) for i, table in enumerate(self.embeddings)]
        x = self.first(torch.cat([*vectors, numbers], -1))
        for block in self.blocks:
            x = x + block(x)
        return self.head(x)


def input_dropout_mlp():
    return nn.Sequential(
        *(nn.Flatten(), nn.Dropout(0.2), nn.Linear(784, 256), nn.ReLU()),
        *(nn.Dropout(0.5), nn.Linear(256, 256), nn.ReLU(), nn.Dropout(0.5), nn.Linear(256, 10)),
    )


def relu_regressor():
    """Forecasts how far a series rises above zero, so that many outputs seldom move."""
    return nn.Sequential(
        *(nn.Linear(48, 128), nn.ReLU(), nn.Dropout(0.2), nn.Linear(128, 128), nn.ReLU()),
        *(nn.Dropout(0.2), nn.Linear(128, 4), nn.ReLU()),
    )


class TwoOutputs(nn.Module):
    """One logit, and the 256 features that it is made from."""

    def __init__(self):
        super().__init__()
        self.body, self.head = deep_mlp()[:-3], nn.Linear(256, 1)

    def forward(self, images):
        features = self.body(images)
        return self.head(features.relu()), features


class SmallMLP(nn.Module):
    """64-128-128-10, written out as most models are, and not as a Sequential."""

    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(64, 128), nn.Linear(128, 128)
        self.head, self.dropout = nn.Linear(128, 10), nn.Dropout(0.3)

    def forward(self, x):
        x = self.dropout(torch.relu(self.first(x)))
        x = self.dropout(torch.relu(self.second(x)))
        return self.head(x)
