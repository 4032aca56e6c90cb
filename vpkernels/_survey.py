"""What this machine has, and which route serves work of some typical sizes."""

import importlib.util
import platform
import re
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from ._backends.backend import Backend, Route
from ._backends.problems import AffineProblem, Problem, StepsProblem
from ._backends.race import RacingBackend
from ._formulas.recurrent import Layer, State
from ._ops import dispatch
from ._options import EXACT, LSTM, RELU, Activation

_WIDTH = 1024


class _Reporter(Backend):
    def __init__(self, backend: Backend) -> None:
        self.backend, self.last = backend, ""

    def routes(self, problem: Problem) -> dict[str, Route]:
        return self.backend.routes(problem)

    def gains_from_bfloat16(self, like: Tensor) -> bool:
        return self.backend.gains_from_bfloat16(like)

    def solve(self, problem: Problem) -> None:
        self.backend.solve(problem)
        self.last = self.backend.describe(problem)
        if isinstance(problem, AffineProblem | StepsProblem):
            is_half = problem.like.is_cuda and problem.like.dtype != torch.float32
            self.last += (
                f"; variances in {'bfloat16' if problem.bfloat16 or is_half else 'float32'}"
            )


def describe_machine(device: torch.device) -> dict[str, str]:
    """The versions, the hardware and the kernels that a timing on this device depends on."""
    from . import __version__

    has_triton = importlib.util.find_spec("triton") is not None
    triton = importlib.import_module("triton").__version__ if has_triton else "not installed"
    versions = f"vpkernels {__version__}, Python {platform.python_version()}"
    found = {
        "Versions": f"{versions}, torch {torch.__version__}, Triton {triton}",
        "CPU": f"{_processor_name()}, {torch.get_num_threads()} threads",
    }
    if dispatch.why_missing("cpu") is None:
        found["CPU"] += f", {dispatch.instruction_set()} kernels"
    if device.type != "cpu":
        is_cuda = device.type == "cuda"
        found["Device"] = torch.cuda.get_device_name(device) if is_cuda else str(device)
    return found


def _processor_name() -> str:
    listing = Path("/proc/cpuinfo")  # Linux's `platform.processor()` says nothing
    named = listing.exists() and re.search(r"model name\s*: (.*)", listing.read_text("utf-8"))
    return named[1] if named else platform.processor() or platform.machine()


def survey(device: torch.device) -> dict[str, str]:
    """The route by kind of work. On a GPU, asking runs the race."""
    name = dispatch.automatic(device.type)
    if name == "reference":
        return {"everything": name}
    reporter, relu, found = _Reporter(dispatch.load(name)), Activation(RELU, EXACT, 0.0), {}
    ones = partial(torch.full, fill_value=0.01, dtype=torch.float32, device=device)
    for dtype in (torch.float32, torch.bfloat16)[: 1 if device.type == "cpu" else 2]:
        weight = ones((_WIDTH, _WIDTH), dtype=dtype)
        for rows in (1, 16, 512):
            x = ones((rows, _WIDTH), dtype=dtype), ones((rows, _WIDTH))
            reporter.linear(*x, weight, None, None, None, 0.1, 0.1, relu)
            found[f"linear, {rows} × {_WIDTH} × {_WIDTH}, {dtype}"] = reporter.last
    reporter.activate(ones((1 << 20,)), ones((1 << 20,)), relu)
    found["ReLU, 2²⁰ elements"] = reporter.last
    weight, h = ones((1024, 256)), ones((32, 256))
    layer = Layer(weight, weight, None, None, None, 0.1, 0.0, LSTM, False, 0.1, 0.1, EXACT, 0.0)
    reporter.run_layer(layer, h, h, [32], State(h, h, h, h))
    return found | {"LSTM step, 32 × 256": reporter.last}


def describe_backend(like: Tensor) -> str:
    """The default for such tensors; for a GPU, the routes that have won so far."""
    name = dispatch.choose(like)
    backend = dispatch.loaded.get(name)
    if not isinstance(backend, RacingBackend):
        return name
    return ", ".join(sorted({choice.name for choice in backend.choices.values()}))
