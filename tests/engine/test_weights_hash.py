"""A weight file is read for its hash only once, and no change to it or to the cache gives a wrong hash."""

import json
import mmap
import os
import stat
import tempfile
import time
from pathlib import Path

import psutil
import pytest
import xxhash

from pdserve.engine.models import weights_hash
from pdserve.engine.models.weights_hash import MIN_CACHED_BYTES, SETTLING_NS, hash_weight_file
from tests.reference.checkpoints import write_tiny
from tests.support.backends import open_backend


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return tmp_path / "cache" / "pdserve" / "weight-hashes"


@pytest.fixture
def later(monkeypatch):
    """Moves the clock on, so that files which the test has just written count as settled."""
    time_ns = time.time_ns
    monkeypatch.setattr(time, "time_ns", lambda: time_ns() + 2 * SETTLING_NS)


def write_weights(folder):
    path = Path(folder) / "model.safetensors"
    path.write_bytes(b"first")
    os.truncate(path, MIN_CACHED_BYTES)
    return path


@pytest.fixture
def on_disk():
    """/tmp may be in memory, where no hash is cached."""
    with tempfile.TemporaryDirectory(dir="/var/tmp") as folder:
        yield Path(folder)


@pytest.fixture
def weights(on_disk):
    return write_weights(on_disk)


def is_read_to_hash(path):
    """Hashes the file, checks the hash, and says whether that took reading it."""
    before = psutil.Process().io_counters().read_chars
    digest = hash_weight_file(path)
    read_bytes = psutil.Process().io_counters().read_chars - before
    assert digest == xxhash.xxh3_128_digest(path.read_bytes())
    return read_bytes >= path.stat().st_size


def overwrite_keeping_size_and_mtime(path):
    """This is what `cp -p` does. It writes until the file system's clock has ticked."""
    before = path.stat()
    while path.stat().st_ctime_ns == before.st_ctime_ns:
        with path.open("r+b") as file:
            file.write(b"other")
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def test_a_file_is_read_once_under_any_of_its_names(cache, later, weights):
    link = weights.with_name("link")
    link.symlink_to(weights)
    assert is_read_to_hash(weights)
    assert not is_read_to_hash(weights)
    assert not is_read_to_hash(link)


@pytest.mark.parametrize("parent", ["/var/tmp", "/dev/shm"], ids=["disk", "memory"])
def test_a_write_through_an_open_memory_map_gives_a_new_hash(cache, later, parent):
    with tempfile.TemporaryDirectory(dir=parent) as folder:
        weights = write_weights(folder)
        with weights.open("r+b") as file, mmap.mmap(file.fileno(), 0) as mapped:
            mapped[:5] = b"dirty"
            hash_weight_file(weights)
            time.sleep(0.02)  # The clock of file times must tick, as it would have while the file settled.
            mapped[:5] = b"again"
            assert is_read_to_hash(weights)


def test_the_cache_is_versioned_and_private(cache, later, weights):
    hash_weight_file(weights)
    (entry,) = cache.iterdir()
    assert json.loads(entry.read_text())["version"] == 1
    assert stat.S_IMODE(entry.stat().st_mode) == 0o600
    assert stat.S_IMODE(cache.stat().st_mode) == 0o700


def test_a_change_that_keeps_the_size_and_the_mtime_is_noticed(cache, later, weights):
    hash_weight_file(weights)
    overwrite_keeping_size_and_mtime(weights)
    assert is_read_to_hash(weights)
    assert not is_read_to_hash(weights)


def test_another_file_that_is_moved_into_its_place_is_noticed(cache, later, weights):
    other = weights.with_name("other")
    other.write_bytes(b"other".ljust(MIN_CACHED_BYTES, b"\0"))
    os.utime(other, ns=(0, weights.stat().st_mtime_ns))
    hash_weight_file(weights)
    other.replace(weights)
    assert is_read_to_hash(weights)


def test_a_file_that_has_only_just_changed_is_not_cached(cache, weights, monkeypatch):
    monkeypatch.setattr(time, "time_ns", lambda: weights.stat().st_ctime_ns + SETTLING_NS // 2)
    assert is_read_to_hash(weights)
    assert not cache.exists()


def test_a_file_that_changes_while_it_is_read_is_not_cached(cache, later, weights, monkeypatch):
    make_hasher = xxhash.xxh3_128

    def change_and_make_hasher():
        overwrite_keeping_size_and_mtime(weights)
        return make_hasher()

    monkeypatch.setattr(xxhash, "xxh3_128", change_and_make_hasher)
    hash_weight_file(weights)
    assert not cache.exists()


@pytest.mark.parametrize(
    "damage",
    [
        lambda entry: b"",
        lambda entry: b"\xff\x00 not JSON",
        lambda entry: b"[]",
        lambda entry: json.dumps(entry | {"version": 2}).encode(),
        lambda entry: json.dumps(entry | {"digest": entry["checksum"]}).encode(),
    ],
)
def test_a_damaged_entry_costs_one_read(cache, later, weights, damage):
    hash_weight_file(weights)
    (entry,) = cache.iterdir()
    entry.write_bytes(damage(json.loads(entry.read_text())))
    assert is_read_to_hash(weights)
    assert not is_read_to_hash(weights)


def test_an_entry_of_another_user_is_not_trusted(cache, later, weights, monkeypatch):
    hash_weight_file(weights)
    other_user = os.geteuid() + 1
    monkeypatch.setattr(os, "geteuid", lambda: other_user)
    assert is_read_to_hash(weights)


def test_a_cache_that_cannot_be_written_costs_only_time(cache, later, weights):
    cache.parent.mkdir(parents=True)
    cache.write_text("a file in place of the folder")
    assert is_read_to_hash(weights)
    assert is_read_to_hash(weights)


def test_a_user_without_a_home_folder_has_no_cache(later, weights, monkeypatch):
    def no_home():
        raise RuntimeError("Could not determine home directory.")

    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    monkeypatch.setattr(Path, "home", no_home)
    assert is_read_to_hash(weights)


def test_a_backend_has_the_same_identity_from_the_cache(cache, later, on_disk, monkeypatch):
    folder = write_tiny(on_disk / "model", shards=2)
    uncached = open_backend(folder).weights
    assert not cache.exists()  # Its files are too small to be worth an entry.
    monkeypatch.setattr(weights_hash, "MIN_CACHED_BYTES", 0)
    assert open_backend(folder).weights == uncached
    assert len(list(cache.iterdir())) == 2
    monkeypatch.delattr(xxhash, "xxh3_128")
    assert open_backend(folder).weights == uncached
