"""A kernel is compiled again when anything that it is built from changes, and only then."""

import importlib
import sys

import pytest

from jagrec.support import jit

SOURCES = {
    "__init__": "",
    "numbers": "FIRST, SECOND, UNUSED = 1, 20, 0",
    "helpers": """
from jagrec.support.jit import inlined
from toy import numbers

@inlined
def shifted(x):
    return x + numbers.SECOND + 300
""",
    "kernel": """
from jagrec.support.jit import array_kernel
from toy.helpers import shifted
from toy.numbers import FIRST

@array_kernel("int64")
def compute(x):
    return shifted(x) + FIRST
""",
}


@pytest.fixture
def compute(tmp_path, monkeypatch):
    """Import the package anew with one edit. Returns the result, and the kernels in the cache."""
    (package := tmp_path / "toy").mkdir()
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.setattr(jit.numba.config, "CACHE_DIR", str(tmp_path / "cache"))

    def run(old="", new=""):
        for name, source in SOURCES.items():
            (package / f"{name}.py").write_text(source.replace(old, new))
        jit._file_digest.cache_clear()
        importlib.invalidate_caches()
        result = importlib.import_module("toy.kernel").compute(0)
        for name in [name for name in sys.modules if name.partition(".")[0] == "toy"]:
            del sys.modules[name]
        return result, len(list(tmp_path.rglob("*.nbc")))

    return run


def test_the_cache_follows_helpers_and_constants_in_other_files_and_nothing_else(compute):
    assert compute() == compute() == (321, 1)
    assert compute("20, 0", "20, 5") == (321, 1)
    assert compute("= 1,", "= 2,") == (322, 2)
    assert compute("20, 0", "40, 0") == (341, 3)
    assert compute("300", "500") == (521, 4)
