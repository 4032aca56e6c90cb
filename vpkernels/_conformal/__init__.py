"""Intervals and sets of classes that hold the targets, for any model with moments.

Other packages use only the names below.
"""

from .fit import conformal
from .predictor import Conformal

__all__ = ["Conformal", "conformal"]
