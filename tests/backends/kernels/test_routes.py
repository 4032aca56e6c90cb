"""Every route of a backend, also at sizes where it is not the first choice."""

import copy

import pytest
import torch
from definition import in_float64
from truth import assert_near, random_moments

import vpkernels as vp
from vpkernels import functional as vf
from vpkernels._backends import problems
from vpkernels._backends.plain import PlainBackend
from vpkernels._backends.trials import Trial
from vpkernels._ops import affine_backward as backward
from vpkernels._ops import dispatch, linear, recurrent
from vpkernels.functional._channels import Step, Terms

# Half: three operands rounded by up to 2⁻⁸ each, in a gradient that passes through two such maps.
DTYPES = [(torch.float32, 3e-4), (torch.bfloat16, 0.06), (torch.float16, 0.06)]


@pytest.fixture
def each_route(device, monkeypatch):
    """Yields once for each rank of route, and then for plain torch, while that one is taken."""
    name = dispatch._choice.forced
    if name == "reference":
        pytest.skip("the reference has no routes")
    backend, most = dispatch.load(name), [1]

    def ranks():
        rank = 0
        while rank < most[0]:

            def solve(problem, rank=rank):
                routes = list(backend.routes(problem).values())
                most[0] = max(most[0], len(routes))
                routes[min(rank, len(routes) - 1)](problem)

            monkeypatch.setattr(backend, "solve", solve)
            yield
            rank += 1
        monkeypatch.setitem(dispatch.loaded, name, PlainBackend())
        yield

    return ranks()


def on(device, dtype, x):
    return vp.Moments(x.mean.to(device, dtype), x.var.to(device))


@pytest.mark.parametrize(("dtype", "tolerance"), DTYPES)
@pytest.mark.parametrize(
    ("rows", "inputs", "rho", "dropout", "certain", "gaussian"),
    [
        (1, 272, 0.1, 0.2, False, False),
        (3, 259, 0.0, 0.0, False, True),
        (5, 24, 0.1, 0.0, True, True),
        (18, 70, 0.3, 0.1, True, False),
        (2, 8, 0.1, 0.0, True, False),
        (2, 0, 0.1, 0.1, False, False),
    ],
)
def test_affine_map_and_its_gradients(
    device, each_route, dtype, tolerance, rows, inputs, rho, dropout, certain, gaussian
):
    def run(mean, var, weight, bias, *noise):
        leaves = [t.requires_grad_() for t in (mean, weight, bias, *noise, *[var] * (not certain))]
        options = dict(zip(("weight_var", "bias_var"), noise, strict=False))
        x = mean if certain else vp.Moments(mean, var)
        out = vf.linear(x, weight, bias, rho=rho, dropout=dropout, activation="tanh", **options)
        return *out, *torch.autograd.grad(out.mean.sum() + out.var.sum(), leaves)

    weights = torch.randn(19, inputs) / (1 + inputs) ** 0.5, torch.randn(19)
    noise = [0.1 * t.square().to(device) for t in weights] if gaussian else []
    x = on(device, dtype, random_moments(rows, inputs))
    tensors = *x, *(t.to(device, dtype) for t in weights), *noise
    expected = in_float64(run, *tensors)
    for _ in each_route:
        assert_near(run(*tensors), expected, tolerance)


@pytest.mark.parametrize(("dtype", "tolerance"), DTYPES[:2])
@pytest.mark.parametrize("kind", [vp.nn.LSTM, vp.nn.GRU])
def test_packed_layer_and_its_gradients(device, each_route, kind, dtype, tolerance):
    noise = {"rho": 0.05, "input_dropout": 0.2, "recurrent_dropout": 0.1}
    layer = kind(4, 5, bidirectional=True, **noise).eval().to(dtype)

    def run(layer, x, h):
        leaves = [t.requires_grad_() for t in (*x, *h, *layer.parameters())]
        packed = vf.pack_padded_sequence(x, [3, 2, 1])
        out, last = layer(packed, (h, h * 2) if kind is vp.nn.LSTM else h)
        results = out.data, last[1] if kind is vp.nn.LSTM else last
        return *results, *torch.autograd.grad(sum((y.mean + y.var).sum() for y in results), leaves)

    inputs = [on(device, dtype, random_moments(*shape)) for shape in ((3, 3, 4), (2, 3, 5))]
    expected = in_float64(run, copy.deepcopy(layer).double(), *inputs)
    for _ in each_route:
        assert_near(run(layer.to(device), *inputs), expected, tolerance)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_race_finds_every_route_right_also_with_a_stored_rho(device, dtype, monkeypatch):
    name, seen = dispatch._choice.forced, {}
    if name == "reference":
        pytest.skip("the reference has no routes")
    backend = dispatch.load(name)
    if name != "cpu":
        for module in (linear, recurrent, backward):
            monkeypatch.setattr(module, "kernel_rho", lambda rho, like: rho.to(device).float())
    with monkeypatch.context() as patch:
        patch.setattr(backend, "solve", lambda p: seen.setdefault(type(p), p), raising=False)
        x = on(device, dtype, random_moments(3, 8))
        cell = vp.nn.LSTMCell(8, 4, rho=0.1, input_dropout=0.1, device=device, dtype=dtype).eval()
        out = vf.linear(x, cell.weight_ih, rho=0.1, activation="relu")
        (out.var.sum() + cell(x)[0].var.sum()).backward()
        vf.max_pool1d(x, 3, 2, 1)
    assert len(seen) == 6
    assert (seen[problems.StepsProblem].stored_rho is None) == (name == "cpu")
    for problem in seen.values():
        trial = Trial(problem)
        for route in backend.routes(problem).values():
            trial.check(route)


@pytest.mark.parametrize("shape", [(3, 19), (2, 5, 37), (2, 18, 3, 4), (0, 3, 2)])
@pytest.mark.parametrize("channels_last", [False, True])
def test_a_calibrations_terms(device, shape, channels_last):
    def layout(t):
        return t.movedim(1, -1).contiguous().movedim(-1, 1) if channels_last else t

    x = random_moments(*shape, device=device).rearrange(layout)
    y = random_moments(shape[0], 21, *shape[2:], device=device).rearrange(layout)
    terms = Terms(torch.rand(21), torch.randn(8, shape[1]), torch.rand(21, 8))
    gain, directions, spread = (t.double() for t in terms[:3])
    std, var = (t.cpu().double().movedim(1, -1) for t in (x.std, y.var))
    expected = gain * var + (std @ directions.T).square() @ spread.T
    out = terms.moved(lambda t: t.to(device)).applied_to(Step(y, 1 - len(shape), x))
    assert_near(out.var.movedim(1, -1), expected, 1e-5)


@pytest.mark.parametrize(("rows", "inputs", "outputs"), [(25, 7, 67), (61, 18, 33)])
@pytest.mark.parametrize(("rho", "certain"), [(0.0, True), (0.0, False), (0.2, False)])
def test_many_rows_on_a_small_weight(device, rows, inputs, outputs, rho, certain):
    x, weight, bias = (
        random_moments(rows, inputs),
        torch.randn(outputs, inputs),
        torch.randn(outputs),
    )
    var = x.var * (not certain)
    expected = (1 - rho) * var @ weight.T**2 + rho * (var.sqrt() @ weight.T.abs()) ** 2
    given = x.mean.to(device) if certain else on(device, torch.float32, x)
    out = vf.linear(given, weight.to(device), bias.to(device), rho=rho)
    assert_near(out, (x.mean @ weight.T + bias, expected), 1e-4)
