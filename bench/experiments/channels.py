"""Calibration per site and per channel, on trained models and inputs that it has not seen."""

import time
from functools import partial

import torch
from common import cached, mean_error, report, seconds, start, std_error
from scipy.stats import spearmanr
from sklearn.metrics import roc_auc_score
from tasks import call, chosen, reference, task_options

import vpkernels as vp

MODELS = [
    *("MLP", "small CNN", "CNN with Dropout2d", "LSTM, tied masks", "TCN forecaster", "U-Net"),
    "SegResNet",
]


def calibrated(args, name, task, per):
    """The model and the seconds that its calibration took."""
    model = vp.convert(task.net, method="forward", check=False, **task.options)

    def fit():
        began, options = (
            time.perf_counter(),
            {"seconds": 0.5, "samples": 4} if args.quick else {"seconds": args.seconds},
        )
        vp.calibrate(model, task.batches, per=per, seed=args.seed, **options)
        return model.rho.state_dict(), time.perf_counter() - began

    state, took = cached(args.out / f"calibration-{name}-{per}-seed{args.seed}.pt", fit)
    model.rho.load_state_dict(state)
    return model, took


def passes(task, model):
    with vp.propagate(task.net, False):
        plain, ours = seconds(*[partial(call, m, task.test) for m in (task.net, model)], laps=11)
    return f"{ours / plain:.1f}"


def aucs(task, model):
    """How well an input's mean mutual information, and its logits' mean std, tell the other data
    set from the familiar one."""
    results = [model.classify(batch, class_dim=1) for batch in (task.test, task.unfamiliar)]
    labels = [0] * len(task.test) + [1] * len(task.unfamiliar)
    scores = zip(*[(r.mutual_information, r.logits.std) for r in results], strict=True)
    return [roc_auc_score(labels, torch.cat(s).reshape(len(labels), -1).mean(1)) for s in scores]


def refinement(task, truth):
    """Rows for the LSTM that samples h, without calibration."""
    for count in (None, 10, 100):
        task.net.lstm.h_samples, model = count, vp.convert(task.net, method="forward", check=False)
        ours = call(model, task.test)
        yield [
            count or "none",
            std_error(ours, truth),
            mean_error(ours, truth),
            passes(task, model),
        ]
    task.net.lstm.h_samples = None


@torch.no_grad()
def main():
    args = start(task_options(__doc__))
    familiar, unfamiliar, refined = [], [], []
    for name, task in chosen(args, MODELS):
        by_site, (model, took) = (
            calibrated(args, name, task, "site")[0],
            calibrated(args, name, task, "channel"),
        )
        truth, ours = reference(args, name, task), call(model, task.test)
        before = std_error(call(by_site, task.test), truth)
        # Of each row's or pixel's std, averaged over its channels.
        axis = 1 if ours.std.dim() == 4 else -1
        rank = spearmanr(ours.std.mean(axis).flatten(), truth.std.mean(axis).flatten()).statistic
        errors = std_error(ours, truth), mean_error(ours, truth), f"{rank:.2f}"
        familiar.append([name, before, *errors, passes(task, model), round(took)])
        if task.unfamiliar is not None:
            other = reference(args, name, task, "unfamiliar")
            errors = [std_error(call(m, task.unfamiliar), other) for m in (by_site, model)]
            sampler = vp.convert(
                task.net, check=False, method="sampling", samples=100, seed=args.seed
            )
            pairs = zip(aucs(task, model), aucs(task, sampler), strict=True)
            unfamiliar.append([name, *errors, *[f"{a:.3f} ({b:.3f})" for a, b in pairs]])
        if name.startswith("LSTM"):
            refined = list(refinement(task, truth))
        print(familiar[-1], unfamiliar[-1:], flush=True)
    header = ["std error, per site", "per channel", "mean error", "rank correlation", "passes"]
    report(args.out / "channels.md", ["model", *header, "fit (s)"], familiar)
    header = ["model", "std error, per site", "per channel", "AUC, BALD", "AUC, logits' std"]
    report(args.out / "unfamiliar.md", header, unfamiliar)
    report(args.out / "refinement.md", ["h_samples", "std error", "mean error", "passes"], refined)


if __name__ == "__main__":
    main()
