"""The errors by which the converter declines to give a number that might be wrong."""

from torch import nn

from ..._refusal import Refusal


class Unsupported(Refusal, NotImplementedError):
    """The model does something that this method cannot follow."""


class NeedsCalibration(Unsupported):
    """The forward method follows this model only once it is calibrated per channel."""


class NeedsOption(Refusal, ValueError):
    """The user has to say what is wanted, with an option of `vp.convert`."""


class UnsupportedObject(Refusal, TypeError):
    """The model, an argument or an output is a kind of object that cannot be followed."""


def describe(path: str, module: nn.Module) -> str:
    """How a message names a module."""
    kind = type(module).__name__
    return f"module {path!r} ({kind})" if path else f"the top-level module ({kind})"
