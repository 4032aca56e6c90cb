"""Sources of noise."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ... import functional as vf
from ... import nn as layers
from ..._moments import Moments, zero_var
from ...functional._checks import fraction, pair
from ...functional._noise import SELU_FLOOR, alpha_dropout_gain
from ..scope import active
from ..value import Uncertain
from .table import NoRule, named, rule

MaskShape = Callable[[Sequence[int]], list[int]]

DROPOUT_FUNCTIONS: list[Any] = []
"""All take (input, p, training)."""


def _per_channel(batched_dims: int | None) -> MaskShape:
    def mask_shape(shape: Sequence[int]) -> list[int]:
        kept = 2 if batched_dims in (None, len(shape)) else 1
        return [*shape[:kept], *[1] * (len(shape) - kept)]

    return mask_shape


def _dropout(name: str, mask_shape: MaskShape | None) -> None:
    alpha = "alpha" in name

    @rule(name, takes_values=True, is_source=True, inplace_at=3)
    def apply(
        input: Any,
        p: float = 0.5,
        training: bool = not alpha,
        inplace: bool = False,
        train: bool | None = None,
    ) -> Any:
        run = active.run
        is_on = (training if train is None else train) or run.scope.forces_dropout
        if fraction(p, "p") == 0 or not is_on:
            return input
        shape = mask_shape and mask_shape(input.shape)
        run.note_source(name, shared=mask_shape is not None and shape != list(input.shape))
        if not alpha:
            return run.dropout(input, p, shape)
        shifted = Uncertain(Moments(*pair(run.lower(input))) - SELU_FLOOR)
        return (run.dropout(shifted, p, shape).moments + SELU_FLOOR) * alpha_dropout_gain(p)

    DROPOUT_FUNCTIONS.extend([*named(name), *named(name + "_")])


_dropout("dropout", None)
_dropout("alpha_dropout", None)
_dropout("dropout1d", _per_channel(3))
_dropout("dropout2d", _per_channel(None))
_dropout("dropout3d", _per_channel(5))
_dropout("feature_dropout", _per_channel(None))
_dropout("feature_alpha_dropout", _per_channel(None))


@rule(Tensor.bernoulli_, is_source=True, in_place=True)
def _bernoulli_mask(input: Any, p: Any = 0.5, generator: Any = None) -> Moments:
    """How torchvision and timm draw the masks of stochastic depth and locked dropout."""
    like = pair(input)[0]
    if not isinstance(p, float | int):
        raise NoRule("with a tensor of probabilities")
    active.run.note_source("bernoulli mask", shared=True)
    var = zero_var(like) + fraction(p, "p") * (1 - p)
    return active.run.add_noise(Moments(torch.full_like(like, p), var), var)


@rule("rrelu", takes_values=True, is_source=True, inplace_at=4)
def _rrelu(
    input: Any,
    lower: float = 1 / 8,
    upper: float = 1 / 3,
    training: bool = False,
    inplace: bool = False,
) -> Any:
    if training:
        raise active.run.error("calls rrelu with training=True, whose noise has no rule")
    return active.run.traced(F.leaky_relu, input, (lower + upper) / 2)


def _added(x: Any, noisy: Callable[[Moments], Moments], kind: str) -> Moments:
    mean, var = pair(x)
    out = noisy(Moments(mean.clone(), var))
    active.run.note_source(kind)
    return active.run.add_noise(out, (out.var - var).clamp_min(0))


@rule(layers.GaussianDropout)
def _gaussian_dropout(layer: layers.GaussianDropout, input: Any) -> Any:
    if not layer.training or layer.alpha == 0:
        return input
    return _added(input, lambda x: vf.gaussian_dropout(x, layer.alpha), "Gaussian dropout")


@rule(layers.GaussianNoise)
def _gaussian_noise(layer: layers.GaussianNoise, input: Any) -> Any:
    if not layer.training or layer.sigma == 0:
        return input
    return _added(input, lambda x: vf.gaussian_noise(x, layer.sigma), "Gaussian noise")


@rule(layers.Embedding)
def _embedding(layer: layers.Embedding, input: Tensor) -> Any:
    vectors = torch.nn.Embedding.forward(layer, input)
    if not layer.training or not layer.dropout:
        return vectors
    active.run.note_source("word-type dropout", shared=True)
    return active.run.word_dropout(vectors, input, layer.dropout)
