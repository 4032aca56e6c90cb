"""Small programs with exact answers. d is Dropout(0.5), whose variance on ones is 1."""

import copy
import sys

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torchvision.ops import stochastic_depth
from truth import Forward, assert_as_sampled, convert, mc_dropout

import vpkernels as vp

METHODS = ["forward", "adjoint", "sampling"]


def d(x):
    return F.dropout(x, 0.5)


def converted(function, method, **members):
    return convert(Forward(function, **members), method=method, samples=4000, seed=0)


def assert_variance(out, expected, method="adjoint"):
    """4,000 samples have a variance within 2.2% (1 σ) if they are Gaussian."""
    rtol = 0.1 if method == "sampling" else 0.02 if out.mean.element_size() == 2 else 1e-4
    expected = torch.as_tensor(expected, dtype=out.var.dtype).expand_as(out.var)
    torch.testing.assert_close(out.var, expected, rtol=rtol, atol=0)


def steps(*functions):
    """Applies each to h = d(x) for its effect, and returns h."""

    def forward(_, x):
        h = d(x)
        for function in functions:
            function(h)
        return h

    return forward


def after_unsqueeze(_, x):
    h = d(x)
    view = h[:]
    view.unsqueeze_(0).mul_(3)
    return h


def through_a_plain_view(_, x):
    buffer = torch.zeros(2, *x.shape)
    first = buffer[0]
    buffer.view(2, -1)[:1].copy_(d(x).flatten())
    return first * 2 + buffer[1]


def twice_to_one_place(_, x):
    buffer = torch.zeros(1, 2)
    buffer[[0, 0]] = d(x[:2])
    return buffer


def weight_changed_after_use(_, x):
    weight = torch.eye(2)
    out = F.linear(d(x), weight)
    weight.data.mul_(3)
    return out


class Reversal(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x)
    backward = staticmethod(lambda ctx, grad: -0.1 * grad)


def zeroed_by_a_mask(_, x):
    x = 2 * x
    x[torch.rand_like(x) < 0.5] = 0
    return x


PROGRAMS = [
    (steps(lambda h: h.data.mul_(3)), 9),
    (steps(lambda h: h.detach().zero_()), 0),
    (steps(lambda h: (h**1).mul_(3), lambda h: h.clone().mul_(3)), 1),
    (steps(lambda h: h.T.unbind()[0].mul_(3)), [9, 1]),
    (steps(lambda h: h.requires_grad and h.register_hook(lambda g: 0.1 * g)), 1),
    (after_unsqueeze, 9),
    (through_a_plain_view, 4),
    (twice_to_one_place, 1),
    (weight_changed_after_use, 1),
    (zeroed_by_a_mask, 1),
    (lambda _, x: (lambda h: (h.view(-1).mul_(3), h)[1])(d(x.repeat(1, 2)[:, :2])), 9),
    (lambda _, x: x.new_tensor(d(x)), 1),
    (lambda _, x: torch.Tensor(d(x)), 1),
    (lambda _, x: copy.deepcopy(d(x)), 1),
    (lambda _, x: Reversal.apply(d(x)), 1),
    (lambda _, x: F.embedding(torch.tensor([0, 1]), d(x), padding_idx=0), 1),
    (lambda _, x: torch.zeros(1, 2).index_copy(0, torch.tensor([0, 0]), d(x[:2])), 1),
    (lambda _, x: x.masked_fill(torch.empty_like(x).bernoulli_(0.2).bool(), 0) / 0.8, 0.25),
    (lambda _, x: x * (torch.rand_like(x) > 0.2).float() / 0.8, 0.25),
    (lambda _, x: x * torch.empty(x.shape, dtype=torch.bool).bernoulli_(0.8) / 0.8, 0.25),
    (lambda _, x: torch.where(~(torch.rand(3, 1) >= 0.5), 2 * d(x), 0.0), 3),
    (lambda _, x: d(d(x[:, :1]).cumsum(1)), 3),
    (lambda _, x: d(x).cumsum(1), [1, 2]),
    (lambda _, x: torch.zeros(1, 2).scatter_add_(0, torch.zeros(3, 2).long(), d(x)), 3),
    (lambda _, x: torch.zeros(1, 2).index_add(0, torch.zeros(3).long(), d(x), alpha=2), 12),
    (lambda _, x: torch.broadcast_tensors(d(x[:1]), x)[0], 1),
    (lambda _, x: torch.sparse.mm(torch.tensor([[1.0, -2, 0]]).to_sparse(), d(x)), 5),
    (lambda _, x: torch.tensor([[1.0, -2, 0]]).to_sparse() @ d(x), 5),
    (lambda _, x: d(x) if isinstance(d(x), torch.Tensor) else x, 1),
]


