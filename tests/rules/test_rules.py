"""Each rule of the converter against sampling, and under torch.compile."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from truth import (
    Forward,
    assert_as_sampled,
    assert_near,
    convert,
    mc_dropout,
    random_moments,
)

import vpkernels as vp

CONSTANT = torch.linspace(1, 2, 24).view(2, 3, 4)
MASK = CONSTANT > 1.5


def fill_buffer(x):
    buffer = torch.ones(2, 5, 4)
    for t in range(buffer.shape[1] - 2):
        buffer[:, t] = x[:, t]
    return buffer


def product_of_two(x):
    return x[0] @ x[1].T


def with_a_graph_break(x):
    x = x * 2
    torch._dynamo.graph_break()
    return (x + CONSTANT).flatten()


def add_into_plain(x):
    total = CONSTANT.clone()
    total += x
    return total


def write_through_view(x):
    x = x * 1
    earlier_view = x.transpose(0, 1)
    x[:, :2] *= 3
    x.view(6, 4)[0].zero_()
    return earlier_view


def write_to_a_copy(x):
    x = x * 1
    x.transpose(0, 1).reshape(-1).mul_(5)
    x[MASK].mul_(5)
    return x


def ignored_return_value(x):
    x = x + 1
    F.relu(x, inplace=True)
    x.mul_(2).sub_(CONSTANT).div_(3).unsqueeze_(0)
    return x


OPS = [
    lambda x: x.view(x.size(0), -1).t().reshape(4, 6).flatten(),
    lambda x: x.permute(2, 0, 1).contiguous().unsqueeze(1).squeeze().mT,
    lambda x: torch.cat([x, CONSTANT], dim=1)[:, 1:, [0, 3]],
    lambda x: torch.stack(x.chunk(2, -1)[::-1]) - 1,
    lambda x: (lambda a, b: a * b + 2 - a.new_ones(4))(*x),
    lambda x: x.masked_fill(MASK, 9).roll(1, 2).flip(0),
    lambda x: torch.where(MASK, x, 2.0),
    lambda x: x[MASK].repeat(2),
    lambda x: x.gather(2, MASK.long()).index_select(0, torch.tensor([1])),
    lambda x: torch.zeros(2, 3, 6).scatter(2, torch.arange(4).expand(2, 3, 4), x),
    lambda x: F.pad(x, (1, 2), value=3.0),
    lambda x: F.pixel_shuffle(x.reshape(1, 4, 2, 3), 2),
    lambda x: 1 - x / CONSTANT * 2,
    lambda x: CONSTANT - (-x).double().to(torch.float32).type_as(x).detach(),
    lambda x: torch.add(x[0], x[1], alpha=2),
    lambda x: x + x,
    lambda x: x**2,
    lambda x: x.sum(-1) + x.mean(dim=2).detach() * 0,
    lambda x: torch.mean(x, (0, 1), keepdim=True),
    product_of_two,
    lambda x: CONSTANT.mT @ x,
    lambda x: torch.einsum("bij,bkj->bik", x, CONSTANT),
    lambda x: torch.addmm(CONSTANT[0, 0, :3], x[0], CONSTANT[1].T),
    lambda x: x.sigmoid() * CONSTANT,
    lambda x: x.clamp(min=-1.5),
    lambda x: x.clamp(-2, 2).view(-1),
    lambda x: x.abs(),
    lambda x: x.amax(1),
    lambda x: torch.max(x, dim=2)[0],
    lambda x: F.softmax(x / 3, dim=1),
    lambda x: F.interpolate(x, scale_factor=2, mode="linear"),
    lambda x: F.max_pool1d(x, 2),
    lambda x: torch.cat(x.unflatten(2, (2, 2)).split([1, 2], 1)[::-1], 1).unbind(2)[0],
    lambda x: torch.split(x, 2, -1)[0].expand(2, 2, 3, 2).clone()[0],
    lambda x: x[0, :, :3] @ CONSTANT[0, :, 1:] - CONSTANT[1, :, :3],
    with_a_graph_break,
    fill_buffer,
    add_into_plain,
    write_through_view,
    write_to_a_copy,
    ignored_return_value,
]


def jacobian(op, x):
    """Of an op that is linear, by its values: autograd would stop at a `detach`."""
    columns = [op(unit.view(x.shape).clone()) - op(0 * x) for unit in torch.eye(x.numel())]
    return torch.stack(columns, -1).view(-1, x.numel())


def converted(op, **options):
    return convert(Forward(lambda _, x: op(x)), **options)


@pytest.mark.parametrize("method", ["forward", "adjoint"])
@pytest.mark.parametrize("op", OPS, ids=range(len(OPS)))
def test_op_against_linear_algebra_or_sampling(op, method):
    x = random_moments(2, 3, 4)
    x = vp.Moments(x.mean / 2, x.var + 0.3)
    with torch.inference_mode():
        out = converted(op, method=method)(x)
    matrix = jacobian(op, x.mean)
    change = (op(7 * x.mean) - op(0 * x.mean)).flatten()
    if torch.allclose(change, matrix @ (7 * x.mean).flatten(), atol=1e-4):
        var = matrix.square() @ x.var.flatten()
        assert_near(out, (op(x.mean.clone()), var.view(out.shape)), 1e-5)
    else:  # a maximum of several, and a softmax, are approximations; sampling's own error is 0.01
        is_approximate = {"amax", "max", "softmax"} & set(op.__code__.co_names)
        sampled = mc_dropout(Forward(lambda _, x: op(x)), x, samples=20000)
        assert_as_sampled(out, sampled, 0.07 if is_approximate else 0.02)


@pytest.mark.parametrize(
    "op",
    [
        lambda x: x[0] - 2 * x[1],
        lambda x: x.sum((0, 2)),
        lambda x: x.mean(1),
        lambda x: x.cumsum(2),
        lambda x: torch.zeros(2, 2, 4).index_add(1, torch.tensor([0, 1, 0]), x),
        lambda x: x @ (CONSTANT[0] - 1.2).T,
        lambda x: (CONSTANT.mT - 1.5) @ x,
        lambda x: F.linear(x, CONSTANT[0] - 1.2),
        lambda x: F.conv1d(x, CONSTANT[..., :2] - 1.4, padding=1),
        lambda x: F.conv_transpose1d(x, CONSTANT.transpose(0, 1) - 1.4, stride=2),
        lambda x: F.avg_pool1d(x, 3, 1, 1),
        lambda x: F.adaptive_avg_pool1d(x, 3),
        lambda x: F.interpolate(x[None], scale_factor=2, mode="bilinear"),
    ],
)
def test_rho_reaches_every_sum(op):
    x = random_moments(2, 3, 4)
    matrix, out = jacobian(op, x.mean), converted(op, rho=0.3)(x)
    var = 0.7 * matrix.square() @ x.var.flatten() + 0.3 * (matrix.abs() @ x.std.flatten()) ** 2
    assert_near(out.var.flatten(), var, 1e-5)


def compiles_whole(op):
    """Dynamo cannot trace plain[i] = our value, nor before 2.14 our @ our. A boolean index gives a
    shape that depends on the data."""
    is_traced = op is not product_of_two or torch.__version__ >= "2.14"
    return is_traced and op not in (fill_buffer, with_a_graph_break)


def is_masked(op):
    return "MASK" in op.__code__.co_names


@pytest.mark.parametrize(
    ("whole", "masked"),
    [(True, False), (True, True), (False, False)],
    ids=["whole", "masks", "breaks"],
)
@pytest.mark.host_only
def test_ops_compile(whole, masked):
    ops = [op for op in OPS if (compiles_whole(op), is_masked(op)) == (whole, masked)]
    model, x = converted(lambda x: [op(x.clone()) for op in ops]), random_moments(2, 3, 4)
    # One backend on both sides, since a compiler is otherwise given formulas in place of kernels.
    with vp.backend("cpu"), torch._dynamo.config.patch(capture_dynamic_output_shape_ops=masked):
        assert_near(torch.compile(model, fullgraph=whole, backend="eager")(x), model(x), 1e-6)


@pytest.mark.slow
@pytest.mark.host_only
def test_ops_export():
    ops = [op for op in OPS if compiles_whole(op) and not is_masked(op)]
    model, x = converted(lambda x: [op(x.clone()) for op in ops]), random_moments(2, 3, 4)
    with vp.backend("cpu"):
        expected = model(x)
        assert_near(torch.export.export(model, (x,), strict=True).module()(x), expected, 1e-6)
    assert_near(torch.export.export(model, (x,)).module()(x), model(x), 1e-4)


@pytest.mark.parametrize(
    "dropout",
    [
        nn.Dropout(0.3),
        nn.Dropout(0.3, inplace=True),
        nn.Dropout1d(0.3),
        nn.AlphaDropout(0.3),
        nn.FeatureAlphaDropout(0.3),
        Forward(lambda self, x: torch.dropout(x, 0.3, True)),
        Forward(lambda self, x: x * x.new_empty(2, 1, 1).bernoulli_(0.7).div_(0.7)),
    ],
)
@pytest.mark.parametrize("method", ["forward", "adjoint"])
def test_dropout_in_every_form(dropout, method):
    net, x = nn.Sequential(nn.Linear(4, 4), dropout), torch.randn(2, 3, 4)
    assert_as_sampled(convert(net, method=method)(x), mc_dropout(net, x))
