"""The reference as a backend: what the race checks kernels against, and its last candidate."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._compat import autograd_inside_op
from .._moments import widen
from . import problems
from .backend import Backend, Route, solve_steps
from .problems import Problem, whole_rho
from .reference import activations, affine, masks, pooling, recurrent
from .reference.affine import Planes


def _store(targets: Sequence[Tensor | None], results: Sequence[Tensor | None]) -> None:
    for target, result in zip(targets, results, strict=True):
        if target is not None:
            target.zero_() if result is None else target.copy_(result)


def _gradients(function: Any, inputs: Sequence[Any], grads: Sequence[Any]) -> list[Tensor | None]:
    """Of `function`, by those inputs that are not None."""
    with autograd_inside_op():
        leaves = [None if x is None else x.clone().requires_grad_() for x in inputs]
        pairs = zip(function(*leaves), grads, strict=True)
        total: Any = sum((y * g.clone()).sum() for y, g in pairs if g is not None)
        present = [x for x in leaves if x is not None]
        found = iter(torch.autograd.grad(total, present, allow_unused=True))
    return [None if x is None else next(found) for x in leaves]


def _activation(p: problems.ActivationProblem) -> None:
    def run(mean: Tensor, var: Tensor) -> Sequence[Tensor]:
        return activations.activate(mean, var, p.activation)

    inputs, grads = (p.mean, p.var), (p.grad_mean, p.grad_var)
    _store(
        (p.out_mean, p.out_var),
        run(*inputs) if grads[0] is None else _gradients(run, inputs, grads),
    )


def _affine(p: problems.AffineProblem) -> None:
    rho = whole_rho(p.rho, p.stored_rho)
    planes = affine.planes(
        p.mean, p.var, p.weight, p.bias, rho, p.dropout, p.weight_var, p.bias_var
    )
    if p.planes is not None:
        _store(p.planes.unbind(), planes)
    if p.out_mean is not None:
        _store((p.out_mean, p.out_var), activations.activate(*planes.moments(rho), p.activation))


def _affine_backward(p: problems.AffineBackwardProblem) -> None:
    rho = whole_rho(p.rho, p.stored_rho)
    bias = p.weight.new_zeros(p.outputs)
    inputs = p.mean, p.var, p.weight, bias, p.weight_var, widen(bias)
    # The spread may be that of a wider input, of which this is a part.
    grads = p.grad_mean, p.grad_var, 2 * rho * p.grad_var * p.spread

    def run(mean: Tensor, var: Any, weight: Tensor, bias: Tensor, *noise: Any) -> Sequence[Any]:
        centre, independent, spread = affine.planes(mean, var, weight, bias, rho, p.dropout, *noise)
        return centre, independent, 0 if spread is None else spread

    targets = p.to_mean, p.to_var, p.to_weight, p.to_bias, p.to_weight_var, p.to_bias_var
    _store(targets, _gradients(run, inputs, grads))


def _lstm_backward(p: problems.LstmBackwardProblem) -> None:
    rows, rho = slice(p.offset, p.offset + p.rows), whole_rho(p.rho, p.stored_rho)
    joint = Planes(*(p.from_x[:, rows] + p.from_h[:, rows]))

    def run(mean: Tensor, var: Tensor, *c: Tensor) -> Sequence[Tensor]:
        state = recurrent.lstm_update((mean, var), (c[0], c[1]), p.gate, activations.activate)
        return *state[:2], *state

    grads = [None if g is None else g[rows] for g in (p.grad_out_mean, p.grad_out_var)]
    grads += [p.grad_h_mean, p.grad_h_var, p.grad_c_mean, p.grad_c_var]
    found = _gradients(run, (*joint.moments(rho), widen(p.c_mean), p.c_var), grads)
    _store((*p.to_gates[:, rows], p.to_c_mean, p.to_c_var), (*found[:2], joint.spread, *found[2:]))


def _dropout(p: problems.DropoutProblem) -> None:
    samples = range(p.first, p.first + p.samples)
    drops = masks.drops(p.size, samples, p.strata, p.key, p.p, p.x.device).view(p.out.shape)
    p.out.copy_(widen(p.x) * ~drops * (1 / (1 - p.p)))


def _channels(p: problems.ChannelsProblem) -> None:
    in_var = p.in_var.view(p.rows, p.inputs, p.positions)
    var = p.gain[:, None] * p.var.view(p.rows, p.outputs, p.positions)
    p.out_var.view(var.shape).copy_(var + p.spread @ (p.directions @ in_var.sqrt()).square())


def _max_pool(p: problems.MaxPoolProblem) -> None:
    def by_channel(t: Tensor, positions: int) -> Tensor:
        return t.view(p.maps, positions, p.channels).transpose(1, 2)

    maps = [by_channel(t, p.inputs).flatten(0, 1) for t in (p.mean, p.var)]
    pooled = pooling.max_pool(maps[0], maps[1], p.windows)
    targets = [by_channel(t, p.outputs) for t in (p.out_mean, p.out_var)]
    _store(targets, [t.view(p.maps, p.channels, p.outputs) for t in pooled])


_SOLVERS: dict[type, Route] = {
    problems.ChannelsProblem: _channels,
    problems.DropoutProblem: _dropout,
    problems.ActivationProblem: _activation,
    problems.AffineProblem: _affine,
    problems.AffineBackwardProblem: _affine_backward,
    problems.StepsProblem: lambda p: solve_steps(p, affine.planes, activations.activate),
    problems.LstmBackwardProblem: _lstm_backward,
    problems.MaxPoolProblem: _max_pool,
}


def solve_plainly(problem: Problem) -> None:
    with affine.without_autocast(problem.like):
        _SOLVERS[type(problem)](problem)


class PlainBackend(Backend):
    def routes(self, problem: Problem) -> dict[str, Route]:
        return {"plain": solve_plainly}
