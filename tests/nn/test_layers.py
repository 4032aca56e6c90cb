import copy
import io
import pickle
import re

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence
from truth import (
    assert_as_sampled,
    assert_same,
    convert,
    mc_dropout,
    peak_bytes_after,
    random_moments,
    sample,
    std_error,
)

import vpkernels as vp
from vpkernels._rules.core.structure import leaves

SHAPES = {"1d": (2, 4, 6), "2d": (2, 4, 6, 5), "3d": (2, 4, 4, 3, 4)}
ARGUMENTS = {
    "Linear": (5, 3),
    "Conv": (4, 2, 2),
    "ConvTranspose": (4, 2, 2),
    "MaxPool": (2,),
    "AvgPool": (2,),
    "AdaptiveMaxPool": (2,),
    "AdaptiveAvgPool": (2,),
    "BatchNorm": (4,),
    "InstanceNorm": (4,),
    "LayerNorm": ((6, 5),),
    "RMSNorm": ((6, 5),),
    "GroupNorm": (2, 4),
    "Softmax": (1,),
    "LogSoftmax": (1,),
    "Upsample": (None, 2, "bilinear"),
    "PReLU": (4,),
}
TWINS = [
    name
    for name in vp.nn.__all__
    if hasattr(nn, name)
    and not any(part in name for part in ("Dropout", "LSTM", "GRU", "RNN", "Embed"))
]


@pytest.mark.parametrize("name", TWINS)
def test_twin_is_a_drop_in_and_propagates(name):
    arguments = ARGUMENTS.get(name[:-2] if name[-2:] in SHAPES else name, ())
    theirs, ours = getattr(nn, name)(*arguments).eval(), getattr(vp.nn, name)(*arguments).eval()
    ours.load_state_dict(theirs.state_dict())
    x = random_moments(*SHAPES.get(name[-2:], SHAPES["2d"]), scale=0.003)
    assert isinstance(ours, type(theirs))
    assert torch.equal(ours(x.mean), theirs(x.mean))
    out, sampled = ours(x), mc_dropout(theirs, x, samples=1500)
    torch.testing.assert_close(out.mean, sampled.mean, atol=0.03, rtol=0)
    assert (out.std - sampled.std).norm() < 0.05 * sampled.std.norm()


@pytest.mark.parametrize(
    "name", [n for n in TWINS if not re.match("Linear|Conv|.*Avg|Batch|Flat|Ups", n)]
)
def test_a_nonlinear_twins_mean_allows_for_the_variance(name):
    arguments = ARGUMENTS.get(name[:-2] if name[-2:] in SHAPES else name, ())
    theirs, ours = getattr(nn, name)(*arguments).eval(), getattr(vp.nn, name)(*arguments).eval()
    x = random_moments(*SHAPES.get(name[-2:], SHAPES["2d"]))
    x = vp.Moments(x.mean + 2 * ("sigmoid" in name), x.var)  # where it bends
    sampled = mc_dropout(theirs, x, samples=20000).mean
    assert (ours(x).mean - sampled).norm() < 0.35 * (theirs(x.mean) - sampled).norm()


@pytest.mark.parametrize("mode", ["reflect", "replicate", "circular"])
def test_convolution_padding_modes(mode):
    layer, x = vp.nn.Conv2d(2, 3, 3, padding=1, padding_mode=mode), random_moments(1, 2, 5, 5)
    torch.testing.assert_close(layer(x).mean, layer(x.mean))
    inner = [y.rearrange(lambda t: t[..., 1:-1, 1:-1]) for y in (layer(x), mc_dropout(layer, x))]
    assert_as_sampled(*inner)


@pytest.mark.parametrize("name", ["Dropout", "Dropout2d", "AlphaDropout"])
def test_dropout_samples_as_torch_does_and_propagates_in_eval(name):
    x, draws = torch.randn(2, 3, 4, 4), []
    for space in (nn, vp.nn):
        torch.manual_seed(1)
        draws.append(getattr(space, name)(0.3)(x))
    assert torch.equal(*draws)
    assert_as_sampled(getattr(vp.nn, name)(0.3).eval()(x), mc_dropout(getattr(nn, name)(0.3), x))


