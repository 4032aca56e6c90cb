"""The terms that calibration per channel fits at a site, and what they do to its result.

var = gain ⊙ (the site's own, at ρ = 0 if it has weights) + spread (directions · s)²
"""

from collections.abc import Callable, Mapping
from typing import NamedTuple, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from .._backends.problems import DIRECTIONS
from .._compat import is_transformed
from .._formulas.affine import small_linear, std_of, without_autocast
from .._moments import Moments, widen
from .._ops.dispatch import choose, is_direct, load


class Step(NamedTuple):
    """What a site has computed. A `y` with channels is new, so it may be changed in place."""

    y: Moments
    axis: int | None = None  # of the channels, counted from the end; None if it is not known
    x: Moments | None = None  # the input, after any dropout, of a map that keeps positions

    def on_channels(self, matrix: Tensor, values: Tensor, bias: Tensor | None = None) -> Tensor:
        if self.axis == -1:
            return small_linear(values, matrix, bias)
        assert self.axis is not None
        if (last := values.movedim(self.axis, -1)).is_contiguous():  # the layout stays as it is
            return F.linear(last, matrix, bias).movedim(-1, self.axis)
        positions = values.shape[self.axis + 1 :]
        out = matrix @ values.flatten(-len(positions))
        return (out if bias is None else out + bias[:, None]).unflatten(-1, positions)

    def along(self, values: Tensor) -> Tensor:
        return values if self.axis in (None, -1) else values.view(-1, *[1] * (-self.axis - 1))


class Correction(Protocol):
    @property
    def reads_input(self) -> bool: ...

    def applied_to(self, step: Step) -> Moments: ...


class Terms(NamedTuple):
    """With C channels in, K out, 8 directions and H hidden units. A stored format: only append."""

    gain: Tensor  # (K,), or one number
    directions: Tensor | None = None  # (8, C), signed: where the noise is coherent
    spread: Tensor | None = None  # (K, 8), not negative
    # The readout: one hidden layer, from each position's means and log-variances.
    floor: Tensor | None = None  # added to the variances before the logarithm
    from_mean: Tensor | None = None  # (H, C)
    from_var: Tensor | None = None  # (H, C)
    hidden_bias: Tensor | None = None  # (H,)
    to_moments: Tensor | None = None  # (2K, H): the log of a gain, and a shift in stds

    @property
    def reads_input(self) -> bool:
        return self.directions is not None or self.to_moments is not None

    def moved(self, move: Callable[[Tensor], Tensor]) -> "Terms":
        return Terms(*[None if t is None else move(t) for t in self])  # type: ignore[arg-type]

    def applied_to(self, step: Step) -> Moments:
        mean, var = step.y
        is_alike = self.gain.dtype == var.dtype and self.gain.device == var.device
        terms = self if is_alike else self.moved(lambda t: t.to(var))
        with without_autocast(var):
            if terms.to_moments is None:
                return Moments(mean, terms._variance(step))
            log_gain, shift = terms._readout(step).chunk(2, step.axis or -1)
            var = terms._variance(step)  # only now, since it may overwrite what the readout reads
            shifted = torch.addcmul(widen(mean), shift, std_of(var)).to(mean.dtype)
            return Moments(shifted, var * log_gain.exp())

    def _variance(self, step: Step) -> Tensor:
        var, (gain, directions, spread) = step.y.var, self[:3]
        if directions is None or spread is None or step.x is None or step.axis is None:
            is_own = step.axis is not None and is_direct(var, gain) and not is_transformed()
            return var.mul_(step.along(gain)) if is_own else var * step.along(gain)
        in_var, name = step.x.var, choose(var)
        sizes = var.shape[step.axis], in_var.shape[step.axis]
        if (gain.shape, spread.shape, directions.shape) != (
            sizes[:1],
            (sizes[0], DIRECTIONS),
            (DIRECTIONS, sizes[1]),
        ):
            raise ValueError(
                f"the calibration is not for a map of {sizes[1]} to {sizes[0]} channels"
            )
        if name != "reference" and is_direct(var, in_var, *self[:3]):
            return load(name).channels(in_var, var, step.axis, gain, directions, spread)
        coherent = step.on_channels(directions, std_of(in_var))
        return step.on_channels(spread, coherent.square()).addcmul_(var, step.along(gain))

    def _readout(self, step: Step) -> Tensor:
        mean, var = step.y if step.x is None else step.x
        hidden = step.on_channels(self.from_mean, widen(mean), self.hidden_bias)  # type: ignore[arg-type]
        hidden = hidden.add_(step.on_channels(self.from_var, (var + self.floor).log()))  # type: ignore[arg-type, operator]
        # Bounded, so that unfamiliar inputs cannot drive the correction far.
        return step.on_channels(self.to_moments, hidden.tanh_())  # type: ignore[arg-type]


def following(terms: Mapping[str, Terms], apply: Callable[[Tensor], Tensor]) -> dict[str, Terms]:
    """On the device that `Module._apply` moves the model to. `.half()` would round them away."""
    return {
        site: fields.moved(lambda t: t.to(apply(t.new_empty(0)).device))
        for site, fields in terms.items()
    }


def saved_terms(terms: Mapping[str, Terms], prefix: str) -> dict[str, Tensor]:
    return {
        f"{prefix}{site}/{name}": value.clone()
        for site, fields in terms.items()
        for name, value in fields._asdict().items()
        if value is not None
    }


def loaded_terms(saved: Mapping[str, Tensor], prefix: str) -> dict[str, Terms]:
    """Raises ValueError unless every site is whole."""
    sites: dict[str, dict[str, Tensor]] = {}
    for key, value in saved.items():
        if key.startswith(prefix):
            site, _, name = key[len(prefix) :].rpartition("/")
            is_signed = name not in ("gain", "spread", "floor")
            if (
                name not in Terms._fields
                or not (value.isfinite() & (is_signed | (value >= 0))).all()
            ):
                raise ValueError(f"{key} is not a valid term of a calibration per channel")
            with torch.inference_mode(False):
                sites.setdefault(site, {})[name] = value.detach().to(torch.float32, copy=True)
    for site, fields in sites.items():
        for group in (Terms._fields[:1], Terms._fields[1:3], Terms._fields[3:]):
            lost = [name for name in group if name not in fields]
            if lost and (len(lost) < len(group) or lost == ["gain"]):
                raise ValueError(f"the state lacks {prefix}{site}/{lost[0]}")
    return {site: Terms(**fields) for site, fields in sites.items()}
