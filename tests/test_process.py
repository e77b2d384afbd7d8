"""The compilation cache."""

import os

import pytest

from nnspec.process import get_cache_directory, prune_cache


@pytest.mark.skipif(os.name != "posix", reason="needs POSIX file modes")
def test_cache_directory_is_private_and_can_be_disabled(tmp_path, monkeypatch):
    monkeypatch.setenv("NNSPEC_CACHE", str(tmp_path))
    directory = get_cache_directory()
    assert directory.stat().st_mode & 0o777 == 0o700
    directory.chmod(0o777)
    assert get_cache_directory() is None
    monkeypatch.setenv("NNSPEC_CACHE", "off")
    assert get_cache_directory() is None


def test_prune_cache_evicts_least_recently_used_entries(tmp_path):
    for age in range(5):
        (tmp_path / str(age)).write_bytes(b"x" * 10)
        os.utime(tmp_path / str(age), (1000 - age, 1000 - age))
    prune_cache(tmp_path, 25)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["0", "1"]
