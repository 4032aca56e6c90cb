"""The choice among routes, with the CPU's routes and with mocks."""

import math
import threading
import warnings

import pytest
import torch
from definition import in_float64
from torch.utils.checkpoint import checkpoint
from truth import assert_near, random_moments

import vpkernels as vp
from vpkernels import functional as vf
from vpkernels._backends import native, race, trials
from vpkernels._backends.backend import Backend
from vpkernels._backends.plain import solve_plainly
from vpkernels._compat import allows_tf32
from vpkernels._ops import dispatch
from vpkernels._options import NO_ACTIVATION

pytestmark = pytest.mark.host_only


class Mock(Backend):
    def __init__(self, seconds, then=lambda problem: None):
        self.seconds, self.then, self.calls = seconds, then, 0

    def routes(self, problem):
        return {"route": self.run}

    def run(self, problem):
        self.calls += 1
        solve_plainly(problem)
        self.then(problem)


def stated_seconds(route, problem):
    route(problem)
    return getattr(getattr(route, "__self__", None), "seconds", 100)


@pytest.fixture
def racing(monkeypatch):
    def install(clock=stated_seconds, **members):
        backend = race.RacingBackend(members, clock)
        monkeypatch.setitem(dispatch.loaded, "cpu", backend)
        return backend

    return install


def check_linear(rows=3):
    x, weight = random_moments(rows, 20), torch.randn(7, 20)
    assert_near(vf.linear(x, weight, rho=0.1), in_float64(vf.linear, x, weight, rho=0.1), 1e-4)


def winners(backend):
    return [choice.name for choice in backend.choices.values()]


def test_the_fastest_wins_once_for_each_size_class(racing):
    slow, fast = Mock(2), Mock(1)
    backend = racing(triton=slow, cuda=fast)
    check_linear(4)
    raced = slow.calls, fast.calls
    check_linear(7)
    assert (slow.calls, fast.calls) == (raced[0], raced[1] + 1)
    fast.seconds = 3
    check_linear(100)
    slow.seconds = fast.seconds = 200
    check_linear(1000)
    assert winners(backend) == ["cuda route", "triton route", "plain torch"]


def no_compiler(problem):
    raise RuntimeError("Failed to find C compiler")


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        (no_compiler, "C compiler"),
        (lambda p: p.out_var.mul_(1.01), "values of out_var are wrong"),
        (lambda p: p.out_mean[-1, -1].fill_(math.nan), "1 of 21 values of out_mean"),
    ],
)
def test_a_route_that_fails_or_is_wrong_warns_once_and_is_passed_over(racing, fault, reason):
    backend = racing(triton=Mock(1, fault), cuda=Mock(2))
    with pytest.warns(UserWarning, match=f"triton route.*{reason}") as caught:
        for rows in (3, 3, 100):
            check_linear(rows)
    assert len(caught) == 1 and winners(backend) == ["cuda route"] * 2


def test_zeros_do_not_hide_a_fault_and_nan_is_not_taken_for_one(racing):
    backend = racing(triton=Mock(1, lambda p: p.out_var.mul_(2)), cuda=Mock(2))
    with pytest.warns(UserWarning, match="triton route") as caught:
        vf.linear(torch.zeros(3, 4), torch.zeros(2, 4), dropout=0.1)
        vf.linear(torch.full((30, 4), math.nan), torch.ones(2, 4), dropout=0.1)
    assert len(caught) == 1 and winners(backend) == ["cuda route"] * 2


def test_a_winner_that_fails_later_is_replaced_but_not_for_lack_of_memory(racing):
    def no_memory(problem):
        raise torch.OutOfMemoryError

    first = Mock(1)
    backend = racing(triton=first, cuda=Mock(2))
    check_linear()
    first.then = no_memory
    with pytest.raises(torch.OutOfMemoryError):
        check_linear()
    first.then = no_compiler
    with pytest.warns(UserWarning, match="C compiler"):
        check_linear()
    check_linear()
    assert winners(backend) == ["cuda route"]


