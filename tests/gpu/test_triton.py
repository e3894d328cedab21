"""The Triton kernels against the reference: on a GPU, or else in Triton's interpreter."""

import copy
import importlib
import itertools
import json
import random
import re
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch

import jagrec
from jagrec import DataType, PoolingType
from jagrec.engine.layouts import row_by_row
from jagrec.kernels import choose_probe
from jagrec.kernels.interface import Table
from jagrec.kernels.optimizers import KINDS, Hyperparameters
from jagrec.kernels.optimizers.base import factors_at
from jagrec.kernels.reference.probe import probe as reference_probe
from jagrec.kernels.slots import CERTAIN, EMPTY, Probing, Run, Slots
from jagrec.tables.weights import allocate
from tests import pretend
from tests.commands import python
from tests.kernels.test_properties import quick_and_extended, random_case, train
from tests.kinds import FLOATS, HAS_GPU, TRITON_DEVICE, build, facing_the_cpu, sample_of, table
from tests.modules.test_offloaded import MANAGED, cached, everything, pair, steps
from tests.modules.test_quantized import DTYPES, assert_same_output, mixed
from tests.oracle import OPTIMIZERS, batch, descend, random_batch, tables_of
from tests.ranks import on_ranks

pytest.importorskip("triton")
backend = importlib.import_module("jagrec.kernels.gpu.backend")
launching = importlib.import_module("jagrec.kernels.gpu.launching")


def assert_close(found, expected, tolerance):
    torch.testing.assert_close(
        found, expected, atol=tolerance, rtol=tolerance, check_device=False, equal_nan=True
    )


@pytest.mark.extended
@pytest.mark.parametrize("seed", range(60) if HAS_GPU else [3, 5, 10])
def test_random_collections_match_the_reference(seed):
    suffix, configs, optimizer, arguments, batches = random_case(seed)
    fast, plain = (
        build(k + suffix, configs, *optimizer, **arguments) for k in ("triton", "reference")
    )
    plain.load_state_dict(fast.state_dict())
    jagrec.defer_updates(fast, seed % 5 == 0)
    assert_close(train(fast, batches), train(plain, batches), 3e-3)


@pytest.mark.parametrize("dim", quick_and_extended([8], [1, 130]))
def test_hot_rows_are_summed_in_pieces_across_many_programs(dim, monkeypatch):
    monkeypatch.setattr(backend, "PIECE", 4)
    monkeypatch.setattr(backend, "MOST_PROGRAMS", 3)
    monkeypatch.setattr(launching, "TILE", 16 * max(dim & -dim, 4) if dim < 100 else 8192)
    configs = [table("", 5, dim, "a", ["a", "b"], pooling=PoolingType.MEAN), table("", 9, dim, "c")]
    modules = [
        build(k, configs, *OPTIMIZERS["rowwise"], is_weighted=True) for k in ("triton", "reference")
    ]
    modules[1].load_state_dict(modules[0].state_dict())
    features = random_batch(configs, 18, 3, weighted=True)
    for module in modules:
        descend(module(features).values())
    assert_close(*map(everything, modules), 1e-5)


@pytest.mark.extended
def test_an_update_repeats_bit_for_bit_and_its_launches_do_not_grow_with_the_tables(monkeypatch):
    launches, run = [], launching.run
    monkeypatch.setattr(launching, "run", lambda *arguments: launches[-1].append(run(*arguments)))
    for count in 2, 12:
        configs = [table("", 4, 5 + i % 4, f"t{i}") for i in range(count)]
        launches.append([])
        module, features = build("triton", configs), random_batch(configs, 2000 if HAS_GPU else 40)
        for one in (twins := [module, copy.deepcopy(module)]):
            launches.append([])
            descend(one(features).values())
        assert_close(*map(tables_of, twins), 0)
    assert len(launches[1]) == len(launches[4]) <= 6


@pytest.mark.parametrize("data_type", FLOATS[1:])
def test_rounding_has_the_references_bits(data_type):
    changes = torch.randn(300, 20) * 10 ** torch.randint(-9, 5, (300, 20)).float()
    changes[0, :4] = torch.tensor([float("nan"), float("inf"), -1e38, 0])
    config = table("", 300, 20, "t", data_type=data_type, init_fn=torch.nn.init.zeros_)
    modules = [build(kind, [config], options={"lr": 1}) for kind in ("triton", "reference")]
    for module in modules:
        module(batch({"t": [[row] for row in range(300)]})).values().backward(-changes)
    assert_close(*map(tables_of, modules), 0)


