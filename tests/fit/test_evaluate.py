"""monte_carlo, calibrate, compare, scores and the stored format."""

import io
import math
import sys

import pytest
import safetensors.torch
import scipy.stats
import torch
import torch.distributed as dist
from sklearn.datasets import load_digits
from torch import nn
from truth import (
    Forward,
    assert_as_sampled,
    assert_same,
    convert,
    mc_dropout,
    peak_bytes_after,
    random_moments,
    std_error,
)

import vpkernels as vp
from vpkernels._compat import OpHook


def mlp(space=nn):
    hidden = [(space.Linear(64, 64), space.ReLU(), space.Dropout(0.3)) for _ in range(3)]
    return nn.Sequential(*sum(hidden, ()), space.Linear(64, 10))


@pytest.fixture(scope="module")
def trained():
    torch.manual_seed(0)
    x, y = (torch.tensor(part) for part in load_digits(return_X_y=True))
    net, x = mlp(), x.float() / 16
    optimiser = torch.optim.Adam(net.parameters(), 3e-3)
    for _ in range(400):
        batch = torch.randint(1500, (64,))
        optimiser.zero_grad()
        nn.functional.cross_entropy(net(x[batch]), y[batch]).backward()
        optimiser.step()
    return net.eval(), x[:256], x[-64:], mc_dropout(net, x[-64:], samples=2000)


def test_monte_carlo_against_a_loop_written_here(trained):
    net, _, x, reference = trained
    assert_as_sampled(vp.monte_carlo(net, x, samples=2000), reference, 0.04)


def test_a_seed_repeats_and_leaves_the_random_state_alone():
    net, x, state = nn.Dropout(inplace=True), torch.ones(50), torch.get_rng_state()
    assert_same(vp.monte_carlo(net, x, seed=1), vp.monte_carlo(net, (x,), seed=1), rtol=0, atol=0)
    assert torch.equal(torch.get_rng_state(), state) and x.eq(1).all()
    with pytest.raises(ValueError, match="at least 2"):
        vp.monte_carlo(net, x, samples=1)
    with pytest.raises(TypeError, match="cannot be sampled"):
        vp.monte_carlo(Forward(lambda _, x: vp.functional.dropout(x)), x)


@pytest.mark.host_only
def test_memory_grows_with_neither_samples_nor_calls():
    script = """
import torch, vpkernels as vp
net, x = torch.nn.Sequential(torch.nn.Dropout(), torch.nn.Linear(64, 1024)), torch.ones(128, 64)
model = vp.convert(net, rho=0.1)
def after(count):
    vp.monte_carlo(net, x, samples=count)
    for i in range(count):
        model(x[: 16 if i % 2 else 128])
    return peak()
print(-after(10) + after(400))
"""
    assert peak_bytes_after(script) < 20e6  # keeping 400 samples would take 210e6


@pytest.mark.parametrize("converted", [True, False])
def test_calibration_closes_most_of_the_gap_on_held_out_images(trained, converted):
    net, data, x, reference = trained
    model = convert(net) if converted else mlp(vp.nn).eval()
    if not converted:
        model.load_state_dict(net.state_dict())
    assert std_error(convert(net)(x), reference) > 0.3
    vp.calibrate(model, iter(data.split(128)), seed=0, progress=False)
    assert std_error(model(x), reference) < 0.16
    assert not converted or set(model.rho) == {"3.weight", "6.weight", "9.weight"}


@pytest.mark.parametrize(
    ("form", "unpack"),
    [
        (lambda x: [x, torch.zeros(4)], None),
        (lambda x: (x,), None),
        (lambda x: {"input": x}, None),
        (lambda x: ("name", x, 3), lambda batch: batch[1]),
    ],
)
def test_forms_of_batch(form, unpack):
    model = convert(nn.Sequential(nn.Dropout2d(), nn.AdaptiveAvgPool2d(1)))
    with torch.inference_mode():
        endless = (form(torch.ones(4, 8, 3, 3)) for _ in iter(int, 1))
        vp.calibrate(model, endless, unpack=unpack, max_batches=2, progress=False)
    assert model.rho["1:avg_pool"] > 0.9


def test_calibration_survives_candidates_that_overflow():
    blocks = [nn.Linear(400, 400, bias=False) for _ in range(20)]
    for block in blocks:
        nn.init.orthogonal_(block.weight)
    net, x = nn.Sequential(nn.Dropout(0.1), *blocks), torch.randn(4, 400)
    assert not convert(net, rho=0.7)(x).var.isfinite().all()
    model = convert(net)
    vp.calibrate(model, [x], progress=False)
    assert vp.compare(model, x, samples=100).std_error < 0.1


