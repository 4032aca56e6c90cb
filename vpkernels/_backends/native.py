"""The bindings to csrc/. The extension sees only addresses, so every tensor is made dense here."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .._moments import Pair
from .._options import GATE_COUNTS, IDENTITY, LSTM, Rule
from .kernels import Kernels, dense
from .reference import affine as reference
from .reference.recurrent import Layer, State

try:
    from .. import _native as extension  # type: ignore[attr-defined]

    import_error = None
except ImportError as error:
    extension, import_error = None, error

_DTYPES = {torch.float32: 0, torch.bfloat16: 1, torch.float16: 2}
# Measured crossovers on Xeon and EPYC: torch's GEMM, which is MKL's, is far faster on the former.
_VENDOR_ROWS = 56 if extension is not None and extension.is_intel else 160
_TINY = torch.finfo(torch.float32).tiny


def _addresses(*tensors: Tensor | None) -> list[int]:
    addresses = []
    for tensor in tensors:
        address = 0 if tensor is None else tensor.data_ptr()
        # Sharding frameworks free a parameter's storage and keep its shape.
        if address < 4096 and tensor is not None and tensor.numel():
            raise ValueError(f"a tensor of shape {tuple(tensor.shape)} has no storage")
        addresses.append(address)
    return addresses


class NativeKernels(Kernels):
    def __init__(self, kernels: Any) -> None:
        self.kernels = kernels

    def call(self, kernel: Any, like: Tensor, *arguments: Any) -> None:
        raise NotImplementedError

    def first_state(self, state: State) -> tuple[Tensor | None, Tensor | None]:
        return None, None

    def activation(self, rule: Rule, tensors: list[Tensor], out: Pair) -> None:
        inputs = tensors if len(tensors) == 4 else [*tensors, None, None]
        self.call(self.kernels.activation, out[0], out[0].numel(), rule, *_addresses(*inputs, *out))

    def affine(
        self,
        mean: Tensor,
        var: Tensor | None,
        weight: Tensor,
        bias: Tensor | None,
        weight_var: Tensor | None,
        bias_var: Tensor | None,
        rho: float,
        dropout: float,
        rule: Rule,
        planes: Tensor | None,
        out: Pair | None,
    ) -> None:
        outputs, inputs = weight.shape
        held = [
            t if t is None else t.contiguous()
            for t in (mean, var, weight, bias, weight_var, bias_var)
        ]
        addresses = _addresses(*held, planes, *(out or (None, None)))
        rows = math.prod(mean.shape[:-1])
        self.call(self.kernels.affine, mean, rows, inputs, outputs, rho, dropout, rule, *addresses)

    def steps(
        self, layer: Layer, planes: Tensor, sizes: list[int], state: State, out: Pair
    ) -> None:
        held = [dense(layer.w_hh), dense(layer.b_hh), dense(layer.w_hr), *self.first_state(state)]
        self.call(
            self.kernels.steps,
            out[0],
            layer.cell,
            sizes,
            planes.shape[1],
            planes.shape[2] // GATE_COUNTS[layer.cell],
            layer.w_hh.shape[1],
            layer.reverse,
            layer.rho,
            layer.projection_rho,
            layer.recurrent_dropout,
            layer.rule(IDENTITY),
            *_addresses(planes, *held, *state, *out),
        )


class CudaKernels(NativeKernels):
    def call(self, kernel: Any, like: Tensor, *arguments: Any) -> None:
        with torch.cuda.device(like.device):
            stream = torch.cuda.current_stream().cuda_stream
            kernel((0, like.device.index, stream, _DTYPES[like.dtype]), *arguments)

    def first_state(self, state: State) -> Pair:
        return state.h_mean.clone(), state.h_var.clone()

    def fuses(self, layer: Layer) -> bool:
        return layer.cell == LSTM and layer.w_hr is None


def _widened(values: Any) -> list[Any]:
    return [x.float() if isinstance(x, Tensor) else x for x in values]


def _vendor_products(
    mean: Tensor,
    var: Tensor | None,
    weight: Tensor,
    bias: Tensor | None,
    weight_var: Tensor | None,
    bias_var: Tensor | None,
    rho: float,
    dropout: float,
    centre: Tensor,
    independent: Tensor,
    spread: Tensor | None,
) -> Tensor | None:
    """Fill the planes in as few passes as torch allows. Returns the spread, if there is one."""
    m, v = mean.flatten(0, -2), None if var is None else var.flatten(0, -2)
    if v is not None and (dropout > 0 or rho == 0):  # otherwise √v makes the NaN
        v = F.threshold(v, -_TINY, math.nan)
    if dropout > 0:
        v = reference.dropout_var(m, v, dropout)
    if v is not None and rho > 0:
        derived = weight.abs()
        s = torch.sqrt(v, out=centre if centre.shape == v.shape else None)  # centre is still free
        spread = torch.mm(s, derived.T, out=spread)
        independent.addmm_(v, derived.mul_(derived).T, beta=0, alpha=1 - rho)
    else:
        independent.zero_() if v is None else torch.mm(v, weight.square().T, out=independent)
        if spread is not None:
            spread.zero_()
    torch.mm(m, weight.T, out=centre)
    if bias is not None:
        centre += bias
    if weight_var is not None:
        independent.addmm_(m.square() if v is None else torch.addcmul(v, m, m), weight_var.T)
    if bias_var is not None:
        independent += bias_var
    return spread


class CpuKernels(NativeKernels):
    """The kernels are float32; half tensors are widened going in and rounded coming out."""

    def call(self, kernel: Any, like: Tensor, *arguments: Any) -> None:
        kernel((torch.get_num_threads(), 0, 0, 0), *arguments)

    def fuses(self, layer: Layer) -> bool:
        return True

    def affine(
        self,
        mean: Tensor,
        var: Tensor | None,
        weight: Tensor,
        bias: Tensor | None,
        weight_var: Tensor | None,
        bias_var: Tensor | None,
        rho: float,
        dropout: float,
        rule: Rule,
        planes: Tensor | None,
        out: Pair | None,
    ) -> None:
        tensors = mean, var, weight, bias, weight_var, bias_var
        # With this many rows the products are compute-bound, and the vendor's GEMM is faster by
        # more than it costs to form W² and |W| for it.
        if mean.numel() <= _VENDOR_ROWS * weight.shape[1]:
            return super().affine(*tensors, rho, dropout, rule, planes, out)
        if planes is not None:
            centre, independent, spread = planes.flatten(1, -2)
        else:
            assert out is not None
            centre, independent, spread = out[0].flatten(0, -2), out[1].flatten(0, -2), None
        spread = _vendor_products(*tensors, rho, dropout, centre, independent, spread)
        if out is not None:
            total = out[1].view_as(independent)
            if spread is not None:
                independent = torch.addcmul(independent, spread, spread, value=rho, out=total)
            if rule[0] != IDENTITY:
                self.activation(rule, [centre, independent], out)
            elif planes is not None:
                out[0].view_as(centre).copy_(centre)

    def activate(self, mean: Tensor, var: Tensor, rule: Rule, *grads: Tensor) -> Pair:
        if mean.dtype == torch.float32:
            return super().activate(mean, var, rule, *grads)
        m, v = super().activate(mean.float(), var, rule, *_widened(grads))
        return m.to(mean.dtype), v

    def linear(self, mean: Tensor, *arguments: Any) -> Pair:
        if mean.dtype == torch.float32:
            return super().linear(mean, *arguments)
        m, v = super().linear(mean.float(), *_widened(arguments))
        return m.to(mean.dtype), v

    def run_layer(
        self, layer: Layer, mean: Tensor, var: Tensor | None, batch_sizes: list[int], state: State
    ) -> tuple[Pair, State]:
        if mean.dtype == torch.float32:
            return super().run_layer(layer, mean, var, batch_sizes, state)
        (m, v), last = super().run_layer(
            Layer(*_widened(layer)), mean.float(), var, batch_sizes, State(*_widened(state))
        )
        h_mean, c_mean = last.h_mean.to(mean.dtype), last.c_mean.to(mean.dtype)
        return (m.to(mean.dtype), v), State(h_mean, last.h_var, c_mean, last.c_var)

    def affine_backward(self, weight: Tensor, operands: Tensor, by_planes: Tensor) -> Pair:
        """The gradients of the stacked (m, v, s) and of W, from those of (W m, W² v, |W| s)."""
        weight = weight.contiguous()
        out = torch.zeros_like(operands), torch.empty_like(weight)
        sizes = *operands.shape[1:], len(weight)
        addresses = _addresses(weight, operands, by_planes, *out)
        self.call(self.kernels.affine_backward, weight, *sizes, *addresses)
        return out

    def max_pool(self, mean: Tensor, var: Tensor, windows: Tensor) -> Pair:
        (maps, inputs), (taps, outputs) = mean.shape, windows.shape
        out = var.new_empty((maps, outputs)), var.new_empty((maps, outputs))
        held = windows.contiguous(), mean.float().contiguous(), var.contiguous()
        self.call(
            self.kernels.max_pool, mean, maps, inputs, outputs, taps, *_addresses(*held, *out)
        )
        return out[0].to(mean.dtype), out[1]
