import json
import shutil

import cv2
import numpy as np
import pandas as pd
import pytest

from fundus.audit import duplicate_search
from fundus.audit.shortcuts import estimate_shortcuts
from fundus.cli.compose import compose
from tests.helpers import (
    QUICK,
    capture_cli_error,
    get_table_overrides,
    read_text_table,
    record_directory_state,
    run_cli,
    write_edited_table,
)
from tests.planning import audit_plan


def simulate_retake(image):
    """Rotate, translate, relight and add noise to `image`, within the same field of view."""
    image_size, field_mask = image.shape[1], image.any(axis=2, keepdims=True)
    affine_matrix = cv2.getRotationMatrix2D((image_size / 2, image_size / 2), 4, 1.03) + np.array(
        [[0, 0, 3], [0, 0, -2]]
    )
    moved = (
        cv2.warpAffine(image, affine_matrix, image.shape[1::-1], flags=cv2.INTER_CUBIC)
        * np.linspace(0.8, 1, image_size)[:, None]
    )
    return ((moved + np.random.default_rng(0).normal(0, 1.5, image.shape)).clip(0, 255) * field_mask).astype(np.uint8)


COPY_TRANSFORMS = {
    "resized.png": lambda image: cv2.resize(image, None, fx=2, fy=2, interpolation=cv2.INTER_CUBIC),
    "compressed.jpg": lambda image: image,
    "mirrored.png": lambda image: image[:, ::-1],
    "recoloured.png": lambda image: (image * (1.1, 0.85, 0.95) + (9, 0, 3)).clip(0, 255).astype(np.uint8),
    "again.png": simulate_retake,
}


@pytest.fixture(scope="module")
def faulty_table(sheet, tmp_path_factory):
    """A synthetic label table with every type of fault, and the original of each injected copy."""
    directory = shutil.copytree(sheet.parent, tmp_path_factory.mktemp("faulty") / "export")
    rows = read_text_table(sheet)[["image", "patient", "label"]]
    originals = dict(zip(COPY_TRANSFORMS, rows["image"][rows["label"] == "normal"][::6], strict=False))
    for name, transform in COPY_TRANSFORMS.items():
        cv2.imwrite(
            directory / name, transform(cv2.imread(directory / originals[name])), [cv2.IMWRITE_JPEG_QUALITY, 60]
        )
        rows.loc[len(rows)] = [name, name[:4], "dr" if name == "mirrored.png" else "normal"]
    cv2.imwrite(directory / "black.png", np.zeros((64, 64, 3), np.uint8))
    (directory / "cut.png").write_bytes((directory / rows["image"][0]).read_bytes()[:900])
    shutil.copy(directory / "again.png", directory / "stray.png")
    for name in ("black.png", "cut.png", "<b>gone.png"):
        rows.loc[len(rows)] = [name, "p99999", "dr"]
    rows.loc[139, "label"] = "normal|dr"
    rows.to_csv(directory / "sheet.csv", index=False)
    return directory / "sheet.csv", originals


def read_duplicate_kinds(path):
    return {frozenset([a, b]): kind for a, b, kind, _ in read_text_table(path).to_numpy()}


def test_check_reports_exactly_the_injected_faults(faulty_table, tmp_path):
    (sheet, originals), output_directory = faulty_table, tmp_path / "check"
    (tmp_path / "second").mkdir()
    shutil.copy(sheet.with_name("again.png"), tmp_path / "second" / "x.png")
    run_cli(
        "check",
        *get_table_overrides(sheet),
        f"against={tmp_path / 'second'}",
        f"out={output_directory}",
        "resamples=100",
    )
    duplicate_kinds = read_duplicate_kinds(output_directory / "duplicates.csv")
    assert duplicate_kinds.keys() == set(map(frozenset, originals.items()))
    assert duplicate_kinds[frozenset(["again.png", originals["again.png"]])] == "same_eye"
    assert duplicate_kinds[frozenset(["mirrored.png", originals["mirrored.png"]])] == "same_photograph"
    assert set(read_text_table(output_directory / "overlap.csv")["image_a"]) == {"again.png", originals["again.png"]}
    assert read_text_table(output_directory / "unlisted.csv")["file"].item().endswith("stray.png")
    counts = dict(read_text_table(output_directory / "tables" / "findings.csv").to_numpy())
    for check in ("Rows with no file", "Files with no row", "Unreadable files", "Failed or doubtful crops"):
        assert counts[check] == "1"
    assert (counts["Contradictory labels"], counts["Shortcuts"]) == ("2", "0")
    assert len(read_text_table(output_directory / "cohort.csv")) + len(
        read_text_table(output_directory / "excluded.csv")
    ) == len(read_text_table(sheet))
    page = (output_directory / "report.html").read_text()
    assert page.count("data:image/jpeg") > 24
    assert "&lt;b&gt;gone" in page


