import json
import re

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import roc_auc_score

from fundus.stats.aggregation import aggregate_by_level, aggregate_detectors
from tests.helpers import SMOKE, build_predictions, capture_cli_error, get_table_overrides, read_text_table, run_cli

NAN = float("nan")
VALID_PREDICTIONS_CSV = "image,patient,split,p_dr,y_dr\na,1,test,0.9,1\nb,2,test,0.1,0\n"


def run_report_command(tmp_path, rows, *overrides):
    rows.to_csv(tmp_path / "input.csv", index=False)
    run_cli("report", f"predictions={tmp_path / 'input.csv'}", "resamples=200", *overrides, f"out={tmp_path / 'out'}")
    return json.loads((tmp_path / "out/metrics.json").read_text()), (tmp_path / "out/report.html").read_text()


def make_prediction_table(image_count=200):
    rng = np.random.default_rng(0)
    y = rng.integers(2, size=image_count)
    ids = {
        "image": [f"IMG{i}.jpg" for i in range(image_count)],
        "patient": [f"MRN{i // 2}" for i in range(image_count)],
    }
    return pd.DataFrame(ids | {"split": "test", "p_dr": rng.beta(1 + 2 * y, 3 - 2 * y), "y_dr": y})


def test_run_report_is_complete_self_contained_and_has_no_identifiers(run):
    page = (run / "report.html").read_text()
    headings = " ".join(re.findall("<h2>(.*)</h2>", page))
    assert re.search("Results on test.*Images and patients.*Curves.*Training.*Subgroups.*Methods TRIPOD", headings)
    assert {source[:15] for source in re.findall('(?:src|href)="([^"]*)', page)} == {"data:image/png;", "data:,"}
    assert not re.search(r"phantom_\d|p0\d{4}|/tmp/", re.sub('"data:[^"]*"', "", page))
    assert "test_resnet" in page
    for directory, suffixes, html_tag in [
        ("tables", {".csv", ".md", ".tex"}, "<table>"),
        ("figures", {".pdf", ".png"}, "<figure>"),
    ]:
        files = list((run / directory).iterdir())
        assert {file.suffix for file in files} == suffixes
        assert len(files) == len(suffixes) * page.count(html_tag)
    gallery = (run / "errors.html").read_text()
    assert "patient data" in gallery
    assert re.search(r"phantom_\d", gallery)


def test_report_command_reproduces_run_report_from_predictions(run, tmp_path):
    run_cli("report", f"predictions={run / 'predictions.csv'}", "resamples=200", f"out={tmp_path}")
    assert all((tmp_path / name).read_text() == (run / name).read_text() for name in ("metrics.json", "report.html"))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (VALID_PREDICTIONS_CSV.replace("patient", "who"), "the column patient is missing"),
        (VALID_PREDICTIONS_CSV.replace("p_dr", "p_amd"), "the column p_dr is missing"),
        (VALID_PREDICTIONS_CSV.replace("y_dr", "dr"), "y_<class>"),
        (VALID_PREDICTIONS_CSV.replace("0.1", "1.2"), "row 3: p_dr is '1.2'"),
        (VALID_PREDICTIONS_CSV.replace("0.1", "nan"), "row 3: p_dr is 'nan'"),
        (VALID_PREDICTIONS_CSV.replace("0.1", ""), "row 3: p_dr is ''"),
        (VALID_PREDICTIONS_CSV.replace("b,2", "a,2"), "row 3: image is 'a'"),
        (VALID_PREDICTIONS_CSV.replace("0.1,0", "0.1,2"), "row 3: y_dr is '2'"),
        (VALID_PREDICTIONS_CSV.replace("2,test", "1,val"), "row 3: patient is '1'"),
    ],
)
def test_invalid_predictions_error_names_row_or_column(tmp_path, text, message):
    (tmp_path / "input.csv").write_text(text)
    assert message in capture_cli_error("report", f"predictions={tmp_path / 'input.csv'}", f"out={tmp_path / 'out'}")
    assert not (tmp_path / "out").exists()


