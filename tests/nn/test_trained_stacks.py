"""Trained models of layers, against a plain loop on rows that they were not calibrated on."""

import pytest
import stacks
import torch
from truth import assert_near, mc_dropout, std_error

import vpkernels as vp

pytestmark = pytest.mark.host_only
WIDTHS = {"residual MLP": 48, "ResNet": 12, "MobileNet block": 8, "LSTM forecaster": 16}


@pytest.mark.parametrize("name", stacks.STACKS)
def test_it_is_refused_then_close_after_one_calibration_and_compiles(name, monkeypatch):
    monkeypatch.setattr("vpkernels._fit.fit_channels._STEPS", 150)
    net, batches, x = stacks.trained(name, steps=100, width=WIDTHS[name])
    with pytest.raises(vp.Refusal, match="its ρ is not stated"):
        net(x)
    vp.calibrate(net, batches[:10], samples=50, seed=0, progress=False)
    with torch.no_grad():
        out, truth = net(x[:32]), mc_dropout(net, x[:32], samples=300)
        compiled = torch.compile(net, fullgraph=True, backend="aot_eager")
        assert_near(compiled(x[:32]), out, 1e-3)
    assert std_error(out, truth) < 0.3
    assert ((out.mean - truth.mean).square() / truth.var).mean().sqrt() < 0.3
