"""Describe how a bundle was trained, for the methods section."""

from collections.abc import Iterator
from typing import Any

from fundus.inference.bundle import Bundle

_TRAINER_LIMITS = ("max_steps", "max_time", "limit_train_batches")
_BALANCE_CLAUSES = {"none": "", "weights": ", with class weights", "sampling": ", with classes sampled equally often"}


def describe_training(bundle: Bundle) -> Iterator[str]:
    yield from _describe_provenance(bundle.provenance)
    if len(bundle.members) > 1:
        yield f"The model has {len(bundle.members)} networks; where several give a class, their logits are averaged."
    if any(member.mirrored for member in bundle.members):
        yield "Logits were averaged over each photograph and its mirror image."


def _describe_provenance(provenance: dict[str, Any]) -> Iterator[str]:
    """Describe each training run in `provenance`, starting with the earliest model."""
    if "init" in provenance:
        yield from _describe_provenance(provenance["init"]["before"])
        was_trained = "train" in provenance["images"]
        yield (
            "That model was then fine-tuned."
            if was_trained
            else "That model was then recalibrated, with its weights fixed."
        )
    if provenance.get("own_trainer"):
        images = provenance["images"]
        yield (
            f"The network {provenance['members'][0]['backbone']['name']} was trained by the user's own code, whose "
            f"settings are not recorded, with {images['train']:,} training and {images['val']:,} validation images."
        )
    elif "train" in provenance["images"]:
        yield from _describe_training_run(provenance)
    if run_count := provenance.get("joined"):
        yield (
            f"These counts are of one of {run_count} such runs, which were joined. Each network was calibrated on its "
            "own validation set, and thresholds were set on all of those."
        )


def _describe_training_run(provenance: dict[str, Any]) -> Iterator[str]:
    image_counts, settings = provenance["images"], provenance["settings"]
    classes_by_description: dict[str, list[str]] = {}
    for name, recipe in provenance.get("helpers", {}).items():
        classes_by_description.setdefault(_describe_member(recipe), []).append(f"the helper network {name}")
    for recipe in provenance["members"]:
        classes_by_description.setdefault(_describe_member(recipe), []).extend(recipe["classes"])
    for description, names in classes_by_description.items():
        yield (
            f"For {', '.join(dict.fromkeys(names))}: {description}" if len(classes_by_description) > 1 else description
        )
    monitor = "AUROC" if settings.get("monitor", "val/auroc") == "val/auroc" else settings["monitor"]
    subject = (
        "Unless stated otherwise, each"
        if any("keeping the last" in description for description in classes_by_description)
        else "Each"
    )
    yield (
        f"Training minimised {_describe_loss(settings)} on {image_counts['train']:,} images in batches of "
        f"{settings['datamodule']['batch_size']}, with seed {settings['seed']}, on {provenance['hardware']} "
        f"(PyTorch {provenance['versions']['torch']}, timm {provenance['versions']['timm']}). {subject} stage "
        f"kept the epoch with the best {monitor} on {image_counts['val']:,} validation images, "
        "or the lowest loss where that was tied or undefined."
    )
    if settings.get("mixing"):
        yield f"Except in domain adaptation, training batches were mixed by {_describe_component(settings['mixing'])}."
    if callbacks := settings.get("callbacks"):
        yield (
            f"Every stage ran with {', '.join(map(_describe_component, callbacks.values()))}, "
            "so its epochs are a maximum."
        )
    if limits := {key: value for key, value in settings["trainer"].items() if key in _TRAINER_LIMITS}:
        yield f"Every stage was limited by {_format_call('the trainer', limits)}."
    if "target" in image_counts:
        yield f"The target domain was given as {image_counts['target']:,} images without labels."


def _describe_loss(settings: dict[str, Any]) -> str:
    loss = dict(settings.get("loss", {}))
    label_smoothing = loss.pop("label_smoothing", 0)
    name = _describe_component(loss) if loss else "the cross-entropy"
    return f"{name} with label smoothing {label_smoothing:g}" if label_smoothing else name


def _describe_component(config: dict[str, Any]) -> str:
    arguments = {key: value for key, value in config.items() if value is not None}
    return _format_call(config["_target_"].rpartition(".")[2], arguments)


