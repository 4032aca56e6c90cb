"""`model.classify`: class probabilities and their scores, by any method, from one run."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._moments import Moments, widen
from .._reference import Inputs
from .._rules import Request, Wanted, logits_in
from .._seeding import next_key
from ..functional._logits import entropies, gaussian_logits, with_other_class
from .estimator import Estimate
from .table import method_entry

RunRequest = Callable[[Inputs, Request], Estimate]


class Classification:
    """What `model.classify` returns. K is the number of classes.

    Attributes:
        logits: Their mean and variance, in the model's own shape.
        probabilities: The expected softmax, in that shape. For one logit, its expected sigmoid.
        entropy: The entropy of `probabilities` in nats, without the class axis.
        mutual_information: BALD: how much of that entropy is disagreement between samples.
    """

    def __init__(
        self,
        logits: Moments,
        expectations: tuple[Tensor, Tensor],
        covariance: Callable[[], Tensor],
        dim: int,
        restore: Callable[[Tensor], Tensor],
    ) -> None:
        self.parts = logits, expectations, covariance, dim, restore  # for an ensemble to mix
        self._all, self._dim, self._covariance = expectations[0], dim, covariance
        self._is_unbatched = (
            len(restore(logits.mean).shape) < logits.mean.dim() and logits.shape[dim] > 1
        )
        self.judged_logits, self._restore = logits, restore  # with a row axis and a class axis
        # The scores are checked at the call, and the logits when they are read.
        self.with_checked_logits: Callable[[], Classification | None] | None = None
        own = self._all.narrow(dim, 1, 1) if logits.shape[dim] == 1 else self._all
        self.probabilities = restore(own)
        scores = entropies(*expectations, dim)
        self.judged_scores = self._all, scores[1], dim  # with a row axis and every class
        self.entropy, self.mutual_information = (s[0] if self._is_unbatched else s for s in scores)

    @functools.cached_property
    def for_logits(self) -> "Classification | None":
        """Another result, if the logits' own check has sent the model over to sampling."""
        return self.with_checked_logits() if self.with_checked_logits else None

    @functools.cached_property
    def logits(self) -> Moments:
        other = self.for_logits
        return self.judged_logits.rearrange(self._restore) if other is None else other.logits

    @functools.cached_property
    def covariance(self) -> Tensor:
        """The logits' covariance, as (*positions, K, K). It is computed when it is first read."""
        if self.for_logits is not None:
            return self.for_logits.covariance
        return self._covariance()[0] if self._is_unbatched else self._covariance()

    def log_likelihood(self, labels: Tensor) -> Tensor:
        """The log of each label's probability. `labels` has the shape of `entropy`.

        For a text these are the next tokens; torch's `ignore_index`, −100, gives 0.
        """
        if labels.shape != self.entropy.shape or labels.is_floating_point():
            raise ValueError(
                f"labels must be class indices of shape {tuple(self.entropy.shape)}, "
                f"got {labels.dtype} of shape {tuple(labels.shape)}"
            )
        labels = labels.to(self._all.device, torch.int64)
        index = torch.where(labels == -100, 0, labels)[None if self._is_unbatched else ...]
        chosen = self._all.gather(self._dim, index.unsqueeze(self._dim)).view(labels.shape)
        return torch.where(labels == -100, 0, chosen.log())

    def __repr__(self) -> str:
        shape = tuple(self._restore(self.judged_logits.mean).shape)
        return f"<classification of logits of shape {shape}>"


class LogitsPicker:
    """Finds the logits in a model's output, and gives them a row axis and a class axis."""

    def __init__(self, class_dim: int | None) -> None:
        self.class_dim, self.dim = class_dim, 0
        self.restore: Callable[[Tensor], Tensor] = lambda t: t

    def __call__(self, output: Any) -> Any:
        found = logits_in(output)
        if len(found) != 1:
            raise ValueError(
                f"classify needs one floating-point output, or one named logits, but the model has "
                f"{len(found)}. Choose it with vp.convert(net, outputs=...)"
            )
        (logits,), axes = found, len(found[0].shape)
        if self.class_dim is None:
            self.dim, self.restore = axes, lambda t: t[..., 0]
            return logits[..., None]
        if not -axes <= self.class_dim < axes:
            raise ValueError(
                f"class_dim={self.class_dim} is no axis of {tuple(logits.shape)} logits"
            )
        if axes > 1:
            self.dim = self.class_dim % axes
            return logits
        if self.class_dim == -1:
            raise ValueError(
                f"the logits have shape {tuple(logits.shape)}: pass class_dim=None if each is a "
                "row's single logit, or class_dim=0 if they are the classes of one input"
            )
        self.dim, self.restore = 1, (lambda t: t[0]) if len(logits) > 1 else lambda t: t[..., 0]
        return logits[None]


def scored(pick: LogitsPicker, output: Any) -> tuple[Tensor, ...]:
    """One draw's logits, probabilities and entropy."""
    logits = pick(output)
    z = widen(logits)
    z = torch.cat([torch.zeros_like(z), z], pick.dim) if z.shape[pick.dim] == 1 else z
    logs = z.log_softmax(pick.dim).clamp_min(-1e30)  # a masked class adds 0 · −10³⁰ to the entropy
    return logits, logs.exp(), -(logs.exp() * logs).sum(pick.dim)


def _sampled(
    run: RunRequest, inputs: Inputs, request: Request, pick: LogitsPicker
) -> tuple[Any, ...]:
    seed = request.options.seed
    if seed is None and method_entry(request.options.method).draws:
        seed = next_key(None)
    request = request._replace(options=dataclasses.replace(request.options, seed=seed, batch_dim=0))

    def by_position(output: Any) -> Tensor:
        return pick(output).movedim(pick.dim, -1).flatten(0, -2)

    def covariance() -> Tensor:  # of the same samples, which are not kept
        flat = run(inputs, request._replace(wanted=Wanted(by_position, is_covariance=True))).output
        return flat.unflatten(0, entropy.shape)

    (logits, probabilities, entropy), plan, _ = run(
        inputs, request._replace(wanted=Wanted(functools.partial(scored, pick)))
    )
    return logits, (probabilities.mean, entropy.mean), covariance, plan


def classify(
    run: RunRequest, inputs: Inputs, request: Request, class_dim: int | None
) -> Classification:
    """`model.classify`, given the function by which that model runs a request.

    The covariance is computed later if it is read, so the caller must not change the inputs.
    """
    pick = LogitsPicker(class_dim)
    if method_entry(request.options.method).is_sampled:
        logits, expectations, covariance, plan = _sampled(run, inputs, request, pick)
    else:
        request = request._replace(wanted=Wanted(pick, class_dim=lambda: pick.dim))
        (logits, draws, covariance), plan, _ = run(inputs, request)
        if logits.shape[pick.dim] == 1:
            draws = gaussian_logits(with_other_class(logits, pick.dim), pick.dim)
        expectations = draws.expectations()
    if plan.gives_probabilities:
        raise ValueError(
            "the model ends in a softmax or a sigmoid, but classify needs logits: convert the "
            "model without that step, or with outputs=torch.log for a softmax and "
            "outputs=torch.logit for a sigmoid"
        )
    return Classification(logits, expectations, covariance, pick.dim, pick.restore)
