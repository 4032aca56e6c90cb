"""The moment pass of the adjoint method.

Every step is taken as a linear map plus fresh noise. With the variances held constant, the autograd
graph of the means is that linear map, since ∂E[f]/∂m = E[f′]. What is added here is a record of
the fresh noise. covariance.py carries it to the outputs.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ... import functional as vf
from ..._formulas.pooling import fold_taps, gather_taps
from ..._moments import Moments, Pair, widen, zero_var
from ..._ops.dispatch import backend
from ..._rules import (
    Call,
    Distribution,
    Layer,
    OnMoments,
    Request,
    Source,
    Uncertain,
    is_plain,
    leaves,
    map_leaves,
    moments_in,
    shares_memory,
)
from ...functional._checks import pair
from ...functional._softmax import softmax_through
from ..moments import MomentMethod, Payload, noise_moments
from .gradients import Injection, Noise
from .linearise import linearised
from .outputs import Output, Outputs, Softmax, UntrustedGradient
from .shared import parameter_use, word_use


class _AsLinearMap(torch.autograd.Function):
    """Gives a result computed by a kernel the backward pass of a linear map of `x`."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, result: Tensor, pull_back: Callable[[Tensor], Tensor]
    ) -> Tensor:
        ctx.pull_back = pull_back
        return result.view_as(result)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return ctx.pull_back(grad), None, None


class _Posterior(Payload):
    """A Gaussian parameter. All rows share its noise, which enters at each layer that uses it."""


class _Linearised(Payload):
    """It comes from a linearised op, so it may be far from Gaussian: a cube, say. Its variance
    serves later noise, but the next activation takes its slope at the mean."""


def _own_node(mean: Tensor) -> Tensor:
    """The gradient by noise must not include other uses of the tensor that it was added to."""
    return mean.view_as(mean) if mean.requires_grad else mean.detach().requires_grad_()


