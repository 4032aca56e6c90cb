import functools
import importlib.util
import os
import sys
import warnings

import pytest
import simulated_device
import torch

import vpkernels as vp
from vpkernels._backends import native
from vpkernels._backends.processor import Maker, Processor
from vpkernels._ops import dispatch

pytest.register_assert_rewrite("truth")
AMD = Processor(Maker.AMD)  # on which every route of our own is taken


def pytest_addoption(parser):
    parser.addoption("--backend", action="append", help="run the kernels' tests on these backends")
    parser.addoption("--device", default="cpu", help="the tests' default device: cpu, cuda or sim")
    parser.addoption("--host-build", help="a build of the extension whose CUDA runs on the host")


def speed_up_the_interpreter():
    """It sets up Triton's language again at each call of a device function: once is enough."""
    from triton.runtime.interpreter import InterpretedFunction

    first_call, called = InterpretedFunction.__call__, set()

    def call(self, *args, **kwargs):
        if self in called:
            return self.rewrite()(*args, **kwargs)
        called.add(self)
        return first_call(self, *args, **kwargs)

    InterpretedFunction.__call__ = call


def pytest_configure(config):
    if os.environ.get("TRITON_INTERPRET") == "1":
        speed_up_the_interpreter()
    if config.getoption("dist", "no") == "load":  # as an option it would switch `pytest bench` off
        config.option.dist = "worksteal"
    # For the workers and subprocesses to come: threads that spin would starve each other.
    os.environ.setdefault("OMP_WAIT_POLICY", "passive")
    if hasattr(config, "workerinput"):  # each worker has one core
        os.environ.setdefault("OMP_NUM_THREADS", "1")
        torch.set_num_threads(1)
    config.addinivalue_line("markers", "host_only: stays on the CPU whatever --device says")
    if config.getoption("--device") == "sim":
        simulated_device.install()
    if config.getoption("--device") != "cpu":  # for the constants of the test modules
        torch.set_default_device(config.getoption("--device"))
        torch.backends.cudnn.allow_tf32 = False  # the tolerances are float32's
    if path := config.getoption("--host-build"):
        spec = importlib.util.spec_from_file_location("_native", path)
        native.extension = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(native.extension)
        dispatch.DEVICES["cuda"] = "cpu"
        dispatch.loaded["cuda"] = CudaOnHost(native.extension.cuda)


class CudaOnHost(native.CudaBackend):
    def launch(self, problem, entry_point=None):
        kernel = getattr(self.kernels, entry_point or native._ENTRY_POINTS[type(problem)])
        kernel(problem, 0, 0, 0, problem.like.dtype)


def pytest_collectstart():
    torch.manual_seed(0)  # for the layers and tensors that a test module builds when it is imported


def pytest_collection_modifyitems(items):
    """The longest first, one for each of two workers, so that neither is left to finish alone."""
    items.sort(key=lambda item: "under_sanitizers" not in item.name)
    for item in [item for item in items if "in_the_interpreter" in item.name]:
        items.remove(item)
        items.insert((len(items) + 2) // 2, item)


def pytest_generate_tests(metafunc):
    if "device" in metafunc.fixturenames:
        targets = []
        for name in metafunc.config.getoption("--backend") or vp.available_backends():
            is_cpu = name == "cpu"
            targets += [f"cpu-{s}" for s in native.extension.instruction_sets] if is_cpu else [name]
        metafunc.parametrize("device", targets, indirect=True)


def filled_with_nan(allocate):
    """So that an element which no kernel wrote shows."""

    def filled(*args, **kwargs):
        result = allocate(*args, **kwargs)
        return result.fill_(torch.nan) if result.is_floating_point() else result

    return filled


@pytest.fixture
def device(request, monkeypatch):
    """Forces one backend, and for `cpu` one instruction set. Gives the device that it runs on."""
    name, _, instruction_set = request.param.partition("-")
    if instruction_set:
        kernels = native.CpuBackend(native.extension.instruction_sets[instruction_set], AMD)
        monkeypatch.setitem(dispatch.loaded, "cpu", kernels)
    request.addfinalizer(functools.partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(2)  # the kernels share out their work
    if "compile" not in request.node.name:
        for owner, allocator in ((torch.Tensor, "new_empty"), (torch, "empty_like")):
            monkeypatch.setattr(owner, allocator, filled_with_nan(getattr(owner, allocator)))
    with vp.backend(name), warnings.catch_warnings():
        warnings.filterwarnings("ignore", category=RuntimeWarning, module="triton")  # its numpy
        yield "cpu" if name == "reference" else dispatch.DEVICES[name]


@pytest.fixture(autouse=True)
def fresh_start(request):
    torch.manual_seed(0)
    vp.set_full_precision(True)  # the tolerances are float32's, except in the tests of bfloat16
    if "torch._dynamo" in sys.modules:
        torch.compiler.reset()
    default = request.config.getoption("--device")
    is_placed = "device" in request.fixturenames or request.node.get_closest_marker("host_only")
    torch.set_default_device(None if is_placed or default == "cpu" else default)
