"""The method of points: what it puts in place of each draw, and how it reads the outputs."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

from ..._moments import Moments
from ..._options import GATE_COUNTS
from ..._rules import (
    Call,
    Distribution,
    NeedsCalibration,
    OnMoments,
    Place,
    PointSource,
    Readout,
    Request,
    Role,
    Source,
    Uncertain,
    leaves,
    like_of,
    map_leaves,
    name_of,
    named,
)
from ...nn._stack import Packed, Stack, certain_stack
from ..moments import on_means
from ..sampling.base import Sampler, Samples
from ..sampling.stacked import Stacked
from ..sampling.tape import Batched
from ..sampling.taped import Taped
from .readout import RunningReadout, own_numbers, weighted_moments, with_moments

_GAUSSIAN = torch.randn, torch.randn_like
_PRODUCTS = {*named("mul"), *named("mul_"), *named("__mul__"), *named("__rmul__")}
_USUAL_RATE = 0.1  # it only scales the numbers of a place whose own rate is not at hand
_NOT_FITTED = (
    "the model's {} sigma points have not been fitted. Run vp.calibrate(model, batches), which "
    "needs no labels"
)


def _mask_std(p: float) -> float:
    """That of a mask which drops with this probability, and has a mean of 1."""
    return math.sqrt(p / (1 - p))


class _HandMade:
    """The origin of a mask that the model has drawn by hand, and perhaps scaled or cast since."""


class Points(Sampler):
    """A sampler that draws nothing. All rows and positions share each point's numbers."""

    def __init__(self, request: Request) -> None:
        super().__init__(request)
        points = request.calibration.points
        if points is None or points.weights.shape[0] != self.samples:
            raise NeedsCalibration(_NOT_FITTED.format(self.samples))
        self.points: PointSource = points
        self.integrates, self.generators = False, None
        self.draws_so_far: dict[str, int] = {}  # by module
        self.readouts: list[Readout] = []  # of the uncertain outputs, until they have been applied
        self.is_settled = False

    def _place(self, like: Tensor, mask_axis: int | None = None) -> Place:
        path = self.context.scope.path
        count = self.draws_so_far[path] = self.draws_so_far.get(path, 0) + 1
        place = self.points.place(f"{path}#{count}", like, mask_axis)
        if place is None:
            raise self.context.error(
                "draws a mask that the sigma points were not fitted for. Calibrate on inputs like "
                'this one too, or use method="sampling"',
                NeedsCalibration,
            )
        return place

    def _refuse_noise(self, what: str) -> NoReturn:
        raise self.context.error(f'{what}, which sigma points do not cover. Use method="sampling"')

    # Noise

    def gaussian(self, x: Moments, is_parameter: bool) -> Uncertain:
        self._refuse_noise("has uncertain weights" if is_parameter else "has an uncertain input")

    def noise(self, source: Source, x: Any) -> Uncertain:
        if source.distribution is Distribution.BERNOULLI:
            return self._bernoulli(x)
        if source.mask_shape is None:
            return self.dropped(x, source.parameter)
        channels = 1 - len(source.mask_shape)
        return self._masked(x, source.parameter, channels)

    def dropped(self, x: Any, p: float) -> Uncertain:
        return self._masked(x, p, None)

    def _masked(self, x: Any, p: float, mask_axis: int | None) -> Uncertain:
        if p == 1:
            return self.applied(lambda samples, y: y.expand(len(samples), *y.shape[1:]) * 0, x)
        (axis, scale, offset), std = self._place(like_of(x), mask_axis), _mask_std(p)

        def masked(samples: range, y: Tensor) -> Tensor:
            scaled = y * (1 + std * own_numbers(scale, axis, samples, y))
            if offset is None:
                return scaled
            return torch.addcmul(scaled, y.abs(), own_numbers(offset, axis, samples, y), value=std)

        return self.applied(masked, x)

    def _standard_noise(self, like: Tensor, function: Callable[..., Tensor]) -> Uncertain:
        """`function` of `like` and of the numbers that stand for a draw of variance 1."""
        axis, scale, _ = self._place(like, 1 - like.dim() if like.dim() > 3 else -1)
        return self.applied(
            lambda samples, y: function(y, own_numbers(scale, axis, samples, y)), like
        )

    def _bernoulli(self, chances: Tensor) -> Uncertain:
        mask = self._standard_noise(chances, lambda p, z: p + (p * (1 - p)).sqrt() * z)
        return self.with_origin(mask, _HandMade())

    def masked_layer(self, stack: Stack, shape: Packed) -> Batched:
        """A point's masks are the same for all sequences, so they scale the weights' columns."""
        rates = stack.input_dropout, stack.recurrent_dropout
        masks = 1 if stack.tied else GATE_COUNTS[stack.cell]

        def factors(weight: Tensor, p: float) -> Tensor:
            """(points, masks, 1, the weight's columns)."""
            if p in (0, 1):
                return weight.new_full((self.samples, 1, 1, 1), 1 - p)
            scales = [self._place(weight, -1).scale.to(weight) for _ in range(masks)]
            return 1 + _mask_std(p) * torch.stack(scales, 1).unsqueeze(2)

        def scaled(weight: Tensor, factor: Tensor) -> Tensor:
            return (weight.unflatten(0, (factor.shape[0], -1)) * factor).flatten(0, 1)

        by_direction = [(factors(w[0], rates[0]), factors(w[1], rates[1])) for w in stack.weights]

        def at_point(point: int, data: Tensor, state: list[Tensor]) -> tuple:
            weights: Any = [
                (scaled(w[0], of_x[point]), scaled(w[1], of_h[point]), *w[2:])
                for w, (of_x, of_h) in zip(stack.weights, by_direction, strict=True)
            ]
            h, c, *_ = *state, None, None
            layer = stack._replace(weights=weights, input_dropout=0.0, recurrent_dropout=0.0)
            return certain_stack(layer, shape._replace(data=data, h=h, c=c), training=False)

        def batched(samples: range, data: Tensor, *state: Tensor) -> list[Tensor]:
            each = [at_point(n, data[i], [s[i] for s in state]) for i, n in enumerate(samples)]
            return [torch.stack(parts) for parts in zip(*each, strict=True)]

        return batched

    # Masks that the model draws by hand. Their rules call the next two verbs.

    def takes(self, rule: Any, operands: Sequence[Uncertain]) -> bool:
        has_mask = any([x.role in (Role.MASK, Role.UNIFORM) for x in operands])  # noqa: C419
        return rule.is_exact or rule.draws_mask or (has_mask and rule.takes_masks)

    def linear(self, formula: OnMoments, *operands: Any, op: str | None = None) -> Uncertain:
        return self.move(on_means(formula, operands, op), *operands)

    def product(self, a: Any, b: Any, contraction: Callable[..., Tensor] | None) -> Uncertain:
        return self.move(contraction or torch.mul, a, b)

    def move(self, move: Callable[..., Any], *operands: Any) -> Any:
        return self._following_masks(Call(move, operands, {}))

    def _following_masks(self, call: Call) -> Any:
        """A hand-made mask may have one number for a whole row. So the value that it multiplies
        gets numbers for its channels too, as it would from dropout."""
        operands = [x for x in leaves((call.args, call.kwargs)) if isinstance(x, Uncertain)]
        masks = [x for x in operands if isinstance(x.payload(self).origin, _HandMade)]
        result = super().fallback(call)
        if len(masks) != 1 or not isinstance(result, Uncertain):
            return result
        if call.func in _PRODUCTS and len(leaves(call.args)) == 2:
            return self.dropped(result, _USUAL_RATE)
        return self.with_origin(result, _HandMade()) if len(operands) == 1 else result

    def fallback(self, call: Call, reason: str = "") -> Any:
        if call.draws and call.func in _GAUSSIAN:
            return self._gaussian(call)
        if call.draws:
            self._refuse_noise(f"draws random numbers with {name_of(call.func)}")
        for x in leaves((call.args, call.kwargs)):
            if isinstance(x, Uncertain) and x.role is Role.MASK and x.like.dtype == torch.bool:
                self._refuse_noise(f"gives a random mask to {name_of(call.func)}")
        return self._following_masks(call)

    def _gaussian(self, call: Call) -> Uncertain:
        maker = torch.zeros if call.func is torch.randn else torch.zeros_like
        options = {name: value for name, value in call.kwargs.items() if name != "generator"}
        return self._standard_noise(Call(maker, call.args, options).on(like_of), torch.add)

    # The result

    def _find_readouts(self, output: Any) -> list[Uncertain]:
        """The uncertain floating-point outputs. It keeps their readouts in `readouts`."""
        floats = [y for y in leaves(output) if isinstance(y, Moments) or y.is_floating_point()]
        uncertain, self.readouts = [], []
        for index, y in enumerate(floats):
            if isinstance(y, Uncertain):
                if (readout := self.points.readout(index, y.like)) is None:
                    raise self.context.error(
                        "returns an output that the sigma points were not fitted for. Calibrate "
                        'on calls like this one, or use method="sampling"',
                        NeedsCalibration,
                    )
                uncertain.append(y)
                self.readouts.append(readout)
        return uncertain

    def settle(self, output: Any) -> Any:
        """Gives each output's points its fitted moments, so that later steps need no readout."""
        if self.is_settled:
            return output
        self.is_settled, values = True, self._find_readouts(output)
        stacks, settled = self.stacks([y.payload(self) for y in values]), []
        for stack, readout in zip(stacks, self.readouts, strict=True):
            (total := RunningReadout(self.points.weights, readout)).add(stack)
            moved = with_moments(stack, self.points.weights, total.result())
            settled.append(self._from_stack(moved))
        results = iter(settled)

        def replaced(y: Any) -> Any:
            return next(results) if isinstance(y, Uncertain) and y.like.is_floating_point() else y

        return map_leaves(replaced, output)

    def _from_stack(self, stack: Tensor) -> Uncertain:
        cell = self.hold(stack)
        return self.values(self.step(lambda own: [cell[0][own.start : own.stop]], []))[0]

    def statistics(self, values: Sequence[Samples]) -> list[Any]:
        weights = self.points.weights
        if self.is_settled:
            return [weighted_moments(y, weights, self.batch_dim) for y in self.stacks(values)]
        totals = [RunningReadout(weights, readout) for readout in self.readouts]
        for chunk in self.chunks(values):
            for total, stack in zip(totals, chunk, strict=True):
                total.add(stack)
        return [total.result() for total in totals]

    def finish(self, output: Any) -> Any:
        if self.batch_dim is not None:
            output = self.settle(output)
        if not self.is_settled:
            self._find_readouts(output)
        return super().finish(output)


class TapedPoints(Points, Taped):
    """Points that run in chunks, for a large eager call."""


class StackedPoints(Points, Stacked):
    """Points that run all at once, for a graph, a fit or a small call."""
