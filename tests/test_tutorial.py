"""The commands of docs/tutorial.md, run on phantoms in the layout that the page describes."""

import re
import shlex
import shutil
from pathlib import Path

import pandas as pd
import pytest

from fundus.cli.main import main

PAGE = (Path(__file__).parents[1] / "docs/tutorial.md").read_text("utf-8")
SMALL_RUN_OVERRIDES = ["experiment=smoke", "trainer=cpu", "figures=false", "gallery=1"]


def extract_code_blocks(language):
    return re.findall(rf"```{language}\n(.*?)```", PAGE, re.DOTALL)


def extract_commands():
    """Return the arguments of each `fundus` command, with the page's shell array expanded."""
    assignment, *commands = extract_code_blocks("sh")
    overrides = re.fullmatch(r"DATA=\((.*)\)\n", assignment, re.DOTALL)[1]
    return [shlex.split(command.replace('"${DATA[@]}"', overrides))[1:] for command in commands]


def write_hospital_export(label_table_path):
    shutil.copytree(label_table_path.parent, "export", ignore=shutil.ignore_patterns("*.csv"))
    table = pd.read_csv(label_table_path, dtype=str)
    finding_labels = table["label"].where(table["label"].isin(["dr", "amd", "glaucoma"]), "other").str.upper()
    table["label"] = finding_labels.mask(table["label"] == "normal", "No abnormality")
    headers = {"patient": "Patient ID", "image": "File", "eye": "Eye", "age": "Age", "label": "Diagnosis"}
    table[list(headers)].rename(columns=headers).to_excel("grades.xlsx", index=False)
    return table


def test_tutorial_produces_a_report_and_a_screening(sheet, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    table = write_hospital_export(sheet)
    check_command, train_command, predict_command = extract_commands()

    main(check_command)
    label_map_path = Path("runs/check/label_map.yaml")
    (definition,) = extract_code_blocks("yaml")
    undefined_entry = definition.partition(":")[0] + ": TODO"
    assert undefined_entry in label_map_path.read_text("utf-8")
    label_map_path.write_text(label_map_path.read_text("utf-8").replace(undefined_entry, definition.strip()), "utf-8")

    main([*train_command, *SMALL_RUN_OVERRIDES])
    test_rows = pd.read_csv("runs/first/predictions.csv", index_col="image").query("split == 'test'")
    expected_targets = table.set_index("image").loc[test_rows.index, "label"] != "No abnormality"
    assert test_rows["y_abnormal"].tolist() == expected_targets.tolist()

    expected_probabilities = test_rows["p_abnormal"].head(4).sort_index()
    Path("new_photographs").mkdir()
    for name in expected_probabilities.index:
        shutil.copy(Path("export", name), "new_photographs")
    main(predict_command)
    screening = pd.read_csv("runs/screen/predictions.csv")
    assert screening["p_abnormal"].tolist() == pytest.approx(expected_probabilities.tolist(), abs=1e-3)
    assert set(screening["decision"]) <= {"abnormal", "normal", "withheld"}
    assert [path for path in re.findall(r"`(runs/[\w./]+)`", PAGE) if not Path(path).exists()] == []
