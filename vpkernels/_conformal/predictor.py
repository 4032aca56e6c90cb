"""The module that `vp.conformal` returns."""

import dataclasses
import math
import weakref
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from .._accuracy import Fingerprint
from .._compat import autocast_dtypes, is_eager, outside_transforms, register_result, uncompiled
from .._convert import Converted, as_tensor, from_tensor, give_own_forward
from .._ensembles import members_of, twin_with_moments
from .._moments import Moments
from .intervals import Interval, interval
from .outputs import OutputPicker, TargetKind
from .report import ConformalReport, loaded_report
from .sets import PredictionSet, prediction_set

FORMAT_VERSION = 4
for _result in (Interval, PredictionSet):
    register_result(_result)
    torch.serialization.add_safe_globals([_result])
_predictors: "weakref.WeakValueDictionary[int, Conformal]" = weakref.WeakValueDictionary()  # by id


def _bits(dtypes: Iterable[torch.dtype]) -> int:
    """The significant bits of the coarsest of these. More than float32's change nothing."""
    floats = [dtype for dtype in (*dtypes, torch.float32) if dtype.is_floating_point]
    return 1 - round(math.log2(max(torch.finfo(dtype).eps for dtype in floats)))


@torch.compiler.assume_constant_result
def _doubt_while_tracing(predictor: int) -> str:
    with outside_transforms():
        return _predictors[predictor].doubt()


