"""Random models that vary in all but their arithmetic. VPKERNELS_MODELS sets how many are tried.

They vary in where modules are kept, how noise is guarded, what is shared, what `forward` does to
the model and to its arguments, and what it returns. The judge is a loop over a freshly built model.
Only public names are used, so that this file runs against any release.
"""

import collections
import dataclasses
import functools
import inspect
import os
import random
import types
import warnings
import weakref

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import vpkernels as vp

pytestmark = pytest.mark.host_only
COUNT, FIRST = (
    int(os.environ.get(f"VPKERNELS_{n}", v)) for n, v in (("MODELS", 120), ("FIRST", 0))
)
ROWS, SAMPLES = 512, 16  # the rows are alike, so each sample gives 512 draws
Pair = collections.namedtuple("Pair", "first second")


class LearnedMask(nn.Module):
    def __init__(self, p):
        super().__init__()
        self.keep = nn.Parameter(torch.tensor(1 - p))

    def forward(self, x):
        keep = self.keep.detach()
        return x * torch.bernoulli(keep.expand(x.shape)) / keep if self.training else x


class Threshold(nn.Module):
    def __init__(self, p):
        super().__init__()
        self.layer_drop = p

    def forward(self, x):
        p = self.layer_drop if self.training else 0.0
        return x * (torch.rand_like(x) >= p) / (1 - p)


class Flagged(nn.Module):
    def __init__(self, p):
        super().__init__()
        self.step = lambda x: F.dropout(x, p, self.training)

    def forward(self, x):
        return self.step(x)


def hooked(p):
    module = nn.Identity()
    module.register_forward_hook(lambda m, _, y: F.dropout(y, p, m.training))
    return module


class Helper:
    def __init__(self, layer):
        self.layer = layer

    def apply(self, x):
        return self.layer(x)


NOISES = [nn.Dropout, LearnedMask, Threshold, Flagged, hooked]
PLACES = {  # how a block holds its noise layer, and how it gets it back
    "attribute": (lambda m: None, lambda s: s.noise),
    "list": (lambda m: [m], lambda s: s.held[0]),
    "namespace": (lambda m: types.SimpleNamespace(m=m), lambda s: s.held.m),
    "named tuple": (lambda m: Pair(None, m), lambda s: s.held.second),
    "helper": (Helper, lambda s: s.held.apply),
    "deque": (lambda m: collections.deque([{"m": m}]), lambda s: s.held[0]["m"]),
    "closure": (lambda m: lambda x: m(x), lambda s: s.held),
    "partial": (lambda m: functools.partial(lambda layer, x: layer(x), m), lambda s: s.held),
    "its forward": (lambda m: None, lambda s: s.noise.forward),
    "weak reference": (weakref.ref, lambda s: s.held()),
}
GUARDS = {
    "none": lambda s, noise, x: noise(x),
    "flag": lambda s, noise, x: noise(x) if s.training else x,
    "early return": lambda s, noise, x: x.clone() if not s.training else noise(x),
    "either": lambda s, noise, x: noise(x) if s.training or s.always else x * 1,
    "large inputs": lambda s, noise, x: noise(x) if s.training and len(x) > 4 else x,
    "frozen": lambda s, noise, x: (s.noise.eval(), noise(x))[1],
}


def remembers(s, h):
    s.last = h
    return h


def counts(s, h):
    s.calls.add_(1)
    return h


def renormalises(s, h):
    s.scale.data = s.scale.data.clamp(max=1.5)
    return h * s.scale


def passes_a_skip(s, h):
    s.skips.append(h)
    return s.partner.skips.pop() * 2 if s.partner.skips else h


def accumulates(s, h):
    s.total = s.total + h
    return s.total


EFFECTS = [lambda s, h: h, remembers, counts, renormalises, passes_a_skip, accumulates]


class Block(nn.Module):
    always = False

    def __init__(self, noise, place, guard, effect):
        super().__init__()
        self.noise, self.held = noise, PLACES[place][0](noise)
        self.place, self.guard, self.effect = place, guard, effect
        self.scale, self.skips, self.total = nn.Parameter(torch.tensor(2.0)), [], 0
        self.partner = types.SimpleNamespace(skips=self.skips)
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x):
        return self.effect(self, GUARDS[self.guard](self, PLACES[self.place][1](self), x))


def overwrites(batch):
    batch.x = batch.x + 1
    return batch.x


ARGUMENTS = {  # how x is passed, and what the model does to get it
    "tensor": (lambda x: x, lambda x: x),
    "in place": (lambda x: x, lambda x: x.mul_(2)),
    "not a leaf": (lambda x: Helper(x.requires_grad_() * 1), lambda held: held.layer),
    "object": (lambda x: types.SimpleNamespace(x=x), overwrites),
    "popped": (lambda x: {"x": x}, lambda held: held.pop("x")),
}


@dataclasses.dataclass
class Result:
    y: torch.Tensor
    best: torch.Tensor | None = None


OUTPUTS = {  # what the model returns, and where its value is
    "tensor": (lambda s, y: y, lambda out: out),
    "nested": (lambda s, y: {"a": [None, Pair(y, "text")]}, lambda out: out["a"][1].first),
    "dataclass": (lambda s, y: Result(y), lambda out: out.y),
    "with an index": (lambda s, y: Result(y, y.argmax(-1)), lambda out: out.y),
    "auxiliary head": (lambda s, y: (y, s.aux(y)) if s.training else (y,), lambda out: out[0]),
    "evaluation's step": (lambda s, y: y if s.training else y - 7, lambda out: out),
    "object": (lambda s, y: Helper(y), lambda out: out.layer),
}


