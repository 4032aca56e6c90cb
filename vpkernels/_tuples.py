"""`vp.as_tuples`: a model whose results hold no class of ours, for exports and frameworks."""

from collections.abc import Mapping
from typing import Any

from torch import nn

from ._convert import give_own_forward
from ._moments import Moments


def _plain(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, Moments | tuple | list):
        return tuple([_plain(item) for item in value])
    return value


class _AsTuples(nn.Module):
    """Calls a model, and returns its result in plain tuples and dicts."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model, self.training = model, model.training
        give_own_forward(self, model.forward)

    @property
    def config(self) -> Any:
        """Hugging Face's Trainer reads it."""
        return self.model.config

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return _plain(self.model(*args, **kwargs))


def as_tuples(model: nn.Module) -> nn.Module:
    """Wraps `model` so that it returns the tuple `(mean, var)` in place of each `Moments`.

    A program that is exported from the result loads where vpkernels is not installed, and Hugging
    Face's Trainer can gather its results. Named tuples become plain tuples too, and mappings become
    dicts.
    """
    return _AsTuples(model)
