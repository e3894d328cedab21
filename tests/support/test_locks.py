"""File systems without flock."""

import errno
import os
import tempfile
from pathlib import Path

import pytest
from filelock import Timeout

from jagrec.support import files
from jagrec.support.files import locks
from tests.commands import jagrec, refusal

fcntl = pytest.importorskip("fcntl", reason="it needs Unix's flock")


@pytest.fixture(autouse=True)
def refusing(tmp_path, monkeypatch):
    """Make flock fail in `tmp_path`, which is also the cache, with an error that can be changed."""
    state, flock, open_file = {"error": errno.ENOLCK}, fcntl.flock, os.open

    def noting_the_place(path, *arguments, **options):
        descriptor = open_file(path, *arguments, **options)
        state[descriptor] = Path(path).is_relative_to(tmp_path)
        return descriptor

    def refuse(file, operation):
        if state.get(file if isinstance(file, int) else file.fileno()):
            raise OSError(state["error"], os.strerror(state["error"]))
        flock(file, operation)

    monkeypatch.setattr(os, "open", noting_the_place)
    monkeypatch.setattr(fcntl, "flock", refuse)
    monkeypatch.setattr(locks, "_LEASE_SECONDS", 0.25)
    monkeypatch.setenv("JAGREC_CACHE_DIR", str(tmp_path / "cache"))
    return state


@pytest.mark.parametrize("error", ["ENOSYS", "ENOLCK", "ENOTSUP"])
def test_a_lock_still_has_one_holder(tmp_path, refusing, error):
    refusing["error"] = getattr(errno, error)
    with files.lock_at(tmp_path / "lock"), pytest.raises(Timeout):
        files.lock_at(tmp_path / "lock").acquire(blocking=False)
    files.lock_at(tmp_path / "lock").acquire().lock.release()


def test_a_lock_is_taken_over_from_a_dead_host_and_not_from_a_live_one(tmp_path):
    path = tmp_path / "lock"
    with files.lock_at(path):
        left = path.read_text().replace(os.uname().nodename, "another-host")
        with pytest.raises(Timeout):
            files.lock_at(path).acquire()
    path.write_text(left)
    with files.lock_at(path).acquire(10):
        assert "another-host" not in path.read_text()


@pytest.mark.extended
def test_a_run_is_trained_guarded_and_resumed_and_its_data_cleared(tmp_path, clicks):
    train = ["train", clicks, "--out", tmp_path / "run", "--epochs", 1, "--batch-size", 900]
    assert jagrec(*train).status == 0
    with files.lock_at(tmp_path / "run/.lock"):
        assert "another process is training" in refusal(*train, "--resume")
    assert jagrec(*train, "--resume").status == 0
    assert jagrec("data", "cache", "--clear").status == 0
    assert not list(tmp_path.glob("cache/prepared/*"))


def test_ranks_meet_in_a_folder_that_has_flock(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    with files.job_folder() as folder:
        assert not Path(folder).is_relative_to(tmp_path)
