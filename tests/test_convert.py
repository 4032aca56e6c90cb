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
    mc_dropout,
    random_moments,
    sample,
    std_error,
)

import vpkernels as vp

pytestmark = pytest.mark.filterwarnings("ignore:.*shares one")
CONSTANT = torch.linspace(1, 2, 24).view(2, 3, 4)
MASK = CONSTANT > 1.5


def fill_buffer(x):
    buffer = torch.ones(2, 5, 4)
    for t in range(buffer.shape[1] - 2):
        buffer[:, t] = x[:, t]
    return buffer


def product_of_two(x):
    return x[0] @ x[1].T


def with_a_graph_break(x):
    x = x * 2
    torch._dynamo.graph_break()
    return (x + CONSTANT).flatten()


def add_into_plain(x):
    total = CONSTANT.clone()
    total += x
    return total


def write_through_view(x):
    x = x * 1
    earlier_view = x.transpose(0, 1)
    x[:, :2] *= 3
    x.view(6, 4)[0].zero_()
    return earlier_view


def write_to_a_copy(x):
    x = x * 1
    x.transpose(0, 1).reshape(-1).mul_(5)
    x[MASK].mul_(5)
    return x


def ignored_return_value(x):
    x = x + 1
    F.relu(x, inplace=True)
    x.mul_(2).sub_(CONSTANT).div_(3).unsqueeze_(0)
    return x


OPS = [
    lambda x: x.view(x.size(0), -1).t().reshape(4, 6).flatten(),
    lambda x: x.permute(2, 0, 1).contiguous().unsqueeze(1).squeeze().mT,
    lambda x: torch.cat([x, CONSTANT], dim=1)[:, 1:, [0, 3]],
    lambda x: torch.stack(x.chunk(2, -1)[::-1]) - 1,
    lambda x: (lambda a, b: a * b + 2 - a.new_ones(4))(*x),
    lambda x: x.masked_fill(MASK, 9).roll(1, 2).flip(0),
    lambda x: torch.where(MASK, x, 2.0),
    lambda x: x[MASK].repeat(2),
    lambda x: x.gather(2, MASK.long()).index_select(0, torch.tensor([1])),
    lambda x: torch.zeros(2, 3, 6).scatter(2, torch.arange(4).expand(2, 3, 4), x),
    lambda x: F.pad(x, (1, 2), value=3.0),
    lambda x: F.pixel_shuffle(x.reshape(1, 4, 2, 3), 2),
    lambda x: 1 - x / CONSTANT * 2,
    lambda x: CONSTANT - (-x).double().to(torch.float32).type_as(x).detach(),
    lambda x: torch.add(x[0], x[1], alpha=2),
    lambda x: x + x,
    lambda x: x**2,
    lambda x: x.sum(-1) + x.mean(dim=2).detach() * 0,
    lambda x: torch.mean(x, (0, 1), keepdim=True),
    product_of_two,
    lambda x: CONSTANT.mT @ x,
    lambda x: torch.einsum("bij,bkj->bik", x, CONSTANT),
    lambda x: torch.addmm(CONSTANT[0, 0, :3], x[0], CONSTANT[1].T),
    lambda x: x.sigmoid() * CONSTANT,
    lambda x: x.clamp(min=-1.5),
    lambda x: x.clamp(-2, 2).view(-1),
    lambda x: x.abs(),
    lambda x: x.amax(1),
    lambda x: torch.max(x, dim=2)[0],
    lambda x: F.softmax(x / 3, dim=1),
    lambda x: F.interpolate(x, scale_factor=2, mode="linear"),
    lambda x: F.max_pool1d(x, 2),
    lambda x: torch.cat(x.unflatten(2, (2, 2)).split([1, 2], 1)[::-1], 1).unbind(2)[0],
    lambda x: torch.split(x, 2, -1)[0].expand(2, 2, 3, 2).clone()[0],
    lambda x: x[0, :, :3] @ CONSTANT[0, :, 1:] - CONSTANT[1, :, :3],
    with_a_graph_break,
    fill_buffer,
    add_into_plain,
    write_through_view,
    write_to_a_copy,
    ignored_return_value,
]


@pytest.mark.parametrize("method", ["forward", "adjoint"])
@pytest.mark.parametrize("op", OPS, ids=range(len(OPS)))
def test_op_against_sampling(op, method):
    x = random_moments(2, 3, 4)
    x = vp.Moments(x.mean / 2, x.var + 0.3)
    net = Forward(lambda _, x: op(x))
    with torch.inference_mode():
        out = vp.convert(net, method=method)(x)
    assert_as_sampled(out, mc_dropout(net, x, samples=3000), 0.07)


