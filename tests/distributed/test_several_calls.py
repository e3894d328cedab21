"""Steps that have more than one forward call, some of which may not count."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

import jagrec
from tests import dlrm, ranks
from tests.kinds import table
from tests.oracle import batch, flat_output
from tests.plans import Whole, mixed_tables, oracle_of, random_batches, shard
from tests.ranks import on_ranks

CUT = {"column_cuts": [0, 5, 10], "row_cuts": [0, 20, 37], "ranks": [[0, 1], [1, 1]]}


@pytest.mark.parametrize(
    "optimizer",
    ["rowwise", *(pytest.param(o, marks=pytest.mark.extended) for o in ("partial-adam", "lamb"))],
)
@pytest.mark.parametrize("way", ["pooled", "sequence", "deferred", "accumulated", "offloaded"])
@on_ranks(2)
def test_tables_cut_by_columns_get_one_update_from_several_calls(optimizer, way):
    shared = mixed_tables(way)[0]
    configs = [shared, table(way, 37, 10, "e", ["y"])]
    where = {"location": jagrec.EmbeddingLocation.MANAGED_CACHING} if way == "offloaded" else {}
    model, oracle = shard(configs, [CUT], optimizer, **where), oracle_of(configs, optimizer)
    jagrec.defer_updates(model, way in ("deferred", "accumulated"))
    for step in 0, 3:
        calls = [random_batches(configs, step + call) for call in range(3)]
        outputs = [flat_output(model(batches[ranks.rank()])) for batches in calls]
        passes = [outputs[:2], outputs[2:]] if way == "accumulated" else [outputs]
        for some in passes:
            sum(output.sin().sum() for output in some).backward()
        model.fused_optimizer.step()
        everyones = [features for batches in calls for features in batches]
        (sum(oracle(features).sin().sum() for features in everyones) / 2).backward()
        oracle.step()
    oracle.assert_matches(Whole(model), tolerance=1e-4)


class Weighted(nn.Module):
    """On no samples, the factor's gradient is NaN."""

    def __init__(self):
        super().__init__()
        self.inner, self.factor = dlrm.build(), nn.Parameter(torch.ones(()))

    def forward(self, samples):
        loss, output = self.inner(samples)
        return self.factor * loss, output


@pytest.mark.parametrize("between", ["pipeline", "direct", "kept"])
@on_ranks(2)
def test_a_call_with_no_backward_pass_does_not_count_on_a_rank_that_has_run_out(between):
    model, alone = jagrec.DistributedModelParallel(Weighted()), Weighted()
    dense = [
        dict(jagrec.in_backward_optimizer_filter(m.named_parameters())) for m in (model, alone)
    ]
    optimizer, its_optimizer = (torch.optim.SGD(d.values(), 0.1) for d in dense)
    pipeline, kept = jagrec.TrainPipelineSparseDist(model, optimizer, "cpu"), []
    batches = map(dlrm.make_batch, [[0], [1, 2]][ranks.rank()])
    for seeds in [0, 1], [2]:
        pipeline.progress(batches)
        dlrm.step(alone, its_optimizer, list(map(dlrm.make_batch, seeds)), among=2)
        model.module.eval()
        if between == "pipeline":
            pipeline.progress(iter([dlrm.make_batch(9)]))
        else:
            kept.append(model(dlrm.make_batch(9)) if between == "kept" else None)
            model(dlrm.make_batch(8))
        model.module.train()
    dlrm.assert_alike(model, alone)


def test_evaluating_through_a_pipeline_changes_no_map_buffer_or_optimizer_state():
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            torch.manual_seed(0)
            configs, options = [table("", 4, 10, "a")], {"lr": 0.1}
            self.tables = jagrec.FusedEmbeddingBagCollection(
                configs, jagrec.RowWiseAdagrad, options
            )
            self.head = nn.Sequential(nn.BatchNorm1d(10), nn.Linear(10, 1))
            jagrec.manage_collisions(self, ttl=0, clock="steps")

        def forward(self, features):
            output = self.head(self.tables(features).values())
            return (output - 1).square().mean(), output

    states, outputs = [], []
    for evaluates in True, False:
        model = Net()
        optimizer = torch.optim.Adam(model.head.parameters())
        pipeline = jagrec.TrainPipelineSparseDist(model, optimizer, "cpu")
        for first in range(0, 12, 3):
            features = batch({"a": [[first], [first + 1, first + 2]]})
            model.train()
            pipeline.progress(iter([features]))
            if evaluates:
                model.eval()
                outputs.append(pipeline.progress(iter([features])))
        optimizers = optimizer, model.tables.fused_optimizer()
        states.append([model.state_dict(), *(o.state_dict()["state"] for o in optimizers)])
    torch.testing.assert_close(*states, rtol=0, atol=0)


def test_a_pipeline_does_not_guess_the_mode_of_a_wrapper_around_a_model_in_eval_mode():
    model = dlrm.build()
    pipeline = jagrec.TrainPipelineBase(model, dlrm.optimizer_of(model), "cpu")
    model.model.eval()
    with pytest.raises(ValueError, match=r"DLRMTrain is in training mode.*train\(\) or eval\(\)"):
        pipeline.progress(iter([dlrm.make_batch(0)]))
    dlrm.assert_alike(model, dlrm.build(), tolerance=0)


@on_ranks(2)
def test_threads_take_turns_at_a_sharded_collection():
    configs = mixed_tables("pooled")
    model, oracle = shard(configs, "row_wise"), oracle_of(configs)
    batches = [random_batches(configs, step)[ranks.rank()] for step in range(12)]
    with ThreadPoolExecutor(3) as threads:
        outputs = list(threads.map(torch.no_grad()(model), batches))
    for features, output in zip(batches, outputs, strict=True):
        torch.testing.assert_close(output.values(), oracle(features).float())
