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


def mc_loop(net, samples):
    net = copy.deepcopy(net).train()
    return lambda x: _moments(torch.stack([net(x) for _ in range(samples)]))


def mc_done_well(net, samples):
    """All before the first dropout runs once, the rest on cache-sized batches of samples."""
    first = next(i for i, layer in enumerate(net) if isinstance(layer, nn.Dropout))
    certain, noisy = net[:first], copy.deepcopy(net[first:]).train()

    def estimate(x):
        features, draws = certain(x), []
        for part in torch.arange(samples).split(max(1, (1 << 21) // features.numel())):
            batch = features.expand(len(part), *features.shape).flatten(0, 1)
            draws.append(noisy(batch).unflatten(0, (len(part), -1)))
        return _moments(torch.cat(draws))

    return estimate
