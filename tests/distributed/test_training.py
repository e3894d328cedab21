"""Dense layers beside the tables, and everything that acts on both."""

import copy

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import jagrec
from tests import dlrm, ranks
from tests.dlrm import PLACES, assert_alike, batches_at, build, optimizer_of
from tests.ranks import on_ranks


def mine(batches):
    return [batches[ranks.rank()]]


@on_ranks(2, 4)
def test_a_step_is_one_processs_on_the_mean_of_the_losses():
    model, alone = build(PLACES, seed=ranks.rank()), build()
    assert list(model.state_dict()) == list(alone.state_dict())
    assert [name for name, _ in model.named_parameters()] == [
        n for n, _ in alone.named_parameters()
    ]
    assert list(model.fused_optimizer.params) == list(alone.state_dict())[:4]
    for step in range(3):
        dlrm.step(model, optimizer_of(model), mine(batches_at(step)))
        dlrm.step(alone, optimizer_of(alone), batches_at(step))
    assert_alike(model, alone)


@pytest.mark.parametrize("norm_type", [2.0, float("inf")])
@on_ranks(3)
def test_accumulation_clipping_a_scheduler_and_a_scaler_act_on_tables_too(norm_type):
    outcomes = []
    for places, share in (PLACES, mine), (None, list):
        model = jagrec.defer_updates(build(places, tables=torch.optim.SGD))
        optimizer, scaler, norms = optimizer_of(model), torch.amp.GradScaler("cpu"), []
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        for step in range(3):
            optimizer.zero_grad()
            for half in range(2):
                scaler.scale(dlrm.mean_loss(model, share(batches_at(2 * step + half)))).backward()
            scaler.unscale_(optimizer)
            norms.append(jagrec.clip_grad_norm_(model, 0.01, norm_type))
            scaler.step(optimizer), scaler.update(), scheduler.step()
        outcomes.append((jagrec.full_state_dict(model), norms))
    torch.testing.assert_close(*outcomes)


@on_ranks(3)
def test_an_overflow_in_one_ranks_shard_makes_every_scaler_skip():
    tables = jagrec.defer_updates(build(["table_wise"] * 4)).get_submodule(dlrm.PATH)
    before, scaler = jagrec.full_state_dict(tables), torch.amp.GradScaler("cpu", init_scale=4)
    output = tables(dlrm.make_batch(1).sparse_features)
    scaler.scale(output["b"].sum() * (torch.inf if ranks.rank() == 2 else 1)).backward()
    scaler.step(tables.fused_optimizer()), scaler.update()
    assert scaler.get_scale() == 2
    torch.testing.assert_close(jagrec.full_state_dict(tables), before, rtol=0, atol=0)


class Branches(nn.Module):
    def __init__(self):
        super().__init__()
        self.tables = jagrec.FusedEmbeddingBagCollection(dlrm.TABLES, torch.optim.SGD, {"lr": 0.1})
        self.heads = nn.ModuleList(nn.Linear(size, 1) for size in (40, 4, 4))
        self.wide = nn.Linear(1100, 1000)  # Fills a bucket, which starts during the pass.

    def forward(self, batch, rank):
        loss = self.wide.weight.square().mean() * rank
        if rank == 0:
            return loss + self.heads[0](self.tables(batch.sparse_features).values()).sum()
        self.tables(batch.sparse_features)
        return loss + self.heads[1](batch.dense_features).sum()


@pytest.mark.parametrize("way", ["forward", "inner module", "deepcopy", "in backward"])
@on_ranks(2)
def test_ranks_may_use_different_parts_of_the_model(way):
    alone = Branches()
    model = jagrec.DistributedModelParallel(copy.deepcopy(alone))
    model = copy.deepcopy(model) if way == "deepcopy" else model
    if way == "in backward":
        jagrec.apply_optimizer_in_backward(
            torch.optim.SGD, model.module.heads.parameters(), {"lr": 0.1}
        )
    batches, call = batches_at(0), model.module if way == "inner module" else model
    call(batches[ranks.rank()], ranks.rank()).backward()
    (sum(alone(batch, rank) for rank, batch in enumerate(batches)) / 2).backward()
    assert model.module.heads[2].weight.grad is None
    for module in model, alone:
        dense = dict(jagrec.in_backward_optimizer_filter(module.named_parameters()))
        torch.optim.SGD(dense.values(), lr=0.1).step()
    assert_alike(model, alone)


@on_ranks(2)
def test_a_model_on_the_meta_device_gets_only_its_shards_and_rank_0s_dense_layers():
    model = build(PLACES, seed=ranks.rank(), device="meta")
    state = jagrec.full_state_dict(model)
    assert all(tensor.std() > 0 for tensor in state.values() if tensor.numel() > 1)
    torch.testing.assert_close(*ranks.gather(state), rtol=0, atol=0)
    weight = model.get_parameter(f"{dlrm.PATH}.embedding_bags.a.weight")
    assert [(piece.shape, piece.untyped_storage().nbytes()) for piece in weight.pieces] == [
        ((15, 10), 600)
    ]


