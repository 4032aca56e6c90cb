"""Each rule against integration or sampling, and what it does with bad input."""

import math
import mmap
import sys

import pytest
import torch
import torch.nn.functional as F
from truth import assert_as_sampled, assert_same, integrate, random_moments, sample

import vpkernels as vp
from vpkernels import functional as vf

M = vp.Moments
ACTIVATIONS = [
    ("leaky_relu", (0.2,)),
    ("relu6", ()),
    ("hardtanh", (-1, 2)),
    ("hardsigmoid", ()),
    ("hardswish", ()),
    ("gelu", ()),
    ("silu", ()),
    ("elu", (0.7,)),
    ("selu", ()),
    ("softplus", ()),
    ("softplus", (3.0,)),
]


def test_dropout_on_ones():
    assert_same(vf.dropout(torch.ones(3), 0.2), M(torch.ones(3), torch.full((3,), 0.25)))
    assert not any(t.any() for t in vf.dropout(random_moments(3), 1.0))


@pytest.mark.parametrize(
    ("ours", "sampled"),
    [
        (lambda x: vf.dropout(x, 0.3), lambda x: F.dropout(x, 0.3)),
        (lambda x: vf.alpha_dropout(x, 0.3), lambda x: F.alpha_dropout(x, 0.3, True)),
        (lambda x: vf.gaussian_dropout(x, 0.5), lambda x: x * (1 + 0.5**0.5 * torch.randn_like(x))),
        (lambda x: vf.gaussian_noise(x, 0.5), lambda x: x + 0.5 * torch.randn_like(x)),
    ],
)
def test_noise(ours, sampled):
    x = random_moments(30)
    var, mean = torch.var_mean(sampled(x.mean + x.std * torch.randn(40000, 30)), 0)
    assert_as_sampled(ours(x), M(mean, var), 0.015)


@pytest.mark.parametrize(("name", "options"), ACTIVATIONS)
def test_activations_match_integration(name, options):
    stds = torch.tensor([1e-6, 1e-3, 0.05, 0.3, 0.9, 1.1, 3, 10, 25, 300])
    m, s = torch.meshgrid(torch.linspace(-9.1, 9, 41), stds, indexing="ij")
    true_mean, true_var = integrate(lambda x: getattr(F, name)(x, *options), m, s)
    out = getattr(vf, name)(M(m, s * s), *options)
    assert ((out.mean - true_mean).abs() <= 2e-3 * s + 2e-6).all()
    assert (
        (out.std - true_var.sqrt()).abs() <= 0.01 * true_var.sqrt() + 2e-3 * s.clamp_max(1)
    ).all()


@pytest.mark.parametrize(("name", "options"), ACTIVATIONS)
def test_activations_when_certain_linearised_or_invalid(name, options):
    ours, theirs = (
        lambda x, f=f, **k: f(x, *options, **k) for f in (getattr(vf, name), getattr(F, name))
    )
    x = random_moments(40)
    assert_same(ours(3 * x.mean), M(theirs(3 * x.mean), torch.zeros(40)))
    value, slope = torch.func.jvp(theirs, (x.mean,), (torch.ones(40),))
    assert_same(ours(x, approx="taylor"), M(value, slope**2 * x.var))
    high, low = theirs(x.mean + x.std), theirs(x.mean - x.std)
    assert_same(ours(x, approx="cubature"), M((high + low) / 2, ((high - low) / 2) ** 2))
    assert ours(M(torch.ones(1), -torch.ones(1))).var.isnan().all()
    inputs = torch.tensor([0.0, 1, -1e4], requires_grad=True), torch.zeros(3, requires_grad=True)
    out = ours(M(*inputs))
    assert all(g.isfinite().all() for g in torch.autograd.grad((out.mean + out.var).sum(), inputs))


def test_exp_and_prelu():
    x, slopes = random_moments(4, 3, 2, scale=0.3), torch.tensor([0.1, -0.5, 2])
    assert_as_sampled(vf.exp(x), sample(torch.exp, x))
    assert_as_sampled(vf.prelu(x, slopes), sample(lambda t: F.prelu(t, slopes), x), 0.05)


