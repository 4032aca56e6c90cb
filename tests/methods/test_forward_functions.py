"""The forward method takes a function of one value whole, and fuses a map with what follows it."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from truth import Forward, assert_near, assert_same, convert, integrate, random_moments

import vpkernels as vp
from vpkernels._backends.native import CpuBackend


def in_place_swish(h):
    h = h.clone()
    h *= h.sigmoid()
    return h


FUNCTIONS = {
    "GPT-2's GELU": lambda h: (
        0.5 * h * (1.0 + torch.tanh(math.sqrt(2 / math.pi) * (h + 0.044715 * torch.pow(h, 3.0))))
    ),
    "GELU by erf": lambda h: h * 0.5 * (1 + torch.erf(h / torch.tensor(2.0).sqrt())),
    "swish": lambda h: h * torch.sigmoid(h),
    "swish in place": in_place_swish,
    "mish": lambda h: h * F.softplus(h).tanh(),
    "a gate": lambda h: h.tanh() * (1 - h.sigmoid()) + h,
    "cancelling": lambda h: h - 0.9 * h.clone(),
}


@pytest.mark.parametrize("name", FUNCTIONS)
@pytest.mark.parametrize("is_compiled", [False, True])
def test_a_function_of_one_value_has_its_integrals_moments(name, is_compiled):
    function, x = FUNCTIONS[name], random_moments(6, 5)
    model = convert(Forward(lambda _, h: function(h)))
    model = torch.compile(model, fullgraph=True, backend="eager") if is_compiled else model
    # Twelve Hermite nodes integrate these analytic functions to three digits at stds up to 1.
    assert_near(model(x), integrate(function, x.mean, x.std), 3e-3)


@pytest.mark.parametrize("write", [lambda h: h[:, :2].zero_(), lambda h: h.t_(), torch.Tensor.neg_])
def test_a_value_that_is_written_to_is_no_longer_the_same_function(write):
    def forward(_, x):
        h = x * 1
        kept = h * 1
        write(h)
        return h + kept

    x = random_moments(4, 4)
    torch.testing.assert_close(convert(Forward(forward))(x).mean, forward(None, x.mean))


def test_a_learned_slope_has_a_gradient():
    net = Forward(
        lambda s, h: h * (s.beta * h).sigmoid(), beta=nn.Parameter(torch.ones(3).double())
    )
    model, x = convert(net), random_moments(2, 3, dtype=torch.float64)
    assert torch.autograd.gradcheck(lambda beta: tuple(model(x)), (net.beta,))


def test_a_state_from_before_format_3_keeps_its_independent_factors():
    model, x = convert(Forward(lambda _, h: h - 0.9 * h.clone())), random_moments(3)
    old = {"format_version": torch.tensor(2), "default": torch.tensor(0.0)}
    model.rho.load_state_dict(old)
    model.load_state_dict(model.state_dict())
    torch.testing.assert_close(model(x).var, 1.81 * x.var)


@pytest.fixture
def kernels(monkeypatch):
    """The names of the problems that the CPU's kernels are given."""
    seen, solve = [], CpuBackend.solve

    def noted(self, problem):
        seen.append(type(problem).__name__)
        solve(self, problem)

    monkeypatch.setattr(CpuBackend, "solve", noted)
    return seen


@pytest.mark.host_only
@torch.no_grad()
def test_any_model_is_fused_and_a_result_that_is_read_twice_is_computed_once(kernels):
    fc, x = nn.Linear(4, 4), random_moments(2, 4)
    linear = vp.functional.linear(x, fc.weight, fc.bias)
    fused = convert(Forward(lambda s, x: s.fc(x).tanh(), fc=fc))
    twice = convert(Forward(lambda s, x: ((h := s.fc(x)).relu(), h), fc=fc))
    assert_same(fused(x), vp.functional.tanh(linear))
    assert_same(twice(x)[1], linear)
    kernels.clear()
    fused(x), twice(x)
    assert kernels == ["AffineProblem", "AffineProblem", "ActivationProblem"]


def test_a_map_that_waits_keeps_the_modes_and_the_input_that_it_had():
    def forward(s, x):
        h = x * 1
        with torch.no_grad():
            y = s.fc(h)
        h.zero_()
        return y.relu()

    net, x = Forward(forward, fc=nn.Linear(4, 4)), random_moments(2, 4)
    out = convert(net)(x)
    assert not out.mean.requires_grad
    assert_same(out, vp.functional.linear(x, net.fc.weight, net.fc.bias, activation="relu"))


@torch.no_grad()
def test_a_batch_norm_joins_the_convolution_before_it(monkeypatch):
    conv, norm, x = nn.Conv2d(2, 3, 3, 2, 1), nn.BatchNorm2d(3).eval(), random_moments(2, 2, 7, 7)
    norm.running_mean.normal_(), norm.running_var.uniform_(0.5, 2), norm.weight.normal_()
    unfused = vp.functional.conv2d(x, conv.weight, conv.bias, 2, 1, rho=0.1)
    expected = vp.functional.batch_norm(unfused, *list(norm.buffers())[:2], *norm.parameters())
    model = convert(Forward(lambda s, x: s.norm(s.conv(x)), conv=conv, norm=norm), rho=0.1)
    model(x)
    with torch.profiler.profile() as profile:
        assert_near(model(x), expected, 1e-5)
    assert not any("batch_norm" in event.name for event in profile.events())
