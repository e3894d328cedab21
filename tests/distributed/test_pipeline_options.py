"""Each option of the pipeline against a plain loop that does the same by hand."""

import copy
import functools

import pytest
import torch
from torch import nn

import jagrec
from tests import dlrm, ranks
from tests.distributed.test_pipelines import Editing, data_of, drain
from tests.dlrm import PLACES, assert_alike, build, optimizer_of
from tests.oracle import flat_output, random_batch
from tests.plans import Whole, mixed_tables, oracle_of, shard
from tests.ranks import on_ranks

Pipeline = jagrec.TrainPipelineSparseDist


def echo(**options):
    return Pipeline(nn.Identity(), None, "cpu", custom_model_fwd=_echo, evaluate=True, **options)


def _echo(batch):
    return None, batch


def test_an_evaluating_pipeline_trains_nothing_in_any_mode():
    model, data = build(), data_of(0, 3)
    outputs = drain(Pipeline(model, None, "cpu", evaluate=True), data)
    assert_alike(model, build(), tolerance=0)
    torch.testing.assert_close(outputs, [model(batch)[1] for batch in data])
    with pytest.raises(ValueError, match="no optimizer"):
        drain(Pipeline(model, None, "cpu"), data)


def test_stages_run_in_order_and_an_error_comes_in_its_turn():
    pipeline, iterator = echo(stages=[lambda n: n - 2, lambda n: 6 // n]), iter(range(4))
    assert [pipeline.progress(iterator) for _ in range(2)] == [-3, -6]
    with pytest.raises(ZeroDivisionError):
        pipeline.progress(iterator)
    assert drain(pipeline, iterator) == [6]


def test_chained_iterators_lose_no_batch_and_others_warn():
    pipeline, source = echo(chain_iterators=True), iter(range(7))
    assert [pipeline.progress(map(int, source)) for _ in range(6)] == list(range(6))
    assert drain(pipeline, [7, 8]) == [6, 7, 8]
    pipeline, source = echo(), iter(range(9))
    assert [pipeline.progress(map(int, source)) for _ in range(2)] == [0, 3]
    with pytest.warns(UserWarning, match="chain_iterators"):
        pipeline.progress(map(int, source))


def test_the_last_two_batches_can_wait_for_the_next_iterator():
    pipeline = echo(execute_all_batches=False)
    assert [drain(pipeline, data) for data in ([0], [1, 2, 3], [4])] == [[], [0, 1], [2]]
    pipeline.reset()
    assert drain(pipeline, range(3)) == [0]


@on_ranks(2)
def test_accumulated_batches_make_one_step_with_deferred_tables():
    model, alone = jagrec.defer_updates(build(PLACES)), build()
    pipeline = Pipeline(model, optimizer_of(model), "cpu", accumulation_steps=3)
    for _ in range(2):  # The second epoch starts with a whole window.
        drain(pipeline, data_of(ranks.rank(), 5))
    for some in [slice(0, 3), slice(3, 5)] * 2:
        batches = [*data_of(0, 5)[some], *data_of(1, 5)[some]]
        dlrm.step(alone, optimizer_of(alone), batches, among=2)
    assert_alike(model, alone, tolerance=1e-4)


@pytest.mark.parametrize(("kind", "start"), [("pooled", 0), ("sequence", 2)])
@on_ranks(2)
def test_semi_sync_steps_see_rows_that_are_one_step_old(kind, start):
    configs = mixed_tables(kind)
    model = shard(configs, "row_wise", backend="reference")
    oracle = oracle_of(configs)
    data = [[random_batch(configs, 3) for _ in range(2)] for _ in range(5)]

    def forward(features):
        output = flat_output(model(features))
        return output.sin().sum(), output.detach().double()

    pipeline = Pipeline(
        model, model.fused_optimizer, "cpu", custom_model_fwd=forward, semi_sync_from=start
    )
    found, stale = drain(pipeline, [both[ranks.rank()] for both in data]), None
    for step, both in enumerate(data):
        fresh = [oracle(features) for features in both]
        seen = stale or [output.detach() for output in fresh]
        torch.testing.assert_close(found[step], seen[ranks.rank()], atol=1e-5, rtol=0)
        if start <= step < 4:
            stale = [copy.deepcopy(oracle)(features).detach() for features in data[step + 1]]
        torch.autograd.backward(fresh, [output.cos() / 2 for output in seen])
        oracle.step()
    oracle.assert_matches(Whole(model))


def test_semi_sync_looks_edited_features_up_afresh_and_raises_in_a_bad_batchs_turn():
    data = [{"features": b.sparse_features, "edit": i == 1} for i, b in enumerate(data_of(0, 3))]
    model = Editing()
    twin = copy.deepcopy(model)
    make = functools.partial(Pipeline, device="cpu", semi_sync_from=0)
    found = drain(make(model, model.tables.fused_optimizer()), copy.deepcopy(data))
    expected = drain(Pipeline(twin, twin.tables.fused_optimizer(), "cpu"), copy.deepcopy(data))
    torch.testing.assert_close(found, expected, atol=0, rtol=0)
    assert "forward" not in vars(model.tables)

    data[1] = {**data[1], "edit": False}
    data[1]["features"].values()[0] = 10**6
    pipeline, iterator = make(model, model.tables.fused_optimizer()), iter(data)
    pipeline.progress(iterator)
    with pytest.raises(IndexError):
        pipeline.progress(iterator)
    pipeline.progress(iterator)


def test_semi_sync_leaves_tables_alone_that_the_model_reads_without_gradients():
    configs = mixed_tables("pooled")
    tables, factor = shard(configs, "table_wise"), torch.ones((), requires_grad=True)
    before = jagrec.full_state_dict(tables)

    def forward(features):
        with torch.no_grad():
            vectors = tables(features).values()
        return (vectors * factor).sum(), None

    options = {"custom_model_fwd": forward, "semi_sync_from": 0}
    pipeline = Pipeline(tables, tables.fused_optimizer, "cpu", **options)
    drain(pipeline, [random_batch(configs, 3) for _ in range(4)])
    torch.testing.assert_close(dict(tables.state_dict()), dict(before), atol=0, rtol=0)


def test_stashed_gradients_come_one_step_late():
    model = nn.Linear(1, 1, bias=False)
    nn.init.zeros_(model.weight)
    pipeline = Pipeline(
        model,
        torch.optim.SGD(model.parameters(), lr=1),
        "cpu",
        custom_model_fwd=lambda x: (-model.weight * x, model.weight.item()),
        semi_sync_from=1,
        stash_gradients=True,
    )
    assert drain(pipeline, [1, 10, 100, 1000, 0]) == [0, 1, 1, 11, 111]


def test_deferred_tables_miss_no_step_while_the_first_gradients_are_stashed():
    models = build(), jagrec.defer_updates(build())
    for model in models:
        options = {"semi_sync_from": 0, "stash_gradients": True}
        drain(Pipeline(model, optimizer_of(model), "cpu", **options), data_of(0, 1))
    assert_alike(*models, tolerance=1e-5)


@pytest.mark.parametrize(
    "options",
    [{"accumulation_steps": 0}, {"semi_sync_from": -1}, {"stash_gradients": True}, {"stages": [1]}],
)
def test_a_bad_option_is_named(options):
    with pytest.raises((ValueError, TypeError), match=next(iter(options))):
        echo(**options)
