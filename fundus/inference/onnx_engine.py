"""Run one member of a bundle with ONNX Runtime, on the CPU."""

import numpy as np
import onnxruntime
from numpy.typing import NDArray

from fundus.core.parallel import count_available_cores
from fundus.imaging.formats.decode import Pixels

INPUT_NAME, OUTPUT_NAMES = "pixels", ["logits", "embeddings"]


class OnnxEngine:
    def __init__(self, graph: bytes, thread_count: int | None = None) -> None:
        """The engine is thread-safe. Each call uses `thread_count` intra-op threads, by default one per core."""
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = thread_count or count_available_cores()
        options.log_severity_level = 3  # errors only
        options.add_session_config_entry("session.force_spinning_stop", "1")  # no busy-waiting between calls
        self._session = onnxruntime.InferenceSession(graph, options, ["CPUExecutionProvider"])

    def __call__(self, pixels: Pixels) -> tuple[NDArray[np.float32], NDArray[np.float32]]:
        """Return logits and embeddings."""
        logits, embeddings = self._session.run(OUTPUT_NAMES, {INPUT_NAME: pixels})
        return logits, embeddings
