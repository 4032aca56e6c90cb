"""The timings of bench/gpu.py. For each case that is named, this prints a line of JSON."""

import argparse
import json
import sys
import traceback
from functools import partial

import cases
import layers
import measure
import torch
from cases import Case, case
from experiments import networks

import vpkernels as vp
from vpkernels._backends.triton.launch import TILINGS, Tiling
from vpkernels._bench.rivals import mc_done_well
from vpkernels._bench.timing import Race
from vpkernels._ops import dispatch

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
    wanted = next(iter(calls)), "ours", "eager", "sampling", "done well"
    return {name: graphed(call) for name, call in calls.items() if name in wanted}


def encoder():
    """The shape of BERT-base."""
    layer = torch.nn.TransformerEncoderLayer(768, 12, 3072, 0.1, "gelu", batch_first=True)
    return torch.nn.TransformerEncoder(layer, 12, enable_nested_tensor=False)


def whole_model(make, *shape):
    net, x = make().to(cases.DEVICE).eval(), torch.rand(shape, device=cases.DEVICE)
    forward = vp.convert(net, method="forward", check=False)
    if make is encoder:  # attention needs a calibration, and a poor one costs as much as a good one
        vp.calibrate(forward, [x[:2, :8]], per="channel", samples=4, seconds=1e-3, progress=False)
    done_well = mc_done_well(net)
    models = {
        "forward pass": net,
        "ours": forward,
        "sampling": vp.convert(net, method="sampling", samples=30, check=False),
        "done well": lambda x: done_well(x, 30),
    }
    return {name: partial(model, x) for name, model in models.items()}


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
_SHARED = "LSTM", "with backward", "Gaussian"
_MODELS = {
    "MLP, batch 1": (networks.deep_mlp, 1, 784),
    "MLP, batch 4096": (networks.deep_mlp, 4096, 784),
    "small CNN, batch 2560": (networks.small_cnn, 2560, 1, 28, 28),
    "U-Net, batch 8, 256²": (networks.UNet, 8, 1, 256, 256),
    "12-layer encoder, batch 8, 128 tokens": (encoder, 8, 128, 768),
}


def layer(name, has_backward):
    mode = torch.enable_grad() if has_backward else torch.no_grad()
    return {who: mode(call) for who, call in mode(layers.calls)(name, True, has_backward).items()}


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
    **{
        f"layer: {name}{', with backward' * has_backward}": case(layer, name, has_backward)
        for name in ("ReLU6", "Hardswish", "ELU", "Softmax", "LayerNorm", "GroupNorm", "MaxPool2d")
        for has_backward in (False, True)
    },
    **{name: Case(build) for name, (build, _) in cases.CASES.items() if name.startswith(_SHARED)},
    "in a graph: affine, batch 1, 1024²": case(in_graphs, cases.affine, 1, 1024, 0.1),
    "in a graph: LSTM step, 256 units": case(in_graphs, cases.lstm_step, 256),
    **{name: case(whole_model, *args) for name, args in _MODELS.items()},
    **{f"in a graph: {name}": case(in_graphs, whole_model, *a) for name, a in _MODELS.items()},
    "tiles of the GEMV": case(tile_sweep, 1, 8192, BFLOAT16, "one row", "GEMV", _GEMV),
    "tiles of split-K": case(tile_sweep, 16, 4096, BFLOAT16, "narrow", "split-K", _TILES),
}


def compile_case(name):
    for call in CASES[name].build().values():
        call()
    print(f"{name}: compiled")
    return []


def time_case(name):
    """Prints the timings, and returns the faults. A candidate that fails or differs is left out."""
    build, target = (HEADLINES | CASES)[name]
    calls, faults = build(), []
    for other in [n for n in calls if n.startswith(measure.SAME_RESULT) and n != "ours"]:
        try:
            measure.check_equal({"ours": calls["ours"], other: calls[other]})
        except Exception as error:
            faults.append(f"{name}, {other}: {error!r}")
            del calls[other]
    race = Race(calls)
    for _ in range(9):
        race.lap()
    racer = dispatch.loaded.get(dispatch.RACE)
    choices = getattr(racer, "choices", {})
    where = {
        "gpu": torch.cuda.get_device_name(),
        "torch": torch.__version__,
        "routes": {f"{key[0].__name__} {key[-1]}": c.seconds for key, c in choices.items()},
    }
    print(json.dumps({"name": name, **where, **measure.results(race, target)}), flush=True)
    choices.clear()
    return faults + list(map(str, getattr(racer, "failures", {}).items()))


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="+", choices=HEADLINES | CASES, metavar="name")
    parser.add_argument("--compile", action="store_true", help="only fill the compilers' caches")
    args, faults = parser.parse_args(), []
    for name in args.names:
        try:
            faults += (compile_case if args.compile else time_case)(name)
        except Exception:  # the other cases are still worth their timings
            faults.append(f"{name}: {traceback.format_exc()}")
        torch.backends.fp32_precision = "none"
        torch.compiler.reset()
    return "\n".join(faults) or None


if __name__ == "__main__":
    sys.exit(main())