def _describe_member(recipe: dict[str, Any]) -> str:
    preprocess, backbone = recipe["preprocess"], recipe["backbone"]
    steps = []
    if preprocess["crop"]:
        steps.append("cropped to the field of view")
    if preprocess["pad"]:
        steps.append("padded to a square")
    steps.append("resized to {size} by {size} pixels with {resample} resampling".format(**preprocess))
    if preprocess["steps"]:
        steps.append("and enhanced by " + ", ".join(_format_call(step["name"], step) for step in preprocess["steps"]))
    transforms = [
        _format_call(name, arguments)
        for name, arguments in recipe["augment"]["transforms"].items()
        if arguments is not None
    ]
    head = f"a head of {backbone['hidden']} hidden units" if backbone.get("hidden") else "a linear head"
    regularization = (
        f", Gaussian noise of deviation {backbone['noise']:g} on its input in training" if backbone.get("noise") else ""
    )
    if backbone.get("drop_path"):
        regularization += f", drop path {backbone['drop_path']:g}"
    initial_weights = "its published pretrained weights" if backbone["pretrained"] else "random weights"
    if backbone["pretrained"] and backbone.get("weights"):
        is_published = backbone["weights"].startswith("hf-hub:")
        initial_weights = f"the weights at {backbone['weights']}" if is_published else "weights given as a local file"
    if recipe.get("start"):
        initial_weights = f"the trained network {recipe['start']}"
    if recipe.get("init") is not None:
        initial_weights = "the earlier model"
    network = backbone["name"]
    if backbone.get("title", "the backbone") != "the backbone":
        network += f" ({backbone['title']})"
    return (
        f"Photographs were {', '.join(steps)}. "
        f"Training images were {'augmented with ' + ', '.join(transforms) if transforms else 'not augmented'}. "
        f"The network was {network} with {head}{regularization} and dropout {backbone['dropout']:g}, "
        f"from {initial_weights}. "
        f"We trained {'; then '.join(_describe_stage(stage) for stage in recipe['stages'].values())}."
    )


def _describe_stage(stage: dict[str, Any]) -> str:
    layers = f"all but the first {stage['keep_early']:.0%} of its blocks" if stage["keep_early"] else "all layers"
    optimizer, schedule = map(_describe_component, [stage["optimizer"], stage.get("scheduler") or stage["schedule"]])
    epoch_size = f" of {stage['epoch_size']:,} images" if stage.get("epoch_size") else ""
    early_stopping = f", stopping after {stage['patience']} without improvement" if stage["patience"] else ""
    balance = _BALANCE_CLAUSES[stage["balance"]]
    if stage["balance"] != "none":
        balance += " and the logits shifted back afterwards"
    return (
        f"{'the head alone' if stage['train'] == 'head' else layers} for {stage['epochs']} "
        f"epoch{'s' if stage['epochs'] > 1 else ''}{epoch_size}{early_stopping}, "
        f"by {optimizer} on the schedule {schedule}{balance}"
        + "".join(f", {method}" for method in _describe_stage_options(stage))
    )


def _describe_stage_options(stage: dict[str, Any]) -> Iterator[str]:
    if stage.get("head_lr"):
        yield f"with a rate of {stage['head_lr']:g} for the head"
    if stage.get("layer_decay"):
        yield f"with layer-wise learning-rate decay {stage['layer_decay']:g}"
    if stage.get("auxiliary") and not (stage.get("adapt") or stage.get("distil")):
        yield "with any other findings of ten images or more as auxiliary targets"
    if stage.get("rollback_after") is not None:
        kept_fraction = stage["rollback_after"]
        yield f"after rolling all but the first {kept_fraction:.0%} of its blocks back to their initial weights"
    if hard_mining := stage.get("hard"):
        pool_clause = (
            f" of its own class or with {' or '.join(hard_mining['findings'])}" if hard_mining["findings"] else ""
        )
        draw_fraction, hard_fraction = hard_mining["draws"], hard_mining["share"]
        yield f"giving {draw_fraction:.0%} of the draws to the hardest {hard_fraction:.0%} of the images{pool_clause}"
    if adapt := stage.get("adapt"):
        step_count = adapt["repeats"]
        yield f"adapting to the target by maximum classifier discrepancy, with {step_count} backbone steps per batch"
    if distil := stage.get("distil"):
        yield (
            f"distilling {' and '.join(distil['teachers'])} at temperature {distil['temperature']:g} and weight "
            f"{distil['weight']:g}{', on target images too' if distil['on_target'] else ''}"
        )
    if stage.get("keep") == "last":
        yield "keeping the last epoch"


def _format_call(name: str, arguments: dict[str, Any]) -> str:
    argument_text = ", ".join(
        f"{key} {value}" for key, value in arguments.items() if key != "name" and not key.startswith("_")
    )
    return f"{name} ({argument_text})" if argument_text else name
