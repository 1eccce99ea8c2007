"""Find images of the same eye: a nearest-neighbor search of descriptors, verified by registration."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fundus.audit.vessels import TEMPLATE_SIZE, MatchKind, VesselFeatures, match_templates
from fundus.core.console import track_progress
from fundus.core.parallel import map_in_processes
from fundus.imaging.formats.decode import Pixels
from fundus.imaging.quality import FloatImage

Flip = tuple[int, int]  # the slice steps of rows and columns

_HORIZONTAL_FLIPS: list[Flip] = [(1, 1), (1, -1)]
_ALL_FLIPS: list[Flip] = [*_HORIZONTAL_FLIPS, (-1, 1), (-1, -1)]
_MAX_SCORES_PER_BATCH = 8_000_000
_GLOBAL_CANDIDATE_COUNT, _DISC_CANDIDATE_COUNT = 2, 3  # per image


class MatchedPair(NamedTuple):
    a: int
    b: int
    kind: MatchKind
    score: float


class Candidate(NamedTuple):
    b: int
    flip: Flip
    by_disc: bool  # proposed by the disc descriptor, so registration starts with the optic discs aligned


class Comparison(NamedTuple):
    """One image's candidates, with all the pixels that another process needs to verify them."""

    a: int
    template: Pixels
    candidates: list[tuple[int, Pixels, tuple[int, int]]]  # index, flipped template, and the initial shift


@dataclass(frozen=True)
class Descriptors:
    templates: Pixels  # may be memory-mapped
    global_descriptors: FloatImage
    disc_descriptors: FloatImage
    disc_centers: NDArray[np.int64]

    @classmethod
    def from_templates(cls, templates: Pixels) -> "Descriptors":
        results = track_progress(
            map_in_processes(_compute_descriptors, map(np.array, templates), len(templates)),
            len(templates),
            "Tracing vessels",
        )
        global_descriptors, disc_descriptors, disc_centers = map(np.array, zip(*results, strict=True))
        return cls(templates, global_descriptors[..., None], disc_descriptors, disc_centers)


def _compute_descriptors(template: Pixels) -> tuple[FloatImage, FloatImage, tuple[int, int]]:
    features = VesselFeatures(template)
    return features.compute_global_descriptor(), features.compute_disc_descriptor(), features.disc_center


def find_duplicate_pairs(templates: Pixels, patients: NDArray[np.intp]) -> list[MatchedPair]:
    """Return the `same_eye` pairs across patients, and all `same_photograph` pairs."""
    descriptors = Descriptors.from_templates(templates)
    pairs = _verify_pairs(descriptors, descriptors, _find_candidates(descriptors, descriptors, patients))
    return [pair for pair in pairs if pair.kind == "same_photograph" or patients[pair.a] != patients[pair.b]]


def find_matching_pairs(templates: Pixels, reference_templates: Pixels) -> list[MatchedPair]:
    """Return the pairs in which `templates[a]` and `reference_templates[b]` show the same eye."""
    queries, references = Descriptors.from_templates(templates), Descriptors.from_templates(reference_templates)
    return list(_verify_pairs(queries, references, _find_candidates(queries, references, None)))


def _find_candidates(
    queries: Descriptors, references: Descriptors, patients: NDArray[np.intp] | None
) -> list[set[Candidate]]:
    candidates: list[set[Candidate]] = [set() for _ in queries.templates]
    for by_disc, neighbors in [
        (
            False,
            _find_nearest_neighbors(
                queries.global_descriptors,
                references.global_descriptors,
                _ALL_FLIPS,
                _GLOBAL_CANDIDATE_COUNT,
                patients,
                include_same_patient=True,
            ),
        ),
        (
            True,
            _find_nearest_neighbors(
                queries.disc_descriptors,
                references.disc_descriptors,
                _HORIZONTAL_FLIPS,
                _DISC_CANDIDATE_COUNT,
                patients,
                include_same_patient=False,
            ),
        ),
    ]:
        for a, b, flip in neighbors:
            first, second = sorted([a, b]) if queries is references else (a, b)
            candidates[first].add(Candidate(second, flip, by_disc))
    return candidates


