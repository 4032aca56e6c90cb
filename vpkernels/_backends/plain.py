"""The reference as a backend: what the race checks kernels against, and its last candidate."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._compat import autograd_inside_op
from .._formulas import activations, affine, curves, masks, norm, pooling, recurrent, softmax
from .._formulas.affine import Planes
from .._moments import Pair, widen
from .._options import GRU, LSTM, RELU, RNN_TANH, TANH
from . import problems
from .backend import Backend, Route, solve_steps
from .problems import Problem, whole_rho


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


def _forward_or_backward(p: Problem, function: Any, *more: tuple[Any, Any]) -> None:
    """`function` takes the moments and `more` inputs, each paired with its gradient's target."""
    inputs, targets = zip((p.mean, p.out_mean), (p.var, p.out_var), *more, strict=True)
    if p.grad_mean is None:
        _store(targets[:2], function(*inputs))
    else:
        _store(targets, _gradients(function, inputs, (p.grad_mean, p.grad_var)))


def _activation(p: problems.ActivationProblem) -> None:
    _forward_or_backward(p, lambda mean, var: activations.activate(mean, var, p.activation))


def _curve(p: problems.CurveProblem) -> None:
    slopes = None
    if p.slopes is not None:  # one for each element, which gives each one's part of the gradient
        channel = torch.arange(p.size, device=p.var.device) // p.positions % p.channels
        slopes = p.slopes.flatten()[channel].view(p.var.shape)

    def curve(mean: Tensor, var: Tensor, slopes: Tensor | None = None) -> Pair:
        return curves.curve(mean, var, slopes, *p.curve)

    _forward_or_backward(p, curve, (slopes, p.to_slopes))


def _norm(p: problems.NormProblem) -> None:
    groups = p[:5]

    def spread(values: Tensor | None, absent: float) -> Tensor:
        """One for each element, which gives each one's part of the gradient."""
        if values is None:
            return torch.full_like(p.var, absent)
        each = values.view(p.groups, p.channels, 1).expand(groups[:4])
        return norm.ungrouped(each, groups, p.var)

    def run(mean: Tensor, var: Tensor, weight: Tensor) -> Sequence[Tensor]:
        m, v = norm.norm(widen(mean), var, None, None, *p[:8])
        return m * weight + spread(p.bias, 0.0), v * weight.square()

    _forward_or_backward(p, run, (spread(p.weight, 1.0), p.to_weight))


def _softmax(p: problems.SoftmaxProblem) -> None:
    def run(*x: Tensor) -> Sequence[Tensor]:
        mean, var = (norm.grouped(t, p[:5]).flatten(2) for t in x)
        out = softmax.softmax(mean, var, 2, p.is_log)
        return [norm.ungrouped(t.reshape(p[:4]), p[:5], p.var) for t in out]

    _forward_or_backward(p, run)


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


def _cell_backward(p: problems.CellBackwardProblem) -> None:
    rows, rho = slice(p.offset, p.offset + p.rows), whole_rho(p.rho, p.stored_rho)
    from_x, from_h, apart = p.from_x[:, rows], p.from_h[:, rows], 2 * p.hidden
    joint = from_x + from_h
    if p.cell == GRU:  # as four gates: r, z, and n's parts from x and from h
        joint = torch.cat([joint[..., :apart], from_x[..., apart:], from_h[..., apart:]], 2)

    def run(mean: Tensor, var: Tensor, c_mean: Tensor, c_var: Tensor) -> Sequence[Tensor]:
        c, act = (c_mean, c_var), activations.activate
        if p.cell == LSTM:
            state = recurrent.lstm_update((mean, var), c, p.gate, act)
            return *state[:2], *state
        if p.cell == GRU:
            gates = list(zip(mean.chunk(4, 1), var.chunk(4, 1), strict=True))
            return recurrent.gru_update(gates, c, p.gate, act) * 3
        return act(mean, var, p.gate._replace(function=TANH if p.cell == RNN_TANH else RELU)) * 3

    grads = [None if g is None else g[rows] for g in (p.grad_out_mean, p.grad_out_var)]
    grads += [p.grad_h_mean, p.grad_h_var, p.grad_c_mean, p.grad_c_var]
    inputs = *Planes(*joint).moments(rho), widen(p.c_mean[rows]), p.c_var[rows]
    found: Any = _gradients(run, inputs, grads)
    to_gates = torch.stack([*found[:2], joint[2]])
    p.to_gates[:, rows] = to_gates[..., : p.gates]
    if p.to_h_gates is not None:
        p.to_h_gates[:, rows] = torch.cat([to_gates[..., :apart], to_gates[..., p.gates :]], 2)
    _store((p.to_c_mean, p.to_c_var), found[2:])


def _dropout(p: problems.DropoutProblem) -> None:
    samples = range(p.first, p.first + p.samples)
    drops = masks.drops(p.size, samples, p.strata, p.key, p.p, p.x.device).view(p.out.shape)
    p.out.copy_(widen(p.x) * ~drops * (1 / (1 - p.p)))


def _channels(p: problems.ChannelsProblem) -> None:
    in_var = p.in_var.view(p.rows, p.inputs, p.positions)
    var = p.gain[:, None] * p.var.view(p.rows, p.outputs, p.positions)
    p.out_var.view(var.shape).copy_(var + p.spread @ (p.directions @ in_var.sqrt()).square())


def _max_pool(p: problems.MaxPoolProblem) -> None:
    _store((p.out_mean, p.out_var), pooling.max_pool(p.mean, p.var, p.table))


def _max_pool_backward(p: problems.MaxPoolBackwardProblem) -> None:
    inputs, grads = (p.mean, p.var), (p.grad_mean, p.grad_var)
    found = _gradients(lambda mean, var: pooling.max_pool(mean, var, p.table), inputs, grads)
    _store((p.to_mean, p.to_var), found)


_SOLVERS: dict[type, Route] = {
    problems.ChannelsProblem: _channels,
    problems.DropoutProblem: _dropout,
    problems.ActivationProblem: _activation,
    problems.AffineProblem: _affine,
    problems.AffineBackwardProblem: _affine_backward,
    problems.StepsProblem: lambda p: solve_steps(p, affine.planes, activations.activate),
    problems.CellBackwardProblem: _cell_backward,
    problems.MaxPoolProblem: _max_pool,
    problems.MaxPoolBackwardProblem: _max_pool_backward,
    problems.CurveProblem: _curve,
    problems.NormProblem: _norm,
    problems.SoftmaxProblem: _softmax,
}


def solve_plainly(problem: Problem) -> None:
    with affine.without_autocast(problem.like):
        _SOLVERS[type(problem)](problem)


class PlainBackend(Backend):
    def routes(self, problem: Problem) -> dict[str, Route]:
        return {"plain": solve_plainly}