@pytest.mark.parametrize(
    ("name", "shape", "arguments", "options"),
    [
        ("conv1d", (2, 4, 9), [(6, 2, 3), (6,)], {"stride": 2, "groups": 2, "padding": 1}),
        ("conv2d", (1, 4, 7), [(2, 1, 1, 5)], {}),
        ("conv2d", (1, 2, 6, 5), [(2, 2, 3, 2)], {"padding": "same", "dilation": 2}),
        ("conv3d", (1, 2, 4, 3, 4), [(2, 2, 2, 2, 2)], {}),
        ("conv_transpose1d", (1, 2, 5), [(2, 3, 3)], {"stride": 2, "output_padding": 1}),
        ("conv_transpose2d", (1, 4, 4, 4), [(4, 2, 3, 3), (4,)], {"groups": 2, "dilation": 3}),
        ("conv_transpose3d", (1, 1, 2, 2, 2), [(1, 2, 2, 2, 2)], {}),
        (
            "avg_pool1d",
            (2, 10),
            [],
            {"kernel_size": 3, "stride": 2, "padding": 1, "ceil_mode": True},
        ),
        ("avg_pool2d", (1, 7, 6), [], {"kernel_size": 3, "padding": 1, "count_include_pad": False}),
        (
            "avg_pool2d",
            (1, 1, 7, 6),
            [],
            {"kernel_size": (2, 3), "ceil_mode": True, "divisor_override": 5},
        ),
        ("avg_pool3d", (1, 4, 5, 4), [], {"kernel_size": 2, "stride": 1}),
        ("adaptive_avg_pool1d", (2, 7), [], {"output_size": 3}),
        ("adaptive_avg_pool2d", (1, 2, 7, 3), [], {"output_size": (None, 5)}),
        ("adaptive_avg_pool3d", (1, 3, 4, 5), [], {"output_size": 2}),
        ("interpolate", (1, 1, 3, 4), [], {"scale_factor": 2}),
        ("interpolate", (1, 2, 5), [], {"scale_factor": 1.7, "mode": "linear"}),
        (
            "interpolate",
            (1, 1, 4, 5),
            [],
            {"size": (7, 3), "mode": "bilinear", "align_corners": True},
        ),
        ("interpolate", (1, 1, 13, 9), [], {"size": (3, 4), "mode": "bilinear", "antialias": True}),
        ("interpolate", (1, 1, 6, 5), [], {"scale_factor": (1.5, 2), "mode": "bicubic"}),
        (
            "interpolate",
            (1, 1, 13, 9),
            [],
            {"scale_factor": 0.4, "mode": "bicubic", "antialias": True},
        ),
        ("interpolate", (1, 1, 2, 3, 2), [], {"scale_factor": 2, "mode": "trilinear"}),
        ("interpolate", (1, 1, 7, 5), [], {"size": 3, "mode": "area"}),
        ("sum", (3, 4, 2), [], {"dim": (0, 2)}),
        ("mean", (3, 4), [], {"dim": 1, "keepdim": True}),
        ("matmul", (2, 3, 4), [(4, 5)], {}),
    ],
)
def test_affine_maps_against_their_explicit_matrix(name, shape, arguments, options):
    x = random_moments(*shape, dtype=torch.float64)
    tensors = [torch.randn(size, dtype=torch.float64) for size in arguments]

    def plain(t):
        return (getattr(F, name, None) or getattr(torch, name))(t, *tensors, **options)

    matrix = torch.autograd.functional.jacobian(plain, x.mean).reshape(*plain(x.mean).shape, -1)
    for rho in (0, 0.3):
        var = (1 - rho) * matrix**2 @ x.var.flatten() + rho * (matrix.abs() @ x.std.flatten()) ** 2
        assert_same(getattr(vf, name)(x, *tensors, **options, rho=rho), M(plain(x.mean), var))


@pytest.mark.parametrize(
    ("name", "shape", "options"),
    [
        ("max_pool1d", (3, 9), (2,)),
        ("max_pool2d", (1, 2, 7, 8), (3, 2, 1, 1, True)),
        ("max_pool2d", (2, 7, 8), ((1, 2), None, 0, 2)),
        ("max_pool3d", (1, 1, 4, 4, 5), (2,)),
        ("adaptive_max_pool2d", (2, 7, 5), ((3, 2),)),
    ],
)
def test_max_pooling(name, shape, options):
    x, plain = random_moments(*shape), lambda t: getattr(F, name)(t, *options)
    assert_as_sampled(getattr(vf, name)(x, *options), sample(plain, x), 0.08)  # a maximum is skewed
    torch.testing.assert_close(getattr(vf, name)(x.mean, *options).mean, plain(x.mean))
    torch.testing.assert_close(getattr(vf, name)(x, *options, approx="taylor").mean, plain(x.mean))