class Model(nn.Module):
    def __init__(self, seed):
        super().__init__()
        draw = random.Random(seed)
        noises = [draw.choice(NOISES)(draw.choice([0.2, 0.5])) for _ in range(2)]
        self.blocks = nn.ModuleList(
            Block(
                draw.choice(noises),  # two blocks may share one
                draw.choices(list(PLACES), [*[4] * (len(PLACES) - 1), 1])[0],
                draw.choice(list(GUARDS)),
                draw.choices(EFFECTS, [4, 2, 2, 2, 2, 0.5])[0],
            )
            for _ in range(draw.randint(1, 2))
        )
        self.argument, self.output = draw.choice(list(ARGUMENTS)), draw.choice(list(OUTPUTS))
        self.last, self.aux = nn.Dropout(0.1), nn.Sequential(nn.Dropout(), nn.Linear(2, 2))
        self.train(draw.random() < 0.3)

    def forward(self, given):
        x = ARGUMENTS[self.argument][1](given)
        for block in self.blocks:
            x = block(x)
        return OUTPUTS[self.output][0](self, self.last(x))

    def example(self, rows=ROWS):
        return ARGUMENTS[self.argument][0](torch.tensor([1.0, 1.5]).repeat(rows, 1))

    def may_be_refused(self, way):
        is_hidden = any(b.effect is accumulates or b.place == "weak reference" for b in self.blocks)
        first, *others = self.blocks  # a later block's eval() would last into the next call
        is_hidden |= any(b.guard == "frozen" and b.noise is first.noise for b in others)
        needs_samples = self.output == "with an index" and way == "forward"
        return is_hidden or needs_samples or self.output == "object"


def judged(seed):
    """Draws from fresh models. Every flag is on but the model's own, which only picks a path."""
    draws = []
    for _ in range(SAMPLES):
        model = Model(seed).train()
        model.training = False
        with torch.no_grad():
            draws.append(OUTPUTS[model.output][1](model(model.example())))
    return torch.cat(draws).double()


def state_of(value):
    """All that can be told of a model or an argument, as plain data."""
    if isinstance(value, nn.Module):
        own = {k: v for k, v in vars(value).items() if k in ("training", "last", "total", "skips")}
        return state_of([own, value.state_dict(), *value.children()])
    if isinstance(value, Helper | types.SimpleNamespace):
        return state_of(vars(value))
    if isinstance(value, dict):
        return {key: state_of(item) for key, item in value.items()}
    if isinstance(value, list):
        return [state_of(item) for item in value]
    return value.tolist() if isinstance(value, torch.Tensor) else value


def generator_states():
    return torch.get_rng_state().tolist(), random.getstate(), np.random.get_state()[1].tolist()


def estimated(way, net, argument):
    if way == "monte_carlo":
        return vp.monte_carlo(net, (argument,), samples=SAMPLES, seed=0)
    unchecked = {"check": False} if "check" in inspect.signature(vp.convert).parameters else {}
    model = vp.convert(net, method=way, samples=SAMPLES, seed=0, **unchecked)
    model(net.example(rows=2))
    return model(argument)


def fault_of(seed, way, truth):
    net = Model(seed)
    argument = net.example()
    before = state_of([net, argument]), generator_states()
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            out = estimated(way, net, argument)
    except (RuntimeError, TypeError, ValueError) as error:
        is_ours = type(error).__module__.startswith("vpkernels") or "module" in str(error)
        out = None if net.may_be_refused(way) and is_ours else error
    if (state_of([net, argument]), generator_states()) != before:
        return "the model, the argument or a generator has changed"
    if out is None or isinstance(out, Exception):
        return out and f"refused: {out}"
    y = OUTPUTS[net.output][1](out)
    if not isinstance(y, vp.Moments):
        return f"returned a {type(y).__name__}"
    if net.output == "with an index" and not (out.best == 1).all():
        return "the index is not the plain model's"
    # Six standard errors of the difference of two estimates, each from as many draws.
    # A row's variance from n samples has the variance (μ₄ − σ⁴) / n + 2σ⁴ / (n (n − 1)). The second
    # term is nearly all of it for a draw with two values that are about equally likely.
    squares = (truth - truth.mean(0)).square()
    from_row_means = 2 * squares.mean(0).square() / (SAMPLES - 1)
    for ours, draws, more in ((y.mean, truth, 0), (y.var, squares, from_row_means)):
        standard_error = ((2 * draws.var(0) + more) / len(draws)).sqrt()
        if ((ours.mean(0) - draws.mean(0)).abs() > 6 * standard_error).any():
            return f"{ours.mean(0).tolist()} for {draws.mean(0).tolist()}"
    return None


@pytest.mark.parametrize("first", range(FIRST, FIRST + COUNT, 40))
def test_every_method_is_right_or_refuses_and_changes_nothing(first):
    faults = []
    for seed in range(first, first + 40):
        truth = judged(seed)
        for way in ("forward", "adjoint", "sampling", "monte_carlo"):
            if fault := fault_of(seed, way, truth):
                faults.append(f"seed {seed}, {way}: {fault}")
    assert not faults, "\n".join(faults)
