"""A whole recurrent layer as one op, so that torch.compile never sees the time loop.

The forward pass keeps nothing but its inputs. The backward pass runs the steps again. A layer with
a projection or a learned ρ does so under autograd, on the activation kernels and the vendor's GEMM.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._backends.recurrent_backward import recurrent_backward
from .._compat import autograd_inside_op, is_exporting, is_surely
from .._formulas import recurrent as reference
from .._formulas.recurrent import Layer, State
from .._moments import Pair
from .._options import CUBATURE
from .activation import activation_op
from .autograd import gradients_of
from .dispatch import choose, is_direct, load, records_gradients
from .rho import kernel_rho, rho_tensor

_TENSORS = 13  # mean, var, the state's four, five weights and biases, and two ρ


def run_layer(
    layer: Layer, mean: Tensor, var: Tensor | None, batch_sizes: Tensor | None, state: State
) -> tuple[Pair, State]:
    """`mean` is (rows, inputs), step after step. Without `batch_sizes` every step is full."""
    name = "reference" if layer.approx == CUBATURE else choose(mean)
    is_exported = name == "reference" and torch.compiler.is_compiling() and is_exporting()
    if (
        is_exported
        and batch_sizes is None
        and not is_surely(mean.shape[0] == state.h_mean.shape[0])
    ):
        return reference.scan_layer(layer, mean, var, state)
    if name == "reference" or mean.shape[0] == 0:
        return reference.run_layer(layer, mean, var, _sizes(batch_sizes, mean, state), state)
    are_numbers = isinstance(layer.rho, float) and isinstance(layer.projection_rho, float)
    if are_numbers and is_direct(mean, var, *state, *layer[:5]):
        return load(name).run_layer(layer, mean, var, _sizes(batch_sizes, mean, state), state)
    may_round = not records_gradients(mean, var, *state, *layer[:7])
    rhos = rho_tensor(layer.rho), rho_tensor(layer.projection_rho)
    out = _forward(mean, var, *state, *layer[:5], *rhos, batch_sizes, *layer[7:], name, may_round)
    return (out[0], out[1]), State(*out[2:])


def _sizes(batch_sizes: Tensor | None, mean: Tensor, state: State) -> list[int]:
    if batch_sizes is not None:
        return batch_sizes.tolist()
    batch = state.h_mean.shape[0]
    return [batch] * (mean.shape[0] // batch if batch else 1)


@torch.library.custom_op("vpkernels::recurrent", mutates_args=())
def _forward(
    mean: Tensor,
    var: Tensor | None,
    h_mean: Tensor,
    h_var: Tensor,
    c_mean: Tensor,
    c_var: Tensor,
    w_ih: Tensor,
    w_hh: Tensor,
    b_ih: Tensor | None,
    b_hh: Tensor | None,
    w_hr: Tensor | None,
    rho: Tensor,
    projection_rho: Tensor,
    batch_sizes: Tensor | None,
    cell: int,
    reverse: bool,
    input_dropout: float,
    recurrent_dropout: float,
    approx: int,
    probit_scale: float,
    backend: str,
    may_round: bool = False,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]:
    weights = w_ih, w_hh, b_ih, b_hh, w_hr
    rhos = kernel_rho(rho, mean), kernel_rho(projection_rho, mean)
    layer = Layer(
        *weights, *rhos, cell, reverse, input_dropout, recurrent_dropout, approx, probit_scale
    )
    state = State(h_mean, h_var, c_mean, c_var)
    sizes = _sizes(batch_sizes, mean, state)
    out, last = load(backend).run_layer(layer, mean, var, sizes, state, may_round)
    return *out, *last


@_forward.register_fake
def _(mean: Tensor, var: Tensor | None, *rest: Any) -> tuple[Tensor, ...]:
    shape = mean.shape[0], rest[0].shape[1]
    return (
        mean.new_empty(shape),
        rest[1].new_empty(shape),
        *[t.new_empty(t.shape) for t in rest[:4]],
    )


def _gradients(
    tensors: Sequence[Any], needed: Sequence[bool], grads: Sequence[Any], options: Sequence[Any]
) -> list[Tensor | None]:
    batch_sizes, *settings, backend = options

    def run(mean: Tensor, var: Tensor | None, *rest: Any) -> tuple[Tensor, ...]:
        state = State(*rest[:4])
        # A number lets the loop skip the third product where ρ = 0.
        rhos = [rho if needed[11 + i] else values[i] for i, rho in enumerate(rest[9:])]
        out, last = reference.run_layer(
            Layer._make([*rest[4:9], *rhos, *settings]), mean, var, sizes, state, **kernels
        )
        return *out, *last

    values = [kernel_rho(rho, tensors[0]) for rho in tensors[11:]]
    sizes = _sizes(batch_sizes, tensors[0], State(*tensors[2:6]))
    kernels: dict[str, Any] = {}
    if backend != "reference":
        kernels["act"] = lambda m, v, activation: activation_op(m, v, *activation, backend)
    return gradients_of(run, tensors, needed, grads)


@torch.library.custom_op("vpkernels::recurrent_backward", mutates_args=())
def _recurrent_backward(
    tensors: Sequence[Tensor | None],
    needed: Sequence[bool],
    grads: Sequence[Tensor | None],
    batch_sizes: Tensor | None,
    cell: int,
    reverse: bool,
    input_dropout: float,
    recurrent_dropout: float,
    approx: int,
    probit_scale: float,
    backend: str,
) -> list[Tensor]:
    settings = cell, reverse, input_dropout, recurrent_dropout, approx, probit_scale
    constants: list[Any] = [None if t is None else t.detach() for t in tensors]
    if tensors[10] is None and not any(needed[11:]):  # no projection, a fixed ρ
        mean, var, *rest = constants
        state, rho = State(*rest[:4]), kernel_rho(rest[9], mean)
        layer, sizes = (
            Layer._make([*rest[4:9], rho, 0.0, *settings]),
            _sizes(batch_sizes, mean, state),
        )
        found = recurrent_backward(load(backend), layer, (mean, var), sizes, state, grads, needed)
        return [grad for grad in found if grad is not None]
    with autograd_inside_op(), torch.no_grad():
        found = _gradients(constants, needed, grads, (batch_sizes, *settings, backend))
    return [g.clone(memory_format=torch.contiguous_format) for g in found if g is not None]


@_recurrent_backward.register_fake
def _(tensors: Sequence[Tensor], needed: Sequence[bool], *_: Any) -> list[Tensor]:
    return [t.new_empty(t.shape) for t, need in zip(tensors, needed, strict=True) if need]


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    ctx.save_for_backward(*inputs[: _TENSORS + 1])
    ctx.settings, ctx.backend = inputs[_TENSORS + 1 : -2], inputs[-2]
    ctx.set_materialize_grads(False)  # a launch for each unused output


def _backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
    *tensors, batch_sizes = ctx.saved_tensors
    needed = list(ctx.needs_input_grad[:_TENSORS])
    unused = (None,) * (len(ctx.needs_input_grad) - _TENSORS)
    if all(grad is None for grad in grads):
        return (None,) * _TENSORS + unused
    if torch.is_grad_enabled():  # a double backward follows
        options = batch_sizes, *ctx.settings, "reference"
        return *_gradients(tensors, needed, grads, options), *unused
    found = iter(
        _recurrent_backward(tensors, needed, grads, batch_sizes, *ctx.settings, ctx.backend)
    )
    return *[next(found) if need else None for need in needed], *unused


_forward.register_autograd(_backward, setup_context=_save)
