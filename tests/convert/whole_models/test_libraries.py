"""Other libraries' models, with small random weights, against their own train()."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from truth import Forward, assert_as_sampled, convert, mc_dropout, std_error

import vpkernels as vp

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit")


def graph_model(name):
    models = pytest.importorskip("torch_geometric.nn.models")
    return getattr(models, name)(6, 32, 2, 2, dropout=0.1).eval()


@pytest.mark.parametrize("name", ["GCN", "GAT", "GraphSAGE", "GIN"])
def test_graph_networks(name):
    net, x, edges = graph_model(name), torch.randn(300, 6), torch.randint(300, (2, 900))
    truth = mc_dropout(net, x, edges, samples=1000)

    def error(method):  # not of logarithms: behind dead units some stds are rare events
        std = convert(net, method=method, samples=1000)(x, edges).std
        return (std - truth.std).norm() / truth.std.norm()

    assert error("sampling") < 0.08 and error("adjoint") < 0.15
    if name == "GAT":
        with pytest.raises(NotImplementedError, match='method="adjoint"'):
            error("forward")
    else:
        assert error("forward") < 0.5  # uncalibrated


@pytest.mark.parametrize("method", ["forward", "adjoint", "sampling"])
def test_sliding_window_inference(method):
    infer = pytest.importorskip("monai.inferers").sliding_window_inference
    inner = nn.Sequential(nn.Conv2d(1, 8, 3, padding=1), nn.Dropout(0.2), nn.Conv2d(8, 1, 1))
    net, x = (
        Forward(lambda s, x: infer(x, (4, 4), 2, s.inner, 0.5), inner=inner),
        torch.randn(1, 1, 8, 6),
    )
    out = convert(net, method=method, samples=1000)(x)
    assert_as_sampled(out, mc_dropout(net, x, samples=1000), 0.05)


def transformer(kind, **settings):
    transformers = pytest.importorskip("transformers")
    config = getattr(transformers, f"{kind}Config")(vocab_size=20, **settings)
    return transformers.AutoModel.from_config(config).eval()


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        (
            "T5",
            {
                "d_model": 32,
                "d_kv": 8,
                "d_ff": 32,
                "num_layers": 1,
                "num_heads": 2,
                "dropout_rate": 0.02,
            },
        ),
        ("GPT2", {"n_embd": 32, "n_layer": 1, "n_head": 2, "bos_token_id": 0, "eos_token_id": 0}),
        (
            "Bart",
            {
                "d_model": 32,
                "encoder_layers": 1,
                "decoder_layers": 1,
                "encoder_ffn_dim": 8,
                "decoder_ffn_dim": 8,
            },
        ),
    ],
)
def test_transformers_without_naming_a_module(kind, settings):
    inner, ids = transformer(kind, **settings), torch.randint(3, 20, (8, 5))
    more = {} if kind == "GPT2" else {"decoder_input_ids": ids}
    net = Forward(lambda s, ids: s.inner(ids, **more).last_hidden_state[:, -1, :6], inner=inner)
    truth = mc_dropout(net, ids, samples=500)
    model = convert(net, method="sampling", samples=500)
    assert std_error(model(ids), truth) < 0.12 and not model.engine.estimator.why_looped
    assert not model.engine.estimator.copy.plan.limits.why_looped
    assert std_error(convert(net, method="adjoint")(ids), truth) < 0.2


@pytest.mark.parametrize("method", ["adjoint", "sampling"])
def test_the_dropout_of_a_lora_adapter_alone(method):
    peft = pytest.importorskip("peft")
    base = transformer(
        "Bert", hidden_size=32, num_hidden_layers=1, num_attention_heads=2, intermediate_size=8
    )
    config = peft.LoraConfig(target_modules=["value"], lora_dropout=0.1, init_lora_weights=False)
    net = Forward(
        lambda s, ids: s.inner(ids).pooler_output[:, :4], inner=peft.get_peft_model(base, config)
    )
    ids = torch.randint(20, (8, 5))
    adapters = [m for path, m in net.named_modules() if "lora_dropout" in path]
    for module in net.modules():
        module.is_adapter = module in adapters
    truth = mc_dropout(net, ids, samples=500, train=lambda m: m.is_adapter)
    out = convert(net, method=method, noise=["*lora_dropout*"], samples=500)(ids)
    assert_as_sampled(out, truth, 0.07)


class WeightDropped(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(4, 24)
        self.raw = nn.Parameter(self.lstm.weight_hh_l0.data)
        del self.lstm.weight_hh_l0

    def forward(self, x):
        self.lstm.weight_hh_l0 = F.dropout(self.raw * 1, 0.2, self.training)
        return self.lstm(x)[0][-1]


@pytest.mark.parametrize(
    ("method", "tolerance"), [("forward", 0.1), ("adjoint", 0.05), ("sampling", 0.05)]
)
def test_a_weight_dropped_lstm(method, tolerance):
    net, x = WeightDropped(), torch.randn(2, 3, 4)
    out = convert(net, method=method, samples=1000)(x)
    assert_as_sampled(out, mc_dropout(net, x, samples=1000), tolerance)


def test_the_tanh_form_of_gelu_far_from_zero():
    gelu = pytest.importorskip("transformers.activations").NewGELUActivation()
    x = vp.Moments(torch.tensor([8.31]), torch.tensor([2.64]))
    assert convert(gelu, method="adjoint")(x).std.item() == pytest.approx(2.64**0.5, rel=0.01)
