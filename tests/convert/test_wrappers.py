"""Compiled parts, recorded parts and tensor subclasses, wherever they stand."""

import pytest
import torch
from monai.data import MetaTensor
from small_models import CNN
from torch import nn
from truth import Forward, assert_same, convert

import vpkernels as vp
from vpkernels._convert import as_tensor

pytestmark = pytest.mark.host_only
METHODS = ["forward", "adjoint", "sampling"]


def two_parts():
    body = nn.Sequential(nn.Linear(4, 8), nn.Dropout(0.5), nn.Linear(8, 8))
    head = nn.Sequential(nn.Dropout(0.1), nn.Linear(8, 2))
    return Forward(lambda s, x: s.head(s.squash(s.body(x))), body=body, head=head, squash=squash)


def squash(x):
    return x.tanh()


def never(graph, inputs):
    pytest.fail("the converter's copy was compiled")


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("part", ["module", "in place", "forward", "function"])
def test_a_compiled_part_is_followed(part, method):
    net, x = two_parts(), torch.randn(16, 4)
    expected = convert(net, method=method, seed=0)(x)
    if part == "module":
        net.body = torch.compile(net.body, backend=never)
    elif part == "in place":
        net.body.compile(backend=never)
    elif part == "forward":
        net.body.forward = torch.compile(net.body.forward, backend=never)
    else:
        net.squash = torch.compile(squash, backend=never)
    model = convert(net, method=method, seed=0)
    assert_same(model(x), expected)
    model.load_state_dict(model.state_dict())
    assert_same(model(x), expected)


@pytest.mark.parametrize("method", METHODS)
@torch.no_grad()
def test_a_tensor_subclass_gives_what_the_tensor_gives(method):
    model, x = convert(CNN(), method=method, seed=0), torch.randn(40, 1, 4, 4)
    assert_same(model(MetaTensor(x)), model(x))
    torch.testing.assert_close(
        model.classify(MetaTensor(x)).entropy, model.classify(x).entropy, rtol=1e-4, atol=1e-5
    )


@torch.no_grad()
def test_a_tensor_subclass_is_checked_calibrated_and_taken_by_layers():
    x = MetaTensor(torch.randn(40, 1, 4, 4))
    model = vp.convert(CNN())
    assert model(x) and model.report.rows == 40
    assert vp.calibrate(model, [x], seed=0, progress=False).after.error() < 0.3
    layer = vp.nn.Linear(4, 3, dropout=0.2).eval()
    assert_same(layer(x), layer(x.as_tensor()))


@pytest.mark.parametrize("is_whole", [False, True])
def test_a_part_that_was_traced_in_evaluation_is_refused(is_whole):
    net, x = two_parts().eval(), torch.randn(16, 4)
    if is_whole:
        net = torch.jit.trace(net, x)
    else:
        net.body = torch.jit.trace(net.body, x)
    for use in (vp.convert, lambda net: vp.monte_carlo(net, x), lambda net: vp.auto(net, [x])):
        with pytest.raises(vp.Refusal, match=r"traced in eval\(\).*training="):
            use(net)
    if not is_whole:
        assert vp.convert(net, training={"body": False})(x).var.all()


def test_a_frozen_part_is_said_and_an_exported_one_is_refused():
    net, x = two_parts().eval(), torch.randn(16, 4)
    body = net.body
    net.body = torch.jit.freeze(torch.jit.script(body))
    with pytest.warns(UserWarning, match="'body'.* is frozen"):
        vp.convert(net)(x)
    net.body = torch.export.export(body, (x,)).module()
    with pytest.raises(vp.Refusal, match=r"'body'.* is an exported program"):
        vp.convert(net)


@pytest.mark.parametrize("method", [None, *METHODS])
def test_a_model_without_noise_says_so_by_every_path(method):
    net, x = nn.Linear(4, 3), torch.randn(64, 4)
    for use in (
        lambda model: model(x),
        lambda model: model.classify(x),
        lambda model: model.covariance(x),
        lambda model: model.check([x]),
        lambda model: vp.score_pool(model, [x], progress=False),
        lambda model: vp.conformal(model, [(x, torch.randn(64, 3))], progress=False),
        lambda model: vp.compare(model, x, samples=8),
        lambda model: vp.monte_carlo(model, x, samples=2),
    ):
        with pytest.warns(UserWarning, match="nothing in the model is random"):
            use(vp.convert(net, method=method))
    with pytest.raises(ValueError, match="nothing in the model is random"):
        vp.calibrate(vp.convert(net), [x], progress=False)


@pytest.mark.parametrize("lazy", [nn.LazyLinear(2), nn.LazyBatchNorm1d(affine=False)])
def test_a_lazy_module_that_never_ran_is_named(lazy):
    with pytest.raises(vp.Refusal, match=r"module '1'.* is lazy"):
        vp.convert(nn.Sequential(nn.Dropout(), lazy))(torch.randn(8, 4))


def test_a_group_norm_of_an_empty_axis_is_empty():
    out = vp.nn.GroupNorm(2, 4)(vp.Moments(torch.ones(3, 4, 0), torch.ones(3, 4, 0)))
    assert out.shape == (3, 4, 0)


def test_a_damaged_table_of_contents_is_refused():
    model = convert(two_parts())
    with pytest.raises(RuntimeError, match="contents is damaged"):
        model.load_state_dict(model.state_dict() | {"rho.contents": as_tensor([])})
