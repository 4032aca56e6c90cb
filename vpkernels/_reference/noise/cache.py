"""Remembering what `observe` has found, for each kind of call."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from ..._compat import has_values, outside_transforms, unwrapped_value
from ..._moments import Moments
from ..._rules import NeedsOption, Options, leaves, map_leaves
from ..copying.objects import is_flat, reachable
from ..loop import Inputs, Recipe
from .observe import observe
from .plan import Plan
from .selection import is_noise_layer

NEEDS_A_CALL = (
    "the model's noise is found by watching it run, which an export or a CUDA graph cannot do. So "
    "call the converted model once beforehand, with the same keywords and numbers of axes"
)


def form_of(inputs: Inputs) -> tuple:
    """What is known to choose a code path before the call is made: keywords, switches and ranks."""
    args, kwargs = inputs
    switches = (bool, str, type(None))
    values = [x.mean if isinstance(x, Moments) else x for x in (*args, *kwargs.values())]
    return *kwargs, *[x if type(x) in switches else getattr(x, "ndim", 0) for x in values]


def _shape_of(x: Any) -> Any:
    if isinstance(x, Tensor | Moments):
        return x.shape
    if isinstance(x, Mapping):
        return tuple((name, _shape_of(value)) for name, value in x.items())
    if isinstance(x, list | tuple):
        return tuple(map(_shape_of, x))
    if x is None or type(x) in (bool, str, int, float):
        return type(x) if type(x) in (int, float) else x
    return type(x), *[t.shape for t in reachable(x) if isinstance(t, Tensor | Moments)]


def shapes_of(inputs: Inputs, kind: Any) -> tuple:
    """A key for calls of this kind, form and size. It reads no tensor's values."""
    return kind, *inputs[1], *map(_shape_of, (*inputs[0], *inputs[1].values()))


def tensors_in(inputs: Any) -> list[Tensor]:
    return [x.mean if isinstance(x, Moments) else x for x in leaves(inputs)]


def all_tensors_in(inputs: Inputs) -> list[Tensor]:
    """Also those that other objects than containers hold."""
    return tensors_in(
        inputs
        if is_flat(inputs)
        else [x for x in reachable(inputs) if isinstance(x, Tensor | Moments)]
    )


class PlanCache:
    """The plans of one state of a model: by the form of a call, and by the path that it takes."""

    def __init__(self, net: nn.Module, options: Options) -> None:
        self.net, self.options = net, options
        self.by_form: dict[tuple, Plan] = {}
        self.by_path: dict[tuple, Plan] = {}
        self.sizes: dict[tuple, int] = {}  # by form, of the inputs that were watched
        self.first_traced: set[tuple] = set()  # the forms for which Dynamo had to give an example
        self.pathless: set[tuple] = set()  # the forms whose plan has not been run yet

    def serves(self, options: Options) -> bool:
        """Whether these options have the same noise and outputs."""
        own = self.options
        is_alike = (own.training, own.noise, own.entry) == (
            options.training,
            options.noise,
            options.entry,
        )
        return is_alike and own.outputs is options.outputs and own.weight_var is options.weight_var

    def plan_for(self, inputs: Inputs, form: tuple | None = None) -> Plan:
        form = form_of(inputs) if form is None else form
        plan = self.by_form.get(form)
        if plan is not None and plan.has_every_flag:
            return plan
        tensors = tensors_in(inputs)
        if all(map(has_values, tensors)):
            # The flag of a module that is off may guard noise that only a larger input meets.
            size = sum(tensor.numel() for tensor in all_tensors_in(inputs))
            if plan is None or size > self.sizes[form]:
                plan, self.sizes[form] = self._observe(inputs), size
                self.pathless.add(form)
                self.by_form[form] = plan
        return self._without_example(tensors) if plan is None else plan

    def plan_for_path(self, inputs: Inputs, form: tuple, path: frozenset, plan: Plan) -> Plan:
        """The plan for a call that, run by `plan`, met these modules and functions."""
        key = form, path
        if form in self.pathless:
            self.pathless.discard(form)
            self.by_path[key] = plan
        elif key not in self.by_path:
            if not all(map(has_values, tensors_in(inputs))):
                return plan
            self.by_path[key] = self._observe(inputs)
        return self.by_path[key]

    def _observe(self, inputs: Inputs) -> Plan:
        def example(x: Any) -> Tensor:
            return unwrapped_value(x.mean if isinstance(x, Moments) else x)

        with outside_transforms():
            return observe(self.net, self.options, map_leaves(example, inputs))

    def _without_example(self, tensors: list[Tensor]) -> Plan:
        if not any(tensor.is_meta for tensor in (*tensors, *self.net.parameters())):
            raise NeedsOption(NEEDS_A_CALL)
        # A model on the meta device gives shapes only, which do not depend on the plan.
        flags = {path: is_noise_layer(module) for path, module in self.net.named_modules()}
        recipe = Recipe(False, flags, {})
        return Plan(recipe, recipe, recipe)
