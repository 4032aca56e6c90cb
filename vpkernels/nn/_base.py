"""What the layers share: the propagation switch and the saved ρ."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from .._formulas.affine import Rho
from .._moments import Moments, derived, shares_noise
from .._ops.rho import hand_over
from .._refusal import SharedNoise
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
        if result not in self._terms:
            return step.y
        return derived(self._terms[result].applied_to(step), step.y)

    def reset_parameters(self) -> None:
        """Starts the weights afresh, as torch does, and forgets any calibration."""
        if hasattr(super(), "reset_parameters"):
            super().reset_parameters()  # type: ignore[misc]
        if self._terms:
            self._terms = {}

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
    """A layer that sums its inputs. It refuses those that share noise until its `rho` is stated.

    Assign a number, an `nn.Parameter` to learn it, or None for "not stated", which reads as 0.
    A ρ that is stated is saved as one more key.
    """

    rho: Tensor
    _is_rho_stated = True  # as in every released pickle
    _given_rho: float | None = 0.0  # by the user, as against a calibration or a checkpoint
    _refuses_shared_noise = True

    def __setattr__(self, name: str, value: Any) -> None:
        if name != "rho":
            return super().__setattr__(name, value)
        is_readable = value is not None and not (isinstance(value, Tensor) and value.is_meta)
        self._given_rho = stored_rho(value).item() if is_readable else None
        return self._use_rho(value)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if "_given_rho" not in state and "rho" in state:  # before format 4
            self._given_rho = state["rho"].item()

    def _set_rho(self, rho: Rho | None) -> None:
        self.rho = rho if rho is None or isinstance(rho, nn.Parameter) else stored_rho(rho)  # type: ignore[assignment]

    def _use_rho(self, value: Rho | None) -> None:
        self._is_rho_stated = value is not None
        rho = value if isinstance(value, Tensor) else stored_rho(value or 0.0)
        hand_over(self.__dict__.get("rho"), rho)
        super().__setattr__("rho", rho)

    def take_fitted_rho(self, rho: float | None) -> None:
        """For `calibrate`. It holds until the layer is reset."""
        if "rho" in self._parameters:
            self.rho.detach().fill_(rho or 0.0)
        else:
            self._use_rho(rho)

    def allow_shared_noise(self) -> None:
        """For the private copies that the converter and the fits run, which measure their error."""
        self._refuses_shared_noise = False

    def _admit(self, *inputs: Any, feeds_back: bool = False) -> None:
        """Raises if the inputs, or a state that is fed back, would be taken as independent."""
        if self._is_rho_stated or self.training or not self._refuses_shared_noise:
            return
        if feeds_back or any([shares_noise(x) for x in inputs]):  # noqa: C419
            cause = "feeds its own noise back" if feeds_back else "sums values that share noise"
            raise SharedNoise(
                f"{type(self).__name__}({self.extra_repr()}) {cause}, and its ρ is not stated, so "
                "its variance could be far off. Fit it with vp.calibrate(model, batches), run the "
                "model through vp.convert(model), or pass rho=0 to take the values as independent"
            )

    def reset_parameters(self) -> None:
        super().reset_parameters()
        if hasattr(self, "rho"):  # torch's constructor comes here first
            self.take_fitted_rho(self._given_rho)

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if "rho" in self.__dict__ and self._is_rho_stated:
            destination[prefix + "rho"] = self.rho

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *arguments: Any) -> None:
        key = prefix + "rho"
        if "rho" in self._parameters:
            state_dict.setdefault(key, self.rho)
        elif "rho" in self.__dict__ and key in state_dict:
            self._use_rho(stored_rho(state_dict.pop(key), key))
        elif "rho" in self.__dict__ and self._terms:  # which go, and the ρ was fitted with them
            self._use_rho(self._given_rho)
        super()._load_from_state_dict(state_dict, prefix, *arguments)
