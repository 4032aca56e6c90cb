"""`classify` over many classes, against draws of the Gaussian that it integrates."""

import pytest
import torch
from torch import nn
from truth import convert, peak_bytes_after

import vpkernels as vp


@pytest.mark.parametrize(("classes", "sharpness"), [(40, 3), (2000, 1), (2000, 4)])
@pytest.mark.parametrize("shared", [0, 10])
@torch.no_grad()
def test_scores_are_those_of_many_draws(classes, sharpness, shared):
    head = nn.Linear(48, classes)
    head.weight.normal_(0, sharpness / 7).add_(shared * torch.randn(48))  # a shift of all logits
    x = vp.Moments(torch.randn(12, 48), 0.1 * torch.rand(12, 48))
    result = convert(head).classify(x)
    draws = head(x.mean + x.std * torch.randn(2000, 12, 48)).softmax(-1)
    probabilities = draws.mean(0)
    entropy = torch.special.entr(probabilities).sum(-1)
    information = entropy - torch.special.entr(draws).sum(-1).mean(0)
    # The root of the information scales as a std does, so it should be within the usual 0.1.
    assert ((result.mutual_information / information).log() / 2).square().mean().sqrt() < 0.05
    torch.testing.assert_close(result.entropy, entropy, rtol=0.03, atol=0.02)
    assert (result.probabilities - probabilities).abs().sum(-1).mean() < 0.05


@pytest.mark.host_only
def test_a_vocabulary_needs_at_most_twice_the_logits_beyond_the_result():
    script = """
import torch, vpkernels as vp
torch.set_grad_enabled(False)
model = vp.convert(torch.nn.Linear(64, 50000), method="forward", check=False)
x = vp.Moments(torch.randn(500, 64), torch.rand(500, 64))
model.classify(x[:2]), model(x)
before = peak()  # which has held a mean and a variance
model.classify(x)
print((peak() - before) / (500 * 50000 * 4) - 1)  # less the probabilities
"""
    assert peak_bytes_after(script) < 2
