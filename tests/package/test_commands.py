"""The command line, the experiments and examples in quick mode, and the documentation."""

import functools
import gzip
import inspect
import json
import re
import runpy
import shutil
import subprocess
import sys
import weakref
import zipfile
from pathlib import Path
from unittest import mock

import gpu
import gpu_cases
import matplotlib.pyplot as plt
import numpy as np
import pytest
import torch
from experiments import common

import vpkernels as vp
from vpkernels._bench.timing import Race
from vpkernels._cli import main

ROOT = Path(__file__).parents[2]
PAGES = [
    p
    for p in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    if "```python" in p.read_text("utf-8")
]
pytestmark = pytest.mark.host_only
IMAGE_FILES = """
    fashion-mnist/train-images fashion-mnist/t10k-images mnist/t10k-images kmnist/t10k-images
    emnist/emnist-mnist-test-images kannada/X_kannada_MNIST_test
"""


def test_info_says_why_a_backend_is_missing(capsys):
    main(["info"])
    text = capsys.readouterr().out
    assert re.search(r"cpu +available \((portable|avx2|avx512(_bfloat16)?)\)", text)
    assert re.search(r"cuda +(available|missing: \w+)", text)
    assert re.search(r"linear, 1 × .* fused; variances in float32", text)
    assert re.search(r"linear, 512 × .* (panels|vendor); variances in float32", text)


def test_demo(tmp_path, capsys, monkeypatch):
    for name, value in {"_STEPS": 30, "_REFERENCE_SAMPLES": 100, "_SECONDS": 4.0}.items():
        monkeypatch.setattr(f"vpkernels._demo.{name}", value)
    main(["demo", "--figure", str(tmp_path / "demo.png")])
    text = capsys.readouterr().out
    # The tolerance of 0.15 with a fifth to spare, and the error of 100 samples on top.
    assert "Chose " in text and float(re.search(r"vp.auto +(\S+)", text)[1]) < 0.2
    assert re.search(
        "Backend: " + (".*(cuda|triton)" if torch.cuda.is_available() else "cpu"), text
    )
    assert (tmp_path / "demo.png").stat().st_size > 10000


