"""UCI regression: propagation beside MC dropout on the same weights."""

import math

import numpy as np
import torch
from common import cached, fit, parser, report, start
from data_files import uci
from torch import nn
from tqdm import tqdm

import vpkernels as vp

PUBLISHED = {  # test log-likelihood of MC dropout and of propagation
    "concrete": (-3.120, -3.148),
    "energy": (-1.939, -2.071),
    "kin8nm": (1.085, 1.094),
    "power": (-2.821, -2.842),
    "wine": (-0.950, -0.949),
    "yacht": (-2.296, -2.168),
}


class Rescaled(nn.Module):
    """Standardises the inputs and gives outputs in the targets' own units."""

    def __init__(self, net, x, y):
        super().__init__()
        self.net, self.inputs, self.targets = net, torch.std_mean(x, 0), torch.std_mean(y, 0)

    def standardised(self, x):
        return (x - self.inputs[1]) / self.inputs[0].clamp_min(1e-8)

    def forward(self, x):
        return self.net(self.standardised(x)) * self.targets[0] + self.targets[1]


def trained(x, y, p, epoch_count):
    net = nn.Sequential(
        nn.Dropout(p), nn.Linear(x.shape[1], 50), nn.ReLU(), nn.Dropout(p), nn.Linear(50, 1)
    )
    model = Rescaled(net, x, y)
    targets = (y - model.targets[1]) / model.targets[0]
    fit(net, nn.functional.mse_loss, model.standardised(x), targets, epoch_count, 128, False)
    return model


@torch.no_grad()
def sampled_scores(model, x, y, precisions, samples):
    """For each noise precision, the log-likelihood under the mixture of the draws; and the RMSE."""
    draws = torch.stack([model.train()(x) for _ in range(samples)])
    densities = [-vp.scores.gaussian_nll(draws, y.expand_as(draws), 1 / tau) for tau in precisions]
    likelihoods = [(d.logsumexp(0) - math.log(samples)).mean().item() for d in densities]
    return likelihoods, (draws.mean(0) - y).square().mean().sqrt().item()


def run_split(parts, rates, precisions, epoch_count, samples):
    """The dropout rate, the precision and ρ are chosen on a fifth of the training set."""
    x, y, test_x, test_y = parts
    cut, tried = len(x) * 4 // 5, []
    for p in rates:
        model = trained(x[:cut], y[:cut], p, epoch_count)
        likelihoods, _ = sampled_scores(model, x[cut:], y[cut:], precisions, samples)
        tried += [
            (score, p, tau, model) for score, tau in zip(likelihoods, precisions, strict=True)
        ]
    _, p, tau, candidate = max(tried, key=lambda entry: entry[0])
    candidate = vp.convert(candidate, method="forward", check=False)
    held_out = [(x[cut:], y[cut:])]
    vp.calibrate(candidate, held_out, objective="likelihood", noise_var=1 / tau, progress=False)

    model = trained(x, y, p, epoch_count)
    (sampled,), sampled_rmse = sampled_scores(model, test_x, test_y, [tau], samples)
    with torch.no_grad():
        output = vp.convert(model, method="forward", check=False, rho=candidate.rho.default)(test_x)
    propagated = -vp.scores.gaussian_nll(output, test_y, 1 / tau).mean().item()
    return [sampled, propagated, sampled_rmse, (output.mean - test_y).square().mean().sqrt().item()]


def main():
    options = parser(__doc__, data="folder that holds uci/<set>/data.txt and its index files")
    options.add_argument("--splits", type=int, default=20)
    args = start(options)
    splits, epoch_count, samples = (2, 1, 4) if args.quick else (args.splits, 400, 1000)
    results = {name: [] for name in PUBLISHED}
    for split, name in tqdm([(s, name) for s in range(splits) for name in PUBLISHED], desc="uci"):
        torch.manual_seed(args.seed + split)
        arguments = *uci(args.data, name, split), epoch_count, samples
        path = args.out / f"uci-{name}-{split}-seed{args.seed}.pt"
        results[name].append(cached(path, lambda arguments=arguments: run_split(*arguments)))
    rows = []
    for name, scores in results.items():
        means, errors = np.mean(scores, 0), np.std(scores, 0) / max(1, splits - 1) ** 0.5
        cells = [f"{mean:.3f} ± {error:.3f}" for mean, error in zip(means, errors, strict=True)]
        rows.append(
            [name, splits, cells[0], PUBLISHED[name][0], cells[1], PUBLISHED[name][1], *cells[2:]]
        )
    header = ["set", "splits", "LL, MC dropout", "published", "LL, propagation", "published"]
    report(args.out / "uci.md", [*header, "RMSE, MC dropout", "RMSE, propagation"], rows)


if __name__ == "__main__":
    main()
