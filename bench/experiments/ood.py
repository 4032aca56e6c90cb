"""Out-of-distribution detection with a CNN trained on Fashion-MNIST."""

import copy
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from common import cached, epochs, parser, report, start, train_epoch
from data_files import FASHION_HELP, IMAGE_SETS, fashion_mnist, other_images
from networks import paper_cnn
from sklearn.metrics import roc_auc_score
from torch import nn
from tqdm import tqdm

import vpkernels as vp

OTHER_SETS = list(IMAGE_SETS)[1:]
PATIENCE, FIRST_DROPOUT = 10, 5
LOSSES = {
    "sigmoid": lambda logits, y: F.binary_cross_entropy_with_logits(
        logits, F.one_hot(y, 10).float()
    ),
    "softmax": F.cross_entropy,
}


@torch.no_grad()
def in_batches(function, images):
    return torch.cat([function(batch) for batch in images.split(250)])


def train(head, training, validation, path, epoch_count):
    """Returns the weights with the lowest validation loss."""
    net = paper_cnn().to(memory_format=torch.channels_last)
    best, optimiser = copy.deepcopy(net), torch.optim.Adam(net.parameters(), fused=True)
    best.register_buffer("loss_and_epoch", torch.tensor([torch.inf, 0]))
    for epoch in epochs(path, epoch_count, net=net, best=best, optimiser=optimiser):
        if epoch - best.loss_and_epoch[1] > PATIENCE:
            break
        train_epoch(net, optimiser, LOSSES[head], *training, 128)
        loss = LOSSES[head](in_batches(net, validation[0]), validation[1])
        if loss < best.loss_and_epoch[0]:
            best.load_state_dict(
                {**net.state_dict(), "loss_and_epoch": torch.tensor([loss, epoch])}
            )
    return nn.Sequential(*best).eval()


def evaluate(net, head, validation, test, image_sets, args):
    """Both scores of every method on every set. The convolutions are certain, so they run once."""
    features = [in_batches(net[:FIRST_DROPOUT], images) for images in image_sets]
    top = nn.Sequential(*net[FIRST_DROPOUT:], nn.Sigmoid() if head == "sigmoid" else nn.Softmax(-1))
    held_out = in_batches(net[:FIRST_DROPOUT], validation[0][:1000]), validation[1][:1000]
    methods = {
        "MC dropout, 100 samples": lambda x: vp.monte_carlo(top, x, samples=min(100, args.samples)),
        "MC dropout, many samples": lambda x: vp.monte_carlo(top, x, samples=args.samples),
        "Taylor": vp.convert(top, approx="taylor"),
        "probit": vp.convert(top, approx="probit"),
        "exact": vp.convert(top),
        "adjoint": vp.convert(top, method="adjoint"),
    }
    for name in ("probit", "exact"):
        vp.calibrate(methods[name], [held_out], objective="likelihood")
    entropy = vp.scores.sigmoid_entropy if head == "sigmoid" else vp.scores.softmax_entropy
    results = {
        "accuracy": (in_batches(net, test[0]).argmax(1) == test[1]).float().mean().item(),
        "rho": [methods[name].rho.default for name in ("probit", "exact")],
    }
    for name, method in tqdm(methods.items(), desc="methods", leave=False):

        def both_scores(x, method=method):
            output = method(x)
            return torch.stack([vp.scores.mean_std(output), entropy(output)], 1)

        count = args.subset if "many" in name else None
        results[name] = [in_batches(both_scores, x[:count]) for x in features]
    return results


def auc_cells(runs, method, score, count):
    """For each set, the mean over seeds, and their std if there are several."""
    cells = []
    for index in range(1, len(IMAGE_SETS)):
        pairs = [[run[method][i][:count, score] for i in (0, index)] for run in runs]
        aucs = [roc_auc_score([0] * len(a) + [1] * len(b), torch.cat([a, b])) for a, b in pairs]
        cells.append(
            f"{np.mean(aucs):.3f}" + (f" ± {np.std(aucs, ddof=1):.3f}" if aucs[1:] else "")
        )
    return cells


def main():
    options = parser(__doc__, data="folder that holds mnist/, emnist/, kannada/ and kmnist/")
    options.add_argument("--fashion", type=Path, help=FASHION_HELP)
    options.add_argument(
        "--epochs",
        type=int,
        nargs=2,
        default=[100, 100],
        help="at most, for the sigmoid and the softmax head",
    )
    options.add_argument("--images", type=int, default=1000, help="scored from each set")
    options.add_argument("--samples", type=int, default=2000, help="for the long MC run")
    options.add_argument("--subset", type=int, default=150, help="images a set for the long MC run")
    args = start(options)
    seeds = {"sigmoid": 1 if args.quick else 3, "softmax": 1}
    if args.quick:
        args.epochs, args.images, args.samples, args.subset = [1, 1], 16, 4, 8
    folder = args.fashion or args.data / "fashion-mnist"
    images, labels = fashion_mnist(folder, "train")
    test, cut = fashion_mnist(folder, "t10k"), len(images) * 5 // 6
    training, validation = (images[:cut], labels[:cut]), (images[cut:], labels[cut:])
    image_sets = [test[0], *[other_images(args.data, name) for name in OTHER_SETS]]
    image_sets = [x[torch.randperm(len(x))[: args.images]] for x in image_sets]

    rows = []
    for (head, count), epoch_count in zip(seeds.items(), args.epochs, strict=True):
        runs = []
        for seed in range(args.seed, args.seed + count):
            torch.manual_seed(seed)
            name = f"ood-{head}-seed{seed}"
            net = train(head, training, validation, args.out / f"{name}.pt", epoch_count)
            path = args.out / f"{name}-{epoch_count}-{args.images}-{args.samples}-{args.subset}.pt"
            runs.append(
                cached(
                    path, lambda n=net, h=head: evaluate(n, h, validation, test, image_sets, args)
                )
            )
            print(
                f"{name}: accuracy {runs[-1]['accuracy']:.4f}, ρ (probit, exact) {runs[-1]['rho']}"
            )
        for index, score in enumerate(("mean-std", "entropy")):
            for size in (args.images, args.subset):
                for method in list(runs[0])[2:]:
                    if size == args.subset or "many" not in method:
                        shown = method.replace("many", str(args.samples))
                        rows.append(
                            [head, score, size, shown, *auc_cells(runs, method, index, size)]
                        )
    report(args.out / "ood.md", ["head", "score", "images", "method", *OTHER_SETS], rows)


if __name__ == "__main__":
    main()
