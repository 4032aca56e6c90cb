"""torch's functions and tensor methods on Moments, against samples of the same call."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from truth import assert_near, assert_same, random_moments, sample

import vpkernels as vp

WEIGHT, MASK = torch.randn(4, 4), torch.tensor([True, False, False, True])
CALLS = {
    "cat": lambda a, b: torch.cat([a, WEIGHT[:3], b], dim=-1),
    "stack": lambda a, b: torch.stack((a, b), 1),
    "chunk": lambda a, b: a.chunk(2, -1)[1],
    "split": lambda a, b: torch.split(a, [1, 3], 1)[1],
    "unbind": lambda a, b: a.unbind(1)[2],
    "moves": lambda a, b: a.T.flip(0).reshape(2, -1).roll(1, 1).view(3, 4).expand_as(b).mT,
    "repeat": lambda a, b: a.repeat(1, 2).narrow(1, 1, 5),
    "gather": lambda a, b: a.gather(1, MASK.long().expand(3, 4)),
    "pad": lambda a, b: F.pad(a, (1, 2), value=3.0),
    "where": lambda a, b: torch.where(MASK, a, b),
    "masked_fill": lambda a, b: a.masked_fill(MASK, 2.0),
    "casts": lambda a, b: a.to(torch.float64).detach().type_as(b).clone(),
    "relu": lambda a, b: F.relu(a) + nn.ReLU(inplace=True)(b.clone()),
    "methods": lambda a, b: a.tanh() * b.sigmoid(),
    "modules": lambda a, b: nn.GELU()(a) - nn.LeakyReLU(0.2)(b),
    "curves": lambda a, b: F.silu(a) + F.softplus(b),
    "hard curves": lambda a, b: nn.Hardswish()(a) + F.hardsigmoid(b),
    "old names": lambda a, b: F.sigmoid(a) + F.tanh(b),
    "clamp": lambda a, b: a.clamp(min=0.1) + F.hardtanh(b),
    "arithmetic": lambda a, b: torch.div(torch.sub(torch.add(a, b, alpha=2), 1), 4).neg(),
    "tensor first": lambda a, b: WEIGHT[0] - WEIGHT[1] * a,
    "square": lambda a, b: a**2 + b.square(),
    "sum": lambda a, b: a.sum(1) + torch.mean(b, dim=1),
    "matmul": lambda a, b: a @ WEIGHT + (WEIGHT @ b.T).T,
    "pools": lambda a, b: F.avg_pool1d(a, 2) + nn.MaxPool1d(2)(b),
    "like": lambda a, b: torch.zeros_like(a) + a.new_ones(4) + b,
}


@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_it_gives_the_moments_of_the_call(call):
    """40,000 samples give a variance within 0.7% if it is Gaussian, and 2% for a square."""
    a, b = random_moments(3, 4), random_moments(3, 4)
    assert_near(call(a, b), sample(call, a, b, samples=40000), 0.04)


@pytest.mark.host_only
def test_all_of_them_compile_as_one_graph():
    def every(a, b):
        return [call(a, b) for call in CALLS.values()]

    a, b = random_moments(3, 4), random_moments(3, 4)
    compiled = torch.compile(every, fullgraph=True, backend="aot_eager")
    for found, expected in zip(compiled(a, b), every(a, b), strict=True):
        assert_same(found, expected, rtol=1e-3, atol=1e-5)


def test_a_half_cast_keeps_the_variance_wide():
    out = random_moments(3).half().cpu()
    assert (out.mean.dtype, out.var.dtype) == (torch.float16, torch.float32)


@pytest.mark.parametrize(
    ("call", "advice"),
    [
        (nn.Dropout(), r"vp\.nn\.Dropout in"),
        (nn.Dropout1d(), r"vp\.nn\.Dropout1d"),
        (nn.Linear(4, 2), r"vp\.nn\.Linear"),
        (nn.Conv1d(3, 2, 1), r"vp\.nn\.Conv1d"),
        (torch.sin, r"vp\.functional\.activation"),
        (lambda x: x.cos(), r"vp\.functional\.activation"),
        (lambda x: x.relu_(), "use the result of relu"),
        (lambda x: x**3, "no power but the square"),
        (lambda x: x.to(torch.int64), r"Cast their \.mean"),
    ],
)
def test_what_it_cannot_take_raises_with_advice(call, advice):
    with pytest.raises((TypeError, AttributeError), match=advice):
        call(random_moments(3, 4))


def test_the_advice_on_an_elementwise_function_works():
    x = random_moments(3, 4, scale=0.1)
    assert_near(vp.functional.activation(x, torch.sin, order=9), sample(torch.sin, x), 0.04)
