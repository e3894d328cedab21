"""How often a steady step waits for the device. Only the pretend one can count that."""

import copy
import gc
import warnings
import weakref

import pytest
import torch

import jagrec
from jagrec import EmbeddingLocation, KeyedJaggedTensor, PoolingType
from jagrec.comm.devices import device_for
from jagrec.support.devices import stream_of
from tests import pretend
from tests.kinds import TRITON_DEVICE as DEVICE
from tests.kinds import sample_of, table
from tests.oracle import OPTIMIZERS, batch, copy_of_tables, random_batch, tables_of
from tests.plans import shard
from tests.ranks import on_ranks, rank

pytestmark = pytest.mark.skipif(not pretend.IS_ON, reason="test_pretend.py runs these")
CACHED = {
    "location": EmbeddingLocation.MANAGED_CACHING,
    "cache_params": jagrec.CacheParams(load_factor=0.05),
}


def tables(count, kind="", rows=200):
    pooling = [{}, {"pooling": PoolingType.MEAN}] if not kind else [{}, {}]
    return [table(kind, rows, 4, f"t{i}", **pooling[i % 2]) for i in range(count)]


def fused(configs, optimizer="rowwise", **options):
    is_pooled = isinstance(configs[0], jagrec.EmbeddingBagConfig)
    kind = jagrec.FusedEmbeddingBagCollection if is_pooled else jagrec.FusedEmbeddingCollection
    return kind(configs, *OPTIMIZERS[optimizer], device=DEVICE, **options)


def learn(module, features):
    found = module(features)
    parts = found.values() if isinstance(found, dict) else [found]
    sum(part.values().square().sum() for part in parts).backward()


def steady(step, make_batch):
    """Return what the device saw of a third step."""
    for _ in range(3):
        features = make_batch().to(DEVICE)
        with pretend.watching() as seen:
            step(features)
    return seen


def with_counts(features):
    content = features.keys(), features.values(), None, features.lengths()
    return KeyedJaggedTensor(*content, length_per_key=features.length_per_key())


def with_spare_key(features):
    return KeyedJaggedTensor.concat([batch({"spare": [[1]] * features.stride()}), features])


def with_inverse_indices(features):
    inverse = features.keys(), torch.randint(features.stride(), (len(features.keys()), 9))
    content = features.keys(), features.values(), None, features.lengths()
    return KeyedJaggedTensor(*content, inverse_indices=inverse)


UNSHARDED = {
    "pooled": (0, {}, None),
    "weighted": (0, {"is_weighted": True}, None),
    "with counts": (0, {}, with_counts),
    "with a spare key": (0, {}, with_spare_key),
    "sequence with counts": (0, {}, with_counts),
    "sequence": (1, {}, None),
    "with inverse indices": (1, {}, with_inverse_indices),
    "skipping": (1, {"out_of_range": "skip"}, None),
    "deferred": (2, {}, None),
    "managed": (1, {"location": EmbeddingLocation.MANAGED}, None),
    "cached": (2, CACHED, None),
}


@pytest.mark.parametrize(
    "case", sample_of(UNSHARDED, "pooled", "sequence with counts", "deferred", "cached")
)
def test_an_unsharded_step(case):
    waits, options, change = UNSHARDED[case]
    launches = set()
    for count in 2, 5:
        configs = tables(count, "sequence" if "sequence" in case else "")
        if case == "weighted":
            configs = [table("", 200, 4, config.name) for config in configs]
        module = fused(configs, "adam", **options)
        jagrec.defer_updates(module, case == "deferred")

        def step(features, module=module):
            learn(module, features)
            module.fused_optimizer().step()

        def make_batch(count=count):
            drawn = tables(count, rows=300 if case == "skipping" else 200)
            features = random_batch(drawn, 4, weighted=case == "weighted")
            return change(features) if change else features

        seen = steady(step, make_batch)
        assert len(seen.waits) == waits, seen.waits
        launches.add(len(seen.launches))
    assert len(launches) == 1
    assert case != "skipping" or sum(module.skipped_ids().values()) > 0


def test_a_step_of_fixed_shapes_copies_only_its_verdict():
    module, features = fused(tables(3)), random_batch(tables(3), 4)
    seen = steady(lambda features: learn(module, features), lambda: features)
    assert [copy.partition(" at ")[0] for copy in seen.copies] == ["24 bytes to the host"]


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("hash", {}),
        ("mpzch", {"ttl": 0, "clock": "steps"}),
        ("mpzch", {"disable_fallback": True, "max_probe": 2}),
        ("mch", {"eviction_interval": 1}),
        ("mch", {"eviction_interval": 3, "buckets": 2}),
    ],
)
@pytest.mark.parametrize("count", [pytest.param(1, marks=pytest.mark.slow), 3])
def test_an_id_mapped_step(kind, options, count):
    module = fused(tables(count, rows=8))
    jagrec.manage_collisions(module, kind, **options)
    raw = tables(count, rows=10**9)
    seen = steady(lambda features: learn(module, features), lambda: random_batch(raw, 6))
    assert len(seen.waits) == (1 if kind == "hash" else 2), seen.waits


