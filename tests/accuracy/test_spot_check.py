"""Plain vp.convert is right, and a named method says when it is not."""

import copy
import io
import math
import re
import threading
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from truth import Forward, assert_same, mc_dropout, std_error

import vpkernels as vp

pytestmark = pytest.mark.filterwarnings("error:.*MC dropout")


def exact():
    return nn.Sequential(nn.Dropout(0.2), nn.Linear(8, 4))


def cancelling(share=0.9):
    """One pass takes the two terms as independent, which makes the std 13 times too large."""
    return Forward(
        lambda s, x: (h := s.head(x)) - s.share * h[:], head=exact(), share=torch.tensor(share)
    )


def counted(net):
    calls = []
    net.register_forward_pre_hook(lambda *_: calls.append(1))
    return net, calls


def test_the_default_keeps_one_pass_where_it_is_close():
    net, x = exact(), torch.randn(32, 8)
    model = vp.convert(net)
    assert (model.method, model.report) == ("forward", None)
    assert_same(model(x), vp.convert(net, method="forward", check=False)(x))
    assert model.method == "forward" and model.report.is_close and "close to" in str(model.report)


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize(
    ("make", "why"),
    [
        (cancelling, "far from MC dropout"),
        (lambda: Forward(lambda s, x: s.head(x).sin(), head=exact()), "refuses .*Tensor.sin"),
        (lambda: torch.jit.script(exact()), "refuses .*TorchScript"),
    ],
)
def test_it_samples_where_one_pass_is_far_off_or_refuses(make, why):
    net, x = make(), torch.randn(64, 8)
    model, state = vp.convert(net), torch.get_rng_state()
    out = model(x)
    assert_same(model(x), out, rtol=0, atol=0)
    assert torch.equal(torch.get_rng_state(), state)
    assert model.method == "sampling" and model.samples >= 30
    assert std_error(out, mc_dropout(net, x)) < 0.22
    assert re.search(why, str(model.report))


def test_a_refusal_on_a_later_path_goes_over_to_sampling():
    net = Forward(lambda s, x: s.head(x).sin() if x[0, 0] > 9 else s.head(x), head=exact())
    model, x = vp.convert(net), torch.randn(16, 8)
    assert model(x).var.all() and model.method == "forward"
    assert model(x + 20).var.all() and model.method == "sampling"


@pytest.mark.parametrize("options", [{"method": "forward"}, {"rho": 0.0}])
def test_a_named_method_runs_and_warns_with_its_error(options):
    net, x = cancelling(), torch.randn(32, 8)
    model = vp.convert(net, **options)
    with pytest.warns(UserWarning, match=r"far from MC dropout.*std error is 2\.\d"):
        out = model(x)
    # The log of the std of 16 draws is 0.04 too low, and over 32 rows its own std is about 0.035.
    assert model.report.std_error == pytest.approx(math.log(181) / 2 + 0.04, abs=3 * 0.035)
    assert model.method == "forward"
    assert_same(model(x), out)
    assert_same(vp.convert(net, check=False, **options)(x), out)


def test_each_output_is_judged_apart():
    net = Forward(lambda s, x: (F.dropout(x.repeat(1, 32)), s.head(x)[:, 0]), head=cancelling())
    model = vp.convert(net)
    model(torch.randn(16, 8))
    assert model.method == "sampling"


def test_a_warm_up_on_zeros_settles_nothing_and_single_rows_add_up():
    model = vp.convert(cancelling())
    model(torch.zeros(64, 8))
    assert model.method == "forward" and model.report.rows == 0
    model(torch.randn(1, 8))
    assert model.method == "sampling"
    net, calls = counted(exact())
    model = vp.convert(net)
    model(torch.randn(1, 8))
    for row in torch.randn(16, 1, 8):  # these take two draws each, in place of a full check
        calls.clear()
        model(row)
        assert len(calls) <= 2
    calls.clear()
    model(torch.randn(1, 8)), model(torch.randn(300, 8))
    assert len(calls) == 2 and model.method == "forward"


def test_another_size_is_checked_again():
    model = vp.convert(nn.Sequential(nn.Dropout1d(0.2), nn.AdaptiveAvgPool1d(1)))
    model(1 + torch.rand(16, 4, 1))
    assert model.method == "forward"
    model(1 + torch.rand(16, 4, 16))
    assert model.method == "sampling"


@pytest.mark.parametrize("change", ["weights", "rate"])
def test_a_calibration_that_goes_stale_is_found(change, monkeypatch):
    monkeypatch.setattr("vpkernels._fit.fit_channels._STEPS", 100)

    def forward(s, x):  # a gain fits the cancellation only while the two terms keep their shares
        h = s.head(x)
        return (h - s.share * h[:] + s.other(x)) @ s.mix

    members = {"head": exact(), "other": exact(), "mix": torch.eye(4)}
    net, x = Forward(forward, share=nn.Parameter(torch.tensor(0.5)), **members), torch.randn(320, 8)
    net.other[1].weight.data *= 0.01
    model = vp.convert(net)
    vp.calibrate(model, x.split(64), per="channel", seed=0, progress=False)
    model(x[:32])
    assert model.method == "forward"
    if change == "weights":
        with torch.no_grad():
            net.share.fill_(0.9)
    else:
        net.head[0].p = 0.0
        net.other[0].p = 0.5
    assert std_error(model(x[:64]), mc_dropout(net, x[:64])) < 0.22
    assert model.method == "sampling"


