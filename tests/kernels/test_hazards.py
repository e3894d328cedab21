"""What can abort or hang a process that runs compiled, threaded kernels."""

import copy
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch
from torch.utils.data import DataLoader

import jagrec
from jagrec.kernels.cpu import threads
from jagrec.kernels.cpu.threads import count_workers
from tests.commands import ROOT, finish, python, snapshot, start_python
from tests.kinds import build, table
from tests.oracle import descend, random_batch, tables_of
from tests.systems import needs_linux, needs_unix

CONFIGS = [table("", 5000, 19, "a"), table("", 50, 19, "b")]
ONE_LOOK_UP = """
    import sys, torch, jagrec

    dim = int(sys.argv[1])
    config = jagrec.EmbeddingBagConfig(3, dim, "t", init_fn=torch.nn.init.ones_)
    module = jagrec.FusedEmbeddingBagCollection([config], torch.optim.SGD, {})
    features = jagrec.KeyedJaggedTensor(["t"], torch.tensor([1, 1]), lengths=torch.tensor([2]))
    print(module(features).values().tolist() == [[2.0] * dim], module.kernel_backend())
    print("cold" if "numba" in sys.modules else "warm")
"""
# For kernels that only one test compiles. Optimizing them would take most of its time.
UNOPTIMIZED = {"NUMBA_OPT": 0}


def large_batch():
    return random_batch(CONFIGS, 2000, 20)


@pytest.mark.slow
def test_the_properties_hold_under_bounds_checking():
    code = """
        import pytest, sys
        strict = "error::pytest.PytestUnraisableExceptionWarning"
        files = [f"tests/kernels/test_{name}.py" for name in ("properties", "sharding_kernels")]
        files += ["tests/idmaps/test_multi_probe.py", "-k", "not multi_probe or numba or threads"]
        sys.exit(pytest.main(["-q", "-x", "-W", strict, *files]))
    """
    assert " passed" in python(code, NUMBA_BOUNDSCHECK=1, **UNOPTIMIZED).out


@pytest.mark.slow
def test_bounds_checking_does_notice_a_row_that_is_out_of_range():
    code = """
        from tests.kinds import build, table
        from tests.oracle import batch

        engine = build("numba", [table("", 5, 3, "t")]).engine
        route, *_, binding, _ = engine.check(batch({"t": [[4]]}))
        route.rows[0] = 5
        binding.shards.backend.look_up(route)
    """
    result = finish(start_python(code, NUMBA_BOUNDSCHECK=1, **UNOPTIMIZED))
    assert result.status == 1
    assert "index is out of bounds" in result.err


def test_after_repeated_waits_for_a_late_thread_short_work_stays_on_one(monkeypatch):
    torch.set_num_threads(2)
    module, features, clock = build("numba", CONFIGS), large_batch(), [0.0]
    expected = module(features).values()

    def one_after_the_other(_, workers, __, worker, job):
        for number in range(workers):
            threads._Worker(worker)(number, 0, job)
        clock[0] += 0.004
        return 0

    monkeypatch.setattr(threads, "BYTES_PER_WORKER", 1)
    for name in "_stalled", "_last_stall", "_paused_until":
        monkeypatch.setattr(threads, name, 0.0)
    monkeypatch.setattr(threads, "_PAUSE_SECONDS", 0.3)
    monkeypatch.setattr(threads, "_parallel_for", lambda: one_after_the_other)
    monkeypatch.setattr(threads, "time", SimpleNamespace(perf_counter=lambda: clock[0]))
    for gap in 1, 1, 1, 0:
        clock[0] += gap
        assert count_workers(10**7) == 2
        assert torch.equal(module(features).values(), expected)
    assert (count_workers(10**7), count_workers(10**9)) == (1, 2)
    clock[0] += 1
    assert count_workers(10**7) == 2


def test_the_thread_count_is_pytorchs():
    for count in 1, 3:
        torch.set_num_threads(count)
        assert count_workers(10**9) == count


@pytest.mark.extended
@needs_linux("/proc and folders")
def test_kernels_start_no_threads_of_their_own():
    code = """
        import os, torch
        from tests.kernels.test_hazards import CONFIGS, build, descend, large_batch

        torch.set_num_threads(1)
        for count in 1, 3:
            before = len(os.listdir("/proc/self/task"))
            descend(build("numba", CONFIGS)(large_batch()).values())
            print(len(os.listdir("/proc/self/task")) - before)
            torch.set_num_threads(3)
            torch.ones(10**6).sin()
    """
    assert python(code, OPENBLAS_NUM_THREADS=1).out.split() == ["0", "0"]


def test_two_python_threads_train_their_own_models_and_read_a_shared_one():
    batches = [large_batch() for _ in range(8)]
    shared = build("numba", CONFIGS, jagrec.RowWiseAdagrad)

    def work(_):
        own = copy.deepcopy(shared)
        for features in batches:
            descend(own(features).values() * shared(features).values().detach())
        return tables_of(own)

    with ThreadPoolExecutor(2) as pool:
        torch.testing.assert_close(list(pool.map(work, "ab")), [work(0)] * 2, atol=0, rtol=0)


