"""Quantized collections, against the format's definition in NumPy and plain collections."""

import copy
import importlib.util
import pickle
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch import nn

import jagrec
from jagrec import DataType, PoolingType, quantize_inference_model
from jagrec.kernels import packed
from jagrec.tables import sharded
from tests import dlrm, ranks
from tests.kinds import table
from tests.modules.test_contract import BAD_BATCHES, raw
from tests.oracle import batch, flat_output, random_batch

BITS = {DataType.INT8: 8, DataType.INT4: 4, DataType.INT2: 2}
# Between them, the dimensions have every width of vector, and every place within a byte.
MIXED = {
    "a": (31, DataType.INT8),
    "b": (31, DataType.INT4),
    "c": (31, DataType.INT2),
    "d": (1, DataType.INT2),
    "e": (130, DataType.INT4),
    "f": (10, DataType.FP16),
}
DTYPES = {name: dtype for name, (_, dtype) in MIXED.items()}


def rounded(weight, data_type):
    """What a table of that type stands for."""
    if data_type not in BITS:
        return weight.half().float()
    rows, most = weight.detach().numpy(), np.float32(2 ** BITS[data_type] - 1)
    bias = rows.min(1, keepdims=True).astype(np.float16).astype(np.float32)
    scale = ((rows.max(1, keepdims=True) - bias) / most).astype(np.float16).astype(np.float32)
    scale[scale == 0] = 1
    return torch.from_numpy(np.clip(np.rint((rows - bias) * (1 / scale)), 0, most) * scale + bias)


def mixed(kind, **options):
    """A float collection, and one that holds what its quantized rows stand for."""
    configs = [table(kind, 20 + dim, dim, name) for name, (dim, _) in MIXED.items()]
    configs[0].feature_names = ["a", "b"]
    if kind != "sequence":
        configs[1::2] = [replace(config, pooling=PoolingType.MEAN) for config in configs[1::2]]
    plain = jagrec.EmbeddingCollection if kind == "sequence" else jagrec.EmbeddingBagCollection
    source = plain(configs, **options)
    oracle = copy.deepcopy(source)
    for weight, data_type in zip(oracle.parameters(), DTYPES.values(), strict=True):
        weight.data = rounded(weight.detach(), data_type)
    return configs, source, oracle


def assert_same_output(module, oracle, features):
    torch.testing.assert_close(flat_output(module(features)), flat_output(oracle(features)))


@pytest.mark.parametrize(
    ("bits", "expected"),
    [
        (8, [0, 43, 85, 106, 128, 170, 213, 255, 6, 34, 0, 188]),
        (4, [48, 101, 168, 253, 102, 50, 0, 188]),
        (2, [80, 234, 0, 60, 0, 188]),
    ],
)
def test_the_bytes_of_a_known_row(bits, expected):
    row = torch.tensor([[-1, -0.5, 0, 0.25, 0.5, 1, 1.5, 2]])
    assert packed.pack(row, bits).tolist() == [expected]


@pytest.mark.parametrize("bits", [8, 4, 2])
def test_the_bytes_are_fbgemms(bits):
    if importlib.util.find_spec("fbgemm_gpu"):
        importlib.import_module("fbgemm_gpu")
        theirs = torch.ops.fbgemm.FloatToFusedNBitRowwiseQuantizedSBHalf
    elif bits < 8 and "fbgemm" in torch.backends.quantized.supported_engines:

        def theirs(rows, bits):
            return getattr(torch.ops.quantized, f"embedding_bag_{bits}bit_prepack")(rows)
    else:
        pytest.skip("FBGEMM is not installed")
    rows = torch.randn(3000, 24) * 10 ** torch.linspace(-9, 4, 3000)[:, None]
    rows = torch.cat([rows, rows[:, :1].expand(-1, 24), rows + 1, torch.zeros(1, 24)])
    assert torch.equal(packed.pack(rows, bits), theirs(rows, bits))


