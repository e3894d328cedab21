import pytest
import torch

import jagrec
from tests.oracle import batch

FILMS = [2, 0, 2, 1]
FEATURES = batch({"user": [[0], [1], [2, 3], []], "film": [[film] for film in FILMS]})


def build(sizes=(6, 3), **options):
    tables = [jagrec.EmbeddingBagConfig(4, dim, key) for key, dim in (("user", 8), ("film", 5))]
    return jagrec.TwoTower(*[jagrec.EmbeddingBagCollection([t]) for t in tables], sizes, **options)


@pytest.mark.parametrize("shares", [None, torch.tensor([0.5, 0.1, 0.5, 0.2])])
def test_the_loss_is_a_softmax_over_the_batchs_other_candidates(shares):
    model = build(temperature=0.3)
    queries, candidates = model(FEATURES)
    torch.testing.assert_close(torch.cat([queries, candidates]).norm(dim=1), torch.ones(8))
    odds = (queries @ candidates.T / 0.3).exp() / (1 if shares is None else shares)
    chances = [
        odds[i, i] / sum(odds[i, j] for j in range(4) if j == i or FILMS[j] != FILMS[i])
        for i in range(4)
    ]
    found = model.loss(FEATURES, torch.tensor(FILMS), shares)
    torch.testing.assert_close(found, -torch.stack(chances).log().mean())


def test_a_tower_needs_only_its_own_features_and_the_model_scripts():
    model = build()
    assert torch.equal(model.candidate_tower(FEATURES.split([1, 1])[1]), model(FEATURES)[1])
    for graph in torch.jit.script(model), torch.fx.symbolic_trace(model):
        torch.testing.assert_close(graph(FEATURES), model(FEATURES))


def test_what_cannot_work_is_refused():
    for make, message in [
        (lambda: build([]), "layer_sizes is empty"),
        (lambda: build(temperature=0), "temperature is 0"),
        (lambda: build().loss(FEATURES, torch.arange(3)), r"ids has shape \[3\], not \[4\]"),
        (lambda: build().loss(FEATURES, torch.arange(4), torch.zeros(4)), "above 0"),
    ]:
        with pytest.raises(ValueError, match=message):
            make()
