"""The Python time of one linear call on the GPU path, without a GPU: launches do nothing."""

import timeit
from functools import partial

import torch

import vpkernels as vp
from vpkernels._backends.race import RacingBackend
from vpkernels._backends.triton.launch import TritonBackend
from vpkernels._ops import dispatch

triton = TritonBackend()
racing = dispatch.loaded["cpu"] = RacingBackend({"triton": triton})
racing._race = lambda problem: vp._backends.race.Winner("", *triton.routes(problem).values(), {})
triton.launch = lambda *arguments: None
triton.routes = lambda problem, routes=triton.routes: dict([next(iter(routes(problem).items()))])

x, layer = vp.Moments(torch.ones(1, 64), torch.ones(1, 64)), vp.nn.Linear(64, 64, rho=0.1).eval()
calls = {
    "vp.functional.linear": partial(vp.functional.linear, x, layer.weight, layer.bias, rho=0.1),
    "vp.nn.Linear": partial(layer, x),
}
with torch.no_grad():
    for name, call in calls.items():
        print(f"{name}: {min(timeit.repeat(call, number=200, repeat=400)) / 200 * 1e6:.1f} µs")
