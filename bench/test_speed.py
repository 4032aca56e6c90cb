"""`pytest bench`. Nothing fails for being slow; the summary gives ratios beside their targets."""

import measure
import pytest
import torch
from cases import CASES

from vpkernels._bench.timing import Race, settle_the_allocator


@pytest.mark.parametrize("name", CASES)
@torch.no_grad()
def test_speed(benchmark, name):
    torch.manual_seed(0)
    torch.compiler.reset()
    settle_the_allocator()
    calls = CASES[name].build()
    measure.check_equal(calls)
    race = Race(calls)
    benchmark.pedantic(race.lap, rounds=21)
    benchmark.extra_info.update(name=name, **measure.results(race, CASES[name].target))
