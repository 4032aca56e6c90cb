"""Independent truth: numerical integration and sampling, which take nothing from the package but
the pair `Moments`."""

import copy
import functools
import random
import subprocess
import sys
import warnings

import numpy as np
import torch
from torch import nn

import vpkernels as vp


def integrate(f, mean, std):
    """The mean and variance of f(N(mean, std²)), by a fine grid in float64."""
    z = torch.linspace(-13, 13, 20801, dtype=torch.float64, device="cpu")
    weights = (-z * z / 2).softmax(0)
    values = f(mean.double().cpu()[..., None] + std.double().cpu()[..., None] * z)
    first = values @ weights
    return first.to(mean.device), ((values - first[..., None]).square() @ weights).to(mean.device)


def random_moments(*shape, scale=1.0, dtype=torch.float32, device=None):
    mean, var = torch.randn(shape), scale * (0.05 + torch.rand(shape))
    var_dtype = torch.float64 if dtype == torch.float64 else torch.float32
    return vp.Moments(mean.to(device, dtype), var.to(device, var_dtype))


def draw(x):
    return x.mean + x.var.sqrt() * torch.randn_like(x.mean) if isinstance(x, vp.Moments) else x


@torch.no_grad()
def sample(f, *inputs, samples=20000):
    """The moments of f of independent Gaussian inputs."""
    batched = torch.vmap(lambda _: f(*map(draw, inputs)), randomness="different")
    var, mean = torch.var_mean(batched(torch.empty(samples)), 0)
    return vp.Moments(mean, var)


@torch.no_grad()
def mc_dropout(net, *args, samples=4000, train=None, pick=lambda y: y):
    """Sets the flags itself: `train` picks the modules, by default all but batch norm."""

    def sampler():
        twin = copy.deepcopy(net)
        for module in twin.modules():
            is_batch_norm = isinstance(module, nn.modules.batchnorm._BatchNorm)
            module.training = not is_batch_norm if train is None else train(module)
        return lambda _: pick(twin(*[copied(draw(x)) for x in args]))

    def copied(x):
        return x.clone() if torch.is_tensor(x) else copy.deepcopy(x)

    try:  # one call for all samples, unless torch cannot map the model or Python draws too
        # Mapped, a recurrent layer gives every sample the same masks, and does not say so.
        assert not any(isinstance(m, nn.RNNBase) and m.dropout for m in net.modules())
        state = random.getstate(), np.random.get_state()[1:3]
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            draws = torch.vmap(sampler(), randomness="different", chunk_size=500)(
                torch.empty(samples)
            )
        np.testing.assert_equal((random.getstate(), np.random.get_state()[1:3]), state)
    except (RuntimeError, AssertionError):
        draws = torch.stack(list(map(sampler(), range(samples))))
    var, mean = torch.var_mean(draws, 0)
    return vp.Moments(mean, var)


def peak_bytes_after(script):
    """The number that a new process prints, in which `peak()` is its most memory so far.
    `ru_maxrss` would not do: a child starts with its parent's."""
    peak = """
def peak():
    return 1024 * int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0])
"""
    return float(subprocess.check_output([sys.executable, "-c", peak + script]))


def std_error(ours, reference, floor=None):
    floor = 1e-6 * reference.var.mean() if floor is None else floor
    return (
        ((ours.var.clamp_min(floor) / reference.var.clamp_min(floor)).log() / 2)
        .square()
        .mean()
        .sqrt()
        .item()
    )


def assert_as_sampled(ours, reference, tolerance=0.03):
    assert ours.shape == reference.shape
    assert reference.var.max() > 0
    error = std_error(ours, reference)
    assert error < tolerance
    gap = (ours.mean - reference.mean).square().mean() / reference.var.mean()
    assert gap.sqrt() < 1.5 * tolerance


def assert_same(a, b, **tolerances):
    torch.testing.assert_close(a.mean, b.mean, **tolerances)
    torch.testing.assert_close(a.var, b.var, **tolerances)


def to_double(value):
    if isinstance(value, vp.Moments):
        return value.rearrange(to_double)
    if isinstance(value, tuple | list):
        return type(value)(map(to_double, value))
    return value.detach().cpu().double() if isinstance(value, torch.Tensor) else value


def assert_near(actual, expected, tolerance):
    """Each element is within `tolerance` of its own size plus a typical element's."""
    pairs = (
        zip(actual, expected, strict=True) if not torch.is_tensor(actual) else [(actual, expected)]
    )
    for a, b in pairs:
        if isinstance(a, vp.Moments):
            assert_near(a, b, tolerance)
            continue
        scale = b.abs().mean().item() if b.numel() else 0
        torch.testing.assert_close(
            to_double(a), to_double(b), rtol=tolerance, atol=tolerance * scale + 1e-7
        )


class Forward(nn.Module):
    """A model whose forward is `function(self, *args)`, with the given attributes."""

    def __init__(self, function, **members):
        super().__init__()
        self.function = function
        for name, member in members.items():
            setattr(self, name, member)

    def forward(self, *args, **kwargs):
        return self.function(self, *args, **kwargs)


def on(device, x):
    return x.rearrange(lambda t: t.to(device))


convert = functools.partial(vp.convert, method="forward", check=False)
"""For tests of one method's own results. test_spot_check.py tests the default."""

EVERY_WAY = ["forward", "adjoint", "sampling", "monte_carlo"]


def estimate(way, net, *args, seed=0, **kwargs):
    if way == "monte_carlo":
        return vp.monte_carlo(net, args, kwargs, samples=500, seed=seed)
    return convert(net, method=way, samples=500, seed=seed)(*args, **kwargs)


def assert_moments(out, mean, var, way):
    """500 samples have a mean within 4.5% of a std, and a variance within 6.3% if Gaussian.
    Averaged over the elements, as here, four such errors are rare even for a single element."""
    slack = 1e-4 if way in ("forward", "adjoint") else 0.25 / min(out.var.numel(), 16) ** 0.5
    assert abs(out.mean.mean().item() - mean) <= slack * var**0.5
    assert abs(out.var.mean().item() - var) <= slack * var
