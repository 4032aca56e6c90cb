"""The measure of error, and the spot check that decides by it which method runs.

Other packages use only the names below.
"""

from .measure import (
    Agreement,
    Halves,
    Sampler,
    agreement,
    enough_samples,
    log_std_ratio,
    own_error,
    pair_errors,
    pooled,
    row_errors,
    variance_floor,
    without_masked,
    worst,
)
from .spot_check import LIMIT, SETTLING_ROWS, CheckedCall, SpotCheck
from .targets import MOMENTS, Target
from .verdict import Verdict

__all__ = [
    "LIMIT",
    "MOMENTS",
    "SETTLING_ROWS",
    "Agreement",
    "CheckedCall",
    "Halves",
    "Sampler",
    "SpotCheck",
    "Target",
    "Verdict",
    "agreement",
    "enough_samples",
    "log_std_ratio",
    "own_error",
    "pair_errors",
    "pooled",
    "row_errors",
    "variance_floor",
    "without_masked",
    "worst",
]
