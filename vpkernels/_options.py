"""The choice of activation and approximation, as users name it and as kernels take it."""

import math
from dataclasses import dataclass
from typing import Literal, NamedTuple

# The numbers match the enums in csrc/problems.h. Cubature has no kernel.
IDENTITY, RELU, SIGMOID, TANH, GELU, SILU = range(6)  # the last two with EXACT only
EXACT, PROBIT, TAYLOR, CUBATURE = range(4)
LSTM, GRU, RNN_TANH, RNN_RELU = range(4)


class Shape:
    """The activations that have parameters or knots of their own."""

    LEAKY_RELU, CLAMP, HARDSIGMOID, HARDSWISH, ELU, SOFTPLUS = range(6)


GATE_COUNTS = {LSTM: 4, GRU: 3, RNN_TANH: 1, RNN_RELU: 1}


@dataclass(frozen=True)
class Probit:
    """The probit rule for sigmoid and tanh with its constant c, in σ(m / √(1 + c v))."""

    c: float = math.pi / 8

    def __post_init__(self) -> None:
        if not 0 < self.c < math.inf:
            raise ValueError(f"Probit: c must be positive and finite, got {self.c}")


Approx = Literal["exact", "probit", "taylor", "cubature"] | Probit


class Activation(NamedTuple):
    function: int
    approx: int
    probit_scale: float


NO_ACTIVATION = Activation(IDENTITY, EXACT, math.pi / 8)

_FUNCTIONS = {None: IDENTITY, "relu": RELU, "sigmoid": SIGMOID, "tanh": TANH}
_APPROXIMATIONS = {"exact": EXACT, "probit": PROBIT, "taylor": TAYLOR, "cubature": CUBATURE}
_USUAL = {name: Activation(number, EXACT, math.pi / 8) for name, number in _FUNCTIONS.items()}


def activation_for(activation: str | None, approx: Approx) -> Activation:
    if not (activation is None or (isinstance(activation, str) and activation in _FUNCTIONS)):
        raise ValueError(f"activation must be one of {list(_FUNCTIONS)}, got {activation!r}")
    if approx == "exact":
        return _USUAL[activation]
    if isinstance(approx, Probit):
        return Activation(_FUNCTIONS[activation], PROBIT, approx.c)
    if not isinstance(approx, str) or approx not in _APPROXIMATIONS:
        raise ValueError(
            f"approx must be one of {list(_APPROXIMATIONS)} or a vp.Probit, got {approx!r}"
        )
    return Activation(_FUNCTIONS[activation], _APPROXIMATIONS[approx], math.pi / 8)
