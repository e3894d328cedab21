"""Whatever stops a write, the old result or the new one is whole, and the user's files stay."""

import errno
import os

import pytest

from jagrec.support import files
from jagrec.support.errors import InputError
from tests.commands import python
from tests.crashes import fill, visible
from tests.systems import needs_unix

AT_EVERY_STEP = """
    import itertools, os, sys
    from pathlib import Path
    from jagrec.support import files
    from tests.crashes import fill, stopped_at, visible

    os.fsync = lambda _: None  # A kill does not lose what is not flushed.
    root, how = Path(sys.argv[1]), sys.argv[2]
    mine = {"notes.txt": b"mine", "sub/card.md": b"mine too"}
    old = {"a.json": b"old a", "sub/b.bin": b"old b", "gone/c.bin": b"old c"}
    new = {"a.json": b"new a", "sub/b.bin": b"new b", "more/d.bin": b"new d"}

    def write_folder(out):
        with files.publishing(out, lambda at: [at / name for name in old | new]) as scratch:
            fill(scratch, new)

    def write_file(out, text="new"):
        with files.OutputFile(out / "p.csv", "scores").publishing() as scratch:
            scratch.write_text(text)

    for name, set_up, write, after in [
        ("replaced", lambda out: fill(out, old | mine), write_folder, new | mine),
        ("empty", lambda out: out.mkdir(parents=True), write_folder, new),
        ("absent", lambda out: None, write_folder, new),
        ("file", lambda out: write_file(out, "old"), write_file, {"p.csv": b"new"}),
    ]:
        seen = []
        for step in itertools.count():
            out = root / f"{name}-{step}" / "out"
            set_up(out)
            before = visible(out)
            was_stopped = stopped_at(step, lambda: write(out), how)
            seen.append([before, after].index(visible(out)))
            write(out)
            assert visible(out) == after
            assert not any(path.is_symlink() for path in out.rglob("*"))
            assert name == "file" or not [*out.parent.rglob(".*"), *out.glob("gone")]
            if not was_stopped:
                break
        assert seen == sorted(seen) and seen[:2] == [0, 0] and seen[-1] == 1, (name, seen)
"""


@needs_unix("fork")
@pytest.mark.parametrize("how", ["kill", "full disk"])
def test_a_stop_at_any_step_leaves_all_old_files_or_all_new_ones(tmp_path, how):
    python(AT_EVERY_STEP, tmp_path, how)


def publish(folder, contents, earlier=()):
    with files.publishing(folder, lambda at: [at / name for name in earlier]) as scratch:
        fill(scratch, contents)


def unsupported(*_, **__):
    raise OSError(errno.ENOTSUP, "not on this file system")


@pytest.mark.parametrize("theirs", ["b", "b/c", "sub"])
def test_a_name_that_is_the_users_is_not_taken(tmp_path, theirs):
    fill(tmp_path, before := {"a": b"old", theirs: b"mine"})
    with pytest.raises(InputError, match="is in the way"):
        publish(tmp_path, {"a": b"new", "b": b"new", "sub/d": b"new"}, ["a"])
    assert visible(tmp_path) == before
    assert not list(tmp_path.glob(".*"))


@needs_unix("permissions and links")
@pytest.mark.parametrize("lacks", [None, "link", "symlink"])
def test_the_folder_stays_the_same_one_and_private_files_stay_so(tmp_path, monkeypatch, lacks):
    fill(tmp_path, {"a": b"old", "b": b"old", "log": b""})
    (tmp_path / "a").chmod(0o600)
    monkeypatch.chdir(tmp_path)
    if lacks:
        monkeypatch.setattr(os, lacks, unsupported)
    with open("log", "w") as log:
        publish(tmp_path, {"a": b"new"}, ["a", "b"])
        log.write("goes on")
    assert sorted(os.listdir()) == ["a", "log"]
    assert visible(tmp_path) == {"a": b"new", "log": b"goes on"}
    assert (tmp_path / "a").stat().st_mode & 0o777 == 0o600


def test_a_killed_writers_file_is_cleared_and_a_live_ones_is_not(tmp_path):
    path = tmp_path / ("é" * 120)
    with files.publishing(path) as scratch:
        scratch.write_text("slow")
        files.write_text(path, "quick")
    assert path.read_text() == "slow"
    scratch.write_text("left by a kill")
    os.utime(scratch, (0, 0))
    files.write_text(path, "again")
    assert list(tmp_path.iterdir()) == [path]


@needs_unix("symbolic links")
@pytest.mark.parametrize("has_attributes", [True, False])
def test_an_output_file_replaces_only_an_unedited_one_of_its_kind(
    tmp_path, monkeypatch, has_attributes
):
    def write(text, kind="scores", **options):
        with files.OutputFile(path, kind, **options).publishing() as scratch:
            scratch.write_text(text)

    if not has_attributes:
        monkeypatch.setattr(os, "setxattr", unsupported, raising=False)
    (path := tmp_path / "p.csv").touch()
    for text in "1", "2":
        write(text)
    with pytest.raises(InputError, match="is not a plan"):
        write("3", "a plan")
    (tmp_path / "link").symlink_to(path)
    with pytest.raises(InputError, match="is an input"):
        write("3", overwrite=True, inputs=[tmp_path / "link"])
    assert path.read_text() == "2"
    path.write_text("7")
    with pytest.raises(InputError, match=r"edited since.*--overwrite"):
        write("3")
    assert path.read_text() == "7"
    write("3", overwrite=True)
    assert path.read_text() == "3"


def test_a_file_that_appears_during_the_work_is_not_replaced(tmp_path):
    def work():
        with files.OutputFile(tmp_path / "p", "scores").publishing() as scratch:
            scratch.write_text("scores")
            (tmp_path / "p").write_text("mine")

    with pytest.raises(InputError, match="already exists"):
        work()
    assert visible(tmp_path) == {"p": b"mine"}
