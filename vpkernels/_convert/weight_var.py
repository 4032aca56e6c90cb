"""Checking the option `weight_var`."""

from collections.abc import Mapping

from torch import Tensor, nn

from .._moments import widen
from .core.errors import describe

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
