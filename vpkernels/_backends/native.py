"""The routes through csrc/, whose binding reads a problem's fields by name."""

from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from .._compat import current_stream
from .._moments import Pair
from .._options import GRU, IDENTITY, LSTM, NO_ACTIVATION
from . import problems, vendor
from .backend import Backend, Route, dense, empty_moments
from .problems import AffineBackwardProblem, AffineProblem, Problem, StepsProblem

try:
    from .. import _native as extension  # type: ignore[attr-defined]

    import_error = None
except ImportError as error:
    extension, import_error = None, error

# Crossovers measured on Xeon and EPYC. torch's GEMM is MKL's, which is fast on the former only.
_IS_INTEL = extension is not None and extension.is_intel
_CPU_DOT_ROWS = 56 if _IS_INTEL else 31  # with more, transposing W into panels pays
_CPU_SMALL_WEIGHTS = 1 << 17  # up to here panels pay from fewer rows, and beat MKL on a Xeon
_CPU_FEW_ROWS = 15  # no W is transposed for so few
_CPU_SWEEP_ROWS = 4  # up to here the backward's passes over W cost more than its arithmetic
_WARP_ROWS = 8  # one tile of the CUDA kernel, so that W is read once
_WARP_MOST_ROWS = 256  # beyond this it cannot win, and trying it would take long
_ENTRY_POINTS = {
    problems.ActivationProblem: "activation",
    problems.AffineProblem: "affine",
    problems.AffineBackwardProblem: "affine_backward",
    problems.ProductsBackwardProblem: "products_backward",
    problems.StepsProblem: "steps",
    problems.LstmBackwardProblem: "lstm_backward",
    problems.MaxPoolProblem: "max_pool",
    problems.DropoutProblem: "dropout",
    problems.ChannelsProblem: "channels",
}


def ranked(
    first_is_likelier: bool, first: dict[str, Route], second: dict[str, Route]
) -> dict[str, Route]:
    return first | second if first_is_likelier else second | first


@cache
def has_bfloat16_cores(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 0)


class GpuBackend(Backend):
    """A backend whose products can run on a GPU's tensor cores."""

    def gains_from_bfloat16(self, like: Tensor) -> bool:
        is_float32 = like.dtype is torch.float32  # a half model's operands are bfloat16 already
        return is_float32 and has_bfloat16_cores(like.device)


def is_fusable(p: StepsProblem) -> bool:
    """Whether the GPU backends have a kernel for the whole step."""
    return p.cell in (LSTM, GRU) and p.projection is None


class CudaBackend(GpuBackend):
    def __init__(self, kernels: Any) -> None:
        self.kernels = kernels

    def launch(self, problem: Problem, entry_point: str | None = None) -> None:
        kernel = getattr(self.kernels, entry_point or _ENTRY_POINTS[type(problem)])
        like = problem.like
        device = like.get_device()
        with torch.cuda.device(device):
            kernel(problem, 0, device, current_stream(device), like.dtype)

    def _vendor(self, p: AffineProblem) -> None:
        prologue, epilogue = (partial(self.launch, entry_point=e) for e in ("operands", "finish"))
        vendor.affine_between(p, prologue, epilogue)

    def routes(self, p: Problem) -> dict[str, Route]:
        # The fused kernels are float32 only, and a race must not decide the precision.
        fused: dict[str, Route] = {} if getattr(p, "bfloat16", False) else {"fused": self.launch}
        if type(p) is AffineProblem:
            fused = fused if p.rows <= _WARP_MOST_ROWS else {}
            is_small = p.rows <= _WARP_ROWS or p.out_mean is None  # a step is bound by launches
            return ranked(is_small, fused, {"vendor": self._vendor})
        if type(p) is AffineBackwardProblem:
            fused = fused if p.rows <= _WARP_MOST_ROWS and not p.has_gaussian_weights else {}
            return fused | {"vendor": vendor.affine_backward}
        if type(p) is StepsProblem:
            return (fused if is_fusable(p) else {}) | {"stepwise": self.stepwise}
        return fused


