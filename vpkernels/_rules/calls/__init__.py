"""Translations of torch calls into verbs of Method, by family. The maths is in vp.functional."""

from . import (  # noqa: F401
    activations,
    affine,
    arithmetic,
    attention,
    masks,
    moves,
    noise,
    recurrent,
    writes,
)
from .table import index_python_methods

index_python_methods()