def test_class_names_are_escaped_in_html_latex_and_csv(tmp_path):
    rows = make_prediction_table()
    names = ["<b>&_%", "=1+1", r"$\x$", "_x"]
    for name in names:
        rows[f"p_{name}"], rows[f"y_{name}"] = rows["p_dr"], rows["y_dr"]
    _, page = run_report_command(tmp_path, rows, "roles=" + json.dumps(dict.fromkeys(names, "disease")))
    assert "<b>" not in page
    assert "&lt;b&gt;&amp;_%" in page
    assert r"\textless{}b\textgreater{}\&\_\%" in (tmp_path / "out/tables/test_decisions.tex").read_text()
    assert "'=1+1" in read_text_table(tmp_path / "out/tables/test_decisions.csv")["Class"].tolist()
    assert page.index("any detector fires") < page.index("Discrimination")


def test_report_computes_reader_subgroup_and_prevalence_metrics(tmp_path):
    rows = make_prediction_table()
    rows["junior"] = np.where(rows.index < 20, "", np.where(rows["y_dr"] & (rows.index % 2), "DR", "normal"))
    rows["Sex"], rows["age"] = np.where(rows.index < 12, "F", "male"), 40 + rows.index // 2 % 40
    metrics, page = run_report_command(tmp_path, rows, "readers=[junior]", "prevalence=0.05")
    test_metrics = metrics["test"]
    graded_positives = rows[20:].query("y_dr == 1")
    model_sensitivity, reader_sensitivity = (
        (graded_positives["p_dr"] >= 0.5).mean(),
        (graded_positives["junior"] == "DR").mean(),
    )
    comparison = test_metrics["readers"]["junior"]["dr"]["sensitivity"]
    assert (comparison["reader"]["value"], comparison["difference"]["value"]) == pytest.approx(
        (reader_sensitivity, model_sensitivity - reader_sensitivity)
    )
    assert comparison["difference"]["low"] > 0
    assert {name: group["counts"]["small"] for name, group in test_metrics["subgroups"]["sex"].items()} == {
        "female": True,
        "male": False,
    }
    oldest_rows = rows.query("age >= 70")
    assert test_metrics["subgroups"]["age"]["70 and over"]["overall"]["auroc"]["value"] == pytest.approx(
        roc_auc_score(oldest_rows["y_dr"], oldest_rows["p_dr"])
    )
    assert test_metrics["classes"]["dr"]["ppv_at_prevalence"]["value"] < test_metrics["classes"]["dr"]["ppv"]["value"]
    assert "threshold of 0.5" in page
    assert "MRN" not in re.sub('"data:[^"]*"', "", page)


@pytest.mark.parametrize(("option", "message"), [("subgroups=[name]", "identify"), ("readers=[name]", "Row 2")])
def test_invalid_subgroup_or_reader_column_is_rejected(tmp_path, option, message):
    make_prediction_table().assign(name=lambda rows: rows["patient"][:40]).to_csv(tmp_path / "input.csv", index=False)
    assert message in capture_cli_error(
        "report", f"predictions={tmp_path / 'input.csv'}", option, f"out={tmp_path / 'out'}"
    )


def test_eye_and_patient_aggregation_groups_by_visit():
    dates = ["2024-03-15 09:10", "15/03/2024", "2024-03-15", "2025-01-20"]
    image_predictions = build_predictions(
        [0.2, 0.6, 0.1, 0.3], [0, 1, NAN, 0], [1, 1, 1, 1], eye=["L", "left", "OD", "left"], date=dates
    )
    merged = {
        unit: np.c_[unit_predictions.p, unit_predictions.y, unit_predictions.decisions]
        for unit, unit_predictions in aggregate_by_level(image_predictions).items()
    }
    np.testing.assert_equal(merged["eye"], [[0.6, 1, 1], [0.1, NAN, 0], [0.3, 0, 0]])
    np.testing.assert_equal(merged["patient"], [[0.6, 1, 1], [0.3, 0, 0]])