class Adjoint(MomentMethod):
    """Keeps correlations, for the price of one backward pass for each value of a row's output."""

    keeps_graph = True

    def __init__(self, request: Request) -> None:
        super().__init__(request)
        self.options = request.options
        self.noises: list[Noise] = []
        self.untrusted: list[UntrustedGradient] = []
        self.dtypes: set[torch.dtype] = set()
        self.constants: list[tuple[Tensor, list[Tensor]]] = []  # and what each has helped to make
        self.used: list[Tensor] = []  # by the verb in progress
        self.is_linearised = False  # whether an operand of that verb is

    def distrust(self, y: Moments, error: Exception) -> Moments:
        """Raise `error` if an output turns out to depend on y."""
        y = Moments(_own_node(y.mean), y.var)
        self.untrusted.append(UntrustedGradient(y.mean, error))
        return y

    def open(self, x: Any) -> Any:
        if not isinstance(x, Uncertain):
            if is_plain(x) and x.layout == torch.strided:
                # A copy, as the model may change x later; a weight is too large, and is watched.
                if x.numel() < 1 << 16 or x.is_inference():
                    return x.detach().clone()
                self.used.append(x)
                return x.detach()
            return x
        payload = x.payload(self)
        if isinstance(payload, _Posterior):
            raise self.context.error(
                "uses an uncertain parameter outside a linear layer or convolution, for which the "
                'adjoint method has no rule. Use method="sampling"'
            )
        self.is_linearised |= isinstance(payload, _Linearised)
        return payload.source

    def close(self, y: Any) -> Any:
        if not isinstance(y, Moments):
            return y
        self.dtypes.add(y.mean.dtype)
        self.constants += [(tensor, [y.mean]) for tensor in self.used]
        kind, self.used, self.is_linearised = (
            _Linearised if self.is_linearised else Payload,
            [],
            False,
        )
        payload = kind(Moments(y.mean, y.var.detach()))
        return self.context.value(payload, y.mean)

    def before_write(self, tensor: Tensor) -> None:
        if tensor.numel() and any(shares_memory(tensor, used) for used, _ in self.constants):
            error = self.context.error(
                "changes a large tensor in place after using it with an uncertain value, which "
                'the adjoint method\'s backward passes would see. Use method="sampling"'
            )
            for used, made in self.constants:
                self.untrusted += [
                    UntrustedGradient(y, error) for y in made if shares_memory(tensor, used)
                ]

    def fresh(self, y: Moments, var: Callable[[], Tensor]) -> Moments:
        mean = _own_node(y.mean)
        self.noises.append(Injection(mean, var().detach().sqrt()))
        return Moments(mean, y.var.detach())

    def gaussian(self, x: Moments, is_parameter: bool) -> Uncertain:
        if is_parameter:
            held = x.rearrange(lambda t: t.clone() if t.is_inference() else t.detach())
            return self.context.value(_Posterior(held), x.mean)
        return super().gaussian(x, is_parameter)

    def noise(self, source: Source, x: Any) -> Uncertain:
        x, p, self.is_linearised = self.open(x), source.parameter, False
        if source.distribution is not Distribution.DROPOUT:
            y = noise_moments(source, x)
            return self.close(self.fresh(y, lambda: (y.var - pair(x)[1]).clamp_min(0)))
        if p == 1:
            return self.close(self.fresh(vf.dropout(x, p), lambda: pair(x)[1] * 0))
        if source.words is not None:
            mean = _own_node(x)
            self.noises.append(word_use(mean, source.words, p))
            return self.close(Moments(mean, vf.dropout(x, p).var))
        if source.mask_shape is None:
            return self.close(self._dropped(x if isinstance(x, Moments) else x.clone(), p))
        # One variable per mask element, whose gradient is summed before it is squared.
        return self.close(
            self.multiply(self._dropped(pair(x)[0].new_ones(source.mask_shape), p), x)
        )

    def _dropped(self, x: Any, p: float) -> Moments:
        mean, var = pair(x)
        m = widen(mean.detach())
        fresh = torch.addcmul(var, m, m).mul_(p / (1 - p))
        return self.fresh(Moments(mean, var + fresh), lambda: fresh)

    def activate(self, formula: Callable[[Moments], Moments], x: Moments) -> Moments:
        probe = x.mean.detach().requires_grad_()
        is_linearised, self.is_linearised = self.is_linearised, False
        mean, var = formula(Moments(probe, zero_var(probe) if is_linearised else x.var.detach()))
        (slope,) = torch.autograd.grad(mean, probe, torch.ones_like(mean))
        var = widen(slope).square() * x.var if is_linearised else var
        mean, var = _AsLinearMap.apply(x.mean, mean.detach(), slope.mul), var.detach()
        leftover = torch.addcmul(var, widen(slope).square(), x.var.detach(), value=-1).clamp_min_(0)
        return self.fresh(Moments(mean, var), lambda: leftover)

    def linearised(self, formula: OnMoments, axis: int | None, *operands: Any) -> Uncertain:
        with backend("reference"):  # the fused ops' backward cannot be batched
            return super().linearised(formula, axis, *operands)

    def maximum(self, pool: OnMoments, x: Uncertain) -> Uncertain:
        return self.close(pool(self.open(x), self._fold, self.context.approx()))

    def _fold(self, mean: Tensor, var: Tensor, windows: Tensor) -> Pair:
        taps, tap_vars = gather_taps(mean, var, windows)
        probe = taps.detach().requires_grad_()
        best, best_var = fold_taps(probe, tap_vars)
        (slopes,) = torch.autograd.grad(best, probe, torch.ones_like(best))
        best = _AsLinearMap.apply(taps, best.detach(), lambda grad: slopes * grad.unsqueeze(-2))
        leftover = (best_var.detach() - (slopes.square() * tap_vars).sum(1)).clamp_min_(0)
        out = self.fresh(Moments(best.to(mean.dtype), best_var), lambda: leftover)
        return out.mean, out.var

    def affine(self, layer: Layer, x: Any, weight: Any, bias: Any) -> Uncertain:
        rho = self.rho(layer.op, weight) if isinstance(x, Uncertain) else 0.0
        payloads = [w.payload(self) if isinstance(w, Uncertain) else None for w in (weight, bias)]
        x, *parameters = self.open(x), *[
            payload.source if isinstance(payload, _Posterior) else self.open(w)
            for w, payload in zip((weight, bias), payloads, strict=True)
        ]  # fmt: skip
        (w, w_var), (b, b_var) = [p if isinstance(p, Moments) else (p, None) for p in parameters]
        options, (mean, var) = {"rho": rho, "weight_var": w_var, "bias_var": b_var}, pair(x)
        if layer.op == "matmul" and not any(type(p) in (Payload, _Linearised) for p in payloads):
            with torch.no_grad():
                out = layer.on_moments(x, w, b, **options)
            matrix = w.to(out.mean.dtype)
            out = Moments(_AsLinearMap.apply(mean, out.mean, lambda grad: grad @ matrix), out.var)
        else:
            with backend("reference"):  # the fused ops' backward cannot be batched
                out = layer.on_moments(x, w, b, **options)
        if w_var is not None and isinstance(x, Moments):
            out = self.fresh(out, lambda: layer.plain(var, w_var, None))
        values = (
            [None if t is None else widen(t.detach()) for t in (mean, w, b)]
            if any(payloads)
            else []
        )
        for position, payload in enumerate(payloads, 1):
            if isinstance(payload, _Posterior):
                out = Moments(_own_node(out.mean), out.var)
                self.noises.append(parameter_use(out.mean, payload, layer, values, position))
        return self.close(out)

    def softmax(self, x: Uncertain, dim: int, log: bool) -> Uncertain:
        """Where it ends the model, `finish` does it again, from the logits' covariance."""
        logits, squash = self.open(x), torch.log_softmax if log else torch.softmax
        if logits.mean.dim() and logits.shape[dim] > self.options.max_outputs:
            # Logits this many mostly move together, which only the linearisation allows for.
            mean = squash(logits.mean, dim)
            out = self.close(Moments(mean, logits.var * (1 if log else widen(mean).square())))
        else:
            formula, approx = vf.softplus if log else vf.sigmoid, self.context.approx()

            def squash_lead(lead: Moments, approx: Any) -> Moments:
                return self.activate(lambda y: formula(y, approx=approx), lead)

            out = self.close(softmax_through(logits, dim, approx, log, squash_lead))
        if self.context.approx() == "exact" and logits.mean.dim() > 1:
            out.payload(self).softmax = Softmax(logits, dim % logits.mean.dim(), squash)
        return out

    def move(self, move: Callable[..., Any], *operands: Any) -> Any:
        out, x = super().move(move, *operands), operands[0]
        is_single = len(operands) == 1 and isinstance(x, Uncertain) and isinstance(out, Uncertain)
        if is_single and (softmax := x.payload(self).softmax):
            out.payload(self).softmax = softmax._replace(since=(*softmax.since, move))
        return out

    def attention(self, attend: Callable[[Callable[..., Any]], Any]) -> Any:
        return attend(self._weights)

    def _weights(self, weights: Callable[..., Tensor], *operands: Any) -> Uncertain:
        """Forward variances say little about the scores, so they are linearised at the mean."""
        mean = weights(*[x.mean if isinstance(x, Moments) else x for x in map(self.open, operands)])
        return self.close(Moments(mean, zero_var(mean)))

    def custom(self, formula: Callable[..., Any], args: tuple, kwargs: dict[str, Any]) -> Any:
        """Its fresh noise is the variance that it gives to certain inputs, taken per element."""
        opened = map_leaves(self.open, (args, kwargs))
        certain = map_leaves(
            lambda v: Moments(v.mean.detach(), zero_var(v.mean)) if isinstance(v, Moments) else v,
            opened,
        )
        fresh = iter(moments_in(formula(*certain[0], **certain[1])))
        with backend("reference"):
            result = formula(*opened[0], **opened[1])

        def close(y: Any) -> Any:
            return (
                self.close(self.fresh(y, lambda: next(fresh).var)) if isinstance(y, Moments) else y
            )

        return map_leaves(close, result)

    def fallback(self, call: Call, reason: str) -> Any:
        if any(isinstance(x, Uncertain) and x.like.dtype == torch.bool for x in leaves(call[1:3])):
            raise self.context.error(
                "uses a random mask other than to select or multiply, for which there is no rule. "
                'Use method="sampling"'
            )
        args, kwargs = map_leaves(self.open, (call.args, call.kwargs))
        result, error = linearised(self.context, call._replace(args=args, kwargs=kwargs), reason)

        def close(y: Any) -> Any:
            self.is_linearised = isinstance(y, Moments)
            return self.close(self.distrust(y, error) if error and isinstance(y, Moments) else y)

        return map_leaves(close, result)

    def finish(self, output: Any) -> Any:
        if moments_in(output):
            raise self.context.error(
                "returns Moments of its own, whose noise the adjoint method cannot see. Use vp.nn "
                "layers or torch's functions in place of vp.functional"
            )

        def opened(y: Any) -> Any:
            softmax = y.payload(self).softmax if isinstance(y, Uncertain) else None
            return Output(self.as_moments(y.detach() if is_plain(y) else y), softmax)

        outputs = Outputs(self.noises, self.untrusted, self.dtypes, self.options)
        return outputs.of(output, opened, self.request)