@pytest.mark.filterwarnings("ignore:To copy construct")
@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize(("program", "variance"), PROGRAMS, ids=range(len(PROGRAMS)))
@pytest.mark.filterwarnings("ignore:with its noise off")
def test_exact_variance(program, variance, method):
    assert_variance(converted(program, method)(torch.ones(3, 2)), variance, method)


@pytest.mark.parametrize("method", METHODS)
def test_an_unsigned_operand_and_an_input_that_is_passed_twice(method):
    t = torch.ones(2, dtype=torch.uint8)
    assert converted(lambda _, x: d(x) - t, method)(torch.ones(2)).mean.abs().max() < 0.1
    x = vp.Moments(torch.ones(2), torch.ones(2))
    assert_variance(converted(lambda _, a, b: a + b, method)(x, x), 4, method)
    assert (x - t).mean.tolist() == [0, 0]


@pytest.mark.parametrize("method", METHODS[:2])
@pytest.mark.parametrize(
    "op",
    [
        lambda h: F.glu(h),
        lambda h: h.rsqrt(),
        lambda h: 1 / h,
        lambda h: h[:, :8] / h[:, 8:],
        lambda h: F.normalize(h),
        lambda h: F.rms_norm(h, (16,), torch.linspace(1, 2, 16)),
    ],
)
def test_nonlinear_ops_against_sampling(op, method):
    net = Forward(lambda _, x: op(x))
    x = vp.Moments(1 + torch.rand(2, 16), torch.full((2, 16), 0.001))
    assert_as_sampled(convert(net, method=method)(x), mc_dropout(net, x), 0.03)


def mixed_scales(_, x):
    h = d(x)
    return torch.stack([1e3 * h[:, 0], h[:, 1].mean().expand(len(h))], 1)


def leaking(share):
    return lambda _, x: (lambda h: h + share * h.roll(1, 0))(d(x))


@pytest.mark.parametrize("rows", [2, 3, 64, 65, 256, 1000])
def test_rows_that_share_noise(rows):
    x = torch.ones(rows, 2)
    cases = [
        (lambda _, x: stochastic_depth(x, 0.5, "batch"), 1),
        (leaking(1), 2),
        (lambda _, x: (lambda h: h + h.roll(64, 0))(d(x)), 4 if 64 % rows == 0 else 2),
        (lambda _, x: x @ d(torch.ones(2, 2)), 2),
        (mixed_scales, [1e6, 1 / rows]),
        (lambda _, x: d(x.flip(0).T.flatten()).view(2, -1).T.flip(0), 1),
    ]
    for program, variance in cases:
        assert_variance(converted(program, "adjoint")(x), variance)


@pytest.mark.parametrize(
    ("dtype", "share", "large"),
    [(torch.bfloat16, 0.1, 100), (torch.bfloat16, 2**-14, 2**18), (torch.float32, 2**-30, 2**34)],
)
def test_a_leak_below_the_rounding_error_is_not_lost(dtype, share, large):
    x = torch.ones(8, 1, dtype=dtype)
    x[0] = large
    exact = x.float().square() + (share * x.float().roll(1, 0)).square()
    assert_variance(converted(leaking(share), "adjoint")(x), exact)


