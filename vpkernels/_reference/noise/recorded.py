"""Parts of a model that were recorded as a graph, which has fixed whether their noise is on."""

from collections.abc import Iterator

import torch
from torch import nn

from ..._compat import is_frozen_script
from ..._rules import NeedsOption, Options, UnsupportedObject, describe
from ..copying.model import is_scripted
from ..loop import DROPOUT_FUNCTIONS
from .selection import ancestry

_WAYS_OUT = (
    "Use the Python module that it was made from, or leave its noise out on purpose with "
    "training={{{path!r}: False}}"
)


def _recorded_parts(net: nn.Module, options: Options) -> Iterator[tuple[str, nn.Module]]:
    """The outermost ones, other than those whose noise the user has left out."""
    found: set[str] = set()
    for path, module in net.named_modules():
        is_graph = is_scripted(module) or isinstance(module, torch.fx.GraphModule)
        if is_graph and found.isdisjoint(ancestry(path)):
            found.add(path)
            if not any(options.training.get(outer) is False for outer in ancestry(path)):
                yield path, module


def _script_has_lost_dropout(graph: torch.Graph) -> bool:
    for node in graph.nodes():
        if node.kind().startswith("aten::") and "dropout" in node.kind():
            p, is_on = [value.toIValue() for value in node.inputs()][1:3]
            if p and is_on is False:
                return True
    return False


def _has_lost_dropout(module: nn.Module) -> bool:
    """Whether its graph calls dropout with a constant that switches it off."""
    if isinstance(module, torch.fx.GraphModule):
        calls = [node for node in module.graph.nodes if node.target in DROPOUT_FUNCTIONS]
        has_one_graph = type(module).train is nn.Module.train  # torchvision's swaps two
        return has_one_graph and any(node.kwargs.get("training") is False for node in calls)
    graph = getattr(module, "inlined_graph", None)
    return graph is not None and _script_has_lost_dropout(graph)


def _is_exported(module: nn.Module) -> bool:
    return isinstance(module, torch.fx.GraphModule) and hasattr(module, "range_constraints")


def check_recorded_parts(net: nn.Module, options: Options) -> None:
    """Refuses a model with a part whose noise is known to be lost."""
    for path, module in net.named_modules():
        if _is_exported(module):
            raise UnsupportedObject(
                f"{describe(path, module)} is an exported program, whose noise cannot be switched "
                "on. Convert the Python model, and export the result"
            )
    for path, module in _recorded_parts(net, options):
        if _has_lost_dropout(module):
            raise NeedsOption(
                f"{describe(path, module)} was traced in eval(), so its dropout is off for good. "
                + _WAYS_OUT.format(path=path)
            )


def frozen_parts(net: nn.Module, options: Options) -> list[str]:
    """A warning for each part from which freezing has removed any dropout without a trace."""
    return [
        f"{describe(path, module)} is frozen, so any dropout that it had is lost. "
        + _WAYS_OUT.format(path=path)
        for path, module in _recorded_parts(net, options)
        if is_frozen_script(module)
    ]
