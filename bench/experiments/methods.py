"""Accuracy and cost of each method on networks trained on Fashion-MNIST, and on DistilBERT."""

import warnings
from functools import partial

import matplotlib.pyplot as plt
import networks
import numpy as np
import torch
from common import cached, fit, parser, report, save_figure, seconds, start, std_error
from data_files import fashion_mnist
from scipy.stats import spearmanr
from torch import nn

import vpkernels as vp

COUNTS = [3, 10, 30, 100, 300]
REVIEWS = [  # written by a language model for this benchmark
    "A warm, funny and wonderfully acted film.",
    "Dull.",
    "It is not as bad as the trailer suggests, though that is faint praise.",
    "I wanted to like it more than I did.",
    "The plot makes no sense, and I loved every minute.",
    "Two hours that I will never get back.",
    "Competent, polished and entirely forgettable.",
    "The film opens on Friday.",
    "Her performance almost saves it.",
    "A small story, told with patience and great care.",
    "Neither a triumph nor a disaster.",
    "The jokes land about half of the time.",
    "Beautiful to look at, painful to listen to.",
    "You could do worse on a rainy afternoon.",
    "An ambitious mess.",
    "By the end the whole audience was in tears.",
]


MODELS = {  # with their epochs and learning rates
    "MLP": (networks.deep_mlp, 8, 1e-3),
    "small CNN": (networks.small_cnn, 3, 2e-3),
    "CNN with Dropout2d": (networks.channel_dropout_cnn, 3, 2e-3),
    "LSTM": (networks.RowLSTM, 3, 2e-3),
    "TransformerEncoder": (networks.RowTransformer, 2, 2e-3),
}


def sampling(net, samples):
    return vp.convert(net, method="sampling", samples=samples)


def prepare(make, epoch_count, rate, training, x, samples, has_forward_method):
    """All that is slow and independent of timing: weights, references and the calibration."""
    net = fit(make(), nn.functional.cross_entropy, *training, epoch_count, 128, lr=rate)
    reference, model = vp.monte_carlo(net, x, samples=samples), vp.convert(net)
    if has_forward_method:
        vp.calibrate(model, [training[0][: 4 * len(x)]], samples=min(100, samples))
    curve = [std_error(sampling(net, min(n, samples))(x), reference) for n in COUNTS]
    return {
        "state": model.state_dict(),
        "weights": net.state_dict(),
        "reference": reference,
        "curve": curve,
    }


def samples_worth(error, curve):
    """Read off MC dropout's measured curve, which falls as 1 / √samples beyond its end."""
    counts, errors = np.log([*COUNTS, COUNTS[-1] * 100]), np.log([*curve, curve[-1] / 10])
    return max(2, round(np.exp(np.interp(-np.log(error), -errors, counts))))


@torch.no_grad()
def measure(net, saved, x, has_forward_method):
    """For each method its std error and seconds, and the seconds of a plain forward pass."""
    methods = {"adjoint": vp.convert(net, method="adjoint")}
    if has_forward_method:
        methods = {
            "forward, ρ = 0": vp.convert(net),
            "forward, calibrated": vp.convert(net),
            **methods,
        }
        methods["forward, calibrated"].load_state_dict(saved["state"])
    with vp.propagate(net, False):
        plain, *times = seconds(*[partial(f, x) for f in (net, *methods.values())], laps=15)
    errors = [std_error(method(x), saved["reference"]) for method in methods.values()]
    return dict(zip(methods, zip(errors, times, strict=True), strict=True)), plain


@torch.no_grad()
def against_sampling(name, net, x, results, curve, axis):
    times = seconds(*[partial(sampling(net, count), x) for count in COUNTS], laps=3)
    axis.loglog(np.array(times) * 1e3, curve, "o-", color="grey", label="sampling")
    for count, time, error in zip(COUNTS, times, curve, strict=True):
        axis.annotate(
            count, (time * 1e3, error), xytext=(4, 4), textcoords="offset points", color="grey"
        )
    rows = []
    for (method, (error, time)), marker in zip(results.items(), "sD*", strict=True):
        axis.loglog(time * 1e3, error, marker, markersize=9, label=method)
        worth = samples_worth(error, curve)
        timed = min(worth, 100)  # beyond this the time is proportional to the count
        (sampled,) = seconds(partial(sampling(net, timed), x), laps=3)
        rows.append([name, method, worth, f"{sampled * worth / timed / time:.1f}×"])
    axis.set(title=f"{name}, batch {len(x)}", xlabel="time (ms)", ylabel="std error")
    return rows


@torch.no_grad()
def distilbert_row(args):
    import transformers

    name = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    net = transformers.AutoModelForSequenceClassification.from_pretrained(name)
    batch = dict(
        transformers.AutoTokenizer.from_pretrained(name)(REVIEWS, padding=True, return_tensors="pt")
    )
    reference = cached(
        args.out / f"methods-distilbert-{args.bert_samples}-seed{args.seed}.pt",
        lambda: vp.monte_carlo(net, (), batch, samples=args.bert_samples).logits,
    )
    model = vp.convert(net, method="adjoint")
    logits, (plain, time) = (
        model(**batch).logits,
        seconds(lambda: net(**batch), lambda: model(**batch), laps=5),
    )
    rank = spearmanr(logits.std.mean(1), reference.std.mean(1)).statistic
    cell = f"{std_error(logits, reference):.3f} at {time / plain:.1f}; rank correlation {rank:.2f}"
    return ["DistilBERT, SST-2", "refused", "refused", cell]


def main():
    options = parser(__doc__, data="folder with Fashion-MNIST's four idx files")
    options.add_argument("--bert-samples", type=int, default=600, help="0 leaves DistilBERT out")
    args = start(options)
    warnings.filterwarnings("ignore", ".*shares one")
    training, x = (
        fashion_mnist(args.data, "train"),
        fashion_mnist(args.data, "t10k")[0][: 2 if args.quick else 64],
    )
    figure, axes = plt.subplots(1, 2, figsize=(10, 4), layout="constrained")
    rows, speed_ups, panels = [], [], iter(axes)
    for name, (make, epoch_count, rate) in MODELS.items():
        torch.manual_seed(args.seed)
        has_forward_method = make is not networks.RowTransformer
        settings = (
            make,
            1 if args.quick else epoch_count,
            rate,
            training,
            x,
            4 if args.quick else 4000,
        )
        saved = cached(
            args.out / f"methods-{make.__name__}-seed{args.seed}.pt",
            partial(prepare, *settings, has_forward_method),
        )
        net = make().eval()
        net.load_state_dict(saved["weights"])
        results, plain = measure(net, saved, x, has_forward_method)
        cells = [f"{error:.3f} at {time / plain:.1f}" for error, time in results.values()]
        rows.append([name, *["refused"] * (3 - len(cells)), *cells])
        if name in ("MLP", "small CNN"):
            speed_ups += against_sampling(name, net, x, results, saved["curve"], next(panels))
    axes[0].legend(loc="upper right", fontsize="small")
    save_figure(figure, args.out / "accuracy-time.png")
    if args.bert_samples and not args.quick:
        rows.append(distilbert_row(args))
    report(
        args.out / "methods.md", ["model", "forward, ρ = 0", "forward, calibrated", "adjoint"], rows
    )
    header = ["model", "method", "samples of equal accuracy", "faster than those"]
    report(args.out / "equal-accuracy.md", header, speed_ups)


if __name__ == "__main__":
    main()
