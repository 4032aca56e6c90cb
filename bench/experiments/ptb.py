"""Penn Treebank: the plain network, MC dropout and propagation on the same weights."""

import copy
from functools import partial

import torch
import torch.nn.functional as F
from common import cached, epochs, parser, report, start
from data_files import penn_treebank
from torch import nn
from tqdm import tqdm

import vpkernels as vp

STEPS, BATCH = 35, 20
CONTROL_WORDS, OVERFITTING_EPOCHS = 7000, 12


class LanguageModel(nn.Module):
    def __init__(self, words, units, tied):
        super().__init__()
        self.embed = vp.nn.Embedding(words, units, dropout=0.2)
        self.lstm = vp.nn.LSTM(
            units, units, 2, input_dropout=0.35, recurrent_dropout=0.2, tied=tied, rho=0
        )
        self.head = vp.nn.Linear(units, words, dropout=0.35, rho=0)
        for parameter in self.parameters():
            nn.init.uniform_(parameter, -0.05, 0.05)

    def forward(self, tokens, state):
        outputs, state = self.lstm(self.embed(tokens), state)
        return self.head(outputs), state


def windows(tokens):
    columns = tokens[: len(tokens) // BATCH * BATCH].view(BATCH, -1).T
    return list(zip(columns[:-1].split(STEPS), columns[1:].split(STEPS), strict=True))


def train(model, tokens, path, epoch_count):
    optimiser = torch.optim.SGD(model.parameters(), 1.0, weight_decay=1e-7)
    for epoch in epochs(path, epoch_count, model=model):
        optimiser.param_groups[0]["lr"], state = 1.2 ** -max(0, epoch - 5), None
        for inputs, targets in tqdm(windows(tokens), leave=False, mininterval=5):
            logits, state = model(inputs, state)
            state = [part.detach() for part in state]
            optimiser.zero_grad()
            loss = F.cross_entropy(logits.flatten(0, 1), targets.flatten(), reduction="sum")
            (loss / BATCH).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 5)
            optimiser.step()


@torch.no_grad()
def target_probabilities(model, tokens, temperature=1.0):
    found, state = [], None
    for inputs, targets in windows(tokens):
        logits, state = model(inputs, state)
        logits = logits / temperature
        is_uncertain = isinstance(logits, vp.Moments)
        probabilities = vp.functional.softmax(logits).mean if is_uncertain else logits.softmax(-1)
        found.append(probabilities.gather(-1, targets[..., None]).flatten())
    return torch.cat(found)


def perplexities(model, tokens, samples):
    propagated = target_probabilities(model.eval(), tokens)
    with vp.propagate(model, False):
        plain = target_probabilities(model, tokens)
    draws = (target_probabilities(model.train(), tokens) for _ in tqdm(range(samples), desc="MC"))
    return [(-p.log().mean()).exp().item() for p in (plain, sum(draws) / samples, propagated)]


def best_temperature(model, tokens):
    """Above 1, the plain network is overconfident, and averaging has something to correct."""
    with vp.propagate(model.eval(), False):
        return max(
            (twentieths / 20 for twentieths in range(16, 31)),
            key=lambda temperature: target_probabilities(model, tokens, temperature).log().mean(),
        )


def controls(model, parts, path, samples):
    """What decides whether averaging beats the plain network: each row changes one thing."""
    all_words, overfitted = copy.deepcopy(model), copy.deepcopy(model)
    all_words.embed.dropout = 0.0
    twentieth = parts["train"][: max(len(parts["train"]) // 20, 2 * BATCH)]
    train(overfitted.train(), twentieth, path, OVERFITTING_EPOCHS)
    tokens = parts["test"][: CONTROL_WORDS + BATCH]
    models = {"as trained": model, "no words dropped": all_words, "overfitted": overfitted}
    return [
        [name, f"{best_temperature(variant, tokens):.2f}", *perplexities(variant, tokens, samples)]
        for name, variant in models.items()
    ]


def main():
    options = parser(__doc__, data="folder that holds ptb/ptb.{train,valid,test}.txt")
    options.add_argument("--units", type=int, default=200, help="the paper has 650")
    options.add_argument("--epochs", type=int, default=39)
    options.add_argument("--samples", type=int, default=100)
    args = start(options)
    if args.quick:
        args.units, args.epochs, args.samples = 8, 1, 2
    parts, words = penn_treebank(args.data, whole=not args.quick)
    rows = []
    for masks in ("tied", "untied"):
        torch.manual_seed(args.seed)
        model = LanguageModel(words, args.units, masks == "tied")
        name = f"ptb-{masks}-{args.units}-seed{args.seed}"
        train(model, parts["train"], args.out / f"{name}.pt", args.epochs)
        name += f"-{args.epochs}"
        with torch.random.fork_rng([]):  # the controls draw alike whether or not this is cached
            results = cached(
                args.out / f"{name}-{args.samples}.pt",
                partial(perplexities, model, parts["test"], args.samples),
            )
        rows.append([masks, *results])
        if masks == "tied":
            control_rows = cached(
                args.out / f"{name}-{args.samples}-controls.pt",
                partial(controls, model, parts, args.out / f"{name}-overfitted.pt", args.samples),
            )
    header = ["plain network", f"MC dropout, {args.samples} samples", "propagation, ρ = 0"]
    report(args.out / "ptb.md", ["masks", *header], rows, digits=1)
    header = ["tied model", "best temperature", *header]
    report(args.out / "ptb-controls.md", header, control_rows, digits=1)


if __name__ == "__main__":
    main()
