"""Samples that are channels-last or in bfloat16, and how `vp.auto` decides on the latter."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from truth import Forward, assert_near, assert_same, convert

import vpkernels as vp
from vpkernels._fit import automatic, search
from vpkernels._methods.sampling import tape
from vpkernels._rules.core import layout

pytestmark = pytest.mark.host_only


@pytest.mark.parametrize(
    "end",
    [
        lambda y: y.view(len(y), -1),
        lambda y: y.as_strided((len(y), 5), (y[0].numel(), 3)),
        lambda y: F.dropout(torch.cat([y, y.relu_()], 1)),
        lambda y: F.group_norm(F.max_pool2d(y, 2), 2),
    ],
)
def test_channels_last_samples_are_the_same_samples(end, monkeypatch):
    net = Forward(lambda s, x: end(s.conv(F.dropout2d(x))), conv=nn.Conv2d(3, 4, 3))
    model, x = convert(net, method="sampling", seed=0), torch.randn(2, 3, 8, 8)
    expected, layouts, convolve = model(x), [], torch.Tensor.contiguous
    monkeypatch.setattr(layout, "_LEAST_ELEMENTS", 0)
    monkeypatch.setattr(torch.Tensor, "contiguous", lambda t: layouts.append(t) or convolve(t))
    assert_same(model(x), expected)
    assert layouts and model.engine.estimator.why_looped is None


@pytest.mark.filterwarnings("error:There is a performance drop")
@pytest.mark.parametrize("axes", [2, 3])
def test_global_pooling_of_channels_last_samples_needs_no_loop(axes, monkeypatch):
    conv, pool = getattr(nn, f"Conv{axes}d"), getattr(nn, f"AdaptiveAvgPool{axes}d")
    layers, x = nn.Sequential(nn.Dropout(), conv(3, 4, 1), pool(1)), torch.randn(2, 3, *[4] * axes)
    # A mean over the positions, after a 1 × 1 convolution, is linear in the dropout's result.
    squares = layers[1].weight.flatten(1).square()
    var = x.square().flatten(2).sum(2) @ squares.T / x[0, 0].numel() ** 2
    monkeypatch.setattr(layout, "_LEAST_ELEMENTS", 0)
    model = convert(layers, method="sampling", samples=5000, seed=0)
    found = model(x)
    assert model.engine.estimator.why_looped is None
    torch.testing.assert_close(found.var.flatten(1), var, rtol=5 * (2 / 5000) ** 0.5, atol=0)


def net(offset=0.0):
    layers = nn.Sequential(nn.Dropout(0.3), nn.Linear(16, 4))
    layers[1].bias.data += offset
    return layers


def test_bfloat16_samples_differ_by_rounding_only():
    layers, x = net(), torch.randn(8, 16)
    full, rounded = (
        convert(layers, method="sampling", seed=0, bfloat16=flag)(x) for flag in (False, True)
    )
    assert rounded.mean.dtype == torch.float32 and not torch.equal(rounded.mean, full.mean)
    assert_near(rounded, full, 2**-7)


@pytest.mark.parametrize(
    ("offset", "seconds", "is_taken"), [(0, 0.3, True), (0, 2, False), (300, 0.3, False)]
)
def test_auto_takes_bfloat16_where_it_is_faster_and_close(offset, seconds, is_taken, monkeypatch):
    def clock(options, call):
        return seconds if options is not None and options.bfloat16 else 1.0

    monkeypatch.setattr(automatic, "wall_clock", clock)
    monkeypatch.setattr(search, "multiplies_bfloat16", lambda device: True)
    batches = torch.randn(320, 16).split(64)
    model = vp.auto(net(offset), batches, methods=["sampling"], seed=0, progress=False)
    assert model.report.chosen.name.endswith("bfloat16") == is_taken
    assert ("rounding adds" in str(model.report)) == (offset > 0)
    assert all(candidate.name.startswith("sampling") for candidate in model.report.candidates)


def test_auto_without_sampling_says_when_nothing_is_close():
    layers = Forward(lambda s, x: s.net(x).sin(), net=net())
    with pytest.raises(ValueError, match=r"no candidate.*forward: refused.*Allow the sampling"):
        vp.auto(layers, torch.randn(320, 16).split(64), methods="forward", progress=False)
    with pytest.raises(ValueError, match="method must be one of"):
        vp.auto(layers, [], methods=["fast"])


@torch.no_grad()
def test_one_image_stays_channels_last_from_one_convolution_to_the_next(monkeypatch):
    """A batch of one has an ambiguous stride, by which torch copied it before each of them."""
    monkeypatch.setitem(tape._CHUNK_BYTES, "cpu", 1)
    layers = nn.Conv2d(8, 8, 1), nn.BatchNorm2d(8), nn.ReLU(), nn.Conv2d(8, 8, 1)
    model = convert(nn.Sequential(nn.Dropout(0.2), *layers), method="sampling", samples=8)
    model(x := torch.randn(1, 8, 128, 128))
    with torch.profiler.profile() as profile:
        model(x)
    copies = [event for event in profile.events() if event.name == "aten::contiguous"]
    assert sum("convolution" in getattr(e.cpu_parent, "name", "") for e in copies) < 7
