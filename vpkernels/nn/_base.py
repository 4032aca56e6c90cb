"""What the layers share: the propagation switch and the saved ρ."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from .._backends.reference.affine import Rho
from .._moments import Moments
from .._ops.rho import hand_over
from ..functional._channels import Step, following, loaded_terms, saved_terms
from ..functional._checks import fraction


class Switchable(nn.Module):
    """A module that turns its noise into a variance in `eval()`, unless `propagate` is off."""

    _propagation_on = True

    @property
    def _propagates(self) -> bool:
        return self._propagation_on and not self.training


class propagate:
    """Switch propagation on or off for `model`, at once. As a context manager, switch it back too.

    Unless `enabled`, `vp.nn` layers in `eval()` and converted models return what plain torch does.
    """

    def __init__(self, model: nn.Module, enabled: bool = True) -> None:
        layers = [module for module in model.modules() if isinstance(module, Switchable)]
        self._before = [(layer, layer._propagation_on) for layer in layers]
        for layer in layers:
            layer._propagation_on = bool(enabled)

    def __enter__(self) -> None:
        pass

    def __exit__(self, *exception: object) -> None:
        for layer, enabled in self._before:
            layer._propagation_on = enabled


def stored_rho(value: Rho, name: str = "rho") -> Tensor:
    """ρ stays a float64 on the host whatever becomes of the model: `.half()` would round it away,
    and reading it from a GPU would synchronise. As a tensor it can change without a recompile."""
    if isinstance(value, Tensor):
        if value.numel() != 1:
            raise ValueError(f"{name} must be one number, got shape {tuple(value.shape)}")
        value = value.item()
    with torch.inference_mode(False):
        return torch.tensor(fraction(value, name), dtype=torch.float64, device="cpu")


class HasTerms(nn.Module):
    """A layer that `calibrate(..., per="channel")` corrects. It saves what was fitted."""

    _terms: Mapping[str, Any] = {}  # by the result that they are for; replaced, never changed

    @property
    def fitted_terms(self) -> Mapping[str, Any]:
        """For `calibrate`, which reads and replaces them."""
        return self._terms

    @fitted_terms.setter
    def fitted_terms(self, terms: Mapping[str, Any]) -> None:
        self._terms = terms

    def _corrected(self, step: Step, result: str = "out") -> Moments:
        return self._terms[result].applied_to(step) if result in self._terms else step.y

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        if self._terms:
            self._terms = following(self._terms, fn)
        return super()._apply(fn, recurse)

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination.update(saved_terms(self._terms, prefix + "channels."))

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *arguments: Any) -> None:
        terms = loaded_terms(state_dict, prefix + "channels.")
        if terms or self._terms:  # those that were there are for other weights
            self._terms = terms
        for key in saved_terms(terms, prefix + "channels."):
            del state_dict[key]
        super()._load_from_state_dict(state_dict, prefix, *arguments)


class HasRho(HasTerms):
    """Saves `rho` as one more key, which a checkpoint of the torch layer may lack.

    Assign a number, or an `nn.Parameter` to learn it.
    """

    rho: Tensor

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "rho":
            value = value if isinstance(value, Tensor) else stored_rho(value)
            hand_over(self.__dict__.get("rho"), value)
        super().__setattr__(name, value)

    def _set_rho(self, rho: Rho) -> None:
        self.rho = rho if isinstance(rho, nn.Parameter) else stored_rho(rho)

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if "rho" in self.__dict__:
            destination[prefix + "rho"] = self.rho

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *arguments: Any) -> None:
        key = prefix + "rho"
        if "rho" in self._parameters:
            state_dict.setdefault(key, self.rho)
        elif key in state_dict and "rho" in self.__dict__:
            self.rho = stored_rho(state_dict.pop(key), key)
        super()._load_from_state_dict(state_dict, prefix, *arguments)
