import itertools
import operator
import random

import pytest
import torch
from definition import in_float64
from truth import assert_as_sampled, assert_near, assert_same, random_moments, sample

import vpkernels as vp
from vpkernels import functional as vf


def layer(outputs, inputs, device, dtype=torch.float32):
    weight, bias = torch.randn(outputs, inputs) / max(inputs, 1) ** 0.5, torch.randn(outputs)
    return weight.to(device, dtype), bias.to(device, dtype)


def test_dropout_and_affine_map_match_every_mask(device):
    x, (weight, bias), p = torch.randn(6, device=device), layer(4, 6, device), 0.3
    masks = torch.tensor(list(itertools.product([0.0, 1.0], repeat=6)), device=device).double()
    chances = (masks * (1 - p) + (1 - masks) * p).prod(1)
    outputs = (masks * x / (1 - p)) @ weight.double().T + bias
    mean = chances @ outputs
    assert_near(
        vf.linear(x, weight, bias, dropout=p), (mean, chances @ (outputs - mean) ** 2), 1e-5
    )


@pytest.mark.parametrize("rho", [0.0, 0.3, 1.0])
def test_rho_is_exact_for_equicorrelated_inputs_and_positive_weights(device, rho):
    x, weight = random_moments(9, device=device), torch.rand(5, 9, device=device)
    correlation = rho + (1 - rho) * torch.eye(9, device=device)
    covariance = x.std[:, None] * correlation * x.std
    assert_near(vf.linear(x, weight, rho=rho).var, (weight @ covariance @ weight.T).diag(), 1e-5)


def strided(tensor, choose):
    if tensor.dim() == 0 or choose.random() < 0.4:
        return tensor
    if tensor.dim() > 1 and choose.random() < 0.5:
        return tensor.mT.contiguous().mT
    if choose.random() < 0.5:
        return torch.cat([tensor.new_zeros(1), tensor.flatten()])[1:].view(
            tensor.shape
        )  # unaligned
    return torch.stack([tensor, tensor * 0], -1)[..., 0]


@pytest.mark.parametrize("case", range(40))
def test_random_shapes_strides_and_options(device, case):
    choose = random.Random(case)
    batch = choose.choice([(), (0,), (1,), (2,), (3,), (4,), (7,), (2, 1, 5), (17,)])
    inputs, outputs = choose.choice([0, 1, 7, 16, 40, 129]), choose.choice([0, 1, 7, 18])
    x = random_moments(*batch, inputs, scale=choose.choice([1e-12, 1, 1e4]), device=device)
    x = x.rearrange(lambda t: strided(t, choose)) if choose.random() < 0.7 else x.mean
    weight, bias = (strided(t, choose) for t in layer(outputs, inputs, device))
    arguments = x, weight, bias if choose.random() < 0.7 else None
    options = {
        "rho": choose.choice([0, 0.01, 1]),
        "dropout": choose.choice([0, 0, 0.2, 1]),
        "activation": choose.choice([None, "relu", "sigmoid", "tanh"]),
        "approx": choose.choice(["exact", "probit", "taylor", "cubature"]),
    }
    out = vf.linear(*arguments, **options)
    assert out.shape == (*batch, outputs)
    assert_near(out, in_float64(vf.linear, *arguments, **options), 2e-4)


def test_every_remainder_of_the_batch(device):
    x, (weight, bias) = random_moments(13, 20, device=device), layer(5, 20, device)
    expected = in_float64(vf.linear, x, weight, bias, rho=0.1)
    for rows in range(1, 14):
        first = operator.itemgetter(slice(rows))
        out = vf.linear(x.rearrange(first), weight, bias, rho=0.1)
        assert_near(out, expected.rearrange(first), 2e-5)


@pytest.mark.parametrize(
    "shape", [(1, 2100, 37), (3, 1030, 21), (55, 2040, 6), (170, 24, 5), (5, 8, 129)]
)
def test_sizes_that_cross_tile_and_path_boundaries(device, shape):
    rows, inputs, outputs = shape
    x, (weight, bias) = random_moments(rows, inputs, device=device), layer(outputs, inputs, device)
    for options in ({}, {"rho": 0.1, "dropout": 0.2, "activation": "relu"}):
        out = vf.linear(x, weight, bias, **options)
        assert_near(out, in_float64(vf.linear, x, weight, bias, **options), 1e-4)