@pytest.mark.parametrize("backend", ["numba", "reference"])
@pytest.mark.parametrize("kind", ["pooled", "weighted", "sequence"])
def test_mixed_tables_give_what_their_rows_stand_for(kind, backend, monkeypatch):
    monkeypatch.setattr(sharded, "_BLOCK_BYTES", 1000)
    options = {"is_weighted": True} if kind == "weighted" else {}
    configs, source, oracle = mixed(kind, **options)
    made = quantize_inference_model(source, per_table_weight_dtype=DTYPES)
    declared = [replace(config, data_type=DTYPES[config.name]) for config in configs]
    module = type(made)(declared, backend=backend, **options)
    module.load_state_dict(made.state_dict())
    for samples in 0, 1, 40:
        features = random_batch(configs, samples, weighted=kind == "weighted")
        for twin in module, pickle.loads(pickle.dumps(module)):
            assert_same_output(twin, oracle, features)


def test_constant_rows_come_back_as_float16_has_them():
    source = jagrec.EmbeddingCollection([table("sequence", 4, 31, "a")])
    values = torch.tensor([0, 0.1, -3, 65504])[:, None]
    source.embeddings["a"].weight.data.copy_(values)
    for data_type in BITS:
        found = quantize_inference_model(source, quantization_dtype=data_type)(
            batch({"a": [[0, 1, 2, 3]]})
        )
        torch.testing.assert_close(found["a"].values(), values.expand(4, 31), atol=0, rtol=2**-11)


def test_a_batch_size_for_each_feature_skipping_and_the_output_dtype():
    configs = [table("", 5, 31, "a"), table("", 5, 31, "b")]
    source = jagrec.EmbeddingBagCollection(configs, out_of_range="skip")
    module = quantize_inference_model(source, output_dtype=torch.bfloat16)
    features = jagrec.KeyedJaggedTensor(
        *(["a", "b"], torch.tensor([1, 9, 2, 3, 4])),
        lengths=torch.tensor([2, 1, 0, 2]),
        stride_per_key_per_rank=[[1], [3]],
        inverse_indices=(["a", "b"], torch.tensor([[0, 0, 0], [2, 1, 0]])),
    )
    found, expected = module(features).values(), source(features).values().bfloat16()
    torch.testing.assert_close(found, expected, atol=0.01, rtol=0)
    assert module.skipped_ids() == {"a": 1, "b": 0}


@pytest.mark.parametrize("dtype", [torch.int8, torch.quint4x2, torch.float16])
@pytest.mark.parametrize(("value", "fault"), [(torch.nan, "not finite"), (-7e4, "beyond ±65504")])
def test_a_row_that_cannot_be_stored_is_named_and_nothing_changes(dtype, value, fault):
    model = nn.ModuleList(jagrec.EmbeddingBagCollection([table("", 9, 4, n)]) for n in "ab")
    model[1].embedding_bags["b"].weight.data[7, 2] = value
    with pytest.raises(ValueError, match=f"table 'b' has .* in row 7, which is {fault}"):
        quantize_inference_model(model, quantization_dtype=dtype)
    assert all(type(part) is jagrec.EmbeddingBagCollection for part in model)


def test_what_would_be_silently_wrong_is_refused():
    source = jagrec.EmbeddingBagCollection([table("", 9, 8, "a")])
    int4 = quantize_inference_model(source, quantization_dtype=DataType.INT4)
    with pytest.raises(ValueError, match="Load float weights first"):
        int4.load_state_dict(source.state_dict())  # Both are 8 columns wide.
    with pytest.raises(ValueError, match="INT4 already"):
        quantize_inference_model(int4)
    with pytest.raises(ValueError, match="no table 'A'"):
        quantize_inference_model(source, per_table_weight_dtype={"A": torch.int8})
    with pytest.raises(ValueError, match="cannot be trained"):
        jagrec.EmbeddingBagCollection(int4.embedding_bag_configs())
    with pytest.raises(IndexError, match="feature 'a' has id 9"):
        int4(batch({"a": [[9]]}))
    half = quantize_inference_model(source, quantization_dtype=torch.float16).requires_grad_()
    with pytest.raises(ValueError, match="cannot be trained"):
        half(batch({"a": [[1]]}))


@pytest.mark.parametrize("kind", ["pooled", "sequence"])
def test_every_bad_batch_raises_and_the_next_good_one_is_looked_up(kind):
    plain = jagrec.EmbeddingCollection if kind == "sequence" else jagrec.EmbeddingBagCollection
    source = plain([table(kind, 7, 31, "t", ["a", "b"])])
    module = quantize_inference_model(source)
    for weight in source.parameters():
        weight.data = rounded(weight.detach(), DataType.INT8)
    for features, error, message in BAD_BATCHES.values():
        with pytest.raises(error, match=message):
            module(features)
        assert_same_output(module, source, raw())


