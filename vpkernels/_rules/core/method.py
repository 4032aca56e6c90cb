"""The two interfaces between the steps: what a run offers, and what a method must do.

An operand is an uncertain value, a plain tensor or a number. Verbs return uncertain values.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import torch.nn.functional as F
from torch import Tensor

from ..._formulas.affine import Rho
from ..._moments import Moments
from ..._options import Approx
from ...functional._channels import Correction
from ...functional._logits import Logits
from ...functional._wide_logits import WideLogits
from ...nn._stack import Packed, Result, Stack, plain_update, sample_stack
from .errors import Refusal, Unsupported
from .options import Options
from .points import PointSource
from .scope import Scope
from .source import Source
from .structure import map_leaves
from .value import Uncertain

OnMoments = Callable[..., Moments]
"""A formula of vp.functional."""


class NoRule(Exception):
    """A rule or a verb does not cover these arguments, so the fallback gets the call."""


class Call(NamedTuple):
    """A call of a torch function, as the model made it."""

    func: Any
    args: tuple
    kwargs: dict[str, Any]
    writes: bool = False  # to its first argument
    draws: bool = False  # random numbers

    def on(self, change: Callable[[Any], Any]) -> Any:
        """The result with each operand changed. A write goes to a copy, which is returned."""
        args, kwargs = map_leaves(change, (self.args, self.kwargs))
        if not self.writes:
            return self.func(*args, **kwargs)
        target = args[0].clone()
        self.func(target, *args[1:], **kwargs)
        return target


class Layer(NamedTuple):
    """A linear layer or a convolution. Both functions take (x, weight, bias)."""

    on_moments: OnMoments
    plain: Callable[..., Tensor]
    op: str  # whose ρ it has, unless the module owns the weight
    options: Mapping[str, Any] | None = None  # a convolution's, as far as they were given
    is_transposed: bool = False  # its weight has the inputs first


Observer = Callable[[str, Any], None]
"""Takes a module's path and its output."""


class Calibration(NamedTuple):
    """What has been fitted to a model, by site."""

    rhos: Mapping[str, Rho] = {}
    terms: Mapping[str, Correction] = {}
    joins_functions: bool = True  # False for a model that was stored before format 3
    points: PointSource | None = None


class Wanted(NamedTuple):
    """What a call is to return, if that is not the moments of the model's output."""

    then: Callable[[Any], Any] | None = None  # is applied to the output, as part of the model
    is_covariance: bool = False  # each row's covariance, in place of Moments
    class_dim: Callable[[], int] | None = None  # `Classified`, for an axis known after `then`


class Request(NamedTuple):
    """What one call is to compute. A method is made from it."""

    options: Options
    calibration: Calibration = Calibration()
    wanted: Wanted = Wanted()
    observer: Observer | None = None
    keeps_graph: bool = False  # for a calibration's gradients
    is_stratified: bool = True  # False gives independent samples
    is_small: bool = False  # all samples are known to fit in one chunk


class Classified(NamedTuple):
    """A classifier's logits, with what a one-pass method knows of how they move together."""

    moments: Moments
    draws: Logits | WideLogits
    covariance: Callable[[], Tensor]  # (*positions, K, K)


