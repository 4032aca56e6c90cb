"""Time the layers, the kernels and the sampler, and rewrite their tables in docs/performance.md."""

import argparse
import json
import re
import subprocess
import sys
from pathlib import Path

import tables

BENCH = Path(__file__).resolve().parent
DOCS = BENCH.parent / "docs"


def replace_table(page, name, table):
    pattern = re.compile(rf"(<!-- {name} -->\n).*?(<!-- end -->)", re.DOTALL)
    text = pattern.sub(
        lambda match: f"{match[1]}{table.strip()}\n{match[2]}", page.read_text("utf-8")
    )
    page.write_text(text, "utf-8")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("results"))
    parser.add_argument("--kernels-only", action="store_true", help="leave the sampling table")
    args = parser.parse_args()
    args.out.mkdir(parents=True, exist_ok=True)
    for name in ("layers",) if args.kernels_only else ("layers", "sampling"):
        command = [sys.executable, BENCH / f"{name}.py"]
        table = subprocess.run(command, check=True, capture_output=True, text=True).stdout
        replace_table(DOCS / "performance.md", name, table)

    output = args.out / "speed.json"
    subprocess.run(
        [sys.executable, "-m", "pytest", BENCH, f"--benchmark-json={output}"], check=True
    )
    results = [entry["extra_info"] for entry in json.loads(output.read_text("utf-8"))["benchmarks"]]
    for table in (tables.speed, tables.products, tables.memory):
        replace_table(DOCS / "performance.md", table.__name__, table(results))


if __name__ == "__main__":
    main()
