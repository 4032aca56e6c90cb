import pytest
import torch
from truth import assert_near, random_moments

import vpkernels as vp
from vpkernels._ops import dispatch

OPS = torch.ops.vpkernels


def test_opcheck_of_every_compiled_op(device):
    backend = dispatch._choice.forced
    if backend == "reference":
        pytest.skip("the reference is not a custom op")

    def tensor(*shape, grad=True):
        return (0.1 + torch.rand(shape, device=device)).requires_grad_(grad)

    def constants(arguments):
        return [a.detach() if torch.is_tensor(a) else a for a in arguments]

    rho = torch.tensor(0.1, dtype=torch.float64, requires_grad=True)
    x, rule, settings = (
        (tensor(4, 3), tensor(4, 3)),
        (3, 0, 0.4),
        (0, False, 0.1, 0.2, 0, 0.4, backend),
    )
    weights = tensor(8, 3), tensor(8, 2), tensor(8), tensor(8), None
    sequence = *x, *[tensor(2, 2) for _ in range(4)], *weights, rho, rho.detach()
    upstream = constants([tensor(4, 2), tensor(4, 2), *sequence[2:6]])
    planes = [tensor(4, 8) for _ in range(3)]
    checks = [
        (OPS.activation, (*x, *rule, backend)),
        (OPS.activation_backward, constants((*x, *x, *rule, backend))),
        (OPS.linear, (*x, weights[0], weights[2], None, None, rho, 0.2, *rule, True, backend)),
        (
            OPS.affine_backward,
            constants((*x, weights[0], tensor(8, 3), rho, *planes, 0.2, [True] * 7, backend)),
        ),
        (OPS.recurrent, (*sequence, None, *settings)),
        (
            OPS.recurrent_backward,
            (constants(sequence), [True] * 10 + [False] * 3, upstream, None, *settings),
        ),
        (
            OPS.recurrent_backward,
            (constants(sequence), [True] * 10 + [False, True, False], upstream, None, *settings),
        ),
        (OPS.max_pool, (*x, torch.tensor([[0, 1], [2, -1]], device=device), backend)),
        (OPS.curve, (*x, tensor(3), 0, 0.0, 0.0, backend)),
        (OPS.norm, (*x, tensor(3), tensor(3), 4, 1, 3, 1, False, 1e-5, True, False, backend)),
        (OPS.softmax, (*x, 1, False, backend)),
    ]
    for op, arguments in checks:
        assert set(torch.library.opcheck(op.default, tuple(arguments)).values()) == {"SUCCESS"}


def test_compiled_layer_gives_eagers_values_and_gradients(device):
    layer = vp.nn.Linear(6, 4, rho=0.1, dropout=0.2, activation="relu", device=device).eval()
    x = random_moments(3, 6, device=device)

    def run(module):
        out = module(x)
        return *out, *torch.autograd.grad((out.mean + out.var).sum(), list(layer.parameters()))

    assert_near(run(torch.compile(layer, fullgraph=True, backend="aot_eager")), run(layer), 1e-5)
