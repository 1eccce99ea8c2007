"""A label has a meaning only from the vocabulary, the model's classes or the user."""

import functools
import json
import re
import shlex
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import yaml

from fundus.cli.commands import CONF
from fundus.cli.compose import compose
from fundus.cli.overrides import expand
from fundus.cohort.label_validation import require_defined_labels
from fundus.cohort.labels.label import Label
from fundus.cohort.labels.roles import VOCABULARY
from fundus.cohort.sources.class_directories import COPY_REASON
from fundus.cohort.sources.table_source import TableSource
from fundus.cohort.targets import TargetEncoder
from fundus.cohort.task import MulticlassTask, MultilabelTask
from fundus.core.errors import UserError
from fundus.core.files import compute_fingerprint
from fundus.imaging.phantom.lesions import LESION_PAINTERS
from fundus.inference.bundle import Bundle
from fundus.stats.aggregation import aggregate_by_level, aggregate_detectors
from fundus.stats.metrics.readers import parse_reader_answers
from fundus.stats.predictions import Predictions
from fundus.workflows.steps.cohort_preparation import build_reader_label_map
from tests.helpers import capture_cli_error, get_table_overrides, run_cli

NAN = float("nan")
BINARY = MultilabelTask(classes=("abnormal",))
DETECTORS = MultilabelTask(classes=("dr", "amd"))
MULTICLASS, MULTILABEL = MulticlassTask(), MultilabelTask()
STORED_BUNDLE = Path(__file__).with_name("formats") / "1/run/bundle"
GRADE_RULE = "datamodule.rules={referable: grade >= 2}"


def write_table(tmp_path, **columns):
    rows = pd.DataFrame(columns)
    rows.insert(0, "image", [f"{index:03}.png" for index in rows.index])
    rows.assign(patient=[f"p{index:03}" for index in rows.index]).to_csv(tmp_path / "labels.csv", index=False)
    return get_table_overrides(tmp_path / "labels.csv")


@functools.cache
def get_table_defaults():
    return compose("train", get_table_overrides("labels.csv")).datamodule.model_dump()


def create_datamodule(overrides):
    """The `datamodule` settings. For a table they bypass Hydra's composition, which would dominate the test time."""
    if overrides[0] != "datamodule=table":
        return compose("train", overrides).datamodule
    (parsed,) = expand(overrides[1:], sweep=False)
    settings = {override.key.removeprefix("datamodule."): override.value for override in parsed}
    return TableSource.parse(get_table_defaults() | settings)


def compute_targets(tmp_path, task, overrides, **options):
    """The task with its roles, and each row's target vector, or None for an excluded row."""
    datamodule = create_datamodule(overrides)
    cohort = datamodule.read()
    require_defined_labels(cohort, task, datamodule, tmp_path / "out", **options)
    targets = TargetEncoder.from_cohort(cohort, task)
    rows = targets.filter_cohort(cohort).table
    vectors = dict(zip(rows.index, targets.build_matrix(rows).tolist(), strict=True))
    return targets.task, [vectors.get(index) for index in range(len(cohort.table) + len(cohort.excluded))]


def capture_template(tmp_path, task, overrides, **options):
    """The printed override, as a shell would pass it, and the file that it names."""
    with pytest.raises(UserError, match="undefined labels") as error:
        compute_targets(tmp_path, task, overrides, **options)
    (override,) = shlex.split(str(error.value).splitlines()[-1])
    return override, Path(override.partition("=")[2])


def list_placeholders(path):
    return dict(re.findall(r'^"(.*)": TODO  # (\d+) image', path.read_text("utf-8"), re.MULTILINE))


def complete_template(path, meanings, encoding="utf-8", newline="\n"):
    text = path.read_text("utf-8")
    for label, meaning in meanings.items():
        text = text.replace(f'"{label}": TODO', f'"{label}": {meaning}')
    path.write_text(text, encoding, newline=newline)


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")])
def test_one_completed_template_defines_every_label(tmp_path, encoding, newline):
    meanings = {"no": "normal", "010": "amd", "#div/0!": "unknown", "coats' disease; dr": "coats (disease)|dr"}
    meanings |= {"正常": "normal", "dr?": "?dr", "too dark": "ungradable"}
    overrides = write_table(tmp_path, label=["normal", "DR|erm", "No", *meanings])
    override, path = capture_template(tmp_path / "it's here", DETECTORS, overrides)
    assert list_placeholders(path) == dict.fromkeys(meanings, "1") | {"no": "2"}
    assert '"erm": "erm"  # 1 image' in path.read_text("utf-8")
    complete_template(path, meanings, encoding, newline)
    *vectors, uncertain, ungradable = compute_targets(tmp_path, DETECTORS, [*overrides, override])[1]
    assert vectors == [[0, 0], [1, 0], [0, 0], [0, 0], [0, 1], None, [1, 0], [0, 0]]
    assert np.array_equal(uncertain, [NAN, 0], equal_nan=True)
    assert ungradable is None


