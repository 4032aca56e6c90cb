"""The equal mixture of several models' results."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from .._convert import ClassDim, Converted, give_own_forward
from .._methods import Classification
from .._moments import Moments, shared, widen
from .._reference import cloned
from .._rules import leaves, map_leaves
from ..functional._checks import pair
from ..nn._base import Switchable


def _deviations(means: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """The members' average, and each one's distance from it. A logit that all mask has none."""
    stack = widen(torch.stack(list(means)))
    centre = stack.mean(0)
    return centre, torch.where(stack == centre, 0, stack - centre)


def _mixed(values: Sequence[Tensor | Moments]) -> Moments:
    """The variance is the members' mean variance plus the variance of their means."""
    means, variances = zip(*[pair(value) for value in values], strict=True)
    centre, deviations = _deviations(means)
    var = (torch.stack(variances) + deviations.square()).mean(0)
    return shared(Moments(centre.to(means[0].dtype), var))


def _mixed_classification(results: Sequence[Classification]) -> Classification:
    logits, expectations, covariances, (dim, *_), (restore, *_) = zip(
        *[result.parts for result in results], strict=True
    )
    probabilities, entropy = (torch.stack(own).mean(0) for own in zip(*expectations, strict=True))

    def covariance() -> Tensor:
        gaps = _deviations([y.mean.movedim(dim, -1) for y in logits])[1]
        within = torch.stack([own() for own in covariances])
        return (within + gaps[..., :, None] * gaps[..., None, :]).mean(0)

    def with_checked_logits() -> Classification | None:
        if not any([result.for_logits for result in results]):  # noqa: C419
            return None
        return _mixed_classification([result.for_logits or result for result in results])

    mixture = Classification(_mixed(logits), (probabilities, entropy), covariance, dim, restore)
    mixture.with_checked_logits = with_checked_logits
    return mixture


def _require_one_shape(by_member: Sequence[Sequence[Any]]) -> None:
    shapes = [[tuple(y.shape) for y in outputs] for outputs in by_member]
    for other in shapes[1:]:
        if other != shapes[0]:
            raise ValueError(f"the members' outputs have shapes {shapes[0]} and {other}")


def _by_name(output: Any, first: Any) -> Any:
    """A member's dict in the first member's order."""
    if type(output) is not dict or type(first) is not dict:
        return output
    if output.keys() != first.keys():
        raise ValueError(f"the members' outputs have names {list(first)} and {list(output)}")
    return {name: _by_name(output[name], first[name]) for name in first}


class Ensemble(Switchable):
    """Called like its `members`, it returns Moments for each floating-point tensor.

    Other tensors, such as indices, have no mixture and become None.
    """

    def __init__(self, members: Sequence[Converted]) -> None:
        super().__init__()
        self.members: Any = nn.ModuleList(members)
        self.training = False
        give_own_forward(self, members[0].forward)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        outputs = [
            member.without_noise(map_leaves(cloned, (args, kwargs)))
            if member.engine.options.noise == ()
            else member(*args, **kwargs)
            for member in self.members
        ]
        by_member = [leaves(_by_name(output, outputs[0])) for output in outputs]
        _require_one_shape(by_member)
        results = iter([self._result(values) for values in zip(*by_member, strict=True)])
        return map_leaves(lambda _: next(results), outputs[0])

    def _result(self, values: Sequence[Any]) -> Any:
        if not values[0].dtype.is_floating_point:
            return None
        return _mixed(values) if self._propagation_on else _mixed(values).mean

    def classify(self, *args: Any, class_dim: ClassDim = "auto", **kwargs: Any) -> Classification:
        """As a converted model's. The mutual information includes the members' disagreement."""
        results = [member.classify(*args, class_dim=class_dim, **kwargs) for member in self.members]
        _require_one_shape([[result.probabilities] for result in results])
        return _mixed_classification(results)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "forward"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        give_own_forward(self, self.members[0].forward)
