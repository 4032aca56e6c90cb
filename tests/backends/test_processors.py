"""The CPU's routes on processors other than this one."""

import types

import pytest
import torch
from definition import in_float64
from truth import assert_near, random_moments

import vpkernels as vp
from vpkernels import functional as vf
from vpkernels._backends import native, processor
from vpkernels._backends.processor import Bfloat16, Maker, Processor
from vpkernels._ops import dispatch

pytestmark = pytest.mark.host_only
WORST = 1 + 2**-8 - 2**-20  # bfloat16 rounds this down by almost half a step


@pytest.fixture
def pretend(monkeypatch):
    """Takes the routes of another processor. Gives the names of our kernels that then run."""

    def pretend(*traits):
        names, kernels = [], native.extension.instruction_sets["portable"]

        class Noting:
            def __getattr__(self, name):
                return lambda *args: names.append(name) or getattr(kernels, name)(*args)

        monkeypatch.setitem(dispatch.loaded, "cpu", native.CpuBackend(Noting(), Processor(*traits)))
        return names

    return pretend


@pytest.mark.parametrize(
    ("sets", "maker", "has_amx", "expected"),
    [
        ("portable", "", False, (Maker.UNTUNED, Bfloat16.NONE)),
        ("portable", "amd", False, (Maker.UNTUNED, Bfloat16.NONE)),
        ("portable avx2", "", False, (Maker.UNTUNED, Bfloat16.NONE)),
        ("portable avx2 avx512_bfloat16", "amd", False, (Maker.AMD, Bfloat16.OURS)),
        ("portable avx2 avx512_bfloat16", "intel", False, (Maker.INTEL, Bfloat16.NONE)),
        ("portable avx2 avx512_bfloat16", "intel", True, (Maker.INTEL, Bfloat16.TORCHS)),
    ],
)
def test_a_processor_is_known_by_its_maker(sets, maker, has_amx, expected, monkeypatch):
    monkeypatch.setattr(processor, "has_amx", lambda: has_amx)
    makers = {"is_amd": maker == "amd", "is_intel": maker == "intel"}
    extension = types.SimpleNamespace(instruction_sets=sets.split(), **makers)
    assert processor.this_processor(extension) == expected


@torch.no_grad()
def test_an_untuned_processor_leaves_large_products_to_torch(pretend):
    weight, images = torch.randn(512, 128) / 12, random_moments(1, 4, 4, 128)
    few, many, images = random_moments(8, 128), random_moments(96, 128), images.movedim(-1, 1)
    calls = [
        (lambda x, w: vf.linear(x, w, rho=0.1), few, weight),
        (lambda x, w: vf.linear(x, w, rho=0.1), many, weight),
        (lambda x, w: vf.conv2d(x, w[..., None, None]), images, weight),
        (lambda x, w: vf.lstm_cell(x, (x, x), w, w)[0], many, weight),
    ]
    kernels = pretend(Maker.UNTUNED)
    for function, *arguments in calls:
        assert_near(function(*arguments), in_float64(function, *arguments), 1e-4)
    assert set(kernels) == {"activation"}


@pytest.mark.parametrize("rho", [0.0, 0.25, 1.0])
@pytest.mark.parametrize("kind", ["usual", "rows apart", "one term", "rounding one way"])
@torch.no_grad()
def test_amx_takes_torchs_bfloat16_products_and_keeps_a_std_within_half_a_percent(
    pretend, kind, rho
):
    """Two operands of a variance err by up to 2⁻⁸ each, or one of a std."""
    var, weight = 0.1 + torch.rand(33, 257), torch.randn(19, 257)
    if kind == "rounding one way":
        var, weight = torch.full_like(var, WORST**2), weight.sign() * WORST
    var *= torch.logspace(-34, 28, 33)[:, None] if kind == "rows apart" else 1
    var *= torch.eye(33, 257) if kind == "one term" else 1
    kernels, x = pretend(Maker.INTEL, Bfloat16.TORCHS), vp.Moments(torch.randn(33, 257), var)
    vp.set_full_precision(False)
    out, v, w = vf.linear(x, weight, rho=rho), var.double(), weight.double()
    expected = (1 - rho) * v @ w.T**2 + rho * (v.sqrt() @ w.T.abs()) ** 2
    assert 1e-5 < ((out.var / expected).sqrt() - 1).abs().max() < 0.005 and not kernels
    assert_near(out.mean, x.mean.double() @ w.T, 1e-5)


@torch.no_grad()
def test_amx_keeps_what_is_not_finite_and_a_certain_row(pretend):
    pretend(Maker.INTEL, Bfloat16.TORCHS)
    vp.set_full_precision(False)
    x, weight = random_moments(32, 256), 1 + torch.rand(3, 256)
    x.var[0, 1], x.var[1, 2], x.var[2, 3], x.var[3] = torch.inf, torch.nan, -1, 0
    var = vf.linear(x, weight, rho=0.1).var
    assert not var[:3].isfinite().any() and not var[3].any() and var[4:].isfinite().all()
