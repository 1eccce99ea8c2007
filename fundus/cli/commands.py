"""The commands. Nothing heavy is imported here, so that help and mistakes are answered at once."""

from importlib import import_module
from pathlib import Path
from typing import Any

_PACKAGE = Path(__file__).resolve().parents[1]
CONF = _PACKAGE / "conf" if (_PACKAGE / "conf").is_dir() else _PACKAGE.parent / "conf"  # a wheel, or a checkout
STUDIES = CONF.with_name("experiments")

# What each does, and an example of its arguments.
COMMANDS = {
    "check": (
        "Audit a cohort: lost files, doubtful labels, copies, one eye under two ids, and shortcuts.",
        "datamodule=table datamodule.path=labels.xlsx against=external.csv out=runs/check",
    ),
    "train": (
        "Train a model, tune it on val, score test and write a report.",
        "datamodule=table datamodule.path=labels.csv model=binary out=runs/first",
    ),
    "evaluate": (
        "Score a whole labelled cohort with a trained model, refitting nothing.",
        "bundle=runs/first/bundle datamodule=table datamodule.path=other.csv out=runs/external",
    ),
    "predict": ("Screen a file or a folder.", "bundle=runs/first/bundle images=photographs out=runs/screen"),
    "export": ("Write a model as ONNX, which predict runs without torch.", "bundle=runs/first/bundle out=exported"),
    "serve": (
        "Start the pages for reviewing a model's screening, and for grading.",
        "bundle=runs/first/bundle images=photographs 'graders=[first,second,third]'",
    ),
    "report": (
        "Draw the report for any program's predictions, or compare a folder of runs.",
        "predictions=predictions.csv out=runs/report\n  fundus report runs=runs/sweep out=runs/compared",
    ),
    "explain": (
        "Draw heatmaps and feature maps of photographs, or a t-SNE of a cohort.",
        "bundle=runs/first/bundle images=photographs out=runs/heatmaps",
    ),
    "reproduce": (
        "Run a published study's protocol, and draw its tables and figures. Any key of train goes to every job.",
        "study=uwf table=3 scale=laptop datamodule=table datamodule.path=labels.csv out=runs/uwf",
    ),
    "join": ("Join the runs of a K-fold sweep into one bundle.", "runs=runs/folds out=runs/joined"),
    "cache": ("Show the pixel cache, or empty it.", "clear=true"),
}


def typed_config(command: str, values: dict[str, Any]) -> Any:
    name, plain = f"{command.title()}Config", import_module("fundus.config.base")
    return getattr(plain if hasattr(plain, name) else import_module("fundus.config.commands"), name).parse(values)


def run(command: str, config: Any) -> None:
    package = {"reproduce": "studies", "serve": "app"}.get(command, "workflows")
    getattr(import_module(f"fundus.{package}.{command}"), command)(config)


def choices(group: str) -> list[str]:
    return sorted(file.stem for file in (CONF / group).glob("[!_]*.yaml"))


def studies() -> list[str]:
    return sorted(file.parent.name for file in STUDIES.glob("*/study.yaml"))
