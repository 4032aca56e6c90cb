"""The kernels that take channels-last tensors as they are."""

import pytest
import torch
import torch.nn.functional as F
from definition import in_float64
from truth import assert_near, on, random_moments

from vpkernels import functional as vf
from vpkernels._ops import dispatch


def channels_last(t):
    return t.movedim(1, -1).contiguous().movedim(-1, 1)


@pytest.mark.parametrize("shape", [(2, 19, 7), (2, 5, 6, 7), (1, 3, 4, 3, 5)])
def test_max_pooling_and_activations_keep_the_layout(device, shape):
    x, pool = random_moments(*shape), getattr(vf, f"max_pool{len(shape) - 2}d")
    out = vf.relu(pool(on(device, x).rearrange(channels_last), 3, 2, 1))
    assert_near(out, in_float64(lambda x: vf.relu(pool(x, 3, 2, 1)), x), 1e-4)
    assert out.var.stride(1) == 1 or dispatch._choice.forced == "reference"


@pytest.mark.parametrize("rho", [0.0, 0.3])
@pytest.mark.parametrize(
    ("shape", "kernel", "options"),
    [
        ((2, 5, 9), (3,), {"padding": 2, "dilation": 2}),
        ((1, 19, 5, 6), (3, 2), {"padding": (1, 0), "stride": (2, 1)}),
        ((2, 3, 3, 4), (1, 1), {"padding": 1}),
        ((1, 130, 3, 3, 2), (3, 3, 1), {"padding": 1}),
    ],
)
def test_a_convolution_of_few_positions(device, shape, kernel, options, rho):
    name = f"conv{len(kernel)}d"
    x, weight, bias = random_moments(*shape), torch.randn(37, shape[1], *kernel), torch.randn(37)
    m, v, w, twin = x.mean.double(), x.var.double(), weight.double(), getattr(F, name)
    spread = twin(v.sqrt(), w.abs(), **options)
    var = (1 - rho) * twin(v, w.square(), **options) + rho * spread.square()
    given = on(device, x).rearrange(channels_last), weight.to(device), bias.to(device)
    out = getattr(vf, name)(*given, **options, rho=rho)
    assert_near(out, (twin(m, w, bias.double(), **options), var), 1e-3)
