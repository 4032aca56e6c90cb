"""The time of every `vp.nn` layer on Moments, over that of its torch twin on the mean."""

import argparse
import re
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import tables
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._pytree import tree_leaves

import vpkernels as vp
from vpkernels._bench import cases
from vpkernels._bench.timing import median_seconds, settle_the_allocator

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
# A small input and a large one, by the number of axes that a layer slides along.
SHAPES = {
    0: ((16, 256), (2048, 1024)),
    1: ((2, 16, 128), (32, 64, 1024)),
    2: ((1, 16, 16, 16), (32, 64, 32, 32)),
    3: ((1, 8, 8, 8, 8), (8, 32, 16, 24, 24)),
}
SEQUENCES = (24, 1, 32), (48, 64, 64)  # steps, batch and units
CELLS = (1, 32), (64, 256)


class Row(NamedTuple):
    """`build` takes the input's shape, and gives the layer and its twin."""

    layer: str
    build: Callable
    shapes: tuple
    inputs: Callable | None = None  # from a shape to the arguments of the layer and of its twin


def uncertain(shape):
    return cases.uncertain(*shape, device=DEVICE)


def twins(name, arguments=lambda shape: (), **ours):
    """Both classes take the same arguments, and ours also the keywords."""

    def build(shape):
        given = arguments(shape)
        return getattr(vp.nn, name)(*given, **ours).eval(), getattr(nn, name)(*given).eval()

    return build


def row(name, dims=0, arguments=lambda shape: (), **ours):
    return Row(name, twins(name, arguments, **ours), SHAPES[dims])


def noise(name, dims, twin, argument=0.2):
    """The twin of a noise layer draws one sample."""
    return Row(name, lambda _: (getattr(vp.nn, name)(argument).eval(), twin), SHAPES[dims])


def gaussian(name, twin, dims, arguments):
    def build(shape):
        return getattr(vp.nn, name)(*arguments(shape)).eval(), twin(*arguments(shape))

    return Row(name, build, SHAPES[dims])


def recurrent(name):
    layers = twins(name, lambda shape: (shape[-1], shape[-1], 2), recurrent_dropout=0.2, rho=0)
    return Row(name, layers, SEQUENCES)


def cell(name):
    def inputs(shape):
        x, h, c = (uncertain(shape) for _ in range(3))
        if name == "GRUCell":
            return (x, h), (x.mean, h.mean)
        return (x, (h, c)), (x.mean, (h.mean, c.mean))

    return Row(name, twins(name, lambda shape: (shape[1], shape[1])), CELLS, inputs)


def words(shape):
    return [(torch.randint(1000, shape[:1], device=DEVICE),)] * 2


def embedding(shape):
    return vp.nn.Embedding(1000, shape[1], dropout=0.1).eval(), nn.Embedding(1000, shape[1])


def loss(name, twin, targets):
    def inputs(shape):
        x, y = uncertain(shape), targets(shape).to(DEVICE)
        return (x, y), (x.mean, y)

    def build(shape):
        return partial(getattr(vp.nn, name)(1000), vp.nn.GaussianLinear(1, 1)), twin

    return Row(name, build, SHAPES[0], inputs)


def channels_last(of):
    def inputs(shape):
        x = uncertain(shape).rearrange(lambda t: t.contiguous(memory_format=torch.channels_last))
        return (x,), (x.mean,)

    return of._replace(inputs=inputs)


