"""The sampling method: unbiased, batched where that is right, and looped where it is not."""

import sys

import measure
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence
from truth import Forward, assert_as_sampled, assert_same, convert, mc_dropout, random_moments

import vpkernels as vp
from vpkernels._fit.plain_sampling import Timing
from vpkernels._methods import sampler
from vpkernels._methods.sampling import tape


@pytest.fixture(autouse=True)
def loops(monkeypatch):
    """The calls that were sampled by a loop. A test that expects some takes them off the list."""
    found, looped = [], sampler.looped
    monkeypatch.setattr(sampler, "looped", lambda *call: found.append(call) or looped(*call))
    yield found
    assert not found, "the samples were not batched"


def sampling(net, samples=30, **options):
    return convert(net, method="sampling", samples=samples, **options)


def d(x, p=0.3):
    return F.dropout(x, p)


@pytest.mark.parametrize("samples", [2, 3, 10, 17, 30, 101])
@pytest.mark.parametrize(
    ("program", "mean", "variance"),
    [
        (lambda x: d(x).sum(1), 2, 2 * 3 / 7),  # stratifying removes nearly all of the mean's error
        (lambda x: (d(x) - 1).prod(1), 0, (3 / 7) ** 2),  # and here none of it
        (lambda x: d(x[:, 0]) + torch.randn_like(x[:, 0]), 1, 10 / 7),
        (lambda x: F.dropout1d(x[:, None], 0.3).sum((1, 2)), 2, 4 * 3 / 7),
    ],
)
def test_the_moments_are_unbiased(program, mean, variance, samples):
    # Over 60,000 rows, even two samples have the mean variance within 0.8% (1 σ).
    out = sampling(Forward(lambda _, x: program(x)), samples, seed=0)(torch.ones(60000, 2))
    assert out.var.mean().item() == pytest.approx(variance, rel=0.02)
    assert out.mean.mean().item() == pytest.approx(mean, abs=0.01)


@pytest.mark.parametrize("size", [5000, 300000])  # auto's count must hold for a larger batch too
def test_stratifying_cuts_the_error_of_the_mean(size):
    x, net = torch.ones(size), nn.Dropout(0.3)
    stratified, independent = sampling(net)(x), vp.monte_carlo(net, x, samples=30)
    # Of 15 samples 4 or 5 drop: a variance of 1/4 in the count, against 15 · 0.21.
    ratio = stratified.mean.var() / independent.mean.var()
    assert ratio.item() == pytest.approx(0.25 / 3.15, rel=0.1)


@pytest.mark.host_only
def test_a_seed_fixes_the_result_whatever_the_chunks_and_leaves_the_generator(monkeypatch):
    net, x = (
        nn.Sequential(nn.Dropout(), nn.Linear(6, 5), nn.ReLU(), nn.Dropout()),
        torch.randn(4, 6),
    )
    model, state = sampling(net, seed=3), torch.get_rng_state()
    first = model(x)
    monkeypatch.setitem(tape._CHUNK_BYTES, "cpu", 1)
    assert_same(sampling(net, seed=3)(x), first)
    assert torch.equal(torch.get_rng_state(), state)
    unseeded = sampling(net)
    assert not torch.equal(unseeded(x).var, unseeded(x).var)


def test_all_before_the_noise_runs_once_and_the_rest_in_chunks():
    net = nn.Sequential(nn.Linear(7, 5), nn.Dropout(inplace=True), nn.Linear(5, 3))
    model, x = sampling(net), torch.ones(4, 7)
    model(x)
    with torch.profiler.profile(record_shapes=True) as profile:
        model(x)
    shapes = [event.input_shapes[0] for event in profile.events() if event.name == "aten::linear"]
    assert shapes == [[4, 7], [30, 4, 5]]


@torch.no_grad()
@pytest.mark.host_only
def test_memory_does_not_grow_with_the_samples():
    net, x, peaks = nn.Sequential(nn.Dropout(), nn.Linear(64, 64)), torch.ones(256, 64), []
    for samples in (65, 641):
        model = sampling(net, samples)
        model(x)
        peaks.append(measure.peak_bytes(lambda model=model: model(x)))
    assert peaks[1] < 1.1 * peaks[0]


def packed(self, x):
    sequences = pack_padded_sequence(d(x), [2, 3], enforce_sorted=False)
    out, (h, _) = self.rnn(sequences, (x[:1, :, :3].repeat(2, 1, 1),) * 2)
    return torch.cat([pad_packed_sequence(out)[0], h])


def in_place(_, x):
    total = x.clone()
    total += d(x)
    scale = torch.ones(4)
    out = F.relu(total, inplace=True) * scale
    scale.mul_(5)
    return out


