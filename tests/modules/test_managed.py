import copy
import io

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import jagrec
from tests.kinds import FLOATS, POOLED, SEQUENCE, build, parametrize, table
from tests.oracle import batch

BIG = 2**62
every_kind = pytest.mark.parametrize("kind", ["plain", "numba", "plain-sequence", "numba-sequence"])
# In each, one id has a row at a time, and gives it up to the next.
MAPS = {
    "mpzch": (1, {"ttl": 0, "clock": "steps"}),
    "mch": (2, {"eviction_policy": jagrec.LRU_EvictionPolicy()}),
}


def vectors(model, raw):
    return _dense(model(batch({"t": [[raw]]}))["t"])


def _dense(found):
    return found if isinstance(found, torch.Tensor) else found.values()


def weight_of(model):
    return next(model.parameters())


def one_seat(kind, id_map, *optimizer, **config):
    rows, options = MAPS[id_map]
    collection = build(kind, [table(kind, rows, 3, "t", **config)], *optimizer)
    return jagrec.manage_collisions(collection, id_map, **options)


@parametrize([*POOLED, *SEQUENCE])
@pytest.mark.parametrize("id_map", MAPS)
def test_a_row_that_changes_owner_trains_as_a_new_one(kind, id_map):
    adagrad = torch.optim.Adagrad, {"lr": 0.1, "initial_accumulator_value": 0.5}
    model = one_seat(kind, id_map, *adagrad)
    initial = weight_of(model).detach().clone()
    for _ in range(3):
        vectors(model, BIG).sum().backward()
    assert not weight_of(model)[0].equal(initial[0])
    found = vectors(model, -BIG)
    assert found.equal(initial[:1])
    found.sum().backward()
    torch.testing.assert_close(weight_of(model)[0], initial[0] - 0.1 / 1.5**0.5)
    assert model.id_maps.counters()["t"]["evictions"] == 1


@pytest.mark.parametrize("is_known", [True, False])
def test_a_plain_tables_own_optimizer_forgets_an_evicted_row(is_known):
    rows, options = MAPS["mpzch"]
    model = jagrec.EmbeddingBagCollection([table("", rows, 3, "t")])
    jagrec.manage_collisions(model, **options)
    optimizer = torch.optim.Adam(model.parameters(), fused=True)
    for raw in 1, 1, 2:
        if raw == 2 and not is_known:  # As after resuming.
            earlier, optimizer = optimizer, torch.optim.Adam(model.parameters())
            optimizer.load_state_dict(copy.deepcopy(earlier.state_dict()))
        found = vectors(model, raw)  # The last step's gradient is still there, and pins nothing.
        optimizer.zero_grad()
        found.sum().backward()
        optimizer.step()
    assert optimizer.state[weight_of(model)]["exp_avg"].tolist() == [[pytest.approx(0.1)] * 3]


@every_kind
@pytest.mark.parametrize("id_map", MAPS)
def test_a_row_keeps_its_owner_until_its_backward_pass(kind, id_map):
    model = one_seat(kind, id_map)
    loss = vectors(model, 1).sum() + vectors(model, 2).sum()
    assert model.id_maps.counters()["t"]["evictions"] == 0
    loss.backward()
    vectors(model, 3)  # Its output is dropped, so no gradient can come.
    vectors(model, 4)
    assert model.id_maps.counters()["t"]["evictions"] == 2


@every_kind
@pytest.mark.parametrize("id_map", MAPS)
@pytest.mark.parametrize("ending", ["step", "zero_grad"])
def test_a_row_keeps_its_owner_while_its_gradient_waits(kind, id_map, ending):
    rows, options = MAPS[id_map]
    if "plain" in kind:
        plain = jagrec.EmbeddingCollection if "sequence" in kind else jagrec.EmbeddingBagCollection
        model = jagrec.manage_collisions(plain([table(kind, rows, 3, "t")]), id_map, **options)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
    else:
        model = jagrec.defer_updates(one_seat(kind, id_map))
        optimizer = model.fused_optimizer()
    for raw in 1, 2, 3:
        vectors(model, raw).sum().backward()
    assert model.id_maps.counters()["t"]["evictions"] == 0
    getattr(optimizer, ending)()
    vectors(model, 4)
    assert model.id_maps.counters()["t"]["evictions"] == 1


