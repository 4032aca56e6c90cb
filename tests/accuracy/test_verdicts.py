"""A verdict never outlives its evidence, whatever changes after a first call that passed."""

import copy
import io

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parameters_to_vector, vector_to_parameters
from truth import Forward, mc_dropout, std_error

import vpkernels as vp

PROMISE = 0.3


def head(outputs=4):
    return nn.Sequential(nn.Dropout(0.2), nn.Linear(8, outputs))


def two_terms(share=0.0):
    """One pass is exact while `share` is 0, and its std is 13 times too large at 0.9."""

    def forward(s, x, share=None):
        return (h := s.head(x)) - (s.share if share is None else share) * h[:]

    return Forward(forward, head=head(), share=nn.Parameter(torch.full((4,), share)))


def checked(net, *args):
    model = vp.convert(net)
    model(torch.randn(32, 8), *args)
    assert model.method == "forward" and model.report.is_close
    return model


def assert_right(model, net, *args):
    assert std_error(model(*args), mc_dropout(net, *args, samples=1000)) < PROMISE


def by_a_fused_step(net, model):
    net.share.grad = -torch.ones(4)
    torch.optim.Adam([net.share], 0.9, fused=True).step()


def by_a_vector(net, model):
    vector_to_parameters(parameters_to_vector([net.share]) + 0.9, [net.share])


def by_the_ninth_checkpoint(net, model):
    for share in [*torch.linspace(0.001, 0.008, 8), 0.9]:
        model(torch.randn(32, 8))
        net.load_state_dict(net.state_dict() | {"share": share * torch.ones(4)})


@pytest.mark.parametrize(
    "change",
    [
        by_a_fused_step,
        by_a_vector,
        by_the_ninth_checkpoint,
        lambda net, _: net.share.data.add_(0.9),
    ],
)
def test_new_weights_are_seen_at_the_next_call(change):
    model = checked(net := two_terms())
    change(net, model)
    assert_right(model, net, torch.randn(32, 8))


def test_a_model_that_is_built_and_reloaded_under_inference_mode():
    with torch.inference_mode():
        model = checked(net := two_terms())
        net.load_state_dict((other := two_terms(0.9)).state_dict())
        out = model(x := torch.randn(32, 8))
        assert std_error(out, mc_dropout(other, x, samples=1000)) < PROMISE


def test_a_state_that_was_saved_at_another_rate():
    def net(p):
        forward = lambda s, x: (h := s.other(x)) - 0.9 * h[:] + s.head(x)  # noqa: E731
        return Forward(forward, head=head(), other=nn.Sequential(nn.Dropout(p), nn.Linear(8, 4)))

    model = vp.convert(noisier := net(0.7))
    model.load_state_dict(checked(net(0.001)).state_dict())
    assert_right(model, noisier, torch.randn(32, 8))


@pytest.mark.parametrize("wrap", [float, torch.tensor])
def test_a_number_among_the_arguments(wrap):
    model = checked(net := two_terms(), wrap(0.0))
    assert_right(model, net, torch.randn(32, 8), wrap(0.9))


@pytest.mark.host_only
def test_rows_that_go_to_an_expert_which_the_first_batch_missed():
    experts = nn.ModuleList([head(), two_terms(0.9)])
    net = Forward(lambda s, x: s.experts[int(x[0, 0] > 5)](x), experts=experts)
    model, x = checked(net), torch.randn(32, 8)
    x[0, 0] = 6
    assert_right(model, net, x)


def test_inputs_that_drift_are_found_within_64_calls():
    net = Forward(lambda s, x: s.net(x, 0.6 * (x.std(1, keepdim=True) > 2)), net=two_terms())
    model = checked(net)
    for _ in range(63):
        model(5 * torch.randn(32, 8))
    assert_right(model, net, 5 * torch.randn(32, 8))


def test_rows_that_are_not_finite_are_no_evidence():
    model, x = vp.convert(net := two_terms(0.9)), torch.randn(32, 8)
    model(x.index_fill(1, torch.tensor([2]), torch.nan))
    assert_right(model, net, x)


