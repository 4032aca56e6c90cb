"""Variance products in bfloat16. A processor without the instruction runs an emulation of it."""

import copy

import pytest
import torch
import torch.nn.functional as F
from definition import in_float64
from truth import on, random_moments

import vpkernels as vp
from vpkernels import functional as vf
from vpkernels._ops import dispatch

# An operand errs by up to 2⁻⁸, so a variance by 0.78% and a std by 0.39%. The promise is 0.5%.
STD_ERROR = 0.005
WORST = 1 + 2**-8 - 2**-20  # bfloat16 rounds this down by almost half a step


@pytest.fixture
def each_route(device, monkeypatch):
    """Yields once for each route of the affine map, on a processor that gains from bfloat16."""
    if dispatch._choice.forced == "reference":
        pytest.skip("the reference is in full precision")
    backend = dispatch.load(dispatch._choice.forced)
    monkeypatch.setattr(backend, "gains_from_bfloat16", lambda like: True)
    vp.set_full_precision(False)

    def ranks():
        most, rank = [1], 0
        while rank < most[0]:

            def solve(problem, rank=rank):
                routes = list(backend.routes(problem).values())
                most[0] = max(most[0], len(routes))
                routes[min(rank, len(routes) - 1)](problem)

            monkeypatch.setattr(backend, "solve", solve)
            yield
            rank += 1

    return ranks()


def std_error(var, expected):
    return ((var.cpu().double() / expected).sqrt() - 1).abs().max().item()


def variances(name, rows, inputs):
    uniform = 0.1 + torch.rand(rows, inputs)
    return {
        "usual": uniform,
        "tiny": 1e-36 * uniform,
        "huge": 1e30 * uniform,
        "rows apart": uniform * torch.logspace(-34, 28, rows)[:, None],
        "one term": F.one_hot(torch.arange(rows) % inputs, inputs) * uniform,
        "rounding one way": torch.full((rows, inputs), WORST**2),
    }[name]


@pytest.mark.parametrize("rho", [0.0, 0.25, 1.0])
@pytest.mark.parametrize(
    "name", ["usual", "tiny", "huge", "rows apart", "one term", "rounding one way"]
)
def test_every_std_is_within_half_a_percent(device, each_route, name, rho):
    var, mean = variances(name, 33, 67), torch.randn(33, 67)
    weight = torch.randn(19, 67).sign() * (WORST if "way" in name else 0.5 + torch.rand(19, 67))
    v, w = var.double(), weight.double()
    expected = (1 - rho) * v @ w.T**2 + rho * (v.sqrt() @ w.T.abs()) ** 2
    for _ in each_route:
        out = vf.linear(on(device, vp.Moments(mean, var)), weight.to(device), rho=rho)
        assert std_error(out.var, expected) < STD_ERROR
        assert rho == 1 or std_error(out.var, expected) > 1e-5  # so bfloat16 did run
        # The bound of a float32 sum of n terms: n · 2⁻²⁴ · Σ |terms|.
        bound = 67 * 2**-24 * mean.abs().double() @ w.T.abs()
        assert ((out.mean.cpu() - mean.double() @ w.T).abs() <= bound).all()


def test_long_rows_lose_nothing_to_their_sums(device, each_route):
    x, weight = random_moments(32, 4099), torch.randn(3, 4099)
    options = {"rho": 0.1, "dropout": 0.2, "weight_var": weight.square() / 10}
    expected = in_float64(vf.linear, x, weight, **options).var
    options["weight_var"] = options["weight_var"].to(device)
    for _ in each_route:
        assert (
            std_error(vf.linear(on(device, x), weight.to(device), **options).var, expected) < 1e-3
        )


def test_what_is_not_finite_stays_so(device, each_route):
    x, weight = random_moments(32, 64), 1 + torch.rand(3, 64)
    x.var[0, 1], x.var[1, 2], x.var[2, 3] = torch.inf, torch.nan, -1
    for _ in each_route:
        var = vf.linear(on(device, x), weight.to(device), rho=0.1).var
        assert not var[0].isfinite().any() and var[1:3].isnan().all() and var[3:].isfinite().all()


@torch.no_grad()
def test_an_lstm(device, each_route):
    layer = vp.nn.LSTM(64, 64, rho=0.05, input_dropout=0.2, recurrent_dropout=0.2).eval()
    x = torch.randn(2, 16, 64)
    with vp.backend("reference"):
        expected = copy.deepcopy(layer).double()(x.double())[0].var
    for _ in each_route:
        assert 1e-5 < std_error(layer.to(device)(x.to(device))[0].var, expected) < STD_ERROR


@pytest.mark.parametrize("reason", ["the switch", "gradients"])
def test_full_precision(device, each_route, reason):
    x, weight = random_moments(32, 64), torch.randn(5, 64)
    expected = in_float64(vf.linear, x, weight, rho=0.1).var
    vp.set_full_precision(reason == "the switch")
    weight = weight.to(device).requires_grad_(reason == "gradients")
    assert std_error(vf.linear(on(device, x), weight, rho=0.1).var, expected) < 64 * 2**-24


def test_a_convolution(device, each_route):
    if dispatch._choice.forced != "cpu":
        pytest.skip("a GPU's convolutions are torch's")
    x, weight = (
        random_moments(3, 10, 10, 8).rearrange(lambda t: t.movedim(-1, 1)),
        torch.randn(128, 8, 3, 3),
    )
    expected = F.conv2d(x.var.double(), weight.double().square(), padding=1)
    assert 1e-5 < std_error(vf.conv2d(x, weight, padding=1).var, expected) < STD_ERROR
