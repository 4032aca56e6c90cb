"""vp.auto. Times are given to it here, so that no choice depends on this machine's speed."""

import io
import time
import warnings

import pytest
import torch
from torch import nn
from truth import Forward, assert_same, convert, mc_dropout, std_error

import vpkernels as vp
from vpkernels._fit import automatic, fit_channels, search
from vpkernels._fit.adapter import ModelAdapter
from vpkernels._fit.points import fit as fit_points
from vpkernels._fit.sampled_reference import ReferenceSampler


@pytest.fixture(autouse=True)
def clock(monkeypatch):
    """A plain pass, a sample and a point take 1, the forward method 2 and the adjoint one 6."""

    def seconds(options, call):
        if options is None:
            return 1.0
        return {"forward": 2.0, "adjoint": 6.0}.get(options.method, float(options.samples))

    monkeypatch.setattr(automatic, "wall_clock", seconds)
    monkeypatch.setattr(search, "multiplies_bfloat16", lambda device: False)
    monkeypatch.setattr(fit_channels, "_STEPS", 800)
    monkeypatch.setattr(fit_points, "_MOST_STEPS", 100)


def auto(net, width=16, count=5, **options):
    batches = [torch.randn(64, width) for _ in range(count)]
    return vp.auto(net, batches, seed=0, progress=False, **options)


def verdicts(model):
    return {c.name.split(", ")[-1]: c.verdict for c in model.report.candidates}


def exact():
    return nn.Sequential(nn.Dropout(0.2), nn.Linear(16, 3))


def cancelling():
    layer = nn.Linear(16, 3)
    return Forward(
        lambda m, x: (h := m.layer(m.drop(x))) - 0.8 * h[:], drop=nn.Dropout(0.3), layer=layer
    )


def scripted():
    return torch.jit.script(exact())


@pytest.mark.parametrize(
    ("make", "chosen"),
    [(exact, "forward"), (cancelling, "forward, calibrated per channel"), (scripted, "sampling")],
)
@pytest.mark.parametrize("count", [1, 5])
def test_the_fastest_that_is_close_enough_holds_on_fresh_inputs(make, chosen, count):
    net, x = make(), torch.randn(128, 16)
    model = auto(net, count=count, tolerance=0.15)
    assert model.report.chosen.name.startswith(chosen)
    truth = mc_dropout(net, x, samples=1000)
    assert std_error(model(x), truth) < 1.2 * 0.15
    assert ((model(x).mean - truth.mean).square() / truth.var).mean().sqrt() < 1.2 * 0.15


def test_the_report_says_what_became_of_each_candidate():
    assert list(verdicts(auto(exact())).values())[:2] == [
        "chosen",
        "skipped: it cannot be faster than forward",
    ]
    model = auto(cancelling(), methods=["forward", "adjoint", "sampling"])
    found = verdicts(model)
    assert found["forward"] == "too far"
    assert found["calibrated per site"].startswith("skipped: it cannot be faster")
    assert found["adjoint"] == "slower"
    assert model.report.candidates[0].std_error == pytest.approx(1.857, abs=0.05)  # ½ log 41
    assert "Chose forward, calibrated per channel" in str(model.report)
    assert len(model.report.plot().axes[0].lines) == 4  # three candidates, and the tolerance
    assert "TorchScript" in verdicts(auto(scripted()))["forward"]


def test_without_time_it_still_gives_a_model():
    model = auto(cancelling(), seconds=1e-3)
    assert model.method == "sampling"
    assert verdicts(model)["calibrated per channel"] == "skipped: the time is up"


def test_the_choice_is_saved_with_the_options():
    net, x, file = nn.Sequential(nn.Dropout(0.5), cancelling()), torch.randn(4, 16), io.BytesIO()
    model, fresh = auto(net, noise=["1.*"]), convert(net)
    torch.save(model.state_dict(), file)
    fresh.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    assert_same(fresh(x), model(x))
    assert fresh.report == model.report
    fresh.method = "sampling"
    assert fresh.report is None