def test_probing_allocates_nothing_for_each_slot():
    found = []
    for rows in 1000, 100_000:
        module, features = (
            fused(tables(1, rows=rows)),
            lambda: batch({"t0": [torch.randint(10**9, (5,)).tolist()]}),
        )
        jagrec.manage_collisions(module, "mpzch")
        found.append(steady(lambda f, module=module: learn(module, f), features).allocated)
    assert found[0] == found[1]


def test_quantized_look_ups_run_on_the_device():
    module = jagrec.quantize_inference_model(fused(tables(5)))
    seen = steady(module, lambda: random_batch(tables(5), 4))
    assert (len(seen.waits), len(seen.launches)) == (1, 2)
    assert [int(copy.split()[0]) for copy in seen.copies if "to the host" in copy] == [64]


PLANS = {
    "table-wise": [{"sharding_type": "table_wise", "ranks": [r]} for r in (0, 1)],
    "row-wise": [{"sharding_type": "row_wise", "returns": r} for r in ("sums", "rows")],
    "column-wise and replicated": [{"sharding_type": t} for t in ("column_wise", "data_parallel")],
}


@pytest.mark.parametrize("plan", sample_of(PLANS, "row-wise"))
@pytest.mark.parametrize("is_pipelined", sample_of([False, True], True))
@on_ranks(2)
def test_a_sharded_step(plan, is_pipelined):
    torch.manual_seed(rank())
    for count in 2, 4:
        model = shard(tables(count), PLANS[plan] * (count // 2), "rowwise")
        seen = (
            watch_pipeline(model, count)
            if is_pipelined
            else steady(
                lambda features, model=model: learn(model, features),
                lambda count=count: random_batch(tables(count), 4),
            )
        )
        assert 0 < len(seen.waits) <= 2, seen.waits


def watch_pipeline(model, count, device=DEVICE):
    def forward(features):
        return model(features).values().square().sum(), None

    optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], 0.1)
    pipeline = jagrec.TrainPipelineSparseDist(model, optimizer, device, custom_model_fwd=forward)

    def batches():
        while True:
            assert torch.accelerator.current_device_index() == DEVICE.index
            yield random_batch(tables(count), 4)

    source = batches()
    for _ in range(3):
        with pretend.watching() as seen:
            pipeline.progress(source)
    return seen


def test_a_pipeline_waits_only_on_its_own_thread_which_has_the_right_device():
    (wait,) = watch_pipeline(fused(tables(3)), 3).waits
    assert "kernels/gpu/routing.py" in wait


BAD = {
    "id": (
        batch({"t0": [[1], [2]], "t1": [[3], [200]]}),
        IndexError,
        "'t1' has id 200 in sample 1",
    ),
    "lengths": (
        KeyedJaggedTensor(["t0", "t1"], torch.arange(4), lengths=torch.tensor([3, -1, 1, 1])),
        ValueError,
        "sample 1 of feature 't0' has length -1",
    ),
    "lengths and counts": (
        KeyedJaggedTensor(
            ["t0", "t1"], torch.arange(4), None, torch.tensor([1, 2, 1, 1]), length_per_key=[2, 2]
        ),
        ValueError,
        "sum to 5",
    ),
    "counts": (
        KeyedJaggedTensor(
            ["t0", "t1"], torch.arange(4), None, torch.ones(4).int(), length_per_key=[1, 3]
        ),
        ValueError,
        "contradict length_per_key",
    ),
}


@pytest.mark.parametrize("fault", BAD)
def test_a_bad_batch_changes_no_table_and_a_later_call_names_it(fault):
    bad, error, message = BAD[fault]
    good = random_batch(tables(2), 4).to(DEVICE)
    module, other = fused(tables(2), "adam"), fused(tables(2), "adam")
    for one in module, other:
        learn(one, good)
    twins, bad = copy.deepcopy([module, other]), bad.to(DEVICE)
    with pretend.watching() as seen:
        outputs = [module(good).values(), module(bad).values(), other(good).values()]
        sum(output.square().sum() for output in outputs).backward()
    assert not seen.waits
    assert not outputs[1].any()
    with pytest.warns(UserWarning, match="batch 3 of the collection of table 't0'"):
        module.state_dict()
    with pytest.raises(error, match=f"{message}.* batch 3 of"):
        module(good)
    for one, twin in zip((module, other), twins, strict=True):
        learn(one, good)
        learn(twin, good)
        torch.testing.assert_close(tables_of(one), tables_of(twin), rtol=0, atol=0)