BATCHED = {
    "rows that mix": lambda: Forward(lambda _, x: (lambda h: h - h.mean(0) + h.flip(0))(d(x))),
    "in place": lambda: Forward(in_place),
    "packed LSTM": lambda: Forward(packed, rnn=nn.LSTM(4, 3, 2, dropout=0.2)),
    "tied masks": lambda: Forward(
        lambda s, x: s.rnn(x)[0], rnn=vp.nn.GRU(4, 3, recurrent_dropout=0.3, input_dropout=0.1)
    ),
    "transformer": lambda: nn.TransformerEncoderLayer(4, 2, 8, 0.2),
    "convolution": lambda: nn.Sequential(
        nn.Dropout1d(0.2), nn.Conv1d(2, 3, 2), nn.BatchNorm1d(3), nn.MaxPool1d(2)
    ),
    "no batch axis": lambda: Forward(lambda s, x: s.conv(d(x[0])), conv=nn.Conv1d(2, 2, 2)),
    "random index": lambda: Forward(lambda _, x: x[torch.randperm(3)] * torch.rand(())),
    "rrelu": lambda: Forward(lambda _, x: F.rrelu(-x.abs(), training=True)),
}
LOOPED = {
    "a branch": lambda: Forward(lambda _, x: x if torch.rand(()) < 0.5 else d(x, 0.5)),
    "a random shape": lambda: Forward(lambda _, x: x[torch.rand_like(x) < 0.5].sum() + x),
    "TorchScript": lambda: torch.jit.script(BATCHED["convolution"]()),
    "TorchScript inside": lambda: nn.Sequential(nn.Dropout(0.2), torch.jit.script(nn.Dropout(0.2))),
}


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize("name", [*BATCHED, *LOOPED])
def test_it_has_the_distribution_of_the_plain_loop(name, loops):
    net, x = {**BATCHED, **LOOPED}[name]().eval(), torch.randn(3, 2, 4)
    model = sampling(net, 2000)
    is_training = lambda m: "BatchNorm" not in getattr(m, "original_name", type(m).__name__)  # noqa: E731
    assert_as_sampled(model(x), mc_dropout(net, x, samples=2000, train=is_training), 0.05)
    assert bool(loops) == (name in LOOPED)
    loops.clear()
    assert not any(module.training for module in net.modules())


@pytest.mark.parametrize("branches", [False, True])
def test_outputs_weight_var_uncertain_inputs_and_covariance(branches, loops):
    layer, x = nn.Linear(3, 2), random_moments(4, 3)
    net = Forward(
        lambda s, x: {"y": s.layer(x if not branches or x.sum() < 1e9 else 0), "n": 1}, layer=layer
    )
    variances = {"layer.weight": torch.full((2, 3), 0.1)}
    model = sampling(net, 6000, weight_var=variances, outputs=lambda out: out["y"].T, batch_dim=1)
    from_weights = 0.1 * (x.mean.square() + x.var).sum(1)[:, None, None] * torch.eye(2)
    exact = (layer.weight * x.var[:, None] @ layer.weight.T + from_weights).detach()
    torch.testing.assert_close(model.covariance(x), exact, rtol=0, atol=0.08 * exact.max().item())
    torch.testing.assert_close(model(x).var.T, exact.diagonal(0, 1, 2), rtol=0.1, atol=0)
    assert bool(loops) == branches
    loops.clear()


def test_calibrate_and_compare_batch_only_what_agrees_with_the_loop(monkeypatch):
    calls, net, x = [], nn.Sequential(nn.Dropout(), nn.Linear(4, 4)), torch.ones(16, 4)
    net.register_forward_pre_hook(lambda *_: calls.append(1))
    # The rival's loop is not counted. Up to 50 of the other calls are for timing.
    untimed = [Timing(1.0, "")] * 2
    monkeypatch.setattr(sys.modules[vp.compare.__module__], "fastest_sampling", lambda *_: untimed)
    assert vp.compare(convert(net), x, seed=0).std_error < 0.03 and len(calls) < 110
    broken = lambda x, samples, *_: 3 * F.dropout(x.expand(len(samples), *x.shape[1:]))  # noqa: E731
    monkeypatch.setattr("vpkernels._methods.sampling.base.sampled_dropout", broken)
    assert vp.compare(convert(net), x, seed=0).std_error < 0.03 and len(calls) > 400


def test_running_out_of_memory_halves_the_chunk():
    class Limited(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            if func is F.linear and args[0].numel() > most * x.numel():
                raise torch.OutOfMemoryError
            return func(*args, **kwargs or {})

    model, x = sampling(nn.Sequential(nn.Dropout(), nn.Linear(6, 5)), seed=0), torch.randn(4, 6)
    expected, most = model(x), 5
    with Limited():
        assert_same(model(x), expected)
        most = 0
        with pytest.raises(torch.OutOfMemoryError):
            model(x)
    assert_same(model(x), expected)


def test_a_fault_in_the_sampler_is_raised_and_not_hidden_by_the_loop(monkeypatch):
    def faulty(*arguments):
        raise NameError("a fault")

    monkeypatch.setattr("vpkernels._methods.sampling.base.sampled_dropout", faulty)
    with pytest.raises(NameError, match="a fault"):
        sampling(nn.Dropout())(torch.ones(4))


@pytest.mark.parametrize("samples", [7, 30])
def test_a_small_call_is_stacked_and_gives_what_the_tape_gave(samples):
    net, x = BATCHED["transformer"](), torch.randn(3, 2, 4)
    engine = sampling(net, samples, seed=1).engine
    first, second = (engine.run(((x,), {}), engine.request()) for _ in range(2))
    assert [type(found.run.method).__name__ for found in (first, second)] == ["Taped", "Stacked"]
    assert_same(second.output, first.output, rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize(
    ("name", "reason"),
    [("a branch", "reads a random value"), ("TorchScript inside", "TorchScript")],
)
def test_the_report_says_why_a_model_loops(name, reason, loops):
    model = vp.convert(LOOPED[name]())
    model(torch.randn(16, 4))
    assert reason in model.report.why_looped and "A loop draws" in str(model.report)
    loops.clear()
