"""Tables in files and behind caches, against the same tables in memory, bit for bit."""

import copy
import errno
import io
import os
import pickle
import signal

import pytest
import torch
from torch import nn

import jagrec
from jagrec import CacheAlgorithm, CacheParams, DataType, EmbeddingLocation
from jagrec.kernels import moves
from jagrec.tables import sharded
from jagrec.tables.offload import copies, directory
from tests import dlrm, hosts
from tests.commands import python
from tests.kernels.test_properties import quick_and_extended, random_case, train
from tests.kinds import build, table
from tests.oracle import OPTIMIZERS, batch, descend, random_batch

MANAGED = {"location": EmbeddingLocation.MANAGED}
CONFIGS = [table("", 300, 3, "a"), table("", 50, 19, "b", ["b", "c"])]


def cached(load_factor=0.01, algorithm=None):
    cache = CacheParams(algorithm, load_factor)
    return {"location": EmbeddingLocation.MANAGED_CACHING, "cache_params": cache}


def pair(where, configs=CONFIGS, optimizer=OPTIMIZERS["rowwise-l2"], kind="numba", **arguments):
    """Offloaded, and in memory."""
    modules = []
    for location in where, {}:
        torch.manual_seed(1)
        modules.append(build(kind, configs, *optimizer, **arguments, **location))
    return modules


def assert_identical(found, expected):
    torch.testing.assert_close(found, expected, atol=0, rtol=0)


def everything(module):
    return module.state_dict(), module.fused_optimizer().state_dict()["state"]


def steps(modules, count=3, samples=8, configs=CONFIGS):
    for _ in range(count):
        features = random_batch(configs, samples)
        outputs = [module(features).values() for module in modules]
        assert_identical(outputs[1:], outputs[:1] * len(outputs[1:]))
        for output in outputs:
            descend(output)


@pytest.mark.parametrize("seed", quick_and_extended([100, 101], range(100, 130)))
def test_any_collection_trains_bit_for_bit_as_in_memory(seed):
    dtypes = DataType.FP32, DataType.FP16, DataType.BF16
    suffix, configs, optimizer, arguments, batches = random_case(seed, dtypes)
    where = [MANAGED, cached(), cached(0.1, CacheAlgorithm.LFU)][seed % 3]
    kind = ("reference" if seed % 7 == 0 else "numba") + suffix
    found = [
        [
            train(jagrec.defer_updates(module, seed % 5 == 0), some)
            for some in (batches, batches[::-1])
        ]
        for module in pair(where, configs, optimizer, kind, **arguments)
    ]
    assert_identical(*found)


@pytest.mark.parametrize("name", quick_and_extended(["partial-adam"], ["amsgrad"]))
def test_state_moves_with_its_row_through_a_cache_that_always_evicts(name, monkeypatch):
    monkeypatch.setattr(directory, "_LAST_TICK", 16)
    modules = pair(cached(), CONFIGS[1:], OPTIMIZERS[name])
    for samples in 1, 30, 0, 1, 2, 1:  # The cache grows for the large batch, and shrinks again.
        steps(modules, 4, samples)
    assert_identical(*map(everything, modules))
    assert modules[0].cache_counters()["b"]["evictions"] > 50


@pytest.mark.parametrize(("algorithm", "kept"), [(CacheAlgorithm.LRU, 0), (CacheAlgorithm.LFU, 1)])
def test_a_frequent_row_outlasts_a_scan_only_under_lfu(algorithm, kept):
    module = build("numba", [table("", 100, 3, "a")], **cached(0.05, algorithm))
    descend(module(batch({"a": [[7] * 4]})).values())
    for row in [*range(10, 20), 7]:
        module(batch({"a": [[row]]}))
    assert module.cache_counters()["a"] == {
        **{"hits": 3 + kept, "misses": 12 - kept, "hit_rate": (3 + kept) / 15},
        **{"evictions": 7 - kept, "write_backs": 1 - kept, "prefetched": 0},
    }


