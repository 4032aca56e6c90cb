"""Class probabilities of a linear layer with many classes, for the price of four more products.

The likeliest classes are integrated by fixed points. All the others join them as one class, within
which a lognormal formula holds. docs/method.md derives it.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from .._backends.reference.affine import without_autocast
from .._moments import Pair, root, widen
from ._logits import MASKED, chunk_elements, normal_points

_LIKELY_CLASSES, _POINTS = 32, 256
_REACH = 2.5  # in stds: the largest of a few dozen draws is about this far out
_CHUNKS = 12  # each holds a few values for every logit, so together they stay within the logits


def _lift(var: Tensor) -> Tensor:
    """How far noise raises the log of a sum of exponentials: v / 2, until one term rules."""
    return torch.where(var < _REACH**2, var / 2, _REACH * root(var) - _REACH**2 / 2)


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
        if torch.compiler.is_compiling():  # a loop over the rows would fix their number
            with without_autocast(var):
                whole = WideLogits(widen(mean), var, weight, input_var)
                result, entropy = whole._of_rows(input_var @ weight.square().T)
            return result.view(shape), entropy.view(shape[:-1])
        elements = max(chunk_elements(mean), mean.numel() // _CHUNKS)
        rows, classes = max(elements // shape[-1], 1), max(elements // weight.shape[1], 1)
        with without_autocast(var):
            # It holds W² v at first. Each chunk's probabilities then take the place of its rows.
            result = torch.empty_like(var)
            for start in range(0, shape[-1], classes):
                block = weight[start : start + classes]
                result[:, start : start + classes] = input_var @ block.square().T
            entropy = var.new_empty(len(var))
            for start in range(0, len(var), rows):
                own = slice(start, start + rows)
                chunk = WideLogits(widen(mean[own]), var[own], weight, input_var[own])
                result[own], entropy[own] = chunk._of_rows(result[own])
        return result.view(shape), entropy.view(shape[:-1])

    def _of_rows(self, unscaled: Tensor) -> Pair:
        """For logits of (rows, classes). `unscaled` is W² v."""
        mean, var, weight, input_var = self
        scale = root(var / (unscaled + torch.finfo(var.dtype).tiny ** 0.5))
        mean = mean.clamp_min(MASKED)
        # A shift that all logits share changes nothing, so they are taken from their expected one.
        centre = (mean.softmax(-1) * scale) @ weight
        moved = centre * input_var
        var = torch.addcmul(var, scale, moved @ weight.T, value=-2)
        var = (var + (centre * moved).sum(-1, keepdim=True)).clamp_min(0)
        lifted = mean + _lift(var)
        likely = lifted.topk(_LIKELY_CLASSES).indices
        shares = lifted.scatter(-1, likely, -math.inf).softmax(
            -1
        )  # of the others, among themselves
        others = (shares * scale) @ weight
        own = weight[likely] * scale.gather(-1, likely)[..., None]
        directions = torch.cat([own, others[:, None]], 1) - centre[:, None]
        directions = directions * root(input_var)[:, None]
        group_var = directions.square().sum(-1, keepdim=True)

        within = (var - group_var[:, -1]).clamp_min(0)
        lifted = (mean + _lift(within)).scatter(-1, likely, -math.inf)
        means = torch.cat([mean.gather(-1, likely), lifted.logsumexp(-1, keepdim=True)], -1)
        deviations = directions @ normal_points(_POINTS, weight.shape[1], var).T
        drawn_var = deviations.square().mean(-1, keepdim=True).clamp_min(1e-30)
        draws = torch.addcmul(means[..., None], deviations, root(group_var / drawn_var))
        probabilities = (logs := draws.log_softmax(1)).exp()
        groups, entropy = probabilities.mean(-1), -(probabilities * logs).sum(1).mean(-1)

        # The others' expected entropy is that of their shares, less half of their mean variance.
        spread = shares.clamp_min(1e-30).log() + within.clamp_max(_REACH**2) / 2
        entropy = entropy - groups[:, -1] * (shares * spread).sum(-1).clamp_max(0)
        return (shares * groups[:, -1:]).scatter(-1, likely, groups[:, :-1]), entropy
