"""torch.compile of fused collections and whole models, against the same ones left eager."""

import copy

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

import jagrec
from jagrec.kernels import dense
from tests import dlrm, ranks
from tests.kinds import table
from tests.oracle import random_batch

CONFIGS = [table("", 30, 3, "a"), table("", 7, 3, "b")]


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


def twins(**options):
    module = jagrec.FusedEmbeddingBagCollection(CONFIGS, torch.optim.SGD, {"lr": 0.1}, **options)
    return module, copy.deepcopy(module)


def compiled(function):
    return torch.compile(function, fullgraph=True, backend="aot_eager")


def assert_same(module, twin):
    torch.testing.assert_close(module.state_dict(), twin.state_dict())


@pytest.mark.extended
@pytest.mark.parametrize("on_amd", [False, True])
def test_a_whole_dlrm_is_one_graph_for_any_bags_and_trains_the_same(on_amd, monkeypatch):
    monkeypatch.setattr(dense, "beats_the_library", lambda: on_amd)
    model, twin, counter = dlrm.build(), dlrm.build(), CompileCounterWithBackend("aot_eager")
    graph = torch.compile(model, fullgraph=True, backend=counter)
    batches = [dlrm.make_batch(seed) for seed in range(5)]
    for batch in batches:  # Another order of keys would be another graph.
        features = batch.sparse_features
        batch.sparse_features = features.permute([features.keys().index(key) for key in "abcd"])
    assert len({len(batch.sparse_features.values()) for batch in batches}) > 2
    for run, owner in (graph, model), (twin, twin):
        optimizer = dlrm.optimizer_of(owner)
        for batch in batches:
            dlrm.step(run, optimizer, [batch])
    assert counter.frame_count == 1
    dlrm.assert_alike(model, twin)
    assert not torch.compiler.config.dynamic_sources


@pytest.mark.extended
def test_equal_look_ups_in_one_graph_each_count():
    (module, twin), features = twins(), random_batch(CONFIGS, 5)

    def loss(collection):
        return (collection(features).values() + collection(features).values()).sin().sum()

    compiled(loss)(module).backward()
    loss(twin).backward()
    assert_same(module, twin)


@pytest.mark.extended
def test_a_graph_trains_the_copy_that_it_is_given_and_only_when_asked_to():
    (module, twin), features = twins(), random_batch(CONFIGS, 5)
    before, scale = copy.deepcopy(module), torch.ones((), requires_grad=True)
    loss = compiled(lambda collection: (collection(features).values() * scale).sum())
    torch.autograd.grad(loss(module), scale)
    with torch.no_grad():
        loss(module)
    twin.embedding_bags["b"].requires_grad_(False)
    loss(twin).backward()
    assert_same(module, before)
    assert [torch.equal(a, b) for a, b in zip(twin.parameters(), before.parameters())] == [0, 1]  # noqa: B905


def test_learned_weights_get_their_gradients_and_skipped_ids_are_counted():
    found = []
    for module, wrap in zip(
        twins(is_weighted=True, out_of_range="skip"), (compiled, lambda m: m), strict=True
    ):
        weights = torch.linspace(1, 2, 6, requires_grad=True)
        ids, lengths = torch.tensor([5, 9, 1, 2, 29, 30]), torch.tensor([2, 0, 0, 1, 1, 2])
        features = jagrec.KeyedJaggedTensor(["b", "unused", "a"], ids, weights, lengths)
        wrap(module)(features).values().square().sum().backward()
        found.append([weights.grad, module.state_dict(), module.skipped_ids()])
    torch.testing.assert_close(*found)
    assert found[0][2] == {"a": 1, "b": 1}


def test_a_bad_batch_raises_the_same_error():
    features = jagrec.KeyedJaggedTensor(
        ["a", "b"], torch.tensor([1, 7]), None, torch.tensor([1, 1])
    )
    with pytest.raises(IndexError, match="feature 'b' has id 7"):
        compiled(twins()[0])(features)


@pytest.mark.slow
@ranks.on_ranks(2)
def test_sharded_the_dense_part_compiles():
    model, whole, counter = (
        dlrm.build(dlrm.PLACES),
        dlrm.build(),
        CompileCounterWithBackend("aot_eager"),
    )
    graph = torch.compile(model, backend=counter)
    optimizers = dlrm.optimizer_of(model), dlrm.optimizer_of(whole)
    for step in range(3):
        batches = dlrm.batches_at(step)
        dlrm.step(graph, optimizers[0], [batches[ranks.rank()]])
        dlrm.step(whole, optimizers[1], batches)
    assert counter.op_count > 5
    dlrm.assert_alike(model, whole)
