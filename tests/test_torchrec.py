"""TorchRec as a black box, where it is installed: `make bench` does that."""

import inspect

import pytest
import torch

import jagrec
from tests.oracle import descend, random_batch

torchrec = pytest.importorskip("torchrec")
peer_dlrm = pytest.importorskip("torchrec.models.dlrm")
peer_fused = pytest.importorskip("torchrec.modules.fused_embedding_modules")


def tables(library):
    return [
        library.EmbeddingBagConfig(20, 8, "t", feature_names=["a", "b"]),
        library.EmbeddingBagConfig(
            9, 8, "u", feature_names=["c"], pooling=library.PoolingType.MEAN
        ),
    ]


def for_peer(kjt):
    return torchrec.KeyedJaggedTensor(kjt.keys(), kjt.values(), lengths=kjt.lengths())


@pytest.mark.parametrize("name", ["JaggedTensor", "KeyedJaggedTensor", "KeyedTensor"])
def test_containers_have_every_public_method_with_its_arguments(name):
    ours, theirs = getattr(jagrec, name), getattr(torchrec, name)
    for method in ["__init__", *(key for key in vars(theirs) if not key.startswith("_"))]:
        arguments = [list(inspect.signature(getattr(c, method)).parameters) for c in (ours, theirs)]
        assert arguments[0] == arguments[1], method


def test_a_dlrm_loads_its_weights_and_gives_its_logits():
    theirs = peer_dlrm.DLRM(torchrec.EmbeddingBagCollection(tables(torchrec)), 3, [5, 8], [6, 7, 1])
    ours = jagrec.DLRM(jagrec.EmbeddingBagCollection(tables(jagrec)), 3, [5, 8], [6, 7, 1])
    ours.load_state_dict(theirs.state_dict())
    dense, sparse = torch.randn(6, 3), random_batch(tables(jagrec), 6)
    torch.testing.assert_close(ours(dense, sparse), theirs(dense, for_peer(sparse)))


@pytest.mark.parametrize("name", ["SGD", "RowWiseAdagrad"])
def test_the_benchmarks_optimizers_do_the_same_work(name):
    kinds = [getattr(torch.optim, name, None) or getattr(o, name) for o in (jagrec, torchrec.optim)]
    options = {"lr": 0.1} if name == "SGD" else {"lr": 0.1, "eps": 1e-8}
    ours = jagrec.FusedEmbeddingBagCollection(tables(jagrec), kinds[0], options)
    theirs = peer_fused.FusedEmbeddingBagCollection(tables(torchrec), kinds[1], options)
    ours.load_state_dict(theirs.state_dict())
    for _ in range(5):
        features = random_batch(tables(jagrec), 6)
        descend(ours(features).values())
        descend(theirs(for_peer(features)).values())
    torch.testing.assert_close(dict(ours.state_dict()), dict(theirs.state_dict()))
