"""Ensembles, and one way to use any model with moments: converted, compiled, of layers, or mixed.

Other packages use only the names below.
"""

from .any_model import classify, ensemble, members_of, twin_with_moments, with_moments
from .mixture import Ensemble

__all__ = ["Ensemble", "classify", "ensemble", "members_of", "twin_with_moments", "with_moments"]