def test_two_python_threads_lose_no_update_of_one_model():
    config = table("", 5000, 19, "a", init_fn=torch.nn.init.zeros_)
    module = build("numba", [config], options={"lr": 1, "weight_decay": 1e-30})
    features, barrier = random_batch([config], 2000, 20), threading.Barrier(2)

    def work(_):
        barrier.wait()
        for _ in range(20):
            module(features).values().sum().backward()

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(work, "ab"))
    assert torch.equal(tables_of(module)["a"][:, 0], -40.0 * features.values().bincount(None, 5000))


class Embedded(torch.utils.data.Dataset):
    def __init__(self, module, batches):
        self.module, self.batches = module, batches

    def __len__(self):
        return len(self.batches)

    @torch.no_grad()
    def __getitem__(self, index):
        return self.module(self.batches[index]).values()


@pytest.mark.parametrize(
    "start_method",
    [
        pytest.param("fork", marks=needs_unix("fork")),
        pytest.param("spawn", marks=pytest.mark.extended),
    ],
)
def test_dataloader_workers_look_up_after_the_parent_has_used_its_threads(start_method):
    torch.set_num_threads(2)
    dataset = Embedded(build("numba", CONFIGS), [large_batch() for _ in range(4)])
    expected = [dataset[i] for i in range(4)]
    loader = DataLoader(
        dataset, None, num_workers=2, multiprocessing_context=start_method, timeout=120
    )
    torch.testing.assert_close(list(loader), expected, atol=0, rtol=0)
    descend(dataset.module(dataset.batches[0]).values())
    assert not torch.equal(dataset[0], expected[0])


@needs_unix("fork")
@pytest.mark.extended
def test_a_forked_child_neither_hangs_nor_writes_to_its_parent():
    code = """
        import os, signal, torch
        from tests.kernels.test_hazards import CONFIGS, build, large_batch

        torch.set_num_threads(2)
        module, features = build("numba", CONFIGS), large_batch()
        before = module(features).values()
        gradient = torch.ones_like(before)
        if (child := os.fork()) == 0:
            signal.alarm(60)
            module(features).values().backward(gradient)
            os._exit(0)
        print(os.waitpid(child, 0)[1], torch.equal(module(features).values(), before))
    """
    result = python(code)
    assert result.out.split() == ["0", "True"]
    assert "do not survive fork" in result.err


@pytest.mark.slow
def test_processes_fill_one_cache_at_once_and_a_damaged_one_is_mended(tmp_path):
    for expected in "cold", "warm":
        processes = [start_python(ONE_LOOK_UP, dim, NUMBA_CACHE_DIR=tmp_path) for dim in (2, 5, 5)]
        outputs = [finish(process).out.split() for process in processes]
        assert [output[:2] for output in outputs] == [["True", "numba"]] * 3
        assert outputs[0][2] == expected
    for file in tmp_path.rglob("pool*.o"):
        file.write_bytes(file.read_bytes()[:100])
    result = python(ONE_LOOK_UP, 2, NUMBA_CACHE_DIR=tmp_path)
    assert result.out.split() == ["True", "numba", "cold"]
    assert python(ONE_LOOK_UP, 2, NUMBA_CACHE_DIR=tmp_path).out.split()[2] == "warm"


@pytest.mark.slow
@needs_linux("/proc and folders")
def test_a_read_only_install_caches_at_home_or_says_that_it_cannot(tmp_path):
    """Files stand where the cache folders would go, which stops root too."""
    site, home = tmp_path / "site", tmp_path / "home"
    shutil.copytree(ROOT / "src", site, ignore=shutil.ignore_patterns("__pycache__"))
    (site / "jagrec/support/jit/__pycache__").touch()
    environment = {"PYTHONPATH": site, "XDG_CACHE_HOME": home, "NUMBA_CACHE_DIR": ""}
    code = """
        from jagrec.data.values import cells, hashing
        of = cells.StringColumn.of
        print(*hashing.raw_ids_of(of(["12"])), of(["a"]).to_arrow()[0])
    """

    home.touch()
    result = python(code, **environment)
    assert result.out.split() == ["12", "a"]
    assert result.err.count("PerformanceWarning: the compile cache cannot be used") == 1

    home.unlink()
    assert "Warning" not in python(code, **environment).err
    assert len(cached := snapshot(home)) > 2
    assert python(code, **environment).out.split() == ["12", "a"]
    assert snapshot(home) == cached


@pytest.mark.slow
@pytest.mark.skipif("platform.machine() != 'x86_64'", reason="it compiles for an older x86")
def test_a_cpu_without_vector_extensions_runs_and_says_when_it_falls_back():
    code = """
        from tests.kinds import FLOATS, build, table
        from tests.oracle import Oracle, descend, random_batch

        for data_type in FLOATS:
            configs = [table("", 50, 19, "t", data_type=data_type)]
            module, features = build("auto", configs), random_batch(configs, 9)
            oracle = Oracle(configs, module, options={"lr": 0.1})
            descend(module(features).values())
            descend(oracle(features))
            oracle.step()
            oracle.assert_matches(module, tolerance=0.01)
            print(module.kernel_backend())
    """
    result = python(code, NUMBA_CPU_NAME="generic", NUMBA_CPU_FEATURES="")
    assert result.out.split() == ["numba", "reference", "numba"]
    assert "no float16 instructions" in result.err