def test_suggestions_have_no_effect_and_an_edited_template_is_not_overwritten(tmp_path):
    overrides = write_table(tmp_path, label=["normal", "cataratc", "wnl"])
    override, path = capture_template(tmp_path, BINARY, overrides)
    assert 'suggestion, by spelling only: "cataract"' in path.read_text()
    assert capture_template(tmp_path, BINARY, [*overrides, override])[1] == path
    complete_template(path, {"wnl": "normal"})
    edited = path.read_bytes()
    assert list_placeholders(capture_template(tmp_path, BINARY, overrides)[1]) == {"cataratc": "1", "wnl": "1"}
    second_path = capture_template(tmp_path, BINARY, [*overrides, override])[1]
    assert list_placeholders(second_path) == {"cataratc": "1"}
    assert '"wnl": "normal"' in second_path.read_text()
    assert path.read_bytes() == edited


@pytest.mark.parametrize(
    ("labels", "task", "override", "expected"),
    [
        (["normal", "x"], BINARY, "datamodule.label_map={x: nromal}", {"x"}),
        (["normal", "dr|?glacoma"], DETECTORS, "datamodule.label_map={}", {"glacoma"}),
        (["normal", "normal|dust"], BINARY, "datamodule.label_map={}", {"dust"}),
        (["normal", "dr", "referable"], DETECTORS, "datamodule.label_map={}", {"referable"}),
        (["f", "m"], MulticlassTask(classes=("f", "m")), "datamodule.label_map={}", {"f", "m"}),
        (["f", "m"], MULTICLASS, "datamodule.label_map={f: f, m: m}", {"f", "m"}),
    ],
)
def test_an_undefined_name_stops_the_command(tmp_path, labels, task, override, expected):
    path = capture_template(tmp_path, task, [*write_table(tmp_path, label=labels), override])[1]
    assert list_placeholders(path).keys() == expected


def test_a_trained_model_stops_at_a_cohort_with_none_of_its_classes(tmp_path):
    task = MultilabelTask(classes=("npdr",), roles={"npdr": "disease"})
    overrides = write_table(tmp_path, label=["normal", "dr"])
    override, path = capture_template(tmp_path, task, overrides, trained=True)
    complete_template(path, {"dr": "npdr"})
    assert compute_targets(tmp_path, task, [*overrides, override], trained=True)[1] == [[0], [1]]


@pytest.mark.parametrize("text", ["a: dr\nA: amd\n", "a: x (disease)\nb: x (healthy)\n", "a: [dr]\n", "a,dr\n"])
def test_an_inconsistent_label_map_is_rejected(tmp_path, text):
    (tmp_path / "map.yaml").write_text(text)
    with pytest.raises(UserError, match=r"two meanings|two roles|expected text|LABEL: MEANING"):
        create_datamodule(["datamodule=table", f"datamodule.label_map={tmp_path / 'map.yaml'}"])


def test_the_built_in_sources_use_only_the_vocabulary():
    names = set(LESION_PAINTERS)
    for path in (CONF / "datamodule").glob("*.yaml"):
        settings = yaml.safe_load(path.read_text("utf-8"))
        names |= Label.parse("|".join([*settings.get("keywords", {}).values(), *settings.get("rules", {})])).names
    assert {"large_cup", "patchy_4"} < names <= VOCABULARY


def test_roles_are_declared_not_inferred_from_names(tmp_path):
    overrides = write_table(tmp_path, label=["non-perfusion", "r0", "normal|lash", "lash", "dr|lash"])
    overrides.append("datamodule.label_map={non-perfusion: (disease), r0: (healthy), lash: artefact (neither)}")
    assert compute_targets(tmp_path, BINARY, overrides)[1] == [[1], [0], [0], None, [1]]
    task = compute_targets(tmp_path, MULTICLASS, overrides)[0]
    assert task.roles == {"artefact": "neither", "non-perfusion": "disease", "r0": "healthy"}
    assert task.diseases == ("non-perfusion",)


def test_a_column_that_is_no_disease_does_not_make_an_image_abnormal(tmp_path):
    overrides = [*write_table(tmp_path, dr=[0, 1, 0], male=[1, 1, 0]), "datamodule.findings=[dr,male]"]
    override, path = capture_template(tmp_path, BINARY, overrides)
    complete_template(path, {"male": "(neither)"})
    assert compute_targets(tmp_path, BINARY, [*overrides, override])[1] == [[0], [1], [0]]


