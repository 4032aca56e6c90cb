"""Scores from `model.classify` against MC dropout's: BALD picks, pixels and a vocabulary."""

import time
from functools import partial

import torch
from channels import calibrated
from common import cached, report, seconds, start
from data_files import fashion_mnist
from tasks import chosen, task_options

import vpkernels as vp


def sampled_scores(net, x, samples, dim, **kwargs):
    """Expected probabilities and mutual information, by the plain loop."""

    def scores(output):
        p = getattr(output, "logits", output).softmax(dim)
        return p, torch.special.entr(p).sum(dim)

    p, entropy = vp.monte_carlo(
        vp.convert(net, method="forward", check=False, outputs=scores),
        x,
        kwargs,
        samples=samples,
        seed=0,
    )
    return p.mean, torch.special.entr(p.mean).sum(dim) - entropy.mean


def passes(net, x, call):
    plain, ours = seconds(partial(net, x), call)
    return f"{ours / plain:.1f}"


def methods_of(args, name, task):
    try:
        per_channel = calibrated(args, name, task, "channel")[0]
    except NotImplementedError:  # and so is any call of this one
        per_channel = vp.convert(task.net, method="forward", check=False)
    return {
        "forward": vp.convert(task.net, method="forward", check=False),
        "forward, per channel": per_channel,
        "adjoint": vp.convert(task.net, check=False, method="adjoint"),
        **{
            f"{n} samples": vp.convert(task.net, check=False, method="sampling", samples=n, seed=1)
            for n in (10, 30)
        },
    }


def picks(args, name, task):
    x = fashion_mnist(args.fashion or args.data / "fashion-mnist", "t10k")[0][:500]
    path, count = args.out / f"bald-{name}-seed{args.seed}.pt", len(x) // 10
    truth = cached(path, partial(sampled_scores, task.net, x, 4 if args.quick else 400, -1))[1]
    for method, model in methods_of(args, name, task).items():
        top = [
            set(s.topk(count).indices.tolist())
            for s in (truth, model.classify(x).mutual_information)
        ]
        yield [name, method, len(top[0] & top[1]), passes(task.net, x, partial(model.classify, x))]


def pixels(args, name, task):
    x, path = task.test, args.out / f"bald-{name}-seed{args.seed}.pt"
    truth = cached(path, partial(sampled_scores, task.net, x, 200, 1))[1]
    models = {"12 points": vp.convert(task.net, method="points", samples=12, check=False)}
    for count in (10, 50):
        options = {"method": "sampling", "samples": count, "check": False, "seed": 1}
        models[f"{count} samples"] = vp.convert(task.net, **options)
    options = {"class_dim": 1, "seconds": args.seconds, "seed": args.seed}
    vp.calibrate(models["12 points"], task.batches, **options)
    for method, model in models.items():
        classify = partial(model.classify, x, class_dim=1)
        error = (classify().mutual_information - truth).norm() / truth.norm()
        yield [name, method, error.item(), passes(task.net, x, classify)]


def vocabulary(args, name, task):
    """What vp.auto finds for the class scores, with root mean square errors over the tokens."""
    path = args.out / f"bald-{name}-seed{args.seed}.pt"
    truth, information = cached(path, partial(sampled_scores, task.net, (), 300, -1, **task.test))
    options = {"tolerance": 0.15, "class_dim": -1, "seconds": args.seconds, "seed": args.seed}
    began = time.perf_counter()
    model = vp.auto(task.net, task.batches, **options, **task.options)
    took = time.perf_counter() - began
    print(model.report)
    result, entropy = model.classify(**task.test), torch.special.entr(truth).sum(-1)
    errors = result.entropy / entropy - 1, (result.mutual_information / information).log() / 2
    plain, ours = seconds(*[partial(f, **task.test) for f in (task.net, model.classify)], laps=3)
    errors = [error.square().mean().sqrt().item() for error in errors]
    yield [model.report.chosen.name, *errors, f"{ours / plain:.1f}", round(took)]


PARTS = {"small CNN": picks, "MLP": picks, "U-Net": pixels, "distilgpt2": vocabulary}
HEADERS = {
    picks: ["model", "method", "of the top 50", "passes"],
    pixels: ["model", "method", "relative error of BALD", "passes"],
    vocabulary: [
        "choice",
        "relative error of the entropy",
        "log error of √BALD",
        "passes",
        "search (s)",
    ],
}


@torch.no_grad()
def main():
    args, tables = start(task_options(__doc__)), {}
    for name, task in chosen(args, PARTS):
        tables.setdefault(PARTS[name], []).extend(PARTS[name](args, name, task))
    for part, rows in tables.items():
        report(args.out / f"{part.__name__}.md", HEADERS[part], rows)


if __name__ == "__main__":
    main()