@pytest.mark.parametrize("where", [MANAGED, cached()], ids=["file", "cache"])
def test_the_weights_read_and_change_like_any_tensor(where, monkeypatch):
    monkeypatch.setattr(sharded, "_BLOCK_BYTES", 500)
    modules = pair(where)
    rows, values = torch.tensor([4, -1, 9]), torch.randn(3, 19)
    for change in [
        lambda w: w.mul_(0.5),
        lambda w: w[3].zero_(),
        lambda w: w[5:40:3, 2:7].add_(torch.arange(5.0)),
        lambda w: w.__setitem__(rows, values),
        lambda w: w[:, 1].copy_(torch.arange(50) / 50),
        lambda w: w.index_fill_(0, rows[:1], 2),
        lambda w: w.fill_(0.25),
    ]:
        steps(modules, 1)
        weights = [module.embedding_bags["b"].weight.data for module in modules]
        for weight in weights:
            change(weight)
        assert_identical(
            *([w.clone(), w[rows], w[7, 3].item(), w.sum(0), w[-2:].tolist()] for w in weights)
        )
    steps(modules)
    for refused in weights[0].t, weights[0].flatten, modules[0].half:
        with pytest.raises(TypeError, match="offloaded"):
            refused()
    with pytest.raises(IndexError, match="row 50"):
        weights[0][torch.tensor([50])]


@pytest.mark.parametrize("where", [MANAGED, cached()], ids=["file", "cache"])
def test_copies_are_independent_and_state_dicts_pass_both_ways(where):
    modules = pair(where)
    steps(modules)
    file = io.BytesIO()
    torch.save(everything(modules[0]), file)
    weights, state = torch.load(io.BytesIO(file.getvalue()))
    assert {type(weight) for weight in weights.values()} == {torch.Tensor}
    assert_identical((weights, state), everything(modules[1]))
    modules += [copy.deepcopy(modules[0].to("cpu")), pickle.loads(pickle.dumps(modules[0]))]
    for source, target in (0, where), (0, {}), (1, where):
        modules.append(build("numba", CONFIGS, *OPTIMIZERS["rowwise-l2"], device="meta", **target))
        modules[-1].to_empty(device="cpu").load_state_dict(modules[source].state_dict())
        modules[-1].fused_optimizer().load_state_dict(
            modules[source].fused_optimizer().state_dict()
        )
    steps(modules)
    kinds = [type(module.embedding_bags["a"].weight).__name__ == "Offloaded" for module in modules]
    assert kinds == [True, False, True, True, True, False, True]


def test_fusing_keeps_weights_an_init_fn_runs_and_quantizing_reads_them():
    configs = [table("", 40, 3, "a", init_fn=nn.init.orthogonal_)]
    modules = pair(cached(), configs, OPTIMIZERS["sgd"])
    plain = jagrec.EmbeddingBagCollection(configs)
    plain.load_state_dict(modules[0].state_dict())
    modules.append(jagrec.fuse_embedding_optimizer(plain, *OPTIMIZERS["sgd"], **MANAGED))
    steps(modules, configs=configs)
    assert_identical(*(jagrec.quantize_inference_model(m).state_dict() for m in modules[1:]))


@pytest.mark.parametrize("id_map", ["mpzch", "mch"])
def test_rows_that_an_id_map_takes_over_start_afresh(id_map):
    options = {"ttl": 0, "clock": "steps"} if id_map == "mpzch" else {"eviction_interval": 1}
    modules = [jagrec.manage_collisions(m, id_map, **options) for m in pair(cached(), CONFIGS[1:])]
    steps(modules, 12, configs=[table("", 10**9, 19, "b", ["b", "c"])])
    assert modules[0].id_maps.counters()["b"]["evictions"] > 50
    assert_identical(*map(everything, modules))


@pytest.mark.slow
@pytest.mark.parametrize("where", [MANAGED, cached(1e-6)], ids=["file", "cache"])
def test_a_huge_table_is_ready_at_once_and_its_checkpoint_is_small(where, tmp_path):
    configs = [table("", 10**8, 19, "a")]
    first, second, third = (
        build("numba", configs, *OPTIMIZERS["rowwise-l2"], offload_dir=tmp_path / "rows", **w)
        for w in (where, MANAGED, cached(1e-6))
    )
    steps([first], configs=configs)
    steps([second], configs=configs)
    jagrec.save_checkpoint(tmp_path / "saved", first)
    assert sum(file.stat().st_size for file in (tmp_path / "saved").iterdir()) < 20_000
    jagrec.load_checkpoint(tmp_path / "saved", second)
    jagrec.load_checkpoint(tmp_path / "saved", third)
    modules = [first, second, third, jagrec.DistributedModelParallel(copy.deepcopy(first))]
    touched = torch.tensor(first.embedding_bags["a"].weight.touched_rows())
    assert_identical(*(m.embedding_bags["a"].weight[touched] for m in (first, third)))
    steps(modules, configs=configs)
    assert not list((tmp_path / "rows").iterdir())


