import argparse
import json
import shutil

import numpy as np
import pandas as pd
import pytest
import timm
import torch
import yaml
from scipy.special import expit, logit

from fundus.cli.compose import compose
from fundus.core.errors import UserError
from fundus.inference.predictor import Predictor
from fundus.models.pretrained import create_network
from fundus.workflows.train import train
from tests.helpers import (
    QUICK,
    capture_cli_error,
    compute_logits,
    get_table_overrides,
    load_backbone_weights,
    read_text_table,
    run_cli,
    write_edited_table,
)
from tests.planning import build_plan

MINIMAL_OVERRIDES = ["trainer=cpu", "figures=false", "gallery=0", "resamples=100"]


@pytest.fixture(scope="module")
def site_table(tmp_path_factory):
    """The label table of a synthetic cohort from a second site."""
    directory = tmp_path_factory.mktemp("site")
    overrides = [
        "datamodule.patients=50",
        "datamodule.side=96",
        "datamodule.draw_seed=5",
        f"datamodule.save_to={directory}",
    ]
    compose("train", overrides).datamodule.read()
    rows = read_text_table(directory / "phantoms.csv")
    rows.assign(patient="site-" + rows["patient"]).to_csv(directory / "phantoms.csv", index=False)
    return directory / "phantoms.csv"


def read_bundle_json(run):
    return json.loads((run / "bundle/bundle.json").read_text())


def predict_probabilities(bundle, sheet):
    predictor = Predictor(bundle, "cpu")
    return predictor.compute_probabilities(compute_logits(bundle, sorted(sheet.parent.glob("*.png"))[:12]))


def test_recalibration_keeps_weights_and_fits_new_prevalence(run, site_table, tmp_path):
    table_overrides = write_edited_table(
        site_table, tmp_path, lambda rows: rows.assign(label=["dr", "dr"] * 13 + ["normal"] * 74)
    )
    run_cli(
        "train",
        f"init={run}/bundle",
        "recipe=recalibrate",
        *table_overrides,
        *MINIMAL_OVERRIDES,
        f"out={tmp_path / 'out'}",
    )
    assert read_bundle_json(tmp_path / "out")["members"] == read_bundle_json(run)["members"]
    assert set(read_text_table(tmp_path / "out/cohort.csv")["split"]) == {"val", "test"}
    val = pd.read_csv(tmp_path / "out/predictions.csv").query("split == 'val'")
    assert val["p_abnormal"].mean() == pytest.approx(val["y_abnormal"].mean(), abs=0.02)
    assert predict_probabilities(run / "bundle", site_table).mean() > val["p_abnormal"].mean() + 0.15
    assert "then recalibrated" in (tmp_path / "out/report.html").read_text()


def test_fine_tuning_loads_bundle_weights_and_inherits_overlap_record(run, sheet, site_table, tmp_path):
    output_directory = tmp_path / "out"
    frozen_overrides = ["recipe.stages.finetune.optimizer.lr=0", "recipe.stages.finetune.train=head"]
    overrides = [f"init={run}/bundle", *MINIMAL_OVERRIDES, "trainer.max_epochs=1"]
    run_cli(
        "train",
        *overrides,
        *get_table_overrides(site_table),
        *frozen_overrides,
        "calibrate=false",
        "model.classes=[dr,abnormal]",
        f"out={output_directory}",
    )
    initial_logits, tuned_logits = (
        compute_logits(directory / "bundle", [site_table.with_name(read_text_table(site_table)["image"][0])])
        for directory in (run, output_directory)
    )
    assert tuned_logits[0, 1] == pytest.approx(initial_logits[0, 0], abs=1e-5)
    assert str(run) not in (output_directory / "bundle/bundle.json").read_text()

    run_cli(
        "evaluate",
        f"bundle={output_directory}/bundle",
        *get_table_overrides(sheet),
        *MINIMAL_OVERRIDES[1:],
        f"out={tmp_path / 'back'}",
    )
    test_images = read_text_table(run / "cohort.csv").query("split == 'test'")["image"]
    assert set(read_text_table(tmp_path / "back/predictions.csv")["image"]) == set(test_images)

    run_cli(
        "train",
        *overrides,
        *get_table_overrides(sheet),
        "datamodule.split_seed=1",
        "datamodule.val_fraction=0.5",
        f"out={tmp_path / 'again'}",
    )
    assert set(read_text_table(tmp_path / "again/predictions.csv")["image"]) <= set(test_images)
    initial_weights, tuned_weights = (
        load_backbone_weights(directory / "bundle/member-0.safetensors") for directory in (run, tmp_path / "again")
    )
    assert 0 < (initial_weights["conv1.0.weight"] - tuned_weights["conv1.0.weight"]).abs().max() < 0.01


