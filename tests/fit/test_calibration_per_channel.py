"""Calibration per channel, against plain sampling on inputs that it has not seen."""

import copy
import io
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from truth import Forward, assert_near, assert_same, convert, mc_dropout, std_error

import vpkernels as vp
from vpkernels._fit import fit_channels
from vpkernels.functional._channels import Terms


@pytest.fixture(autouse=True)
def few_steps(monkeypatch):
    monkeypatch.setattr(fit_channels, "_STEPS", 60)


def calibrated(model, *shape, count=5, **options):
    batches = [torch.randn(shape) for _ in range(count)]
    vp.calibrate(model, batches, per="channel", progress=False, seed=0, **options)
    return model


def cancelling():
    """x − 0.8 x: independence gives 1.64 v for 0.04 v, and ρ can only add to that."""
    block = nn.Linear(4, 4, bias=False)
    block.weight.data = -0.8 * torch.eye(4)
    parts = {"drop": nn.Dropout(0.3), "block": block}
    return Forward(lambda m, x: (h := m.drop(x)) + m.block(h), **parts)


def maps(layers=nn):
    return nn.Sequential(
        *(layers.Conv2d(1, 6, 3, padding=1), layers.ReLU(), layers.Dropout2d(0.3)),
        *(layers.Conv2d(6, 6, 3, padding=1), layers.GroupNorm(2, 6), layers.ReLU()),
        *(layers.AvgPool2d(2), layers.Conv2d(6, 2, 1)),
    ).eval()


def test_a_gain_shrinks_what_rho_cannot():
    net, x = cancelling(), torch.randn(16, 4)
    exact = (0.2 * x).square() * 0.3 / 0.7
    by_site = convert(net)
    vp.calibrate(by_site, [torch.randn(64, 4)], progress=False)
    assert (by_site(x).var / exact).min() > 30
    assert std_error(calibrated(convert(net), 64, 4)(x), vp.Moments(x, exact)) < 0.1


@pytest.mark.parametrize("layers", [nn, vp.nn])
def test_maps_at_a_size_that_it_has_not_seen(layers):
    net, x = maps(layers), torch.randn(6, 1, 12, 10)
    del net[4]  # over so few channels a norm is too far from linear for any one pass
    net[0].bias.data += 2  # so that a dropped channel moves its neighbouring pixels together
    truth, model = mc_dropout(net, x, samples=600), convert(net) if layers is nn else net
    before = std_error(convert(net)(x), truth)
    after = calibrated(model, 8, 1, 8, 8)(x)
    assert std_error(after, truth) < 0.5 * before
    assert ((after.mean - truth.mean).square() / truth.var).mean().sqrt() < 0.25


@pytest.mark.parametrize("is_converted", [True, False])
def test_tied_masks_at_another_length(is_converted):
    lstm = vp.nn.LSTM(3, 8, input_dropout=0.3, recurrent_dropout=0.2, batch_first=True)
    net = Forward(lambda m, x: m.head(m.lstm(x + 1)[0]), lstm=lstm, head=vp.nn.Linear(8, 2)).eval()
    x, model = torch.randn(8, 9, 3), convert(net) if is_converted else net
    truth = mc_dropout(net, x, samples=600)
    before = std_error(convert(net)(x), truth)
    assert std_error(calibrated(model, 16, 7, 3)(x), truth) < 0.6 * before


def scores(m, x):
    q, k, v = m.qkv(m.drop(x)).chunk(3, -1)
    return q @ k.mT / 2, v


def eager(m, x):
    logits, v = scores(m, x)
    return m.out(m.drop(logits.softmax(-1)) @ v)


def by_einsum(m, x):
    logits, v = scores(m, x)
    return m.out(torch.einsum("bjd,bij->bid", v, logits.softmax(-1)))


def written_out(m, x):
    logits, v = scores(m, x)
    return m.out((weights := logits.exp()) / weights.sum(-1, keepdim=True) @ v)


