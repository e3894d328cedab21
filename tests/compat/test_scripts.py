import importlib.util
import itertools
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.commands import python

SCRIPTS = Path(__file__).with_name("scripts")
LOOPBACK = ["--standalone", "--local-addr", "127.0.0.1"]
TORCHRUN = ["-m", "torch.distributed.run", *LOOPBACK, "--nproc-per-node", 2]
COMPAT = ["-m", "jagrec.compat"]


def run(*arguments, **options):
    command = [sys.executable, *map(str, arguments)]
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo"}
    return subprocess.run(
        command, capture_output=True, text=True, timeout=400, env=environment, **options
    )


def numbers(*arguments):
    done = run(*arguments)
    assert done.returncode == 0, done.stderr[-5000:]
    return json.loads(done.stdout.splitlines()[-1])


@pytest.mark.parametrize(
    ("launcher", "script"),
    [
        pytest.param([], [SCRIPTS / "one_process.py"], marks=pytest.mark.extended),
        pytest.param(TORCHRUN, [SCRIPTS / "two_ranks.py", 5], marks=pytest.mark.slow),
        pytest.param(TORCHRUN, [SCRIPTS / "tutorial.py"], marks=pytest.mark.slow),
    ],
    ids=["one process", "two ranks", "tutorial"],
)
def test_a_script_gives_torchrecs_numbers(launcher, script):
    ours = numbers(*launcher, *COMPAT, *script)
    assert ours.pop("library") == "jagrec"
    if importlib.util.find_spec("torchrec") is None:
        pytest.skip("it ran, but there is no TorchRec to compare with")
    theirs = numbers(*launcher, *script)
    assert theirs.pop("library") == "torchrec"
    assert ours == {name: pytest.approx(row, rel=1e-5, abs=1e-5) for name, row in theirs.items()}


@pytest.mark.slow
@pytest.mark.skipif(importlib.util.find_spec("torchrec") is None, reason="it needs TorchRec")
def test_a_run_moves_from_torchrec_and_back_without_a_trace(tmp_path):
    script = SCRIPTS / "resuming.py"
    runs = [
        numbers(*TORCHRUN, script, "-", tmp_path / "1"),
        numbers(*TORCHRUN, *COMPAT, script, tmp_path / "1", tmp_path / "2"),
        numbers(*TORCHRUN, script, tmp_path / "2", tmp_path / "3"),
        numbers(*TORCHRUN, *COMPAT, script, tmp_path / "3", tmp_path / "4", "dcp", "pickles"),
    ]
    assert [run["library"] for run in runs] == ["torchrec", "jagrec"] * 2
    for before, after in itertools.pairwise(runs):
        for way in "dcp", "snapshot", "pickles":
            assert after[way] == pytest.approx(before[f"after {way}"], abs=1e-5)


@pytest.mark.slow
def test_a_script_gets_its_arguments_neighbours_children_and_exit_status(tmp_path):
    (tmp_path / "neighbour.py").write_text("import torchrec; ORIGIN = torchrec.__spec__.origin")
    (tmp_path / "script.py").write_text(
        """
import multiprocessing, subprocess, sys, neighbour
def origin():
    return neighbour.ORIGIN
if __name__ == "__main__":
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        print(sys.argv[1:], origin(), pool.apply(origin), flush=True)
    subprocess.run([sys.executable, "-c", "import fbgemm_gpu as f; print(f.__spec__.origin)"])
    sys.exit(3)
"""
    )
    for start in [tmp_path / "script.py"], ["-m", "script"]:
        done = run(*COMPAT, *start, "--help", cwd=tmp_path if "-m" in start else None)
        assert (done.returncode, done.stdout.split()) == (3, ["['--help']"] + ["jagrec.compat"] * 3)
    assert "there is no script absent.py" in run(*COMPAT, "absent.py").stderr
    assert run(*COMPAT).stderr.startswith("usage:")


@pytest.mark.extended
def test_install_maps_every_path_and_explains_what_is_lacking():
    python("""
        import importlib, sys, types, pytest, jagrec

        sys.modules["torchrec"] = types.ModuleType("torchrec")
        with pytest.raises(RuntimeError, match="torchrec is imported already"):
            jagrec.compat.install()
        del sys.modules["torchrec"]
        jagrec.compat.install()
        jagrec.compat.install()

        from jagrec.compat.names import NAMES
        for path, names in NAMES.items():
            found = {}
            exec(f"from {path} import *", found)
            assert {name for name in names if name[0] != "_"} == set(found) - {"__builtins__"}
        import torch, torchrec
        from torchrec.optim import apply_optimizer_in_backward
        assert apply_optimizer_in_backward is jagrec.apply_optimizer_in_backward
        assert torchrec.models.dlrm.DLRM is jagrec.DLRM
        assert not hasattr(torchrec, "Absent")
        for line in "import torchrec.metrics.absent", "from torchrec.optim import Absent":
            with pytest.raises(ImportError, match="no torchrec.(metrics|optim.Absent).*migration"):
                exec(line)

        # PyTorch's compiler looks for TorchRec's jagged tensor by its path.
        tables = torchrec.EmbeddingBagCollection([torchrec.EmbeddingBagConfig(5, 4, "a")])
        ids, lengths = torch.tensor([1, 3]), torch.tensor([2, 0])
        batch = torchrec.KeyedJaggedTensor(["a"], ids, lengths=lengths)
        compiled = torch.compile(tables, backend="eager", fullgraph=True)
        for graph in compiled, torch.export.export(tables, (batch,)).module():
            assert torch.equal(graph(batch).values(), tables(batch).values())
    """)