@pytest.mark.parametrize(
    ("overrides", "message"),
    [(["recipe=recalibrate"], "give init="), (["init=x", "backbone=resnet18"], "Drop backbone")],
)
def test_settings_incompatible_with_init_are_rejected(overrides, message):
    assert message in capture_cli_error("train", *overrides)


def test_join_averages_calibrated_logits_of_folds(sheet, tmp_path):
    holdout_overrides = write_edited_table(
        sheet, tmp_path, lambda rows: rows.assign(split=["train"] * 130 + ["test"] * 10)
    )
    overrides = [
        *QUICK,
        *holdout_overrides,
        "datamodule.folds=5",
        "datamodule.val_fraction=0.7",
        "trainer.max_epochs=1",
    ]
    folds = [
        train(compose("train", [*overrides, f"datamodule.fold={fold_index}", f"out={tmp_path}/runs/{fold_index}"]))
        for fold_index in (0, 1)
    ]
    assert any(read_bundle_json(fold)["calibration"]["abnormal"]["method"] == "own" for fold in folds)
    run_cli("join", f"runs={tmp_path}/runs", f"out={tmp_path}/joined")
    expected = expit(np.mean([logit(predict_probabilities(fold / "bundle", sheet)) for fold in folds], axis=0))
    assert predict_probabilities(tmp_path / "joined/bundle", sheet) == pytest.approx(expected, abs=1e-5)
    run_cli(
        "evaluate",
        f"bundle={tmp_path}/joined/bundle",
        *holdout_overrides,
        *MINIMAL_OVERRIDES[1:],
        f"out={tmp_path}/scored",
    )
    assert set(read_text_table(tmp_path / "scored/predictions.csv")["image"]) == set(
        read_text_table(sheet)["image"][130:]
    )

    edited_bundle = read_bundle_json(shutil.copytree(folds[0], tmp_path / "runs/other"))
    edited_bundle["provenance"]["settings"]["preprocess"]["size"] = 48
    (tmp_path / "runs/other/bundle/bundle.json").write_text(json.dumps(edited_bundle))
    context_path = tmp_path / "runs/other/context.json"
    context_path.write_text(json.dumps(json.loads(context_path.read_text()) | {"bundle": edited_bundle}))
    assert "fold or seed" in capture_cli_error("join", f"runs={tmp_path}/runs", f"out={tmp_path}/mixed")


