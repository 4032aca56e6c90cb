"""The sampling method under autograd, torch.compile, torch.export and torch.func."""

import threading

import measure
import pytest
import torch
import torch.nn.functional as F
from small_models import CNN, Tagger, mlp
from torch import nn
from torchvision.ops import StochasticDepth
from truth import Forward, assert_as_sampled, assert_same, convert, mc_dropout

import vpkernels as vp
from vpkernels._methods.sampling import tape

pytestmark = pytest.mark.host_only


def sampling(net, samples=30, seed=0):
    return convert(net, method="sampling", samples=samples, seed=seed)


def noisy(s, x):
    h = s.a(x).tanh()
    return s.b(F.dropout(h, 0.3) + 0.1 * h * torch.randn_like(h)).sin(), h


@pytest.mark.parametrize("samples", [2, 17])
def test_gradients_are_those_of_the_sampled_moments(samples, monkeypatch):
    """With a seed the moments are a smooth function, so finite differences are the truth."""
    monkeypatch.setitem(tape._CHUNK_BYTES, "cpu", 2000)
    net = Forward(noisy, a=nn.Linear(3, 4), b=nn.Linear(4, 2)).double()
    model, x = sampling(net, samples), torch.randn(2, 3, dtype=torch.float64, requires_grad=True)

    def moments(x, *weights):  # gradcheck changes the weights in place
        return tuple(t for y in model(x) for t in y)

    assert torch.autograd.gradcheck(moments, (x, net.a.weight, net.b.bias))


def test_the_forward_pass_keeps_no_sample_and_a_loop_says_that_it_has_no_gradients(monkeypatch):
    monkeypatch.setitem(tape._CHUNK_BYTES, "cpu", 2000)
    net, x = mlp(), torch.randn(5, 4)
    few, many = (sampling(net, samples, seed=None) for samples in (32, 320))
    few(x), many(x)
    assert measure.saved_bytes(lambda: many(x)) == measure.saved_bytes(lambda: few(x))
    branching = Forward(lambda s, x: s.net(x) if torch.rand(()) < 2 else x, net=net)
    with pytest.raises(vp.Refusal, match="no gradients"):
        (sampling(branching)(x).var.sum() + net[0].weight.sum()).backward()


def test_classify_has_gradients():
    net = mlp()
    sampling(net).classify(torch.randn(5, 4)).mutual_information.sum().backward()
    assert net[0].weight.grad.isfinite().all() and net[0].weight.grad.any()


MODELS = {
    "mlp": (mlp, (4,)),
    "cnn": (CNN, (1, 4, 4)),
    "lstm": (Tagger, (5, 4)),
    "transformer": (lambda: nn.TransformerEncoderLayer(4, 2, 8, 0.2, batch_first=True), (3, 4)),
    "masks by hand": (
        lambda: nn.Sequential(StochasticDepth(0.3, "row"), nn.Dropout1d(0.2)),
        (2, 4),
    ),
}


@pytest.mark.parametrize("how", ["compile", "export"])
@pytest.mark.parametrize("name", MODELS)
def test_it_is_traced_whole_and_has_the_distribution_of_the_loop(name, how):
    make, shape = MODELS[name]
    net, x = make().eval(), torch.randn(16, *shape)
    model = sampling(net, 192)
    if how == "compile":
        traced = torch.compile(model, fullgraph=True, backend="aot_eager")
    else:
        model(x)
        traced = torch.export.export(model, (x,)).module()
    # 192 samples have a std error of 0.05 if they are Gaussian.
    assert_as_sampled(traced(x), mc_dropout(net, x, samples=1000), 0.09)


def test_traced_masks_are_unbiased_and_stratified():
    out = torch.vmap(sampling(nn.Dropout(0.3)))(torch.ones(1, 60000))
    assert out.mean.mean().item() == pytest.approx(1, abs=0.002)
    assert out.var.mean().item() == pytest.approx(3 / 7, rel=0.02)
    assert out.mean.var() < 0.3 * 3 / 7 / 30


def test_onnx(tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    model, x = sampling(Forward(lambda s, x: 1 - 2 * s.net(x), net=mlp())), torch.randn(5, 4)
    model(x)
    torch.onnx.export(model, (x,), tmp_path / "m.onnx", verbose=False)
    session = onnxruntime.InferenceSession(tmp_path / "m.onnx", providers=["CPUExecutionProvider"])
    out = vp.Moments(
        *map(torch.from_numpy, session.run(None, {session.get_inputs()[0].name: x.numpy()}))
    )
    assert_same(out, torch.export.export(model, (x,)).module()(x))


def test_a_seeded_sampler_shares_no_draws_with_other_threads():
    net = Forward(lambda _, x: F.dropout(x) - F.dropout(x) + 1e-3 * torch.randn_like(x))
    model, x, found, drawn = sampling(net), torch.ones(64), [], []
    expected = model(x)

    def work():
        for _ in range(30):
            found.append(model(x))
            drawn.append(torch.rand((), dtype=torch.float64).item())

    threads = [threading.Thread(target=work) for _ in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert len(set(drawn)) == 120 and all(torch.equal(out.var, expected.var) for out in found)


def test_compare_does_not_share_the_samplers_draws():
    model = sampling(nn.Sequential(nn.Dropout(), nn.Linear(64, 64)))
    report = vp.compare(model, torch.randn(64, 64), seed=0, samples=60)
    assert report.std_error == pytest.approx(58**-0.5, abs=0.02)


def test_a_cnn_exports_with_a_dynamic_batch():
    layers = nn.Conv2d(1, 4, 3), nn.Dropout(), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten()
    net, x = nn.Sequential(*layers, nn.Linear(16, 3)).eval(), torch.randn(16, 1, 6, 6)
    model = sampling(net, 192)
    model(x)
    shapes = ({0: torch.export.Dim("batch")},)
    program = torch.export.export(model, (x[:5],), dynamic_shapes=shapes).module()
    assert_as_sampled(program(x), mc_dropout(net, x, samples=1000), 0.09)
