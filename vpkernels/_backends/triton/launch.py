"""The Triton routes: grids, tile sizes and launches."""

import itertools
from functools import partial
from typing import Any, NamedTuple

import torch

from ..._compat import allows_tf32
from ..._options import GRU, NO_ACTIVATION, Activation
from .. import problems, vendor
from ..backend import Route
from ..native import GpuBackend, is_fusable, ranked, summed_over_taps
from ..problems import AffineBackwardProblem, AffineProblem, Problem, StagedProblem, products
from . import (
    affine,
    affine_backward,
    curves,
    elementwise,
    norm,
    pooling,
    recurrent,
    recurrent_backward,
    softmax,
)

_BLOCK = 512
_GEMV_ROWS, _SPLIT_ROWS = 4, 64
_LAUNCH_BOUND_ROWS = 256  # a recurrent step or a backward of this many rows gains from one launch
_ENOUGH_PROGRAMS = 256  # about two for each multiprocessor of a large GPU
_LEAST_PART_DEPTH = 128


class Tiling(NamedTuple):
    PRECISION: str
    OUTPUTS: int
    ROWS: int
    DEPTH: int
    num_warps: int = 4


# Chosen to compile without spills for sm_80 and sm_90; not tuned on a GPU.
TILINGS = {
    "one row": Tiling("ieee", 4, 1, 512),
    "few rows": Tiling("ieee", 4, 4, 256),
    "float32": Tiling("ieee", 32, 16, 16),
    "narrow": Tiling("tf32", 64, 16, 32),
    "wide": Tiling("tf32", 128, 32, 32, num_warps=8),
}


def _tiling(dtype: torch.dtype, rows: int) -> Tiling:
    if dtype == torch.float32 and not allows_tf32():
        return TILINGS["float32"]
    return TILINGS["narrow" if rows <= 32 else "wide"]


