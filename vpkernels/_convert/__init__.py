"""The module that users hold: its options, its storage and its compiling.

Its `Engine` serves the packages above. They use only the names below.
"""

from .batches import Batch, BatchReader, as_call, bar, on_device_of
from .choice import Candidate, Choice
from .compiling import give_own_forward
from .conversion import convert
from .engine import ClassDim
from .model import Converted, converted, twin_of
from .storage.records import as_tensor, from_tensor
from .storage.state import OwnState
from .weight_var import checked_weight_var

__all__ = [
    "Batch",
    "BatchReader",
    "Candidate",
    "Choice",
    "ClassDim",
    "Converted",
    "OwnState",
    "as_call",
    "as_tensor",
    "bar",
    "checked_weight_var",
    "convert",
    "converted",
    "from_tensor",
    "give_own_forward",
    "on_device_of",
    "twin_of",
]