@on_ranks(2)
def test_dense_layers_on_the_meta_device_keep_their_ties_and_in_backward_optimizers():
    layers = nn.Sequential(*(nn.Linear(1, 1, bias=False, device="meta") for _ in range(2)))
    layers[1].weight = layers[0].weight
    jagrec.apply_optimizer_in_backward(torch.optim.SGD, layers.parameters(), {"lr": 1})
    model = jagrec.DistributedModelParallel(layers)
    (weight,) = model.parameters()
    before = weight.item()
    model(torch.tensor([1.0 + ranks.rank()])).backward()
    assert weight.item() == pytest.approx(before - 2 * before * 1.5)


@on_ranks(2)
def test_buffers_follow_rank_0_and_nesting_keeps_the_names():
    model = jagrec.DistributedModelParallel(nn.Sequential(nn.BatchNorm1d(3)))
    model(torch.arange(6.0).view(2, 3) + 10 * ranks.rank()).sum().backward()
    torch.testing.assert_close(model.module[0].running_mean, torch.tensor([0.15, 0.25, 0.35]))
    outer = nn.ModuleDict({"inner": model})
    assert next(iter(outer.state_dict())) == next(outer.named_parameters())[0] == "inner.0.weight"
    outer.load_state_dict({**outer.state_dict(), "inner.0.weight": torch.zeros(3)})
    assert not model.module[0].weight.any()


@on_ranks(2)
def test_what_cannot_be_sharded_is_refused():
    bare = nn.Module()
    bare.scale = nn.Parameter(torch.ones(1, device="meta"))
    for module, message in [
        (nn.Embedding(3, 2, sparse=True), "sparse gradients"),
        (bare, "'scale' of the model is on the meta device"),
        (build(PLACES), "sharded already"),
        (nn.Linear(2, 1 + ranks.rank()), "disagree on 'weight'"),
    ]:
        with pytest.raises(ValueError, match=message):
            jagrec.DistributedModelParallel(module)
    with pytest.raises(TypeError, match="needs no sharders"):
        jagrec.DistributedModelParallel(build(), sharders=[object()])


def test_without_a_job_it_is_one_process():
    model, alone = build(PLACES), build()
    for module in model, alone:
        dlrm.step(module, optimizer_of(module), [dlrm.make_batch(0)])
    torch.testing.assert_close(model.state_dict(), alone.state_dict(), rtol=0, atol=0)


def _gradients(module):
    return [parameter.grad for parameter in module.parameters()]


@on_ranks(2)
def test_two_models_in_one_loss_keep_their_gradients_apart():
    plain = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3))
    first, second = (jagrec.DistributedModelParallel(copy.deepcopy(layer)) for layer in plain)

    def loss(inner, outer, rank):
        hidden = inner(torch.arange(3.0) + rank)
        return (outer(hidden) if rank else hidden @ outer.weight).square().sum()

    loss(first, second, ranks.rank()).backward()
    ((loss(*plain, 0) + loss(*plain, 1)) / 2).backward()
    torch.testing.assert_close(_gradients(first) + _gradients(second), _gradients(plain))


@on_ranks(2)
def test_a_model_and_its_copy_cannot_be_called_in_different_orders():
    model = build(PLACES)
    with pytest.raises(jagrec.RankError, match=r"out of step.*rank 1 is .* in copy 1 of model"):
        [model, copy.deepcopy(model)][ranks.rank()](dlrm.make_batch(0))


@on_ranks(2)
def test_reentrant_checkpointing_and_a_layer_added_later_are_averaged():
    plain = nn.Sequential(nn.Linear(3, 3))
    model = jagrec.DistributedModelParallel(nn.Sequential(nn.Linear(3, 3)))
    model.module[0] = copy.deepcopy(plain[0])
    model.init_data_parallel()

    def loss(module, rank):
        inputs = (torch.arange(3.0) + rank).requires_grad_()
        return module(checkpoint(module, inputs, use_reentrant=True)).square().sum()

    loss(model, ranks.rank()).backward()
    ((loss(plain, 0) + loss(plain, 1)) / 2).backward()
    torch.testing.assert_close(_gradients(model), _gradients(plain))


def test_layers_on_the_meta_device_get_the_values_of_construction_or_are_refused():
    attention = nn.MultiheadAttention(4, 1, device="meta")
    assert not jagrec.DistributedModelParallel(attention).module.out_proj.bias.any()
    attention = nn.MultiheadAttention(4, 1, device="meta")
    attention.out_proj = nn.Linear(4, 4)
    nn.init.constant_(attention.out_proj.bias, 7)
    assert jagrec.DistributedModelParallel(attention).module.out_proj.bias.tolist() == [7] * 4
    scaled = nn.Linear(2, 2, device="meta")
    scaled.scale = nn.Parameter(torch.ones(1, device="meta"))
    with pytest.raises(ValueError, match=r"'scale' .* does not set it"):
        jagrec.DistributedModelParallel(scaled)
