"""How the public functions pass on the mark of shared noise, which the layers look for."""

import functools
from collections.abc import Callable
from typing import Any

from .._moments import Moments, derived, shared

# Affine maps and pools mark their own results, since only some of their calls mix values.
_MIXING = """
    layer_norm group_norm instance_norm rms_norm softmax log_softmax matmul interpolate lstm_cell
    gru_cell dropout1d dropout2d dropout3d
"""


def _passing_on(function: Callable[..., Any], mixes: bool) -> Callable[..., Any]:
    def mark(result: Moments, operands: Any) -> Moments:
        return shared(result) if mixes else derived(result, *operands)

    @functools.wraps(function)
    def marking(*args: Any, **kwargs: Any) -> Any:
        result = function(*args, **kwargs)
        if isinstance(result, Moments):
            return mark(result, (*args, *kwargs.values()))
        for part in result:  # a cell's states, or a sequence with its lengths
            if isinstance(part, Moments):
                given = [x[0] if isinstance(x, tuple) else x for x in (*args, *kwargs.values())]
                mark(part, given)
        return result

    return marking


def pass_marks_on(namespace: dict[str, Any]) -> None:
    for name in namespace["__all__"]:
        namespace[name] = function = _passing_on(namespace[name], name in _MIXING.split())
        function.__name__ = function.__qualname__ = name
        # Dynamo compiles one piece of code at most eight times.
        function.__code__ = function.__code__.replace(co_name=name)
        function.__module__ = namespace["__name__"]
