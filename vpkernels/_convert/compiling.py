"""What `torch.compile` and `torch.export` need before they trace a converted model."""

import dataclasses
import inspect
import weakref
from types import FunctionType, MethodType
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from .._compat import OpHook, as_eager, is_exporting, never_compile
from .._methods import Run, method_entry
from .._moments import Moments
from .._reference import NEEDS_A_CALL, Inputs, cloned, form_of, is_flat, is_scripted
from .._rules import Refusal, Request, leaves, map_leaves
from .._seeding import Generators
from .storage.rho_table import RhoTable
from .training_steps import watch_training

if TYPE_CHECKING:
    from .engine import Engine

engines: "weakref.WeakValueDictionary[int, Engine]" = weakref.WeakValueDictionary()
"""By the id of their converted model, since a constant function cannot take one in torch 2.11."""
_NEEDS_EVIDENCE = (
    "the model has seen only rows that are all alike or not finite, which show nothing about its "
    "accuracy. Run model.check(batches) on real inputs before you compile or export it"
)
_TENSOR, _PAIR = "<a tensor>", "<Moments>"  # where they stand in a skeleton of the inputs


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


class _CompiledRhos:
    """A compiled graph reads ρ as data, except that it has no product for a ρ of 0."""

    def __init__(self, table: RhoTable, model: int) -> None:
        self.table, self.model = table, model

    def __getitem__(self, site: str) -> Tensor | float:
        if not _is_zero(self.model, site):
            return self.table.tensors[site]
        assert self.table.departures >= 0  # Dynamo has read it, so it traces again at a change
        return 0.0


@torch.compiler.assume_constant_result
def _is_zero(model: int, site: str) -> bool:
    return engines[model].table.numbers[site] == 0


def give_own_forward(module: nn.Module, called: Any) -> None:
    """Gives a wrapper a `forward` with code of its own, and with the arguments of what it calls.

    Dynamo compiles one piece of code at most eight times, and it compiles each model apart. An
    export names its inputs and matches `dynamic_shapes` by the arguments.
    """
    shared = type(module).forward
    own: Any = FunctionType(shared.__code__.replace(), shared.__globals__)
    if not isinstance(called, torch.ScriptMethod):  # which has no signature
        given = inspect.signature(called).parameters.values()
        first = inspect.Parameter("_module", inspect.Parameter.POSITIONAL_ONLY)
        own.__signature__ = inspect.Signature([first, *given])
    module.forward = MethodType(own, module)


def follow_the_model(engine: "Engine", model: int) -> None:
    """Makes sure that what is traced is the user's model as it is now."""
    if torch.compiler.is_dynamo_compiling():
        _refresh(model)
        if not is_exporting():
            engine.dependencies.read()
    elif engine.is_outdated():
        raise RuntimeError("the model has changed: call the converted one once before exporting")


def prepare(engine: "Engine", model: int, inputs: Inputs) -> str | None:
    """Gets the model ready to be traced on these inputs. Returns why it cannot be, if so.

    Dynamo runs the constant functions below for real while it traces, and gives them real tensors.
    So a compiled model is watched and checked even if no call came before. An export has fake
    tensors only, and the last verdict holds for it.
    """
    follow_the_model(engine, model)
    form = form_of(inputs)
    if not torch.compiler.is_dynamo_compiling():
        engine.estimator.plans.plan_for(inputs)
    elif _needs_example(model, form):
        if is_exporting():
            raise RuntimeError(NEEDS_A_CALL)
        skeleton = map_leaves(lambda x: _PAIR if isinstance(x, Moments) else _TENSOR, inputs)
        tensors = [t for x in leaves(inputs) for t in (x if isinstance(x, Moments) else [x])]
        if refusal := _try_example(model, skeleton, *tensors):
            raise RuntimeError(refusal)
    if _lacks_evidence(model):
        raise RuntimeError(_NEEDS_EVIDENCE)
    return _follow_plan(model, form, is_flat(inputs))


def traced_call(engine: "Engine", model: int, inputs: Inputs) -> Any:
    estimator, options = engine.estimator, engine.check.running
    plan = estimator.copy.plan
    if is_exporting() and options.seed is None:  # an exported program holds no generator
        options = dataclasses.replace(options, seed=0)
    table = engine.table
    rhos = table.numbers if is_exporting() else _CompiledRhos(table, model)
    request = Request(options, table.calibration(rhos))  # type: ignore[arg-type]
    inputs = map_leaves(cloned, inputs) if plan.effects.changes_arguments else inputs
    output = estimator.run_copy(plan, inputs, request).output
    if plan.effects.writes_attributes:
        estimator.copy.set_flags()
    return output


@torch.compiler.assume_constant_result
def _refresh(model: int) -> None:
    engines[model].refresh()
    engines[model].current_check()
    watch_training(engines[model])
    # After a graph break the mode is entered from eager code. Compiling it as a frame of its own
    # would specialise it on each torch function in turn.
    for function in (Run.__torch_function__, Run.call):
        never_compile(function)


@torch.compiler.assume_constant_result
def _needs_example(model: int, form: tuple) -> bool:
    """Dynamo may trace the same call again, and must then get the same answer."""
    engine = engines[model]
    plans = engine.estimator.plans
    if is_exporting():
        return plans.filed_as(form) not in plans.by_form
    if engine.options.check or plans.filed_as(form) not in plans.by_form:
        plans.first_traced.add(form)
    return form in plans.first_traced


@torch.compiler.assume_constant_result
def _lacks_evidence(model: int) -> bool:
    """A graph takes no draws, so it must not rest on a verdict that no rows support."""
    check = engines[model].current_check()
    return check.options.check and check.rests_on_nothing()


@torch.compiler.assume_constant_result
def _try_example(model: int, skeleton: Any, *tensors: Tensor) -> str:
    """Makes one eager call. A refusal is returned, since Dynamo would take it for its own fault."""
    given = iter(tensors)

    def filled(x: Any) -> Any:
        return (
            Moments(next(given), next(given)) if x == _PAIR else next(given) if x == _TENSOR else x
        )

    inputs = map_leaves(lambda x: x, skeleton, filled)
    try:
        with as_eager(), torch.no_grad(), OpHook(Generators(0).run):
            engines[model].moments(*inputs)
            watch_training(engines[model], inputs)
    except Refusal as refusal:
        return str(refusal)
    return ""


@torch.compiler.assume_constant_result
def _follow_plan(model: int, form: tuple, has_flat_inputs: bool) -> str | None:
    estimator, method = engines[model].estimator, engines[model].current_check().running.method
    estimator.copy.follow(plan := estimator.plans.by_form[estimator.plans.filed_as(form)])
    entry = method_entry(method)
    if refusal := plan.limits.state_refusal or (
        not entry.is_sampled and (estimator.refusal or plan.limits.one_pass_refusal)
    ):
        return str(refusal)
    if not entry.exports:
        return f"the {method} method cannot be exported; use the forward method or sampling"
    if entry.is_sampled and (plan.limits.why_looped or estimator.why_looped):
        why = plan.limits.why_looped or estimator.why_looped
        return f"a loop samples the model, which cannot be exported, since {why}"
    if plan.effects.written or (plan.effects.changes_arguments and not has_flat_inputs):
        return (
            "the model writes to its own tensors or to an object that it is given, which only "
            "eager mode can undo, so it cannot be exported"
        )
    return None
