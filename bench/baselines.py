"""MC dropout in a loop, and by other libraries."""

import copy

import torch

from vpkernels._bench.rivals import moments_of, noisy_copy


def mc_loop(net, samples):
    net = noisy_copy(net)
    return lambda x: moments_of(torch.stack([net(x) for _ in range(samples)]))


def mc_baal(net, samples):
    """baal's module, with the samples stacked in one batch as its ModelWrapper does by default."""
    from baal.bayesian.dropout import MCDropoutModule

    patched = MCDropoutModule(copy.deepcopy(net)).eval()
    return lambda x: moments_of(patched(x.repeat(samples, 1, 1, 1)).unflatten(0, (samples, -1)))


def mc_baal_cached(net, samples):
    """baal's loop, in which a layer whose input has not changed returns its last result."""
    from baal.bayesian.caching_utils import MCCachingModule
    from baal.bayesian.dropout import MCDropoutModule

    patched = MCCachingModule(MCDropoutModule(copy.deepcopy(net)).eval())
    return lambda x: moments_of(torch.stack([patched(x) for _ in range(samples)]))


def mc_torch_uncertainty(net, samples):
    """torch-uncertainty's wrapper, which by default stacks the samples in one batch."""
    from torch_uncertainty.methods import mc_dropout

    wrapped = mc_dropout(copy.deepcopy(net), samples).eval()
    return lambda x: moments_of(wrapped(x).unflatten(0, (samples, -1)))
