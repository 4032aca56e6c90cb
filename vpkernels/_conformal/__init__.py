"""Intervals and sets of classes that hold the targets, from the results of a converted model.

Other packages use only the names below.
"""

from .fit import conformal
from .predictor import Conformal

__all__ = ["Conformal", "conformal"]
