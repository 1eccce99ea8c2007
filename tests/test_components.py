"""Losses, mixing, callbacks, schedulers and trainer arguments."""

import inspect
import json
import math

import numpy as np
import pandas as pd
import pytest
import torch
from lightning import Callback, Trainer
from sklearn.metrics import log_loss
from torchvision.transforms import v2

from fundus.cli.compose import compose
from fundus.core.errors import UserError
from fundus.models.pretrained import create_network
from fundus.models.spec import BackboneConfig
from fundus.training.checkpoint import EpochSelection
from fundus.training.components import build_loss
from fundus.training.data.dataset import Batch
from fundus.training.data.mixing import mix_batch
from fundus.training.objectives import MulticlassObjective, MultilabelObjective
from fundus.training.optimizers import build_optimizer
from fundus.training.specs.settings import PASSED_TRAINER_ARGUMENTS, REJECTED_TRAINER_ARGUMENTS, TrainerSettings
from tests.helpers import QUICK, capture_cli_error, get_table_overrides, run_cli

NAN = float("nan")
STAGE = "recipe.stages.finetune"
FOUR_EPOCHS = ["trainer.max_epochs=null", f"{STAGE}.epochs=4"]


class Interrupted(Exception):
    pass


class StatefulCallback(Callback):
    """Shrinks the head by an amount that depends on its state, and records each epoch's samples."""

    interrupt_at = None
    samples = []

    def __init__(self):
        self.step_count = 0

    def on_train_batch_start(self, trainer, pl_module, batch, batch_idx):
        if (trainer.current_epoch, batch_idx) == self.interrupt_at:
            raise Interrupted
        self.step_count += 1
        self.samples.append(tuple(batch.indices.tolist()))
        pl_module.network.head.weight.data *= 1 - 1e-3 * self.step_count

    def state_dict(self):
        return {"step_count": self.step_count}

    def load_state_dict(self, state):
        self.step_count = state["step_count"]


class StopOnce(Callback):
    def on_train_epoch_end(self, trainer, pl_module):
        trainer.should_stop |= trainer.current_epoch == 1


STATEFUL = f"callbacks.stateful._target_={__name__}.StatefulCallback"


def compute_loss(overrides, objective, logits, targets):
    loss = build_loss(compose("train", overrides).loss, objective, np.ones(logits.shape[1]))
    return loss.compute_loss(logits, torch.tensor(targets))


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [  # p is 0.75 for the positive and 0.5 for the negative
        (["loss=focal"], -(0.25**2) * math.log(0.75) - 0.5**2 * math.log(0.5)),
        (["loss=asymmetric"], -0.25 * math.log(0.75) - 0.45**4 * math.log(0.55)),
        (["loss.label_smoothing=0.2"], -0.9 * math.log(0.75) - 0.1 * math.log(0.25) - math.log(0.5)),
    ],
)
def test_multilabel_loss_matches_its_formula_and_ignores_unknown_labels(overrides, expected):
    logits = torch.tensor([[math.log(3), 0.0, 5.0]], requires_grad=True)
    loss = compute_loss(overrides, MultilabelObjective(), logits, [[1, 0, NAN]])
    loss.backward()
    assert loss.item() == pytest.approx(expected / 3, abs=1e-6)
    assert logits.grad.isfinite().all()
    assert logits.grad[0, 2] == 0


@pytest.mark.parametrize(
    ("name", "expected"), [("focal", -(0.25**2) * math.log(0.75)), ("asymmetric", -0.25 * math.log(0.75))]
)
def test_multiclass_loss_matches_its_formula_and_ignores_unlabeled_images(name, expected):
    logits = torch.tensor([[math.log(3), 0.0], [1.0, 2.0]], requires_grad=True)
    loss = compute_loss([f"loss={name}"], MulticlassObjective(), logits, [[1, 0], [NAN, NAN]])
    loss.backward()
    assert loss.item() == pytest.approx(expected / 2, abs=1e-6)
    assert logits.grad[1].tolist() == [0, 0]