def test_training_is_checked_at_its_first_steps_and_at_rest():
    (net, calls), x, checked = counted(exact()), torch.randn(32, 8), []
    model = vp.convert(net)
    optimiser = torch.optim.SGD(model.parameters(), 1e-6)
    for step in range(160):
        calls.clear()
        optimiser.zero_grad()
        model(x).var.sum().backward()
        checked += [step] * (len(calls) > 2)  # a call, and perhaps one run for two draws
        if step < 80:
            optimiser.step()
    assert checked == [0, 1, 2, 3, 4, 143]


def test_calibrating_or_setting_rho_clears_the_verdict():
    net, x = nn.Sequential(nn.Dropout1d(0.2), nn.AdaptiveAvgPool1d(1)), torch.ones(16, 4, 9)
    x = x * torch.rand(16, 4, 1)
    model = vp.convert(net)
    model(x)
    assert model.method == "sampling" and vp.layer_moments(model, x)["1"].var.all()
    assert vp.compare(model, x, seed=0).std_error < 0.2
    report = vp.calibrate(model, [x], seed=0, progress=False)
    assert (model.method, model.report) == ("forward", None)
    assert report.before.std_error == pytest.approx(1.1, abs=0.1)  # ½ log 9
    assert report.after.std_error < 0.1 and "held-out" in str(report)
    assert model(x) and model.method == "forward"
    model.rho.reset()
    assert model.report is None and model(x) and model.method == "sampling"


def test_classify_is_judged_by_what_it_returns():
    """The logits' stds are right, but nearly all of their noise is a shift that they share."""
    net = Forward(lambda s, x: 0.05 * F.dropout(x[:, :4]) + F.dropout(x[:, 4:5] * 0 + 1).relu())
    model, x = vp.convert(net), 1 + torch.rand(32, 8)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        found = model.classify(x).mutual_information
    p = torch.stack([net(x).softmax(1) for _ in range(1000)])
    truth = torch.special.entr(p.mean(0)).sum(1) - torch.special.entr(p).sum(2).mean(0)
    assert model.method == "sampling"
    assert found.mean().item() == pytest.approx(truth.mean().item(), rel=0.2)


@pytest.mark.parametrize("through", ["state dict", "pickle"])
def test_the_verdict_survives_a_load(through):
    net, x = cancelling(), torch.randn(32, 8)
    model = vp.convert(net)
    out, file = model(x), io.BytesIO()
    if through == "pickle":
        fresh = copy.deepcopy(model)
    else:
        torch.save(model.state_dict(), file)
        (fresh := vp.convert(cancelling())).load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    assert (fresh.method, fresh.report) == ("sampling", model.report)
    assert_same(fresh(x), out)


@pytest.mark.parametrize("damage", ["no calibration", "one key", "a term", "report", "verdict"])
def test_a_damaged_state_is_refused_and_changes_nothing(damage, monkeypatch):
    monkeypatch.setattr("vpkernels._fit.fit_channels._STEPS", 10)
    x = torch.randn(320, 8)
    model = (
        vp.auto(exact(), x.split(64), progress=False)
        if damage == "report"
        else vp.convert(cancelling())
    )
    if damage != "report":
        vp.calibrate(model, x.split(64), per="channel", progress=False)
    state = model.state_dict()
    terms = [key for key in state if ".channels." in key]
    for key in {"no calibration": terms, "one key": terms[:1]}.get(damage, ()):
        del state[key]
    if damage in ("a term", "report", "verdict"):
        key = terms[0] if damage == "a term" else damage
        state[key] = state[key][:-1]
    fresh = vp.convert(exact() if damage == "report" else cancelling())
    before = copy.deepcopy(fresh.state_dict())
    with pytest.raises(RuntimeError, match=r"nothing has changed: .*(lacks|damaged)"):
        fresh.load_state_dict(state)
    torch.testing.assert_close(fresh.state_dict(), before, rtol=0, atol=0)


@pytest.mark.host_only
def test_a_default_model_is_checked_before_it_is_compiled():
    net, x = cancelling(), torch.randn(64, 8)
    model = vp.convert(net)
    out = torch.compile(model, fullgraph=True, backend="aot_eager")(x)
    assert model.method == "sampling" and std_error(out, mc_dropout(net, x)) < 0.22
    assert_same(torch.export.export(model, (x,)).module()(x), out)


@pytest.mark.host_only
@pytest.mark.parametrize("make", [exact, cancelling])
def test_first_calls_from_several_threads(make):
    net, x, found, state = make(), torch.randn(32, 8), [], torch.get_rng_state()
    model = vp.convert(net)
    threads = [threading.Thread(target=lambda: found.append(model(x))) for _ in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert len(found) == 4 and torch.equal(torch.get_rng_state(), state)
    for out in found:
        assert_same(out, vp.convert(net)(x))


def test_limits_are_refused_at_once():
    with pytest.raises(ValueError, match="at most 1,000,000"):
        vp.convert(exact(), samples=10**9)
    with pytest.raises(ValueError, match=r"at least 0\.005"):
        vp.auto(exact(), [torch.ones(64, 8)], tolerance=1e-200)
