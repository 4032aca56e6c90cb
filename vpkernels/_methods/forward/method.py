"""The forward method's verbs: the formulas of vp.functional, one after another."""

from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

from ..._formulas.affine import Rho
from ..._moments import Moments
from ..._rules import (
    TIMES_MATRIX,
    Call,
    Classified,
    Distribution,
    Layer,
    NeedsCalibration,
    NeedsOption,
    OnMoments,
    Request,
    Role,
    Source,
    Uncertain,
    channels_last,
    gains_from_channels_last,
    in_one_layout,
    is_plain,
    leaves,
    map_leaves,
    name_of,
    with_torchs_strides,
)
from ...functional._recurrent import cell_step
from ...nn._stack import Packed, Result, Stack, propagate_stack
from ..moments import MomentMethod, Payload, noise_moments, on_means
from .deferred import DeferredMap, deferred_map
from .functions import elementwise, forget_functions
from .fusion import run_sequence
from .heads import Head, after, alignment, classified, covariance_of, explain, logits_of


class Forward(MomentMethod):
    """One pass, in which every value is a mean and a variance, and ρ stands for correlations."""

    fuses_activations = True

    def __init__(self, request: Request) -> None:
        super().__init__(request)
        self.keeps_graph = request.keeps_graph

    def noise(self, source: Source, x: Any) -> Uncertain:
        opened = self.open(x)
        if source.distribution is not Distribution.DROPOUT:
            return self.close(noise_moments(source, opened))
        if not isinstance(x, Uncertain):  # the model may go on to change it in place
            opened = opened.clone()
        like = opened.mean if isinstance(opened, Moments) else opened
        return self.context.value(Payload(opened, source.parameter), like)

    def apply_rule(self, rule: Any, call: Call, operands: list[Uncertain]) -> Any:
        def by_rule() -> Any:
            waiting = operands[0].raw_payload if rule.fuses_as and len(operands) == 1 else None
            is_waiting = isinstance(waiting, DeferredMap) and call.args[0] is operands[0]
            fused = waiting.fused_with(rule.fuses_as, call) if is_waiting else None  # type: ignore[union-attr]
            return rule.function(self, *call.args, **call.kwargs) if fused is None else fused

        if rule.is_elementwise and self.request.calibration.joins_functions and call.args:
            return elementwise(self, call, operands, by_rule)
        forget_functions(operands)
        return by_rule()

    def affine(self, layer: Layer, x: Any, weight: Any, bias: Any) -> Uncertain:
        may_wait = self.fuses_activations and not self.keeps_graph
        if may_wait and (waiting := deferred_map(self, layer, x, weight, bias)) is not None:
            return waiting
        rho = self.rho(layer.op, weight) if isinstance(x, Uncertain) else 0.0
        return self.context.value(*self.mapped(layer, x, weight, bias, rho))

    def mapped(
        self, layer: Layer, x: Any, weight: Any, bias: Any, rho: Rho, **options: Any
    ) -> tuple[Payload, Tensor]:
        """The payload of an affine map's result, and a tensor with the strides that torch gives."""
        given = x.payload(self) if isinstance(x, Uncertain) else Payload(x)
        payload = self.mapped_payload(layer, given, weight, bias, {"rho": rho, **options})
        like = payload.source.mean
        return payload, with_torchs_strides(like, [x, weight]) if self.has_own_layout else like

    def after_rule(self, call: Call, result: Any) -> None:
        is_own = isinstance(result, Uncertain) and result.like is result.held()
        if is_own and "memory_format" not in call.kwargs:
            result.like = with_torchs_strides(result.like, leaves((call.args, call.kwargs)))

    def _in_torchs_layout(self, value: Any) -> Any:
        """The value's Moments for code other than ours, which may call `view` on them."""
        y = self.as_moments(value)
        is_changed = self.has_own_layout and isinstance(value, Uncertain)
        return y.rearrange(Tensor.contiguous) if is_changed and value.like.is_contiguous() else y

    def custom(self, formula: Callable[..., Any], args: tuple, kwargs: dict[str, Any]) -> Any:
        def shown(x: Any) -> Any:
            return self._in_torchs_layout(x) if isinstance(x, Uncertain) else x

        return super().custom(formula, *map_leaves(shown, (args, kwargs)))

    def mapped_payload(
        self, layer: Layer, given: Payload, weight: Any, bias: Any, options: dict[str, Any]
    ) -> Payload:
        """A linear layer's kernel also applies the dropout that is pending on its input."""
        if layer.op != "matmul":
            given.settled()
        elif given.dropout:
            more = options.get("dropout", 0.0)
            options["dropout"] = more + given.dropout * (1 - more)
        x, w, b = self.open(given.source), self.open(weight), self.open(bias)
        is_gaussian = isinstance(w, Moments) or isinstance(b, Moments)
        if is_gaussian:
            (w, options["weight_var"]), (b, options["bias_var"]) = [
                t if isinstance(t, Moments) else (t, None) for t in (w, b)
            ]
        if (
            layer.op == "conv"
            and self.context.is_eager
            and gains_from_channels_last(given.like(), w)
        ):
            x, self.has_own_layout = channels_last(x), True
        y = self.affine_moments(layer, x, w, b, weight, options)
        payload = Payload(y)
        is_grouped = layer.options is not None and layer.options.get("groups", 1) > 1
        if not (is_gaussian or is_grouped or options.get("activation")):
            payload.heads = (Head(layer, x, options.get("dropout", 0.0), w, y.var),)
        return payload

    def affine_moments(
        self, layer: Layer, x: Any, w: Any, b: Any, owned: Any, options: Any
    ) -> Moments:
        """`owned` is the weight as the model has it."""
        return layer.on_moments(x, w, b, **options)

    def _following(self, out: Any, operands: Sequence[Any], step: Callable[..., Tensor]) -> Any:
        """`out` is linear in the operands. `step` gives its mean for other means of theirs."""
        places = [i for i, x in enumerate(operands) if isinstance(x, Uncertain)]
        heads = [operands[i].payload(self).heads for i in places]
        if not (heads and all(heads) and isinstance(out, Uncertain)):
            return out
        shapes = {i: operands[i].like.shape for i in places}
        rest = [None if i in shapes else x for i, x in enumerate(operands)]

        def by(place: int) -> Callable[[Tensor], Tensor]:
            def carried(deviation: Tensor) -> Tensor:
                zeros = [
                    deviation.new_zeros(shapes[i]) if i in shapes else x for i, x in enumerate(rest)
                ]
                moved = step(*zeros[:place], deviation, *zeros[place + 1 :]).to(deviation.dtype)
                return (moved - step(*zeros)).nan_to_num(0, 0, 0)  # a masked logit stays masked

            return carried

        out.payload(self).heads = after(heads, [by(place) for place in places])
        return out

    def move(self, move: Callable[..., Any], *operands: Any) -> Any:
        is_single = not any(isinstance(x, list | tuple) for x in operands)
        if self.has_own_layout and not is_single:
            operands = tuple(map(in_one_layout, operands))
        out = super().move(move, *operands)
        return self._following(out, operands, move) if is_single else out

    def linear(self, formula: OnMoments, *operands: Any, op: str | None = None) -> Uncertain:
        step = on_means(formula, operands, op)
        return self._following(super().linear(formula, *operands, op=op), operands, step)

    def softmax(self, x: Uncertain, dim: int, log: bool) -> Uncertain:
        heads, logits = x.payload(self).heads, self.open(x)
        dim = dim % max(logits.mean.dim(), 1)
        is_plain_rule = self.context.approx() != "exact" or logits.mean.numel() == 0
        if is_plain_rule or not explain(heads, logits, dim):
            out = super().softmax(x, dim, log)
        else:
            mean, var = logits_of(heads, logits, dim).softmax(log)
            out = self.close(Moments(mean.to(logits.mean.dtype).contiguous(), var.contiguous()))
        out.payload(self).softmax = (heads, logits, dim) if log else None
        return out

    def class_probabilities(self, x: Uncertain, dim: int) -> Uncertain:
        payload, dim = x.payload(self), dim % x.like.dim()
        has_logits = payload.softmax and payload.softmax[2] == dim  # it is a log-softmax of them
        heads, logits = payload.softmax[:2] if has_logits else (payload.heads, self.open(x))
        mean = classified(heads, logits, dim).expectations()[0].contiguous()
        return self.close(Moments(mean, torch.zeros_like(mean)))

    def sequence(self, layers: Sequence[Any], x: Any) -> Any:
        return (
            run_sequence(self, layers, x) if self.fuses_activations else super().sequence(layers, x)
        )

    def product(self, a: Any, b: Any, contraction: Callable[..., Tensor] | None) -> Uncertain:
        both = contraction is not None and isinstance(a, Uncertain) and isinstance(b, Uncertain)
        if both and (a.role is Role.WEIGHTS or b.role is Role.WEIGHTS):
            self._refuse_attention()
        if contraction is torch.matmul and is_plain(b) and b.dim() == 2:
            return self.affine(TIMES_MATRIX, a, b, None)
        out = super().product(a, b, contraction)
        is_scaling = contraction is None and isinstance(a, Uncertain) != isinstance(b, Uncertain)
        return self._following(out, (a, b), lambda a, b: a * b) if is_scaling else out

    def attention(self, attend: Callable[[Callable[..., Any]], Any]) -> Any:
        self._refuse_attention()

    def _refuse_attention(self) -> NoReturn:
        raise self.context.error(
            "applies attention to uncertain values, whose correlations one pass knows only from "
            'a calibration. Run vp.calibrate(model, batches, per="channel"), or use '
            'vp.convert(net, method="adjoint") or method="sampling"',
            NeedsCalibration,
        )

    def maximum(self, pool: OnMoments, x: Uncertain) -> Uncertain:
        return self.close(pool(self.open(x), None, self.context.approx()))

    def recurrent(self, stack: Stack, x: Packed) -> Result:
        if any(isinstance(weight, Uncertain) for group in stack.weights for weight in group):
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
        if self.request.wanted.is_covariance:
            return map_leaves(self._covariance, output)
        if self.request.wanted.class_dim is None:
            return map_leaves(self._in_torchs_layout, output)
        dim = self.request.wanted.class_dim()
        heads, logits = self._logits(output, dim)
        draws = classified(heads, logits, dim)
        moments = self._in_torchs_layout(output)
        return Classified(moments, draws, lambda: covariance_of(heads, logits, dim))

    def _logits(self, value: Any, dim: int) -> tuple[Sequence[Head], Moments]:
        """A log-softmax only shifts its logits, so for a classifier they can stand in for it."""
        payload = value.payload(self) if isinstance(value, Uncertain) else Payload(None)
        heads, logits = payload.heads, self.as_moments(value)
        if payload.softmax and payload.softmax[2] == dim and not self.request.wanted.is_covariance:
            heads, logits = payload.softmax[:2]
        if self.request.options.check and not self.request.wanted.is_covariance:
            return heads, logits  # the spot check measures the scores themselves
        is_known = explain(heads, logits, dim) and (
            not any(head.since for head in heads) or alignment(heads, dim, logits.var)
        )
        if not is_known and logits.shape[dim] > 1 and isinstance(value, Uncertain):
            self.context.warn(
                "independent",
                f"returns values whose axis {dim} is not the channels of a linear layer or "
                "convolution, so the forward method takes them as independent, which spoils "
                'probabilities and scores. Check class_dim, or use method="sampling"',
            )
        return heads, logits

    def _covariance(self, value: Any) -> Any:
        if not isinstance(y := self.as_moments(value), Moments):
            return y
        if y.mean.dim() < 2:
            return y.var.reshape(-1, 1, 1)
        batch_dim = self.request.options.batch_dim % y.mean.dim()
        others = [axis for axis in range(y.mean.dim()) if axis != batch_dim]
        long = [axis for axis in others if y.shape[axis] != 1] or others[-1:]
        if len(long) > 1:
            raise NeedsOption(
                f"an output has shape {tuple(y.shape)}, but the forward method knows covariances "
                'only within one position: use model.classify(x).covariance, or method="sampling"'
            )
        size = y.shape[long[0]]
        return covariance_of(*self._logits(value, long[0]), long[0]).reshape(-1, size, size)
