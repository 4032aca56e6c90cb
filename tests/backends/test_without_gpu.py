"""The GPU kernels, as far as a machine without a GPU can check them."""

import os
import re
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pybind11
import pytest
import torch
from stub_driver import StubDriver

import vpkernels as vp
from vpkernels import functional as vf
from vpkernels._backends import native
from vpkernels._ops import dispatch
from vpkernels.functional._channels import Step, Terms

ROOT = Path(__file__).parents[2]
pytestmark = pytest.mark.host_only
needs_nvcc = pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")


def run(*command, **environment):
    result = subprocess.run(
        command, cwd=ROOT, env={**os.environ, **environment}, capture_output=True, text=True
    )
    assert result.returncode == 0, (result.stdout + result.stderr)[-8000:]
    return result.stdout + result.stderr


def run_kernel_suite(*options, **environment):
    output = run(
        sys.executable, "-m", "pytest", "-q", "tests/backends/kernels", *options, **environment
    )
    assert int(re.search(r"(\d+) passed", output)[1]) > 100


def test_the_product_on_a_simulated_accelerator():
    output = run(
        sys.executable, "-m", "pytest", "-q", "tests/convert/test_devices.py", "--device=sim"
    )
    assert "skipped" not in output


LONG_WHEN_INTERPRETED = (
    "packed or no_finite_input or opcheck or test_half_precision or long_rows or test_an_lstm"
)


def test_triton_kernels_in_the_interpreter():
    pytest.importorskip("triton")
    selection = f"not ({LONG_WHEN_INTERPRETED})"
    run_kernel_suite("--backend=triton", "-k", selection, TRITON_INTERPRET="1")


@pytest.mark.slow
def test_the_long_cases_by_tritons_interpreter():
    pytest.importorskip("triton")
    options = "-q", "tests/backends/kernels", "--backend=triton", "-k", LONG_WHEN_INTERPRETED
    assert " passed" in run(sys.executable, "-m", "pytest", *options, TRITON_INTERPRET="1")


@pytest.mark.skipif(sys.platform != "linux" or not shutil.which("g++"), reason="needs GCC on Linux")
@pytest.mark.parametrize("backend", ["cuda", pytest.param("cpu", marks=pytest.mark.slow)])
def test_kernels_on_the_host_under_sanitizers(backend, tmp_path):
    """The CPU kernels are built with sixteen lanes, to test AVX-512's logic on any processor."""
    sources = {"cpu": "csrc/cpu/entry_points.cpp", "cuda": "csrc/cuda/launch.cu"}
    library, objects = tmp_path / "_native.so", [tmp_path / f"{name}.o" for name in sources]
    checks = "-fsanitize=address,alignment,bounds", "-fno-sanitize-recover=all"
    macros = "VP_KERNELS=portable_kernels VP_WITH_CUDA VP_MAX_BLOCKS=3"
    compiler = (
        *("g++", "-std=c++17", "-fPIC", "-fopenmp", "-DVP_LIBGOMP", "-Wno-psabi"),
        *[f"-D{macro}" for macro in macros.split()],
        f"-DVP_LANES={16 if backend == 'cpu' else 4}",
        f'-DVP_CUDA_RUNTIME="{ROOT / "tests/backends/cuda_host/runtime.h"}"',
        *(f"-I{pybind11.get_include()}", f"-I{sysconfig.get_path('include')}"),
    )
    for (name, source), target in zip(sources.items(), objects, strict=True):
        options = ("-O1", *checks) if name == backend else ()  # the other is only linked
        run(*compiler, *options, "-c", "-x", "c++", source, "-o", target)
    run(*compiler, *checks, "-shared", "csrc/bindings.cpp", *objects, "-o", library)
    runtimes = [run("g++", f"-print-file-name={n}").strip() for n in ("libasan.so", "libstdc++.so")]
    run_kernel_suite(
        *(f"--backend={backend}", f"--host-build={library}", "-k", "not compile", "-s"),
        LD_PRELOAD=" ".join(runtimes),
        ASAN_OPTIONS="detect_leaks=0",
    )


@needs_nvcc
def test_cuda_kernels_compile_without_spills(tmp_path):
    """The install has usually compiled them already."""
    tool, binary = pytest.importorskip("triton").knobs.nvidia.cuobjdump.path, tmp_path / "kernels"
    if native.extension.cuda is None or "TORCH_CUDA_ARCH_LIST" in os.environ:
        targets = [f"-gencode=arch=compute_{number},code=sm_{number}" for number in (80, 90)]
        run("nvcc", "-std=c++17", "-O3", *targets, "-fatbin", "csrc/cuda/launch.cu", "-o", binary)
    log = run(tool, "-res-usage", binary if binary.exists() else native.extension.__file__)
    usage = re.findall(r"STACK:(\d+) .*LOCAL:(\d+)", log)
    assert "sm_80" in log and "sm_90" in log and len(usage) >= 2 * 66
    assert set(usage) == {("0", "0")}


