"""The examples of docs/extending.md, run from a directory outside the checkout."""

import re
import runpy
import shlex
import shutil
import sys
from pathlib import Path

import pandas as pd
import pytest
from sklearn.metrics import roc_auc_score

import fundus as package
from fundus.cli import compose as compose_module
from tests.helpers import QUICK, capture_cli_error, read_text_table, run_cli

PAGE = (Path(__file__).parents[1] / "docs/extending.md").read_text("utf-8")
COMMANDS = [shlex.split(block.replace("\\\n", ""))[1:] for block in re.findall(r"```sh\n(.*?)```", PAGE, re.DOTALL)]


@pytest.fixture
def project(sheet, tmp_path, monkeypatch):
    shutil.copytree(sheet.parent, tmp_path, dirs_exist_ok=True)
    shutil.copy(sheet, tmp_path / "labels.csv")
    for name, content in re.findall(r"```\w+\n# (\S+)\n(.*?)```", PAGE, re.DOTALL):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(content)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [entry for entry in sys.path if entry])
    yield tmp_path
    for name in [name for name in sys.modules if name.startswith("my_")]:
        del sys.modules[name]


@pytest.mark.parametrize("command", COMMANDS, ids=lambda command: command[-1].rpartition("/")[2])
def test_example_trains_a_bundle_that_opens_without_its_module(command, project):
    run_cli(*command, *QUICK, *(["backbone.name=resnet10t"] if "--config-dir" in command else []))
    for file in project.glob("my_*.py"):
        file.unlink()
        sys.modules.pop(file.stem, None)
    run_directory = project / command[-1].removeprefix("out=")
    first_row = pd.read_csv(run_directory / "predictions.csv").iloc[0]
    screening = package.load(run_directory / "bundle", "cpu").predict(first_row["image"])
    assert screening.probabilities["abnormal"] == pytest.approx(first_row["p_abnormal"], abs=1e-4)
    report, history = (run_directory / "report.html").read_text(), pd.read_csv(run_directory / "history.csv")
    checks = {
        "loss": lambda: "BrierLoss (scale 4)" in report and history["train/loss"][0] == pytest.approx(1, abs=0.1),
        "callback": lambda: "StopAtAuroc" in report,
        "metric": lambda: history["val/mcc"][history["best"]].item() == history["val/mcc"].max(),
        "backbone": lambda: '"global_pool": "max"' in (run_directory / "bundle/bundle.json").read_text(),
        "datamodule": lambda: read_text_table(run_directory / "cohort.csv")["age"].astype(int).min() >= 40,
    }
    assert checks[run_directory.name]()


def test_bare_trainer_example_exports_the_model_that_it_tested(project, monkeypatch):
    compose = compose_module.compose
    monkeypatch.setattr(
        compose_module, "compose", lambda command, keys: compose(command, [*keys, *QUICK, "calibrate=false"])
    )
    variables = runpy.run_path("my_notebook.py")
    test = pd.read_csv(variables["bundle_directory"].parent / "predictions.csv").query("split == 'test'")
    assert variables["probabilities"][:, 0].tolist() == pytest.approx(test["p_abnormal"].tolist(), abs=1e-5)
    (metrics,) = variables["trainer"].test(variables["module"], variables["datamodule"], verbose=False)
    assert metrics["test/auroc"] == pytest.approx(roc_auc_score(test["y_abnormal"], test["p_abnormal"]), abs=0.01)
    assert "trained by the user" in (project / "runs/notebook/report.html").read_text()


@pytest.mark.parametrize(
    ("change", "message"),
    [("split=['train', 'test'] * 70", "p00000"), ("patient=None", "patient id")],
)
def test_users_table_with_overlapping_or_missing_patients_is_rejected(change, message, project):
    (project / "my_table.py").write_text(
        f"import pandas as pd\nload = lambda: pd.read_csv('labels.csv').assign({change})"
    )
    assert message in capture_cli_error("train", *QUICK, "datamodule._target_=my_table.load", "out=run")
