"""An LSTM predicts a sine one step ahead, and is then shown amplitudes that it has never seen."""

import matplotlib.pyplot as plt
import torch
from common import cached, draw_band, fit, parser, report, save_figure, start, std_error
from torch import nn

import vpkernels as vp

WINDOW = 30


class Forecaster(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = vp.nn.LSTM(
            1, 32, batch_first=True, input_dropout=0.1, recurrent_dropout=0.1, tied=False
        )
        self.head = nn.Linear(32, 1)

    def forward(self, x):
        return self.head(self.lstm(x)[0][:, -1])


def series(amplitude):
    values = amplitude * torch.sin(0.01 * torch.pi * torch.arange(400)) + 0.1 * torch.randn(400)
    return values[:-1].unfold(0, WINDOW, 1)[..., None], values[WINDOW:, None]


def main():
    args = start(parser(__doc__))
    net, training, validation = Forecaster(), series(0.5), series(0.5)
    tests = {amplitude: series(amplitude) for amplitude in (0.5, 1.0, 1.5)}
    weights = cached(
        args.out / f"time-series-seed{args.seed}.pt",
        lambda: fit(
            net, nn.functional.mse_loss, *training, 1 if args.quick else 300, 64
        ).state_dict(),
    )
    net.load_state_dict(weights)
    torch.manual_seed(args.seed)
    calibrated = vp.convert(net, method="forward", check=False)
    vp.calibrate(calibrated, [validation[0][:: 100 if args.quick else 4]])
    methods = {
        "MC dropout": lambda x: vp.monte_carlo(net, x, samples=4 if args.quick else 2000),
        "ρ = 0": vp.convert(net, method="forward", check=False),
        "ρ fitted without labels": calibrated,
        "adjoint": vp.convert(net, check=False, method="adjoint"),
    }
    figure, axes = plt.subplots(
        3, 4, figsize=(12, 6), sharex=True, sharey="row", layout="constrained"
    )
    steps, rows = torch.arange(WINDOW, 400)[::4], []
    for row, (amplitude, (x, y)) in zip(axes, tests.items(), strict=True):
        with torch.no_grad():
            reference, *others = outputs = [method(x[::4]) for method in methods.values()]
        for axis, output in zip(row, outputs, strict=True):
            axis.scatter(steps, y[::4], s=3, color="black")
            draw_band(axis, steps, output)
        row[0].set_ylabel(f"amplitude {amplitude}")
        rows.append(
            [
                str(amplitude),
                reference.std.mean().item(),
                *[std_error(o, reference) for o in others],
            ]
        )
    for axis, name in zip(axes[0], methods, strict=True):
        axis.set_title(name)
    figure.supxlabel("time step")
    save_figure(figure, args.out / "time-series.png")
    header = [
        "amplitude",
        "mean sampled std",
        *[f"std error, {name}" for name in list(methods)[1:]],
    ]
    report(args.out / "time-series.md", header, rows)


if __name__ == "__main__":
    main()
