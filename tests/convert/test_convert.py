"""The converter: what it finds, what it leaves alone and what it refuses."""

import copy
import dataclasses
import pickle
import threading
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence
from truth import (
    Forward,
    assert_as_sampled,
    assert_same,
    convert,
    mc_dropout,
    sample,
    std_error,
)

import vpkernels as vp


def small_net():
    return nn.Sequential(
        *(nn.Conv2d(1, 2, (1, 3)), nn.Dropout(0.2), nn.BatchNorm2d(2), nn.ReLU(inplace=True)),
        *(nn.Flatten(), nn.Linear(16, 3)),
    )


def test_the_users_model_is_untouched_also_when_a_call_raises():
    net, x = small_net(), torch.randn(5, 1, 4, 4)
    net[1].eval()
    before, flags = copy.deepcopy(net), [m.training for m in net.modules()]
    model = convert(net)
    first = model(x)
    assert_same(model.eval()(x), first)
    assert_same(model.train()(x), first)
    for module in model.modules():
        module.train()
    assert_same(model(x[:1]), first.rearrange(lambda t: t[:1]))
    vp.monte_carlo(net, x, samples=3)
    with pytest.raises(ValueError, match="width"):
        model(x[:, :, :3])
    assert [m.training for m in net.modules()] == flags
    assert [set(vars(m)) for m in net.modules()] == [set(vars(m)) for m in before.modules()]
    torch.testing.assert_close(net.state_dict(), before.state_dict())
    assert torch.equal(net(x), before(x))
    assert all(a is b for a, b in zip(model.parameters(), net.parameters(), strict=True))


def test_an_input_changed_after_dropout_does_not_change_its_output():
    def forward(self, x):
        dropped = F.dropout(x, 0.2)
        x.zero_()
        return dropped

    assert convert(Forward(forward))(torch.ones(2)).mean.tolist() == [1, 1]


@dataclasses.dataclass
class Result:
    value: torch.Tensor
    name: str


@pytest.mark.parametrize("method", ["forward", "adjoint", "sampled"])
def test_output_structure_is_kept(method):
    def forward(self, x, *, scale):
        h = F.dropout(x * scale, 0.5)
        return {
            "pair": (h, [2 * h]),
            "plain": x,
            "ids": x.long(),
            "none": None,
            "box": Result(h, "a"),
        }

    net, x = Forward(forward), torch.ones(1, 2)
    out = (
        vp.monte_carlo(net, x, {"scale": 3})
        if method == "sampled"
        else convert(net, method=method)(x, scale=3)
    )
    torch.testing.assert_close(out["pair"][1][0].var, 4 * out["box"].value.var)
    assert out["pair"][0].var.all() and not out["plain"].var.any()
    assert (out["ids"].dtype, out["none"], out["box"].name) == (torch.int64, None, "a")


def test_warnings_come_once():
    shared, x = nn.Sequential(nn.Dropout2d(), nn.AdaptiveAvgPool2d(1)), torch.ones(1, 2, 3, 3)
    for net, message in ((nn.ReLU(), "nothing in the model is random"), (shared, "far from MC")):
        model = convert(net, check=True)
        with pytest.warns(UserWarning, match=message) as caught:
            out = [model(x) for _ in range(3)]
        assert len(caught) == 1 and out[0].var.any() == (net is shared)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert_as_sampled(convert(shared, rho=1, check=True)(x), mc_dropout(shared, x))


@pytest.mark.parametrize(
    ("op", "message"),
    [
        (torch.sin, "calls torch.sin on an uncertain value.*register_rule"),
        (lambda x: 2**x, "an exponent that is a tensor"),
        (lambda x: x.argmax(), "argmax"),
        (lambda x: x.long(), "long"),
        (lambda x: x if x.sum() > 0 else -x, "no rule"),
        (lambda x: x + torch.randn_like(x), "draws random numbers with torch.randn_like"),
        (lambda x: x * torch.distributions.Normal(0.0, 1.0).sample(), "draws random numbers"),
        (lambda x: x * torch.ops.aten.rand([4]), "draws random numbers"),
        (lambda x: F.scaled_dot_product_attention(x, x, x), 'attention.*method="adjoint"'),
        (lambda x: (x @ x.T).softmax(-1) @ x, "attention"),
        (lambda x: F.batch_norm(x, None, None, training=True), "running statistics"),
        (lambda x: torch.add(x, 1, out=torch.empty(4, 4)), "out="),
        (lambda x: x * torch.rand_like(x), "torch.rand, other than for"),
        (lambda x: (lambda e: e / e.sum(1, True))(x.exp()) @ x, "attention"),
    ],
)
def test_what_has_no_rule_raises_and_names_the_module(op, message):
    net = Forward(
        lambda self, x: self.inner(F.dropout(x)) * 1, inner=Forward(lambda _, x: op(x) * 1)
    )
    with pytest.raises(NotImplementedError, match=f"module 'inner' .*{message}"):
        convert(net)(torch.ones(4, 4))


