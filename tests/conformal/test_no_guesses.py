"""vp.conformal matches by name, asks where it cannot tell, and covers each column by itself."""

import collections

import pytest
import torch
from torch import nn
from truth import Forward

import vpkernels as vp

Heads = collections.namedtuple("Heads", "near far")
# 1,500 rows set a coverage of 0.9 within 0.008, and 6,000 measure it within 0.004.
FIT, ROWS, SLACK = 2000, 8000, 0.03


def linear(outputs):
    net = nn.Sequential(nn.Dropout(0.2), nn.Linear(4, outputs)).eval().requires_grad_(False)
    net[1].weight *= 4
    return net


def fitted(net, x, y, **options):
    model = net if hasattr(net, "classify") else vp.convert(net)
    return vp.conformal(model, [(x[:FIT], y[:FIT])], progress=False, **options)


def shares(result, y):
    return ((result.low <= y) & (y <= result.high))[FIT:].float().mean(0)


def hits(result, y):
    return result.members.gather(-1, y.long().clamp_min(0)[..., None])[..., 0]


def test_names_are_matched_by_name():
    net = Forward(lambda s, x: Heads(s.net(x), 100 + s.net(x)), net=linear(1))
    x = torch.randn(FIT, 4)
    near, far = (y + 0.1 * torch.randn_like(y) for y in net.eval()(x))
    batches = [(x[:999], {"far": far[:999], "near": near[:999]}), (x, {"near": near, "far": far})]
    result = vp.conformal(vp.convert(net), batches, progress=False)(x)
    assert (result["far"].mean - far).abs().max() < 1 > (result["near"].high - near).max()
    for other, message in (({"far": far, "close": near}, "close"), ((near,) * 3, "has 3")):
        with pytest.raises(ValueError, match=message):
            vp.conformal(vp.convert(net), [(x, other)], progress=False)
    unnamed = vp.convert(net, outputs=tuple)
    with pytest.raises(ValueError, match=r"have no names.*unpack="):
        vp.conformal(unnamed, batches, progress=False)


@pytest.mark.parametrize("dtype", [torch.int64, torch.bool, torch.float32])
def test_one_logit_with_the_labels_that_it_was_trained_on(dtype):
    net, x = linear(1), torch.randn(ROWS, 4)
    y, options = torch.bernoulli(net(x).sigmoid()).to(dtype), {}
    if dtype.is_floating_point:
        with pytest.raises(ValueError, match='task="classification"'):
            fitted(net, x, y)
        assert fitted(net, x, y, task="regression")(x).low.shape == (ROWS, 1)
        options = {"task": "classification"}
    found = hits(fitted(net, x, y, **options)(x), y[:, 0])[FIT:]
    assert found.float().mean() == pytest.approx(0.9, abs=SLACK)


@pytest.mark.parametrize("gap", [-100, torch.nan])
def test_binary_tasks_with_gaps_are_each_covered(gap):
    net, x = linear(3), torch.randn(ROWS, 4)
    y = torch.bernoulli((net(x) * torch.tensor([5, 1, 0])).sigmoid())
    is_given = torch.rand(ROWS, 3) < torch.tensor([1, 0.9, 0.7])
    y = torch.where(is_given, y, gap).to(type(gap))
    predictor = fitted(net, x, y, task="classification")
    found = (hits(predictor(x), y.nan_to_num(0)) & is_given)[FIT:].sum(0) / is_given[FIT:].sum(0)
    assert (found - 0.9).abs().max() < 1.2 * SLACK  # the last task has 0.7 of the rows
    assert f"The worst is {predictor.report.worst.name}" in str(predictor.report)


def test_each_step_and_series_of_a_forecast_is_covered():
    net = Forward(lambda s, x: s.net(x).unflatten(1, (3, 20)), net=linear(60))
    x, noise = torch.randn(ROWS, 4), torch.tensor([[0.1], [1], [5]]) * torch.ones(20)
    noise[:, 7] *= 50
    y = net.eval()(x) + noise * torch.randn(ROWS, 3, 20)
    predictor = fitted(net, x, y)
    assert (shares(predictor(x), y) - 0.9).abs().max() < 1.2 * SLACK  # the worst of 60
    assert predictor.report.outputs[27].name == "output 0[1, 7]"


