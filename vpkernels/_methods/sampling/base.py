"""What both samplers do: every step is the model's own call, mapped over a new first axis.

So rows mix as they do in a loop.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._compat import OpHook, is_eager
from ..._moments import Moments
from ..._ops.dropout import sampled_dropout
from ..._reference import drawn
from ..._rules import (
    Call,
    Context,
    Method,
    Request,
    Source,
    Uncertain,
    is_plain,
    leaves,
    like_of,
    map_leaves,
    rule_of,
)
from ..._sample_moments import group_size, without_spread
from ..._seeding import Generators, next_key
from ...nn._stack import Packed, Result, Stack, certain_stack
from .last_dropout import Conditional, Dropped, conditional_moments, total_moments
from .mapping import (
    BROADCASTING,
    as_more_sequences,
    axis_of_join,
    folded,
    has_one_uncertain_operand,
    in_bfloat16,
    in_torchs_layout,
    joined,
    mapped,
    reorders,
    treats_rows_alone,
)
from .tape import Batched, Unbatchable

_BLANK = torch.empty(0, device="cpu")


def _blank(operand: Any, operands: list[Any]) -> Tensor:
    operands.append(operand)
    return _BLANK


class Samples(NamedTuple):
    """The payload of an uncertain value."""

    held: Any  # the stack of its samples, or its place on a tape
    first: Tensor  # its value in the first sample
    origin: object = None  # what made it, where a later step can use that

    def like(self) -> Tensor:
        return self.first


def first_sample(batched: Batched, inputs: Sequence[Samples]) -> list[Tensor]:
    """A step's results in the first sample."""
    return [y[0] for y in batched(range(1), *[x.first[None] for x in inputs])]