def test_float16_gradients_do_not_underflow():
    x = torch.full((2, 1), 3e4, dtype=torch.float16)
    assert_variance(converted(lambda _, x: d(x) * 1e-4 * 1e-4, "adjoint")(x), 9e-8)


def test_the_adjoint_keeps_the_variance_through_ops_without_a_rule():
    x = torch.ones(3, 1)
    out = converted(lambda _, x: d(torch.fft.fft(d(x)).real), "adjoint")(x)
    torch.testing.assert_close(out.var, 3 * x, rtol=1e-3, atol=0)  # by a finite difference
    layer = nn.Linear(3, 2)
    posterior = convert(layer, method="adjoint", weight_var={"weight": torch.ones(2, 3)})
    assert_variance(posterior(torch.ones(3)), 3)


def large_weight_changed_after_use(_, x):
    weight = torch.ones(1, 1 << 16)
    out = F.linear(d(x.new_ones(1, 1 << 16)), weight)
    weight.data.mul_(3)
    return out


@pytest.mark.parametrize(
    ("program", "message"),
    [
        (lambda _, x: F.cosine_similarity(d(x), d(x)), "stationary point"),
        (lambda _, x: (d(x) - 1).cos(), "stationary point"),
        (lambda _, x: (d(x) - d(x)).norm(dim=1), "stationary point"),
        (lambda _, x: x.new_zeros(1).put(torch.zeros(48).long(), d(x)), "not its slope"),
        (lambda _, x: d(x).type(torch.long), "slope 0"),
        (lambda _, x: x * d(x).data_ptr(), "out of torch"),
        (lambda _, x: torch.full_like(x, d(x)[0, 0]), "cannot be linearised"),
        (lambda _, x: setattr(d(x), "data", x), "assigns to .data"),
        (large_weight_changed_after_use, "in place after using it"),
    ],
)
def test_the_adjoint_says_where_it_cannot_be_trusted(program, message):
    with pytest.raises(NotImplementedError, match=f"top-level module .*{message}.*sampling"):
        converted(program, "adjoint")(torch.ones(3, 16))


def test_a_step_and_a_dropped_convolution_weight_warn():
    with pytest.warns(UserWarning, match="taken at the mean"):
        converted(lambda _, x: (d(x) > 0.5).float(), "adjoint")(torch.ones(3, 2))
    net = Forward(lambda _, x: F.conv1d(x, d(torch.ones(1, 1, 2))).sum(2))
    with pytest.warns(UserWarning, match="far from MC dropout"):
        convert(net, check=True)(torch.ones(1, 1, 5))


def test_the_adjoints_export_is_refused_at_once_and_compile_runs_eagerly(method="adjoint"):
    model, x = converted(lambda _, x: d(x), method), torch.ones(2, 2)
    model(x)
    with pytest.raises(RuntimeError, match=f"{method} method cannot be exported"):
        torch.export.export(model, (x,))
    assert_variance(torch.compile(model, backend="eager")(x), 1, method)


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_an_uncertain_value_reaches_no_kernel_without_its_variance():
    unit = torch.jit.CompilationUnit("def f(x):\n return x * 2\n")
    with pytest.raises(NotImplementedError, match="its variance cannot follow"):
        converted(lambda _, x: unit.f(d(x)), "forward")(torch.ones(2))
    with pytest.raises(TypeError, match=r"vp\.functional cannot take"):
        converted(lambda _, x: vp.functional.relu(d(x)), "forward")(torch.ones(2))


@pytest.mark.parametrize("method", METHODS)
def test_a_model_that_changes_after_conversion_is_followed(method):
    net, x = nn.Sequential(nn.Dropout(0.5), nn.Identity()), torch.ones(2)
    model = convert(net, method=method, samples=4000, seed=0)
    assert_variance(model(x), 1, method)
    net[0].p = 0.2
    assert_variance(model(x), 0.25, method)
    net[1] = nn.Dropout(0.5)
    assert_variance(model(x), 1.5, method)
    net.register_forward_hook(lambda _, __, y: 2 * y)
    assert_variance(model(x), 6, method)


