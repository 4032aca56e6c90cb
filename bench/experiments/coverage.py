"""How often vp.conformal covers the targets, and how wide it is beside a constant width."""

import math
import sys
from functools import partial
from pathlib import Path

import torch
from common import cached, report, start
from data_files import fashion_mnist, uci
from tasks import TASKS, task_options
from uci import PUBLISHED, trained

import vpkernels as vp
from vpkernels._bench.timing import Race

sys.path.append(str(Path(__file__).parent.parent))

LEVELS = (0.8, 0.9, 0.95)


def constant_width(net, x, y, level):
    """Split conformal prediction around the plain network, on all of the labelled rows."""
    errors = (net(x) - y).abs().flatten().sort().values
    return 2 * errors[min(math.ceil((len(errors) + 1) * level), len(errors)) - 1]


def regression(net, labelled, test):
    """For each level: the coverage, the mean width, and the constant width."""
    model, found = vp.convert(net), []
    for level in LEVELS:
        result = vp.conformal(model, [labelled], coverage=level, progress=False)(test[0])
        covered = ((result.low <= test[1]) & (test[1] <= result.high)).float().mean()
        width = (result.high - result.low).mean()
        found.append([covered, width, constant_width(net, *labelled, level)])
    return torch.tensor(found)


def uci_split(args, name, split):
    """A quarter of the training set is kept back for vp.conformal."""
    (x, y, *test), _, _ = uci(args.data, name, split)
    if args.quick:
        x, y = x.repeat(6, 1), y.repeat(6, 1)
    torch.manual_seed(split)
    order = torch.randperm(len(x))
    kept, rest = order[: len(x) // 4], order[len(x) // 4 :]
    with torch.enable_grad():
        epochs = 1 if args.quick else max(60_000 // len(rest), 8)
        net = trained(x[rest], y[rest], 0.05, epochs).eval()
    return regression(net, (x[kept], y[kept]), test)


def varying_noise(args, split):
    """Targets whose noise grows with the input's size, as dropout's does."""
    torch.manual_seed(split)
    x = torch.randn(4000, 4) * torch.tensor([0.2, 1.5])[torch.randint(2, (4000, 1))]
    y = x.sum(1, keepdim=True) + 0.2 * x.norm(dim=1, keepdim=True) * torch.randn(4000, 1)
    with torch.enable_grad():
        net = trained(x[:2000], y[:2000], 0.05, 1 if args.quick else 20).eval()
    return regression(net, (x[2000:3000], y[2000:3000]), (x[3000:], y[3000:]))


def fashion_split(args, model, split):
    """For each level: the coverage, the mean set size, and that of the plain network's softmax."""
    x, y = fashion_mnist(args.fashion or args.data / "fashion-mnist", "t10k")
    x, y = (x.repeat(4, 1, 1, 1), y.repeat(4)) if args.quick else (x, y)
    order = torch.randperm(len(x), generator=torch.Generator().manual_seed(split))
    (kept, test, *_), found = order.split(len(x) // (2 if args.quick else 5)), []
    for level in LEVELS:
        batches = zip(x[kept].split(250), y[kept].split(250), strict=True)
        predictor = vp.conformal(model, batches, coverage=level, progress=False)
        covered = predictor(x[test]).members.gather(1, y[test, None]).float().mean()
        (output,) = predictor.report.outputs
        found.append([covered, output.ours.size, output.plain.size])
    return torch.tensor(found)


def overhead(model, call, x, y):
    """The time of a predictor's call at batch 64, over that of `call`."""
    predictor = vp.conformal(model, [(x, y)], progress=False)
    race = Race({"call": partial(call, x[:64]), "predictor": partial(predictor, x[:64])})
    for _ in range(15):
        race.lap()
    return race.medians()["predictor"] / race.medians()["call"]


@torch.no_grad()
def main():
    options = task_options(__doc__)
    options.add_argument("--splits", type=int, default=20)
    args, rows = start(options), []
    task = TASKS["MLP"](args)
    model = vp.convert(task.net, method="forward", check=False)
    vp.calibrate(model, task.batches[:2], samples=4 if args.quick else 100, seed=0, progress=False)
    sets = {name: partial(uci_split, args, name) for name in PUBLISHED}
    sets["noise that varies"] = partial(varying_noise, args)
    sets["Fashion-MNIST"] = partial(fashion_split, args, model)
    for name, measure in sets.items():
        paths = [
            args.out / f"coverage-{name}-{i}.pt" for i in range(1 if args.quick else args.splits)
        ]
        means = torch.stack([cached(p, partial(measure, i)) for i, p in enumerate(paths)]).mean(0)
        coverages = [f"{value:.1%}" for value in means[:, 0]]
        rows.append([name, *coverages, *[f"{a / b:.2f}" for _, a, b in means]])
    levels = [f"{what} at {level:.0%}" for what in ("coverage", "size") for level in LEVELS]
    report(args.out / "coverage.md", ["data", *levels], rows)
    x = task.test
    y = task.net(x)
    times = overhead(model, model, x, y), overhead(model, model.classify, x, y.argmax(1))
    print("A call takes {:.2f} times the model's, and {:.2f} times classify's.".format(*times))


if __name__ == "__main__":
    main()
