"""Options and other records as tensors of a state dict (docs/api.md, "Stored formats")."""

import dataclasses
import json
import re
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from ..._options import Probit
from ..._rules import Options
from ..weight_var import checked_weight_var

_RATE = re.compile(r"^(p|alpha|sigma)$|drop")  # part of format 2; it finds no noise


def as_tensor(value: Any) -> Tensor:
    """JSON as bytes, since safetensors and `weights_only` take nothing but tensors."""
    return torch.tensor(list(json.dumps(value).encode()), dtype=torch.uint8, device="cpu")


def from_tensor(tensor: Tensor) -> Any:
    try:
        return json.loads(bytes(tensor.to(torch.uint8).tolist()))
    except ValueError as cause:
        raise ValueError(f"a record in it is damaged ({cause})") from cause


def traits_of(net: nn.Module) -> dict[str, Any]:
    """What a calibration is fitted to, short of the weights' values: shapes and noise rates."""
    traits: dict[str, Any] = {
        name: list(p.shape) for name, p in net.named_parameters() if not nn.parameter.is_lazy(p)
    }
    for path, module in net.named_modules():
        numbers = {k: v for k, v in vars(module).items() if type(v) in (int, float)}
        traits |= {f"{path}:{name}": rate for name, rate in numbers.items() if _RATE.search(name)}
    return traits


def saved_options(options: Options) -> dict[str, Tensor]:
    plain = {field.name: getattr(options, field.name) for field in dataclasses.fields(options)}
    plain["approx"] = options.approx.c if isinstance(options.approx, Probit) else options.approx
    plain["outputs"], plain["weight_var"] = options.outputs is not None, list(options.weight_var)
    variances = {f"weight_var.{name}": var.clone() for name, var in options.weight_var.items()}
    return {"options": as_tensor(plain), **variances}


def loaded_options(saved: Mapping[str, Tensor], present: Options, net: nn.Module) -> Options:
    """An `outputs` function cannot be stored, so the present one stays."""
    plain = from_tensor(saved["options"])
    if lost := [name for name in plain["weight_var"] if f"weight_var.{name}" not in saved]:
        raise ValueError(f"the state lacks weight_var.{lost[0]}")
    variances = {name: saved[f"weight_var.{name}"] for name in plain["weight_var"]}
    plain["outputs"] = present.outputs
    plain["weight_var"] = checked_weight_var(net, variances)
    plain["approx"] = (
        plain["approx"] if isinstance(plain["approx"], str) else Probit(plain["approx"])
    )
    plain["noise"] = None if plain["noise"] is None else tuple(plain["noise"])
    return Options(**plain)


def had_outputs(saved: Mapping[str, Tensor]) -> bool:
    return "options" in saved and from_tensor(saved["options"])["outputs"]
