"""A kernel is compiled again when anything that it is built from changes, and only then."""

import ast
import importlib
import pickle
import sys

import numpy as np
import pyarrow
import pytest

from jagrec.kernels.cpu.compiler import LOWERED_WITH
from jagrec.support.jit import array_kernel, keys
from tests.commands import COMPILING, ROOT, jagrec, python, start_python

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
def compute(x) -> int:
    return shifted(x) + FIRST
""",
}


@pytest.fixture
def compute(tmp_path, monkeypatch):
    """Import the package anew with one edit. Returns the result, and the kernels in the cache."""
    (package := tmp_path / "toy").mkdir()
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path / "cache"))

    def run(old="", new=""):
        for name, source in SOURCES.items():
            (package / f"{name}.py").write_text(source.replace(old, new))
        keys.file_digest.cache_clear()
        importlib.invalidate_caches()
        result = importlib.import_module("toy.kernel").compute(0)
        for name in [name for name in sys.modules if name.partition(".")[0] == "toy"]:
            del sys.modules[name]
        return result, len(list(tmp_path.rglob("*.o")))

    return run


def test_the_cache_follows_helpers_and_constants_in_other_files_and_nothing_else(compute):
    assert compute() == compute() == (321, 1)
    assert compute("20, 0", "20, 5") == (321, 1)
    assert compute("= 1,", "= 2,") == (322, 2)
    assert compute("20, 0", "40, 0") == (341, 3)
    assert compute("300", "500") == (521, 4)


def test_the_cache_knows_all_that_the_intrinsics_take_from_other_files():
    for path in (ROOT / "src/jagrec/kernels/cpu/lowering").glob("*.py"):
        for node in ast.parse(path.read_bytes()).body:
            home = getattr(node, "module", "")
            if home.startswith("jagrec") and "lowering" not in home:
                for value in (getattr(importlib.import_module(home), a.name) for a in node.names):
                    assert value in LOWERED_WITH or repr(value) in LOWERED_WITH, path


@array_kernel("int32[,] boolean int64 float64[]!")
def _row_sums(matrix, negates, extra, sums) -> tuple[int, int]:
    for i in range(len(matrix)):
        sums[i] = extra
        for value in matrix[i]:
            sums[i] += -value if negates else value
    return matrix.shape


def test_an_array_kernel_reads_its_arguments_and_refuses_other_kinds():
    matrix, sums = np.arange(15, dtype=np.int32).reshape(5, 3)[1:], np.empty(4)
    assert _row_sums(matrix, np.True_, np.int64(-(2**40)), sums) == (4, 3)
    assert sums.tolist() == (-matrix.sum(1) - 2**40).tolist()
    assert _row_sums(pickle.loads(pickle.dumps(matrix)).view(np.memmap), 0, 0, sums) == (4, 3)
    assert sums.tolist() == matrix.sum(1).tolist()
    frozen = np.frombuffer(bytes(32))
    wrong = matrix.T, matrix.astype(int), matrix.astype(">i4"), matrix[0], matrix.tolist()
    for given, out in [*((one, sums) for one in wrong), (matrix, frozen)]:
        with pytest.raises(TypeError, match="a kernel needs a contiguous"):
            _row_sums(given, False, 0, out)


COMMAND = """
    import sys
    from jagrec.__main__ import run
    try:
        run()
    finally:
        print("imported:", *{"numba", "pandas", "matplotlib", "torch._dynamo"} & set(sys.modules))
"""


@pytest.mark.extended
def test_a_warm_command_imports_no_compiler_and_nothing_else_that_is_slow(tmp_path, clicks):
    train = "train", clicks, "--epochs", 1, "--out", tmp_path, "--overwrite"
    for command in train, ("predict", tmp_path, clicks):
        assert jagrec(*command).status == 0
        imported = python(COMMAND, *command).out.splitlines()[-1].split()[1:]
        # Under pyarrow 17, pandas still gets imported.
        assert set(imported) <= ({"pandas"} if pyarrow.__version__.startswith("17.") else set())


@pytest.mark.slow
def test_only_a_first_run_says_that_it_is_compiling(tmp_path):
    (file := tmp_path / "a.csv").write_text("a,label\nx,1\ny,0\n")
    for expected in 1, 0:
        process = start_python(COMMAND, "data", "inspect", file, NUMBA_CACHE_DIR=tmp_path)
        assert process.communicate()[1].count(COMPILING) == expected
