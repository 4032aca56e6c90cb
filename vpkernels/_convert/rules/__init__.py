"""What each torch function does to an uncertain value, by family."""

from . import activations, affine, arithmetic, attention, moves, noise, recurrent  # noqa: F401
from .table import index_python_methods

index_python_methods()
