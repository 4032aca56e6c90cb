"""The norms, softmax and max pooling: layouts and gradients. test_functional.py samples them."""

import math

import pytest
import torch
import torch.nn.functional as F
from definition import in_float64
from truth import assert_near, assert_same, integrate, random_moments

import vpkernels as vp
from vpkernels import functional as vf
from vpkernels.functional._normalization import channel_grouping, rms_norm


def laid_out(x, channels_last):
    if not channels_last:
        return x
    return x.rearrange(lambda t: t.movedim(1, -1).contiguous().movedim(-1, 1))


def assert_as_defined(function, x, *parameters, tolerance=1e-4):
    """Values and all gradients, against the reference in float64."""

    def run(mean, var, *rest):
        leaves = [t.requires_grad_() for t in (mean, var, *rest)]
        out = function(vp.Moments(mean, var), *rest)
        generator = torch.Generator().manual_seed(0)
        grads = [torch.randn(out.shape, generator=generator).to(t) for t in out]
        return *out, *torch.autograd.grad(tuple(out), leaves, grads)

    tensors = *x, *(t.to(x.device, x.dtype) for t in parameters)
    found = run(*tensors)
    assert_near(found, in_float64(run, *tensors), tolerance)
    return found


@pytest.mark.parametrize(
    ("shape", "groups", "channels_last"),
    [
        ((3, 6), 2, False),
        ((2, 6, 19), 3, False),
        ((2, 6, 3, 2), 2, True),
        ((2, 20, 2, 3), 10, True),
        ((1, 19, 5), 19, True),
        ((1, 36, 3), 2, True),
        ((1, 2, 300), 1, False),
        ((0, 4, 3), 2, False),
    ],
)
def test_group_norm(device, shape, groups, channels_last):
    x = laid_out(random_moments(*shape, device=device), channels_last)
    weights = torch.randn(shape[1]), torch.randn(shape[1])
    found = assert_as_defined(lambda x, w, b: vf.group_norm(x, groups, w, b), x, *weights)
    assert found[0].stride()[1:] == x.mean.stride()[1:]


@pytest.mark.parametrize(
    "function",
    [
        lambda x, w: vf.layer_norm(x * w, (2, 37)),
        lambda x, w: vf.layer_norm(x, (37,), w),
        lambda x, w: rms_norm(x, (37,), w, 1e-3),
        lambda x, w: channel_grouping(x, 1, None, w[:2]).standardize(x, is_rough=True),
    ],
)
def test_other_norms(device, function):
    assert_as_defined(function, random_moments(3, 2, 37, device=device), torch.randn(37))


@pytest.mark.parametrize("name", ["layer_norm", "rms_norm"])
def test_a_small_variance_is_that_of_torchs_jacobian(device, name):
    x, weight = random_moments(9, scale=1e-8), torch.randn(9)
    jacobian = torch.autograd.functional.jacobian(
        lambda t: getattr(F, name)(t, (9,), weight.double(), eps=1e-12), x.mean.double()
    )
    ours = vf.layer_norm if name == "layer_norm" else rms_norm
    out = ours(x.rearrange(lambda t: t.to(device)), (9,), weight.to(device), eps=1e-12)
    torch.testing.assert_close(
        out.var.cpu().double(), jacobian**2 @ x.var.double(), rtol=1e-4, atol=0
    )


def test_a_long_group_far_from_zero_keeps_its_digits(device):
    """A mean of 1,000 has a rounding of 6e-5, and the sum may add as much."""
    x = 1000 + torch.randn(1, 2**15)
    out = vf.layer_norm(x.to(device), x.shape[1:])
    torch.testing.assert_close(
        out.mean.cpu().double(), F.layer_norm(x.double(), x.shape[1:]), rtol=0, atol=5e-4
    )


@pytest.mark.parametrize("function", [vf.softmax, vf.log_softmax])
@pytest.mark.parametrize(
    ("shape", "dim", "channels_last", "scale"),
    [
        ((5, 2), -1, False, 3.0),
        ((3, 37), 1, False, 1e-3),
        ((2, 3, 19), 1, False, 1.0),
        ((2, 5, 2, 3), 1, True, 6.0),
        ((4, 3), 0, False, 0.2),
        ((1, 300), -1, False, 1.0),
    ],
)
def test_softmax(device, function, shape, dim, channels_last, scale):
    x = random_moments(*shape, scale=scale, device=device)
    x = laid_out(vp.Moments(3 * x.mean, x.var), channels_last)
    assert_as_defined(lambda x: function(x, dim), x, tolerance=1e-3)


