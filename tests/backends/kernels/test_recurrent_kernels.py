import copy

import pytest
import torch
from definition import in_float64
from truth import assert_as_sampled, assert_near, random_moments

import vpkernels as vp
from vpkernels import functional as vf
from vpkernels._formulas import recurrent

NOISE = {"rho": 0.05, "input_dropout": 0.2, "recurrent_dropout": 0.1}


def flat(result):
    out, state = result
    out = out.data if isinstance(out, torch.nn.utils.rnn.PackedSequence) else out
    return [out, *(state if isinstance(state, tuple) else [state])]


def test_one_step_matches_sampling_with_untied_masks(device):
    cell, count = torch.nn.LSTMCell(64, 24).requires_grad_(False), 20000
    x, h, c = torch.randn(64), torch.randn(24).tanh(), torch.randn(24)
    i, f, g, o = (
        torch.dropout(x.expand(count, -1), 0.2, True) @ w_x.T
        + torch.dropout(h.expand(count, -1), 0.3, True) @ w_h.T
        + b
        for w_x, w_h, b in zip(
            *(t.chunk(4) for t in (cell.weight_ih, cell.weight_hh, cell.bias_ih + cell.bias_hh)),
            strict=True,
        )
    )
    new_c = f.sigmoid() * c + i.sigmoid() * g.tanh()
    x, h, c, *weights = (t.to(device) for t in (x, h, c, *cell.parameters()))
    ours = vf.lstm_cell(x, (h, c), *weights, input_dropout=0.2, recurrent_dropout=0.3)
    # c is exact; h is not quite, since tanh takes c, a sum of products, as Gaussian.
    for result, draws, tolerance in zip(
        ours, (o.sigmoid() * new_c.tanh(), new_c), (0.06, 0.02), strict=True
    ):
        sampled = vp.Moments(draws.mean(0), draws.var(0))
        assert_as_sampled(result.rearrange(torch.Tensor.cpu), sampled, tolerance)


@pytest.mark.parametrize(("batch", "hidden"), [(0, 4), (1, 1), (3, 7), (18, 8)])
@pytest.mark.parametrize("approx", ["exact", "probit", "taylor"])
@pytest.mark.parametrize("learns_rho", [False, True])
def test_step_and_its_gradients_match_float64(device, batch, hidden, approx, learns_rho):
    def run(*tensors):
        x, h, c = (vp.Moments(*[t.requires_grad_() for t in tensors[i : i + 2]]) for i in (0, 2, 4))
        weights, rho = [t.requires_grad_() for t in tensors[6:-1]], tensors[-1]
        tensors = tensors if rho.requires_grad_(learns_rho).requires_grad else tensors[:-1]
        h, c = vf.lstm_cell(x, (h, c), *weights, **{**NOISE, "rho": rho}, approx=approx)
        return h, c, *torch.autograd.grad((h.mean + 2 * h.var + c.mean * c.var).sum(), tensors)

    values = [
        t for width in (5, hidden, hidden) for t in random_moments(batch, width, device=device)
    ]
    tensors = *values, *torch.nn.LSTMCell(5, hidden, device=device).parameters(), torch.tensor(0.1)
    assert_near(run(*tensors), in_float64(run, *tensors), 3e-4)


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (vp.nn.LSTM, {"num_layers": 2, "bidirectional": True}),
        (vp.nn.LSTM, {"bias": False}),
        (vp.nn.LSTM, {"proj_size": 3}),
        (vp.nn.GRU, {"bidirectional": True}),
        (vp.nn.RNN, {"nonlinearity": "relu"}),
        (vp.nn.RNN, {}),
    ],
)
def test_packed_sequences_in_several_chunks_match_float64(device, kind, options, monkeypatch):
    layer = kind(5, 8, **options, **NOISE).eval()
    x, lengths = random_moments(5, 3, 5), [2, 5, 3]

    def run(layer, x):
        results = flat(layer(vf.pack_padded_sequence(x, lengths, enforce_sorted=False)))
        loss = sum((y.mean * y.mean + y.var).sum() for y in results)
        return *results, *torch.autograd.grad(loss, list(layer.parameters()))

    expected = in_float64(run, copy.deepcopy(layer).double(), x)
    monkeypatch.setattr(recurrent, "_CHUNK_ELEMENTS", 3 * 3 * 32)
    assert_near(run(layer.to(device), x.rearrange(lambda t: t.to(device))), expected, 3e-4)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("kind", [vp.nn.LSTM, vp.nn.GRU])
def test_half_precision(device, kind, dtype):
    layer, x = kind(8, 8, **NOISE).eval().to(dtype), torch.randn(3, 2, 8).to(dtype)
    expected = flat(in_float64(copy.deepcopy(layer).double(), x))
    results = flat(layer.to(device)(x.to(device)))
    assert all((y.mean.dtype, y.var.dtype) == (dtype, torch.float32) for y in results)
    assert_near(results, expected, 0.03)
    (results[0].mean.sum() + results[0].var.sum()).backward()
    assert all(p.grad.isfinite().all() for p in layer.parameters())


@torch.no_grad()
def test_nan_stays_in_its_sequence(device):
    x = torch.randn(3, 4, 5, device=device)
    x[1, 2, 0] = torch.nan
    out, _ = vp.nn.LSTM(5, 6, device=device, **NOISE).eval()(x)
    assert out.var.isnan().any(2).nonzero().tolist() == [[1, 2], [2, 2]]
