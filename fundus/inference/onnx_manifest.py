"""The manifest `onnx.json`, which lists the ONNX graphs of an exported bundle."""

from pathlib import Path
from typing import Any

from pydantic import Field

from fundus.core.errors import UserError
from fundus.core.files import read_json
from fundus.core.spec import Spec
from fundus.inference.bundle import Bundle, read_verified_bytes

MANIFEST_FILE_NAME, FORMAT = "onnx.json", 1
OPSET = 17


class OnnxConversionError(UserError):
    """A network cannot be converted to ONNX, or the conversion changes its logits."""


class OnnxGraphRecord(Spec):
    file: str = Field(pattern=r"^[\w-]+\.onnx$")
    sha256: str
    of_weights: str  # the SHA-256 of the member weights that it was converted from


class OnnxManifest(Spec):
    format: int = FORMAT
    graphs: tuple[OnnxGraphRecord, ...]
    largest_difference: float  # the largest absolute difference from PyTorch's probabilities
    use: dict[str, Any]  # usage instructions for other programs

    @classmethod
    def read_graphs(cls, directory: Path, bundle: Bundle) -> list[bytes]:
        graphs = cls.parse(
            read_json(directory / MANIFEST_FILE_NAME, FORMAT), str(directory / MANIFEST_FILE_NAME)
        ).graphs
        if [graph.of_weights for graph in graphs] != [member.sha256 for member in bundle.members]:
            raise UserError(
                f"{directory / MANIFEST_FILE_NAME} belongs to another bundle: its weight checksums differ. "
                "Export the bundle again."
            )
        return [read_verified_bytes(directory / graph.file, graph.sha256) for graph in graphs]