class Conformal(nn.Module):
    """A `model` with moments that returns intervals or prediction sets. `vp.conformal` fits one.

    `vp.Conformal(model)` is not fitted, and serves to load a fitted one's state dict. The predictor
    shares the model's parameters, and keeps to the method and calibration that it was fitted with.
    It raises once the weights or the precision have changed, since its guarantee then ends.

    Attributes:
        report: How it does on rows that it was not fitted to, beside the plain network.
        noise_var: For each regression output, the fitted variance of the targets' own noise.
        temperature: For each classifier output, or each of its tasks, the fitted temperature.
    """

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.training, self.model = False, twin_with_moments(model)
        self.report: ConformalReport | None = None
        self.kinds: list[TargetKind] = []
        self._fitted: list[Tensor] = []  # in float32 whatever becomes of the model
        self._weights: Any = None  # the sums of those that it was fitted to
        self._fitted_bits = 0  # of the precision that it was fitted in
        self._start()
        self.register_load_state_dict_post_hook(_after_loading)

    def _start(self) -> None:
        self._engines = [member.engine for member in members_of(self.model)]
        self._seen: list[Fingerprint] = []  # at the last look, whose findings are the next two
        self._has_its_weights, self._dtypes = False, set[torch.dtype]()
        _predictors[id(self)] = self
        give_own_forward(self, self.model.forward)

    @property
    def noise_var(self) -> list[Tensor]:
        pairs = zip(self.kinds, self._fitted, strict=True)
        return [fitted[1] for kind, fitted in pairs if not kind.is_class]

    @property
    def temperature(self) -> list[float]:
        pairs = zip(self.kinds, self._fitted, strict=True)
        return [own for kind, fitted in pairs if kind.is_class for own in fitted[0].tolist()]

    # Fitting. These are for this package's own use.

    def freeze(self, kinds: list[TargetKind]) -> None:
        """Keeps the methods that run now, and makes the model give one output for each kind."""
        self.kinds = kinds
        for engine in self._engines:
            running = engine.current_check().running
            own = running.outputs
            picker = OutputPicker(own.select if isinstance(own, OutputPicker) else own, kinds)
            changes: Any = {"check": False, "falls_back": False, "seed": running.seed or 0}
            engine.restart(dataclasses.replace(running, outputs=picker, **changes))

    def store(self, fitted: list[Tensor], report: ConformalReport, bits: int | None = None) -> None:
        """`bits` are those of the precision that it was fitted in, by default the present one."""
        device = next(self.model.parameters(), fitted[0]).device
        self._fitted, self.report = [t.to(device, torch.float32, copy=True) for t in fitted], report
        self.accept_weights()
        self._fitted_bits = bits or self._present_bits()

    def accept_weights(self) -> None:
        """Takes the present weights to be those that it was fitted to."""
        self._weights, self._seen = self._weight_sums(), []
        self._look_at_the_weights()

    # Whether the guarantee still holds

    def _weight_sums(self) -> list[tuple]:
        return [engine.weight_sums() for engine in self._engines]

    def _look_at_the_weights(self) -> None:
        """It sums them up only if a few of their values, or the model, have changed."""
        for engine in self._engines:
            engine.refresh()
        seen, self._seen = self._seen, [engine.check.fingerprint for engine in self._engines]
        if any([own.has_changed() for own in self._seen]) or seen != self._seen:  # noqa: C419
            self._has_its_weights = self._weights == self._weight_sums()
            self._dtypes = {p.dtype for engine in self._engines for p in engine.net.parameters()}

    def _present_bits(self) -> int:
        return _bits([*self._dtypes, *filter(None, autocast_dtypes())])

    def doubt(self) -> str:
        """Why the coverage may no longer hold, if there is a reason."""
        self._look_at_the_weights()
        if (bits := self._present_bits()) != self._fitted_bits:
            return (
                f"this predictor was fitted in a precision of {self._fitted_bits} bits and now "
                f"runs in one of {bits}, so its coverage no longer holds. Run vp.conformal in the "
                "precision that you serve in"
            )
        if not self._has_its_weights:
            return (
                "the model has changed since this predictor was fitted, so its coverage no longer "
                "holds. Run vp.conformal again"
            )
        return ""

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if not self._fitted:
            raise RuntimeError("this predictor is not fitted: use vp.conformal, or load a state")
        if torch.compiler.is_compiling():
            for engine in self._engines:  # Dynamo has read this, so it traces again at a change
                assert engine.has_been_trained in (False, True)
            doubt = _doubt_while_tracing(id(self))
        else:
            # Dynamo runs a frame that has raised as it stands, but would compile what that calls.
            doubt = self.doubt() if is_eager() else uncompiled(_doubt_while_tracing)(id(self))
        if doubt:
            raise RuntimeError(doubt)
        kinds, results = self.kinds, []
        for y, kind, fitted in zip(self.model(*args, **kwargs), kinds, self._fitted, strict=True):
            if not isinstance(y, Moments):
                raise RuntimeError("a conformal predictor cannot run with propagation switched off")
            results.append(
                prediction_set(y.mean, fitted, kind) if kind.is_class else interval(y, fitted, kind)
            )
        if kinds[0].key is not None:
            return {kind.key: result for kind, result in zip(kinds, results, strict=True)}
        return results[0] if len(results) == 1 else tuple(results)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "Conformal":
        self._look_at_the_weights()
        had_its_weights, bits = self._has_its_weights, _bits(self._dtypes)
        super()._apply(fn, recurse)
        self._fitted = [t.to(fn(t.new_empty(0)).device) for t in self._fitted]
        self._look_at_the_weights()
        if had_its_weights and bits == _bits(self._dtypes):  # they have only moved
            self.accept_weights()
        return self

    # Storage

    def __getstate__(self) -> dict[str, Any]:
        rebuilt = "forward", "_engines", "_seen", "_has_its_weights", "_dtypes"
        return {name: value for name, value in vars(self).items() if name not in rebuilt}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "_picker" in state:  # format 3
            bits = _bits(p.dtype for p in state["_modules"]["model"].parameters())
            state = {**state, "_weights": [state["_weights"]], "_fitted_bits": bits}
            state["kinds"] = state.pop("_picker").kinds
        super().__setstate__(state)
        self._start()

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        if self._fitted:
            self._look_at_the_weights()
            if not self._has_its_weights:  # a load would take them for those that it was fitted to
                raise RuntimeError(self.doubt())
        record = FORMAT_VERSION, self.kinds, None, self.report, self._fitted_bits
        destination[prefix + "conformal"] = as_tensor(record)
        destination.update({f"{prefix}fitted.{i}": t.clone() for i, t in enumerate(self._fitted)})

    def _parsed(self, saved: Mapping[str, Tensor], prefix: str) -> tuple[Any, ...]:
        try:
            version, plain, class_dim, report, *bits = from_tensor(saved[prefix + "conformal"])
            if version > FORMAT_VERSION or report is None:
                raise ValueError("it is from a later release, or of a predictor that is not fitted")
            kinds = [TargetKind(*fields).migrated(class_dim) for fields in plain]
            fitted = [saved[f"{prefix}fitted.{index}"] for index in range(len(kinds))]
            for kind, tensor in zip(kinds, fitted, strict=True):
                signed = tensor[:1] if kind.is_class else tensor  # a log-probability is negative
                is_valid = not tensor.isnan().any() and (signed >= 0).all()
                if tensor.shape != (3 - kind.is_class, kind.columns) or not is_valid:
                    raise ValueError("a fitted tensor is damaged")
            weights = [t for key, t in saved.items() if key.startswith(prefix + "model.net.")]
            bits = bits or [_bits(t.dtype for t in weights)]  # which format 3 does not state
            return kinds, fitted, loaded_report(report), bits[0]
        except (ValueError, TypeError, LookupError) as cause:
            raise RuntimeError(
                f"this is no state of a conformal predictor, and nothing has changed: {cause!r}"
            ) from cause

    def load_state_dict(
        self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False
    ) -> Any:
        """As torch's, except that a state that is refused changes nothing."""
        self._parsed(state_dict, "")
        for path, member in self.named_modules():
            if isinstance(member, Converted):
                keys = [key for key in state_dict if key.startswith(path + ".")]
                member.engine.try_loading({k[len(path) + 1 :]: state_dict[k] for k in keys}, strict)
        return super().load_state_dict(state_dict, strict, assign)

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *arguments: Any) -> None:
        kinds, fitted, report, bits = self._parsed(state_dict, prefix)
        self.freeze(kinds)
        self.store(fitted, report, bits)
        own = prefix + "fitted.", prefix + "conformal"
        others = {key: value for key, value in state_dict.items() if not key.startswith(own)}
        super()._load_from_state_dict(others, prefix, *arguments)


def _after_loading(predictor: Conformal, incompatible_keys: Any) -> None:
    predictor.accept_weights()
