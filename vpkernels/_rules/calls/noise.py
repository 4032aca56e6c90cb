"""Dropout functions and our noise layers."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ... import nn as layers
from ...functional._checks import fraction
from ...functional._noise import SELU_FLOOR, alpha_dropout_gain
from ..core.method import Method
from ..core.source import Distribution, Source
from ..core.value import Role, Uncertain, like_of
from .table import rule

MaskShape = Callable[[Sequence[int]], list[int]]


def _drawn(method: Method, source: Source, x: Any) -> Any:
    method.context.note(source)
    out, like = method.noise(source, x), like_of(x)
    if not (like.is_contiguous() and out.like.is_contiguous()):  # torch's result is dense
        out.like = torch.empty_like(like)
    out.role = Role.WEIGHTS if getattr(x, "role", None) is Role.WEIGHTS else None
    return out


def _per_channel(batched_dims: int | None) -> MaskShape:
    def mask_shape(shape: Sequence[int]) -> list[int]:
        kept = 2 if batched_dims in (None, len(shape)) else 1
        return [*shape[:kept], *[1] * (len(shape) - kept)]

    return mask_shape


def _dropout(name: str, mask_shape: MaskShape | None) -> None:
    alpha = "alpha" in name

    @rule(name, is_source=True, is_exact=True, inplace_at=3)
    def apply(
        method: Method,
        input: Any,
        p: float = 0.5,
        training: bool = not alpha,
        inplace: bool = False,
        train: bool | None = None,
    ) -> Any:
        p = fraction(float(p), "p")
        if p == 0 or not method.context.scope.is_on(training if train is None else train):
            return input
        shape = mask_shape and mask_shape(input.shape)
        source = Source(name, Distribution.DROPOUT, p, shape)
        if not alpha:
            return _drawn(method, source, input)
        return (_drawn(method, source, input - SELU_FLOOR) + SELU_FLOOR) * alpha_dropout_gain(p)


_dropout("dropout", None)
_dropout("alpha_dropout", None)
_dropout("dropout1d", _per_channel(3))
_dropout("dropout2d", _per_channel(None))
_dropout("dropout3d", _per_channel(5))
_dropout("feature_dropout", _per_channel(None))
_dropout("feature_alpha_dropout", _per_channel(None))


@rule("rrelu", is_source=True, inplace_at=4)
def _rrelu(
    method: Method,
    input: Any,
    lower: float = 1 / 8,
    upper: float = 1 / 3,
    training: bool = False,
    inplace: bool = False,
) -> Any:
    if training:
        raise method.context.error(
            'calls rrelu with training=True, whose noise has no rule. Use method="sampling"'
        )
    if not isinstance(input, Uncertain):
        return NotImplemented
    return method.context.traced(torch.nn.functional.leaky_relu, input, (lower + upper) / 2)


@rule(layers.GaussianDropout)
def _gaussian_dropout(method: Method, layer: layers.GaussianDropout, input: Any) -> Any:
    source = Source("Gaussian dropout", Distribution.GAUSSIAN_FACTOR, layer.alpha)
    return _drawn(method, source, input) if layer.training and layer.alpha else input


@rule(layers.GaussianNoise)
def _gaussian_noise(method: Method, layer: layers.GaussianNoise, input: Any) -> Any:
    source = Source("Gaussian noise", Distribution.GAUSSIAN_TERM, layer.sigma)
    return _drawn(method, source, input) if layer.training and layer.sigma else input


@rule(layers.Embedding)
def _embedding(method: Method, layer: layers.Embedding, input: Tensor) -> Any:
    if not layer.training or not layer.dropout:
        return NotImplemented
    source = Source("word-type dropout", Distribution.DROPOUT, layer.dropout, None, input)
    return _drawn(method, source, torch.nn.Embedding.forward(layer, input))
