"""What a kernel is asked: the structs of csrc/problems.h, which explains the fields.

Tensors are dense. Each is annotated with its axes, after an arrow if the kernel writes it, so that
one piece of code can copy, convert or make up a problem of any type. No kernel reads its outputs'
old contents or writes its inputs, so a problem can be solved again. `kind` is what may change
which route is fastest, or select other code.
"""

import functools
from typing import Annotated, Any, NamedTuple, get_type_hints

import torch
from torch import Tensor

from .._formulas.affine import Rho
from .._options import Activation


class ActivationProblem(NamedTuple):
    size: int
    activation: Activation
    mean: Annotated[Tensor, "size"]
    var: Annotated[Tensor, "size"]
    grad_mean: Annotated[Tensor | None, "size"]
    grad_var: Annotated[Tensor | None, "size"]
    out_mean: Annotated[Tensor, "-> size"]
    out_var: Annotated[Tensor, "-> size"]

    @property
    def like(self) -> Tensor:
        return self.mean

    def kind(self) -> tuple:
        return self.size.bit_length() // 2, self.activation[:2], self.grad_mean is None


class Curve(NamedTuple):
    shape: int
    first: float
    second: float


class CurveProblem(NamedTuple):
    size: int
    curve: Curve
    channels: int
    positions: int
    mean: Annotated[Tensor, "size"]
    var: Annotated[Tensor, "size"]
    slopes: Annotated[Tensor | None, "channels"]
    grad_mean: Annotated[Tensor | None, "size"]
    grad_var: Annotated[Tensor | None, "size"]
    out_mean: Annotated[Tensor, "-> size"]
    out_var: Annotated[Tensor, "-> size"]
    to_slopes: Annotated[Tensor | None, "-> size"]

    @property
    def like(self) -> Tensor:
        return self.mean

    def kind(self) -> tuple:
        optional = self.slopes is None, self.grad_mean is None, self.to_slopes is None
        return self.size.bit_length() // 2, self.curve.shape, optional


def _kind_of_groups(p: "NormProblem | SoftmaxProblem") -> tuple:
    sizes = (p.rows * p.groups).bit_length() // 2, (p.channels * p.positions).bit_length()
    return sizes, p.is_channels_last, p.grad_mean is None


class NormProblem(NamedTuple):
    rows: int
    groups: int
    channels: int
    positions: int
    is_channels_last: bool
    eps: float
    is_centred: bool
    is_rough: bool
    mean: Annotated[Tensor, "rows groups channels positions"]
    var: Annotated[Tensor, "rows groups channels positions"]
    weight: Annotated[Tensor | None, "groups channels"]
    bias: Annotated[Tensor | None, "groups channels"]
    grad_mean: Annotated[Tensor | None, "rows groups channels positions"]
    grad_var: Annotated[Tensor | None, "rows groups channels positions"]
    out_mean: Annotated[Tensor, "-> rows groups channels positions"]
    out_var: Annotated[Tensor, "-> rows groups channels positions"]
    to_weight: Annotated[Tensor | None, "-> rows groups channels positions"]

    @property
    def like(self) -> Tensor:
        return self.mean

    def kind(self) -> tuple:
        optional = self.weight is None, self.bias is None, self.to_weight is None
        return _kind_of_groups(self), self.is_centred, self.is_rough, optional


class SoftmaxProblem(NamedTuple):
    rows: int
    groups: int
    channels: int
    positions: int
    is_channels_last: bool
    is_log: bool
    mean: Annotated[Tensor, "rows groups channels positions"]
    var: Annotated[Tensor, "rows groups channels positions"]
    grad_mean: Annotated[Tensor | None, "rows groups channels positions"]
    grad_var: Annotated[Tensor | None, "rows groups channels positions"]
    out_mean: Annotated[Tensor, "-> rows groups channels positions"]
    out_var: Annotated[Tensor, "-> rows groups channels positions"]

    @property
    def like(self) -> Tensor:
        return self.mean

    def kind(self) -> tuple:
        return _kind_of_groups(self), self.is_log


class AffineProblem(NamedTuple):
    rows: int
    inputs: int
    outputs: int
    rho: float
    stored_rho: Tensor | None
    dropout: float
    activation: Activation
    mean: Annotated[Tensor, "rows inputs"]
    var: Annotated[Tensor | None, "rows inputs"]
    weight: Annotated[Tensor, "outputs inputs"]
    bias: Annotated[Tensor | None, "outputs"]
    weight_var: Annotated[Tensor | None, "outputs inputs"]
    bias_var: Annotated[Tensor | None, "outputs"]
    planes: Annotated[Tensor | None, "-> 3 rows outputs"]
    out_mean: Annotated[Tensor | None, "-> rows outputs"]
    out_var: Annotated[Tensor | None, "-> rows outputs"]
    bfloat16: bool = False

    @property
    def like(self) -> Tensor:
        return self.mean

    def kind(self) -> tuple:
        sizes = self.rows.bit_length(), self.inputs.bit_length(), self.outputs.bit_length()
        optional = self.weight_var is None, self.planes is None
        return sizes, products(self), self.activation, optional, self.bfloat16