@pytest.mark.parametrize("op", OPS, ids=range(len(OPS)))
def test_op_compiles(op):
    model, x = vp.convert(Forward(lambda _, x: op(x))), random_moments(2, 3, 4)
    masked = "MASK" in op.__code__.co_names  # boolean indexing has a data-dependent shape
    whole = op not in (fill_buffer, with_a_graph_break)  # Dynamo cannot trace plain[i] = our value
    whole &= op is not product_of_two or torch.__version__ >= "2.14"  # nor, before, our @ our
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=masked):
        assert_same(torch.compile(model, fullgraph=whole, backend="eager")(x), model(x))
    if whole and not masked:
        assert_same(torch.export.export(model, (x,), strict=True).module()(x), model(x))


@pytest.mark.parametrize(
    "dropout",
    [
        nn.Dropout(0.3),
        nn.Dropout(0.3, inplace=True),
        nn.Dropout1d(0.3),
        nn.AlphaDropout(0.3),
        nn.FeatureAlphaDropout(0.3),
        Forward(lambda self, x: torch.dropout(x, 0.3, True)),
        Forward(lambda self, x: x * x.new_empty(2, 1, 1).bernoulli_(0.7).div_(0.7)),
    ],
)
@pytest.mark.parametrize("method", ["forward", "adjoint"])
def test_dropout_in_every_form(dropout, method):
    net, x = nn.Sequential(nn.Linear(4, 4), dropout), torch.randn(2, 3, 4)
    assert_as_sampled(vp.convert(net, method=method)(x), mc_dropout(net, x))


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
def test_finds_the_dropout_of_training_on_the_path_of_evaluation(kind):
    x, expected = torch.ones(3), vp.Moments(torch.ones(3), torch.full((3,), 0.25))
    for net in (kind().eval(), kind().train()):
        assert_same(vp.convert(net)(x), expected)
    assert_as_sampled(vp.monte_carlo(kind().eval(), x, samples=2000), expected, 0.05)


def test_a_flag_used_for_noise_and_more_must_be_settled_by_the_user():
    class Mixed(Guarded):
        def forward(self, x):
            return self.d(x) if self.training else x * 0.8

    class BranchesOnItsArgument(Guarded):
        def forward(self, x, training):
            return self.d(x) if training else x

    with pytest.raises(ValueError, match="PassesTheFlag"):
        vp.convert(PassesTheFlag(BranchesOnItsArgument))
    net = nn.Sequential(Mixed())
    with pytest.raises(ValueError, match=r"module '0' \(Mixed\) uses self.training both"):
        vp.convert(net)
    assert vp.convert(net, training={"0": True})(torch.ones(1)).var.item() == pytest.approx(0.25)
    with pytest.raises(ValueError, match="does not have"):
        vp.convert(net, training={"1": True})


def small_net():
    return nn.Sequential(
        *(nn.Conv2d(1, 2, (1, 3)), nn.Dropout(0.2), nn.BatchNorm2d(2), nn.ReLU(inplace=True)),
        *(nn.Flatten(), nn.Linear(16, 3)),
    )


def test_the_users_model_is_untouched_also_when_a_call_raises():
    net, x = small_net(), torch.randn(5, 1, 4, 4)
    net[1].eval()
    before, flags = copy.deepcopy(net), [m.training for m in net.modules()]
    model = vp.convert(net)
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

    assert vp.convert(Forward(forward))(torch.ones(2)).mean.tolist() == [1, 1]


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
        else vp.convert(net, method=method)(x, scale=3)
    )
    torch.testing.assert_close(out["pair"][1][0].var, 4 * out["box"].value.var)
    assert out["pair"][0].var.all() and not out["plain"].var.any()
    assert (out["ids"].dtype, out["none"], out["box"].name) == (torch.int64, None, "a")


def test_warnings_come_once():
    shared, x = nn.Sequential(nn.Dropout2d(), nn.AdaptiveAvgPool2d(1)), torch.ones(1, 2, 3, 3)
    for net, message in (
        (nn.ReLU(), "nothing in the model is random"),
        (shared, "'0'.*shares one"),
    ):
        model = vp.convert(net)
        with pytest.warns(UserWarning, match=message) as caught:
            out = [model(x) for _ in range(3)]
        assert len(caught) == 1 and out[0].var.any() == (net is shared)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert_as_sampled(vp.convert(shared, rho=1)(x), mc_dropout(shared, x))


