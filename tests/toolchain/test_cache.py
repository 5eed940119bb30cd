import json
import os
import random
import signal
import stat
import warnings

import pytest
from toolchain.support import run_python, start_python
from typer.testing import CliRunner

from smalti.cli import app
from smalti.toolchain import DiskCache, cache, cached

PARTS = {"source": "größe\n".encode(), "empty": b"", "binary": random.Random(0).randbytes(100)}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("SMALTI_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.delenv("SMALTI_CACHE_SIZE", raising=False)
    return tmp_path / "cache"


def never():
    raise AssertionError("it was built again")


def test_hit_is_private_and_leaves_one_file(folder):
    assert cached(["key"], lambda: PARTS) == cached(["key"], never) == PARTS
    assert [stat.S_IMODE(path.stat().st_mode) for path in (folder, *folder.iterdir())] == [0o700, 0o600]


def test_keys_do_not_run_together():
    keys = [["ab", "c"], ["a", "bc"], ["abc"], ["abc", ""], [], ["\udc80"]]
    for _ in range(2):
        assert [cached(key, lambda key=key: {"key": ascii(key).encode()})["key"].decode() for key in keys] == list(
            map(ascii, keys)
        )


def test_a_stale_entry_is_replaced():
    cached(["key"], lambda: {"part": b"old"})
    assert cached(["key"], lambda: PARTS, fresh=lambda parts: "part" not in parts) == cached(["key"], never) == PARTS


def test_a_failed_build_stores_nothing_and_frees_the_lock(folder):
    with pytest.raises(OSError, match="its own"):
        cached(["key"], lambda: (_ for _ in ()).throw(OSError("its own")))
    assert list(folder.iterdir()) == []
    assert cached(["key"], lambda: PARTS) == PARTS


def test_format_version_1(folder):
    name = "25c39ce1a6f36ef6728efd16a12a1217c2c8acee9de087d917b8028143198105.entry"
    checksum = bytes.fromhex("509b81523c8e5f35f116a44ac7a8dfeb2c8f4f9009d0f3d06c084f1f415a9f42")
    entry = b"smalti cache 1\n" + checksum + b'{"a": 2, "b": 1}\nxyz'
    folder.mkdir()
    (folder / name).write_bytes(entry)
    (folder / name).chmod(0o600)
    assert cached(["key"], never) == {"a": b"xy", "b": b"z"}


def test_every_truncation_and_bit_flip_is_a_miss(folder):
    store = DiskCache()
    store.put(["key"], PARTS)
    (path,) = folder.iterdir()
    good = path.read_bytes()
    for at in range(len(good)):
        for damaged in (good[:at], good[:at] + bytes([good[at] ^ 1 << at % 8]) + good[at + 1 :]):
            path.write_bytes(damaged)
            assert store.get(["key"]) is None
    assert cached(["key"], lambda: PARTS) == PARTS and path.read_bytes() == good


def test_entries_that_are_not_what_they_seem_are_misses(folder):
    store = DiskCache()
    store.put(["first"], PARTS)
    (first,) = folder.iterdir()
    store.put(["second"], {})
    (second,) = set(folder.iterdir()) - {first}
    second.write_bytes(first.read_bytes())
    assert store.get(["second"]) is None
    first.chmod(0o666)
    assert store.get(["first"]) is None
    first.unlink()
    os.mkfifo(first)
    assert store.get(["first"]) is None


def test_sixteen_processes_build_once(tmp_path):
    code = """
        import os, sys, time
        from smalti.toolchain import cached

        def build():
            with open(sys.argv[1], "a") as builds:
                builds.write("x")
            time.sleep(0.3)
            return {"pid": b"%d" % os.getpid()}

        for _ in range(4):
            os.fork()
        os.write(1, cached(["key"], build)["pid"] + b" ")
    """
    answers = run_python(code, tmp_path / "builds").split()
    assert len(answers) == 16 and len(set(answers)) == 1
    assert (tmp_path / "builds").read_text() == "x"


def test_killed_in_mid_write(folder, monkeypatch):
    code = """
        import os, time
        from smalti.toolchain import cached

        def stall(partial, entry):
            os.truncate(partial, 60)
            print("writing", flush=True)
            time.sleep(100)

        os.replace = stall
        cached(["key"], lambda: {"part": bytes(1000)})
    """
    with start_python(code) as writer:
        assert writer.stdout.readline() == "writing\n"
        writer.send_signal(signal.SIGKILL)
    assert cached(["key"], lambda: PARTS) == cached(["key"], never) == PARTS
    assert sorted(path.suffix for path in folder.iterdir()) == [".entry", ".partial"]
    monkeypatch.setattr(cache, "_SECONDS_UNTIL_ABANDONED", -1)
    DiskCache(limit=1000).put(["other"], PARTS)
    assert {path.suffix for path in folder.iterdir()} == {".entry"}


def test_a_stuck_peer_only_delays(monkeypatch):
    monkeypatch.setattr(cache, "_SECONDS_TO_WAIT_FOR_A_PEER", 0.05)
    assert cached(["key"], lambda: cached(["key"], lambda: PARTS)) == PARTS


def test_a_full_disk_fails_nothing_and_leaves_nothing(folder):
    code = """
        import resource
        from smalti.toolchain import cached

        resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))
        print(len(cached(["key"], lambda: {"part": bytes(100_000)})["part"]))
    """
    assert run_python(code, PYTHONWARNINGS="error", PYTHONDONTWRITEBYTECODE=1) == "100000"
    assert list(folder.iterdir()) == []


def test_a_read_only_cache_still_hits(folder, monkeypatch):
    def read_only(path, flags, *arguments, real=os.open):
        if flags & os.O_CREAT:
            raise OSError(30, "Read-only file system")
        return real(path, flags, *arguments)

    cached(["old"], lambda: PARTS)
    monkeypatch.setattr(os, "open", read_only)
    assert cached(["old"], never) == PARTS
    with pytest.warns(cache.CacheWarning, match="Read-only"):
        assert cached(["new"], lambda: PARTS) == PARTS


@pytest.mark.parametrize("below", ["", "inner"])
def test_a_file_in_place_of_the_folder(folder, below):
    folder.write_text("mine")
    with warnings.catch_warnings(action="error"):
        assert DiskCache(folder / below).fetch(["key"], lambda: PARTS) == PARTS
    assert folder.read_text() == "mine" and DiskCache(folder / below).info().problem


def test_the_limit_keeps_what_was_used_last(folder):
    store = DiskCache(limit=3500)
    for age, key in enumerate("abc"):
        before = set(folder.glob("*"))
        store.put([key], {"part": bytes(1000)})
        os.utime(*set(folder.glob("*")) - before, (age, age))
    store.get(["a"])
    store.put(["d"], {"part": bytes(1000)})
    store.put(["huge"], {"part": bytes(4000)})
    assert [key for key in ("a", "b", "c", "d", "huge") if store.get([key])] == ["a", "c", "d"]


@pytest.mark.parametrize(
    ("text", "limit"), [("0", 0), ("1000", 1000), ("1.5k", 1536), ("2 MiB", 2 << 20), ("4GB", 4 << 30)]
)
def test_limit_spellings(monkeypatch, text, limit):
    monkeypatch.setenv("SMALTI_CACHE_SIZE", text)
    assert DiskCache().limit == limit


def test_a_bad_limit_warns_and_zero_turns_the_cache_off(folder, monkeypatch):
    monkeypatch.setenv("SMALTI_CACHE_SIZE", "lots")
    with pytest.warns(cache.CacheWarning, match="lots"):
        assert DiskCache().limit == cache.DEFAULT_LIMIT
    assert DiskCache(limit=0).fetch(["key"], lambda: PARTS) == PARTS and not folder.exists()


def test_info_and_clear_spare_other_files(folder):
    def command(*words):
        result = CliRunner().invoke(app, ["cache", *words])
        assert result.exit_code == 0, result.output
        return result.output

    assert "0 entries" in command("info") and "Removed 0" in command("clear")
    for key in "ab":
        cached([key], lambda: PARTS)
    size = sum(path.stat().st_size for path in folder.iterdir())
    (folder / "notes.entry").write_text("mine")
    expected = {"folder": str(folder), "entries": 2, "size": size, "limit": 2 << 30, "problem": ""}
    assert json.loads(command("info", "--json")) == expected
    assert "Removed 2" in command("clear")
    assert [path.name for path in folder.iterdir()] == ["notes.entry"]
