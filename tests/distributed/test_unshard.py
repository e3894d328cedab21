"""From a sharded model back to one process."""

import io

import pytest
import torch
from torch.testing import assert_close

import jagrec
from tests.ranks import on_ranks, rank
from tests.tools import (
    CUTS,
    OPTIONS,
    Twin,
    assert_same_weights,
    batch,
    build,
    optimizers_of,
    shard,
    train,
)

COLUMNS = {"row_cuts": [0, 7, 64], "column_cuts": [0, 1, 3], "ranks": [[0, 1], [1, 1]]}


def in_backward(model):
    """So that the model holds all state of its training."""
    jagrec.apply_optimizer_in_backward(torch.optim.Adagrad, model.head.parameters(), OPTIONS)
    return model


def step(model, seeds):
    sum((model(*batch(seed)) - 1).square().mean() / len(seeds) for seed in seeds).backward()


@pytest.mark.parametrize(
    ("kind", "id_map"),
    [("plain in backward", None), ("offloaded", None), ("mapped", "mpzch"), ("mapped", "mch")],
)
@on_ranks(2)
def test_the_copy_goes_on_training_alone_and_sharded_again(kind, id_map):
    model = in_backward(build(f"{kind} sharded", places=[CUTS, "data_parallel"], id_map=id_map))
    twin = Twin(model)
    train(twin, range(3))
    step(model, [rank()])
    before = jagrec.full_state_dict(model)

    whole = jagrec.unshard(model)
    assert type(whole) is type(model.module)
    assert_close(whole.state_dict(), before, atol=0, rtol=0)
    step(whole, [10, 11])
    assert_close(jagrec.full_state_dict(model), before, atol=0, rtol=0)
    again = shard(whole, ["table_wise", "row_wise"])
    step(again, [20 + rank()])
    assert_same_weights(again, twin)


@on_ranks(2)
def test_the_copy_can_be_pickled_quantized_and_scripted():
    model = build("sharded", places=[COLUMNS, CUTS])
    train(model, [0])
    model.tables.embedding_bags["a"].requires_grad_(False)
    twin, whole = Twin(model), jagrec.unshard(jagrec.defer_updates(model))
    state = jagrec.unshard(model).tables.fused_optimizer().state_dict()["state"]
    assert [int(table["step"]) for table in state.values()] == [1, 1]
    assert all(table["sum"].gt(0.1).any() for table in state.values())
    assert [weight.requires_grad for weight in whole.tables.parameters()] == [False, True]
    step(whole, [0])
    assert whole.tables.embedding_bags["b"].weight.grad.is_sparse

    torch.save(whole, pickled := io.BytesIO())
    loaded = torch.load(io.BytesIO(pickled.getvalue()), weights_only=False)
    assert_close(loaded(*batch(1)), twin(*batch(1)))
    assert_close(torch.jit.script(jagrec.unshard(model, plain=True))(*batch(1)), twin(*batch(1)))
    quantized = jagrec.quantize_inference_model(whole)
    assert_same_weights(quantized, twin, atol=0.005, rtol=0)
    gathered = jagrec.unshard(jagrec.quantize_inference_model(model))
    assert_same_weights(gathered, quantized, atol=0, rtol=0)


def test_a_model_of_one_process_is_copied_too():
    model = build("fused")
    twin, optimizers = Twin(model), optimizers_of(model)
    plain = jagrec.unshard(model, plain=True)
    assert type(plain.tables) is jagrec.EmbeddingBagCollection
    for module in plain, twin:
        train(module)
    assert_same_weights(plain, twin)
    train(model, optimizers=optimizers)
    assert_same_weights(model, twin)
