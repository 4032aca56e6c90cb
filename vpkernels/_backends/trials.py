"""Whether a route is right: a small made-up problem of the same kind, against float64.

The user's own data would not do: zeros hide a fault, and a NaN looks like one.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from .._compat import allows_tf32
from .._options import RELU, TAYLOR
from . import problems
from .backend import Route
from .plain import solve_plainly
from .problems import Problem

# Beyond these a size is cut by a multiple of 16, which keeps the alignment that selects code.
_MOST = {"size": 4096, "rows": 64, "maps": 16, "positions": 32, "groups": 32}
_MOST_WIDTH = 1024
_STEPS = 3
# Of an element's size plus a typical one's. Rounding the operands to 8 bits (bfloat16) or
# truncating them to 11 (TF32) errs by up to 2⁻⁸ or 2⁻⁹ a term; each limit is about ten times that.
_TOLERANCE = {torch.float32: 1e-3, "tf32": 2e-2, torch.float16: 4e-2, torch.bfloat16: 4e-2}


def _cut(size: int, most: int) -> int:
    return size if size < most + 16 else most + size % 16


def _smaller(problem: Problem) -> Problem:
    fields = problem._asdict()
    sizes = {name: _cut(fields[name], most) for name, most in _MOST.items() if name in fields}
    if isinstance(problem, problems.StepsProblem):
        batch = _cut(problem.batch, _MOST["rows"])
        steps = [batch] * (_STEPS - 1) + [(batch + 1) // 2]
        return problem._replace(batch=batch, batch_sizes=steps, rows=sum(steps))
    if isinstance(problem, problems.NormProblem | problems.SoftmaxProblem):
        sizes |= {"rows": _cut(problem.rows, 4), "channels": _cut(problem.channels, _MOST_WIDTH)}
    if isinstance(problem, problems.CellBackwardProblem):
        sizes |= {"offset": 0, "total": sizes["rows"]}
    if isinstance(problem, problems.AffineProblem | problems.AffineBackwardProblem):
        sizes |= {name: _cut(fields[name], _MOST_WIDTH) for name in ("inputs", "outputs")}
    return problem._replace(**sizes)


def _made_up(name: str, shape: list[int], generator: torch.Generator) -> Tensor:
    values = torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu")
    if name == "spread" or (name.endswith("var") and not name.startswith("grad")):
        values = 0.05 + values.abs()
    elif name in ("planes", "from_x", "from_h"):
        values[1:].abs_()
    is_weight = name.startswith("weight") or name == "projection"
    return values / math.sqrt(max(shape[-1], 1)) if is_weight else values


def _near_a_jump(problem: Problem) -> Tensor | None:
    """The outputs whose Taylor ReLU, which jumps at a mean of 0, rounding may switch on or off."""
    if not isinstance(problem, problems.AffineProblem) or problem.activation[:2] != (RELU, TAYLOR):
        return None
    centre = F.linear(problem.mean, problem.weight, problem.bias)
    return centre.abs() < _TOLERANCE["tf32"]


class Trial:
    """A made-up problem like a given one, with the results that any route must give for it."""

    def __init__(self, problem: Problem) -> None:
        problem, generator = _smaller(problem), torch.Generator().manual_seed(0)
        tensors = {}
        for name, array in problems.arrays(problem).items():
            shape = [int(a) if a.isdigit() else getattr(problem, a) for a in array.axes]
            tensors[name] = _made_up(name, shape, generator).to(getattr(problem, name))
        for name in ("stored_rho", "stored_projection_rho"):
            if getattr(problem, name, None) is not None:
                tensors[name] = torch.full_like(getattr(problem, name), 0.1)
        self.problem = problem._replace(**tensors)
        truth = problems.in_dtype(self.problem, torch.float64)
        solve_plainly(truth)
        self.expected = problems.outputs(truth)
        self.is_ambiguous = _near_a_jump(truth)
        dtypes = {t.dtype for t in tensors.values()}
        dtypes |= {torch.bfloat16} if getattr(problem, "bfloat16", False) else set()
        self.tolerance = max(_TOLERANCE[key] for key in [*dtypes, *["tf32"] * allows_tf32()])

    def check(self, route: Route) -> None:
        """Raises if the route does, or if it is wrong."""
        found = problems.outputs(self.problem)
        for out in found.values():
            out.fill_(math.nan)
        route(self.problem)
        for name, expected in self.expected.items():
            allowed = self.tolerance * (expected.abs() + expected.abs().mean())
            is_right = (found[name] - expected).abs() <= allowed
            if name == "out_var" and self.is_ambiguous is not None:
                is_right |= self.is_ambiguous & found[name].isfinite()
            if wrong := int((~is_right).sum()):
                raise ArithmeticError(f"{wrong} of {expected.numel()} values of {name} are wrong")
