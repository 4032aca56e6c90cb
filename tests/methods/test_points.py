"""Learned sigma points, judged by a plain loop on rows that they were not fitted to."""

import copy
import io

import pytest
import safetensors.torch
import torch
import torch.nn.functional as F
from torch import nn
from torchvision.ops import StochasticDepth
from truth import Forward, assert_near, assert_same, convert, mc_dropout, std_error

import vpkernels as vp
from vpkernels._methods.sampling import tape

pytestmark = pytest.mark.host_only


@pytest.fixture(autouse=True)
def short_fits(monkeypatch):
    monkeypatch.setattr("vpkernels._fit.points.fit._MOST_STEPS", 150)


def fitted(net, shape, points=8, rows=320, **options):
    model = convert(net, method="points", samples=points)
    with torch.enable_grad():
        vp.calibrate(model, torch.randn(rows, *shape).split(32), seed=0, progress=False, **options)
    return model


def mlp():
    hidden = nn.Linear(4, 16), nn.ReLU(), nn.Dropout(0.2), nn.Linear(16, 16), nn.Tanh()
    return nn.Sequential(*hidden, nn.Dropout(0.2), nn.Linear(16, 3))


def segmenter():
    first = nn.Conv2d(1, 6, 3, padding=1), nn.ReLU(), nn.Dropout2d(0.2)
    return nn.Sequential(*first, nn.Conv2d(6, 6, 3, padding=1), nn.Tanh(), nn.Conv2d(6, 3, 1))


def stochastic_depth():
    def forward(s, x):
        for branch in s.branches:
            x = x + s.depth(branch(x).tanh())
        return s.head(x)

    branches = nn.ModuleList(nn.Linear(4, 4) for _ in range(3))
    depth = StochasticDepth(0.3, "row")
    return Forward(forward, branches=branches, depth=depth, head=nn.Linear(4, 3))


def attention():
    def forward(s, x, attention_mask=None):
        padding = None if attention_mask is None else attention_mask == 0
        return s.head(s.layer(x, src_key_padding_mask=padding))

    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    return Forward(forward, layer=layer, head=nn.Linear(8, 3))


def recurrent():
    lstm = vp.nn.LSTM(4, 6, batch_first=True, input_dropout=0.1, recurrent_dropout=0.2)
    return Forward(lambda s, x: s.head(s.lstm(x)[0][:, -1]), lstm=lstm, head=nn.Linear(6, 3))


def gaussian():
    return nn.Sequential(vp.nn.GaussianNoise(0.2), nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 3))


KINDS = {
    mlp: (4,), segmenter: (1, 6, 6), stochastic_depth: (4,), attention: (5, 8),
    recurrent: (5, 4), gaussian: (4,),
}  # fmt: skip


@pytest.mark.parametrize("make", KINDS, ids=lambda make: make.__name__)
def test_eight_points_beat_sixteen_samples_on_every_kind_of_noise(make):
    """16 Gaussian samples have a std error of 0.18 and a mean error of 0.25."""
    net, x = make(), torch.randn(48, *KINDS[make])
    out, truth = fitted(net, KINDS[make])(x), mc_dropout(net, x, samples=1000)
    assert std_error(out, truth) < 0.18
    assert ((out.mean - truth.mean).square() / truth.var).mean().sqrt() < 0.25


def test_a_call_is_refused_until_they_are_fitted():
    with pytest.raises(vp.Refusal, match=r"have not been fitted.*vp\.calibrate"):
        vp.convert(mlp(), method="points")(torch.randn(4, 4))


@pytest.mark.parametrize(
    ("noisy", "name"),
    [(lambda x: x + torch.randint(3, x.shape), "randint"), (torch.poisson, "poisson")],
)
def test_other_noise_is_refused_by_name(noisy, name):
    with pytest.raises(vp.Refusal, match=f"{name}.*sampling"):
        fitted(Forward(lambda s, x: noisy(x.abs())), (4,))


@pytest.fixture
def quickly(monkeypatch):
    monkeypatch.setattr("vpkernels._fit.points.fit._MOST_STEPS", 24)


@torch.no_grad()
def test_a_row_does_not_depend_on_its_batch_or_its_padding(quickly):
    model, x, state = fitted(attention(), (5, 8)), torch.randn(6, 9, 8), torch.get_rng_state()
    mask = (torch.arange(9) < 4).expand(6, 9)
    assert_near(model(x, attention_mask=mask)[2:3, :4], model(x[2:3, :4]), 1e-3)
    assert torch.equal(torch.get_rng_state(), state)


@torch.no_grad()
def test_points_that_run_one_by_one_give_the_same_moments(quickly, monkeypatch):
    model, x = fitted(segmenter(), (1, 6, 6), rows=64), torch.randn(3, 1, 6, 6)
    together = model(x)
    monkeypatch.setitem(tape._CHUNK_BYTES, "cpu", 1)
    assert_near(model(torch.cat([x, x]))[:3], together, 1e-4)


def test_a_place_that_was_never_fitted_is_refused(quickly):
    net = Forward(lambda s, x, more=False: F.dropout(s.net(x)) if more else s.net(x), net=mlp())
    with pytest.raises(vp.Refusal, match="were not fitted for"):
        fitted(net, (4,))(torch.randn(2, 4), more=True)


def test_gradients_are_those_of_finite_differences(quickly):
    model, x = fitted(gaussian(), (4,)).double(), torch.randn(2, 4, dtype=torch.float64)
    assert torch.autograd.gradcheck(lambda x: tuple(model(x)), x.requires_grad_())


