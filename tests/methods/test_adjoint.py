import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torchvision.ops import StochasticDepth
from truth import (
    Forward,
    assert_as_sampled,
    assert_same,
    convert,
    mc_dropout,
    random_moments,
    sample,
    std_error,
)

import vpkernels as vp
from vpkernels._methods.adjoint import covariance


def adjoint(net, **options):
    return convert(net, method="adjoint", **options)


def test_covariance_is_exact_for_a_linear_network(monkeypatch):
    first, second = nn.Linear(5, 6), nn.Linear(6, 4)
    x, model = torch.randn(3, 5), adjoint(nn.Sequential(nn.Dropout(0.2), first, second))
    matrix = second.weight @ first.weight
    expected = matrix * (0.25 * x[:, None] ** 2) @ matrix.T
    for held in (1 << 27, 45, 1):  # one block of outputs, uneven blocks, one output at a time
        monkeypatch.setattr(covariance, "_HELD_ELEMENTS", held)
        torch.testing.assert_close(model.covariance(x), expected)
        torch.testing.assert_close(model(x).var, expected.diagonal(0, 1, 2))


def test_it_keeps_the_correlations_that_forward_propagation_drops():
    net, x = Forward(lambda _, x: (lambda h: h + 2 * h)(F.dropout(x, 0.5))), torch.ones(2, 1)
    assert adjoint(net)(x).var.tolist() == [[9], [9]]


def sequence_first(self, x):
    h = self.drop(self.a(x.transpose(0, 1)).tanh())
    return self.b(self.drop(h.reshape(-1, 8)).view(4, -1, 8).mean(0))


def twice(self, x):
    return self.b(self.a(self.a(x[:, 0]).tanh()))


def sdpa(self, x):
    h = self.a(x)[:, None]
    mask = torch.ones(4, 4, dtype=torch.bool).triu(1)  # the last query sees nothing
    return self.b(F.scaled_dot_product_attention(h, h, h, mask, 0.2).mean((1, 2)))


def head(layer, pick=lambda y: y):
    return Forward(
        lambda self, x: self.b(pick(self.layer(x)).mean(1)), layer=layer, b=nn.Linear(8, 3)
    )


def linears(function, **more):
    return Forward(function, **{"a": nn.Linear(8, 8), "b": nn.Linear(8, 3), **more})


SOURCES = {
    "sequence first": lambda: linears(sequence_first, drop=nn.Dropout(0.1)),
    "channel dropout": lambda: head(nn.Dropout1d(0.2)),
    "stochastic depth by row": lambda: head(StochasticDepth(0.2, "row")),
    "stochastic depth by batch": lambda: head(StochasticDepth(0.2, "batch")),
    "alpha dropout": lambda: head(nn.AlphaDropout(0.2)),
    "Gaussian noise": lambda: head(
        nn.Sequential(vp.nn.GaussianDropout(0.1), vp.nn.GaussianNoise(0.1))
    ),
    "word types": lambda: Forward(
        lambda self, x: self.table((x[..., 0] > 0).long()).sum(1),
        table=vp.nn.Embedding(2, 3, dropout=0.2),
    ),
    "Gaussian weights": lambda: linears(
        lambda self, x: self.b(x[:, 0]), b=vp.nn.GaussianLinear(8, 3, init_var=0.01)
    ),
    "Gaussian weights over time": lambda: head(vp.nn.GaussianLinear(8, 8, init_var=0.01)),
    "Gaussian weights used twice": lambda: linears(
        twice, a=vp.nn.GaussianLinear(8, 8, init_var=0.003)
    ),
    "Gaussian convolution": lambda: head(vp.nn.GaussianConv2d(1, 1, 3, padding=1, init_var=0.01)),
    "dropped weights": lambda: linears(
        lambda self, x: F.linear(x[:, 0], F.dropout(self.b.weight, 0.2))
    ),
    "variational LSTM": lambda: head(
        vp.nn.LSTM(8, 8, batch_first=True, input_dropout=0.1, recurrent_dropout=0.1), lambda y: y[0]
    ),
    "attention dropout": lambda: linears(sdpa),
    "multi-head attention": lambda: linears(
        lambda self, x: self.b(self.a(x, x, x)[0].mean(1)),
        a=nn.MultiheadAttention(8, 2, 0.2, batch_first=True),
    ),
    "transformer": lambda: head(nn.TransformerEncoderLayer(8, 2, 16, 0.05, batch_first=True)),
    "op without a rule": lambda: linears(
        lambda self, x: self.b(F.normalize(self.a(x).sin().flatten(1))[:, :8]),
        a=vp.nn.GaussianNoise(0.1),
    ),
    "max pool": lambda: linears(
        lambda self, x: self.b(F.max_pool1d(self.a(F.dropout(x, 0.2)).mT, 4)[..., 0])
    ),
}


