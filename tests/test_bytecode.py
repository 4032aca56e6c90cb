"""The reading of bytecode, on the oldest and newest Python that is installed beside this one."""

import subprocess
import sys
from pathlib import Path

import pytest

from vpkernels._convert.noise import bytecode

SCRIPT = """
import runpy, sys
reads = runpy.run_path(sys.argv[1])["reads"]

def only_read(forward):
    (read,) = reads(type("Module", (), {"forward": forward})())
    calls = read.branches and [{name for name in b if name[0] != "<"} for b in read.branches]
    return read, calls

def guarded(self, x):
    if self.enabled and self.training:
        x = self.drop(x)
    return x

def early(self, x):
    if not self.training:
        return self.scale(x)
    return self.drop(x)

def aliased(self, x):
    active = self.training
    for _ in range(2):
        x = self.drop(x) if active else x
    return x

def passed(self, x):
    return dropout(x, 0.5, self.training)

def rate(self, x):
    return dropout(x, self.p if self.training else 0)

assert only_read(guarded)[1] == [{"drop"}, set()] and only_read(guarded)[0].guard == "enabled"
assert only_read(early)[1] == [{"drop"}, {"scale"}]
assert only_read(aliased)[1] == [{"drop"}, set()]
assert only_read(passed)[1] is None and "dropout" in only_read(passed)[0].names
assert "<zero>" in only_read(rate)[0].branches[1]
"""


def pythons():
    folders = Path(sys.base_prefix).parent.glob("3.1[0-9].*/bin/python")  # as pyenv lays them out
    found = sorted([*map(str, folders)])
    return sorted({sys.executable, *found[:1], *found[-1:]})


@pytest.mark.parametrize("python", pythons(), ids=lambda path: Path(path).parent.parent.name)
def test_what_a_flag_guards(python):
    result = subprocess.run(
        [python, "-c", SCRIPT, bytecode.__file__], capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