@pytest.mark.parametrize("id_map", ["mpzch", "mch"])
def test_id_maps_are_read_only_in_any_mode(id_map):
    tables = jagrec.FusedEmbeddingBagCollection([table("", 50, 31, "a")], torch.optim.SGD, {})
    model = nn.Sequential(jagrec.manage_collisions(tables, id_map))
    features = batch({"a": [[2**40], [-5], [7]]})
    model(features).values().sum().backward()
    expected, before = model.eval()(features).values(), copy.deepcopy(tables.id_maps.state_dict())
    quantize_inference_model(model).train()(batch({"a": [[11, 12, 13]]}))
    torch.testing.assert_close(model(features).values(), expected, atol=1e-3, rtol=0)
    torch.testing.assert_close(model[0].id_maps.state_dict(), before)


def test_a_quantized_dlrm_compiles_whole():
    model, inputs = quantize_inference_model(dlrm.build()), dlrm.make_batch(0)
    graph = torch.compile(model, fullgraph=True, backend="eager")
    torch.testing.assert_close(graph(inputs), model(inputs))


@ranks.on_ranks(2, 4)
def test_any_plan_of_whole_rows_gives_one_processs_output():
    kinds = ["row_wise", "table_wise", "data_parallel", "table_row_wise", "row_wise", "column_wise"]
    for kind, places in ("pooled", kinds), ("sequence", kinds), ("pooled", None):
        torch.manual_seed(0)
        configs, source, oracle = mixed(kind)
        module = quantize_inference_model(source, per_table_weight_dtype=DTYPES)
        plan = places and jagrec.ShardingPlan({"": dict(zip(MIXED, places, strict=True))})
        model = jagrec.DistributedModelParallel(module, plan=plan)
        torch.manual_seed(ranks.rank())
        assert_same_output(model, oracle, random_batch(configs, 3 * ranks.rank()))
        torch.testing.assert_close(jagrec.full_state_dict(model), module.state_dict())
    plan = jagrec.ShardingPlan({"": dict.fromkeys(MIXED, "column_wise")})
    with pytest.raises(ValueError, match=r"'a' is INT8, .* cannot be cut by columns"):
        jagrec.DistributedModelParallel(module, plan=plan)


@ranks.on_ranks(2)
def test_a_sharded_model_quantizes_to_one_processs_bytes_and_saves(tmp_path):
    model, whole = dlrm.build(dlrm.PLACES), quantize_inference_model(dlrm.build())
    spoiled = dlrm.build(dlrm.PLACES)
    for name in "ab":
        weight = spoiled.get_parameter(f"{dlrm.PATH}.embedding_bags.{name}.weight").detach()
        kept = weight.clone()
        weight.pieces[0][-1] = [0, torch.inf][ranks.rank()]
        with pytest.raises(ValueError, match=f"table '{name}' has inf in row {len(weight) - 1}"):
            quantize_inference_model(spoiled)
        weight.copy_(kept)
    assert quantize_inference_model(model) is model
    assert model.plan.plan[dlrm.PATH]["b"].sharding_type == "row_wise"
    dlrm.assert_alike(model, whole, tolerance=0)
    inputs = dlrm.make_batch(ranks.rank())
    torch.testing.assert_close(model(inputs), whole(inputs))
    jagrec.save_checkpoint(tmp_path / "saved", model)
    other = quantize_inference_model(dlrm.build(["table_wise"] * 4, seed=1))
    jagrec.load_checkpoint(tmp_path / "saved", other)
    dlrm.assert_alike(other, whole, tolerance=0)


def test_the_planner_counts_packed_bytes():
    config = table("", 10**6, 128, "a", data_type=DataType.INT4)
    module = jagrec.QuantEmbeddingBagCollection([config], device="meta")

    def plan(room):
        return jagrec.EmbeddingShardingPlanner(
            jagrec.Topology(2, "cpu", ddr_cap=room, ssd_cap=0), 8
        ).plan(module)

    assert plan(40 * 10**6).plan[""]["a"].sharding_type == "row_wise"
    with pytest.raises(ValueError, match="fit"):
        plan(33 * 10**6)
