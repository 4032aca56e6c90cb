"""The measure of error, and the spot check that decides by it which method runs.

Other packages use only the names below.
"""

from .fingerprint import Fingerprint
from .full_check import LIMIT
from .measure import (
    Agreement,
    Draws,
    Evidence,
    Halves,
    agreement,
    enough_samples,
    evidence_from,
    log_std_ratio,
    own_error,
    pair_errors,
    pooled,
    variance_floor,
    without_masked,
    worst,
)
from .spot_check import SETTLING_ROWS, SpotCheck
from .targets import MOMENTS, Target, View
from .verdict import Verdict

__all__ = [
    "LIMIT",
    "MOMENTS",
    "SETTLING_ROWS",
    "Agreement",
    "Draws",
    "Evidence",
    "Fingerprint",
    "Halves",
    "SpotCheck",
    "Target",
    "Verdict",
    "View",
    "agreement",
    "enough_samples",
    "evidence_from",
    "log_std_ratio",
    "own_error",
    "pair_errors",
    "pooled",
    "variance_floor",
    "without_masked",
    "worst",
]
