"""Probabilities and scores, against a plain loop over the model's own dropout."""

import copy
import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from truth import Forward, assert_near, assert_same, convert, random_moments

import vpkernels as vp
from vpkernels.functional._channels import Terms

METHODS = ["forward", "adjoint", "sampling"]
pytestmark = pytest.mark.filterwarnings("error:.*as independent")


def converted(net, method, **options):
    return convert(net, method=method, samples=2000, seed=0, **options)


def entropy(p, dim):
    return torch.special.entr(p).sum(dim)


@torch.no_grad()
def sampled_logits(net, x, samples=4000):
    draw = torch.vmap(lambda _: copy.deepcopy(net).train()(x), randomness="different")
    return draw(torch.empty(samples))


def sharing(layer):
    """Most of the noise then moves all logits together, which changes no probability."""
    layer.weight.data = layer.weight.data + 0.3
    return nn.Sequential(nn.Dropout(0.2), layer)


def after(step, layer):
    return Forward(lambda m, x: step(m.head(x)), head=sharing(layer))


CASES = {
    "rows": (lambda: sharing(nn.Linear(48, 5)), (3, 48), -1),
    "tokens": (lambda: sharing(nn.Linear(48, 5)), (2, 3, 48), -1),
    "pixels": (lambda: sharing(nn.Conv2d(24, 3, 3, padding=1)), (2, 24, 3, 4), 1),
    "voxels": (lambda: sharing(nn.ConvTranspose3d(48, 24, 1)), (1, 48, 2, 2, 2), 1),
    "many classes": (lambda: sharing(nn.Linear(24, 60)), (3, 24), -1),
    "moved": (lambda: after(lambda y: y.mT[..., 1:] / 0.7 + 1, nn.Linear(48, 4)), (2, 4, 48), 1),
    "many, moved": (lambda: after(lambda y: y[:, -1] * 2, nn.Linear(24, 40)), (2, 3, 24), -1),
    "log-softmax": (lambda: after(lambda y: y.log_softmax(1), nn.Linear(48, 5)), (3, 48), 1),
    "a matrix": (
        lambda: Forward(
            lambda m, x: m.drop(x) @ m.w, drop=nn.Dropout(0.2), w=0.3 + torch.randn(48, 4) / 9
        ),
        (3, 48),
        -1,
    ),
}


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("name", CASES)
def test_against_the_loop(name, method):
    make, shape, dim = CASES[name]
    net, x = make(), torch.randn(shape)
    z = sampled_logits(net, x)
    axis = dim % (z.dim() - 1)
    p = z.softmax(axis + 1)
    result = converted(net, method).classify(x, class_dim=dim)
    # 2,000 samples estimate a variance, which mutual information nearly is, to 3% at one sigma.
    assert_near(result.probabilities, p.mean(0), 0.03)
    assert_near(result.entropy, entropy(p.mean(0), axis), 0.02)
    assert_near(
        result.mutual_information, entropy(p.mean(0), axis) - entropy(p, axis + 1).mean(0), 0.1
    )
    assert_near(result.logits.var, z.var(0), 0.1)
    if name != "log-softmax":
        gaps = (z - z.mean(0)).movedim(axis + 1, -1)
        assert_near(result.covariance, (gaps[..., None] * gaps[..., None, :]).mean(0), 0.1)
    labels = torch.randint(z.shape[axis + 1], result.entropy.shape)
    expected = -F.nll_loss(p.mean(0).log().movedim(axis, 1), labels, reduction="none")
    torch.testing.assert_close(result.log_likelihood(labels), expected, rtol=0, atol=0.06)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("dim", [-1, None])
def test_a_single_logit(method, dim):
    net, x = after(lambda y: y if dim else y[:, 0], nn.Linear(48, 1)), torch.randn(4, 48)
    p = sampled_logits(net, x).sigmoid()
    both = torch.stack([p, 1 - p], -1).view(len(p), 4, 2)
    result = converted(net, method).classify(x, class_dim=dim)
    assert_near(result.probabilities, p.mean(0), 0.03)
    assert_near(result.mutual_information, entropy(both.mean(0), 1) - entropy(both, 2).mean(0), 0.1)


@pytest.mark.parametrize("method", METHODS)
def test_one_input_without_a_batch_axis(method):
    model, x = converted(sharing(nn.Linear(8, 3)), method), torch.randn(8)
    alone, batch = model.classify(x, class_dim=0), model.classify(x[None])
    assert_near([alone.entropy, alone.covariance], [batch.entropy[0], batch.covariance[0]], 1e-4)
    with pytest.raises(ValueError, match="class_dim=None"):
        model.classify(x)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("classes", [10, 100, 300])
def test_a_shift_that_all_logits_share_changes_nothing(method, classes):
    layer = nn.Linear(64, classes, bias=False)
    nn.init.ones_(layer.weight)
    net, x = nn.Sequential(nn.Dropout(0.1), layer, nn.LogSoftmax(1)), torch.ones(2, 64)
    out = converted(net, method, outputs=lambda y: y[:, :5])(x)
    assert (out.mean + math.log(classes)).abs().max() < 1e-3 and out.std.max() < 5e-3
    result = converted(net[:2], method, max_outputs=300).classify(x)
    assert result.mutual_information.max() < 1e-4
    assert (result.entropy <= math.log(classes)).all()