def test_the_gpu_command_records_nothing_without_a_gpu(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    command = [sys.executable, ROOT / "bench" / "gpu.py", "--stage", "test"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 1 and "sees no GPU" in result.stderr
    assert not list(tmp_path.iterdir())


def test_the_gpu_command_resumes_and_passes_only_what_passed(tmp_path, monkeypatch, capsys):
    def job(name, script, most_seconds=60):
        command = ["sh", "-c", f"echo {name} >> {tmp_path}/runs; {script}"]
        return gpu.Job(name, command, r"\d passed", None, most_seconds)

    jobs = [
        job("good", "sleep 1; echo 1 passed"),
        job("slow", "echo begun; sleep 2; echo 1 passed"),
    ]
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(gpu, "jobs_of", lambda stage: jobs)
    monkeypatch.setattr(gpu, "STATE", tmp_path / "state")
    arguments = ["--stage=time", f"--out={tmp_path}/out"]
    assert gpu.main([*arguments, "--seconds=2.5"]) == 2
    assert zipfile.ZipFile(tmp_path / "out" / "logs.zip").read("time/slow.log") == b"begun\n"
    shutil.rmtree(tmp_path / "out")  # as on a machine that empties it between commands
    assert gpu.main(arguments) == 0
    jobs += [
        job("skips", "echo 3 skipped"),
        job("crash", "echo 1 passed; exit 3"),
        job("hang", "sleep 9", most_seconds=0.5),
        job("after", "echo 1 passed"),
    ]
    assert gpu.main([*arguments, "--seconds=5"]) == 1
    assert "3 failed, 3 passed" in capsys.readouterr().out
    runs = (tmp_path / "runs").read_text("utf-8").split()
    assert runs == ["good", "slow", "slow", "skips", "crash", "hang", "after"]
    assert sorted(file.name for file in (tmp_path / "out").iterdir()) == ["gpu.json", "logs.zip"]
    assert len(zipfile.ZipFile(tmp_path / "out" / "logs.zip").namelist()) == 6


def test_the_gpu_command_times_the_headlines_first_and_sanitizes_only_our_kernels():
    assert gpu.STAGES[:2] == ("build", "headline")
    first = gpu.jobs_of("headline")[0]
    assert set(gpu_cases.HEADLINES) <= set(first.command) and first.most_seconds <= 300
    filters = [job.command for job in gpu.jobs_of("sanitize")]
    assert all("kne=tiles" in command or "kns=_ZN2vp" in command for command in filters)


def test_a_gpu_timing_that_fails_does_not_lose_the_next(monkeypatch, capsys):
    def whole_model():
        return gpu_cases.whole_model(gpu_cases.networks.deep_mlp, 1, 784)

    cases = {"broken": gpu_cases.Case(lambda: 1 / 0), "working": gpu_cases.Case(whole_model)}
    monkeypatch.setattr(gpu_cases, "CASES", cases)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda: "a GPU")
    monkeypatch.setattr(sys, "argv", ["gpu_cases.py", *cases])
    assert re.search(r"(?s)^broken: .*ZeroDivisionError", gpu_cases.main())
    (line,) = re.findall(gpu.TIMING, capsys.readouterr().out)
    assert list(json.loads(line)["seconds"]) == ["forward pass", "ours", "sampling", "done well"]


def test_a_slow_first_call_is_not_a_benchmarks_timing():
    times = iter([30.0, 0.1, 0.1])
    race = Race({"ours": None}, clock=lambda call, repeats: next(times))
    race.lap()
    assert race.medians() == {"ours": 0.1}


def test_a_benchmarks_graph_keeps_its_inputs(monkeypatch):
    monkeypatch.setattr(torch.cuda, "CUDAGraph", mock.MagicMock())
    monkeypatch.setattr(torch.cuda, "graph", mock.MagicMock())
    x = torch.ones(3)
    replay, alive = gpu_cases.graphed(functools.partial(torch.neg, x)), weakref.ref(x)
    del x
    assert alive() is not None and replay().tolist() == [-1] * 3


def test_examples_in_the_documentation_run(tmp_path):
    """In a process of their own, since they register rules."""
    blocks = [
        b for p in PAGES for b in re.findall(r"```python\n(.*?)```", p.read_text("utf-8"), re.S)
    ]
    quick = (
        "from vpkernels import _fit\n_fit.fit_channels._STEPS = _fit.points.fit._MOST_STEPS = 40"
    )
    (tmp_path / "example.py").write_text("\n".join([quick, *blocks]), "utf-8")
    result = subprocess.run(
        [sys.executable, "example.py"], cwd=tmp_path, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr


@pytest.fixture
def run_script(monkeypatch):
    """In this process: starting torch takes longer than most quick runs."""

    def run(script, *arguments):
        monkeypatch.syspath_prepend(script.parent)
        monkeypatch.setattr(sys, "argv", [str(script), "--quick", *map(str, arguments)])
        runpy.run_path(str(script), run_name="__main__")
        plt.close("all")

    return run


@pytest.mark.parametrize("script", sorted(ROOT.glob("examples/[a-z]*.py")), ids=lambda p: p.stem)
@pytest.mark.filterwarnings("ignore:calibrate was cut short", "ignore:.*leave an error of")
@pytest.mark.filterwarnings("ignore:The points method is far")  # after half a second's fit
def test_example_in_quick_mode(script, run_script, tmp_path):
    run_script(script, "--figure", tmp_path / "figure.png")
    assert plt.imread(tmp_path / "figure.png")[..., :3].std() > 0.05


@pytest.mark.parametrize("module", [vp, vp.scores, vp.nn, vp.functional], ids=lambda m: m.__name__)
def test_every_public_name_documents_its_arguments(module):
    for name in module.__all__:
        if callable(target := getattr(module, name)):
            assert target.__doc__, name
            arguments = set(inspect.signature(target).parameters) - {"args", "kwargs"}
            assert arguments <= set(re.findall(r"\w+", target.__doc__)), name


def write_idx(path, values):
    path.parent.mkdir(exist_ok=True)
    header = bytes([0, 0, 8, values.ndim]) + np.array(values.shape, ">u4").tobytes()
    path.write_bytes(gzip.compress(header + values.astype(np.uint8).tobytes()))


@pytest.fixture
def data(tmp_path):
    random, folder = np.random.default_rng(0), tmp_path / "data"
    (folder / "ptb").mkdir(parents=True)
    for name in IMAGE_FILES.split():
        write_idx(folder / f"{name}-idx3-ubyte.gz", random.integers(256, size=(24, 28, 28)))
    for part in ("train", "t10k"):
        write_idx(
            folder / f"fashion-mnist/{part}-labels-idx1-ubyte.gz", random.integers(10, size=24)
        )
    for part in ("train", "valid", "test"):
        np.savetxt(folder / f"ptb/ptb.{part}.txt", random.integers(9, size=(20, 9)), "w%d")
    files = {
        "data": random.normal(size=(30, 3)), "index_features": [0, 1], "index_target": [2],
        "dropout_rates": [0.1], "tau_values": [1.0, 2.0],
        **{f"index_train_{split}": range(25) for split in (0, 1)},
        **{f"index_test_{split}": range(25, 30) for split in (0, 1)},
    }  # fmt: skip
    for name in ("concrete", "energy", "kin8nm", "power", "wine", "yacht"):
        (folder / "uci" / name).mkdir(parents=True)
        for file, values in files.items():
            np.savetxt(folder / "uci" / name / f"{file}.txt", values, "%g")
    return folder


def experiment(name, data):
    return ROOT / "bench" / "experiments" / f"{name}.py", "--data", data, "--out", data.parent


@pytest.mark.parametrize(
    "names",
    [
        *("activation_maps", "regression", "time_series", "cosine", "ood", "ptb", "uci"),
        "channels classes methods real_work whole_models promises serving coverage",
    ],
)
@pytest.mark.filterwarnings("ignore:calibrate was cut short", "ignore:.*leave an error of")
def test_experiments_in_quick_mode(names, data, run_script):
    for name in names.split():
        known = set(data.parent.glob("quick/*.md"))
        run_script(*experiment(name, data))
        tables = "".join(p.read_text("utf-8") for p in set(data.parent.glob("quick/*.md")) - known)
        assert tables.count("\n") >= 3 and not re.search(r"\bnan\b", tables)


@pytest.mark.parametrize(
    ("name", "file", "source"),
    [
        ("ood", "kmnist/t10k-images-idx3-ubyte.gz", "rois-codh"),
        ("uci", "uci/concrete/data.txt", "yaringal"),
        ("ptb", "ptb/ptb.test.txt", "wojzaremba"),
    ],
)
def test_a_damaged_or_missing_file_is_named_with_its_source(name, file, source, data, run_script):
    path = data / file
    path.unlink() if name == "ptb" else path.write_bytes(path.read_bytes()[:200])
    with pytest.raises(SystemExit, match=f"(?s){re.escape(str(path))}.*{source}"):
        run_script(*experiment(name, data))


def test_training_resumes_as_if_it_had_not_stopped(tmp_path):
    def train(file, count):
        torch.manual_seed(0)
        net, x = torch.nn.Linear(2, 2), torch.randn(8, 2)
        optimiser = torch.optim.Adam(net.parameters())
        for _ in common.epochs(tmp_path / file, count, net=net, optimiser=optimiser):
            common.train_epoch(net, optimiser, torch.nn.functional.mse_loss, x, x, 2)
        return net.weight

    halfway, resumed = train("stopped.pt", 2), train("stopped.pt", 4)
    assert torch.equal(resumed, train("whole.pt", 4)) and not torch.equal(resumed, halfway)
    with pytest.raises(SystemExit, match="4 epochs, not 3"):
        train("stopped.pt", 3)
