import itertools
import math

import pytest
import torch
from definition import in_float64
from truth import assert_near, assert_same, integrate, random_moments

import vpkernels as vp
from vpkernels import functional as vf
from vpkernels._ops import dispatch

NAMES = ["relu", "sigmoid", "tanh"]
APPROXIMATIONS = ["exact", "probit", "taylor"]


def moments(mean, var, device):
    return vp.Moments(
        *(torch.as_tensor(t, dtype=torch.float32, device=device) for t in (mean, var))
    )


def test_relu_matches_integration_at_every_scale(device):
    t = torch.linspace(-11, 11, 221)
    unit_mean, unit_var = integrate(torch.relu, t, torch.ones_like(t))
    for s in (2.0**-50, 2.0**-10, 1.0, 2.0**40):
        mean, var = (x.cpu().double() for x in vf.relu(moments(t * s, t * 0 + s * s, device)))
        assert ((mean - s * unit_mean).abs() <= 1e-5 * s * unit_mean + 1e-6 * s).all()
        assert ((var - s * s * unit_var).abs() <= 1e-3 * s * s * unit_var + 1e-6 * s * s).all()
        assert (var >= 0).all()


def test_exact_sigmoid_matches_integration(device):
    stds = torch.tensor([1e-3, 1e-2, 0.1, 0.4, 0.7, 0.999, 1, 1.1, 1.3, 1.7, 2.4, 4, 7, 15, 30])
    m, s = torch.meshgrid(torch.linspace(-12, 12, 49), stds, indexing="ij")
    true_mean, true_var = integrate(torch.sigmoid, m, s)
    out = vf.sigmoid(moments(m, s * s, device)).rearrange(torch.Tensor.cpu)
    error = (out.std - true_var.sqrt()).abs()
    assert (out.mean - true_mean).abs().max() < 1e-4
    assert (error <= 0.01 * true_var.sqrt() + 1e-3 * s.clamp_max(1)).all()
    assert (error <= 0.02 * true_var.sqrt())[s < 1].all()
    assert (out.var > 0).all()


@pytest.mark.parametrize("name", ["gelu", "silu"])
def test_gated_activations_and_their_gradients_match_integration(device, name):
    stds = torch.tensor([1e-3, 0.05, 0.5, 0.99, 1.01, 3, 30])
    m, s = torch.meshgrid(torch.linspace(-13, 13, 27), stds, indexing="ij")
    inputs = [t.double().requires_grad_() for t in (m, s * s)]
    true = integrate(getattr(torch.nn.functional, name), inputs[0], inputs[1].sqrt())
    given = [t.to(device).requires_grad_() for t in (m.clone(), s * s)]
    out = getattr(vf, name)(vp.Moments(*given))
    assert ((out.mean.cpu() - true[0]).abs() <= 2e-3 * s).all()
    error = (out.std.cpu() - true[1].sqrt()).abs()
    assert (error <= 0.01 * true[1].sqrt() + 2e-3 * s.clamp_max(1)).all()
    for ours, truth in zip(out, true, strict=True):
        found = torch.autograd.grad(ours.sum(), given, retain_graph=True)
        expected = torch.autograd.grad(truth.sum(), inputs, retain_graph=True)
        for a, b in zip(found, expected, strict=True):  # twice the std's limit, as for a variance
            torch.testing.assert_close(a.cpu().double(), b, rtol=0.02, atol=0.01)


def test_exact_tanh_matches_integration(device):
    m, s = torch.meshgrid(
        torch.linspace(-5, 5, 21), torch.tensor([0.01, 0.4, 0.6, 3]), indexing="ij"
    )
    true_mean, true_var = integrate(torch.tanh, m, s)
    out = vf.tanh(moments(m, s * s, device)).rearrange(torch.Tensor.cpu)
    assert (out.mean - true_mean).abs().max() < 2e-4
    torch.testing.assert_close(out.std.double(), true_var.sqrt(), rtol=0.01, atol=5e-4)


@pytest.mark.parametrize("c", [math.pi / 8, 0.368])
def test_probit_is_the_papers_formula(device, c):
    x = random_moments(50, scale=4, device=device)
    k = 1 / (1 + c * x.var.double()).sqrt()
    mean = torch.sigmoid(k * x.mean)
    assert_near(vf.sigmoid(x, approx=vp.Probit(c)), (mean, mean * (1 - mean) * (1 - k)), 1e-5)


@pytest.mark.parametrize("name", NAMES)
def test_taylor_is_the_linearisation(device, name):
    x = random_moments(50, device=device)
    value, slope = torch.func.jvp(getattr(torch, name), (x.mean,), (torch.ones_like(x.mean),))
    assert_near(getattr(vf, name)(x, approx="taylor"), (value, slope**2 * x.var), 1e-5)


@pytest.mark.parametrize("approx", APPROXIMATIONS)
@pytest.mark.parametrize("name", NAMES)
def test_values_and_gradients_match_float64(device, name, approx):
    def run(mean, var, by_mean, by_var):
        inputs = mean.requires_grad_(), var.requires_grad_()
        out = getattr(vf, name)(vp.Moments(*inputs), approx=approx)
        return *out, *torch.autograd.grad(tuple(out), inputs, (by_mean.T, by_var.T))

    mean, var = 3 * torch.randn(7, 43), torch.logspace(-8, 3, 43).repeat(7, 1)
    mean[0], var[1] = 0, 0
    tensors = [t.to(device) for t in (mean, var, *torch.randn(2, 43, 7))]
    actual, expected = run(*tensors), in_float64(run, *tensors)
    for a, b in zip(actual, expected, strict=True):
        torch.testing.assert_close(a.cpu().double(), b, rtol=2e-4, atol=2e-5)