def test_an_interrupted_or_empty_calibration_changes_nothing():
    def interrupted():
        yield torch.randn(4, 64)
        raise KeyboardInterrupt

    model = convert(mlp(), rho=0.25)
    with pytest.raises(KeyboardInterrupt):
        vp.calibrate(model, interrupted())
    for batches, message in (
        ([], "empty"),
        ([(1, 2, 3)], "unpack"),
        ([torch.full((1, 64), math.nan)], "not finite"),
    ):
        with pytest.raises(ValueError, match=message):
            vp.calibrate(model, batches)
    assert (model.rho.default, dict(model.rho)) == (0.25, {})


@pytest.mark.parametrize("task", ["regression", "classification"])
def test_likelihood_recovers_the_rho_that_made_the_targets(task):
    net, x = nn.Sequential(nn.Dropout(), nn.Linear(32, 3)), 3 * torch.randn(6000, 32)
    net[1].weight.data *= 3
    draws = convert(net, rho=0.2)(x).to_distribution().sample()
    targets = (
        draws + torch.randn(6000, 3)
        if task == "regression"
        else torch.multinomial(draws.softmax(1), 1)[:, 0]
    )
    model = convert(net)
    vp.calibrate(model, [(x, targets)], objective="likelihood", noise_var=1.0)
    assert model.rho["1.weight"] == pytest.approx(0.2, abs=0.051)


def residual():
    return Forward(
        lambda self, x: (lambda h: h + self.fc(h))(self.drop(x)),
        drop=nn.Dropout(),
        fc=nn.Linear(4, 4),
    )


@pytest.mark.parametrize("through", ["torch", "safetensors"])
def test_rho_loads_into_a_model_that_has_not_been_called(through):
    model, fresh, x = convert(residual(), rho=0.01), convert(residual()), torch.randn(2, 4)
    model.rho["fc.weight"], model.rho[":add"], fresh.rho[":sum"] = 0.25, 0.5, 1
    keys = set(model.state_dict())
    model(x)
    assert set(model.state_dict()) == keys
    if through == "torch":
        torch.save(model.state_dict(), file := io.BytesIO())
        fresh.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    else:
        fresh.load_state_dict(safetensors.torch.load(safetensors.torch.save(model.state_dict())))
    assert_same(fresh(x), model(x))
    assert dict(fresh.rho) == dict(model.rho)


def test_stored_format_version_1():
    """Users have files like this one. Add a test for a new version; never change this."""
    stored = {
        "net.fc.weight": torch.ones(4, 4),
        "net.fc.bias": torch.zeros(4),
        "rho.format_version": torch.tensor(1),
        "rho.default": torch.tensor(0.0, dtype=torch.float64),
        "rho.site.fc.weight": torch.tensor(1.0, dtype=torch.float64),
        "rho.site.:add": torch.tensor(0.5, dtype=torch.float64),
    }
    model = convert(residual())
    model.load_state_dict(stored)
    assert model(torch.ones(4)).var.tolist() == [1 + 16 + 4] * 4
    again = model.state_dict()
    assert all(torch.equal(again[key], v) for key, v in stored.items() if "version" not in key)
    for change, message in (
        ({"rho.site.gone.weight": torch.tensor(0.0)}, "Unexpected.*gone"),
        ({"rho.format_version": torch.tensor(99)}, "upgrade"),
    ):
        with pytest.raises(RuntimeError, match=message):
            model.load_state_dict({**stored, **change})


def test_compare_reports_the_true_error_from_few_samples(trained):
    net, data, x, reference = trained
    model = convert(net)
    report = vp.compare(model, x, samples=100, seed=0)
    assert report.std_error == pytest.approx(std_error(model(x), reference), rel=0.05)
    assert report.sources == [f"{i} (dropout)" for i in (2, 5, 8)]
    assert report.modules["3"].std_error < 0.05 < report.modules["9"].std_error
    assert (
        "vp.calibrate" in report.advice
        and "adjoint" in report.advice
        and report.advice in str(report)
    )
    assert len(report.plot().axes) == 2
    vp.calibrate(model, [data], progress=False)
    report = vp.compare(model, x, seed=0)
    few = vp.monte_carlo(net, x, samples=round(report.equivalent_samples))
    assert std_error(few, reference) == pytest.approx(report.std_error, rel=0.2)


def test_compare_of_an_exact_model_is_limited_by_the_reference():
    report = vp.compare(vp.nn.Linear(32, 8, dropout=0.3), torch.randn(32, 32), samples=50, seed=0)
    assert report.std_error < 0.05 and report.equivalent_samples == 50 and "at least" in str(report)
    with pytest.raises(TypeError, match=r"vp\.convert"):
        vp.compare(mlp(), torch.ones(64))