@pytest.mark.parametrize(
    ("layer", "x"),
    [
        (lambda: vp.nn.GaussianDropout(0.3), torch.ones(20)),
        (lambda: vp.nn.GaussianNoise(0.3), torch.ones(20)),
        (lambda: vp.nn.Embedding(5, 4, dropout=0.3), torch.tensor([1, 4, 1])),
        (lambda: vp.nn.Linear(200, 9, dropout=0.3, activation="tanh"), torch.ones(200)),
    ],
)
def test_what_train_samples_is_what_eval_propagates(layer, x):
    layer = layer().eval()
    assert_as_sampled(layer(x), mc_dropout(layer, x))
    assert_same(convert(layer)(x), layer(x))


def test_a_dropped_word_is_dropped_everywhere():
    out = vp.nn.Embedding(50, 3, dropout=0.5)(torch.arange(50).repeat(2, 1))
    assert torch.equal(out[0], out[1])
    assert 10 < (out[0] == 0).all(1).sum() == (out[0] == 0).any(1).sum() < 40


def test_return_type_follows_the_options_not_their_values():
    x = torch.ones(2, 3)
    for noisy in (vp.nn.Dropout(0.0), vp.nn.Linear(3, 3, dropout=0.0), vp.nn.GaussianNoise(0.0)):
        assert isinstance(noisy.eval()(x), vp.Moments)
    for options in ({"dropout": 0.0}, {"input_dropout": 0.0}):
        assert isinstance(vp.nn.LSTM(3, 3, **options).eval()(x)[0], vp.Moments)
    assert torch.is_tensor(vp.nn.Linear(3, 3, rho=0.5, activation="relu").eval()(x))


def test_propagate_is_a_switch_and_a_context_manager():
    x = torch.ones(2, 3)
    net = nn.Sequential(vp.nn.Dropout(), vp.nn.GaussianLinear(3, 2)).eval()
    for model in (net, convert(net)):
        with vp.propagate(model, False):
            assert torch.equal(model(x), nn.functional.linear(x, net[1].weight, net[1].bias))
        assert isinstance(model(x), vp.Moments)
    vp.propagate(net, False)
    assert torch.is_tensor(net(x))


def test_rho_is_one_optional_key_that_casting_leaves_alone():
    layer = vp.nn.Linear(3, 2, rho=1e-5).half()
    assert set(layer.state_dict()) == {"weight", "bias", "rho"}
    fresh = vp.nn.Linear(3, 2)
    fresh.load_state_dict(layer.state_dict())
    fresh.load_state_dict(nn.Linear(3, 2).state_dict())
    assert fresh.rho.item() == 1e-5
    with pytest.raises(ValueError, match=r"rho must be in \[0, 1\]"):
        fresh.rho = 2
    fresh.rho = nn.Parameter(torch.tensor(0.1))
    fresh(random_moments(3)).var.sum().backward()
    assert fresh.rho.grad > 0


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("LSTM", {"num_layers": 2, "bidirectional": True, "batch_first": True}),
        ("LSTM", {"num_layers": 2, "proj_size": 3, "bias": False}),
        ("GRU", {"num_layers": 2, "bidirectional": True}),
        ("RNN", {"nonlinearity": "relu"}),
    ],
)
@pytest.mark.parametrize("form", ["batch", "unbatched", "packed"])
@pytest.mark.parametrize("way", ["torch", "propagated", "sampled"])
@pytest.mark.filterwarnings("ignore:LSTM with projections")
def test_recurrent_layers_without_noise_equal_torchs(kind, options, form, way):
    theirs = getattr(nn, kind)(4, 6, **options)
    noise = {
        "torch": {},
        "propagated": {"input_dropout": 0},
        "sampled": {"input_dropout": 1e-9, "recurrent_dropout": 1e-9, "tied": False},
    }
    ours = getattr(vp.nn, kind)(4, 6, **options, **noise[way]).train(way != "propagated")
    ours.load_state_dict(theirs.state_dict())
    x = torch.randn(3, 3, 4)
    x = {
        "batch": x,
        "unbatched": x[0],
        "packed": pack_padded_sequence(x, [2, 3, 1], enforce_sorted=False),
    }[form]
    for state in (None, theirs(x)[1]):
        for a, b in zip(leaves(ours(x, state)), leaves(theirs(x, state)), strict=True):
            torch.testing.assert_close(a.mean if isinstance(a, vp.Moments) else a, b)


