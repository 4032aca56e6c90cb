"""Exported models take the plain model's shapes, and run in a process that has no vpkernels."""

import subprocess
import sys

import pytest
import torch
from small_models import CNN, Tagger, mlp
from torch import nn
from truth import Forward, assert_near, convert

import vpkernels as vp

pytestmark = pytest.mark.host_only
BATCH = {0: torch.export.Dim.DYNAMIC}


def calibrated():
    model, batches = convert(mlp()), torch.randn(320, 4).split(64)
    with pytest.MonkeyPatch.context() as patch, torch.enable_grad():
        patch.setattr("vpkernels._fit.fit_channels._STEPS", 5)
        model.rho.default = 1.0  # so that any fit is better
        assert vp.calibrate(model, batches, per="channel", seed=0, progress=False).is_stored
    return model


def with_points():
    model = convert(mlp(), method="points", samples=4)
    with pytest.MonkeyPatch.context() as patch, torch.enable_grad():
        patch.setattr("vpkernels._fit.points.fit._MOST_STEPS", 24)
        vp.calibrate(model, torch.randn(320, 4).split(64), seed=0, progress=False)
    return model


MODELS = {
    "calibrated": (calibrated, (4,)),
    "points": (with_points, (4,)),
    "cnn": (lambda: convert(CNN(), rho=0.1), (1, 4, 4)),
    "sampling": (lambda: convert(mlp(), method="sampling", samples=4000), (4,)),
    "lstm": (lambda: convert(Tagger()), (35, 4)),
}
RUNTIMES = {
    "pt2": "out = torch.export.load('model.pt2').module()(x)",
    "aoti": "out = torch._inductor.aoti_load_package('model.pt2')(x)",
    "onnx": """
import onnxruntime
session = onnxruntime.InferenceSession('model.onnx', providers=['CPUExecutionProvider'])
out = [torch.from_numpy(y) for y in session.run(None, {session.get_inputs()[0].name: x.numpy()})]
""",
}


@pytest.mark.parametrize(
    ("name", "runtime"),
    [
        *[(name, "pt2") for name in MODELS],
        *[(name, "onnx") for name in ("calibrated", "points", "sampling")],
        pytest.param("lstm", "onnx", marks=pytest.mark.slow),
        ("calibrated", "aoti"),
        *[pytest.param(name, "aoti", marks=pytest.mark.slow) for name in list(MODELS)[1:]],
    ],
)
@torch.no_grad()
def test_it_runs_at_another_batch_size_without_the_package(name, runtime, tmp_path):
    make, shape = MODELS[name]
    model, example, x = make(), torch.randn(5, *shape), torch.randn(9, *shape)
    expected = model(x)
    if runtime == "onnx":
        path = tmp_path / "model.onnx"
        torch.onnx.export(model, (example,), path, dynamic_shapes=(BATCH,), verbose=False)
    else:
        program = torch.export.export(vp.as_tuples(model), (example,), dynamic_shapes=(BATCH,))
        path = str(tmp_path / "model.pt2")
        if runtime == "aoti":
            torch._inductor.aoti_compile_and_package(program, package_path=path)
        else:
            torch.export.save(program, path)
    torch.save(x, tmp_path / "x.pt")
    script = f"""
import sys, torch
sys.modules["vpkernels"] = None
x = torch.load("x.pt")
{RUNTIMES[runtime]}
torch.save(out, "out.pt")
"""
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
    # Two runs of 4,000 samples have variances within 3.2% of each other, as one standard error.
    assert_near(torch.load(tmp_path / "out.pt"), expected, 0.07 if name == "sampling" else 1e-4)


@pytest.mark.parametrize(
    ("make", "strict"),
    [
        (lambda: nn.GRU(4, 3, bidirectional=True), False),
        pytest.param(lambda: nn.LSTM(4, 3, 2, proj_size=2), False, marks=pytest.mark.slow),
        pytest.param(lambda: nn.RNN(4, 3, bias=False), True, marks=pytest.mark.slow),
    ],
)
@pytest.mark.filterwarnings("ignore:LSTM with projections is not supported with oneDNN")
@torch.no_grad()
def test_an_exported_recurrent_layer_takes_another_batch_size(make, strict):
    net = Forward(lambda s, x: s.layer(s.drop(x))[0], layer=make(), drop=nn.Dropout(0.3))
    model, example, x = convert(net, rho=0.1), torch.randn(6, 5, 4), torch.randn(6, 9, 4)
    expected, shapes = model(x), torch.export.ShapesCollection()
    shapes[example] = {1: torch.export.Dim.DYNAMIC}
    program = torch.export.export(model, (example,), dynamic_shapes=shapes, strict=strict)
    assert_near(program.module()(x), expected, 1e-4)


