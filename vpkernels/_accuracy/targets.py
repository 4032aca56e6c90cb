"""The results of `model(x)` and of `model.classify(x)`, in the form in which they are judged."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._methods import (
    Estimator,
    LogitsPicker,
    RunningMoments,
    RunRequest,
    classify,
    draws,
    is_float_tensor,
    scored,
)
from .._moments import Moments
from .._reference import Inputs
from .._rules import Request, leaves, moments_in
from ..functional._logits import entropies
from .measure import Halves

_LEAST_SHARE = 0.05  # a row's mutual information counts as at least this share of the average


def score_moments(probabilities: Tensor, information: Tensor, dim: int) -> Moments:
    """A classifier's scores as Moments, so that they are judged as any output is.

    With z = 2 √p, the mutual information is about half of the summed variances of z. So the std
    error is that of its root, and the mean error is that of the probabilities in like units.
    """
    information = information + _LEAST_SHARE * information.detach().mean()
    var = (information * (2 / probabilities.shape[dim])).unsqueeze(dim)
    return Moments(2 * (probabilities + 1e-12).sqrt(), var.expand(probabilities.shape))


class Target(NamedTuple):
    """What is judged: the outputs' moments, or what `classify` returns for this class axis."""

    is_classifier: bool = False
    class_dim: int | None = None

    def estimate(self, run: RunRequest, inputs: Inputs, request: Request) -> list[Moments]:
        if not self.is_classifier:
            return moments_in(run(inputs, request).output)
        result = classify(run, inputs, request, self.class_dim)
        return [score_moments(*result.judged_scores)]

    def sampled(self) -> tuple[Callable[[Any], Any] | None, Callable[..., list[Moments]]]:
        """What to make of each draw, and how the moments of that give those that are judged.

        The second function also takes the number of independent draws.
        """
        if not self.is_classifier:
            return None, lambda outputs, count: outputs
        pick = LogitsPicker(self.class_dim)

        def scores(outputs: list[Moments], count: float) -> list[Moments]:
            probabilities, entropy = (y.mean for y in outputs)
            information = entropies(probabilities, entropy, pick.dim)[1]
            return [score_moments(probabilities, information / (1 - 1 / count), pick.dim)]

        return lambda output: scored(pick, output)[1:], scores

    def doubling_halves(
        self, estimator: Estimator, inputs: Inputs, seed: int
    ) -> Iterator[list[Halves]]:
        """The reference's halves for each output: of 16 draws, then 32, 64 and so on."""
        (then, judged), plan = self.sampled(), estimator.plans.plan_for(inputs)
        totals: list[list[RunningMoments]] = [[], []]
        for count, output in enumerate(draws(estimator, plan, inputs, seed, then), 1):
            tensors = list(filter(is_float_tensor, leaves(output)))
            half = totals[count % 2] = totals[count % 2] or [RunningMoments() for _ in tensors]
            with torch.no_grad():
                for total, tensor in zip(half, tensors, strict=True):
                    total.add(tensor[None])
            if count >= 16 and count & (count - 1) == 0:
                both = [judged([total.moments() for total in own], count / 2) for own in totals]
                yield [Halves(pair, (count // 2,) * 2) for pair in zip(*both, strict=True)]


MOMENTS: Target = Target()
"""The outputs' moments, as `model(x)` returns them."""
