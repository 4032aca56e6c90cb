"""What the kernels must reproduce. It is the package's own code, so it is no independent truth:
the reference is itself held to integration and sampling, in the same tests as the kernels."""

import torch
from truth import to_double

import vpkernels as vp


def in_float64(function, *args, **kwargs):
    """The reference backend in double precision."""
    with vp.backend("reference"), torch.device("cpu"):
        return function(*to_double(args), **{k: to_double(v) for k, v in kwargs.items()})
