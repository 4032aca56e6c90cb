"""What torch does otherwise on a GPU, imitated on the CPU."""

import re
import runpy

import pytest
import torch
import torch.nn.functional as F
from stub_driver import StubDriver
from torch import nn
from torch._subclasses import FakeTensorMode
from truth import Forward, assert_as_sampled, convert, mc_dropout

import vpkernels as vp
from vpkernels import _seeding
from vpkernels import functional as vf
from vpkernels._ops import dispatch
from vpkernels._reference.loop import layer_by_layer

pytestmark = pytest.mark.host_only


def two_noises(_, x):
    return x + torch.randn(x.shape, device="cpu") + torch.randn(x.shape, device="cpu:0")


def test_two_names_of_one_device_give_two_noises():
    """400 values of 50 samples have a mean variance within 1%."""
    var = vp.monte_carlo(Forward(two_noises), torch.zeros(400), samples=50, seed=0).var
    assert var.mean().item() == pytest.approx(2, rel=0.05)


def test_each_gpu_has_one_generator_and_a_seed_of_its_own(monkeypatch):
    host_generator = torch.Generator
    monkeypatch.setattr(
        torch, "Generator", type("Generator", (), {"__new__": lambda *_: host_generator()})
    )
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 1)
    on = _seeding.Generators(7).on
    assert on(torch.device("cuda")) is on(torch.device("cuda:1"))
    assert len({on(torch.device(name)).initial_seed() for name in ("cpu", "cuda:0", "cuda")}) == 3


def test_cudas_dropout_seeds_no_global_generator(monkeypatch):
    net = Forward(lambda s, x: torch.native_dropout(x, 0.2, s.training)[0])
    monkeypatch.setattr(_seeding, "seeded", lambda *_, **__: pytest.fail("a generator was seeded"))
    out = vp.monte_carlo(net, torch.ones(400), samples=50, seed=0)
    assert out.mean.mean().item() == pytest.approx(1, abs=0.02)  # five standard errors
    assert out.var.mean().item() == pytest.approx(0.25, rel=0.06)


@pytest.mark.parametrize(
    "noisy",
    [
        lambda x: x * torch.empty_like(x).bernoulli_(0.7),
        lambda x: x * torch.bernoulli(torch.full_like(x, 0.3)),
        lambda x: x * torch.rand(x.shape) + torch.empty_like(x).uniform_(-1, 2),
        lambda x: x * torch.randn_like(x) + torch.empty_like(x).normal_(1, 2),
    ],
)
def test_a_seeded_sampler_makes_no_generator_while_a_graph_is_captured(noisy, monkeypatch):
    net, x = Forward(lambda _, x: noisy(x)), 1 + torch.rand(200)
    model = convert(net, method="sampling", samples=1000, seed=0)
    uncaptured, expected = model(x), mc_dropout(net, x)
    monkeypatch.setattr(_seeding, "is_capturing_on", lambda device: True)
    captured = model(x)
    # 1,000 and 4,000 samples differ by a std error of 0.025, and by 0.035 stds in the mean.
    assert_as_sampled(captured, expected, 0.04)
    assert torch.equal(model(x).var, captured.var) and not torch.equal(uncaptured.var, captured.var)


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU, nn.RNN])
@pytest.mark.parametrize("is_packed", [False, True])
def test_a_stack_layer_by_layer_is_torchs_own(kind, is_packed):
    layer, x = (
        kind(3, 4, 3, dropout=0.3, bidirectional=True).double(),
        torch.randn(5, 2, 3).double(),
    )
    x = nn.utils.rnn.pack_padded_sequence(x, [5, 2]) if is_packed else x

    class LayerByLayer(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            is_stack = func in (torch.lstm, torch.gru, torch.rnn_tanh)
            return layer_by_layer(func, *args) if is_stack else func(*args, **kwargs or {})

    torch.manual_seed(1)
    expected = layer(x)
    torch.manual_seed(1)
    with LayerByLayer():
        torch.testing.assert_close(layer(x), expected)


@pytest.fixture
def cuda_autocast(monkeypatch):
    """Fake tensors take CUDA's own rules of autocast."""
    monkeypatch.setattr(dispatch, "automatic", lambda device: "reference")
    with FakeTensorMode(allow_non_fake_inputs=True), torch.no_grad():
        torch.set_autocast_enabled("cuda", True)
        yield
        torch.set_autocast_enabled("cuda", False)


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        *[(name, ()) for name in ("exp", "softplus", "relu", "elu", "gelu", "instance_norm")],
        *[(name, (-1,)) for name in ("softmax", "log_softmax", "sum", "mean")],
        ("layer_norm", ((4,),)),
        ("group_norm", (2,)),
    ],
)
def test_a_mean_has_the_dtype_that_cudas_autocast_gives(name, arguments, cuda_autocast):
    x = torch.empty(3, 2, 4, dtype=torch.float16, device="cuda")
    expected = (getattr(F, name, None) or getattr(torch, name))(x, *arguments).dtype
    assert getattr(vf, name)(vp.Moments(x, x.float()), *arguments).dtype == expected


@pytest.mark.parametrize(
    "function",
    [torch.square, torch.rsqrt, F.normalize, lambda x: x**2, lambda x: x.softmax(-1), torch.tanh],
)
def test_a_converted_model_follows_cudas_autocast(function, request):
    model = convert(Forward(lambda _, x: function(F.dropout(x, 0.1))))
    model(1 + torch.rand(3, 4))
    request.getfixturevalue("cuda_autocast")
    x = torch.empty(3, 4, dtype=torch.float16, device="cuda")
    assert model(x).dtype == function(x).dtype


class Captured(Exception):
    """Ends a compilation once Inductor has written its code."""


@pytest.mark.parametrize("method", ["forward", "sampling"])
@torch.no_grad()
def test_inductors_triton_code_compiles_for_sm_90(method, monkeypatch, tmp_path):
    triton = pytest.importorskip("triton")
    from torch._inductor.graph import GraphLowering

    def keep_the_code(graph):
        raise Captured(graph.codegen()[0].value)

    net = nn.Sequential(nn.Dropout(0.2), nn.Linear(8, 16), nn.LayerNorm(16), nn.LeakyReLU())
    model, x = convert(net, method=method, samples=32, seed=0), torch.randn(4, 8)
    model(x)
    monkeypatch.setattr(GraphLowering, "compile_to_module", keep_the_code)
    monkeypatch.setattr(triton.runtime.driver, "_active", StubDriver(90))
    options = {"cpu_backend": "triton", "fx_graph_cache": False}
    with pytest.raises(Exception, match=r"async_compile\.triton") as caught:
        torch.compile(model, fullgraph=True, options=options)(x)
    sources = re.findall(r"(?s)async_compile.triton\('(\w+)', '''(.*?)'''", str(caught.value))
    assert sources
    for name, source in sources:
        (tmp_path / f"{name}.py").write_text(re.sub(".*set_driver_to_cpu.*", "", source), "utf-8")
        kernel = runpy.run_path(str(tmp_path / f"{name}.py"))[name]
        signature, config = kernel.triton_meta["signature"], kernel.configs[0]
        constants = kernel.triton_meta["constants"] | config.kwargs
        ast = triton.compiler.ASTSource(kernel.fn, signature, constants)
        assert triton.compile(ast, StubDriver(90).get_current_target()).asm["cubin"]
