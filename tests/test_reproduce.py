"""`fundus reproduce`: validation, claims, failed jobs and custom studies."""

import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy import stats

from fundus.cli.commands import STUDIES, studies
from fundus.cli.compose import compose
from fundus.stats.metrics import published_metrics
from fundus.stats.metrics.classification import estimate_metrics
from fundus.studies.claims import classify_difference
from fundus.studies.study import Study
from tests.helpers import (
    build_predictions,
    capture_cli_error,
    get_table_overrides,
    read_text_table,
    record_directory_state,
    run_reproduce,
    write_edited_table,
)

CUSTOM_STUDY_YAML = """
title: Does the rate matter?
paper: None
shared:
  rates: &rates {Sound: experiment=mine, Hopeless: experiment=mine recipe.stages.finetune.optimizer.lr=1e30}
tables:
  table1: {title: Rates, rows: {Rate: *rates}, columns: {AUC: "metric:auroc"}}
  table2: {title: Sets, run: "experiment=mine metric:auroc", columns: {Internal: "", External: "on:external"}}
  table3: {title: Still, rows: {Run: {Learning: "", Still: recipe.stages.finetune.optimizer.lr=0}},
           run: experiment=mine, columns: {AUC: "metric:auroc"}}
claims:
  - {says: Learning helps., run: "experiment=mine metric:auroc", first: "",
     against: {Still: recipe.stages.finetune.optimizer.lr=0}}
"""


@pytest.fixture
def custom_study_arguments(tmp_path):
    (tmp_path / "custom/experiment").mkdir(parents=True)
    (tmp_path / "custom/study.yaml").write_text(CUSTOM_STUDY_YAML)
    experiment_yaml = (
        "scales: {smoke: {epochs: 5, epoch_size: 160}}\nrecipe: {stages: {finetune: {optimizer: {lr: 4e-3}}}}"
    )
    (tmp_path / "custom/experiment/mine.yaml").write_text(f"# @package _global_\n{experiment_yaml}\n")
    return [f"study={tmp_path / 'custom'}", f"out={tmp_path / 'out'}"]


def test_custom_yaml_study_runs_and_marks_failed_cell(custom_study_arguments, sheet, tmp_path):
    with pytest.raises(SystemExit, match="1 of 3 jobs failed"):
        run_reproduce(*custom_study_arguments, *get_table_overrides(sheet))
    rates, sets = (read_text_table(tmp_path / f"out/table{number}.csv") for number in (1, 2))
    assert rates["AUC"].tolist() == [sets["Internal"][0], "failed"]
    assert sets["External"].tolist() == ["not run"]
    assert "failed, so its cells have no numbers" in (tmp_path / "out/report.html").read_text()

    before = record_directory_state(tmp_path / "out/jobs")
    with pytest.raises(SystemExit, match="other data"):
        run_reproduce(*custom_study_arguments, *write_edited_table(sheet, tmp_path, lambda rows: rows[2:]))
    with pytest.raises(SystemExit, match="another experiment"):
        run_reproduce(*custom_study_arguments, *get_table_overrides(sheet), "preprocess=clahe")
    assert record_directory_state(tmp_path / "out/jobs") == before


def test_claim_verdict_requires_three_seeds_and_non_synthetic_data(custom_study_arguments, tmp_path):
    separable_overrides = [
        "datamodule.patients=120",
        "datamodule.side=64",
        "datamodule.plant=[patchy_4,patchy_3,rvo,glaucoma]",
        "datamodule.cameras=[a]",
    ]
    compose("train", [*separable_overrides, f"datamodule.save_to={tmp_path}"]).datamodule.read()
    renamed_table = shutil.copy(tmp_path / "phantoms.csv", tmp_path / "labels.csv")

    def evaluate_claim(sheet, seeds):
        run_reproduce(*custom_study_arguments, *get_table_overrides(sheet), "table=3", f"seeds={seeds}")
        return pd.read_csv(tmp_path / "out/table3_claims.csv").iloc[0]

    assert evaluate_claim(renamed_table, 2)[["Verdict", "Why"]].tolist() == ["undecided", "under three seeds"]
    claim_row = evaluate_claim(renamed_table, 3)
    aurocs = pd.read_csv(tmp_path / "out/table3.csv")["AUC"]
    assert (claim_row["Verdict"], claim_row["Difference"]) == ("supported", pytest.approx(aurocs[0] - aurocs[1]))
    assert evaluate_claim(tmp_path / "phantoms.csv", 3)[["Verdict", "Why"]].tolist() == ["undecided", "phantoms"]


