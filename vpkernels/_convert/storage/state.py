"""Saving and loading a converted model's own state (docs/api.md, "Stored formats")."""

import dataclasses
import warnings
from collections import OrderedDict
from collections.abc import Mapping
from typing import Any, NamedTuple

from torch import Tensor, nn

from ..._accuracy import SpotCheck
from ..._methods import Estimator
from ..._reference import ModelCopy, hollow, muted_paths
from ..._rules import Options
from ..choice import Choice, loaded_choice
from .records import as_tensor, from_tensor, loaded_options, saved_options
from .rho_table import RhoTable

_FORMAT_1_OPTIONS = "_weight_var _training _outputs _batch_dim _max_outputs approx method"


class OwnState(NamedTuple):
    """All that a converted model stores beside the weights and the calibration."""

    options: Options
    check: SpotCheck
    choice: Choice | None

    def saved(self) -> dict[str, Tensor]:
        report = {} if self.choice is None else {"report": as_tensor(self.choice)}
        return {**saved_options(self.options), "verdict": as_tensor(self.check.saved()), **report}


def is_own(key: str) -> bool:
    return key in ("options", "report", "verdict") or key.startswith("weight_var.")


def loaded_state(saved: Mapping[str, Any], present: Estimator, table: RhoTable) -> OwnState:
    """Reads a state dict, and raises if any part of it would be refused."""
    try:
        table.check_state(saved, "rho.")
        is_format_3 = int(saved.get("rho.format_version", 0)) >= 3
        if is_format_3 and (lost := [key for key in ("options", "verdict") if key not in saved]):
            raise ValueError(f"the state lacks {lost[0]}")
        options = present.options
        if "options" in saved:
            options = loaded_options(saved, present.options, present.net)
        elif "rho.format_version" in saved:  # format 1, whose method was always a named one
            options = dataclasses.replace(options, falls_back=False)
        muted_paths(Estimator(present.net, options).copy.modules, options)
        check = SpotCheck(options)
        if "verdict" in saved:
            check = SpotCheck.loaded(options, from_tensor(saved["verdict"]))
        choice = loaded_choice(from_tensor(saved["report"])) if "report" in saved else None
    except (ValueError, TypeError, LookupError) as cause:
        raise RuntimeError(f"cannot load this state, and nothing has changed: {cause}") from cause
    return OwnState(options, check, choice)


def load_into_hollow_model(
    state_dict: Mapping[str, Any], net: nn.Module, table: RhoTable, strict: bool
) -> None:
    """Loads the weights and the calibration into a hollow model, to raise what torch would."""
    trial = nn.Module()
    trial.net, trial.rho = ModelCopy(net, None, hollow).root, table.blank()
    rest: Any = OrderedDict((key, value) for key, value in state_dict.items() if not is_own(key))
    rest._metadata = getattr(state_dict, "_metadata", None)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that copying to a meta tensor does nothing
        trial.load_state_dict(rest, strict)


def unpickled(state: dict[str, Any]) -> tuple[nn.Module, OwnState]:
    """Takes the user's model and the converted one's own state out of a pickle of any format."""
    if "_plain" in state:  # format 1
        fields = {name.lstrip("_"): state.pop(name) for name in _FORMAT_1_OPTIONS.split()}
        state |= {"_options": fields, "_source": state.pop("_plain")[0]}
        del state["_flags"], state["_gaussian_parameters"]
    for name in ("_warned", "_revision"):  # which formats 2 and 3 stored, and nothing reads
        state.pop(name, None)
    options, verdict = Options(**state.pop("_options")), state.pop("_verdict", None)
    check = SpotCheck(options) if verdict is None else SpotCheck.loaded(options, verdict)
    return state.pop("_source"), OwnState(options, check, state.pop("report", None))