def test_reader_answers_use_the_same_template_and_roles(tmp_path):
    overrides = write_table(tmp_path, label=["normal", "dr", "dr"], reader=["clear", "yes", "npdr"])
    override, path = capture_template(tmp_path, BINARY, overrides, readers=["reader"])
    assert list_placeholders(path).keys() == {"clear", "npdr"}
    complete_template(path, {"clear": "(healthy)", "npdr": "dr"})
    datamodule = create_datamodule([*overrides, override])
    cohort = datamodule.read()
    label_map = build_reader_label_map(cohort, BINARY, datamodule)
    assert parse_reader_answers(cohort.table, "reader", BINARY, label_map).tolist() == [[0], [1], [1]]


def test_only_diseases_count_for_screening():
    roles = {"dr": "disease", "male": "neither", "clear": "healthy"}
    task = MultilabelTask(classes=tuple(roles), roles=roles)
    rows = pd.DataFrame({"image": ["a", "b"], "patient": "1", "split": "test"})
    y = np.array([[0, 1, 1], [1, 0, 0]])
    predictions = Predictions.from_probabilities(rows, task, y * 0.8 + 0.1, y, {})
    assert aggregate_detectors(predictions).decisions.tolist() == [[False], [True]]
    patients = aggregate_by_level(predictions)["patient"]
    assert patients.y.tolist() == [[1, 1, 0]]
    assert patients.task.diseases == ("dr",)


def test_another_programs_classes_need_roles(tmp_path):
    rows = pd.DataFrame({"image": range(40), "patient": range(40), "split": "test", "y_dr": [0, 0, 0, 1] * 10})
    rows.assign(p_dr=rows["y_dr"] * 0.8, p_male=0.9, y_male=1).to_csv(tmp_path / "scores.csv", index=False)
    command = ["report", f"predictions={tmp_path / 'scores.csv'}", "resamples=100", f"out={tmp_path / 'out'}"]
    assert 'roles={"male": "ROLE"}' in capture_cli_error(*command)
    run_cli(*command, "roles={Male: neither}")
    metrics = json.loads((tmp_path / "out/metrics.json").read_text())
    assert metrics["test"]["screening"]["referral_rate"]["value"] == 0.25


@pytest.mark.parametrize(("name", "role"), [("no dr", "healthy"), ("grade 0", "healthy"), ("non-perfusion", "disease")])
def test_a_bundle_without_roles_is_migrated_and_keeps_its_identity(tmp_path, name, role):
    stored = json.loads((STORED_BUNDLE / "bundle.json").read_text().replace('"amd"', json.dumps(name)))
    bundle = Bundle.parse(stored)
    assert bundle.task.roles == {name: role, "dr": "disease"}
    bundle.save(tmp_path)
    assert Bundle.load(tmp_path).identity == compute_fingerprint(
        {key: stored[key] for key in stored if key != "provenance"}
    )
    stored["task"]["roles"] = {name: "neither"}
    assert Bundle.parse(stored).identity != bundle.identity


@pytest.mark.parametrize(
    ("rule", "values", "expected"),
    [
        ("x >= 2", [0, 1, 2, 3, 4, -1, "9.0", 999], {"-1", "9", "999"}),
        ("x >= 2", [0, 1, 2, 8, 255, -2], {"8", "255", "-2"}),
        ("x == 1", [0, 1, 9], {"9"}),
        ("x > 21", [9, 12, 15.5, 30, 99, -1], {"99", "-1"}),
        ("x <= -6", [-12.5, -9, -1, 0, 2, -99], {"-99"}),
        ("x == severe", ["severe", "normal", "sevre", "n/a"], {"sevre", "n/a"}),
        ("x == present", ["present", "absent", "positive", "negative", "normal"], {"positive", "negative"}),
        ("x != absent", ["present", "absent", "negative", "normal"], {"negative", "normal"}),
        ("x == dr", ["dr", "normal", "abnormal", "amd", "absent"], {"abnormal", "amd", "absent"}),
        ("x > 21", [*range(12, 32), 999.9, -99.9], {"999.9", "-99.9"}),
        ("x > 21", [*range(12, 32), 60, 255, 1000, -5], {"255", "1000", "-5"}),
        ("x >= 0.7", [0.2, 0.5, 0.8, 9.9], {"9.9"}),
        ("x >= 43", [10, 20, 35, 43, 53, 85, 90], {"90"}),
        ("x >= 2", [0, 1, 2, 3, 4, 6], {"6"}),
        ("x >= 2", [0, 1, 2, 3, 4, 5], {"5"}),
        ("x >= 2", [0, 1, 2, -1, -2, -7, -8, -9], {"-1", "-2", "-7", "-8", "-9"}),
        ("x <= -6", [*range(-8, 2), -99, 99, -500], {"-99", "99", "-500"}),
        ("x <= -6", range(-13, 1), set()),
        ("x >= 3", range(-9, 6), set()),
        ("x >= 0.3", [-0.1, 0, 0.1, 0.3, 1, 2.3], set()),
        ("x >= 65", range(40, 91), set()),
        ("x >= 2", [1, 2, 3, 4, 5], set()),
        ("x >= 2", range(8), set()),
        ("x >= 2 and x != 9", [0, 2, 9], set()),
        ("x == present", ["present", "absent"], set()),
    ],
)
def test_undefined_codes_stop_the_command(tmp_path, rule, values, expected):
    overrides = [*write_table(tmp_path, x=list(map(str, values))), f"datamodule.rules={{referable: {rule}}}"]
    if expected:
        path = capture_template(tmp_path, MULTILABEL, overrides)[1]
        assert list_placeholders(path).keys() == {f"x == {value}" for value in expected}
    else:
        assert None not in compute_targets(tmp_path, MULTILABEL, overrides)[1]


