"""Modules that add the same noise, each in a way that is hard to find."""

import random

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn


class EitherFlag(nn.Module):
    always = False

    def forward(self, x):
        if self.training or self.always:
            x = F.dropout(x, 0.5, True)
        return x


class Regularized(nn.Module):
    def regularize(self, x):
        return F.dropout(x, 0.5)

    def forward(self, x):
        if self.training:
            x = self.regularize(x)
        return x


class KeepByFlag(nn.Module):
    def forward(self, x):
        keep = 0.5 if self.training else 1
        return x * torch.empty_like(x).bernoulli_(keep) / keep


class Distribution(nn.Module):
    def forward(self, x):
        if self.training:
            x = 2 * x * torch.distributions.Bernoulli(0.5).sample(x.shape)
        return x


class FlagInAProperty(nn.Module):
    @property
    def active(self):
        return self.training

    def forward(self, x):
        return F.dropout(x, 0.5, self.active)


class Hooked(nn.Identity):
    def __init__(self):
        super().__init__()
        self.register_forward_hook(lambda m, _, y: F.dropout(y, 0.5, m.training))


class Threshold(nn.Module):
    def forward(self, x):
        return x * (torch.rand_like(x) > 0.5) * 2 if self.training else x


class Integers(nn.Module):
    def forward(self, x):
        return 2 * x * torch.randint(2, x.shape) if self.training else x


class Scripted(nn.Module):
    def __init__(self):
        super().__init__()
        self.unit = [
            torch.jit.CompilationUnit("def f(x, on: bool):\n return torch.dropout(x, 0.5, on)\n")
        ]

    def forward(self, x):
        return self.unit[0].f(x, self.training)


class FromNumPy(nn.Module):
    def forward(self, x):
        return 2 * x * torch.tensor(np.random.rand(*x.shape) < 0.5) if self.training else x


class FromPython(nn.Module):
    def forward(self, x):
        return x * random.choice([0, 2]) if self.training else x


class OwnGenerator(nn.Module):
    generator = np.random.default_rng(0)

    def forward(self, x):
        return 2 * x * torch.tensor(self.generator.random(x.shape) < 0.5) if self.training else x


class RateSetByTrain(nn.Module):
    rate = 0.0

    def train(self, mode=True):
        self.rate = 0.5 * mode
        return super().train(mode)

    def forward(self, x):
        return F.dropout(x, self.rate)


INCLUDED = [EitherFlag, Regularized, KeepByFlag, Distribution, FlagInAProperty, Hooked, Threshold]
REFUSED = [Integers, Scripted, FromNumPy, FromPython, OwnGenerator, RateSetByTrain]
VARIANCE = 2 / 0.9 - 1  # E[a²] E[b²] − 1


def followed(kind):
    return nn.Sequential(kind(), nn.Dropout(0.1)).eval()
