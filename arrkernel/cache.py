"""The on-disk cache of compiled code.

The cache only ever saves time: when it is corrupt, full, read-only or not the user's own, the
code is made again. An entry is one file, written under a temporary name and renamed, so any number
of processes may share the cache without locks. Entries are spread over a few shards, and each
write trims its own shard, least recently used first, which bounds the size at a small fixed cost.
"""

import contextlib
import functools
import hashlib
import os
import stat
import threading
from collections.abc import Callable
from pathlib import Path

SIZE_LIMIT = 256 * 2**20
SHARDS = 16
_LAYOUT = "kernels-1"
_CHECKSUM_BYTES = 32
_misses = 0


def cached(kind: str, key: str, make: Callable[[], bytes]) -> bytes:
    """The bytes stored under `kind` and `key`, made by `make` if there are none.

    The key must hold all that the bytes depend on: the input, the versions of the tools, the
    CPU's features, and `code_version` of any code of ours that works between key and bytes.
    """
    digest = hashlib.sha256(f"{kind}\0{key}".encode(errors="surrogatepass")).digest()
    root = directory()
    if not _is_private(root):
        return _made(make)
    path = root / f"{digest[0] % SHARDS:x}" / f"{digest.hex()}.{kind}"
    with contextlib.suppress(OSError):
        entry = path.read_bytes()
        data = entry[_CHECKSUM_BYTES:]
        if entry[:_CHECKSUM_BYTES] == _checksum(digest, data):
            with contextlib.suppress(OSError):
                os.utime(path)
            return data
    data = _made(make)
    with contextlib.suppress(OSError):
        _store(path, _checksum(digest, data) + data)
    return data


def misses() -> int:
    """How often this process has had to make something."""
    return _misses


def _made(make: Callable[[], bytes]) -> bytes:
    global _misses
    _misses += 1
    return make()


def directory() -> Path:
    """Where the entries are: a folder of our own, so that trimming can touch nothing else."""
    if chosen := os.environ.get("ARRKERNEL_CACHE"):
        return Path(os.path.expanduser(chosen)) / _LAYOUT
    import platformdirs

    return platformdirs.user_cache_path("arrkernel") / _LAYOUT


@functools.cache
def code_version(module_file: str) -> str:
    """A digest of the Python files in and below the folder of `module_file`, for use in keys."""
    digest = hashlib.sha256()
    for path in sorted(Path(module_file).parent.rglob("*.py")):
        digest.update(path.read_bytes())
    return digest.hexdigest()


def _checksum(digest: bytes, data: bytes) -> bytes:
    return hashlib.sha256(digest + data).digest()


def _is_private(root: Path) -> bool:
    """Entries are native code, so nobody else may be able to write them."""
    try:
        root.mkdir(mode=0o700, parents=True, exist_ok=True)
        status = root.lstat()
    except OSError:
        return False
    if os.name == "nt":
        return True
    closed = not status.st_mode & (stat.S_IRWXG | stat.S_IRWXO)
    return stat.S_ISDIR(status.st_mode) and status.st_uid == os.geteuid() and closed


def _store(path: Path, entry: bytes) -> None:
    room = SIZE_LIMIT // SHARDS - len(entry)
    if room < 0:
        return
    path.parent.mkdir(mode=0o700, exist_ok=True)
    _trim(path.parent, room)
    draft = path.with_suffix(f".{os.getpid()}-{threading.get_ident()}")
    try:
        draft.write_bytes(entry)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def _trim(shard: Path, room: int) -> None:
    """Delete the least recently used files until the rest take at most `room` bytes."""
    files = []
    for entry in os.scandir(shard):
        with contextlib.suppress(FileNotFoundError):  # Another process is trimming too.
            status = entry.stat()
            files.append((status.st_mtime_ns, status.st_size, entry.path))
    for _, size, name in sorted(files, reverse=True):
        room -= size
        if room < 0:
            Path(name).unlink(missing_ok=True)