def test_aggregation_separates_visit_codes_and_takes_maximum_grade():
    grades = np.eye(3)
    image_predictions = build_predictions(
        grades[[0, 1, 0]], grades[[2, 0, 1]], [1, 1, 1], "multiclass", True, date=["M0", "M0", "M6"]
    )
    merged = aggregate_by_level(image_predictions)["patient"]
    assert (merged.y.argmax(axis=1).tolist(), merged.decisions.argmax(axis=1).tolist()) == ([2, 1], [1, 0])


@pytest.mark.parametrize("healthy", ["healthy", "grade_0"])
def test_softmax_predictions_accept_labels_for_disease_class_only(tmp_path, healthy):
    rows = make_prediction_table().assign(**{f"p_{healthy}": lambda rows: 1 - rows["p_dr"]})
    test_metrics = run_report_command(tmp_path, rows, f"roles={{{healthy}: healthy}}")[0]["test"]
    assert test_metrics["overall"]["accuracy"]["value"] == pytest.approx(((rows["p_dr"] > 0.5) == rows["y_dr"]).mean())
    healthy_patients = (rows.groupby("patient")["y_dr"].max() == 0).sum()
    assert test_metrics["by"]["patient"]["classes"][healthy]["auroc"]["positives"] == healthy_patients


def test_screening_refers_on_detector_without_labels():
    assert aggregate_detectors(build_predictions([[0.1, 0.9]], [[0, NAN]])).decisions.all()


def test_screening_compares_any_detector_with_any_disease():
    screen = aggregate_detectors(build_predictions([[0.9, 0.1], [0.1, 0.2], [0.1, 0.7]], [[0, 1], [0, NAN], [0, 0]]))
    np.testing.assert_equal(np.c_[screen.y, screen.decisions], [[1, 1], [NAN, 0], [0, 1]])


def test_comparison_report_ranks_pools_and_pairs_runs_with_external_results(sheet, tmp_path):
    runs, fold_overrides = (
        tmp_path / "runs",
        ["datamodule.folds=2", "trainer.max_epochs=1", "gallery=0", "figures=false"],
    )
    for size in (24, 32):
        for fold in (0, 1):
            job_overrides = [f"preprocess.size={size}", f"datamodule.fold={fold}", f"out={runs}/{size}-{fold}"]
            run_cli("train", *SMOKE, *get_table_overrides(sheet), *fold_overrides, *job_overrides)
    for seed in (0, 1):
        run_cli(
            "train", *SMOKE, *get_table_overrides(sheet), *fold_overrides, f"seed={seed}", f"out={runs}/plain-{seed}"
        )
    external = ["datamodule.draw_seed=1", "datamodule.patients=20", "resamples=100", "gallery=0", "figures=false"]
    run_cli("evaluate", f"bundle={runs}/plain-0/bundle", *external, f"out={runs}/external")
    run_cli("report", f"runs={runs}", "resamples=200", f"out={tmp_path / 'out'}")

    def compute_test_auroc(*run_names):
        rows = pd.concat(pd.read_csv(runs / run_name / "predictions.csv") for run_name in run_names).query(
            "split == 'test'"
        )
        return roc_auc_score(rows["y_abnormal"], rows["p_abnormal"])

    ranking, differences, cohorts = (
        pd.read_csv(tmp_path / f"out/tables/{name}.csv") for name in ("ranking", "differences", "model1_cohorts")
    )
    assert ranking["Validation AUROC"].is_monotonic_decreasing
    pooled, plain = ranking.query("Folds == 2"), ranking.query("Folds == 0").iloc[0]
    expected = [compute_test_auroc(f"{size}-0", f"{size}-1") for size in pooled["preprocess.size"]]
    assert pooled["Test AUROC"].tolist() == pytest.approx(expected)
    assert differences["Difference in test AUROC"].tolist() == pytest.approx([expected[1] - expected[0]])
    seeds = [compute_test_auroc("plain-0"), compute_test_auroc("plain-1")]
    assert [plain["Test AUROC"], plain["Test SD"]] == pytest.approx([np.mean(seeds), np.std(seeds, ddof=1)])
    assert cohorts["AUROC"].tolist() == pytest.approx([compute_test_auroc("plain-0"), compute_test_auroc("external")])