@pytest.mark.parametrize("rows", [3, 170])
@pytest.mark.parametrize(
    ("rho", "dropout", "activation", "certain"),
    [
        (0.2, 0.3, "relu", False),
        (0, 0, None, False),
        (0.2, 0, None, False),
        (1, 0.3, "tanh", True),
        (0.2, 0, "sigmoid", True),
    ],
)
def test_gradients_match_float64(device, rows, rho, dropout, activation, certain):
    def run(mean, var, weight, bias, rho, *upstream):
        inputs = [t.requires_grad_() for t in (mean, weight, bias, rho, var)][: 5 - certain]
        x = mean if certain else vp.Moments(mean, var)
        out = vf.linear(x, weight, bias, rho=rho, dropout=dropout, activation=activation)
        loss = (out.mean * upstream[0].T + out.var * upstream[1].T).sum()
        return *out, *torch.autograd.grad(loss, inputs, allow_unused=True, materialize_grads=True)

    mean, var = random_moments(rows, 11, device=device)
    var[0, :4] = mean[0, :2] = 0  # where √v has no derivative
    tensors = (
        mean,
        var,
        *layer(6, 11, device),
        torch.tensor(float(rho)),
        *torch.randn(2, 6, rows).to(device),
    )
    assert_near(run(*tensors), in_float64(run, *tensors), 2e-4)


@pytest.mark.parametrize("rows", [1, 9, 170])
def test_gaussian_weights_and_their_gradients(device, rows):
    def run(*tensors):
        mean, var, weight, bias, weight_var, bias_var = (t.requires_grad_() for t in tensors)
        options = {"weight_var": weight_var, "bias_var": bias_var, "activation": "tanh"}
        out = vf.linear(vp.Moments(mean, var), weight, bias, rho=0.1, dropout=0.2, **options)
        certain = vf.linear(mean, weight, bias, **options)
        loss = (out.mean + out.var.square() + certain.var).sum()
        return *out, *certain, *torch.autograd.grad(loss, tensors)

    noise = [0.05 * t.square() for t in layer(6, 19, device)]
    tensors = *random_moments(rows, 19, device=device), *layer(6, 19, device), *noise
    assert_near(run(*tensors), in_float64(run, *tensors), 2e-4)


@pytest.mark.parametrize("rows", [3, 9, 170])
@pytest.mark.parametrize("rho", [0.0, 0.1])
def test_nan_and_negative_variance_stay_in_their_row(device, rows, rho):
    x = random_moments(rows, 20, device=device)
    x.mean[0, 3], x.var[2, 19] = torch.nan, -1e-3
    out = vf.linear(x, *layer(5, 20, device), rho=rho, activation="relu")
    assert out.var.isnan().all(1).nonzero().flatten().tolist() == [0, 2]
    assert out.mean[1].isfinite().all() and out.var[3:].isfinite().all()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize(("weight_scale", "var_scale"), [(1, 1e6), (1e-4, 1e-4)])
def test_half_precision_variance_neither_overflows_nor_underflows(
    device, dtype, weight_scale, var_scale
):
    x = random_moments(5, 48, scale=var_scale, dtype=dtype, device=device)
    weight = layer(7, 48, device, dtype)[0] * weight_scale
    out, expected = vf.linear(x, weight, rho=0.1), in_float64(vf.linear, x, weight, rho=0.1)
    assert (out.mean.dtype, out.var.dtype) == (dtype, torch.float32)
    assert_near(out.mean, expected.mean, 2 * torch.finfo(dtype).eps)
    torch.testing.assert_close(out.var.cpu().double(), expected.var, rtol=0.01, atol=0)


def test_a_changed_weight_is_seen_at_once(device):
    x, (weight, _) = random_moments(2, 8, device=device), layer(3, 8, device)
    before = vf.linear(x, weight, rho=0.1)
    weight.data.mul_(2)
    assert_same(vf.linear(x, weight, rho=0.1), before * 2)


@pytest.mark.parametrize("window", [(2, 2), (3, 2, 1), (3, 1, 1, 2, True)])
def test_max_pool_matches_float64(device, window):
    x = random_moments(2, 3, 23, 37, device=device)
    assert_near(vf.max_pool2d(x, *window), in_float64(vf.max_pool2d, x, *window), 1e-4)


def test_max_pool_of_two_against_drawn_pairs(device):
    x = random_moments(1, 3, 16)
    drawn = sample(lambda x: x.unflatten(-1, (8, 2)).amax(-1), x)
    out = vf.max_pool1d(x.rearrange(lambda t: t.to(device)), 2)
    assert_as_sampled(out.rearrange(torch.Tensor.cpu), drawn, 0.02)


def test_gaussian_weights_against_drawn_weights(device):
    x, weight, bias = random_moments(3, 5), random_moments(4, 5), random_moments(4)
    drawn = sample(lambda x, w, b: torch.nn.functional.dropout(x, 0.2) @ w.T + b, x, weight, bias)
    x, weight, bias = (t.rearrange(lambda t: t.to(device)) for t in (x, weight, bias))
    out = vf.linear(
        x, weight.mean, bias.mean, dropout=0.2, weight_var=weight.var, bias_var=bias.var
    )
    assert_as_sampled(out.rearrange(torch.Tensor.cpu), drawn, 0.02)
