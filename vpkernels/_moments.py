"""The mean and variance of an uncertain tensor."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NoReturn

import torch
from torch import Tensor

Pair = tuple[Tensor, Tensor]

_MOVES = {
    "reshape",
    "flatten",
    "unflatten",
    "transpose",
    "permute",
    "movedim",
    "squeeze",
    "unsqueeze",
}
_HALVES = (torch.float16, torch.bfloat16)
# For each name under which torch passes on an operator: our method if Moments is its first
# argument, and if it is its second.
_OPERATORS = {
    **dict.fromkeys(("add", "__add__", "__radd__"), ("__add__", "__add__")),
    **dict.fromkeys(("mul", "__mul__", "__rmul__"), ("__mul__", "__mul__")),
    **dict.fromkeys(("sub", "__sub__"), ("__sub__", "__rsub__")),
    "__rsub__": ("__rsub__", "__sub__"),
    **dict.fromkeys(("div", "truediv"), ("__truediv__", "__rtruediv__")),
    "__rdiv__": ("__rtruediv__", "__truediv__"),
}


def var_dtype(dtype: torch.dtype) -> torch.dtype:
    """A variance overflows float16 from std 256 and underflows it near std 2e-4."""
    return torch.float32 if dtype in _HALVES else dtype


def widen(x: Tensor) -> Tensor:
    return x.float() if x.dtype in _HALVES else x


def zero_var(mean: Tensor) -> Tensor:
    return torch.zeros_like(mean, dtype=var_dtype(mean.dtype))


def root(var: Tensor) -> Tensor:
    """√v, with derivative 0 at v = 0."""
    if torch.onnx.is_in_onnx_export():
        return var.sqrt()
    certain = var == 0
    return torch.where(certain, 0.0, torch.where(certain, 1.0, var).sqrt())


def product(a: Pair, b: Pair) -> Pair:
    """The moments of the product of two independent values."""
    return a[0] * b[0], a[1] * (b[1] + widen(b[0]).square()) + b[1] * widen(a[0]).square()


def check_pair(mean: Tensor, var: Tensor) -> None:
    if mean.shape != var.shape:
        raise ValueError(f"mean has shape {tuple(mean.shape)} but var has {tuple(var.shape)}")
    if not (mean.is_cpu and var.is_cpu) and mean.device != var.device:
        raise ValueError(f"mean is on {mean.device} but var is on {var.device}")


def _move(name: str) -> Callable[..., "Moments"]:
    """A method of Moments that calls the tensors' method of this name."""

    def move(self: "Moments", *args: Any, **kwargs: Any) -> "Moments":
        return self.rearrange(lambda t: getattr(t, name)(*args, **kwargs))

    move.__doc__ = f"`Tensor.{name}` of the mean and of the variance."
    return move