def test_rows_beyond_32_bits_of_keys_and_of_addresses():
    """In host memory only the pages of these rows exist."""
    if pretend.IS_ON:
        pytest.skip("the pretend device would touch all 4 GB")
    (weight,) = allocate([((2**31 + 9, 1), torch.float16)], TRITON_DEVICE)
    kernels = backend.TritonBackend([Table(weight, False, KINDS["sgd"], (), 0, 0)])
    rows = torch.tensor([2**31 + 8, 8, 2**31 + 8], device=TRITON_DEVICE)
    route, options = (
        row_by_row([0], [3], [1], rows),
        Hyperparameters(*[0.0] * 10)._replace(lr=1.0, sign=1.0),
    )
    kernels.update(route, torch.ones(3, device=TRITON_DEVICE), [options], rows[:1].sign())
    assert kernels.look_up(route).tolist() == weight[rows, 0].tolist() == [-2, -1, -2]


@pytest.mark.parametrize("kind", ["weighted", "sequence"])
def test_quantized_tables_give_what_their_rows_stand_for(kind):
    options = {"is_weighted": True} if kind == "weighted" else {}
    configs, source, oracle = mixed(kind, **options)
    made = jagrec.quantize_inference_model(source.to(TRITON_DEVICE), per_table_weight_dtype=DTYPES)
    module = type(made)(made.configs, device=TRITON_DEVICE, backend="triton", **options)
    module.load_state_dict(made.state_dict())
    assert_same_output(
        facing_the_cpu(module), oracle, random_batch(configs, 9, weighted=bool(options))
    )


@pytest.mark.extended
@pytest.mark.parametrize("where", [MANAGED, cached(), {"location": jagrec.EmbeddingLocation.HOST}])
def test_offloaded_tables_train_bit_for_bit_as_on_the_device(where, tmp_path):
    configs = [table("", 300, 8, "a", data_type=DataType.BF16)]
    modules = pair(where, configs, kind="triton")
    steps(modules, 3, 3, configs)
    jagrec.save_checkpoint(tmp_path / "saved", modules[0])
    jagrec.load_checkpoint(tmp_path / "saved", modules[1])
    steps(modules, 2, 3, configs)
    assert_close(*map(everything, modules), 0)


