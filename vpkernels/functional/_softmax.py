"""Softmax and log-softmax of independent logits."""

from collections.abc import Callable

from .._formulas.activations import poison
from .._formulas.softmax import leads, normalise
from .._moments import Moments, from_op, widen
from .._ops import groups as ops
from .._options import EXACT, TAYLOR, Approx, activation_for
from ._activations import sigmoid, softplus
from ._checks import Value, widened_pair

Squash = Callable[..., Moments]


def softmax_through(
    x: Value, dim: int, approx: Approx, log: bool, squash: Squash | None = None
) -> Moments:
    """`squash` stands in for the sigmoid or softplus, the one step that adds noise of its own."""
    mean, var = widened_pair(x)
    if mean.numel() == 0 or mean.dim() == 0 or mean.shape[dim] == 1:
        return Moments(mean.log_softmax(dim) if log else mean.softmax(dim), var * 0)
    if squash is None and activation_for(None, approx).approx == EXACT:
        return from_op(ops.softmax(mean, var, dim, log))
    m, v = poison(widen(mean), var).movedim(dim, -1), var.movedim(dim, -1)
    lead = Moments(*leads(m, v, linearised=activation_for(None, approx).approx == TAYLOR))
    if log:
        m, v = -(softplus if squash is None else squash)(-lead, approx=approx)
    else:
        m, v = normalise(*(sigmoid if squash is None else squash)(lead, approx=approx))
    return Moments(m.movedim(-1, dim).to(mean.dtype), v.movedim(-1, dim))


def softmax(x: Value, dim: int = -1, *, approx: Approx = "exact") -> Moments:
    """The means sum to 1, and each variance is at most mean · (1 − mean)."""
    return softmax_through(x, dim, approx, log=False)


def log_softmax(x: Value, dim: int = -1, *, approx: Approx = "exact") -> Moments:
    """The moments of the logarithm, so the exponentials of the means sum to less than 1."""
    return softmax_through(x, dim, approx, log=True)