@pytest.mark.parametrize(
    ("batches", "options", "message"),
    [
        ([], {}, "empty"),
        ([torch.full((4, 16), torch.nan)], {}, "not finite"),
        ([torch.ones(4, 16)], {"tolerance": 0}, "at least 0.005"),
        ([torch.ones(4, 16)], {"method": "adjoint"}, "chooses method"),
    ],
)
def test_bad_input(batches, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        vp.auto(exact(), batches, progress=False, **options)


def test_advice_points_to_auto_and_blames_the_right_party():
    net, x = nn.Sequential(nn.Dropout(0.5), cancelling()), torch.randn(32, 16)
    advice = vp.compare(convert(net, noise=["1.*"]), x, samples=100).advice
    assert "vp.auto" in advice
    assert "input" in vp.compare(convert(net), x * torch.nan, samples=8).advice
    overflowing = Forward(lambda m, x: m.drop(x * 30).exp().clamp_max(2.0), drop=nn.Dropout(0.5))
    assert (
        "forward method's moments are not" in vp.compare(convert(overflowing), x, samples=8).advice
    )


def test_a_dense_output_is_plotted_as_two_maps():
    model = convert(nn.Sequential(nn.Dropout(0.2), nn.Conv2d(2, 3, 1)))
    figure = vp.compare(model, torch.randn(2, 2, 5, 7), samples=16).plot()
    assert [image.get_array().shape for axis in figure.axes for image in axis.images] == [
        (5, 7)
    ] * 2


def test_a_tolerance_that_is_not_reached_warns():
    """10,000 Gaussian samples, which is the most that it takes, have a mean error of 0.01."""
    with pytest.warns(UserWarning, match="leave an error of"):
        model = auto(exact(), tolerance=0.005, seconds=1e-3, methods=["sampling"])
    assert model.report.chosen.mean_error > 0.005 and model.samples == 10000


@pytest.mark.slow
def test_more_samples_than_the_reference_has_are_still_judged_rightly():
    net, x = nn.Sequential(exact(), nn.ReLU()), torch.randn(256, 16)
    model = auto(torch.jit.script(net), tolerance=0.3)
    assert model.report.samples < model.samples < 10000
    sampled = mc_dropout(net, x, samples=20000)
    floor = 0.05**2 * sampled.var.mean(0)  # that of docs/method.md, for values that seldom move
    assert std_error(model(x), sampled, floor) < 1.2 * 0.3


@pytest.mark.slow
def test_a_lucky_draw_on_few_values_does_not_set_the_number_of_samples():
    # The mean's error is 1 / √N, so N < 16 misses. Two standard errors let 2.5% of searches do so.
    options = {"tolerance": 0.25, "methods": "sampling", "progress": False}
    net, batches = Forward(lambda _, x: x + torch.randn_like(x)), [torch.zeros(8, 1)] * 5
    models = [vp.auto(net, batches, seed=s, **options) for s in range(120)]
    assert all(model.method == "sampling" for model in models)
    assert sum(model.samples < 16 for model in models) <= 3


def test_uncertain_inputs():
    batches = [vp.Moments(torch.randn(64, 16), torch.ones(64, 16))]
    assert vp.auto(exact(), batches, seed=0, progress=False).report.chosen.name == "forward"


def test_a_cold_kernel_cache_does_not_count_against_a_method(monkeypatch):
    clock, linear, is_cold = time.perf_counter, vp.functional.linear, [True]

    def compiling_once(*args, **kwargs):
        if is_cold and is_cold.pop():
            monkeypatch.setattr(time, "perf_counter", lambda: clock() + 1000)
        return linear(*args, **kwargs)

    monkeypatch.setattr(vp.functional, "linear", compiling_once)
    net = nn.Sequential(nn.Dropout(0.3), nn.Linear(32, 8))
    report = vp.auto(net, torch.randn(200, 32).split(50), seed=0, progress=False).report
    assert not is_cold and report.candidates[0].seconds < 500
    assert not any("time is up" in candidate.verdict for candidate in report.candidates)


def test_every_output_is_within_the_tolerance():
    net = Forward(lambda s, x: (s.wide(x), s.narrow(x)[:, :1]), narrow=cancelling())
    net.wide = nn.Sequential(nn.Dropout(0.2), nn.Linear(16, 256))
    model, x = auto(net), torch.randn(128, 16)
    assert verdicts(model)["forward"] == "too far"
    assert std_error(model(x)[1], mc_dropout(net, x, pick=lambda y: y[1])) < 0.12


def test_too_few_rows_and_no_noise_are_errors():
    net = nn.Sequential(nn.Dropout(0.2), nn.Linear(16, 1))
    with pytest.raises(ValueError, match=r"too few rows.*at least 8"):
        vp.auto(net, [torch.randn(2, 16)] * 4, progress=False)
    with pytest.raises(ValueError, match="nothing in the model is random"):
        auto(nn.Linear(16, 3))


def test_a_candidate_that_fails_on_disturbed_rows_is_not_taken():
    def forward(s, x):
        h = s.head(x)
        return h - 0.9 * (x.std(1, keepdim=True) > 2) * h[:]

    model = auto(Forward(forward, head=exact()))
    assert verdicts(model)["forward"] == "too far on disturbed rows"


def test_a_disturbance_that_the_model_cannot_take_is_said():
    def forward(s, x):
        assert x.abs().max() < 8, "out of range"
        return s.head(x)

    report = auto(Forward(forward, head=exact())).report
    assert report.chosen.name == "forward" and "scaled by 3 (AssertionError" in str(report)


@pytest.mark.filterwarnings("ignore:.*as independent")
def test_a_classifier_is_judged_by_its_scores():
    """A shift of all logits, whose std one pass gets wrong, and a mask change no probability."""

    def forward(s, x):
        return s.head(torch.cat([s.drop(x), (h := s.drop(x[:, :1])) - h[:]], 1)) + s.mask

    head, mask = nn.Linear(17, 4), torch.tensor([0, 0, 0, -torch.inf])
    head.weight.data[:, -1] = 3
    net = Forward(forward, head=head, drop=nn.Dropout(0.2), mask=mask)
    assert verdicts(auto(net))["forward"] == "too far"
    assert auto(net, class_dim=-1).report.chosen.name == "forward"


def test_the_report_does_not_outlive_the_weights_that_it_measured():
    model = auto(net := exact())
    model.load_state_dict(model.state_dict())
    assert model.report.chosen.name == "forward"
    net[1].weight.data.mul_(2)
    assert model.report is None


def test_a_seed_gives_the_same_fit_on_a_slow_machine_or_a_warning(monkeypatch):
    net, batches, clock = cancelling(), torch.randn(320, 16).split(64), time.perf_counter

    def fitted(slowness):
        monkeypatch.setattr(time, "perf_counter", lambda: slowness * clock())
        model, state = vp.convert(net), torch.get_rng_state()
        vp.calibrate(model, batches, per="channel", seconds=100, seed=0, progress=False)
        assert torch.equal(torch.get_rng_state(), state)
        return model.rho.state_dict()

    torch.testing.assert_close(fitted(1), fitted(5), rtol=0, atol=0)
    with pytest.warns(UserWarning, match="time ran out"):
        fitted(10**6)


def test_a_fit_that_is_no_better_is_not_stored(capsys):
    model, batches = vp.convert(exact()), torch.randn(320, 16).split(64)
    model.rho["1.weight"] = 0.0
    reports = [vp.calibrate(model, batches, per="channel", samples=4, seed=s) for s in range(2)]
    assert all(r.after.error() <= r.before.error() for r in reports)
    assert "held-out rows" in capsys.readouterr().err


def test_the_report_asks_for_more_time_for_a_fit_that_came_close(monkeypatch):
    monkeypatch.setattr(fit_channels.ChannelFitter, "_run", lambda fitter, *_: fitter._has_gained())
    monkeypatch.setattr(fit_channels, "_STEPS", 10**9)
    monkeypatch.setattr(fit_channels, "_FIRST_RHO", 1e-9)
    # One pass takes the two terms as independent, so its std is 12% too small.
    net = Forward(lambda s, x: (h := s.net(x)) + 0.14 * h[:], net=exact())
    assert "With more seconds" in str(auto(net, methods=["forward", "sampling"]).report)


def test_more_batches_than_the_budget_can_sample_are_left_out():
    net, calls = cancelling(), []
    net.register_forward_pre_hook(lambda *_: calls.append(1))
    batches = torch.randn(500, 16, 16).unbind()
    options = {"per": "channel", "max_batches": None, "seconds": 0.2, "progress": False}
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "calibrate was cut short")
        vp.calibrate(convert(net), batches, **options)
    assert len(calls) < len(batches)


