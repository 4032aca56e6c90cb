"""torch's functions and tensor methods on Moments. Each goes to a formula of this package."""

import re
from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor

from .._moments import Moments, advice_on, cast, derived, shared, sources_of, spread
from .._refusal import SharedNoise
from ._activations import clamp
from ._arithmetic import matmul
from ._moves import CASTS, COPIES, JOINS, SHAPE_ONLY, VIEWS, mean_of, moved

Handler = Callable[..., Any]
"""It takes torch's function, and then that function's arguments."""

_FIELDS = ("mean", "var", "std")
_OURS_ALONE = "activation cubature gaussian_dropout gaussian_noise"
# By a pattern of torch's function: the layers that take its place. They hold its noise or its ρ.
_TWINS = {
    r"(feature_)?alpha_dropout": "AlphaDropout",
    r"dropout(\dd)?": "Dropout{}",
    r"linear": "Linear",
    r"conv(\dd)": "Conv{}",
    r"conv_transpose(\dd)": "ConvTranspose{}",
    r"lstm": "LSTM",
    r"gru": "GRU",
    r"rnn_(?:tanh|relu)": "RNN",
    r"lstm_cell": "LSTMCell",
    r"gru_cell": "GRUCell",
}
_ATTENTION = ("scaled_dot_product_attention", "multi_head_attention_forward")
NO_ATTENTION = (
    "Attention has no layer, since one pass cannot follow it alone. Use torch's attention, and run "
    "the model through vp.auto(model, batches)"
)
_handlers: dict[str, Handler] = {}
_advice: dict[str, str] = {}


# Moving data


def _each(result: Any, mark: Callable[[Moments], Moments]) -> Any:
    return mark(result) if isinstance(result, Moments) else tuple([mark(part) for part in result])


def _move(func: Handler, input: Any, *args: Any, **kwargs: Any) -> Any:
    others = [x.mean if isinstance(x, Moments) else x for x in args]  # as in `expand_as`
    if not isinstance(input, Moments):
        return func(input, *others, **kwargs)
    return _each(moved(lambda t: func(t, *others, **kwargs), input), lambda y: spread(y, input))


def _join(func: Handler, tensors: Any, *args: Any, **kwargs: Any) -> Moments:
    result = moved(lambda parts: func(parts, *args, **kwargs), tensors)
    uncertain = [x for x in tensors if isinstance(x, Moments)]
    is_repeated = any([a is b for i, a in enumerate(uncertain) for b in uncertain[:i]])  # noqa: C419
    return shared(result) if is_repeated else derived(result, *uncertain)


def _pad(func: Handler, input: Any, pad: Any, mode: str = "constant", value: Any = None) -> Moments:
    result = moved(lambda t, fill: func(t, pad, mode, fill), input, value)
    return derived(result, input) if mode == "constant" else shared(result)


def _where(func: Handler, condition: Tensor, input: Any, other: Any) -> Moments:
    result = moved(lambda a, b: func(condition, a, b), input, other)
    return spread(result, *[x for x in (input, other) if isinstance(x, Moments)])


def _masked_fill(func: Handler, input: Moments, mask: Tensor, value: Any) -> Moments:
    return spread(moved(lambda t, fill: func(t, mask, fill), input, value), input)


def _on_means(func: Handler, *args: Any, **kwargs: Any) -> Any:
    return func(*[mean_of(x) if isinstance(x, Moments) else x for x in args], **kwargs)


def _cast(func: Handler, input: Any, *args: Any, **kwargs: Any) -> Any:
    mean = _on_means(func, input, *args, **kwargs)
    if not (isinstance(input, Moments) and isinstance(mean, Tensor)):  # `x.type()` is a name
        return mean
    if not mean.is_floating_point():
        raise TypeError(f"Moments cannot be cast to {mean.dtype}. Cast their .mean")
    return cast(input, mean)


# Arithmetic. A compiler sends operators here too, so these call the methods by name.


def _add(func: Handler, input: Any, other: Any, *, alpha: float = 1) -> Moments:
    if input is other:
        return input.__mul__(1 + alpha)
    scaled = other if alpha == 1 else other * alpha
    return input.__add__(scaled) if isinstance(input, Moments) else scaled.__add__(input)


def _subtract(func: Handler, input: Any, other: Any, *, alpha: float = 1) -> Moments:
    if alpha != 1:
        return _add(func, input, other, alpha=-alpha)
    return input.__sub__(other) if isinstance(input, Moments) else other.__rsub__(input)


def _multiply(func: Handler, input: Any, other: Any) -> Moments:
    return input.__mul__(other) if isinstance(input, Moments) else other.__mul__(input)


def _divide(func: Handler, input: Any, other: Any) -> Moments:
    return input.__truediv__(other) if isinstance(input, Moments) else other.__rtruediv__(input)


def _power(func: Handler, input: Any, exponent: Any) -> Moments:
    if not (isinstance(input, Moments) and isinstance(exponent, int | float) and exponent == 2):
        raise TypeError(f"Moments have no power but the square. {advice_on('pow')}")
    return input.__mul__(input)


def _square(func: Handler, input: Moments) -> Moments:
    return input.__mul__(input)


def _negate(func: Handler, input: Moments) -> Moments:
    return -input