@pytest.mark.parametrize("seed", range(40) if HAS_GPU else quick_and_extended([1], range(4)))
def test_probing_places_ids_as_the_reference_does(seed):
    dice, maps = random.Random(seed), []
    for _ in range(2):
        size, reserved = dice.choice([5, 90]), dice.choice([0, 2])
        how = Probing(
            3, size, reserved, min(dice.choice([3, 80]), size - reserved), dice.randrange(2)
        )
        how = how._replace(evicts=seed % 4 > 0, takes_oldest=seed % 2, key=seed, first_row=size)
        maps.append(Slots(how, *torch.full((2, 2 * size), EMPTY), size + torch.tensor([0, 3])))
    theirs = copy.deepcopy(maps)
    ours = [Slots(m.probing, *(t.clone().to(TRITON_DEVICE) for t in m[1:])) for m in maps]
    pool = torch.tensor(
        [-1, 2**63 - 1, -(2**63), *(dice.getrandbits(64) - 2**63 for _ in range(900))]
    )
    pool = pool[pool % 3 > 0]  # The first bucket is another rank's.
    for now in range(1, 5):
        changes = {"now": now, "writes": now != 3, "chance": dice.choice([CERTAIN, CERTAIN // 2])}
        ours, theirs = (
            [m._replace(probing=m.probing._replace(**changes)) for m in all]
            for all in (ours, theirs)
        )
        ids, rows = pool[torch.randint(len(pool), (500,))], torch.zeros(2, 500, dtype=torch.int64)
        runs = [Run(1, 300, 490, now), Run(0, 0, 200, now), Run(0, 220, 300, now + 1)]
        found = rows[0].to(TRITON_DEVICE)
        probed = choose_probe("triton", TRITON_DEVICE)(ours, runs, ids.to(TRITON_DEVICE), found)
        assert_close(probed, reference_probe(theirs, runs, ids, rows[1]), 0)
        assert_close([found, *(m[1:] for m in ours)], [rows[1], *(m[1:] for m in theirs)], 0)


@pytest.mark.extended
def test_an_id_map_resets_rows_on_the_device():
    modules = pair({}, [table("", 20, 8, "a")], kind="triton")
    modules[1] = build("reference", [table("", 20, 8, "a")], *OPTIMIZERS["rowwise-l2"])
    modules[1].seed = modules[0].seed
    modules[1].load_state_dict(modules[0].state_dict())
    for module, name in zip(modules, ("triton", "reference"), strict=True):
        jagrec.manage_collisions(module, "mpzch", ttl=0, clock="steps", backend=name)
    for _ in range(4):
        features = random_batch([table("", 10**9, 8, "a")], 6)
        for module in modules:
            descend(module(features).values())
    assert modules[0].id_maps.counters()["a"]["evictions"] > 0
    assert_close(*map(everything, modules), 1e-5)


@pytest.mark.extended
@pytest.mark.skipif(HAS_GPU, reason="these ranks are not on NCCL")
@pytest.mark.parametrize("optimizer", sample_of(["lamb", "partial-lamb", "rowwise"], "rowwise"))
@on_ranks(2)
def test_a_cut_table_trains_like_one_process(optimizer):
    from tests.plans import Whole, oracle_of, random_batches, shard, step_both

    configs = [table("", 37, 10, "a", pooling=PoolingType.MEAN)]
    cut = {"column_cuts": [0, 4, 10], "row_cuts": [0, 20, 37], "ranks": [[0, 1], [1, 1]]}
    model, oracle = (
        shard(configs, [cut], optimizer, backend="triton"),
        oracle_of(configs, optimizer),
    )
    for step in range(2):
        step_both(model, oracle, random_batches(configs, step))
    oracle.assert_matches(Whole(model), tolerance=1e-4)


def test_without_triton_a_gpu_gets_the_reference_and_a_warning(monkeypatch):
    monkeypatch.setitem(importlib.sys.modules, launching.__name__, None)
    with pytest.warns(jagrec.PerformanceWarning, match="Triton 3.6 or later is not installed"):
        assert choose_probe("auto", torch.device("cuda")) is reference_probe
    with pytest.raises(ValueError, match="Triton kernels cannot run"):
        choose_probe("triton", torch.device("cuda"))


@pytest.mark.parametrize(
    "flags",
    [
        pytest.param(["sm_90", "gfx942"], marks=pytest.mark.extended),
        pytest.param(["--all"], marks=pytest.mark.slow),
    ],
)
def test_every_kernel_compiles_to_lean_code_for_nvidia_and_amd(flags, tmp_path):
    code = "from tests.gpu.ahead_of_time import main; main()"
    found = python(code, "--json", *flags, TRITON_INTERPRET=0, TRITON_CACHE_DIR=tmp_path)
    found = json.loads(found.out)
    sources = "".join(path.read_text() for path in Path(backend.__file__).parent.glob("*.py"))
    launched = re.findall(r"\b_?launch\(\s*(?:\w+\.)?(?!kernel|stage)(\w+),", sources)
    targets = {"sm_80", "sm_90", "sm_100", "gfx942"} if "--all" in flags else flags
    assert {(f["kernel"], f["target"]) for f in found} == set(itertools.product(launched, targets))
    assert [f for f in found if f["registers"] > 128 or f["spilled bytes"] > 32] == []
    wide = [f["widest load"] for f in found if "float32" in f["variant"] and "=128" in f["variant"]]
    assert set(wide) == {128}


def test_factors_are_the_cpus():
    options = [
        Hyperparameters(0.1, 0.2, -1, 0.3, 0.4, beta, 0.999, 0.5, 1, 1e-8) for beta in (0, 0.9)
    ]
    cases = list(itertools.product(range(2), ["adam", "momentum"], [1, 2, 10**7]))
    weight, steps = torch.zeros(1, 1, device=TRITON_DEVICE), [step for _, _, step in cases]
    kernels = backend.TritonBackend([Table(weight, False, KINDS[k], (), g, 0) for g, k, _ in cases])
    expected = [factors_at(options[g], step, KINDS[k].corrects_bias) for g, k, step in cases]
    found = kernels._factors(options, torch.tensor(steps, device=TRITON_DEVICE))
    assert_close(found, torch.from_numpy(np.array(expected, np.float32)), 1e-7)


def test_a_missing_compiler_is_named(monkeypatch):
    def fail():
        raise RuntimeError("Failed to find C compiler.")

    monkeypatch.setattr(launching, "IS_INTERPRETED", False)
    driver = SimpleNamespace(active=SimpleNamespace(get_current_device=fail))
    monkeypatch.setattr(launching.triton.runtime, "driver", driver)
    with pytest.warns(jagrec.PerformanceWarning, match="needs a C compiler .*Failed to find"):
        assert choose_probe("auto", torch.device("cuda")) is reference_probe


@pytest.mark.skipif(pretend.IS_ON, reason="the pretend device launches in its own way")
def test_a_second_launch_calls_the_compiled_code_with_every_argument_in_order(monkeypatch):
    monkeypatch.setattr(launching, "IS_INTERPRETED", False)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: -1)
    kernel, rows = mock.MagicMock(arg_names=["rows", "count", "A", "B"]), torch.zeros(1)
    through_jit = kernel.__getitem__.return_value
    compiled = through_jit.return_value.__getitem__
    for tensor, count in (rows, 1), (rows, 2**31), (rows.long(), 1), (rows, 16):
        launching.launch(kernel, 7, tensor, count, B=2, A=1, num_warps=2)
    assert through_jit.call_count == 3
    compiled.assert_called_once_with((7, 1, 1))
    compiled.return_value.assert_called_once_with(rows, 16, 1, 2)
