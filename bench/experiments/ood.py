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
LONG_RUN = "MC dropout, many samples"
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
        LONG_RUN: lambda x: vp.monte_carlo(top, x, samples=args.samples),
        "Taylor": vp.convert(top, method="forward", check=False, approx="taylor"),
        "probit": vp.convert(top, method="forward", check=False, approx="probit"),
        "exact": vp.convert(top, method="forward", check=False),
        "adjoint": vp.convert(top, check=False, method="adjoint"),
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

        count = args.subset if name == LONG_RUN else None
        results[name] = [in_batches(both_scores, x[:count]) for x in features]
    return results


def aucs(runs, method, score, count):
    """(seeds, sets): how well the score tells each other set from Fashion-MNIST."""

    def auc(familiar, other):
        scores = familiar[:count, score], other[:count, score]
        return roc_auc_score([0] * len(scores[0]) + [1] * len(scores[1]), torch.cat(scores))

    return np.array([[auc(run[method][0], other) for other in run[method][1:]] for run in runs])


def over_seeds(values, sign=""):
    spread = f" ± {np.std(values, ddof=1):.3f}" if len(values) > 1 else ""
    return f"{np.mean(values):{sign}.3f}{spread}"


def against_long_run(runs, method, count):
    """On the long run's images: each score's lead in AUC, averaged over the sets, and the median
    ratio of mean-std on Fashion-MNIST and on the other sets."""
    leads = [aucs(runs, method, s, count) - aucs(runs, LONG_RUN, s, count) for s in (0, 1)]
    ratios = [
        [
            ours[:count, 0] / sampled[:, 0]
            for ours, sampled in zip(run[method], run[LONG_RUN], strict=True)
        ]
        for run in runs
    ]
    groups = [x[0] for x in ratios], [other for x in ratios for other in x[1:]]
    return [
        *[over_seeds(lead.mean(1), "+") for lead in leads],
        *[f"{torch.cat(group).nanmedian():.2f}" for group in groups],
    ]


def main():
    options = parser(__doc__, data="folder that holds mnist/, emnist/, kannada/ and kmnist/")
    options.add_argument("--fashion", type=Path, help=FASHION_HELP)
    options.add_argument(
        "--epochs",
        type=int,
        nargs=2,
        default=[100, 100],
        help="at most, for the sigmoid and the softmax head; 0 leaves one out",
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

    rows, leads = [], []
    for (head, count), epoch_count in zip(seeds.items(), args.epochs, strict=True):
        if epoch_count == 0:
            continue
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
        methods = list(runs[0])[2:]
        for index, score in enumerate(("mean-std", "entropy")):
            for method in methods:
                size = args.subset if method == LONG_RUN else args.images
                shown = method.replace("many", str(args.samples))
                cells = map(over_seeds, aucs(runs, method, index, size).T)
                rows.append([head, score, shown, size, *cells])
        methods.remove(LONG_RUN)
        leads += [[head, m, *against_long_run(runs, m, args.subset)] for m in methods]
    report(args.out / "ood.md", ["head", "score", "method", "images", *OTHER_SETS], rows)
    header = ["lead, mean-std", "lead, entropy", "std ratio, Fashion-MNIST", "other sets"]
    report(args.out / "ood-leads.md", ["head", "method", *header], leads)


if __name__ == "__main__":
    main()
