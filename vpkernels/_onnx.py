"""`vp.to_onnx`: an ONNX export whose outputs have names."""

import os
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from ._compat import pytree
from ._convert import as_call


def _name(path: tuple) -> str:
    """Keys, fields and positions, joined as in `logits_mean`."""
    return "_".join(str(step).strip(".[]'") for step in path) or "output"


def to_onnx(
    model: nn.Module,
    args: Any,
    path: str | os.PathLike,
    kwargs: Mapping[str, Any] | None = None,
    **options: Any,
) -> Any:
    """`torch.onnx.export`, with outputs named as in the result: `mean` and `var`, or `logits_mean`.

    It first calls the model once, which a converted model needs before any export.

    Args:
        model: Any model with moments, or a conformal predictor.
        args: One input, or a tuple of the model's arguments.
        path: The file to write.
        kwargs: The model's keyword arguments.
        **options: Those of `torch.onnx.export`, such as `dynamic_shapes`.
    """
    positional, named = as_call(args, kwargs)
    with torch.no_grad():
        results = pytree.tree_leaves_with_path(model(*positional, **named))
    names = [_name(place) for place, result in results if isinstance(result, Tensor)]
    options = {"output_names": names, **options}
    return torch.onnx.export(model, positional, path, kwargs=named, **options)
