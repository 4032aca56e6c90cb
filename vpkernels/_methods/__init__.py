"""Running a model on uncertain values, with one folder for each method.

`intercept/` runs the user's forward, and an `Estimator` makes one call by any method. Other
packages use only the names below.
"""

from .classification import Classification, LogitsPicker, RunRequest, classify, scored
from .estimator import Estimate, Estimator
from .intercept.run import Run
from .sampler import batched, estimate, is_float_tensor, looped, sample
from .table import METHODS, method_entry

__all__ = [
    "METHODS",
    "Classification",
    "Estimate",
    "Estimator",
    "LogitsPicker",
    "Run",
    "RunRequest",
    "batched",
    "classify",
    "estimate",
    "is_float_tensor",
    "looped",
    "method_entry",
    "sample",
    "scored",
]