def charge(monkeypatch, owner, name, seconds):
    """Each call moves the clock on. Returns the list of those calls."""
    clock, original, calls = time.perf_counter, getattr(owner, name), []

    def charged(*args, **kwargs):
        calls.append(name)
        return original(*args, **kwargs)

    monkeypatch.setattr(owner, name, charged)
    monkeypatch.setattr(time, "perf_counter", lambda: clock() + seconds * len(calls))
    return calls


def test_a_fit_per_channel_that_cannot_end_in_time_is_not_begun(monkeypatch):
    charge(monkeypatch, ModelAdapter, "outputs", 1000)
    # The budget is that of 20 calls, and a fit's 24 steps take as long as 48.
    model = auto(cancelling(), seconds=20_000, methods=["forward", "sampling"])
    assert verdicts(model)["calibrated per channel"].startswith("skipped: its shortest fit takes")


def test_a_fit_per_site_stops_at_the_deadline(monkeypatch):
    calls = charge(monkeypatch, ModelAdapter, "outputs", 1000)
    net, batches = cancelling(), [torch.randn(64, 16)]
    with pytest.warns(UserWarning, match="calibrate was cut short"):
        vp.calibrate(convert(net), batches, per="site", seconds=16_000, progress=False)
    assert 1000 * len(calls) <= 1.25 * 16_000


