import contextlib
import threading
import weakref

import pytest
import torch
from torch import nn

import jagrec
from jagrec.engine.sharded.engine import ShardedEngine
from tests import dlrm, ranks
from tests.dlrm import PLACES, assert_alike, build, make_batch, optimizer_of
from tests.ranks import on_ranks
from tests.systems import needs_linux

PIPELINES = [jagrec.TrainPipelineBase, jagrec.TrainPipelineSparseDist]


def data_of(rank, count):
    return [make_batch(100 * rank + i, 3 + rank) for i in range(count)]


def drain(pipeline, batches):
    iterator, outputs = iter(batches), []
    with contextlib.suppress(StopIteration):
        while True:
            outputs.append(pipeline.progress(iterator))
    return outputs


@contextlib.contextmanager
def noting_routes():
    """Yields a list that gets True for each route made ahead, and False for each made in line."""
    ahead, route = [], ShardedEngine._route

    def noting(*arguments, **options):
        ahead.append(threading.current_thread() is not threading.main_thread())
        return route(*arguments, **options)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ShardedEngine, "_route", noting)
        yield ahead


@pytest.mark.parametrize("kind", PIPELINES)
@on_ranks(2, 4)
def test_results_equal_the_plain_loops_and_the_model_can_still_be_called(kind):
    data, piped, plain = data_of(ranks.rank(), 6), build(PLACES), build(PLACES)
    pipeline, iterator = kind(piped, optimizer_of(piped), "cpu"), iter(data)
    for batch in data:
        expected = plain(batch)[1]
        with torch.no_grad():  # Few samples are then scored by other kernels.
            torch.testing.assert_close(piped(batch)[1], expected, rtol=0, atol=1e-6)
        torch.testing.assert_close(pipeline.progress(iterator), expected, rtol=0, atol=0)
        dlrm.step(plain, optimizer_of(plain), [batch])
    with pytest.raises(StopIteration):
        pipeline.progress(iterator)
    assert_alike(piped, plain, tolerance=0)


@on_ranks(4)
def test_between_hosts_routing_happens_in_the_background_from_the_third_batch_on():
    model = build(PLACES)
    pipeline = jagrec.TrainPipelineSparseDist(model, optimizer_of(model), "cpu")
    with noting_routes() as ahead:
        drain(pipeline, data_of(ranks.rank(), 5))
    assert sorted(ahead) == [False] * 2 + [True] * 3


@pytest.mark.parametrize("counts", [(5, 4), (0, 3)])
@pytest.mark.parametrize("loop", [*PIPELINES, "even_batches"])
@on_ranks(2)
def test_with_unequal_numbers_of_batches_every_sample_is_trained_once(counts, loop):
    everyones = [data_of(rank, count) for rank, count in enumerate(counts)]
    model, alone = build(PLACES), build()
    optimizer, its_optimizer = (optimizer_of(m, torch.optim.Adam, 0.01) for m in (model, alone))
    for _ in range(2):
        if loop == "even_batches":
            for batch in model.even_batches(everyones[ranks.rank()]):
                dlrm.step(model, optimizer, [batch])
        else:
            outputs = drain(loop(model, optimizer, "cpu"), everyones[ranks.rank()])
            sizes = [len(labels) for _, _, labels in outputs]
            assert (len(sizes), sum(sizes)) == (
                max(counts),
                counts[ranks.rank()] * (3 + ranks.rank()),
            )
        for i in range(max(counts)):
            dlrm.step(alone, its_optimizer, [data[i] for data in everyones if data[i:]], among=2)
    assert_alike(model, alone, tolerance=1e-4)


@on_ranks(2, 4)
def test_a_bad_batch_or_a_failing_loader_raises_on_all_ranks_in_its_turn():
    data, model, plain = data_of(ranks.rank(), 7), build(PLACES), build(PLACES)
    if ranks.rank() == 1:
        data[3].sparse_features.values()[0] = 10**6

    def read(i):
        if i == 5 and ranks.rank() == 0:
            raise OSError("the disk is gone")
        return data[i]

    pipeline = jagrec.TrainPipelineSparseDist(model, optimizer_of(model), "cpu")
    iterator, failures = map(read, range(7)), {3: (IndexError, "id 1000000"), 5: (OSError, "disk")}
    for i in range(7):
        if i in failures:
            with pytest.raises(failures[i][0], match=failures[i][1]):
                pipeline.progress(iterator)
        else:
            pipeline.progress(iterator)
            dlrm.step(plain, optimizer_of(plain), [data[i]])
    assert_alike(model, plain, tolerance=0)