def _blocks(size: int, block: int) -> int:
    return -(-size // block)


def _tile_count(tiling: Tiling, rows: int, outputs: int) -> int:
    return -(-rows // tiling.ROWS) * -(-outputs // tiling.OUTPUTS)


def _named(activation: Activation) -> dict[str, Any]:
    function, approx, probit_scale = activation
    return {"FUNCTION": function, "APPROX": approx, "probit_scale": probit_scale}


def _part_count(p: AffineProblem) -> int:
    tiles = _tile_count(_tiling(p.mean.dtype, p.rows), p.rows, p.outputs)
    return min(_ENOUGH_PROGRAMS // max(tiles, 1), p.inputs // _LEAST_PART_DEPTH)


class TritonBackend(GpuBackend):
    def launch(self, kernel: Any, programs: int, device: int, arguments: list, **how: int) -> None:
        """`how` holds options of Triton's compiler."""
        if device < 0 or device == torch.cuda.current_device():
            kernel[(programs,)](*arguments, **how)
        else:
            with torch.cuda.device(device):
                self.launch(kernel, programs, device, arguments, **how)

    def _run(self, kernel: Any, programs: int, p: Problem, **more: Any) -> None:
        """The kernel's arguments are the problem's fields of the same names, or else in `more`."""
        if programs:
            arguments = [more[n] if n in more else getattr(p, n) for n in kernel.arg_names]
            how = {name: more[name] for name in ("num_warps", "maxnreg") if name in more}
            self.launch(kernel, programs, p.like.get_device(), arguments, **how)

    def routes(self, p: Problem) -> dict[str, Route]:
        if type(p) is AffineProblem:
            fused: dict[str, Route] = {"tiles": self._tiles}
            if _part_count(p) > 1:
                fused = ranked(p.out_mean is None, fused, {"split-K": self._split})
            if p.rows <= 2 * _GEMV_ROWS and not p.bfloat16:
                fused = ranked(p.rows <= _GEMV_ROWS, {"GEMV": self._gemv}, fused)
            most = _LAUNCH_BOUND_ROWS if p.out_mean is None else _SPLIT_ROWS
            return ranked(p.rows <= most, fused, {"vendor": self._vendor})
        if type(p) is AffineBackwardProblem:
            fused = {} if p.has_gaussian_weights else {"fused": self._affine_backward}
            return ranked(p.rows <= _LAUNCH_BOUND_ROWS, fused, {"vendor": vendor.affine_backward})
        if type(p) is problems.StepsProblem:
            return ({"fused": self._steps} if is_fusable(p) else {}) | {"stepwise": self.stepwise}
        elementwise_routes: dict[type, Route] = {
            problems.ActivationProblem: self._activation,
            problems.CellBackwardProblem: self._cell_backward,
            problems.CurveProblem: self._curve,
            problems.NormProblem: self._norm,
            problems.SoftmaxProblem: self._softmax,
            problems.MaxPoolProblem: partial(self._pool, pooling.max_pool),
            problems.MaxPoolBackwardProblem: partial(
                summed_over_taps, partial(self._pool, pooling.max_pool_backward)
            ),
            problems.DropoutProblem: self._dropout,
            problems.ChannelsProblem: self._channels,
        }
        return {"fused": elementwise_routes[type(p)]}

    def _activation(self, p: problems.ActivationProblem) -> None:
        programs = _blocks(p.size, _BLOCK)
        self._run(elementwise.activation, programs, p, BLOCK=_BLOCK, **_named(p.activation))

    def _curve(self, p: problems.CurveProblem) -> None:
        options = {"SHAPE": p.curve.shape, "BLOCK": 256, **p.curve._asdict()}
        self._run(curves.curve, _blocks(p.size, 256), p, **options)

    def _over_groups(self, kernel: Any, p: Problem, elements: int, **options: Any) -> None:
        """A tile of so many elements holds as many groups as their size leaves room for."""
        if size := p.channels * p.positions:
            block = 8 if size <= 16 else 64 if size <= 128 else elements
            tile = {"LAST": p.is_channels_last, "TILE": elements // block, "BLOCK": block}
            self._run(kernel, _blocks(p.rows * p.groups, tile["TILE"]), p, **tile, **options)

    def _norm(self, p: problems.NormProblem) -> None:
        share = 0.0 if p.is_rough else 1 / max(p.channels * p.positions, 1)
        self._over_groups(norm.norm, p, 512, centring=float(p.is_centred), ks=share)

    def _softmax(self, p: problems.SoftmaxProblem) -> None:
        # Given no limit, ptxas spills registers of the backward pass to fit one more block in.
        limit = {} if p.grad_mean is None else {"maxnreg": 128}
        self._over_groups(softmax.softmax, p, 256, IS_LOG=p.is_log, **limit)

    def _pool(self, kernel: Any, p: Problem) -> None:
        self._run(kernel, _blocks(p.maps * p.outputs * p.channels, 256), p, BLOCK=256)

    def _channels(self, p: problems.ChannelsProblem) -> None:
        tile = {"DIRECTIONS": problems.DIRECTIONS, "BLOCK": 32, "DEPTH": 8}
        self._run(elementwise.channels, _blocks(p.rows * p.positions, 32), p, **tile)

    def _dropout(self, p: problems.DropoutProblem) -> None:
        options = {"BLOCK": _BLOCK, "scale": 1 / (1 - p.p), "share": p.p * p.strata}
        self._run(elementwise.dropout, _blocks(p.size, _BLOCK), p, **options)

    def _cell_backward(self, p: problems.CellBackwardProblem) -> None:
        programs = _blocks(p.rows * p.hidden, 128)
        options = {"CELL": p.cell, "BLOCK": 128, **_named(p.gate)}
        self._run(recurrent_backward.cell_backward, programs, p, **options)

    def _tiled(self, kernel: Any, tiling: Tiling, p: AffineProblem, parts: int = 1) -> None:
        """By position, since this is every small call's path."""
        if programs := parts * _tile_count(tiling, p.rows, p.outputs):
            part_depth = 32 * _blocks(p.inputs, 32 * parts)
            arguments = [*p[:6], *p.activation, *p[7:], part_depth, products(p), *tiling[:4]]
            self.launch(
                kernel, programs, p.mean.get_device(), arguments, num_warps=tiling.num_warps
            )

    def _gemv(self, p: AffineProblem) -> None:
        self._tiled(affine.gemv, TILINGS["one row" if p.rows == 1 else "few rows"], p)

    def _tiles(self, p: AffineProblem) -> None:
        self._tiled(affine.tiles, _tiling(p.mean.dtype, p.rows), p)

    def _split(self, p: AffineProblem) -> None:
        count = max(_part_count(p), 2)
        parts = p.mean.new_empty((count, 3, p.rows, p.outputs), dtype=torch.float32)
        bare = p._replace(bias=None, bias_var=None, activation=NO_ACTIVATION)
        bare = bare._replace(planes=parts, out_mean=None, out_var=None)
        self._tiled(affine.tiles, _tiling(p.mean.dtype, p.rows), bare, count)
        self._finish(StagedProblem(p, None, None, p.inputs, parts, count))

    def _operands(self, staged: StagedProblem) -> None:
        p = staged.affine
        programs = (p.rows + p.outputs) * _blocks(p.inputs, _BLOCK)
        options = {"PRODUCTS": products(p), "BLOCK": _BLOCK, "BFLOAT16": p.bfloat16}
        self._run(affine.operands, programs, p, **options, **staged._asdict())

    def _finish(self, staged: StagedProblem) -> None:
        p = staged.affine
        planes = max(products(p), 1 + (p.weight_var is not None)) if staged.columns else 1
        options = {"PLANES": planes, "BLOCK": _BLOCK, **staged._asdict(), **_named(p.activation)}
        self._run(affine.finish, _blocks(p.rows * p.outputs, _BLOCK), p, **options)

    def _vendor(self, p: AffineProblem) -> None:
        vendor.affine_between(p, self._operands, self._finish)

    def _affine_backward(self, p: AffineBackwardProblem) -> None:
        precision = _tiling(p.mean.dtype, 1).PRECISION
        inputs, tile = 32 if precision == "ieee" else 64, 16
        x_tiles = 0 if p.to_mean is None and p.to_var is None else _blocks(p.rows, tile)
        w_tiles = 0 if p.to_weight is None and p.to_bias is None else _blocks(p.outputs, tile)
        programs = (x_tiles + w_tiles) * max(_blocks(p.inputs, inputs), 1)
        options = {"PRODUCTS": products(p), "PRECISION": precision, "INPUTS": inputs, "TILE": tile}
        self._run(affine_backward.affine_backward, programs, p, x_tiles=x_tiles, **options)

    def _steps(self, p: problems.StepsProblem) -> None:
        tiling = _tiling(p.h_mean.dtype, rows=1)
        options = {
            "IS_GRU": p.cell == GRU,
            "BFLOAT16": p.bfloat16,
            "PRODUCTS": 3 if p.rho > 0 else 2,
            **tiling._asdict(),
            **_named(p.gate),
        }
        # Sequences that the previous step had read h from its output; the others start now.
        running = p._replace(
            h_mean=p.out_mean, h_var=p.out_var, c_mean=p.last_c_mean, c_var=p.last_c_var
        )
        order = list(
            zip(itertools.accumulate(p.batch_sizes, initial=0), p.batch_sizes, strict=False)
        )
        old_offset = old_rows = 0
        for offset, rows in order[::-1] if p.reverse else order:
            started = min(rows, old_rows)
            for source, begin, end, old in (
                (running, 0, started, old_offset),
                (p, started, rows, 0),
            ):
                programs = _tile_count(tiling, end - begin, 4 * p.hidden)
                where = {"begin": begin, "end": end, "offset": offset, "old_offset": old}
                self._run(recurrent.step, programs, source, **where, **options)
            old_offset, old_rows = offset, rows