class CpuBackend(Backend):
    """The kernels are float32; half tensors are widened going in and rounded coming out."""

    def __init__(self, kernels: Any, has_bfloat16: bool = False) -> None:
        self.kernels, self.has_bfloat16 = kernels, has_bfloat16
        self.entry_points = {kind: getattr(kernels, name) for kind, name in _ENTRY_POINTS.items()}

    def launch(self, problem: Problem) -> None:
        self.entry_points[type(problem)](problem, torch.get_num_threads(), 0, 0, torch.float32)

    def _panels(self, p: AffineProblem) -> None:
        self.kernels.panels(p, torch.get_num_threads(), 0, 0, torch.float32)

    def gains_from_bfloat16(self, like: Tensor) -> bool:
        return self.has_bfloat16

    def solve(self, p: Problem) -> None:
        # Listing the routes would be a tenth of a small call.
        if type(p) is AffineProblem and p.rows <= _CPU_FEW_ROWS and p.mean.dtype is torch.float32:
            self.entry_points[AffineProblem](p, torch.get_num_threads(), 0, 0, torch.float32)
        else:
            super().solve(p)

    def convolve(
        self, x: Pair, windows: Tensor, weight: Tensor, bias: Tensor | None, rho: float
    ) -> Pair:
        """A float32 convolution from (images, positions, channels) to the same axes.

        `windows` is (taps, output positions), and `weight` is (outputs, taps × channels).
        """
        (images, in_positions, _), (taps, out_positions) = x[0].shape, windows.shape
        rows, (outputs, inputs) = images * out_positions, weight.shape
        out = empty_moments(x[0], images, out_positions, outputs)
        fields = (
            *(rows, inputs, outputs, rho, None, 0.0, NO_ACTIVATION),
            *(x[0].contiguous(), x[1].contiguous(), weight.contiguous(), dense(bias)),
            *(None, None, None, *out, self.takes_bfloat16(rows, inputs, weight)),
        )
        affine = AffineProblem._make(fields)
        problem = problems.ConvolutionProblem(affine, taps, in_positions, out_positions, windows)
        self.kernels.convolution(problem, torch.get_num_threads(), 0, 0, torch.float32)
        return out

    def _affine_routes(self, p: AffineProblem) -> dict[str, Route]:
        if p.bfloat16:
            return {"panels": self._panels}
        is_small = p.inputs * p.outputs <= _CPU_SMALL_WEIGHTS
        is_few = p.rows <= (_CPU_FEW_ROWS if is_small else _CPU_DOT_ROWS)
        many = ranked(is_small or not _IS_INTEL, {"panels": self._panels}, {"vendor": self._vendor})
        return ranked(is_few, {"fused": self.launch}, many)

    def _float32_routes(self, p: Problem) -> dict[str, Route]:
        fused: dict[str, Route] = {"fused": self.launch}
        if type(p) is AffineProblem:
            return self._affine_routes(p)
        if type(p) is AffineBackwardProblem:
            can_sweep = p.rows > 0 and problems.products(p) == 3 and p.to_weight is not None
            fused = (
                {"fused": partial(vendor.affine_backward, through=self._sweep)} if can_sweep else {}
            )
            return ranked(p.rows <= _CPU_SWEEP_ROWS, fused, {"vendor": vendor.affine_backward})
        return fused

    def routes(self, p: Problem) -> dict[str, Route]:
        routes = self._float32_routes(p)
        if p.like.dtype == torch.float32 and type(p) is not problems.LstmBackwardProblem:
            return routes
        return {name: partial(_in_float32, route) for name, route in routes.items()}

    def _vendor(self, p: AffineProblem) -> None:
        out: Any = [t if t is None else t.view(p.rows, p.outputs) for t in (p.out_mean, p.out_var)]
        planes: Any = (*out, None) if p.planes is None else p.planes.view(3, p.rows, p.outputs)
        centre, independent, spread = planes
        spread = vendor.float32_planes(p, centre, independent, spread)
        if p.out_mean is None:
            return
        if spread is not None:
            independent = torch.addcmul(independent, spread, spread, value=p.rho, out=out[1])
        if p.activation.function != IDENTITY:
            moments = centre, independent, None, None
            self.launch(problems.ActivationProblem(centre.numel(), p.activation, *moments, *out))
        elif p.planes is not None:
            out[0].copy_(centre)

    def _sweep(self, p: AffineBackwardProblem, operands: list, by: list) -> list:
        stacked = torch.stack(operands)
        to_operands, to_weight = torch.zeros_like(stacked), p.to_weight
        assert to_weight is not None
        tensors = p.weight, stacked, torch.stack(by), to_operands, to_weight
        self.launch(problems.ProductsBackwardProblem(p.rows, p.inputs, p.outputs, *tensors))
        return [*to_operands, to_weight]


def _in_float32(route: Route, problem: Problem) -> None:
    wide = problems.in_dtype(problem, torch.float32)
    route(wide)
    for name, out in problems.outputs(problem).items():
        if out.dtype != torch.float32:
            out.copy_(getattr(wide, name))
