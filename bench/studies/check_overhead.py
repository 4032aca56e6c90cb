"""What the spot check adds to a call and to a training step, averaged over 1,000 of each."""

import time
import warnings

import torch
from torch import nn

import vpkernels as vp

CALLS = 1000


def mlp(width):
    return nn.Sequential(
        *(nn.Linear(width, width), nn.ReLU(), nn.Dropout(0.2)),
        *(nn.Linear(width, width), nn.ReLU(), nn.Linear(width, 10)),
    )


def times_in_turns(calls):
    """(calls, CALLS) seconds. They take turns, so that noise hits them alike."""
    times = torch.empty(CALLS, len(calls))
    for row in times:
        for index, call in enumerate(calls):
            start = time.perf_counter()
            call()
            row[index] = time.perf_counter() - start
    return times.T


def training_step(width, x, check):
    """The method is named, or training would move the checked model alone over to sampling."""
    model = vp.convert(mlp(width), method="forward", check=check)
    optimiser = torch.optim.Adam(model.parameters(), 1e-4, fused=True)

    def step():
        optimiser.zero_grad()
        mean, var = model(x)
        ((mean - x[:, :10]).square() + var).mean().backward()
        optimiser.step()

    step()
    return step


def main():
    torch.manual_seed(0)
    warnings.filterwarnings("ignore", "The forward method is far")
    print("| MLP | a steady call | its slowest, in more passes | a training step |")
    print("| --- | --- | --- | --- |")
    for width, rows in ((64, 32), (256, 64), (1024, 256)):
        net, x = mlp(width).eval(), torch.randn(rows, width)
        with torch.no_grad():
            models = net, vp.convert(net, check=False), vp.convert(net)
            calls = [lambda model=model, x=x: model(x) for model in models]
            for call in calls:
                call()
            plain, unchecked, checked = times_in_turns(calls)
        slowest = (checked.quantile(0.99) - checked.median()) / plain.median()
        steps = times_in_turns([training_step(width, x, check) for check in (False, True)]).mean(1)
        ratios = checked.mean() / unchecked.mean(), slowest, steps[1] / steps[0]
        print(f"| width {width}, batch {rows} | " + " | ".join(f"{r:.2f}" for r in ratios) + " |")


if __name__ == "__main__":
    main()
