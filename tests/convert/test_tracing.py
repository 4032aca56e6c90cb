"""torch.compile, export, ONNX, autocast, torch.func and the choice of backend."""

import subprocess
import sys
import threading

import pytest
import torch
from definition import in_float64
from small_models import CNN, Tagger, mlp
from torch import nn
from truth import assert_near, assert_same, convert, random_moments

import vpkernels as vp
from vpkernels import functional as vf


def layers():
    return nn.Sequential(
        vp.nn.Linear(4, 8, dropout=0.2, rho=0.1), vp.nn.ReLU(), vp.nn.GaussianLinear(8, 3)
    ).eval()


MODELS = {
    "layers": (layers, (4,), {"linear"}),
    "mlp": (lambda: convert(mlp(), rho=0.1), (4,), {"linear"}),  # its tanh is fused in
    "cnn": (lambda: convert(CNN(), rho=0.1), (1, 4, 4), {"linear"}),
    "lstm": (lambda: convert(Tagger(), rho=0.1), (5, 4), {"linear", "recurrent"}),
}


def values_and_gradients(model, x):
    out = model(x)
    return *out, *torch.autograd.grad((out.mean.square() + out.var).sum(), list(model.parameters()))


@pytest.mark.parametrize(
    "name", ["layers", "mlp", pytest.param("cnn", marks=pytest.mark.slow), "lstm"]
)
def test_compiles_once_with_the_fused_ops_for_any_batch_length_and_rho(name):
    make, shape, fused = MODELS[name]
    model, graphs = make(), []

    def inductor(graph, inputs):
        graphs.append(str(graph.graph))
        # Inductor takes a minute for each cold graph. The CNN has every kind of op around ours.
        return torch._dynamo.lookup_backend("inductor" if name == "cnn" else "aot_eager")(
            graph, inputs
        )

    compiled = torch.compile(model, fullgraph=True, dynamic=None, backend=inductor)
    for step, batch in enumerate((128, 16, 128, 17)):
        x = torch.randn(batch, *((9 + step, 4) if name == "lstm" else shape))
        for axis in range(2 if name == "lstm" else 1):
            torch._dynamo.mark_dynamic(x, axis)
        with torch.compiler.set_stance("fail_on_recompile" if step else "default"):
            assert_near(values_and_gradients(compiled, x), values_and_gradients(model, x), 1e-4)
        if name == "layers":
            model[0].rho = step / 4
        else:  # its graph has the product for ρ, also once that has been 0
            model.rho.default = step / 4
    assert all(f"vpkernels.{op}" in graphs[0] for op in fused)


def test_compiled_lstm_layer_trains_and_follows_the_forced_backend():
    layer, x = vp.nn.LSTM(4, 3, bidirectional=True), torch.randn(5, 2, 4)
    torch.testing.assert_close(
        torch.compile(layer, fullgraph=True, backend="aot_eager")(x), layer(x)
    )
    graphs = []
    tanh = torch.compile(
        vf.tanh, fullgraph=True, backend=lambda g, _: graphs.append(str(g.graph)) or g
    )
    tanh(x)
    with vp.backend("reference"):
        tanh(x)
    assert ["vpkernels" in graph for graph in graphs] == [True, False]


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize(
    "name", ["layers", "mlp", "cnn", pytest.param("lstm", marks=pytest.mark.slow)]
)
def test_export_save_and_load(name, strict, tmp_path):
    make, shape, _ = MODELS[name]
    model, x = make(), torch.randn(5, *shape)
    model(x)
    shapes = torch.export.ShapesCollection()
    shapes[x] = {0: torch.export.Dim.DYNAMIC}
    torch.export.save(
        torch.export.export(model, (x,), dynamic_shapes=shapes, strict=strict), tmp_path / "m.pt2"
    )
    x = torch.randn(9, *shape)
    assert_same(torch.export.load(tmp_path / "m.pt2").module()(x), model(x))


