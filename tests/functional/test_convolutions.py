"""Convolutional models: their memory layout, and vendors' rounding."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from truth import Forward, assert_near, convert, random_moments

import vpkernels as vp
from vpkernels import functional as vf
from vpkernels._methods.forward import method

pytestmark = pytest.mark.host_only


def blank_background():
    var = torch.zeros(16, 16, 28, 28)
    var[..., 11:17, 11:17] = 10 * torch.rand(16, 16, 6, 6)
    return vp.Moments(torch.randn_like(var), var)


@torch.no_grad()
def test_no_variance_is_negative_without_onednn(monkeypatch):
    """torch then takes NNPACK's Winograd algorithm, where the processor has it."""
    x, weight = blank_background(), torch.randn(16, 16, 3, 3)
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)
    out = vf.relu(vf.conv2d(x, weight, padding=1))
    assert (out.var >= 0).all() and out.mean.isfinite().all()


@pytest.mark.parametrize("records", [False, True])
def test_a_vendors_rounding_is_clamped_but_a_negative_input_is_not(records):
    class RoundsDown(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            result = func(*args, **kwargs or {})
            return result - 1e-6 if func is F.conv2d else result

    x, weight = blank_background(), torch.randn(4, 16, 3, 3, requires_grad=records)
    with RoundsDown():
        assert vf.conv2d(x, weight).var.min() == 0
    x.var[0, 0, 0, 0] = -1
    assert vf.conv2d(x, weight).var[0, :, 0, 0].isnan().all()


def unet(s, x):
    skip = s.first(x)
    y = s.norm(s.down(F.max_pool2d(s.drop(skip), 2))).relu()
    y = s.group(s.grow(y) + F.interpolate(y, scale_factor=2, mode="bilinear"))
    return s.head(torch.cat([y, skip], 1))


def written_through_a_view(s, x):
    y = s.down(s.drop(s.first(x))).relu() * 2
    y.view(len(y), -1)[:, ::3] = 0
    y.contiguous().mul_(3)
    copy = y.contiguous(memory_format=torch.channels_last)
    copy.flatten(1).zero_()  # which cannot be a view
    return y.flatten(2), copy


def network(forward):
    layers = {name: nn.Conv2d(8, 8, 3, padding=1) for name in ("first", "down")}
    layers |= {"grow": nn.ConvTranspose2d(8, 8, 2, 2), "head": nn.Conv2d(16, 3, 1)}
    layers |= {"norm": nn.BatchNorm2d(8), "group": nn.GroupNorm(2, 8), "drop": nn.Dropout(0.2)}
    return Forward(forward, **layers).eval()


@torch.no_grad()
def test_every_convolution_of_a_unet_gets_channels_last_moments(monkeypatch):
    model, x, strides = convert(network(unet), rho=0.0), torch.randn(4, 8, 96, 96), []
    monkeypatch.setattr(method, "channels_last", spying(method.channels_last, strides))
    model(x)
    assert [stride == 1 for stride in strides[-3:]] == [False, True, True]


def spying(convert, strides):
    def spy(x):
        strides.append(x.mean.stride(1))
        return convert(x)

    return spy


@pytest.mark.parametrize("forward", [unet, written_through_a_view])
def test_the_model_and_its_caller_see_torchs_layout(forward, monkeypatch):
    net, x = network(forward), torch.randn(4, 8, 96, 96)
    out = convert(net, rho=0.1)(x)
    monkeypatch.setattr(method, "gains_from_channels_last", lambda x, weight: False)
    assert_near(out, convert(net, rho=0.1)(x), 1e-4)
    assert (out if forward is unet else out[0]).mean.is_contiguous()


def test_group_norm_of_a_channels_last_input():
    x = random_moments(2, 6, 4, 5)
    out = vf.group_norm(x.rearrange(lambda t: t.to(memory_format=torch.channels_last)), 3)
    assert_near(out, vf.group_norm(x, 3), 1e-5)
    assert out.mean.stride(1) == out.var.stride(1) == 1
