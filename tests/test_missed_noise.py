"""Noise that no reading of the code would find is included, refused or listed."""

import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from truth import Forward

import vpkernels as vp

pytestmark = pytest.mark.filterwarnings("ignore:.*shares one", "ignore:.*torch.jit")
PROPAGATING = ["forward", "adjoint"]


class EitherFlag(nn.Module):
    always = False

    def forward(self, x):
        if self.training or self.always:
            x = F.dropout(x, 0.5, True)
        return x


class Regularized(nn.Module):
    def regularize(self, x):
        return F.dropout(x, 0.5)

    def forward(self, x):
        if self.training:
            x = self.regularize(x)
        return x


class KeepByFlag(nn.Module):
    def forward(self, x):
        keep = 0.5 if self.training else 1
        return x * torch.empty_like(x).bernoulli_(keep) / keep


class Distribution(nn.Module):
    def forward(self, x):
        if self.training:
            x = 2 * x * torch.distributions.Bernoulli(0.5).sample(x.shape)
        return x


class FlagInAProperty(nn.Module):
    @property
    def active(self):
        return self.training

    def forward(self, x):
        return F.dropout(x, 0.5, self.active)


class Hooked(nn.Identity):
    def __init__(self):
        super().__init__()
        self.register_forward_hook(lambda m, _, y: F.dropout(y, 0.5, m.training))


class Threshold(nn.Module):
    def forward(self, x):
        return x * (torch.rand_like(x) > 0.5) * 2 if self.training else x


class Integers(nn.Module):
    def forward(self, x):
        return 2 * x * torch.randint(2, x.shape) if self.training else x


class Scripted(nn.Module):
    def __init__(self):
        super().__init__()
        self.unit = [
            torch.jit.CompilationUnit("def f(x, on: bool):\n return torch.dropout(x, 0.5, on)\n")
        ]

    def forward(self, x):
        return self.unit[0].f(x, self.training)


class FromNumPy(nn.Module):
    def forward(self, x):
        return 2 * x * torch.tensor(np.random.rand(*x.shape) < 0.5) if self.training else x


class FromPython(nn.Module):
    def forward(self, x):
        return x * random.choice([0, 2]) if self.training else x


class OwnGenerator(nn.Module):
    generator = np.random.default_rng(0)

    def forward(self, x):
        return 2 * x * torch.tensor(self.generator.random(x.shape) < 0.5) if self.training else x


class RateSetByTrain(nn.Module):
    rate = 0.0

    def train(self, mode=True):
        self.rate = 0.5 * mode
        return super().train(mode)

    def forward(self, x):
        return F.dropout(x, self.rate)


INCLUDED = [EitherFlag, Regularized, KeepByFlag, Distribution, FlagInAProperty, Hooked, Threshold]
REFUSED = [Integers, Scripted, FromNumPy, FromPython, OwnGenerator, RateSetByTrain]
VARIANCE = 2 / 0.9 - 1  # E[a²] E[b²] − 1


def followed(kind):
    return nn.Sequential(kind(), nn.Dropout(0.1)).eval()


@pytest.mark.parametrize("method", PROPAGATING)
@pytest.mark.parametrize("kind", INCLUDED)
def test_it_is_included(kind, method):
    out = vp.convert(followed(kind), method=method)(torch.ones(8, 4))
    torch.testing.assert_close(tuple(out), (torch.ones(8, 4), torch.full((8, 4), VARIANCE)))


@pytest.mark.parametrize("method", PROPAGATING)
@pytest.mark.parametrize("kind", REFUSED)
def test_it_is_refused_at_every_call(kind, method):
    model = vp.convert(followed(kind), method=method)
    for _ in range(2):
        with pytest.raises(NotImplementedError, match=r'module .*method="sampling"'):
            model(torch.ones(8, 4))


@pytest.mark.parametrize("kind", INCLUDED + REFUSED)
def test_sampling_and_the_reference_have_it(kind):
    net, x = followed(kind), torch.ones(8, 4)
    for out in (
        vp.convert(net, method="sampling", samples=400)(x),
        vp.monte_carlo(net, x, samples=400),
    ):
        # Even with one draw for all elements, 400 samples have the variance within 1% (1 σ).
        assert out.var.mean().item() == pytest.approx(VARIANCE, rel=0.05)