def test_pixels_are_pooled_and_the_class_axis_is_the_last_layers():
    net, x = nn.Sequential(nn.Dropout(0.2), nn.Conv2d(2, 3, 1)), torch.randn(60, 2, 5, 3)
    for y, count in ((torch.randint(3, (60, 5, 3)), 1), (torch.randn(60, 3, 5, 3), 3)):
        predictor = fitted(net, x, y)
        assert len(predictor.report.outputs) == count
        assert predictor(torch.randn(2, 2, 7, 9))[1].shape == (2, 3, 7, 9)


def test_padding_is_no_target():
    net = Forward(lambda s, x, attention_mask: s.net(x), net=linear(1))
    x, mask = torch.randn(ROWS, 6, 4), torch.arange(6) < torch.randint(1, 4, (ROWS, 1))
    y = net.net(x) + torch.randn(ROWS, 6, 1) * mask[..., None]  # padding would look easy
    batch = {"x": x[:FIT], "attention_mask": mask[:FIT]}, y[:FIT]
    result = vp.conformal(vp.convert(net), [batch], progress=False)(x=x, attention_mask=mask)
    is_covered = ((result.low <= y) & (y <= result.high))[..., 0]
    assert is_covered[FIT:][mask[FIT:]].float().mean() == pytest.approx(0.9, abs=SLACK)


@pytest.mark.host_only
@pytest.mark.parametrize("way", ["cast", "cast back", "autocast", "load", "compiled", "trained"])
def test_another_precision_or_other_weights_raise(way):
    net, x = linear(2), torch.randn(64, 4)
    predictor = served = fitted(net, x, net(x) + torch.randn(64, 2))
    if way in ("compiled", "trained"):
        served = torch.compile(predictor, backend="eager")
    if way == "load":
        served = vp.Conformal(vp.convert(linear(2).bfloat16()))
        served.load_state_dict(predictor.state_dict())
    elif way == "trained":
        served(x)
        net[1].bias.grad = torch.ones(2)
        torch.optim.Adam([net[1].bias], fused=True).step()
    elif way != "autocast":
        predictor.bfloat16().to(torch.float32 if way == "cast back" else torch.bfloat16)
    with (
        torch.autocast("cpu", enabled=way == "autocast"),
        pytest.raises(RuntimeError, match="no longer holds"),
    ):
        served(x.bfloat16() if way in ("cast", "load", "compiled") else x)


def test_a_nan_in_a_stored_fit_is_refused():
    net, x = linear(2), torch.randn(64, 4)
    state = fitted(net, x, torch.randn(64, 2)).state_dict()
    state["fitted.0"][2, 1] = torch.nan
    with pytest.raises(RuntimeError, match="damaged"):
        vp.Conformal(vp.convert(net)).load_state_dict(state)


@pytest.mark.parametrize("kind", ["layers", "ensemble"])
@pytest.mark.parametrize("has_classes", [False, True])
def test_any_model_with_moments(kind, has_classes):
    def make():
        if kind == "layers":
            return vp.nn.Linear(4, 3, dropout=0.2).eval()
        return vp.ensemble([linear(3), vp.convert(linear(3))])

    model, x = make(), torch.randn(ROWS, 4)
    y = torch.randint(3, (ROWS,)) if has_classes else torch.randn(ROWS, 3)
    predictor, fresh = vp.conformal(model, [(x[:FIT], y[:FIT])]), vp.Conformal(make())
    fresh.load_state_dict(predictor.state_dict())
    torch.testing.assert_close(result := fresh(x), predictor(x))
    found = hits(result, y)[FIT:].float().mean() if has_classes else shares(result, y)
    assert (found - 0.9).abs().max() < SLACK