def test_training_without_our_options_is_torchs_lstm():
    x, outputs = torch.randn(5, 2, 4), []
    for space in (nn, vp.nn):
        torch.manual_seed(1)
        outputs.append(space.LSTM(4, 6, 2, dropout=0.5)(x)[0])
    assert torch.equal(*outputs)


@pytest.mark.parametrize("tied", [True, False])
def test_masks_last_a_whole_sequence(tied):
    layer = vp.nn.LSTM(40, 3, input_dropout=0.5, tied=tied)
    x = torch.randn(6, 20, 40, requires_grad=True)
    layer(x)[0].sum().backward()
    dropped = x.grad[1:] == 0  # at first c is 0, and the forget gate has no gradient
    assert (dropped == dropped[0]).all()
    assert dropped.float().mean().item() == pytest.approx(0.5 if tied else 0.5**4, abs=0.12)


def test_a_stream_in_chunks_equals_one_call_and_a_loop_of_cells():
    options = {"rho": 0.1, "input_dropout": 0.2, "recurrent_dropout": 0.3}
    for kind, cell_kind in ((vp.nn.LSTM, vp.nn.LSTMCell), (vp.nn.GRU, vp.nn.GRUCell)):
        layer, cell = kind(4, 6, **options).eval(), cell_kind(4, 6, **options).eval()
        cell.load_state_dict({key.removesuffix("_l0"): v for key, v in layer.state_dict().items()})
        x, state = torch.randn(7, 2, 4), None
        whole = layer(x)[0]
        assert_same(layer(x[3:], layer(x[:3])[1])[0], whole.rearrange(lambda t: t[3:]))
        for step in x:
            state = cell(step, state)
        assert_same(leaves(state)[0], whole.rearrange(lambda t: t[-1]))


def test_gru_cell_against_sampling():
    cell = vp.nn.GRUCell(64, 32, input_dropout=0.2, recurrent_dropout=0.2).eval()
    x, h = torch.randn(64), random_moments(32, scale=0.1)
    assert_as_sampled(cell(x, h), mc_dropout(cell, x, h), 0.1)


def test_packed_moments_unpack_like_tensors():
    packed = pack_padded_sequence(torch.randn(3, 2, 4), [1, 3], enforce_sorted=False)
    layer = vp.nn.LSTM(4, 5, input_dropout=0).eval()
    out, lengths = vp.functional.pad_packed_sequence(layer(packed)[0], padding_value=7)
    with vp.propagate(layer, False):
        torch.testing.assert_close(
            out.mean, pad_packed_sequence(layer(packed)[0], padding_value=7)[0]
        )
    assert lengths.tolist() == [1, 3] and not out.var.any()


def test_a_trained_lstm_against_mc_dropout():
    layer = vp.nn.LSTM(8, 32, input_dropout=0.1, recurrent_dropout=0.1, tied=False, rho=0)
    optimiser, x = torch.optim.Adam(layer.parameters(), 0.01), torch.randn(6, 16, 8)
    for _ in range(40):
        optimiser.zero_grad()
        (layer(x)[0][..., :8] - x.tanh() / 2).square().mean().backward()
        optimiser.step()
    reference = mc_dropout(layer, x, samples=500, pick=lambda y: y[0])
    assert std_error(layer.eval()(x)[0], reference) < 0.3
    assert std_error(vp.monte_carlo(layer, x, samples=500)[0], reference) < 0.1


def test_10000_steps_stay_finite_in_bounded_memory():
    script = """
import torch, vpkernels as vp
torch.set_grad_enabled(False)
layer = vp.nn.LSTM(8, 64, input_dropout=0.3, recurrent_dropout=0.3, rho=0.1).eval()
x = torch.randn(10000, 16, 8)
layer(x[:1000])
before = peak()
out, _ = layer(x)
print((peak() - before) / (2 * out.var.nbytes))
assert out.mean.isfinite().all() and out.var.isfinite().all()
"""
    assert 0.5 < peak_bytes_after(script) < 1.8  # all gates: 7


