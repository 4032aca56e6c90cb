"""Everything above the kernels, with tensors off the CPU or off the default device."""

import copy

import pytest
import simulated_device
import torch
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.utils._pytree import tree_leaves
from truth import Forward, assert_near, convert

import vpkernels as vp
from vpkernels._fit.timing import seconds_once
from vpkernels._ops import dispatch

pytestmark = pytest.mark.host_only


def classifier():
    return nn.Sequential(
        *(nn.Conv1d(2, 4, 3), nn.BatchNorm1d(4), nn.Dropout1d(0.2), nn.GELU(), nn.MaxPool1d(2)),
        *(nn.Flatten(), nn.Dropout(0.2), nn.Linear(12, 8), nn.ReLU(), nn.Linear(8, 3)),
    ).eval()


def mixing():
    return nn.Sequential(classifier(), Forward(lambda _, y: y + y.roll(1, 0)))


def propagated(net, x):
    adjoint = convert(net, method="adjoint")
    logits, covariance = adjoint(x), adjoint.covariance(x)
    scores = vp.scores.class_probabilities(logits), vp.scores.mutual_information(logits)
    with_covariance = vp.scores.class_probabilities(logits, covariance)
    return convert(net, rho=0.1)(x), logits, covariance, *scores, with_covariance


def fitted(net, x, labels):
    model = convert(net)
    vp.calibrate(model, [(x, labels)], objective="likelihood", progress=False)
    vp.calibrate(model, [x], samples=50, seed=0, progress=False)
    return vp.compare(model, x, samples=100, seed=0).std_error


@pytest.mark.parametrize("make", [classifier, mixing])
def test_another_default_device_changes_nothing(make):
    net, x, labels = make(), torch.randn(5, 2, 8), torch.randint(3, (5,))
    expected = propagated(net, x), fitted(net, x, labels)
    with torch.device("meta"):
        found = propagated(net, x), fitted(net, x, labels)
    assert_near(found[0], expected[0], 1e-6)
    assert found[1] == pytest.approx(expected[1])


@pytest.mark.parametrize("name", ["reference", dispatch.RACE])
@torch.no_grad()
def test_the_forward_method_on_fake_cuda_tensors_never_reads_a_value(name, monkeypatch):
    """Fake tensors raise on a host sync, and on tensors of two devices."""
    monkeypatch.setattr(dispatch, "automatic", lambda device: name)
    net = classifier().to("meta")
    net[4] = nn.AvgPool1d(2)  # max pooling indexes, for which even a fake tensor needs a driver
    model = convert(net, rho=0.1)
    with FakeTensorMode(allow_non_fake_inputs=True):
        for module in model.modules():
            for held in (module._parameters, module._buffers):
                held.update({k: torch.empty_like(t, device="cuda") for k, t in held.items()})
        out = model(torch.empty(5, 2, 8, device="cuda"))
    assert out.shape == (5, 3) and out.var.is_cuda


@pytest.fixture
def accelerator(request):
    if (name := request.config.getoption("--device")) == "cpu":
        pytest.skip("needs --device=cuda or --device=sim")
    return name


@pytest.mark.parametrize("make", [classifier, mixing])
def test_results_on_an_accelerator_are_the_cpus(accelerator, make):
    net, x, labels = make(), torch.randn(5, 2, 8), torch.randint(3, (5,))
    moved = copy.deepcopy(net).to(accelerator), x.to(accelerator)
    found = propagated(*moved)
    assert all(y.device.type == accelerator for y in (*found[0], *found[1], *found[2:]))
    assert_near(found[:5], propagated(net, x)[:5], 5e-3)  # cuDNN's convolutions take TF32
    # Two runs of 100 samples of 15 correlated values each differ by about 0.05.
    assert fitted(*moved, labels) == pytest.approx(fitted(net, x, labels), abs=0.15)


def test_a_seed_fixes_the_accelerators_draws_and_leaves_its_generator(accelerator):
    x, module = torch.ones(4, 50, device=accelerator), torch.get_device_module(accelerator)
    before = module.get_rng_state()
    first = vp.monte_carlo(nn.Dropout(), x, samples=3, seed=1)
    assert torch.equal(module.get_rng_state(), before)
    torch.rand_like(x)
    assert torch.equal(vp.monte_carlo(nn.Dropout(), x, samples=3, seed=1).mean, first.mean)


