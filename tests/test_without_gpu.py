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

ROOT = Path(__file__).parent.parent
needs_nvcc = pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")


def run(*command, **environment):
    result = subprocess.run(
        command, cwd=ROOT, env={**os.environ, **environment}, capture_output=True, text=True
    )
    assert result.returncode == 0, (result.stdout + result.stderr)[-8000:]
    return result.stdout + result.stderr


def run_kernel_suite(*options, **environment):
    output = run(sys.executable, "-m", "pytest", "-q", "tests/kernels", *options, **environment)
    assert int(re.search(r"(\d+) passed", output)[1]) > 100


def test_triton_kernels_in_the_interpreter():
    pytest.importorskip("triton")
    run_kernel_suite("--backend=triton", TRITON_INTERPRET="1")


@pytest.mark.skipif(sys.platform != "linux" or not shutil.which("g++"), reason="needs GCC on Linux")
def test_cuda_and_16_lane_cpu_kernels_on_the_host_under_sanitizers(tmp_path):
    """Sixteen lanes are the AVX-512 build's logic, lowered to what any processor has."""
    library = tmp_path / "_native.so"
    flags = "-std=c++17 -O1 -shared -fPIC -fopenmp -Wno-psabi -fno-sanitize-recover=all"
    macros = "VP_LANES=16 VP_KERNELS=portable_kernels VP_WITH_CUDA VP_MAX_BLOCKS=3"
    run(
        *("g++", *flags.split(), "-fsanitize=address,alignment,bounds", "-o", library),
        *[f"-D{macro}" for macro in macros.split()],
        f'-DVP_CUDA_RUNTIME="{ROOT / "tests/cuda_host/runtime.h"}"',
        *(f"-I{pybind11.get_include()}", f"-I{sysconfig.get_path('include')}"),
        *("csrc/bindings.cpp", "csrc/cpu/kernels.cpp", "-x", "c++", "csrc/cuda/kernels.cu"),
    )
    runtimes = [run("g++", f"-print-file-name={n}").strip() for n in ("libasan.so", "libstdc++.so")]
    run_kernel_suite(
        *("--backend=cuda", "--backend=cpu", f"--host-build={library}", "-k", "not compile", "-s"),
        LD_PRELOAD=" ".join(runtimes),
        ASAN_OPTIONS="detect_leaks=0",
    )


@needs_nvcc
@pytest.mark.parametrize("architecture", [80, 90])
def test_cuda_kernels_compile_without_spills(architecture, tmp_path):
    flags = "-std=c++17", "-O3", f"-arch=sm_{architecture}", "-Xptxas=-v", "-cubin"
    log = run("nvcc", *flags, "csrc/cuda/kernels.cu", "-o", tmp_path / "kernels.cubin")
    usage = re.findall(r"(\d+) bytes stack frame, (\d+) bytes spill stores, (\d+) bytes spill", log)
    assert len(usage) >= 27
    assert set(usage) == {("0", "0", "0")}


@pytest.mark.parametrize("architecture", [80, 90])
@pytest.mark.parametrize(
    ("dtype", "precision"),
    [
        (torch.bfloat16, "highest"),
        (torch.float16, "highest"),
        (torch.float32, "high"),
        (torch.float32, "highest"),
    ],
)
def test_triton_kernels_compile_to_tensor_cores_without_spills(
    architecture, dtype, precision, monkeypatch, tmp_path
):
    triton = pytest.importorskip("triton")
    import vpkernels as vp
    from vpkernels._backends.triton.launch import TritonKernels
    from vpkernels._ops import dispatch

    compiled = []

    class CompileOnly(TritonKernels):
        """Compiles what a launch would, with the alignment that Triton would find."""

        def launch(self, kernel, programs, *arguments, num_warps=4, **options):
            values = {**dict(zip(kernel.arg_names, arguments, strict=False)), **options}
            types = {torch.float32: "*fp32", torch.float16: "*fp16", torch.bfloat16: "*bf16"}
            signature, constants, hints = {}, {}, {}
            for index, parameter in enumerate(kernel.params):
                name, value = parameter.name, values[parameter.name]
                if parameter.is_constexpr or value is None:
                    signature[name], constants[name] = "constexpr", value
                elif isinstance(value, float):
                    signature[name] = "fp32"
                else:
                    signature[name] = "i32" if isinstance(value, int) else types[value.dtype]
                    if not parameter.do_not_specialize:
                        hints[index,] = [["tt.divisibility", 16]]
            source = triton.compiler.ASTSource(kernel, signature, constants, hints)
            target = triton.backends.compiler.GPUTarget("cuda", architecture, 32)
            compiled.append(triton.compile(source, target, {"num_warps": num_warps}))

    monkeypatch.setitem(dispatch.loaded, "triton", CompileOnly())
    monkeypatch.setattr(dispatch._choice, "forced", "triton")
    monkeypatch.setitem(
        dispatch.SUPPORT, "triton", dispatch.SUPPORT["triton"]._replace(device="cpu")
    )
    monkeypatch.setattr(torch, "get_float32_matmul_precision", lambda: precision)
    weight, var = torch.ones(64, 16, dtype=dtype), torch.ones(64, 16)
    small, large = vp.Moments(weight[:8], var[:8]), vp.Moments(weight, var)
    vp.functional.linear(small, weight, weight[:, 0], rho=0.1, activation="tanh", weight_var=var)
    vp.functional.linear(large, weight, weight[:, 0], rho=0.1, dropout=0.1, activation="relu")
    vp.functional.lstm_cell(small, None, weight, weight, rho=0.1)
    vp.functional.sigmoid(vp.Moments(weight.requires_grad_(), var)).var.sum().backward()

    assert [kernel.name for kernel in compiled] == ["affine"] * 3 + ["lstm_step"] + [
        "activation"
    ] * 2
    for kernel in compiled:
        (tmp_path / "kernel.cubin").write_bytes(kernel.asm["cubin"])
        usage = run(triton.knobs.nvidia.cuobjdump.path, "-res-usage", tmp_path / "kernel.cubin")
        assert re.search(r"STACK:0 .*LOCAL:0 ", usage), f"{kernel.name}: {usage}"
        instruction = "wgmma.mma_async" if architecture == 90 else "mma.sync"
        wanted = kernel.name != "activation" and (dtype != torch.float32 or precision == "high")
        assert (instruction in kernel.asm["ptx"]) == wanted
        assert (("HGMMA" if architecture == 90 else "HMMA") in kernel.asm["sass"]) == wanted
