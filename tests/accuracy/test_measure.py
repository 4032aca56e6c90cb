"""The measure of error, on the targets of a fit, whose samples are not independent."""

import pytest
import torch
from torch import nn

import vpkernels as vp
from vpkernels._accuracy import evidence_from, pooled, worst
from vpkernels._fit.sampled_reference import ReferenceSampler

pytestmark = pytest.mark.host_only


@pytest.mark.parametrize("last", [nn.Identity(), nn.Tanh()], ids=["by formula", "drawn"])
@torch.no_grad()
def test_a_few_stratified_samples_hide_no_error(last):
    """Over 64,000 values a mean variance has a standard error below 0.5%. The inputs are so small
    that tanh changes nothing."""
    layer, x = nn.Linear(64, 32, bias=False), 1e-3 * torch.randn(2000, 64)
    exact = vp.Moments(layer(x), x.square() @ layer.weight.square().T)
    reference = ReferenceSampler(nn.Sequential(nn.Dropout(0.5), layer, last), seed=0)
    (halves,) = reference.halves(((x,), {}), 12, is_stratified=True)
    assert (pooled(halves).var / exact.var).mean() == pytest.approx(1, abs=0.02)
    shifted = vp.Moments(exact.mean + 0.2 * exact.std, exact.var)
    assert worst([[evidence_from(shifted, halves)]]).mean_error == pytest.approx(0.2, abs=0.04)
