"""What watching a model has shown."""

from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from torch import Tensor

from ..core.errors import Refusal
from ..reference import Recipe


class Plan(NamedTuple):
    """How to run a model with its noise on. `observe` makes one, and every method follows it."""

    truth: Recipe  # for the reference: all of the noise
    propagated: Recipe  # for the instrumented copy: flags alone, on the path of evaluation
    plain: Recipe  # no noise, for the outputs that are not floating-point

    # Why a method may not run.
    state_refusal: Refusal | None = None  # the next call would read what this one wrote
    one_pass_refusal: Refusal | None = None  # only sampling can have all of the noise
    needs_loop: bool = False  # and sampling cannot be batched
    uses_global_generators: bool = False  # it seeds torch's, or draws from Python's or NumPy's

    # What to tell the user.
    left_out: tuple[str, ...] = ()  # the noise of train() that `propagated` lacks
    one_pass_warnings: tuple[str, ...] = ()
    sampling_warnings: tuple[str, ...] = ()
    drawing: Collection[str] = ()  # the paths of the modules that draw

    # What a call does besides computing its output.
    random_functions: Collection[Any] = ()
    draws_in_evaluation: bool = False
    written: Collection[Tensor] = ()  # the user's tensors that it writes to
    writes_attributes: bool = False
    changes_arguments: bool = False

    gives_probabilities: bool = False  # its last step, moves aside, is a softmax or a sigmoid
    takes_our_recurrent_layers: bool = False  # it does not ask for the class of torch's
    has_every_flag: bool = True  # False if a module is off whose flag may yet guard other noise

    @property
    def switches(self) -> tuple[Mapping[str, bool], Mapping[str, bool]]:
        """All that decides which noise the instrumented copy has."""
        return self.propagated.flags, self.propagated.dropout

    def serves_as(self, other: "Plan") -> bool:
        """Whether a run by this plan gives what one by `other` would."""
        return (
            self.switches == other.switches
            and not (other.state_refusal or other.one_pass_refusal or other.needs_loop)
            and self.changes_arguments >= other.changes_arguments
        )
