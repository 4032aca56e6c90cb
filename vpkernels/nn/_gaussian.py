"""Layers with a mean and a variance per weight, and the sampling-free losses that train them."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from .._moments import widen
from ..functional._checks import Value, pair
from ._affine import Conv2d, Linear
from ._base import Switchable


def _positive(value: float, name: str) -> float:
    if not 0 < value < math.inf:
        raise ValueError(f"{name} must be positive and finite, got {value}")
    return value


class GaussianWeights(Switchable):
    """`weight` and `bias` are the means; `weight_log_var` and `bias_log_var` go with them."""

    weight: Any
    bias: Any
    _weights_are_drawn = False  # set on private copies, whose `weight` stands for one draw
    _refuses_shared_noise = False  # training defines such a model by its propagation
    init_var = 1e-4  # for released pickles

    def take_weights_as_drawn(self) -> None:
        """For the converter's private copies: the layer then adds no noise of its own."""
        self._weights_are_drawn = True

    def __init__(
        self,
        *args: Any,
        prior_mean: float = 0.0,
        prior_var: float = 1.0,
        init_var: float = 1e-4,
        **kwargs: Any,
    ) -> None:
        super().__init__(*args, **kwargs)
        self.prior_mean, self.prior_var = prior_mean, _positive(prior_var, "prior_var")
        self.init_var = _positive(init_var, "init_var")
        start = math.log(init_var)
        for name, mean in (("weight_log_var", self.weight), ("bias_log_var", self.bias)):
            log_var = None if mean is None else nn.Parameter(torch.full_like(mean, start))
            self.register_parameter(name, log_var)

    def reset_parameters(self) -> None:
        super().reset_parameters()  # type: ignore[misc]
        for name in ("weight_log_var", "bias_log_var"):
            if (log_var := self._parameters.get(name)) is not None:
                nn.init.constant_(log_var, math.log(self.init_var))

    @property
    def weight_var(self: Any) -> Tensor:
        return widen(self.weight_log_var).exp()

    @property
    def bias_var(self: Any) -> Tensor | None:
        return None if self.bias_log_var is None else widen(self.bias_log_var).exp()

    def _weight_noise(self) -> dict[str, Any]:
        if self._weights_are_drawn or not (self.training or self._propagation_on):
            return {}
        return {"weight_var": self.weight_var, "bias_var": self.bias_var}

    def kl_divergence(self: Any) -> Tensor:
        total = widen(self.weight.new_zeros(()))
        for mean, log_var in ((self.weight, self.weight_log_var), (self.bias, self.bias_log_var)):
            if mean is not None:
                log_ratio = widen(log_var) - math.log(self.prior_var)
                offset = (widen(mean) - self.prior_mean).square() / self.prior_var
                total = total + (log_ratio.expm1() - log_ratio + offset).sum() / 2
        return total


class GaussianLinear(GaussianWeights, Linear):
    """A linear layer with independent Gaussian weights. It returns Moments in both modes."""


class GaussianConv2d(GaussianWeights, Conv2d):
    """A convolution with independent Gaussian weights. It returns Moments in both modes."""


def kl_divergence(model: nn.Module) -> Tensor:
    """KL(posterior ‖ prior), summed over the Gaussian layers of `model`: one number."""
    terms = [m.kl_divergence() for m in model.modules() if isinstance(m, GaussianWeights)]
    if not terms:
        raise ValueError(f"{type(model).__name__} has no GaussianLinear or GaussianConv2d layer")
    return sum(terms[1:], terms[0])


class _ELBO(nn.Module):
    def __init__(self, dataset_size: int) -> None:
        super().__init__()
        self.dataset_size = _positive(dataset_size, "dataset_size")

    def _expected_nll(self, mean: Tensor, var: Tensor, target: Tensor) -> Tensor:
        raise NotImplementedError

    def forward(self, model: nn.Module, output: Value, target: Tensor) -> Tensor:
        """The negative ELBO per example, estimated from a minibatch along axis 0."""
        mean, var = pair(output, "output")
        misfit = self._expected_nll(widen(mean), var, target).sum() / len(mean)
        return misfit + kl_divergence(model) / self.dataset_size


class RegressionELBO(_ELBO):
    """Gaussian observation noise. Give `parameters()` to the optimiser to learn its variance."""

    _first_noise_var = 1.0  # for released pickles

    def __init__(self, dataset_size: int, *, noise_var: float = 1.0) -> None:
        super().__init__(dataset_size)
        self._first_noise_var = _positive(noise_var, "noise_var")
        self.noise_log_var = nn.Parameter(torch.tensor(math.log(noise_var)))

    def reset_parameters(self) -> None:
        nn.init.constant_(self.noise_log_var, math.log(self._first_noise_var))

    @property
    def noise_var(self) -> Tensor:
        return self.noise_log_var.exp()

    def _expected_nll(self, mean: Tensor, var: Tensor, target: Tensor) -> Tensor:
        if target.shape != mean.shape:
            raise ValueError(
                f"output has shape {tuple(mean.shape)} but target has {tuple(target.shape)}"
            )
        expected_square = (target - mean).square() + var
        return (math.log(2 * math.pi) + self.noise_log_var + expected_square / self.noise_var) / 2


class ClassificationELBO(_ELBO):
    """Logits along axis 1 and class indices. A bound: E[logsumexp z] ≤ logsumexp(m + v/2)."""

    def _expected_nll(self, mean: Tensor, var: Tensor, target: Tensor) -> Tensor:
        if target.shape != mean.shape[:1] + mean.shape[2:] or target.is_floating_point():
            raise ValueError(
                f"logits of shape {tuple(mean.shape)} need one class index each, "
                f"got {target.dtype} of shape {tuple(target.shape)}"
            )
        return (mean + var / 2).logsumexp(1) - mean.gather(1, target.long().unsqueeze(1)).squeeze(1)
