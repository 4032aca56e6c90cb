"""One-dimensional regression: the 2σ band of each method, inside and far outside the data."""

import matplotlib.pyplot as plt
import torch
from common import draw_band, fit, parser, report, save_figure, start, std_error
from torch import nn

import vpkernels as vp

NOISE_VAR = 0.25


def curve(x):
    return 1.5 * torch.sin(0.4 * torch.pi * x) + torch.sin(0.05 * torch.pi * x) + 0.1 * x


def main():
    args = start(parser(__doc__))
    x, shown = 10 * torch.rand(128 + 512, 1), torch.linspace(-15, 25, 400)[:, None]
    y = curve(x) + NOISE_VAR**0.5 * torch.randn_like(x)
    inputs, grid = ((t - x[:128].mean()) / x[:128].std() for t in (x, shown))
    net = nn.Sequential(
        *(nn.Linear(1, 50), nn.ReLU(), nn.Linear(50, 50), nn.ReLU(), nn.Dropout(0.1)),
        *(nn.Linear(50, 50), nn.ReLU(), nn.Linear(50, 1)),
    )
    fit(net, nn.functional.mse_loss, inputs[:128], y[:128], 2 if args.quick else 1000, 32)
    by_likelihood, label_free = (
        vp.convert(net, method="forward", check=False),
        vp.convert(net, method="forward", check=False),
    )
    vp.calibrate(
        by_likelihood, [(inputs[128:], y[128:])], objective="likelihood", noise_var=NOISE_VAR
    )
    vp.calibrate(label_free, [inputs[128:]])
    methods = {
        "MC dropout": lambda grid: vp.monte_carlo(net, grid, samples=20 if args.quick else 2000),
        "Taylor": vp.convert(net, method="forward", check=False, approx="taylor"),
        "ρ = 0": vp.convert(net, method="forward", check=False),
        "ρ = 0.15": vp.convert(net, method="forward", check=False, rho=0.15),
        f"ρ = {by_likelihood.rho.default:g}, by likelihood": by_likelihood,
        "ρ fitted without labels": label_free,
    }
    with torch.no_grad():
        outputs = {name: method(grid) for name, method in methods.items()}
    figure, axes = plt.subplots(
        2, 3, figsize=(11, 5.5), sharex=True, sharey=True, layout="constrained"
    )
    for axis, (name, output) in zip(axes.flat, outputs.items(), strict=True):
        axis.plot(shown, curve(shown), color="black", linewidth=0.6)
        axis.scatter(x[:128], y[:128], s=3, color="black")
        draw_band(axis, shown, output)
        axis.set_title(name)
    figure.supxlabel("x")
    figure.supylabel("y, with ± 2 std of the model alone")
    save_figure(figure, args.out / "regression.png")
    reference = outputs.pop("MC dropout")
    rows = [
        [name, std_error(y, reference), (y.std / reference.std).median().item()]
        for name, y in outputs.items()
    ]
    report(args.out / "regression.md", ["method", "std error", "median std / sampled std"], rows)


if __name__ == "__main__":
    main()