def test_check_reports_errors_that_would_stop_training(sheet, tmp_path):
    def add_faults(rows):
        return rows.assign(split=["test"] + ["train"] * 139, label=rows["label"].replace("normal", "No DR"))

    run_cli("check", *write_edited_table(sheet, tmp_path, add_faults), f"out={tmp_path / 'out'}", "resamples=100")
    page = (tmp_path / "out" / "report.html").read_text()
    assert "Patients on more than one side" in page
    assert "datamodule.label_map=" in page


def test_check_reports_cross_split_duplicate_and_reruns_after_correction(sheet, tmp_path):
    rows, output_directory = (
        read_text_table(sheet)[["image", "patient", "label"]][:24].assign(split="train"),
        tmp_path / "out",
    )
    original = rows[rows["label"] == "normal"].iloc[0]
    rows.loc[len(rows)] = [str(shutil.copy(sheet.with_name(original["image"]), tmp_path)), "copy", "dr", "test"]
    run_cli("check", *write_edited_table(sheet, tmp_path, lambda _: rows), f"out={output_directory}", "resamples=100")
    page = (output_directory / "report.html").read_text()
    assert original["image"] in set(read_text_table(output_directory / "excluded.csv")["image"])
    assert "Pairs that the table puts in two splits: 1. Pairs of which one image would be excluded: 1." in page
    assert "used in test" in page
    assert "both images would be used" not in page

    corrected_overrides = [
        *write_edited_table(sheet, tmp_path, lambda _: rows.assign(split="train")),
        "datamodule.max_lost=0.5",
    ]
    run_cli("check", *corrected_overrides, f"out={output_directory}", "resamples=100")
    assert "Pairs of which both images would be used in one split: 1." in (output_directory / "report.html").read_text()
    assert (output_directory / "superseded/1/report.html").read_text() == page
    before = record_directory_state(output_directory)
    run_cli("check", *corrected_overrides, f"out={output_directory}", "resamples=100")
    assert record_directory_state(output_directory) == before


def test_audit_searches_once_and_keeps_linked_patients_in_one_split(faulty_table, tmp_path, monkeypatch):
    sheet, originals = faulty_table
    search_calls, original_search = [], duplicate_search.find_duplicate_pairs
    monkeypatch.setattr(
        duplicate_search,
        "find_duplicate_pairs",
        lambda *arguments: search_calls.append(1) or original_search(*arguments),
    )
    no_patient_overrides = write_edited_table(sheet, tmp_path, lambda rows: rows.drop(columns="patient"))
    for seed in range(6):
        overrides = [*QUICK, *no_patient_overrides, "datamodule.patient_pattern=null", f"datamodule.split_seed={seed}"]
        config = compose("train", [*overrides, "datamodule.test_fraction=0.5"])
        cohort = audit_plan(config).cohort
        rows = cohort.table.set_index("image")[["split", "patient"]]
        assert rows.loc[list(originals)].to_numpy().tolist() == rows.loc[list(originals.values())].to_numpy().tolist()
    assert len(search_calls) == 1
    assert "Patients are unknown" in cohort.notes[0]