@pytest.mark.parametrize(
    ("rule", "values", "meaning"),
    [
        ("x >= 2", ["0", "9"], "normal"),
        ("x != absent", ["absent", "negative"], "normal"),
        ("x == severe", ["severe", "sevre"], "sever"),
    ],
)
def test_invalid_code_definition_error_names_the_map_entry(tmp_path, rule, values, meaning):
    overrides = [*write_table(tmp_path, x=values), f"datamodule.rules={{dr: {rule}}}"]
    overrides.append(f"datamodule.label_map={{x == {values[1]}: {meaning}}}")
    with pytest.raises(UserError, match=f"label_map maps 'x == {values[1]}' to '{meaning}'"):
        compute_targets(tmp_path, MULTILABEL, overrides)


def test_word_rule_compares_the_mapped_synonyms(tmp_path):
    overrides = write_table(tmp_path, x=["present", "absent", "positive", "negative", "No"])
    overrides.append("datamodule.rules={dr: x == present}")
    override, path = capture_template(tmp_path, MULTILABEL, overrides)
    complete_template(path, {"x == positive": "present", "x == negative": "absent", "x == 0": "normal"})
    assert compute_targets(tmp_path, MULTILABEL, [*overrides, override])[1] == [[1], [0], [1], [0], [0]]


@pytest.mark.parametrize("joined", [False, True])
def test_codes_are_defined_in_the_label_map(tmp_path, joined):
    overrides = [*write_table(tmp_path, grade=[0, 2, -1, 9, 99, 999]), GRADE_RULE]
    if joined:
        (tmp_path / "second.csv").write_text("image,patient,label\nz.png,z,normal\n")
        cohorts = [f"a={tmp_path / 'labels.csv'}", "a.rules.referable=grade >= 2", f"b={tmp_path / 'second.csv'}"]
        overrides = ["datamodule=joined", *(f"datamodule.cohorts.{override}" for override in cohorts)]
    override, path = capture_template(tmp_path, MULTILABEL, overrides)
    meanings = {"-1": "unknown", "9": "9", "99": "ungradable", "999": "0"}
    complete_template(path, {f"grade == {code}": meaning for code, meaning in meanings.items()})
    assert compute_targets(tmp_path, MULTILABEL, [*overrides, override])[1][:6] == [[0], [1], None, [1], None, [0]]


def test_an_image_in_two_class_directories_has_both_findings(tmp_path):
    files = {"amd/a.png": "1", "amd/b.png": "2", "dr/copy of a.png": "1", "dr/c.png": "3", "normal/d.png": "4"}
    for name, content in (files | {"dr/e.png": "5", "normal/e.png": "5"}).items():
        (tmp_path / "images" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "images" / name).write_text(content)
    overrides = ["datamodule=folders", f"datamodule.path={tmp_path / 'images'}"]
    cohort = create_datamodule(overrides).read()
    assert sorted(cohort.table["label"]) == ["amd", "amd|dr", "dr", "normal"]
    assert sorted(cohort.excluded["reason"]) == [COPY_REASON, *["labelled both normal and diseased"] * 2]
    with pytest.raises(UserError, match=re.escape("amd/a.png = dr/copy of a.png")):
        compute_targets(tmp_path, MULTICLASS, overrides)
