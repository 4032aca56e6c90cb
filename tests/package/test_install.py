"""setup.py with Clang, and an nvcc that is old, fails or cannot link. Sources are stand-ins."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the stand-in is a shell script")
NVCC = """#!/bin/sh
case "$1" in
  --list-gpu-arch) echo compute_75 compute_80 compute_86; exit;;
  --dryrun) echo "#$ LIBRARIES=$LINK" >&2; exit;;
esac
echo "$@" > nvcc-arguments
for last; do :; done
$COMPILE -c csrc/bindings.cpp -o "$last"
"""
COMPILER = """#!/bin/sh
echo "$@" >> flags
exec g++ $IS_CLANG "$@"
"""


def build(folder, **environment):
    shutil.copy(Path(__file__).parents[2] / "setup.py", folder)
    for name in ("csrc/bindings.cpp", "csrc/cpu/entry_points.cpp", "vpkernels/__init__.py"):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).touch()
    (folder / "libcudart_static.a").write_text("!<arch>\n", "ascii")
    (folder / "nvcc").write_text(NVCC, "ascii")
    (folder / "nvcc").chmod(0o755)
    defaults = {
        "COMPILE": "c++",
        "LINK": f"-L{folder}",
        "VPKERNELS_CUDA": "",
        "TORCH_CUDA_ARCH_LIST": "",
    }
    path = f"{folder}{os.pathsep}{os.environ['PATH']}"
    return subprocess.run(
        [sys.executable, "setup.py", "-q", "build_ext", "--inplace"],
        cwd=folder,
        env={**os.environ, "PATH": path, **defaults, **environment},
        capture_output=True,
        text=True,
    )


@pytest.mark.parametrize("wanted", ["7.0;8.0", "8.0;9.0;", "Ampere", ""])
def test_architectures_that_nvcc_lacks_are_left_out(tmp_path, wanted):
    assert build(tmp_path, TORCH_CUDA_ARCH_LIST=wanted, VPKERNELS_CUDA="1").returncode == 0
    flags = (tmp_path / "nvcc-arguments").read_text("ascii")
    assert "sm_80" in flags and "_70" not in flags and "_90" not in flags


@pytest.mark.parametrize(
    "trouble", [{"COMPILE": "false"}, {"LINK": "-lmissing"}, {"TORCH_CUDA_ARCH_LIST": "3.5"}]
)
def test_trouble_stops_only_an_install_that_demands_cuda(tmp_path, trouble):
    demanded = build(tmp_path, VPKERNELS_CUDA="1", **trouble)
    assert demanded.returncode and "CUDA cannot be built" in demanded.stderr
    result = build(tmp_path, **trouble)
    assert result.returncode == 0 and "without the CUDA kernels" in result.stderr
    assert list(tmp_path.glob("vpkernels/_native*.so"))


@pytest.mark.parametrize("is_clang", [False, True])
def test_a_compiler_gets_only_flags_that_it_knows(tmp_path, is_clang):
    """Clang stops at GCC's flags for the scheduler, and its OpenMP would be a second pool."""
    (compiler := tmp_path / "compiler").write_text(COMPILER, "ascii")
    compiler.chmod(0o755)
    names = {"CC": str(compiler), "CXX": str(compiler), "IS_CLANG": "-D__clang__" * is_clang}
    assert build(tmp_path, VPKERNELS_CUDA="0", **names).returncode == 0
    flags = (tmp_path / "flags").read_text("ascii")
    assert ("-Wno-maybe-uninitialized" in flags) != is_clang and "-fopenmp" not in flags
    assert not (is_clang and "-fsched" in flags) and list(tmp_path.glob("vpkernels/_native*.so"))