def test_max_pool_keeps_a_small_variance_beside_a_large_mean():
    out = vf.max_pool1d(M(torch.tensor([[1e4, 0.0]]), torch.tensor([[1e-4, 1.0]])), 2)
    assert out.var.item() == pytest.approx(1e-4)


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("layer_norm", lambda: [(6, 8), torch.randn(6, 8), torch.randn(6, 8)]),
        ("group_norm", lambda: [2, torch.randn(6), torch.randn(6)]),
        (
            "batch_norm",
            lambda: [torch.randn(6), torch.rand(6) + 0.5, torch.randn(6), torch.randn(6)],
        ),
    ],
)
@pytest.mark.parametrize("scale", [0.05, 1.0])
def test_normalisation(name, arguments, scale):
    x, arguments = random_moments(2, 6, 8, scale=scale), arguments()
    draws = (x.mean + x.std * torch.randn(10000, 2, 6, 8)).flatten(0, 1)
    var, mean = torch.var_mean(getattr(F, name)(draws, *arguments).view(-1, 2, 6, 8), 0)
    assert_as_sampled(getattr(vf, name)(x, *arguments), M(mean, var))


def test_products_and_sums_of_uncertain_values():
    a, b = random_moments(4, 4), random_moments(4, 4)
    for ours, plain in [(a * b, torch.mul), (a - b, torch.sub), (vf.matmul(a, b), torch.matmul)]:
        assert_as_sampled(ours, sample(plain, a, b))
    assert_as_sampled(a * a, sample(torch.square, a))
    assert_as_sampled(vf.matmul(b.mean, a), sample(lambda t: b.mean @ t, a))
    assert_same(a + a, M(2 * a.mean, 4 * a.var))
    assert not (a - a).var.any()
    assert_same(b.mean - a / b.var, M(b.mean - a.mean / b.var, a.var / b.var**2))
    assert_same(b.mean * a + 1, M(b.mean * a.mean + 1, b.mean**2 * a.var))
    assert_same(vf.add(a, b, rho=1), M(a.mean + b.mean, (a.std + b.std) ** 2))


@pytest.mark.parametrize(
    ("classes", "scale", "tolerance"),
    [(2, 4, 0.03), (10, 0.1, 0.03), (10, 2, 0.12), (1000, 0.5, 0.06)],
)
def test_softmax(classes, scale, tolerance):
    x = random_moments(4, classes, scale=scale)
    assert_as_sampled(vf.softmax(x), sample(lambda t: t.softmax(-1), x, samples=8000), tolerance)
    assert_as_sampled(
        vf.log_softmax(x), sample(lambda t: t.log_softmax(-1), x, samples=8000), tolerance
    )


@pytest.mark.parametrize("approx", ["exact", "probit", "taylor", "cubature"])
def test_softmax_at_the_extremes(approx):
    mean = torch.tensor([[50, 0, 0], [1e4, -1e4, 0], [1, -math.inf, 2], [1, -math.inf, -math.inf]])
    for var in (0.0, 1e-6, 100.0, 1e8):
        out = vf.softmax(M(mean, torch.full_like(mean, var)), approx=approx)
        torch.testing.assert_close(out.mean.sum(-1), torch.ones(4))
        assert ((out.var >= 0) & (out.var <= out.mean * (1 - out.mean) + 2e-7)).all()
        assert not out.mean[mean == -math.inf].any()
    torch.testing.assert_close(vf.softmax(mean.T, 0, approx=approx).mean, mean.T.softmax(0))


@pytest.mark.parametrize(
    "function",
    [
        *(vf.relu, vf.sigmoid, vf.tanh, vf.gelu, vf.silu, vf.relu6, vf.softmax),
        lambda x: vf.sigmoid(x, approx="probit"),
        lambda x: vf.dropout(x, 0.3),
        lambda x: vf.max_pool1d(x, 2),
        lambda x: vf.layer_norm(x, (4,)),
    ],
)
def test_gradcheck(function):
    inputs = [t.requires_grad_() for t in random_moments(3, 4, scale=2, dtype=torch.float64)]
    assert torch.autograd.gradcheck(lambda m, v: tuple(function(M(m, v))), inputs)