class ConvolutionProblem(NamedTuple):
    affine: AffineProblem
    taps: int
    in_positions: int
    out_positions: int
    windows: Tensor


class StagedProblem(NamedTuple):
    affine: AffineProblem
    x_operands: Tensor | None
    w_operands: Tensor | None
    columns: int
    parts: Tensor
    part_count: int

    @property
    def like(self) -> Tensor:
        return self.affine.mean


class AffineBackwardProblem(NamedTuple):
    rows: int
    inputs: int
    outputs: int
    rho: float
    stored_rho: Tensor | None
    dropout: float
    mean: Annotated[Tensor, "rows inputs"]
    var: Annotated[Tensor | None, "rows inputs"]
    weight: Annotated[Tensor, "outputs inputs"]
    weight_var: Annotated[Tensor | None, "outputs inputs"]
    grad_mean: Annotated[Tensor, "rows outputs"]
    grad_var: Annotated[Tensor, "rows outputs"]
    spread: Annotated[Tensor, "rows outputs"]
    to_mean: Annotated[Tensor | None, "-> rows inputs"]
    to_var: Annotated[Tensor | None, "-> rows inputs"]
    to_weight: Annotated[Tensor | None, "-> outputs inputs"]
    to_bias: Annotated[Tensor | None, "-> outputs"]
    to_weight_var: Annotated[Tensor | None, "-> outputs inputs"]
    to_bias_var: Annotated[Tensor | None, "-> outputs"]

    @property
    def like(self) -> Tensor:
        return self.mean

    @property
    def has_gaussian_weights(self) -> bool:
        return self.weight_var is not None or self.to_bias_var is not None

    def kind(self) -> tuple:
        return (
            *(self.rows.bit_length(), self.inputs.bit_length(), self.outputs.bit_length()),
            *(products(self), self.has_gaussian_weights),
            *(self.to_mean is None, self.to_var is None, self.to_weight is None),
        )


class ProductsBackwardProblem(NamedTuple):
    rows: int
    inputs: int
    outputs: int
    weight: Tensor
    operands: Tensor
    by_planes: Tensor
    to_operands: Tensor
    to_weight: Tensor

    @property
    def like(self) -> Tensor:
        return self.weight


class StepsProblem(NamedTuple):
    cell: int
    rows: int
    batch: int
    gates: int
    hidden: int
    width: int
    cells: int
    batch_sizes: list[int]
    reverse: bool
    rho: float
    stored_rho: Tensor | None
    projection_rho: float
    stored_projection_rho: Tensor | None
    dropout: float
    gate: Activation
    planes: Annotated[Tensor, "3 rows gates"]
    weight: Annotated[Tensor, "gates width"]
    bias: Annotated[Tensor | None, "gates"]
    projection: Annotated[Tensor | None, "width hidden"]
    h_mean: Annotated[Tensor, "batch width"]
    h_var: Annotated[Tensor, "batch width"]
    c_mean: Annotated[Tensor, "batch cells"]
    c_var: Annotated[Tensor, "batch cells"]
    last_h_mean: Annotated[Tensor, "-> batch width"]
    last_h_var: Annotated[Tensor, "-> batch width"]
    last_c_mean: Annotated[Tensor, "-> batch cells"]
    last_c_var: Annotated[Tensor, "-> batch cells"]
    out_mean: Annotated[Tensor, "-> rows width"]
    out_var: Annotated[Tensor, "-> rows width"]
    out_c_mean: Annotated[Tensor | None, "-> rows cells"]
    out_c_var: Annotated[Tensor | None, "-> rows cells"]
    bfloat16: bool = False

    @property
    def like(self) -> Tensor:
        return self.h_mean

    def kind(self) -> tuple:
        return (
            *(self.batch.bit_length(), self.hidden.bit_length(), self.rows == self.batch),
            *(self.cell, self.gate.approx, self.rho > 0, self.projection is None, self.bfloat16),
            self.out_c_mean is None,
        )


class CellBackwardProblem(NamedTuple):
    cell: int
    rows: int
    offset: int
    total: int
    hidden: int
    gates: int
    rho: float
    stored_rho: Tensor | None
    gate: Activation
    from_x: Annotated[Tensor, "3 total gates"]
    from_h: Annotated[Tensor, "3 total gates"]
    c_mean: Annotated[Tensor, "total hidden"]
    c_var: Annotated[Tensor, "total hidden"]
    grad_out_mean: Annotated[Tensor | None, "total hidden"]
    grad_out_var: Annotated[Tensor | None, "total hidden"]
    grad_h_mean: Annotated[Tensor | None, "rows hidden"]
    grad_h_var: Annotated[Tensor | None, "rows hidden"]
    grad_c_mean: Annotated[Tensor | None, "rows hidden"]
    grad_c_var: Annotated[Tensor | None, "rows hidden"]
    to_gates: Annotated[Tensor, "-> 3 total gates"]
    to_h_gates: Annotated[Tensor | None, "-> 3 total gates"]
    to_c_mean: Annotated[Tensor | None, "-> rows hidden"]
    to_c_var: Annotated[Tensor | None, "-> rows hidden"]

    @property
    def like(self) -> Tensor:
        return self.c_mean

    def kind(self) -> tuple:
        return (self.rows * self.hidden).bit_length() // 2, self.cell, self.gate.approx