def test_slow_samples_leave_a_fit_some_of_the_time(monkeypatch):
    calls = charge(monkeypatch, ReferenceSampler, "halves", 1000)
    batches = torch.randn(40, 16, 16).unbind()
    with pytest.warns(UserWarning, match="calibrate was cut short"):
        vp.calibrate(convert(cancelling()), batches, per="channel", seconds=20_000, progress=False)
    assert 1000 * len(calls) < 20_000


def test_a_candidate_that_lacks_only_evidence_gets_more():
    """One pass has an error of 0.06 here. From 8 values and 200 samples its square has a standard
    error of 0.0025, so in about one search in four it is too near the tolerance at first."""
    one_output, chosen = nn.Sequential(nn.Dropout(0.2), nn.Linear(16, 1)), set()
    net = Forward(lambda s, x: (h := s.net(x)) + 0.065 * h[:], net=one_output)
    for seed in range(16):
        options = {"methods": ["forward", "sampling"], "seed": seed, "progress": False}
        report = vp.auto(net, torch.randn(40, 16).split(8), seconds=1, **options).report
        chosen.add((report.chosen.name, report.samples > 200))
    assert ("forward", True) in chosen


def test_a_close_fit_that_was_short_of_steps_goes_on(monkeypatch):
    rates = []

    def run(fitter, steps, rate, *_):
        rates.append(rate)
        fitter._has_gained()

    monkeypatch.setattr(fit_channels.ChannelFitter, "_run", run)
    monkeypatch.setattr(fit_channels, "_STEPS", 10**9)
    monkeypatch.setattr(fit_channels, "_FIRST_RHO", 1e-9)
    # One pass takes the two terms as independent, so its std is 11% too small.
    net = Forward(lambda s, x: (h := s.net(x)) + 0.13 * h[:], net=exact())
    auto(net, methods=["forward", "sampling"])
    assert len(rates) == 3 and rates[2] < rates[1]  # the trial, the fit, and the fit again


def test_a_vocabulary_is_fitted_on_some_columns_and_holds_on_all():
    layer = nn.Linear(16, 9000)
    net = Forward(lambda m, x: (h := m.layer(m.drop(x))) + h[:], drop=nn.Dropout(0.3), layer=layer)
    model, x = convert(net), torch.randn(16, 16)
    vp.calibrate(model, torch.randn(40, 16).split(8), seed=0, progress=False)
    exact_var = 4 * (0.3 / 0.7) * x.square() @ layer.weight.square().T
    assert (model(x).var / exact_var).log().square().mean().sqrt() / 2 < 0.05
