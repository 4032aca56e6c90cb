"""Everything that needs a GPU, offline: build, test, sanitize and time.

It needs torch, Triton, nvcc, setuptools, pybind11 and pytest. One command ends within ten minutes;
run it again until it no longer says "unfinished". Each job's result and whole log are kept as it
ends, and count until a source file changes. The exit status is 1 after a failure, else 2 if
something is unfinished.
"""

import argparse
import hashlib
import json
import os
import re
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import tables
import torch

ROOT = Path(__file__).resolve().parent.parent
PYTEST = [sys.executable, "-u", "-m", "pytest", "-v", "--tb=short", "-p", "no:cacheprovider"]
STAGES = ("build", "test", "sanitize", "time")
BACKENDS = ("triton", "cuda")
SANITIZED = "test_routes and dtype0 or masks_are_the or max_pool or shapes_and_layouts"
CHECKS_WITHOUT_A_GPU = ("test_without_gpu.py", "test_install.py")
TIMED_OUT = (124, 137)


class Job(NamedTuple):
    name: str
    command: list[str]
    proof: str  # what the log of a pass holds: tests that were all skipped have shown nothing
    environment: dict[str, str] | None = None


def jobs_of(stage):
    if stage == "build":
        build = [sys.executable, "setup.py", "build_ext", "--inplace"]
        return [Job("extension", build, r"_native.*\.so", {"VPKERNELS_CUDA": "1"})]
    passed, tests = r"\b\d+ passed", ROOT / "tests"
    if stage == "test":
        kernels = [
            Job(f"{file.name}, {name}", [*PYTEST, str(file), f"--backend={name}"], passed)
            for name in BACKENDS
            for file in sorted(tests.glob("kernels/test_*.py"))
        ]
        files = [f for f in sorted(tests.glob("test_*.py")) if f.name not in CHECKS_WITHOUT_A_GPU]
        return kernels + [Job(f.name, [*PYTEST, str(f), "--device=cuda"], passed) for f in files]
    if stage == "sanitize":
        cases = [*PYTEST, "tests/kernels", "-k", SANITIZED]
        # Without torch's allocator each tensor is its own allocation, so its bounds are checked.
        exact = {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
        sanitizer = ["compute-sanitizer", "--error-exitcode=1"]
        return [
            Job(
                f"{tool}, {name}",
                [*sanitizer, f"--tool={tool}", *cases, f"--backend={name}"],
                passed,
                exact,
            )
            for tool in ("memcheck", "racecheck")
            for name in BACKENDS
        ]
    sys.path.insert(0, str(ROOT))  # the package need not be installed
    from gpu_cases import CASES

    timer = [sys.executable, str(ROOT / "bench" / "gpu_cases.py")]
    return [Job(name, [*timer, name], r'(?m)^\{"name"') for name in CASES]


def fingerprint():
    patterns = "vpkernels/**/*.py", "csrc/**/*.*", "tests/**/*.py", "bench/*.py", "setup.py"
    files = sorted(file for pattern in patterns for file in ROOT.glob(pattern))
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()[:16]


class Session:
    def __init__(self, out, seconds):
        self.out, self.seconds, self.deadline = out, seconds, time.monotonic() + seconds
        self.lock, self.logs = threading.Lock(), out.with_suffix("")
        self.logs.mkdir(parents=True, exist_ok=True)
        saved = json.loads(out.read_text("utf-8")) if out.exists() else {}
        self.results = {"sources": fingerprint(), **{stage: {} for stage in STAGES}}
        if saved.get("sources") == self.results["sources"]:
            self.results = saved

    def state(self, stage, job):
        return self.results[stage].get(job.name, {}).get("state", "unfinished")

    def run(self, stage, job):
        left = self.deadline - time.monotonic()
        if left < 0.02 * self.seconds:
            return
        log = self.logs / f"{stage}-{re.sub(r'[^a-zA-Z0-9ρ=²]+', '-', job.name)}.log"
        environment = {**os.environ, "PYTHONPATH": str(ROOT), **(job.environment or {})}
        if stage != "time":  # these jobs run side by side
            environment["OMP_NUM_THREADS"] = "2"
        environment.pop("TRITON_INTERPRET", None)  # interpreted tests are no pass on a GPU
        with log.open("wb") as file:
            command = ["timeout", "--kill-after=2", str(left), *job.command]
            options = {"cwd": ROOT, "env": environment, "stdout": file, "stderr": file}
            status = subprocess.run(command, **options).returncode
        text = log.read_text("utf-8", "replace")
        result = {"state": "failed", "status": status, "log": str(log), "end": text[-1500:]}
        if status == 0 and re.search(job.proof, text):
            result["state"] = "passed"
        elif status in TIMED_OUT and left < 0.9 * self.seconds and " FAILED" not in text:
            result["state"] = "unfinished"  # the next command gives it the full time
        if timing := re.search(r'(?m)^\{"name".*', text):
            result["timing"] = json.loads(timing[0])
        with self.lock:
            self.results[stage][job.name] = result
            scratch = self.out.with_suffix(".tmp")
            scratch.write_text(json.dumps(self.results, indent=1), "utf-8")
            scratch.replace(self.out)

    def run_stage(self, stage, jobs, retry):
        # A new machine needs its own build, whatever results were brought to it.
        is_built = stage != "build" or any(ROOT.glob("vpkernels/_native*.so"))
        wanted = ("unfinished", *["failed"] * retry, *["passed"] * (not is_built))
        pending = [job for job in jobs if self.state(stage, job) in wanted]
        with ThreadPoolExecutor(1 if stage == "time" else os.cpu_count()) as pool:
            list(pool.map(lambda job: self.run(stage, job), pending))

    def report(self, jobs):
        found = []
        for stage, stage_jobs in jobs.items():
            states = [self.state(stage, job) for job in stage_jobs]
            for job in (
                j for j, state in zip(stage_jobs, states, strict=True) if state == "failed"
            ):
                result = self.results[stage][job.name]
                print(f"{stage}, {job.name}: see {result['log']}\n{result['end'][-500:]}\n")
            found.append((stage, states))
        if timings := [r["timing"] for r in self.results["time"].values() if "timing" in r]:
            print(tables.every_candidate(timings), end="\n\n")
        for stage, states in found:
            counts = [f"{states.count(state)} {state}" for state in sorted(set(states))]
            print(f"{stage:9} {', '.join(counts)}")
        every = {state for _, states in found for state in states}
        return 1 if "failed" in every else 2 if "unfinished" in every else 0


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--stage", action="append", choices=STAGES, help="default: all")
    parser.add_argument("--out", type=Path, default=Path("results/gpu.json"))
    parser.add_argument("--seconds", type=float, default=560, help="when to stop")
    parser.add_argument("--retry", action="store_true", help="run failed jobs again")
    args = parser.parse_args(argv)
    stages = [stage for stage in STAGES if stage in (args.stage or STAGES)]
    if stages != ["build"] and not torch.cuda.is_available():
        raise SystemExit("torch sees no GPU; only --stage build runs without one")
    session, jobs = Session(args.out.resolve(), args.seconds), {}
    for stage in stages:
        jobs[stage] = jobs_of(stage)
        session.run_stage(stage, jobs[stage], args.retry)
    return session.report(jobs)


if __name__ == "__main__":
    sys.exit(main())
