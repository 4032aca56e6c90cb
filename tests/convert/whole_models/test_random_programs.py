"""Random programs against exact truth. VPKERNELS_PROGRAMS sets how many are tried.

A program is a list of steps on a growing list of tensors, each (rows, 2). It is linear in its
masks, so the truth is linear algebra on plain torch: the output's response to each mask element.
"""

import os
import warnings

import pytest
import torch
import torch.nn.functional as F
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st
from torch import nn
from truth import convert

KEEP = 0.75
SAMPLES = 600


def by_mask(draw, shape):
    return lambda x: x * draw(x, shape(x)) / KEEP


def whole(x):
    return x.shape


NOISES = {  # the idiom, and the shape of its mask
    "dropout": (lambda x: F.dropout(x, 1 - KEEP), whole),
    "in place": (lambda x: F.dropout(x.clone(), 1 - KEEP, inplace=True), whole),
    "channels": (lambda x: F.dropout1d(x[:, None], 1 - KEEP)[:, 0], lambda x: (len(x), 1)),
    "threshold": (by_mask(lambda x, _: torch.rand_like(x) < KEEP, whole), whole),
    "filled": (lambda x: x.masked_fill(torch.rand(x.shape) > KEEP, 0) / KEEP, whole),
    **{
        name: (by_mask(lambda x, size: x.new_empty(size).bernoulli_(KEEP), shape), shape)
        for name, shape in {"locked": lambda x: (1, 2), "batch": lambda x: (1, 1)}.items()
    },
}
VIEWS = [
    lambda t: t,
    lambda t: t.detach(),
    lambda t: t.data,
    lambda t: t.T.T,
    lambda t: t[None].squeeze(0),
    lambda t: t.contiguous(),
    lambda t: t.reshape(-1).view(-1, 2),
    lambda t: t.split(2, 1)[0],
    lambda t: t[:].unsqueeze_(1).squeeze_(1),
]
PARTS = [
    lambda t: t,
    lambda t: t[:, 0],
    lambda t: t[::2],
    lambda t: t.T[1],
    lambda t: t.reshape(-1)[1:],
    lambda t: t.unbind(1)[1],
    lambda t: t.T.flatten()[:3],
    lambda t: t[-1],
]
# Each element of the result comes from one element of the operand.
MOVES = [
    lambda t: t.clone(),
    lambda t: 1 - 3 * t,
    lambda t: t.flip(0),
    lambda t: t.roll(1, 0),
    lambda t: t.roll(64, 0),
    lambda t: t.T.contiguous().T,
    lambda t: t.T.reshape(-1, 2),
    lambda t: t[:1].repeat(len(t), 1),
    lambda t: torch.cat([t[:, 1:], t[:, :1]], 1),
    lambda t: t * torch.logspace(-3, 3, len(t))[:, None],
    lambda t: t.double().float(),
]
SUMS = [
    lambda t: t.cumsum(0),
    lambda t: t.mean(0, keepdim=True).repeat(len(t), 1),
    lambda t: F.linear(t, torch.tensor([[1.0, -2], [3, 1]])),
    lambda t: torch.zeros_like(t).index_add(0, torch.arange(len(t)) // 3, t),
]
WRITES = [
    lambda part, other: part.mul_(2),
    lambda part, other: part.zero_(),
    lambda part, other: part.copy_(other),
    lambda part, other: part.__setitem__(slice(1), other[:1]),
    lambda part, other: part.__setitem__([0, 0], other[[0, 0]]),
    lambda part, other: part.add_(other),
    lambda part, other: part.__isub__(other),
]
FIRST_ADDING_WRITE = 5


class Unguarded(nn.Module):
    def __init__(self, noise):
        super().__init__()
        self.noises = [noise]

    def forward(self, x):
        return self.noises[0](x)


class Conditional(Unguarded):
    def forward(self, x):
        return self.noises[0](x) if self.training else x * 1


class Either(Unguarded):
    always = False

    def regularize(self, x):
        return self.noises[0](x)

    def forward(self, x):
        if self.training or self.always:
            return self.regularize(x)
        return x.clone()


def index(options):
    return st.integers(0, len(options) - 1)


operand = st.integers(0, 9)
STEP = st.one_of(
    st.tuples(st.just("view"), index(VIEWS), operand),
    st.tuples(st.just("move"), index(MOVES), operand),
    st.tuples(st.just("sum"), index(SUMS), operand),
    st.tuples(st.just("add"), operand, operand),
    st.tuples(st.just("write"), index(WRITES), operand, index(PARTS), operand),
    st.tuples(st.just("write"), index(WRITES), operand, index(PARTS), operand),
)
NOISE = st.tuples(
    st.sampled_from(sorted(NOISES)), st.sampled_from([Unguarded, Conditional, Either])
)
ROWS = st.sampled_from([*[1, 2, 3, 4, 5, 7] * 8, 16, 64, 65, 129, 256, 1000])


def run(steps, values, result):
    for kind, a, b, *rest in steps:
        t = values[-1 - b % len(values)]
        if kind == "write":
            part = PARTS[rest[0]]
            WRITES[a](part(t), part(values[-1 - rest[1] % len(values)]).clone())
        elif kind == "add":
            values.append(t + 2 * values[-1 - a % len(values)])
        else:
            values.append({"view": VIEWS, "move": MOVES, "sum": SUMS}[kind][a](t))
    return values[-1 - result % len(values)]


class Program(nn.Module):
    def __init__(self, steps, noises, result):
        super().__init__()
        self.steps, self.result = steps, result
        self.noises = nn.ModuleList(guard(NOISES[name][0]) for name, guard in noises)

    def forward(self, x):
        values = [torch.zeros_like(x), x.clone(), *[noise(x) for noise in self.noises]]
        return run(self.steps, values, self.result)


def responses(program, noises, x):
    """The mean, and its change for one std of each mask element."""
    shapes = [NOISES[name][1](x) for name, _ in noises]
    sizes = [torch.Size(shape).numel() for shape in shapes]

    def output(factors):
        masks = [part.view(shape) for part, shape in zip(factors.split(sizes), shapes, strict=True)]
        return run(
            program.steps, [torch.zeros_like(x), x.clone(), *[x * m for m in masks]], program.result
        )

    ones = torch.ones(sum(sizes))
    # Large steps, so that a response stands out from the rounding of the mean.
    base = output(0 * ones).double()
    changes = [
        (output(torch.zeros_like(ones).index_fill_(0, i, 2.0**40)) - base) / 2**40
        for i in torch.arange(len(ones))
    ]
    return output(ones).double(), torch.stack(changes) * ((1 - KEEP) / KEEP) ** 0.5


def keeps_independence(steps, noises):
    """The forward method is exact while no two terms of a sum share a draw."""
    sums = [
        s
        for s in steps
        if s[0] in ("add", "sum") or (s[0] == "write" and s[1] >= FIRST_ADDING_WRITE)
    ]
    is_elementwise = all(NOISES[name][1] is whole for name, _ in noises)
    return not sums or (is_elementwise and sums == steps[:1] and steps[0][0] == "sum")


@settings(
    max_examples=int(os.environ.get("VPKERNELS_PROGRAMS", 200)),
    derandomize="VPKERNELS_PROGRAMS" not in os.environ,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
@given(st.lists(STEP, max_size=7), st.lists(NOISE, min_size=1, max_size=2), operand, ROWS)
@example(
    [("write", 0, 8, 0, 0), ("view", 0, 0), ("write", 6, 0, 0, 2)], [("batch", Conditional)], 0, 3
)
@pytest.mark.host_only
def test_every_method_agrees_with_exact_truth(steps, noises, result, rows):
    x = torch.linspace(1, 2, 2 * rows).view(rows, 2)
    program = Program(steps, noises, result).eval()
    mean, changes = responses(program, noises, x)
    var = changes.square().sum(0)
    # Sums of terms that cancel leave their rounding errors.
    slack = (
        1e-5
        * max(1.0, mean.abs().max().item(), var.max().item() ** 0.5)
        * (1e3 if ("move", 9) in [s[:2] for s in steps] else 1)
    )
    with warnings.catch_warnings(), torch.no_grad():
        warnings.simplefilter("ignore")
        for method in ["adjoint", *["forward"] * keeps_independence(steps, noises)]:
            out = convert(program, method=method)(x)
            torch.testing.assert_close(out.mean.double(), mean, rtol=1e-4, atol=slack)
            torch.testing.assert_close(out.std.double(), var.sqrt(), rtol=1e-3, atol=slack / 100)
        samples = SAMPLES if rows < 100 else SAMPLES // 4
        out = convert(program, method="sampling", samples=samples, seed=0)(x)
    # Seven standard errors. No sum of these masks has a kurtosis above a Gaussian's.
    assert ((out.mean - mean).abs() <= 7 * (var / samples).sqrt() + slack).all()
    assert ((out.std - var.sqrt()).abs() <= 7 * (var / (2 * samples)).sqrt() + slack).all()
