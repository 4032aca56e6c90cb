"""The module that `vp.conformal` returns."""

import dataclasses
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from .._accuracy import Fingerprint
from .._compat import is_eager, register_result
from .._convert import Converted, as_tensor, from_tensor, give_own_forward, twin_of
from .._moments import Moments
from .intervals import Interval, interval
from .outputs import OutputPicker, TargetKind
from .report import ConformalReport, loaded_report
from .sets import PredictionSet, prediction_set

FORMAT_VERSION = 3
for _result in (Interval, PredictionSet):
    register_result(_result)
    torch.serialization.add_safe_globals([_result])


class Conformal(nn.Module):
    """A converted `model` that returns intervals or prediction sets. `vp.conformal` fits one.

    `vp.Conformal(model)` is not fitted, and serves to load a fitted one's state dict. The predictor
    shares the model's parameters, and keeps to the method and calibration that it was fitted with.

    Attributes:
        report: How it does on rows that it was not fitted to, beside the plain network.
        noise_var: For each regression output, the fitted variance of the targets' own noise.
        temperature: For each classifier output, the fitted temperature.
    """

    _seen: Fingerprint | None = None

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        model = getattr(model, "_orig_mod", model)
        if not isinstance(model, Converted):
            raise TypeError(
                f"conformal takes the result of vp.convert or vp.auto, got {type(model).__name__}"
            )
        self.training, self.model = False, twin_of(model)
        self.report: ConformalReport | None = None
        self._picker = OutputPicker(model.engine.options.outputs, [], -1)
        self._fitted: list[Tensor] = []  # in float32 whatever becomes of the model
        self._weights: Any = None  # a fingerprint of those that it was fitted to
        give_own_forward(self, model.forward)
        self.register_load_state_dict_post_hook(_after_loading)

    @property
    def picker(self) -> OutputPicker:
        """What the model's outputs are matched with. It is for this package's own use."""
        return self._picker

    @property
    def noise_var(self) -> list[Tensor]:
        pairs = zip(self._picker.kinds, self._fitted, strict=True)
        return [fitted[1] for kind, fitted in pairs if not kind.is_class]

    @property
    def temperature(self) -> list[float]:
        pairs = zip(self._picker.kinds, self._fitted, strict=True)
        return [fitted[0].item() for kind, fitted in pairs if kind.is_class]

    def freeze(self, kinds: list[TargetKind], class_dim: int | None) -> None:
        """Keeps the method that runs now, and makes the model give one output for each kind."""
        self._picker = OutputPicker(self._picker.select, kinds, class_dim)
        running = self.model.engine.current_check().running
        changes: Any = {"check": False, "falls_back": False, "seed": running.seed or 0}
        self.model.engine.restart(dataclasses.replace(running, outputs=self._picker, **changes))

    def store(self, fitted: list[Tensor], report: ConformalReport) -> None:
        device = next(self.model.parameters(), fitted[0]).device
        self._fitted, self.report = [t.to(device, torch.float32, copy=True) for t in fitted], report
        self.accept_weights()

    def accept_weights(self) -> None:
        """Takes the present weights to be those that it was fitted to."""
        self._weights = self.model.engine.weight_sums()

    def _has_other_weights(self) -> bool:
        """Whether the weights or the noise have changed. It takes note of them as they are."""
        self.model.engine.refresh()
        engine, seen = self.model.engine, self._seen
        self._seen = engine.check.fingerprint  # which is a new one after any change to the model
        has_changed = self._seen.has_changed() or self._seen is not seen
        return has_changed and self._weights != engine.weight_sums()

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if not self._fitted:
            raise RuntimeError("this predictor is not fitted: use vp.conformal, or load a state")
        if is_eager() and self._has_other_weights():
            warnings.warn(
                "the model has changed since this predictor was fitted, so its coverage no longer "
                "holds. Run vp.conformal again",
                stacklevel=4,
            )
        kinds, class_dim = self._picker.kinds, self._picker.class_dim
        dim, results = -1 if class_dim is None else class_dim, []
        for y, kind, fitted in zip(self.model(*args, **kwargs), kinds, self._fitted, strict=True):
            if not isinstance(y, Moments):
                raise RuntimeError("a conformal predictor cannot run with propagation switched off")
            results.append(
                prediction_set(y.mean, fitted, dim) if kind.is_class else interval(y, fitted, dim)
            )
        if kinds[0].key is not None:
            return {kind.key: result for kind, result in zip(kinds, results, strict=True)}
        return results[0] if len(results) == 1 else tuple(results)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "Conformal":
        was_current = self._weights == self.model.engine.weight_sums()
        super()._apply(fn, recurse)
        self._fitted = [t.to(fn(t.new_empty(0)).device) for t in self._fitted]
        self._weights = self.model.engine.weight_sums() if was_current else None
        return self

    def __getstate__(self) -> dict[str, Any]:
        return {
            name: value for name, value in vars(self).items() if name not in ("forward", "_seen")
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        give_own_forward(self, self.model.forward)

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        picker = self._picker
        record = FORMAT_VERSION, picker.kinds, picker.class_dim, self.report
        destination[prefix + "conformal"] = as_tensor(record)
        destination.update({f"{prefix}fitted.{i}": t.clone() for i, t in enumerate(self._fitted)})

    def _parsed(self, saved: Mapping[str, Tensor], prefix: str) -> tuple[Any, ...]:
        try:
            version, plain, class_dim, report = from_tensor(saved[prefix + "conformal"])
            if version > FORMAT_VERSION or report is None:
                raise ValueError("it is from a later release, or of a predictor that is not fitted")
            kinds = [TargetKind(*fields) for fields in plain]
            fitted = [saved[f"{prefix}fitted.{index}"] for index in range(len(kinds))]
            for kind, tensor in zip(kinds, fitted, strict=True):
                if tensor.shape != (3 - kind.is_class, kind.columns):
                    raise ValueError("a fitted tensor is damaged")
            return kinds, class_dim, fitted, loaded_report(report)
        except (ValueError, TypeError, LookupError) as cause:
            raise RuntimeError(
                f"this is no state of a conformal predictor, and nothing has changed: {cause!r}"
            ) from cause

    def load_state_dict(
        self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False
    ) -> Any:
        """As torch's, except that a state that is refused changes nothing."""
        self._parsed(state_dict, "")
        own = {k.removeprefix("model."): v for k, v in state_dict.items() if k.startswith("model.")}
        self.model.engine.try_loading(own, strict)
        return super().load_state_dict(state_dict, strict, assign)

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *arguments: Any) -> None:
        kinds, class_dim, fitted, report = self._parsed(state_dict, prefix)
        self.freeze(kinds, class_dim)
        self.store(fitted, report)
        own = prefix + "fitted.", prefix + "conformal"
        others = {key: value for key, value in state_dict.items() if not key.startswith(own)}
        super()._load_from_state_dict(others, prefix, *arguments)


def _after_loading(predictor: Conformal, incompatible_keys: Any) -> None:
    predictor.accept_weights()
