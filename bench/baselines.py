"""What a user would write without this library."""

import copy

import torch
import torch.nn.functional as F
from torch import nn


def affine(mean, var, weight, rho, squared=None, absolute=None):
    """The formula in plain torch, with W² and |W| formed now or given."""
    out_var = F.linear(var, weight.square() if squared is None else squared)
    if rho:
        spread = F.linear(var.sqrt(), weight.abs() if absolute is None else absolute)
        out_var = torch.lerp(out_var, spread.square(), rho)
    return F.linear(mean, weight), out_var


def _moments(draws):
    var, mean = torch.var_mean(draws, 0)
    return mean, var


def _noisy(net):
    net = copy.deepcopy(net).train()
    for layer in net.modules():
        if isinstance(layer, nn.modules.batchnorm._BatchNorm):
            layer.eval()
    return net


def mc_loop(net, samples):
    net = _noisy(net)
    return lambda x: _moments(torch.stack([net(x) for _ in range(samples)]))


def mc_baal(net, samples):
    """baal's module, with the samples stacked in one batch as its ModelWrapper does by default."""
    from baal.bayesian.dropout import MCDropoutModule

    patched = MCDropoutModule(copy.deepcopy(net)).eval()
    return lambda x: _moments(patched(x.repeat(samples, 1, 1, 1)).unflatten(0, (samples, -1)))


def mc_baal_cached(net, samples):
    """baal's loop, in which a layer whose input has not changed returns its last result."""
    from baal.bayesian.caching_utils import MCCachingModule
    from baal.bayesian.dropout import MCDropoutModule

    patched = MCCachingModule(MCDropoutModule(copy.deepcopy(net)).eval())
    return lambda x: _moments(torch.stack([patched(x) for _ in range(samples)]))


def mc_torch_uncertainty(net, samples):
    """torch-uncertainty's wrapper, which by default stacks the samples in one batch."""
    from torch_uncertainty.methods import mc_dropout

    wrapped = mc_dropout(copy.deepcopy(net), samples).eval()
    return lambda x: _moments(wrapped(x).unflatten(0, (samples, -1)))


def mc_done_well(net, samples, batch_elements=1 << 21):
    """All before the first dropout runs once, and the rest on batches of samples.

    The default size of a batch suits a CPU's cache.
    """
    certain, noisy = nn.Identity(), _noisy(net)
    if isinstance(net, nn.Sequential):
        first = next(
            i for i, layer in enumerate(net) if isinstance(layer, nn.Dropout | nn.Dropout2d)
        )
        certain, noisy = net[:first], noisy[first:]

    def estimate(x):
        features, draws = certain(x), []
        for part in torch.arange(samples).split(max(1, batch_elements // features.numel())):
            batch = features.expand(len(part), *features.shape).flatten(0, 1)
            draws.append(noisy(batch).unflatten(0, (len(part), -1)))
        return _moments(torch.cat(draws))

    return estimate