@pytest.mark.parametrize("name", ["layers", "mlp", "cnn"])
@pytest.mark.host_only
def test_onnx(name, tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    make, shape, _ = MODELS[name]
    model, x = make(), torch.randn(5, *shape)
    model(x)
    torch.onnx.export(model, (x,), tmp_path / "m.onnx", verbose=False)
    session = onnxruntime.InferenceSession(tmp_path / "m.onnx", providers=["CPUExecutionProvider"])
    results = session.run(None, {session.get_inputs()[0].name: x.numpy()})
    assert_near([torch.from_numpy(result) for result in results], model(x), 1e-4)


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.host_only
def test_autocast_and_inference_mode(name):
    make, shape, _ = MODELS[name]
    model, x = make(), torch.randn(5, *shape)
    with torch.inference_mode():
        expected = model(x)
    with torch.autocast("cpu", torch.bfloat16):
        out, *gradients = (lambda r: (vp.Moments(*r[:2]), *r[2:]))(values_and_gradients(model, x))
    assert (out.mean.dtype, out.var.dtype) == (torch.bfloat16, torch.float32)
    assert_near(out, expected, 0.05)
    assert all(g.dtype == torch.float32 and g.isfinite().all() for g in gradients)


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.host_only
def test_func_transforms_and_double_backward(name):
    make, shape, _ = MODELS[name]
    model, x = make(), torch.randn(3, 2, *shape)

    def total_var(x):
        return model(x).var.sum()

    def two_derivatives(x):
        (first,) = torch.autograd.grad(total_var(x.requires_grad_()), x, create_graph=True)
        return first, torch.autograd.grad(first.square().sum(), x)[0]

    found = two_derivatives(x[0].clone())
    if name != "lstm":  # torch's own LSTM, which runs the certain first layer, has no batching rule
        assert_same(torch.vmap(model)(x).rearrange(lambda t: t[1]), model(x[1]))
    assert_near(torch.func.grad(total_var)(x[0]), found[0], 1e-4)
    model.double()
    assert_near(found, in_float64(two_derivatives, x[0]), 1e-3)


def test_forward_mode_and_meta_tensors():
    x = random_moments(4)
    with torch.autograd.forward_ad.dual_level():
        dual = torch.autograd.forward_ad.make_dual(x.mean, torch.ones(4))
        slope = torch.autograd.forward_ad.unpack_dual(vf.relu(vp.Moments(dual, x.var)).mean).tangent
    torch.testing.assert_close(slope, torch.special.ndtr(x.mean / x.std))
    assert layers().to("meta")(torch.ones(2, 4, device="meta")).shape == (2, 3)


@pytest.mark.host_only
def test_forcing_a_backend():
    x, seen = random_moments(3), []
    assert vp.available_backends()[:2] == ["reference", "cpu"]
    with pytest.raises(ValueError, match="'tpu'"), vp.backend("tpu"):
        pass
    if "cuda" not in vp.available_backends():
        with (
            pytest.raises(RuntimeError, match="cuda backend is not available: "),
            vp.backend("cuda"),
        ):
            pass
    with vp.backend("cpu"):
        with pytest.raises(RuntimeError, match=r"no kernels for torch\.float64"):
            vf.relu(x.mean.double())
        thread = threading.Thread(target=lambda: seen.append(vf.relu(x.mean.double())))
        thread.start()
        thread.join()
        out = vf.relu(x.mean.requires_grad_())
    assert len(seen) == 1
    with vp.backend("reference"), torch.profiler.profile() as profile:
        out.mean.sum().backward()
    assert "vpkernels::activation_backward" in {event.name for event in profile.events()}


def test_without_the_extension_it_says_once_that_it_runs_on_the_reference():
    script = """
import sys, torch, warnings
sys.modules["vpkernels._native"] = None
import vpkernels as vp
with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    results = [vp.functional.relu(torch.ones(1)).mean.item() for _ in range(3)]
assert results == [1, 1, 1] and "cpu" not in vp.available_backends()
assert len(caught) == 1 and "reference" in str(caught[0].message)
"""
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.host_only
def test_an_exported_convolution_has_no_product_for_a_rho_of_zero():
    def convolutions(rho):
        net = nn.Sequential(nn.Dropout(0.2), nn.Conv1d(2, 2, 1))
        model, x = convert(net, rho=rho), torch.ones(1, 2, 3)
        model(x)
        program = torch.export.export(model, (x,))
        return sum("conv1d" in str(node.target) for node in program.graph.nodes)

    assert (convolutions(0.0), convolutions(0.1)) == (2, 3)
