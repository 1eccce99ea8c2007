"""Save trained networks as a bundle, calibrate it and set its thresholds on `val`, and score the splits with it."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import safetensors.torch
import timm
import torch

import fundus
from fundus.config.commands import redact_local_paths
from fundus.inference.bundle import Bundle, Member
from fundus.inference.predictor import Predictor
from fundus.inference.scope import Scope
from fundus.stats.decisions.calibration import fit_class_calibrations
from fundus.stats.decisions.thresholds import choose_thresholds
from fundus.stats.predictions import Predictions
from fundus.stats.probabilities import Calibration
from fundus.training.runner import TrainedMember
from fundus.workflows.steps.scoring import ScoredImages, write_results
from fundus.workflows.train.job import TrainingJob


class ExportedBundle(NamedTuple):
    predictor: Predictor  # of the bundle as it was saved
    val: ScoredImages


def export_bundle(job: TrainingJob, members: Mapping[str, TrainedMember], provenance: dict[str, Any]) -> ExportedBundle:
    """With no `members`, the weights are those of the `init` bundle."""
    config, directory = job.config, job.config.out / "bundle"
    kept_members = [member for member in members.values() if member.recipe.kept]
    stored_members = tuple(_save_member(job, index, member) for index, member in enumerate(kept_members))
    if job.initial_model and not members:
        job.initial_model.bundle.copy_weights(job.initial_model.bundle_directory, directory)
        stored_members = job.initial_model.bundle.members
    bundle = Bundle(task=job.targets.task, members=stored_members, provenance=_build_provenance(job) | provenance)
    predictor = Predictor(directory, config.trainer.accelerator, bundle)
    val = ScoredImages.from_cache(predictor, job.images, job.cohort.table[job.cohort.table["split"] == "val"])

    def update_bundle(**fields: object) -> Predictions:
        predictor.bundle = predictor.bundle.model_copy(update=fields)
        return val.build_predictions(predictor, job.targets)

    predictions = update_bundle(scope=Scope.from_qualities(val.qualities))
    calibration = (
        fit_class_calibrations(val.logits, predictions)
        if config.calibrate
        else _restore_adjustment(bundle, kept_members)
    )
    predictions, inherited_thresholds = update_bundle(calibration=calibration), {}
    if job.initial_model and not members:
        predictor.bundle = job.initial_model.restore_scarce_classes(predictor.bundle, predictions)
        predictions, inherited_thresholds = update_bundle(), predictor.bundle.thresholds
    update_bundle(thresholds=choose_thresholds(predictions, config.thresholds, inherited_thresholds))
    predictor.bundle.save(directory)
    predictor.bundle = Bundle.load(directory)
    return ExportedBundle(predictor, val)


def score_splits(job: TrainingJob, exported: ExportedBundle) -> tuple[Predictions, dict[str, Any]]:
    """Write the predictions, the metrics and the report."""
    splits = ["val", "test"] if job.config.score_test else ["val"]
    table = job.cohort.table[job.cohort.table["split"].isin(splits)]
    scored = exported.val.extend_to(exported.predictor, job.images, table)
    return write_results(job.config, exported.predictor, scored, job.targets, job.images)


def _save_member(job: TrainingJob, index: int, member: TrainedMember) -> Member:
    recipe, network = member.recipe, member.network
    weights = safetensors.torch.save({name: value.cpu().contiguous() for name, value in network.state_dict().items()})
    fields = {"architecture": network.architecture, "preprocess": recipe.preprocess, "classes": recipe.classes}
    return Member.save_weights(job.config.out / "bundle", index, weights, mirrored=recipe.mirrored, **fields)


def _build_provenance(job: TrainingJob) -> dict[str, object]:
    recipes = {name: redact_local_paths(member.model_dump(mode="json")) for name, member in job.members.items()}
    discarded_recipes = {name: recipe for name, recipe in recipes.items() if not job.members[name].kept}
    kept_recipes = [recipe for name, recipe in recipes.items() if name not in discarded_recipes]
    image_counts = {split: int(count) for split, count in job.cohort.table["split"].value_counts().items()}
    if job.target_digests:
        image_counts["target"] = len(job.target_digests)
    optional_fields = {
        "helpers": discarded_recipes,
        "rules": job.cohort.rules,
        "init": job.initial_model and job.initial_model.provenance,
    }
    return {
        "versions": {module.__name__: str(module.__version__) for module in (fundus, torch, timm)},
        "images": image_counts,
        "settings": job.config.dump_shareable_settings(),
        "members": job.initial_model.bundle.provenance["members"]
        if job.initial_model and not kept_recipes
        else kept_recipes,
    } | {key: value for key, value in optional_fields.items() if value}


def _restore_adjustment(bundle: Bundle, members: list[TrainedMember]) -> dict[str, Calibration]:
    """With `calibrate=false` the model is as it was trained, so the logit adjustment from balancing is added back."""
    adjustments = bundle.combine_logits([member.logit_adjustment[None] for member in members])[0]
    return {
        name: Calibration(intercept=adjustment, method="off")
        for name, adjustment in zip(bundle.task.classes, adjustments, strict=True)
    }
