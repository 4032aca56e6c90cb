"""The sampling method's verbs. An uncertain value is the first sample's, and a slot on the tape.

Every step is the model's own call, mapped over a new first axis, so rows mix as they do in a loop.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..._compat import OpHook, has_storage
from ..._moments import Moments, zero_var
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
    moments_in,
    rule_of,
)
from ..._seeding import Generators, next_key
from ...nn._stack import Packed, Result, Stack, certain_stack, sample_stack
from .batching import (
    BROADCASTING,
    folded,
    in_bfloat16,
    in_torchs_layout,
    mapped,
    reorders,
    treats_rows_alone,
)
from .last_dropout import Conditional, Dropped, conditional_moments, total_moments
from .statistics import GroupedMoments, RunningMoments, group_size
from .tape import Batched, Slot, Tape, Unbatchable

_BLANK = torch.empty(0, device="cpu")


def _blank(operand: Any, operands: list[Any]) -> Tensor:
    operands.append(operand)
    return _BLANK


def _autocast_state() -> list:
    return [torch.is_autocast_enabled(d) and torch.get_autocast_dtype(d) for d in ("cpu", "cuda")]


class Sampling(Method):
    """MC dropout itself. The first sample is the model's own run, and a tape replays the others."""

    context: Context
    is_exact = True

    def __init__(self, request: Request) -> None:
        options = request.options
        self.samples = options.samples
        self.batch_dim = options.batch_dim if request.wanted.is_covariance else None
        self.on_samples, self.is_rounded = request.on_samples, options.bfloat16
        self.integrates = options.exact_last_dropout and not request.wanted.is_covariance
        self.is_reordered = False  # whether some stacks are channels-last, though torch's are not
        self.generators = None if options.seed is None else Generators(options.seed)
        self.tape, self.autocast = Tape(), _autocast_state()
        self.group = group_size(self.samples) if request.is_stratified else 1
        self.held: dict[int, list[list[Tensor]]] = {}  # the steps' plain operands, by storage

    def _hold(self, tensor: Tensor) -> list[Tensor]:
        cell = [tensor]
        if has_storage(tensor):
            self.held.setdefault(tensor.untyped_storage().data_ptr(), []).append(cell)
        return cell

    def before_write(self, tensor: Tensor) -> None:
        address = tensor.untyped_storage().data_ptr() if has_storage(tensor) else None
        for cell in self.held.pop(address, ()):  # type: ignore[arg-type]
            cell[0] = cell[0].clone()

    def _slot(self, x: Any) -> Slot:
        if isinstance(x, Uncertain):
            return x.payload(self)
        cell = self._hold(x)
        return self.tape.record(lambda samples: [cell[0].expand(len(samples), *x.shape)], [], [x])[
            0
        ]

    def _seeded(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """The function, drawing from this call's generators if it has a seed."""
        if (generators := self.generators) is None:
            return function

        def seeded(*args: Any) -> Any:
            with OpHook(generators.run):
                return function(*args)

        return seeded

    def _record(
        self,
        batched: Batched,
        inputs: Sequence[Slot],
        firsts: Sequence[Tensor],
        func: Any = None,
    ) -> list:
        if _autocast_state() != self.autocast:
            raise Unbatchable("the model switches autocast itself")
        if self.on_samples is not None:  # the model may have switched gradients off for this step
            batched = torch.set_grad_enabled(torch.is_grad_enabled())(batched)
        # The model may branch on the shape of what masks and indices select, unseen by any output.
        tensors = *firsts, *[slot.first for slot in inputs]
        is_selecting = not all(x.is_floating_point() for x in tensors)
        is_selecting |= "unique" in getattr(func, "__name__", "")
        slots = self.tape.record(batched, inputs, firsts, is_selecting)
        return [self.context.value(slot, slot.first) for slot in slots]

    def fallback(self, call: Call, reason: str = "") -> Any:
        result = self._sampled(call)
        if self.integrates and call.args and isinstance(call.args[0], Uncertain):
            origin = conditional_moments(call, call.args[0].payload(self).origin, self._sampled)
            return result if origin is None else self._with_origin(result, origin)
        return result

    def _with_origin(self, value: Uncertain, origin: Dropped | Conditional) -> Uncertain:
        return self.context.value(value.payload(self)._replace(origin=origin), value.like)

    def _sampled_parts(self, y: Any) -> Sequence[Any]:
        """The values whose samples give an output's moments."""
        origin = y.payload(self).origin if isinstance(y, Uncertain) else None
        return origin if isinstance(origin, Conditional) else [y]

    def _sampled(self, call: Call) -> Any:
        given = call
        if self.is_rounded:
            call = in_bfloat16(call)
        if call.kwargs.get("inplace"):  # the result is written to the target in any case
            call = call._replace(kwargs={**call.kwargs, "inplace": False}, writes=False)
        operands: list[Any] = []
        # Without its operands, so that the tape keeps no value of the first sample alive.
        args, kwargs = map_leaves(lambda x: _blank(x, operands), (call.args, call.kwargs))
        bare = call._replace(args=args, kwargs=kwargs)
        is_stacked = [not is_plain(x) or (call.writes and i == 0) for i, x in enumerate(operands)]
        inputs = [self._slot(x) for x, stacked in zip(operands, is_stacked, strict=True) if stacked]
        cells = [None if s else self._hold(x) for x, s in zip(operands, is_stacked, strict=True)]

        def whole(*values: Tensor) -> Any:
            stacked, places = iter(values), iter(cells)
            return bare.on(lambda _: cell[0] if (cell := next(places)) else next(stacked))

        def function(*values: Tensor) -> list[Tensor]:
            return leaves(whole(*values))

        result = (self._seeded(whole) if call.draws else whole)(*[slot.first for slot in inputs])
        if not (firsts := leaves(result)):
            raise Unbatchable("the model reads a random value in Python")
        is_first_only = is_stacked[:1] == [True] and len(inputs) == 1 and len(call.args) > 0
        batched = self._batched(given, function, operands, inputs, is_first_only)
        batched = self._seeded(batched) if call.draws else batched
        values = iter(self._record(batched, inputs, firsts, given.func))
        return map_leaves(lambda _: next(values), result)

    def _batched(
        self,
        call: Call,
        function: Callable[..., list[Tensor]],
        operands: list[Any],
        inputs: list[Slot],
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
            return in_torchs_layout(mapped(function), [slot.first for slot in inputs])
        return mapped(function)

    def move(self, move: Callable[..., Any], *operands: Any) -> Any:
        return self.fallback(Call(move, operands, {}))

    def attention(self, attend: Callable[[Callable[..., Any]], Any]) -> Any:
        return attend(lambda weights, *operands: self.fallback(Call(weights, operands, {})))

    def gaussian(self, x: Moments, is_parameter: bool) -> Uncertain:
        draw = Call(lambda mean, var: drawn(Moments(mean, var)), tuple(x), {}, draws=True)
        value = self.fallback(draw)
        value.like = x.mean
        return value

    def noise(self, source: Source, x: Any) -> Uncertain:
        """Dropout: the other kinds are the model's own random calls."""
        if source.mask_shape is not None:
            return self.noise(source._replace(mask_shape=None), x.new_ones(source.mask_shape)) * x
        dropped = self._dropped(x, source.parameter)
        if not self.integrates or source.parameter == 1:
            return dropped
        # As it is now: the model may go on to change it in place.
        before = Uncertain(self._slot(x.clone() if is_plain(x) else x), like_of(x))
        return self._with_origin(dropped, Dropped(before, source.parameter))

    def _dropped(self, x: Any, p: float) -> Uncertain:
        key = next_key(self.generators)
        cell, inputs = (self._hold(x), []) if is_plain(x) else ([], [self._slot(x)])

        def batched(samples: range, *stacked: Tensor) -> list[Tensor]:
            values = stacked[0] if stacked else cell[0][None]
            if values.requires_grad and torch.is_grad_enabled():  # the kernel has no backward pass
                ones = torch.ones_like(values[:1])
                return [values * sampled_dropout(ones, samples, self.group, key, p)]
            return [sampled_dropout(values.detach(), samples, self.group, key, p)]

        (first,) = batched(range(1), *[slot.first[None] for slot in inputs])
        return self._record(batched, inputs, [first[0]])[0]

    def recurrent(self, stack: Stack, x: Packed) -> Result:
        """Layer by layer, so that those before the first noise run once."""
        if any(isinstance(weight, Uncertain) for group in stack.weights for weight in group):
            return super().recurrent(stack, x)
        data, last_h, last_c = x.data, [], []
        for first in range(0, len(stack.weights), stack.directions):
            own = slice(first, first + stack.directions)
            data = self._dropped(data, stack.dropout) if first and stack.dropout else data
            h, c = [None if state is None else state[own] for state in (x.h, x.c)]
            layer = stack._replace(weights=stack.weights[own], dropout=0.0)
            data, h, c = self._recurrent_layer(layer, x._replace(data=data, h=h, c=c))
            last_h.append(h)
            last_c.append(c)
        h, c = [self.move(lambda *parts: torch.cat(parts), *last) for last in (last_h, last_c)]
        return data, h, c

    def _recurrent_layer(self, stack: Stack, x: Packed) -> Result:
        """The samples of a sequence become neighbours in the batch, which keeps it sorted."""
        is_tied = stack.input_dropout or stack.recurrent_dropout
        if not (is_tied or any(isinstance(value, Uncertain) for value in (x.data, x.h, x.c))):
            return certain_stack(stack, x, training=False)
        present = [value for value in (x.data, x.h, x.c) if value is not None]
        inputs, batch, sizes = [self._slot(value) for value in present], x.batch, x.batch_sizes

        def batched(samples: range, data: Tensor, *state: Tensor) -> list[Tensor]:
            count = len(samples)
            h, c, *_ = *[s.movedim(0, 2).flatten(1, 2) for s in state], None, None
            rows = data.transpose(0, 1).flatten(0, 1)
            wide = Packed(rows, batch * count, None if sizes is None else sizes * count, h, c)
            out, *last = sample_stack(stack, wide) if is_tied else certain_stack(stack, wide, False)
            last = [s.unflatten(1, (batch, count)).movedim(2, 0) for s in last]
            return [out.unflatten(0, (data.shape[1], count)).transpose(0, 1), *last]

        seeded = self._seeded(batched)
        firsts = [y[0] for y in seeded(range(1), *[slot.first[None] for slot in inputs])]
        out, h, c = self._record(seeded, inputs, firsts)
        return out, h, c

    def finish(self, output: Any) -> Any:
        if moments_in(output):
            raise Unbatchable("the model returns Moments of its own")
        floats = [y for y in leaves(output) if like_of(y).is_floating_point()]
        if self.on_samples is not None:
            if self.integrates:  # two parts for every output, as the backward pass expects
                padded = [(*self._sampled_parts(y), torch.zeros_like(like_of(y))) for y in floats]
                floats = [part for parts in padded for part in parts[:2]]
            for samples, chunk in self.tape.replay(list(map(self._slot, floats)), self.samples):
                self.on_samples(samples, chunk)
            return None
        parts = [
            part for y in floats if isinstance(y, Uncertain) for part in self._sampled_parts(y)
        ]
        slots = list(map(self._slot, parts))
        totals = [GroupedMoments(self.samples, self.group, self.batch_dim) for _ in slots]
        for _, chunk in self.tape.replay(slots, self.samples):
            for total, values in zip(totals, chunk, strict=True):
                total.add(values)
        results = iter(totals)

        def estimate(y: Any) -> Any:
            if isinstance(y, Uncertain) and y.like.is_floating_point():
                return total_moments(*[next(results).result() for _ in self._sampled_parts(y)])
            if isinstance(y, Uncertain):
                self.has_random_integers = True
                return y.payload(self).first
            if not y.is_floating_point():
                return y
            if self.batch_dim is None:
                return Moments(y.detach(), zero_var(y))
            certain = RunningMoments(self.batch_dim)
            certain.add(y[None])
            return certain.squares

        return map_leaves(estimate, output)