@dataclass(frozen=True, eq=False)
class Moments:
    """A `mean` and a `var` of one shape. It unpacks as the two, but is not a tuple.

    `+`, `-` and `*` take their operands as independent, unless both are the same object.
    A plain tensor or number is a certain value.

    It is indexed and reshaped as a tensor is, as in `out[:, -1]` or `out.flatten(1)`. A bare
    `out[0]` or `out[1]` raises, since it could mean a field. `.rearrange(f)` applies any other
    function that only moves data. It also has `.std`, `.shape` and `.to_distribution()`.
    """

    mean: Tensor
    var: Tensor

    def __post_init__(self) -> None:
        # pytree also builds Moments around placeholders, such as vmap's in_dims.
        if isinstance(self.mean, Tensor) and isinstance(self.var, Tensor):
            check_pair(self.mean, self.var)

    def __iter__(self) -> Iterator[Tensor]:
        return iter((self.mean, self.var))

    def __getitem__(self, index: Any) -> "Moments":
        if type(index) is int and index in (0, 1):
            raise TypeError(
                f"Moments[{index}] could mean a field or a row. Write "
                f".{('mean', 'var')[index]} for the field, or [{index}, ...] for the row"
            )
        return Moments(self.mean[index], self.var[index])

    def __getattr__(self, name: str) -> NoReturn:
        advice = ""
        if not name.startswith("_") and hasattr(Tensor, name):
            advice = (
                ", which is a tensor's. Use vp.functional or a vp.nn layer for arithmetic, "
                ".rearrange(function) to move data, or .mean for the prediction alone"
            )
        raise AttributeError(f"Moments has no attribute {name!r}{advice}")

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[dim]

    def dim(self) -> int:
        return self.mean.dim()

    @property
    def ndim(self) -> int:
        return self.mean.dim()

    @property
    def dtype(self) -> torch.dtype:
        return self.mean.dtype

    @property
    def device(self) -> torch.device:
        return self.mean.device

    reshape, flatten, unflatten = _move("reshape"), _move("flatten"), _move("unflatten")
    transpose, permute, movedim = _move("transpose"), _move("permute"), _move("movedim")
    squeeze, unsqueeze, contiguous = _move("squeeze"), _move("unsqueeze"), _move("contiguous")
    view = reshape  # the two tensors need not have the strides that training's one has

    @property
    def std(self) -> Tensor:
        return root(self.var)

    @property
    def shape(self) -> torch.Size:
        return self.mean.shape

    def to_distribution(self) -> torch.distributions.Normal:
        """Independent normals. A certain element gets the smallest std that torch can square."""
        floor = torch.finfo(self.var.dtype).tiny
        return torch.distributions.Normal(widen(self.mean), self.var.clamp_min(floor).sqrt())

    def rearrange(self, move: Callable[[Tensor], Tensor]) -> "Moments":
        """Apply to both tensors a function that only moves data: indexing, reshaping, `.cpu()`."""
        return Moments(move(self.mean), move(self.var))

    def __neg__(self) -> "Moments":
        return Moments(-self.mean, self.var)

    def __add__(self, other: "Moments | Tensor | float") -> "Moments":
        if other is self:
            return self * 2
        if isinstance(other, Moments):
            return Moments(self.mean + other.mean, widen(self.var) + other.var)
        return self._shifted(self.mean + other)

    def _shifted(self, mean: Tensor) -> "Moments":
        return Moments(mean, self.var.to(var_dtype(mean.dtype)).expand_as(mean))

    def __sub__(self, other: "Moments | Tensor | float") -> "Moments":
        if isinstance(other, Moments):
            return self * 0 if other is self else self.__add__(-other)
        return self._shifted(self.mean - other)  # negating would wrap an unsigned tensor around

    def __rsub__(self, other: "Tensor | float") -> "Moments":
        return self.__neg__().__add__(other)

    def __mul__(self, other: "Moments | Tensor | float") -> "Moments":
        var = widen(self.var)
        if other is self:
            square = widen(self.mean).square()
            return Moments((square + var).to(self.mean.dtype), 2 * var * (var + 2 * square))
        if isinstance(other, Moments):
            return Moments(*product((self.mean, var), (other.mean, widen(other.var))))
        return Moments(self.mean * other, var * other * other)

    def __truediv__(self, other: "Tensor | float") -> "Moments":
        if isinstance(other, Moments):
            return other.__rtruediv__(self)
        return Moments(self.mean / other, widen(self.var) / other / other)

    def __rtruediv__(self, other: object) -> NoReturn:
        raise TypeError("cannot divide by Moments: the reciprocal of a Gaussian has no variance")

    __radd__ = __add__
    __rmul__ = __mul__

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        """Takes `torch.flatten` and its kind, and the arithmetic that torch.compile sends here."""
        name = getattr(func, "__name__", "")
        if name in _MOVES and args and isinstance(args[0], Moments):
            return getattr(args[0], name)(*args[1:], **(kwargs or {}))
        if name not in _OPERATORS or kwargs or len(args) != 2:
            raise TypeError(
                f"torch's {name} cannot take Moments: use vp.nn or vp.functional, run the model "
                "through vp.convert, or pass .mean"
            )
        direct, reflected = _OPERATORS[name]
        a, b = args
        return getattr(a, direct)(b) if isinstance(a, Moments) else getattr(b, reflected)(a)


def cast(x: Moments, mean: Tensor) -> Moments:
    """x, given its mean on another device or in another dtype."""
    return Moments(mean, x.var.to(mean.device, var_dtype(mean.dtype)))


def from_op(pair: Pair) -> Moments:
    """An op's result needs no check, and skipping it saves a twentieth of a small call."""
    if torch.compiler.is_compiling():
        return Moments(*pair)
    result = object.__new__(Moments)
    result.__dict__["mean"], result.__dict__["var"] = pair
    return result


torch.export.register_dataclass(Moments, serialized_type_name="vpkernels.Moments")
torch.serialization.add_safe_globals([Moments])
