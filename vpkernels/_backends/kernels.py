"""What a fused backend provides. Arguments are checked already, but may have any strides."""

from abc import ABC, abstractmethod

import torch
from torch import Tensor

from .._moments import Pair, widen
from .._options import NO_ACTIVATION, Rule
from .reference import recurrent
from .reference.affine import Planes
from .reference.recurrent import Layer, State


def dense(x: Tensor | None) -> Tensor | None:
    return None if x is None else x.contiguous()


def empty_moments(like: Tensor, *shape: int) -> Pair:
    mean = like.new_empty(*shape)
    return mean, torch.empty_like(mean, dtype=torch.float32)


class Kernels(ABC):
    @abstractmethod
    def activation(self, rule: Rule, tensors: list[Tensor], out: Pair) -> None:
        """From (mean, var) the output moments; from those and their gradients, the input's."""

    @abstractmethod
    def affine(
        self,
        mean: Tensor,
        var: Tensor | None,
        weight: Tensor,
        bias: Tensor | None,
        weight_var: Tensor | None,
        bias_var: Tensor | None,
        rho: float,
        dropout: float,
        rule: Rule,
        planes: Tensor | None,
        out: Pair | None,
    ) -> None:
        """Fill the float32 `planes`, (3, *batch, outputs), the activated moments, or both."""

    @abstractmethod
    def steps(
        self, layer: Layer, planes: Tensor, sizes: list[int], state: State, out: Pair
    ) -> None:
        """Run the steps whose input planes are given, updating `state` in place."""

    @abstractmethod
    def fuses(self, layer: Layer) -> bool:
        """Whether `steps` takes this kind of layer."""

    def activate(self, mean: Tensor, var: Tensor, rule: Rule, *grads: Tensor) -> Pair:
        tensors = [mean, var, *grads]
        if not mean.is_contiguous() and mean.dim() == 4:
            layout = torch.channels_last  # any dense layout will do, if all share it
            if all(t.is_contiguous(memory_format=layout) for t in tensors):
                out = torch.empty_like(mean), torch.empty_like(var)
                self.activation(rule, tensors, out)
                return out
        tensors = [t.contiguous() for t in tensors]
        out = torch.empty_like(tensors[0]), torch.empty_like(tensors[1])
        self.activation(rule, tensors, out)
        return out

    def linear(
        self,
        mean: Tensor,
        var: Tensor | None,
        weight: Tensor,
        bias: Tensor | None,
        weight_var: Tensor | None,
        bias_var: Tensor | None,
        rho: float,
        dropout: float,
        rule: Rule,
        planes: Tensor | None = None,
    ) -> Pair:
        out = empty_moments(mean, *mean.shape[:-1], weight.shape[0])
        self.affine(mean, var, weight, bias, weight_var, bias_var, rho, dropout, rule, planes, out)
        return out

    def stacked_planes(
        self,
        mean: Tensor,
        var: Tensor | None,
        weight: Tensor,
        bias: Tensor | None,
        rho: float,
        dropout: float,
    ) -> Tensor:
        planes = mean.new_empty(3, mean.shape[0], weight.shape[0], dtype=torch.float32)
        self.affine(mean, var, weight, bias, None, None, rho, dropout, NO_ACTIVATION, planes, None)
        return planes

    def run_layer(
        self, layer: Layer, mean: Tensor, var: Tensor | None, batch_sizes: list[int], state: State
    ) -> tuple[Pair, State]:
        if not self.fuses(layer):
            return recurrent.run_layer(
                layer,
                mean,
                var,
                batch_sizes,
                state,
                lambda *arguments: Planes(*self.stacked_planes(*arguments)),
                self.activate,
            )
        h_mean, h_var, c_mean, c_var = [t.contiguous().clone() for t in state]
        state = State(h_mean, h_var, widen(c_mean), c_var)
        is_one_step = len(batch_sizes) == 1
        out = (h_mean, h_var) if is_one_step else empty_moments(mean, len(mean), h_mean.shape[1])
        from_input = layer.w_ih, layer.b_ih, float(layer.rho), layer.input_dropout
        for rows, sizes in recurrent.chunks(batch_sizes, layer):
            if len(sizes) == len(batch_sizes):  # slicing would cost as much as a small step
                self.steps(layer, self.stacked_planes(mean, var, *from_input), sizes, state, out)
                break
            planes = self.stacked_planes(
                mean[rows], None if var is None else var[rows], *from_input
            )
            self.steps(layer, planes, sizes, state, (out[0][rows], out[1][rows]))
        if state.c_mean is not c_mean:  # c is float32 from step to step
            state = state._replace(c_mean=state.c_mean.to(mean.dtype))
        return out, state
