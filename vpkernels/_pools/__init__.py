"""Scoring a pool of inputs by the results of any model with moments.

Other packages use only the names below.
"""

from .score import score_pool

__all__ = ["score_pool"]
