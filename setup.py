"""Builds vpkernels._native: the CPU kernels per instruction set, and CUDA if nvcc is there."""

import os
import platform
import re
import shlex
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pybind11
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

OPENMP = ["-fopenmp"] if sys.platform == "linux" else []
COMMON = ["-std=c++17", "-O3", "-g0", "-fvisibility=hidden"]
MATHS = [
    "-fno-math-errno",
    "-fno-trapping-math",
    "-fno-wrapv",
    "-Wno-psabi",
    "-Wno-uninitialized",
    "-Wno-maybe-uninitialized",
]
INSTRUCTION_SETS = {"portable": ["-DVP_LANES=4"]}
if platform.machine() == "x86_64":
    AVX2 = ["-mavx2", "-mfma", "-ffp-contract=fast"]
    INSTRUCTION_SETS["avx2"] = ["-DVP_LANES=8", *AVX2]
    INSTRUCTION_SETS["avx512"] = ["-DVP_LANES=16", *AVX2, "-mavx512f", "-mavx512dq", "-mavx512vl"]
if platform.machine() == "x86_64" and sys.platform == "linux":
    # Interleaves independent dependency chains, which GCC does not do on x86 by default.
    MATHS += ["-fschedule-insns", "-fsched-pressure"]


def cuda_architectures():
    flags = []
    for entry in re.split(r"[;\s]+", os.environ.get("TORCH_CUDA_ARCH_LIST") or "8.0 9.0+PTX"):
        match = re.fullmatch(r"(\d+)\.(\d[a-z]?)(\+PTX)?", entry)
        if not match:
            raise SystemExit(f"TORCH_CUDA_ARCH_LIST: {entry!r} is not of the form 9.0 or 9.0+PTX")
        number = match[1] + match[2]
        flags.append(f"-gencode=arch=compute_{number},code=sm_{number}")
        if match[3]:
            flags.append(f"-gencode=arch=compute_{number},code=compute_{number}")
    return flags


def cuda_library_flags():
    """Asks nvcc, because the one on PATH may be a wrapper that lives outside its toolkit."""
    plan = subprocess.run(["nvcc", "--dryrun", "-c", "x.cu"], capture_output=True, text=True)
    folders = re.search(r"^#\$ LIBRARIES=(.*)$", plan.stderr, re.MULTILINE)
    return [*shlex.split(folders[1] if folders else ""), "-lcudart_static", "-ldl", "-lrt"]


class BuildKernels(build_ext):
    def compile_cpu(self, name):
        flags = [*COMMON, *MATHS, *OPENMP, *INSTRUCTION_SETS[name], f"-DVP_KERNELS={name}_kernels"]
        folder = str(Path(self.build_temp, name))
        return self.compiler.compile(["csrc/cpu/kernels.cpp"], folder, extra_postargs=flags)[0]

    def compile_cuda(self):
        target = str(Path(self.build_temp, "cuda.o"))
        flags = ["-std=c++17", "-O3", "-Xcompiler=-fPIC", "--threads=0", *cuda_architectures()]
        if subprocess.run(["nvcc", *flags, "-c", "csrc/cuda/kernels.cu", "-o", target]).returncode:
            raise SystemExit("nvcc failed; set VPKERNELS_CUDA=0 to build without the CUDA kernels")
        return target

    def build_extension(self, extension):
        Path(self.build_temp).mkdir(parents=True, exist_ok=True)
        with ThreadPoolExecutor() as pool:
            extension.extra_objects = list(pool.map(self.compile_cpu, INSTRUCTION_SETS))
        if shutil.which("nvcc") and os.environ.get("VPKERNELS_CUDA") != "0":
            extension.extra_objects.append(self.compile_cuda())
            extension.define_macros.append(("VP_WITH_CUDA", None))
            extension.extra_link_args += cuda_library_flags()
        self.force = True  # whether nvcc is there can change while the sources do not
        super().build_extension(extension)


setup(
    ext_modules=[
        Extension(
            "vpkernels._native",
            ["csrc/bindings.cpp"],
            include_dirs=[pybind11.get_include()],
            define_macros=[("VP_WITH_X86", None)] if "avx2" in INSTRUCTION_SETS else [],
            extra_compile_args=COMMON,
            extra_link_args=list(OPENMP),
            language="c++",
            optional=True,  # without a C++ compiler the package runs on the reference
        )
    ],
    cmdclass={"build_ext": BuildKernels},
)
