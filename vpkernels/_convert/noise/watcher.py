"""Sees every op that runs, also in TorchScript: its draws, and its writes to the user's tensors."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..._compat import EagerDispatchMode, written_arguments
from ..._seeding import generator_states, set_generator_states
from ..intercept.guard import Guard
from ..intercept.structure import leaves

aten = torch.ops.aten


def _expected(func: Any, args: tuple, kwargs: dict[str, Any], result: Any) -> Any:
    """The draw's mean in its place, or None if that would not take the noise out."""
    op = func.overloadpacket
    if op is aten.native_dropout:
        return args[0].clone(), torch.ones_like(result[1])
    if not isinstance(result, Tensor) or not result.is_floating_point():
        return None
    if op in (aten.randn, aten.randn_like):
        return result.zero_()
    if op is aten.normal_:
        return result.fill_(args[1] if len(args) > 1 else 0)
    if op is aten.normal or (op is aten.bernoulli and len(args) == 1):
        return result.zero_().add_(args[0])
    if op in (aten.bernoulli, aten.bernoulli_):
        return result.zero_().add_(args[1] if len(args) > 1 else 0.5)
    return None


def _description(func: Any, args: tuple) -> tuple:
    """What a draw's distribution depends on, other than the values that it is applied to."""
    numbers = [a for a in args if isinstance(a, float)]
    is_bernoulli = func.overloadpacket in (aten.bernoulli, aten.bernoulli_)
    chances = (
        args[func.overloadpacket is aten.bernoulli_ :][:1] if is_bernoulli and not numbers else ()
    )
    return (
        func,
        *numbers,
        *(round(c.float().mean().item(), 2) for c in chances if isinstance(c, Tensor)),
    )


class Watcher(EagerDispatchMode):
    def __init__(
        self,
        guard: Guard,
        on_draw: Callable[[tuple, bool], None] | None = None,
        is_quiet: bool = False,
        on_op: Callable[[tuple], None] | None = None,
    ) -> None:
        """`on_draw` takes a description, and whether the draw's mean can stand for no noise."""
        super().__init__()
        self.guard, self.on_draw, self.is_quiet, self.on_op = guard, on_draw, is_quiet, on_op

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        for tensor in leaves(written_arguments(func, args, kwargs)):
            self.guard.before_write(tensor)
        if self.on_op is not None:
            self.on_op(args)
        if self.on_draw is None or torch.Tag.nondeterministic_seeded not in getattr(
            func, "tags", ()
        ):
            return func(*args, **kwargs)
        before, result = generator_states(), func(*args, **kwargs)
        # Attention and recurrent kernels have the tag even without dropout.
        if kwargs.get("generator") is None and all(map(torch.equal, before, generator_states())):
            return result
        spare = result.clone() if isinstance(result, Tensor) and not self.is_quiet else result
        expected = _expected(func, args, kwargs, spare)
        self.on_draw(_description(func, args), expected is not None)
        if not self.is_quiet or expected is None:
            return result
        set_generator_states(before)  # so that the draws which stay are the same with or without it
        return expected
