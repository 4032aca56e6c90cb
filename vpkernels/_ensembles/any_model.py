"""`vp.ensemble` and `vp.classify`, and the form in which pools and predictors take a model."""

import functools
from collections.abc import Iterable
from typing import Any

from torch import nn

from .._compat import before_compiling
from .._convert import ClassDim, Converted, convert, twin_of
from .._methods import Classification
from ..nn._base import Switchable
from .mixture import Ensemble


def _has_moments(model: object) -> bool:
    return isinstance(model, nn.Module) and any(isinstance(m, Switchable) for m in model.modules())


def with_moments(model: nn.Module) -> Converted | Ensemble:
    """Layers are converted, since their moments do not say how the logits move together."""
    model = before_compiling(model)
    if isinstance(model, Converted | Ensemble):
        return model
    if not _has_moments(model):
        raise TypeError(
            "the model must be the result of vp.convert, vp.auto or vp.ensemble, or have vp.nn "
            f"noise layers, got {type(model).__name__}. Pass vp.convert(net)"
        )
    return convert(model)


def members_of(model: Converted | Ensemble) -> list[Converted]:
    return list(model.members) if isinstance(model, Ensemble) else [model]


def twin_with_moments(model: nn.Module) -> Converted | Ensemble:
    """Another model of the same weights, whose options may be changed."""
    model = with_moments(model)
    twins = [twin_of(member) for member in members_of(model)]
    return Ensemble(twins) if isinstance(model, Ensemble) else twins[0]


def ensemble(models: Iterable[nn.Module]) -> Ensemble:
    """The equal mixture of several models, which is what users without dropout have.

    Its variance is the members' mean variance plus the variance of their means. It is a module
    with `classify`, which `score_pool` and `conformal` take. It shares the members' parameters.

    Args:
        models: Two or more with the same arguments and outputs. A plain model runs as in `eval()`,
            whatever mode it is in. A converted one, or one of `vp.nn` layers, adds its variance.
    """
    if isinstance(models, nn.Module) and not isinstance(models, nn.ModuleList):
        raise TypeError("ensemble takes a list of models, got one module")
    members: list[Converted] = []
    for model in models:
        if isinstance(before_compiling(model), Ensemble):
            raise TypeError("a member is an ensemble itself; pass its .members instead")
        if _has_moments(model):
            members += members_of(with_moments(model))
        else:
            without_noise: Any = {"noise": [], "training": {"": False}, "samples": 2}
            members.append(convert(model, method="sampling", check=False, **without_noise))
    if len(members) < 2:
        raise ValueError(f"an ensemble needs at least two models, got {len(members)}")
    return Ensemble(members)


_last_with_moments = functools.lru_cache(maxsize=1)(with_moments)


def classify(
    model: nn.Module, *args: Any, class_dim: ClassDim = "auto", **kwargs: Any
) -> Classification:
    """Probabilities, entropy and mutual information, from any model with moments.

    A model of `vp.nn` layers is converted for this, and is kept until another one is passed.

    Args:
        model: Converted, compiled, of `vp.nn` layers, or an ensemble. It must give logits.
        *args, **kwargs: The model's arguments.
        class_dim: As for a converted model's own `classify`.
    """
    model = before_compiling(model)
    own = model if isinstance(model, Converted | Ensemble) else _last_with_moments(model)
    return own.classify(*args, class_dim=class_dim, **kwargs)
