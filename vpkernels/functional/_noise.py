"""Noise sources. Masks shared over a channel or a word type have the same moments per element."""

from .._formulas.affine import dropout_var
from .._moments import Moments, widen
from ._checks import Value, fraction, non_negative, pair, unpack

SELU_FLOOR = -1.7580993408473766


def dropout(x: Value, p: float = 0.5, training: bool = True, inplace: bool = False) -> Moments:
    """Mean m and variance (v + p m²) / (1 − p). Moments are never changed in place."""
    p = fraction(p, "p")
    if not training or p == 0:
        return Moments(*pair(x))
    if p == 1:
        return Moments(*pair(x)) * 0
    mean, var = unpack(x)
    return Moments(mean, dropout_var(mean, var, p))


dropout1d = dropout2d = dropout3d = dropout


def alpha_dropout_gain(p: float) -> float:
    """Alpha dropout is gain · (dropout(x − floor) + floor), with SELU's floor."""
    return ((1 - p) / (1 + p * SELU_FLOOR**2)) ** 0.5


def alpha_dropout(
    x: Value, p: float = 0.5, training: bool = True, inplace: bool = False
) -> Moments:
    """Unlike torch's function, this one is on unless `training` is False, as `dropout` is."""
    if fraction(p, "p") == 0 or not training:
        return Moments(*pair(x))
    return (dropout(Moments(*pair(x)) - SELU_FLOOR, p) + SELU_FLOOR) * alpha_dropout_gain(p)


def gaussian_dropout(x: Value, alpha: float) -> Moments:
    """Multiply by N(1, alpha)."""
    mean, var = pair(x)
    return Moments(mean, var + non_negative(alpha, "alpha") * (var + widen(mean).square()))


def gaussian_noise(x: Value, sigma: float) -> Moments:
    """Add N(0, sigma²)."""
    mean, var = pair(x)
    return Moments(mean, var + non_negative(sigma, "sigma") ** 2)
