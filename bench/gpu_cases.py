"""The timings of bench/gpu.py. Given a case's name, this prints its result as a line of JSON."""

import json
import sys
from functools import partial

import cases
import measure
import torch
from cases import Case, case
from experiments import networks

from vpkernels._backends.triton.launch import TILINGS, Tiling
from vpkernels._ops import dispatch
from vpkernels._survey import describe_backend

BFLOAT16 = torch.bfloat16


def with_tf32(*args):
    torch.backends.fp32_precision = "tf32"
    return cases.affine(*args)


def graphed(call):
    for _ in range(3):
        call()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = call()

    def replay(inputs=call):  # the graph reads the call's tensors, which must not be freed
        graph.replay()
        return result

    return replay


def in_graphs(build, *args):
    """Without the time spent in Python."""
    calls = build(*args)
    wanted = next(iter(calls)), "ours", "eager"
    return {name: graphed(call) for name, call in calls.items() if name in wanted}


def tile_sweep(rows, width, dtype, tiling, route, candidates):
    calls = cases.affine(rows, width, 0.1, dtype)
    backend, default = dispatch.load("triton"), TILINGS[tiling]

    def run(sizes):
        TILINGS[tiling] = Tiling(default.PRECISION, *sizes)
        backend.solve = lambda problem: backend.routes(problem)[route](problem)
        try:
            return calls["ours, triton"]()
        finally:
            TILINGS[tiling] = default
            del backend.solve

    swept = {f"ours, {sizes}": graphed(partial(run, sizes)) for sizes in candidates}
    return {name: graphed(calls[name]) for name in ("F.linear", "ours")} | swept


def affine(rows, width, rho, dtype, target=None):
    name = f"affine, ρ = {rho}, batch {rows}, {width}², {str(dtype).removeprefix('torch.')}"
    return {name: case(cases.affine, rows, width, rho, dtype, target=target)}


_GEMV = [(n, 1, depth, warps) for n in (2, 4, 8) for depth, warps in ((512, 4), (1024, 8))]
_TILES = [(n, 16, depth, 4) for n in (32, 64, 128) for depth in (32, 64, 128)]
_SHARED = "LSTM", "MLP", "small CNN, batch 256", "with backward", "Gaussian"


def relu_alone():
    calls = cases.activation("relu", size=2**26)
    return {name: calls[name] for name in ("copy", "ours")}


HEADLINES = {
    "headline: affine, batch 1, 8192²": case(cases.affine_alone, 1, 8192, 0.1, target=1.2),
    "headline: affine, batch 8, 8192²": case(cases.affine_alone, 8, 8192, 0.1, target=1.2),
    "headline: affine, batch 4096, 4096²": case(cases.affine_alone, 4096, 4096, 0.1, target=1.5),
    "headline: ReLU, 2²⁶ elements": case(relu_alone, target=1.2),
}
CASES = {
    **affine(1, 8192, 0.1, torch.float32, 1.2),
    **affine(8, 8192, 0.1, torch.float32, 1.2),
    **affine(4096, 8192, 0.1, BFLOAT16, 3.3),
    "ReLU, 2²⁶ elements": case(cases.activation, "relu", size=2**26, target=1.2),
    **affine(1, 8192, 0.1, BFLOAT16, 1.2),
    **affine(8, 8192, 0.1, BFLOAT16, 1.2),
    **affine(64, 4096, 0.1, BFLOAT16),
    **affine(512, 1024, 0.1, torch.float32),
    **affine(4096, 4096, 0.1, torch.float32, 1.5),
    **affine(4096, 8192, 0.0, BFLOAT16, 2.3),
    "affine, batch 4096, 4096², TF32": case(with_tf32, 4096, 4096, 0.1, target=3.3),
    "probit sigmoid, 2²⁶ elements": case(
        cases.activation, "sigmoid", "probit", 2**26, target=1 / 0.85
    ),
    "sigmoid, 2²⁶ elements": case(cases.activation, "sigmoid", size=2**26),
    **{name: Case(build) for name, (build, _) in cases.CASES.items() if name.startswith(_SHARED)},
    "in a graph: affine, batch 1, 1024²": case(in_graphs, cases.affine, 1, 1024, 0.1),
    "in a graph: LSTM step, 256 units": case(in_graphs, cases.lstm_step, 256),
    "in a graph: MLP, batch 1": case(in_graphs, cases.model, networks.deep_mlp, 1),
    "tiles of the GEMV": case(tile_sweep, 1, 8192, BFLOAT16, "one row", "GEMV", _GEMV),
    "tiles of split-K": case(tile_sweep, 16, 4096, BFLOAT16, "narrow", "split-K", _TILES),
}


@torch.no_grad()
def main(name):
    """A candidate that fails or differs is left out of the timings, and fails the case."""
    build, target = (HEADLINES | CASES)[name]
    calls, faults = build(), []
    for other in [n for n in calls if n.startswith(measure.SAME_RESULT) and n != "ours"]:
        try:
            measure.check_equal({"ours": calls["ours"], other: calls[other]})
        except Exception as error:
            faults.append(f"{other}: {error!r}")
            del calls[other]
    race = measure.Race(calls)
    for _ in range(9):
        race.lap()
    where = {"gpu": torch.cuda.get_device_name(), "routes": describe_backend(torch.ones(1).cuda())}
    print(json.dumps({"name": name, **where, **measure.results(race, target)}))
    faults += map(str, getattr(dispatch.loaded.get(dispatch.RACE), "failures", {}).items())
    return "\n".join(faults) or None


if __name__ == "__main__":
    sys.exit(main(sys.argv[1]))
