import errno
import os
import subprocess
import sys
from pathlib import Path

import pytest

from arrkernel import cache


@pytest.fixture(autouse=True)
def root(tmp_path, monkeypatch):
    monkeypatch.setenv("ARRKERNEL_CACHE", str(tmp_path))
    return tmp_path


def entries():
    return [path for path in cache.directory().rglob("*") if path.is_file()]


def test_an_entry_is_made_once():
    before = cache.misses()
    assert cache.cached("code", "key", lambda: b"first") == b"first"
    assert cache.cached("code", "key", lambda: b"second") == b"first"
    assert cache.misses() == before + 1
    assert cache.cached("other", "key", lambda: b"third") == b"third"
    assert cache.cached("code", "key for another CPU", lambda: b"") == b""


@pytest.mark.parametrize(
    "damage", [lambda data: b"", lambda data: data[:-1], lambda data: data[:-1] + b"?"]
)
def test_a_corrupt_entry_is_replaced(damage):
    cache.cached("code", "key", lambda: b"first")
    (entry,) = entries()
    entry.write_bytes(damage(entry.read_bytes()))
    assert cache.cached("code", "key", lambda: b"second") == b"second"
    assert cache.cached("code", "key", lambda: b"third") == b"second"


def test_an_entry_under_another_name_is_not_used():
    cache.cached("code", "one", lambda: b"1")
    (first,) = entries()
    cache.cached("code", "two", lambda: b"2")
    (second,) = set(entries()) - {first}
    second.write_bytes(first.read_bytes())
    assert cache.cached("code", "two", lambda: b"again") == b"again"


@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EROFS])
def test_a_full_or_read_only_disk_costs_only_time(code, monkeypatch):
    cache.cached("code", "old", lambda: b"old")

    def refuse(path, *arguments):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(Path, "write_bytes", refuse)
    monkeypatch.setattr(os, "utime", refuse)
    assert cache.cached("code", "new", lambda: b"new") == b"new"
    assert cache.cached("code", "old", lambda: b"remade") == b"old"
    assert len(entries()) == 1


def test_a_place_that_cannot_be_a_folder(root, monkeypatch):
    (root / "file").write_text("mine")
    monkeypatch.setenv("ARRKERNEL_CACHE", str(root / "file"))
    assert cache.cached("code", "key", lambda: b"made") == b"made"
    assert (root / "file").read_text() == "mine"


def test_it_is_private_and_not_trusted_otherwise():
    cache.cached("code", "key", lambda: b"stored")
    assert cache.directory().stat().st_mode & 0o777 == 0o700
    cache.directory().chmod(0o777)
    assert cache.cached("code", "key", lambda: b"made") == b"made"


def test_size_is_bounded_and_other_files_are_left_alone(root, monkeypatch):
    monkeypatch.setattr(cache, "SIZE_LIMIT", cache.SHARDS * 5000)
    (root / "notes.txt").write_text("mine")
    for number in range(300):
        cache.cached("code", str(number), lambda: bytes(1000))
    assert cache.cached("code", "huge", lambda: bytes(10**5)) == bytes(10**5)
    assert cache.SIZE_LIMIT / 2 < sum(path.stat().st_size for path in entries()) <= cache.SIZE_LIMIT
    assert (root / "notes.txt").read_text() == "mine"


def test_errors_of_the_maker_pass_through():
    def make():
        raise OSError("from the maker")

    with pytest.raises(OSError, match="from the maker"):
        cache.cached("code", "key", make)
    assert entries() == []


def test_eight_processes_share_it_while_trimming():
    program = """
from arrkernel import cache
cache.SIZE_LIMIT = 16 * 30000
for number in range(600):
    wanted = str(number % 90).encode() * 5000
    assert cache.cached("code", str(number % 90), lambda: wanted) == wanted
"""
    processes = [subprocess.Popen([sys.executable, "-c", program]) for _ in range(8)]
    assert [process.wait(60) for process in processes] == [0] * 8
    assert {path.suffix for path in entries()} == {".code"}
