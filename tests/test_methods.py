"""Each training method, by what it does."""

import copy
import json

import numpy as np
import pandas as pd
import pytest
import safetensors.torch
import torch
from sklearn.metrics import roc_auc_score

from fundus.cli.compose import compose
from fundus.models.pretrained import create_network
from fundus.models.spec import BackboneConfig
from fundus.training import runner
from fundus.training.methods.adaptation import DomainAdaptationModule
from fundus.training.methods.hard_examples import select_hardest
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

STAGE = "recipe.stages.finetune"


@pytest.fixture
def stages(monkeypatch):
    """Each stage's module, its network's initial weights, and its datamodule."""
    calls, run_stage = [], runner.run_stage

    def record_call(module, datamodule, *arguments, **options):
        calls.append((module, {key: value.clone() for key, value in module.network.state_dict().items()}, datamodule))
        run_stage(module, datamodule, *arguments, **options)

    monkeypatch.setattr(runner, "run_stage", record_call)
    return calls


def read_whole_split(datamodule, split):
    """As one batch, without augmentation."""
    dataset = copy.copy(datamodule.datasets[split])
    dataset.augmenter = None
    return dataset[np.arange(len(dataset))[:, None]]


def write_phantoms(folder, camera, seed, patients):
    settings = ["datamodule.side=64", "datamodule.plant=[dr,rvo,amd,patchy_4]", f"datamodule.cameras=[{camera}]"]
    settings += [f"datamodule.draw_seed={seed}", f"datamodule.patients={patients}", f"datamodule.save_to={folder}"]
    compose("train", settings).datamodule.read()
    return folder / "phantoms.csv"


def compute_image_logits(bundle, sheet, images):
    return compute_logits(bundle, [sheet.parent / name for name in images])


def test_rollback_returns_the_later_blocks_and_each_round_keeps_one_more(published, stages, sheet, tmp_path):
    name, pretrained = published
    options = [f"backbone.name={name}", "backbone.pretrained=true", "recipe=rollback", "trainer.max_epochs=1"]
    run_cli("train", *QUICK, *get_table_overrides(sheet), *options, f"out={tmp_path / 'run'}")
    blocks = [("conv1", "bn1"), ("layer1",), ("layer2",), ("layer3",), ("layer4",)]
    for kept in (1, 2, 3):
        start, before = (
            stages[kept][1],
            load_backbone_weights(tmp_path / f"run/checkpoints/member-0-stage-{kept - 1}.safetensors"),
        )
        for key, learned in before.items():
            stays = key.startswith(sum(blocks[:kept], ()))
            assert torch.equal(start[f"backbone.{key}"], learned if stays else pretrained[key]), key
        assert not any(
            torch.equal(before[key], pretrained[key]) for key in ("conv1.0.weight", "layer4.0.bn1.running_mean")
        )
        assert start["head.weight"].any()


@pytest.mark.parametrize("name", ["test_vit", "test_convnext", "test_efficientnet"])
def test_any_family_of_backbone_rolls_back(name):
    network = create_network(BackboneConfig(name=name, pretrained=False), 32, 1)
    pretrained = {key: value + 1 for key, value in network.backbone.state_dict().items()}
    network.restore_pretrained_blocks(pretrained, 0.5)
    back = [
        all(torch.equal(p, pretrained[k]) for k, p in network.backbone.named_parameters() if p is block[0])
        for block in network.group_backbone_parameters()
    ]
    assert back == sorted(back)
    assert (back[0], back[-1]) == (False, True)


def test_hardest_are_sought_among_negatives_and_positives_alike():
    scores, targets = torch.tensor([[-9.0], [-5], [-8], [-7], [-6], [-4]]), np.float32([[0], [0], [0], [0], [1], [1]])
    assert sorted(select_hardest(scores.sigmoid().numpy(), targets, 0.5)) == [1, 3, 4]