def test_train_supports_unscored_test_split_auxiliary_targets_and_mirroring(sheet, tmp_path):
    overrides = ["score_test=false", "+recipe.stages.finetune.auxiliary=true", "+recipe.members.main.mirrored=true"]
    run_cli(
        "train",
        *QUICK,
        *get_table_overrides(sheet),
        *overrides,
        "+recipe.stages.finetune.epoch_size=[16,48]",
        f"out={tmp_path}",
    )
    assert set(read_text_table(tmp_path / "predictions.csv")["split"]) == {"val"}
    assert set(json.loads((tmp_path / "metrics.json").read_text())) == {"val"}
    assert "test" in set(read_text_table(tmp_path / "cohort.csv")["split"])
    derived_settings = yaml.safe_load((tmp_path / "config.yaml").read_text())["chosen"]
    assert derived_settings["members"]["main"]["stages"]["finetune"]["epoch_size"] == 48
    predictor = Predictor(tmp_path / "bundle")
    preprocess, pixels = (
        predictor.preprocessings[0],
        np.random.default_rng(0).integers(256, size=(32, 32, 3), dtype=np.uint8),
    )
    logits = np.stack(
        [outputs.logits for outputs in predictor.predict_batch([{preprocess: pixels}, {preprocess: pixels[:, ::-1]}])]
    )
    assert logits.shape == (2, 1)
    assert logits[0] == pytest.approx(logits[1], abs=1e-6)


def test_foundation_model_loads_from_file_with_license_and_pretraining_notes(sheet, tmp_path):
    model = timm.create_model("test_vit", img_size=64, num_classes=0)
    checkpoint = {"model": model.state_dict() | {"decoder.weight": torch.ones(2)}, "args": argparse.Namespace(lr=1)}
    torch.save(checkpoint, tmp_path / "weights.pth")
    (tmp_path / "ODIR-5K").mkdir()
    overrides = ["backbone=retfound_green", "backbone.name=test_vit", f"backbone.weights={tmp_path / 'weights.pth'}"]
    config = compose(
        "train", [*overrides, "preprocess.size=96", *write_edited_table(sheet, tmp_path / "ODIR-5K", lambda rows: rows)]
    )
    network = create_network(config.backbone, 96, 1)
    assert torch.equal(network.backbone.blocks[0].attn.qkv.weight, model.blocks[0].attn.qkv.weight)
    assert network.mean.flatten().tolist() == [127.5] * 3
    notes = " ".join(build_plan(config).cohort.notes)
    assert "have the license" in notes
    assert "pretrained on the images of ODIR" in notes
    assert "pretrained on" not in " ".join(
        build_plan(compose("train", [*overrides, *get_table_overrides(sheet)])).cohort.notes
    )
    assert str(tmp_path) not in json.dumps(config.dump_shareable_settings())
    del checkpoint["model"]["blocks.0.attn.qkv.weight"]
    torch.save(checkpoint, tmp_path / "weights.pth")
    with pytest.raises(UserError, match=r"no weights for blocks\.0\.attn\.qkv"):
        create_network(config.backbone, 96, 1)


@pytest.mark.parametrize("recipe", ["fast", "default", "best", "best_distilled"])
@pytest.mark.parametrize("backbone", ["dinov2_small", "retfound", "retfound_green"])
def test_every_recipe_uses_foundation_model_learning_rates(recipe, backbone):
    members = compose("train", [f"recipe={recipe}", f"backbone={backbone}"]).plan_members(("abnormal",))
    for member in members.values():
        stage = member.stages["finetune"]
        if member.backbone.title == "RETFound":
            assert (stage.layer_decay, member.backbone.drop_path) == (0.65, 0.2)
            assert member.backbone.arguments == {"global_pool": "avg"}
        else:
            assert stage.optimizer["lr"] <= 3e-5 < stage.head_lr
            assert stage.layer_decay is None
        assert member.preprocess.size in (224, 392)
    if second_member := members.get("second"):
        assert second_member.backbone == compose("train", ["backbone=dinov2_small"]).backbone


def test_fine_tuning_scales_head_learning_rate(sheet, site_table, tmp_path):
    run_cli("train", *QUICK, *get_table_overrides(sheet), "+recipe.stages.finetune.head_lr=0.01", f"out={tmp_path}")
    (member,) = build_plan(
        compose("train", [f"init={tmp_path}/bundle", *get_table_overrides(site_table)])
    ).members.values()
    assert member.stages["finetune"].head_lr == pytest.approx(0.002)