def through_another_view(x):
    buffer = torch.zeros(4, 4)
    buffer[0].copy_(x[0])
    return buffer


@pytest.mark.parametrize(
    ("op", "message"),
    [
        (torch.sin, "calls torch.sin on an uncertain value.*register_rule"),
        (lambda x: 1 / x, "as the divisor"),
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
        (through_another_view, "another view"),
    ],
)
def test_what_has_no_rule_raises_and_names_the_module(op, message):
    net = Forward(
        lambda self, x: self.inner(F.dropout(x)) * 1, inner=Forward(lambda _, x: op(x) * 1)
    )
    with pytest.raises(NotImplementedError, match=f"module 'inner' .*{message}"):
        vp.convert(net)(torch.ones(4, 4))


def test_forward_method_refuses_a_transformer():
    with pytest.raises(NotImplementedError, match=r"'self_attn'.*attention"):
        vp.convert(nn.TransformerEncoderLayer(8, 2, batch_first=True).eval())(torch.ones(1, 3, 8))


@pytest.mark.parametrize("method", ["forward", "adjoint"])
def test_registered_rules(method, monkeypatch):
    from vpkernels._convert.rules import table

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
    assert_as_sampled(vp.convert(net, method=method)(x), mc_dropout(net, x))
    with pytest.raises(TypeError, match="torch function or a module class"):
        vp.register_rule(helper, jitter)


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
    forward_model, adjoint = vp.convert(net), vp.convert(net, method="adjoint", batch_dim=1)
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

    assert vp.convert(Asking())(torch.ones(5, 2, 3)).shape == (2, 2, 4)


@pytest.mark.parametrize("kind", [nn.LSTMCell, nn.GRUCell, nn.RNNCell])
def test_a_python_loop_over_a_cell_uses_one_rho(kind):
    def forward(self, x):
        state = None
        for step in F.dropout(x, 0.2):
            state = self.cell(step, state)
        return state[0] if kind is nn.LSTMCell else state

    net, x = Forward(forward, cell=kind(16, 16)), torch.randn(3, 2, 16)
    model, sampled = vp.convert(net), mc_dropout(net, x, samples=1000)
    assert_as_sampled(model(x), sampled, 0.15)
    assert_as_sampled(vp.convert(net, method="adjoint")(x), sampled, 0.1)
    vp.calibrate(model, [x], progress=False)
    assert list(model.rho) == ["cell.weight_hh"]


def test_posterior_from_elsewhere():
    net = nn.Sequential(nn.Conv1d(2, 8, 3), nn.Flatten(), nn.Linear(16, 3))
    x, names = torch.randn(4, 2, 4), ["0.bias", "2.weight"]
    variances = {name: 0.001 + 0.05 * torch.rand_like(net.get_parameter(name)) for name in names}

    def with_weights(*drawn):
        return torch.func.functional_call(net, dict(zip(names, drawn, strict=True)), x)

    sampled = sample(with_weights, *[vp.Moments(net.get_parameter(n), variances[n]) for n in names])
    model = vp.convert(net, weight_var=variances)
    assert_as_sampled(model(x), sampled, 0.06)
    assert_as_sampled(vp.convert(net, weight_var=variances, method="adjoint")(x), sampled, 0.02)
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
        vp.convert(small_net(), weight_var=weight_var)


def test_copies_pickles_and_threads_agree():
    net = nn.Sequential(nn.Dropout(0.2), nn.Linear(4, 4), nn.LSTM(4, 3))
    model, inputs = vp.convert(net, rho=0.1), torch.randn(8, 50, 2, 4)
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
    fused = vp.convert(net, rho=0.1)(x)
    assert [(k["dropout"], k.get("activation")) for k in calls] == [(0.5, "relu"), (0.5, None)]
    assert_same(fused, vp.layer_moments(vp.convert(net, rho=0.1), x)[""])
    net[2].register_forward_hook(lambda module, args, output: output * 2)
    torch.testing.assert_close(vp.convert(net, rho=0.1)(x).var, 4 * fused.var)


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
    assert_same(vp.convert(net)(x)[0], net(x)[0])


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_models_whose_calls_cannot_be_seen_are_refused():
    for net in (
        torch.jit.script(nn.Dropout()),
        nn.DataParallel(nn.Dropout()),
        vp.convert(nn.Dropout()),
        len,
    ):
        with pytest.raises(TypeError):
            vp.convert(net)
