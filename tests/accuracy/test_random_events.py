"""Random sequences of events in a converted model's life. VPKERNELS_HISTORIES sets how many.

Each call is judged by samples of the model as it is then. A training step or a load takes the model
between states that one pass suits and states that it does not.
"""

import copy
import os
import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parameters_to_vector, vector_to_parameters
from truth import mc_dropout, std_error

import vpkernels as vp

pytestmark = pytest.mark.host_only
HISTORIES, EVENTS, ROWS = int(os.environ.get("VPKERNELS_HISTORIES", 24)), 6, 32
OPTIMISERS = [
    lambda parameters: torch.optim.SGD(parameters, 0.6),
    lambda parameters: torch.optim.Adam(parameters, 0.6, fused=True),
    lambda parameters: torch.optim.AdamW(parameters, 0.6, foreach=True),
    lambda parameters: torch.optim.Adagrad(parameters, 0.6, fused=True),
]


class Net(nn.Module):
    """One pass takes the two uses of `h` as independent. Their share follows weights and inputs."""

    def __init__(self):
        super().__init__()
        self.heads = nn.ModuleList(nn.Linear(16, 4) for _ in range(2))
        self.shares, self.p = nn.Parameter(torch.zeros(2, 4)), 0.2

    def forward(self, x, head=0, extra=0.0):
        h = self.heads[head](F.dropout(x, self.p, self.training))
        share = self.shares[head] + extra + 0.6 * (x.std(1, keepdim=True) > 3)
        return h - share.clamp(0, 0.8) * h[:]


class History:
    def __init__(self, seed):
        torch.manual_seed(seed)
        self.random, self.net = random.Random(seed), Net()
        self.model, self.arguments, self.scale = vp.convert(self.net), (0, 0.0), 1.0
        self.saved = copy.deepcopy(self.model.state_dict())

    def rows(self):
        return (self.scale * torch.randn(ROWS, 16)).to(self.net.shares.dtype)

    def calls(self):
        for _ in range(self.random.choice([1, 3, 10])):
            self.model(self.rows(), *self.arguments)

    def training_step(self):
        self.model(self.rows(), *self.arguments).mean.sum().backward()
        self.net.shares.grad = torch.full_like(self.net.shares, self.random.choice([-1.0, 1.0]))
        self.random.choice(OPTIMISERS)([self.net.shares]).step()

    def write_through_data(self):
        self.net.shares.data[self.random.randrange(2)] = self.random.choice([0.0, 0.7])

    def write_as_a_vector(self):
        shares = self.random.choice([0.0, 0.7]) + 0 * parameters_to_vector([self.net.shares])
        vector_to_parameters(shares.detach(), [self.net.shares])

    def save(self):
        self.saved = copy.deepcopy(self.model.state_dict())

    def load(self):
        self.model.load_state_dict(self.saved)

    def load_other_weights(self):
        other = Net()
        other.shares.data += self.random.choice([0.0, 0.7])
        self.net.load_state_dict(other.state_dict())

    def cast(self):
        self.model.to(self.random.choice([torch.float32, torch.float64]))

    def other_rate(self):
        self.net.p = self.random.choice([0.1, 0.3, 0.5])

    def other_arguments(self):
        self.arguments = self.random.randrange(2), self.random.choice([0.0, 0.6])

    def other_inputs(self):
        """Drift has 64 calls to be found in."""
        self.scale = self.random.choice([1.0, 8.0])
        for _ in range(63):
            self.model(self.rows(), *self.arguments)


KINDS = [kind for name, kind in vars(History).items() if callable(kind) and name != "rows"][1:]


@pytest.mark.parametrize("seed", range(HISTORIES))
def test_every_call_keeps_the_promise(seed):
    history, told = History(seed), []
    for event in [History.calls, *history.random.choices(KINDS, k=EVENTS)]:
        told.append(event.__name__)
        with torch.set_grad_enabled(event is History.training_step):
            event(history)
        with torch.no_grad():
            out = history.model(x := history.rows(), *history.arguments)
        truth = mc_dropout(history.net, x, *history.arguments, samples=500)
        # 500 samples add an error of 0.03, which is 0.002 on top of the promised 0.3.
        assert std_error(out, truth) < 0.302, told
