"""The uncertain weights of a private copy: those of Gaussian layers, and those in `weight_var`."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from torch import Tensor, nn

from ..._moments import Moments, var_dtype
from ...nn._gaussian import GaussianWeights


class GaussianParameter(NamedTuple):
    """A weight or a bias with a variance."""

    path: str
    module: Any
    attribute: str
    var: Tensor | None  # None if the module has it

    def posterior(self) -> Moments:
        """It is read anew for each call, so that it never goes stale."""
        mean = self.module._parameters[self.attribute]
        var = getattr(self.module, self.attribute + "_var") if self.var is None else self.var
        return Moments(mean, var.to(mean.device, var_dtype(mean.dtype)))


def gaussian_parameters(
    modules: Mapping[str, nn.Module], weight_var: Mapping[str, Tensor]
) -> dict[str, GaussianParameter]:
    """Finds them by name, and tells the copy's Gaussian layers that their weights will be drawn."""
    found = {}
    for path, module in modules.items():
        is_gaussian = isinstance(module, GaussianWeights)
        if isinstance(module, GaussianWeights):
            module.take_weights_as_drawn()
        for attribute, parameter in module._parameters.items():
            name = f"{path}.{attribute}" if path else attribute
            is_own = is_gaussian and attribute in ("weight", "bias") and parameter is not None
            if name in weight_var or is_own:
                found[name] = GaussianParameter(path, module, attribute, weight_var.get(name))
    return found
