"""What watching a model has shown."""

from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

from torch import Tensor

from ..._rules import Refusal
from ..loop import Recipe

NOTHING_IS_RANDOM = (
    "nothing in the model is random, so there is no uncertainty to estimate. It needs dropout with "
    "p > 0, a vp.nn noise layer, weight_var or an uncertain input"
)


class Limits(NamedTuple):
    """Why a method may not run."""

    state_refusal: Refusal | None = None  # the next call would read what this one wrote
    one_pass_refusal: Refusal | None = None  # only sampling can have all of the noise
    why_looped: str | None = None  # and sampling cannot be batched


class Remarks(NamedTuple):
    """What to tell the user."""

    left_out: tuple[str, ...] = ()  # the noise of train() that the instrumented copy lacks
    one_pass_warnings: tuple[str, ...] = ()
    sampling_warnings: tuple[str, ...] = ()
    drawing: Collection[str] = ()  # the paths of the modules that draw
    chooses_at_random: bool = False  # some module's path, as LayerDrop does


class Effects(NamedTuple):
    """What a call does besides computing its output."""

    random_functions: Collection[Callable[..., Any]] = ()
    draws_in_evaluation: bool = False
    uses_global_generators: bool = False  # it seeds torch's, or draws from Python's or NumPy's
    written: Collection[Tensor] = ()  # the user's tensors that it writes to
    writes_attributes: bool = False
    changes_arguments: bool = False


class Plan(NamedTuple):
    """How to run a model with its noise on. `observe` makes one, and every method follows it."""

    truth: Recipe  # for the reference: all of the noise
    propagated: Recipe  # for the instrumented copy: flags alone, on the path of evaluation
    plain: Recipe  # no noise, for the outputs that are not floating-point
    limits: Limits = Limits()
    remarks: Remarks = Remarks()
    effects: Effects = Effects()
    gives_probabilities: bool = False  # its last step, moves aside, is a softmax or a sigmoid
    channel_axes: tuple[int | None, ...] = ()  # of its floating-point outputs, from the end
    logits_layout: tuple[int, int | None] = (0, None)  # their number of axes, and that axis
    mask_position: int | None = None  # of `attention_mask` among its positional parameters
    takes_our_recurrent_layers: bool = False  # it does not ask for the class of torch's
    has_every_flag: bool = True  # False if a module is off whose flag may yet guard other noise

    @property
    def switches(self) -> tuple[Mapping[str, bool], Mapping[str, bool]]:
        """All that decides which noise the instrumented copy has."""
        return self.propagated.flags, self.propagated.dropout

    @property
    def has_noise(self) -> bool:
        """Whether the model has any of its own, whichever methods can follow it."""
        remarks = self.remarks
        return bool(remarks.drawing or remarks.chooses_at_random or self.limits.one_pass_refusal)

    def serves_as(self, other: "Plan") -> bool:
        """Whether a run by this plan gives what one by `other` would."""
        return (
            self.switches == other.switches
            and not any(other.limits)
            and self.effects.changes_arguments >= other.effects.changes_arguments
        )

    def is_alike(self, other: "Plan") -> bool:
        """Whether one of the two can stand for both."""
        is_plain = not (any(self.limits) or self.effects.written or other.effects.written)
        has_same_warnings = self.remarks[:3] == other.remarks[:3]
        has_same_effects = (
            self.effects[:3] == other.effects[:3] and self.effects[4:] == other.effects[4:]
        )
        return self.serves_as(other) and is_plain and has_same_warnings and has_same_effects
