"""vp.score_pool and vp.ensemble, against scores from a plain loop."""

import io
import subprocess
import sys

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, WeightedRandomSampler
from truth import Forward, assert_as_sampled, assert_same, convert, mc_dropout

import vpkernels as vp

pytestmark = pytest.mark.host_only


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.head = nn.Embedding(20, 16), nn.Sequential(nn.Dropout(), nn.Linear(16, 4))

    def forward(self, ids, attention_mask=None):
        return self.head(self.words(ids))


class NeedsMask(Tagger):
    def forward(self, ids, attention_mask):
        return super().forward(ids)


def bald(probabilities, dim=-1):
    """Of draws along the first axis."""
    entropies = torch.special.entr(probabilities).sum(dim)
    return torch.special.entr(probabilities.mean(0)).sum(dim) - entropies.mean(0)


def scores(model, batches, *args, **options):
    return vp.score_pool(model, batches, *args, progress=False, **options)


def sentences(rows=12, length=7):
    mask = torch.arange(length) < torch.randint(1, length + 1, (rows, 1))
    return torch.randint(1, 20, (rows, length)) * mask, mask.long()


@torch.no_grad()
def test_padding_counts_in_no_score_whatever_form_the_batch_has():
    net, (ids, mask) = NeedsMask(), sentences()
    each = bald(torch.stack([net(ids, mask).softmax(-1) for _ in range(2000)]))
    model, labels = vp.convert(net), torch.zeros(12)
    pools = [
        [{"ids": ids, "attention_mask": mask}],
        DataLoader(TensorDataset(ids, mask), 5),
        DataLoader(TensorDataset(ids, mask, labels), 5),
        DataLoader([((a, b), 0) for a, b in zip(ids, mask, strict=True)], 5),
    ]
    for pool in pools:  # 2,000 draws give each token's score within 3%
        expected = (each * mask).sum(1) / mask.sum(1)
        torch.testing.assert_close(scores(model, pool), expected, rtol=0.12, atol=0)
    found = scores(convert(Tagger()), [ids], mask=lambda batch: torch.arange(7).expand(12, 7) == 0)
    assert found.shape == (12,) and (found[ids[:, 0] == ids[0, 0]] == found[0]).all()


def test_padding_counts_in_no_check_or_fit():
    """One pass is far off at the padding, and exact elsewhere."""

    def forward(s, ids, attention_mask):
        return (h := s.tagger(ids)) - 0.9 * (attention_mask[..., None] == 0) * h[:]

    net, (ids, mask) = Forward(forward, tagger=Tagger()), sentences(160)
    model, batch = vp.convert(net), {"ids": ids, "attention_mask": mask}
    assert model(**batch) and model.classify(**batch) and model.method == "forward"
    assert vp.compare(model, (), batch, samples=100, seed=0).std_error < 0.05
    assert vp.calibrate(model, [batch], seed=0, progress=False).before.error() < 0.05


def test_a_part_that_the_model_could_take_is_asked_about():
    model, (ids, mask) = convert(Tagger()), sentences()
    pool = DataLoader(TensorDataset(ids, mask), 5)
    for use in (scores, vp.calibrate, lambda model, pool: model.check(pool)):
        with pytest.raises(ValueError, match=r"2 parts.*unpack="):
            use(model, pool)
    expected = scores(model, [{"ids": ids, "attention_mask": mask}])
    torch.testing.assert_close(scores(model, pool, unpack=lambda b: ((b[0], b[1]), None)), expected)
    nested = DataLoader([((a, b), 0) for a, b in zip(ids, mask, strict=True)], 5)
    torch.testing.assert_close(scores(model, nested), expected)


def test_each_tokens_score_over_batches_of_different_lengths():
    model, batches = convert(Tagger()), [sentences(3, 4), sentences(2, 6)]
    found = scores(model, [((ids, mask),) for ids, mask in batches], lambda c: c.entropy)
    (ids, mask), _ = batches
    assert found.shape == (5, 6) and found[:3, 4:].isnan().all()
    expected = model.classify(ids).entropy.masked_fill(mask == 0, torch.nan)
    torch.testing.assert_close(found[:3, :4], expected, equal_nan=True)


def classifier():
    net = nn.Sequential(nn.Dropout(0.3), nn.Linear(8, 3))
    net[1].weight.data *= 4
    return net


def test_a_shuffled_loader_gives_the_data_sets_order():
    model, x = convert(classifier()), torch.randn(23, 8)
    expected, state = scores(model, [x]), torch.get_rng_state()
    torch.testing.assert_close(scores(model, DataLoader(x, 5, True, drop_last=True)), expected)
    assert torch.equal(torch.get_rng_state(), state)
    with pytest.raises(ValueError, match="WeightedRandomSampler"):
        scores(model, DataLoader(x, 5, sampler=WeightedRandomSampler([1.0] * 23, 23)))


