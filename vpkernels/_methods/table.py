"""The table of methods. A new method is a folder beside this file and a row in it."""

from collections.abc import Callable
from typing import NamedTuple

from .._compat import is_eager
from .._rules import Method, Request
from .adjoint.method import Adjoint
from .forward.channels import PerChannel
from .forward.method import Forward
from .points.method import StackedPoints, TapedPoints
from .sampling.stacked import Stacked
from .sampling.taped import Taped


class MethodEntry(NamedTuple):
    """What the rest of the converter needs to know about a method."""

    make: Callable[[Request], Method]  # the method for one call
    is_sampled: bool = False  # it runs the model's own calls, so any op works
    draws: bool = False  # true samples, so it has all of the noise and may fall back on a loop
    exports: bool = False  # and compiles, and has gradients
    can_be_calibrated: bool = False
    passes_per_output: float = 0.0  # the least that each value in a row costs, in plain passes


def _forward(request: Request) -> Method:
    return PerChannel(request) if request.calibration.terms else Forward(request)


def _sampling(request: Request) -> Method:
    return Taped(request) if is_eager() and not request.is_small else Stacked(request)


def _points(request: Request) -> Method:
    return TapedPoints(request) if is_eager() and not request.is_small else StackedPoints(request)


METHODS: dict[str, MethodEntry] = {
    "forward": MethodEntry(_forward, exports=True, can_be_calibrated=True),
    "adjoint": MethodEntry(Adjoint, passes_per_output=0.5),
    "points": MethodEntry(_points, is_sampled=True, exports=True, can_be_calibrated=True),
    "sampling": MethodEntry(_sampling, is_sampled=True, draws=True, exports=True),
}


def method_entry(name: str) -> MethodEntry:
    if name not in METHODS:
        raise ValueError(f"method must be one of {list(METHODS)}, got {name!r}")
    return METHODS[name]
