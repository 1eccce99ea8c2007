"""Compute logits, embeddings and probabilities from preprocessed images. Every reported score is computed here."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from importlib.metadata import version
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from fundus.core.console import print_message, track_progress
from fundus.core.errors import UserError
from fundus.core.files import compute_fingerprint, write_atomic
from fundus.core.parallel import count_available_cores, map_in_threads
from fundus.imaging.cache import PixelCache
from fundus.imaging.formats.decode import Pixels
from fundus.imaging.preprocess import Preprocess
from fundus.inference import onnx_manifest
from fundus.inference.bundle import Bundle, Member
from fundus.stats.probabilities import Calibration

if TYPE_CHECKING:
    from fundus.inference.torch_engine import TorchEngine

Engine = Callable[[Pixels], tuple[NDArray[np.float32], NDArray[np.float32]]]
Views = dict[Preprocess, Pixels]  # one image under each preprocessing that the members use
T = TypeVar("T")
Metadata = TypeVar("Metadata")

_PIXELS_PER_BATCH = 16 * 256**2
_MIN_PIXELS_FOR_CONVERSION = 150 * 256**2  # from here, ONNX Runtime saves more time than the conversion takes


class ModelOutputs(NamedTuple):
    logits: NDArray[np.float64]  # combined over the members, before calibration
    embeddings: NDArray[np.float32]  # concatenated over the members


class Predictor:
    def __init__(
        self, directory: Path | str, device: str = "auto", bundle: Bundle | None = None, cache_onnx: bool = False
    ) -> None:
        """`bundle` overrides `directory`'s `bundle.json`, as during tuning.

        With `cache_onnx`, networks are converted to ONNX even for few images, and cached for later processes.
        """
        self.directory = Path(directory).expanduser()
        self.device, self.cache_onnx = device, cache_onnx
        self.bundle = bundle or Bundle.load(self.directory)
        self.preprocessings = list(dict.fromkeys(member.preprocess for member in self.bundle.members))
        self._is_exported = (self.directory / onnx_manifest.MANIFEST_FILE_NAME).exists()
        self._onnx_engines: dict[tuple[int, tuple[int, ...]], list[Engine]] = {}  # by thread count and member indices

    @cached_property
    def engines(self) -> list["TorchEngine"]:
        from fundus.inference.torch_engine import TorchEngine

        return [TorchEngine(member, self.directory, self.device) for member in self.bundle.members]

    def compute_probabilities(self, logits: NDArray[np.float64]) -> NDArray[np.float64]:
        """Return calibrated probabilities."""
        calibrations = [self.bundle.calibration.get(name, Calibration()) for name in self.bundle.task.classes]
        slopes = [calibration.slope for calibration in calibrations]
        intercepts = [calibration.intercept for calibration in calibrations]
        return self.bundle.task.compute_probabilities(logits * slopes + intercepts)

    def predict_cached(self, cache: PixelCache, digests: Sequence[str]) -> Iterator[ModelOutputs]:
        """Yield the outputs for the images that `cache` holds under `digests`, in order."""
        partitions = [cache.get_partition(preprocess) for preprocess in self.preprocessings]

        def read_views(digest: str) -> tuple[Views, None]:
            return {partition.preprocess: partition.read_pixels(digest) for partition in partitions}, None

        results = track_progress(self.predict_stream(read_views, digests, len(digests)), len(digests), "Scoring")
        return (outputs for outputs, _ in results if outputs)

    def compute_embeddings(self, cache: PixelCache, digests: Sequence[str]) -> NDArray[np.float32]:
        return np.array([outputs.embeddings for outputs in self.predict_cached(cache, digests)])

    def predict_stream(
        self, prepare: Callable[[T], tuple[Views | None, Metadata]], items: Iterable[T], image_count: int
    ) -> Iterator[tuple[ModelOutputs | None, Metadata]]:
        """Yield outputs in order, while worker threads `prepare` later items. An item without views yields None."""
        onnx_engines = self._get_onnx_engines(image_count, range(len(self.bundle.members)))
        if not onnx_engines:
            for batch in self._iter_batches(map_in_threads(prepare, items)):
                batch_outputs = iter(self.predict_batch([views for views, _ in batch if views]))
                yield from ((next(batch_outputs) if views else None, metadata) for views, metadata in batch)
            return

        def predict_item(item: T) -> tuple[ModelOutputs | None, Metadata]:
            views, metadata = prepare(item)
            return self.predict_batch([views], onnx_engines)[0] if views else None, metadata

        # One image per core needs no synchronization, and its activations stay in that core's cache.
        yield from map_in_threads(predict_item, items)

    def compute_member_logits(
        self, member_index: int, images: Iterator[Pixels], image_count: int
    ) -> NDArray[np.float32]:
        """Return one member's logits for preprocessed `images`, without test-time augmentation."""
        if onnx_engines := self._get_onnx_engines(image_count, [member_index]):
            return np.concatenate(list(map_in_threads(lambda pixels: onnx_engines[0](pixels[None])[0], images)))
        return np.concatenate([self.engines[member_index](np.stack(batch))[0] for batch in self._iter_batches(images)])

    def predict_batch(self, batch: Sequence[Views], engines: Sequence[Engine] = ()) -> list[ModelOutputs]:
        """Run `batch` through `engines`, one per member. The default is the torch engines."""
        if not batch:
            return []
        pixels = {preprocess: np.stack([views[preprocess] for views in batch]) for preprocess in self.preprocessings}
        member_outputs = [
            _run_member(engine, member, pixels[member.preprocess])
            for member, engine in zip(self.bundle.members, engines or self.engines, strict=True)
        ]
        member_logits, member_embeddings = zip(*member_outputs, strict=True)
        logits = self.bundle.combine_logits(member_logits)
        if not np.isfinite(logits).all():
            raise UserError(f"The model in {self.directory} outputs logits that are not finite. Train it again.")
        return [ModelOutputs(*row) for row in zip(logits, np.hstack(member_embeddings), strict=True)]

    def _iter_batches(self, items: Iterator[T]) -> Iterator[list[T]]:
        max_image_size = max(preprocess.size for preprocess in self.preprocessings)
        batch_size = int(np.clip(_PIXELS_PER_BATCH // max_image_size**2, 1, 64))
        while batch := list(islice(items, batch_size)):
            yield batch

    def _get_onnx_engines(self, image_count: int, member_indices: Sequence[int]) -> list[Engine]:
        """Return an ONNX Runtime engine per member, or an empty list if torch is to be used."""
        if not self._should_use_onnx(image_count, member_indices):
            return []
        from fundus.inference.onnx_engine import OnnxEngine

        thread_count = max(1, count_available_cores() // max(image_count, 1))
        key = (thread_count, tuple(member_indices))
        if key not in self._onnx_engines:
            self._onnx_engines[key] = [OnnxEngine(graph, thread_count) for graph in self._load_graphs(member_indices)]
        return self._onnx_engines[key]

    def _should_use_onnx(self, image_count: int, member_indices: Sequence[int]) -> bool:
        """ONNX Runtime is faster than torch on a CPU, but it needs a conversion and does not use a GPU."""
        min_image_size = min(preprocess.size for preprocess in self.preprocessings)
        if image_count * min_image_size**2 >= _MIN_PIXELS_FOR_CONVERSION:
            return not self._uses_gpu
        if self.cache_onnx and self.device == "auto" and all(map(self._is_graph_cached, member_indices)):
            return True  # importing torch to detect a GPU would take longer than scoring so few images
        return (self._is_exported or self.cache_onnx) and not self._uses_gpu

    @cached_property
    def _uses_gpu(self) -> bool:
        if self.device == "cpu" or (self.device == "auto" and self._is_exported):
            return False
        from fundus.models.devices import choose_device

        return choose_device(self.device).type != "cpu"

    def _load_graphs(self, member_indices: Sequence[int]) -> list[bytes]:
        """Return the members' serialized ONNX graphs, or an empty list if one cannot be converted."""
        if self._is_exported:
            graphs = onnx_manifest.OnnxManifest.read_graphs(self.directory, self.bundle)
            return [graphs[index] for index in member_indices]
        try:
            return [self._load_or_convert_graph(index) for index in member_indices]
        except onnx_manifest.OnnxConversionError as error:
            print_message(f"{error}\nFalling back to PyTorch, which is slower.")
            return []

    def _get_graph_cache_path(self, member_index: int) -> Path:
        member = self.bundle.members[member_index].model_dump(mode="json")
        return (
            PixelCache().ensure_directory("onnx")
            / f"{compute_fingerprint([onnx_manifest.OPSET, version('onnxruntime'), member])}.onnx"
        )

    def _is_graph_cached(self, member_index: int) -> bool:
        with suppress(OSError):
            return self._get_graph_cache_path(member_index).exists()
        return False

    def _load_or_convert_graph(self, member_index: int) -> bytes:
        """Read the cached graph or convert the network. An inaccessible cache only repeats the conversion."""
        self.bundle.members[member_index].read_weights(self.directory)  # verifies the checksum, even on a cache hit
        with suppress(OSError):
            return self._get_graph_cache_path(member_index).read_bytes()
        from fundus.inference.onnx_export import convert_to_onnx

        graph = convert_to_onnx(self.engines[member_index])
        if self.cache_onnx:
            with suppress(OSError):
                write_atomic(self._get_graph_cache_path(member_index), graph, private=True)
        return graph


def _run_member(engine: Engine, member: Member, pixels: Pixels) -> tuple[NDArray[np.float32], NDArray[np.float32]]:
    """Return logits and embeddings. With `member.mirrored`, logits are averaged with those of a horizontal flip."""
    logits, embeddings = engine(pixels)
    if member.mirrored:
        flipped_logits, _ = engine(pixels[:, :, ::-1].copy())
        logits = (logits + flipped_logits) / 2
    return logits, embeddings
