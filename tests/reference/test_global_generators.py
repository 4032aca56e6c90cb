"""Watching a model leaves the global generators alone, and tells its draws from a thread's."""

import itertools
import random
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hidden_noise import (
    VARIANCE,
    FromNumPy,
    FromPython,
    Regularized,
    followed,
)
from torch import nn
from truth import Forward, assert_moments, convert, estimate

import vpkernels as vp


def host_states():
    return random.getstate(), np.random.get_state()[1].tobytes(), np.random.get_state()[2:]


@pytest.mark.parametrize("method", ["forward", "adjoint", "sampling"])
def test_the_checks_run_once_for_a_code_path_and_leave_every_generator(method):
    calls, net = [], followed(Regularized)
    net.register_forward_pre_hook(lambda *_: calls.append(1))
    model = convert(net, method=method, seed=0)
    states = torch.get_rng_state(), host_states()
    model(torch.ones(3, 2))
    calls.clear()
    model(torch.ones(1, 2))
    assert calls == [1] and torch.equal(states[0], torch.get_rng_state())
    assert states[1] == host_states()


@pytest.mark.parametrize("way", ["sampling", "monte_carlo"])
@pytest.mark.parametrize("is_global", [False, True])
@pytest.mark.parametrize("programs_seed", [0, 1])
@pytest.mark.host_only
def test_a_draw_that_forward_seeds_is_a_constant(way, is_global, programs_seed):
    def forward(_, x):
        h = F.dropout(x)
        with torch.random.fork_rng():
            generator = torch.manual_seed(1) if is_global else torch.Generator().manual_seed(1)
            return h + 3 * torch.randn(x.shape, generator=None if is_global else generator)

    before = torch.manual_seed(programs_seed).get_state()
    out = estimate(way, Forward(forward), torch.ones(8, 4))
    assert out.var.mean().item() == pytest.approx(1, rel=0.05)
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.host_only
def test_a_thread_that_draws_while_the_model_is_watched_gets_its_own_numbers():
    drawn = []

    def forward(_, x):
        if not drawn:
            thread = threading.Thread(target=lambda: drawn.append(torch.rand(700)))
            thread.start()
            thread.join()
        return F.dropout(x)

    torch.manual_seed(3)
    estimate("sampling", Forward(forward), torch.ones(8, 4))
    expected = torch.rand(1400, generator=torch.Generator().manual_seed(3))
    assert torch.equal(torch.cat([drawn[0], torch.rand(700)]), expected)


@pytest.mark.parametrize("method", ["forward", "sampling"])
@pytest.mark.host_only
def test_another_thread_may_draw_during_a_first_call(method):
    stop, drawn = threading.Event(), []

    def draw():
        while not stop.is_set():
            drawn.append((torch.rand((), dtype=torch.float64).item(), np.random.rand()))

    (thread := threading.Thread(target=draw)).start()
    try:
        for _ in range(3):
            assert_moments(
                estimate(method, followed(Regularized), torch.ones(8, 4)), 1, VARIANCE, method
            )
    finally:
        stop.set()
        thread.join()
    assert all(len(set(column)) == len(drawn) for column in zip(*drawn, strict=True))


@pytest.mark.parametrize("method", ["forward", "sampling"])
@pytest.mark.parametrize("draw", [random.random, np.random.rand])
@pytest.mark.parametrize("every", [2, 3])
@pytest.mark.host_only
def test_a_thread_that_draws_now_and_then_is_not_taken_for_the_model(method, draw, every):
    """The other thread draws in the middle of some runs, and at no other time."""
    runs, drawn = itertools.count(), []
    with ThreadPoolExecutor(1) as other:

        def forward(s, x):
            if next(runs) % every == 0:
                drawn.append(other.submit(draw).result())
            return F.dropout(x, 0.5, s.training)

        out = estimate(method, Forward(forward).eval(), torch.ones(8, 4))
    assert_moments(out, 1, 1, method)
    assert len(set(drawn)) == len(drawn) > 1


class SeldomFromPython(nn.Module):
    def forward(self, x):
        return 0 * x if self.training and random.random() < 1e-6 else x


class SeedsNumPy(nn.Module):
    def forward(self, x):
        np.random.seed(0)
        return 2 * x * torch.tensor(np.random.rand(*x.shape) < 0.5) if self.training else x


@pytest.mark.parametrize("kind", [FromNumPy, FromPython, SeldomFromPython, SeedsNumPy])
@pytest.mark.host_only
def test_the_models_own_draws_are_seen_and_undone_beside_an_idle_thread(kind):
    net, before = followed(kind), host_states()
    with ThreadPoolExecutor(1) as other:
        other.submit(int).result()  # which starts the thread
        with pytest.raises(vp.Refusal, match="Python's or NumPy's generator"):
            convert(net, method="forward")(torch.ones(8, 4))
    assert host_states() == before
