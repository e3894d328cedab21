"""The cache of prepared data is private, bounded, and can be cleared."""

import json
import os
from pathlib import Path
from unittest import mock

import pytest
from filelock import FileLock

from jagrec.data.config import DataConfig
from jagrec.data.preparing.cache import load_prepared
from jagrec.support.errors import InputError
from tests.commands import jagrec, refusal
from tests.systems import needs_unix
from tests.tables import clicks_table, saved


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("JAGREC_CACHE_DIR", str(tmp_path / "cache"))
    for name in "abcd":
        saved(tmp_path / f"{name}.csv", clicks_table())
    monkeypatch.chdir(tmp_path)
    umask = os.umask(0o022)
    yield tmp_path / "cache"
    os.umask(umask)


def load(name, **settings):
    return load_prepared(DataConfig(data=[f"{name}.csv"], **settings), lambda *_: None)[0]


def listing(*flags):
    return json.loads(jagrec("data", "cache", "--json", *flags).out)


def names():
    return "".join(Path(entry["sources"][0]).stem for entry in listing()["entries"])


@needs_unix("permissions")
def test_nobody_else_can_read_it_even_if_it_was_made_readable(cache):
    def modes():
        return {(path.is_dir(), path.stat().st_mode & 0o777) for path in cache.rglob("*")}

    load("a")
    assert modes() == {(True, 0o700), (False, 0o600)}
    for path in cache.rglob("*"):
        path.chmod(0o755 if path.is_dir() else 0o644)
    with pytest.raises(InputError):
        load("b", label="typo")
    assert modes() == {(True, 0o700), (False, 0o600)}


def test_the_least_recently_used_go_first_and_the_one_in_use_stays(cache, monkeypatch):
    load("a")
    size = listing()["bytes"]
    assert size == sum(path.stat().st_size for path in cache.rglob("*") if path.is_file())
    monkeypatch.setenv("JAGREC_CACHE_SIZE", f"{3.5 * size / 1000:.1f}kB")
    for name in "bcad":
        load(name)
    assert names() == "dac"
    monkeypatch.setenv("JAGREC_CACHE_SIZE", "1kB")
    load("c")
    assert names() == "c"
    monkeypatch.setenv("JAGREC_CACHE_SIZE", "0")
    assert load("a").rows("train") > 0
    assert not list(cache.glob("*/*"))
    monkeypatch.setenv("JAGREC_CACHE_SIZE", "lots")
    assert "JAGREC_CACHE_SIZE is 'lots'" in refusal("data", "cache")


@needs_unix("deleting of mapped files")
def test_clearing_deletes_all_entries_and_nothing_else(cache):
    assert listing("--clear")["cleared_bytes"] == 0
    mapped = load("a").parts["train"]["labels"]
    labels, lock = mapped.tolist(), next(cache.rglob(".jagrec-data")).with_name(".lock")
    load("b")
    (mine := cache / "prepared/notes.txt").write_text("mine")
    with FileLock(lock):
        assert "1 of the entries" in refusal("data", "cache", "--clear")
    assert "a.csv" in jagrec("data", "cache").out
    size = listing()["bytes"]
    assert listing("--clear")["cleared_bytes"] == size > 0
    assert list(cache.glob("prepared/**/*")) == [mine]
    assert mapped.tolist() == labels


@pytest.mark.parametrize(
    "step", ["jagrec.support.files.discard", "jagrec.support.files.publication._delete"]
)
def test_what_a_kill_just_after_publishing_left_goes_at_the_next_use(cache, step):
    def stored():
        return {path.name for path in cache.glob("prepared/*/*/*/*")}

    with mock.patch(step, side_effect=KeyboardInterrupt), pytest.raises(KeyboardInterrupt):
        load("a")
    assert "ids.bin" in stored()
    load("a")
    assert not stored()