@pytest.mark.parametrize("strict", [False, True])
def test_arguments_keep_their_names(strict):
    class Net(nn.Module):
        def forward(self, x, *, shift):
            return nn.functional.dropout(x, 0.5, self.training) + shift

    model, x = convert(Net()), torch.ones(3, 2)
    model(x, shift=x)
    shapes = {"x": BATCH, "shift": BATCH}
    program = torch.export.export(
        model, (x,), {"shift": x + 0}, dynamic_shapes=shapes, strict=strict
    )
    out = program.module()(torch.ones(5, 2), shift=torch.ones(5, 2))
    assert out.mean.tolist() == [[2, 2]] * 5 and out.var.tolist() == [[1, 1]] * 5


def test_onnx_takes_dynamic_axes(tmp_path):
    import onnxruntime

    model, x = convert(nn.Sequential(nn.Dropout(), nn.Linear(4, 3))), torch.randn(5, 4)
    expected, path = model(x), tmp_path / "model.onnx"
    options = {"input_names": ["rows"], "dynamic_axes": {"rows": {0: "batch"}}, "verbose": False}
    torch.onnx.export(model, (x[:3],), path, **options)
    found = onnxruntime.InferenceSession(path).run(None, {"rows": x.numpy()})
    assert_near([torch.from_numpy(y) for y in found], expected, 1e-5)


def test_a_compiled_convolution_has_no_product_for_a_rho_of_zero_until_it_leaves_zero():
    model, graphs = convert(nn.Sequential(nn.Dropout(0.2), nn.Conv1d(2, 2, 1))), []

    def count(graph, inputs):
        graphs.append(sum("conv1d" in str(node.target) for node in graph.graph.nodes))
        return graph

    compiled, x = torch.compile(model, fullgraph=True, backend=count), torch.ones(1, 2, 3)
    for rho in (0.0, 0.1, 0.5, 0.0):
        model.rho.default = rho
        assert_near(compiled(x), model(x), 1e-6)
    assert graphs == [2, 3]


@pytest.mark.parametrize("call", [lambda m, x: m(x).var, lambda m, x: m.classify(x).entropy])
def test_a_backward_pass_that_reaches_the_adjoint_method_raises(call):
    net = mlp()
    loss = call(convert(net, method="adjoint"), torch.ones(2, 4)).sum() + net[0].weight.sum()
    with pytest.raises(vp.Refusal, match="adjoint method has no gradients"):
        loss.backward()


@pytest.mark.parametrize("is_compiled", [False, True])
def test_one_forward_serves_training_and_evaluation(is_compiled):
    def forward(s, x):
        out = s.lstm(x)[0]
        out = out.view(out.size(0), -1, 3).transpose(1, 2)[..., -2:]
        return s.head(torch.flatten(out, 1))[:, 0]

    lstm = vp.nn.LSTM(4, 3, rho=0, batch_first=True, input_dropout=0.2)
    net, x = Forward(forward, lstm=lstm, head=vp.nn.Linear(6, 1, rho=0)), torch.randn(2, 5, 4)
    assert net.train()(x).shape == (2,)
    net.eval()
    mean, var = (torch.compile(net, fullgraph=True, backend="eager") if is_compiled else net)(x)
    steps = lstm(x)[0].rearrange(lambda t: t[:, -2:].mT.reshape(2, 6))
    assert_near((mean[:, None], var[:, None]), net.head(steps), 1e-6)


def test_what_moments_cannot_do_raises_with_advice():
    x = vp.Moments(torch.zeros(3, 2), torch.ones(3, 2))
    assert x[2].shape == x[0, ...].shape == x[-1].shape == (2,)
    with pytest.raises(TypeError, match=r"\.var for the field"):
        x[1]
    with pytest.raises(AttributeError, match=r"'sin'.*vp\.functional"):
        x.sin()
