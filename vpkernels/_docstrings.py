"""Completes the docstrings of `vp.nn` and `vp.functional`, whose hundred names share a few
arguments and shapes. Each is worded once here, so that they cannot drift apart."""

import inspect
import re
import textwrap
from collections.abc import Mapping
from typing import Any

import torch

_OURS = {
    "x": "A tensor, which is certain, or Moments.",
    "a": "A tensor or Moments.",
    "b": "A tensor or Moments.",
    "rho": "The allowance for correlation, in [0, 1]: 0 takes the inputs as independent. "
    "A layer's default is None, which refuses inputs that share their noise until it is fitted.",
    "approx": '"exact", "probit" or a `Probit` (sigmoid and tanh only), "taylor" or "cubature".',
    "dropout": "The share of the input that is dropped first.",
    "activation": '"relu", "sigmoid" or "tanh", applied last.',
    "weight_var": "The variances of independent Gaussian weights, in the weight's shape.",
    "bias_var": "The same for the bias.",
    "input_dropout": "The share of the input that is dropped.",
    "recurrent_dropout": "The share of h that is dropped on its way to the gates.",
    "tied": "Whether the gates share their masks, which last a whole sequence, in training.",
    "h_samples": "Propagate each step from this many random draws of h, at that multiple of the "
    "cost. It helps where h is far from certain.",
    "alpha": "The variance of the factor.",
    "sigma": "The std of the noise.",
    "f": "The function, of plain tensors.",
    "order": "The number of points, from 2 to 100.",
    "prior_mean": "The mean of every weight's Gaussian prior.",
    "prior_var": "The variance of that prior.",
    "init_var": "Every weight's variance before training.",
    "dataset_size": "The number of training examples, which the KL term is shared among.",
    "noise_var": "The observations' variance before training.",
    "state": "The pair (h, c), each a tensor or Moments, or None for zeros.",
    "h": "A tensor or Moments, or None for zeros.",
    "w_ih": "The input's weights, of (gates · hidden, inputs).",
    "w_hh": "The state's weights, of (gates · hidden, hidden).",
    "b_ih": "Their bias, or None.",
    "b_hh": "Their bias, or None.",
    "mean": "The mean of x.",
    "covariance": "The covariance of x.",
}
# By the first pattern that a name matches, in lower case and without underscores.
_SHAPES = {
    "elbo": "`loss(model, output, target)` gives one number from an output of (rows, *).",
    "linear": "(*, in_features) to (*, out_features).",
    "conv": "(batch, in_channels, *size) to (batch, out_channels, *size′); the batch is optional.",
    "pool|upsample|interpolate": "(batch, channels, *size) to (batch, channels, *size′).",
    "cell": "x of (batch, inputs) and states of (batch, hidden) to the next states.",
    "^(lstm|gru|rnn)$": "(steps, batch, inputs), its `batch_first` form or a packed sequence, to "
    "the outputs of (steps, batch, directions · hidden) and the last states, as in torch.",
    "embedding": "Indices of (*) to (*, embedding_dim).",
    "cubature": "(*, D) and (*, D, D) to (*, K) and (*, K, K).",
    "^(add|matmul|sum|mean|flatten)$|pack": "Those of torch's function, for the mean and variance.",
    "": "The result has the input's shape.",
}
_LAYER = "`torch.nn.{}`, which also takes Moments and then returns Moments."
_NOISE = "`torch.nn.{}` in `train()`. In `eval()` it returns Moments, with the noise as variance."
_RECURRENT = "input_size hidden_size num_layers bias batch_first dropout bidirectional"


def _parameters(target: Any) -> list[str]:
    found = inspect.signature(target).parameters.values()
    return [p.name for p in found if p.name != "self" and "VAR" not in p.kind.name]


def _completed(target: Any, name: str, summary: str, ours: list[str], torchs: list[str]) -> str:
    lines = [f"{argument}: {_OURS[argument]}" for argument in ours]
    lines += [f"{', '.join(torchs)}: As in torch."] * bool(torchs)
    plain = name.lower().replace("_", "")
    shape = next(text for pattern, text in _SHAPES.items() if re.search(pattern, plain))
    own = inspect.cleandoc(target.__doc__ or summary)
    sections = {"Args": lines, "Shape": [shape]}
    blocks = [
        f"{title}:\n" + textwrap.indent("\n".join(text), "    ")
        for title, text in sections.items()
        if text
    ]
    return "\n\n".join([own, *blocks])


def document_layers(namespace: Mapping[str, Any]) -> None:
    for name in namespace["__all__"]:
        layer = namespace[name]
        inits = [(base.__module__, vars(base).get("__init__")) for base in layer.__mro__[:-2]]
        ours = [
            p for module, init in inits if init and "vpkernels" in module for p in _parameters(init)
        ]
        torchs = next((_parameters(i) for m, i in inits if i and m.startswith("torch")), [])
        if hasattr(layer, "_twin"):
            torchs = [
                *_RECURRENT.split(),
                *{"LSTM": ["proj_size"], "RNN": ["nonlinearity"]}.get(name, []),
            ]
        summary = (_NOISE if "Dropout" in name else _LAYER).format(name)
        layer.__doc__ = _completed(layer, name, summary, ours, torchs)


def document_functions(namespace: Mapping[str, Any]) -> None:
    for function, name in {namespace[name]: name for name in namespace["__all__"][::-1]}.items():
        twin = getattr(torch.nn.functional, name, None) or getattr(torch, name, None)
        given = _parameters(function)
        ours = [p for p in given if p in _OURS and not (twin and p == "alpha")]
        summary = f"The mean and variance of torch's `{name}`."
        function.__doc__ = _completed(
            function, name, summary, ours, [p for p in given if p not in ours]
        )