@pytest.mark.parametrize("method", METHODS[:2])
@pytest.mark.parametrize("squash", [torch.softmax, torch.log_softmax])
def test_a_softmax_that_ends_a_model(method, squash):
    net, x = after(lambda y: squash(y, 1).flip(1), nn.Linear(48, 5)), torch.randn(3, 48)
    y = sampled_logits(net, x)
    assert_near(converted(net, method)(x), (y.mean(0), y.var(0)), 0.08)


def test_a_softmax_over_positions_is_not_taken_for_one_over_classes():
    net, x = after(lambda y: y.mT.softmax(-1), nn.Linear(48, 4)), 0.3 * torch.randn(2, 4, 48)
    assert_near(convert(net)(x).std, sampled_logits(net, x).std(0), 0.15)
    with pytest.warns(UserWarning, match="as independent"):
        convert(after(lambda y: y.mT, nn.Linear(48, 4))).classify(x, class_dim=-1)


def test_the_forward_covariance_is_the_last_layers():
    net, x = sharing(nn.Linear(6, 3)), torch.randn(2, 6)
    weight = net[1].weight
    assert_near(convert(net).covariance(x), weight * x[:, None] ** 2 / 4 @ weight.T, 1e-5)
    with pytest.raises(ValueError, match="within one position"):
        convert(net).covariance(torch.randn(2, 4, 6))


@pytest.mark.parametrize("classes", [5, 60])
def test_scores_take_the_logits_stds_from_the_calibration(classes):
    """A gain of 4 is the variance of dropout of 0.5, in place of 0.2."""
    layer, x = nn.Linear(48, classes), torch.randn(3, 48)
    model = convert(nn.Sequential(nn.Dropout(0.2), layer))
    model.rho.terms = {"1.weight": Terms(torch.full((classes,), 4.0))}
    p = sampled_logits(nn.Sequential(nn.Dropout(0.5), layer), x).softmax(-1)
    expected = entropy(p.mean(0), 1) - entropy(p, 2).mean(0)
    assert_near(model.classify(x).mutual_information, expected, 0.1)


@pytest.mark.host_only
@pytest.mark.parametrize("classes", [4, pytest.param(40, marks=pytest.mark.slow)])
def test_a_final_softmax_compiles_and_exports(classes):
    model, x = (
        convert(after(lambda y: (y / 2).softmax(1), nn.Linear(8, classes))),
        torch.randn(3, 8),
    )
    assert_near(torch.compile(model, fullgraph=True, backend="eager")(x), model(x), 1e-4)
    assert_near(torch.export.export(model, (x,)).module()(x), model(x), 1e-4)


@pytest.mark.parametrize("method", METHODS)
def test_the_logits_are_found_by_name_or_are_the_only_output(method):
    head, x = sharing(nn.Linear(8, 3)), torch.randn(2, 8)
    named = Forward(lambda m, x: {"hidden": x, "logits": m.head(x)}, head=head)
    assert_same(converted(named, method).classify(x).logits, converted(head, method)(x))
    with pytest.raises(ValueError, match="outputs="):
        converted(Forward(lambda m, x: (x, m.head(x)), head=head), method).classify(x)
    with pytest.raises(ValueError, match="needs logits"), pytest.MonkeyPatch.context() as patch:
        patch.setattr("warnings.warn", lambda *args, **kwargs: None)
        converted(nn.Sequential(head, nn.Softmax(1)), method).classify(x)


@pytest.mark.parametrize("method", ["forward", "sampling"])
def test_a_vocabulary_needs_no_matrix_of_its_size(method):
    """That would take 160 GB for each row."""
    model = convert(sharing(nn.Linear(4, 200_000)), method=method, samples=4)
    result = model.classify(torch.randn(2, 4))
    assert_near(result.probabilities.sum(1), torch.ones(2), 1e-3)


def test_scores_along_any_axis_and_with_a_variance_head():
    x, factor = random_moments(2, 3, 4), torch.randn(2, 4, 3, 3)
    last, covariance = x.rearrange(lambda t: t.mT), factor @ factor.mT
    for score in (vp.scores.mutual_information, vp.scores.class_probabilities):
        moved = score(x, covariance, dim=1)
        assert_near(moved.mT if moved.dim() == 3 else moved, score(last, covariance), 1e-5)
    assert_near(vp.scores.mean_std(x, dim=1), x.std.mean(1), 1e-6)
    p = x.mean.softmax(1)
    assert_near(vp.scores.softmax_entropy(p, dim=1), entropy(p, 1), 1e-6)
    with pytest.raises(ValueError, match="sum to 1"):
        vp.scores.softmax_entropy(p)
    noise, target = vp.Moments(x.var + 1, x.var), torch.randn(2, 3, 4)
    expected = -torch.distributions.Normal(x.mean, (2 * x.var + 1).sqrt()).log_prob(target)
    assert_near(vp.scores.gaussian_nll(x, target, noise), expected, 1e-5)


def test_a_pool_keeps_its_order_and_only_its_scores(capsys):
    model, x = convert(sharing(nn.Conv1d(4, 3, 1))), torch.randn(10, 4, 5)
    rows = [(row, 0) for row in x]
    loader, whole = torch.utils.data.DataLoader(rows, 4), model.classify(x, class_dim=1)
    found = vp.score_pool(model, loader, class_dim=1)
    assert_near(found, whole.mutual_information.mean(1), 1e-3)
    assert not found.requires_grad and "scoring" in capsys.readouterr().err
    worst = vp.score_pool(model, loader, lambda c: c.entropy.amax(1), class_dim=1, progress=False)
    assert_near(worst, whole.entropy.amax(1), 1e-5)
    with pytest.raises(ValueError, match="score must be"):
        vp.score_pool(model, loader, "bald")
