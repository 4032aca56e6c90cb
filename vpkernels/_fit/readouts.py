"""More steps for the readouts alone. Their inputs are kept, so the model need not run again."""

import itertools
from collections.abc import Mapping

import torch
from torch import Tensor

from .._moments import Moments
from ..functional._channels import Step
from .adapter import Fit, ModelAdapter
from .examples import Example, losses
from .free_sites import FreeSite

_STEPS, _BATCHES_PER_STEP, _RATE = 40, 16, 0.04
_MOST_KEPT_VALUES = 1 << 26


class _Recorder:
    """Stands in for a site's terms, and keeps what they would have been applied to."""

    reads_input = True
    step: Step | None = None

    def applied_to(self, step: Step) -> Moments:
        self.step = step
        return step.y


@torch.no_grad()
def _last_steps(
    adapter: ModelAdapter, fit: Fit, names: list[str], example: Example
) -> list[tuple[str, Step]]:
    """For each output, the site whose result it is. Empty unless every output is such a result."""
    recorders = {name: _Recorder() for name in names}
    outputs = adapter.outputs(example.inputs, Fit(fit.rhos, {**fit.terms, **recorders}))
    steps = [(name, each.step) for name, each in recorders.items() if each.step is not None]
    found = [(name, step) for y in outputs for name, step in steps if step.y.var is y.var]
    return found if len(found) == len(outputs) else []


def polish_readouts(
    adapter: ModelAdapter, fit: Fit, sites: Mapping[str, FreeSite], examples: list[Example]
) -> None:
    """Fits further the sites that end the model, with all others as `fit` has them."""
    names, kept, values = [name for name in sites if "hidden" in sites[name].raw], [], 0
    for example in examples if names else ():
        if values > _MOST_KEPT_VALUES or not (steps := _last_steps(adapter, fit, names, example)):
            break
        kept.append((example, steps))
        values += sum(y.var.numel() for _, step in steps for y in (step.x, step.y) if y is not None)
    if not kept:
        return
    free = [tensor for name in names for tensor in sites[name].raw.values()]
    optimiser, cycle = torch.optim.Adam(free, _RATE), itertools.cycle(kept)
    for step in range(_STEPS):
        optimiser.zero_grad()
        for example, steps in itertools.islice(cycle, min(_BATCHES_PER_STEP, len(kept))):
            outputs = [sites[name].terms().applied_to(own) for name, own in steps]
            loss: Tensor = losses(outputs, example)
            loss.mean().backward(inputs=free)
        for tensor in (tensor for tensor in free if tensor.grad is not None):
            tensor.grad.nan_to_num_(0, 0, 0)  # type: ignore[union-attr]
        optimiser.param_groups[0]["lr"] = _RATE * (1 - step / _STEPS)
        optimiser.step()