@pytest.mark.parametrize(
    ("mean", "var"), [(1e4, 1e-4), (100, 1e-4), (1, 1e-39), (1e20, 1), (3e38, 1e38)]
)
def test_relu_far_from_the_kink_changes_nothing(device, mean, var):
    x = moments([mean], [var], device)
    assert_same(vf.relu(x), x, rtol=1e-6, atol=0)


@pytest.mark.parametrize("approx", APPROXIMATIONS)
def test_saturation(device, approx):
    x = moments([-1e4, 1e4], [1, 1], device)
    assert [t.tolist() for t in vf.sigmoid(x, approx=approx)] == [[0, 1], [0, 0]]
    assert [t.tolist() for t in vf.tanh(x, approx=approx)] == [[-1, 1], [0, 0]]


@pytest.mark.parametrize("approx", APPROXIMATIONS)
@pytest.mark.parametrize("name", NAMES)
def test_extreme_values_stay_finite(device, name, approx):
    sizes = torch.tensor([0, 1e-40, 1e-20, 1e-6, 0.5, 13, 90, 1e4, 1e15, 1e30, 3e38])
    mean, var = torch.meshgrid(torch.cat([-sizes, sizes]), sizes, indexing="ij")
    out = getattr(vf, name)(moments(mean, var, device), approx=approx)
    assert out.mean.isfinite().all() and out.var.isfinite().all() and (out.var >= 0).all()


@pytest.mark.parametrize("approx", [*APPROXIMATIONS, "cubature"])
@pytest.mark.parametrize("name", NAMES)
def test_nan_and_negative_variance_give_nan_there_only(device, name, approx):
    x = moments([1, math.nan, 1, 5, -5, 1], [1, 1, math.nan, -1e-3, -2, 0], device)
    for result in getattr(vf, name)(x, approx=approx):
        assert result.isnan().tolist() == [False, True, True, True, True, False]


@pytest.mark.parametrize("name", NAMES)
def test_a_certain_input_gives_torchs_value(device, name):
    x = torch.linspace(-6, 6, 25, device=device)
    out = getattr(vf, name)(x)
    torch.testing.assert_close(out.mean, getattr(torch, name)(x), rtol=1e-6, atol=3e-7)
    assert not out.var.any()


@pytest.mark.parametrize("shape", [(), (0,), (1,), (7,), (129,), (3, 0, 2), (2, 3, 4, 5), (2500,)])
def test_shapes_and_layouts(device, shape):
    x = random_moments(*shape, device=device)
    layouts = [
        lambda t: t,
        lambda t: t.expand(2, *shape),
        lambda t: t.flatten()[1::2],
        lambda t: t.flatten()[1:],
    ]
    if len(shape) == 4:
        layouts.append(lambda t: t.contiguous(memory_format=torch.channels_last))
    for layout in layouts:
        for strided in (
            x.rearrange(layout),
            vp.Moments(layout(x.mean), layout(x.var).contiguous()),
        ):
            assert_near(vf.relu(strided), in_float64(vf.relu, strided), 1e-4)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("name", NAMES)
def test_half_precision_has_a_float32_variance(device, name, dtype):
    x = vp.Moments(
        torch.randn(64).to(device, dtype).requires_grad_(), torch.logspace(-10, 6, 64).to(device)
    )
    out, expected = getattr(vf, name)(x), in_float64(getattr(vf, name), x)
    assert (out.mean.dtype, out.var.dtype) == (dtype, torch.float32)
    assert_near(out.mean, expected.mean, 2 * torch.finfo(dtype).eps)
    torch.testing.assert_close(out.var.cpu().double(), expected.var, rtol=1e-3, atol=1e-12)
    assert torch.autograd.grad(out.mean.sum() + out.var.sum(), x.mean)[0].isfinite().all()


@pytest.mark.parametrize(
    ("name", "approx"),
    [*itertools.product(NAMES, APPROXIMATIONS), ("gelu", "exact"), ("silu", "exact")],
)
def test_no_finite_input_gives_nan_forward_or_backward(device, name, approx):
    # Autograd's own intermediate gradients overflow within a factor of two of the largest float.
    wide = torch.logspace(-44, 38 if dispatch._choice.forced == "reference" else 38.5, 61)
    sizes = torch.cat([torch.zeros(1), wide, torch.linspace(0.1, 140, 60)])
    if dispatch._choice.forced in ("cpu", "reference"):  # the others are emulated, and slow
        sizes = torch.cat([sizes, torch.logspace(-3, 4, 400)])
    grid = torch.meshgrid(torch.cat([sizes, -sizes]), sizes, indexing="ij")
    mean, var = (t.flatten().to(device).requires_grad_() for t in grid)
    out = getattr(vf, name)(vp.Moments(mean, var), approx=approx)
    assert out.mean.isfinite().all() and out.var.isfinite().all() and (out.var >= 0).all()
    for grad in torch.autograd.grad(tuple(out), (mean, var), (torch.ones_like(mean),) * 2):
        assert not grad.isnan().any()
