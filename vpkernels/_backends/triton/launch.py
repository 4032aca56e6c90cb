"""Tile sizes and launches of the Triton kernels."""

import itertools
import math
from typing import Any

import torch
from torch import Tensor

from ..._moments import Pair
from ..._options import LSTM, Rule
from ..kernels import Kernels, dense
from ..reference.recurrent import Layer, State
from . import kernels

_ELEMENTWISE_BLOCK = 512


def _tiling(dtype: torch.dtype, rows: int) -> dict[str, Any]:
    """Chosen to compile without spills for sm_80 and sm_90; not tuned on a GPU."""
    tensor_cores = dtype != torch.float32 or torch.get_float32_matmul_precision() != "highest"
    if not tensor_cores:
        return {"PRECISION": "ieee", "OUTPUTS": 32, "ROWS": 16, "DEPTH": 16, "num_warps": 4}
    if rows <= 32:
        return {"PRECISION": "tf32", "OUTPUTS": 64, "ROWS": 16, "DEPTH": 32, "num_warps": 4}
    return {"PRECISION": "tf32", "OUTPUTS": 128, "ROWS": 32, "DEPTH": 32, "num_warps": 8}


def _tile_count(tiling: dict[str, Any], rows: int, outputs: int) -> int:
    return math.ceil(rows / tiling["ROWS"]) * math.ceil(outputs / tiling["OUTPUTS"])


class TritonKernels(Kernels):
    def launch(self, kernel: Any, programs: int, *arguments: Any, **options: Any) -> None:
        if programs:
            with torch.cuda.device_of(arguments[0]):
                kernel[(programs,)](*arguments, **options)

    def activation(self, rule: Rule, tensors: list[Tensor], out: Pair) -> None:
        inputs, size = [*tensors, None, None][:4], out[0].numel()
        programs = math.ceil(size / _ELEMENTWISE_BLOCK)
        options = rule[2], rule[0], rule[1], _ELEMENTWISE_BLOCK
        self.launch(kernels.activation, programs, *inputs, *out, size, *options)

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
        rows, (outputs, inputs) = math.prod(mean.shape[:-1]), weight.shape
        tiling = _tiling(mean.dtype, rows)
        self.launch(
            kernels.affine,
            _tile_count(tiling, rows, outputs),
            *[dense(t) for t in (mean, var, weight, bias, weight_var, bias_var)],
            planes,
            *(out or (None, None)),
            *(rows, inputs, outputs, float(rho), float(dropout), rule[2]),
            FUNCTION=rule[0],
            APPROX=rule[1],
            PRODUCTS=1 if var is None and dropout == 0 else 3 if rho > 0 else 2,
            **tiling,
        )

    def fuses(self, layer: Layer) -> bool:
        return layer.cell == LSTM and layer.w_hr is None

    def steps(
        self, layer: Layer, planes: Tensor, sizes: list[int], state: State, out: Pair
    ) -> None:
        # A step reads every unit of h while it writes some, so h alternates between two buffers.
        buffers = [(state.h_mean, state.h_var), (state.h_mean.clone(), state.h_var.clone())]
        weight, bias, hidden = dense(layer.w_hh), dense(layer.b_hh), state.h_mean.shape[1]
        tiling = _tiling(out[0].dtype, rows=1)
        order = list(zip(itertools.accumulate(sizes, initial=0), sizes, strict=False))
        if len(order) % 2:
            buffers.reverse()  # so that the last step writes to `state`
        previous_rows = 0
        for offset, rows in order[::-1] if layer.reverse else order:
            if rows < previous_rows:  # sequences have ended: both buffers need their last h
                for old, new in zip(*buffers, strict=True):
                    new[rows:previous_rows] = old[rows:previous_rows]
            self.launch(
                kernels.lstm_step,
                _tile_count(tiling, rows, 4 * hidden),
                *(*buffers[0], weight, bias, planes[0, offset:], *buffers[1], *state[2:]),
                *(out[0][offset:], out[1][offset:], rows, planes.stride(0), hidden),
                *(float(layer.rho), float(layer.recurrent_dropout), layer.probit_scale),
                APPROX=layer.approx,
                PRODUCTS=3 if layer.rho > 0 else 2,
                **tiling,
            )
            buffers.reverse()
            previous_rows = rows
