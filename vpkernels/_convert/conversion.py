"""`vp.convert`."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

from torch import Tensor, nn

from .._options import Approx
from .._reference import module_and_entry
from .._rules import make_options
from .model import Converted, converted
from .weight_var import checked_weight_var


def convert(
    net: nn.Module | Callable[..., Any],
    *,
    rho: float | None = None,
    approx: Approx = "exact",
    method: Literal["forward", "adjoint", "points", "sampling"] | None = None,
    check: bool = True,
    weight_var: Mapping[str, Tensor] | Tensor | None = None,
    training: Mapping[str, bool] | None = None,
    noise: Sequence[str] | None = None,
    outputs: Callable[[Any], Any] | None = None,
    batch_dim: int = 0,
    max_outputs: int = 256,
    samples: int | None = None,
    seed: int | None = None,
    bfloat16: bool = False,
    exact_last_dropout: bool = False,
) -> Converted:
    """A module that is called like `net` and returns the mean and variance of its MC dropout.

    It shares `net`'s parameters, follows changes to `net`, and leaves `net` as it is. A spot
    check compares the first calls with a few draws of MC dropout. If you name no `method` and no
    `rho`, the model takes the forward method where that is close, and sampling where it is not.
    Its `method` and `report` say which, and why.

    Args:
        net: The trained model, or a method of it such as `net.predict`.
        rho: The allowance for correlation between a layer's inputs, from 0 to 1. It holds wherever
            `calibrate` has fitted none, and is 0 by default.
        approx: The rule for activations: "exact", "probit", a `Probit`, "taylor" or "cubature".
        method: "forward" is one pass. "adjoint" keeps correlations, for one more pass per output
            value. "points" runs the model at a few sigma points, which `calibrate` must fit first.
            "sampling" is MC dropout itself, batched, and takes any model. A named method always
            runs, and warns if it is far off.
        check: False skips the spot check.
        weight_var: Posterior variances of parameters, by their names. It may also be one flat
            vector as laplace-torch gives it, for all trainable parameters or for the last layer.
        training: Module paths to run as in training (True) or evaluation, where that is unclear.
        noise: Glob patterns: only the noise of modules whose path, or an ancestor's, matches is on.
        outputs: A function of torch ops applied to `net`'s result, to choose what is returned.
        batch_dim: The outputs' batch axis, for the adjoint method and for covariances.
        max_outputs: The most values per row that the adjoint method takes on.
        samples: How many samples or points to take, from 2 to 1,000,000. By default they are 30
            samples or 8 points.
        seed: With one, the sampling method draws the same masks at every call.
        bfloat16: Whether the sampling method runs linear layers and convolutions in bfloat16.
        exact_last_dropout: Whether the sampling method uses a formula for a dropout that only one
            linear layer or convolution separates from an output. It then needs fewer samples.
    """
    net, entry = module_and_entry(net)
    if samples is None:
        samples = 8 if method == "points" else 30
    options = make_options(
        checked_weight_var(net, weight_var), training, noise,
        method="forward" if method is None else method,
        check=bool(check), falls_back=method is None and rho is None, approx=approx,
        outputs=outputs, batch_dim=batch_dim, max_outputs=max_outputs, samples=samples, seed=seed,
        bfloat16=bool(bfloat16), exact_last_dropout=bool(exact_last_dropout), entry=entry,
    )  # fmt: skip
    return converted(net, options, 0.0 if rho is None else rho)
