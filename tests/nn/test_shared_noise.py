"""No stack of layers takes values as independent unless the user has said so."""

import copy
import io
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from truth import Forward, assert_as_sampled, assert_same, mc_dropout, random_moments

import vpkernels as vp
from vpkernels import functional as vf

WAYS_OUT = r"vp\.calibrate\(model, batches\).*vp\.convert\(model\).*rho=0"


def stack(width=4, **options):
    first = vp.nn.Linear(width, 16, dropout=0.2, activation="relu", **options)
    return nn.Sequential(first, vp.nn.Linear(16, 3, **options)).eval()


SHARING = {
    "an affine map": lambda h: vf.linear(h, torch.randn(4, 4)),
    "a norm": lambda h: F.layer_norm(h, (4,)),
    "channel dropout": vp.nn.Dropout1d(0.2).eval(),
    "upsampling": lambda h: F.interpolate(h[..., :2], scale_factor=2),
    "windows that overlap": lambda h: F.max_pool1d(h, 3, 1, 1),
    "copies": lambda h: h[..., :1].expand(-1, -1, 4),
    "a broadcast gate": lambda h: h[..., :1] * torch.ones(4),
    "one value twice": lambda h: torch.cat([h[..., :2], h[..., :2].relu()], -1),
    "a function of a value plus that value": lambda h: h + h.tanh(),
}


@pytest.mark.parametrize("mix", SHARING.values(), ids=SHARING)
def test_the_mark_passes_through_arithmetic_moves_and_functions(mix):
    h = mix(vf.dropout(torch.randn(2, 3, 4), 0.2))
    h = vf.gelu(torch.stack([(2 * h - 1).transpose(0, 1)]).clone().double().float().detach())
    with pytest.raises(vp.Refusal, match=f"Linear.in_features=4.*{WAYS_OUT}"):
        vp.nn.Linear(4, 2).eval()(pickle.loads(pickle.dumps(h)))
    assert vp.nn.Linear(4, 2, rho=0).eval()(h).var.all()
    assert vp.nn.Linear(4, 2).eval()(vp.Moments(*h)).var.all()  # the user's own have no mark
    assert vp.nn.Linear(4, 2).train()(h).var.all()
    assert vp.nn.GaussianLinear(4, 2).eval()(h).var.all()


def test_a_model_for_which_one_pass_is_exact_needs_nothing():
    def forward(s, x):
        h = torch.cat([s.pool(s.drop(x)), s.drop(x[..., :2]), x[..., :1]], -1)
        return s.head(F.pad(3 * h, (1, 0)).flatten(1))

    members = {"drop": vp.nn.Dropout(0.2), "pool": vp.nn.AvgPool1d(2), "head": vp.nn.Linear(12, 3)}
    net, x = Forward(forward, **members).eval(), torch.randn(16, 2, 4)
    assert_as_sampled(net(x), mc_dropout(net, x))


@pytest.mark.parametrize(
    "layer",
    [
        *(vp.nn.Conv1d(3, 2, 1), vp.nn.ConvTranspose1d(3, 2, 1), vp.nn.AvgPool1d(2)),
        *(vp.nn.AdaptiveAvgPool1d(1), vp.nn.Upsample(8, mode="linear"), vp.nn.GRU(4, 2)),
    ],
    ids=lambda layer: type(layer).__name__,
)
def test_every_layer_with_a_rho_refuses(layer):
    h = vf.dropout1d(torch.randn(2, 3, 4), 0.2)
    with pytest.raises(vp.Refusal, match=type(layer).__name__):
        layer.eval()(h)
    stated = copy.deepcopy(layer)
    stated.rho = 0.0
    assert stated(h)


def test_a_recurrent_layer_refuses_its_own_noise():
    with pytest.raises(vp.Refusal, match=f"LSTM.*feeds its own noise back.*{WAYS_OUT}"):
        vp.nn.LSTM(4, 3, recurrent_dropout=0.1).eval()(torch.randn(5, 2, 4))
    cell, x = vp.nn.LSTMCell(4, 3, input_dropout=0.1).eval(), torch.randn(2, 4)
    state = cell(x)
    with pytest.raises(vp.Refusal, match="LSTMCell"):
        cell(x, state)


@pytest.mark.parametrize(
    "total",
    [torch.sum, lambda h: torch.mean(h, 1), lambda h: h.sum(1), lambda h: h @ torch.ones(3, 2)],
)
def test_torchs_sums_refuse_and_name_the_layer_that_has_a_rho(total):
    with pytest.raises(vp.Refusal, match=r"no place for a ρ.*vp\.nn\."):
        total(stack(rho=0)(torch.randn(2, 4)))


