import json

import numpy as np
import pandas as pd
import pytest
import safetensors.torch
import torch

from fundus.cli.compose import compose
from fundus.core.errors import UserError
from fundus.imaging.phantom.camera import draw
from fundus.models.pretrained import create_network
from fundus.models.spec import BackboneConfig
from fundus.training.data.augment import Augmenter
from fundus.training.data.balance import compute_balance
from fundus.training.data.dataset import Examples
from fundus.training.data.samplers import EpochBatchSampler, Sampling
from fundus.training.losses import SupervisedLoss
from fundus.training.metrics import compute_ranking_metrics
from fundus.training.objectives import MultilabelObjective
from fundus.training.schedules import one_cycle, step_decay
from tests.helpers import QUICK, capture_cli_error, get_table_overrides, load_backbone_weights, run_cli

NAN = float("nan")
STAGE = "recipe.stages.finetune"


def test_unknown_labels_have_no_say_in_the_loss():
    logits = torch.tensor([[0.0, 3.0], [2.0, -1.0]], requires_grad=True)
    loss = SupervisedLoss(MultilabelObjective()).compute_loss(logits, torch.tensor([[1, NAN], [0, 1]]))
    loss.backward()
    assert loss.item() == pytest.approx((np.log(2) + np.log1p(np.e**2) + np.log1p(np.e)) / 4)
    assert logits.grad[0, 1] == 0


def test_absent_class_does_not_drag_the_epochs_mean():
    logits = torch.tensor([[2.0, 0], [1, 0], [0, 0], [5, 0]])
    found = compute_ranking_metrics(logits.sigmoid(), torch.tensor([[1, 0], [0, 0], [0, 0], [NAN, 0]]), ("dr", "amd"))
    assert {name: value for name, value in found.items() if "auroc" in name} == {"auroc": 1, "auroc/dr": 1}


def test_logits_stay_float32_under_autocast():
    network = create_network(BackboneConfig(name="test_resnet", pretrained=False), 32, 2)
    with torch.autocast("cpu", torch.bfloat16):
        assert network(torch.zeros(2, 32, 32, 3, dtype=torch.uint8)).dtype == torch.float32


@pytest.mark.parametrize("name", ["test_vit", "test_convnext", "mobilenetv3_small_050", "swin_tiny_patch4_window7_224"])
def test_any_family_of_backbone_takes_the_chosen_size(name):
    network = create_network(BackboneConfig(name=name, pretrained=False), 64, 3)
    assert network(torch.zeros(2, 64, 64, 3, dtype=torch.uint8)).shape == (2, 3)
    assert sum(map(len, network.group_backbone_parameters())) == len(list(network.backbone.parameters()))


def test_weights_that_cannot_be_had_or_lack_a_layer_are_an_error(published, tmp_path):
    with pytest.raises(UserError, match="Cannot load the pretrained weights"):
        create_network(BackboneConfig(name="test_byobnet"), 32, 1)
    name, weights = published
    del weights["layer2.0.conv1.weight"]
    safetensors.torch.save_file(weights, tmp_path / "weights" / "model.safetensors")
    with pytest.raises(UserError, match=r"layer2\.0\.conv1\.weight"):
        create_network(BackboneConfig(name=name), 32, 1)


def test_frozen_backbone_does_not_move_and_early_blocks_are_kept(published, sheet, tmp_path):
    name, weights = published
    options = [f"backbone.name={name}", "backbone.pretrained=true", "recipe=head_then_all", f"+{STAGE}.keep_early=0.4"]
    run_cli("train", *QUICK, *get_table_overrides(sheet), *options, f"out={tmp_path / 'run'}")
    after_head = load_backbone_weights(tmp_path / "run/checkpoints/member-0-stage-0.safetensors")
    assert all(torch.equal(value, weights[key]) for key, value in after_head.items())
    moved = {
        k
        for k, v in load_backbone_weights(tmp_path / "run/bundle/member-0.safetensors").items()
        if not torch.equal(v, weights[k])
    }
    assert {"layer4.0.conv1.weight", "layer4.0.bn1.running_mean"} <= moved
    assert not {"conv1.0.weight", "bn1.running_mean"} & moved
    assert str(tmp_path) not in (tmp_path / "run/bundle/bundle.json").read_text()


def sample_batches(epoch, micro_batch_size=16, rank=0, world_size=1, probabilities=None, image_count=50):
    examples = Examples(np.zeros(image_count, "S32"), np.zeros((image_count, 1), np.float32))
    samples = Sampling(probabilities=probabilities).sample_epoch(examples, 16, 0, epoch)
    return np.stack(list(EpochBatchSampler(lambda: samples, micro_batch_size, rank, world_size)))