@pytest.mark.parametrize("transform", [v2.MixUp(alpha=5.0), v2.CutMix(alpha=5.0)])
def test_mixing_gives_pixels_and_every_kind_of_target_the_same_share(transform):
    torch.manual_seed(0)
    images = torch.tensor([0, 200], dtype=torch.uint8).view(2, 1, 1, 1).expand(2, 32, 32, 3)
    column = torch.tensor([[0.0], [1.0]])
    targets = torch.tensor([[0, NAN], [1, 1]])
    mixed = mix_batch(Batch(images, targets, torch.arange(2), 8 * column, column), transform)
    share = mixed.images[0].float().mean().item() / 200
    assert 0.02 < share < 0.98
    shares = [mixed.targets[0, 0], mixed.teacher_logits[0, 0] / 8, mixed.auxiliary_targets[0, 0]]
    assert shares == pytest.approx([share] * 3, abs=0.005)
    assert mixed.targets[:, 1].isnan().all()


def test_layer_decay_scales_each_block_and_drop_path_reaches_timm():
    network = create_network(BackboneConfig(name="test_vit", pretrained=False, drop_path=0.2), 32, 1)
    factory = lambda groups: torch.optim.AdamW(groups, lr=1.0, weight_decay=0.05)  # noqa: E731
    optimizer = build_optimizer(factory, network, network.backbone, None, 0.5)
    groups = {parameter: group for group in optimizer.param_groups for parameter in group["params"]}
    rates = [groups[block.attn.qkv.weight]["lr"] for block in network.backbone.blocks]
    assert np.divide(rates[:-1], rates[1:]).tolist() == [0.5] * (len(rates) - 1)
    assert groups[network.head.weight]["lr"] == 1
    assert len(groups) == len(list(network.parameters()))
    last_block = network.backbone.blocks[-1]
    assert [groups[parameter]["weight_decay"] for parameter in last_block.attn.qkv.parameters()] == [0.05, 0]
    assert last_block.drop_path1.drop_prob == pytest.approx(0.2)


def test_every_trainer_argument_is_passed_or_rejected_with_a_reason():
    known = {*TrainerSettings.model_fields, *PASSED_TRAINER_ARGUMENTS, *REJECTED_TRAINER_ARGUMENTS}
    assert set(inspect.signature(Trainer).parameters) <= known
    with pytest.raises(UserError, match="bundle would not reproduce"):
        compose("train", ["trainer.limit_val_batches=2"])


@pytest.mark.parametrize("callbacks", ["none", "ema"])
def test_bundle_reproduces_the_selected_epochs_validation_metric(callbacks, sheet, tmp_path):
    options = [f"callbacks={callbacks}", "calibrate=false", f"{STAGE}.optimizer.lr=0.02"]
    run_cli("train", *QUICK, *get_table_overrides(sheet), *FOUR_EPOCHS, *options, f"out={tmp_path}")
    val = pd.read_csv(tmp_path / "predictions.csv").query("split == 'val'")
    selected = pd.read_csv(tmp_path / "history.csv").query("best").iloc[0]
    assert selected["val/loss"] == pytest.approx(log_loss(val["y_abnormal"], val["p_abnormal"]), abs=1e-5)
    metrics = json.loads((tmp_path / "metrics.json").read_text())
    assert selected["val/auroc"] == pytest.approx(metrics["val"]["overall"]["auroc"]["value"], abs=1e-4)


@pytest.mark.parametrize(
    "options",
    [
        ["callbacks=ema", "mixing=mixup", "trainer.limit_train_batches=3", "datamodule.num_workers=1"],
        [  # a stop that is requested after the second epoch, and deferred until the third
            *("callbacks.stop._target_=tests.test_components.StopOnce", "trainer.min_epochs=3"),
        ],
        [f"+{STAGE}.scheduler={{_target_:torch.optim.lr_scheduler.ReduceLROnPlateau,patience:0,threshold:0.9}}"],
    ],
)
def test_interrupted_run_with_a_stateful_callback_ends_with_the_same_weights(options, sheet, tmp_path, monkeypatch):
    command = ["train", *QUICK, *get_table_overrides(sheet), *FOUR_EPOCHS, STATEFUL, f"+{STAGE}.keep=last", *options]
    monkeypatch.setattr(StatefulCallback, "samples", [])
    run_cli(*command, f"out={tmp_path / 'whole'}")
    assert len(set(StatefulCallback.samples)) == len(StatefulCallback.samples)  # no epoch repeats another's batches
    monkeypatch.setattr(StatefulCallback, "interrupt_at", (2, 1))
    with pytest.raises(Interrupted):
        run_cli(*command, f"out={tmp_path / 'resumed'}")
    monkeypatch.setattr(StatefulCallback, "interrupt_at", (0, 0))
    run_cli(*command, f"out={tmp_path / 'resumed'}")
    whole, resumed = ((tmp_path / name / "bundle/member-0.safetensors").read_bytes() for name in ("whole", "resumed"))
    assert whole == resumed
    assert pd.read_csv(tmp_path / "resumed/history.csv")["train/lr"].nunique() > 1


