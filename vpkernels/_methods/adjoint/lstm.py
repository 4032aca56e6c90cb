"""An LSTM layer as one linear map of its inputs plus fresh noise, in place of its unrolled steps.

    δc = f δc₋ + Σ ∂c/∂z δz + fresh        δh = ∂h/∂z δz + ∂h/∂c δc + fresh

What the activations and products leave unexplained feeds c or h alone, so it enters there.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ... import functional as vf
from ..._backends.reference.affine import is_autocast, std_of
from ..._moments import Moments, product, zero_var
from ..._options import LSTM, Approx
from ..._rules import is_plain
from ...functional._checks import pair
from ...functional._recurrent import Weights, recurrent_layer
from ...nn._stack import Packed, Result, Stack
from .gradients import Injection


class _Slopes(NamedTuple):
    """An LSTM layer as a linear map: each step's expected derivatives, and the weights."""

    c_by_gates: Tensor  # (steps, batch, 3, hidden): by i, f and g
    h_by_o: Tensor
    forget: Tensor
    h_by_c: Tensor
    previous_h: Tensor
    w_ih: Tensor
    w_hh: Tensor


class _Steps(torch.autograd.Function):
    """Only the backward pass is computed here. The noises are placeholders for their gradients."""

    @staticmethod
    def forward(ctx: Any, slopes: _Slopes, out: Tensor, c: Tensor, *inputs: Tensor) -> Any:
        ctx.slopes = slopes
        return out.view_as(out), c.view_as(c)

    @staticmethod
    def backward(ctx: Any, by_out: Tensor, by_c: Tensor) -> Any:
        slopes, recurrent = ctx.slopes, torch.zeros_like(by_c)
        needs_x, has_mask = ctx.needs_input_grad[3], ctx.needs_input_grad[8]
        (batch, hidden), found = by_c.shape, []
        weights = torch.cat([slopes.w_hh, slopes.w_ih], 1) if needs_x else slopes.w_hh
        w_ifg, w_o = weights.split(3 * hidden)
        steps = zip(by_out, *slopes[:4], strict=True)
        # Only ops that batched passes take at once: they would loop over addcmul, addmm and mul_.
        for given, c_by_gates, h_by_o, forget, h_by_c in reversed(list(steps)):
            by_h = given + recurrent
            at_c = by_c + by_h * h_by_c
            by_ifg = (at_c.unsqueeze(1) * c_by_gates).reshape(batch, 3 * hidden)
            by_inputs = by_ifg.mm(w_ifg) + (by_h * h_by_o).mm(w_o)
            recurrent, by_c = by_inputs.narrow(1, 0, hidden), at_c * forget
            found.append((by_inputs[:, hidden:], at_c, by_h, recurrent))
        by_x, to_c, to_h, by_masked = zip(*found[::-1], strict=True)
        to_x = torch.stack(by_x) if needs_x else None
        masks: Any = None, None
        if has_mask:
            masked = torch.stack(by_masked)
            masks = (masked * slopes.previous_h).sum(0), masked
        return None, None, None, to_x, recurrent, by_c, torch.stack(to_c), torch.stack(to_h), *masks


def _squashed(function: Any, z: Moments, approx: Approx) -> tuple[Moments, Tensor]:
    with torch.enable_grad():
        probe = z.mean.detach().requires_grad_()
        y = function(Moments(probe, z.var), approx=approx)
        (slope,) = torch.autograd.grad(y.mean, probe, torch.ones_like(probe))
    return y.rearrange(Tensor.detach), slope