def test_a_checkpoint_passes_between_memory_and_files_and_damage_is_found(tmp_path):
    modules = pair(cached())
    steps(modules)
    for source, where in (modules[0], {}), (modules[1], MANAGED), (modules[0], cached()):
        jagrec.save_checkpoint(tmp_path / "saved", source)
        modules.append(build("numba", CONFIGS, *OPTIMIZERS["rowwise-l2"], **where))
        jagrec.load_checkpoint(tmp_path / "saved", modules[-1])
        assert_identical(everything(modules[-1]), everything(modules[1]))
    steps(modules)
    (file,) = (tmp_path / "saved").glob("*.safetensors")
    data = bytearray(file.read_bytes())
    data[8 + int.from_bytes(data[:8], "little")] ^= 1  # The first row's number.
    file.write_bytes(data)
    with pytest.raises(ValueError, match="damaged"):
        jagrec.load_checkpoint(tmp_path / "saved", modules[0])
    steps(modules)


@pytest.mark.parametrize("where", [MANAGED, cached()], ids=["file", "cache"])
def test_a_full_disk_and_ctrl_c_lose_nothing(where, monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    configs = [CONFIGS[0], table("", 10**5, 19, "b")]
    modules = pair(where, configs)
    steps(modules, configs=configs)
    with monkeypatch.context() as patch:
        patch.setattr("jagrec.machine.pages.reserve", refuse)
        with pytest.raises(ValueError, match=r"No space left on device\. Make room"):
            modules[0](random_batch(configs, 30_000))
    with monkeypatch.context() as patch:
        patch.setattr(copies, "move_rows", lambda m: (signal.raise_signal(2), moves.move_rows(m)))
        with pytest.raises(KeyboardInterrupt):
            modules[0](random_batch(configs, 100))
    steps(modules, configs=configs)
    assert_identical(*map(everything, modules))


@pytest.mark.extended
@pytest.mark.skipif(not hosts.are_possible(), reason="mounting a small disk needs root")
def test_a_disk_that_really_fills_gives_an_error_and_no_signal(tmp_path):
    code = f"""
        import ctypes, subprocess
        assert ctypes.CDLL(None).unshare(0x20000) == 0  # Mounts of its own, which end with it.
        subprocess.run("mount --make-rprivate /".split(), check=True)
        subprocess.run([*"mount -t tmpfs -o size=9m none".split(), "{tmp_path}"], check=True)
        from tests.modules.test_offloaded import *
        configs = [table("", 10**6, 19, "a")]
        module = build("numba", configs, offload_dir="{tmp_path}", **MANAGED)
        with pytest.raises(ValueError, match="No space left"):
            steps([module], 100, 5000, configs)
        print(module.embedding_bags["a"].weight[:].isfinite().all().item())
    """
    assert python(code).out.split() == ["True"]


@pytest.mark.parametrize("where", [MANAGED, cached(0.5)], ids=["file", "cache"])
def test_a_pipeline_prefetches_and_gives_the_plain_loops_result(where):
    model, expected = dlrm.build(**where), dlrm.build()
    pipeline = jagrec.TrainPipelineSparseDist(model, dlrm.optimizer_of(model), "cpu")
    optimizer, batches = dlrm.optimizer_of(expected), [dlrm.make_batch(i) for i in range(20)]
    stream = iter(batches)
    for one in batches:
        pipeline.progress(stream)
        dlrm.step(expected, optimizer, [one])
    dlrm.assert_alike(model, expected, tolerance=0)
    if where is not MANAGED:
        counted = model.get_submodule(dlrm.PATH).cache_counters()["b"]
        assert counted["prefetched"] > 3 * counted["misses"]


@pytest.mark.extended
@pytest.mark.parametrize("where", [MANAGED, cached(0.5)], ids=["file", "cache"])
def test_a_compiled_model_reads_offloaded_tables(where):
    model, expected, features = dlrm.build(**where), dlrm.build(), dlrm.make_batch(0)
    assert_identical(
        torch.compile(model, fullgraph=True, backend="eager")(features), expected(features)
    )


def test_options_that_would_do_nothing_are_refused(tmp_path):
    with pytest.raises(ValueError, match="are for location"):
        build("numba", CONFIGS, cache_params=CacheParams(), **MANAGED)
    with pytest.raises(ValueError, match="load_factor is 20"):
        CacheParams(load_factor=20)
    (tmp_path / "file").touch()
    with pytest.raises(ValueError, match="choose another folder"):
        build("numba", CONFIGS, offload_dir=tmp_path / "file", **MANAGED)
