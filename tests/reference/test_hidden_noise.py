"""Noise that no reading of the code would find is included, refused or listed."""

import types

import pytest
import torch
import torch.nn.functional as F
from hidden_noise import INCLUDED, REFUSED, VARIANCE, Regularized, followed
from torch import nn
from truth import EVERY_WAY, Forward, assert_moments, convert, estimate

import vpkernels as vp

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit")
PROPAGATING = ["forward", "adjoint"]


@pytest.mark.parametrize("method", PROPAGATING)
@pytest.mark.parametrize("kind", INCLUDED)
def test_it_is_included(kind, method):
    out = convert(followed(kind), method=method)(torch.ones(8, 4))
    torch.testing.assert_close(tuple(out), (torch.ones(8, 4), torch.full((8, 4), VARIANCE)))


@pytest.mark.parametrize("method", PROPAGATING)
@pytest.mark.parametrize("kind", REFUSED)
def test_it_is_refused_at_every_call(kind, method):
    model = convert(followed(kind), method=method)
    for _ in range(2):
        with pytest.raises(NotImplementedError, match=r'module .*method="sampling"'):
            model(torch.ones(8, 4))


@pytest.mark.parametrize("kind", INCLUDED + REFUSED)
@pytest.mark.filterwarnings("ignore:.*other outputs for the same draws")
def test_sampling_and_the_reference_have_it(kind):
    net, x = followed(kind), torch.ones(8, 4)
    for out in (
        convert(net, method="sampling", samples=400)(x),
        vp.monte_carlo(net, x, samples=400),
    ):
        # Even with one draw for all elements, 400 samples have the variance within 1% (1 σ).
        assert out.var.mean().item() == pytest.approx(VARIANCE, rel=0.05)


def test_noise_on_a_path_that_a_later_input_takes_is_found():
    net = Forward(
        lambda s, x: s.d(s.rare(x) if x.sum() < 0 else x), rare=Regularized(), d=nn.Dropout(0.1)
    )
    model = convert(net)
    assert model(torch.ones(1)).var.item() == pytest.approx(1 / 9)
    assert model(-torch.ones(1)).var.item() == pytest.approx(VARIANCE)


@pytest.mark.parametrize("is_called", [False, True])
def test_a_compiled_model_has_the_noise_whether_or_not_it_was_called_first(is_called):
    for _ in range(10):  # more models than Dynamo compiles one function for
        model, x = convert(followed(Regularized)), torch.ones(2)
        if is_called:
            model(x)
        compiled = torch.compile(model, fullgraph=True, backend="eager")
        assert compiled(x).var.tolist() == pytest.approx([VARIANCE] * 2)


@pytest.mark.host_only
def test_an_export_asks_for_one_call_and_then_has_the_noise():
    model, x = convert(followed(Regularized)), torch.ones(2)
    with pytest.raises(vp.Refusal, match="call the converted model once"):
        torch.export.export(model, (x,))
    with pytest.raises(Exception, match="call the converted model once"):
        torch.export.export(model, (x,), strict=True)
    model(x)
    model.approx = "taylor"
    assert torch.export.export(model, (x,)).module()(x).var.tolist() == pytest.approx(
        [VARIANCE] * 2
    )


def test_a_first_call_under_vmap_finds_the_noise():
    out = torch.vmap(convert(followed(Regularized)))(torch.ones(3, 2))
    torch.testing.assert_close(out.var, torch.full((3, 2), VARIANCE))


class Learned(nn.Module):
    def __init__(self):
        super().__init__()
        self.rate = nn.Parameter(torch.tensor(0.5))

    def forward(self, x):
        return x * torch.bernoulli((1 - self.rate).expand(x.shape)) / (1 - self.rate)


class NamedLayerDrop(nn.Module):
    layer_drop = 0.5

    def forward(self, x):
        return 2 * x * (torch.rand_like(x) > self.layer_drop) if self.training else x