@torch.no_grad()
def test_the_covariance_has_the_variances_and_the_true_correlations():
    net, x = gaussian(), torch.randn(16, 4)
    model = fitted(net, (4,))
    covariance = model.covariance(x)
    torch.testing.assert_close(covariance.diagonal(0, 1, 2), model(x).var, rtol=1e-3, atol=0)
    draws = torch.stack([net(x) for _ in range(2000)], 2)
    true = torch.stack([row.corrcoef() for row in draws])
    ours = covariance / (model(x).std[:, None] * model(x).std[..., None])
    assert (ours - true).square().mean().sqrt() < 0.25  # that of 16 samples


@torch.no_grad()
def test_fitted_to_the_class_scores_they_give_each_pixels_bald():
    net, x = segmenter(), torch.randn(16, 1, 6, 6)
    net[-1].weight.data *= 8
    model = fitted(net, (1, 6, 6), class_dim=1)
    p = torch.stack([net(x).softmax(1) for _ in range(1000)])
    truth = torch.special.entr(p.mean(0)).sum(1) - torch.special.entr(p).sum(2).mean(0)
    found = model.classify(x, class_dim=1).mutual_information
    assert ((found / truth).log() / 2).square().mean().sqrt() < 0.18  # that of 16 samples
    scores = vp.score_pool(model, x.split(5), class_dim=1, progress=False)
    torch.testing.assert_close(scores, found.mean((1, 2)))


@pytest.mark.parametrize("make", [segmenter, stochastic_depth, attention, recurrent])
@torch.no_grad()
def test_they_compile_and_export_with_a_dynamic_batch(make, quickly):
    model, x = fitted(make(), KINDS[make], points=3), torch.randn(7, *KINDS[make])
    assert_near(torch.compile(model, fullgraph=True, backend="aot_eager")(x), model(x), 1e-3)
    shapes = torch.export.ShapesCollection()
    shapes[example := x[:3]] = {0: torch.export.Dim.DYNAMIC}
    program = torch.export.export(model, (example,), dynamic_shapes=shapes)
    assert_near(program.module()(x), model(x), 1e-3)


@torch.no_grad()
def test_they_serve_conformal(quickly):
    net = mlp().eval()
    x = torch.randn(6000, 4)
    y = net(x) + 0.1 * torch.randn(6000, 3)
    result = vp.conformal(fitted(net, (4,)), [(x[:2000], y[:2000])], progress=False)(x[2000:])
    is_covered = (result.low <= y[2000:]) & (y[2000:] <= result.high)
    assert is_covered.float().mean() == pytest.approx(0.9, abs=0.016)  # three standard errors


@torch.no_grad()
def test_the_spot_check_guards_them():
    model, x = fitted(net := mlp(), (4,)), torch.randn(64, 4)
    model.checks = True
    assert model(x) and model.report.is_close
    net[-1].weight.mul_(0.05)  # the fitted floor is now far above the true variance
    with pytest.warns(UserWarning, match="points method is far"):
        model(x)


@torch.no_grad()
def test_they_are_stored(quickly):
    model, x, file = fitted(mlp(), (4,)), torch.randn(5, 4), io.BytesIO()
    fresh = vp.convert(mlp())
    fresh.load_state_dict(safetensors.torch.load(safetensors.torch.save(model.state_dict())))
    torch.save(model, file)
    for other in (fresh, torch.load(io.BytesIO(file.getvalue()), weights_only=False)):
        assert_same(other(x), model(x))


@pytest.mark.parametrize("damage", ["a key", "a NaN", "a shape", "another model"])
def test_a_state_that_does_not_match_is_refused_whole(damage, quickly):
    state, net = fitted(mlp(), (4,)).state_dict(), mlp()
    key = next(key for key in state if key.endswith("/scale"))
    if damage == "a key":
        del state[key]
    elif damage == "another model":
        net[2].p = 0.5
    else:
        state[key] = state[key] * torch.nan if damage == "a NaN" else state[key][:, 1:]
    fresh = vp.convert(net)
    before = copy.deepcopy(fresh.state_dict())
    with pytest.raises(RuntimeError, match="nothing has changed"):
        fresh.load_state_dict(state)
    torch.testing.assert_close(fresh.state_dict(), before, rtol=0, atol=0)


def test_auto_finds_few_points_where_they_beat_samples(monkeypatch):
    def clock(options, call):
        return 1.0 if options is None else float(options.samples)

    monkeypatch.setattr("vpkernels._fit.automatic.wall_clock", clock)
    net, x = segmenter(), torch.randn(352, 1, 6, 6)
    options = {"methods": ["points", "sampling"], "seed": 0, "progress": False}
    model = vp.auto(net, x[32:].split(32), tolerance=0.15, **options)
    assert model.method == "points" and model.samples <= 11  # half of the 22 samples needed
    assert std_error(model(x[:32]), mc_dropout(net, x[:32], samples=1000)) < 1.2 * 0.15


@pytest.mark.parametrize("is_local", [True, False])
def test_large_images_are_fitted_in_tiles_where_the_model_allows_it(is_local):
    net, sizes = segmenter(), []
    net = net if is_local else nn.Sequential(net, nn.InstanceNorm2d(3))
    model = convert(net, method="points", samples=4)
    net.register_forward_pre_hook(lambda _, x: sizes.append(x[0].shape[-1]))
    x = torch.randn(6, 1, 128, 128)
    vp.calibrate(model, x[1:].split(1), samples=16, seconds=20, seed=0, progress=False)
    assert (sizes.count(64) > 100) == is_local
    assert std_error(model(x[:1]), mc_dropout(net, x[:1], samples=200)) < 0.3  # as of 6 samples
