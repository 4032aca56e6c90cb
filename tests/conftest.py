import importlib.util
import os
import warnings

import pytest
import torch

import vpkernels as vp
from vpkernels._backends import native
from vpkernels._ops import dispatch

pytest.register_assert_rewrite("truth")


def pytest_addoption(parser):
    parser.addoption("--backend", action="append", help="run tests/kernels on these backends only")
    parser.addoption("--host-build", help="a build of the extension whose CUDA runs on the host")


def pytest_configure(config):
    # For the workers and subprocesses to come: threads that spin would starve each other.
    os.environ.setdefault("OMP_WAIT_POLICY", "passive")
    if path := config.getoption("--host-build"):
        spec = importlib.util.spec_from_file_location("_native", path)
        native.extension = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(native.extension)
        dispatch.SUPPORT["cuda"] = dispatch.SUPPORT["cuda"]._replace(device="cpu")
        dispatch.loaded["cuda"] = CudaOnHost(native.extension.cuda)


class CudaOnHost(native.CudaKernels):
    def call(self, kernel, like, *arguments):
        kernel((0, 0, 0, native._DTYPES[like.dtype]), *arguments)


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
        kernels = native.CpuKernels(native.extension.instruction_sets[instruction_set])
        monkeypatch.setitem(dispatch.loaded, "cpu", kernels)
    if "compile" not in request.node.name:
        for owner, allocator in ((torch.Tensor, "new_empty"), (torch, "empty_like")):
            monkeypatch.setattr(owner, allocator, filled_with_nan(getattr(owner, allocator)))
    with vp.backend(name), warnings.catch_warnings():
        warnings.filterwarnings("ignore", category=RuntimeWarning, module="triton")  # its numpy
        yield "cpu" if name == "reference" else dispatch.SUPPORT[name].device


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)
    torch.compiler.reset()