@pytest.mark.parametrize(
    ("options", "epoch_count"),
    [
        (
            ["callbacks=early_stopping", "callbacks.early_stopping.patience=1", "callbacks.early_stopping.min_delta=9"],
            2,
        ),
        (["trainer.limit_train_batches=2", "trainer.max_steps=5"], 3),
    ],
)
def test_stage_stops_early_and_any_lightning_logger_gets_its_epochs(options, epoch_count, sheet, tmp_path):
    logger = "logger._target_=lightning.pytorch.loggers.CSVLogger"
    run_cli("train", *QUICK, *get_table_overrides(sheet), *FOUR_EPOCHS, *options, logger, f"out={tmp_path}")
    assert len(pd.read_csv(tmp_path / "history.csv")) == epoch_count
    logged = pd.read_csv(tmp_path / "lightning_logs/version_0/metrics.csv")
    assert logged.dropna(subset="train/auroc")["step"].tolist() == list(range(1, epoch_count + 1))
    assert logged["final/test/auroc"].count() == 1


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("loss._target_=missing.Loss", "Cannot use loss"),
        ("loss._target_=torch.nn.NLLLoss", "Cannot use loss"),
        ("callbacks.mine._target_=torch.nn.ReLU", "subclass of lightning.Callback"),
        ("metrics.curve._target_=torchmetrics.ConfusionMatrix", "Cannot use metrics.curve"),
        ("monitor=val/f1", "not logged"),
        (f"+{STAGE}.optimizer.momentum=0.9", f"Cannot use {STAGE}.optimizer"),
        ("loss._target_=torch.nn.CrossEntropyLoss", "gradient is zero"),
        ("callbacks.swa={_target_:lightning.pytorch.callbacks.StochasticWeightAveraging,swa_lrs:0.1}", "callbacks=ema"),
        ("trainer.profiler=fast", "Cannot use trainer"),
    ],
)
def test_unusable_component_fails_before_images_are_cached(override, message, sheet, tmp_path, monkeypatch):
    monkeypatch.setenv("FUNDUS_CACHE", str(tmp_path / "cache"))
    assert message in capture_cli_error(
        "train", *QUICK, *get_table_overrides(sheet), override, f"out={tmp_path / 'run'}"
    )
    assert not list(tmp_path.glob("cache/*/pixels-*/*"))


def test_text_arguments_of_the_users_classes_are_not_shared():
    config = compose(
        "train", ["callbacks.save._target_=my.Saver", "callbacks.save.directory=ward7", "callbacks.save.n=3"]
    )
    shared = config.dump_shareable_settings()["callbacks"]["save"]
    assert (shared["_target_"], shared["n"]) == ("my.Saver", 3)
    assert "ward7" not in json.dumps(config.dump_shareable_settings()) + config.out.name


def test_users_file_with_a_built_in_name_is_rejected(tmp_path):
    (tmp_path / "loss").mkdir()
    (tmp_path / "loss/focal.yaml").write_text("_target_: my.Loss")
    with pytest.raises(UserError, match="built-in loss=focal"):
        compose("train", ["loss=focal"], tmp_path)


def test_float32_noise_does_not_select_the_epoch():
    history = [{"val/auroc": 0.86666667, "val/loss": 0.5}, {"val/auroc": 0.86666673, "val/loss": 0.6}]
    assert EpochSelection("best", "val/auroc", "max").select_epoch(history) == 0
