"""Class probabilities of a linear layer with many classes, for the price of four more products.

The likeliest classes are integrated by fixed points. All the others join them as one class, within
which a lognormal formula holds. docs/method.md derives it.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from .._formulas.affine import std_of, without_autocast
from .._moments import Pair, widen
from ._logits import MASKED, chunk_elements, normal_points

_LIKELY_CLASSES, _POINTS = 32, 256
_REACH = 2.5  # in stds: the largest of a few dozen draws is about this far out
_CHUNKS = 24  # each holds a dozen values for every logit, and the allocator keeps as many again


def _lifted(mean: Tensor, var: Tensor) -> Tensor:
    """What a logit counts for in a sum of many exponentials: m + v / 2, until one term rules."""
    std = std_of(var)
    reach = std.clamp_max(_REACH)
    return torch.addcmul(mean, reach, torch.add(std, reach, alpha=-0.5))


def _dot(a: Tensor, b: Tensor) -> Tensor:
    """Along the last axis, which is kept. As a product it is one launch, and needs no temporary."""
    return (a.unsqueeze(-2) @ b.unsqueeze(-1)).squeeze(-1)


class WideLogits(NamedTuple):
    """Gaussian logits that a linear layer has made of independent inputs. Classes come last."""

    mean: Tensor
    var: Tensor  # the weights are scaled, for each position, to give these
    weight: Tensor  # (classes, inputs)
    input_var: Tensor

    def expectations(self) -> Pair:
        """Of the softmax, and of its entropy."""
        shape, weight = self.mean.shape, widen(self.weight)
        mean, var, input_var = (
            t.reshape(-1, t.shape[-1]) for t in (self.mean, self.var, self.input_var)
        )
        whole = WideLogits(mean, var, weight, input_var)
        with without_autocast(var):
            # Under a compiler, a loop over the rows would fix their number.
            if torch.compiler.is_compiling() or whole._is_small():
                result, entropy = whole._of_rows(input_var @ weight.square().T)
            else:
                result, entropy = whole._in_chunks()
        return result.view(shape), entropy.view(shape[:-1])

    def _is_small(self) -> bool:
        largest = max(len(self.mean) * self._row_size(), self.weight.numel())
        return largest <= chunk_elements(self.mean)

    def _row_size(self) -> int:
        """The most values that one row needs: its logits, or its likely classes' weights."""
        return max(len(self.weight), _LIKELY_CLASSES * max(self.weight.shape[1], _POINTS))

    def _in_chunks(self) -> Pair:
        mean, var, weight, input_var = self
        elements = max(chunk_elements(mean), mean.numel() // _CHUNKS)
        rows, classes = (max(elements // size, 1) for size in (self._row_size(), weight.shape[1]))
        # It holds W² v at first. Each chunk's probabilities then take the place of its rows.
        result, entropy = torch.empty_like(var), var.new_empty(var.shape[:1])
        for start in range(0, len(weight), classes):
            own = slice(start, start + classes)
            result[:, own] = input_var @ weight[own].square().T
        for start in range(0, len(var), rows):
            own = slice(start, start + rows)
            chunk = WideLogits(mean[own], var[own], weight, input_var[own])
            result[own], entropy[own] = chunk._of_rows(result[own])
        return result, entropy

    def _of_rows(self, unscaled: Tensor) -> Pair:
        """For logits of (rows, classes). `unscaled` is W² v."""
        mean, var, weight, input_var = self
        scale = std_of(var / (unscaled + torch.finfo(var.dtype).tiny ** 0.5))
        mean, input_std = widen(mean).clamp_min(MASKED), std_of(input_var)
        # A shift that all logits share changes nothing, so they are taken from their expected one.
        centre = (mean.softmax(-1) * scale) @ weight
        moved = centre * input_var
        var = torch.addcmul(var, scale, moved @ weight.T, value=-2)
        var = (var + _dot(centre, moved)).clamp_min(0)
        lifted = _lifted(mean, var)
        likely = lifted.topk(_LIKELY_CLASSES).indices
        mean, likely_mean = mean.scatter(-1, likely, 2 * MASKED), mean.gather(-1, likely)
        shares = lifted.scatter(-1, likely, 2 * MASKED).softmax(-1)  # within the other classes
        others = (shares * scale) @ weight
        own = weight[likely] * scale.gather(-1, likely)[..., None]
        directions = (torch.cat([own, others[:, None]], 1) - centre[:, None]) * input_std[:, None]
        group_var = _dot(directions, directions)

        within = (var - group_var[:, -1]).clamp_min(0)
        means = torch.cat([likely_mean, _lifted(mean, within).logsumexp(-1, keepdim=True)], -1)
        deviations = directions @ normal_points(_POINTS, weight.shape[1], var).T
        factors = std_of(group_var / (_dot(deviations, deviations) + 1e-30))
        draws = torch.addcmul(means[..., None], deviations, factors, value=_POINTS**0.5)
        probabilities = (logs := draws.log_softmax(1)).exp()
        groups = probabilities.mean(-1)
        negentropy = _dot(probabilities.flatten(1), logs.flatten(1)) / _POINTS

        # The others' expected entropy is that of their shares, less half of their mean variance.
        spread = torch.add((shares + 1e-30).log(), within.clamp_max(_REACH**2), alpha=0.5)
        negentropy = torch.addcmul(negentropy, groups[:, -1:], _dot(shares, spread).clamp_max(0))
        return (shares * groups[:, -1:]).scatter(-1, likely, groups[:, :-1]), -negentropy[:, 0]
