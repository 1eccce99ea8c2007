"""Convert a member's network to an ONNX graph from uint8 pixels to logits and embeddings."""

import io
import warnings

import numpy as np
import onnx
import torch
from torch import Tensor, nn

from fundus.imaging.formats.decode import Pixels
from fundus.imaging.phantom.camera import draw
from fundus.inference.onnx_engine import INPUT_NAME, OUTPUT_NAMES, OnnxEngine
from fundus.inference.onnx_manifest import OPSET, OnnxConversionError
from fundus.inference.torch_engine import TorchEngine
from fundus.models.network import Network

PROBABILITY_TOLERANCE = 1e-4  # the largest accepted difference in a probability


class _ExportWrapper(nn.Module):
    def __init__(self, network: Network) -> None:
        super().__init__()
        self.network = network

    def forward(self, pixels: Tensor) -> tuple[Tensor, Tensor]:
        embeddings = self.network.compute_embeddings(pixels)
        return self.network.compute_logits(embeddings), embeddings


def generate_synthetic_images(image_size: int, image_count: int) -> Pixels:
    """Generate synthetic fundus images, so that verifying a conversion needs no patient data."""
    findings = [[], ["dr"], ["amd", "glaucoma"], ["patchy_3"]]
    return np.stack([draw(findings[seed % 4], seed=seed, side=image_size).image for seed in range(image_count)])


def convert_to_onnx(engine: TorchEngine) -> bytes:
    """Serialize the network of a CPU `engine`, and verify its logits at a batch size other than the traced one."""
    architecture_name = engine.network.architecture.name
    pixels = generate_synthetic_images(engine.input_shape[0], 3)
    buffer = io.BytesIO()
    try:
        with warnings.catch_warnings(action="ignore"), torch.no_grad():
            # Tracing takes a second or two, where torch.export takes ten times that.
            torch.onnx.export(
                _ExportWrapper(engine.network).eval(),
                (torch.from_numpy(pixels[:1]),),
                buffer,  # type: ignore[arg-type]
                input_names=[INPUT_NAME],
                output_names=OUTPUT_NAMES,
                dynamic_axes={key: {0: "batch"} for key in (INPUT_NAME, *OUTPUT_NAMES)},
                opset_version=OPSET,
                dynamo=False,
            )
        model = onnx.load_from_string(buffer.getvalue())
        onnx.helper.strip_doc_string(model)  # doc strings can contain local paths
        content: bytes = model.SerializeToString()
        onnx_logits = OnnxEngine(content)(pixels[1:])[0]
    except Exception as error:  # the exporter and the runtime raise many exception types
        raise OnnxConversionError(f"{architecture_name} cannot be converted to ONNX: {str(error)[:300]}") from error
    if not np.allclose(onnx_logits, engine(pixels[1:])[0], rtol=1e-4, atol=2 * PROBABILITY_TOLERANCE):
        raise OnnxConversionError(f"{architecture_name} outputs different logits in ONNX Runtime and PyTorch.")
    return content
