"""What a GPU would be asked to do: launches, operand dtypes, and where ρ is read from."""

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from truth import Forward, assert_near, convert, random_moments

import vpkernels as vp
from vpkernels import functional as vf
from vpkernels._backends import vendor
from vpkernels._backends.native import CudaBackend
from vpkernels._ops import dispatch, rho
from vpkernels.nn import _stack

pytestmark = pytest.mark.host_only


@pytest.fixture(params=["triton", "cuda"])
def launches(request, monkeypatch):
    """Counts the kernels of a call, ours and torch's, while ours do nothing."""
    names, backend = [], CudaBackend(None)
    if request.param == "triton":
        backend = pytest.importorskip("vpkernels._backends.triton.launch").TritonBackend()
    monkeypatch.setattr(backend, "launch", lambda *_, **__: names.append("ours"))
    monkeypatch.setitem(dispatch.loaded, "cpu", backend)

    def count(call):
        names.clear()
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            call()
        free = "empty", "as_strided", "_local_scalar", "detach", "resolve", "alias", "to", "view"
        for event in profile.events():
            is_torch = event.name.startswith("aten::") and not event.name[6:].startswith(free)
            is_work = not event.cpu_children or event.name in ("aten::cat", "aten::mm")
            names.extend([event.name] * (is_torch and is_work))
        return names

    return count


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("batch", [1, 20, 128])
def test_an_lstm_steps_backward_is_five_launches(launches, batch, dtype):
    cell = vp.nn.LSTMCell(512, 512, rho=0.1, input_dropout=0.1, dtype=dtype).eval()
    x, h, c = (random_moments(batch, 512, dtype=dtype) for _ in range(3))
    leaves = [t.requires_grad_() for t in (*x, *h, *c, *cell.parameters())]
    outputs = [t for y in cell(x, (h, c)) for t in y]
    assert launches(lambda: torch.autograd.grad(outputs, leaves, [*h, *c])) == ["ours"] * 5


@torch.no_grad()
def test_launches_of_the_forward_ops(launches):
    x, weight, images = random_moments(8, 64), torch.ones(192, 64), random_moments(2, 3, 9, 9)
    noise = weight.square()
    vf.max_pool2d(images, 3, 2, 1)
    assert launches(lambda: vf.max_pool2d(images, 3, 2, 1)) == ["ours"]
    assert launches(lambda: vf.linear(x, weight, rho=0.1, weight_var=noise)) == ["ours"]
    gru = launches(lambda: vf.gru_cell(x, x, weight, weight, rho=0.1))
    assert [name for name in gru if name != "aten::fill_"] == ["ours"] * 2  # its c is empty
    large = random_moments(4096, 64)
    found = launches(lambda: vf.linear(large, weight, rho=0.1, activation="relu"))
    assert sorted(found) == ["aten::mm"] * 3 + ["ours"] * 2


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_products_keep_half_operands(dtype):
    seen = []

    class Products(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            if "mm" not in func.__name__:
                return func(*args, **kwargs or {})
            seen.append((args[0].dtype, args[1].dtype, args[2]))
            return args[0].new_empty(len(args[0]), args[1].shape[1], dtype=args[2])

    backend = CudaBackend(None)
    backend.solve = vendor.affine_backward
    mean, var = torch.empty(8, 8, dtype=dtype, device="meta"), torch.empty(8, 8, device="meta")
    with Products():
        backend.affine_backward((mean, var, mean, var), (var, var, var), 0.1, 0.2, [True] * 6)
    assert len(seen) == 8
    assert all(a == b and a.itemsize == 2 and out == torch.float32 for a, b, out in seen)


def test_a_captured_rho_follows_assignment_loading_and_calibration(monkeypatch):
    layer, model = vp.nn.Linear(2, 2, rho=0.25), convert(nn.Linear(2, 2), rho=0.25)
    hosts, like = (layer.rho, model.rho.tensors["weight"]), torch.ones(1)
    monkeypatch.setattr(rho, "is_capturing", lambda like: True)
    with pytest.raises(RuntimeError, match="run the model once"):
        rho.for_graphs(layer.rho, 0.25, like)
    for capturing in (False, True):
        monkeypatch.setattr(rho, "is_capturing", lambda like, capturing=capturing: capturing)
        captured = [rho.for_graphs(host, 0.25, like) for host in hosts]
    layer.rho = model.rho["weight"] = 0.5
    assert [t.item() for t in captured] == [0.5, 0.5]
    layer.load_state_dict(vp.nn.Linear(2, 2, rho=0.75).state_dict())
    model.rho.reset(0.75)
    assert [t.item() for t in captured] == [0.75, 0.75]


def test_a_certain_lstm_is_run_so_that_cudnn_can_differentiate_it(monkeypatch):
    calls = []
    spy = lambda *arguments: calls.append(arguments[5:7]) or torch.lstm(*arguments)  # noqa: E731
    monkeypatch.setitem(_stack.TORCH_KERNELS, _stack.LSTM, spy)
    net = Forward(lambda s, x: s.drop(s.lstm(x)[0]), lstm=nn.LSTM(2, 2), drop=nn.Dropout())
    model = convert(net)
    model(torch.ones(3, 1, 2))
    calls.clear()
    model(torch.ones(3, 1, 2))
    assert calls == [(0.0, True)]


def test_the_adjoints_passes_survive_tf32_convolutions(monkeypatch):
    class RoundsToTf32(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            if func is torch.ops.aten.convolution_backward.default:
                args = ((args[0].view(torch.int32) + 4096 & -8192).view(torch.float32), *args[1:])
            return func(*args, **kwargs or {})

    layers = [m for _ in range(16) for m in (nn.Conv1d(8, 8, 3, padding=1), nn.Tanh())]
    net = nn.Sequential(nn.Dropout(), *layers, nn.Flatten(), nn.Linear(48, 10))
    model, x, passes = convert(net, method="adjoint"), torch.randn(16, 8, 6), []
    expected, grad = model(x), torch.autograd.grad

    def counting(*args, **kwargs):
        if kwargs.get("retain_graph"):
            passes.append(len(args[2]) if kwargs["is_grads_batched"] else 1)
        return grad(*args, **kwargs)

    monkeypatch.setattr(torch.autograd, "grad", counting)
    with RoundsToTf32():
        assert_near(model(x), expected, 0.02)
    assert sum(passes) == 10 + 4 + 2  # one for each output, and log₂(rows) + 2 to find the rows