@pytest.mark.parametrize(
    "dtype", [FLOATS[0], *(pytest.param(d, marks=pytest.mark.extended) for d in FLOATS[1:])]
)
def test_resets_touch_only_the_rows_that_changed_owner(dtype):
    config = table("", 300, 3, "t", data_type=dtype)
    model = build("numba", [config], jagrec.PartialRowWiseAdam, {"lr": 0.1})
    jagrec.manage_collisions(model, ttl=0, clock="steps")
    initial, state = weight_of(model).clone(), model.fused_optimizer().state[weight_of(model)]
    model(batch({"t": [list(range(1000))]})).values().sum().backward()
    expected = [
        t.detach().clone() for t in (weight_of(model), state["exp_avg"], state["exp_avg_sq"])
    ]
    model(batch({"t": [list(range(-50, 0))]}))
    rows = model.id_maps.last_batch()["t"][1]
    expected[0][rows], expected[1][rows], expected[2][rows] = initial[rows].detach(), 0, 0
    assert all(
        map(torch.equal, [weight_of(model), state["exp_avg"], state["exp_avg_sq"]], expected)
    )


@pytest.mark.parametrize("dtype", [jagrec.DataType.FP32, jagrec.DataType.BF16])
def test_an_init_fn_also_resets_rows(dtype):
    model = one_seat("numba", "mpzch", data_type=dtype, init_fn=lambda rows: rows.fill_(3))
    vectors(model, 1).sum().backward()
    assert vectors(model, 2).tolist() == [[3] * 3]


@every_kind
def test_the_wrappers_look_up_the_remapped_batch_and_keep_torchrecs_keys(kind):
    configs = [table(kind, 50, 3, "items", ["a", "b"]), table(kind, 9, 3, "small")]
    maps = {"items": jagrec.HashZchManagedCollisionModule(50, "cpu", 2)}
    maps, inner = jagrec.ManagedCollisionCollection(maps, configs), build(kind, configs)
    wrapper = jagrec.ManagedCollisionEmbeddingBagCollection
    if "sequence" in kind:
        wrapper = jagrec.ManagedCollisionEmbeddingCollection
    model = wrapper(inner, maps, return_remapped_features=True)
    features = batch({"x": [[-5], []], "b": [[BIG], [7]], "small": [[8], []], "a": [[], [7, -1]]})
    output, remapped = model(features)
    (x, big, seven, small, again, minus), expected = remapped.values().tolist(), inner(remapped)
    assert (x, small, again, len({big, seven, minus})) == (-5, 8, seven, 3)
    for name in "a", "b", "small":
        assert _dense(output[name]).equal(_dense(expected[name]))
    assert [t.tolist() for t in model.id_maps.last_batch()["a"]] == [[7, -1], [seven, minus]]
    key = "_managed_collision_collection._managed_collision_modules.items._hash_zch_identities"
    assert model.state_dict()[key][big] == BIG


@pytest.mark.parametrize("kind", ["plain", "numba", "numba-sequence"])
@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing_repeats_a_calls_rows(kind, reentrant):
    def trained(wrap):
        torch.manual_seed(0)
        model = build(kind, [table(kind, 4, 3, "t")])
        jagrec.manage_collisions(model, "mch", eviction_interval=2)
        scale = torch.ones(1, requires_grad=True)
        for raw in range(7):
            wrap(lambda x, raw=raw: (vectors(model, raw) * x).sum(), scale).backward()
        return scale.grad, dict(model.state_dict())

    found = trained(lambda *call: checkpoint(*call, use_reentrant=reentrant))
    torch.testing.assert_close(found, trained(lambda function, x: function(x)))


def test_loading_a_model_undoes_the_resets_that_wait_for_its_optimizer():
    model = jagrec.manage_collisions(jagrec.EmbeddingBagCollection([table("", 2, 3, "t")]), "mch")
    saved, optimizer = copy.deepcopy(model.state_dict()), torch.optim.Adagrad(model.parameters())
    with torch.no_grad():
        vectors(model, 1)
    model.load_state_dict(saved)
    optimizer.state[weight_of(model)]["sum"].fill_(7)
    optimizer.step()
    assert optimizer.state[weight_of(model)]["sum"].min() == 7


def test_an_init_fn_that_cannot_reset_a_row_is_refused_at_once():
    with pytest.raises(ValueError, match="any number of rows"):
        one_seat("plain", "mch", init_fn=lambda rows: rows.copy_(torch.ones(2, 3)))


