"""The forward method's verbs: the formulas of vp.functional, one after another."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn

from torch import Tensor

from ...._backends.reference.affine import Rho
from ...._moments import Moments
from ....functional._recurrent import cell_step
from ....nn._stack import Packed, Result, Stack, propagate_stack
from ...intercept.structure import map_leaves
from ...intercept.value import Role, Uncertain
from ...method import Call, Layer, OnMoments
from ...noise.source import Distribution, Source
from ...rules.table import name_of
from ..moments import MomentMethod, Payload, noise_moments
from .fusion import run_sequence


class Forward(MomentMethod):
    def __init__(self, rhos: Mapping[str, Rho], keeps_graph: bool = False) -> None:
        super().__init__(rhos)
        self.keeps_graph = keeps_graph

    def noise(self, source: Source, x: Any) -> Uncertain:
        opened = self.open(x)
        if source.distribution is not Distribution.DROPOUT:
            return self.close(noise_moments(source, opened))
        if not isinstance(x, Uncertain):  # the model may go on to change it in place
            opened = opened.clone()
        like = opened.mean if isinstance(opened, Moments) else opened
        return self.context.value(Payload(opened, source.parameter), like)

    def affine(self, layer: Layer, x: Any, weight: Any, bias: Any) -> Uncertain:
        if layer.op == "conv" and isinstance(weight, Uncertain):
            self.context.note(Source("weight", is_shared=True))
        rho = self.rho(layer.op, weight) if isinstance(x, Uncertain) else 0.0
        return self.fused(layer, x, weight, bias, rho=rho)

    def fused(self, layer: Layer, x: Any, weight: Any, bias: Any, **options: Any) -> Uncertain:
        """A linear layer's kernel also applies the dropout that is pending on x."""
        payload = x.payload(self) if layer.op == "matmul" and isinstance(x, Uncertain) else None
        if payload is not None and payload.dropout:
            more = options.get("dropout", 0.0)
            x, options["dropout"] = payload.source, more + payload.dropout * (1 - more)
        (weight, weight_var), (bias, bias_var) = [
            self.open(w) if isinstance(w, Uncertain) else (self.open(w), None)
            for w in (weight, bias)
        ]
        variances = {"weight_var": weight_var, "bias_var": bias_var}
        return self.close(layer.on_moments(self.open(x), weight, bias, **variances, **options))

    def sequence(self, layers: Sequence[Any], x: Any) -> Any:
        return run_sequence(self, layers, x)

    def product(self, a: Any, b: Any, contraction: Callable[..., Tensor] | None) -> Uncertain:
        both = contraction is not None and isinstance(a, Uncertain) and isinstance(b, Uncertain)
        if both and (a.role is Role.WEIGHTS or b.role is Role.WEIGHTS):
            self._refuse_attention()
        return super().product(a, b, contraction)

    def attention(self, attend: Callable[[Callable[..., Any]], Any]) -> Any:
        self._refuse_attention()

    def _refuse_attention(self) -> NoReturn:
        raise self.context.error(
            "applies attention to uncertain values. Forward propagation ignores the correlations "
            "that attention depends on, and its variances would be wrong. "
            'Use vp.convert(net, method="adjoint"), or method="sampling"'
        )

    def maximum(self, pool: OnMoments, x: Uncertain) -> Uncertain:
        return self.close(pool(self.open(x), None, self.context.approx()))

    def recurrent(self, stack: Stack, x: Packed) -> Result:
        if any(isinstance(weight, Uncertain) for group in stack.weights for weight in group):
            self.context.note(Source("weight", is_shared=True))
            return super().recurrent(stack, x)
        groups = [[self.open(weight) for weight in group] for group in stack.weights]

        def rho_of(weight: Tensor) -> Rho:
            for opened, group in zip(groups, stack.weights, strict=True):
                for copy, original in zip(opened, group, strict=True):
                    weight = original if copy is weight else weight  # type: ignore[assignment]
            return self.rho("matmul", weight)

        x = x._replace(data=self.open(x.data), h=self.open(x.h), c=self.open(x.c))
        result = propagate_stack(stack._replace(weights=groups), x, rho_of, self.context.approx())  # type: ignore[arg-type]
        return map_leaves(self.close, result)

    def cell(self, cell: int, x: Any, h: Any, c: Any, weights: Sequence[Any]) -> tuple[Any, Any]:
        if any(isinstance(weight, Uncertain) for weight in weights):
            return super().cell(cell, x, h, c, weights)
        options = {"rho": self.rho("matmul", weights[1]), "approx": self.context.approx()}
        x, h, c, opened = map_leaves(self.open, (x, h, c, (*weights, None)))
        return map_leaves(self.close, cell_step(cell, x, h, c, opened, **options))

    def fallback(self, call: Call, reason: str) -> Any:
        raise self.context.error(
            f"calls {name_of(call.func)} on an uncertain value{reason and ' '}{reason}, for which "
            "there is no rule. Add one with vp.register_rule, or use vp.convert(net, "
            'method="adjoint"), which linearises it, or method="sampling"'
        )

    def finish(self, output: Any) -> Any:
        return map_leaves(self.as_moments, output)
