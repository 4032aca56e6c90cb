"""vp.conformal, judged by counting on rows that it has never seen."""

import io

import pytest
import safetensors.torch
import torch
from torch import nn
from truth import Forward

import vpkernels as vp
from vpkernels._conformal.statistics import Rows, threshold


def conformal(net, x, y, **options):
    batches = list(zip(x.split(500), y.split(500), strict=True))
    model = net if hasattr(net, "method") else vp.convert(net)
    return vp.conformal(model, batches, progress=False, **options)


def regressor(outputs=1):
    return nn.Sequential(nn.Dropout(0.2), nn.Linear(4, outputs)).eval()


def classifier(classes=5):
    net = regressor(classes)
    net[1].weight.data *= 4
    return net


@torch.no_grad()
def labelled(net, *shape):
    x = torch.randn(*shape, 4)
    return x, torch.distributions.Categorical(logits=net(x) / 2).sample()


@torch.no_grad()
def observed(net, rows, noise=0.3):
    x = torch.randn(rows, 4)
    return x, (y := net(x)) + noise * torch.randn_like(y)


def covered(result, y):
    return ((result.low <= y) & (y <= result.high)).float()


def test_the_threshold_is_the_order_statistic_and_rows_weigh_alike():
    scores = torch.randperm(19).double() + 1
    assert threshold(scores, Rows.of(torch.arange(19), 0), 0.9) == 18
    assert threshold(scores, Rows.of(torch.arange(19), 0), 0.96) == torch.inf
    # One row of a thousand small scores counts no more than a row of one.
    labels = torch.cat([torch.arange(1, 20), torch.zeros(1000)])
    assert threshold(torch.cat([scores, torch.zeros(1000)]), Rows.of(labels, 0), 0.9) == 18


@pytest.mark.parametrize("coverage", [0.8, 0.95])
def test_each_column_is_covered_whatever_its_noise(coverage):
    net, noise = regressor(3), torch.tensor([0.01, 1, 30])
    predictor = conformal(net, *observed(net, 4000, noise), coverage=coverage)
    x, y = observed(net, 20000, noise)
    # 3,000 rows set the coverage within 0.0073 at 80%, and 20,000 measure it within 0.003.
    assert (covered(predictor(x), y).mean(0) - coverage).abs().max() < 0.025
    torch.testing.assert_close(predictor.noise_var[0], noise**2, rtol=0.2, atol=0)
    assert "plain network does as well" in str(predictor.report)


def test_few_rows_cover_on_average():
    net = regressor()
    model, (x, y) = vp.convert(net, method="forward", check=False), observed(net, 2000)
    shares = [covered(conformal(model, *observed(net, 25))(x), y).mean() for _ in range(60)]
    # 19 rows set the threshold, so the expectation is 18/20. One fit's std is 0.065.
    assert sum(shares) / 60 == pytest.approx(0.9, abs=0.026)


def test_intervals_are_narrower_where_the_noise_follows_the_std():
    net = regressor()

    @torch.no_grad()
    def data(rows):
        x = torch.randn(rows, 4).sign() * (torch.rand(rows, 1) < 0.5)
        return x, net(x) + (0.5 * x[:, :1].abs() + 0.02) * torch.randn(rows, 1)

    predictor, (x, y) = conformal(net, *data(4000)), data(20000)
    result, (output,) = predictor(x), predictor.report.outputs
    constant = 2 * (net(x) - y).abs().quantile(0.9)
    # Half of the rows have noise σ, so the widths are about 1.64 σ / 2 and 1.28 σ.
    assert (result.high - result.low).mean() < 0.85 * constant
    assert output.plain.size == pytest.approx(constant.item(), rel=0.12)
    assert output.helps and output.ours.ranking > 0.5 and "helps" in str(predictor.report)
    assert [len(axis.lines) for axis in predictor.report.plot().axes] == [3, 2]


@pytest.mark.parametrize("method", ["forward", "adjoint", "sampling"])
def test_sets_cover_by_any_method(method):
    net = classifier()
    predictor = conformal(vp.convert(net, method=method), *labelled(net, 3000))
    x, y = labelled(net, 10000)
    result = predictor(x)
    assert result.members.gather(1, y[:, None]).float().mean() == pytest.approx(0.9, abs=0.022)
    size = result.members.sum(1).float().mean().item()
    assert predictor.report.outputs[0].ours.size == pytest.approx(size, rel=0.05)
    assert 1.4 < predictor.temperature[0] < 2.3  # the labels had 2, and dropout does some of it
    torch.testing.assert_close(result.probabilities.sum(1), torch.ones(10000))


@pytest.mark.parametrize("class_dim", [-1, 1])
def test_tokens_and_pixels_with_ignored_targets(class_dim):
    net = classifier(40)
    model = net if class_dim == -1 else Forward(lambda s, x: s.net(x).movedim(-1, 1), net=net)
    x, y = labelled(net, 600, 7)
    y[torch.rand(600, 7) < 0.3] = y[:50] = -100
    predictor, (x, y) = conformal(model, x, y, class_dim=class_dim), labelled(net, 1000, 9)
    members = predictor(x).members.movedim(class_dim, -1)
    assert members.gather(2, y[..., None]).float().mean() == pytest.approx(0.9, abs=0.025)


