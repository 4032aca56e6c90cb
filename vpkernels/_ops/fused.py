"""An op from a mean and a variance to another two, with kernels for it and for its gradients."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._moments import Pair
from .autograd import gradients_of
from .dispatch import is_direct, load


def _same_shape(mean: Tensor, *_: Any) -> torch.Size:
    return mean.shape


class FusedOp:
    """Registers `vpkernels::name` and its backward pass.

    `tensors` and `options` are the two parts of its schema. `reference` and the backend's method
    `name` take those arguments. The method `name_backward` takes the outputs' two gradients and
    which of the tensors' are needed, before them. `shape` gives the outputs' shape from them.
    """

    def __init__(
        self,
        name: str,
        tensors: str,
        options: str,
        reference: Callable[..., Pair],
        shape: Callable[..., Any] = _same_shape,
    ) -> None:
        self.name, self.reference, self.shape = name, reference, shape
        self.tensor_count = len(tensors.split(","))
        arguments = ", ".join(part for part in (tensors, options, "str backend") if part)
        self.op = torch.library.custom_op(
            f"vpkernels::{name}",
            self._solve,
            mutates_args=(),
            schema=f"({arguments}) -> (Tensor, Tensor)",
        )
        self.backward_op = torch.library.custom_op(
            f"vpkernels::{name}_backward",
            self._solve_backward,
            mutates_args=(),
            schema=f"(Tensor grad_mean, Tensor grad_var, bool[] needed, {arguments}) -> Tensor[]",
        )
        self.op.register_fake(self._fake)
        self.backward_op.register_fake(self._fake_backward)
        self.op.register_autograd(self._backward, setup_context=self._save)

    def __call__(self, backend: str, *arguments: Any) -> Pair:
        if backend == "reference":
            return self.reference(*arguments)
        if is_direct(*arguments[: self.tensor_count]):
            return getattr(load(backend), self.name)(*arguments)
        return self.op(*arguments, backend)

    def _solve(self, *arguments: Any) -> Pair:
        return getattr(load(arguments[-1]), self.name)(*arguments[:-1])

    def _solve_backward(self, *arguments: Any) -> list[Tensor]:
        grads = getattr(load(arguments[-1]), f"{self.name}_backward")(*arguments[:-1])
        return [grad for grad, need in zip(grads, arguments[2], strict=True) if need]

    def _fake(self, mean: Tensor, var: Tensor, *rest: Any) -> Pair:
        shape = self.shape(mean, var, *rest)
        return mean.new_empty(shape), var.new_empty(shape)

    def _fake_backward(self, _: Tensor, __: Tensor, needed: list[bool], *rest: Any) -> list[Tensor]:
        return [t.new_empty(t.shape) for t, need in zip(rest, needed, strict=False) if need]

    def _save(self, ctx: Any, inputs: tuple[Any, ...], output: Pair) -> None:
        ctx.save_for_backward(*inputs[: self.tensor_count])
        ctx.options = inputs[self.tensor_count :]

    def _backward(self, ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        needed = list(ctx.needs_input_grad[: self.tensor_count])
        unused = (None,) * len(ctx.options)
        if torch.is_grad_enabled():  # a double backward follows

            def run(*tensors: Tensor | None) -> Pair:
                return self.reference(*tensors, *ctx.options[:-1])

            return *gradients_of(run, ctx.saved_tensors, needed, grads), *unused
        found = iter(self.backward_op(*grads, needed, *ctx.saved_tensors, *ctx.options))
        return *[next(found) if need else None for need in needed], *unused
