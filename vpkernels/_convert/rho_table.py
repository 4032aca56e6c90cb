"""A converted model's ρ, one per site, and its stored format (docs/api.md, "Stored formats")."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from .._ops.rho import hand_over
from ..nn._base import stored_rho

FORMAT_VERSION = 1


class RhoTable(nn.Module):
    """`table[site]` reads or sets one ρ; sites that were never set follow `table.default`.

    Every site that the model could have gets a tensor up front. So a call creates no state, a
    checkpoint loads before the first call, and torch.compile sees a change of ρ only as new data.
    """

    def __init__(self, sites: Iterable[str], default: float) -> None:
        super().__init__()
        self._default = stored_rho(default).item()
        self.tensors = {site: stored_rho(default) for site in sites}
        self.numbers = dict.fromkeys(
            self.tensors, self._default
        )  # eager calls on the CPU read these
        self._set_sites: list[str] = []

    @property
    def default(self) -> float:
        return self._default

    @default.setter
    def default(self, rho: float) -> None:
        self._default = stored_rho(rho).item()
        for site in self.tensors.keys() - self._set_sites:
            self._store(site, stored_rho(rho))

    def _store(self, site: str, rho: Tensor) -> None:
        self.tensors[site], self.numbers[site] = hand_over(self.tensors[site], rho), rho.item()

    def reset(self, default: float = 0.0) -> None:
        """Forget the sites' own values."""
        self._set_sites = []
        self.default = default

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
        if site not in self._set_sites:
            self._set_sites.append(site)

    def keys(self) -> list[str]:
        """The sites that have a value of their own, so that `dict(table)` shows a calibration."""
        return list(self._set_sites)

    def __iter__(self) -> Any:
        return iter(self.keys())

    def extra_repr(self) -> str:
        return f"default={self.default:g}, {len(self._set_sites)} sites set"

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        destination[prefix + "format_version"] = torch.tensor(FORMAT_VERSION, device="cpu")
        destination[prefix + "default"] = stored_rho(self.default)
        for site in self._set_sites:
            destination[f"{prefix}site.{site}"] = self.tensors[site].clone()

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
        version = int(saved.pop("format_version"))
        if version != FORMAT_VERSION:
            error_msgs.append(
                f"{prefix}format_version is {version}, but this release of vpkernels reads "
                f"version {FORMAT_VERSION}; upgrade it"
            )
            return
        values = {key: stored_rho(value, prefix + key) for key, value in saved.items()}
        self.reset(values.pop("default").item())
        for key, value in values.items():
            if key.startswith("site.") and key[len("site.") :] in self.tensors:
                self[key[len("site.") :]] = value
            else:
                unexpected_keys.append(prefix + key)
