"""What each use of torch's private API is taken to do. A torch that differs fails here first."""

import subprocess
import sys

import pytest
import torch
from torch.overrides import BaseTorchFunctionMode, has_torch_function
from torch.utils.checkpoint import checkpoint

from vpkernels import _compat

pytestmark = pytest.mark.host_only


def test_eager_mode_is_told_from_tracers_and_transforms():
    seen = []

    def note(x):
        seen.append((_compat.is_eager(), _compat.is_transformed(), _compat.has_dispatch_mode()))
        return x + 1

    note(torch.ones(1))
    torch.vmap(note)(torch.ones(1))
    with torch._subclasses.FakeTensorMode():
        note(torch.ones(1))
    assert seen == [(True, False, False), (False, True, False), (False, False, True)]
    compiled = torch.compile(lambda x: x + _compat.is_eager(), fullgraph=True, backend="eager")
    assert compiled(torch.zeros(1)).item() == 0
    assert torch.compile(lambda: _compat.uncompiled(_compat.is_eager)(), backend="eager")()


def test_settings():
    with torch.autocast("cpu"):
        assert _compat.is_any_autocast_enabled()
    assert not (_compat.is_any_autocast_enabled() or _compat.has_global_hooks())
    with torch.nn.modules.module.register_module_forward_hook(print):
        assert _compat.has_global_hooks()
    assert not _compat.is_capturing(torch.ones(1))
    if torch.cuda.is_available():
        assert _compat.current_stream(0) == torch.cuda.current_stream(0).cuda_stream


def test_aliases_and_versions():
    x = torch.ones(4)
    assert _compat.base_of(x[1:]) is x is _compat.base_of(x) and _compat.has_storage(x)
    assert _compat.version_of(x.add_(1)) == 1 and not _compat.has_storage(x.to_sparse())
    with torch.inference_mode():
        y = torch.ones(4)
        assert _compat.is_alias(y[1:], y) and not _compat.is_alias(y, x)
        assert _compat.version_of(y) is None


def test_a_storageless_tensor_has_no_address():
    class Hollow(torch.Tensor):
        __torch_dispatch__ = classmethod(lambda *_: NotImplemented)

    hollow = _compat.storageless(Hollow, torch.ones(2, 3))
    assert hollow.shape == (2, 3)
    with pytest.raises(RuntimeError):
        hollow.data_ptr()


def test_modes_are_stepped_under_and_put_back():
    def broken():
        BaseTorchFunctionMode().__enter__()
        torch.set_grad_enabled(False)
        raise ValueError

    with BaseTorchFunctionMode() as mode:
        assert not _compat.beneath_mode(mode, has_torch_function, ((torch.ones(1),),))
    with pytest.raises(ValueError):
        _compat.leaving_modes_clean(broken, lambda: None)
    assert torch.is_grad_enabled() and not has_torch_function((torch.ones(1),))


def test_a_dispatch_mode_sees_what_is_written():
    written, x, statistics = [], torch.ones(2, 1), (torch.zeros(1), torch.ones(1))

    def note(op, args, kwargs):
        written.extend(_compat.written_arguments(op, args, kwargs))
        return op(*args, **kwargs)

    with _compat.OpHook(note):
        torch.nn.functional.batch_norm(x.mul_(2) + 1, *statistics, training=True)
    assert list(map(id, written)) == list(map(id, (x, *statistics)))


def test_autograd_inside_an_op_and_the_frame_of_a_checkpoint():
    @torch.library.custom_op("vpkernels_tests::slope", mutates_args=())
    def slope(x: torch.Tensor) -> torch.Tensor:
        with _compat.autograd_inside_op():
            leaf = x.clone().requires_grad_()
            return torch.autograd.grad(leaf.square().sum(), leaf)[0]

    with torch.inference_mode():
        assert slope(torch.ones(1)).item() == 2
    frames = []
    x = torch.ones(1, requires_grad=True)
    checkpoint(lambda x: frames.append(_compat.checkpoint_frame()) or x * x, x, use_reentrant=False)
    assert callable(frames[0].recompute_fn) and _compat.checkpoint_frame() is None


def test_the_values_beneath_a_transform():
    seen = []

    def note(x):
        with _compat.outside_transforms():
            seen.append(_compat.unwrapped_value(x).tolist())
        return x.sum()

    torch.vmap(torch.func.grad(note), in_dims=1)(torch.arange(6.0).view(2, 3))
    assert seen == [[0, 3]] and _compat.has_values(torch.ones(1))
    with torch._subclasses.FakeTensorMode():
        assert not _compat.has_values(torch.ones(1))
    assert _compat.arguments_of(torch.ops.aten.bernoulli_.float)["p"] == 0.5


def test_scan_is_a_loop():
    def step(state, own, fixed):
        return [state[0] + own[0] * fixed[0]], state[0] + own[0] * fixed[0]

    (last,), steps = _compat.scan(step, [torch.zeros(1)], [torch.ones(3, 1)], [torch.ones(1)])
    assert last.tolist() == [3] and steps.tolist() == [[1], [2], [3]]


def test_questions_about_sizes_and_processors_have_plain_answers():
    assert _compat.is_surely(2 > 1) and not _compat.is_surely(1 > 2)
    assert _compat.multiplies_bfloat16(torch.device("cpu")) in (False, True)
    assert not _compat.multiplies_bfloat16(torch.device("meta"))


@pytest.mark.host_only
def test_a_marked_state_differs_only_until_the_first_draw():
    plain = torch.Generator().manual_seed(7)
    marked = torch.Generator().set_state(_compat.marked_state(plain.get_state()))
    assert marked.initial_seed() == 7
    assert not torch.equal(marked.get_state(), plain.get_state())
    assert torch.equal(torch.randn(1000, generator=marked), torch.randn(1000, generator=plain))
    assert torch.equal(marked.get_state(), plain.get_state())


FIRST_OPS = """
import torch
import torch.nn.functional as F
{before}
import vpkernels as vp

x, weight = vp.Moments(torch.randn(3, 3), torch.rand(3, 3)), torch.randn(3, 3)
for function in (lambda x: x @ weight, lambda x: torch.cat((x, x), 1), lambda x: F.hardswish(x)):
    compiled = torch.compile(function, fullgraph=True, backend="eager")(x)
    torch.testing.assert_close(tuple(compiled), tuple(function(x)))
"""


@pytest.mark.parametrize("before", ["", "import torch._dynamo"])
def test_dynamo_is_mended_before_the_first_op_of_the_first_graph(before):
    subprocess.run([sys.executable, "-c", FIRST_OPS.format(before=before)], check=True)
