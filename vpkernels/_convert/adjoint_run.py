"""The moment pass of the adjoint method.

Every step is taken as a linear map plus fresh noise. The rules are the forward method's: with the
variances held constant, the autograd graph of the means is that linear map, since ∂E[f]/∂m = E[f′].
What is added here is a record of the fresh noise. covariance.py carries it to the outputs.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .. import functional as vf
from .._backends.reference.pooling import fold_taps, gather_taps
from .._moments import Moments, Pair, widen, zero_var
from .._ops.dispatch import backend
from ..functional._checks import pair
from .covariance import output_covariance
from .gradients import Graph, Injection, SharedUse
from .rules.table import Rule, name_of
from .run import Run
from .structure import map_leaves, moments_in
from .value import Uncertain, UncertainParameter

_ESCAPES = {"item", "tolist", "numpy", "__array__", "__float__", "__int__", "__bool__", "__index__"}
_ROUNDINGS = {"round", "floor", "ceil", "trunc", "fix", "floor_divide", "floordiv"}
# Casts have a rule when their result is floating-point, so those that get here round.
_STEPS = _ROUNDINGS | {"sign", "sgn", "heaviside", "long", "int", "short", "byte", "to", "type_as"}


class _Attach(torch.autograd.Function):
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


def _constant_var(value: Any) -> Any:
    if (
        isinstance(value, Uncertain)
        and isinstance(value.source, Moments)
        and value.source.var.requires_grad
    ):
        value.source = Moments(value.source.mean, value.source.var.detach())
    return value


def _trackable(value: Any) -> Any:
    return value.clone() if isinstance(value, Tensor) and value.is_inference() else value


def _is_computed(weight: Any) -> bool:
    """Whether a weight's noise, such as dropout on it, comes from earlier sites."""
    return isinstance(weight, Uncertain) and not isinstance(weight, UncertainParameter)


def _value_of(weight: Any) -> Tensor:
    return (weight.like if isinstance(weight, Uncertain) else weight).detach()


def _constant(weight: Any) -> Any:
    if isinstance(weight, UncertainParameter):
        return Uncertain(weight.moments.rearrange(Tensor.detach))
    return weight.detach() if isinstance(weight, Tensor) else weight


def _parameter_use(
    output: Tensor, parameter: UncertainParameter, twin: Any, values: list[Any], position: int
) -> SharedUse:
    """Rows share a weight's noise, so its gradient is taken row by row.

    `values` are the layer's input, weight and bias, and `position` is the parameter's among them.
    """
    x, var = values[0], parameter.moments.var.detach()

    def gradient(grads: Tensor, select: Callable[[Tensor], Tensor]) -> Tensor:
        def layer(value: Tensor) -> Tensor:
            return twin(select(x), *values[1:position], value, *values[position + 1 :])

        return torch.vmap(torch.func.vjp(layer, values[position])[1])(widen(grads))[0]

    at_output = None
    if twin is F.linear and x.dim() == 2:
        at_output = (F.linear(x.square(), var) if position == 1 else var.expand_as(output)).sqrt()
    return SharedUse(output, parameter.like, var.sqrt(), gradient, at_output)


