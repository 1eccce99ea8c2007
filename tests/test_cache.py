import os
import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest

from fundus.core.errors import UserError
from fundus.imaging import digests
from fundus.imaging.cache import PixelCache
from fundus.imaging.formats.decode import Photograph
from fundus.imaging.phantom.camera import draw
from fundus.imaging.preprocess import Preprocess
from tests.helpers import encode_image, run_cli

DEFAULT_PREPROCESS, CLAHE_PREPROCESS = Preprocess(size=32), Preprocess(size=32, steps=["clahe"])


@pytest.fixture
def files(tmp_path):
    paths = [tmp_path / f"{seed}.tif" for seed in range(6)]
    for seed, path in enumerate(paths):
        path.write_bytes(encode_image(draw(seed=seed, side=64).image, "TIFF"))
    time.sleep(0.05)
    return paths


@pytest.fixture
def cache(tmp_path):
    return PixelCache(tmp_path / "cache")


def assert_cache_matches_files(cache: PixelCache, files, preprocess=DEFAULT_PREPROCESS):
    for path, entry in zip(files, cache.fill_partitions(files, [preprocess]), strict=True):
        assert np.array_equal(
            cache.get_partition(preprocess).read_pixels(entry.digest), preprocess(Photograph(path.read_bytes()))
        )


def test_second_fill_reads_no_source_file(cache: PixelCache, files, monkeypatch):
    first_entries = cache.fill_partitions(files, [DEFAULT_PREPROCESS])
    monkeypatch.setattr(digests, "read_bytes", lambda path: pytest.fail(f"read {path}"))
    assert PixelCache(cache.root).fill_partitions(files, [DEFAULT_PREPROCESS]) == first_entries


def test_replaced_file_with_same_size_and_mtime_is_read_again(cache: PixelCache, files):
    cache.fill_partitions(files, [DEFAULT_PREPROCESS])
    original_stat = files[0].stat()
    files[0].write_bytes(files[1].read_bytes())
    os.utime(files[0], ns=(original_stat.st_atime_ns, original_stat.st_mtime_ns))
    assert files[0].stat().st_size == original_stat.st_size
    assert_cache_matches_files(cache, files)


def test_each_preprocessing_has_a_separate_partition(cache: PixelCache, files):
    assert_cache_matches_files(cache, files, DEFAULT_PREPROCESS)
    assert_cache_matches_files(cache, files, CLAHE_PREPROCESS)
    assert cache.measure_usage() == (12, 12 * 32 * 32 * 3)


def test_truncated_entries_and_indexes_are_rebuilt(cache: PixelCache, files):
    cache.fill_partitions(files, [DEFAULT_PREPROCESS])
    for path in [*cache.root.glob("*/pixels-*/*/*"), *cache.root.glob("*/digests/*")]:
        path.write_bytes(path.read_bytes()[:10])
    assert_cache_matches_files(cache, files)


def test_concurrent_fills_return_equal_entries(cache: PixelCache, files):
    with ThreadPoolExecutor(4) as pool:
        results = list(
            pool.map(lambda _: PixelCache(cache.root).fill_partitions(files, [DEFAULT_PREPROCESS]), range(4))
        )
    assert all(result == results[0] for result in results)
    assert cache.measure_usage()[0] == len(files)
    assert_cache_matches_files(cache, files)


def test_cache_files_are_accessible_only_to_the_owner(cache: PixelCache, files):
    cache.fill_partitions(files, [DEFAULT_PREPROCESS])
    assert {path.stat().st_mode & 0o077 for path in [cache.root, *cache.root.rglob("*")]} == {0}


def test_insufficient_disk_space_raises_before_any_write(cache: PixelCache, files, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1000))
    with pytest.raises(UserError, match="FUNDUS_CACHE"):
        cache.fill_partitions(files, [DEFAULT_PREPROCESS])
    assert cache.measure_usage() == (0, 0)


def test_cache_command_prints_usage_and_deletes_only_cache_files(cache: PixelCache, files, monkeypatch, capsys):
    cache.fill_partitions(files, [DEFAULT_PREPROCESS])
    (cache.root / "unrelated.txt").write_text("content")
    monkeypatch.setenv("FUNDUS_CACHE", str(cache.root))
    run_cli("cache")
    assert f"{cache.root} holds 6 preprocessed photographs, 18.4 kB" in capsys.readouterr().out
    run_cli("cache", "clear=true")
    assert [path.name for path in cache.root.rglob("*")] == ["unrelated.txt"]
