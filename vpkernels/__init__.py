"""A trained network's uncertainty in one pass, by propagating means and variances."""

from . import _dynamo_patches, _moved, functional, nn, scores  # noqa: F401
from ._backends.precision import set_full_precision
from ._conformal import Conformal, conformal
from ._convert import convert
from ._ensembles import classify, ensemble
from ._fit import auto, calibrate, compare, layer_moments, monte_carlo
from ._moments import Moments
from ._onnx import to_onnx
from ._ops.dispatch import available_backends, backend
from ._options import Probit
from ._pools import score_pool
from ._rules import Refusal, register_rule
from ._tuples import as_tuples
from .nn._base import propagate
from .nn._gaussian import kl_divergence

_dynamo_patches.mend_dynamo()

__version__ = "0.3.0"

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
    "classify",
    "compare",
    "conformal",
    "convert",
    "ensemble",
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
    "to_onnx",
]