def test_a_dropped_id_leaves_its_bag_with_its_weight():
    config = table("", 1, 1, "t", pooling=jagrec.PoolingType.MEAN, init_fn=torch.ones_like)
    model = jagrec.manage_collisions(
        build("numba", [config], is_weighted=True), disable_fallback=True
    )
    ids, weights = torch.tensor([1, 2, 1, 2]), torch.tensor([3.0, 100, 5, 100])
    features = jagrec.KeyedJaggedTensor(["t"], ids, weights, torch.tensor([3, 1]))
    assert model(features)["t"].tolist() == [[4], [0]]
    assert model.id_maps.last_batch()["t"][1].tolist() == [0, -1, 0, -1]


@pytest.mark.parametrize("id_map", ["mpzch", "mch", "hash"])
def test_a_managed_model_is_fused_copied_pickled_and_saved_with_its_maps(tmp_path, id_map):
    def dlrm():
        tables = jagrec.EmbeddingBagCollection([table("", 40, 3, "t")], device="meta")
        model = jagrec.manage_collisions(jagrec.DLRM(tables, 1, [3], [3, 1]), id_map)
        return jagrec.fuse_embedding_optimizer(model, jagrec.RowWiseAdagrad, {"lr": 0.1})

    def step(model, raw):
        logits = model(torch.ones(30, 1), batch({"t": raw.unsqueeze(1).tolist()}))
        logits.sum().backward()
        return logits

    model, stream = dlrm(), torch.randint(-50, 50, (6, 30)) * 2**50
    for raw in stream[:3]:
        step(model, raw)
    torch.save(model, pickled := io.BytesIO())
    jagrec.save_checkpoint(tmp_path / "saved", model)
    jagrec.load_checkpoint(tmp_path / "saved", loaded := dlrm())
    twins = [
        loaded,
        copy.deepcopy(model),
        torch.load(io.BytesIO(pickled.getvalue()), weights_only=False),
    ]
    for raw in stream[3:]:
        expected = step(model, raw)
        assert all(step(twin, raw).equal(expected) for twin in twins)


def test_a_checkpoint_of_other_buckets_is_refused_before_anything_loads(tmp_path):
    one, two = (
        jagrec.manage_collisions(build("numba", [table("", 8, 3, "t")]), total_num_buckets=count)
        for count in (1, 2)
    )
    jagrec.save_checkpoint(tmp_path / "saved", one)
    before = weight_of(two).clone()
    with pytest.raises(ValueError, match="saved with buckets 1, and has 2"):
        jagrec.load_checkpoint(tmp_path / "saved", two)
    assert weight_of(two).equal(before)


def test_bad_batches_evaluation_and_frozen_tables_change_no_map():
    model = build("numba", [table("", 8, 3, "t"), table("", 3, 3, "u")])
    jagrec.manage_collisions(model, tables=["t"])
    good, ids = batch({"t": [[BIG]], "u": [[2]]}), torch.tensor([BIG, 2])
    for bad, message in [
        (batch({"t": [[BIG]], "u": [[3]]}), "table 'u' has 3 rows"),
        (batch({"t": [[BIG]]}), "reads feature 'u'"),
        (jagrec.KeyedJaggedTensor(["t", "u"], ids, lengths=torch.tensor([3, -1])), "negative|-1"),
        (jagrec.KeyedJaggedTensor(["t", "u"], ids.float(), lengths=good.lengths()), "integers"),
    ]:
        with pytest.raises((IndexError, KeyError, ValueError, TypeError), match=message):
            model(bad)
    model.eval()(good)
    model.train().requires_grad_(False)(good)
    assert model.id_maps.open_slots() == {"t": 8}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"id_map": "zch"}, "no id map 'zch'"),
        ({"tables": ["v"]}, "no table 'v'"),
        ({"max_probes": 3}, "max_probe"),
        ({"id_map": "hash", "ttl": 3}, "no option 'ttl'"),
        ({}, "feature 'f' feeds several tables"),
    ],
)
def test_what_cannot_be_managed_is_refused(arguments, message):
    model = build("plain", [table("", 8, 3, name, ["f"]) for name in "tu"])
    with pytest.raises((ValueError, TypeError), match=message):
        jagrec.manage_collisions(model, **arguments)