@pytest.mark.parametrize("convolution", [False, True])
def test_gaussian_layers_against_sampled_weights(convolution):
    options = {"init_var": 0.02}
    layer = (
        vp.nn.GaussianConv2d(2, 3, 2, **options)
        if convolution
        else vp.nn.GaussianLinear(3, 4, **options)
    )
    x, apply = (
        random_moments(2, 2, 3, 3),
        nn.functional.conv2d if convolution else nn.functional.linear,
    )
    parameters = [vp.Moments(p, torch.full_like(p, 0.02)) for p in (layer.weight, layer.bias)]
    assert_as_sampled(layer(x), sample(apply, x, *parameters))
    drawn = sample(apply, x.mean, *parameters)
    assert_as_sampled(layer(x.mean), drawn)
    assert_as_sampled(vp.monte_carlo(layer, x.mean, samples=4000), drawn)
    assert_same(convert(layer)(x), layer.eval()(x))


def test_kl_divergence_matches_torch_distributions():
    layer = vp.nn.GaussianLinear(3, 2, prior_mean=0.5, prior_var=2.0, init_var=0.3)
    normal, kl = torch.distributions.Normal, torch.distributions.kl_divergence
    expected = sum(
        kl(normal(p, 0.3**0.5), normal(0.5, 2**0.5)).sum() for p in (layer.weight, layer.bias)
    )
    torch.testing.assert_close(vp.kl_divergence(nn.Sequential(layer, nn.ReLU())), expected)
    with pytest.raises(ValueError, match="no GaussianLinear"):
        vp.kl_divergence(nn.Linear(1, 1))


def test_minibatch_elbo_finds_the_exact_posterior_without_sampling():
    x = torch.randn(40, 1)
    y = 2 * x + 0.5 * torch.randn(40, 1)
    layer, elbo = vp.nn.GaussianLinear(1, 1, bias=False, init_var=0.1), vp.nn.RegressionELBO(40)
    optimiser = torch.optim.LBFGS(
        [*layer.parameters(), *elbo.parameters()], max_iter=200, line_search_fn="strong_wolfe"
    )

    def closure():
        optimiser.zero_grad()
        loss = sum(elbo(layer, layer(a), b) for a, b in zip(x.split(10), y.split(10), strict=True))
        loss.backward()
        return loss

    random_state = torch.get_rng_state()
    optimiser.step(closure)
    assert torch.equal(torch.get_rng_state(), random_state)
    noise = elbo.noise_var.item()
    var = 1 / (1 + x.square().sum().item() / noise)
    assert noise == pytest.approx(0.25, rel=0.4)
    assert layer.weight_var.item() == pytest.approx(var, rel=0.02)
    assert layer.weight.item() == pytest.approx(var * (x * y).sum().item() / noise, rel=1e-3)


def test_classification_elbo_bounds_the_sampled_loss_and_mixes_with_dropout():
    net = nn.Sequential(
        vp.nn.GaussianLinear(4, 8, init_var=0.1),
        vp.nn.ReLU(),
        vp.nn.Dropout(0.2),
        vp.nn.GaussianLinear(8, 3),
    )
    logits, y = net(torch.randn(16, 4)), torch.randint(3, (16,))
    loss = vp.nn.ClassificationELBO(100)(net, logits, y)
    sampled = sample(lambda z: nn.functional.cross_entropy(z, y), logits).mean
    assert 0 < loss - vp.kl_divergence(net) / 100 - sampled < 0.05
    loss.backward()
    assert all(p.grad.abs().sum() > 0 for p in net.parameters())


def test_layers_survive_copying_pickling_and_saving():
    net, x = (
        nn.Sequential(vp.nn.Linear(3, 4, dropout=0.2, rho=0.1), vp.nn.GRU(4, 2, rho=0.2)).eval(),
        torch.randn(5, 3),
    )
    file = io.BytesIO()
    torch.save(net(x)[0], file)
    for twin in (copy.deepcopy(net), pickle.loads(pickle.dumps(net))):
        assert_same(twin(x)[0], torch.load(io.BytesIO(file.getvalue())))