def _find_nearest_neighbors(
    queries: FloatImage,
    references: FloatImage,
    flips: list[Flip],
    neighbor_count: int,
    patients: NDArray[np.intp] | None,
    include_same_patient: bool,
) -> Iterator[tuple[int, int, Flip]]:
    """Yield (query index, reference index, flip) for each query's nearest neighbors among other patients.

    A patient's own images would otherwise displace them. `include_same_patient` adds the nearest image of any patient.
    """
    mean_descriptor = np.mean(
        [_flip_descriptors(references.mean(axis=0, keepdims=True), flip) for flip in flips], axis=0
    )
    reference_vectors, batch_size = (
        _normalize_descriptors(references - mean_descriptor),
        max(16, min(512, _MAX_SCORES_PER_BATCH // len(references))),
    )
    for start in range(0, len(queries), batch_size):
        query_vectors = np.stack(
            [
                _normalize_descriptors(_flip_descriptors(queries[start : start + batch_size], flip) - mean_descriptor)
                for flip in flips
            ]
        )
        rows = np.arange(query_vectors.shape[1])
        scores = query_vectors[0] @ reference_vectors.T
        for flipped_vectors in query_vectors[1:]:
            np.maximum(scores, flipped_vectors @ reference_vectors.T, out=scores)
        for rank in range(-1 if include_same_patient else 0, neighbor_count):
            if patients is not None and rank < 0:
                scores[rows, start + rows] = -np.inf
            elif patients is not None and rank == 0:
                scores[patients[start + rows, None] == patients] = -np.inf
            best_indices = scores.argmax(axis=1)
            best_flips = np.einsum("frd,rd->fr", query_vectors, reference_vectors[best_indices]).argmax(axis=0)
            for row in np.flatnonzero(np.isfinite(scores[rows, best_indices])).tolist():
                yield start + row, int(best_indices[row]), flips[best_flips[row]]
            if rank >= 0:
                scores[rows, best_indices] = -np.inf


def _verify_pairs(
    queries: Descriptors, references: Descriptors, candidates: list[set[Candidate]]
) -> Iterator[MatchedPair]:
    def build_comparison(a: int) -> Comparison:
        candidate_templates = []
        for b, (row_step, column_step), by_disc in sorted(candidates[a]):
            x, y = references.disc_centers[b]
            shift = (
                np.array([x if column_step > 0 else TEMPLATE_SIZE - 1 - x, y]) - queries.disc_centers[a]
                if by_disc
                else (0, 0)
            )
            candidate_templates.append(
                (b, np.array(references.templates[b][::row_step, ::column_step]), (shift[0], shift[1]))
            )
        return Comparison(a, np.array(queries.templates[a]), candidate_templates)

    results = map_in_processes(_verify_candidates, map(build_comparison, range(len(candidates))), len(candidates))
    for pairs in track_progress(results, len(candidates), "Comparing eyes"):
        yield from pairs


def _verify_candidates(comparison: Comparison) -> list[MatchedPair]:
    features, pairs = VesselFeatures(comparison.template), dict[int, MatchedPair]()
    for b, template, shift in comparison.candidates:
        if b not in pairs and (match := match_templates(features, VesselFeatures(template), shift)):
            pairs[b] = MatchedPair(comparison.a, b, *match)
    return list(pairs.values())


def _flip_descriptors(descriptors: FloatImage, flip: Flip) -> FloatImage:
    """A flip along one axis also negates the second channel, which is the diagonal orientation component."""
    signs = np.array([1, flip[0] * flip[1]], np.float32)[: descriptors.shape[-1]]
    return descriptors[:, :: flip[0], :: flip[1]] * signs


def _normalize_descriptors(descriptors: FloatImage) -> FloatImage:
    rows = descriptors.reshape(len(descriptors), -1)
    return rows / (np.linalg.norm(rows, axis=1, keepdims=True) + 1e-9)