@pytest.mark.parametrize(("others", "unit"), [(1, 1e-5), (63, 1.0)])
def test_one_column_is_neither_drowned_nor_outvoted(others, unit):
    def forward(s, x):
        return torch.cat([s.wide(x), unit * s.narrow(x)[:, :1]], 1)

    net, x = Forward(forward, wide=head(others), narrow=two_terms(0.6)), torch.randn(32, 8)
    assert std_error(vp.convert(net)(x)[:, -1], mc_dropout(net, x)[:, -1]) < PROMISE


@torch.no_grad()
def test_a_covariance_is_checked_too():
    """Each variance is right in one pass, but the two copies are taken as independent."""
    net = Forward(lambda s, x: s.last(F.dropout(x[:, :1]).expand(-1, 2)), last=nn.Linear(2, 2))
    net.last.weight.copy_(torch.eye(2))
    covariance = vp.convert(net).covariance(1 + torch.rand(32, 8))
    torch.testing.assert_close(covariance[:, 0, 1], covariance[:, 0, 0])


def test_an_equal_new_scalar_gets_the_gradient():
    model = checked(net := head(1))
    net[1].bias = nn.Parameter(net[1].bias.detach().clone())
    model(torch.randn(4, 8)).mean.sum().backward()
    assert net[1].bias.grad.item() == 4


def counted(net):
    calls = []
    net.register_forward_pre_hook(lambda *_: calls.append(1))
    return calls


@torch.no_grad()
def test_an_argument_that_differs_in_every_call_costs_little_and_fills_no_cache():
    net = Forward(lambda s, x, name: s.head(x), head=head())
    calls, model, x = counted(net), vp.convert(net), torch.randn(32, 8)
    for request in range(200):
        model(x, f"request {request}")
    calls.clear()
    for request in range(200, 600):
        model(x, f"request {request}")
    assert len(calls) < 1.2 * 400
    kept = len(model.engine.estimator.plans.by_form) + len(model.engine.check._records)
    assert kept < 200


@torch.no_grad()
def test_a_service_whose_shapes_vary_has_no_full_check_after_its_first():
    calls, model = counted(net := head()), vp.convert(net)
    model(torch.randn(8, 4, 8))
    for length in (1, 300, 9, 2000, 40):
        calls.clear()
        model(torch.randn(1, length, 8))
        assert len(calls) <= 2


@torch.no_grad()
@pytest.mark.parametrize("share", [0.0, 0.9])
def test_a_server_checks_once_and_then_takes_no_draws(share):
    calls, model = counted(net := two_terms(share)), vp.convert(net)
    assert model.check(torch.randn(64, 8).split(32)).is_close == (share == 0)
    model.checks, file = False, io.BytesIO()
    torch.save(model.state_dict(), file)
    (loaded := vp.convert(net)).load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    assert (loaded.method, loaded.checks) == (model.method, False)
    assert_right(loaded, net, torch.randn(32, 8))
    calls.clear()
    for rows in torch.randn(100, 32, 8):
        loaded(rows)
    assert len(calls) == 100
    with pytest.raises(ValueError, match="all alike or not finite"):
        vp.convert(net).check([torch.zeros(32, 8)])


@pytest.mark.host_only
def test_a_compiled_model_notices_a_training_step():
    net, x = two_terms(), torch.randn(32, 8)
    compiled = torch.compile(model := vp.convert(net), fullgraph=True, backend="aot_eager")
    with torch.no_grad():
        compiled(x)
    by_a_fused_step(net, model)
    with torch.no_grad():
        assert_right(compiled, net, x)


@pytest.mark.host_only
def test_a_trace_after_a_warm_up_on_zeros_asks_for_evidence():
    model, zeros = vp.convert(net := two_terms(0.9)), torch.zeros(32, 8)
    model(zeros)
    with pytest.raises(RuntimeError, match=r"model\.check\(batches\)"):
        torch.export.export(model, (zeros,))
    compiled = torch.compile(model, backend="aot_eager")  # which may fall back on eager calls
    compiled(zeros)
    assert_right(compiled, net, torch.randn(32, 8))


def test_a_stored_verdict_holds_only_for_its_weights():
    state = copy.deepcopy(checked(two_terms()).state_dict())
    state["net.share"] += 0.9
    model = vp.convert(net := two_terms())
    model.load_state_dict(state)
    assert_right(model, net, torch.randn(32, 8))
