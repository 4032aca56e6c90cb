"""Everything that needs a GPU, offline: build, headline timings, tests, sanitizers, all timings.

It needs torch, Triton, nvcc, setuptools, pybind11 and pytest. One command ends within ten minutes;
run it again until it no longer says "unfinished". The first one prints the headline timings as soon
as it has them. After every job, results/gpu holds gpu.json with the results and logs.zip with the
logs, and --out gets a copy of both. They count until a source file changes. Where the machine is
not kept between commands, fetch those two files and bring them back in results/gpu.
The exit status is 1 after a failure, else 2 if something is unfinished.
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
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import tables
import torch

ROOT = Path(__file__).resolve().parent.parent
STATE = ROOT / "results" / "gpu"
PYTEST = [sys.executable, "-u", "-m", "pytest", "-v", "--tb=short", "-p", "no:cacheprovider"]
STAGES = ("build", "headline", "test", "sanitize", "compile", "time")
TIMED_STAGES = ("headline", "time")
BACKENDS = ("triton", "cuda")
SANITIZED = "test_routes and dtype0 or masks_are_the or max_pool or shapes_and_layouts"
CHECKS_WITHOUT_A_GPU = ("test_without_gpu.py", "test_install.py")
TIMED_OUT = (124, 137)
CASES_PER_JOB = 6  # starting a process takes longer than timing a case
TIMING = r'(?m)^\{"name".*'


class Job(NamedTuple):
    name: str
    command: list[str]
    proof: str  # what the log of a pass holds: tests that were all skipped have shown nothing
    environment: dict[str, str] | None = None
    most_seconds: float = 240  # beyond this it has failed, so that one hang cannot take a command


def kernel_filter(backend):
    """Options that keep the sanitizer from instrumenting torch's and cuBLAS's kernels."""
    if backend == "cuda":
        return ["--kernel-name", "kns=_ZN2vp"]  # mangled names in our namespace
    sources = [f.read_text("utf-8") for f in ROOT.glob("vpkernels/_backends/triton/*.py")]
    names = re.findall(r"@triton\.jit.*\ndef (\w+)", "".join(sources))
    return [option for name in sorted(set(names)) for option in ("--kernel-name", f"kne={name}")]


def jobs_of(stage):
    if stage == "build":
        build = [sys.executable, "setup.py", "build_ext", "--inplace"]
        environment = {"VPKERNELS_CUDA": "1"}
        if torch.cuda.is_available():  # one architecture compiles in a third of the time
            environment["TORCH_CUDA_ARCH_LIST"] = "{}.{}".format(
                *torch.cuda.get_device_capability()
            )
        return [Job("extension", build, r"_native.*\.so", environment)]
    passed, tests = r"\b\d+ passed", ROOT / "tests"
    if stage == "test":
        kernels = [
            Job(f"{file.name}, {name}", [*PYTEST, str(file), f"--backend={name}"], passed)
            for name in BACKENDS
            for file in sorted(tests.glob("backends/kernels/test_*.py"))
        ]
        files = [f for f in sorted(tests.rglob("test_*.py")) if f.parent.name != "kernels"]
        files = [f for f in files if f.name not in CHECKS_WITHOUT_A_GPU]
        return kernels + [Job(f.name, [*PYTEST, str(f), "--device=cuda"], passed) for f in files]
    if stage == "sanitize":
        cases = [*PYTEST, "tests/backends/kernels", "-k", SANITIZED]
        # Without torch's allocator each tensor is its own allocation, so its bounds are checked.
        exact = {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
        sanitizer = ["compute-sanitizer", "--error-exitcode=1"]
        return [
            Job(
                f"{tool}, {name}",
                [*sanitizer, f"--tool={tool}", *kernel_filter(name), *cases, f"--backend={name}"],
                passed,
                exact,
            )
            for tool in ("memcheck", "racecheck")
            for name in BACKENDS
        ]
    sys.path.insert(0, str(ROOT))  # the package need not be installed
    from gpu_cases import CASES, HEADLINES

    timer = [sys.executable, str(ROOT / "bench" / "gpu_cases.py")]
    if stage == "compile":  # side by side, into the caches that the timings will read
        return [Job(name, [*timer, "--compile", name], "compiled") for name in CASES]
    if stage == "time":
        groups = [list(CASES)[i : i + CASES_PER_JOB] for i in range(0, len(CASES), CASES_PER_JOB)]
        return [Job(f"from {names[0]}", [*timer, *names], TIMING) for names in groups]
    # `info` races each kind of kernel, and a route that is passed over warns.
    info = [sys.executable, "-W", "error:vpkernels passes over", "-m", "vpkernels", "info"]
    headlines = Job("timings", [*timer, *HEADLINES], TIMING)
    return [headlines, Job("the race", info, "Routes on cuda", None, 120)]


def fingerprint():
    patterns = "vpkernels/**/*.py", "csrc/**/*.*", "tests/**/*.py", "bench/*.py", "setup.py"
    files = sorted(file for pattern in patterns for file in ROOT.glob(pattern))
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()[:16]


class Session:
    """The results and logs so far, those of earlier commands included."""

    def __init__(self, out, seconds):
        self.out, self.deadline, self.lock = out, time.monotonic() + seconds, threading.Lock()
        self.least_seconds = 0.02 * seconds
        self.results = {"sources": fingerprint(), **{stage: {} for stage in STAGES}}
        self.logs = {}
        for folder in (STATE, out):
            folder.mkdir(parents=True, exist_ok=True)
        for folder in (STATE, out):
            record = folder / "gpu.json"
            saved = json.loads(record.read_text("utf-8")) if record.exists() else {}
            if saved.get("sources") == self.results["sources"]:
                self.results = saved
                with zipfile.ZipFile(folder / "logs.zip") as archive:
                    self.logs = {name: archive.read(name) for name in archive.namelist()}
                break
        self.save()

    def state(self, stage, job):
        return self.results[stage].get(job.name, {}).get("state", "unfinished")

    def save(self):
        for folder in {STATE, self.out}:
            scratch = folder / "partial"
            with zipfile.ZipFile(scratch, "w", zipfile.ZIP_DEFLATED) as archive:
                for name, text in self.logs.items():
                    archive.writestr(name, text)
            scratch.replace(folder / "logs.zip")
            scratch.write_text(json.dumps(self.results, indent=1), "utf-8")
            scratch.replace(folder / "gpu.json")

    def run(self, stage, job):
        seconds = min(self.deadline - time.monotonic(), job.most_seconds)
        if seconds < min(self.least_seconds, job.most_seconds):
            return
        environment = {**os.environ, "PYTHONPATH": str(ROOT), **(job.environment or {})}
        if stage not in TIMED_STAGES:  # these jobs run side by side
            environment["OMP_NUM_THREADS"] = "2"
        environment.pop("TRITON_INTERPRET", None)  # interpreted tests are no pass on a GPU
        command = ["timeout", "--kill-after=2", str(seconds), *job.command]
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        ended = subprocess.run(command, cwd=ROOT, env=environment, **options)
        text, status = ended.stdout.decode("utf-8", "replace"), ended.returncode
        log = f"{stage}/{job.name}.log"
        result = {"state": "failed", "status": status, "log": log, "end": text[-1500:]}
        if status == 0 and re.search(job.proof, text):
            result["state"] = "passed"
        elif status in TIMED_OUT and seconds < job.most_seconds and " FAILED" not in text:
            result["state"] = "unfinished"  # the next command gives it the full time
        if timings := [json.loads(line) for line in re.findall(TIMING, text)]:
            result["timings"] = timings
            print(*tables.every_candidate(timings).splitlines()[2:], sep="\n", flush=True)
        with self.lock:
            self.results[stage][job.name], self.logs[log] = result, ended.stdout
            self.save()

    def run_stage(self, stage, jobs, retry):
        # A new machine needs its own build, whatever results were brought to it.
        is_built = stage != "build" or any(ROOT.glob("vpkernels/_native*.so"))
        wanted = ("unfinished", *["failed"] * retry, *["passed"] * (not is_built))
        pending = [job for job in jobs if self.state(stage, job) in wanted]
        with ThreadPoolExecutor(1 if stage in TIMED_STAGES else os.cpu_count()) as pool:
            list(pool.map(lambda job: self.run(stage, job), pending))

    def report(self, jobs):
        found = []
        for stage, stage_jobs in jobs.items():
            states = [self.state(stage, job) for job in stage_jobs]
            for job in (
                j for j, state in zip(stage_jobs, states, strict=True) if state == "failed"
            ):
                result = self.results[stage][job.name]
                print(f"{stage}, {job.name}: see {result['log']} in logs.zip")
                print(result["end"][-500:], end="\n\n")
            found.append((stage, states))
        timed = [result for stage in TIMED_STAGES for result in self.results[stage].values()]
        if timings := [timing for result in timed for timing in result.get("timings", [])]:
            print(tables.every_candidate(timings), end="\n\n")
        for stage, states in found:
            counts = [f"{states.count(state)} {state}" for state in sorted(set(states))]
            print(f"{stage:9} {', '.join(counts)}")
        every = {state for _, states in found for state in states}
        return 1 if "failed" in every else 2 if "unfinished" in every else 0


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--stage", action="append", choices=STAGES, help="default: all")
    parser.add_argument(
        "--out", type=Path, default=STATE, help="a folder for a copy of the results"
    )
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