@pytest.mark.parametrize("function", [vf.softmax, vf.log_softmax])
def test_softmax_with_ties_and_a_logit_far_ahead(device, function):
    mean = torch.tensor([[2.0, 2, 0], [1, 1, 1], [120, 0, 1], [1.001, 0, -4], [0.999, 0, -4]])
    var = torch.tensor([0.5, 0.5, 900, 0.1, 0.1])[:, None].repeat(1, 3)
    assert_as_defined(function, vp.Moments(mean.to(device), var.to(device)), tolerance=1e-3)


@pytest.mark.parametrize(
    ("ours", "of_lead"), [(vf.softmax, F.sigmoid), (vf.log_softmax, F.logsigmoid)]
)
def test_two_classes_match_integration(device, ours, of_lead):
    x = random_moments(30, 2, scale=2.0)
    mean, var = integrate(of_lead, x.mean[:, 0] - x.mean[:, 1], x.var.sum(1).sqrt())
    out = ours(x.rearrange(lambda t: t.to(device)))[:, 0].rearrange(lambda t: t.cpu().double())
    torch.testing.assert_close(out.mean, mean, rtol=0, atol=2e-3)
    torch.testing.assert_close(out.std, var.sqrt(), rtol=0.01, atol=2e-3)


def test_softmax_of_masked_and_certain_logits(device):
    mean = torch.tensor([[50, 0, 0], [1e4, -1e4, 0], [1, -math.inf, 2], [1, -math.inf, -math.inf]])
    for var in (0.0, 1e-6, 100.0, 1e8):
        given = [t.to(device).requires_grad_() for t in (mean.clone(), torch.full_like(mean, var))]
        out = vf.softmax(vp.Moments(*given))
        torch.testing.assert_close(out.mean.sum(-1).cpu(), torch.ones(4))
        assert ((out.var >= 0) & (out.var <= out.mean * (1 - out.mean) + 2e-7)).all()
        assert not out.mean.cpu()[mean == -math.inf].any()
        grads = torch.autograd.grad((out.mean * out.mean + out.var).sum(), given)
        assert all(grad.isfinite().all() for grad in grads)
    certain = vf.softmax(mean.to(device))
    assert_same(certain, vp.Moments(mean.softmax(-1), torch.zeros(4, 3)), check_device=False)
    assert not certain.var.any()


@pytest.mark.parametrize(
    "function",
    [vf.softmax, vf.log_softmax, lambda x: vf.layer_norm(x, (3,)), lambda x: vf.max_pool1d(x, 3)],
)
def test_nan_or_a_negative_variance_spoils_its_group_and_no_other(device, function):
    mean, var = random_moments(4, 3, device=device)
    mean[1, 2], var[2, 0], var[3, 1] = math.nan, math.nan, -1e-3
    for result in function(vp.Moments(mean, var)):
        assert result[0].isfinite().all() and result[1:].isnan().all()


@pytest.mark.parametrize(
    ("function", "shape", "channels_last"),
    [
        (lambda x: vf.max_pool1d(x, 2), (3, 2, 101), False),
        (lambda x: vf.max_pool2d(x, 3, 2, 1), (2, 3, 7, 6), False),
        (lambda x: vf.max_pool2d(x, 3, 2, 1), (2, 19, 5, 4), True),
        (lambda x: vf.max_pool2d(x, 1), (1, 2, 3, 3), False),
        (lambda x: vf.adaptive_max_pool2d(x, 1), (3, 7, 5, 7), False),
        (lambda x: vf.adaptive_max_pool2d(x, (2, 3)), (1, 3, 5, 7), True),
        (lambda x: vf.max_pool1d(x, 2), (0, 2, 4), False),
    ],
)
def test_max_pooling(device, function, shape, channels_last):
    assert_as_defined(function, laid_out(random_moments(*shape, device=device), channels_last))


@pytest.mark.parametrize(
    "function",
    [
        lambda x, w: vf.layer_norm(x, (8,), w, w),
        lambda x, w: vf.softmax(x * w),
        lambda x, w: vf.max_pool1d(x * w, 2),
    ],
)
def test_bfloat16_has_a_float32_variance(device, function):
    """Three roundings of up to 2⁻⁸ each, in a gradient that is a difference of such terms."""
    x = random_moments(3, 8, dtype=torch.bfloat16, device=device)
    found = assert_as_defined(function, x, torch.ones(8), tolerance=0.06)
    assert [t.dtype for t in found[:4]] == [torch.bfloat16, torch.float32] * 2