def waits_in(call):
    call()
    simulated_device.waits.clear()
    call()
    return len(simulated_device.waits)


def test_host_syncs_do_not_grow_with_the_batch(accelerator):
    if accelerator != "sim":
        pytest.skip("only the simulated device counts them")
    net, mixer = classifier().to("sim"), mixing().to("sim")
    gaussian = {"9.weight": torch.full((3, 8), 0.01, device="sim")}
    calls = {
        "forward": convert(net, rho=0.1),
        "sampling": convert(net, method="sampling", seed=0),
        "scores": lambda x: vp.scores.mutual_information(vp.Moments(x[:, 0], x[:, 1].abs())),
        "adjoint": convert(net, method="adjoint"),
        "adjoint, mixed rows": convert(mixer, method="adjoint"),
        "adjoint, Gaussian weights": convert(net, method="adjoint", weight_var=gaussian),
    }
    for name, call in calls.items():
        inputs = [torch.randn(rows, 2, 8).to("sim") for rows in (3, 24)]
        few, many = (waits_in(lambda x=x, call=call: call(x)) for x in inputs)
        print(f"{name}: {few} and {many} host syncs")
        assert max(few, many) <= (6 if "adjoint" in name else 0)


def test_timing_waits_for_the_device_that_holds_the_result(accelerator):
    if accelerator != "sim":
        pytest.skip("only the simulated device counts its waits")
    x = torch.ones(2, device="sim")
    simulated_device.waits.clear()
    seconds_once(lambda: vp.Moments(x, x))
    assert simulated_device.waits == ["synchronize sim:0"]


@pytest.mark.parametrize("wrap", [lambda x: {"x": x}, lambda x: [x], lambda x: ((x, 1), None)])
def test_a_checked_model_never_waits_for_an_argument_in_a_container(accelerator, wrap):
    if accelerator != "sim":
        pytest.skip("only the simulated device counts them")
    net = Forward(lambda s, x: s.net(tree_leaves(x)[0]), net=classifier().to("sim"))
    model, x = vp.convert(net), wrap(torch.randn(16, 2, 8).to("sim"))
    assert waits_in(lambda: model(x)) == 0


@pytest.mark.filterwarnings("ignore:calibrate was cut short")
def test_auto_and_both_fits_need_no_float64_on_the_accelerator(accelerator, monkeypatch):
    monkeypatch.setattr("vpkernels._fit.fit_channels._STEPS", 4)
    monkeypatch.setattr("vpkernels._fit.fit_sites._ITERATIONS", 2)
    layers = nn.Dropout(0.1), nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 3)
    net, batches = nn.Sequential(*layers).to(accelerator), [torch.randn(40, 8).to(accelerator)]
    model = vp.auto(net, batches, tolerance=0.9, methods=["forward"], progress=False, seed=0)
    assert model(batches[0]).var.device.type == accelerator and model.report.chosen
    for per in ("site", "channel"):
        report = vp.calibrate(convert(net), batches, per=per, samples=16, progress=False)
        assert report.after.error() <= report.before.error()


class CudnnLikeDropout(torch.overrides.TorchFunctionMode):
    """Fails where cuDNN would draw from a state of its own."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func is torch.rnn_tanh:
            assert not (args[5] and args[6]), "cuDNN would draw from its own state"
        return func(*args, **kwargs or {})


def test_the_dropout_between_recurrent_layers_is_never_left_to_cudnn(accelerator):
    net = Forward(lambda s, x: s.rnn(x)[0], rnn=nn.RNN(3, 4, 2, dropout=0.3)).to(accelerator)
    x = torch.randn(3, 2, 3).to(accelerator)
    with CudnnLikeDropout():
        first, second = (vp.monte_carlo(net, x, samples=4, seed=1) for _ in range(2))
        assert convert(net)(x).var.all()
    assert torch.equal(first.var, second.var) and first.var.any()
