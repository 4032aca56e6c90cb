"""A converted model's calibration, and its stored format (docs/api.md, "Stored formats")."""

from collections.abc import Callable, Iterable, Mapping
from types import MappingProxyType
from typing import Any

import torch
from torch import Tensor, nn

from ..._formulas.affine import Rho
from ..._ops.rho import hand_over
from ..._rules import Calibration, PointSet
from ...functional._channels import Terms, following, loaded_terms, saved_terms
from ...nn._base import stored_rho
from .points import loaded_points, saved_points
from .records import as_tensor, from_tensor

FORMAT_VERSION = 4
_TERMS, _POINTS = "channels.", "points."


class RhoTable(nn.Module):
    """`table[site]` reads or sets one ρ; sites that were never set follow `table.default`.

    Every site that the model could have gets a tensor up front. So a call creates no state, a
    checkpoint loads before the first call, and torch.compile sees a change of ρ only as new data.
    """

    # Pickles of format 1 lack these.
    traits: Mapping[str, Any] = MappingProxyType({})  # of the model, as `traits_of` has them
    terms: Mapping[str, Terms] = {}  # of a calibration per channel; replaced, never changed
    points: PointSet | None = None
    # Before format 3, functions of one value were independent, and calibrations made up for it.
    joins_functions = False
    # How often a ρ has left 0, for which a compiled graph has no product.
    departures = 0
    revision = 0  # counts the changes, after each of which a model's spot check starts afresh

    def __init__(self, sites: Iterable[str], default: float) -> None:
        super().__init__()
        self._default, self.joins_functions = stored_rho(default).item(), True
        self.tensors = {site: stored_rho(default) for site in sites}
        self.numbers = dict.fromkeys(self.tensors, self._default)  # for eager calls on the CPU
        self._set_sites: list[str] = []

    def _misfit(self, fitted: Mapping[str, Any]) -> str | None:
        changed = (name for name, now in self.traits.items() if fitted.get(name, now) != now)
        return next((f"{n} was {fitted[n]} and is {self.traits[n]}" for n in changed), None)

    def fit_to(self, sites: Iterable[str], traits: Mapping[str, Any]) -> None:
        """Sites that the model still has keep their values."""
        self.traits = traits
        self.tensors = {
            s: self.tensors[s] if s in self.tensors else stored_rho(self._default) for s in sites
        }
        self.numbers = {site: self.numbers.get(site, self._default) for site in self.tensors}
        self._set_sites = [site for site in self._set_sites if site in self.tensors]

    def blank(self) -> "RhoTable":
        table = RhoTable(self.tensors, 0.0)
        table.traits = self.traits
        return table

    @property
    def is_fitted(self) -> bool:
        return bool(self._set_sites or self.terms or self.points)

    @property
    def default(self) -> float:
        return self._default

    @default.setter
    def default(self, rho: float) -> None:
        self._default, self.revision = stored_rho(rho).item(), self.revision + 1
        for site in self.tensors.keys() - self._set_sites:
            self._store(site, stored_rho(rho))

    def _store(self, site: str, rho: Tensor) -> None:
        if self.numbers[site] == 0 and rho.item() != 0:
            self.departures += 1
        self.tensors[site], self.numbers[site] = hand_over(self.tensors[site], rho), rho.item()

    def reset(self, default: float = 0.0) -> None:
        """Forget the sites' own values, any calibration per channel, and any sigma points."""
        self._set_sites, self.terms, self.points = [], {}, None
        self.default = default

    def calibration(self, rhos: Mapping[str, Rho]) -> Calibration:
        """What a method needs of it. `rhos` is `numbers`, `tensors` or a view of those."""
        return Calibration(rhos, self.terms, self.joins_functions, self.points)

    def follow(self, apply: Callable[[Tensor], Tensor]) -> None:
        """Goes to the device that `Module._apply` moves the model to."""
        self.terms = following(self.terms, apply)
        if self.points is not None:
            self.points = self.points.moved(lambda t: t.to(apply(t.new_empty(0)).device))

    def adopt(
        self,
        rhos: Mapping[str, float],
        terms: Mapping[str, Terms],
        points: PointSet | None,
        default: float | None = None,
    ) -> None:
        """Takes the result of a fit. Other sites keep their ρ, unless `default` is given."""
        if default is not None:
            self.reset(default)
        for site, rho in rhos.items():
            self[site] = rho
        self.terms, self.points, self.revision = dict(terms), points, self.revision + 1

    def _check(self, site: str) -> None:
        if site not in self.tensors:
            raise KeyError(
                f"the model has no site {site!r}; sites look like 'fc.weight' or 'block:add'"
            )

    def __getitem__(self, site: str) -> float:
        self._check(site)
        return self.numbers[site]

    def __setitem__(self, site: str, rho: float | Tensor) -> None:
        self._check(site)
        self._store(site, stored_rho(rho, f"rho of {site!r}"))
        self.revision += 1
        if site not in self._set_sites:
            self._set_sites.append(site)

    def keys(self) -> list[str]:
        """The sites that have a value of their own, so that `dict(table)` shows a calibration."""
        return list(self._set_sites)

    def __iter__(self) -> Any:
        return iter(self.keys())

    def extra_repr(self) -> str:
        parts = [f"default={self.default:g}", f"{len(self._set_sites)} sites set"]
        if self.terms:
            parts.append("per channel")
        if self.points is not None:
            parts.append(f"{len(self.points.weights)} points")
        return ", ".join(parts)

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        destination[prefix + "format_version"] = torch.tensor(FORMAT_VERSION, device="cpu")
        destination[prefix + "default"] = stored_rho(self.default)
        destination[prefix + "joins_functions"] = torch.tensor(self.joins_functions, device="cpu")
        if self.is_fitted:
            destination[prefix + "fitted_to"] = as_tensor(dict(self.traits))
        fitted = saved_terms(self.terms, _TERMS)
        fitted |= {} if self.points is None else saved_points(self.points, _POINTS)
        fitted |= {f"site.{site}": self.tensors[site].clone() for site in self._set_sites}
        destination[prefix + "contents"] = as_tensor({k: list(t.shape) for k, t in fitted.items()})
        destination.update({prefix + key: tensor for key, tensor in fitted.items()})

    def check_state(self, state_dict: Mapping[str, Any], prefix: str) -> None:
        """Raises ValueError if it cannot be loaded."""
        saved = {key[len(prefix) :]: v for key, v in state_dict.items() if key.startswith(prefix)}
        version = int(saved.pop("format_version", FORMAT_VERSION))
        if not 1 <= version <= FORMAT_VERSION:
            raise ValueError(
                f"{prefix}format_version is {version}, but this release of vpkernels reads "
                f"versions 1 to {FORMAT_VERSION}; upgrade it"
            )
        if version >= 3 and prefix + "format_version" in state_dict:
            for key in sorted({"contents", "joins_functions"} - saved.keys()):
                raise ValueError(f"the state lacks {prefix}{key}")
        saved.pop("joins_functions", None)
        contents = from_tensor(saved.pop("contents")) if "contents" in saved else {}
        if not isinstance(contents, dict):
            raise ValueError(f"{prefix}contents is damaged")
        for key, shape in contents.items():
            if key not in saved:
                raise ValueError(f"the state lacks {prefix}{key}")
            if list(saved[key].shape) != shape:
                raise ValueError(f"{prefix}{key} was saved with shape {shape}, and is damaged")
        has_calibration = any(key.startswith(("site.", _TERMS, _POINTS)) for key in saved)
        if "fitted_to" in saved and not has_calibration:
            raise ValueError("the state is that of a calibrated model, but lacks the calibration")
        if "fitted_to" in saved and (misfit := self._misfit(from_tensor(saved.pop("fitted_to")))):
            raise ValueError(f"the calibration is for another model: {misfit} here")
        loaded_terms(state_dict, prefix + _TERMS)
        points = loaded_points(state_dict, prefix + _POINTS)
        for path in (key.rpartition("#")[0] for key in (points.places if points else ())):
            if f"{path}:add" not in self.tensors:  # a site that every module has
                raise ValueError(f"the sigma points are for a model with a module {path!r}")
        for key, value in saved.items():
            if not key.startswith((_TERMS, _POINTS)):
                stored_rho(value, prefix + key)

    def load_state_dict(
        self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False
    ) -> Any:
        """As torch's, except that a state that is refused changes nothing."""
        nn.Module.load_state_dict(self.blank(), state_dict, strict)
        return super().load_state_dict(state_dict, strict, assign)

    def _load_from_state_dict(
        self,
        state_dict: Any,
        prefix: str,
        metadata: Any,
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        saved = {key[len(prefix) :]: v for key, v in state_dict.items() if key.startswith(prefix)}
        if missing := [prefix + key for key in ("format_version", "default") if key not in saved]:
            missing_keys += missing
            unexpected_keys += [prefix + key for key in saved]
            return
        try:
            self.check_state(state_dict, prefix)
        except ValueError as cause:
            return error_msgs.append(str(cause))
        others = "format_version", "fitted_to", "contents", "joins_functions", _TERMS, _POINTS
        self.joins_functions = bool(saved.get("joins_functions", False))
        values = {k: stored_rho(v) for k, v in saved.items() if not k.startswith(others)}
        self.reset(values.pop("default").item())
        self.terms, self.points = loaded_terms(saved, _TERMS), loaded_points(saved, _POINTS)
        for key, value in values.items():
            if key.startswith("site.") and key[len("site.") :] in self.tensors:
                self[key[len("site.") :]] = value
            else:
                unexpected_keys.append(prefix + key)