def fused(m, x):
    q, k, v = m.qkv(m.drop(x)).chunk(3, -1)
    p = 0.1 if m.training else 0.0
    return m.out(F.scaled_dot_product_attention(q, k, v, dropout_p=p, is_causal=True))


def multi_head(m, x):
    return m.attend(h := m.drop(x), h, h)[0]


def attending(form):
    attend = nn.MultiheadAttention(4, 2, dropout=0.1, batch_first=True)
    parts = {"qkv": nn.Linear(4, 12), "out": nn.Linear(4, 3), "drop": nn.Dropout(0.1)}
    return Forward(form, attend=attend, **parts)


@pytest.mark.parametrize("form", [eager, by_einsum, written_out, fused, multi_head])
def test_attention_needs_it_and_then_is_near(form):
    net, x = attending(form), torch.randn(8, 7, 4)
    with pytest.raises(NotImplementedError, match='per="channel"'):
        convert(net)(x)
    # Four samples have an error of 0.5.
    assert std_error(calibrated(convert(net), 16, 6, 4)(x), mc_dropout(net, x, samples=600)) < 0.25


def test_attention_on_certain_scores_is_exact_before_any_gain():
    def attend(m, x):
        return F.scaled_dot_product_attention(x, x, m.drop(x), dropout_p=0.2 * m.training)

    net, x = Forward(attend, drop=nn.Dropout(0.3)), torch.randn(3, 5, 4)
    model = calibrated(convert(net), 3, 5, 4, count=1)
    model.rho.terms = {site: type(t)(torch.ones(())) for site, t in model.rho.terms.items()}
    weights = (x @ x.mT / 2).softmax(-1)
    assert_near(model(x).var, weights.square() @ x.square() * (1 / (0.7 * 0.8) - 1), 1e-5)


@pytest.mark.parametrize("values_var", [None, 1e-8])
def test_attention_on_slightly_uncertain_scores_follows_the_jacobian(values_var):
    """The weights sum to 1, so what the values share, here 10, adds no variance."""
    q, k, v = torch.randn(2, 1, 4), torch.randn(2, 5, 4), 10 + torch.randn(2, 5, 3)
    keys = vp.Moments(k, torch.full_like(k, 1e-4))
    values = v if values_var is None else vp.Moments(v, torch.full_like(v, values_var))
    model = convert(Forward(lambda m, *qkv: F.scaled_dot_product_attention(*qkv)))
    model.rho.terms = dict.fromkeys([":attention", ":matmul"], Terms(torch.ones(())))
    slopes = torch.func.jacrev(lambda k: (q @ k.mT / 2).softmax(-1) @ v)(k)
    assert_near(model(q, keys, values).var / 1e-4, slopes.square().sum((3, 4, 5)), 0.01)


def test_a_stored_readout_scales_the_variance_and_shifts_by_stds():
    net = nn.Sequential(nn.Dropout(0.5), nn.Linear(1, 1, bias=False))
    nn.init.constant_(net[1].weight, 3.0)
    model, one, zero = convert(net), torch.ones(1), torch.zeros(1, 1)
    to_moments = torch.tensor([[4.0], [1.0]]).log() + torch.tensor([[0.0], [0.5]])
    model.rho.terms = {"1.weight": Terms(one, None, None, one[0], zero, zero, 20 * one, to_moments)}
    assert_near(model(2 * one[None]), (one[None] * (6 + 0.5 * 6), one[None] * 4 * 36), 1e-5)


def test_few_samples_do_not_bias_the_fit(monkeypatch):
    """Of four Gaussian samples, the log of the std is 0.18 too small on average."""
    monkeypatch.setattr(fit_channels, "_STEPS", 200)
    parts, x = {"drop": vp.nn.GaussianDropout(1.0), "layer": nn.Linear(2, 2)}, torch.randn(256, 1)
    nn.init.ones_(parts["layer"].weight)
    net = Forward(lambda m, x: m.layer(m.drop(x).repeat(1, 2)), **parts)
    model, exact = calibrated(convert(net), 1024, 1, samples=4), 4 * x.square()
    assert (model(x).var / exact).log().mean().abs() / 2 < 0.06


