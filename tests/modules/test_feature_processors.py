import copy

import pytest
import torch
from torch import nn

import jagrec
from tests import ranks, zoo
from tests.oracle import batch
from tests.ranks import on_ranks

Processed = jagrec.FeatureProcessedEmbeddingBagCollection


class Shifts(nn.Module):
    def forward(self, bags):
        return jagrec.JaggedTensor(bags.values() + 1, bags.values().float(), bags.lengths())


def collection(weighted=True):
    return jagrec.EmbeddingBagCollection([jagrec.EmbeddingBagConfig(9, 4, "a")], weighted)


def test_each_id_gets_the_weight_of_its_place_and_other_features_get_ones():
    positions = jagrec.PositionWeightedModuleCollection({"a": 3})
    positions.load_state_dict({"position_weights.a": torch.tensor([2.0, 3.0, 5.0])})
    found = positions(batch({"b": [[1], [], [1]], "a": [[4, 4, 0], [], [7, 1]]}))
    assert found.weights().tolist() == [1, 1, 2, 3, 5, 2, 3]


@on_ranks(2)
def test_sharded_the_tables_and_the_positions_learn_as_in_one_process():
    torch.manual_seed(0)
    kit = zoo.Kit()
    alone = Processed(kit.pooled(True), jagrec.PositionWeightedModuleCollection(zoo.MOST))
    model, shares = copy.deepcopy(alone), [kit.sparse(4), kit.sparse(3)]
    jagrec.apply_optimizer_in_backward(torch.optim.SGD, model.split()[1].parameters(), {"lr": 1.0})
    constraints = {
        "t": jagrec.ParameterConstraints(["row_wise"]),
        "u": jagrec.ParameterConstraints(["column_wise"]),
    }
    plan = jagrec.EmbeddingShardingPlanner(constraints=constraints).collective_plan(model)
    model = jagrec.DistributedModelParallel(model, plan=plan)
    model(shares[ranks.rank()]).values().square().sum().backward()
    (sum(alone(share).values().square().sum() for share in shares) / 2).backward()
    torch.optim.SGD(model.module.split()[0].parameters(), 1.0).step()
    torch.optim.SGD(alone.parameters(), 1.0).step()
    torch.testing.assert_close(model(shares[0]).values(), alone(shares[0]).values())


def test_what_cannot_work_is_refused():
    two, long = jagrec.PositionWeightedModule(2), batch({"a": [[1], [1, 2, 3]]})
    for make, message in [
        (
            lambda: Processed(collection(), {"a": two})(long),
            "3 ids in sample 1, but weights for only 2",
        ),
        (lambda: Processed(collection(), {"a": Shifts()})(long), "of 'a' may set weights"),
        (lambda: Processed(collection(), {"b": two}), r"processors for \['b'\]"),
        (lambda: Processed(collection(False), {"a": two}), "is_weighted=True"),
        (lambda: jagrec.PositionWeightedModule(0), "greatest length is 0"),
    ]:
        with pytest.raises(ValueError, match=message):
            make()
