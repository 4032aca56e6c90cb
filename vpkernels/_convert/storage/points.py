"""Sigma points as tensors of a state dict (docs/api.md, "Stored formats")."""

import re
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from ..._rules import Place, PointSet, Readout, is_plain
from ...functional._channels import loaded_terms, saved_terms

_POSITIVE = "weights", "var_weights", "units", "share", "floor"


def _tensors_of(record: Place | Readout, prefix: str) -> dict[str, Tensor]:
    fields = record._asdict()
    fields["axis"] = torch.tensor(record.axis or 0, device="cpu")  # 0 stands for none
    return {f"{prefix}/{k}": value.clone() for k, value in fields.items() if is_plain(value)}


def saved_points(points: PointSet, prefix: str) -> dict[str, Tensor]:
    saved = {f"{prefix}weights": points.weights.clone()}
    for key, place in points.places.items():
        saved |= _tensors_of(place, f"{prefix}place.{key}")
    for index, readout in points.readouts.items():
        saved |= _tensors_of(readout, f"{prefix}readout.{index}")
    terms = {str(index): r.terms for index, r in points.readouts.items() if r.terms is not None}
    return saved | saved_terms(terms, f"{prefix}terms.")


def _checked(key: str, value: Tensor) -> Any:
    name = re.split(r"[./]", key)[-1]
    if name == "axis":
        return int(value) or None
    if not (value.isfinite() & ((value > 0) | (name not in _POSITIVE))).all():
        raise ValueError(f"{key} is not a valid number of a sigma point")
    with torch.inference_mode(False):
        return value.detach().to(torch.float32, copy=True)


def _records(saved: Mapping[str, Tensor], prefix: str) -> dict[str, dict[str, Any]]:
    """The fields of each record whose keys start so."""
    records: dict[str, dict[str, Any]] = {}
    for key, value in saved.items():
        if key.startswith(prefix):
            name, _, field = key.removeprefix(prefix).rpartition("/")
            records.setdefault(name, {})[field] = _checked(key, value)
    return records


def loaded_points(saved: Mapping[str, Tensor], prefix: str) -> PointSet | None:
    """None if the state has no points. It raises ValueError unless they are whole."""
    if not any(key.startswith(prefix) for key in saved):
        return None
    terms = loaded_terms(saved, f"{prefix}terms.")
    try:
        places = {k: Place(**own) for k, own in _records(saved, f"{prefix}place.").items()}
        readouts = {
            int(index): Readout(**own, terms=terms.get(index))
            for index, own in _records(saved, f"{prefix}readout.").items()
        }
        weights = _checked(f"{prefix}weights", saved[f"{prefix}weights"])
    except (TypeError, KeyError) as cause:
        raise ValueError(f"the state lacks a part of its sigma points ({cause})") from cause
    return PointSet(weights, places, readouts)