@pytest.mark.parametrize("layers", [nn, vp.nn])
def test_it_is_saved_with_the_model(layers):
    def fresh():
        return convert(maps()) if layers is nn else maps(vp.nn)

    model, x, file = (
        calibrated(fresh(), 16, 1, 6, 6, count=2),
        torch.randn(2, 1, 6, 6),
        io.BytesIO(),
    )
    torch.save(model.state_dict(), file)
    state, other = torch.load(io.BytesIO(file.getvalue())), fresh()
    other.load_state_dict(state)
    for twin in (other, copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert_same(twin(x), model(x))
    assert_near(model.double()(x.double()), other(x), 1e-3)
    key = next(key for key in state if key.endswith("/spread"))
    for broken in ({**state, key: -state[key]}, {k: v for k, v in state.items() if k != key}):
        with pytest.raises((RuntimeError, ValueError), match="spread"):
            fresh().load_state_dict(broken)


@pytest.mark.host_only
@pytest.mark.parametrize("shape", [(2, 1, 6, 6), (2, 5, 4)])
@torch.no_grad()
def test_it_compiles_and_exports(shape, tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    net = maps() if len(shape) == 4 else attending(fused)
    model, x = calibrated(convert(net), 16, *shape[1:], count=2), torch.randn(shape)
    assert model.rho.terms
    assert_near(torch.compile(model, fullgraph=True, backend="aot_eager")(x), model(x), 1e-4)
    torch.onnx.export(model, (x,), tmp_path / "m.onnx", verbose=False)
    session = onnxruntime.InferenceSession(tmp_path / "m.onnx", providers=["CPUExecutionProvider"])
    results = session.run(None, {session.get_inputs()[0].name: x.numpy()})
    assert_near([torch.from_numpy(result) for result in results], model(x), 1e-3)


@pytest.mark.parametrize(
    "last",
    [nn.LayerNorm(4), nn.Conv1d(8, 2, 2, 2), pytest.param(nn.GRU(4, 4), marks=pytest.mark.slow)],
)
def test_the_calibration_that_was_fitted_with_gradients_is_the_one_that_runs(last):
    """The mask is shared, because a fit that finds nothing to mend is not kept."""
    net, x = nn.Sequential(nn.Dropout1d(0.3), nn.Linear(4, 4), last), torch.randn(2, 8, 4)
    model = calibrated(convert(net), 64, 8, 4)
    assert any(terms.to_moments is not None for terms in model.rho.terms.values())
    assert_near(torch.no_grad()(model)(x), model(x.requires_grad_()), 1e-4)


def test_a_fit_that_goes_wrong_leaves_the_model_as_it_was(monkeypatch):
    model = calibrated(convert(cancelling()), 32, 4)
    before = model.rho.state_dict()
    monkeypatch.setattr(fit_channels, "_RATE", 0.0)
    calibrated(model, 32, 4)
    vp.calibrate(model, [torch.randn(32, 4)], progress=False)
    torch.testing.assert_close(model.rho.state_dict(), before, rtol=0, atol=0)
    assert all(p.grad is None for p in model.parameters())


def test_batches_that_come_in_a_cycle_are_all_fitted():
    layers = nn.ModuleList(cancelling() for _ in range(5))
    model = convert(Forward(lambda m, x: m.layers[len(x) % 5](x), layers=layers))
    batches = [torch.randn(40 + i % 5, 4) for i in range(25)]
    vp.calibrate(model, batches, per="channel", progress=False, seed=0)
    for x in batches[:5]:  # 1.86 without a fit, and each has only a fifth of the steps
        assert std_error(model(x), vp.Moments(x, (0.2 * x).square() * 0.3 / 0.7)) < 1


def test_a_path_that_it_never_saw_warns():
    def branch(m, x, other=False):
        return (m.b if other else m.a)(m.drop(x))

    net = Forward(branch, drop=nn.Dropout1d(0.2), a=nn.Linear(3, 2), b=nn.Linear(3, 2))
    with pytest.warns(UserWarning, match="b.weight.*never did in calibration"):
        calibrated(convert(net), 32, 3)(torch.randn(2, 3), other=True)


def test_per_site_does_not_buy_the_std_with_the_mean():
    """The output adds a value to its copy, so its std is √2 too small. Either ρ can mend that, but
    the first layer's also lifts the ReLU's mean, by up to 0.28 stds."""
    layer = nn.Linear(32, 1, bias=False)
    layer.weight.data = torch.tensor([[1.0, -1.0] * 16])

    def doubled(m, x):
        return m.layer(m.drop(x)).relu().repeat(1, 2) @ torch.ones(2, 1)

    net, x = Forward(doubled, drop=nn.Dropout(0.2), layer=layer), torch.ones(8, 32)
    model = convert(net)
    vp.calibrate(model, [x], progress=False, samples=400, seed=0)
    truth = mc_dropout(net, x, samples=1000)
    assert ((model(x).mean - truth.mean).abs() / truth.std).mean() < 0.1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"per": "layer"}, "per must be"),
        ({"per": "channel", "objective": "likelihood"}, "one ρ"),
        ({"seconds": 0}, "seconds"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises(ValueError, match=message):
        vp.calibrate(convert(cancelling()), [torch.randn(4, 4)], **options)


def test_sampling_h_counts_the_variance_of_the_conditional_mean():
    """Given h the step is certain, so all of its variance is the term that the paper leaves out."""
    layer = vp.nn.LSTM(2, 3, h_samples=4000, recurrent_dropout=0.0, rho=0).eval()
    layer.weight_hh_l0.data *= 4
    x, c = torch.randn(1, 2, 2), torch.randn(1, 2, 3)
    h = vp.Moments(torch.randn(1, 2, 3), torch.full((1, 2, 3), 2.0))
    plain = nn.LSTM(2, 3)
    plain.load_state_dict(layer.state_dict(), strict=False)
    drawn = h.mean.repeat(1, 20000, 1) + 2**0.5 * torch.randn(1, 40000, 3)
    out = plain(x.repeat(1, 20000, 1), (drawn, c.repeat(1, 20000, 1)))[0].view(20000, 2, 3)
    truth = vp.Moments(out.mean(0)[None], out.var(0)[None])
    assert std_error(layer(x, (h, c))[0], truth) < 0.05  # 4,000 heavy-tailed draws give 0.02


def test_sampling_a_certain_h_keeps_the_conditional_variance():
    layer = vp.nn.LSTM(2, 3, input_dropout=0.2, recurrent_dropout=0.0, rho=0).eval()
    x = torch.randn(1, 4, 2)
    unrefined, layer.h_samples = layer(x)[0], 3
    assert unrefined.var.min() > 0
    assert_near(layer(x)[0], unrefined, 1e-4)


def test_sampling_h_on_packed_sequences_in_both_directions():
    plain = nn.LSTM(2, 3, 2, bidirectional=True)
    layer = vp.nn.LSTM(2, 3, 2, bidirectional=True, h_samples=2, recurrent_dropout=0.0).eval()
    layer.load_state_dict(plain.state_dict())
    x = nn.utils.rnn.pack_padded_sequence(torch.randn(4, 3, 2), [4, 2, 1])
    (out, state), (expected, expected_state) = layer(x), plain(x)
    means = [y.mean for y in (out.data, *state)]
    torch.testing.assert_close(means, [expected.data, *expected_state], rtol=1e-4, atol=1e-5)
    with pytest.raises(ValueError, match="h_samples"):
        vp.nn.LSTM(2, 3, h_samples=1)
