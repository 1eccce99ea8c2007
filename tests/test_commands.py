import json
import shutil
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import roc_auc_score

from fundus.cli.commands import COMMANDS, CONF, choices
from fundus.cli.compose import compose, compose_jobs
from tests.helpers import SMOKE, capture_cli_error, get_table_overrides, read_text_table, run_cli, write_edited_table

GROUP_CHOICES = [f"{group.name}={name}" for group in sorted(CONF.glob("[!_]*/")) for name in choices(group.name)]
GROUP_CHOICES = [
    choice for choice in GROUP_CHOICES if not choice.startswith(("external=", "recipe=refine", "recipe=recalibrate"))
]


@pytest.mark.parametrize("model", [*(f"model={name}" for name in choices("model")), "experiment=ovr_detectors"])
def test_every_model_trains_and_accounts_for_every_row(model, sheet, tmp_path):
    overrides = ["backbone.name=test_resnet", "backbone.pretrained=false", "preprocess.size=32", "trainer.max_epochs=1"]
    overrides += ["recipe.stages.finetune.epoch_size=null", "resamples=100"]
    if model not in ("model=ovr", "model=pm"):
        overrides += ["figures=false", "gallery=0"]
    run_cli(
        "train",
        model,
        *overrides,
        *get_table_overrides(sheet),
        "datamodule.val_fraction=0.3",
        "trainer=cpu",
        f"out={tmp_path}",
    )
    cohort, excluded, predictions = (
        read_text_table(tmp_path / f"{name}.csv") for name in ("cohort", "excluded", "predictions")
    )
    assert sorted([*cohort["image"], *excluded["image"]]) == sorted(read_text_table(sheet)["image"])
    assert sorted(predictions["image"]) == sorted(cohort["image"][cohort["split"] != "train"])
    bundle = json.loads((tmp_path / "bundle/bundle.json").read_text())
    probabilities = predictions[[f"p_{name}" for name in bundle["task"]["classes"]]].astype(float)
    assert np.allclose(probabilities.sum(axis=1), 1) == (bundle["task"]["kind"] == "multiclass")
    assert "phantom_0" not in (tmp_path / "report.html").read_text() + json.dumps(bundle)
    if "detectors" in model:
        assert [len(member["preprocess"]["steps"]) for member in bundle["members"]] == [1, 2, 1, 2, 1]


@pytest.mark.parametrize("choice", GROUP_CHOICES)
def test_every_config_choice_composes_into_a_plan(choice):
    required = {
        "phantom": [],
        "custom": ["datamodule._target_=my.load_table"],
        "joined": ["datamodule.cohorts.a=x", "datamodule.cohorts.b=y"],
    }
    group, _, name = choice.partition("=")
    overrides = required.get(name, ["datamodule.path=x"]) if group == "datamodule" else []
    config = compose("train", [choice, *overrides])
    assert config.plan_members(config.model.classes or ("a", "b"))


def test_metrics_match_saved_predictions(run):
    test_rows = pd.read_csv(run / "predictions.csv").query("split == 'test'")
    reported_auroc = json.loads((run / "metrics.json").read_text())["test"]["classes"]["abnormal"]["auroc"]["value"]
    assert reported_auroc == pytest.approx(roc_auc_score(test_rows["y_abnormal"], test_rows["p_abnormal"]), abs=1e-9)


def test_train_evaluate_and_predict_give_equal_probabilities(run, sheet, tmp_path):
    copied_bundle = shutil.copytree(run / "bundle", tmp_path / "bundle")  # without its run, so no patient is excluded
    run_cli(
        "evaluate",
        f"bundle={copied_bundle}",
        *get_table_overrides(sheet),
        "new_cohort=true",
        f"out={tmp_path / 'evaluate'}",
    )
    run_cli("predict", f"bundle={run / 'bundle'}", f"images={sheet.parent}", f"out={tmp_path / 'predict'}")
    train_probabilities, *other_probabilities = (
        pd.read_csv(directory / "predictions.csv", index_col="image")["p_abnormal"]
        for directory in (run, tmp_path / "evaluate", tmp_path / "predict")
    )
    assert [other.count() for other in other_probabilities] == [140, 140]
    assert all(
        np.allclose(other[train_probabilities.index], train_probabilities, atol=1e-5) for other in other_probabilities
    )


def test_predict_writes_row_per_file_and_no_score_for_unreadable_files(run, sheet, tmp_path):
    images = tmp_path / "Müller [2], x=1 ${y}"
    valid_png = next(sheet.parent.glob("*.png")).read_bytes()
    for name, content in {
        "a/OD.png": valid_png,
        "b/OD.png": valid_png,
        "cut.png": valid_png[:500],
        "empty.jpg": b"",
    }.items():
        (images / name).parent.mkdir(parents=True, exist_ok=True)
        (images / name).write_bytes(content)
    run_cli("predict", f"bundle={run / 'bundle'}", f"images={images}", f"out={images / 'results'}")
    rows = read_text_table(images / "results/predictions.csv")
    assert rows["image"].tolist() == ["a/OD.png", "b/OD.png", "cut.png", "empty.jpg"]
    assert rows["status"].tolist() == ["ok", "ok", "unreadable", "unreadable"]
    assert (rows[["p_abnormal", "decision"]] == "").to_numpy().tolist() == [[False] * 2] * 2 + [[True] * 2] * 2


