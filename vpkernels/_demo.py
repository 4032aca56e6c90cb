"""Train a small network to clean up noisy digits, and map where it is unsure."""

from pathlib import Path

import torch
import torch.nn.functional as F
from matplotlib.figure import Figure
from sklearn.datasets import load_digits
from torch import Tensor, nn

from . import Moments, auto, convert, monte_carlo
from ._accuracy import log_std_ratio, variance_floor
from ._fit import seconds_of
from ._survey import describe_backend

_SIDE, _SHOWN = 16, 6
_STEPS, _REFERENCE_SAMPLES, _SECONDS, _TOLERANCE = 400, 400, 40.0, 0.15


def _trained(noisy: Tensor, clean: Tensor) -> nn.Module:
    def block(inputs: int) -> list[nn.Module]:
        return [nn.Conv2d(inputs, 16, 3, padding=1), nn.ReLU(), nn.Dropout(0.2)]

    net = nn.Sequential(*block(1), *block(16), *block(16), nn.Conv2d(16, 1, 3, padding=1))
    optimiser = torch.optim.Adam(net.to(noisy.device).parameters(), 4e-3)
    for rows in torch.randint(len(noisy), (_STEPS, 16)):
        optimiser.zero_grad()
        F.mse_loss(net(noisy[rows]), clean[rows]).backward()
        optimiser.step()
    return net.eval()


def _draw(path: Path, rows: dict[str, Tensor]) -> None:
    figure = Figure(figsize=(9.4, 4.8), layout="constrained")
    grid, maps = figure.subplots(len(rows), _SHOWN), list(rows.values())[2:]
    for index, (axes, (title, images)) in enumerate(zip(grid, rows.items(), strict=True)):
        top, colours = (1.0, "gray") if index < 2 else (float(maps[-1][:_SHOWN].max()), "magma")
        for axis, image in zip(axes, images, strict=False):
            axis.imshow(image[0].cpu(), cmap=colours, vmin=0, vmax=top)
            axis.set(xticks=[], yticks=[])
        axes[0].set_ylabel(title, rotation=0, ha="right", va="center", fontsize=12)
    figure.savefig(path, dpi=100)


@torch.no_grad()
def run_demo(figure: Path) -> None:
    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    digits = torch.tensor(load_digits().images, dtype=torch.float32, device=device)[:, None] / 16
    clean = F.interpolate(digits, _SIDE, mode="bilinear")
    noisy = clean + 0.2 * torch.randn_like(clean)
    print("Training a network with dropout to take the noise out of scikit-learn's digits.")
    with torch.enable_grad():
        net = _trained(noisy[:1500], clean[:1500])
    model = auto(net, noisy[:640].split(32), tolerance=_TOLERANCE, seconds=_SECONDS)
    print(f"\n{model.report}\n")

    test = noisy[-32:]
    reference = monte_carlo(net, test, samples=_REFERENCE_SAMPLES)
    samplers = {n: convert(net, method="sampling", samples=n, check=False) for n in (10, 100)}
    results: dict[str, tuple[Moments, float]] = {}
    print(f"{'on 32 unseen images':24} std error  time (ms)")
    for name, method in {
        "vp.auto": model,
        **{f"{n} samples": s for n, s in samplers.items()},
    }.items():
        results[name] = method(test), seconds_of(lambda method=method: method(test)) * 1e3  # type: ignore[misc]
        error = (
            log_std_ratio(results[name][0].var, reference.var, variance_floor(reference, None))
            .square()
            .mean()
            .sqrt()
        )
        print(f"{name:24} {error:9.3f} {results[name][1]:10.1f}")
    (ours, time), (sampled, sampled_time) = results["vp.auto"], results["100 samples"]
    how = "one pass" if model.method == "forward" else "vp.auto"
    maps = {
        f"uncertainty from\n{how}: {time:.0f} ms": ours.std,
        f"uncertainty from\n100 samples: {sampled_time:.0f} ms": sampled.std,
    }
    _draw(figure, {"noisy input": test, "the network's\noutput": ours.mean, **maps})
    print(
        f"\nStd error: root mean square of log(std / std of {_REFERENCE_SAMPLES} samples).\n"
        f"Backend: {describe_backend(test)}\nFigure: {figure}"
    )