def test_predefined_test_split_is_kept_and_evaluate_excludes_training_patients(faulty_table, tmp_path):
    (sheet, originals), run = faulty_table, tmp_path / "run"
    rows = read_text_table(sheet)
    is_test = rows["image"].isin(COPY_TRANSFORMS) | rows["patient"].between("p00060", "p00068")
    split_overrides = write_edited_table(
        sheet, tmp_path, lambda rows: rows.assign(split=np.where(is_test, "test", "train"))
    )
    run_cli("train", *QUICK, *split_overrides, "trainer.max_epochs=1", f"out={run}")
    used_rows, excluded_rows = read_text_table(run / "cohort.csv"), read_text_table(run / "excluded.csv")
    assert set(used_rows["image"][used_rows["split"] == "test"]) == set(rows["image"][is_test])
    is_linked = rows["patient"].isin(rows["patient"][rows["image"].isin(originals.values())])
    assert set(excluded_rows["image"][excluded_rows["reason"].str.contains("shares an eye")]) == set(
        rows["image"][is_linked]
    )
    assert len(read_text_table(run / "duplicates.csv")) == len(COPY_TRANSFORMS)

    training_row = used_rows[used_rows["split"] != "test"].query("label == 'normal'").iloc[0]
    cv2.imwrite(tmp_path / "later.png", simulate_retake(cv2.imread(sheet.with_name(training_row["image"]))))
    test_rows = used_rows[used_rows["split"] == "test"].drop(columns="split")
    retake_rows = {"image": [tmp_path / "later.png", sheet.with_name("again.png")], "patient": "x", "label": "normal"}
    table_overrides = write_edited_table(
        sheet, tmp_path, lambda _: pd.concat([test_rows[test_rows["image"] != "again.png"], pd.DataFrame(retake_rows)])
    )
    copied_bundle = shutil.copytree(run / "bundle", tmp_path / "moved")
    evaluate_overrides = [*table_overrides, "figures=false", "gallery=0", "resamples=100"]
    for name, bundle_overrides in [
        ("beside", [f"bundle={run}/bundle"]),
        ("named", [f"bundle={copied_bundle}", f"run={run}"]),
    ]:
        run_cli("evaluate", *bundle_overrides, *evaluate_overrides, f"out={tmp_path / name}")
        assert set(read_text_table(tmp_path / name / "predictions.csv")["patient"]) == set(test_rows["patient"]) - {
            "agai"
        }
        assert read_text_table(tmp_path / name / "excluded.csv")["reason"].str.contains("trained or tuned").sum() == 2
    run_cli("evaluate", f"bundle={copied_bundle}", *evaluate_overrides, "new_cohort=true", f"out={tmp_path / 'alone'}")
    page_body = (tmp_path / "alone" / "report.html").read_text().split("</h1>")[1]
    assert page_body.split(">", 1)[1].startswith("Overlap not checked")
    assert "not the directory" in capture_cli_error(
        "evaluate", f"bundle={copied_bundle}", f"run={tmp_path}", *evaluate_overrides, "out=x"
    )


def test_evaluate_applies_bundle_rules_and_rejects_unknown_findings(sheet, tmp_path):
    def add_grades(rows):
        return rows.assign(grade=np.arange(len(rows)) % 4).drop(columns="label")

    run, rule = tmp_path / "run", "datamodule.rules={referable: grade >= 2}"
    grade_overrides = write_edited_table(sheet, tmp_path, add_grades)
    run_cli("train", *QUICK, *grade_overrides, rule, "model=multilabel", "trainer.max_epochs=1", f"out={run}")
    assert json.loads((run / "bundle" / "bundle.json").read_text())["provenance"]["rules"] == {
        "referable": "grade >= 2"
    }
    run_cli(
        "evaluate", f"bundle={run}/bundle", *grade_overrides, "figures=false", "gallery=0", f"out={tmp_path / 'again'}"
    )
    predictions = read_text_table(tmp_path / "again" / "predictions.csv").merge(
        read_text_table(tmp_path / "edited.csv"), on="image"
    )
    assert list(predictions["y_referable"].astype(float)) == list(predictions["grade"].astype(int) >= 2)
    misspelled_overrides = write_edited_table(
        sheet, tmp_path, lambda rows: rows.assign(label=["normal", "Referrable"] * 70)
    )
    message = capture_cli_error("evaluate", f"bundle={run}/bundle", *misspelled_overrides, f"out={tmp_path / 'no'}")
    assert "'referrable' (70)" in message


def test_shortcut_auroc_separates_predictive_trait_from_noise():
    rng = np.random.default_rng(0)
    y = np.repeat(rng.random(600) < 0.4, 2)
    persons = pd.Series(np.repeat(np.arange(600), 2).astype(str))
    camera = np.where(np.repeat(rng.random(600) < 0.8, 2) == y, "a", "b")  # 80% accuracy
    confounders = {
        "camera": pd.DataFrame({"camera": camera}),
        "unique per patient": pd.DataFrame({"width": np.repeat(rng.permutation(600), 2)}),
        "constant": pd.DataFrame({"format": ["JPEG"] * 1200}),
    }
    camera_shortcut, noise = estimate_shortcuts(confounders, {"dr": y.astype(float)}, persons, 300)
    assert camera_shortcut.is_strong
    assert camera_shortcut.auroc["low"] < 0.8 < camera_shortcut.auroc["high"]
    assert noise.auroc["low"] < 0.5 < noise.auroc["high"]