def test_one_logit_is_two_classes():
    net = Forward(lambda s, x: s.net(x)[:, 0], net=classifier(1))
    x = torch.randn(6000, 4)
    y = torch.rand(6000) < net.net(x)[:, 0].sigmoid()
    members = conformal(net, x[:3000], y[:3000], class_dim=None)(x[3000:]).members
    assert members.gather(1, y[3000:, None].long()).float().mean() == pytest.approx(0.9, abs=0.028)


def test_several_outputs_by_name_with_missing_targets():
    net = Forward(lambda s, x: {"kind": s.a(x), "size": s.b(x)}, a=classifier(), b=regressor())

    def data(rows):
        x, kinds = labelled(net.a, rows)
        return x, {"size": net.b(x).detach() + torch.randn(rows, 1), "kind": kinds}

    x, targets = data(3000)
    targets["size"][::3] = torch.nan
    predictor, (x, targets) = vp.conformal(vp.convert(net), [(x, targets)]), data(9000)
    result = predictor(x)
    assert covered(result["size"], targets["size"]).mean() == pytest.approx(0.9, abs=0.026)
    hits = result["kind"].members.gather(1, targets["kind"][:, None])
    assert hits.float().mean() == pytest.approx(0.9, abs=0.022)


@pytest.mark.parametrize(
    ("target", "options", "message"),
    [
        (torch.zeros(40), {}, r"shape \(40,\).*must have shape \(40, 3\).*broadcast"),
        (torch.zeros(40, 2, dtype=torch.int64), {}, r"must have shape \(40,\)"),
        (torch.eye(3, dtype=torch.int64)[torch.arange(40) % 3], {}, "one-hot.*class_dim=None"),
        (torch.arange(120).view(40, 3), {}, 'task="regression"'),
        (torch.zeros(40, 3), {"task": "sets"}, "task must be"),
        (torch.full((40,), 3), {}, "outside 0 to 2"),
        (torch.zeros(40, 3), {"coverage": 0.99}, "too few rows.* 40, .* at least 166"),
        (torch.full((40, 3), torch.nan), {}, "too few rows"),
        (torch.zeros(40, 3), {"coverage": 90}, "between 0 and 1"),
        (None, {}, r"\(input, target\)"),
        ((torch.zeros(40, 3),) * 2, {}, "1 floating-point outputs, but a batch has 2"),
    ],
)
def test_bad_input(target, options, message):
    with pytest.raises(ValueError, match=message):
        vp.conformal(vp.convert(regressor(3)), [(torch.randn(40, 4), target)], **options)


def fitted(kind):
    net = regressor(2) if kind == "regression" else classifier(5 if kind == "classes" else 40)
    return net, conformal(net, *(observed if kind == "regression" else labelled)(net, 300))


@pytest.mark.parametrize("kind", ["regression", "classes"])
def test_it_is_saved_loaded_and_moved(kind):
    (net, predictor), x, file = fitted(kind), torch.randn(6, 4), io.BytesIO()
    state = safetensors.torch.load(safetensors.torch.save(predictor.state_dict()))
    fresh = vp.Conformal(vp.convert(regressor(len(net[1].weight))))
    with pytest.raises(RuntimeError, match=r"Missing.*bias"):
        fresh.load_state_dict({k: v for k, v in state.items() if "bias" not in k})
    with pytest.raises(RuntimeError, match="not fitted"):
        fresh(x)
    fresh.load_state_dict(state)
    torch.save(predictor, file)
    for other in (fresh, torch.load(io.BytesIO(file.getvalue()), weights_only=False)):
        torch.testing.assert_close(other(x), predictor(x))
        assert other.report == predictor.report
    torch.save(predictor(x), file := io.BytesIO())
    torch.testing.assert_close(torch.load(io.BytesIO(file.getvalue())), predictor(x))
    assert fresh.double()(x.double())[0].dtype == torch.float64
    assert fresh.to("meta")(x.double().to("meta"))[1].is_meta


@pytest.mark.parametrize("kind", ["regression", "classes", "many classes"])
@torch.no_grad()
def test_it_compiles_and_exports(kind):
    (_, predictor), x, file = fitted(kind), torch.randn(9, 4), io.BytesIO()
    shapes = {"input": {0: torch.export.Dim.DYNAMIC}}
    torch.export.save(torch.export.export(predictor, (x[:4],), dynamic_shapes=shapes), file)
    program = torch.export.load(io.BytesIO(file.getvalue())).module()
    for traced in (torch.compile(predictor, fullgraph=True, backend="aot_eager"), program):
        assert type(traced(x)) is type(predictor(x))
        torch.testing.assert_close(traced(x), predictor(x), rtol=1e-4, atol=1e-5)


def test_it_keeps_its_method_leaves_the_model_and_raises_when_the_weights_change():
    net, x = regressor(), torch.randn(5, 4)
    model, data = vp.convert(net), observed(net, 100)
    state, predictor = torch.get_rng_state(), conformal(model, *data)
    assert model.report is None and torch.equal(torch.get_rng_state(), state)
    before, model.method = predictor(x), "sampling"
    torch.testing.assert_close(predictor(x), before)
    with torch.no_grad():
        net[1].bias += 1
    for use in (predictor, predictor, lambda _: predictor.state_dict()):
        with pytest.raises(RuntimeError, match="no longer holds"):
            use(x)


def test_a_gaussian_interval_asks_for_the_noise():
    x = vp.Moments(torch.zeros(1), torch.ones(1))
    with pytest.raises(TypeError, match="noise_var=0"):
        vp.scores.interval(x, 0.9)
    assert vp.scores.interval(x, 0.9, 0)[1].item() == pytest.approx(1.6449, abs=1e-4)