def test_two_processes_both_get_the_whole_pool(tmp_path):
    (tmp_path / "pool.py").write_text(
        """
import torch, torch.distributed as dist, vpkernels as vp
from torch.utils.data import DataLoader, DistributedSampler
dist.init_process_group("gloo")
torch.manual_seed(0)
model = vp.convert(torch.nn.Sequential(torch.nn.Dropout(), torch.nn.Linear(8, 3)))
for rows in (23, 1):
    x = torch.randn(rows, 8)
    found = vp.score_pool(model, DataLoader(x, 5, sampler=DistributedSampler(x)), progress=False)
    torch.testing.assert_close(found, vp.score_pool(model, [x], progress=False))
print("agreed")
dist.destroy_process_group()
""",
        "utf-8",
    )
    options = ["--nproc-per-node=2", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    command = [sys.executable, "-m", "torch.distributed.run", *options, "--local-addr=127.0.0.1"]
    result = subprocess.run([*command, "pool.py"], cwd=tmp_path, capture_output=True, text=True)
    assert result.stdout.count("agreed") == 2, result.stderr


@pytest.mark.filterwarnings("ignore:.*takes them as independent")
@torch.no_grad()
def test_the_class_axis_is_given_fitted_or_the_last_layers():
    net, x = nn.Sequential(nn.Dropout(0.2), nn.Conv2d(2, 3, 1)), torch.randn(40, 2, 4, 9)
    assert convert(net).classify(x).entropy.shape == (40, 4, 9)
    assert convert(net, method="sampling").classify(x, class_dim=-1).entropy.shape == (40, 3, 4)
    assert convert(net, outputs=lambda y: y.movedim(1, -1)).classify(x).entropy.shape == (40, 4, 9)
    assert convert(net, method="sampling", outputs=lambda y: y.mean(3)).classify(
        x
    ).entropy.shape == (40, 4)
    for hidden in (nn.Dropout(), nn.Sequential(nn.Dropout(), nn.Linear(9, 1), nn.Flatten())):
        with pytest.raises(ValueError, match="class_dim="):
            convert(hidden).classify(x[:, 0])
    model = vp.auto(nn.Dropout(0.1), [x], class_dim=1, tolerance=0.3, seconds=1, progress=False)
    (fresh := vp.convert(nn.Dropout(0.1))).load_state_dict(model.state_dict())
    assert fresh.classify(x).entropy.shape == (40, 4, 9)


@torch.no_grad()
def test_any_model_with_moments_is_scored():
    layers, x = vp.nn.Linear(8, 3, dropout=0.3).eval(), torch.randn(16, 8)
    layers.load_state_dict((net := classifier())[1].state_dict())
    truth = bald(torch.stack([net(x).softmax(-1) for _ in range(3000)]))
    for model in (layers, torch.compile(layers), torch.compile(vp.convert(net))):
        for found in (scores(model, [x]), vp.classify(model, x).mutual_information):
            assert ((found / truth).log() / 2).square().mean().sqrt() < 0.1
    with pytest.raises(TypeError, match=r"vp\.convert\(net\)"):
        scores(net, [x])


@torch.no_grad()
def test_an_ensemble_of_plain_models_is_their_mixture():
    nets, x = [classifier() for _ in range(3)], torch.randn(9, 8)
    model, logits = vp.ensemble(nets), torch.stack([net[1](x) for net in nets])
    expected = vp.Moments(logits.mean(0), logits.var(0, correction=0))
    assert_same(model(x), expected)
    assert all(net.training for net in nets)
    torch.testing.assert_close(scores(model, x.split(4)), bald(logits.softmax(-1)))
    covariance = torch.stack([row.T.cov(correction=0) for row in logits.transpose(0, 1)])
    torch.testing.assert_close(model.classify(x).covariance, covariance)
    torch.save(model, file := io.BytesIO())
    assert_same(torch.load(io.BytesIO(file.getvalue()), weights_only=False)(x), expected)
    assert_same(torch.compile(model, fullgraph=True, backend="aot_eager")(x), expected)


@torch.no_grad()
def test_an_ensemble_of_converted_models_adds_their_variances():
    nets, x = nn.ModuleList([classifier(), classifier()]), torch.randn(9, 8)
    either = Forward(
        lambda s, x: torch.where(torch.rand(1) < 0.5, *[n(x) for n in s.nets]), nets=nets
    )
    assert_as_sampled(vp.ensemble(map(vp.convert, nets))(x), mc_dropout(either, x, samples=20000))


@torch.no_grad()
def test_an_ensemble_exports_with_a_dynamic_batch():
    model, x = vp.ensemble([classifier(), convert(classifier())]), torch.randn(6, 8)
    expected, shapes = model(x), ({0: torch.export.Dim.DYNAMIC},)
    program = torch.export.export(model, (x[:4].clone(),), dynamic_shapes=shapes)
    torch.testing.assert_close(tuple(program.module()(x)), tuple(expected))


def test_members_that_do_not_match_are_refused():
    with pytest.raises(ValueError, match="at least two"):
        vp.ensemble([classifier()])
    with pytest.raises(ValueError, match=r"shapes \[\(2, 3\)\] and \[\(2, 1\)\]"):
        vp.ensemble([classifier(), nn.Linear(8, 1)])(torch.ones(2, 8))