@pytest.mark.parametrize(("missing_count", "should_fail"), [(7, False), (8, True)])
def test_missing_images_are_recorded_and_fail_above_five_percent(sheet, tmp_path, missing_count, should_fail):
    def break_paths(rows):
        return rows.assign(image=rows["image"].mask(rows.index < missing_count, "x" + rows["image"]))

    table_overrides = write_edited_table(sheet, tmp_path, break_paths)
    command = ["train", *SMOKE, *table_overrides, f"out={tmp_path / 'run'}"]
    if should_fail:
        assert "8 missing file" in capture_cli_error(*command)
    else:
        run_cli(*command)
    assert read_text_table(tmp_path / "run/excluded.csv")["reason"].tolist() == ["missing file"] * missing_count
    assert (tmp_path / "run/bundle").exists() != should_fail


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["trainer.max_epoch=1"], "Did you mean trainer.max_epochs?"),
        (["+trainer.max_epoch=1"], "Did you mean trainer.max_epochs?"),
        (["modle=binary"], "Did you mean model?"),
        (["model=binry"], "Choose from binary,"),
        (["preprocess.size=big"], "preprocess.size: "),
        (["preprocess.steps=[clahee]"], "clahee"),
        (["datamodule.path=labels.csv"], "datamodule=table"),
        (["datamodule=table"], "give datamodule.path="),
        (["seed=1,2"], "Add -m"),
        (["datamodule.fold=5"], "fold runs from 0 to 4"),
        (["model=ovr", "model.classes=[dr,melanoma]", "datamodule.patients=20"], "has the class melanoma"),
        (["backbone.name=resnet19", "datamodule.patients=20"], "Did you mean resnet1"),
    ],
)
def test_config_error_names_key_and_fix(arguments, message, tmp_path):
    assert message in capture_cli_error("train", *arguments, f"out={tmp_path}")


def test_documented_overrides_take_effect():
    overrides = [
        *("model=ovr", "model.independent=true", "+model.steps.dr=[graham]", "datamodule.fold=range(5)"),
        "preprocess.steps=[circular_mask,{name:clahe,clip_limit:3}]",
        *("+augment.transforms.VerticalFlip={p:0.5}", "augment.transforms.Affine=null"),
        "+recipe.members.second.backbone.name=resnet18",
    ]
    jobs = compose_jobs("train", overrides, True, None)
    assert [job.datamodule.fold for job in jobs] == [0, 1, 2, 3, 4]
    plan = jobs[0].plan_members(jobs[0].model.classes)
    assert (len(plan), plan["second amd"].backbone.name) == (10, "resnet18")
    assert (plan["main dr"].preprocess.steps[0].name, plan["main amd"].preprocess.steps[1].clip_limit) == ("graham", 3)
    transforms = plan["main dr"].augment.transforms
    assert (transforms["VerticalFlip"], transforms["Affine"]) == ({"p": 0.5}, None)


def test_class_names_remain_strings():
    assert compose("train", ["model=multiclass", "model.classes=[no,010,1.50]"]).model.classes == ("no", "010", "1.50")


def test_custom_experiment_config_composes(tmp_path):
    (tmp_path / "experiment").mkdir()
    (tmp_path / "experiment/mine.yaml").write_text("# @package _global_\nseed: 7\n")
    assert compose("train", ["experiment=mine"], tmp_path).seed == 7


def test_sweep_job_names_are_unique_and_contain_no_path():
    arguments = ["seed=0,1", "datamodule=table", "datamodule.path=/ward/a.csv,/ward/b.csv", "logger=wandb", "out=s"]
    jobs = compose_jobs("train", arguments, True, None)
    assert len({job.out for job in jobs}) == 4
    assert all(job.logger.name == job.out.name and "ward" not in job.out.name for job in jobs)


@pytest.mark.parametrize("arguments", [["--help"], ["train", "sed=1"], *([name, "--help"] for name in COMMANDS)])
def test_help_and_config_errors_do_not_import_torch_pandas_or_opencv(arguments):
    command = [sys.executable, "-X", "importtime", "-m", "fundus", *arguments]
    result = subprocess.run(command, capture_output=True, text=True)
    assert "usage: fundus" in result.stdout or "Did you mean seed?" in result.stderr
    assert not {"torch", "pandas", "cv2"} & {line.split("|")[-1].strip() for line in result.stderr.splitlines()}


@pytest.mark.parametrize(
    ("file_name", "corrupt", "message"),
    [
        ("bundle.json", lambda content: content.replace(b'"format": 2', b'"format": 99'), "Upgrade"),
        ("bundle.json", lambda content: content[:50], "damaged"),
        ("member-0.safetensors", lambda content: content[:-1] + b"x", "damaged"),
    ],
)
def test_newer_or_corrupt_bundle_is_rejected(run, sheet, tmp_path, file_name, corrupt, message):
    bundle = shutil.copytree(run / "bundle", tmp_path / "bundle")
    (bundle / file_name).write_bytes(corrupt((bundle / file_name).read_bytes()))
    assert message in capture_cli_error(
        "predict", f"bundle={bundle}", f"images={sheet.parent}", f"out={tmp_path / 'out'}"
    )