class MaxPoolProblem(NamedTuple):
    maps: int
    inputs: int
    outputs: int
    channels: int
    taps: int
    table: Tensor
    mean: Annotated[Tensor, "maps inputs channels"]
    var: Annotated[Tensor, "maps inputs channels"]
    out_mean: Annotated[Tensor, "-> maps outputs channels"]
    out_var: Annotated[Tensor, "-> maps outputs channels"]

    @property
    def like(self) -> Tensor:
        return self.mean

    def kind(self) -> tuple:
        return _kind_of_windows(self)


class MaxPoolBackwardProblem(NamedTuple):
    maps: int
    inputs: int
    outputs: int
    channels: int
    taps: int
    table: Tensor
    mean: Annotated[Tensor, "maps inputs channels"]
    var: Annotated[Tensor, "maps inputs channels"]
    grad_mean: Annotated[Tensor, "maps outputs channels"]
    grad_var: Annotated[Tensor, "maps outputs channels"]
    to_mean: Annotated[Tensor, "-> maps inputs channels"]
    to_var: Annotated[Tensor, "-> maps inputs channels"]

    @property
    def like(self) -> Tensor:
        return self.mean

    def kind(self) -> tuple:
        return _kind_of_windows(self)


def _kind_of_windows(p: MaxPoolProblem | MaxPoolBackwardProblem) -> tuple:
    size = p.maps * p.outputs * p.channels
    return size.bit_length() // 2, p.taps.bit_length(), p.channels == 1


DIRECTIONS = 8  # kDirections in csrc/problems.h


class ChannelsProblem(NamedTuple):
    rows: int
    inputs: int
    outputs: int
    positions: int
    in_var: Annotated[Tensor, "rows inputs positions"]
    var: Annotated[Tensor, "rows outputs positions"]
    gain: Annotated[Tensor, "outputs"]
    directions: Annotated[Tensor, "8 inputs"]
    spread: Annotated[Tensor, "outputs 8"]
    out_var: Annotated[Tensor, "-> rows outputs positions"]

    @property
    def like(self) -> Tensor:
        return self.var

    def kind(self) -> tuple:
        sizes = self.rows * self.positions, self.inputs + self.outputs
        return *(size.bit_length() // 2 for size in sizes), self.positions == 1


class DropoutProblem(NamedTuple):
    size: int
    sources: int
    samples: int
    first: int
    strata: int
    key: int
    p: float
    x: Annotated[Tensor, "sources size"]
    out: Annotated[Tensor, "-> samples size"]

    @property
    def like(self) -> Tensor:
        return self.x

    def kind(self) -> tuple:
        return (self.size * self.samples).bit_length() // 2, self.strata > 1


Problem = Any  # one of the above


def products(p: AffineProblem | AffineBackwardProblem) -> int:
    """How many of W m, W² v and |W| s there are."""
    return 1 if p.var is None and p.dropout == 0 else 3 if p.rho > 0 else 2


def split_rho(rho: Rho) -> tuple[float, Tensor | None]:
    """A ρ in device memory is read by the kernel, and taken to be positive until then."""
    return (rho, None) if isinstance(rho, float) else (1.0, rho)


def whole_rho(rho: float, stored: Tensor | None) -> Rho:
    return rho if stored is None else stored


class Array(NamedTuple):
    axes: list[str]
    is_output: bool


@functools.cache
def _arrays(problem_type: type) -> dict[str, Array]:
    hints = get_type_hints(problem_type, include_extras=True)
    notes = {name: h.__metadata__[0] for name, h in hints.items() if hasattr(h, "__metadata__")}
    return {name: Array(n.removeprefix("->").split(), "->" in n) for name, n in notes.items()}


def arrays(problem: Problem) -> dict[str, Array]:
    """The problem's annotated tensors that are present."""
    problem_type: type = type(problem)
    return {n: a for n, a in _arrays(problem_type).items() if getattr(problem, n) is not None}


def in_dtype(problem: Problem, dtype: torch.dtype) -> Problem:
    """The same problem with tensors of one dtype. Outputs that had another are new."""
    changed = {}
    for name, array in arrays(problem).items():
        if (t := getattr(problem, name)).dtype != dtype:
            changed[name] = torch.empty_like(t, dtype=dtype) if array.is_output else t.to(dtype)
    return problem._replace(**changed)


def outputs(problem: Problem) -> dict[str, Tensor]:
    return {n: getattr(problem, n) for n, array in arrays(problem).items() if array.is_output}
