"""The forward method of a model that is calibrated per channel. It also takes attention."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ... import functional as vf
from ..._formulas.affine import Rho, without_autocast
from ..._moments import Moments, widen
from ..._rules import Layer, OnMoments, Request, Role, Uncertain, like_of
from ...functional._affine import keeps_positions
from ...functional._channels import Step
from ...functional._checks import pair
from ...nn._stack import Packed, Result, Stack
from .method import Forward


class PerChannel(Forward):
    """The forward method with each site's fitted terms applied to its result."""

    fuses_activations = False

    def __init__(self, request: Request) -> None:
        super().__init__(request)
        self.terms, self.in_attention = request.calibration.terms, False

    def _site(self, op: str, weight: Any = None, sizes: Sequence[int] = ()) -> str:
        """All of a module's calls of one op share a site, unless their channels differ."""
        scope = self.context.scope
        own = scope.weight_site(like_of(weight))
        return own or f"{scope.path}:{op}{''.join(f':{int(size)}' for size in sizes)}"

    def _corrected(self, site: str, step: Step) -> Moments:
        if site in self.terms:
            return self.terms[site].applied_to(step)
        self.context.warn(
            "uncalibrated",
            f"computes {site!r} from an uncertain value, which it never did in calibration, so "
            "the variances may be far off. Calibrate on inputs like this one too",
        )
        return step.y

    def _revised(self, value: Any, site: str, axis: int | None = None) -> Any:
        """A value that has just been made, with its site's terms."""
        payload = value.payload(self)
        payload.source = self._corrected(site, Step(payload.settled(), axis))
        return value

    def affine_moments(
        self, layer: Layer, x: Any, w: Any, b: Any, owned: Any, options: Any
    ) -> Moments:
        y = layer.on_moments(x, w, b, **options)
        site, axis = self._site(layer.op, owned, w.shape), 1 - w.dim()
        is_aligned = layer.options is None or keeps_positions(w.shape[2:], layer.options)
        if not (is_aligned and site in self.terms and self.terms[site].reads_input):
            return self._corrected(site, Step(y, axis))
        return self._corrected(site, Step(y, axis, vf.dropout(x, options.get("dropout", 0.0))))

    def linear(self, formula: OnMoments, *operands: Any, op: str | None = None) -> Uncertain:
        out = super().linear(formula, *operands, op=op)
        return out if op is None else self._revised(out, self._site(op))

    def linearised(self, formula: OnMoments, axis: int | None, *operands: Any) -> Uncertain:
        if axis is None:
            return super().linearised(formula, axis, *operands)
        out = super().linearised(formula, axis, *operands, True)
        return self._revised(out, self._site("norm", None, [out.like.shape[axis]]), axis)

    def product(self, a: Any, b: Any, contraction: Callable[..., Tensor] | None) -> Uncertain:
        both = isinstance(a, Uncertain) and isinstance(b, Uncertain)
        if contraction is None:
            out = super().product(a, b, None)
            return self._revised(out, self._site("mul")) if both and a is not b else out
        attends = both or self.in_attention  # whose softmax counts on `_attend`
        if attends and getattr(b, "role", None) is Role.WEIGHTS:
            return self._attend(b, a, lambda weights, values: contraction(values, weights))
        if attends and getattr(a, "role", None) is Role.WEIGHTS:
            return self._attend(a, b, contraction)
        out = super().product(a, b, contraction)
        return out if out.payload(self).heads else self._revised(out, self._site("matmul"))

    def rho(self, op: str, weight: Any = None) -> Rho:
        """Where ρ would cost another product, the terms take its place."""
        return 0.0 if op in ("matmul", "conv", "interpolate") else super().rho(op, weight)

    def _attention_site(self) -> str:
        site = self._site("attention")
        if site not in self.terms:
            self._refuse_attention()
        return site

    def attention(self, attend: Callable[[Callable[..., Any]], Any]) -> Any:
        outer, self.in_attention = self.in_attention, True
        try:
            return attend(lambda *call: self._weights(self.context.traced(*call)))
        finally:
            self.in_attention = outer

    def _weights(self, weights: Uncertain) -> Uncertain:
        return self._revised(weights, self._attention_site())

    def softmax(self, x: Uncertain, dim: int, log: bool) -> Uncertain:
        if log or not self.in_attention:
            return super().softmax(x, dim, log)
        # aⱼ² uⱼ: that the weights sum to 1 is left to `_attend`.
        mean, var = self.open(x)
        weights = mean.softmax(dim)
        return self.close(Moments(weights, widen(weights).square() * var))

    def _attend(self, weights: Uncertain, values: Any, contraction: Callable[..., Tensor]) -> Any:
        """With weights a of variance w and the context c: Σⱼ (aⱼ² + wⱼ) var Vⱼ + wⱼ (Vⱼ − c)², and
        the dropout of the weights, which does not keep their sum."""
        site, payload = self._attention_site(), weights.payload(self)
        (a, w), p = pair(payload.source), payload.dropout
        v, v_var = [t.contiguous() for t in pair(self.open(values))]  # once, for all five products
        context = contraction(a, v)
        with without_autocast(w):
            a, v, c = widen(a), widen(v), widen(context)
            second, square = torch.addcmul(w, a, a), v.square()
            pull = c * contraction(w, torch.ones_like(v))
            pull = torch.add(pull, contraction(w, v), alpha=-2)
            moved = torch.addcmul(contraction(w, square), c, pull)
            noise = torch.add(v_var, square, alpha=p).div_(1 - p) if p < 1 else 0 * v_var
            var = contraction(second, noise) + moved.clamp_min(0)
        return self.close(
            self._corrected(site, Step(Moments(context if p < 1 else 0 * context, var)))
        )

    def recurrent(self, stack: Stack, x: Packed) -> Result:
        out, h, c = super().recurrent(stack, x)
        weight = stack.weights[-1][1]
        return self._states(weight, "", out), self._states(weight, ":h", h), c

    def cell(self, cell: int, x: Any, h: Any, c: Any, weights: Sequence[Any]) -> tuple[Any, Any]:
        h, c = super().cell(cell, x, h, c, weights)
        return self._states(weights[1], "", h), c

    def _states(self, weight: Any, part: str, value: Any) -> Any:
        return self._revised(value, self._site("recurrent", weight, value.shape[-1:]) + part, -1)
