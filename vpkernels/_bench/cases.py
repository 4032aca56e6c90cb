"""The work that is timed: a linear layer, the activations, an LSTM and a small model."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .. import functional as vf
from .. import nn as layers
from .._convert import convert
from .._moments import Moments
from .._ops.dispatch import backend
from .._options import Approx
from . import rivals
from .timing import Call


class Work(NamedTuple):
    """One computation, in each of the ways that a user could get it."""

    twin: Call  # torch's own layer, which gives no variance
    ours: partial  # its function and arguments can also be compiled, or run on another backend
    formulas: Call  # the same moments in plain torch
    sampled: Callable[[int], Moments]  # from so many samples, batched by hand


def forced(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    """The function on the backend of this name."""

    def run(*args: Any) -> Any:
        with backend(name):
            return function(*args)

    return run


def uncertain(*shape: int, device: str, dtype: torch.dtype = torch.float32) -> Moments:
    """Its variances lie on both sides of 1, where several activations change their rule."""
    mean = torch.randn(shape, device=device, dtype=dtype)
    return Moments(mean, 0.1 + 2 * torch.rand(shape, device=device))


def weights(width: int, device: str, dtype: torch.dtype = torch.float32) -> Tensor:
    return torch.randn(width, width, device=device, dtype=dtype) / width**0.5


def _sampled(function: Callable[[Tensor], Tensor], x: Moments) -> Callable[[int], Moments]:
    std = x.std.to(x.dtype)

    def draw(means: Tensor) -> Tensor:
        return function(torch.randn_like(means).mul_(std).add_(means))

    return partial(rivals.in_batches, draw, x.mean)


def linear(
    rows: int, width: int, rho: float, device: str, dtype: torch.dtype = torch.float32
) -> Work:
    x, weight = uncertain(rows, width, device=device, dtype=dtype), weights(width, device, dtype)
    return Work(
        partial(F.linear, x.mean, weight),
        partial(vf.linear, x, weight, rho=rho),
        partial(rivals.affine, x.mean, x.var.to(dtype), weight, rho),
        _sampled(lambda values: F.linear(values, weight), x),
    )


def activation(name: str, size: int, device: str, approx: Approx = "exact") -> Work:
    x, twin = uncertain(size, device=device), getattr(F, name)
    ours = partial(getattr(vf, name), x, approx=approx)
    return Work(partial(twin, x.mean), ours, forced("reference", ours), _sampled(twin, x))


class _LastLayers(nn.Module):
    """An LSTM's outputs, without its state."""

    def __init__(self, lstm: nn.Module) -> None:
        super().__init__()
        self.lstm = lstm

    def forward(self, x: Tensor) -> Any:
        return self.lstm(x)[0]


def lstm(steps: int, batch: int, width: int, device: str, **noise: float) -> Work:
    """Two layers, with the dropouts of `vp.nn.LSTM`. In training it is MC dropout."""
    options: dict[str, Any] = {"batch_first": True, "device": device}
    twin = nn.LSTM(width, width, 2, **options).eval()
    layer = layers.LSTM(width, width, 2, rho=0.0, **options, **noise)  # type: ignore[arg-type]
    layer.load_state_dict(twin.state_dict())
    net, x = _LastLayers(layer).eval(), torch.randn(batch, steps, width, device=device)
    ours, sampled = partial(net, x), partial(rivals.mc_done_well(net), x)
    return Work(partial(twin, x), ours, forced("reference", ours), sampled)


def model(net: nn.Module, x: Tensor) -> Work:
    ours = partial(convert(net, method="forward", check=False), x)
    sampled = partial(rivals.mc_done_well(net), x)
    return Work(partial(net, x), ours, forced("reference", ours), sampled)


def trained_regressor(device: str, steps: int = 300) -> nn.Module:
    """A network of 64 inputs, fitted to a smooth function of them."""
    hidden = nn.Linear(64, 256), nn.ReLU(), nn.Dropout(0.2), nn.Linear(256, 256), nn.ReLU()
    net = nn.Sequential(*hidden, nn.Dropout(0.2), nn.Linear(256, 10)).to(device)
    teacher, optimiser = torch.randn(10, 64, device=device) / 8, torch.optim.Adam(net.parameters())
    with torch.enable_grad():
        for x in torch.randn(steps, 64, 64, device=device):
            optimiser.zero_grad()
            F.mse_loss(net(x), F.linear(x, teacher).sin()).backward()
            optimiser.step()
    return net.eval()
