"""The sampling method with its last dropout integrated by formula."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from truth import Forward, assert_as_sampled, assert_same, convert, mc_dropout

import vpkernels as vp
from vpkernels._accuracy.targets import Target

pytestmark = pytest.mark.host_only


def exact(net, samples=2):
    return convert(net, method="sampling", samples=samples, seed=0, exact_last_dropout=True)


def deep(last=0.5):
    first = nn.Dropout(0.05), nn.Linear(16, 32), nn.ReLU()
    return nn.Sequential(*first, nn.Dropout(last), nn.Linear(32, 4))


@pytest.mark.parametrize(
    ("make", "shape"),
    [
        (lambda: nn.Linear(6, 3), (1, 6)),
        (lambda: nn.Linear(3, 2, bias=False), (1, 2, 3)),
        (lambda: nn.Conv1d(2, 4, 2, padding=1, groups=2), (1, 2, 3)),
        (lambda: nn.ConvTranspose1d(2, 2, 3, stride=2), (1, 2, 3)),
    ],
)
@pytest.mark.parametrize("inplace", [False, True])
def test_two_samples_give_the_moments_over_all_masks(make, shape, inplace):
    layer, x, p = make().double(), torch.randn(shape, dtype=torch.float64), 0.3
    masks = torch.tensor(list(itertools.product([0.0, 1.0], repeat=6)), dtype=torch.float64)
    chances = (masks * (1 - p) + (1 - masks) * p).prod(1)
    outputs = torch.stack([layer(x * mask.view(shape) / (1 - p)) for mask in masks], -1)
    mean = outputs @ chances
    truth = vp.Moments(mean, (outputs - mean[..., None]).square() @ chances)
    assert_same(exact(nn.Sequential(nn.Dropout(p, inplace), layer))(x), truth)


def changed_between(s, h):
    return s.head(F.dropout(h).mul_(h))


def input_changed_later(s, h):
    dropped = F.dropout(h)
    h.mul_(3)
    return s.head(dropped)


def output_changed_through_a_view(s, h):
    y = s.head(F.dropout(h))
    y[:, 0].mul_(3)
    return y


@pytest.mark.parametrize(
    "end",
    [
        lambda s, h: s.head(F.dropout(h)),
        lambda s, h: s.head(F.dropout(F.dropout(h))),
        lambda s, h: s.head(F.dropout(h)).tanh(),
        lambda s, h: s.head(F.dropout1d(h)),
        lambda s, h: F.linear(d := F.dropout(h), d),
        changed_between,
        input_changed_later,
        output_changed_through_a_view,
    ],
)
def test_it_agrees_with_a_loop_wherever_the_formula_applies_or_not(end):
    net = Forward(lambda s, x: end(s, s.body(x)), body=deep()[:3], head=nn.Linear(32, 4))
    x = torch.randn(6, 16)
    assert_as_sampled(exact(net, 8000)(x), mc_dropout(net, x, samples=8000))


def test_gradients_are_those_of_the_moments():
    net = Forward(
        lambda s, x: (h := F.dropout(s.a(F.dropout(x)).tanh()), s.b(h), x),
        a=nn.Linear(3, 4),
        b=nn.Linear(4, 2),
    ).double()
    model, x = exact(net, 5), torch.randn(2, 3, dtype=torch.float64, requires_grad=True)

    def moments(x, *weights):  # gradcheck changes the weights in place
        return tuple(t for y in model(x) for t in y)

    assert torch.autograd.gradcheck(moments, (x, net.a.weight, net.b.weight, net.b.bias))


def test_compiled_exported_and_loaded_models_use_the_formula_too():
    net, x = deep()[3:], torch.randn(5, 32)
    model, loaded = exact(net), vp.convert(net)
    expected = model(x)
    loaded.load_state_dict(model.state_dict())
    assert_same(loaded(x), expected)
    assert_same(torch.compile(model, backend="aot_eager", fullgraph=True)(x), expected)
    assert_same(torch.export.export(model, (x,)).module()(x), expected)


@pytest.mark.parametrize(("last", "is_taken"), [(0.5, True), (0.0, False)])
def test_auto_takes_it_where_it_saves_samples(last, is_taken):
    net, x = deep(last), torch.randn(64, 16)
    model = vp.auto(net, torch.randn(320, 16).split(64), methods="sampling", seed=0, progress=False)
    assert ("last dropout exact" in model.report.chosen.name) == is_taken  # in either precision
    assert (model.samples < 50) == is_taken  # plain Gaussian samples need 0.5 / 0.1²
    ours, truth = model(x), mc_dropout(net, x)
    assert (ours.std / truth.std).log().square().mean().sqrt() < 0.12


def test_auto_does_not_measure_the_formula_where_it_applies_to_no_output(monkeypatch):
    with_formula, estimate = [], Target.estimate

    def counted(target, run, inputs, request):
        with_formula.append(request.options.samples * request.options.exact_last_dropout)
        return estimate(target, run, inputs, request)

    monkeypatch.setattr(Target, "estimate", counted)
    batches = torch.randn(320, 16).split(64)
    vp.auto(deep().append(nn.Tanh()), batches, methods="sampling", seed=0, progress=False)
    assert sum(with_formula) == 2
