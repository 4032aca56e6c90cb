"""Checking the option `weight_var`, and giving it one form."""

from collections.abc import Mapping

from torch import Tensor, nn

from .._moments import widen


def _last_layers(net: nn.Module, size: int) -> list[dict[str, nn.Parameter]]:
    """The parameters of each linear layer of this size that may be the last one to run."""
    layers = [(path, m) for path, m in net.named_modules() if isinstance(m, nn.Linear)]
    layers = layers[-1:] if isinstance(net, nn.Sequential) else layers
    found = [dict(layer.named_parameters(path)) for path, layer in layers]
    return [own for own in found if sum(p.numel() for p in own.values()) == size]


def _by_name(net: nn.Module, flat: Tensor) -> dict[str, Tensor]:
    """A flat vector as laplace-torch has it: of all trainable parameters, or of the last layer."""
    trainable = {name: p for name, p in net.named_parameters() if p.requires_grad}
    total = sum(p.numel() for p in trainable.values())
    choices = [trainable] if total == flat.numel() else _last_layers(net, flat.numel())
    if flat.dim() != 1 or len(choices) != 1:
        raise ValueError(
            f"weight_var has shape {tuple(flat.shape)}. A flat vector needs one variance for each "
            f"of the {total} parameters that require gradients, or for each of the last linear "
            "layer, if no other has its size. Otherwise pass a dict by parameter name"
        )
    parts = flat.split([p.numel() for p in choices[0].values()])
    pairs = zip(choices[0].items(), parts, strict=True)
    return {name: part.reshape(p.shape) for (name, p), part in pairs}


def checked_weight_var(
    net: nn.Module, weight_var: Mapping[str, Tensor] | Tensor | None
) -> dict[str, Tensor]:
    """The variances under every name that each parameter has, since tied layers share its noise."""
    weight_var = _by_name(net, weight_var) if isinstance(weight_var, Tensor) else weight_var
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
            checked[alias] = var
    return checked
