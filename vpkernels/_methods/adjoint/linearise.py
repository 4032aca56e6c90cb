"""An op without a rule, taken as its linearisation at the mean.

Its values at a few points around the mean give the variance that later noise multiplies, and show
where the gradient is not the Jacobian, or the Jacobian is no guide.
"""

from typing import Any

import torch
from torch import Tensor

from ..._moments import Moments, widen
from ..._rules import Call, Context, leaves, map_leaves, moments_in, name_of

_ROUNDINGS = {"round", "floor", "ceil", "trunc", "fix", "floor_divide", "floordiv"}
# Casts have a rule when their result is floating-point, so those that get here round.
_CASTS = {"long", "int", "short", "char", "byte", "bool", "to", "type", "type_as"}
_STEPS = _ROUNDINGS | _CASTS | {"sign", "sgn", "heaviside"}
_ESCAPES = {"__bool__", "__int__", "__index__", "resize_", "resize_as_", "set_", "as_strided_"}
_PROBES = 4


def _is_continuous(value: Any) -> bool:
    return isinstance(value, Tensor) and (value.is_floating_point() or value.is_complex())


class _Neighbourhood:
    """A call's results at points near the means of its operands."""

    def __init__(self, call: Call) -> None:
        self.call, self.inputs = call, list({id(x): x for x in moments_in(call[1:3])}.values())
        self.generator = torch.Generator().manual_seed(0)
        # Small enough to see the slope, and large enough to stand out from rounding.
        self.step = 0.1 if any(x.mean.element_size() < 4 for x in self.inputs) else 0.01

    def offsets(self) -> dict[int, Tensor]:
        """One std, in a random direction."""

        def signs(x: Moments) -> Tensor:
            bits = torch.randint(2, x.shape, generator=self.generator, device="cpu")
            return (2 * bits - 1).to(x.mean.device, non_blocking=True)

        return {id(x): x.var.sqrt() * signs(x) for x in self.inputs}

    @torch.no_grad()
    def at(self, offsets: dict[int, Tensor], scale: float) -> list[Tensor]:
        def moved(x: Any) -> Any:
            is_input = isinstance(x, Moments)
            return (x.mean + scale * offsets[id(x)]).to(x.mean.dtype) if is_input else x

        return [widen(y) for y in leaves(self.call.on(moved))]


def _finite(x: Tensor) -> Tensor:
    return torch.where(x.isfinite(), x, 0)


def _fault(near: _Neighbourhood, offsets: Any, ys: list[Tensor], ahead: list[Tensor]) -> str | None:
    """`ahead` is `ys` after a small step along `offsets`."""
    behind, far = near.at(offsets, -near.step), near.at(offsets, 1.0)
    triples = [t for t in zip(ys, ahead, behind, far, strict=True) if _is_continuous(t[0])]
    slopes = [_finite((a - b) / (2 * near.step)) for _, a, b, _ in triples]
    changes = torch.cat([_finite(f - y.detach()).abs().flatten() for y, _, _, f in triples])
    sizes = torch.cat([y.detach().abs().flatten() for y, *_ in triples])
    eps = max(torch.finfo(t[0].dtype).eps for t in triples)
    moves = changes > 16 * eps / near.step * sizes
    is_flat = moves & (torch.cat([slope.abs().flatten() for slope in slopes]) < 0.05 * changes)
    means = [x.mean for x in near.inputs if x.mean.requires_grad]
    cotangents = [slope.to(t[0].dtype) for slope, t in zip(slopes, triples, strict=True)]
    options = {"retain_graph": True, "materialize_grads": True}
    grads = torch.autograd.grad([t[0] for t in triples], means, cotangents, **options)
    tracked = [offsets[id(x)] for x in near.inputs if x.mean.requires_grad]
    claimed = sum(_finite(widen(g) * d).real.sum() for g, d in zip(grads, tracked, strict=True))
    seen = sum(slope.abs().square().sum() for slope in slopes)
    counts = [moves.sum(), is_flat.sum(), changes.new_tensor(len(changes)), claimed, seen]
    moving, flat, count, claimed, seen = torch.stack(counts).tolist()  # type: ignore[arg-type]
    if moving and flat >= 0.9 * moving and moving > 0.01 * count:
        return "at a stationary point, where linearising it would drop the variance"
    if moving > 0.5 * count and not 0.25 * seen <= claimed <= 4 * seen:
        return "whose gradient is not its slope"
    return None


def linearised(context: Context, call: Call, reason: str) -> tuple[Any, Exception | None]:
    """The result of a call on Moments, and the error to raise if an output depends on it."""
    name, short = name_of(call.func), getattr(call.func, "__name__", "")
    if short not in _ESCAPES and (short.strip("_") in _STEPS or call.kwargs.get("rounding_mode")):
        raise context.error(
            f"calls {name} on an uncertain value{reason and ' '}{reason}. A step has slope 0, so "
            'linearising it would drop the variance. Use method="sampling", or give it a rule '
            "with vp.register_rule"
        )
    escapes = short in _ESCAPES or short in ("numpy", "__array__")
    try:
        result = None if escapes else call.on(lambda x: x.mean if isinstance(x, Moments) else x)
    except (TypeError, AttributeError) as cause:  # it takes a number, say, which has no gradient
        raise context.error(
            f'calls {name}, which cannot be linearised. Use method="sampling"'
        ) from cause
    ys = leaves(result)
    if not ys and not isinstance(result, bool):
        raise context.error(
            f"takes an uncertain value out of torch with {name}, losing its variance. "
            'Use method="sampling"'
        )
    near = _Neighbourhood(call)
    is_tracked = any(x.mean.requires_grad for x in near.inputs)
    if is_tracked and any(_is_continuous(y) and not y.requires_grad for y in ys):
        raise context.error(
            f'calls {name}, which has no rule and no gradient. Use method="sampling"'
        )
    if not any(map(_is_continuous, ys)):
        offsets = near.offsets()
        if any(
            a.shape != b.shape or (a != b).float().mean() > 0.01
            for stds in (-2.0, 2.0)  # a threshold may lie on either side of the mean
            for a, b in zip(ys, near.at(offsets, stds), strict=True)
        ):
            context.warn(
                "step",
                f"calls {name} on an uncertain value. The result is random too, but is taken at "
                'the mean, so variances that depend on it are too small. Use method="sampling"',
            )
        return result, None
    probes = [near.offsets() for _ in range(_PROBES)]
    ahead = [near.at(offsets, near.step) for offsets in probes]
    fault = _fault(near, probes[0], ys, ahead[0]) if is_tracked else None
    points = iter(zip(*ahead, strict=True))

    def with_variance(y: Tensor) -> Any:
        nearby = next(points)
        if not _is_continuous(y):
            return y
        squares: Any = sum(_finite(point - y.detach()).abs().square() for point in nearby)
        return Moments(y, squares / (_PROBES * near.step**2))

    error = fault and context.error(f'calls {name} {fault}. Use method="sampling"')
    return map_leaves(with_variance, result), error or None
