"""The checks that stand between a caller and the kernels, which trust what they are given."""

from numbers import Real

import torch
from torch import Tensor

from .._compat import has_storage, is_capturing, is_transformed
from .._formulas.affine import Rho, is_autocast
from .._moments import Moments, Pair, check_pair, var_dtype, zero_var
from .._ops.dispatch import is_direct
from .._ops.rho import for_graphs

Value = Tensor | Moments
_FLOATS = (torch.float32, torch.float64, torch.bfloat16, torch.float16)


def unpack(x: Value, name: str = "input") -> tuple[Tensor, Tensor | None]:
    """The mean, and the variance or None for a certain value."""
    mean, var = (x.mean, x.var) if isinstance(x, Moments) else (x, None)
    if not isinstance(mean, Tensor):
        raise TypeError(
            f"{name} must be a tensor or vp.Moments of tensors, got {type(mean).__name__}"
        )
    if type(mean) is not Tensor and hasattr(type(mean), "payload"):
        raise TypeError(
            f"{name} is a converted model's uncertain value, which vp.functional cannot take: use "
            "vp.nn layers or torch's functions in that model"
        )
    if (dtype := mean.dtype) not in _FLOATS:
        raise TypeError(f"{name} must have a floating-point dtype, got {mean.dtype}")
    if mean.layout != torch.strided or mean.is_nested:
        raise TypeError(f"{name} must be a dense tensor, got a sparse or nested one")
    if mean is x:
        return mean, None
    if not isinstance(var, Tensor) or var.layout != torch.strided:
        raise TypeError(f"{name}.var must be a dense tensor, got {type(var).__name__}")
    check_pair(mean, var)
    if var.dtype != var_dtype(dtype):
        if var.dtype != dtype:
            raise TypeError(f"{name}.mean has dtype {mean.dtype} but {name}.var has {var.dtype}")
        var = var.float()
    return mean, var


def pair(x: Value, name: str = "input") -> Pair:
    mean, var = unpack(x, name)
    return mean, zero_var(mean) if var is None else var


def fraction(value: float, name: str) -> float:
    if type(value) is not float and not isinstance(value, Real):
        raise TypeError(f"{name} must be a number, got {type(value).__name__}")
    if not 0 <= value <= 1:
        raise ValueError(f"{name} must be in [0, 1], got {value}")
    return float(value)


def non_negative(value: float, name: str) -> float:
    if not 0 <= value < float("inf"):
        raise ValueError(f"{name} must be finite and at least 0, got {value}")
    return float(value)


def checked_rho(rho: Rho, like: Tensor) -> Rho:
    """A number wherever the value can be read and needs no gradient; otherwise a tensor."""
    if type(rho) is float or not isinstance(rho, Tensor):
        return fraction(rho, "rho")
    if rho.dim() != 0:
        raise ValueError(f"rho must be a number or a 0-d tensor, got shape {tuple(rho.shape)}")
    if rho.is_meta or is_transformed():
        return rho
    if like.is_cuda and (torch.compiler.is_compiling() or (rho.is_cuda and is_capturing(like))):
        # A graph may not read it back, so a bad value can only show as NaN.
        rho = rho.to(like.device, torch.float32, non_blocking=True)
        return torch.where((rho >= 0) & (rho <= 1), rho, torch.nan)
    if is_direct(rho):
        value = fraction(rho.item(), "rho")
        return for_graphs(rho, value, like) if like.is_cuda and rho.is_cpu else value
    if not torch.compiler.is_compiling() and is_direct(rho.detach()):
        fraction(rho.item(), "rho")
    return rho


def check_like(
    tensor: Tensor, name: str, shape: tuple[int, ...] | None, like: Tensor, dtype: torch.dtype
) -> None:
    """A parameter has the given shape and dtype, on the input's device."""
    if not isinstance(tensor, Tensor) or tensor.layout != torch.strided:
        raise TypeError(f"{name} must be a dense tensor, got {type(tensor).__name__}")
    if shape is not None and tensor.shape != shape:
        raise ValueError(f"{name} must have shape {tuple(shape)}, got {tuple(tensor.shape)}")
    if not (tensor.is_cpu and like.is_cpu) and tensor.device != like.device:
        raise ValueError(f"input is on {like.device} but {name} is on {tensor.device}")
    if tensor.dtype != dtype:
        raise TypeError(f"input has dtype {like.dtype} but {name} has {tensor.dtype}")
    # The CPU's kernels check this themselves, and faster.
    if not (tensor.is_cpu or torch.compiler.is_compiling()) and _has_lost_its_storage(tensor):
        raise ValueError(f"{name}, of shape {tuple(tensor.shape)}, has no storage")


def _has_lost_its_storage(tensor: Tensor) -> bool:
    """Sharding frameworks free a parameter's storage and keep its shape."""
    is_empty = has_storage(tensor) and tensor.untyped_storage().nbytes() == 0
    return is_empty and tensor.numel() > 0


def autocast(like: Tensor, *tensors: Tensor | None) -> list:
    """The tensors as torch's own matrix products would cast them under autocast."""
    if not is_autocast(like):
        return list(tensors)
    dtype = torch.get_autocast_dtype(like.device.type)
    castable = (torch.float32, torch.bfloat16, torch.float16)
    return [t.to(dtype) if isinstance(t, Tensor) and t.dtype in castable else t for t in tensors]


def autocast_widens(like: Tensor) -> bool:
    """A GPU's autocast runs exp, powers, softmax, softplus and the norms in float32. A CPU's does
    not."""
    return like.dtype is not var_dtype(like.dtype) and not like.is_cpu and is_autocast(like)


def widened_pair(x: Value) -> Pair:
    """The input of one of those functions, as autocast would cast it."""
    mean, var = pair(x)
    return mean.float() if autocast_widens(mean) else mean, var
