"""A tiny Gaussian-weight network learns a cosine by cubature, and by drawing 20 samples."""

import matplotlib.pyplot as plt
import torch
from common import cached, draw_band, parser, report, save_figure, start
from torch import nn
from tqdm import tqdm

import vpkernels as vp

POINTS, NOISE_VAR, DRAWS, EVERY = 50, 0.01, 20, 10
METHODS = ("cubature", "20 samples")


def network():
    """The means start a hair from 0: at exactly 0 symmetry leaves cubature without a gradient."""
    layers = [
        vp.nn.GaussianLinear(*size, init_var=5, prior_var=5) for size in ((1, 2), (2, 1), (1, 1))
    ]
    for layer in layers:
        nn.init.normal_(layer.weight, std=0.1)
        nn.init.normal_(layer.bias, std=0.1)
    return nn.Sequential(
        layers[0],
        vp.nn.Tanh(approx="cubature"),
        layers[1],
        vp.nn.Tanh(approx="cubature"),
        layers[2],
    )


def by_cubature(net, x):
    """The moments of the three tanh nodes and of the output."""
    first = net[:2](x)
    second = net[2:4](first)
    return [first, second, net[4](second)]


def by_sampling(net, x, draws=DRAWS):
    found = []
    for layer in net[::2]:
        weight = layer.weight + layer.weight_var.sqrt() * torch.randn(draws, *layer.weight.shape)
        bias = layer.bias + layer.bias_var.sqrt() * torch.randn(draws, 1, len(layer.bias))
        x = x @ weight.mT + bias
        x = x if layer is net[-1] else x.tanh()
        found.append(vp.Moments(x.mean(0), x.var(0, correction=0)))
    return found


def train(method, seed, iterations):
    torch.manual_seed(seed)
    x, net = torch.linspace(-3, 3, POINTS)[:, None], network()
    y, grid = x.cos() + NOISE_VAR**0.5 * torch.randn_like(x), torch.linspace(-4, 4, 100)[:, None]
    elbo, optimiser = (
        vp.nn.RegressionELBO(POINTS, noise_var=NOISE_VAR),
        torch.optim.Adam(net.parameters(), 0.1, (0.9, 0.9)),
    )
    moments, nodes, losses = by_cubature if method == "cubature" else by_sampling, [], []
    for iteration in range(iterations):
        *hidden, output = moments(net, x)
        optimiser.zero_grad()
        elbo(net, output, y).backward()
        optimiser.step()
        with torch.no_grad():
            nodes.append(
                [
                    torch.cat([getattr(h, part)[POINTS // 4] for h in hidden]).tolist()
                    for part in ("mean", "std")
                ]
            )
            if iteration % EVERY == EVERY - 1:  # one yardstick for both, that neither optimises
                losses.append(elbo(net, by_sampling(net, x, 1000)[-1], y).item())
    with torch.no_grad():
        return {
            "nodes": torch.tensor(nodes),
            "losses": losses,
            "x": x,
            "y": y,
            "grid": grid,
            "band": moments(net, grid)[-1],
        }


def draw(runs):
    figure, axes = plt.subplots(2, 4, figsize=(13, 6), layout="constrained")
    worst = [max(run["losses"][-1] for run in pair) for pair in zip(*runs.values(), strict=True)]
    shown = next((index for index, loss in enumerate(worst) if loss < 1), 0)  # both have fitted
    for method, seeds in runs.items():
        first, losses = seeds[shown], torch.tensor([run["losses"] for run in seeds])
        for row, part in enumerate(("mean", "std")):
            for node in range(3):
                axes[row, node].plot(
                    first["nodes"][:, row, node],
                    label=method,
                    linewidth=1,
                    zorder=3 - METHODS.index(method),
                )
                axes[row, node].set(
                    title=f"node {node + 1}: {part} at x = {first['x'][POINTS // 4, 0]:.1f}",
                    xlabel="iteration",
                )
        draw_band(axes[0, 3], first["grid"], first["band"], NOISE_VAR)
        axes[1, 3].semilogy(
            EVERY * torch.arange(1, losses.shape[1] + 1), losses.median(0).values + 1.5
        )
    axes[0, 3].scatter(first["x"], first["y"], s=4, color="black")
    axes[0, 3].set(title="prediction ± 2σ", xlabel="x")
    axes[1, 3].set(title="1.5 − ELBO, median of seeds", xlabel="iteration")
    axes[0, 0].legend()
    return figure


def main():
    args = start(parser(__doc__))
    seeds, iterations = (
        (range(args.seed, args.seed + 2), 20)
        if args.quick
        else (range(args.seed, args.seed + 10), 500)
    )
    runs, rows = {}, []
    for method in METHODS:
        runs[method] = [
            cached(
                args.out / f"cosine-{method[:2]}-{seed}.pt",
                lambda m=method, s=seed: train(m, s, iterations),
            )
            for seed in tqdm(seeds, desc=method)
        ]
        losses = torch.tensor([run["losses"] for run in runs[method]])
        fitted = losses < 1  # a constant prediction scores about 24
        first = (EVERY * (1 + fitted.int().argmax(1)))[fitted.any(1)].tolist()
        rows.append(
            [
                method,
                f"{len(first)} of {len(seeds)}",
                ", ".join(map(str, sorted(first))),
                losses[:, -1].median().item(),
            ]
        )
    save_figure(draw(runs), args.out / "cosine.png")
    header = [
        "training",
        "seeds that reach −ELBO < 1",
        "iterations they took",
        "final −ELBO, median",
    ]
    report(args.out / "cosine.md", header, rows)


if __name__ == "__main__":
    main()