@pytest.mark.parametrize(
    ("low", "high", "expected_superiority", "expected_equivalence"),
    [
        (0.01, 0.02, "supported", "supported"),
        (-0.01, 0.05, "undecided", "undecided"),
        (-0.09, -0.04, "contradicted", "contradicted"),
        (0.04, 0.09, "supported", "contradicted"),
        (None, None, "undecided", "undecided"),
    ],
)
def test_verdict_depends_on_confidence_interval(low, high, expected_superiority, expected_equivalence):
    assert [classify_difference({"low": low, "high": high}, margin) for margin in (None, 0.03)] == [
        expected_superiority,
        expected_equivalence,
    ]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["study=uwff"], "one of dtl, five_category, ovr, pm, uwf"),
        (["study=uwf", "table=9"], "Choose from 1, 2, 3, pretraining"),
        (["study=uwf", "tabel=3"], "Did you mean table?"),
        (["study=uwf", "backbone=resnet18"], "sets backbone itself"),
        (["study=five_category", "datamodule.plant=[dr]", "datamodule.patients=20"], "needs. No training image has"),
        (["study=five_category", "datamodule.patients=40"], "'random_start=[resnet18.a1_in1k]'"),
        (["study=dtl", "table=3", "external.path=nowhere.csv"], "no sheet at"),
    ],
)
def test_invalid_study_fails_before_any_job_starts(arguments, message, tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    assert message in capture_cli_error("reproduce", *arguments, f"out={tmp_path}")
    assert not (tmp_path / "jobs").exists()


def test_random_start_applies_only_to_named_backbones():
    config = compose("reproduce", ["study=pm", "table=5", "random_start=[vgg16]"])
    starts = {run.paper.backbone.name.split(".")[0]: run.jobs[0].backbone.pretrained for run in config.runs.values()}
    assert [name for name, pretrained in starts.items() if not pretrained] == ["vgg16"]


def test_cells_with_identical_config_share_one_job(sheet, tmp_path):
    run_reproduce(
        "study=uwf", "table=pretraining", "random_start=[resnet152]", *get_table_overrides(sheet), f"out={tmp_path}"
    )
    assert len(list(tmp_path.glob("jobs/*"))) == 1
    assert read_text_table(tmp_path / "table_pretraining.csv")["Network"].tolist() == ["test_resnet (random start)"] * 2


def test_pm_fine_task_trains_on_external_cohort(tmp_path):
    config = compose(
        "reproduce",
        ["study=pm", "table=[6,7]", *get_table_overrides("/a.csv"), f"external.path={tmp_path}", "model.classes=[a,b]"],
    )
    assert [run.jobs[0].model.classes[0] for run in config.runs.values()] == ["a", "diffuse_1"]
    coarse, fine = (run.jobs[0].datamodule for run in config.runs.values())
    assert (coarse.path, fine.kind, fine.path, fine.exclude_poor) == (Path("/a.csv"), "folders", tmp_path, ("macula",))


@pytest.mark.parametrize("name", studies())
def test_every_job_composes_at_paper_scale(name):
    config = compose("reproduce", [f"study={name}", "scale=paper", "external=phantom"])
    for run in config.runs.values():
        job = run.jobs[0]
        assert job.plan_members(job.model.classes) == run.paper.plan_members(job.model.classes)
        assert not job.backbone.name.startswith("test_")
    if name == "uwf":
        settings = {
            (job.preprocess.size, job.datamodule.batch_size, job.recipe.stages["finetune"].epochs)
            for job in (run.jobs[0] for run in config.runs.values())
        }
        assert settings == {(512, 64, 100), (224, 32, 100)}


def test_five_category_published_confusion_matrices_reproduce_table_5():
    published_tables = Study.from_directory(STUDIES / "five_category").published
    names = ["Normal", "RVO", "High myopia", "Glaucoma", "DR"]

    def parse_value(text):
        return float(text.partition("(for ")[2].rstrip(")") or text.split()[0])

    for model in (1, 2, 3):
        counts = np.array([published_tables[f"table{model + 1}"][name][:5] for name in names], int)
        y, called = (np.eye(5)[np.repeat(index.ravel(), counts.ravel())] for index in np.indices((5, 5)))
        scores = estimate_metrics(build_predictions(called, y, kind="multiclass"), 200)
        for name, class_scores in zip(names, scores.classes.values(), strict=True):
            row = [parse_value(text) for text in published_tables["table5"][f"Model {model} / {name}"]]
            assert [class_scores[key].value for key in ("sensitivity", "specificity", "f1")] == pytest.approx(
                row[:3], abs=6e-5
            )
            assert published_metrics.compute_balanced_accuracy(
                class_scores["sensitivity"], class_scores["specificity"]
            ).value == pytest.approx(row[3], abs=1e-3)
        overall = [parse_value(text) for text in published_tables["table5"][f"Model {model} / All"][5:]]
        assert [scores.overall[key].value for key in ("kappa", "accuracy")] == pytest.approx(overall, abs=6e-5)


def test_ovr_statistics_match_published_mean_and_binomial_interval():
    mean = published_metrics.average_over_classes([0.9432, 0.9621, 0.9816, 0.9727, 0.9612])
    assert list(mean.values()) == pytest.approx([0.964, 0.946, 0.982], abs=5e-4)
    y = np.arange(4000) < 400  # a tenth is positive, and only a balanced sample has an accuracy of a half
    assert published_metrics.average_balanced_resamples(build_predictions(0 * y, y), 0, "accuracy")["value"] == 0.5
    sensitivity = published_metrics.average_balanced_resamples(
        build_predictions(y * (np.arange(4000) % 4 > 0), y), 0, "sensitivity"
    )
    assert (sensitivity["low"], sensitivity["high"]) == pytest.approx(
        np.divide(stats.binom.interval(0.95, 400, 0.75), 400), abs=0.02
    )


def test_make_passes_data_path_unchanged(tmp_path):
    (tmp_path / "fundus").write_text(f"#!{sys.executable}\nimport sys; print(*sys.argv[1:], sep='\\n')")
    (tmp_path / "fundus").chmod(0o755)
    variables = [f"BIN={tmp_path}", "ENV=", "DATA=Dr O'Neil, 2019/labels.csv", "SCALE=paper", "LAUNCHER=slurm"]
    process = subprocess.run(
        ["make", "-s", "reproduce-table3", *variables], cwd=STUDIES.parent, capture_output=True, text=True
    )
    expected = ["datamodule=table", "datamodule.path=Dr O'Neil, 2019/labels.csv", "launcher.file=slurm.yaml", "table=3"]
    assert set(expected) < set(process.stdout.splitlines())
