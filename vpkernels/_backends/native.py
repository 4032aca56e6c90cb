"""The routes through csrc/, whose binding reads a problem's fields by name."""

from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from .._compat import current_stream
from .._formulas.affine import Rho, without_autocast
from .._moments import Pair
from .._options import GRU, IDENTITY, LSTM, NO_ACTIVATION
from . import problems, vendor
from .backend import Backend, PullBack, Route, dense, empty_moments
from .problems import AffineBackwardProblem, AffineProblem, Problem, StepsProblem
from .processor import Bfloat16, Maker, Processor

try:
    from .. import _native as extension  # type: ignore[attr-defined]

    import_error = None
except ImportError as error:
    extension, import_error = None, error

# Crossovers measured on Xeon and EPYC. torch's GEMM is MKL's, which is fast on the former only.
_CPU_DOT_ROWS = {Maker.AMD: 31, Maker.INTEL: 56}  # with more, transposing W into panels pays
_UNTUNED_PRODUCT = 1 << 16  # multiplications: up to here torch's calls cost more than any product
_AMX_INPUTS = 256  # with fewer, the passes around torch's products outweigh them
_CPU_SMALL_WEIGHTS = 1 << 17  # up to here panels pay from fewer rows, and beat MKL on a Xeon
_CPU_FEW_ROWS = 15  # no W is transposed for so few
_CPU_SWEEP_ROWS = 4  # up to here the backward's passes over W cost more than its arithmetic
_WARP_ROWS = 8  # one tile of the CUDA kernel, so that W is read once
_WARP_MOST_ROWS = 256  # beyond this it cannot win, and trying it would take long
_ENTRY_POINTS = {
    problems.ActivationProblem: "activation",
    problems.CurveProblem: "curve",
    problems.NormProblem: "norm",
    problems.SoftmaxProblem: "softmax",
    problems.AffineProblem: "affine",
    problems.AffineBackwardProblem: "affine_backward",
    problems.ProductsBackwardProblem: "products_backward",
    problems.StepsProblem: "steps",
    problems.CellBackwardProblem: "cell_backward",
    problems.MaxPoolProblem: "max_pool",
    problems.MaxPoolBackwardProblem: "max_pool_backward",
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


def summed_over_taps(kernel: Route, p: problems.MaxPoolBackwardProblem) -> None:
    """A GPU's kernel gives the gradient of each window's taps. torch sums those of one input."""
    shape = 2, p.maps, p.taps * p.outputs, p.channels
    by_tap = p.var.new_empty(shape)
    kernel(p._replace(to_mean=by_tap[0], to_var=by_tap[1]))
    # Position 0 takes the padding.
    totals = p.var.new_zeros(2, p.maps, 1 + p.inputs, p.channels)
    totals.index_add_(2, 1 + p.table.flatten(), by_tap)
    for target, total in zip((p.to_mean, p.to_var), totals[:, :, 1:], strict=True):
        target.view(total.shape).copy_(total)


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
        if type(p) is problems.MaxPoolBackwardProblem:
            return {"fused": partial(summed_over_taps, self.launch)}
        return fused


class CpuBackend(Backend):
    """The kernels are float32; half tensors are widened going in and rounded coming out."""

    def __init__(self, kernels: Any, processor: Processor) -> None:
        self.kernels, self.processor = kernels, processor
        self.few_rows = 1 if processor.maker is Maker.UNTUNED else _CPU_FEW_ROWS
        self.entry_points = {kind: getattr(kernels, name) for kind, name in _ENTRY_POINTS.items()}

    def launch(self, problem: Problem) -> None:
        self.entry_points[type(problem)](problem, torch.get_num_threads(), 0, 0, torch.float32)

    def _panels(self, p: AffineProblem) -> None:
        self.kernels.panels(p, torch.get_num_threads(), 0, 0, torch.float32)

    def gains_from_bfloat16(self, like: Tensor) -> bool:
        return self.processor.bfloat16 is not Bfloat16.NONE

    def takes_bfloat16(self, rows: int, inputs: int, like: Tensor) -> bool:
        is_short = self.processor.bfloat16 is Bfloat16.TORCHS and inputs < _AMX_INPUTS
        return not is_short and super().takes_bfloat16(rows, inputs, like)

    def panels_take_bfloat16(self, rows: int, inputs: int, like: Tensor) -> bool:
        is_ours = self.processor.bfloat16 is not Bfloat16.TORCHS
        return is_ours and self.takes_bfloat16(rows, inputs, like)

    def suits_our_products(self, multiplications: int) -> bool:
        """Where nobody has tuned them, our products can be many times slower than torch's."""
        return self.processor.maker is not Maker.UNTUNED or multiplications <= _UNTUNED_PRODUCT

    def solve(self, p: Problem) -> None:
        # Listing the routes would be a tenth of a small call.
        if type(p) is AffineProblem and p.rows <= self.few_rows and p.mean.dtype is torch.float32:
            self.entry_points[AffineProblem](p, torch.get_num_threads(), 0, 0, torch.float32)
        else:
            super().solve(p)

    def pull_back_by_rows(self, x: Pair, weight: Tensor, rho: Rho, dropout: float) -> PullBack:
        return vendor.pull_back_by_rows(x, weight, float(rho), dropout)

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
            *(None, None, None, *out, self.panels_take_bfloat16(rows, inputs, weight)),
        )
        affine = AffineProblem._make(fields)
        problem = problems.ConvolutionProblem(affine, taps, in_positions, out_positions, windows)
        self.kernels.convolution(problem, torch.get_num_threads(), 0, 0, torch.float32)
        return out

    def _affine_routes(self, p: AffineProblem) -> dict[str, Route]:
        fused: dict[str, Route] = {"fused": self.launch}
        panels: dict[str, Route] = {"panels": self._panels}
        torchs: dict[str, Route] = {"vendor": self._vendor}
        maker, bfloat16 = self.processor
        if p.bfloat16:
            return torchs if bfloat16 is Bfloat16.TORCHS else panels
        if maker is Maker.UNTUNED:  # one row waits for memory, which we read once
            is_ours = p.rows <= 1 or self.suits_our_products(p.rows * p.inputs * p.outputs)
            return ranked(is_ours, fused, torchs)
        is_small = p.inputs * p.outputs <= _CPU_SMALL_WEIGHTS
        is_few = p.rows <= (_CPU_FEW_ROWS if is_small else _CPU_DOT_ROWS[maker])
        return ranked(is_few, fused, ranked(is_small or maker is Maker.AMD, panels, torchs))

    def _float32_routes(self, p: Problem) -> dict[str, Route]:
        fused: dict[str, Route] = {"fused": self.launch}
        if type(p) is AffineProblem:
            return self._affine_routes(p)
        if type(p) is StepsProblem:
            if p.bfloat16 and self.processor.bfloat16 is Bfloat16.TORCHS:  # a step is too small
                return {"fused": lambda p: self.launch(p._replace(bfloat16=False))}
            is_ours = p.batch <= 1 or self.suits_our_products(p.batch * p.gates * p.width)
            return fused if is_ours else {"stepwise": self.stepwise}
        if type(p) is AffineBackwardProblem:
            can_sweep = p.rows > 0 and problems.products(p) == 3 and p.to_weight is not None
            fused = (
                {"fused": partial(vendor.affine_backward, through=self._sweep)} if can_sweep else {}
            )
            is_few = p.rows <= min(_CPU_SWEEP_ROWS, self.few_rows)
            return ranked(is_few, fused, {"vendor": vendor.affine_backward})
        return fused

    def routes(self, p: Problem) -> dict[str, Route]:
        routes = self._float32_routes(p)
        if p.like.dtype == torch.float32 and type(p) is not problems.CellBackwardProblem:
            return routes
        return {name: partial(_in_float32, route) for name, route in routes.items()}

    def _vendor(self, p: AffineProblem) -> None:
        out: Any = [t if t is None else t.view(p.rows, p.outputs) for t in (p.out_mean, p.out_var)]
        planes: Any = (*out, None) if p.planes is None else p.planes.view(3, p.rows, p.outputs)
        centre, independent, spread = planes
        with without_autocast(p.mean):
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
