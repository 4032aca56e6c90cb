"""Models that are called by another method than `forward`, and posteriors from laplace-torch."""

import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from truth import EVERY_WAY, Forward, assert_as_sampled, assert_moments, assert_same, estimate

import vpkernels as vp


class Predicts(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(16, 16, bias=False)
        nn.init.eye_(self.fc.weight)

    def forward(self, x):
        return self.fc(F.dropout(x, 0.5, self.training))

    @torch.no_grad()
    def predict(self, features, scale=3):
        return scale * self(features)


@pytest.mark.parametrize("way", EVERY_WAY)
def test_a_method_is_the_entry_point(way):
    assert_moments(estimate(way, Predicts().eval().predict, torch.ones(2, 16)), 3, 9, way)


def test_the_entry_point_is_searched_stored_and_exported():
    net, x = Predicts(), torch.randn(200, 16)
    model, fresh = vp.auto(net.predict, x.split(40), progress=False), vp.convert(net)
    fresh.load_state_dict(model.state_dict())
    shapes = {"features": {0: torch.export.Dim.DYNAMIC}}
    program = torch.export.export(model, (x[:8],), dynamic_shapes=shapes).module()
    for other in (model, fresh, pickle.loads(pickle.dumps(model)), program):
        assert_same(other(x), vp.Moments(3 * x, 9 * x**2))
    with pytest.raises(TypeError, match="a method of one"):
        vp.convert(lambda x: net.predict(x))


def laplace_posterior(net, subset):
    laplace = pytest.importorskip("laplace")
    x = torch.randn(4000, 3)
    posterior = laplace.Laplace(
        copy.deepcopy(net), "regression", subset, "diag", sigma_noise=0.1, prior_precision=1e4
    )
    posterior.fit(DataLoader(TensorDataset(x, net(x).detach()), 1000))
    return posterior


@pytest.mark.host_only
@pytest.mark.parametrize("subset", ["all", "last_layer", "unfrozen"])
def test_a_flat_posterior_gives_laplaces_linearised_predictive(subset):
    net = nn.Sequential(nn.Linear(3, 8), nn.Tanh(), nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 2))
    net[2].requires_grad_(subset != "unfrozen")
    posterior, x = laplace_posterior(net, subset.replace("unfrozen", "all")), torch.randn(10, 3)
    mean, covariance = posterior(x, pred_type="glm")
    method = "forward" if subset == "last_layer" else "adjoint"
    model = vp.convert(net, method=method, weight_var=posterior.posterior_variance, approx="taylor")
    # Products of two variances, each below 10⁻⁴, are all that the linearisation leaves out.
    assert_same(model(x), vp.Moments(mean, covariance.diagonal(0, 1, 2)), rtol=2e-3, atol=1e-7)


def test_a_parameter_without_a_rule_sends_the_default_model_to_sampling():
    net, x = nn.Sequential(nn.LayerNorm(8)), torch.randn(50, 8)
    model = vp.convert(net, weight_var=torch.tensor([0.04] * 8 + [0.01] * 8), samples=2000)
    truth = vp.Moments(net(x), 0.04 * net(x) ** 2 + 0.01)
    assert_as_sampled(model(x), truth, 0.04)
    assert model.method == "sampling" and "LayerNorm" in model.report.refusal


def test_a_flat_posterior_of_another_or_an_unclear_size_is_refused():
    net = Forward(lambda s, x: s.a(s.b(x)), a=nn.Linear(2, 2), b=nn.Linear(2, 2))
    for size in (5, 6):
        with pytest.raises(ValueError, match="each of the 12 parameters"):
            vp.convert(net, weight_var=torch.ones(size))
