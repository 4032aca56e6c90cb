"""What the examples share: their options, a training loop, and scikit-learn's digits."""

import argparse
from pathlib import Path

import matplotlib
import torch
from sklearn.datasets import load_digits

matplotlib.use("Agg")


def options(description, name):
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--quick", action="store_true", help="a tiny run, to check the code")
    parser.add_argument("--figure", type=Path, default=Path(f"{name}.png"))
    args = parser.parse_args()
    args.seconds = 0.5 if args.quick else 120  # for vp.auto and vp.calibrate
    torch.manual_seed(0)
    return args


def digits():
    """1,797 images of (1, 8, 8) in [0, 1], shuffled, and their labels."""
    data = load_digits()
    order = torch.randperm(len(data.target))
    return torch.tensor(data.images).float()[order, None] / 16, torch.tensor(data.target)[order]


def train(net, loss, inputs, targets, steps, rate=3e-3):
    optimiser = torch.optim.Adam([p for p in net.train().parameters() if p.requires_grad], rate)
    for rows in torch.randint(len(inputs), (steps, 32)):
        optimiser.zero_grad()
        loss(net(inputs[rows]), targets[rows]).backward()
        optimiser.step()
    return net.eval()


def save(figure, args):
    figure.savefig(args.figure, dpi=100)
    print(f"Figure: {args.figure}")