def test_only_the_amd_detector_trains_on_the_images_that_it_confuses(stages, sheet, tmp_path):
    options = ["model=ovr", "model.classes=[amd,erm]", "model.independent=true", "recipe=head_then_all"]
    options += [f"+{STAGE}.only_for=[amd]", f"+{STAGE}.hard={{findings:[dr,rvo],share:0.25,draws:0.5}}"]
    run_cli("train", *QUICK, *get_table_overrides(sheet), *options, f"out={tmp_path}")
    assert read_text_table(tmp_path / "history.csv").groupby("member")["stage"].nunique().to_dict() == {
        "amd": 2,
        "erm": 1,
    }

    module, start, datamodule = stages[1]
    train = read_text_table(tmp_path / "cohort.csv").query("split == 'train'").reset_index()
    drawn = np.bincount(np.concatenate([datamodule.sample_epoch(epoch)[0][:, 0] for epoch in range(50)]))
    favoured = train.index[drawn > 3 * np.median(drawn)]
    assert drawn[favoured].sum() / drawn.sum() == pytest.approx(0.5 + len(favoured) / len(train) / 2, abs=0.03)
    module.network.load_state_dict(start)
    score = module.network.eval()(read_whole_split(datamodule, "train").images)
    train["score"], amd = score.detach().numpy()[:, 0], train["label"].str.contains("amd")
    others = train["score"][~amd & train["label"].str.contains("dr|rvo")]
    expected = [*others.nlargest(-(-len(others) // 4)).index, *train["score"][amd].nsmallest(-(-amd.sum() // 4)).index]
    assert sorted(favoured) == sorted(expected)


@pytest.mark.parametrize("model", ["binary", "five_category"])
def test_each_step_of_adaptation_moves_only_its_own_parameters(model, monkeypatch, sheet, tmp_path):
    moved = {}

    def record_changes_of(name):
        step = getattr(DomainAdaptationModule, name)

        def record_changes(module, *arguments):
            before = {key: value.clone() for key, value in module.state_dict().items()}
            loss = step(module, *arguments)
            changed = [key for key, value in module.state_dict().items() if not torch.equal(value, before[key])]
            moved.setdefault(name, set()).update("backbone" if ".backbone." in key else key for key in changed)
            return loss

        monkeypatch.setattr(DomainAdaptationModule, name, record_changes)

    for name in ("minimize_source_loss", "maximize_discrepancy", "minimize_discrepancy"):
        record_changes_of(name)
    options = [f"model={model}", "recipe=adapt", "target.test=true", "+recipe.stages.adapt.optimizer.weight_decay=0.1"]
    run_cli("train", *QUICK, *get_table_overrides(sheet), *options, "trainer.gradient_clip_val=1", f"out={tmp_path}")
    heads = {"weights", "biases"}
    assert moved == {
        "minimize_source_loss": {"backbone", *heads},
        "maximize_discrepancy": heads,
        "minimize_discrepancy": {"backbone"},
    }
    assert "transductive" in (tmp_path / "report.html").read_text()


def test_scrambling_the_targets_labels_changes_nothing(sheet, tmp_path):
    def train_weights(name, relabel):
        def relabel_test_rows(rows):
            test = rows.index >= 100
            rows["split"] = np.where(test, "test", "train")
            rows.loc[test, "label"] = relabel(rows["label"][test].to_numpy())
            return rows

        options = ["recipe=adapt", "target.test=true", "target.share=0.5", f"out={tmp_path / name}"]
        run_cli("train", *QUICK, *write_edited_table(sheet, tmp_path, relabel_test_rows), *options)
        assert len(read_text_table(tmp_path / name / "target.csv")) == 20
        return (tmp_path / name / "bundle/member-0.safetensors").read_bytes()

    scrambled = train_weights(
        "scrambled", lambda labels: np.r_[np.random.default_rng(0).permutation(labels)[5:], [""] * 5]
    )
    assert train_weights("true", lambda labels: labels) == scrambled


def test_adaptation_narrows_the_gap_between_two_cameras(tmp_path):
    source, target = write_phantoms(tmp_path / "source", "a", 0, 150), write_phantoms(tmp_path / "target", "b", 1, 100)
    unseen = [write_phantoms(tmp_path / camera, camera, 2, 100) for camera in "ab"]
    common = [
        "experiment=demo",
        "preprocess.size=32",
        "augment=none",
        f"{STAGE}.epochs=8",
        f"{STAGE}.auxiliary=false",
        "trainer.precision=32",  # the same on every CPU
        "figures=false",
        "gallery=0",
    ]

    def compute_aurocs(name, *options):
        run_cli("train", *common, "trainer=cpu", *get_table_overrides(source), *options, f"out={tmp_path / name}")
        rows = read_text_table(unseen[0])  # the same eyes under each camera
        return [
            roc_auc_score(rows["label"] != "normal", compute_image_logits(tmp_path / name / "bundle", s, rows["image"]))
            for s in unseen
        ]

    a, b = compute_aurocs("before")
    a_after, b_after = compute_aurocs(
        "after", "recipe=adapt", f"target.path={target}", "recipe.stages.adapt.optimizer.lr=1e-3"
    )
    assert a - b > 0.03
    assert a_after - b_after < (a - b) / 2
    assert b_after > b + 0.02


def test_adaptation_needs_a_target_and_a_target_needs_adaptation(sheet, tmp_path):
    assert "target.path=" in capture_cli_error(
        "train", *QUICK, *get_table_overrides(sheet), "recipe=adapt", f"out={tmp_path}"
    )
    assert "recipe=adapt" in capture_cli_error(
        "train", *QUICK, *get_table_overrides(sheet), "target.test=true", f"out={tmp_path}"
    )


@pytest.mark.parametrize("model", ["binary", "five_category"])
def test_student_learns_the_mean_of_teachers_that_stay_out_of_the_bundle(model, stages, sheet, tmp_path):
    members = ["+recipe.members.main.kept=false", "+recipe.members.second={kept:false,preprocess:{size:24}}"]
    members.append("+recipe.members.student.stages.finetune={distil:{teachers:[main,second],weight:1,temperature:2}}")
    run_cli("train", *QUICK, *get_table_overrides(sheet), f"model={model}", *members, f"out={tmp_path}")
    assert len(json.loads((tmp_path / "bundle/bundle.json").read_text())["members"]) == 1
    assert "distilling main and second" in (tmp_path / "report.html").read_text()

    first, second = (module.eval()(read_whole_split(data, "train").images).detach() for module, _, data in stages[:2])
    mean, student, batch = (first + second) / 2, stages[2][0], read_whole_split(stages[2][2], "train")
    assert torch.allclose(batch.teacher_logits, mean, atol=1e-5)
    # Whatever the labels say, the loss is least where the student agrees with that mean.
    slopes = [
        torch.func.grad(student.loss)(guess, batch).abs().max() for guess in (mean, mean + torch.randn_like(mean))
    ]
    assert slopes[0] < 1e-6 < 1e-3 < slopes[1]


def test_member_cannot_learn_from_a_later_one():
    assert "no earlier member" in capture_cli_error(
        "train", "+recipe.members.main.start=later", "datamodule.patients=20"
    )


def test_noise_has_its_deviation_in_training_and_is_off_in_evaluation():
    network = create_network(BackboneConfig(name="test_resnet", pretrained=False, noise=0.3), 32, 2)
    embeddings = torch.zeros(500, network.head.in_features)
    assert network.train().compute_head_features(embeddings).std().item() == pytest.approx(0.3, abs=0.01)
    assert not network.eval().compute_head_features(embeddings).any()


def test_head_with_a_hidden_layer_trains_on_a_frozen_backbone_and_is_bundled(stages, sheet, tmp_path):
    run_cli(
        "train",
        *QUICK,
        *get_table_overrides(sheet),
        "backbone.hidden=7",
        "backbone.dropout=0.5",
        f"{STAGE}.train=head",
        f"out={tmp_path}",
    )
    weights = safetensors.torch.load_file(tmp_path / "bundle/member-0.safetensors")
    moved = {key for key, value in stages[0][1].items() if not torch.equal(value, weights[key])}
    assert moved == {"neck.0.weight", "neck.0.bias", "head.weight", "head.bias"}
    assert weights["head.weight"].shape == (1, 7)


def test_balanced_epochs_have_their_size_and_an_uncalibrated_model_is_as_it_was_trained(stages, sheet, tmp_path):
    options = ["model=ovr", "model.classes=[dr]", "recipe=dtl", f"{STAGE}.epoch_size=800", "calibrate=false"]
    run_cli("train", *QUICK, *get_table_overrides(sheet), *options, "thresholds.rule=half", f"out={tmp_path}")
    datamodule = stages[0][2]
    drawn = datamodule.datasets["train"].examples.targets[datamodule.sample_epoch(0)[0][:, 0]]
    assert (drawn.size, drawn.mean()) == pytest.approx((800, 0.5), abs=0.05)
    assert pd.read_csv(tmp_path / "history.csv")["best"].tolist() == [False, True]

    network = stages[0][0].network.eval()
    network.load_state_dict(safetensors.torch.load_file(tmp_path / "checkpoints/member-0-stage-0.safetensors"))
    own = network(read_whole_split(datamodule, "val").images).sigmoid()
    reported = pd.read_csv(tmp_path / "predictions.csv").query("split == 'val'")["p_dr"]
    assert reported.to_numpy() == pytest.approx(own.detach()[:, 0].numpy(), abs=1e-5)


def test_head_learns_at_its_own_rate(stages, sheet, tmp_path):
    rates = [f"{STAGE}.optimizer.lr=1e-6", f"+{STAGE}.head_lr=1e-2", f"{STAGE}.schedule.warmup=0"]
    run_cli(
        "train",
        *QUICK,
        *get_table_overrides(sheet),
        *rates,
        "trainer.max_epochs=1",
        f"{STAGE}.epoch_size=1",
        f"out={tmp_path}",
    )
    module, before, _ = stages[0]
    moved = {key: (value - before[key]).abs().max().item() for key, value in module.network.named_parameters()}
    assert moved.pop("head.weight") == pytest.approx(1e-2, rel=0.01)  # Adam's first step is as long as its rate
    assert max(value for key, value in moved.items() if key.startswith("backbone")) < 2e-6
    assert "a rate of 0.01 for the head" in (tmp_path / "report.html").read_text()
