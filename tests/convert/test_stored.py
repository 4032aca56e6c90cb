"""What users have stored opens whole, and a state that is refused changes nothing."""

import copy
import io
from pathlib import Path

import pytest
import safetensors.torch
import torch
from released import make
from torch import nn
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint
from truth import Forward, assert_same, convert

import vpkernels as vp

pytestmark = pytest.mark.host_only
FOLDERS = sorted((Path(__file__).parents[1] / "released").glob("format-*"))


def assert_all_same(found, expected):
    torch.testing.assert_close(tree_leaves(found), tree_leaves(expected), rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize("folder", FOLDERS, ids=lambda folder: folder.name)
@pytest.mark.filterwarnings("ignore:The .* method is far")  # an arbitrary ρ, or 12 samples
def test_released_pickles_states_and_programs(folder):
    results, states = torch.load(folder / "results.pt"), torch.load(folder / "states.pt")
    x = results["x"]
    for name, model in torch.load(folder / "models.pt", weights_only=False).items():
        assert_all_same(model(x), results[name])
        assert_all_same(copy.deepcopy(model)(x), results[name])
        model.load_state_dict(states[name])
        assert_all_same(model(x), results[name])
    fresh = convert(make.net(), approx=vp.Probit(0.368))
    fresh.load_state_dict(states["calibrated"])
    assert_all_same(fresh(x), results["calibrated"])
    for name in states.keys() - {"calibrated", "adjoint", "layers"}:  # these store their options
        fresh = make.ensemble() if name == "ensemble" else convert(make.net()[:5])
        if name == "conformal":
            fresh = vp.Conformal(fresh)
        fresh.load_state_dict(states[name])
        assert_all_same(fresh(x), results[name])
    for path in folder.glob("*.pt2"):
        assert_all_same(torch.export.load(path).module()(x), results[path.stem])


@pytest.mark.parametrize("folder", FOLDERS[2:], ids=lambda folder: folder.name)
def test_released_reports_open_and_print(folder):
    (fitted, compared, verdict), errors = torch.load(folder / "reports.pt", weights_only=False)
    assert [fitted.after.std_error, compared.std_error, verdict.std_error] == errors
    assert f"{fitted.after.error():.3f}" in str(fitted)
    assert f"{errors[1]:.3f}" in str(compared)
    assert f"{errors[2]:.2f}" in str(verdict)


def net(width=4, p=0.5):
    return nn.Sequential(
        nn.Dropout(p), nn.Linear(3, width), nn.Tanh(), nn.Dropout(), nn.Linear(width, 2)
    )


@pytest.mark.parametrize(
    "options",
    [
        {"weight_var": {"1.weight": torch.ones(4, 3)}, "approx": vp.Probit(0.3), "rho": 0.2},
        {"method": "adjoint", "noise": ["0"], "max_outputs": 9},
        {"method": "sampling", "samples": 7, "seed": 5, "training": {"3": False}},
    ],
)
@pytest.mark.parametrize("assign", [False, True])
def test_a_plain_conversion_becomes_the_saved_model(options, assign):
    saved, original, x = convert(net(), **options), net(), torch.randn(5, 3)
    state = safetensors.torch.load(safetensors.torch.save(saved.state_dict()))
    fresh, parent = convert(original), nn.Sequential(convert(net()))
    fresh.load_state_dict(state, assign=assign)
    parent.load_state_dict({f"0.{key}": value for key, value in state.items()})
    torch.save(saved, file := io.BytesIO())
    for model in (fresh, parent, torch.load(io.BytesIO(file.getvalue()), weights_only=False)):
        assert_same(model(x), saved(x))
    assert torch.equal(original[1].weight, saved.net[1].weight)


def calibrated(model, rho):
    model.rho["1.weight"] = rho
    return model


@pytest.mark.parametrize("is_whole", [False, True])
@pytest.mark.parametrize(
    ("other", "change", "message"),
    [
        ({"width": 5}, {}, r"another model: 1.weight was \[5, 3\] and is \[4, 3\]"),
        ({"p": 0.2}, {}, "another model: 0:p was 0.2 and is 0.5"),
        ({}, {"site.gone": torch.tensor(0.1)}, "Unexpected.*gone"),
        ({}, {"site.4.weight": torch.tensor(2.0)}, r"must be in \[0, 1\]"),
        ({}, {"format_version": torch.tensor(5)}, "upgrade"),
    ],
)
def test_a_refused_state_changes_nothing(other, change, message, is_whole):
    model = calibrated(convert(net()), 0.3)
    saved = calibrated(convert(net(**other), approx="taylor"), 0.9)
    before, prefix = copy.deepcopy(model.state_dict()), "rho." * is_whole
    state = (saved if is_whole else saved.rho).state_dict()
    with pytest.raises(RuntimeError, match=message):
        (model if is_whole else model.rho).load_state_dict(
            state | {prefix + k: v for k, v in change.items()}
        )
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


def test_what_cannot_be_kept_is_said():
    with pytest.warns(UserWarning, match="outputs= function"):
        convert(net()).load_state_dict(convert(net(), outputs=torch.neg).state_dict())


def without_grad(self, h):
    with torch.no_grad():
        return self.fc(h)


@pytest.mark.filterwarnings("ignore:None of the inputs")
@pytest.mark.parametrize("made_for_inference", [False, True])
@pytest.mark.parametrize(
    "head",
    [
        without_grad,
        lambda self, h: self.fc(h).detach(),
        lambda self, h: checkpoint(self.fc, h, use_reentrant=False),
        lambda self, h: checkpoint(self.fc, h, use_reentrant=True),
    ],
)
def test_calibration_needs_no_gradient_from_the_model(head, made_for_inference):
    with torch.inference_mode(made_for_inference):
        fc = nn.Linear(8, 2)
        nn.init.ones_(fc.weight)
    model = convert(Forward(lambda s, x: head(s, s.d(x).expand(-1, 8)), fc=fc, d=nn.Dropout()))
    vp.calibrate(model, [torch.ones(64, 1)], progress=False, seed=0)
    assert model.rho["fc.weight"] > 0.9  # the eight copies are one value