def _rows():
    def channels(shape):
        return (shape[1],)

    def square(shape):
        return shape[1], shape[1]

    def window(shape):
        return shape[1], shape[1], 3, 1, 1

    activations = """ReLU LeakyReLU ReLU6 Hardtanh Hardsigmoid Hardswish ELU SELU Softplus GELU SiLU
        Sigmoid Tanh"""
    rows = {name: row(name) for name in activations.split()}
    rows["PReLU"] = row("PReLU", 2, channels)
    rows["Activation"] = Row("Activation", lambda _: (vp.nn.Activation(F.mish), F.mish), SHAPES[0])
    for name in ("Softmax", "LogSoftmax"):
        rows[name] = row(name, 0, lambda _: (-1,))
        rows[f"{name}, over channels"] = row(name, 2, lambda _: (1,))
    rows["LayerNorm"] = row("LayerNorm", 0, channels)
    rows["RMSNorm"] = row("RMSNorm", 0, channels)
    rows["GroupNorm"] = row("GroupNorm", 2, lambda shape: (8, shape[1]))
    rows["GroupNorm, channels last"] = channels_last(rows["GroupNorm"])
    for name, arguments in {
        "InstanceNorm": channels,
        "BatchNorm": channels,
        "MaxPool": lambda _: (2,),
        "AdaptiveMaxPool": lambda _: (1,),
        "AvgPool": lambda _: (2,),
        "AdaptiveAvgPool": lambda _: (1,),
        "Conv": window,
        "ConvTranspose": window,
    }.items():
        rows |= {f"{name}{dims}d": row(f"{name}{dims}d", dims, arguments) for dims in (1, 2, 3)}
    rows["MaxPool2d, 3 × 3"] = row("MaxPool2d", 2, lambda _: (3, 2, 1))
    for name in ("MaxPool2d", "AdaptiveMaxPool2d"):
        rows[f"{name}, channels last"] = channels_last(rows[name])
    rows["Upsample, nearest"] = row("Upsample", 2, lambda _: (None, 2))
    rows["Upsample, bilinear"] = row("Upsample", 2, lambda _: (None, 2, "bilinear"))
    rows["Flatten"] = row("Flatten", 2)
    rows["Linear"] = row("Linear", 0, square)
    rows["GaussianLinear"] = gaussian("GaussianLinear", nn.Linear, 0, square)
    rows["GaussianConv2d"] = gaussian("GaussianConv2d", nn.Conv2d, 2, window)
    rows["Embedding"] = Row("Embedding", embedding, SHAPES[0], words)
    for name, dims in {"Dropout": 0, "Dropout1d": 1, "Dropout2d": 2, "Dropout3d": 3}.items():
        rows[name] = noise(name, dims, getattr(nn, name)(0.2))
    rows["AlphaDropout"] = noise("AlphaDropout", 0, nn.AlphaDropout(0.2))
    rows["GaussianDropout"] = noise("GaussianDropout", 0, lambda x: x * torch.randn_like(x))
    rows["GaussianNoise"] = noise("GaussianNoise", 0, lambda x: x + torch.randn_like(x))
    rows |= {name: recurrent(name) for name in ("LSTM", "GRU", "RNN")}
    rows |= {name: cell(name) for name in ("LSTMCell", "GRUCell")}
    rows["RegressionELBO"] = loss("RegressionELBO", F.mse_loss, torch.randn)
    rows["ClassificationELBO"] = loss(
        "ClassificationELBO", F.cross_entropy, lambda shape: torch.randint(shape[1], shape[:1])
    )
    return rows


ROWS = _rows()


def with_backward(layer, arguments):
    """The gradients of every input and parameter, given those of every output."""
    parameters = list(layer.parameters()) if isinstance(layer, nn.Module) else []
    floats = [t for t in tree_leaves(arguments) if t.is_floating_point()]
    leaves = [t.requires_grad_() for t in floats] + parameters

    def outputs():
        return [y for y in tree_leaves(layer(*arguments)) if y.requires_grad]

    upstream = [torch.randn_like(y) for y in outputs()]
    return lambda: torch.autograd.grad(outputs(), leaves, upstream, allow_unused=True)


def calls(name, is_large, has_backward):
    _, build, shapes, inputs = ROWS[name]
    shape = shapes[is_large]
    with torch.device(DEVICE):
        layers = build(shape)
    if inputs is None:
        x = uncertain(shape)
        arguments = (x,), (x.mean,)
    else:
        arguments = inputs(shape)
    found = {}
    for who, layer, given in zip(("ours", "twin"), layers, arguments, strict=True):
        found[who] = with_backward(layer, given) if has_backward else partial(layer, *given)
    return {"twin": found["twin"], "ours": found["ours"]}


def ratios(name, laps):
    """Small and large, and then the same with the backward pass."""
    found = []
    for has_backward in (False, True):
        for is_large in (False, True):
            with torch.set_grad_enabled(has_backward):
                seconds = median_seconds(calls(name, is_large, has_backward), laps)
            found.append(seconds["ours"] / seconds["twin"])
    return found


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="time only the rows that match")
    parser.add_argument("--laps", type=int, default=9)
    args = parser.parse_args()
    torch.manual_seed(0)
    settle_the_allocator()
    names = [name for name in ROWS if re.search(args.pattern, name)]
    print(tables.layers({}))
    for name in names:
        print(tables.layers({name: ratios(name, args.laps)}).splitlines()[-1], flush=True)


if __name__ == "__main__":
    main()
