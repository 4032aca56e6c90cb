"""What only a real GPU can show."""

import pytest
import torch
from definition import in_float64
from small_models import CNN
from truth import assert_near, assert_same, random_moments

import vpkernels as vp
from vpkernels import functional as vf


@pytest.fixture
def gpu(device):
    if device != "cuda":
        pytest.skip("needs a GPU")


@pytest.mark.usefixtures("gpu")
@torch.no_grad()
def test_side_stream_and_graph_capture():
    lstm = vp.nn.LSTM(16, 16, input_dropout=0.1, rho=0.1, device="cuda").eval()
    x, weight = random_moments(4, 2, 16, device="cuda"), torch.randn(16, 16, device="cuda")

    def run():
        return lstm(vf.relu(vf.linear(x, weight, rho=0.1)))[0]

    expected, stream = run(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        on_side = run()
    stream.synchronize()
    assert_same(on_side, expected)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = run()
    x.mean.add_(1)
    graph.replay()
    assert_same(captured, run())


@pytest.mark.usefixtures("gpu")
@pytest.mark.parametrize("method", ["forward", "sampling", "points"])
@torch.no_grad()
def test_a_converted_model_is_captured(method):
    x, graph = torch.randn(16, 1, 4, 4, device="cuda"), torch.cuda.CUDAGraph()
    model = vp.convert(CNN().cuda(), method=method, check=False, seed=0)
    if method == "points":
        vp.calibrate(model, [x], seed=0, progress=False)
    model(x)
    with torch.cuda.graph(graph):
        captured = model(x)
    x.add_(1)
    graph.replay()
    assert_near(captured, model(x), 1e-4)


@pytest.mark.usefixtures("gpu")
@pytest.mark.parametrize("how", ["captured", "compiled"])
@pytest.mark.parametrize("converted", [False, True])
@torch.no_grad()
def test_a_graph_sees_a_later_change_of_rho(how, converted, monkeypatch):
    monkeypatch.setattr("vpkernels._ops.dispatch._choice.forced", None)
    layer = vp.nn.Linear(16, 8, rho=0.1, dropout=0.2, device="cuda").eval()
    model, x = vp.convert(layer) if converted else layer, torch.randn(4, 16, device="cuda")
    compiled, graph = torch.compile(model, mode="reduce-overhead"), torch.cuda.CUDAGraph()
    for _ in range(3):
        (compiled if how == "compiled" else model)(x)
    if how == "captured":
        with torch.cuda.graph(graph):
            out = model(x)
    if converted:
        model.rho["weight"] = 0.7
    else:
        layer.rho = 0.7
    out = compiled(x) if how == "compiled" else graph.replay() or out
    assert_near(out, in_float64(vf.linear, x, layer.weight, layer.bias, rho=0.7, dropout=0.2), 1e-4)


@pytest.mark.usefixtures("gpu")
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_a_gpu_that_is_not_the_current_one():
    x, weight = random_moments(4, 16, device="cuda:1"), torch.randn(8, 16, device="cuda:1")
    assert_near(vf.linear(x, weight, rho=0.1), in_float64(vf.linear, x, weight, rho=0.1), 1e-4)
    assert torch.cuda.current_device() == 0


@pytest.mark.usefixtures("gpu")
def test_more_than_2_to_the_31_elements():
    if torch.cuda.mem_get_info()[0] < 40e9:
        pytest.skip("needs 40 GB")
    mean = torch.zeros(2**27 + 8, 16, device="cuda", dtype=torch.bfloat16)
    x = vp.Moments(mean, torch.ones_like(mean, dtype=torch.float32))
    mean[-8:].normal_()
    weight, last = mean[-2:].clone(), x.rearrange(lambda t: t[-8:])
    for op in (vf.relu, lambda y: vf.linear(y, weight, rho=0.1)):
        assert_same(op(x).rearrange(lambda t: t[-8:]), op(last), rtol=1e-2, atol=1e-2)


@pytest.mark.usefixtures("gpu")
def test_tf32_only_where_it_is_allowed():
    x, weight = random_moments(70, 256, device="cuda"), torch.randn(130, 256, device="cuda")
    expected = in_float64(vf.linear, x, weight, rho=0.1)
    assert_near(vf.linear(x, weight, rho=0.1), expected, 1e-5)
    torch.backends.fp32_precision = "tf32"
    try:
        assert_near(vf.linear(x, weight, rho=0.1), expected, 5e-3)
    finally:
        torch.backends.fp32_precision = "none"