def test_layer_moments():
    net, x = mlp(vp.nn).eval(), torch.randn(2, 64)
    for model in (net, convert(net)):
        found = vp.layer_moments(model, x)
        assert not found["1"].var.any()
        assert_same(found["4"], net[:5](x))


@pytest.mark.host_only
def test_scores_against_scipy():
    x, target = random_moments(4, 3), torch.randn(4, 3)
    normal = scipy.stats.norm(x.mean, (x.var + 0.5).sqrt())
    p, q = vp.functional.softmax(x), vp.functional.sigmoid(x)
    pairs = [
        (vp.scores.gaussian_nll(x, target, 0.5), -normal.logpdf(target)),
        (vp.scores.interval(x, 0.9, 0.5)[1], normal.interval(0.9)[1]),
        (vp.scores.mean_std(x), x.var.sqrt().mean(1)),
        (vp.scores.softmax_entropy(p), scipy.stats.entropy(p.mean, axis=1)),
        (vp.scores.sigmoid_entropy(q), scipy.stats.bernoulli(q.mean).entropy().mean(1)),
    ]
    for ours, theirs in pairs:
        torch.testing.assert_close(ours, torch.as_tensor(theirs).float())
    with pytest.raises(ValueError, match="pass logits through"):
        vp.scores.softmax_entropy(x)


def on_two_ranks(rank, store):
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
    torch.manual_seed(0)
    layers = (
        vp.nn.GaussianLinear(4, 6),
        vp.nn.ReLU(),
        vp.nn.Linear(6, 4, rho=0.1),
        vp.nn.LSTM(4, 3, batch_first=True),
    )
    net, x = nn.Sequential(*layers), torch.randn(8, 5, 4)

    def gradients(model, batch):
        net.zero_grad()
        out = model(batch)[0]
        (out.mean.square() + out.var).mean().backward()
        return [p.grad.clone() for p in net.parameters()]

    alone = gradients(net, x)
    torch.testing.assert_close(
        gradients(nn.parallel.DistributedDataParallel(net), x.chunk(2)[rank]), alone
    )

    model = convert(nn.Sequential(nn.Dropout2d(), nn.AdaptiveAvgPool2d(1)))
    vp.calibrate(model, [torch.ones(4, 8, 3, 3)] * rank, progress=False)  # rank 0 has no data
    dist.all_gather_object(both := [None, None], dict(model.rho))
    assert both[0] == both[1] and both[0]["1:avg_pool"] > 0.9
    noisy = nn.Sequential(nn.Dropout2d(), nn.AdaptiveAvgPool2d(1))
    vp.auto(
        noisy, [torch.ones(10, 8, 3, 3)], tolerance=0.3, seconds=[1e-3, 9][rank], progress=False
    )
    dist.barrier()  # which a collective on one rank alone would have left waiting
    dist.destroy_process_group()


@pytest.mark.host_only
def test_training_and_calibration_on_two_ranks(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo" if sys.platform == "linux" else "lo0")
    torch.multiprocessing.spawn(on_two_ranks, (tmp_path / "store",), nprocs=2)


@pytest.fixture
def counted_time(monkeypatch):
    """A clock by which a call takes a microsecond for each op, so that one batch beats a loop."""

    def ops(call):
        seen = []
        with OpHook(lambda op, args, kwargs: seen.append(op) or op(*args, **kwargs)):
            call()
        return 1e-6 * len(seen)

    monkeypatch.setattr("vpkernels._fit.plain_sampling.seconds_of", ops)


def test_compares_rival_is_the_fastest_plain_sampling(counted_time):
    net = nn.Sequential(nn.Linear(4, 32), nn.ReLU(), nn.Dropout(0.2), nn.Linear(32, 2))
    state = torch.get_rng_state()
    model, x = convert(net), torch.ones(1, 4)
    report = vp.compare(model, x, samples=200, seed=0)
    assert report.sampling_way == "as one repeated batch" and report.sampling_way in repr(report)
    assert report.seconds_per_sample * 100 < 30e-6  # the ops of one call, and of its statistics
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize(
    "forward",
    [
        lambda s, x: s.drop(x).view(2, 4),
        lambda s, x: s.drop(x).sum(0),
        lambda s, x: x * s.drop(torch.ones(4)),
    ],
)
def test_a_repeated_batch_is_no_rival_where_it_would_be_wrong(counted_time, forward):
    model = convert(Forward(forward, drop=nn.Dropout()))
    report = vp.compare(model, torch.ones(2, 4), samples=200, seed=0)
    assert report.sampling_way != "as one repeated batch"
