"""Scoring a pool of inputs by the results of a converted model.

Other packages use only the names below.
"""

from .score import score_pool

__all__ = ["score_pool"]