def test_forward_method_refuses_a_transformer():
    with pytest.raises(NotImplementedError, match=r"'self_attn'.*attention"):
        convert(nn.TransformerEncoderLayer(8, 2, batch_first=True).eval())(torch.ones(1, 3, 8))


@pytest.mark.parametrize("method", ["forward", "adjoint"])
def test_registered_rules(method, monkeypatch):
    from vpkernels._rules.calls import table

    monkeypatch.setitem(table.rules, torch.deg2rad, None)
    monkeypatch.setitem(table.rules, torch.Tensor.deg2rad, None)

    class Jitter(nn.Module):
        def forward(self, x):
            return x + torch.rand_like(x) - 0.5 if self.training else x

    vp.register_rule(torch.deg2rad, lambda x: x * (torch.pi / 180))

    @vp.register_rule(Jitter)
    def jitter(module, x):
        return vp.functional.gaussian_noise(x, 12**-0.5)

    net, x = nn.Sequential(Jitter(), Forward(lambda _, x: x.deg2rad())), torch.ones(2, 5)
    assert_as_sampled(convert(net, method=method)(x), mc_dropout(net, x))
    with pytest.raises(TypeError, match="torch function or a module class"):
        vp.register_rule(small_net, jitter)


class Subclassed(nn.LSTM):
    def forward(self, x):
        return super().forward(x)


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU, nn.RNN, Subclassed])
@pytest.mark.parametrize("packed", [False, True])
def test_stock_recurrent_layers(kind, packed):
    def forward(self, x):
        self.rnn.flatten_parameters()
        if not packed:
            return self.rnn(x)[0]
        out, _ = self.rnn(
            pack_padded_sequence(F.dropout(x, 0.02), [len(x) - 1, len(x)], enforce_sorted=False)
        )
        return pad_packed_sequence(out)[0]

    net = Forward(forward, rnn=kind(4, 24, num_layers=2, dropout=0.2))
    forward_model, adjoint = convert(net), convert(net, method="adjoint", batch_dim=1)
    for length in (2, 3):
        x = torch.randn(length, 2, 4)
        sampled = mc_dropout(net, x, samples=600)
        assert_as_sampled(forward_model(x), sampled, 0.2)
        assert_as_sampled(adjoint(x), sampled, 0.06)
    assert type(net.rnn) is kind


def test_a_forward_that_asks_for_the_class_of_its_rnn():
    class Asking(nn.Module):
        def __init__(self):
            super().__init__()
            self.rnn = nn.LSTM(3, 4, 2, dropout=0.1)

        def forward(self, x):
            state = self.rnn(x)[1]
            return state[0] if isinstance(self.rnn, nn.LSTM) else state

    assert convert(Asking())(torch.ones(5, 2, 3)).shape == (2, 2, 4)


@pytest.mark.parametrize("kind", [nn.LSTMCell, nn.GRUCell, nn.RNNCell])
def test_a_python_loop_over_a_cell_uses_one_rho(kind):
    def forward(self, x):
        state = None
        for step in F.dropout(x, 0.2):
            state = self.cell(step, state)
        return state[0] if kind is nn.LSTMCell else state

    net, x = Forward(forward, cell=kind(16, 16)), torch.randn(3, 2, 16)
    model, sampled = convert(net), mc_dropout(net, x, samples=1000)
    assert_as_sampled(model(x), sampled, 0.15)
    assert_as_sampled(convert(net, method="adjoint")(x), sampled, 0.1)
    model = convert(net, rho=1.0)  # a fit is kept only if it is better, and 0 is already near
    vp.calibrate(model, [x], progress=False)
    assert list(model.rho) == ["cell.weight_hh"]


def test_posterior_from_elsewhere():
    net = nn.Sequential(nn.Conv1d(2, 8, 3), nn.Flatten(), nn.Linear(16, 3))
    x, names = torch.randn(4, 2, 4), ["0.bias", "2.weight"]
    variances = {name: 0.001 + 0.05 * torch.rand_like(net.get_parameter(name)) for name in names}

    def with_weights(*drawn):
        return torch.func.functional_call(net, dict(zip(names, drawn, strict=True)), x)

    sampled = sample(with_weights, *[vp.Moments(net.get_parameter(n), variances[n]) for n in names])
    model = convert(net, weight_var=variances)
    assert_as_sampled(model(x), sampled, 0.06)
    assert_as_sampled(convert(net, weight_var=variances, method="adjoint")(x), sampled, 0.02)
    assert_as_sampled(vp.monte_carlo(model, x, samples=3000), sampled)
    assert vp.compare(model, x, seed=0).std_error < 0.08


