"""Outputs that cannot hold moments, and ops whose result depends on one draw."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from truth import EVERY_WAY, Forward, assert_moments, convert, estimate

import vpkernels as vp

ONES = torch.ones(8, 4)
SAMPLED, ONE_PASS = ["sampling", "monte_carlo"], ["forward", "adjoint"]


def d(x):
    return F.dropout(x, 0.5)


def program(function):
    return Forward(lambda _, x: function(x))


class Box:
    def __init__(self, value):
        self.value = value


@pytest.mark.parametrize("way", EVERY_WAY)
@pytest.mark.parametrize("make", [lambda h: torch.distributions.Normal(h, 1.0, False), Box])
def test_an_object_that_cannot_hold_moments_is_refused(make, way):
    with pytest.raises(vp.Refusal, match=r"returns a (Normal|Box) .* outputs="):
        estimate(way, program(lambda x: make(d(x))), ONES)


@pytest.mark.parametrize("method", EVERY_WAY[:3])
def test_outputs_chooses_from_such_an_object(method):
    model = convert(
        program(lambda x: Box(d(x))), method=method, samples=2000, outputs=lambda box: box.value
    )
    assert_moments(model(ONES), 1, 1, method)


@pytest.mark.parametrize("way", SAMPLED)
@pytest.mark.parametrize("loops", [False, True])
def test_integer_outputs_are_the_plain_models(way, loops):
    def forward(s, x):
        z = s.d(x if not loops or s.d(x).sum() < 1e9 else 0)
        return z, z.argmax(-1), z.topk(2).indices

    x = 1 + torch.rand(50, 4)
    z, best, two = estimate(way, Forward(forward, d=nn.Dropout()).eval(), x)
    assert torch.equal(best, x.argmax(-1)) and torch.equal(two, x.topk(2).indices)
    assert z.var.mean().item() == pytest.approx(x.square().mean().item(), rel=0.05)


@pytest.mark.parametrize("way", SAMPLED)
@pytest.mark.parametrize("seed", range(4))
def test_a_branch_on_how_many_a_mask_selects(way, seed):
    def forward(_, x):
        return x if len((d(x[:1]) > 0).nonzero()) == 0 else 5 * x

    assert_moments(estimate(way, Forward(forward), torch.ones(2), seed=seed), 3, 4, way)


@pytest.mark.parametrize("way", EVERY_WAY)
def test_a_sum_of_squares_by_einsum(way):
    net = program(lambda x: (lambda h: torch.einsum("bi,bi->b", h, h))(d(x)))
    assert estimate(way, net, ONES).mean.mean().item() == pytest.approx(8, rel=0.03)


@pytest.mark.parametrize("way", ONE_PASS)
@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda h: h @ h.T, "by itself and sums"),
        (lambda h: h[:, h.max(1).indices], "index of the largest"),
        (lambda h: h.gather(1, h.max(1, True)[1]), "index of the largest"),
    ],
)
def test_what_one_pass_would_get_wrong_is_refused(function, message, way):
    with pytest.raises(vp.Refusal, match=f"top-level module .*{message}.*sampling"):
        estimate(way, program(lambda x: function(d(x))), ONES)


@pytest.mark.parametrize("way", ONE_PASS)
def test_the_indices_of_a_maximum_are_returned_as_none(way):
    assert estimate(way, program(lambda x: d(x).max(1)), ONES).indices is None


@pytest.mark.parametrize("threshold", [0.9, 1.1])
def test_a_threshold_on_either_side_of_the_mean_warns(threshold):
    with pytest.warns(UserWarning, match="taken at the mean"):
        estimate("adjoint", program(lambda x: (d(x) > threshold).float()), torch.ones(1))


def forces(_, x):
    with torch.enable_grad():
        x = x.detach().requires_grad_()
        return torch.autograd.grad((d(x) * x).sum(), x)[0]


@pytest.mark.parametrize("way", EVERY_WAY)
def test_a_gradient_taken_inside_forward(way):
    if way in SAMPLED:
        return assert_moments(estimate(way, Forward(forces), ONES), 2, 4, way)
    with pytest.raises(vp.Refusal, match=r"differentiates .*sampling"):
        estimate(way, Forward(forces), ONES)


@pytest.mark.parametrize("method", EVERY_WAY[:3])
@pytest.mark.parametrize("last", [torch.sigmoid, lambda z: z.softmax(1).flip(1)[:, :2]])
@pytest.mark.filterwarnings("ignore:.*as independent")
def test_classify_knows_probabilities_by_the_last_step_and_not_by_their_values(method, last):
    head = nn.Sequential(nn.Dropout(0.2), nn.Linear(2, 2, bias=False))
    nn.init.eye_(head[1].weight)
    x = torch.tensor([[0.3, 0.7]])
    assert convert(head, method=method).classify(x).probabilities[0, 1] > 0.55
    with pytest.raises(ValueError, match="needs logits"):
        convert(Forward(lambda s, x: last(s.head(x)), head=head), method=method).classify(x)


@pytest.mark.parametrize("fill", [-torch.inf, -1e9])
def test_masked_logits_do_not_pull_a_calibration_down(fill, monkeypatch):
    monkeypatch.setattr("vpkernels._fit.fit_channels._STEPS", 100)
    head = nn.Sequential(nn.Dropout(0.3), nn.Linear(16, 6))
    net = Forward(lambda s, x: s.head(x) + torch.where(x[:, :6] > 0, fill, 0.0), head=head)
    model, x = convert(net), torch.randn(64, 16)
    vp.calibrate(model, torch.randn(320, 16).split(64), per="channel", seed=0, progress=False)
    exact = 3 / 7 * x.square() @ head[1].weight.T.square()
    ratio = (model(x).var / exact)[x[:, :6] <= 0].sqrt()
    assert ratio.mean().item() == pytest.approx(1, abs=0.07)
