"""The `vpkernels` command."""

import argparse
import importlib.util
from pathlib import Path

import torch

from ._ops import dispatch
from ._survey import describe_machine, survey


def print_info() -> None:
    for name, value in describe_machine(torch.device("cpu")).items():
        print(f"{name}: {value}")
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


def _new_file(text: str) -> Path:
    path = Path(text)
    if not path.parent.is_dir():
        raise argparse.ArgumentTypeError(f"there is no folder {path.parent}")
    if path.is_dir():
        raise argparse.ArgumentTypeError(f"{path} is a folder")
    return path


def _present_device(name: str) -> str:
    try:
        device = torch.device(name)
    except RuntimeError:
        raise argparse.ArgumentTypeError(f"torch knows no device {name!r}") from None
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    count = (
        torch.accelerator.device_count() if accelerator and accelerator.type == device.type else 0
    )
    if device.type != "cpu" and (device.index or 0) >= count:
        raise argparse.ArgumentTypeError(f"torch sees no {name} on this machine")
    return name


def _bench(options: argparse.Namespace) -> None:
    from ._bench.command import run_bench

    accelerator = torch.accelerator.current_accelerator(check_available=True)
    device = torch.device(options.device or accelerator or "cpu")
    if device.type != "cpu" and device.index is not None:
        torch.accelerator.set_device_index(device.index)  # the one that the timers wait for
    if faults := run_bench(str(device), options.quick, options.json):
        raise SystemExit("\n".join(faults))


def _demo(options: argparse.Namespace, parser: argparse.ArgumentParser) -> None:
    if missing := [
        name for name in ("sklearn", "matplotlib") if not importlib.util.find_spec(name)
    ]:
        parser.error(
            f"the demo needs {' and '.join(missing)}: install vpkernels with the [demo] extra"
        )
    from ._demo import run_demo

    run_demo(options.figure)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="vpkernels", description="Uncertainty in one pass.")
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser(
        "info",
        help="show versions, backends, why any is missing, and the products and precision in use",
    )
    bench = commands.add_parser(
        "bench", help="check the kernels, and time them beside torch and MC dropout"
    )
    bench.add_argument("--device", type=_present_device, help="default: a GPU if there is one")
    bench.add_argument("--quick", action="store_true", help="small inputs and one lap")
    bench.add_argument("--json", type=_new_file, metavar="FILE", help="write the results there too")
    demo = commands.add_parser(
        "demo", help="train on handwritten digits and compare with MC dropout"
    )
    demo.add_argument(
        "--figure", type=_new_file, default="vpkernels-demo.png", help="file to write"
    )
    options = parser.parse_args(argv)
    if options.command == "info":
        print_info()
    elif options.command == "bench":
        _bench(options)
    else:
        _demo(options, parser)
