"""Writes what users of the installed release would have stored. Run it once for each format.

format-1 was written by commit d783c13 with torch 2.11, and holds the first three models only.
format-2 was written by commit 6631d55 with torch 2.14, and holds the first six.
format-3 was written by version 0.2.0 with torch 2.14, and holds the first eight.
format-4 was written by version 0.3.0 with torch 2.14. Never write a folder again.
"""

import sys
from pathlib import Path

import torch
from torch import nn

import vpkernels as vp


def net():
    return nn.Sequential(
        *(nn.Conv1d(2, 2, 2), nn.Dropout(0.2), nn.ReLU(), nn.MaxPool1d(2), nn.Linear(2, 3)),
        nn.GRU(3, 2, 2, dropout=0.1, batch_first=True),
    )


def predictor(batches):
    labelled = [(x, torch.randn(len(x), 2, 3)) for x in batches]
    return vp.conformal(vp.convert(net()[:5], rho=0.1, check=False), labelled, progress=False)


def ensemble():
    return vp.ensemble([net()[:5], vp.convert(net()[:5], method="forward", check=False)])


def save_program(model, x, path):
    program = torch.export.export(model, (x,))
    for part in program.graph_module.modules():
        for node in part.graph.nodes:
            node.meta.pop("stack_trace", None)
    torch.export.save(program, path)


def save_reports(path):
    """From format 3 on, with the errors that each gave."""
    model, batches = vp.convert(net()[:5], rho=0.0), torch.randn(320, 2, 5).split(64)
    fitted, compared = vp.calibrate(model, batches, progress=False), vp.compare(model, batches[0])
    reports = fitted, compared, model.report
    torch.save(
        (reports, [fitted.after.std_error, compared.std_error, model.report.std_error]), path
    )


@torch.no_grad()
def main(folder):
    torch.manual_seed(0)
    x, calibrated = torch.randn(2, 2, 5), vp.convert(net(), rho=0.05, approx=vp.Probit(0.368))
    calibrated.rho["4.weight"] = 0.5
    batches = torch.randn(640, 2, 5).split(64)
    channels = vp.convert(net()[:5], rho=1.0, approx="taylor")  # for a fit to improve on
    assert vp.calibrate(channels, batches, per="channel", seconds=20, progress=False).is_stored
    points = vp.convert(net()[:5], method="points", samples=4)
    assert vp.calibrate(points, batches, seconds=20, progress=False).is_stored
    models = {
        "calibrated": calibrated,
        "adjoint": vp.convert(net()[:5], method="adjoint", weight_var={"4.bias": torch.ones(3)}),
        "layers": nn.Sequential(
            vp.nn.GaussianLinear(5, 3, rho=0.1), vp.nn.LSTM(3, 2, recurrent_dropout=0.2, rho=0.2)
        ).eval(),
        "channels": channels,
        "sampling": vp.convert(net()[:5], method="sampling", samples=12, seed=3, noise=["1"]),
        "auto": vp.auto(net()[:5], batches, tolerance=0.2, seconds=20, seed=1, progress=False),
        "checked": vp.convert(net()[:5]),
        "conformal": predictor(batches),
        "points": points,
        "ensemble": ensemble(),
    }
    models["checked"](batches[0])  # which settles its verdict
    torch.save(
        {"x": x, **{name: model(x) for name, model in models.items()}}, folder / "results.pt"
    )
    torch.save(models, folder / "models.pt")
    torch.save({name: model.state_dict() for name, model in models.items()}, folder / "states.pt")
    for name in ("calibrated", "channels", "layers", "conformal", "points"):
        save_program(models[name], x, folder / f"{name}.pt2")
    save_reports(folder / "reports.pt")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
