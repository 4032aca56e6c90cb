"""Builds vpkernels._native: the CPU kernels per instruction set, and CUDA if nvcc is there."""

import copy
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
from setuptools.errors import CompileError

CUDA = os.environ.get("VPKERNELS_CUDA")  # "1" demands the CUDA kernels, "0" leaves them out
IS_THREADED = sys.platform == "linux"  # csrc/cpu/team.h says why
COMMON = ["-std=c++17", "-O3", "-g0", "-fvisibility=hidden"]
MATHS = [
    "-fno-math-errno",
    "-fno-trapping-math",
    "-fno-wrapv",
    "-Wno-psabi",
    "-Wno-uninitialized",
]
GCC_ONLY = ["-Wno-maybe-uninitialized"]
INSTRUCTION_SETS = {"portable": ["-DVP_LANES=4"]}
if platform.machine() == "x86_64":
    AVX2 = ["-mavx2", "-mfma", "-ffp-contract=fast"]
    INSTRUCTION_SETS["avx2"] = ["-DVP_LANES=8", *AVX2]
    INSTRUCTION_SETS["avx512"] = ["-DVP_LANES=16", *AVX2, "-mavx512f", "-mavx512dq", "-mavx512vl"]
    INSTRUCTION_SETS["avx512_bfloat16"] = [*INSTRUCTION_SETS["avx512"], "-DVP_BFLOAT16_INSTRUCTION"]
    # Interleaves independent dependency chains, which GCC does not do on x86 by default.
    GCC_ONLY += ["-fschedule-insns", "-fsched-pressure"]
NAMED_ARCHITECTURES = {
    "Turing": "7.5+PTX",
    "Ampere": "8.0 8.6+PTX",
    "Ada": "8.9+PTX",
    "Hopper": "9.0+PTX",
    "Blackwell": "10.0 12.0+PTX",
}


def warn(message):
    print(f"warning: vpkernels: {message}", file=sys.stderr)


def cuda_architectures():
    """Those of TORCH_CUDA_ARCH_LIST that this nvcc has: images set it for torch, not for us."""
    known = subprocess.run(["nvcc", "--list-gpu-arch"], capture_output=True, text=True, check=True)
    wanted = os.environ.get("TORCH_CUDA_ARCH_LIST") or "8.0 9.0+PTX"
    flags = []
    for name in re.findall(r"[^;,\s]+", wanted):
        for entry in NAMED_ARCHITECTURES.get(name, name).split():
            match = re.fullmatch(r"(\d+)\.(\d)([a-z]?)(\+PTX)?", entry)
            if not match or f"compute_{match[1]}{match[2]}" not in known.stdout.split():
                warn(f"nvcc cannot build for {entry!r} of TORCH_CUDA_ARCH_LIST, so it is left out")
                continue
            number = "".join(match.group(1, 2, 3))
            flags.append(f"-gencode=arch=compute_{number},code=sm_{number}")
            if match[4]:
                flags.append(f"-gencode=arch=compute_{number},code=compute_{number}")
    if not flags:
        raise ValueError(f"nvcc can build for none of {wanted!r}")
    return list(dict.fromkeys(flags))


def cuda_library_flags():
    """Asks nvcc, because the one on PATH may be a wrapper that lives outside its toolkit."""
    plan = subprocess.run(["nvcc", "--dryrun", "-c", "x.cu"], capture_output=True, text=True)
    folders = re.search(r"^#\$ LIBRARIES=(.*)$", plan.stderr, re.MULTILINE)
    return [*shlex.split(folders[1] if folders else ""), "-lcudart_static", "-ldl", "-lrt"]


class BuildKernels(build_ext):
    def is_gcc(self):
        """Asks the compiler, since `cc` and `gcc` may each be Clang."""
        command = [*self.compiler.compiler_so_cxx, "-x", "c++", "-dM", "-E", "-"]
        try:
            macros = subprocess.run(command, input="", capture_output=True, text=True).stdout
        except OSError as error:  # as a failed compilation, after which the reference still runs
            raise CompileError(error) from error
        return "__GNUC__" in macros and "__clang__" not in macros

    def compile_cpu(self, name):
        flags = [*COMMON, *MATHS, *INSTRUCTION_SETS[name], f"-DVP_KERNELS={name}_kernels"]
        flags += GCC_ONLY if self.is_gcc() else []
        flags += ["-DVP_LIBGOMP"] if IS_THREADED else []
        folder = str(Path(self.build_temp, name))
        return self.compiler.compile(["csrc/cpu/entry_points.cpp"], folder, extra_postargs=flags)[0]

    def with_cuda(self, extension):
        target = str(Path(self.build_temp, "cuda.o"))
        flags = ["-std=c++17", "-O3", "-Xcompiler=-fPIC", "--threads=0", *cuda_architectures()]
        subprocess.run(["nvcc", *flags, "-c", "csrc/cuda/launch.cu", "-o", target], check=True)
        extension = copy.deepcopy(extension)
        extension.extra_objects.append(target)
        extension.define_macros.append(("VP_WITH_CUDA", None))
        extension.extra_link_args += cuda_library_flags()
        return extension

    def build_extension(self, extension):
        Path(self.build_temp).mkdir(parents=True, exist_ok=True)
        with ThreadPoolExecutor() as pool:
            extension.extra_objects = list(pool.map(self.compile_cpu, INSTRUCTION_SETS))
        self.force = True  # whether nvcc is there can change while the sources do not
        if CUDA == "1" or (CUDA != "0" and shutil.which("nvcc")):
            try:
                return super().build_extension(self.with_cuda(extension))
            except Exception as error:
                if CUDA == "1":
                    raise SystemExit(
                        f"VPKERNELS_CUDA=1, but CUDA cannot be built: {error}"
                    ) from None
                warn(f"building without the CUDA kernels, which VPKERNELS_CUDA=1 demands: {error}")
        super().build_extension(extension)


setup(
    ext_modules=[
        Extension(
            "vpkernels._native",
            ["csrc/bindings.cpp"],
            include_dirs=[pybind11.get_include()],
            define_macros=[("VP_WITH_X86", None)] if "avx2" in INSTRUCTION_SETS else [],
            extra_compile_args=COMMON,
            extra_link_args=["-lgomp"] if IS_THREADED else [],
            language="c++",
            optional=CUDA != "1",  # without a C++ compiler the package runs on the reference
        )
    ],
    cmdclass={"build_ext": BuildKernels},
)
