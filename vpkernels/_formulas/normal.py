"""The standard normal distribution, and the sigmoid as a mixture of its distribution functions."""

import math

import torch
from torch import Tensor

_TAIL_CAP = 12.0
# From bench/studies/fit_normal_tail.py.
_MILLS = (
    *(0.249647, 0.255323155, 0.20172369, 0.306594105),
    *(-0.0140241495, 0.230815538, 0.0925580864, -0.069323769),
)
# (weight in σ, weight in σ², centre, variance), from bench/studies/fit_sigmoid_mixture.py.
MIXTURE = (
    (0.0825784331, 1.17569203e-05, 0.0, 9.30133965),
    (0.26998083, 0.500206607, 0.562985451, 1.18132545),
    (0.26998083, 2.53446974e-07, -0.562985451, 1.18132545),
    (0.188729954, 0.497604905, 1.39280861, 2.59808934),
    (0.188729954, 0.00217647708, -1.39280861, 2.59808934),
)


def normal_cdf(z: Tensor) -> Tensor:
    if torch.onnx.is_in_onnx_export():  # ONNX has erf only, which loses the far tail
        return 0.5 + 0.5 * torch.erf(z * math.sqrt(0.5))
    return 0.5 * torch.erfc(z * -math.sqrt(0.5))


def normal_pdf(z: Tensor) -> Tensor:
    return torch.exp(-0.5 * z * z) / math.sqrt(2 * math.pi)


def mills_ratio(a: Tensor) -> Tensor:
    """Φ(−a) / φ(a) for a ≥ 0, by the kernels' polynomial. Compiled, erfc is far slower."""
    if a.dtype == torch.float64 and not torch.onnx.is_in_onnx_export():
        return math.sqrt(math.pi / 2) * torch.special.erfcx(a * math.sqrt(0.5))
    t, total = 1 / (1 + 0.25 * a), _MILLS[-1]
    for coefficient in _MILLS[-2::-1]:
        total = coefficient + t * total  # type: ignore[assignment]
    return t * total


def normal_tail(distance: Tensor, std: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """a = distance / std, Q = Φ(−a) and g = φ(a) − a Q. Beyond the cap Q and g are 0."""
    if torch.onnx.is_in_onnx_export():  # it runs op by op, and has no gradients to guard
        a = (distance / (std + 1e-30)).clamp_max(5.5)  # where erf's last digit goes
        mass = 0.5 - 0.5 * torch.erf(a * math.sqrt(0.5))
        return a, mass, torch.relu(normal_pdf(a) - a * mass - 1.1e-7)  # 0 at the cap
    beyond = distance >= _TAIL_CAP * std
    a = torch.where(beyond, 0.0, distance) / torch.where(beyond, 1.0, std)
    density = normal_pdf(a)
    is_compiled = torch.compiler.is_compiling() and a.dtype == torch.float32
    mass = density * mills_ratio(a) if is_compiled else normal_cdf(-a)
    excess = (density - a * mass).clamp_min(0)
    return a, torch.where(beyond, 0.0, mass), torch.where(beyond, 0.0, excess)
