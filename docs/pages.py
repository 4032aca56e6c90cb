"""A hook of mkdocs that makes two pages: the README as the index, and the API reference."""

import inspect
import re
import textwrap
from pathlib import Path

from mkdocs.structure.files import File

import vpkernels as vp
from vpkernels._accuracy.verdict import Verdict
from vpkernels._conformal.intervals import Interval
from vpkernels._conformal.report import ConformalReport
from vpkernels._conformal.sets import PredictionSet
from vpkernels._convert.choice import Choice
from vpkernels._convert.model import Converted
from vpkernels._convert.storage.rho_table import RhoTable
from vpkernels._fit.report import CalibrationReport, Report
from vpkernels._methods.classification import Classification

RESULTS = {
    "a converted model": Converted,
    "model.covariance": Converted.covariance,
    "model.classify": Converted.classify,
    "model.rho": RhoTable,
    "model.report": Verdict,
    "model.report after vp.auto": Choice,
    "a calibration's report": CalibrationReport,
    "a classification": Classification,
    "classification.log_likelihood": Classification.log_likelihood,
    "a comparison": Report,
    "a conformal interval": Interval,
    "a conformal prediction set": PredictionSet,
    "a conformal predictor's report": ConformalReport,
}


def as_list(section):
    items = re.split(r"\n(?! )", textwrap.dedent(section[2]).strip())
    items = [re.sub(r"^([\w*, ]+): ", r"`\1`: ", " ".join(item.split())) for item in items]
    return f"**{section[1]}**\n\n" + "".join(f"- {item}\n" for item in items)


def entry(name, target):
    text = re.sub(
        r"^(Args|Attributes|Shape):\n((?:    .*\n?)+)", as_list, inspect.getdoc(target), flags=re.M
    )
    text = re.sub(r"(`[^`]*`)|(?<!\*)\*(?!\*)", lambda found: found[1] or r"\*", text)
    if inspect.isclass(target):
        return f"### {name}\n\n{text}\n"
    plain = [p.replace(annotation=p.empty) for p in inspect.signature(target).parameters.values()]
    signature = inspect.Signature([p for p in plain if p.name != "self"])
    return f"### {name}\n\n`{name}{signature}`\n\n{text}\n"


def reference():
    parts = ["# API reference\n"]
    for prefix, module in {
        "vp": vp,
        "vp.scores": vp.scores,
        "vp.nn": vp.nn,
        "vp.functional": vp.functional,
    }.items():
        public = {f"{prefix}.{name}": getattr(module, name) for name in module.__all__}
        parts.append(f"## {prefix}\n\n{inspect.getdoc(module)}\n")
        parts += [entry(name, item) for name, item in public.items() if callable(item)]
        if module is vp:
            parts += ["## What they return\n", *map(entry, RESULTS, RESULTS.values())]
    return "\n".join(parts)


def index():
    """Links to files outside the site become plain text."""
    readme = (Path(__file__).parent.parent / "README.md").read_text("utf-8")
    return re.sub(r"\[([^]]*)\]\((?!docs/|https:)[^)]*\)", r"\1", readme).replace("](docs/", "](")


def on_files(files, config):
    for name, text in {"index.md": index(), "reference.md": reference()}.items():
        files.append(File.generated(config, name, content=text))
    return files