def test_bad_sequences_are_well_formed_and_impossible_counts_raise_at_once():
    module = fused(tables(2, "sequence"))
    learn(module, random_batch(tables(2), 4).to(DEVICE))
    content = ["t0", "t1"], torch.arange(4), None, torch.ones(4).int()
    with pytest.raises(ValueError, match="contradict length_per_key"):
        module(KeyedJaggedTensor(*content, length_per_key=[2, 1000]).to(DEVICE))
    assert not module(with_counts(BAD["id"][0]).to(DEVICE))["t0"].to_padded_dense(2).any()
    with pytest.raises(IndexError, match="has id 200"):
        learn(module, random_batch(tables(2), 4).to(DEVICE))


def test_a_bad_batch_also_stops_the_tables_on_other_devices():
    devices = DEVICE, "pretend:0", "cpu"
    modules, good = [fused(tables(2), "adam").to(d) for d in devices], random_batch(tables(2), 4)

    def step(first):
        pairs = zip(modules, [first, good, good], strict=True)
        outputs = [m(features.to(m.device)) for m, features in pairs]
        sum(output.values().sum().cpu() for output in outputs).backward()

    for _ in range(2):
        step(good)
    before = list(map(copy_of_tables, modules[1:]))
    with pytest.raises(IndexError, match="batch 3"):
        list(map(step, [BAD["id"][0], good]))
    torch.testing.assert_close(list(map(tables_of, modules[1:])), before, rtol=0, atol=0)


def test_the_update_runs_on_the_callers_stream(monkeypatch):
    module, features, streams = fused(tables(1)), batch({"t0": [[1]]}).to(DEVICE), set()
    learn(module, features)
    monkeypatch.setattr("jagrec.kernels.gpu.launching.run", lambda *_: None)
    monkeypatch.setattr(module.engine.store, "update", lambda *_: streams.add(stream_of(DEVICE)))
    with torch.Stream(DEVICE) as stream, torch.autograd.set_multithreading_enabled(True):
        for _ in range(60):  # Which thread ends a pass is a matter of chance.
            learn(module, features)
    assert streams == {stream}


def test_a_pipeline_keeps_a_batchs_memory_through_its_step():
    def forward(batch):
        dropped = weakref.ref(batch.pop("x"))
        return torch.zeros(1, requires_grad=True), dropped() is not None

    optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], 0.1)
    pipeline = jagrec.TrainPipelineBase(torch.nn.Identity(), optimizer, DEVICE, forward)
    assert pipeline.progress(iter([{"x": torch.ones(3)}]))


def test_bad_batches_that_follow_an_unreported_one_are_counted():
    module, good, bad = (
        fused(tables(2)),
        random_batch(tables(2), 4).to(DEVICE),
        BAD["id"][0].to(DEVICE),
    )
    for features in good, bad, good, bad:
        learn(module, features)
    torch.accelerator.synchronize()
    with pytest.raises(IndexError, match=r"batch 2 of .* for 1 after it"):
        module(good)


def test_a_rank_takes_its_own_device_among_those_that_it_sees(monkeypatch):
    monkeypatch.setenv("LOCAL_RANK", "1")
    assert device_for(DEVICE.type).index == 1
    monkeypatch.setenv("LOCAL_RANK", "2")
    monkeypatch.setenv("SLURM_GPUS_PER_TASK", "2")
    assert device_for(DEVICE.type).index == 0


def test_pinning_takes_only_the_size_of_the_table():
    module = fused([table("", 1025, 4, "t")], location=EmbeddingLocation.MANAGED)
    home = module.table_weights()[0].array.home
    assert (home.is_pinned(), home.untyped_storage().nbytes()) == (True, 1025 * 16)


def test_a_bad_batch_raises_at_once_in_a_first_call_and_outside_of_training():
    bad, module = BAD["id"][0].to(DEVICE), fused(tables(2))
    with pytest.raises(IndexError):
        module(bad)
    learn(module, random_batch(tables(2), 4).to(DEVICE))
    with pytest.raises(IndexError), torch.no_grad():
        module(bad)
    with pytest.raises(IndexError):
        module.eval()(bad)
    with pytest.raises(IndexError):
        module.train().requires_grad_(False)(bad)


def test_a_bad_last_batch_is_reported_when_its_collection_goes():
    module = fused(tables(2))
    for features in random_batch(tables(2), 4), BAD["id"][0]:
        learn(module, features.to(DEVICE))
    torch.accelerator.synchronize()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        del module
        gc.collect()
    assert any("batch 2 of" in str(warning.message) for warning in caught)


def test_a_counted_batch_is_rearranged_without_a_wait_and_notices_other_lengths():
    features = batch({"a": [[1, 2]], "b": [[3]]}).to(DEVICE).sync()
    with pretend.watching() as seen:
        assert features.permute([1, 0]).split([1, 1])[1]["a"].values().shape == (2,)
    assert not seen.waits
    features._lengths = features.lengths().flip(0)
    assert features.length_per_key() == [1, 2]
