"""What a call returns, in the form in which it is judged: always as a list of Moments."""

import enum
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._methods import Classification, LogitsPicker, RunRequest, classify, is_float_tensor, scored
from .._moments import Moments, widen
from .._reference import Inputs, Plan, real_positions
from .._rules import Request, Wanted, leaves, moments_in
from ..functional._logits import entropies
from .measure import column_axis

_LEAST_SHARE = 0.05  # a row's mutual information counts as at least this share of the average
_ROUNDING = 1e-6  # in nats: the information is a difference of two entropies in float32
_DIRECTIONS = 4  # along which a covariance is judged


def score_moments(probabilities: Tensor, information: Tensor, dim: int) -> Moments:
    """A classifier's scores as Moments, so that they are judged as any output is.

    With z = 2 √p, the mutual information is about half of the summed variances of z. So the std
    error is that of its root, and the mean error is that of the probabilities in like units.
    """
    information = information + _LEAST_SHARE * information.detach().nanmean() + _ROUNDING
    var = (information * (2 / probabilities.shape[dim])).unsqueeze(dim)
    return Moments(2 * (probabilities + 1e-12).sqrt(), var.expand(probabilities.shape))


def _directions(size: int, like: Tensor) -> Tensor:
    """(size, 4) signs: the first direction is the sum of all values, and the others are random."""
    generator = torch.Generator().manual_seed(0)
    signs = torch.randint(2, (size, _DIRECTIONS), generator=generator, device="cpu") * 2 - 1
    signs[:, 0] = 1
    return signs.to(like.device, like.dtype)


def _projected(y: Tensor, batch_dim: int) -> Tensor:
    rows = widen(y).movedim(batch_dim, 0) if y.dim() > 1 else widen(y).reshape(-1)
    rows = rows.reshape(len(rows), -1)
    return rows @ _directions(rows.shape[1], rows)


def _masked(y: Moments, is_real: Tensor, channels: int | None) -> Moments:
    """With the padding as a logit of −∞ that never moves, which the measure of error leaves out."""
    if y.dim() == 3:
        is_real = is_real.unsqueeze(channels or -1)
    elif y.dim() != 2 or channels:
        return y
    if any(own not in (1, size) for own, size in zip(is_real.shape, y.shape, strict=True)):
        return y
    is_real = is_real.to(y.device)
    return Moments(torch.where(is_real, y.mean, -torch.inf), torch.where(is_real, y.var, 0))


class View(enum.Enum):
    """Which of a model's results is judged."""

    MOMENTS = enum.auto()
    COVARIANCE = enum.auto()
    SCORES = enum.auto()  # of `classify`
    LOGITS = enum.auto()  # the same


class Target(NamedTuple):
    """A view of the model, with the class axis if it is one of `classify`."""

    view: View = View.MOMENTS
    class_dim: int | None = None

    @classmethod
    def fitted_by(cls, class_dim: int | None) -> "Target":
        """What `calibrate` and `auto` fit and judge, given their `class_dim`."""
        return cls() if class_dim is None else cls(View.SCORES, class_dim)

    @property
    def is_classifier(self) -> bool:
        return self.view in (View.SCORES, View.LOGITS)

    def of_classification(self, result: Classification) -> list[Moments]:
        if self.view is View.LOGITS:
            return [result.judged_logits]
        return [score_moments(*result.judged_scores)]

    def estimate(self, run: RunRequest, inputs: Inputs, request: Request) -> list[Moments]:
        if self.is_classifier:
            return self.of_classification(classify(run, inputs, request, self.class_dim))
        outputs = moments_in(run(inputs, request).output)
        if self.view is View.MOMENTS:
            return outputs
        found = run(inputs, request._replace(wanted=Wanted(is_covariance=True))).output
        projected = []
        for y, covariance in zip(outputs, filter(is_float_tensor, leaves(found)), strict=True):
            directions = _directions(covariance.shape[-1], covariance)
            var = (covariance @ directions * directions).sum(-2).clamp_min(0)
            projected.append(Moments(_projected(y.mean, request.options.batch_dim), var))
        return projected

    def sampled(self, batch_dim: int) -> tuple[Callable[[Any], Any], Callable[..., list[Moments]]]:
        """What to make of each draw, and how the moments of that give those that are judged.

        The second function also takes the number of independent draws.
        """
        pick = LogitsPicker(self.class_dim)

        def projections(output: Any) -> list[Tensor]:
            return [_projected(y, batch_dim) for y in leaves(output) if y.is_floating_point()]

        def scores(outputs: list[Moments], count: float) -> list[Moments]:
            probabilities, entropy = (y.mean for y in outputs)
            information = entropies(probabilities, entropy, pick.dim)[1]
            return [score_moments(probabilities, information / (1 - 1 / count), pick.dim)]

        if self.view is View.SCORES:
            return lambda output: scored(pick, output)[1:], scores
        then = {View.COVARIANCE: projections, View.LOGITS: pick}.get(self.view, lambda y: y)
        return then, lambda outputs, count: outputs  # type: ignore[return-value]

    def column_axes(self, plan: Plan, outputs: list[Moments]) -> list[int | None]:
        """Class scores share one floor, and are not judged by column."""
        if self.view is View.SCORES:
            return [None] * len(outputs)
        pairs = zip(outputs, self._channel_axes(plan, len(outputs)), strict=True)
        return [column_axis(y.mean, axis) for y, axis in pairs]

    def _channel_axes(self, plan: Plan, count: int) -> Sequence[int | None]:
        are_known = self.view is View.MOMENTS and len(plan.channel_axes) == count
        return plan.channel_axes if are_known else [None] * count

    def without_padding(self, plan: Plan, inputs: Inputs, outputs: list[Moments]) -> list[Moments]:
        """Sampled moments in which the positions that are padding count for nothing."""
        is_real = real_positions(inputs, plan.mask_position)
        if is_real is None or self.view is View.COVARIANCE:
            return outputs
        axes = self._channel_axes(plan, len(outputs))
        if self.is_classifier:
            axes = [self.class_dim or -1]
        return [_masked(y, is_real, axis) for y, axis in zip(outputs, axes, strict=True)]


MOMENTS: Target = Target()
"""The outputs' moments, as `model(x)` returns them."""
