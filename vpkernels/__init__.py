"""A trained network's uncertainty in one pass, by propagating means and variances."""

from . import functional, nn, scores
from ._backends.precision import set_full_precision
from ._conformal.fit import conformal
from ._conformal.predictor import Conformal
from ._convert.convert import convert
from ._convert.core.errors import Refusal
from ._convert.rules.table import register_rule
from ._evaluate.adapter import layer_moments
from ._evaluate.auto import auto
from ._evaluate.calibrate import calibrate
from ._evaluate.compare import compare
from ._evaluate.monte_carlo import monte_carlo
from ._evaluate.pool import score_pool
from ._moments import Moments
from ._ops.dispatch import available_backends, backend
from ._options import Probit
from ._tuples import as_tuples
from .nn._base import propagate
from .nn._gaussian import kl_divergence

__version__ = "0.2.0"

__all__ = [
    "Conformal",
    "Moments",
    "Probit",
    "Refusal",
    "as_tuples",
    "auto",
    "available_backends",
    "backend",
    "calibrate",
    "compare",
    "conformal",
    "convert",
    "functional",
    "kl_divergence",
    "layer_moments",
    "monte_carlo",
    "nn",
    "propagate",
    "register_rule",
    "score_pool",
    "scores",
    "set_full_precision",
]
