"""The `vpkernels` command."""

import argparse
import importlib.metadata
import importlib.util
import platform
from pathlib import Path

import torch

from . import __version__
from ._ops import dispatch
from ._survey import survey


def print_info() -> None:
    has_triton = importlib.util.find_spec("triton") is not None
    triton = importlib.import_module("triton").__version__ if has_triton else "not installed"
    print(f"vpkernels {__version__}, Python {platform.python_version()}")
    print(f"torch {torch.__version__} ({torch.get_num_threads()} threads), Triton {triton}")
    for name in ("reference", *dispatch.DEVICES):
        reason = dispatch.why_unusable(name)
        state = f"missing: {reason}" if reason else "available"
        if name == "cpu" and not reason:
            state += f" ({dispatch.instruction_set()})"
        if name in ("triton", "cuda"):
            state += "; its kernels have not yet been tested on a real GPU"
        print(f"{name:10} {state}")
    for device in ("cpu", *(f"cuda:{i}" for i in range(torch.cuda.device_count()))):
        print(f"\nRoutes on {device}")
        for work, route in survey(torch.device(device)).items():
            print(f"  {work:44} {route}")
    print("\nThe route 'vendor' is torch's matrix product, and the others are our own kernels.")


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="vpkernels", description="Uncertainty in one pass.")
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser(
        "info",
        help="show versions, backends, why any is missing, and the products and precision in use",
    )
    demo = commands.add_parser(
        "demo", help="train on handwritten digits and compare with MC dropout"
    )
    demo.add_argument(
        "--figure", type=Path, default=Path("vpkernels-demo.png"), help="file to write"
    )
    options = parser.parse_args(argv)
    if options.command == "info":
        print_info()
        return
    if missing := [
        name for name in ("sklearn", "matplotlib") if not importlib.util.find_spec(name)
    ]:
        parser.error(
            f"the demo needs {' and '.join(missing)}: install vpkernels with the [demo] extra"
        )
    if not options.figure.parent.is_dir():
        parser.error(f"--figure: there is no folder {options.figure.parent}")
    from ._demo import run_demo

    run_demo(options.figure)
