"""Run the benchmarks and rewrite the tables and the figure of docs/performance.md."""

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
    parser.add_argument(
        "--fashion", type=Path, required=True, help="folder of Fashion-MNIST's idx files"
    )
    parser.add_argument("--out", type=Path, default=Path("results"))
    args = parser.parse_args()
    args.out.mkdir(parents=True, exist_ok=True)
    methods = BENCH / "experiments" / "methods.py"
    subprocess.run([sys.executable, methods, "--data", args.fashion, "--out", args.out], check=True)
    (DOCS / "figures" / "accuracy-time.png").write_bytes(
        (args.out / "accuracy-time.png").read_bytes()
    )
    for name in ("methods", "equal-accuracy"):
        replace_table(DOCS / "performance.md", name, (args.out / f"{name}.md").read_text("utf-8"))

    sampling = subprocess.run(
        [sys.executable, BENCH / "sampling.py"], check=True, capture_output=True, text=True
    )
    replace_table(DOCS / "performance.md", "sampling", sampling.stdout)

    output = args.out / "speed.json"
    subprocess.run(
        [sys.executable, "-m", "pytest", BENCH, f"--benchmark-json={output}"], check=True
    )
    results = [entry["extra_info"] for entry in json.loads(output.read_text("utf-8"))["benchmarks"]]
    for table in (tables.speed, tables.against_sampling, tables.memory):
        replace_table(DOCS / "performance.md", table.__name__, table(results))


if __name__ == "__main__":
    main()
