"""`vpkernels bench`, and the table of layers."""

import json
import re

import layers
import pytest
import torch
from torch.utils._pytree import tree_leaves

import vpkernels as vp
from vpkernels._backends import problems
from vpkernels._cli import main
from vpkernels._ops import dispatch

pytestmark = pytest.mark.host_only


def test_every_public_layer_has_a_row():
    assert {row.layer for row in layers.ROWS.values()} == set(vp.nn.__all__)


@pytest.mark.parametrize("name", layers.ROWS)
def test_a_row_runs_its_layer_on_moments_beside_a_twin_of_the_same_shape(name):
    with torch.no_grad():
        twin, ours = (tree_leaves(call()) for call in layers.calls(name, False, False).values())
    assert ours[0].shape == twin[0].shape
    assert len(ours) == (1 if "ELBO" in name else 2 * len(twin))
    assert any(grad is not None for grad in layers.calls(name, False, True)["ours"]())


def test_the_command_prints_the_machine_and_a_table(tmp_path, capsys):
    main(["bench", "--device", "cpu", "--quick", "--json", str(tmp_path / "bench.json")])
    text, progress = capsys.readouterr()
    assert f"torch {torch.__version__}" in text and re.search(r"CPU: \S", text)
    assert re.search(r"(\d+) of \1 kernels agree", text) and "timing" in progress
    rows = {r["work"]: r for r in json.loads((tmp_path / "bench.json").read_text("utf-8"))["rows"]}
    assert {work.split()[0] for work in rows} >= {"linear,", "relu,", "tanh,", "LSTM", "MLP,"}
    for work, row in rows.items():
        assert work in text and list(row["seconds"]) == [
            "torch",
            "ours",
            "plain torch",
            "MC dropout",
        ]
    # One layer is exact, and 8,192 values show that within 0.02.
    assert rows["linear, 32 × 256 × 256"]["samples"] == 100


@pytest.mark.parametrize("field", ["out_var", "out_mean"])
def test_the_command_fails_on_a_kernel_that_is_wrong_in_one_place(field, monkeypatch, capsys):
    backend = dispatch.load("cpu")
    solve = backend.solve

    def faulty(problem):
        solve(problem)
        if isinstance(problem, problems.NormProblem) and problem.grad_mean is not None:
            getattr(problem, field).view(-1)[-1] = torch.nan

    monkeypatch.setattr(backend, "solve", faulty)
    with pytest.raises(SystemExit, match=r"layer_norm on cpu: 1 of \d+ values of its gradient"):
        main(["bench", "--device", "cpu", "--quick"])
    assert "MC dropout" not in capsys.readouterr().out


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("--device=gpu", "torch knows no device 'gpu'"),
        ("--device=cuda:99", "torch sees no cuda:99"),
        ("--json=missing/bench.json", "there is no folder missing"),
    ],
)
def test_a_bad_option_is_named_before_any_work(option, message, capsys):
    with pytest.raises(SystemExit):
        main(["bench", option])
    assert message in capsys.readouterr().err
