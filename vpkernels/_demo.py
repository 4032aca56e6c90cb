"""Train a dropout CNN on seven of scikit-learn's digits; its uncertainty should flag the others."""

import time
from collections.abc import Callable
from pathlib import Path

import torch
from matplotlib.figure import Figure
from sklearn.datasets import load_digits
from sklearn.metrics import roc_auc_score
from torch import Tensor, nn

from . import Moments, calibrate, convert, monte_carlo, scores
from ._evaluate.std_error import log_std_ratio
from ._survey import describe_backend

_KNOWN_CLASSES = 7
_REFERENCE_SAMPLES = 2000


def _trained_cnn(images: Tensor, labels: Tensor) -> nn.Module:
    net = nn.Sequential(
        *(nn.Conv2d(1, 16, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2), nn.Dropout(0.25)),
        *(nn.Conv2d(16, 32, 3, padding=1), nn.ReLU(), nn.Flatten(), nn.Dropout(0.25)),
        *(nn.Linear(512, 64), nn.ReLU(), nn.Dropout(0.5), nn.Linear(64, _KNOWN_CLASSES)),
    ).to(images.device)
    optimiser = torch.optim.Adam(net.parameters(), 2e-3)
    for _ in range(40):
        for batch in torch.randperm(len(images)).split(64):
            optimiser.zero_grad()
            nn.functional.cross_entropy(net(images[batch]), labels[batch]).backward()
            optimiser.step()
    return net.eval()


def _timed(estimate: Callable[[], Moments], repeats: int) -> tuple[Moments, float]:
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        result = estimate().rearrange(Tensor.cpu)  # which waits for a GPU
        times.append(time.perf_counter() - start)
    return result, min(times)


def _draw(path: Path, ours: Moments, reference: Moments, score: Tensor, unseen: Tensor) -> None:
    figure = Figure(figsize=(9, 3.8), layout="constrained")
    left, right = figure.subplots(1, 2)
    left.scatter(reference.std, ours.std, s=4, alpha=0.3, linewidths=0)
    left.axline((0, 0), slope=1, color="black", linewidth=0.8)
    left.set(
        xlabel=f"std of {_REFERENCE_SAMPLES} samples", ylabel="std from one pass", title="Logits"
    )
    bins = torch.linspace(0, float(score.max()), 30).tolist()
    right.hist(score[~unseen], bins, alpha=0.7, label="digits 0 to 6, trained on")
    right.hist(score[unseen], bins, alpha=0.7, label="digits 7 to 9, never seen")
    right.set(
        xlabel="mutual information (nats)", ylabel="images", title="Uncertainty from one pass"
    )
    right.legend()
    figure.savefig(path, dpi=120)


def run_demo(figure: Path) -> None:
    torch.manual_seed(0)
    digits = load_digits()
    order = torch.randperm(len(digits.target))
    images = torch.tensor(digits.images, dtype=torch.float32)[order, None] / 16
    labels = torch.tensor(digits.target)[order]
    known = labels[:1300] < _KNOWN_CLASSES
    train, test, truth = images[:1300][known], images[1300:], labels[1300:]
    device = "cuda" if torch.cuda.is_available() else "cpu"
    train, test = train.to(device), test.to(device)
    unseen = truth >= _KNOWN_CLASSES
    print(
        f"Training on {len(train)} images of the digits 0 to 6; testing on {len(test)} of all ten."
    )
    net = _trained_cnn(train, labels[:1300][known].to(device))

    model, adjoint = convert(net), convert(net, method="adjoint")
    calibrate(model, [train[:256]], progress=False)
    with torch.no_grad():
        reference = monte_carlo(net, test, samples=_REFERENCE_SAMPLES).rearrange(Tensor.cpu)
        results = {
            "MC dropout, 10 samples": _timed(lambda: monte_carlo(net, test, samples=10), 3),
            "MC dropout, 100 samples": _timed(lambda: monte_carlo(net, test, samples=100), 1),
            "vpkernels, one pass": _timed(lambda: model(test), 5),
            "vpkernels, adjoint": _timed(lambda: adjoint(test), 3),
        }
    print(f"\n{'':24} accuracy  OOD AUC  std error  time (ms)")
    for name, (logits, seconds) in results.items():
        accuracy = (logits.mean.argmax(1) == truth)[~unseen].float().mean()
        auc = roc_auc_score(unseen, scores.mutual_information(logits))
        error = log_std_ratio(logits.var, reference.var).square().mean().sqrt()
        print(f"{name:24} {accuracy:8.3f} {auc:8.3f} {error:10.3f} {seconds * 1e3:10.1f}")
    print(
        "\nOOD AUC: how well mutual information tells the unseen digits from the others.\n"
        f"Std error: root mean square of log(std / std of {_REFERENCE_SAMPLES} samples).\n"
        f"Backend: {describe_backend(test)}"
    )
    ours = results["vpkernels, one pass"][0]
    _draw(figure, ours, reference, scores.mutual_information(ours), unseen)
    print(f"Figure: {figure}")
