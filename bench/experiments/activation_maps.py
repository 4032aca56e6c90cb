"""Each rule's error in the std of ReLU, sigmoid and tanh, for Gaussian and for uniform inputs."""

import matplotlib.pyplot as plt
import torch
from common import parser, report, save_figure, start
from matplotlib.colors import LogNorm
from tqdm import tqdm

import vpkernels as vp

RULES = ["exact", "probit", "taylor", "cubature"]


def true_moments(f, mean, std, distribution):
    z = torch.linspace(-1, 1, 4001, dtype=torch.float64) * (
        9 if distribution == "Gaussian" else 3**0.5
    )
    weights = (-z * z / 2 if distribution == "Gaussian" else z * 0).softmax(0)
    values = f(mean[..., None] + std[..., None] * z)
    first = values @ weights
    return first, ((values - first[..., None]).square() @ weights).sqrt()


def main():
    args = start(parser(__doc__))
    points = 5 if args.quick else 61
    std, mean = torch.meshgrid(
        torch.logspace(-1, 1, points), torch.linspace(-10, 10, points), indexing="ij"
    )
    figure, axes = plt.subplots(
        4, 6, figsize=(13, 7.5), sharex=True, sharey=True, layout="constrained"
    )
    columns, rows = (
        [(n, d) for n in ("relu", "sigmoid", "tanh") for d in ("Gaussian", "uniform")],
        [],
    )
    for column, (name, distribution) in zip(axes.T, tqdm(columns), strict=True):
        true_mean, true_std = true_moments(getattr(torch, name), mean, std, distribution)
        rows.append([name, distribution])
        for axis, rule in zip(column, RULES, strict=True):
            out = getattr(vp.functional, name)(vp.Moments(mean, std * std), approx=rule)
            error = (out.std - true_std).abs()
            mesh = axis.pcolormesh(mean, std, error.clamp_min(1e-5), norm=LogNorm(1e-5, 1))
            axis.set_yscale("log")
            rows[-1].append(f"{(out.mean - true_mean).abs().max():.1g} / {error.max():.1g}")
        column[0].set_title(f"{name}, {distribution}")
        column[-1].set_xlabel("input mean")
    for axis, rule in zip(axes[:, 0], RULES, strict=True):
        axis.set_ylabel(f"{rule}\ninput std")
    figure.colorbar(mesh, ax=axes, label="error in the output's std")
    save_figure(figure, args.out / "activation-errors.png")
    report(args.out / "activation-errors.md", ["function", "input", *RULES], rows)


if __name__ == "__main__":
    main()
