"""Leaky ReLU, the clamps, hardswish, ELU and softplus."""

import math

import pytest
import torch
import torch.nn.functional as F
from definition import in_float64
from truth import assert_near, assert_same, integrate, random_moments

import vpkernels as vp
from vpkernels import functional as vf
from vpkernels._ops import dispatch

CURVES = [
    ("leaky_relu", (0.2,)),
    ("leaky_relu", (-1.0,)),
    ("relu6", ()),
    ("hardtanh", (-1.0, 0.5)),
    ("hardsigmoid", ()),
    ("hardswish", ()),
    ("elu", (0.7,)),
    ("selu", ()),
    ("softplus", ()),
    ("softplus", (-3.0,)),
]
each_curve = pytest.mark.parametrize(("name", "options"), CURVES)


def pair_of(name, options):
    return lambda x: getattr(vf, name)(x, *options), lambda x: getattr(F, name)(x, *options)


@each_curve
def test_moments_match_integration_at_every_scale(device, name, options):
    """The means lie so many stds from a kink, so that a tiny std meets one too."""
    stds = torch.tensor([1e-6, 1e-4, 0.01, 0.059, 0.061, 0.3, 0.99, 1.01, 2.2, 8, 9, 30, 300])
    kinks = torch.tensor([0.0, -3.0, 3.0] if "hard" in name else [0.0])
    kink, z, s = torch.meshgrid(kinks, torch.linspace(-9, 9, 19), stds, indexing="ij")
    m, (ours, theirs) = kink + z * s, pair_of(name, options)
    true_mean, true_var = integrate(theirs, m, s)
    out = ours(vp.Moments(m.to(device), (s * s).to(device))).rearrange(torch.Tensor.cpu)
    assert ((out.mean - true_mean).abs() <= 2e-3 * s + 2e-7 * (1 + m.abs())).all()
    allowed = 0.01 * true_var.sqrt() + 2e-3 * s.clamp_max(1)
    assert ((out.std - true_var.sqrt()).abs() <= allowed).all()


@each_curve
def test_gradients_match_those_of_the_integral(device, name, options):
    """By the score function, so that the truth needs no derivative of a function with kinks."""
    stds = torch.tensor([0.02, 0.3, 0.99, 1.01, 3, 12])
    m, s = torch.meshgrid(torch.linspace(-7, 7, 29), stds, indexing="ij")
    ours, theirs = pair_of(name, options)
    z = torch.linspace(-10, 10, 8001, dtype=torch.float64)
    weights, values = (-z * z / 2).softmax(0), theirs(m[..., None] + s.double()[..., None] * z)
    centred = values - (values @ weights)[..., None]
    given = [t.to(device).requires_grad_() for t in (m.clone(), s * s)]
    for moment, terms in zip(ours(vp.Moments(*given)), (centred, centred**2), strict=True):
        expected = terms @ (weights * z) / s, terms @ (weights * (z * z - 1)) / (2 * s * s)
        found = torch.autograd.grad(moment.sum(), given, retain_graph=True)
        for a, b in zip(found, expected, strict=True):  # twice the std's limit, as for a variance
            torch.testing.assert_close(a.cpu().double(), b, rtol=0.02, atol=0.01)


@pytest.mark.parametrize(("name", "slope"), [("elu", math.exp(-2)), ("hardswish", -1 / 6)])
def test_a_tiny_variance_far_from_a_kink_keeps_its_digits_and_its_gradient(device, name, slope):
    mean = torch.tensor([-2.0], device=device, requires_grad=True)
    var = getattr(vf, name)(vp.Moments(mean, torch.tensor([1e-16], device=device))).var
    assert var.item() == pytest.approx(1e-16 * slope**2, rel=1e-4, abs=0)
    bend = math.exp(-2) if name == "elu" else 1 / 3
    assert torch.autograd.grad(var.log(), mean)[0].item() == pytest.approx(2 * bend / slope, 1e-3)