@pytest.mark.parametrize(
    ("weight_var", "message"),
    [
        ({"9.weight": torch.ones(1)}, "'9.weight', which is not a parameter"),
        ({"5.weight": torch.ones(1)}, r"'5.weight'.*shape \(3, 16\), got \(1,\)"),
        ({"5.bias": -torch.ones(3)}, "'5.bias'.*negative"),
        ({"2.weight": torch.ones(2)}, "'2.weight'.*BatchNorm2d"),
    ],
)
def test_bad_weight_var_is_named(weight_var, message):
    with pytest.raises(ValueError, match=message):
        convert(small_net(), weight_var=weight_var)


@pytest.mark.host_only
def test_copies_pickles_and_threads_agree():
    net = nn.Sequential(nn.Dropout(0.2), nn.Linear(4, 4), nn.LSTM(4, 3))
    model, inputs = convert(net, rho=0.1), torch.randn(8, 10, 2, 4)
    expected = [model(x)[0] for x in inputs]
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert_same(twin(inputs[0])[0], expected[0])
        assert next(twin.parameters()) is not next(model.parameters())
    found = {}

    def work(index):
        with vp.backend("reference" if index % 2 else "cpu"), torch.no_grad():
            found[index] = [model(inputs[index])[0] for _ in range(5)][-1]

    threads = [threading.Thread(target=work, args=(index,)) for index in range(8)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    for index in range(8):
        assert std_error(found[index], expected[index]) < 1e-4


def test_a_sequential_is_fused_unless_a_hook_would_be_skipped(monkeypatch):
    net = nn.Sequential(nn.Dropout(), nn.Linear(4, 4), nn.ReLU(), nn.Dropout(), nn.Linear(4, 2))
    x, calls, linear = torch.randn(3, 4), [], vp.functional.linear
    monkeypatch.setattr(vp.functional, "linear", lambda *a, **k: calls.append(k) or linear(*a, **k))
    fused = convert(net, rho=0.1)(x)
    assert [(k["dropout"], k.get("activation")) for k in calls] == [(0.5, "relu"), (0.5, None)]
    assert_same(fused, vp.layer_moments(convert(net, rho=0.1), x)[""])
    net[2].register_forward_hook(lambda module, args, output: output * 2)
    torch.testing.assert_close(convert(net, rho=0.1)(x).var, 4 * fused.var)


def test_a_model_of_our_layers_converts_to_the_same_moments():
    net = nn.Sequential(
        vp.nn.Linear(4, 8, dropout=0.2, activation="sigmoid", approx="probit", rho=0.3),
        *(
            vp.nn.GaussianNoise(0.1),
            vp.nn.Activation(torch.sin, order=5),
            vp.nn.GaussianLinear(8, 4),
        ),
        vp.nn.LSTM(4, 3, recurrent_dropout=0.1, rho=0.2),
    ).eval()
    x = torch.randn(5, 2, 4)
    assert_same(convert(net)(x)[0], net(x)[0])


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_models_whose_calls_cannot_be_seen_are_refused():
    for net in (
        torch.jit.script(nn.Dropout()),
        nn.DataParallel(nn.Dropout()),
        convert(nn.Dropout()),
        len,
    ):
        with pytest.raises(TypeError):
            convert(net)


@pytest.mark.parametrize("bias", [False, True])
def test_a_batch_norm_folded_into_its_convolution_gives_the_same(bias):
    layer, norm = nn.Conv2d(4, 6, 3, 2, 1, groups=2, bias=bias), nn.BatchNorm2d(6).eval()
    for values in (norm.weight, norm.bias, norm.running_mean):
        nn.init.normal_(values)
    norm.running_var.uniform_(0.5, 2)
    net, x = nn.Sequential(layer, norm), torch.randn(2, 4, 5, 5)
    matrix = torch.autograd.functional.jacobian(net, x).view(-1, x.numel())
    model, uncertain = convert(net, rho=0.2), vp.Moments(x, torch.ones_like(x))
    model(uncertain)  # which also runs the plain model, to check its noise
    with torch.profiler.profile() as profile:
        out = model(uncertain)
    assert not any("batch_norm" in event.name for event in profile.events())
    var = 0.8 * matrix.square().sum(1) + 0.2 * matrix.abs().sum(1).square()
    assert_same(out, vp.Moments(net(x), var.view(out.shape)), rtol=1e-4, atol=1e-5)
