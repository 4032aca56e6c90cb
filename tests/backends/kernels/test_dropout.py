import pytest
import torch

from vpkernels._formulas import masks
from vpkernels._ops.dropout import sampled_dropout


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("sources", "strata"), [(1, 1), (1, 4), (5, 4)])
def test_masks_are_the_references_for_any_range_of_samples(device, dtype, sources, strata):
    x, key = torch.randn(sources, 3, 347).to(device, dtype), 2**31 - 5
    kept = ~masks.drops(3 * 347, range(9), strata, key, 0.25, device)[3:8].view(5, 3, 347)
    torch.testing.assert_close(sampled_dropout(x, range(3, 8), strata, key, 0.25), x * kept / 0.75)


def test_masks_are_independent_but_for_their_count_within_a_group():
    drops = masks.drops(1 << 16, range(20), 10, 7, 0.25, "cpu").double()
    assert set(drops[:10].sum(0).unique().tolist()) == {2, 3}
    noise = 4.5 / 256  # 4.5 σ of a correlation over 2¹⁶ elements
    assert (drops.mean(1) - 0.25).abs().max() < noise * 0.43
    others = drops.roll(1, 1), masks.drops(1 << 16, range(20), 10, 8, 0.25, "cpu").double()
    correlation = torch.corrcoef(torch.cat([drops, *others]))
    assert correlation[:10, 10:].abs().max() < noise
    within = (0.25 / (10 * 0.1875) - 1) / 9  # so that the count's variance is 1/4
    assert (correlation[0, 1:10] - within).abs().max() < noise
