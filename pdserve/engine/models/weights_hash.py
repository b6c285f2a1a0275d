"""Hashes weight files, and keeps the hashes in the user's cache folder so that a restart need not read them twice.

Each weight file has one small entry, so nodes that start together never lose each other's entries. An entry that is
stale, damaged or unwritable costs only the time to hash the file again.
"""

import contextlib
import logging
import os
import tempfile
import time
from pathlib import Path
from typing import BinaryIO, NamedTuple

import msgspec
import psutil
import xxhash

from pdserve.common.errors import UserError

log = logging.getLogger(__name__)

_FORMAT_VERSION = 1
_READ_BYTES = 8 << 20
_MAX_ENTRY_BYTES = 4096
MIN_CACHED_BYTES = 16 << 20  # A smaller file is hashed in milliseconds, and is not worth an entry.
# A file's times advance in ticks, of up to 2 s on some file systems, and a second change within one tick leaves them as
# they were. So a file is cached only if its last change was longer ago than this when the hashing began.
SETTLING_NS = 3 * 10**9
# Some read-only images and FUSE mounts give every file a time at the start of the epoch, which tells nothing.
_EARLIEST_REAL_TIME_NS = 24 * 3600 * 10**9
_MEMORY_FILE_SYSTEMS = ("tmpfs", "ramfs", "hugetlbfs", "devtmpfs")


class _FileVersion(NamedTuple):
    """A write to a file changes this. A copy can keep the size and the mtime, but no program can set a ctime."""

    path: bytes
    size: int
    inode: int
    mtime_ns: int
    ctime_ns: int


class _Entry(msgspec.Struct):
    version: int
    digest: bytes
    # A hash of the digest together with the file's version. It fits only if the file and the entry are both unchanged.
    checksum: bytes


def hash_weight_file(path: Path) -> bytes:
    """Returns the XXH3-128 of the file's bytes."""
    try:
        with path.open("rb") as file:
            return _hash_open_file(file, os.fsencode(path.resolve()))
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}") from error


def _hash_open_file(file: BinaryIO, real_path: bytes) -> bytes:
    began_ns = time.time_ns()
    version = _version_of(file, real_path)
    entry_path = _entry_path(real_path) if version.size >= MIN_CACHED_BYTES else None
    if entry_path and (cached := _read_entry(entry_path, version)):
        return cached

    may_cache = entry_path is not None and _make_writes_visible(file)
    hasher = xxhash.xxh3_128()
    while chunk := file.read(_READ_BYTES):
        hasher.update(chunk)
    digest = hasher.digest()

    has_real_times = version.ctime_ns > _EARLIEST_REAL_TIME_NS
    had_settled = max(version.mtime_ns, version.ctime_ns) < began_ns - SETTLING_NS
    if entry_path and may_cache and has_real_times and had_settled and _version_of(file, real_path) == version:
        _write_entry(entry_path, _Entry(_FORMAT_VERSION, digest, _checksum(version, digest)))
    return digest


def _make_writes_visible(file: BinaryIO) -> bool:
    """Makes sure that any later write changes the file's times, and returns False where that cannot be done.

    A write through a shared memory map changes them only if its page is clean, so dirty pages are written back first.
    File systems in memory never write back. Hashing their files reads no disk anyway.
    """
    device = os.fstat(file.fileno()).st_dev
    for mount in psutil.disk_partitions(all=True):
        with contextlib.suppress(OSError):
            if mount.fstype in _MEMORY_FILE_SYSTEMS and Path(mount.mountpoint).stat().st_dev == device:
                return False
    try:
        os.fdatasync(file.fileno())
    except OSError:
        return False
    return True


def _version_of(file: BinaryIO, real_path: bytes) -> _FileVersion:
    status = os.fstat(file.fileno())
    return _FileVersion(
        path=real_path,
        size=status.st_size,
        inode=status.st_ino,
        mtime_ns=status.st_mtime_ns,
        ctime_ns=status.st_ctime_ns,
    )


def _checksum(version: _FileVersion, digest: bytes) -> bytes:
    return xxhash.xxh3_128_digest(msgspec.json.encode([version, digest]))


def _entry_path(real_path: bytes) -> Path | None:
    """Returns None for a user without a home folder, as in some containers."""
    cache_home = Path(os.environ.get("XDG_CACHE_HOME", ""))
    if not cache_home.is_absolute():
        try:
            cache_home = Path.home() / ".cache"
        except RuntimeError:
            return None
    return cache_home / "pdserve" / "weight-hashes" / f"{xxhash.xxh3_128_hexdigest(real_path)}.json"


def _read_entry(entry_path: Path, version: _FileVersion) -> bytes | None:
    try:
        with entry_path.open("rb") as file:
            # Another user's entry could give our weights the identity of a different model.
            if os.fstat(file.fileno()).st_uid != os.geteuid():
                return None
            entry = msgspec.json.decode(file.read(_MAX_ENTRY_BYTES), type=_Entry)
    except (OSError, ValueError, msgspec.DecodeError):
        return None
    is_current = entry.version == _FORMAT_VERSION and entry.checksum == _checksum(version, entry.digest)
    return entry.digest if is_current else None


def _write_entry(entry_path: Path, entry: _Entry) -> None:
    try:
        entry_path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        descriptor, temporary_name = tempfile.mkstemp(dir=entry_path.parent)  # Only its owner may read or write it.
        temporary = Path(temporary_name)
        try:
            with os.fdopen(descriptor, "wb") as file:
                file.write(msgspec.json.encode(entry))
            temporary.replace(entry_path)
        finally:
            temporary.unlink(missing_ok=True)
    except OSError as error:
        log.debug("cannot cache a weight file's hash in %s: %s", entry_path.parent, error)