def test_step_sees_the_same_images_however_devices_and_accumulation_divide_it():
    whole = sample_batches(3)
    parts = np.concatenate([sample_batches(3, 4, rank, 2).reshape(4, 8, 2) for rank in (0, 1)], axis=1)
    assert [sorted(step.tolist()) for step in parts] == [sorted(step.tolist()) for step in whole]
    assert set(whole[..., 0].ravel()) == set(range(50))
    assert not set(whole[..., 1].ravel()) & set(sample_batches(4)[..., 1].ravel())


def test_balancing_equalizes_the_classes():
    targets = np.array([[1]] * 200 + [[0]] * 1800, np.float32)
    sampling, weights = (compute_balance(targets, MultilabelObjective(), method) for method in ("sampling", "weights"))
    indices = sample_batches(0, probabilities=sampling.sampling_probabilities, image_count=2000)[..., 0]
    assert targets[indices].mean() == pytest.approx(0.5, abs=0.04)
    assert weights.class_weights == pytest.approx([9])
    assert [*sampling.logit_adjustment, *weights.logit_adjustment] == pytest.approx([np.log(9)] * 2)


def test_schedules_have_their_shapes():
    assert [one_cycle(epoch, 10, warmup=0.2) for epoch in (0, 2, 6, 10)] == pytest.approx([0.04, 1, 0.5, 0])
    assert [step_decay(epoch, 30, every=10, factor=0.1) for epoch in (9.9, 10, 25)] == pytest.approx([1, 0.1, 0.01])


def test_augmentation_follows_its_seed():
    augment, image = Augmenter(compose("train").augment), draw(side=64).image
    assert np.array_equal(augment(image, 1), augment(image, 1))
    assert len({augment(image, seed).tobytes() for seed in range(10)}) == 10


def test_mistyped_augmentation_argument_is_an_error():
    with pytest.raises(UserError, match="rotat"):
        Augmenter(compose("train", ["+augment.transforms.Affine.rotat=5"]).augment)


def test_training_stops_when_validation_stops_improving(sheet, tmp_path):
    still = [f"{STAGE}.train=head", f"{STAGE}.optimizer.lr=0", f"{STAGE}.patience=2", "trainer.max_epochs=5"]
    run_cli("train", *QUICK, *get_table_overrides(sheet), *still, "logger=tensorboard", f"out={tmp_path}")
    assert pd.read_csv(tmp_path / "history.csv")["best"].tolist() == [True, False, False]
    assert b"val/auroc" in b"".join(file.read_bytes() for file in tmp_path.glob("tensorboard/events*"))


def test_accumulating_gives_the_step_of_the_whole_batch(sheet, tmp_path):
    for parts in (1, 4):
        options = ["backbone.name=test_convnext", f"trainer.accumulate_grad_batches={parts}", "trainer.max_epochs=1"]
        run_cli("train", *QUICK, *get_table_overrides(sheet), *options, f"out={tmp_path / str(parts)}")
    whole, divided = (pd.read_csv(tmp_path / f"{parts}/history.csv")["val/loss"][0] for parts in (1, 4))
    assert divided == pytest.approx(whole, abs=1e-5)


def test_loss_that_is_not_finite_fails_the_run(sheet, tmp_path):
    assert "finite" in capture_cli_error(
        "train", *QUICK, *get_table_overrides(sheet), f"{STAGE}.optimizer.lr=1e30", f"out={tmp_path}"
    )
    assert not (tmp_path / "bundle").exists()


@pytest.mark.skipif(torch.cuda.is_available() or torch.backends.mps.is_available(), reason="needs no GPU")
@pytest.mark.parametrize("trainer", ["gpu", "ddp"])
def test_job_that_asks_for_a_gpu_fails_without_one(sheet, tmp_path, trainer):
    assert "GPU" in capture_cli_error(
        "train", *get_table_overrides(sheet), f"trainer={trainer}", f"out={tmp_path / 'run'}"
    )
    assert not (tmp_path / "run").exists()


def test_small_network_learns_the_phantoms_but_not_perfectly(tmp_path):
    overrides = ["preprocess.size=48", "trainer.max_epochs=6", "figures=false", "gallery=0", "resamples=100"]
    run_cli("train", "experiment=demo", "trainer=cpu", *overrides, f"out={tmp_path}")
    assert 0.8 < json.loads((tmp_path / "metrics.json").read_text())["test"]["overall"]["auroc"]["value"] < 1
