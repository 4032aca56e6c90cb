"""The mean and variance of an uncertain tensor."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NoReturn

import torch
from torch import Tensor

from ._compat import is_surely

Pair = tuple[Tensor, Tensor]

_HALVES = (torch.float16, torch.bfloat16)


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


class _Source:
    """Stands for some noise, so that two values which both come from it can be told."""


@dataclass(frozen=True, eq=False)
class Moments:
    """A `mean` and a `var` of one shape. It unpacks as the two, but is not a tuple.

    `+`, `-` and `*` take their operands as independent, unless both are the same object.
    A plain tensor or number is a certain value.

    It takes torch's functions and tensor methods for moving data, joining, splitting, activations,
    casts and detaching, as in `torch.cat([a, b], 1).relu().cpu()`. A bare `out[0]` or `out[1]`
    raises, since it could mean a field. `.rearrange(f)` applies any other function that only moves
    data. It also has `.std`, `.shape` and `.to_distribution()`.
    """

    mean: Tensor
    var: Tensor
    # Where its independent values come from, or None if they share their noise. It is no field.
    _sources = ()  # type: tuple[_Source, ...] | None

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
        return spread(Moments(self.mean[index], self.var[index]), self)

    def __getstate__(self) -> dict[str, Any]:
        mark = {"_sources": None} if self._sources is None else {}
        return {"mean": self.mean, "var": self.var, **mark}

    def __getattr__(self, name: str) -> Any:
        """functional/_torch_calls.py adds the methods that work, and `__torch_function__`."""
        is_a_tensors = not name.startswith("_") and hasattr(Tensor, name)
        advice = f", which is a tensor's. {advice_on(name)}" if is_a_tensors else ""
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
        return spread(Moments(move(self.mean), move(self.var)), self)

    def __neg__(self) -> "Moments":
        return derived(Moments(-self.mean, self.var), self)

    def __add__(self, other: "Moments | Tensor | float") -> "Moments":
        if other is self:
            return self * 2
        if isinstance(other, Moments):
            return spread(Moments(self.mean + other.mean, widen(self.var) + other.var), self, other)
        return self._shifted(self.mean + other)

    def _shifted(self, mean: Tensor) -> "Moments":
        return spread(Moments(mean, self.var.to(var_dtype(mean.dtype)).expand_as(mean)), self)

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
            mean = (square + var).to(self.mean.dtype)
            return derived(Moments(mean, 2 * var * (var + 2 * square)), self)
        if isinstance(other, Moments):
            both = product((self.mean, var), (other.mean, widen(other.var)))
            return spread(Moments(*both), self, other)
        return spread(Moments(self.mean * other, var * other * other), self)

    def __truediv__(self, other: "Tensor | float") -> "Moments":
        if isinstance(other, Moments):
            return other.__rtruediv__(self)
        return spread(Moments(self.mean / other, widen(self.var) / other / other), self)

    def __rtruediv__(self, other: object) -> NoReturn:
        raise TypeError("cannot divide by Moments: the reciprocal of a Gaussian has no variance")

    __radd__ = __add__
    __rmul__ = __mul__


def advice_on(name: str) -> str:
    """What to do in place of a function or method of torch that Moments cannot take."""
    if name.endswith("_") and not name.endswith("__"):
        return f"Moments never change in place: use the result of {name[:-1]}"
    return (
        "Use vp.functional.activation(x, function) for an elementwise function, "
        "x.rearrange(function) to move data, or x.mean for the prediction alone. "
        "vp.convert(model) follows any op"
    )


# The mark of shared noise. It is static, so a compiler sees it as a constant. Only a result that
# nobody else holds yet may be given to the functions that set it.


def shares_noise(x: object) -> bool:
    """Whether x is Moments whose values are known not to be independent."""
    return isinstance(x, Moments) and x._sources is None


def shared(result: Moments) -> Moments:
    """Marks a result whose values share their noise."""
    object.__setattr__(result, "_sources", None)
    return result


def sources_of(operands: Any) -> tuple[_Source, ...] | None:
    """Those of all Moments among the operands, or None if any share noise, also with each other."""
    found: tuple[_Source, ...] = ()
    for x in operands:
        if isinstance(x, Moments):
            if x._sources is None or (found and any(own in found for own in x._sources)):
                return None
            found += x._sources
    return found


def derived(result: Moments, *operands: Any) -> Moments:
    """Passes the operands' mark on to a result that uses each of their values once."""
    if result._sources is not None:
        sources = sources_of(operands)
        if sources == ():
            # Dynamo can rebuild Moments only from objects that were made before them.
            sources, result = (_Source(),), from_op((result.mean, result.var))
        object.__setattr__(result, "_sources", sources)
    return result


def spread(result: Moments, *operands: Moments) -> Moments:
    """As `derived`, but a result with more values than an operand must hold copies of them."""
    for x in operands:
        if x._sources is None:
            return shared(result)
        has_grown = result.var.numel() > x.var.numel()
        if is_surely(has_grown) if torch.compiler.is_compiling() else has_grown:
            return shared(result)
    return derived(result, *operands)


def cast(x: Moments, mean: Tensor) -> Moments:
    """x, given its mean on another device or in another dtype."""
    return derived(Moments(mean, x.var.to(mean.device, var_dtype(mean.dtype))), x)


def from_op(pair: Pair) -> Moments:
    """An op's result needs no check, and skipping it saves a twentieth of a small call."""
    if torch.compiler.is_compiling():
        return Moments(*pair)
    result = object.__new__(Moments)
    result.__dict__["mean"], result.__dict__["var"] = pair
    return result


torch.export.register_dataclass(Moments, serialized_type_name="vpkernels.Moments")
torch.serialization.add_safe_globals([Moments])
