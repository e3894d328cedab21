import os
import signal
from pathlib import Path

import pytest
import torch

from tests import pretend, ranks
from tests.commands import generate, jagrec

# On data this small, threads only wait for each other. Tests of threads set their own number.
os.environ["OMP_NUM_THREADS"] = "1"
torch.set_num_threads(1)
# A shell's background job ignores Ctrl-C, and so would every process that the tests start.
signal.signal(signal.SIGINT, signal.default_int_handler)

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"
if pretend.IS_ON:
    pretend.install()


@pytest.fixture(autouse=True)
def _threads_even_on_a_busy_machine(monkeypatch):
    monkeypatch.setattr("jagrec.kernels.cpu.threads._PAUSE_SECONDS", 0)


@pytest.fixture(autouse=True)
def _seeded():
    threads = torch.get_num_threads()
    torch.manual_seed(0)
    yield
    torch.set_num_threads(threads)


@pytest.fixture(scope="session", autouse=True)
def _own_cache(tmp_path_factory):
    os.environ["JAGREC_CACHE_DIR"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session")
def real_data():
    default = Path(__file__).parents[2] / "shared" / "data"
    folder = Path(os.environ.get("JAGREC_TEST_DATA", default))
    if not (folder / "criteo-kaggle").is_dir():
        pytest.skip(f"no public data in {folder}; set JAGREC_TEST_DATA")
    return folder


@pytest.fixture(scope="session")
def clicks(tmp_path_factory):
    return generate(tmp_path_factory.mktemp("data") / "clicks.txt", rows=3000)


@pytest.fixture(scope="session")
def finished_run(tmp_path_factory, clicks):
    """Shared, so tests that change it take a copy."""
    run = tmp_path_factory.mktemp("finished") / "run"
    assert jagrec("train", clicks, "--out", run, "--epochs", 2).status == 0
    return run


@pytest.fixture(scope="session", autouse=True)
def _no_rank_is_left():
    yield
    ranks.stop_all()
