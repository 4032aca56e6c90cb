"""Gaussian weights in a private copy of a model: from its own layers, or from `weight_var`."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from ..._moments import Moments, var_dtype, widen
from ...nn._gaussian import GaussianWeights
from ..intercept.scope import describe

_WITH_RULE = (nn.Linear, nn.modules.conv._ConvNd)


def checked_weight_var(
    net: nn.Module, weight_var: Mapping[str, Tensor] | None
) -> dict[str, Tensor]:
    """The variances under every name that each parameter has, since tied layers share its noise."""
    parameters, checked = dict(net.named_parameters(remove_duplicate=False)), {}
    for name, var in (weight_var or {}).items():
        if name not in parameters:
            raise ValueError(f"weight_var names {name!r}, which is not a parameter of the model")
        if not isinstance(var, Tensor) or var.shape != parameters[name].shape:
            raise ValueError(
                f"weight_var[{name!r}] must be a tensor of shape {tuple(parameters[name].shape)}, "
                f"got {tuple(var.shape) if isinstance(var, Tensor) else type(var).__name__}"
            )
        if not (var.isfinite() & (var >= 0)).all():
            raise ValueError(f"weight_var[{name!r}] has negative or non-finite entries")
        var = widen(var.detach()).clone()
        for alias in (other for other, p in parameters.items() if p is parameters[name]):
            path, _, attribute = alias.rpartition(".")
            owner = net.get_submodule(path)
            if not isinstance(owner, _WITH_RULE) or attribute not in ("weight", "bias"):
                raise ValueError(
                    f"weight_var names {name!r}, a parameter of {describe(path, owner)}; only "
                    "weights and biases of linear layers and convolutions have a rule"
                )
            checked[alias] = var
    return checked


Gaussians = dict[str, tuple[nn.Module, str, Tensor | None]]
"""By name: the module, its attribute, and the variance unless the module has it."""


def gaussian_parameters(root: nn.Module, weight_var: Mapping[str, Tensor]) -> Gaussians:
    found: Gaussians = {}
    for path, module in root.named_modules():
        for attribute in ("weight", "bias"):
            name = f"{path}.{attribute}" if path else attribute
            own = isinstance(module, GaussianWeights) and module._parameters[attribute] is not None
            if (own or name in weight_var) and getattr(module.forward, "dropout", 0) is not False:
                found[name] = module, attribute, weight_var.get(name)
    return found


def posteriors(gaussians: Gaussians) -> dict[str, Moments]:
    """Read anew for each call, so that they never go stale. A tied parameter is there once."""
    found: dict[str, Moments] = {}
    for name, (module, attribute, var) in gaussians.items():
        mean: Any = module._parameters[attribute]
        if not any(known.mean is mean for known in found.values()):
            var = getattr(module, attribute + "_var") if var is None else var
            found[name] = Moments(mean, var.to(mean.device, var_dtype(mean.dtype)))
    return found
