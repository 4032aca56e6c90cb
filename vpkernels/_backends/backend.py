"""A backend turns an op's checked arguments, of any strides, into problems, and solves them."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .._formulas import recurrent
from .._formulas.affine import Planes, Rho
from .._formulas.recurrent import Layer, State
from .._moments import Pair, widen
from .._options import GATE_COUNTS, IDENTITY, NO_ACTIVATION, Activation
from . import precision
from .problems import (
    ActivationProblem,
    AffineBackwardProblem,
    AffineProblem,
    ChannelsProblem,
    Curve,
    CurveProblem,
    DropoutProblem,
    MaxPoolBackwardProblem,
    MaxPoolProblem,
    NormProblem,
    Problem,
    SoftmaxProblem,
    StepsProblem,
    split_rho,
    whole_rho,
)

Route = Callable[[Problem], None]
PullBack = Callable[[slice, Tensor], Sequence[Any]]
"""From some rows, and the `upstream` of `affine_backward` for them, to their two gradients."""
_BFLOAT16_ROWS = 32  # with fewer, reading W takes longer than the products on any processor
_BFLOAT16_BATCH = 16  # a recurrent layer prepares W once for all its steps
_BFLOAT16_INPUTS = 64  # with fewer, rounding the operands outweighs the products


def dense(x: Tensor | None) -> Tensor | None:
    return None if x is None else x.contiguous()


def is_channels_last(x: Tensor) -> bool:
    """Whether axis 1 varies fastest in memory, and the tensor is dense but not contiguous."""
    return x.dim() > 2 and not x.is_contiguous() and x.movedim(1, -1).is_contiguous()


def empty_moments(like: Tensor, *shape: int) -> Pair:
    mean = like.new_empty(shape)
    return mean, torch.empty_like(mean, dtype=torch.float32)


def _arrays(mean: Tensor, var: Tensor) -> tuple[Pair, Pair]:
    """The two as dense inputs, and two outputs like them."""
    mean, var = mean.contiguous(), var.contiguous()
    return (mean, var), (torch.empty_like(mean), torch.empty_like(var))


def _slope_layout(mean: Tensor, slopes: Tensor | None) -> tuple[int, int]:
    """How many slopes there are, and how many neighbouring elements share one."""
    if slopes is None or slopes.numel() == 1:
        return 1, max(mean.numel(), 1)
    return slopes.numel(), max(mean.shape[mean.dim() - slopes.dim() + 1 :].numel(), 1)


def _softmax_groups(shape: torch.Size, dim: int) -> tuple[int, int, int, int, bool]:
    rows, inner = shape[:dim].numel(), shape[dim + 1 :].numel()
    return (rows, 1, shape[dim], 1, False) if inner == 1 else (rows, inner, 1, shape[dim], True)


def _window_sizes(mean: Tensor, windows: Tensor) -> tuple[int, int, int, int, int]:
    (maps, inputs, *channels), (taps, outputs) = mean.shape, windows.shape
    return maps, inputs, outputs, math.prod(channels), taps


class Backend(ABC):
    @abstractmethod
    def routes(self, problem: Problem) -> dict[str, Route]:
        """The ways to solve the problem, the likeliest to be fastest first."""

    def solve(self, problem: Problem) -> None:
        next(iter(self.routes(problem).values()))(problem)

    def describe(self, problem: Problem) -> str:
        """The route of a problem that has been solved."""
        return next(iter(self.routes(problem)))

    def gains_from_bfloat16(self, like: Tensor) -> bool:
        """Whether the processor that holds this tensor multiplies faster in bfloat16."""
        return False

    def takes_bfloat16(self, rows: int, inputs: int, like: Tensor) -> bool:
        """Whether variance products of this shape round their operands. No timing decides it."""
        is_large = rows >= _BFLOAT16_ROWS and inputs >= _BFLOAT16_INPUTS
        return is_large and not precision.is_full and self.gains_from_bfloat16(like)

    def activate(self, mean: Tensor, var: Tensor, activation: Activation, *grads: Tensor) -> Pair:
        """From (mean, var) the output moments; from those and their gradients, the input's."""
        tensors: list = [mean, var, *grads]
        if not all(map(is_channels_last, tensors)):  # any dense layout will do, if all share it
            tensors = [t.contiguous() for t in tensors]
        out = torch.empty_like(tensors[0]), torch.empty_like(tensors[1])
        inputs = tensors if grads else (*tensors, None, None)
        self.solve(ActivationProblem._make((mean.numel(), activation, *inputs, *out)))
        return out

    def curve(self, mean: Tensor, var: Tensor, slopes: Tensor | None, *curve: Any) -> Pair:
        """This and the methods below take the arguments of their references."""
        x, out = _arrays(mean, var)
        sizes = mean.numel(), Curve(*curve), *_slope_layout(mean, slopes)
        self.solve(CurveProblem(*sizes, *x, dense(slopes), None, None, *out, None))
        return out

    def curve_backward(
        self,
        grad_mean: Tensor,
        grad_var: Tensor,
        needed: Sequence[bool],
        mean: Tensor,
        var: Tensor,
        slopes: Tensor | None,
        *curve: Any,
    ) -> list[Tensor | None]:
        (x, out), grads = _arrays(mean, var), (grad_mean.contiguous(), grad_var.contiguous())
        sizes = mean.numel(), Curve(*curve), *_slope_layout(mean, slopes)
        parts = torch.empty_like(out[1]) if needed[2] else None
        self.solve(CurveProblem(*sizes, *x, dense(slopes), *grads, *out, parts))
        return [*out, None if parts is None or slopes is None else parts.sum_to_size(slopes.shape)]

    def norm(
        self, mean: Tensor, var: Tensor, weight: Tensor | None, bias: Tensor | None, *options: Any
    ) -> Pair:
        x, out = _arrays(mean, var)
        self.solve(
            NormProblem._make((*options, *x, dense(weight), dense(bias), None, None, *out, None))
        )
        return out

    def norm_backward(
        self,
        grad_mean: Tensor,
        grad_var: Tensor,
        needed: Sequence[bool],
        mean: Tensor,
        var: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        *options: Any,
    ) -> list[Tensor | None]:
        (x, out), grads = _arrays(mean, var), (grad_mean.contiguous(), grad_var.contiguous())
        parts = torch.empty_like(out[1]) if needed[2] else None
        self.solve(NormProblem._make((*options, *x, dense(weight), None, *grads, *out, parts)))
        rows, count, channels, positions, is_channels_last = options[:5]

        def by_channel(terms: Tensor | None, like: Tensor | None) -> Tensor | None:
            if terms is None or like is None:
                return None
            if is_channels_last or positions == 1:
                return terms.view(rows * positions, count * channels).sum(0).view(like.shape)
            return terms.view(rows, count * channels, positions).sum((0, 2)).view(like.shape)

        to_bias = by_channel(widen(grads[0]), bias) if needed[3] else None
        return [*out, by_channel(parts, weight), to_bias]

    def softmax(self, mean: Tensor, var: Tensor, dim: int, is_log: bool) -> Pair:
        x, out = _arrays(mean, var)
        self.solve(SoftmaxProblem(*_softmax_groups(mean.shape, dim), is_log, *x, None, None, *out))
        return out

    def softmax_backward(
        self,
        grad_mean: Tensor,
        grad_var: Tensor,
        needed: Sequence[bool],
        mean: Tensor,
        var: Tensor,
        dim: int,
        is_log: bool,
    ) -> Pair:
        (x, out), grads = _arrays(mean, var), (grad_mean.contiguous(), grad_var.contiguous())
        self.solve(SoftmaxProblem(*_softmax_groups(mean.shape, dim), is_log, *x, *grads, *out))
        return out

    def max_pool(self, mean: Tensor, var: Tensor, windows: Tensor) -> Pair:
        out = empty_moments(mean, len(mean), windows.shape[1], *mean.shape[2:])
        tensors = windows.contiguous(), mean.contiguous(), var.contiguous()
        self.solve(MaxPoolProblem(*_window_sizes(mean, windows), *tensors, *out))
        return out

    def max_pool_backward(
        self,
        grad_mean: Tensor,
        grad_var: Tensor,
        needed: Sequence[bool],
        mean: Tensor,
        var: Tensor,
        windows: Tensor,
    ) -> list[Tensor | None]:
        (x, out), grads = _arrays(mean, var), (grad_mean.contiguous(), grad_var.contiguous())
        sizes = _window_sizes(mean, windows)
        self.solve(MaxPoolBackwardProblem(*sizes, windows.contiguous(), *x, *grads, *out))
        return [*out, None]

    def linear(
        self,
        mean: Tensor,
        var: Tensor | None,
        weight: Tensor,
        bias: Tensor | None,
        weight_var: Tensor | None,
        bias_var: Tensor | None,
        rho: Rho,
        dropout: float,
        activation: Activation,
        planes: Tensor | None = None,
    ) -> Pair:
        """The affine map's moments. If a backward pass will follow, it needs the float32 `planes`,
        (3, *batch, outputs), which are then filled in full precision."""
        shape, (outputs, inputs) = mean.shape[:-1], weight.shape
        rows = shape.numel()
        bfloat16 = rows >= _BFLOAT16_ROWS and self.takes_bfloat16(rows, inputs, mean)
        out_mean = mean.new_empty((*shape, outputs))
        is_wide = mean.dtype is torch.float32  # naming a dtype costs a microsecond
        out_var = (
            torch.empty_like(out_mean)
            if is_wide
            else torch.empty_like(out_mean, dtype=torch.float32)
        )
        # Spelled out flat: this is every small call's path, and each call of a helper shows.
        rho, stored_rho = (rho, None) if type(rho) is float else split_rho(rho)
        fields = (
            rows, inputs, outputs, rho, stored_rho, dropout, activation,
            mean.contiguous(), var if var is None else var.contiguous(),
            weight.contiguous(), bias if bias is None else bias.contiguous(),
            weight_var if weight_var is None else weight_var.contiguous(),
            bias_var if bias_var is None else bias_var.contiguous(),
            planes, out_mean, out_var, bfloat16 and planes is None,
        )  # fmt: skip
        self.solve(tuple.__new__(AffineProblem, fields))
        return out_mean, out_var

    def planes(
        self,
        mean: Tensor,
        var: Tensor | None,
        weight: Tensor,
        bias: Tensor | None,
        rho: Rho,
        dropout: float,
        bfloat16: bool = False,
    ) -> Tensor:
        (rows, inputs), outputs = mean.shape, weight.shape[0]
        planes = mean.new_empty((3, rows, outputs), dtype=torch.float32)
        sizes_and_options = rows, inputs, outputs, *split_rho(rho), dropout, NO_ACTIVATION
        given = mean.contiguous(), dense(var), weight.contiguous(), dense(bias), None, None
        self.solve(AffineProblem._make((*sizes_and_options, *given, planes, None, None, bfloat16)))
        return planes

    def affine_backward(
        self,
        inputs: tuple[Tensor, Tensor | None, Tensor, Tensor | None],
        upstream: Sequence[Tensor],
        rho: Rho,
        dropout: float,
        needed: Sequence[bool],
    ) -> list[Tensor | None]:
        """The needed gradients of (mean, var, weight, bias, weight_var, bias_var).

        `inputs` are mean, var, weight and weight_var. `upstream` are the gradients of the moments,
        and the spread plane that these were formed with.
        """
        mean, _, weight, _ = inputs
        shapes = mean.shape, weight.shape, weight.shape[:1]
        kinds = [(s, dtype) for s in shapes for dtype in (mean.dtype, torch.float32)]
        grads = [
            mean.new_empty(kinds[i][0], dtype=kinds[i][1]) if need else None
            for i, need in zip((0, 1, 2, 4, 3, 5), needed, strict=True)
        ]
        sizes = math.prod(mean.shape[:-1]), weight.shape[1], weight.shape[0]
        tensors = *map(dense, inputs), *(widen(t).contiguous() for t in upstream)
        self.solve(
            AffineBackwardProblem._make((*sizes, *split_rho(rho), dropout, *tensors, *grads))
        )
        return grads

    def pull_back_by_rows(self, x: Pair, weight: Tensor, rho: Rho, dropout: float) -> PullBack:
        """For an affine map whose backward pass takes a few rows of x at a time."""

        def pull_back(rows: slice, upstream: Tensor) -> Sequence[Any]:
            inputs, needed = (x[0][rows], x[1][rows], weight, None), [True] * 2 + [False] * 4
            return self.affine_backward(inputs, upstream.unbind(), rho, dropout, needed)[:2]

        return pull_back

    def channels(self, in_var: Tensor, var: Tensor, axis: int, *terms: Tensor) -> Tensor:
        """`terms` are gain, directions and spread. `axis` is the channels', from the end."""
        if axis != -1 and not var.is_contiguous() and var.movedim(axis, -1).is_contiguous():
            last = in_var.movedim(axis, -1), var.movedim(axis, -1)
            return self.channels(*last, -1, *terms).movedim(-1, axis)
        shape, out = var.shape, var.new_empty(var.shape)
        positions = 1 if axis == -1 else shape[axis + 1 :].numel()
        sizes = shape[:axis].numel(), in_var.shape[axis], shape[axis], positions
        tensors = [t.contiguous() for t in (in_var, var, *terms)]
        self.solve(ChannelsProblem._make((*sizes, *tensors, out)))
        return out

    def dropout(self, x: Tensor, samples: range, strata: int, key: int, p: float) -> Tensor:
        """Draws for these samples. `x` has one row for each, or one for all."""
        out = x.new_empty((len(samples), *x.shape[1:]))
        sizes = math.prod(x.shape[1:]), len(x), len(samples)
        self.solve(DropoutProblem(*sizes, samples.start, strata, key, p, x.contiguous(), out))
        return out

    def steps(
        self,
        layer: Layer,
        planes: Tensor,
        sizes: list[int],
        state: State,
        out: Sequence[Tensor],
        bfloat16: bool = False,
    ) -> State:
        """Run the steps whose input planes are given. The state is dense, and its c float32.

        `out` gets the moments of h after each step, and those of c too if it has four tensors.
        """
        first = state.first_rows(sizes[0])
        last = State(*map(torch.empty_like, first))
        gates, width = layer.w_hh.shape
        fields = (
            *(layer.cell, planes.shape[1], sizes[0], gates, gates // GATE_COUNTS[layer.cell]),
            *(width, state.c_mean.shape[1], sizes, layer.reverse),
            *(*split_rho(layer.rho), *split_rho(layer.projection_rho)),
            *(layer.recurrent_dropout, layer.activation(IDENTITY), planes),
            *(layer.w_hh.contiguous(), dense(layer.b_hh), dense(layer.w_hr)),
            *(*first, *last, *(*out, None, None)[:4], bfloat16),
        )
        self.solve(StepsProblem._make(fields))
        return state.with_first_rows(last)

    def run_layer(
        self,
        layer: Layer,
        mean: Tensor,
        var: Tensor | None,
        batch_sizes: list[int],
        state: State,
        may_round: bool = True,
    ) -> tuple[Pair, State]:
        """A recurrent layer's outputs and last state. `may_round` allows bfloat16 products."""
        h_mean, h_var, c_mean, c_var = [t.contiguous() for t in state]
        state = State(h_mean, h_var, widen(c_mean), c_var)
        out = empty_moments(mean, mean.shape[0], h_mean.shape[1])
        from_input = layer.w_ih, layer.b_ih, layer.rho, layer.input_dropout
        rounds_x = may_round and self.takes_bfloat16(mean.shape[0], mean.shape[1], mean)
        rounds_h = may_round and self.takes_bfloat16(mean.shape[0], h_mean.shape[1], mean)
        rounds_h &= batch_sizes[0] >= _BFLOAT16_BATCH
        for rows, sizes in recurrent.chunks(batch_sizes, layer):
            x, part = (mean, var), out
            if len(sizes) < len(batch_sizes):  # slicing costs as much as a small step
                x, part = (
                    (mean[rows], var if var is None else var[rows]),
                    (out[0][rows], out[1][rows]),
                )
            planes = self.planes(x[0], x[1], *from_input, rounds_x)
            state = self.steps(layer, planes, sizes, state, part, rounds_h)
        if c_mean.dtype != torch.float32:
            state = state._replace(c_mean=state.c_mean.to(c_mean.dtype))
        return out, state

    def stepwise(self, p: StepsProblem) -> None:
        """The reference's time loop, on this backend's affine map and activations."""
        planes = partial(self.planes, bfloat16=p.bfloat16)
        solve_steps(p, lambda *arguments: Planes(*planes(*arguments)), self.activate)


def solve_steps(p: StepsProblem, affine: Callable[..., Planes], act: recurrent.Activate) -> None:
    rhos = whole_rho(p.rho, p.stored_rho), whole_rho(p.projection_rho, p.stored_projection_rho)
    layer = Layer(
        *(p.weight, p.weight, None, p.bias, p.projection, *rhos),  # w_ih has done its part
        *(p.cell, p.reverse, 0.0, p.dropout, *p.gate[1:]),
    )
    state = State(p.h_mean, p.h_var, p.c_mean, p.c_var)
    outs = [t for t in (p.out_mean, p.out_var, p.out_c_mean, p.out_c_var) if t is not None]
    given = layer, Planes(*p.planes), p.batch_sizes, state
    out, last = recurrent.run_steps(*given, affine, act, kept=len(outs))
    targets = *outs, p.last_h_mean, p.last_h_var, p.last_c_mean, p.last_c_var
    for target, result in zip(targets, (*out, *last), strict=True):
        target.copy_(result)