def _clamp(func: Handler, input: Moments, min: Any = None, max: Any = None) -> Moments:
    return derived(clamp(input, min, max, "exact"), input)


def _reflected(handler: Handler) -> Handler:
    return lambda func, a, b: handler(func, b, a)


def _require_independence(name: str, way_out: str, *operands: Any) -> None:
    if sources_of(operands) is None:
        raise SharedNoise(
            f"torch's {name} has no place for a ρ, and these values share their noise, so the "
            f"sum would have a wrong variance. Use {way_out}, whose ρ vp.calibrate fits, or run "
            "the model through vp.convert(model). To take the values as independent, call "
            f"vp.functional.{name}"
        )


def _matmul(func: Handler, input: Any, other: Any) -> Moments:
    _require_independence("matmul", "vp.nn.Linear", input, other)
    return shared(matmul(input, other))


def _layer_for(name: str) -> str | None:
    """The layer that holds the ρ of one of our functions, if the function has one."""
    if name in ("sum", "mean"):
        return "vp.nn.AdaptiveAvgPool1d or vp.nn.AdaptiveAvgPool2d"
    if "avg_pool" in name:
        return "vp.nn." + name[:-2].title().replace("_", "") + name[-2:]
    return "vp.nn.Upsample" if name == "interpolate" else None


def _by_our_function(name: str, function: Handler) -> Handler:
    layer = _layer_for(name)

    def handler(func: Handler, input: Any, *args: Any, **kwargs: Any) -> Any:
        only_copies = name == "interpolate" and kwargs.get("mode", "nearest").startswith("nearest")
        if layer is not None and not only_copies:
            _require_independence(name, layer, input)
        options = {k: value for k, value in kwargs.items() if k not in ("dtype", "_stacklevel")}
        dtype = kwargs.get("dtype")
        if "softmax" in name and not args and options.get("dim") is None:
            raise ValueError(f"{name} of Moments needs an explicit dim")
        return function(input if dtype is None else input.to(dtype), *args, **options)

    return handler


# The table


def _twin_of(name: str) -> str | None:
    for pattern, layer in _TWINS.items():
        if match := re.fullmatch(pattern, name):
            return layer.format(*match.groups(""))
    return None


def _torch_function(cls: type, func: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
    name = getattr(func, "__name__", "")
    if name not in _handlers:
        raise TypeError(f"torch's {name} cannot take Moments. {_advice.get(name, advice_on(name))}")
    if kwargs and kwargs.get("out") is not None:
        raise TypeError(f"torch's {name} cannot write Moments to out=. Use its result")
    return _handlers[name](func, *args, **{k: v for k, v in (kwargs or {}).items() if k != "out"})


def _method(name: str, of_tensors: str) -> Handler:
    handler = _handlers[name]

    def on_tensors(tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
        return getattr(tensor, of_tensors)(*args, **kwargs)

    def method(self: Moments, *args: Any, **kwargs: Any) -> Any:
        return handler(on_tensors, self, *args, **kwargs)

    method.__doc__ = f"`Tensor.{name}`, for the mean and the variance."
    return method


def take_torch_calls(functions: Mapping[str, Any]) -> None:
    """Fills the table from the namespace of `vp.functional`, and gives Moments their methods."""
    for name in {*functions["__all__"], "lstm", "gru", "rnn_tanh", "rnn_relu"}:
        if (twin := _twin_of(name)) is not None:
            _advice[name] = f"Use the layer vp.nn.{twin} in its place"
        elif name not in _OURS_ALONE.split():
            _handlers[name] = _by_our_function(name, functions[name])
    _advice.update(dict.fromkeys(_ATTENTION, NO_ATTENTION))
    by_names: dict[str, Handler] = {
        f"{VIEWS} {COPIES} view view_as unfold detach": _move,
        JOINS: _join,
        SHAPE_ONLY: _on_means,
        CASTS: _cast,
        "pad": _pad,
        "where": _where,
        "masked_fill": _masked_fill,
        "add __add__ __radd__": _add,
        "sub subtract __sub__": _subtract,
        "rsub __rsub__": _reflected(_subtract),
        "mul multiply __mul__ __rmul__": _multiply,
        "div divide true_divide truediv __truediv__": _divide,
        "__rdiv__ __rtruediv__": _reflected(_divide),
        "neg negative": _negate,
        "pow __pow__": _power,
        "square": _square,
        "clamp clip": _clamp,
        "matmul mm bmm __matmul__": _matmul,
        "__rmatmul__": _reflected(_matmul),
    }
    for names, handler in by_names.items():
        _handlers.update(dict.fromkeys(names.split(), handler))
    for name in _handlers.keys() - {*vars(Moments), *_FIELDS, "where"}:
        if hasattr(Tensor, name):
            # A variance need not have the strides that training's tensor has, so it is not viewed.
            setattr(Moments, name, _method(name, name.replace("view", "reshape")))
    Moments.T = property(lambda x: x.rearrange(lambda t: t.T))  # type: ignore[attr-defined]
    Moments.mT = property(lambda x: x.rearrange(lambda t: t.mT))  # type: ignore[attr-defined]
    Moments.__torch_function__ = classmethod(_torch_function)  # type: ignore[attr-defined]