def with_drawn_weights(net, x):
    """Gaussian layers do not sample in their own forward, so torch's stand in for them."""
    plain, posterior = copy.deepcopy(net), {}
    for path, layer in list(plain.named_modules()):
        if isinstance(layer, vp.nn.GaussianLinear | vp.nn.GaussianConv2d):
            layer.__class__ = nn.Linear if layer.weight.dim() == 2 else nn.Conv2d
            for name in ("weight", "bias"):
                var = getattr(layer, f"{name}_log_var").exp()
                posterior[f"{path}.{name}"] = vp.Moments(getattr(layer, name), var)

    def run(*drawn):
        return torch.func.functional_call(plain, dict(zip(posterior, drawn, strict=True)), x)

    return sample(run, *posterior.values(), samples=2000)


@pytest.mark.parametrize("source", SOURCES)
def test_every_source_matches_sampling_and_a_row_alone_equals_it_in_a_batch(source):
    net, x = SOURCES[source](), torch.randn(4, 4, 8)
    if source == "Gaussian convolution":
        net = Forward(lambda self, x: self.net(x[:, None]).sum(1), net=net)
    model = adjoint(net.eval())
    out, full = model(x), model.covariance(x)
    sampled = (
        with_drawn_weights(net, x)
        if "Gaussian" in source and "noise" not in source
        else mc_dropout(net, x, samples=2000)
    )
    # Where correlated values meet a strong nonlinearity the method is an approximation.
    approximate = source in ("transformer", "variational LSTM", "max pool")
    assert_as_sampled(out, sampled, 0.12 if approximate else 0.05)
    for row in range(4):
        assert_same(
            model(x[row : row + 1]),
            out.rearrange(lambda t, r=row: t[r : r + 1]),
            rtol=1e-3,
            atol=1e-6,
        )
        torch.testing.assert_close(
            model.covariance(x[row : row + 1])[0], full[row], rtol=1e-3, atol=1e-6
        )


def test_outputs_whose_first_axis_is_not_the_batch():
    net, x = vp.nn.GRU(3, 2, input_dropout=0.1), random_moments(4, 5, 3)
    assert_same(adjoint(net)(x)[0], adjoint(net, batch_dim=1)(x)[0])
    with pytest.raises(ValueError, match="pass batch_dim"):
        adjoint(nn.Sequential(nn.Dropout(), Forward(lambda _, x: x.cumsum(0)[:, :20])))(
            torch.ones(3000, 400)
        )


def test_grad_modes_leave_no_trace():
    net, x = (
        nn.Sequential(nn.Linear(4, 8), nn.Dropout(), nn.GELU(), nn.LayerNorm(8), nn.Linear(8, 2)),
        torch.randn(3, 4),
    )
    model = adjoint(net)
    expected = model(x)
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            assert_same(out := model(x * 1), expected)
            assert not out.mean.requires_grad
    assert all(p.grad is None for p in net.parameters())


def test_nan_stays_in_its_row():
    x = torch.randn(3, 4)
    x[1, 0] = torch.nan
    out = adjoint(nn.Sequential(nn.Dropout(), nn.Linear(4, 4), nn.ReLU(), nn.Linear(4, 2)))(x)
    assert out.var.isnan().tolist() == [[False] * 2, [True] * 2, [False] * 2]