def test_nothing_is_timed_with_deterministic_algorithms_or_during_capture(racing, monkeypatch):
    member = Mock(2)
    backend = racing(lambda *_: pytest.fail("timed"), triton=member, cuda=Mock(1))
    with monkeypatch.context() as patch:
        patch.setattr(race, "is_capturing", lambda like: True)
        with pytest.warns(UserWarning, match="CUDA graph records plain torch"):
            check_linear()
    assert not backend.choices and not member.calls
    torch.use_deterministic_algorithms(True)
    try:
        check_linear()
    finally:
        torch.use_deterministic_algorithms(False)
    assert winners(backend) == ["triton route"]


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_the_cpu_routes_race_on_a_real_clock_and_leave_the_generator_alone(racing, mode):
    layers = vp.nn.LSTM(6, 8, input_dropout=0.2, rho=0.1).eval(), vp.nn.Linear(8, 4, rho=0.1)
    x = torch.randn(3, 2, 6)

    def run():
        out = vf.max_pool1d(vf.tanh(layers[1](layers[0](x)[0])), 2)
        weights = [p for layer in layers for p in layer.parameters()]
        return *out, *(torch.autograd.grad(out.var.sum(), weights) if out.var.requires_grad else ())

    with mode(), warnings.catch_warnings():
        warnings.simplefilter("error")
        expected, state = run(), torch.get_rng_state()
        backend = racing(race.seconds_per_call, cpu=dispatch.load("cpu"))
        assert_near(run(), expected, 1e-4)
    assert torch.equal(torch.get_rng_state(), state)
    raced = {name for choice in backend.choices.values() for name in choice.seconds}
    assert raced == {"cpu fused", "cpu panels", "cpu vendor", "plain torch"}


@torch.no_grad()
def test_a_warm_up_at_rho_0_races_the_kind_that_a_graph_will_capture(racing, monkeypatch):
    member, x, weight = Mock(1), random_moments(3, 20), torch.randn(7, 20)
    backend = racing(cuda=member)
    monkeypatch.setattr(race, "can_capture", lambda like: True)
    expected, calls = vf.linear(x, weight), member.calls
    monkeypatch.setattr(race, "is_capturing", lambda like: True)
    captured = backend.linear(*x, weight, None, None, None, torch.tensor(0.0), 0.0, NO_ACTIVATION)
    assert member.calls == calls + 1
    assert_near(captured, tuple(expected), 1e-5)


def test_tf32_does_not_ban_a_correct_taylor_relu(racing, monkeypatch):
    class Tf32(Mock):
        def run(self, problem):
            cut = [
                (t.view(torch.int32) & -8192).view(t.dtype) for t in (problem.mean, problem.weight)
            ]
            solve_plainly(problem._replace(mean=cut[0], weight=cut[1]))

    monkeypatch.setattr(trials, "allows_tf32", lambda: True)
    backend = racing(triton=Tf32(1))
    vf.linear(random_moments(64, 512), torch.randn(1024, 512), activation="relu", approx="taylor")
    assert winners(backend) == ["triton route"]


def test_no_timing_decides_the_precision(racing, monkeypatch):
    vp.set_full_precision(False)
    monkeypatch.setattr(native, "has_bfloat16_cores", lambda device: True)
    backend = racing(triton=Mock(200))  # slower than plain torch
    vf.linear(random_moments(64, 64), torch.randn(8, 64))
    assert winners(backend) == ["triton route"]


def test_a_weight_without_storage_reaches_no_route(racing, monkeypatch):
    monkeypatch.setattr(torch.Tensor, "is_cpu", False)  # as on a GPU, where nothing else checks
    member, weight = Mock(1), torch.ones(7, 20)
    member.run = lambda problem: pytest.fail("a kernel was given a null pointer")
    racing(triton=member)
    weight.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match=r"weight, of shape \(7, 20\), has no storage"):
        vf.linear(random_moments(3, 20), weight)


def test_tf32_follows_both_of_torchs_interfaces():
    try:
        torch.backends.fp32_precision = "tf32"
        assert allows_tf32()
        torch.set_float32_matmul_precision("high")
        torch.backends.cuda.matmul.fp32_precision = "ieee"
        assert not allows_tf32()
        torch.set_float32_matmul_precision("high")
        assert allows_tf32()
    finally:
        torch.backends.fp32_precision = "none"
        torch.set_float32_matmul_precision("highest")


def test_a_backend_that_fails_its_self_check_says_why(monkeypatch):
    monkeypatch.setitem(dispatch.loaded, "triton", Mock(1, no_compiler))
    assert "C compiler" in dispatch._why_broken.__wrapped__("triton", torch.device("cpu"))
    assert dispatch._why_broken.__wrapped__("cpu", torch.device("cpu")) is None


def test_a_checkpoint_keeps_the_forced_backend_on_another_thread():
    layer, x = vp.nn.Linear(4, 3, rho=0.1, dropout=0.2).eval(), torch.randn(2, 4)
    (expected,) = torch.autograd.grad(layer(x).var.sum(), layer.weight)
    with vp.backend("reference"):
        loss = checkpoint(lambda x: layer(x).var.sum(), x, use_reentrant=False)
        thread = threading.Thread(target=loss.backward)
        thread.start()
        thread.join()
    torch.testing.assert_close(layer.weight.grad, expected)