def test_noise_on_a_path_that_a_later_input_takes_is_found():
    net = Forward(
        lambda s, x: s.d(s.rare(x) if x.sum() < 0 else x), rare=Regularized(), d=nn.Dropout(0.1)
    )
    model = vp.convert(net)
    assert model(torch.ones(1)).var.item() == pytest.approx(1 / 9)
    assert model(-torch.ones(1)).var.item() == pytest.approx(VARIANCE)


@pytest.mark.parametrize("method", [*PROPAGATING, "sampling"])
def test_the_checks_run_once_for_a_code_path_and_leave_every_generator(method):
    calls, net = [], followed(Regularized)
    net.register_forward_pre_hook(lambda *_: calls.append(1))
    model = vp.convert(net, method=method, seed=0)
    states = torch.get_rng_state(), random.getstate(), np.random.get_state()[2]
    model(torch.ones(3, 2))
    calls.clear()
    model(torch.ones(1, 2))
    assert calls == [1] and torch.equal(states[0], torch.get_rng_state())
    assert states[1:] == (random.getstate(), np.random.get_state()[2])


def test_a_model_that_was_checked_compiles_with_the_noise_that_was_found():
    model, x = vp.convert(followed(Regularized)), torch.ones(2)
    model(x)
    compiled = torch.compile(model, fullgraph=True, backend="eager")
    assert compiled(x).var.tolist() == pytest.approx([VARIANCE] * 2)


class Encoder(nn.Module):
    layerdrop = 0.5

    def __init__(self):
        super().__init__()
        self.d, self.aux = nn.Dropout(), nn.Sequential(nn.Dropout(), nn.Linear(2, 2))

    def forward(self, x):
        if self.training and torch.rand([]) < self.layerdrop:
            return x
        return self.d(x)


class WithHead(Encoder):
    def forward(self, x):
        return (self.d(x), self.aux(x)) if self.training else self.d(x)


def test_noise_that_is_left_out_is_listed_and_the_reference_does_not_follow():
    x = torch.ones(8, 2)
    report = vp.compare(vp.convert(Encoder()), x, seed=0)
    assert report.left_out == ["top level (LayerDrop or input masking)"]
    assert report.overall.std_ratio == pytest.approx(2**0.5, rel=0.15) and "Left out" in str(report)
    assert vp.compare(vp.convert(WithHead()), x, seed=0).left_out == ["aux.0 (auxiliary head)"]


def test_an_overridden_train_that_keeps_a_part_off_is_obeyed():
    class Frozen(nn.Sequential):
        def train(self, mode=True):
            super().train(mode)
            self[0].eval().requires_grad_(False)
            return self

    net = Frozen(nn.Sequential(nn.Dropout(), nn.PReLU()), nn.Dropout(0.1))
    assert vp.convert(net)(torch.ones(1)).var.item() == pytest.approx(1 / 9)
    assert net[0][1].weight.requires_grad


def test_a_training_branch_that_shifts_the_mean_is_reported():
    class Unscaled(nn.Module):
        def forward(self, x):
            return x * torch.empty_like(x).bernoulli_(0.5) if self.training else x

    with pytest.warns(UserWarning, match=r"does not give net\.eval\(\)'s output"):
        vp.convert(Unscaled())(torch.ones(2))


@pytest.mark.parametrize("method", [*PROPAGATING, "sampling"])
def test_choosing_sources(method):
    inner = Forward(lambda s, x: F.dropout(s.b(x), 0.5), b=nn.Dropout(0.1))
    net, x = Forward(lambda s, x: s.c(s.a(x)), a=inner, c=nn.Dropout()), torch.ones(50, 2)

    def variance(**options):
        model = vp.convert(net, method=method, samples=400, seed=0, **options)
        sampled = vp.monte_carlo(net, x, samples=400, seed=0, **options).var.mean().item()
        assert model(x).var.mean().item() == pytest.approx(sampled, rel=0.08)
        return pytest.approx(sampled, rel=0.08)

    assert variance(noise=["*.b"]) == 1 / 9
    assert variance(noise=["a"]) == VARIANCE
    assert variance(training={"": False, "a.b": True}) == VARIANCE  # a's own dropout has no flag
    with pytest.raises(ValueError, match=r"'\*lora\*', which matches no module"):
        vp.convert(net, method=method, noise=["c", "*lora*"])