def test_many_outputs_are_refused_unless_some_are_chosen():
    net, x = nn.Sequential(nn.Dropout(), nn.Linear(4, 1000)), torch.randn(2, 4)
    with pytest.raises(ValueError, match=r"1000 values per row.*limit is 256.*topk"):
        adjoint(net)(x)
    top = adjoint(net, outputs=lambda y: y.topk(3))(x)
    assert_same(top.values, convert(net)(x).rearrange(lambda t: t.gather(1, top.indices)))


@pytest.mark.parametrize(
    "op",
    [
        lambda x: x + torch.randn_like(x),
        lambda x: torch.tensor(x.tolist()),
        lambda x: vp.functional.dropout(torch.ones(2)),
    ],
)
def test_noise_that_it_cannot_follow_is_an_error(op):
    with pytest.raises(NotImplementedError):
        adjoint(Forward(lambda _, x: op(F.dropout(x))))(torch.ones(2, 2))


@pytest.mark.parametrize(
    "step",
    [
        torch.sign,
        lambda x: x.floor_(),
        lambda x: x.to(torch.int32).float(),
        lambda x: x + (x.round() - x).detach(),
        lambda x: torch.div(x, 0.5, rounding_mode="floor"),
    ],
)
def test_a_step_is_not_linearised_to_zero_variance(step):
    with pytest.raises(NotImplementedError, match="slope 0"):
        adjoint(Forward(lambda _, x: step(F.dropout(x))))(torch.ones(2, 2))


def test_class_probabilities_need_the_covariance():
    common = nn.Linear(16, 3)
    common.weight.data = 1 + 0.2 * torch.randn(3, 16)  # logits that move together
    net, x = nn.Sequential(nn.Dropout(0.3), common), torch.randn(5, 16)
    draws = net.train()(x.expand(20000, -1, -1)).softmax(-1).detach()
    truth = torch.special.entr(draws.mean(0)).sum(-1) - torch.special.entr(draws).sum(-1).mean(0)
    logits, cov = adjoint(net)(x), adjoint(net).covariance(x)
    torch.testing.assert_close(
        vp.scores.class_probabilities(logits, cov), draws.mean(0), atol=0.01, rtol=0
    )
    torch.testing.assert_close(vp.scores.mutual_information(logits, cov), truth, rtol=0.1, atol=0)
    assert (vp.scores.mutual_information(logits) > 3 * truth).all()


SIZES = {"vocab_size": 50, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("distilbert", {"hidden_dim": 64}),
        ("bert", {"intermediate_size": 64, "attn_implementation": "eager"}),
        ("gpt2", {}),
        ("llama", {"intermediate_size": 64, "attention_dropout": 0.1}),
    ],
)
def test_hugging_face_models_with_padding(family, options):
    transformers = pytest.importorskip("transformers")
    config = transformers.AutoConfig.for_model(family, pad_token_id=0, **SIZES, **options)
    net = transformers.AutoModelForSequenceClassification.from_config(config)
    mask = torch.arange(6) < torch.tensor([[6], [2], [4]])
    batch = {"input_ids": torch.randint(1, 50, (3, 6)) * mask, "attention_mask": mask}
    wrapped = Forward(lambda self: self.net(**batch).logits, net=net)
    assert std_error(adjoint(net)(**batch).logits, mc_dropout(wrapped, samples=500)) < 0.15


@pytest.mark.parametrize("bidirectional", [False, True])
def test_an_lstm_with_every_kind_of_noise_agrees_with_sampling(bidirectional):
    noise = {"dropout": 0.1, "input_dropout": 0.1, "recurrent_dropout": 0.3}
    lstm = vp.nn.LSTM(6, 8, 2, bidirectional=bidirectional, **noise)
    for weight in lstm.parameters():
        weight.data *= 2

    def forward(m, x, state):
        out, (h, c) = m.lstm(x, (state, state * 0.5 + 1))
        return torch.cat([out[0], out[-1], h[0], c[-1]], 1)

    net = Forward(forward, lstm=lstm)
    inputs = torch.randn(5, 3, 6), 0.3 * torch.randn(2 + 2 * bidirectional, 3, 8)
    whole = convert(net, method="adjoint")(*inputs)
    assert_as_sampled(whole, mc_dropout(net, *inputs), 0.15)