@pytest.mark.host_only
def test_the_rule_holds_under_compile_and_export():
    x = torch.randn(5, 4)
    with pytest.raises(vp.Refusal, match=WAYS_OUT):
        torch.compile(stack(), backend="aot_eager")(x)
    with pytest.raises(Exception, match="its ρ is not stated"):
        torch.compile(stack(), fullgraph=True, backend="aot_eager")(x)
    with pytest.raises(vp.Refusal, match=WAYS_OUT):
        torch.export.export(stack(), (x,))
    first, second = stack()
    with pytest.raises(vp.Refusal, match=WAYS_OUT):  # the mark leaves a graph with its value
        second(torch.compile(first, fullgraph=True, backend="aot_eager")(x))
    h = torch.compile(vp.nn.Dropout().eval(), fullgraph=True, backend="aot_eager")(x)
    assert vp.nn.Linear(4, 2).eval()(h)
    with pytest.raises(vp.Refusal, match=WAYS_OUT):
        vp.nn.Linear(4, 2).eval()(h + h.relu())


def test_nothing_is_refused_where_the_error_is_measured():
    net, x = stack(), torch.randn(32, 4)
    assert vp.convert(net)(x).var.all() and vp.layer_moments(net, x)["1"].var.all()
    assert vp.compare(net, x, samples=16).std_error > 0
    with pytest.raises(vp.Refusal):
        net(x)


def test_checkpoints_go_both_ways_and_a_rho_is_stated_by_one():
    twin, x = nn.Sequential(nn.Linear(4, 16), nn.Linear(16, 3)), torch.randn(5, 4)
    twin.load_state_dict((net := stack()).state_dict(), strict=True)
    torch.save((stated := stack(rho=0.0)).state_dict(), file := io.BytesIO())
    net.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    assert_same(net(x), stated(x))
    (fresh := stack()).load_state_dict(twin.state_dict(), strict=True)
    with pytest.raises(vp.Refusal):
        fresh(x)


@pytest.mark.parametrize("per", ["site", "channel"])
def test_reset_parameters_forgets_all_that_was_learned(per, monkeypatch):
    monkeypatch.setattr("vpkernels._fit.fit_channels._STEPS", 30)
    net, x = stack(64), torch.randn(320, 64)
    keys = set(net.state_dict())
    vp.calibrate(net, x.split(64), per=per, seed=0, progress=False)
    assert net(x) and {"0.rho", "1.rho"} <= set(net.state_dict())
    for layer in net:
        layer.reset_parameters()
    assert set(net.state_dict()) == keys
    layer = vp.nn.GaussianLinear(2, 2, init_var=0.01, rho=nn.Parameter(torch.tensor(0.25)))
    for parameter in layer.parameters():
        parameter.data.fill_(1)
    layer.reset_parameters()
    torch.testing.assert_close(layer.weight_var, torch.full((2, 2), 0.01))
    assert layer.bias_var.max() < 0.011 and layer.rho.item() == 0.25


def test_layers_that_no_calibration_brings_close_are_left_as_they_were(monkeypatch):
    """How much of the noise cancels depends on an input that no layer sees."""
    monkeypatch.setattr("vpkernels._fit.fit_channels._STEPS", 30)

    def forward(s, x):
        return s.last((h := s.net(x[:, :4])) - 0.95 * x[:, 4:].sign() * h[:])

    net = Forward(forward, net=stack(), last=vp.nn.Linear(3, 3)).eval()
    keys = set(net.state_dict())
    with pytest.raises(vp.Refusal, match=r"0\.3 is the limit.*vp\.auto"):
        vp.calibrate(net, torch.randn(320, 5).split(64), seed=0, progress=False)
    assert set(net.state_dict()) == keys


def test_a_leftover_dropout_is_named():
    net, x = nn.Sequential(nn.Dropout(0.01), stack(64)).eval(), torch.randn(320, 64)
    assert "0 (torch's noise in Dropout)" in str(vp.compare(net, x[:32], samples=16))
    with pytest.warns(UserWarning, match=r"do not propagate the noise of 0 \(torch's noise in"):
        report = vp.calibrate(net, x.split(64), per="site", seed=0, progress=False)
    assert "do not propagate" in str(report)


def test_the_way_to_attention_is_said():
    with pytest.raises(AttributeError, match=r"vp\.auto"):
        vp.nn.MultiheadAttention  # noqa: B018
    with pytest.raises(TypeError, match=r"vp\.auto"):
        F.scaled_dot_product_attention(*[random_moments(1, 2, 4)] * 3)