@each_curve
def test_a_certain_input_gives_torchs_value_and_a_bad_one_nan_there_only(device, name, options):
    (ours, theirs), x = pair_of(name, options), torch.linspace(-8, 8, 33, device=device)
    assert_same(ours(x), vp.Moments(theirs(x), torch.zeros_like(x)), rtol=1e-6, atol=3e-7)
    mean = torch.tensor([1, math.nan, 1, 5, -5, 1], device=device)
    var = torch.tensor([1, 1, math.nan, -1e-3, -2, 0], device=device)
    for result in ours(vp.Moments(mean, var)):
        assert result.isnan().tolist() == [False, True, True, True, True, False]


@each_curve
def test_no_input_up_to_1e30_gives_nan(device, name, options):
    sizes = torch.cat([torch.zeros(1), torch.logspace(-44, 30, 38), torch.tensor([0.5, 3, 6, 90])])
    if dispatch._choice.forced in ("cpu", "reference"):  # the others are emulated, and slow
        sizes = torch.cat([sizes, torch.logspace(-3, 4, 200)])
    grid = torch.meshgrid(torch.cat([sizes, -sizes]), sizes, indexing="ij")
    mean, var = (t.flatten().to(device).requires_grad_() for t in grid)
    out = pair_of(name, options)[0](vp.Moments(mean, var))
    assert out.mean.isfinite().all() and out.var.isfinite().all() and (out.var >= 0).all()
    for grad in torch.autograd.grad(tuple(out), (mean, var), (torch.ones_like(mean),) * 2):
        assert not grad.isnan().any()


def test_clamps_with_extreme_bounds(device):
    x = random_moments(40, device=device)
    assert_same(vf.hardtanh(x, -1e30, 1e30), x)
    assert_same(vf.hardtanh(x, 0.0, 1e30), vf.relu(x), rtol=1e-3, atol=1e-5)
    assert_same(vf.hardtanh(x, 0.5, 0.5), x * 0 + 0.5)
    probabilities = vf.hardsigmoid(vp.Moments(x.mean * 9, x.var)).mean
    assert ((probabilities >= 0) & (probabilities <= 1)).all()


@pytest.mark.parametrize(
    ("shape", "slopes", "channels_last"),
    [
        ((), 1, False),
        ((3, 19), 19, False),
        ((2, 5, 21), 5, False),
        ((2, 5, 3, 2), 1, True),
        ((2, 18, 3, 2), 18, True),
        ((0, 3, 2), 3, False),
    ],
)
def test_prelu_and_the_gradient_of_its_slopes(device, shape, slopes, channels_last):
    def run(mean, var, weight, *grads):
        leaves = [t.requires_grad_() for t in (mean, var, weight)]
        out = vf.prelu(vp.Moments(mean, var), weight)
        return *out, *torch.autograd.grad(tuple(out), leaves, grads)

    x, weight = random_moments(*shape, device=device), torch.randn(slopes, device=device)
    if channels_last:
        x = x.rearrange(lambda t: t.contiguous(memory_format=torch.channels_last))
    tensors = *x, weight, *random_moments(*shape, device=device)
    found = run(*tensors)
    assert_near(found, in_float64(run, *tensors), 1e-4)
    assert found[0].stride() == x.mean.stride()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_has_a_float32_variance(device, dtype):
    x = random_moments(40, dtype=dtype, device=device)
    out, expected = vf.elu(vp.Moments(x.mean.requires_grad_(), x.var)), in_float64(vf.elu, x)
    assert (out.mean.dtype, out.var.dtype) == (dtype, torch.float32)
    assert_near(out.mean, expected.mean, 2 * torch.finfo(dtype).eps)
    assert_near(out.var, expected.var, 1e-4)
    assert torch.autograd.grad(out.mean.sum() + out.var.sum(), x.mean)[0].dtype == dtype
