"""The benchmarks. Each maps names to calls, the first being the floor that divides all times.

Names that start with "ours", "eager" or "compiled" compute the same moments, which is checked.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from experiments import networks

import vpkernels as vp
from vpkernels import functional as vf
from vpkernels._bench import cases, rivals
from vpkernels._bench.cases import forced

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


class Case(NamedTuple):
    build: Callable[[], dict[str, Callable]]
    target: float | None = None  # the most that "ours" should take, in floors


def ours(call):
    """On a GPU each of its backends is timed too; "ours" is the winner of the race."""
    names = [name for name in vp.available_backends() if name in ("triton", "cuda")]
    return {"ours": call, **{f"ours, {name}": forced(name, call) for name in names}}


def same_formulas(function, *args):
    compiled = torch.compile(function, fullgraph=True, dynamic=False)
    return {
        "eager": partial(forced("reference", function), *args),
        "compiled": partial(forced("reference", compiled), *args),
    }


uncertain, weights = partial(cases.uncertain, device=DEVICE), partial(cases.weights, device=DEVICE)


def sampling(work):
    return {"100 samples": partial(work.sampled, 100)}


def torch_products(x, weight):
    """Each product of this shape that torch has, named by whether it counts for G or only for H."""
    half = x.bfloat16(), weight.bfloat16()
    calls = {"G: F.linear": partial(F.linear, x, weight)}
    if x.is_cpu:
        one_dnn = torch.ops.mkldnn._linear_pointwise
        calls["G: oneDNN"] = partial(one_dnn, x, weight, None, "none", [], "")
    if x.is_cuda or torch.ops.mkldnn._is_mkldnn_bf16_supported():
        calls["H: bfloat16"] = partial(F.linear, *half)
    return calls


def affine_and_products(batch, width, rho):
    calls = affine(batch, width, rho)
    products = torch_products(*calls["F.linear"].args)
    return calls | products


def affine_alone(batch, width, rho):
    """Without the rivals that take long to compile."""
    calls = affine(batch, width, rho)
    return {name: calls[name] for name in ("F.linear", "ours", "eager")}


def affine(batch, width, rho, dtype=torch.float32):
    work = cases.linear(batch, width, rho, DEVICE, dtype)
    plain, weight = work.formulas.args, work.twin.args[1]
    cached = *plain, weight.square(), weight.abs()
    compiled = torch.compile(rivals.affine, fullgraph=True, dynamic=False)
    return {
        "F.linear": work.twin,
        **ours(work.ours),
        "eager": work.formulas,
        "eager, cached": partial(rivals.affine, *cached),
        "compiled": partial(compiled, *plain),
        "compiled, cached": partial(compiled, *cached),
    }


def gaussian_affine(batch, width):
    x, weight = uncertain(batch, width), weights(width)
    layer = partial(vf.linear, weight=weight, rho=0.1, weight_var=weights(width).square())
    return {
        "F.linear": partial(F.linear, x.mean, weight),
        "ours": partial(layer, x),
        **same_formulas(layer, x),
    }


def activation(name, approx="exact", size=2**20):
    call = cases.activation(name, size, DEVICE, approx).ours
    (x,), function = call.args, partial(call.func, **call.keywords)
    return {"copy": partial(x.rearrange, torch.clone), **ours(call), **same_formulas(function, x)}


def training_step(batch, width):
    leaves = [t.requires_grad_() for t in (*uncertain(batch, width), weights(width))]
    upstream, (x, _, weight) = tuple(uncertain(batch, width)), leaves

    def layer(mean, var, weight):
        return tuple(vf.linear(vp.Moments(mean, var), weight, rho=0.1, activation="relu"))

    def with_backward(forward):
        return torch.enable_grad()(lambda: torch.autograd.grad(forward(), leaves, upstream))

    def nine_products():
        for _ in range(3):
            x @ weight.T, upstream[0] @ weight, upstream[0].T @ x

    forwards = {"ours": partial(layer, *leaves), **same_formulas(layer, *leaves)}
    return {
        "nine products": nine_products,
        **{name: with_backward(f) for name, f in forwards.items()},
    }


def lstm(steps, batch, width, with_baselines=True):
    work = cases.lstm(steps, batch, width, DEVICE, input_dropout=0.35, recurrent_dropout=0.2)
    calls = {"nn.LSTM": work.twin, **ours(work.ours)}
    return calls | ({"eager": work.formulas} | sampling(work) if with_baselines else {})


def lstm_step(width):
    plain, x = torch.nn.LSTMCell(width, width, device=DEVICE), torch.randn(1, width, device=DEVICE)
    cell = vp.nn.LSTMCell(
        width, width, input_dropout=0.2, recurrent_dropout=0.2, rho=0, device=DEVICE
    ).eval()
    state = cell(x)

    def step(x, state):
        return cell(x, state)[0]

    return {
        "nn.LSTMCell": partial(plain, x, plain(x)),
        **ours(partial(step, x, state)),
        **same_formulas(step, x, state),
    }


def model(make, batch, with_baselines=True):
    work = cases.model(make().to(DEVICE).eval(), torch.rand(batch, 1, 28, 28, device=DEVICE))
    calls = {"forward pass": work.twin, "ours": work.ours}
    if with_baselines:
        calls |= same_formulas(work.ours.func, *work.ours.args) | sampling(work)
    return calls


def case(function, *args, target=None, **kwargs):
    return Case(partial(function, *args, **kwargs), target)


CASES = {
    "affine, ρ > 0, batch 1, 256²": case(affine, 1, 256, 0.1),
    "affine, ρ > 0, batch 1, 4096²": case(affine, 1, 4096, 0.1, target=1.3),
    "affine, ρ > 0, batch 16, 2048²": case(affine, 16, 2048, 0.1, target=1.5),
    **{
        f"affine, ρ {sign} 0, batch {rows}, 1024²": case(affine_and_products, rows, 1024, rho)
        for sign, rho in ((">", 0.1), ("=", 0.0))
        for rows in (96, 128, 192, 512, 2048)
    },
    "Gaussian weights, batch 1, 4096²": case(gaussian_affine, 1, 4096, target=2.6),
    "ReLU, 2²⁰ elements": case(activation, "relu", target=2),
    "sigmoid, 2²⁰ elements": case(activation, "sigmoid"),
    "tanh, 2²⁰ elements": case(activation, "tanh"),
    "with backward, batch 1, 1024²": case(training_step, 1, 1024),
    "with backward, batch 128, 1024²": case(training_step, 128, 1024, target=1.15),
    "with backward, batch 512, 1024²": case(training_step, 512, 1024),
    "LSTM 2 × 650, 35 steps, batch 20": case(lstm, 35, 20, 650, target=1.8),
    "LSTM 2 × 650, 350 steps, batch 20": case(lstm, 350, 20, 650, with_baselines=False),
    "LSTM step, 256 units, batch 1": case(lstm_step, 256, target=1.5),
    "MLP, batch 1": case(model, networks.deep_mlp, 1, target=3),
    "MLP, batch 512": case(model, networks.deep_mlp, 512),
    "small CNN, batch 256": case(model, networks.small_cnn, 256, target=3),
    "small CNN, batch 2560": case(model, networks.small_cnn, 2560, with_baselines=False),
    "paper's CNN, batch 256": case(model, networks.paper_cnn, 256, target=1.15),
}
