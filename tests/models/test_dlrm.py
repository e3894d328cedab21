import copy
import itertools

import pytest
import torch
from torch import nn
from torch.nn import functional

import jagrec
from tests.kinds import table
from tests.oracle import OPTIMIZERS, RowFormula

KEYS, ROWS = ["a", "b", "c"], [7, 100, 5000]


def make_model():
    tables = [table("", rows, 8, key) for key, rows in zip(KEYS, ROWS, strict=True)]
    return jagrec.DLRMTrain(jagrec.DLRM(jagrec.EmbeddingBagCollection(tables), 5, [8], [12, 1]))


def data(batches):
    return jagrec.RandomRecDataset(
        KEYS,
        32,
        None,
        ROWS,
        4,
        None,
        5,
        1,
        batches,
        num_generated_batches=-1,
        min_ids_per_feature=0,
    )


def plain_pytorch_loss(weights, batch):
    *tables, w0, b0, w1, b1, w2, b2 = weights
    vectors = [functional.linear(batch.dense_features.double(), w0, b0).relu()]
    for key, weight in zip(KEYS, tables, strict=True):
        bags = batch.sparse_features[key]
        vectors.append(
            functional.embedding_bag(bags.values(), weight, bags.offsets()[:-1].long(), mode="sum")
        )
    dots = [(a * b).sum(1, keepdim=True) for a, b in itertools.combinations(vectors, 2)]
    hidden = functional.linear(torch.cat([vectors[0], *dots], 1), w1, b1).relu()
    logits = functional.linear(hidden, w2, b2)[:, 0]
    return functional.binary_cross_entropy_with_logits(logits, batch.labels.double())


@pytest.mark.parametrize("name", ["sgd", "adagrad", "rowwise"])
def test_a_hundred_fused_steps_match_plain_pytorch(name):
    kind, options = OPTIMIZERS[name]
    model = make_model()
    weights = [p.detach().double().requires_grad_() for p in model.parameters()]
    optimizers = [
        RowFormula(w, kind, **options) if name == "rowwise" else kind([w], **options)
        for w in weights[:3]
    ]
    jagrec.fuse_embedding_optimizer(model, kind, options)
    optimizers.append(torch.optim.SGD([*weights[3:], *list(model.parameters())[3:]], lr=0.1))
    for batch in data(100):
        loss, (_, logits, labels) = model(batch)
        expected = plain_pytorch_loss(weights, batch)
        torch.testing.assert_close(loss, expected.float())
        (loss + expected).backward()
        for optimizer in optimizers:
            optimizer.step()
        for weight in [*weights, *model.parameters()]:
            weight.grad = None
    assert logits.shape == labels.shape == (32,)
    torch.testing.assert_close([p.double() for p in model.parameters()], weights, atol=1e-5, rtol=0)


def test_shapes_that_do_not_fit_are_named():
    tables = jagrec.EmbeddingBagCollection([table("", 3, 8, "a"), table("", 3, 4, "b")])
    with pytest.raises(ValueError, match="one dimension"):
        jagrec.DLRM(tables, 5, [8], [4, 1])
    tables = jagrec.EmbeddingBagCollection([table("", 3, 8, "a")])
    with pytest.raises(ValueError, match="must end with the tables' dimension, 8"):
        jagrec.DLRM(tables, 5, [4], [4, 1])


@pytest.mark.parametrize(
    ("activation", "function"),
    [
        ("sigmoid", torch.sigmoid),
        (torch.tanh, torch.tanh),
        (functional.gelu, functional.gelu),
        (nn.Tanh, torch.tanh),
        (nn.Tanh(), torch.tanh),
        (lambda: nn.LeakyReLU(0.5), lambda x: functional.leaky_relu(x, 0.5)),
    ],
)
def test_mlp_takes_any_form_of_activation(activation, function):
    mlp = jagrec.MLP(3, [4, 2], bias=False, activation=activation, activation_on_last=False)
    (first, second), inputs = copy.deepcopy(mlp).parameters(), torch.randn(5, 3)
    torch.testing.assert_close(mlp(inputs), function(inputs @ first.T) @ second.T)


def test_a_batchs_weights_count_in_the_loss():
    model, batch = make_model(), next(iter(data(1)))
    batch.weights = torch.rand(32)
    loss, (_, logits, labels) = model(batch)
    losses = -torch.where(labels == 1, logits, -logits).sigmoid().log()
    torch.testing.assert_close(loss, (losses * batch.weights).mean())
