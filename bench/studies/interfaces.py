"""What the functions around a model add to its own calls, on small and large inputs."""

import sys
from functools import partial
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn

import vpkernels as vp
from vpkernels._bench.timing import median_seconds, settle_the_allocator

sys.path.append(str(Path(__file__).parent.parent))
from measure import peak_bytes


def mlp(width, outputs=10):
    return nn.Sequential(
        nn.Linear(width, width), nn.ReLU(), nn.Dropout(0.2), nn.Linear(width, outputs)
    ).eval()


def converted(width, outputs=10):
    return vp.convert(mlp(width, outputs), method="forward", check=False)


def ensemble(x):
    members = [mlp(x.shape[1]) for _ in range(5)]
    return partial(vp.ensemble(members), x), lambda: torch.var_mean(
        torch.stack([m(x) for m in members]), 0
    )


def classify(x):
    model = converted(x.shape[1])
    return partial(vp.classify, model, x), partial(model.classify, x)


def pool(x):
    model, batches = converted(x.shape[1]), [x] * 16
    ours = partial(vp.score_pool, model, batches, progress=False)
    return ours, lambda: torch.cat([model.classify(b).mutual_information for b in batches])


def predictor(x):
    model, rows = converted(x.shape[1]), torch.randn(64, x.shape[1])
    fitted = vp.conformal(model, [(rows, torch.randn(64, 10))], progress=False)
    return partial(fitted, x), partial(model, x)


def torch_call(x):
    y = vp.Moments(x, x.square())
    return partial(F.relu, y), partial(vp.functional.relu, y)


def mark(x):
    y = vp.Moments(x, x.square())
    return partial(vp.functional.relu, y), partial(vp.functional.relu.__wrapped__, y)


ROWS = {
    "`vp.ensemble` of five, over their moments by hand": ensemble,
    "`vp.classify`, over `model.classify`": classify,
    "`score_pool` of 16 batches, over a loop of `classify`": pool,
    "a conformal predictor, over its model": predictor,
    "`F.relu` on Moments, over `vp.functional.relu`": torch_call,
    "`vp.functional.relu`, over the same without the mark of shared noise": mark,
}


def ratio(ours, other, laps=9):
    seconds = median_seconds({"ours": ours, "other": other}, laps)
    return seconds["ours"] / seconds["other"]


def conformal_fit(columns):
    rows = [(torch.randn(500, 64), torch.randn(500, columns))]
    return partial(vp.conformal, converted(64, columns), rows, progress=False)


def pool_bytes(model, batches):
    stream = (torch.randn(256, 64) for _ in range(batches))
    return peak_bytes(partial(vp.score_pool, model, stream, progress=False))


@torch.no_grad()
def main():
    torch.manual_seed(0)
    settle_the_allocator()
    print("| time of | 8 rows of 64 | 512 rows of 1,024 |\n| --- | --- | --- |")
    for name, make in ROWS.items():
        ratios = [ratio(*make(torch.randn(shape))) for shape in ((8, 64), (512, 1024))]
        print(f"| {name} | {ratios[0]:.2f} | {ratios[1]:.2f} |", flush=True)
    wider = ratio(conformal_fit(1000), conformal_fit(100), laps=3)
    print(f"\nvp.conformal takes {wider:.1f} times as long on 1,000 columns as on 100.")
    model = converted(64)
    model.classify(torch.randn(256, 64))
    for batches in (20, 400):
        peak, scores = pool_bytes(model, batches) / 2**20, batches * 256 * 4 / 2**20
        print(f"score_pool holds {peak:.2f} MiB for {scores:.2f} MiB of scores.")


if __name__ == "__main__":
    main()