def linearised_layer(
    x: Any, h: Any, c: Any, weights: Weights, p: float, approx: Approx
) -> tuple[Moments, Moments, list[Injection]]:
    """All outputs, the last c and the noises, for x of (steps, batch, inputs) and one mask on h."""
    (x_mean, x_var), (w_ih, w_hh, b_ih, b_hh, _) = pair(x), weights
    steps, batch, hidden = *x_mean.shape[:2], w_hh.shape[1]
    h, c = (Moments(*pair(x_mean.new_zeros(batch, hidden) if s is None else s)) for s in (h, c))
    with torch.no_grad():
        rows = Moments(x_mean, x_var).rearrange(lambda t: t.flatten(0, 1))
        options: Any = {"recurrent_dropout": p, "approx": approx}
        out = recurrent_layer(LSTM, rows, batch, None, h, c, weights, **options)[0]
        out = out.rearrange(lambda t: t.view(steps, batch, hidden))
        previous = Moments(*[torch.cat([a[None], b[:-1]]) for a, b in zip(h, out, strict=True)])
        z = vf.linear(Moments(x_mean, x_var), w_ih, b_ih) + vf.linear(
            previous, w_hh, b_hh, dropout=p
        )
        zs = [Moments(*both) for both in zip(z.mean.chunk(4, -1), z.var.chunk(4, -1), strict=True)]
        functions = vf.sigmoid, vf.sigmoid, vf.tanh, vf.sigmoid
        (i, f, g, o), slopes = zip(*map(_squashed, functions, zs, [approx] * 4), strict=True)
        added, cells = i * g, [tuple(c)]
        for step in range(steps):
            kept = product((f.mean[step], f.var[step]), cells[-1])
            cells.append((kept[0] + added.mean[step], kept[1] + added.var[step]))
        every_c = Moments(*map(torch.stack, zip(*cells, strict=True)))
        old, new = every_c.rearrange(lambda t: t[:-1]), every_c.rearrange(lambda t: t[1:])
        shown, slope = _squashed(vf.tanh, new, approx)
        factors = g.mean, old.mean, i.mean, shown.mean
        gates = torch.stack([a * b for a, b in zip(slopes, factors, strict=True)], 2)
        explained, h_by_c = gates.square() * z.var.view(gates.shape), o.mean * slope
        fresh = [
            new.var - explained[:, :, :3].sum(2) - f.mean.square() * old.var,
            out.var - explained[:, :, 3] - h_by_c.square() * new.var,
            *([zero_var(h.mean) + p / (1 - p), previous.var * (p / (1 - p))] if p else []),
        ]
    noises = [
        Injection(torch.empty_like(v).requires_grad_(), std_of(v.clamp_min_(0)), has_steps=True)
        for v in fresh
    ]
    linear = _Slopes(gates[:, :, :3], gates[:, :, 3], f.mean, h_by_c, previous.mean, w_ih, w_hh)
    inputs = (
        x_mean,
        h.mean,
        c.mean,
        *[noise.tensor for noise in noises],
        *[None] * (4 - len(noises)),
    )
    means = _Steps.apply(linear, out.mean, new.mean[-1], *inputs)
    return Moments(means[0], out.var), Moments(means[1], new.var[-1]), noises


def is_linearisable(stack: Stack, x: Packed) -> bool:
    """The others are unrolled."""
    weights = [weight for group in stack.weights for weight in group if weight is not None]
    dtypes = {t.dtype for t in (x.data, *weights)}
    is_simple = stack.cell == LSTM and stack.tied and stack.weights[0][4] is None
    is_wide = dtypes in ({torch.float32}, {torch.float64}) and not is_autocast(weights[0])
    is_full = x.batch_sizes is None and x.batch > 0 and stack.recurrent_dropout < 1
    return is_simple and is_wide and is_full and all(map(is_plain, weights))


def run_layers(stack: Stack, x: Packed, layer: Callable[..., tuple[Any, Any]]) -> Result:
    """Plain torch calls around `layer`, which takes the stack, an index, x, h and c."""
    data, states = x.data.unflatten(0, (-1, x.batch)), []
    for first in range(0, len(stack.weights), stack.directions):
        data, outputs = F.dropout(data, stack.dropout if first else 0.0), []
        for index in range(first, first + stack.directions):
            own = data.flip(0) if index > first else data
            if stack.input_dropout:
                own = own * F.dropout(own.new_ones(own.shape[1:]), stack.input_dropout)
            out, c = layer(stack, index, own, *[s if s is None else s[index] for s in (x.h, x.c)])
            outputs.append(out.flip(0) if index > first else out)
            states.append((out[-1], c))
        data = outputs[0] if len(outputs) == 1 else torch.cat(outputs, -1)
    h, c = zip(*states, strict=True)
    return data.flatten(0, 1), torch.stack(h), torch.stack(c)
