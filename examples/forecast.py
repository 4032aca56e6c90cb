"""Forecast intervals that add the model's own uncertainty to that of a variance head."""

import matplotlib.pyplot as plt
import torch
import torch.nn.functional as F
from _shared import options, save, train
from torch import nn

import vpkernels as vp


class Forecaster(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(
            *(nn.Linear(48, 128), nn.ReLU(), nn.Dropout(0.1)),
            *(nn.Linear(128, 128), nn.ReLU(), nn.Dropout(0.1)),
        )
        self.value, self.noise = nn.Linear(128, 24), nn.Linear(128, 24)

    def forward(self, past):
        features = self.body(past)
        return self.value(features), F.softplus(self.noise(features)) + 1e-3


def loss(output, future):
    return F.gaussian_nll_loss(output[0], future, output[1])


args = options(__doc__, "forecast")
wave = torch.sin(torch.arange(72) / 3.8 + 6.3 * torch.rand(4000, 1)) * (0.5 + torch.rand(4000, 1))
series = wave + (0.05 + 0.2 * wave.relu()) * torch.randn_like(wave)  # noisier at the peaks
past, future = series.split(48, 1)
net = train(Forecaster(), loss, past[:3500], future[:3500], 3 if args.quick else 2000)

model = vp.auto(net, past[: 64 if args.quick else 2048].split(64), seconds=args.seconds)
print(model.report)
with torch.no_grad():
    value, noise = model(past[3500:])
low, high = vp.scores.interval(value, 0.9, noise_var=noise)
print(
    f"The 90% intervals hold {((low < future[3500:]) & (future[3500:] < high)).float().mean():.0%}."
)

figure, axis = plt.subplots(figsize=(8, 3.6), layout="constrained")
ahead, own = range(48, 72), vp.scores.interval(value, 0.9, noise_var=0)
axis.fill_between(
    ahead, low[0], high[0], alpha=0.2, color="C0", label="with the observations' noise"
)
axis.fill_between(
    ahead, own[0][0], own[1][0], alpha=0.5, color="C0", label="the model's uncertainty"
)
axis.plot(series[3500], "k.", label="observed")
axis.set(xlabel="step", title="90% intervals")
axis.legend()
save(figure, args)
