"""What the experiments share: options, resumable steps, training and output."""

import argparse
import timeit
from pathlib import Path

import matplotlib
import torch
from tqdm import tqdm

matplotlib.use("Agg")


def parser(description, data=None):
    """`data` describes the folder that the experiment reads, if it reads one."""
    options = argparse.ArgumentParser(description=description)
    options.add_argument("--out", type=Path, default=Path("results"), help="folder for results")
    options.add_argument("--quick", action="store_true", help="a tiny run, to check the code")
    options.add_argument("--seed", type=int, default=0)
    options.add_argument("--data", type=Path, required=bool(data), help=data or "not needed")
    return options


def start(options):
    args = options.parse_args()
    args.out = args.out / "quick" if args.quick else args.out
    args.out.mkdir(parents=True, exist_ok=True)
    torch.manual_seed(args.seed)
    return args


def save(value, path):
    """An interruption leaves the old file or the new one, never half of one."""
    partial = path.with_suffix(".partial")
    torch.save(value, partial)
    partial.replace(path)


def cached(path, compute):
    """Resumption: a step whose file exists is not run again. Delete the file to repeat it."""
    if not path.exists():
        save(compute(), path)
    return torch.load(path)


def epochs(path, count, **stateful):
    """Count epochs, saving the objects' state after each and resuming from the last one saved."""
    done = 0
    if path.exists():
        saved = torch.load(path)
        done = saved["done"]
        if done > count:
            raise SystemExit(
                f"{path} has trained for {done} epochs, not {count}: use another --out"
            )
        torch.set_rng_state(saved["random"])
        for name, item in stateful.items():
            item.load_state_dict(saved[name])
    for epoch in tqdm(range(done, count), desc=path.stem, initial=done, total=count, unit="epoch"):
        yield epoch
        states = {name: item.state_dict() for name, item in stateful.items()}
        save({"done": epoch + 1, "random": torch.get_rng_state(), **states}, path)


def train_epoch(net, optimiser, loss, inputs, targets, batch_size):
    net.train()
    for batch in torch.randperm(len(inputs)).split(batch_size):
        optimiser.zero_grad()
        loss(net(inputs[batch]), targets[batch]).backward()
        optimiser.step()
    net.eval()


def fit(net, loss, inputs, targets, epoch_count, batch_size, progress=True, **adam):
    optimiser = torch.optim.Adam(net.parameters(), fused=True, **adam)
    for _ in tqdm(range(epoch_count), desc="training", leave=False, disable=not progress):
        train_epoch(net, optimiser, loss, inputs, targets, batch_size)
    return net


def variance_floor(var):
    """A std counts as at least 5% of its column's root mean square. Over 100 columns are pooled."""
    axis = 1 if var.dim() > 3 else var.dim() - 1
    if var.dim() < 2 or var.shape[axis] > 100:
        return 0.05**2 * var.mean()
    typical = var.mean([other for other in range(var.dim()) if other != axis], keepdim=True)
    return torch.where(typical > 0, 0.05**2 * typical, 1e-6 * var.mean())


def std_error(ours, reference):
    """Root mean square of log(std / reference std)."""
    floor = variance_floor(reference.var)
    ratio = ours.var.clamp_min(floor) / reference.var.clamp_min(floor)
    return (ratio.log() / 2).square().mean().sqrt().item()


def mean_error(ours, reference):
    """Root mean square distance between the means, in the reference's stds."""
    var = reference.var.clamp_min(variance_floor(reference.var))
    return ((ours.mean - reference.mean).square() / var).mean().sqrt().item()


def report(path, header, rows, digits=3):
    """Print a Markdown table and write it to `path`."""
    cells = [[f"{c:.{digits}f}" if isinstance(c, float) else str(c) for c in row] for row in rows]
    lines = [header, ["---"] * len(header), *cells]
    text = "".join(f"| {' | '.join(line)} |\n" for line in lines)
    path.write_text(text, encoding="utf-8")
    print(f"\n{text}\nWritten to {path}")


def save_figure(figure, path):
    figure.savefig(path, dpi=90)
    print(f"Written to {path}")


def draw_band(axis, x, output, noise_var=0.0, **style):
    """The mean and two stds on either side."""
    mean, std = output.mean.flatten(), (output.var.flatten() + noise_var).sqrt()
    (line,) = axis.plot(x.flatten(), mean, linewidth=1.2, **style)
    axis.fill_between(
        x.flatten(), mean - 2 * std, mean + 2 * std, color=line.get_color(), alpha=0.25, linewidth=0
    )


@torch.no_grad()
def seconds(*calls, laps=7):
    """The median time of each call. They take turns, so that noise hits them alike."""
    times = [[timeit.timeit(call, number=1) for call in calls] for _ in range(laps)]
    return torch.tensor(times).median(0).values.tolist()