def test_a_compiled_model_follows_a_new_rate_or_layer():
    net, x = nn.Sequential(nn.Dropout(0.5), nn.Identity()), torch.ones(2)
    compiled = torch.compile(convert(net), fullgraph=True, backend="eager")
    assert_variance(compiled(x), 1)
    net[0].p = 0.2
    assert_variance(compiled(x), 0.25)
    net[1] = nn.Dropout(0.5)
    assert_variance(compiled(x), 1.5)


class Tracking(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(2, 2, max_norm=0.01)
        self.register_buffer("seen", torch.zeros(2))
        self.register_buffer("last", torch.zeros(2))

    def forward(self, x):
        self.table(torch.tensor([0]))
        if self.training:
            self.seen.data[:1] += 1
            self.last = x + 1
            x = x * torch.empty_like(x).bernoulli_(0.5) / 0.5
        return x


@pytest.mark.parametrize("method", METHODS)
def test_the_users_tensors_are_never_written_to(method):
    net, x = Tracking(), torch.ones(2)
    before = copy.deepcopy(net.state_dict())
    model = convert(net, method=method, samples=4000, seed=0)
    for _ in range(2):
        assert_variance(model(x), 1, method)
    vp.monte_carlo(net, x, samples=3)
    torch.testing.assert_close(net.state_dict(), before, rtol=0, atol=0)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.host_only
def test_an_interrupt_anywhere_leaves_torch_clean(method):
    model, x = (
        convert(nn.Sequential(nn.Dropout(), nn.GELU()), method=method, samples=2),
        torch.ones(1),
    )
    expected, at, was_interrupted = model(x), 0, True
    while was_interrupted:
        lines, at = iter(range(at + 1)), at + 1

        def trace(frame, event, argument, lines=lines):
            name = frame.f_code.co_filename
            if event == "line" and next(lines, None) is None:
                sys.settrace(None)
                raise KeyboardInterrupt
            return (
                trace
                if name.endswith(("run.py", "_compat.py", "overrides.py", "grad_mode.py"))
                else None
            )

        previous = sys.gettrace()
        try:
            sys.settrace(trace)
            was_interrupted = model(x) is None
        except KeyboardInterrupt:
            pass
        finally:
            sys.settrace(previous)
        assert torch.randn(1).isfinite() and torch.is_grad_enabled()
    assert at > 100 and model(x).shape == expected.shape


class Work(TorchDispatchMode):
    """Elements written and calls made: a measure of time that no machine's load changes."""

    total = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        tensors = [t for t in tree_leaves(result) if torch.is_tensor(t)]
        self.total += 1 + (0 if func.is_view else sum(t.numel() for t in tensors))
        return result


def filling(write):
    def forward(_, x):
        buffer, h = torch.zeros(2, len(x), 8), x[0]
        for t in range(len(x)):
            h = 0.5 * h + d(x[t])
            write(buffer, t, h)
        return buffer.sum((1, 2))

    return forward


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize(
    "write",
    [
        lambda buffer, t, h: buffer.__setitem__((slice(None), t), h),
        lambda buffer, t, h: buffer[:, t].copy_(h + buffer[:, t - 1] / 2),
        lambda buffer, t, h: buffer[:, t].add_(h * torch.empty(2, 8).bernoulli_(0.5)),
    ],
)
@pytest.mark.host_only
def test_work_grows_in_proportion_to_the_steps(write, method):
    model, totals = convert(Forward(filling(write)), method=method, samples=2), []
    for length in (2, 20, 200):
        with Work() as work:
            model(torch.ones(length, 2, 8))
        totals.append(work.total)
    assert totals[2] < 11 * totals[1]