class Editing(nn.Module):
    """Takes a dict, and changes its ids in place before the look-up."""

    def __init__(self):
        super().__init__()
        self.tables = jagrec.FusedEmbeddingBagCollection(dlrm.TABLES, torch.optim.SGD, {"lr": 0.1})

    def forward(self, batch):
        if batch["edit"]:
            ids = batch["features"].values().numpy()  # PyTorch does not see this edit.
            ids %= 5
        output = self.tables(batch["features"]).values()
        return output.square().sum(1), output.detach()


@pytest.mark.parametrize("first_edit", [0, 3])
@on_ranks(2)
def test_features_that_the_model_edits_are_routed_again(first_edit):
    def data():
        batches = enumerate(data_of(ranks.rank(), 5))
        return [{"features": b.sparse_features, "edit": i >= first_edit} for i, b in batches]

    outputs = []
    for kind in PIPELINES:
        torch.manual_seed(0)
        model = jagrec.DistributedModelParallel(Editing())
        warns = first_edit == 0 and kind is jagrec.TrainPipelineSparseDist
        with pytest.warns(jagrec.PerformanceWarning) if warns else contextlib.nullcontext():
            outputs.append(drain(kind(model, model.fused_optimizer, "cpu"), data()))
    torch.testing.assert_close(*outputs, rtol=0, atol=0)


@pytest.mark.parametrize("kind", PIPELINES)
def test_evaluating_in_mid_epoch_trains_nothing_and_loses_no_batch(kind):
    data, model, plain = data_of(0, 5), build(), build()
    pipeline, iterator = kind(model, optimizer_of(model), torch.device("cpu")), iter(data)
    for batch in data:
        model.train()
        pipeline.progress(iterator)
        model.eval()
        assert len(drain(pipeline, data_of(1, 2))) == 2
        dlrm.step(plain, optimizer_of(plain), [batch])
    assert_alike(model, plain, tolerance=0)
    with pytest.raises(TypeError, match=r"iter\(\) of the list"):
        pipeline.progress(data)


def test_the_next_batches_are_loaded_during_a_step():
    loaded, model = [threading.Event() for _ in range(3)], build()

    def read():
        for event, batch in zip(loaded, data_of(0, 3), strict=True):
            event.set()
            yield batch

    def forward(batch):
        assert loaded[2].wait(60)
        return model(batch)

    pipeline = jagrec.TrainPipelineBase(model, optimizer_of(model), "cpu", custom_model_fwd=forward)
    assert len(drain(pipeline, read())) == 3


class Weighted(nn.Module):
    """On an empty batch its loss is NaN, and so are a gradient and a buffer."""

    def __init__(self):
        super().__init__()
        self.inner, self.weight = build(), nn.Parameter(torch.ones(()))
        self.register_buffer("mean", torch.zeros(()))

    def forward(self, batch):
        self.mean.lerp_(batch.dense_features.mean(), 0.5)
        return self.inner(batch)[0] * self.weight, None


@on_ranks(2)
def test_the_undefined_loss_of_a_rank_that_has_run_out_harms_nothing():
    model = jagrec.DistributedModelParallel(Weighted())
    dense = dict(jagrec.in_backward_optimizer_filter(model.named_parameters()))
    pipeline = jagrec.TrainPipelineSparseDist(model, torch.optim.SGD(dense.values(), 0.1), "cpu")
    assert (
        len(drain(pipeline, model.even_batches(data_of(ranks.rank(), 1 + 2 * ranks.rank())))) == 3
    )
    assert all(tensor.isfinite().all() for tensor in jagrec.full_state_dict(model).values())


def test_a_loader_with_persistent_workers_gives_every_epoch_whole():
    model = nn.Linear(1, 1).eval()
    pipeline = jagrec.TrainPipelineBase(model, None, "cpu", lambda batch: (None, batch.item()))
    loader = torch.utils.data.DataLoader(range(4), num_workers=1, persistent_workers=True)
    for count in 4, 4, 2, 4:
        iterator = iter(loader)
        assert [pipeline.progress(iterator) for _ in range(count)] == list(range(count))


def test_the_batches_of_an_abandoned_iterator_are_let_go():
    pipeline = jagrec.TrainPipelineBase(nn.Identity().eval(), None, "cpu", lambda _: (None, None))
    batches = [torch.zeros(1) for _ in range(5)]
    read_ahead = weakref.ref(batches[1])
    pipeline.progress(iter(batches))
    del batches
    pipeline.progress(iter([0]))
    assert read_ahead() is None


@needs_linux("OpenMP")
def test_the_loader_leaves_the_cores_to_the_step():
    torch.set_num_threads(2)
    pipeline = jagrec.TrainPipelineBase(nn.Identity().eval(), None, "cpu", lambda n: (None, n))
    assert drain(pipeline, (torch.get_num_threads() for _ in range(2))) == [1, 1]
    assert torch.get_num_threads() == 2