class Sampler(Method):
    """MC dropout itself. A subclass decides when the steps run, and where their results are."""

    context: Context
    is_exact = True

    def __init__(self, request: Request) -> None:
        options, is_covariance = request.options, request.wanted.is_covariance
        self.samples, self.is_rounded = options.samples, options.bfloat16
        self.group = group_size(self.samples) if request.is_stratified else 1
        self.batch_dim = options.batch_dim if is_covariance else None
        self.integrates = options.exact_last_dropout and not is_covariance
        self.is_reordered = False  # whether some stacks are channels-last, though torch's are not
        self.has_other_draws = False  # than those of dropout
        is_seeded = options.seed is not None and is_eager()
        self.generators = Generators(options.seed or 0) if is_seeded else None

    # What a subclass does

    def hold(self, tensor: Tensor) -> list[Tensor]:
        """A cell whose one item keeps this plain tensor's present values until its step runs."""
        raise NotImplementedError

    def step(
        self,
        batched: Batched,
        inputs: Sequence[Samples],
        firsts: Sequence[Tensor] | None = None,
        func: Any = None,
    ) -> list[Samples]:
        """The results of one step. `firsts` are those of the first sample, if they are known."""
        raise NotImplementedError

    def stacks(self, values: Sequence[Samples]) -> list[Tensor]:
        """All samples of these values at once."""
        raise NotImplementedError

    def chunks(self, values: Sequence[Samples]) -> Iterable[list[Tensor]]:
        """The same, a few samples at a time where that saves memory."""
        return [self.stacks(values)]

    def statistics(self, values: Sequence[Samples]) -> list[Any]:
        """The Moments of these values, or each row's covariance if that is wanted."""
        raise NotImplementedError

    # Steps

    def samples_of(self, x: Any) -> Samples:
        if isinstance(x, Uncertain):
            return x.payload(self)
        cell = self.hold(x)
        return self.step(lambda samples: [cell[0].expand(len(samples), *x.shape)], [], [x])[0]

    def values(self, results: Sequence[Samples]) -> list[Uncertain]:
        return [self.context.value(result, result.first) for result in results]

    def applied(self, function: Callable[[range, Tensor], Tensor], x: Any) -> Uncertain:
        """A step on one operand. If that is plain, `function` gets it with a first axis of 1."""
        if isinstance(x, Uncertain):
            inputs = [x.payload(self)]
            return self.values(self.step(lambda samples, y: [function(samples, y)], inputs))[0]
        cell = self.hold(x)
        return self.values(self.step(lambda samples: [function(samples, cell[0][None])], []))[0]

    def _seeded(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """The function, drawing from this call's generators if it has a seed."""
        self.has_other_draws = True
        if (generators := self.generators) is None:
            return function

        def seeded(*args: Any) -> Any:
            with OpHook(generators.run):
                return function(*args)

        return seeded

    def fallback(self, call: Call, reason: str = "") -> Any:
        result = self._sampled(call)
        if self.integrates and call.args and isinstance(call.args[0], Uncertain):
            origin = conditional_moments(call, call.args[0].payload(self).origin, self._sampled)
            return result if origin is None else self.with_origin(result, origin)
        return result

    def with_origin(self, value: Uncertain, origin: object) -> Uncertain:
        return self.context.value(value.payload(self)._replace(origin=origin), value.like)

    def _sampled(self, given: Call) -> Any:
        call = in_bfloat16(given) if self.is_rounded else given
        if call.kwargs.get("inplace"):  # the result is written to the target in any case
            call = call._replace(kwargs={**call.kwargs, "inplace": False}, writes=False)
        if call.func in BROADCASTING and has_one_uncertain_operand(call):
            return self._broadcast(call)
        if (axis := axis_of_join(call)) is not None:
            parts = [self.samples_of(part) for part in call.args[0]]
            first = torch.cat([part.first for part in parts], axis)
            return self.values(self.step(joined(axis, self.is_reordered), parts, [first]))[0]
        operands: list[Any] = []
        # Without its operands, so that a tape keeps no value of the first sample alive.
        args, kwargs = map_leaves(lambda x: _blank(x, operands), (call.args, call.kwargs))
        bare = call._replace(args=args, kwargs=kwargs)
        is_stacked = [not is_plain(x) or (call.writes and i == 0) for i, x in enumerate(operands)]
        pairs = list(zip(operands, is_stacked, strict=True))
        inputs = [self.samples_of(x) for x, stacked in pairs if stacked]
        cells = [None if stacked else self.hold(x) for x, stacked in pairs]

        def whole(*values: Tensor) -> Any:
            stacked, places = iter(values), iter(cells)
            return bare.on(lambda _: cell[0] if (cell := next(places)) else next(stacked))

        def function(*values: Tensor) -> list[Tensor]:
            return leaves(whole(*values))

        result = (self._seeded(whole) if call.draws else whole)(*[x.first for x in inputs])
        if not (firsts := leaves(result)):
            raise Unbatchable("the model reads a random value in Python")
        is_first_only = is_stacked[:1] == [True] and len(inputs) == 1 and len(call.args) > 0
        batched = self._batched(given, function, operands, inputs, is_first_only)
        batched = self._seeded(batched) if call.draws else batched
        values = iter(self.values(self.step(batched, inputs, firsts, given.func)))
        return map_leaves(lambda _: next(values), result)

    def _broadcast(self, call: Call) -> Uncertain:
        """A call that treats the samples as it does any leading axis."""
        func, kwargs = call.func, call.kwargs
        cells = [self.hold(x) if isinstance(x, Tensor) else [x] for x in call.args[1:]]
        return self.applied(lambda _, x: func(x, *[c[0] for c in cells], **kwargs), call.args[0])

    def _batched(
        self,
        call: Call,
        function: Callable[..., list[Tensor]],
        operands: list[Any],
        inputs: list[Samples],
        is_first_only: bool,
    ) -> Batched:
        """The call's `function` for stacks of samples. `is_first_only`: one operand is stacked."""
        if is_first_only and call.func in BROADCASTING:
            return lambda samples, x: function(x)
        if is_first_only and treats_rows_alone(call, operands):
            is_reordered = self.context.is_eager and reorders(call, inputs[0].first)
            self.is_reordered |= is_reordered
            return folded(function, is_reordered)
        if self.is_reordered and ((rule := rule_of(call.func)) is None or rule.is_view):
            return in_torchs_layout(mapped(function), [x.first for x in inputs])
        return mapped(function)

    def move(self, move: Callable[..., Any], *operands: Any) -> Any:
        return self.fallback(Call(move, operands, {}))

    def attention(self, attend: Callable[[Callable[..., Any]], Any]) -> Any:
        return attend(lambda weights, *operands: self.fallback(Call(weights, operands, {})))

    # Noise

    def gaussian(self, x: Moments, is_parameter: bool) -> Uncertain:
        draw = Call(lambda mean, var: drawn(Moments(mean, var)), tuple(x), {}, draws=True)
        value = self.fallback(draw)
        value.like = x.mean
        return value

    def noise(self, source: Source, x: Any) -> Uncertain:
        """Dropout: the other kinds are the model's own random calls."""
        if source.mask_shape is not None:
            return self.noise(source._replace(mask_shape=None), x.new_ones(source.mask_shape)) * x
        dropped = self.dropped(x, source.parameter)
        if not self.integrates or source.parameter == 1:
            return dropped
        # As it is now: the model may go on to change it in place.
        before = Uncertain(self.samples_of(x.clone() if is_plain(x) else x), like_of(x))
        return self.with_origin(dropped, Dropped(before, source.parameter))

    def dropped(self, x: Any, p: float) -> Uncertain:
        """Dropout of each element by itself."""
        key, group = next_key(self.generators), self.group

        def masked(samples: range, values: Tensor) -> Tensor:
            if values.requires_grad and torch.is_grad_enabled():  # the kernel has no backward pass
                return values * sampled_dropout(torch.ones_like(values[:1]), samples, group, key, p)
            return sampled_dropout(values.detach(), samples, group, key, p)

        return self.applied(masked, x)

    def recurrent(self, stack: Stack, x: Packed) -> Result:
        """Layer by layer, so that those before the first noise run once."""
        if any(isinstance(weight, Uncertain) for group in stack.weights for weight in group):
            return super().recurrent(stack, x)
        data, last_h, last_c = x.data, [], []
        for first in range(0, len(stack.weights), stack.directions):
            own = slice(first, first + stack.directions)
            data = self.dropped(data, stack.dropout) if first and stack.dropout else data
            h, c = [None if state is None else state[own] for state in (x.h, x.c)]
            layer = stack._replace(weights=stack.weights[own], dropout=0.0)
            data, h, c = self._recurrent_layer(layer, x._replace(data=data, h=h, c=c))
            last_h.append(h)
            last_c.append(c)
        h, c = [self.fallback(Call(torch.cat, (last,), {})) for last in (last_h, last_c)]
        return data, h, c

    def _recurrent_layer(self, stack: Stack, x: Packed) -> Result:
        has_masks = stack.input_dropout or stack.recurrent_dropout
        if not (has_masks or any(isinstance(value, Uncertain) for value in (x.data, x.h, x.c))):
            return certain_stack(stack, x, training=False)
        inputs = [self.samples_of(value) for value in (x.data, x.h, x.c) if value is not None]
        for weight in (w for group in stack.weights for w in group if w is not None):
            self.hold(weight)  # by which a tape learns that the step has gradients
        shape = x._replace(data=None, h=None, c=None)
        batched = self.masked_layer(stack, shape) if has_masks else as_more_sequences(stack, shape)
        out, h, c = self.values(self.step(batched, inputs))
        return out, h, c

    def masked_layer(self, stack: Stack, shape: Packed) -> Batched:
        """The step of a recurrent layer whose masks last for a whole sequence."""
        return self._seeded(as_more_sequences(stack, shape))

    # The result

    def _sampled_parts(self, y: Uncertain) -> list[Samples]:
        """The values whose samples give an output's moments."""
        origin = y.payload(self).origin
        return [part.payload(self) for part in (origin if isinstance(origin, Conditional) else [y])]

    def finish(self, output: Any) -> Any:
        outputs = leaves(output)
        if any([isinstance(y, Moments) for y in outputs]):  # noqa: C419
            raise Unbatchable("the model returns Moments of its own")
        floats = [y for y in outputs if isinstance(y, Uncertain) and y.like.is_floating_point()]
        results = iter(self.statistics([part for y in floats for part in self._sampled_parts(y)]))

        def estimate(y: Any) -> Any:
            if not isinstance(y, Uncertain):
                return without_spread(y, self.batch_dim) if y.is_floating_point() else y
            if y.like.is_floating_point():
                return total_moments(*[next(results) for _ in self._sampled_parts(y)])
            if not self.context.is_eager:
                raise self.context.error(
                    "returns random integers, which only eager mode can replace by the plain "
                    "model's. Leave them out with outputs="
                )
            self.has_random_integers = True
            return y.payload(self).first

        return map_leaves(estimate, output)
