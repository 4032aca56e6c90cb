"""What `torch.compile` and `torch.export` need before they trace a converted model."""

import weakref
from types import FunctionType, MethodType
from typing import Any

import torch
from torch import Tensor, nn

from .._compat import is_exporting, mend_dynamo_matmul, never_compile
from .copying.model import is_scripted
from .core.errors import Refusal
from .core.structure import map_leaves
from .intercept.run import Run
from .noise.cache import NEEDS_A_CALL, form_of, tensors_in
from .noise.plan import Plan
from .reference import Inputs

models: "weakref.WeakValueDictionary[int, Any]" = weakref.WeakValueDictionary()
"""The converted models by id, since a constant function cannot take a module in torch 2.11."""
_TENSOR = "<a tensor>"


class ModelDependencies:
    """The model's layers and numbers. Dynamo traces again when one that it has read changes."""

    def __init__(self, net: nn.Module) -> None:
        modules = [module for module in net.modules() if not is_scripted(module)]
        self.numbers = [
            (vars(module), name, value)
            for module in modules
            for name, value in vars(module).items()
            if type(value) is float or (type(value) is int and value == 0)
        ]
        self.children = [
            (module._modules, name, child)
            for module in modules
            for name, child in module._modules.items()
            if not isinstance(child, nn.RNNBase)  # which Dynamo will not so much as read
        ]

    def read(self) -> None:
        for attributes, name, value in self.numbers:
            assert attributes[name] == value or value != value
        for children, name, child in self.children:
            assert children[name] is child


def register(model: nn.Module) -> None:
    """Lets the constant functions find the model, and gives it a `forward` with code of its own.

    Dynamo compiles one piece of code at most eight times, and it compiles each model apart.
    """
    models[id(model)], shared = model, type(model).forward
    own = FunctionType(shared.__code__.replace(), shared.__globals__)
    model.forward = MethodType(own, model)


def plan_for(model: Any, inputs: Inputs) -> Plan:
    """The plan for a call that is being traced, which the instrumented copy then follows.

    Dynamo runs the constant functions below for real while it traces, and gives them real tensors.
    So a compiled model is watched even if no call came before. An export has fake tensors only.
    """
    if not torch.compiler.is_dynamo_compiling():
        model._estimator.copy.follow(model._estimator.plans.plan_for(inputs))
        return model._estimator.copy.plan
    form = form_of(inputs)
    if _lacks_plan(id(model), form):
        if is_exporting():
            raise RuntimeError(NEEDS_A_CALL)
        skeleton = map_leaves(lambda _: _TENSOR, inputs)
        if refusal := _observe(id(model), skeleton, *tensors_in(inputs)):
            raise RuntimeError(refusal)
    _follow_plan(id(model), form)
    return model._estimator.copy.plan


@torch.compiler.assume_constant_result
def refresh(model: int) -> None:
    models[model]._refresh()


@torch.compiler.assume_constant_result
def _lacks_plan(model: int, form: tuple) -> bool:
    """Dynamo may trace the same call again, and must then get the same answer."""
    plans = models[model]._estimator.plans
    if form not in plans.by_form:
        plans.first_traced.add(form)
    return form in plans.first_traced and not (is_exporting() and form in plans.by_form)


@torch.compiler.assume_constant_result
def _observe(model: int, skeleton: Any, *tensors: Tensor) -> str:
    """Returns a refusal's message, which as an exception Dynamo would report as its own fault."""
    given = iter(tensors)
    inputs = map_leaves(lambda x: x, skeleton, lambda x: next(given) if x == _TENSOR else x)
    try:
        models[model]._estimator.plans.plan_for(inputs)
    except Refusal as refusal:
        return str(refusal)
    return ""


@torch.compiler.assume_constant_result
def _follow_plan(model: int, form: tuple) -> None:
    estimator = models[model]._estimator
    estimator.copy.follow(estimator.plans.by_form[form])
    mend_dynamo_matmul()
    # After a graph break the mode is entered from eager code. Compiling it as a frame of its own
    # would specialise it on each torch function in turn.
    for entry in (Run.__torch_function__, Run.call):
        never_compile(entry)