def test_gradcheck_of_the_affine_map_and_the_lstm_step():
    def both(m, v, w_ih, w_hh, b, rho):
        h = vf.linear(M(m, v), w_ih[:2], b[:2], rho=rho, dropout=0.2, activation="tanh")
        return *h, *vf.lstm_cell(M(m, v), (h, h), w_ih, w_hh, b, rho=rho, recurrent_dropout=0.1)[0]

    tensors = (
        *random_moments(2, 3),
        torch.randn(8, 3),
        torch.randn(8, 2),
        torch.randn(8),
        torch.tensor(0.2),
    )
    assert torch.autograd.gradcheck(both, [t.double().requires_grad_() for t in tensors])


def test_activation_by_cubature_and_gauss_hermite():
    x = random_moments(20, dtype=torch.float64)
    torch.testing.assert_close(
        vf.activation(x, lambda t: t**3).mean, x.mean**3 + 3 * x.mean * x.var
    )
    assert_same(vf.activation(x, torch.tanh), vf.tanh(x, approx="cubature"))
    assert_same(vf.activation(x, torch.sin, order=21), M(*integrate(torch.sin, x.mean, x.std)))


@pytest.mark.parametrize("rank", [3, 1, 0])
def test_cubature_is_exact_up_to_degree_three(rank):
    mean, factor = torch.randn(5, 3).double(), torch.randn(5, 3, rank).double()
    cov, matrix = factor @ factor.mT, torch.randn(3, 2).double()
    a, b, c = mean.unbind(-1)
    expected = (
        a * b * c + a * cov[:, 1, 2] + b * cov[:, 0, 2] + c * cov[:, 0, 1] + a**2 + cov[:, 0, 0]
    )
    cubic, _ = vf.cubature(lambda x: x.prod(-1, keepdim=True) + x[..., :1] ** 2, mean, cov)
    torch.testing.assert_close(cubic[:, 0], expected)
    torch.testing.assert_close(
        vf.cubature(lambda x: x @ matrix, mean, cov)[1], matrix.T @ cov @ matrix
    )
    cov.requires_grad_()
    assert torch.autograd.grad(vf.cubature(torch.tanh, mean, cov)[1].sum(), cov)[0].isfinite().all()


def test_cubature_gradient_at_repeated_eigenvalues_and_nan_for_an_invalid_covariance():
    inputs = torch.randn(3).double().requires_grad_(), torch.eye(3).double().requires_grad_()
    assert torch.autograd.gradcheck(lambda m, c: vf.cubature(torch.tanh, m, c), inputs)
    assert vf.cubature(torch.tanh, torch.zeros(2), -torch.eye(2))[0].isnan().all()


def test_moments_is_frozen_and_not_a_tuple():
    x = random_moments(3)
    with pytest.raises(TypeError, match="could mean a field"):
        x[0]
    with pytest.raises(AttributeError):
        x.mean = x.var
    assert torch.utils._pytree.tree_leaves(x) == [x.mean, x.var]
    torch.testing.assert_close(x.to_distribution().variance, x.var)


