"""Which of a model's noise is on, and how what is left out is reported."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from truth import Forward, convert

import vpkernels as vp

PROPAGATING = ["forward", "adjoint"]
VARIANCE = 2 / 0.9 - 1  # E[a²] E[b²] − 1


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


@pytest.mark.filterwarnings("ignore:.*left out")
def test_noise_that_is_left_out_is_listed_and_the_reference_does_not_follow():
    x = torch.ones(8, 2)
    report = vp.compare(convert(Encoder()), x, seed=0)
    assert report.left_out == ["top level (LayerDrop or input masking)"]
    assert report.overall.std_ratio == pytest.approx(2**0.5, rel=0.15) and "Left out" in str(report)
    assert vp.compare(convert(WithHead()), x, seed=0).left_out == ["aux.0 (auxiliary head)"]


def test_an_overridden_train_that_keeps_a_part_off_is_obeyed():
    class Frozen(nn.Sequential):
        def train(self, mode=True):
            super().train(mode)
            self[0].eval().requires_grad_(False)
            return self

    net = Frozen(nn.Sequential(nn.Dropout(), nn.PReLU()), nn.Dropout(0.1))
    assert convert(net)(torch.ones(1)).var.item() == pytest.approx(1 / 9)
    assert net[0][1].weight.requires_grad


def test_a_training_branch_that_shifts_the_mean_is_reported():
    class Unscaled(nn.Module):
        def forward(self, x):
            return x * torch.empty_like(x).bernoulli_(0.5) if self.training else x

    with pytest.warns(UserWarning, match=r"does not give net\.eval\(\)'s output"):
        convert(Unscaled())(torch.ones(2))


@pytest.mark.parametrize("method", [*PROPAGATING, "sampling"])
def test_choosing_sources(method):
    inner = Forward(lambda s, x: F.dropout(s.b(x), 0.5), b=nn.Dropout(0.1))
    net, x = Forward(lambda s, x: s.c(s.a(x)), a=inner, c=nn.Dropout()), torch.ones(50, 2)

    def variance(**options):
        model = convert(net, method=method, samples=400, seed=0, **options)
        sampled = vp.monte_carlo(net, x, samples=400, seed=0, **options).var.mean().item()
        assert model(x).var.mean().item() == pytest.approx(sampled, rel=0.08)
        return pytest.approx(sampled, rel=0.08)

    assert variance(noise=["*.b"]) == 1 / 9
    assert variance(noise=["a"]) == VARIANCE
    assert variance(training={"": False, "a.b": True}) == VARIANCE  # a's own dropout has no flag
    with pytest.raises(ValueError, match=r"'\*lora\*', which matches no module"):
        convert(net, method=method, noise=["c", "*lora*"])
