"""The converter's parts import each other in one direction only."""

import ast
from pathlib import Path

import vpkernels

PACKAGE = Path(vpkernels.__file__).parent / "_convert"
ORDER = """
    format_1 core copying reference rules noise methods intercept resampling estimator sampler
    classify accuracy trials verdict spot_check tracing weight_var stored rho_table choice storage
    model convert __init__
""".split()  # noqa: SIM905


def imported_parts(file):
    depth = len(file.relative_to(PACKAGE).parts)
    for node in ast.walk(ast.parse(file.read_text("utf-8"))):
        if isinstance(node, ast.ImportFrom) and node.level == depth:
            yield from [node.module.split(".")[0]] if node.module else [a.name for a in node.names]


def test_each_part_imports_only_those_before_it():
    for file in PACKAGE.rglob("*.py"):
        part = file.relative_to(PACKAGE).parts[0].removesuffix(".py")
        assert set(imported_parts(file)) <= set(ORDER[: ORDER.index(part)]), file


def test_the_reference_imports_only_the_copy():
    assert set(imported_parts(PACKAGE / "reference.py")) == {"copying"}


def test_every_class_says_what_it_is_for():
    for file in [*PACKAGE.rglob("*.py"), *PACKAGE.with_name("_evaluate").glob("*.py")]:
        for node in ast.walk(ast.parse(file.read_text("utf-8"))):
            assert not isinstance(node, ast.ClassDef) or ast.get_docstring(node), node.name