class AdjointRun(Run):
    is_adjoint = True

    def __init__(self, *settings: Any) -> None:
        super().__init__(*settings[:-3])
        self.batch_dim, self.max_outputs, self.full_covariance = settings[-3:]
        self.sites: list[Injection | SharedUse] = []

    def execute(self, function: Callable[..., Any], args: tuple, kwargs: dict[str, Any]) -> Any:
        with torch.inference_mode(False), torch.no_grad():
            return super().execute(function, *map_leaves(_trackable, (args, kwargs)))

    def _guarded(self, function: Callable[..., Any], *args: Any) -> Any:
        if self.in_rule:
            return function(*args)
        return super()._guarded(self._recording, function, args)

    @staticmethod
    def _recording(function: Callable[..., Any], args: tuple) -> Any:
        if torch.is_inference_mode_enabled():  # the model's own forward has switched it on
            with torch.inference_mode(False):
                return AdjointRun._recording(function, map_leaves(_trackable, args))
        with torch.enable_grad():
            return function(*args)

    def _evaluate(self, rule: Rule, args: tuple, kwargs: dict[str, Any]) -> Any:
        result = super()._evaluate(rule, args, kwargs)
        return result if rule.shape_only else map_leaves(_constant_var, result)

    def accept_input(self, value: Any) -> Any:
        if isinstance(value, Moments):
            value = value.rearrange(lambda t: _trackable(t).detach())
        return self._guarded(super().accept_input, value)

    def lower(self, value: Any) -> Any:
        if isinstance(value, UncertainParameter):
            raise self.error(
                f"uses its uncertain parameter {value.name!r} outside a linear layer or "
                "convolution, for which the adjoint method has no rule"
            )
        return super().lower(value)

    def finish(self, output: Any) -> Any:
        if moments_in(output):
            raise self.error(
                "returns Moments of its own, whose noise the adjoint method cannot see. Use vp.nn "
                "layers or torch's functions in place of vp.functional"
            )
        with torch.enable_grad():
            output = super().finish(output)
            outputs = [y.mean for y in moments_in(output) if y.mean.requires_grad]
            for y in outputs:
                self._check_size(y)
            return map_leaves(self._adjoint_moments, output)

    def _rows(self, y: Tensor) -> Tensor:
        rows = y.movedim(self.batch_dim, 0) if y.dim() > 1 else y.reshape(-1)
        return rows.reshape(len(rows), rows.shape[1:].numel())

    def _check_size(self, y: Tensor) -> None:
        width = self._rows(y).shape[1]
        if width > self.max_outputs:
            raise ValueError(
                f"an output of shape {tuple(y.shape)} has {width} values per row, each costing the "
                f"adjoint method a backward pass, and the limit is {self.max_outputs}. Choose "
                'some, as in vp.convert(net, method="adjoint", outputs=lambda y: y.topk(5)), raise '
                'max_outputs, or use method="forward"'
            )

    def _adjoint_moments(self, y: Any) -> Any:
        if not isinstance(y, Moments):
            return y
        dtypes = {y.mean.dtype, *(site.tensor.dtype for site in self.sites)}
        spread = output_covariance(
            Graph(self._rows(y.mean), dtypes), self.sites, self.full_covariance
        )
        if self.full_covariance:
            return spread
        layout = y.mean.movedim(self.batch_dim, 0) if y.mean.dim() > 1 else y.mean
        var = spread.view(layout.shape)
        return Moments(y.mean.detach(), var.movedim(0, self.batch_dim) if var.dim() > 1 else var)

    def without_rule(self, func: Any, args: tuple, kwargs: dict[str, Any], detail: str) -> Any:
        """Linearise at the mean. Later slopes are then those at the mean too."""
        name = getattr(func, "__name__", "")
        if name in _ESCAPES:
            raise self.error(
                f"takes an uncertain value out of torch with {name_of(func)}, losing its variance"
            )
        if name.strip("_") in _STEPS or kwargs.get("rounding_mode"):
            raise self.error(
                f"calls {name_of(func)} on an uncertain value{detail}. A step has slope 0, so "
                "linearising it would drop the variance. Give it a rule with vp.register_rule"
            )
        writes = (name.endswith("_") and not name.endswith("__")) or kwargs.get("inplace")
        means, options = map_leaves(
            lambda v: self.lower(v).mean if isinstance(v, Uncertain) else v, (args, kwargs)
        )
        result = (
            func(means[0].clone(), *means[1:], **options) if writes else func(*means, **options)
        )

        def tracked(value: Any) -> Any:
            if not isinstance(value, Tensor) or not (
                value.is_floating_point() or value.is_complex()
            ):
                return value
            if not value.requires_grad:
                raise self.error(f"calls {name_of(func)}, which has no rule and no gradient")
            return Uncertain(Moments(value, zero_var(value)))

        result = map_leaves(tracked, result)
        return self.write(args[0], result) if writes else result

    @staticmethod
    def _own_node(mean: Tensor) -> Tensor:
        """A site's gradient must not include other uses of the tensor that it was made from."""
        return mean.view_as(mean) if mean.requires_grad else mean.detach().requires_grad_()

    def add_noise(self, x: Moments, fresh_var: Tensor) -> Moments:
        mean = self._own_node(x.mean)
        self.sites.append(Injection(mean, fresh_var.detach().sqrt()))
        return Moments(mean, x.var.detach())

    def dropout(self, x: Any, p: float, mask_shape: Sequence[int] | None) -> Uncertain:
        source = self.lower(x) if isinstance(x, Uncertain) else x.detach().clone()
        if p == 1:
            return Uncertain(vf.dropout(source, p))
        if mask_shape is not None:  # one variable per mask element: its gradient is summed first
            mask = self.dropout(x.new_ones(mask_shape), p, None).moments
            return Uncertain(self.multiply(mask, source))
        mean, var = pair(source)
        m = widen(mean.detach())
        fresh = torch.addcmul(var, m, m).mul_(p / (1 - p))
        return Uncertain(self.add_noise(Moments(mean, var + fresh), fresh))

    def word_dropout(self, vectors: Tensor, words: Tensor, p: float) -> Any:
        if p == 1:
            return vf.dropout(vectors, p)
        vectors, types = vectors.detach(), words.unique(return_inverse=True)[1]
        mean = self._own_node(vectors)
        std = (
            widen(vectors.new_full((int(types.max()) + 1 if types.numel() else 0,), 1))
            * (p / (1 - p)) ** 0.5
        )

        def gradient(grads: Tensor, select: Callable[[Tensor], Tensor]) -> Tensor:
            per_token = (widen(grads) * select(vectors)).sum(-1).flatten(1)
            return per_token.new_zeros(len(grads), len(std)).index_add(
                1, select(types).flatten(), per_token
            )

        self.sites.append(SharedUse(mean, object(), std, gradient, None))
        return Moments(mean, vf.dropout(vectors, p).var)

    def multiply(self, a: Moments, b: Any) -> Moments:
        if not isinstance(b, Moments):
            return a * b
        return self.add_noise(a * b, (2 if a is b else 1) * a.var * b.var)

    def activate(self, rule: Callable[[Moments], Moments], x: Moments) -> Moments:
        probe = x.mean.detach().requires_grad_()
        mean, var = rule(Moments(probe, x.var.detach()))
        (slope,) = torch.autograd.grad(mean, probe, torch.ones_like(mean))
        mean, var = _Attach.apply(x.mean, mean.detach(), slope.mul), var.detach()
        leftover = torch.addcmul(var, widen(slope).square(), x.var.detach(), value=-1).clamp_min_(0)
        return self.add_noise(Moments(mean, var), leftover)

    def max_pool_fold(self, mean: Tensor, var: Tensor, windows: Tensor) -> Pair:
        taps, tap_vars = gather_taps(mean, var, windows)
        probe = taps.detach().requires_grad_()
        best, best_var = fold_taps(probe, tap_vars)
        (slopes,) = torch.autograd.grad(best, probe, torch.ones_like(best))
        best = _Attach.apply(taps, best.detach(), lambda grad: slopes * grad.unsqueeze(-2))
        leftover = (best_var.detach() - (slopes.square() * tap_vars).sum(1)).clamp_min_(0)
        out = self.add_noise(Moments(best.to(mean.dtype), best_var), leftover)
        return out.mean, out.var

    def affine(
        self,
        function: Callable[..., Moments],
        twin: Any,
        x: Any,
        weight: Any,
        bias: Any,
        **options: Any,
    ) -> Moments:
        mean, var = pair(x)
        if twin is F.linear and not (_is_computed(weight) or _is_computed(bias)):
            with torch.no_grad():
                out = super().affine(function, twin, x, weight, bias, **options)
            matrix = _value_of(weight).to(out.mean.dtype)
            out = Moments(_Attach.apply(mean, out.mean, lambda grad: grad @ matrix), out.var)
        else:
            with backend("reference"):  # the fused ops' backward cannot be batched
                out = super().affine(
                    function, twin, x, _constant(weight), _constant(bias), **options
                )
        if isinstance(weight, Uncertain) and isinstance(x, Moments):
            out = self.add_noise(out, twin(var, weight.moments.var.detach(), None))
        values = [None if t is None else widen(_value_of(t)) for t in (mean, weight, bias)]
        for position, parameter in enumerate((weight, bias), 1):
            if isinstance(parameter, UncertainParameter):
                out = Moments(self._own_node(out.mean), out.var)
                self.sites.append(_parameter_use(out.mean, parameter, twin, values, position))
        return out

    def moments_of_user_rule(self, function: Callable[..., Any], args: tuple, kwargs: Any) -> Any:
        """Its fresh noise is the variance that it gives to certain inputs, taken per element."""
        certain_args, certain_kwargs = map_leaves(
            lambda v: Moments(v.mean.detach(), zero_var(v.mean)) if isinstance(v, Moments) else v,
            (args, kwargs),
        )
        fresh = iter(moments_in(function(*certain_args, **certain_kwargs)))
        with backend("reference"):
            result = super().moments_of_user_rule(function, args, kwargs)
        return map_leaves(
            lambda y: self.add_noise(y, next(fresh).var) if isinstance(y, Moments) else y, result
        )
