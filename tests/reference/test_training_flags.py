"""The ways in which a model can hide its dropout behind `self.training`."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from truth import (
    assert_as_sampled,
    assert_same,
    convert,
)

import vpkernels as vp


class Functional(nn.Module):
    def forward(self, x):
        return F.dropout(x, 0.2, self.training)


class Guarded(nn.Module):
    def __init__(self):
        super().__init__()
        self.d = nn.Dropout(0.2)

    def forward(self, x):
        if self.training:
            x = self.d(x)
        return x


class EarlyReturn(Guarded):
    def forward(self, x):
        if not self.training or self.d.p == 0:
            return x
        return self.d(x)


class InALoop(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList([nn.Dropout(0.2)])

    def forward(self, x):
        for layer in self.layers:
            x = layer(x) if self.training else x
        return x


class RateByFlag(nn.Module):
    rate = 0.2

    def forward(self, x):
        return F.dropout(x, self.rate if self.training else 0.0)


def helper(x, flag):
    return F.dropout(x, 0.2, flag)


class ThroughAHelper(nn.Module):
    def forward(self, x):
        return helper(x, self.training)


class EvaluationOnlyStep(nn.Module):
    def forward(self, x):
        active = self.training
        x = F.dropout(x / 2, 0.2, training=active)
        return x if active else 2 * x


class AuxiliaryHead(Guarded):
    def __init__(self):
        super().__init__()
        self.aux = nn.Sequential(nn.Dropout(), nn.Linear(3, 1))

    def forward(self, x):
        if self.training:
            return self.d(x), self.aux(x)
        return self.d(x)


class TakesTheFlag(nn.Module):
    def forward(self, x, flag):
        return F.dropout(x, 0.2, flag)


class PassesTheFlag(nn.Module):
    def __init__(self, inner=TakesTheFlag):
        super().__init__()
        self.inner = inner()

    def forward(self, x):
        return self.inner(x, self.training)


class Closure(nn.Module):
    def __init__(self):
        super().__init__()
        self.step = lambda x: F.dropout(x, 0.2, self.training)

    def forward(self, x):
        return self.step(x)


class PlainList(Guarded):
    def __init__(self):
        super().__init__()
        self.steps = [self.d]

    def forward(self, x):
        return self.steps[0](x)


@pytest.mark.parametrize(
    "kind",
    [
        Functional,
        Guarded,
        EarlyReturn,
        InALoop,
        RateByFlag,
        ThroughAHelper,
        EvaluationOnlyStep,
        AuxiliaryHead,
        PlainList,
        PassesTheFlag,
        Closure,
    ],
)
@pytest.mark.filterwarnings("ignore:.*auxiliary head")
def test_finds_the_dropout_of_training_on_the_path_of_evaluation(kind):
    x, expected = torch.ones(3), vp.Moments(torch.ones(3), torch.full((3,), 0.25))
    for net in (kind().eval(), kind().train()):
        assert_same(convert(net)(x), expected)
    assert_as_sampled(vp.monte_carlo(kind().eval(), x, samples=2000), expected, 0.05)


def test_a_flag_used_for_noise_and_more_must_be_settled_by_the_user():
    class Mixed(Guarded):
        def forward(self, x):
            return self.d(x) if self.training else x * 0.8

    class BranchesOnItsArgument(Guarded):
        def forward(self, x, training):
            return self.d(x) if training else x

    assert convert(PassesTheFlag(BranchesOnItsArgument))(torch.ones(1)).var.item() == 0.25
    net = nn.Sequential(Mixed())
    with pytest.raises(ValueError, match=r"module '0' \(Mixed\) uses self.training both"):
        convert(net)(torch.ones(1))
    with pytest.raises(Exception, match="call the converted model once"):
        torch.export.export(convert(net), (torch.ones(1),))
    assert convert(net, training={"0": True})(torch.ones(1)).var.item() == pytest.approx(0.25)
    with pytest.raises(ValueError, match="does not have"):
        convert(net, training={"1": True})