@pytest.fixture
def compiled_for(monkeypatch):
    """Lets Triton's own binder take each launch, and compile it for an architecture, in place of
    running it. Gives the kernels by their hash."""
    triton = pytest.importorskip("triton")
    from vpkernels._backends.triton.launch import TritonBackend

    kernels = {}

    class Compiling(TritonBackend):
        def solve(self, problem):
            for name, route in self.routes(problem).items():
                if name != "stepwise":
                    route(problem)

        def launch(self, kernel, programs, device, arguments, **how):
            compiled = kernel.warmup(*arguments, grid=(programs,), **how)
            kernels[compiled.hash] = compiled

    def start(architecture):
        monkeypatch.setattr(triton.runtime.driver, "_active", StubDriver(architecture))
        monkeypatch.setitem(dispatch.loaded, "cpu", Compiling())
        return kernels

    return start


def use_every_kernel(dtype, width=256, is_exhaustive=False):
    weight, var = torch.ones(4 * width, width, dtype=dtype), torch.ones(4 * width, width)
    one, few, many = (vp.Moments(weight[:n], var[:n]) for n in (1, 3, 64))
    vf.linear(one, weight, rho=0.1)
    vf.linear(few, weight, weight[:, 0], rho=0.1, activation="tanh", weight_var=var)
    vf.gru_cell(few, None, weight[: 3 * width], weight[: 3 * width], rho=0.1)
    vf.linear(many, weight, rho=0.1)
    vf.lstm_cell(many, (many, many), weight, weight, rho=0.1)
    vf.gelu(few), vf.silu(few)
    Terms(var[0], var[:8], var[:8].T).applied_to(Step(few, -1, few))
    leaves = [t.clone().requires_grad_() for t in (*many, weight, weight[:, 0])]
    x, weight, bias = vp.Moments(*leaves[:2]), *leaves[2:]
    out = vf.linear(x, weight, bias, rho=0.1, dropout=0.1, activation="relu")
    results = [
        out,
        vf.lstm_cell(x, (x, x), weight, weight, bias, bias, rho=0.1)[0],
        vf.max_pool1d(x, 2),
        vf.layer_norm(x, (width,), weight[0], weight[1]),
        vf.softmax(x),
        vf.hardswish(x),
    ]
    if is_exhaustive:
        images = x.reshape(4, 16, width)
        results += [vf.gru_cell(x, x, weight[: 3 * width], weight[: 3 * width], rho=0.1)]
        results += [f(x) for f in (vf.elu, vf.softplus, vf.relu6, vf.hardsigmoid, vf.log_softmax)]
        results += [vf.prelu(x, weight[0]), vf.softmax(images, 1), vf.group_norm(images, 4)]
        results += [vf.layer_norm(x[:, :64], (64,)), vf.log_softmax(x[:, :64])]
    sum(y.var.sum() for y in results).backward()


@pytest.mark.parametrize(
    ("architecture", "dtype", "tf32"),
    [
        pytest.param(80, torch.float16, False, marks=pytest.mark.slow),
        pytest.param(80, torch.float32, True, marks=pytest.mark.slow),
        pytest.param(90, torch.bfloat16, False, marks=pytest.mark.slow),
        pytest.param(90, torch.float32, False, marks=pytest.mark.slow),
        (90, torch.float32, "variances"),
    ],
)
def test_triton_kernels_compile_to_tensor_cores_without_spills(
    architecture, dtype, tf32, compiled_for, monkeypatch, tmp_path
):
    import triton

    monkeypatch.setattr("vpkernels._backends.triton.launch.allows_tf32", lambda: tf32 is True)
    monkeypatch.setattr(native, "has_bfloat16_cores", lambda device: True)
    vp.set_full_precision(tf32 != "variances")
    kernels = compiled_for(architecture)
    use_every_kernel(dtype, is_exhaustive=tf32 != "variances")
    known = set(kernels)
    use_every_kernel(dtype, width=336)
    assert set(kernels) == known, "a new width compiles nothing"
    with_products = {"tiles", "step", "affine_backward"}
    others = "gemv operands finish activation curve norm softmax channels cell_backward"
    others = {*others.split(), "max_pool", "max_pool_backward"}
    assert {kernel.name for kernel in kernels.values()} == with_products | others
    for kernel in kernels.values():
        (tmp_path / "kernel.cubin").write_bytes(kernel.asm["cubin"])
        usage = run(triton.knobs.nvidia.cuobjdump.path, "-res-usage", tmp_path / "kernel.cubin")
        print(kernel.name, re.search(r"REG:\d+", usage)[0], f"SHARED:{kernel.metadata.shared}")
        assert re.search(r"STACK:0 .*LOCAL:0 ", usage), f"{kernel.name}: {usage}"
        wanted = kernel.name in with_products and (dtype != torch.float32 or tf32)
        if tf32 == "variances":  # only the variances of many rows, and never in a backward pass
            rounds = (
                kernel.src.constants.get((kernel.src.fn.arg_names.index("BFLOAT16"),))
                if wanted and kernel.name != "affine_backward"
                else False
            )
            assert bool(re.search(r"mma.*bf16", kernel.asm["ptx"])) == rounds
            continue
        instruction = "wgmma.mma_async" if architecture == 90 else "mma.sync"
        assert (instruction in kernel.asm["ptx"]) == wanted
        if wanted and kernel.name == "step":  # disassembling takes seconds
            assert ("HGMMA" if architecture == 90 else "HMMA") in kernel.asm["sass"]