GUARDED = {
    "a learned rate": lambda: Forward(lambda s, x: s.m(x) if s.training else x, m=Learned()),
    "a rate named layer_drop": NamedLayerDrop,
    "large inputs": lambda: Forward(lambda s, x: F.dropout(x) if s.training and len(x) > 4 else x),
    "large inputs, and a step of evaluation": lambda: Forward(
        lambda s, x: (F.dropout(x) if len(x) > 4 else x) if s.training else x.relu()
    ),
    "a rate that is 0 in evaluation": lambda: Forward(
        lambda s, x: (lambda p: x * (torch.rand_like(x) >= p) / (1 - p))(0.5 * s.training)
    ),
}


@pytest.mark.parametrize("method", [*PROPAGATING, "sampling"])
@pytest.mark.parametrize("name", GUARDED)
def test_no_name_and_no_first_input_hides_noise(name, method):
    model = convert(followed(GUARDED[name]), method=method, samples=500, seed=0)
    model(torch.ones(2, 4))
    assert_moments(model(torch.ones(8, 4)), 1, VARIANCE, method)


@pytest.mark.parametrize("way", EVERY_WAY)
def test_an_argument_that_holds_a_tensor_of_a_graph_does_not_stop_the_check(way):
    held = types.SimpleNamespace(x=torch.ones(8, 4, requires_grad=True) * 1)
    net = Forward(lambda s, held: s.inner(held.x), inner=followed(Regularized))
    assert_moments(estimate(way, net, held), 1, VARIANCE, way)


@pytest.mark.parametrize("way", EVERY_WAY)
def test_an_exception_in_training_is_never_a_pass(way):
    def detector(s, x):
        assert not s.training, "targets are missing"
        return s.d(x)

    def noisy_first(s, x):
        if s.training:
            x = x * torch.empty_like(x).bernoulli_(0.5)
            raise KeyError("targets")
        return x

    def out_of_memory(s, x):
        if s.training:
            raise torch.OutOfMemoryError
        return x

    x = torch.ones(8, 4)
    with pytest.warns(UserWarning, match="stays in evaluation .*targets are missing"):
        assert_moments(estimate(way, Forward(detector, d=nn.Dropout()), x), 1, 1, way)
    with pytest.raises(torch.OutOfMemoryError):
        estimate(way, Forward(out_of_memory), x)
    if way in PROPAGATING:
        with pytest.raises(vp.Refusal, match="both for noise and for something else"):
            estimate(way, Forward(noisy_first), x)


@pytest.mark.parametrize("way", ["sampling", "monte_carlo"])
def test_sampling_keeps_a_softmax_of_evaluation_beside_noise_without_a_mean(way):
    net = Forward(lambda s, x: s.act(x) if s.training else s.act(x).softmax(1), act=nn.RReLU())
    out = estimate(way, net, -torch.rand(8, 4))
    assert out.var.all() and torch.allclose(out.mean.sum(1), torch.ones(8))


@pytest.mark.parametrize("way", ["sampling", "monte_carlo"])
def test_a_random_choice_of_size_in_training_is_said(way):
    def resized(s, x):
        size = [4, 6][int(torch.empty(1).uniform_(0, 2).item())] if s.training else 4
        return F.interpolate(x[None], size).mean() * size

    with pytest.warns(UserWarning, match="chooses its path at random"):
        estimate(way, Forward(resized), torch.ones(1, 4))


def test_attention_that_draws_inside_one_op_is_still_checked(monkeypatch):
    """As on a GPU, where no mask of the fused kernel can be replaced by its mean."""
    monkeypatch.setattr("vpkernels._reference.noise.trace.mean_in_place_of", lambda *_: None)

    def forward(s, x):
        y = F.scaled_dot_product_attention(x, x, x, dropout_p=0.5 * s.training)
        return y if s.training else y.softmax(-1)

    with pytest.raises(vp.Refusal, match="both for noise and for something else"):
        convert(Forward(forward), method="adjoint")(torch.randn(2, 3, 4))
