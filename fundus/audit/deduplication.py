"""Find pairs of rows in cached cohorts that show the same photograph or the same eye."""

import json
import tempfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from fundus.audit import duplicate_search, vessels
from fundus.cohort.cached_cohort import CachedCohort
from fundus.cohort.cohort import Cohort
from fundus.cohort.patient_keys import get_patient_keys
from fundus.core.files import compute_fingerprint, write_atomic
from fundus.core.parallel import map_in_threads
from fundus.core.tables import write_csv
from fundus.imaging import quality
from fundus.imaging.cache import PixelCache
from fundus.imaging.formats.decode import Pixels

DUPLICATE_SEARCH_PREPROCESS = quality.QUALITY_PREPROCESS  # the preprocessing that the images must be cached with

_COLUMNS = ["a", "b", "kind", "score"]


def load_templates(cache: PixelCache, digests: Sequence[str]) -> Pixels:
    """Return each image's vessel template, memory-mapped. A template is computed once and then cached."""
    shape, partition = (
        (len(digests), vessels.TEMPLATE_SIZE, vessels.TEMPLATE_SIZE),
        cache.get_partition(DUPLICATE_SEARCH_PREPROCESS),
    )
    directory = cache.ensure_directory(f"templates-{partition.directory.name}")

    def load_template(digest: str) -> bytes:
        path = directory / digest[:2] / digest
        if path.exists() and len(template := path.read_bytes()) == vessels.TEMPLATE_SIZE**2:
            return template
        template = vessels.extract_vessel_template(partition.read_pixels(digest)).tobytes()
        path.parent.mkdir(0o700, exist_ok=True)
        write_atomic(path, template, private=True, durable=False)
        return template

    with tempfile.TemporaryFile(dir=cache.ensure_directory("links")) as file:
        file.writelines(map_in_threads(load_template, digests))
        file.flush()
        return np.memmap(file, np.uint8, "r", shape=shape) if len(digests) else np.empty(shape, np.uint8)


def find_duplicate_pairs(cached: CachedCohort) -> pd.DataFrame:
    """Return row indices `a` and `b`, `kind` and `score`. The result is cached, so that a sweep searches once."""
    table = cached.table[["image", "patient", "_path"]].assign(digest=cached.digests)
    table = table[cached.failures.isna() & (table["patient"] != "")].sort_values(["digest", "patient", "image"])
    table = table.drop_duplicates(["_path", "patient"])
    unique_rows = table.drop_duplicates("digest")
    digests, patients = list(unique_rows["digest"]), pd.factorize(get_patient_keys(unique_rows))[0]
    cache = cached.cache  # the partition name changes with the version of the search code
    key = compute_fingerprint(
        [cache.get_partition(DUPLICATE_SEARCH_PREPROCESS).directory.name, digests, patients.tolist()]
    )
    pairs_path = cache.ensure_directory("links") / f"{key}.json"
    if not pairs_path.exists():
        pairs = duplicate_search.find_duplicate_pairs(load_templates(cache, digests), patients) if digests else []
        write_atomic(pairs_path, json.dumps(pairs), private=True)
    matches = [
        (unique_rows.index[a], unique_rows.index[b], kind, score)
        for a, b, kind, score in json.loads(pairs_path.read_bytes())
    ]
    row_by_digest = dict(zip(digests, unique_rows.index, strict=True))
    exact_copies = [
        (row_by_digest[digest], row, "same_photograph", 1.0)
        for row, digest in table["digest"].drop(unique_rows.index).items()
    ]
    return pd.DataFrame(exact_copies + matches, columns=_COLUMNS)


def find_overlap(cached: CachedCohort, other_templates: Pixels) -> pd.DataFrame:
    """As `find_duplicate_pairs`, but `b` is an index into `other_templates`."""
    table = cached.readable_rows
    digests = cached.get_digests(table)
    matches = (
        duplicate_search.find_matching_pairs(load_templates(cached.cache, digests), other_templates)
        if digests and len(other_templates)
        else []
    )
    return pd.DataFrame([pair._replace(a=table.index[pair.a]) for pair in matches], columns=_COLUMNS)


def find_cohort_overlap(cached: CachedCohort, other: CachedCohort) -> pd.DataFrame:
    """As `find_duplicate_pairs`, but `b` is a row index of `other`."""
    rows = other.readable_rows
    pairs = find_overlap(cached, load_templates(other.cache, other.get_digests(rows)))
    return pairs.assign(b=rows.index[pairs["b"].to_numpy(int)])


def exclude_patients_of_rows(cohort: Cohort, rows: Sequence[int], reason: str) -> Cohort:
    patients = get_patient_keys(cohort.table)
    return cohort.exclude_where(patients.isin(patients[list(rows)]), reason)


def describe_duplicate_pairs(pairs: pd.DataFrame, cohort_a: CachedCohort, cohort_b: CachedCohort) -> pd.DataFrame:
    """Add the image, patient, label and digest of both rows to `pairs`, and sort by descending score."""
    columns = {
        f"{name}_{suffix}": values[pairs[suffix]].to_numpy()
        for suffix, cached in [("a", cohort_a), ("b", cohort_b)]
        for name, values in cached.table[["image", "patient", "label"]].assign(digest=cached.digests).items()
    }
    described_pairs = pairs[["kind", "score"]].assign(**columns).round({"score": 3})
    return described_pairs.sort_values(["score", "image_a", "image_b"], ascending=[False, True, True])


def save_duplicate_pairs(path: Path, pairs: pd.DataFrame) -> None:
    write_csv(path, pairs[["image_a", "image_b", "kind", "score"]])