X, W = torch.ones(2, 3), torch.ones(4, 3)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: M(X, W), r"mean has shape \(2, 3\) but var has \(4, 3\)"),
        (lambda: 1 / M(X, X), "cannot divide by Moments"),
        (lambda: torch.sin(M(X, X)), "sin cannot take Moments"),
        (lambda: M(X, X.to("meta")), r"mean is on \S+ but var is on meta"),
        (lambda: vf.relu(M(X, X.double())), "torch.float32 but input.var has torch.float64"),
        (lambda: vf.relu(M(X, None)), "input.var must be a dense tensor"),
        (lambda: vf.relu(X.long()), "floating-point dtype, got torch.int64"),
        (lambda: vf.relu(X.tolist()), "must be a tensor or vp.Moments"),
        (lambda: vf.relu(X.to_sparse()), "dense tensor"),
        (lambda: vf.relu(X, approx="best"), "approx must be one of .* 'best'"),
        (lambda: vp.Probit(-1), "c must be positive"),
        (lambda: vf.dropout(X, 1.5), r"p must be in \[0, 1\], got 1.5"),
        (lambda: vf.linear(X, W.T), r"input has shape \(2, 3\) but weight.*width 4"),
        (lambda: vf.linear(X, W[0]), "weight must have shape"),
        (lambda: vf.linear(X, W, X[0]), r"bias must have shape \(4,\), got \(3,\)"),
        (lambda: vf.linear(X, W.half()), "torch.float32 but weight has torch.float16"),
        (lambda: vf.linear(X, W.to("meta")), r"input is on \S+ but weight is on meta"),
        (lambda: vf.linear(X, W, weight_var=X), "weight_var must have shape"),
        (lambda: vf.linear(X, W, rho=-0.1), r"rho must be in \[0, 1\], got -0.1"),
        (lambda: vf.linear(X, W, rho=math.nan), "rho must be in"),
        (lambda: vf.linear(X, W, rho=torch.tensor(2.0, requires_grad=True)), "rho must be in"),
        (lambda: vf.linear(X, W, rho=X), "0-d tensor"),
        (lambda: vf.linear(X, W, activation="gelu"), "activation must be one of"),
        (lambda: vf.max_pool1d(X, 5), "too short"),
        (lambda: vf.max_pool1d(X, 2, padding=2), "padding at most half"),
        (lambda: vf.max_pool2d(X, 2), "3 or 4 axes"),
        (lambda: vf.adaptive_max_pool1d(X, 0), "output_size must be positive"),
        (lambda: vf.batch_norm(X, None, None), "needs running statistics"),
        (lambda: vf.lstm_cell(X, M(X[:, :1], X[:, :1]), W, W[:, :1]), r"must be a pair \(h, c\)"),
        (lambda: vf.lstm_cell(X, (X, X), W, W[:, :1]), r"h must have shape \(2, 1\), got \(2, 3\)"),
        (lambda: vf.lstm_cell(X, None, W, W), "w_hh must have shape"),
        (lambda: vf.lstm_cell(X, None, W[:, :2], W[:, :1]), "w_ih must have shape"),
        (lambda: vf.cubature(torch.tanh, X, W), "covariance has"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


def test_tensors_changed_behind_our_back_cannot_reach_a_kernel():
    x, weight = random_moments(8, 64), torch.ones(64, 64)
    weight.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match="storage"):
        vf.linear(x, weight)
    x.var.resize_(2)
    with pytest.raises(ValueError, match="var has"):
        vf.relu(x)


@pytest.mark.skipif(sys.platform != "linux", reason="relies on untouched pages costing nothing")
@pytest.mark.host_only
def test_a_weight_of_more_than_2_to_the_31_elements():
    outputs, inputs = 2**16 + 4, 2**15
    no_reserve = 0x4000
    pages = mmap.mmap(-1, 4 * outputs * inputs, mmap.MAP_PRIVATE | no_reserve)
    weight = torch.frombuffer(pages, dtype=torch.float32).view(outputs, inputs)
    weight[-1, -1] = 3
    out = vf.linear(torch.ones(inputs), weight, dropout=0.5, rho=0.5)
    assert (out.mean[-1], out.var[-1]) == (3, 9) and not out.var[:-1].any()


@pytest.mark.parametrize("approx", ["exact", "taylor", "cubature"])
@pytest.mark.parametrize(
    "name",
    [
        *("gelu", "silu", "elu", "selu", "softplus", "hardswish", "hardsigmoid", "relu6"),
        *("leaky_relu", "softmax", "log_softmax"),
    ],
)
def test_no_finite_input_gives_nan_forward_or_backward(name, approx):
    sizes = torch.cat([torch.zeros(1), torch.logspace(-44, 18, 63), torch.logspace(-2, 3, 100)])
    grid = torch.meshgrid(torch.cat([sizes, -sizes]), sizes, indexing="ij")
    mean, var = (t.clone().requires_grad_() for t in grid)
    out = getattr(vf, name)(M(mean, var), **{"dim": 0} if "max" in name else {}, approx=approx)
    assert not out.mean.isnan().any() and (out.var >= 0).all()
    for grad in torch.autograd.grad(tuple(out), (mean, var), (torch.ones_like(mean),) * 2):
        assert not grad.isnan().any()