class Context(Protocol):
    """What the run offers to rules and methods."""

    scope: Scope
    is_eager: bool

    def value(self, payload: Any, like: Tensor) -> Uncertain: ...

    def approx(self) -> Approx: ...

    def note(self, source: Source) -> None: ...

    def error(self, what: str, kind: type[Refusal] = Unsupported) -> Exception:
        """A refusal that names the module. `what` continues the sentence."""

    def warn(self, topic: str, what: str) -> None: ...

    def traced(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Run torch code as if the model had, so that its noise is seen too."""

    def as_rule(self, function: Callable[..., Any], *args: Any) -> Any:
        """From within `traced`, run torch code unseen again."""

    def write(self, target: Any, value: Any, index: Any = None) -> Uncertain: ...


class Method(Protocol):
    """A way of carrying noise to the outputs: the verbs that rules translate torch calls into.

    An exact method is never asked for moments, so it leaves out the verbs that raise NoRule.
    The last three spell their op out in simpler ones, for a method to improve on."""

    context: Context
    keeps_graph: bool = False  # autograd must record, whatever the model's forward says
    has_own_layout: bool = False  # some payloads lack the strides that torch would give
    has_random_integers: bool = False  # among its outputs, which then are one draw's
    is_exact: bool = False  # its fallback is, so it takes only the rules that are too

    def takes(self, rule: Any, operands: Sequence[Uncertain]) -> bool:
        """Whether a call with this rule and these uncertain operands goes by the rule."""
        return rule.is_exact or not self.is_exact

    def apply_rule(self, rule: Any, call: Call, operands: list[Uncertain]) -> Any:
        """The rule's result for a call, whose uncertain arguments are `operands`."""
        return rule.function(self, *call.args, **call.kwargs)

    def gaussian(self, x: Moments, is_parameter: bool) -> Uncertain:
        """An uncertain input, or a parameter with a posterior."""

    def noise(self, source: Source, x: Any) -> Uncertain: ...

    def move(self, move: Callable[..., Any], *operands: Any) -> Any:
        """`move` only copies elements of its operands, or of lists of them, and may split them."""

    def linear(self, formula: OnMoments, *operands: Any, op: str | None = None) -> Uncertain:
        """A map that is linear, plus a constant. Given `op`, `formula` takes that op's `rho`."""
        raise NoRule("")

    def linearised(self, formula: OnMoments, axis: int | None, *operands: Any) -> Uncertain:
        """A power, or a norm with its channels along `axis`, counted from the end. A norm's formula
        takes a last argument: whether it may be rough."""
        raise NoRule("")

    def affine(self, layer: Layer, x: Any, weight: Any, bias: Any) -> Uncertain:
        raise NoRule("")

    def pointwise(self, formula: OnMoments, x: Uncertain) -> Uncertain:
        """`formula` takes x and `approx`."""
        raise NoRule("")

    def product(self, a: Any, b: Any, contraction: Callable[..., Tensor] | None) -> Uncertain:
        """Elementwise, or summed as by `contraction`."""
        raise NoRule("")

    def softmax(self, x: Uncertain, dim: int, log: bool) -> Uncertain:
        raise NoRule("")

    def class_probabilities(self, x: Uncertain, dim: int) -> Uncertain:
        """A softmax whose variance need not be right, since only its mean will be read."""
        return self.softmax(x, dim, log=False)

    def maximum(self, pool: OnMoments, x: Uncertain) -> Uncertain:
        """`pool` takes x, the function that folds a window or None, and `approx`."""
        raise NoRule("")

    def attention(self, attend: Callable[[Callable[..., Any]], Any]) -> Any:
        """`attend` spells the op out. It is given a way to call the function that makes attention
        weights of the queries, keys and mask."""

    def custom(self, formula: Callable[..., Any], args: tuple, kwargs: dict[str, Any]) -> Any:
        """A rule that the user has registered."""
        raise NoRule("")

    def fallback(self, call: Call, reason: str) -> Any:
        """A call without a rule. For one that writes, the target's new value."""

    def settle(self, output: Any) -> Any:
        """The model's own output, before steps that the caller adds to the model."""
        return output

    def finish(self, output: Any) -> Any:
        """The model's output with Moments for each floating-point tensor."""

    def before_write(self, tensor: Tensor) -> None:
        """The model is about to change a plain tensor in place."""
        return None

    def after_rule(self, call: Call, result: Any) -> None:
        """With `has_own_layout`, gives a rule's result the strides that torch would have."""
        return None

    def sequence(self, layers: Sequence[Any], x: Any) -> Any:
        for layer in layers:
            x = layer(x)
        return x

    def recurrent(self, stack: Stack, x: Packed) -> Result:
        return self.context.traced(sample_stack, stack, x)

    def cell(self, cell: int, x: Any, h: Any, c: Any, weights: Sequence[Any]) -> tuple[Any, Any]:
        w_ih, w_hh, b_ih, b_hh = weights
        return plain_update(cell, F.linear(x, w_ih, b_ih), F.linear(h, w_hh, b_hh), h, c)
