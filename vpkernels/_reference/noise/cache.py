"""Remembering what `observe` has found, for each kind of call."""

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


_MOST_NAMED_FORMS, _MOST_PATHS = 16, 64


def form_of(inputs: Inputs) -> tuple:
    """What is known to choose a code path before the call is made: keywords, switches and ranks."""
    args, kwargs = inputs
    switches = (bool, str, type(None))
    values = [x.mean if isinstance(x, Moments) else x for x in (*args, *kwargs.values())]
    return tuple(kwargs), *[x if type(x) in switches else getattr(x, "ndim", 0) for x in values]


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
        self.by_path: dict[tuple, list[tuple[set, Plan]]] = {}  # by form: what each plan has met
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

    def filed_as(self, form: tuple) -> tuple:
        """The form itself. Once there are many, a new string counts only as a string.

        If it chooses another path, the call is watched again for that.
        """
        if form in self.by_form or len(self.by_form) < _MOST_NAMED_FORMS:
            return form
        return form[0], *[str if type(x) is str else x for x in form[1:]]

    def plan_for(self, inputs: Inputs, form: tuple | None = None) -> Plan:
        form = self.filed_as(form_of(inputs) if form is None else form)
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

    def plan_for_path(self, inputs: Inputs, form: tuple, path: set, plan: Plan) -> Plan:
        """The plan for a call that, run by `plan`, met these modules and functions."""
        form = self.filed_as(form)
        known = self.by_path.setdefault(form, [])
        if form in self.pathless:
            self.pathless.discard(form)
            known.insert(0, (set(path), plan))
        for met, found in known:
            # A plan that left no module in evaluation also serves any part of its path.
            if path == met or (found.has_every_flag and path < met):
                return found
        if not all(map(has_values, tensors_in(inputs))):
            return plan
        found = self._observe(inputs)
        for met, other in known:
            if found.has_every_flag and other.has_every_flag and other.is_alike(found):
                met |= path
                return other
        known[:] = (set(path), found), *known[: _MOST_PATHS - 1]
        return found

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
