"""Models that several files trace, compile and export."""

import torch
import torch.nn.functional as F
from torch import nn


class CNN(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Conv2d(1, 4, 3, padding=1), nn.Conv2d(4, 4, 3, padding=1)
        self.norm, self.drop, self.head = (
            nn.BatchNorm2d(4),
            nn.Dropout(0.2, inplace=True),
            nn.Linear(32, 3),
        )

    def forward(self, x):
        h = self.drop(self.first(x))
        out = self.norm(self.second(h))
        out += h
        out = torch.cat((F.max_pool2d(out, 2), F.avg_pool2d(out, 2)), 1)
        return self.head(F.relu(out.view(out.size(0), -1), inplace=True))


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.head = nn.LSTM(4, 6, 2, dropout=0.2, batch_first=True), nn.Linear(6, 3)

    def forward(self, x):
        out, (h, _) = self.lstm(x)
        return self.head(out[:, -1] + h[0])


def mlp():
    return nn.Sequential(
        nn.Linear(4, 8), nn.Dropout(0.2), nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 3)
    )
