"""Lets released pickles find the classes that they name, where those have moved or are gone."""

import importlib
import sys
from types import ModuleType


class _Discarded:
    """Takes whatever the pickle gives it. Loading the model rebuilds all that was made of it."""

    def __new__(cls, *arguments: object) -> "_Discarded":
        return super().__new__(cls)


_GONE = ModuleType("gone")
vars(_GONE).update(
    dict.fromkeys(("Flag", "Scope", "Uncertain", "UncertainParameter", "View"), _Discarded)
)
_MOVES = {
    "_convert.accuracy": "_accuracy.measure",
    "_convert.rho_table": "_convert.storage.rho_table",
    "_convert.verdict": "_accuracy.verdict",
    "_evaluate.report": "_fit.report",
    # Only format 1 names these.
    "_convert.scope": None,
    "_convert.training_flags": None,
    "_convert.value": None,
}

for _old, _new in _MOVES.items():
    sys.modules[f"{__package__}.{_old}"] = (
        _GONE if _new is None else importlib.import_module(f".{_new}", __package__)
    )
