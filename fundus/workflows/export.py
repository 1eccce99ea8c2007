"""`fundus export`: a bundle with its networks as ONNX, which `fundus predict` runs without torch."""

import hashlib
from pathlib import Path

import numpy as np

from fundus.config.base import ExportConfig
from fundus.core.console import print_message
from fundus.core.errors import UserError
from fundus.core.files import write_atomic, write_json
from fundus.inference import onnx_manifest
from fundus.inference.bundle import Bundle
from fundus.inference.onnx_engine import OnnxEngine
from fundus.inference.onnx_export import PROBABILITY_TOLERANCE, convert_to_onnx, generate_synthetic_images
from fundus.inference.predictor import Predictor

_PROBE_COUNT = 4
_USAGE_NOTES = {
    "opset": onnx_manifest.OPSET,
    "members": "The graphs are in the order of `members` in bundle.json, which holds all that is named below.",
    "input": "`pixels`: uint8 RGB, (batch, size, size, 3), under the member's `preprocess`. The graph normalizes them.",
    "logits": "A column for each of the member's `classes`. If it is `mirrored`, average with the mirror image's.",
    "combining": "For each of `task.classes`, take the mean logit of the members that have it.",
    "calibration": "Take `slope * logit + intercept`; then softmax if `task.kind` is multiclass, else sigmoid.",
    "decision": (
        "The most probable class if multiclass; else each class whose probability reaches its threshold's `value`."
    ),
    "status": "The graphs do not assess quality or scope. fundus predict does.",
}


def export(config: ExportConfig) -> Path:
    """Export `config.bundle`. Returns the output directory, which is itself a bundle."""
    predictor, output_directory = Predictor(config.bundle, "cpu"), config.out
    bundle = predictor.bundle
    if (output_directory / "bundle.json").exists() and _verify_export(output_directory, bundle):
        print_message(f"{output_directory} holds this export, finished. Nothing was changed.")
        return output_directory

    onnx_models = [convert_to_onnx(engine) for engine in predictor.engines]
    probe_images = {
        preprocess: generate_synthetic_images(preprocess.size, _PROBE_COUNT) for preprocess in predictor.preprocessings
    }
    batch = [
        {preprocess: images[index] for preprocess, images in probe_images.items()} for index in range(_PROBE_COUNT)
    ]
    torch_probabilities, onnx_probabilities = (
        predictor.compute_probabilities(
            np.stack([outputs.logits for outputs in predictor.predict_batch(batch, engines)])
        )
        for engines in (predictor.engines, [OnnxEngine(onnx_model) for onnx_model in onnx_models])
    )
    if not (max_difference := float(np.abs(torch_probabilities - onnx_probabilities).max())) <= PROBABILITY_TOLERANCE:
        raise UserError(
            f"An ONNX probability differs from PyTorch's by {max_difference:.1g}, more than {PROBABILITY_TOLERANCE:g}. "
            "Nothing was written."
        )

    output_directory.mkdir(parents=True, exist_ok=True)
    bundle.copy_weights(config.bundle, output_directory)  # for heatmaps and fine-tuning
    graphs = []
    for member, onnx_model in zip(bundle.members, onnx_models, strict=True):
        graph_path = (output_directory / member.weights).with_suffix(".onnx")
        write_atomic(graph_path, onnx_model)
        graphs.append(
            onnx_manifest.OnnxGraphRecord(
                file=graph_path.name, sha256=hashlib.sha256(onnx_model).hexdigest(), of_weights=member.sha256
            )
        )
    description = onnx_manifest.OnnxManifest(graphs=tuple(graphs), largest_difference=max_difference, use=_USAGE_NOTES)
    write_json(output_directory / onnx_manifest.MANIFEST_FILE_NAME, description.model_dump(mode="json"))
    bundle.save(output_directory)  # written last: bundle.json marks the export as complete
    print_message(
        f"{output_directory} holds the model as ONNX. Its probabilities are within {max_difference:.0e} of PyTorch's."
    )
    return output_directory


def _verify_export(directory: Path, bundle: Bundle) -> bool:
    """Return whether the export of `bundle` has all its files. Raises if they are damaged or another bundle's."""
    if not (directory / onnx_manifest.MANIFEST_FILE_NAME).exists() or Bundle.load(directory) != bundle:
        raise UserError(f"{directory} holds a bundle that is not an export of this one. Give another out=.")
    try:
        onnx_manifest.OnnxManifest.read_graphs(directory, bundle)
        for member in bundle.members:
            member.read_weights(directory)
    except FileNotFoundError:
        return False
    return True
