"""Everything that needs a GPU, offline and within eight minutes: build, test, sanitize and time.

It needs torch, Triton, nvcc, setuptools, pybind11 and pytest. Results go to one JSON file, to which
each stage adds as it ends, so stages can also be run one at a time.
"""

import argparse
import json
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import tables
import torch

ROOT = Path(__file__).resolve().parent.parent
PYTEST = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider"]
SMALL_CASES = "random_shapes or shapes_and_layouts or step_and_its"
LIMITS = {"build": 75, "test": 170, "sanitize": 85, "time": 145}  # seconds


def commands(stage, timings):
    """The commands of a stage, which run side by side."""
    if stage == "build":
        return [[sys.executable, "setup.py", "-q", "build_ext", "--inplace"]]
    if stage == "test":
        files = sorted((ROOT / "tests" / "kernels").glob("test_*.py"))
        return [
            [*PYTEST, str(file), f"--backend={name}"]
            for name in ("triton", "cuda")
            for file in files
        ]
    if stage == "sanitize":
        sanitizer = ["compute-sanitizer", "--error-exitcode=1", "--tool=memcheck"]
        cases = [*PYTEST, "tests/kernels", "-k", SMALL_CASES]
        return [[*sanitizer, *cases, f"--backend={name}"] for name in ("triton", "cuda")]
    return [[sys.executable, __file__, "--time-into", str(timings)]]


def run_stage(stage, timings):
    # Without torch's allocator each tensor is its own allocation, so its bounds are checked.
    exact = {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"} if stage == "sanitize" else {}
    environment = {**os.environ, "PYTHONPATH": str(ROOT), **exact}

    def run(command):
        limited = ["timeout", "--kill-after=1", str(LIMITS[stage]), *command]
        done = subprocess.run(limited, cwd=ROOT, env=environment, capture_output=True, text=True)
        return {
            "command": command,
            "status": done.returncode,
            "log": (done.stdout + done.stderr)[-6000:],
        }

    start, jobs = time.monotonic(), commands(stage, timings)
    with ThreadPoolExecutor(len(jobs)) as pool:
        runs = list(pool.map(run, jobs))
    return {"seconds": round(time.monotonic() - start), "runs": runs}


def time_into(path):
    """Saves after every case, so the time limit loses only the rest. torch.compile is left out."""
    import measure
    from cases import CASES

    results = []
    with torch.no_grad():
        for name, case in CASES.items():
            calls = {n: call for n, call in case.build().items() if not n.startswith("compiled")}
            measure.check_equal(calls)
            race = measure.Race(calls)
            for _ in range(9):
                race.lap()
            results.append(
                {
                    "name": name,
                    "gpu": torch.cuda.get_device_name(),
                    **measure.results(race, case.target),
                }
            )
            path.write_text(json.dumps(results), "utf-8")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--stage", action="append", choices=list(LIMITS), help="default: all")
    parser.add_argument("--out", type=Path, default=Path("results/gpu.json"))
    parser.add_argument("--time-into", type=Path, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.time_into:
        return time_into(args.time_into)
    stages, timings = args.stage or list(LIMITS), args.out.resolve().with_suffix(".partial")
    # Skipped or interpreted tests must never be recorded as a pass on a GPU.
    os.environ.pop("TRITON_INTERPRET", None)
    if set(stages) != {"build"} and not torch.cuda.is_available():
        raise SystemExit("torch sees no GPU; only --stage build runs without one")
    args.out.parent.mkdir(parents=True, exist_ok=True)
    results = json.loads(args.out.read_text("utf-8")) if args.out.exists() else {}
    for stage in stages:
        results[stage] = run_stage(stage, timings)
        if timings.exists():
            results[stage]["timings"] = json.loads(timings.read_text("utf-8"))
            timings.unlink()
        args.out.write_text(json.dumps(results, indent=1), "utf-8")

    failures = {stage: [run for run in results[stage]["runs"] if run["status"]] for stage in stages}
    for run in (run for runs in failures.values() for run in runs):
        print(f"{' '.join(run['command'])}: status {run['status']}\n{run['log'][-600:]}\n")
    if "timings" in results.get("time", {}):
        print(tables.speed(results["time"]["timings"]), end="\n\n")
    for stage in stages:
        print(f"{stage:9} {'FAILED' if failures[stage] else 'ok':7} {results[stage]['seconds']} s")
    sys.exit(any(failures.values()))


if __name__ == "__main__":
    main()
